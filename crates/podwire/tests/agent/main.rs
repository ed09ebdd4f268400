//! The agent on a real node: the kernel's NAT, containerd's pods, and the binary as users run it.
#![allow(clippy::unwrap_used, clippy::panic, reason = "test helpers fail by panicking")]

mod cgroups;
#[path = "../support/crowd.rs"]
mod crowd;
mod degraded;
mod forwarded;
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

use records::prefork_server;
use refusals::knock;

podwire_lab::helpers!(knock, prefork_server);
