//! The fields that totals are grouped by.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::selector::is_label_key;
use crate::{Direction, Kind, ParseError, Party, Profile, Record, named_enum};

/// With the bound on groups, this bounds the memory of a query.
const MAX_FIELDS: usize = 12;

/// The fields of `--group-by`, in order, written with commas between them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupBy(Vec<Grouping>);

/// What a group has in one field.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum FieldValue {
    Number(u32),
    Text(String),
}

/// A field, or the key of one of the owner's labels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Grouping {
    Field(Field),
    Label(String),
}

named_enum! {
    /// What records can be grouped by, beside their owner's labels.
    Field, "a field: use namespace, workload, pod, container, unit, owner, kind, process, pid, node, zone, \
            region, service, dns, proto, direction, outcome, port, local-ip, remote-ip, peer, peer-kind, \
            peer-namespace, peer-workload, peer-pod, peer-node, peer-zone, peer-region, origin-node, \
            locality, profile, peer-profile, peer-network or label:KEY" {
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
        OriginNode = "origin-node",
        Locality = "locality",
        Profile = "profile",
        PeerProfile = "peer-profile",
        PeerNetwork = "peer-network",
    }
}

impl GroupBy {
    /// The fields' names in JSON and CSV.
    pub fn keys(&self) -> Vec<String> {
        self.0.iter().map(Grouping::key).collect()
    }

    pub fn groupings(&self) -> impl Iterator<Item = &Grouping> {
        self.0.iter()
    }

    /// The fields other than the owner's labels.
    pub fn fields(&self) -> impl Iterator<Item = Field> {
        self.0.iter().filter_map(|part| match part {
            Grouping::Field(field) => Some(*field),
            Grouping::Label(_) => None,
        })
    }

    pub(super) fn values(&self, record: &Record) -> Vec<Option<FieldValue>> {
        let value = |field: &Grouping| match field {
            Grouping::Field(fixed) => fixed.value(record),
            Grouping::Label(key) => record.owner.identity.labels.get(key).cloned().map(FieldValue::Text),
        };
        self.0.iter().map(value).collect()
    }
}

impl Grouping {
    fn key(&self) -> String {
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
    fn value(self, record: &Record) -> Option<FieldValue> {
        let (owner, peer) = (&record.owner, &record.peer);
        let name_of =
            |party: &Party, kind| party.identity.name.clone().filter(|_| party.identity.kind == kind);
        let text = match self {
            Self::Pid => return owner.pid.map(FieldValue::Number),
            Self::Port => return server_port(record).map(|port| FieldValue::Number(port.into())),
            Self::Namespace => owner.identity.namespace.clone()?,
            Self::Pod => name_of(owner, Kind::Pod)?,
            Self::Container => {
                owner.identity.container.clone().or_else(|| name_of(owner, Kind::Container))?
            }
            Self::Unit => name_of(owner, Kind::Unit)?,
            Self::Owner => owner.full_name()?,
            Self::Kind => owner.identity.kind.to_string(),
            Self::Process => owner.process.as_deref()?.to_owned(),
            Self::Node => record.node.to_string(),
            Self::Proto => record.proto.to_string(),
            Self::Direction => record.direction.to_string(),
            Self::Outcome => record.outcome.to_string(),
            Self::LocalIp => record.local.ip.to_string(),
            Self::RemoteIp => record.remote.ip.to_string(),
            Self::Peer => peer.full_name().unwrap_or_else(|| record.true_remote().ip.to_string()),
            Self::PeerKind => peer.identity.kind.to_string(),
            Self::PeerNamespace => peer.identity.namespace.clone()?,
            Self::PeerPod => name_of(peer, Kind::Pod)?,
            Self::Workload => owner.identity.workload.clone()?,
            Self::Zone => owner.identity.zone.clone()?,
            Self::Region => owner.identity.region.clone()?,
            Self::Service => peer.service_name().or_else(|| owner.service_name())?,
            Self::Dns => record.dns.as_deref()?.to_owned(),
            Self::PeerWorkload => peer.identity.workload.clone()?,
            Self::PeerNode => peer.node.as_deref()?.to_owned(),
            Self::PeerZone => peer.identity.zone.clone()?,
            Self::PeerRegion => peer.identity.region.clone()?,
            Self::OriginNode => owner.node.as_deref()?.to_owned(),
            Self::Locality => record.locality()?.to_string(),
            Self::Profile => Profile::text_of(&owner.identity),
            Self::PeerProfile => Profile::text_of(&peer.identity),
            Self::PeerNetwork => record.peer_network()?.to_string(),
        };
        Some(FieldValue::Text(text))
    }
}

/// After NAT, so that the records of both ends agree on it.
fn server_port(record: &Record) -> Option<u16> {
    match record.direction {
        Direction::Out | Direction::Forward => record.backend.unwrap_or(record.remote).port,
        Direction::In => record.local.port,
        Direction::Unknown => None,
    }
}

impl Party {
    /// `namespace/name` of the Service through which it is reached.
    pub fn service_name(&self) -> Option<String> {
        Some(format!("{}/{}", self.identity.service_namespace.as_ref()?, self.identity.service.as_ref()?))
    }

    /// `namespace/name`, a name alone, or the name of a process that belongs to no workload.
    pub fn full_name(&self) -> Option<String> {
        match (&self.identity.namespace, &self.identity.name) {
            (Some(namespace), Some(name)) => Some(format!("{namespace}/{name}")),
            (None, Some(name)) => Some(name.clone()),
            _ => self.process.as_deref().filter(|_| self.identity.kind == Kind::Process).map(str::to_owned),
        }
    }
}

impl FromStr for Grouping {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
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
                    Some(_) => {
                        return Err(ParseError::new(text, "usable: two labels differ only in punctuation"));
                    }
                    None if fields.len() == MAX_FIELDS => {
                        return Err(ParseError::new(text, "a list of at most 12 fields"));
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
        }
    }
}

impl fmt::Display for GroupBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Grouping::to_string).collect::<Vec<_>>().join(","))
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
