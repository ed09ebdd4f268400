//! The record's columns. Whatever stores or exports records goes by this table.

mod export;
mod field;
mod party;
mod value;

use std::net::Ipv4Addr;
use std::sync::Arc;

pub use self::export::Export;
pub use self::field::{Cell, Field};
pub use self::party::{PartyField, Role};
use self::value::{Slot, count, ip, port, resent};
pub use self::value::{Type, Value};
use crate::{
    Counts, Direction, Endpoint, FlowId, Identity, Kind, Outcome, Party, Proto, Record, Signs, Timestamp,
};

/// What a column holds once two rows of one connection have become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    Latest,
    Sum,
    /// The latest too, of a number that changes with the traffic.
    Gauge,
}

/// Whether connections share a column's values. The history sorts rows by the columns that they share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cardinality {
    Low,
    High,
}

macro_rules! columns {
    ($($variant:ident $name:literal $type:ident $merge:ident $cardinality:ident $lens:ident($($path:ident).+);)+) => {
        /// One value of a record. Stored files know a column by its name, so a name never changes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Column { $($variant,)+ }

        impl Column {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            pub const fn value_type(self) -> Type {
                match self { $(Self::$variant => Type::$type,)+ }
            }

            #[inline]
            pub const fn merge(self) -> Merge {
                match self { $(Self::$variant => Merge::$merge,)+ }
            }

            pub const fn cardinality(self) -> Cardinality {
                match self { $(Self::$variant => Cardinality::$cardinality,)+ }
            }

            /// The same as a loop over [`Self::ALL`], but written out. If `each` is inlined, every `match` on its column is gone.
            #[inline(always)]
            pub fn try_each<E>(mut each: impl FnMut(Self) -> Result<(), E>) -> Result<(), E> {
                $(each(Self::$variant)?;)+
                Ok(())
            }

            #[inline(always)]
            pub fn get(self, record: &Record) -> Value<'_> {
                match self { $(Self::$variant => get!($lens, record, $($path).+),)+ }
            }

            /// Its part of the counts, if it [adds up](Merge::Sum).
            #[inline(always)]
            pub fn count(self, counts: &mut Counts) -> Option<&mut u64> {
                match self { $(Self::$variant => part!($lens, counts, $($path).+),)+ }
            }

            /// Converts in each arm, where the type is known, which spares a listing a second dispatch.
            #[inline(always)]
            fn cell(self, record: &Record) -> Cell<'_> {
                match self { $(Self::$variant => get!($lens, record, $($path).+).into(),)+ }
            }

            /// `None` if the column cannot hold `value`. An address is set before its port.
            #[inline(always)]
            pub fn set(self, record: &mut Record, value: &Value<'_>) -> Option<()> {
                match self { $(Self::$variant => set!($lens, record, $($path).+, value),)+ }
            }
        }
    };
}

macro_rules! get {
    (field, $record:ident, $($path:ident).+) => { $record.$($path).+.get() };
    (count, $record:ident, $name:ident) => { $record.counts.map_or(Value::Null, |counts| Value::Number(counts.$name)) };
    (resent, $record:ident, $name:ident) => { $record.$name().map_or(Value::Null, Value::Number) };
($part:ident, $record:ident, $end:ident) => { $part::get($record.$end) };
}

macro_rules! set {
    (field, $record:ident, $($path:ident).+, $value:ident) => { $record.$($path).+.set($value) };
    (count, $record:ident, $name:ident, $value:ident) => { count(&mut $record.counts, |counts| &mut counts.$name, $value) };
    (resent, $record:ident, $name:ident, $value:ident) => { resent(&mut $record.counts, $value) };
($part:ident, $record:ident, $end:ident, $value:ident) => { $part::set(&mut $record.$end, $value) };
}

macro_rules! part {
    (count, $counts:ident, $name:ident) => {
        Some(&mut $counts.$name)
    };
    (resent, $counts:ident, $name:ident) => {
        Some(&mut $counts.$name)
    };
    ($lens:ident, $counts:ident, $($path:ident).+) => {
        None
    };
}

columns! {
    Id             "id"              Id      Latest High field(id);
    Start          "start"           Time    Latest High field(start);
    End            "end"             Time    Latest High field(end);
    Cluster        "cluster"         Text    Latest Low  field(cluster);
    Node           "node"            Text    Latest Low  field(node);
    Owner          "owner"           Party   Latest Low  field(owner);
    OwnerPid       "owner_pid"       Number  Latest High field(owner.pid);
    Direction      "direction"       Word    Latest Low  field(direction);
    Peer           "peer"            Party   Latest Low  field(peer);
    PeerPid        "peer_pid"        Number  Latest High field(peer.pid);
    Proto          "proto"           Word    Latest Low  field(proto);
    Outcome        "outcome"         Word    Latest Low  field(outcome);
    LocalIp        "local_ip"        Address Latest High ip(local);
    LocalPort      "local_port"      Number  Latest High port(local);
    RemoteIp       "remote_ip"       Address Latest High ip(remote);
    RemotePort     "remote_port"     Number  Latest High port(remote);
    OutsideIp      "outside_ip"      Address Latest High ip(outside);
    OutsidePort    "outside_port"    Number  Latest High port(outside);
    BackendIp      "backend_ip"      Address Latest High ip(backend);
    BackendPort    "backend_port"    Number  Latest High port(backend);
    OriginIp       "origin_ip"       Address Latest High ip(origin);
    OriginPort     "origin_port"     Number  Latest High port(origin);
    Dns            "dns"             Text    Latest High field(dns);
    TxBytes        "tx_bytes"        Number  Sum    High count(tx_bytes);
    RxBytes        "rx_bytes"        Number  Sum    High count(rx_bytes);
    TxPackets      "tx_packets"      Number  Sum    High count(tx_packets);
    RxPackets      "rx_packets"      Number  Sum    High count(rx_packets);
    Unresolved     "unresolved"      Flag    Latest Low  field(unresolved);
    PeerUnresolved "peer_unresolved" Flag    Latest Low  field(peer_unresolved);
    OutsideUnknown "outside_unknown" Flag    Latest Low  field(outside_unknown);
    BackendUnknown "backend_unknown" Flag    Latest Low  field(backend_unknown);
    Tunnel         "tunnel"          Flag    Latest Low  field(tunnel);
    Summary        "summary"         Flag    Latest Low  field(summary);
    ConnectUs      "connect_us"      Number  Latest High field(signs.connect_us);
    RttUs          "rtt_us"          Number  Gauge  High field(signs.rtt_us);
    ResponseUs     "response_us"     Number  Latest High field(signs.response_us);
    EndedBy        "ended_by"        Word    Latest Low  field(signs.ended_by);
    Failed         "failed"          Flag    Latest Low  field(signs.failed);
    Sni            "sni"             Text    Latest High field(sni);
    DnsQuery       "dns_query"       Text    Latest High field(dns_query);
    DnsError       "dns_error"       Word    Latest Low  field(dns_error);
    Retransmits    "retransmits"     Number  Sum    High resent(retransmits);
}

impl Column {
    /// The addresses that a record may lack. Which of them it has says what NAT did.
    pub const OPTIONAL_ENDS: [Self; 3] = [Self::OutsideIp, Self::BackendIp, Self::OriginIp];
}

impl Record {
    /// Holds nothing, until its columns are set.
    pub fn blank() -> Self {
        let nobody = Party::new(Identity::of_kind(Kind::Unknown).into());
        Self::between("".into(), nobody.clone(), nobody)
    }

    /// The same with a node and its two parties, and so without allocating.
    pub fn between(node: Arc<str>, owner: Party, peer: Party) -> Self {
        let nowhere = Endpoint { ip: Ipv4Addr::UNSPECIFIED.into(), port: None };
        Self {
            id: FlowId(0),
            start: Timestamp::MIN,
            end: None,
            cluster: None,
            node,
            proto: Proto::TCP,
            direction: Direction::Unknown,
            outcome: Outcome::Established,
            owner,
            local: nowhere,
            remote: nowhere,
            outside: None,
            backend: None,
            origin: None,
            peer,
            dns: None,
            counts: None,
            unresolved: false,
            peer_unresolved: false,
            outside_unknown: false,
            backend_unknown: false,
            tunnel: false,
            summary: false,
            signs: Signs::default(),
            sni: None,
            dns_query: None,
            dns_error: None,
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::party::tests::full_party;
    use super::*;
    use crate::record::tests::example;

    /// Without `..`, so that a new field must be given a value here, which only its column carries over.
    pub(crate) fn full_record() -> Record {
        let end = |text: &str| text.parse().ok();
        let time = |micros| Some(crate::Micros::of(std::time::Duration::from_micros(micros)));
        let Record { id, start, node, direction, owner, local, remote, outside, counts, .. } = example();
        Record {
            id,
            start,
            end: Some(start),
            cluster: Some("east".into()),
            node,
            proto: Proto::from_number(200),
            direction,
            outcome: Outcome::NoReply,
            owner,
            local,
            remote,
            outside,
            backend: end("[fd00::2]:8080"),
            origin: end("198.51.100.7"),
            peer: full_party(),
            dns: Some("api.example".into()),
            counts: counts.map(|counts| Counts { retransmits: 3, ..counts }),
            unresolved: true,
            peer_unresolved: true,
            outside_unknown: true,
            backend_unknown: true,
            tunnel: true,
            summary: true,
            signs: Signs {
                connect_us: time(120),
                rtt_us: time(95),
                response_us: time(4300),
                ended_by: Some(crate::EndedBy::ServerReset),
                failed: true,
            },
            sni: Some("tls.example".into()),
            dns_query: Some("gone.example".into()),
            dns_error: Some(crate::DnsError::NxDomain),
        }
    }

    #[test]
    fn the_columns_hold_every_field() {
        let mut copy = Record::blank();
        for source in [full_record(), Record { counts: None, outside: None, ..example() }] {
            Column::ALL.iter().for_each(|column| column.set(&mut copy, &column.get(&source)).unwrap());
            assert_eq!(copy, source);
        }
    }

    #[test]
    fn a_value_that_does_not_fit_is_refused() {
        for (column, value) in [
            (Column::LocalIp, Value::Null),
            (Column::LocalPort, Value::Number(65_536)),
            (Column::Direction, Value::Word("sideways".into())),
            (Column::Start, Value::Flag(true)),
        ] {
            assert_eq!(column.set(&mut example(), &value), None, "{column:?}");
        }
    }
}
