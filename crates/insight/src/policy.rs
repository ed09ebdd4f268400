//! Kubernetes NetworkPolicies: read, replayed against the history, and written from it.

mod edges;
mod evidence;
mod generate;
mod read;
mod replay;
mod spec;
mod tree;

pub use self::edges::Edges;
pub use self::generate::Generated;
pub use self::replay::{Blocked, Findings, Replay};
pub use self::spec::{Policies, PolicyType};
