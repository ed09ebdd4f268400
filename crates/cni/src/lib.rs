//! Gives workloads a network through CNI, and leaves nothing behind.
//!
//! A [`Runtime`] runs the plugins of a network as versions 0.3.0 to 1.1.0 of the specification say, and keeps a
//! journal from which any later call can finish or undo what a killed one began. The plugin type `podwire` is
//! built in: a bridge with addresses, masquerade and port maps that runs no other plugin.
//!
//! ```no_run
#![doc = include_str!("../examples/attach.rs")]
//! ```
//!
//! Calls block, and need root in the node's network and mount namespaces. Threads and processes may share a state
//! folder. No call moves the caller's thread to another namespace.

#![forbid(unsafe_code)]
#![deny(missing_docs)]

mod attachment;
mod driver;
mod error;
mod files;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod journal;
mod nftables;
mod port;
mod process;
mod remains;
mod request;
mod runtime;
mod spec;
mod state;
mod xtables;

pub use attachment::{Attachment, Dns, Health, Leak, Network, State, Verdict};
pub use driver::plugin_main;
pub use error::{Error, ErrorKind};
pub use ipnet::IpNet;
pub use port::{Port, Protocol};
pub use request::Request;
pub use runtime::{Collected, Config, Running, Runtime};
pub use serde_json;

use error::{Context, Result};
