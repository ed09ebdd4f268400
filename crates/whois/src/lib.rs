//! Finds the Kubernetes pod behind a live connection, through NAT.
//!
//! Give a [`Resolver`] both ends of a TCP or UDP connection as the far side saw them. It asks conntrack
//! what they were before translation, and the container runtime whose address that is. It needs no agent
//! and no eBPF, and it changes nothing on the node.
//!
//! ```no_run
#![doc = include_str!("../examples/resolve.rs")]
//! ```
//!
//! # What it needs
//!
//! - The node's network namespace, with `CAP_NET_ADMIN` or a readable [`Config::conntrack_file`].
//! - The runtime's CRI socket.
//! - A Tokio runtime, with I/O and time enabled.
//!
//! # Reused addresses
//!
//! A conntrack entry outlives its pod, and the pod's address goes to another. So a pod is named only if it
//! holds the address now, and already did when the connection began.
//!
//! Conntrack knows that time only over netlink, and where `net.netfilter.nf_conntrack_timestamp` is 1, which
//! is worth setting. Otherwise the time of the latest packet stands in for it, with these effects:
//!
//! - A pod's first second, or data that awaits its ACK, can add a second to a call.
//! - A half-closed TCP connection that lies idle gives [`ErrorKind::Unsure`].
//! - If a peer goes on sending to a pod that is gone and no reset stops it, as with UDP, the pod that now
//!   gets those packets is named.
//!
//! # Limits
//!
//! - A pod in the node's network has no address of its own, and gives [`ErrorKind::NoPod`].
//! - Translation outside netfilter (eBPF, a cloud gateway, a proxy) leaves nothing to look up.
//! - Netlink searches the default conntrack zone and 7 more. It learns of them by listing the table after a
//!   miss, at most once a second, and less often where the table is large.

#![forbid(unsafe_code)]
#![deny(missing_docs)]

mod error;
mod pods;
mod resolver;
mod sighting;
mod table;

use std::net::SocketAddr;
use std::path::PathBuf;

pub use error::{Error, ErrorKind};
pub use resolver::Resolver;

/// Where a [`Resolver`] gets its facts.
#[derive(Clone, Debug)]
pub struct Config {
    cri_socket: PathBuf,
    conntrack_file: Option<PathBuf>,
}

impl Config {
    /// Asks the runtime at `cri_socket`, a path or a `unix://` URL, and conntrack over netlink.
    pub fn new(cri_socket: impl Into<PathBuf>) -> Self {
        Self { cri_socket: cri_socket.into(), conntrack_file: None }
    }

    /// Reads conntrack from a file instead: `/proc/net/nf_conntrack`, or a copy of that or of `conntrack -L`.
    ///
    /// Each call reads all of it, and calls made together share a reading. A copy stands for the table as it
    /// was when the copy was last written.
    #[must_use]
    pub fn conntrack_file(self, path: impl Into<PathBuf>) -> Self {
        Self { conntrack_file: Some(path.into()), ..self }
    }
}

/// A connection's transport protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// Live until it is reset, or closed in both directions.
    Tcp,
    /// Live until conntrack forgets it: by default, 30 to 120 s after its latest packet.
    Udp,
}

/// The pod at our end of a connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Pod {
    /// Its Kubernetes namespace.
    pub namespace: String,
    /// Its name in that namespace.
    pub name: String,
    /// Tells it from earlier and later pods of that name.
    pub uid: String,
    /// Our end as the pod's socket has it: the pod's address, and the port before NAT.
    pub address: SocketAddr,
}
