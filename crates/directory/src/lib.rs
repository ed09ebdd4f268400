//! Who held an address or a cgroup at a time.
//!
//! [`Directory`] is the core: plain data, with no I/O and no clock. [`watch`] feeds one from the
//! cgroup tree and the container runtime, and shares it as a [`SharedDirectory`].
//!
//! Internal to podwire: its items may change in any release.

#![forbid(unsafe_code)]

mod cgroup;
mod cri;
mod error;
mod shared;
mod source;
mod state;
mod watch;
mod workloads;

pub use cgroup::CgroupTree;
pub use error::Error;
pub use shared::SharedDirectory;
pub use source::{NoRuntime, Report, Source};
pub use state::{Container, Directory, Engine, Listing, Naming, Network, Pod, Workload};
pub use watch::{Watchers, watch, watch_source};
pub use workloads::{Attachments, NomadApi};
