//! What a source of pods reports.

use std::net::IpAddr;
use std::sync::Arc;

use podwire_model::{Identity, Timestamp};

/// Every pod on the node, each as it was at some time from `began` to `ended`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub began: Timestamp,
    pub ended: Timestamp,
    pub pods: Vec<Pod>,
}

/// One sandbox of a pod. A pod whose sandbox is made anew is listed twice, under one UID.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    /// The sandbox's ID, which also names the cgroup of its pause container.
    pub id: String,
    /// Of kind unknown where the source has no names for it.
    pub identity: Arc<Identity>,
    pub created: Timestamp,
    pub network: Network,
    pub containers: Vec<Container>,
}

/// What a pod holds of the network.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Network {
    /// It runs, at these addresses.
    Addresses(Vec<IpAddr>),
    /// It runs, and its addresses are not known yet.
    Unknown,
    /// It runs in the node's own network.
    Host,
    /// It does not run, and holds nothing.
    Stopped,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    /// The ID in its cgroup's name.
    pub id: String,
    pub name: Option<String>,
    pub image: Option<String>,
    pub running: bool,
}
