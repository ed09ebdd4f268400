//! Who held an address or a cgroup at a time.
//!
//! [`Directory`] is the core: plain data, with no I/O and no clock.
//!
//! Internal to podwire: its items may change in any release.

#![forbid(unsafe_code)]

mod state;

pub use state::{Container, Directory, Listing, Naming, Network, Pod};
