//! Traffic between workloads, counted so that the sum over all nodes has each byte once.

use std::borrow::Cow;

use podwire_model::{Direction, Kind, Locality, Party, Query, Sum};
use podwire_store::Sealed;

/// An end of some traffic. What is unknown is empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Workload {
    pub kind: Kind,
    pub namespace: String,
    /// A pod's top controller; or else the name of the pod, container, unit, Service or range.
    pub name: String,
    pub zone: String,
    pub region: String,
}

/// From whom to whom.
pub type Pair = [Workload; 2];

/// What one end sent the other, and how many connections it began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub bytes: u64,
    pub packets: u64,
    pub connections: u64,
}

/// What a bill needs to know of some traffic, beside its pair. The payer is the end that counted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Charge {
    /// The payer is the second of the pair.
    pub is_received: bool,
    /// The payer's name is a controller's.
    pub has_workload: bool,
    /// As the payer has it.
    pub direction: Direction,
    pub locality: Option<Locality>,
}

/// Both directions of a row. Takes every node to have an agent.
pub(crate) fn traffic_by_pair(row: &Sealed) -> impl Iterator<Item = (Pair, Traffic)> {
    charged_traffic(row).map(|(pair, _, traffic)| (pair, traffic))
}

/// The same, with who pays for each.
pub fn charged_traffic(row: &Sealed) -> impl Iterator<Item = (Pair, Charge, Traffic)> {
    let record = &row.interval.record;
    let (record, share) = match Query::of_every_node().count(record) {
        Some(counted) => {
            (counted.like, counted.share.of(record.counts.unwrap_or_default(), row.is_first.into()))
        }
        None => (Cow::Borrowed(record), Sum::default()),
    };
    let connections = share.connections;
    let (begun, accepted) =
        if record.direction == Direction::In { (0, connections) } else { (connections, 0) };
    let (owner, peer) = (Workload::of(&record.owner), Workload::of(&record.peer));
    let sent = Charge {
        is_received: false,
        has_workload: record.owner.identity.workload.is_some(),
        direction: record.direction,
        locality: record.locality(),
    };
    let both = [
        (
            [owner.clone(), peer.clone()],
            sent,
            Traffic { bytes: share.tx_bytes, packets: share.tx_packets, connections: begun },
        ),
        (
            [peer, owner],
            Charge { is_received: true, ..sent },
            Traffic { bytes: share.rx_bytes, packets: share.rx_packets, connections: accepted },
        ),
    ];
    both.into_iter().filter(|(.., traffic)| *traffic != Traffic::default())
}

impl Workload {
    pub(crate) fn nobody() -> Self {
        let [namespace, name, zone, region] = <[String; 4]>::default();
        Self { kind: Kind::Unknown, namespace, name, zone, region }
    }

    pub(crate) fn of(party: &Party) -> Self {
        let who = &*party.identity;
        // A cluster has too many nodes for each to be a workload.
        let name = who.workload.as_ref().or(who.name.as_ref().filter(|_| who.kind != Kind::Node));
        let [namespace, name, zone, region] =
            [who.namespace.as_ref(), name, who.zone.as_ref(), who.region.as_ref()]
                .map(|text| text.cloned().unwrap_or_default());
        Self { kind: who.kind, namespace, name, zone, region }
    }
}

impl std::ops::AddAssign for Traffic {
    fn add_assign(&mut self, more: Self) {
        self.bytes = self.bytes.saturating_add(more.bytes);
        self.packets = self.packets.saturating_add(more.packets);
        self.connections = self.connections.saturating_add(more.connections);
    }
}
