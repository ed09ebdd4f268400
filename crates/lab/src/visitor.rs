//! A way into a network namespace that something else has made on a node.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Deref;

use crate::host::{Anchor, Namespaces};
use crate::{Host, Node, Process};

/// A host in such a namespace, which it keeps alive. Its programs run in the node's cgroup `visitors`.
pub struct Visitor {
    host: Host,
    _anchor: Process,
}

impl Node {
    /// Enters the namespace at `path`, as the node sees that. An address that its `eth0` lacks is unspecified.
    #[track_caller]
    pub fn visit(&self, path: &str) -> Visitor {
        let place = self.in_cgroup("visitors");
        let script = "ip -o address show dev eth0 scope global; echo ready; exec sleep infinity";
        let mut anchor = place.spawn("nsenter", &[&format!("--net={path}"), "sh", "-c", script]);
        anchor.wait_for_output("ready\n");
        let listing = anchor.stdout();
        let words = || listing.split_whitespace().filter_map(|word| Some(word.split_once('/')?.0));
        let addresses = (
            words().find_map(|word| word.parse().ok()).unwrap_or(Ipv4Addr::UNSPECIFIED),
            words().find_map(|word| word.parse().ok()).unwrap_or(Ipv6Addr::UNSPECIFIED),
        );
        let (name, namespaces) = (path.to_owned(), Namespaces::Network);
        Visitor {
            host: Host { name, anchor: Anchor::open(anchor.pid()), namespaces, addresses, ..place },
            _anchor: anchor,
        }
    }
}

impl Deref for Visitor {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}
