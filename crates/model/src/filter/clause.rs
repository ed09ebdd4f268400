//! All the values of one flag, with an index that keeps a long list quick.

use std::net::IpAddr;
use std::sync::OnceLock;

use foldhash::HashMap;

use super::condition::fits_pattern;
use super::{Attribute, Condition, End, Side, Test};
use crate::{QueryError, Record};

/// So many are tried one by one.
const FEW: usize = 8;
/// The index cannot tell these apart, so each is tried.
pub(crate) const MAX_ALIKE: usize = 1000;

/// Holds where any of its conditions does. Its `holds_for_` methods take no account of its side or of negation.
#[derive(Clone, Debug)]
pub struct Clause {
    /// Never empty.
    conditions: Vec<Condition>,
    index: OnceLock<Index>,
}

#[derive(Clone, Debug, Default)]
struct Index {
    /// In order, and apart.
    addresses: Vec<(IpAddr, IpAddr)>,
    /// The same for ports or pids.
    numbers: Vec<(u32, u32)>,
    /// Places in the list, by a text that whatever matches them has.
    names: HashMap<Box<[u8]>, Vec<usize>>,
    /// A bit for the length of each of those texts, modulo 128. It spares most look-ups.
    lengths: u128,
}

impl Clause {
    pub(super) fn new(condition: Condition) -> Self {
        Self { conditions: vec![condition], index: OnceLock::new() }
    }

    pub(super) fn push(&mut self, condition: Condition) {
        self.conditions.push(condition);
        self.index.take();
    }

    pub fn conditions(&self) -> &[Condition] {
        &self.conditions
    }

    pub fn subject(&self) -> (Attribute, Side) {
        self.first().subject()
    }

    pub fn is_negated(&self) -> bool {
        self.first().negated
    }

    /// Whether it is one of the plain flags that together name a workload, at one end.
    pub fn names_workload(&self) -> bool {
        !self.is_negated() && self.first().names_workload()
    }

    /// The same, or a plain flag that names a process or a unit.
    pub fn names_party(&self) -> bool {
        self.names_workload() || self.subject().0.is_of_what_runs() && !self.is_negated()
    }

    /// The first and last address of each range, in order and apart.
    pub fn address_ranges(&self) -> &[(IpAddr, IpAddr)] {
        &self.index().addresses
    }

    /// The same for its ports or pids.
    pub fn number_ranges(&self) -> &[(u32, u32)] {
        &self.index().numbers
    }

    pub fn holds_for_address(&self, ip: IpAddr) -> bool {
        is_within(self.address_ranges(), ip)
    }

    /// For a port, a pid or a time.
    pub fn holds_for_number(&self, number: u32) -> bool {
        is_within(self.number_ranges(), number)
    }

    pub fn holds_for_dns(&self, name: &str) -> bool {
        let fits = |it: &Condition| matches!(it.test(), Test::Fqdn(pattern) if fits_pattern(name, pattern));
        self.any((0..=name.len()).map(|cut| &name.as_bytes()[cut..]), fits)
    }

    pub(super) fn first(&self) -> &Condition {
        &self.conditions[0]
    }

    pub(super) fn check(&self) -> Result<(), QueryError> {
        match self.index().names.values().any(|alike| alike.len() > MAX_ALIKE) {
            true => Err(QueryError::TooManyPatterns(self.subject().0)),
            false => Ok(()),
        }
    }

    /// Takes no account of negation.
    pub(super) fn holds(&self, record: &Record, end: &End) -> bool {
        let (attribute, side) = self.subject();
        if side != Side::Either && side != end.side {
            return false;
        }
        let (who, mut addresses) = (&*end.party.identity, end.addresses.iter().flatten());
        let name = who.name.as_deref();
        // What is looked up whole, and what by each of its beginnings.
        let (whole, begun) = match attribute {
            Attribute::Ip => return addresses.any(|it| self.holds_for_address(it.ip)),
            Attribute::Port => {
                return addresses.filter_map(|it| it.port).any(|it| self.holds_for_number(it.into()));
            }
            Attribute::Pid => return end.party.pid.is_some_and(|pid| self.holds_for_number(pid)),
            Attribute::Fqdn | Attribute::Sni => {
                return attribute.name_in(record).is_some_and(|name| self.holds_for_dns(name));
            }
            Attribute::Namespace => ([who.namespace.as_deref(), None], None),
            Attribute::Pod => ([None, None], name),
            Attribute::Workload => ([who.workload.as_deref(), None], None),
            Attribute::Service => ([who.service.as_deref(), None], None),
            Attribute::Process => ([None, None], end.party.process.as_deref()),
            Attribute::Container => ([who.container.as_deref(), name], who.uid.as_deref()),
            Attribute::Unit => ([name, name.and_then(|name| name.strip_suffix(".service"))], None),
            Attribute::Node => ([Some(&*record.node), end.party.node.as_deref()], None),
            _ => ([Some(""), None], None),
        };
        let beginnings =
            begun.into_iter().flat_map(|text| (0..=text.len()).map(|cut| &text.as_bytes()[..cut]));
        let keys = whole.into_iter().flatten().map(str::as_bytes).chain(beginnings);
        self.any(keys, |condition| condition.holds(record, end))
    }

    /// Whatever passes `test` must be indexed under one of `keys`.
    fn any<'a>(&self, keys: impl Iterator<Item = &'a [u8]>, test: impl Fn(&Condition) -> bool) -> bool {
        if self.conditions.len() <= FEW || matches!(self.first().test(), Test::AtLeast(..)) {
            return self.conditions.iter().any(test);
        }
        let Index { names, lengths, .. } = self.index();
        let keys = keys.filter(|key| lengths & length_bit(key) != 0);
        keys.filter_map(|key| names.get(key)).flatten().any(|place| test(&self.conditions[*place]))
    }

    fn index(&self) -> &Index {
        self.index.get_or_init(|| {
            let mut index = Index::default();
            let mut seen = foldhash::HashSet::default();
            for (place, condition) in self.conditions.iter().enumerate() {
                match condition.test() {
                    Test::Ip(range) => index.addresses.push((range.network(), range.broadcast())),
                    Test::Port(ports) => index.numbers.push(((*ports.start()).into(), (*ports.end()).into())),
                    Test::Pid(pid) => index.numbers.push((*pid, *pid)),
                    Test::AtLeast(_, least) => index.numbers.push((*least, u32::MAX)),
                    _ if !seen.insert(condition.value()) => {}
                    _ => index.names.entry(key_of(condition).into()).or_default().push(place),
                }
            }
            index.lengths = index.names.keys().fold(0, |bits, key| bits | length_bit(key));
            join_overlaps(&mut index.addresses);
            join_overlaps(&mut index.numbers);
            index
        })
    }
}

impl PartialEq for Clause {
    fn eq(&self, other: &Self) -> bool {
        self.conditions == other.conditions
    }
}

impl Eq for Clause {}

fn length_bit(key: &[u8]) -> u128 {
    1 << (key.len() % 128)
}

fn key_of(condition: &Condition) -> &[u8] {
    let text = condition.value().as_bytes();
    match condition.test() {
        Test::Namespace | Test::Container | Test::Unit | Test::Node => text,
        Test::Pod { prefix: name, .. } | Test::Workload { name, .. } | Test::Service { name, .. } => {
            name.as_bytes()
        }
        Test::Fqdn(pattern) => pattern.rsplit('*').next().unwrap_or_default().as_bytes(),
        Test::Process => &text[..text.len().min(Condition::COMM_LEN)],
        _ => &[],
    }
}

fn join_overlaps<T: Ord + Copy>(ranges: &mut Vec<(T, T)>) {
    ranges.sort_unstable();
    ranges.dedup_by(|later, earlier| {
        let overlaps = later.0 <= earlier.1;
        if overlaps {
            earlier.1 = earlier.1.max(later.1);
        }
        overlaps
    });
}

fn is_within<T: Ord + Copy>(ranges: &[(T, T)], value: T) -> bool {
    ranges.get(ranges.partition_point(|(_, last)| *last < value)).is_some_and(|(first, _)| *first <= value)
}
