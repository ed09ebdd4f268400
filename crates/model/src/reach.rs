//! Which nodes' records go into one total, and on which node a peer is that had no name.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use serde::{Deserialize, Serialize};

use crate::{Endpoint, ParseError, Party, Proto, Timestamp};

/// The nodes whose records go into one total. By default, a record's own alone.
///
/// A hub sends it to every agent, so it has four bytes of hash for a name, and can list the nodes that are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reach {
    /// In order.
    listed: Arc<[u32]>,
    lists_the_rest: bool,
}

impl Reach {
    /// For a node's part of a sum that others will make over the whole cluster.
    pub fn every_node() -> Self {
        Self::all_but::<&str>([])
    }

    pub fn all_but<T: AsRef<str>>(nodes: impl IntoIterator<Item = T>) -> Self {
        Self { lists_the_rest: true, ..Self::from_iter(nodes) }
    }

    pub fn has(&self, node: &str) -> bool {
        self.listed.binary_search(&crc32fast::hash(node.as_bytes())).is_ok() != self.lists_the_rest
    }

    pub fn is_empty(&self) -> bool {
        self.listed.is_empty() && !self.lists_the_rest
    }

    pub fn has_several(&self) -> bool {
        self.lists_the_rest || self.listed.len() > 1
    }

    /// Whether `other` is within reach, and not `node` itself.
    pub(crate) fn has_other(&self, other: Option<&str>, node: &str) -> bool {
        self.has_several() && other.is_some_and(|other| other != node && self.has(other))
    }
}

impl<T: AsRef<str>> FromIterator<T> for Reach {
    fn from_iter<I: IntoIterator<Item = T>>(nodes: I) -> Self {
        let mut listed =
            Vec::from_iter(nodes.into_iter().map(|node| crc32fast::hash(node.as_ref().as_bytes())));
        listed.sort_unstable();
        listed.dedup();
        Self { listed: listed.into(), lists_the_rest: false }
    }
}

impl std::fmt::Display for Reach {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let listed = BASE64.encode(Vec::from_iter(self.listed.iter().flat_map(|hash| hash.to_le_bytes())));
        write!(f, "{}.{listed}", if self.lists_the_rest { "but" } else { "only" })
    }
}

impl std::str::FromStr for Reach {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let read = || {
            let (kind, listed) = text.split_once('.').filter(|(kind, _)| ["but", "only"].contains(kind))?;
            let listed =
                BASE64.decode(listed).ok()?.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
            Some(Self { listed, lists_the_rest: kind == "but" })
        };
        read().ok_or_else(|| ParseError::new(text, "a hub's list of nodes"))
    }
}

/// The ends of one record that are on no known node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sighting {
    pub(crate) peer: IpAddr,
    /// Of a hop.
    pub(crate) initiator: Option<IpAddr>,
    /// What it received counted here, and may count at the peer too.
    pub(crate) counts_replies: bool,
}

/// Where a server takes connections, in terms that its clients' nodes know too.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Listener {
    pub proto: Proto,
    pub address: Endpoint,
    /// An address passes from one pod to the next.
    pub pod: Option<String>,
}

/// A record that a filter picked by what runs at its end. Another node cannot know that, so the far end may be picked too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Call {
    pub(crate) called: Option<Listener>,
    pub(crate) served: Vec<Listener>,
}

/// What an agent could not settle by itself while it added up.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unplaced {
    /// Those on no known node: the first and the last start of a connection with each, and the bytes from it that counted.
    pub addresses: BTreeMap<IpAddr, (Timestamp, Timestamp, u64)>,
    /// Of its [`Call`]s.
    pub called: BTreeSet<Listener>,
    pub served: BTreeSet<Listener>,
    /// Of those that were too many to list.
    pub unlisted_bytes: u64,
}

impl Unplaced {
    pub const MAX: usize = 4096;

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn note(&mut self, sighting: &Sighting, start: Timestamp, received: u64) {
        let peer = (sighting.peer, if sighting.counts_replies { received } else { 0 });
        for (ip, bytes) in sighting.initiator.map(|ip| (ip, 0)).into_iter().chain([peer]) {
            if self.addresses.len() >= Self::MAX && !self.addresses.contains_key(&ip) {
                self.unlisted_bytes = self.unlisted_bytes.saturating_add(bytes);
                continue;
            }
            let known = self.addresses.entry(ip).or_insert((start, start, 0));
            *known = (known.0.min(start), known.1.max(start), known.2.saturating_add(bytes));
        }
    }

    pub(crate) fn note_call(&mut self, call: &Call, bytes: u64) {
        let mut is_listed = true;
        for (listed, more) in [(&mut self.called, call.called.as_slice()), (&mut self.served, &call.served)] {
            for listener in more {
                if !listed.contains(listener) {
                    is_listed &= listed.len() < Self::MAX && listed.insert(listener.clone());
                }
            }
        }
        self.unlisted_bytes = self.unlisted_bytes.saturating_add(if is_listed { 0 } else { bytes });
    }
}

/// A hub's answer to [`Unplaced`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holders {
    /// Who had each address from which time on, the latest first.
    pub addresses: BTreeMap<IpAddr, Vec<(Timestamp, Party)>>,
    /// The servers that the filter picks too. They count both directions, so their clients count nothing.
    pub picked: BTreeSet<Listener>,
}

impl Holders {
    pub(crate) fn of(&self, ip: IpAddr, at: Timestamp) -> Option<&Party> {
        self.addresses.get(&ip)?.iter().find(|(since, _)| *since <= at).map(|(_, holder)| holder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_thousand_nodes_travel_in_a_few_bytes_each() {
        let name = |number| format!("ip-10-0-{number}.eu-north-1.compute.internal");
        for (reach, most) in [((0..5000).map(name).collect(), 27_000), (Reach::all_but([name(5000)]), 12)] {
            let text = Reach::to_string(&reach);
            let read: Reach = text.parse().unwrap();
            assert!(text.len() < most && (0..5000).all(|it| read.has(&name(it))) && !read.has(&name(5000)));
        }
    }
}
