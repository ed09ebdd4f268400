//! A row of totals, read as what a client did with a server.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::net::IpAddr;
use std::rc::Rc;

use podwire_model::{
    Direction, Field, FieldValue, Kind, Outcome, Profile, Proto, Record, Sum, Timestamp, Total, Vitals,
};

/// A workload, or a server outside.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct End {
    namespace: String,
    /// Empty where it stands for all of its kind.
    name: String,
    pub(super) kind: Kind,
    is_a_workload: bool,
    pub(super) is_on_host: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pair {
    pub(super) client: Rc<End>,
    pub(super) server: Rc<End>,
    pub(super) proto: Proto,
    pub(super) port: Option<u16>,
}

pub(super) struct Group {
    pub(super) pair: Pair,
    /// Of the client's records, and not of the server's.
    pub(super) is_by_client: bool,
    pub(super) outcome: Option<Outcome>,
    /// The start of its step.
    pub(super) time: Timestamp,
    pub(super) sum: Sum,
    pub(super) vitals: Vitals,
    fields: BTreeMap<String, FieldValue>,
}

/// Reads each profile once.
#[derive(Default)]
pub(super) struct Reader(HashMap<String, Rc<End>>);

impl End {
    fn of(profile: &str) -> Option<Self> {
        let Profile { kind, namespace, name, workload_kind, is_on_host, service, .. } =
            profile.parse().ok()?;
        // A backend that is no pod is known by its Service.
        let of_service = service.split_once('/').filter(|_| name.is_empty() && kind != Kind::Pod);
        let (namespace, name) =
            of_service.map_or((namespace, name), |(namespace, name)| (namespace.into(), name.into()));
        Some(Self {
            namespace,
            name,
            kind,
            is_a_workload: !workload_kind.is_empty(),
            is_on_host: is_on_host || kind.is_of_the_host(),
        })
    }

    pub(super) fn is_outside(&self) -> bool {
        matches!(self.kind, Kind::External | Kind::Unknown | Kind::Range)
    }

    /// Whether it may be many, which are not alike.
    pub(super) fn is_a_crowd(&self) -> bool {
        self.is_outside() && self.name.is_empty()
    }

    /// Another namespace's has no name for a user who may not see it.
    pub(super) fn is_a_named_pod(&self) -> bool {
        self.kind == Kind::Pod && !self.name.is_empty()
    }

    pub(super) fn namespace(&self) -> Option<&str> {
        Some(self.namespace.as_str()).filter(|name| self.kind == Kind::Pod && !name.is_empty())
    }

    /// A filter that it passes, at the `side` `from` or `to`.
    pub(super) fn condition(&self, side: &str) -> Option<String> {
        let Self { namespace, name, .. } = self;
        let (attribute, value) = match self.kind {
            _ if name.is_empty() => return None,
            Kind::Pod => (if self.is_a_workload { "workload" } else { "pod" }, format!("{namespace}/{name}")),
            Kind::External | Kind::Unknown if namespace.is_empty() => {
                (if name.parse::<IpAddr>().is_ok() { "ip" } else { "fqdn" }, name.clone())
            }
            _ => return None,
        };
        Some(format!("{side}-{attribute}={value}"))
    }

    pub(super) fn are_those_of(pair: &Pair, record: &Record) -> bool {
        [(Field::Profile, &pair.client), (Field::PeerProfile, &pair.server)].into_iter().all(
            |(field, end)| {
                let own = field.value_of(record).and_then(|profile| Self::of(&profile.to_string()));
                own.is_some_and(|own| own == **end || own.is_outside() && end.is_outside())
            },
        )
    }
}

impl Pair {
    /// A range of servers is a service, as a workload is. A range of clients is an office or a continent.
    pub(super) fn has_a_crowd_of_clients(&self) -> bool {
        self.client.is_a_crowd() || self.client.kind == Kind::Range
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.namespace.as_str(), self.name.as_str()) {
            ("", "") => write!(f, "({})", self.kind),
            ("", name) => f.write_str(name),
            (namespace, "") => write!(f, "{namespace}/*"),
            (namespace, name) => write!(f, "{namespace}/{name}"),
        }
    }
}

impl Group {
    pub(super) fn text(&self, key: &str) -> Option<&str> {
        text(&self.fields, key)
    }

    pub(super) fn is_an_unanswered_handshake(&self) -> bool {
        (self.pair.proto, self.outcome) == (Proto::TCP, Some(Outcome::NoReply))
    }
}

fn text<'a>(fields: &'a BTreeMap<String, FieldValue>, key: &str) -> Option<&'a str> {
    if let FieldValue::Text(text) = fields.get(key)? { Some(text) } else { None }
}

impl Reader {
    /// `None` where nobody saw who the client was, or the record is that of a mere hop.
    pub(super) fn read(&mut self, Total { fields, sum, vitals, .. }: Total) -> Option<Group> {
        let text = |key| text(&fields, key);
        let (owner, mut peer) = (self.end(text("profile")?)?, self.end(text("peer_profile")?)?);
        if let Some(host) = text("host").filter(|_| peer.name.is_empty()) {
            peer = Rc::new(End { name: host.to_owned(), ..End::clone(&peer) });
        }
        let (is_by_client, client, server) = match text("direction")?.parse().ok()? {
            Direction::Out => (true, owner, peer),
            Direction::Forward if owner.kind.is_contained() => (true, owner, peer),
            Direction::In => (false, peer, owner),
            Direction::Forward | Direction::Unknown => return None,
        };
        let port = fields.get("port").and_then(|port| port.to_string().parse().ok());
        Some(Group {
            pair: Pair { client, server, proto: text("proto")?.parse().ok()?, port },
            is_by_client,
            outcome: text("outcome").and_then(|outcome| outcome.parse().ok()),
            time: text("time")?.parse().ok()?,
            sum,
            vitals: vitals.map(|vitals| *vitals).unwrap_or_default(),
            fields,
        })
    }

    fn end(&mut self, profile: &str) -> Option<Rc<End>> {
        if let Some(known) = self.0.get(profile) {
            return Some(known.clone());
        }
        Some(self.0.entry(profile.to_owned()).or_insert(End::of(profile)?.into()).clone())
    }
}
