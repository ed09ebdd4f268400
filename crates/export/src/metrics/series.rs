//! The counters of traffic, and their bound. No I/O.
//!
//! `rate` sees only what a series gains between two scrapes. So a new one shows zero until every scraper has had
//! that, and an old one stays until every scraper has had its last value.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::amounts::{Amounts, Family, Subject};

const USUAL_SCRAPE_INTERVAL: Duration = Duration::from_secs(60);
/// One for each of a pair of servers, however seldom they come.
const SCRAPES: u8 = 2;

#[derive(Clone, Copy, Debug)]
pub struct SeriesLimits {
    /// The traffic of further pairs goes to the overflow series.
    pub max_pairs: usize,
    /// A pair is removed once it has been silent for this long.
    pub expiry: Duration,
}

#[derive(Clone)]
pub(super) struct Series {
    pub(super) limits: SeriesLimits,
    /// The longest of any scraper.
    pub(super) scrape_interval: Duration,
    pub(super) counters: HashMap<Subject, Counter>,
}

#[derive(Clone, Copy)]
pub(super) struct Counter {
    pub(super) total: Amounts,
    /// It still shows zero.
    pub(super) is_held: bool,
    last_heard: Instant,
    /// When the value that it shows was first scraped, and how often since.
    scraped: Option<(Instant, u8)>,
}

impl Series {
    pub(super) fn new(limits: SeriesLimits, now: Instant) -> Self {
        let mut series = Self { limits, scrape_interval: USUAL_SCRAPE_INTERVAL, counters: HashMap::new() };
        series.add_overflows([Family::Pairs, Family::Targets], now);
        series
    }

    pub(super) fn add_overflows(&mut self, families: impl IntoIterator<Item = Family>, now: Instant) {
        self.counters.extend(
            families.into_iter().map(|family| ((family, None), Counter::new(Amounts::default(), true, now))),
        );
    }

    /// The series of pairs, or of owners, other than the overflow. Each kind has the whole bound.
    pub(super) fn count(&self, of_pairs: bool) -> usize {
        self.counters
            .keys()
            .filter(|(family, pair)| pair.is_some() && (*family == Family::Pairs) == of_pairs)
            .count()
    }

    /// Says whether anything has changed.
    pub(super) fn add(&mut self, added: HashMap<Subject, Amounts>, now: Instant) -> bool {
        let (mut has_changed, mut taken) =
            (!added.is_empty(), [false, true].map(|of_pairs| self.count(of_pairs)));
        // The last places go to the largest.
        let mut added: Vec<_> = added.into_iter().collect();
        added.sort_unstable_by_key(|(_, amounts)| std::cmp::Reverse(amounts.bytes));
        for (mut subject, amounts) in added {
            if !self.counters.contains_key(&subject) {
                let taken = &mut taken[usize::from(subject.0 == Family::Pairs)];
                subject.1 = subject.1.filter(|_| *taken < self.limits.max_pairs);
                *taken += 1;
            }
            let counter = self.counters.entry(subject).or_insert(Counter::new(Amounts::default(), true, now));
            counter.total += amounts;
            counter.last_heard = now;
            counter.scraped = counter.scraped.filter(|_| counter.is_held);
        }
        // A scrape can be late.
        let round = self.scrape_interval.saturating_add(self.scrape_interval / 4);
        let all_have_seen = |counter: &Counter| {
            counter.scraped.is_some_and(|(first, count)| count >= SCRAPES && now - first >= round)
        };
        for counter in self.counters.values_mut() {
            if counter.is_held && all_have_seen(counter) {
                (counter.is_held, counter.scraped) = (false, None);
                has_changed = true;
            }
        }
        let before = self.counters.len();
        self.counters.retain(|(_, pair), it| {
            pair.is_none() || !all_have_seen(it) || now - it.last_heard < self.limits.expiry
        });
        has_changed || self.counters.len() < before
    }

    /// Notes that a scraper has been shown every counter.
    pub(super) fn scrape(&mut self, now: Instant) {
        for counter in self.counters.values_mut() {
            let (_, count) = counter.scraped.get_or_insert((now, 0));
            *count = count.saturating_add(1);
        }
    }
}

impl Counter {
    pub(super) fn new(total: Amounts, is_held: bool, now: Instant) -> Self {
        Self { total, is_held, last_heard: now, scraped: None }
    }

    pub(super) fn shown(&self) -> Amounts {
        if self.is_held { Amounts::default() } else { self.total }
    }
}
