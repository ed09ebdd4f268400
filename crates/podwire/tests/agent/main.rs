//! The agent on a real node: the kernel's NAT, containerd's pods, and the binary as users run it.
#![allow(clippy::unwrap_used, clippy::panic, reason = "test helpers fail by panicking")]

mod cgroups;
#[path = "../support/crowd.rs"]
mod crowd;
mod degraded;
#[allow(dead_code, reason = "the cluster's tests use the rest")]
#[path = "../support/faulty.rs"]
mod faulty;
mod forwarded;
mod health;
mod nat;
mod noise;
mod overload;
mod peers;
mod pods;
mod records;
mod refusals;
mod remapped;
mod safety;
#[path = "../support/mod.rs"]
mod support;
mod unseen;

use faulty::faulty_server;
use health::{ask_on_one_socket, failing_resolver};
use records::prefork_server;
use refusals::knock;

podwire_lab::helpers!(ask_on_one_socket, failing_resolver, faulty_server, knock, prefork_server);
