//! What is remembered of rows that are gone: two Bloom filters, over their addresses and their ports.
//!
//! A summary may wrongly say that a question could have matched, but never that it could not.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use podwire_model::{Direction, Endpoint, Gap, Question, Record};
use serde::{Deserialize, Serialize};

use crate::connection::Span;
use crate::gaps;

/// With these two, about one look-up in 300 is wrong at worst, until a filter reaches its largest size.
const BITS_PER_KEY: usize = 12;
const PROBES: u64 = 7;
/// Sizes are powers of two, so that a filter can be folded into a smaller one.
const SMALLEST: usize = 128;
const LARGEST: usize = 64 << 10;

/// The part that an address plays. The numbers are hashed into what is stored.
#[derive(Clone, Copy)]
enum Role {
    Ours = 0,
    Theirs = 1,
    /// A socket's own address, which NAT hid. It is the owner's alone, so its ports are not kept.
    Hidden = 2,
    /// The address of a pod whose connection a proxy took, which may then stand for any port and peer.
    Redirected = 3,
    /// Stands for every local end that is not known, under the unspecified address of its family.
    OursUnknown = 4,
    /// The same for remote ends, of either family.
    TheirsUnknown = 5,
    /// Stands for any end of a [summary](Record::summary).
    Any = 6,
}

pub(crate) struct SummaryBuilder {
    pub(crate) span: Span,
    pub(crate) rows: usize,
    addresses: HashSet<u64>,
    ports: HashSet<u64>,
}

impl SummaryBuilder {
    pub(crate) fn new() -> Self {
        Self { span: Span::EMPTY, rows: 0, addresses: HashSet::new(), ports: HashSet::new() }
    }

    /// Notes a row that `whois` would not have looked at.
    pub(crate) fn add_time(&mut self, span: Span) {
        (self.span, self.rows) = (self.span.joined(span), self.rows + 1);
    }

    /// Notes every end that [`Question::fit`] looks at.
    pub(crate) fn add(&mut self, record: &Record, span: Span) {
        self.add_time(span);
        self.note(Role::Ours, record.seen_as());
        self.note(Role::Theirs, record.remote);
        self.note(Role::Theirs, record.true_remote());
        if record.local != record.seen_as() {
            self.note(Role::Hidden, Endpoint { port: None, ..record.local });
        }
        if record.direction == Direction::Forward {
            self.note(Role::Ours, record.remote);
            self.note(Role::Theirs, record.local);
        }
        let marks = [
            record.is_redirected().then(|| mark(Role::Redirected, record.local.ip)),
            record.summary.then(|| mark(Role::Any, Ipv4Addr::UNSPECIFIED.into())),
            record.outside_unknown.then(|| mark(Role::OursUnknown, unspecified(record.local.ip))),
            record.backend_unknown.then(|| mark(Role::TheirsUnknown, Ipv4Addr::UNSPECIFIED.into())),
        ];
        self.addresses.extend(marks.into_iter().flatten().flatten());
    }

    pub(crate) fn finish(self, tenant: Option<&str>) -> Summary {
        Summary {
            tenant: tenant.map(str::to_owned),
            span: self.span,
            addresses: Bloom::of(&self.addresses),
            ports: Some(Bloom::of(&self.ports)),
        }
    }

    fn note(&mut self, role: Role, end: Endpoint) {
        self.addresses.insert(key(role, end.ip, None));
        self.ports.extend(end.port.map(|port| key(role, end.ip, Some(port))));
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Summary {
    /// Whose rows were evicted. `None` for the connections that went on into the next slice.
    pub(crate) tenant: Option<String>,
    pub(crate) span: Span,
    pub(crate) addresses: Bloom,
    /// `None` stands for every port.
    pub(crate) ports: Option<Bloom>,
}

impl Summary {
    /// One of the smallest size for all of a tenant's, which knows no ports.
    pub(crate) fn faded(tenant: &str, all: &[Self]) -> Self {
        let mut folded = vec![0; SMALLEST];
        for (place, byte) in all.iter().flat_map(|summary| summary.addresses.0.iter().enumerate()) {
            folded[place % SMALLEST] |= byte;
        }
        let span = all.iter().map(|summary| summary.span).fold(Span::EMPTY, Span::joined);
        Self { tenant: Some(tenant.to_owned()), span, addresses: Bloom(folded), ports: None }
    }

    /// What fading it would free.
    pub(crate) fn spare_bytes(&self) -> u64 {
        self.ports.as_ref().map_or(0, |ports| ports.0.len() + self.addresses.0.len()) as u64
    }

    pub(crate) fn gap(&self) -> Gap {
        match &self.tenant {
            Some(tenant) => Gap::evicted(tenant, self.span.earliest, self.span.latest),
            None => gaps::damaged(self.span),
        }
    }

    pub(crate) fn may_match(&self, question: &Question, is_the_nodes: bool) -> bool {
        let is_marked = |role, ip| mark(role, ip).into_iter().all(|key| self.addresses.has(key));
        let may_be_ours = |end: Endpoint| match is_the_nodes {
            _ if self.has(Role::Ours, end) => true,
            true => is_marked(Role::OursUnknown, unspecified(end.ip)),
            false => self.has(Role::Hidden, Endpoint { port: None, ..end }),
        };
        let may_be_theirs =
            |end| self.has(Role::Theirs, end) || is_marked(Role::TheirsUnknown, Ipv4Addr::UNSPECIFIED.into());
        (question.address.is_none_or(may_be_ours) && question.addressed_peer().is_none_or(may_be_theirs))
            || is_marked(Role::Any, Ipv4Addr::UNSPECIFIED.into())
            || (!is_the_nodes && question.address.is_some_and(|end| is_marked(Role::Redirected, end.ip)))
    }

    fn has(&self, role: Role, end: Endpoint) -> bool {
        let ports = self.ports.as_ref().filter(|_| end.port.is_some());
        self.addresses.has(key(role, end.ip, None))
            && ports.is_none_or(|ports| ports.has(key(role, end.ip, end.port)))
    }
}

/// Two keys, so that marks add next to nothing to the share of wrong look-ups.
fn mark(role: Role, ip: IpAddr) -> [u64; 2] {
    [None, Some(0)].map(|port| key(role, ip, port))
}

fn unspecified(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Bloom(pub(crate) Vec<u8>);

impl From<Bloom> for String {
    fn from(bloom: Bloom) -> Self {
        BASE64.encode(bloom.0)
    }
}

impl TryFrom<String> for Bloom {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        BASE64.decode(text).map(Self)
    }
}

impl Bloom {
    fn of(keys: &HashSet<u64>) -> Self {
        let mut bytes = vec![0; (keys.len() * BITS_PER_KEY / 8).next_power_of_two().clamp(SMALLEST, LARGEST)];
        let size = bytes.len();
        keys.iter().flat_map(|key| bits(*key, size)).for_each(|(place, bit)| bytes[place] |= bit);
        Self(bytes)
    }

    fn has(&self, key: u64) -> bool {
        self.0.is_empty() || bits(key, self.0.len()).all(|(place, bit)| self.0[place] & bit != 0)
    }
}

fn bits(key: u64, size: usize) -> impl Iterator<Item = (usize, u8)> {
    let hashes = (0..PROBES).map(move |probe| key.wrapping_add(probe.wrapping_mul((key >> 32) | 1)));
    hashes.map(move |hash| ((hash >> 3) as usize % size, 1 << (hash & 7)))
}

/// FNV-1a, and then SplitMix64's mix. It is part of the format, so no library's hash will do.
fn key(role: Role, ip: IpAddr, port: Option<u16>) -> u64 {
    let mut bytes = Vec::with_capacity(20);
    bytes.push(role as u8);
    match ip {
        IpAddr::V4(ip) => bytes.extend([4].into_iter().chain(ip.octets())),
        IpAddr::V6(ip) => bytes.extend([16].into_iter().chain(ip.octets())),
    }
    bytes.extend(port.into_iter().flat_map(u16::to_be_bytes));
    let fnv = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    let hash = bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, fnv);
    let hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ (hash >> 31)
}
