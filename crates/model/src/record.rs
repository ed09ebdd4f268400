//! Flow records, and the rule that counts each byte once.

use std::fmt;
use std::ops::AddAssign;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{
    DnsError, Endpoint, Kind, ParseError, Party, Proto, Signs, Timestamp, is_false, named_enum, serde_as_text,
};

/// One end's view of one connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Record {
    pub id: FlowId,
    pub start: Timestamp,
    /// The last packet, once the connection has ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<Arc<str>>,
    pub node: Arc<str>,
    pub proto: Proto,
    pub direction: Direction,
    pub outcome: Outcome,
    pub owner: Party,
    pub local: Endpoint,
    pub remote: Endpoint,
    /// The local end as it looks beyond this node, where NAT changed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outside: Option<Endpoint>,
    /// The remote end after NAT, where that changed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend: Option<Endpoint>,
    /// An inbound client's own address, where masquerade hid it from the socket.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Endpoint>,
    pub peer: Party,
    /// The name that the owner asked for to get `remote`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns: Option<Arc<str>>,
    /// Absent where conntrack was the only witness and kept no counters.
    #[serde(flatten)]
    pub counts: Option<Counts>,
    /// The container runtime has not yet confirmed the owner.
    #[serde(default, skip_serializing_if = "is_false")]
    pub unresolved: bool,
    /// The cluster has not yet confirmed the peer.
    #[serde(default, skip_serializing_if = "is_false")]
    pub peer_unresolved: bool,
    /// NAT that the agent cannot see may have changed the local end, so `outside` is not known.
    #[serde(default, skip_serializing_if = "is_false")]
    pub outside_unknown: bool,
    /// The same of the remote end, and so of `backend` or `origin`.
    #[serde(default, skip_serializing_if = "is_false")]
    pub backend_unknown: bool,
    /// A tunnel that the kernel runs. What it carries has records of its own.
    #[serde(default, skip_serializing_if = "is_false")]
    pub tunnel: bool,
    /// It stands for many connections of an owner that had more than its share. Where they differ, a port is 0 and an
    /// address is unspecified.
    #[serde(default, skip_serializing_if = "is_false")]
    pub summary: bool,
    #[serde(flatten)]
    pub signs: Signs,
    /// The name in the client's TLS hello.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sni: Option<Arc<str>>,
    /// In a record of DNS, the name of a look-up that failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns_query: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns_error: Option<DnsError>,
}

/// The counts alone cannot tell no retransmits from unknown ones.
impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Whole<'a> {
            #[serde(flatten, with = "Record")]
            record: &'a Record,
            #[serde(skip_serializing_if = "Option::is_none")]
            retransmits: Option<u64>,
        }
        Whole { record: self, retransmits: self.retransmits() }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::deserialize(deserializer)
    }
}

impl Record {
    /// The local end as the peer sees it.
    pub fn seen_as(&self) -> Endpoint {
        self.outside.unwrap_or(self.local)
    }

    /// The remote end as it knows itself, as far as this node can tell.
    pub fn true_remote(&self) -> Endpoint {
        self.backend.or(self.origin).unwrap_or(self.remote)
    }

    /// Whether a total of connections counts this record, and not the one of the other end.
    pub fn counts_as_connection(&self) -> bool {
        let speaks_for_both = match self.direction {
            Direction::Out | Direction::Forward => true,
            Direction::In => false,
            Direction::Unknown => self.local > self.remote,
        };
        self.adds_to_totals() && (speaks_for_both || !self.peer.watched)
    }

    /// Legs inside a pod and the outer packets of a tunnel count nowhere.
    pub fn adds_to_totals(&self) -> bool {
        let inside_a_pod = self.owner.identity.kind == Kind::Pod && self.owner.same_owner(&self.peer);
        !self.tunnel && !inside_a_pod
    }
}

/// Names one end of one connection, across slices and restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FlowId(pub u64);

named_enum! {
    /// Who began a connection, as seen by its owner.
    Direction, "one of out, in, forward or unknown" {
        Out = "out",
        In = "in",
        Forward = "forward",
        Unknown = "unknown",
    }
}

named_enum! {
    /// How far a connection got.
    Outcome, "one of established, refused or no-reply" {
        Established = "established",
        Refused = "refused",
        NoReply = "no-reply",
    }
}

/// IP bytes and packets, headers included, sent and received by the local end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub tx_bytes: u64,
    pub rx_bytes: u64,
    pub tx_packets: u64,
    pub rx_packets: u64,
    /// Of the packets that were sent. See [`Record::retransmits`].
    #[serde(default, skip_serializing)]
    pub retransmits: u64,
}

impl Counts {
    pub fn bytes(self) -> u64 {
        self.tx_bytes.saturating_add(self.rx_bytes)
    }

    pub fn packets(self) -> u64 {
        self.tx_packets.saturating_add(self.rx_packets)
    }

    /// The same traffic, seen from the other end.
    #[must_use]
    pub fn reversed(self) -> Self {
        Self {
            tx_bytes: self.rx_bytes,
            rx_bytes: self.tx_bytes,
            tx_packets: self.rx_packets,
            rx_packets: self.tx_packets,
            retransmits: 0,
        }
    }

    /// What was added since `earlier`.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            tx_bytes: operation(self.tx_bytes, other.tx_bytes),
            rx_bytes: operation(self.rx_bytes, other.rx_bytes),
            tx_packets: operation(self.tx_packets, other.tx_packets),
            rx_packets: operation(self.rx_packets, other.rx_packets),
            retransmits: operation(self.retransmits, other.retransmits),
        }
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        *self = self.combine(other, u64::saturating_add);
    }
}

/// A record with the counts of `[from, to)` alone. A connection's intervals add up and never overlap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interval {
    /// Rises with each interval that the agent emits.
    pub seq: u64,
    pub from: Timestamp,
    pub to: Timestamp,
    /// The connection has ended, and this is its last interval.
    #[serde(rename = "final")]
    pub is_final: bool,
    #[serde(flatten)]
    pub record: Record,
}

/// What the store is told about a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// The connection as it is now known, with the counts since its previous change.
    pub record: Record,
    /// Its latest packet.
    pub last_seen: Timestamp,
    /// Identifies its socket or conntrack entry, so that a later run can carry on with it.
    pub anchor: Option<u64>,
}

impl Change {
    /// Ends a connection whose end nobody saw at its latest known packet, and adds no counts.
    #[must_use]
    pub fn into_ended(self) -> Self {
        let Self { record, last_seen, .. } = self;
        let (end, counts) = (Some(last_seen.max(record.start)), record.counts.map(|_| Counts::default()));
        Self { record: Record { end, counts, ..record }, last_seen, anchor: None }
    }
}

/// A connection that was open when the agent last stopped, with all its counts so far.
pub type Unfinished = Change;

impl fmt::Display for FlowId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for FlowId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        u64::from_str_radix(text, 16)
            .map(Self)
            .map_err(|_| ParseError::new(text, "a flow id of 16 hex digits"))
    }
}

serde_as_text!(FlowId);

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::json;

    use super::*;

    /// A pod's connection to the outside, through masquerade.
    pub(crate) fn example() -> Record {
        serde_json::from_value(example_json()).unwrap()
    }

    fn example_json() -> serde_json::Value {
        json!({
            "id": "00000000000000a1", "start": "2026-01-06T09:14:03.120Z", "node": "n1",
            "proto": "tcp", "direction": "out", "outcome": "established",
            "owner": {"kind": "pod", "namespace": "shop", "name": "cart", "uid": "u1", "pid": 4121, "process": "node"},
            "local": "10.244.1.2:47244", "remote": "192.0.2.1:80", "outside": "192.0.2.11:37250",
            "peer": {"kind": "external"},
            "tx_bytes": 100, "rx_bytes": 5000, "tx_packets": 2, "rx_packets": 4
        })
    }

    #[test]
    fn what_does_not_apply_is_left_out() {
        assert_eq!(serde_json::to_value(example()).unwrap(), example_json());
        let uncounted = serde_json::to_value(Record { counts: None, ..example() }).unwrap();
        assert_eq!(uncounted.get("tx_bytes"), None);
        assert_eq!(serde_json::from_value::<Record>(uncounted).unwrap().counts, None);
    }
}
