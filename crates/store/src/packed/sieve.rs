//! What is remembered of rows that are gone: two Bloom filters, over their addresses and their ports.
//!
//! A sieve may wrongly say that a question could have matched, but never that it could not.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use podwire_model::{Direction, Endpoint, Question, Record};
use rusqlite::Result;

use super::block::put_address;
use super::{checked, with_checksum};
use crate::connection::Span;
use crate::error::malformed;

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
}

pub(crate) struct SieveBuilder {
    pub(crate) span: Span,
    pub(crate) rows: usize,
    addresses: HashSet<u64>,
    ports: HashSet<u64>,
}

impl SieveBuilder {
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
            record.outside_unknown.then(|| mark(Role::OursUnknown, unspecified(record.local.ip))),
            record.backend_unknown.then(|| mark(Role::TheirsUnknown, Ipv4Addr::UNSPECIFIED.into())),
        ];
        self.addresses.extend(marks.into_iter().flatten().flatten());
    }

    pub(crate) fn finish(self) -> Sieve {
        Sieve { addresses: Bloom::of(&self.addresses), ports: Some(Bloom::of(&self.ports)) }
    }

    fn note(&mut self, role: Role, end: Endpoint) {
        self.addresses.insert(key(role, end.ip, None));
        self.ports.extend(end.port.map(|port| key(role, end.ip, Some(port))));
    }
}

pub(crate) struct Sieve {
    addresses: Bloom,
    /// `None` stands for every port.
    ports: Option<Bloom>,
}

impl Sieve {
    pub(crate) fn stored(addresses: Vec<u8>, ports: Option<Vec<u8>>) -> Result<Self> {
        Ok(Self { addresses: Bloom::stored(addresses)?, ports: ports.map(Bloom::stored).transpose()? })
    }

    pub(crate) fn into_columns(self) -> (Vec<u8>, Option<Vec<u8>>) {
        (with_checksum(self.addresses.0), self.ports.map(|ports| with_checksum(ports.0)))
    }

    /// One of the smallest size for all of `sieves`, which knows no ports.
    pub(crate) fn faded(sieves: &[Self]) -> Self {
        let mut folded = vec![0; SMALLEST];
        for (place, byte) in sieves.iter().flat_map(|sieve| sieve.addresses.0.iter().enumerate()) {
            folded[place % SMALLEST] |= byte;
        }
        Self { addresses: Bloom(folded), ports: None }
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
        (question.address.is_none_or(may_be_ours) && question.peer.is_none_or(may_be_theirs))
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

struct Bloom(Vec<u8>);

impl Bloom {
    fn of(keys: &HashSet<u64>) -> Self {
        let mut bytes = vec![0; (keys.len() * BITS_PER_KEY / 8).next_power_of_two().clamp(SMALLEST, LARGEST)];
        let size = bytes.len();
        keys.iter().flat_map(|key| bits(*key, size)).for_each(|(place, bit)| bytes[place] |= bit);
        Self(bytes)
    }

    fn stored(bytes: Vec<u8>) -> Result<Self> {
        let bytes = checked(bytes)?;
        if bytes.len().is_power_of_two() { Ok(Self(bytes)) } else { Err(malformed("summary")) }
    }

    fn has(&self, key: u64) -> bool {
        bits(key, self.0.len()).all(|(place, bit)| self.0[place] & bit != 0)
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
    put_address(&mut bytes, ip);
    bytes.extend(port.into_iter().flat_map(u16::to_be_bytes));
    let fnv = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    let hash = bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, fnv);
    let hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ (hash >> 31)
}
