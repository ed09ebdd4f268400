//! The fields that totals are grouped by.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::key::Value;
use crate::selector::is_label_key;
use crate::{Direction, Kind, ParseError, Party, Record, Step, Timestamp, named_enum};

/// With the bound on groups, this bounds the memory of a query.
const MAX_FIELDS: usize = 14;

/// The fields of `--group-by`, in order, written with commas between them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupBy(Vec<Grouping>);

/// What a group has in one field.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(untagged)]
pub enum FieldValue {
    Number(u32),
    Text(String),
}

/// A field, the key of one of the owner's labels, or the time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Grouping {
    Field(Field),
    Label(String),
    Time(Step),
}

named_enum! {
    /// What records can be grouped by, beside their owner's labels.
    Field, "a field: use namespace, workload, pod, container, unit, owner, kind, process, pid, node, zone, \
            region, service, dns, proto, direction, outcome, port, local-ip, remote-ip, peer, peer-kind, \
            peer-namespace, peer-workload, peer-pod, peer-node, peer-zone, peer-region, owner-node, \
            locality, user, exe, image, sni, ended-by, dns-query, dns-error, label:KEY or time:STEP" {
        Namespace = "namespace",
        Workload = "workload",
        Pod = "pod",
        Container = "container",
        Unit = "unit",
        Owner = "owner",
        Kind = "kind",
        Process = "process",
        Pid = "pid",
        Node = "node",
        Zone = "zone",
        Region = "region",
        Service = "service",
        Dns = "dns",
        Proto = "proto",
        Direction = "direction",
        Outcome = "outcome",
        Port = "port",
        LocalIp = "local-ip",
        RemoteIp = "remote-ip",
        Peer = "peer",
        PeerKind = "peer-kind",
        PeerNamespace = "peer-namespace",
        PeerWorkload = "peer-workload",
        PeerPod = "peer-pod",
        PeerNode = "peer-node",
        PeerZone = "peer-zone",
        PeerRegion = "peer-region",
        /// The node from which a forwarded connection came.
        OwnerNode = "owner-node",
        Locality = "locality",
        User = "user",
        Exe = "exe",
        Image = "image",
        Sni = "sni",
        EndedBy = "ended-by",
        DnsQuery = "dns-query",
        DnsError = "dns-error",
        Profile = "profile",
        PeerProfile = "peer-profile",
        PeerNetwork = "peer-network",
        /// `pods` for a peer that is a Service with no other endpoints.
        PeerEndpoints = "peer-endpoints",
        /// The DNS name, or else the address, of a server that has no other name.
        Host = "host",
    }
}

impl Field {
    /// What policies, the page and the hub ask for. Their values may change in any release.
    pub const INTERNAL: [Self; 5] =
        [Self::Host, Self::Profile, Self::PeerProfile, Self::PeerNetwork, Self::PeerEndpoints];
}

impl GroupBy {
    /// The fields' names in JSON and CSV.
    pub fn keys(&self) -> Vec<String> {
        self.0.iter().map(Grouping::key).collect()
    }

    pub fn groupings(&self) -> impl Iterator<Item = &Grouping> {
        self.0.iter()
    }

    /// The fields other than the owner's labels and the time.
    pub fn fields(&self) -> impl Iterator<Item = Field> {
        self.0.iter().filter_map(|part| match part {
            Grouping::Field(field) => Some(*field),
            Grouping::Label(_) | Grouping::Time(_) => None,
        })
    }

    pub fn step(&self) -> Option<Step> {
        self.0.iter().find_map(|part| if let Grouping::Time(step) = part { Some(*step) } else { None })
    }

    /// Whether a group says anything of one end alone. If not, both ends of a connection share their group.
    pub fn names_an_end(&self) -> bool {
        use Field::{Dns, DnsError, DnsQuery, EndedBy, Outcome, Port, Proto, Service, Sni};
        !self.0.iter().all(|part| {
            matches!(
                part,
                Grouping::Time(_)
                    | Grouping::Field(
                        Service | Dns | Port | Proto | Outcome | Sni | EndedBy | DnsQuery | DnsError
                    )
            )
        })
    }

    pub(super) fn values<'a>(
        &self,
        record: &'a Record,
        time: Timestamp,
    ) -> impl Iterator<Item = Option<Value<'a>>> {
        self.0.iter().map(move |field| match field {
            Grouping::Field(fixed) => fixed.value(record),
            Grouping::Label(key) => record.owner.identity.label(key).map(Value::Text),
            Grouping::Time(step) => Some(Value::Time(step.start(time))),
        })
    }
}

impl Grouping {
    fn key(&self) -> String {
        if let Self::Time(_) = self {
            return "time".to_owned();
        }
        self.to_string().replace(|c: char| !c.is_ascii_alphanumeric(), "_")
    }

    /// Pods of two namespaces may share a name, and must not share a total.
    fn needs(&self) -> Option<Self> {
        match self {
            Self::Field(Field::Pod | Field::Workload) => Some(Self::Field(Field::Namespace)),
            Self::Field(Field::PeerPod | Field::PeerWorkload) => Some(Self::Field(Field::PeerNamespace)),
            _ => None,
        }
    }
}

impl Field {
    pub fn value_of(self, record: &Record) -> Option<FieldValue> {
        self.value(record).map(Value::written_out)
    }

    fn value(self, record: &Record) -> Option<Value<'_>> {
        let (owner, peer) = (&record.owner, &record.peer);
        Some(Value::Text(match self {
            Self::Pid => return owner.pid.map(Value::Number),
            Self::Port => return record.server_port().map(|port| Value::Number(port.into())),
            Self::Owner => return owner.name_value(),
            Self::Proto => return Some(Value::Proto(record.proto)),
            Self::LocalIp => return Some(Value::Address(record.local.ip)),
            Self::RemoteIp => return Some(Value::Address(record.remote.ip)),
            Self::Peer => return peer.name_value().or(Some(Value::Address(record.true_remote().ip))),
            Self::Service => return peer.service_value().or_else(|| owner.service_value()),
            Self::Profile => return Some(Value::Profile(&owner.identity)),
            Self::PeerProfile => return Some(Value::Profile(&peer.identity)),
            Self::PeerNetwork => return record.peer_network().map(Value::Network),
            Self::Namespace => owner.identity.namespace.as_deref()?,
            Self::Pod => name_of(owner, Kind::Pod)?,
            Self::Container => owner.identity.container.as_deref().or(name_of(owner, Kind::Container))?,
            Self::Unit => name_of(owner, Kind::Unit)?,
            Self::Kind => owner.identity.kind.name(),
            Self::Process => owner.process.as_deref()?,
            Self::Node => &record.node,
            Self::Direction => record.direction.name(),
            Self::Outcome => record.outcome.name(),
            Self::PeerKind => peer.identity.kind.name(),
            Self::PeerNamespace => peer.identity.namespace.as_deref()?,
            Self::PeerPod => name_of(peer, Kind::Pod)?,
            Self::Workload => owner.identity.workload.as_deref()?,
            Self::Zone => owner.identity.zone.as_deref()?,
            Self::Region => owner.identity.region.as_deref()?,
            Self::Dns => record.dns.as_deref()?,
            Self::PeerWorkload => peer.identity.workload.as_deref()?,
            Self::PeerNode => peer.node.as_deref()?,
            Self::PeerZone => peer.identity.zone.as_deref()?,
            Self::PeerRegion => peer.identity.region.as_deref()?,
            Self::PeerEndpoints => peer.identity.served_by_pods.then_some("pods")?,
            Self::OwnerNode => owner.node.as_deref()?,
            Self::Locality => record.locality()?.name(),
            Self::User => owner.program.user()?,
            Self::Exe => owner.program.exe()?,
            Self::Image => owner.identity.image.as_deref()?,
            Self::Sni => record.sni.as_deref()?,
            Self::EndedBy => record.signs.ended_by?.name(),
            Self::DnsQuery => record.dns_query.as_deref()?,
            Self::DnsError => record.dns_error?.name(),
            Self::Host if !record.calls_a_stranger() => return None,
            Self::Host => {
                return Some(
                    record.dns.as_deref().map_or(Value::Address(record.true_remote().ip), Value::Text),
                );
            }
        }))
    }
}

fn name_of(party: &Party, kind: Kind) -> Option<&str> {
    party.identity.name.as_deref().filter(|_| party.identity.kind == kind)
}

impl Record {
    pub(crate) fn calls_a_stranger(&self) -> bool {
        self.direction == Direction::Out && matches!(self.peer.identity.kind, Kind::External | Kind::Unknown)
    }

    /// After NAT, so that the records of both ends agree on it.
    pub fn server_port(&self) -> Option<u16> {
        match self.direction {
            Direction::Out | Direction::Forward => self.backend.unwrap_or(self.remote).port,
            Direction::In => self.local.port,
            Direction::Unknown => None,
        }
    }
}

impl Party {
    /// `namespace/name` of the Service through which it is reached.
    pub fn service_name(&self) -> Option<String> {
        self.service_value().map(Value::into_text)
    }

    /// Such as `Deployment shop/cart`.
    pub fn workload_name(&self) -> Option<String> {
        let (who, workload) = (&self.identity, self.identity.workload.as_ref()?);
        let namespace = who.namespace.as_ref().map_or(String::new(), |name| format!("{name}/"));
        Some(format!("{} {namespace}{workload}", who.workload_kind.as_deref().unwrap_or("workload")))
    }

    /// `namespace/name`, a name alone, or the name of a process that belongs to no workload. A redacted pod's is `*`.
    pub fn full_name(&self) -> Option<String> {
        self.name_value().map(Value::into_text)
    }

    fn service_value(&self) -> Option<Value<'_>> {
        Some(Value::Qualified(self.identity.service_namespace.as_ref()?, self.identity.service.as_ref()?))
    }

    fn name_value(&self) -> Option<Value<'_>> {
        match (&self.identity.namespace, &self.identity.name) {
            (Some(namespace), Some(name)) => Some(Value::Qualified(namespace, name)),
            (None, Some(name)) => Some(Value::Text(name)),
            (Some(namespace), None) if self.identity.is_redacted() => Some(Value::Qualified(namespace, "*")),
            _ => self.process.as_deref().filter(|_| self.identity.kind == Kind::Process).map(Value::Text),
        }
    }
}

impl FromStr for Grouping {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if let Some(step) = text.trim().strip_prefix("time:") {
            return step.parse().map(Self::Time);
        }
        match text.trim().strip_prefix("label:") {
            Some(key) if is_label_key(key) => Ok(Self::Label(key.to_owned())),
            Some(_) => Err(ParseError::new(text, "a label field such as label:app")),
            None if text.trim() == "protocol" => Ok(Self::Field(Field::Proto)),
            None => text.replace('_', "-").parse().map(Self::Field),
        }
    }
}

impl FromStr for GroupBy {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let asked = text.split(',').map(str::parse).collect::<Result<Vec<Grouping>, _>>()?;
        let mut fields: Vec<Grouping> = Vec::new();
        for field in &asked {
            for field in
                field.needs().filter(|needed| !asked.contains(needed)).into_iter().chain([field.clone()])
            {
                match fields.iter().find(|other| other.key() == field.key()) {
                    Some(other) if *other == field => {}
                    Some(Grouping::Time(_)) => return Err(ParseError::new(text, "usable: it has two steps")),
                    Some(_) => {
                        return Err(ParseError::new(text, "usable: two labels differ only in punctuation"));
                    }
                    None if fields.len() == MAX_FIELDS => {
                        return Err(ParseError::new(text, "a list of at most 14 fields"));
                    }
                    None => fields.push(field),
                }
            }
        }
        Ok(Self(fields))
    }
}

impl fmt::Display for Grouping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Field(fixed) => fixed.fmt(f),
            Self::Label(key) => write!(f, "label:{key}"),
            Self::Time(step) => write!(f, "time:{step}"),
        }
    }
}

impl fmt::Display for GroupBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Grouping::to_string).collect::<Vec<_>>().join(","))
    }
}

/// The derived one would word an error for every text, on its way to the second variant.
impl<'de> Deserialize<'de> for FieldValue {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => Ok(Self::Text(text)),
            other => u32::deserialize(other).map(Self::Number).map_err(serde::de::Error::custom),
        }
    }
}

impl fmt::Display for FieldValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}
