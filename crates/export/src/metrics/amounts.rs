//! What rows add to the counters. No I/O.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::ops::AddAssign;
use std::time::Duration;

use podwire_model::{Attribute, Direction, Filter, Outcome, Query, Record};
use podwire_store::Sealed;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::pairs::{Pair, Traffic, Workload, traffic_by_pair};

/// A target that fails again within this time is not new.
const TARGET_MEMORY: Duration = Duration::from_secs(600);
/// Further targets all count as new.
const MAX_TARGETS: usize = 100_000;

/// A filter whose connections are counted by their owners.
#[derive(Clone, Debug)]
pub struct NamedFilter {
    pub name: String,
    pub filter: Filter,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Amounts {
    pub(super) bytes: u64,
    pub(super) packets: u64,
    pub(super) connections: u64,
    pub(super) failures: u64,
    pub(super) retransmits: u64,
    pub(super) rtt_micros: u64,
    pub(super) rtt_samples: u64,
}

/// What a series counts.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Family {
    Pairs,
    /// As failures, the targets at which an owner has newly failed.
    Targets,
    Filter(String),
}

/// An owner is the first of its pair. The overflow has none.
pub(super) type Subject = (Family, Option<Pair>);

pub(super) struct Sorter {
    pub(super) filters: Vec<NamedFilter>,
    targets: HashSet<u64>,
    hasher: RandomState,
    cleared: Instant,
}

impl AddAssign for Amounts {
    fn add_assign(&mut self, more: Self) {
        for (own, more) in [
            (&mut self.bytes, more.bytes),
            (&mut self.packets, more.packets),
            (&mut self.connections, more.connections),
            (&mut self.failures, more.failures),
            (&mut self.retransmits, more.retransmits),
            (&mut self.rtt_micros, more.rtt_micros),
            (&mut self.rtt_samples, more.rtt_samples),
        ] {
            *own = own.saturating_add(more);
        }
    }
}

impl Sorter {
    pub(super) fn new() -> Self {
        Self {
            filters: Vec::new(),
            targets: HashSet::new(),
            hasher: RandomState::new(),
            cleared: Instant::now(),
        }
    }

    pub(super) fn sort(&mut self, rows: &[Sealed]) -> HashMap<Subject, Amounts> {
        if self.cleared.elapsed() >= TARGET_MEMORY {
            (self.targets, self.cleared) = (HashSet::new(), Instant::now());
        }
        let mut added = HashMap::<_, Amounts>::new();
        let mut add = |family, pair: Pair, amounts| {
            // It is no label, so it must not tell two series apart.
            *added
                .entry((family, Some(pair.map(|end| Workload { region: String::new(), ..end }))))
                .or_default() += amounts;
        };
        for row in rows {
            let record = &row.interval.record;
            let owner = || [Workload::of(&record.owner), Workload::nobody()];
            for (pair, Traffic { bytes, packets, connections }) in traffic_by_pair(row) {
                add(Family::Pairs, pair, Amounts { bytes, packets, connections, ..Amounts::default() });
            }
            health(row).for_each(|(pair, amounts)| add(Family::Pairs, pair, amounts));
            if has_failed(row) && self.is_a_new_target(record) {
                add(Family::Targets, owner(), Amounts { failures: 1, ..Amounts::default() });
            }
            for NamedFilter { name, filter } in self.filters.iter().filter(|it| it.filter.matches(record)) {
                // Some filters can pass only a connection's last row.
                let is_new = match filter.has(|it| it.is_of_the_whole_life() || it == Attribute::DnsError) {
                    true => row.interval.is_final && !row.is_correction,
                    false => row.is_first,
                };
                let bytes = record.counts.unwrap_or_default().bytes();
                add(
                    Family::Filter(name.clone()),
                    owner(),
                    Amounts { bytes, connections: is_new.into(), ..Amounts::default() },
                );
            }
        }
        added
    }

    fn is_a_new_target(&mut self, record: &Record) -> bool {
        let target = self.hasher.hash_one((record.local.ip, record.remote));
        let is_an_attempt = record.direction == Direction::Out && record.outcome != Outcome::Established;
        is_an_attempt
            && !self.targets.contains(&target)
            && (self.targets.len() >= MAX_TARGETS || self.targets.insert(target))
    }
}

fn has_failed(row: &Sealed) -> bool {
    row.interval.is_final && !row.is_correction && row.interval.record.has_failed()
}

/// Retransmits belong to their sender, and the rest to the client.
fn health(row: &Sealed) -> impl Iterator<Item = (Pair, Amounts)> {
    let record = &row.interval.record;
    let counts = record.counts.unwrap_or_default();
    let rtt = record.signs.rtt_us.filter(|_| counts.packets() > 0);
    let has_news = rtt.is_some() || counts.retransmits > 0 || has_failed(row);
    let both = has_news.then(|| Query::of_every_node().count(record)).flatten().map(|counted| {
        let sent = Amounts { retransmits: counts.retransmits, ..Amounts::default() };
        let (rtt_micros, rtt_samples) = rtt.map_or((0, 0), |rtt| (rtt.get().into(), 1));
        let fared =
            Amounts { failures: has_failed(row).into(), rtt_micros, rtt_samples, ..Amounts::default() };
        let is_server = counted.like.direction == Direction::In;
        [(counted.share.sent, false, sent), (counted.share.connection, is_server, fared)].map(
            |(is_ours, is_turned, amounts)| {
                let (owner, peer) = (&counted.like.owner, &counted.like.peer);
                let pair = if is_turned { [peer, owner] } else { [owner, peer] };
                (is_ours && amounts != Amounts::default()).then(|| (pair.map(Workload::of), amounts))
            },
        )
    });
    both.into_iter().flatten().flatten()
}
