//! How much traffic stands behind an edge, and whether it is a workload's or a scanner's.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;
use std::ops::AddAssign;

use podwire_model::{PeerNetwork, Proto, Sum};

use super::edges::Edge;
use super::spec::PolicyType;

/// A client that failed at this many of a server's ports was scanning it.
const LEAST_SCANNED_PORTS: usize = 5;
/// Room for a handshake, a banner and a close.
const MAX_PROBE_PACKETS: u64 = 12;
/// A scanner comes back to a port that it found open, to learn what is there.
const VISITS_FOR_EACH_TRY: u64 = 3;
/// A probe is repeated a few times at most, and metrics or logs keep coming.
const LEAST_STREAM_PACKETS: u64 = 10;

/// What clients recorded, and what servers did. Both may have seen a connection, so the larger counts.
#[derive(Clone, Copy, Default)]
pub(super) struct Evidence([Sum; 2]);

impl Evidence {
    pub(super) fn new(witness: PolicyType, sum: Sum) -> Self {
        let mut evidence = Self::default();
        evidence.0[witness as usize] = sum;
        evidence
    }

    pub(super) fn connections(self) -> u64 {
        self.0[0].connections.max(self.0[1].connections)
    }

    fn packets(self) -> u64 {
        self.0[0].packets.max(self.0[1].packets)
    }
}

impl AddAssign for Evidence {
    fn add_assign(&mut self, more: Self) {
        self.0.iter_mut().zip(more.0).for_each(|(sum, more)| *sum += more);
    }
}

impl iter::Sum for Evidence {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let mut sum = Self::default();
        all.for_each(|more| sum += more);
        sum
    }
}

/// The two workloads of an edge, whatever their labels and Services were.
type Pair = (String, PolicyType, String, String, Option<PeerNetwork>);
type Port = (Proto, u16);

fn pair(edge: &Edge) -> Pair {
    (edge.own.name.clone(), edge.way, edge.peer.namespace.clone(), edge.peer.name.clone(), edge.network)
}

/// The traffic of each pair at each port.
#[derive(Default)]
struct Tally(BTreeMap<Pair, BTreeMap<Port, Evidence>>);

impl Tally {
    fn of<'a>(edges: impl IntoIterator<Item = (&'a Edge, &'a Evidence)>) -> Self {
        let mut tally = Self::default();
        for (edge, evidence) in edges {
            *tally.0.entry(pair(edge)).or_default().entry((edge.proto, edge.port)).or_default() += *evidence;
        }
        tally
    }

    fn at(&self, edge: &Edge) -> Evidence {
        self.0
            .get(&pair(edge))
            .and_then(|ports| ports.get(&(edge.proto, edge.port)))
            .copied()
            .unwrap_or_default()
    }
}

/// The pairs in which one scanned the other, with its tries at the middling port.
#[derive(Default)]
pub(super) struct Scans(BTreeMap<Pair, u64>);

impl Scans {
    pub(super) fn among(failed: &BTreeMap<Edge, Evidence>) -> Self {
        // A class of addresses, or the pods that a user may not see, can be a scanner and its true clients alike.
        let is_one_peer = |edge: &Edge| match edge.network {
            Some(network) => matches!(network, PeerNetwork::Address(_)),
            None => !edge.peer.name.is_empty(),
        };
        let pairs = Tally::of(failed.iter().filter(|(edge, _)| is_one_peer(edge))).0.into_iter();
        let scans = pairs.filter(|(_, ports)| ports.len() >= LEAST_SCANNED_PORTS).map(|(pair, ports)| {
            let mut tries: Vec<_> = ports.values().map(|it| it.connections()).collect();
            tries.sort_unstable();
            (pair, tries[tries.len() / 2].max(1))
        });
        Self(scans.collect())
    }

    /// The edges that a scan explains: their connections were brief, and hardly more than those to closed ports.
    pub(super) fn probes(&self, edges: &BTreeMap<Edge, Evidence>) -> BTreeSet<Edge> {
        let tally = Tally::of(edges.iter().filter(|(edge, _)| self.0.contains_key(&pair(edge))));
        let is_probe = |edge: &&Edge| {
            self.0.get(&pair(edge)).is_some_and(|tries| {
                let seen = tally.at(edge);
                seen.connections() <= tries.saturating_mul(VISITS_FOR_EACH_TRY)
                    && seen.packets() <= seen.connections().saturating_mul(MAX_PROBE_PACKETS)
            })
        };
        edges.keys().filter(is_probe).cloned().collect()
    }

    /// The unanswered UDP that is meant to be so. What comes in from an address may come from anyone.
    pub(super) fn streams(&self, unanswered: &BTreeMap<Edge, Evidence>) -> BTreeSet<Edge> {
        let tally = Tally::of(unanswered);
        let is_stream = |edge: &&Edge| {
            (edge.network.is_none() || edge.way == PolicyType::Egress)
                && !self.0.contains_key(&pair(edge))
                && tally.at(edge).packets() >= LEAST_STREAM_PACKETS
        };
        unanswered.keys().filter(is_stream).cloned().collect()
    }
}
