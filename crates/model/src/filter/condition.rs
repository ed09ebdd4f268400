//! One filter flag with its value.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;

use super::End;
use crate::selector::Selector;
use crate::{
    Column, Direction, DnsError, EndedBy, Kind, Outcome, ParseError, Proto, Record, Value, named_enum,
    serde_as_text,
};

named_enum! {
    /// What a condition looks at.
    Attribute, "a filter such as namespace, pod, label, ip, port or proto" {
        Namespace = "namespace",
        Pod = "pod",
        Workload = "workload",
        Service = "service",
        Fqdn = "fqdn",
        Label = "label",
        Ip = "ip",
        Port = "port",
        Proto = "proto",
        Direction = "direction",
        Outcome = "outcome",
        Process = "process",
        Pid = "pid",
        Container = "container",
        Unit = "unit",
        Kind = "kind",
        Node = "node",
        User = "user",
        Exe = "exe",
        Image = "image",
        Sni = "sni",
        Failed = "failed",
        EndedBy = "ended-by",
        DnsError = "dns-error",
        MinConnect = "min-connect",
        MinRtt = "min-rtt",
        MinResponse = "min-response",
        MinRetransmits = "min-retransmits",
    }
}

impl Attribute {
    /// What a pattern of host names is held against.
    pub(super) fn name_in(self, record: &Record) -> Option<&str> {
        if self == Self::Sni { &record.sni } else { &record.dns }.as_deref()
    }

    /// The forms that its flag takes.
    pub fn sides(self) -> &'static [Side] {
        match self {
            Self::Namespace | Self::Pod | Self::Workload | Self::Label | Self::Ip | Self::Port => {
                &[Side::Either, Side::From, Side::To]
            }
            Self::Service | Self::Fqdn => &[Side::Either, Side::To],
            _ => &[Side::Either],
        }
    }

    /// Whether only that end's own node knows it.
    pub fn is_of_what_runs(self) -> bool {
        matches!(
            self,
            Self::Process | Self::Pid | Self::Container | Self::Unit | Self::User | Self::Exe | Self::Image
        )
    }

    /// Whether only a connection's last row can tell.
    pub fn is_of_the_whole_life(self) -> bool {
        matches!(
            self,
            Self::Failed
                | Self::EndedBy
                | Self::MinConnect
                | Self::MinRtt
                | Self::MinResponse
                | Self::MinRetransmits
        )
    }

    /// The name of a flag, without its dashes.
    pub fn flag(self, side: Side) -> String {
        match side {
            Side::Either => self.name().to_owned(),
            Side::From => format!("from-{self}"),
            Side::To => format!("to-{self}"),
        }
    }
}

/// The end of a connection that a condition looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Either,
    /// The end that began it.
    From,
    To,
}

/// Written `[not-][from-|to-]attribute=value`, as in the API's queries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    attribute: Attribute,
    side: Side,
    pub(super) negated: bool,
    text: String,
    test: Test,
}

/// A condition's value, as it was understood. Where there is none here, it is the text as given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Test {
    Namespace,
    Pod {
        namespace: Option<String>,
        prefix: String,
    },
    Workload {
        qualifier: Option<String>,
        name: String,
    },
    Service {
        namespace: Option<String>,
        name: String,
    },
    Fqdn(String),
    Label(Selector),
    Ip(IpNet),
    Port(RangeInclusive<u16>),
    Proto(Proto),
    Direction(Direction),
    Outcome(Outcome),
    Process,
    Pid(u32),
    Container,
    Unit,
    Kind(Kind),
    Node,
    User(u32),
    Exe,
    Image,
    Failed(bool),
    EndedBy(EndedBy),
    DnsError(DnsError),
    /// Of the number in this column.
    AtLeast(Column, u32),
}

impl Condition {
    /// The kernel keeps this many bytes of a process's name.
    pub const COMM_LEN: usize = 15;
    /// The length of the container IDs that `docker ps` shows.
    pub const SHORT_ID_LEN: usize = 12;

    pub fn new(attribute: Attribute, side: Side, value: &str) -> Result<Self, ParseError> {
        let text = value.trim();
        let not = |expected| ParseError::new(value, expected);
        let name = |test| if text.is_empty() { Err(not("a name")) } else { Ok(test) };
        let time = || micros(text).ok_or_else(|| not("a time of up to an hour, such as 500us, 50ms or 1.5s"));
        if !attribute.sides().contains(&side) {
            return Err(ParseError::new(&attribute.flag(side), "a filter: it has no such form"));
        }
        let test =
            match attribute {
                Attribute::Namespace => name(Test::Namespace)?,
                Attribute::Pod => pod(text).ok_or_else(|| not("a pod such as cart, shop/cart or shop/"))?,
                Attribute::Workload => qualified(text)
                    .map(|(qualifier, name)| Test::Workload { qualifier, name })
                    .ok_or_else(|| not("a workload such as cart, shop/cart or deployment/cart"))?,
                Attribute::Service => qualified(text)
                    .map(|(namespace, name)| Test::Service { namespace, name })
                    .ok_or_else(|| not("a Service such as web or shop/web"))?,
                Attribute::Fqdn | Attribute::Sni => {
                    name(Test::Fqdn(text.trim_end_matches('.').to_ascii_lowercase()))?
                }
                Attribute::Label => Test::Label(text.parse()?),
                Attribute::Ip => Test::Ip(network(text).ok_or_else(|| {
                    not("an address or range such as 192.0.2.11, 10.244.0.0/16 or fd00::/8")
                })?),
                Attribute::Port => Test::Port(
                    ports(text).ok_or_else(|| not("a port from 0 to 65535, or a range such as 8000-8999"))?,
                ),
                Attribute::Proto => Test::Proto(text.parse()?),
                Attribute::Direction => Test::Direction(text.parse()?),
                Attribute::Outcome => Test::Outcome(text.parse()?),
                Attribute::Process => name(Test::Process)?,
                Attribute::Pid => Test::Pid(text.parse().map_err(|_| not("a process ID such as 4121"))?),
                Attribute::Container => name(Test::Container)?,
                Attribute::Unit => name(Test::Unit)?,
                Attribute::Kind => Test::Kind(text.parse()?),
                Attribute::Node => name(Test::Node)?,
                Attribute::User => Test::User(if text == "root" {
                    0
                } else {
                    text.parse().map_err(|_| not("a user's ID such as 1000, or root"))?
                }),
                Attribute::Exe => name(Test::Exe)?,
                Attribute::Image => name(Test::Image)?,
                Attribute::Failed => {
                    Test::Failed(text.to_ascii_lowercase().parse().map_err(|_| not("true or false"))?)
                }
                Attribute::EndedBy => Test::EndedBy(text.parse()?),
                Attribute::DnsError => Test::DnsError(text.parse()?),
                Attribute::MinConnect => Test::AtLeast(Column::ConnectUs, time()?),
                Attribute::MinRtt => Test::AtLeast(Column::RttUs, time()?),
                Attribute::MinResponse => Test::AtLeast(Column::ResponseUs, time()?),
                Attribute::MinRetransmits => {
                    Test::AtLeast(Column::Retransmits, text.parse().map_err(|_| not("a number such as 1"))?)
                }
            };
        Ok(Self { attribute, side, negated: false, text: text.to_owned(), test })
    }

    /// Reads what [`Self::key`] and [`Self::value`] wrote.
    pub fn from_pair(key: &str, value: &str) -> Result<Self, ParseError> {
        let (negated, flag) = key.strip_prefix("not-").map_or((false, key), |flag| (true, flag));
        let (side, attribute) = match flag.split_once('-') {
            Some(("from", attribute)) => (Side::From, attribute),
            Some(("to", attribute)) => (Side::To, attribute),
            _ => (Side::Either, flag),
        };
        Ok(Self { negated, ..Self::new(attribute.parse()?, side, value)? })
    }

    /// As typed: `port=80,443` is short for two, except where a comma can be part of one value.
    pub fn list(key: &str, values: &str) -> Result<Vec<Self>, ParseError> {
        let splits =
            ![Attribute::Label, Attribute::Process, Attribute::Exe].iter().any(|it| key.ends_with(it.name()));
        values.split(|c| c == ',' && splits).map(|value| Self::from_pair(key, value)).collect()
    }

    #[must_use]
    pub fn negate(self) -> Self {
        Self { negated: !self.negated, ..self }
    }

    pub fn key(&self) -> String {
        format!("{}{}", if self.negated { "not-" } else { "" }, self.attribute.flag(self.side))
    }

    pub fn value(&self) -> &str {
        &self.text
    }

    /// What it looks at, and at which end.
    pub fn subject(&self) -> (Attribute, Side) {
        (self.attribute, self.side)
    }

    pub fn test(&self) -> &Test {
        &self.test
    }

    pub(super) fn same_flag(&self, other: &Self) -> bool {
        (self.subject(), self.negated) == (other.subject(), other.negated)
    }

    /// Whether it is one of the plain flags that together name a workload, at one end.
    pub(super) fn names_workload(&self) -> bool {
        self.side == Side::Either
            && matches!(
                self.test,
                Test::Namespace | Test::Pod { .. } | Test::Workload { .. } | Test::Label(_) | Test::Container
            )
    }

    /// Takes no account of negation, or of its side.
    pub(super) fn holds(&self, record: &Record, end: &End) -> bool {
        let (text, who) = (self.text.as_str(), &*end.party.identity);
        let name_of = |kind| who.name.as_deref().filter(|_| who.kind == kind);
        let mut addresses = end.addresses.iter().flatten();
        match &self.test {
            Test::Namespace => who.namespace.as_deref() == Some(text),
            Test::Pod { namespace, prefix } => {
                name_of(Kind::Pod).is_some_and(|name| name.starts_with(prefix))
                    && (namespace.is_none() || *namespace == who.namespace)
            }
            Test::Workload { qualifier, name } => {
                let is_its_kind = |asked: &String| {
                    who.workload_kind.as_ref().is_some_and(|kind| kind.eq_ignore_ascii_case(asked))
                };
                who.workload.as_ref() == Some(name)
                    && qualifier
                        .as_ref()
                        .is_none_or(|asked| who.namespace.as_ref() == Some(asked) || is_its_kind(asked))
            }
            Test::Service { namespace, name } => {
                who.service.as_ref() == Some(name)
                    && (namespace.is_none() || *namespace == who.service_namespace)
            }
            Test::Fqdn(pattern) => {
                self.attribute.name_in(record).is_some_and(|name| fits_pattern(name, pattern))
            }
            // Otherwise `app!=web` would match every connection to the outside, web's too.
            Test::Label(selector) => {
                matches!(who.kind, Kind::Pod | Kind::Container) && selector.holds_for(|key| who.label(key))
            }
            Test::Ip(range) => addresses.any(|address| range.contains(&address.ip)),
            Test::Port(ports) => {
                addresses.any(|address| address.port.is_some_and(|port| ports.contains(&port)))
            }
            Test::Proto(proto) => record.proto == *proto,
            Test::Direction(direction) => record.direction == *direction,
            Test::Outcome(outcome) => record.outcome == *outcome,
            Test::Process => end.party.process.as_deref().is_some_and(|process| {
                process == text || (process.len() == Self::COMM_LEN && text.starts_with(process))
            }),
            Test::Pid(pid) => end.party.pid == Some(*pid),
            Test::Container => {
                let id = who.uid.as_deref().filter(|_| who.kind == Kind::Container);
                [who.container.as_deref(), name_of(Kind::Container)].contains(&Some(text))
                    || (text.len() >= Self::SHORT_ID_LEN && id.is_some_and(|id| id.starts_with(text)))
            }
            Test::Unit => name_of(Kind::Unit)
                .is_some_and(|name| name == text || name.strip_suffix(".service") == Some(text)),
            Test::Kind(kind) => who.kind == *kind,
            Test::User(id) => end.party.program.user().and_then(|user| user.parse().ok()) == Some(*id),
            Test::Exe => end.party.program.exe().is_some_and(|path| fits_pattern(path, text)),
            Test::Image => who.image.as_deref().is_some_and(|image| fits_pattern(image, text)),
            Test::Failed(has_failed) => record.has_failed() == *has_failed,
            Test::EndedBy(end) => record.signs.ended_by.is_some_and(|own| end.includes(own)),
            Test::DnsError(error) => record.dns_error == Some(*error),
            Test::AtLeast(column, least) => {
                matches!(column.get(record), Value::Number(number) if number >= (*least).into())
            }
            Test::Node => *record.node == *text || end.party.node.as_deref() == Some(text),
        }
    }
}

/// `name` or `qualifier/name`.
fn qualified(text: &str) -> Option<(Option<String>, String)> {
    let (qualifier, name) =
        text.split_once('/').map_or((None, text), |(qualifier, name)| (Some(qualifier), name));
    (!name.is_empty() && !name.contains('/') && qualifier != Some(""))
        .then(|| (qualifier.map(str::to_owned), name.to_owned()))
}

/// A `*` stands for any run of characters, dots included.
pub(super) fn fits_pattern(name: &str, pattern: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return name == pattern };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    inner
        .and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1)))
        .is_some()
}

fn micros(text: &str) -> Option<u32> {
    text.parse::<jiff::SignedDuration>().ok()?.as_micros().try_into().ok()
}

fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
}

fn pod(text: &str) -> Option<Test> {
    let (namespace, prefix) = text.split_once('/').unwrap_or(("", text));
    let namespace = (!namespace.is_empty()).then(|| namespace.to_owned());
    let names_something = namespace.is_some() || !prefix.is_empty();
    (names_something && !prefix.contains(['/', '*']))
        .then(|| Test::Pod { namespace, prefix: prefix.to_owned() })
}

/// Records hold mapped IPv4 as IPv4, so a range of mapped addresses becomes an IPv4 range.
fn network(text: &str) -> Option<IpNet> {
    let (address, length) = text.split_once('/').map_or((text, None), |(ip, length)| (ip, Some(length)));
    let typed: IpAddr =
        address.strip_prefix('[').map_or(Some(address), |ip| ip.strip_suffix(']'))?.parse().ok()?;
    let ip = typed.to_canonical();
    let Some(length) = length else { return Some(ip.into()) };
    IpNet::new(ip, length.parse::<u8>().ok()?.checked_sub(if ip == typed { 0 } else { 96 })?).ok()
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key(), self.text)
    }
}

impl FromStr for Condition {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let pair =
            text.split_once('=').ok_or_else(|| ParseError::new(text, "a condition such as port=443"))?;
        Self::from_pair(pair.0, pair.1)
    }
}

serde_as_text!(Condition);
