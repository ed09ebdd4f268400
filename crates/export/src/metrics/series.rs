//! The counters of traffic, and their bound. No I/O.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use podwire_store::Sealed;

use crate::pairs::{Pair, Traffic, Workload, traffic_by_pair};

#[derive(Clone, Copy, Debug)]
pub struct SeriesLimits {
    /// The traffic of further pairs goes to the overflow series.
    pub max_pairs: usize,
    /// A pair is removed once it has been silent for this long.
    pub expiry: Duration,
}

pub(super) struct Series {
    pub(super) limits: SeriesLimits,
    pub(super) pairs: HashMap<Pair, (Traffic, Instant)>,
    pub(super) overflow: Traffic,
}

impl Series {
    pub(super) fn new(limits: SeriesLimits) -> Self {
        Self { limits, pairs: HashMap::new(), overflow: Traffic::default() }
    }

    pub(super) fn add(&mut self, rows: &[Sealed], now: Instant) {
        let mut added = HashMap::<_, Traffic>::new();
        for (pair, traffic) in rows.iter().flat_map(traffic_by_pair) {
            // It is no label, so it must not tell two series apart.
            *added.entry(pair.map(|end| Workload { region: String::new(), ..end })).or_default() += traffic;
        }
        // The last places go to the largest.
        let mut added: Vec<_> = added.into_iter().collect();
        added.sort_unstable_by_key(|(_, traffic)| std::cmp::Reverse(traffic.bytes));
        for (pair, traffic) in added {
            if self.pairs.len() < self.limits.max_pairs || self.pairs.contains_key(&pair) {
                let (total, last_heard) = self.pairs.entry(pair).or_insert((Traffic::default(), now));
                *total += traffic;
                *last_heard = now;
            } else {
                self.overflow += traffic;
            }
        }
        self.pairs.retain(|_, (_, last_heard)| now.duration_since(*last_heard) < self.limits.expiry);
    }
}
