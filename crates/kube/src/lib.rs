//! Kubernetes as a source of names, and as the judge of who may read them.
//!
//! `state` is the core: it takes objects and the time, and does no I/O. `watch` and `fetch` feed it.
//!
//! Internal to podwire: its items may change in any release.
#![forbid(unsafe_code)]

mod api;
mod cluster;
mod fetch;
mod lease;
mod named;
mod objects;
mod policies;
mod review;
mod roster;
mod secret;
mod state;
mod viewers;
mod watch;

pub use api::{Api, Error};
pub use cluster::{Cluster, Scope, Watchers};
pub use lease::{LeaseCall, LeaseVerb, Leases};
pub use named::ObjectName;
pub use review::{Reviewer, User};
pub use secret::SecretData;
pub use state::{NodeLife, Nodes};
pub use viewers::keep_viewers;
