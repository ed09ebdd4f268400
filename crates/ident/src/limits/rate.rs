//! Limits on how often things happen. Times are since any fixed moment.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use super::Source;

/// 20,000 queries a second for a source.
const QUERY: Duration = Duration::from_micros(50);
/// 1,000 a second that name nobody. An honest client asks about connections that it has; a scan does not.
const MISS: Duration = Duration::from_millis(1);
/// All sources together may ask as much as this many.
const TOTAL_SHARES: u32 = 2;
const BURST: Duration = Duration::from_secs(1);
/// Sources share this many budgets, by a keyed hash, so that no number of them takes more memory.
const BUDGETS: usize = 4096;

/// Time that is spent ahead, and comes back as it passes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Budget {
    spent_until: Duration,
}

impl Budget {
    pub(crate) fn debt(self, now: Duration) -> Duration {
        self.spent_until.saturating_sub(now)
    }

    pub(crate) fn spend(&mut self, cost: Duration, now: Duration) {
        self.spent_until = self.spent_until.max(now) + cost;
    }
}

/// Makes queries past the rate wait for their turn. Each connection has at most one waiting, so the
/// limits on connections bound the wait.
pub(crate) struct Pacer {
    hasher: RandomState,
    sources: Vec<Budget>,
    total: Budget,
}

impl Pacer {
    pub(crate) fn new() -> Self {
        Self {
            hasher: RandomState::new(),
            sources: vec![Budget::default(); BUDGETS],
            total: Budget::default(),
        }
    }

    /// How long this query has to wait. It pays for a miss, until it turns out not to be one.
    pub(crate) fn begin(&mut self, source: Source, now: Duration) -> Duration {
        let debt = self.of(source).debt(now).max(self.total.debt(now));
        self.of(source).spend(MISS, now);
        self.total.spend(MISS / TOTAL_SHARES, now);
        debt.saturating_sub(BURST)
    }

    /// The query was about a real connection.
    pub(crate) fn hit(&mut self, source: Source) {
        let refund = |budget: &mut Budget, by| budget.spent_until = budget.spent_until.saturating_sub(by);
        refund(self.of(source), MISS - QUERY);
        refund(&mut self.total, (MISS - QUERY) / TOTAL_SHARES);
    }

    fn of(&mut self, source: Source) -> &mut Budget {
        &mut self.sources[self.hasher.hash_one(source) as usize % BUDGETS]
    }
}

#[cfg(test)]
mod tests {
    use super::super::source;
    use super::*;

    /// How many whole seconds pass while `sources` take turns to ask, each as soon as it may.
    fn seconds_for(queries: usize, sources: &[Source], are_hits: bool) -> u64 {
        let (mut pacer, mut now) = (Pacer::new(), Duration::ZERO);
        for &source in sources.iter().cycle().take(queries) {
            now += pacer.begin(source, now);
            if are_hits {
                pacer.hit(source);
            }
        }
        now.as_secs()
    }

    #[test]
    fn a_scan_is_slowed_long_before_honest_queries_are() {
        let one = [source("192.0.2.1")];
        assert_eq!(seconds_for(10_500, &one, false), 9);
        assert_eq!(seconds_for(10_500, &one, true), 0);
        assert_eq!(seconds_for(110_000, &one, true), 4);
    }

    #[test]
    fn many_sources_share_the_total() {
        let many: Vec<_> = (1..=100).map(|host| source(&format!("192.0.2.{host}"))).collect();
        assert_eq!(seconds_for(11_000, &many, false), 4);
    }

    #[test]
    fn one_scanner_delays_nobody_else() {
        let (mut pacer, mut now, scanner) = (Pacer::new(), Duration::ZERO, source("192.0.2.1"));
        for _ in 0..5000 {
            now += pacer.begin(scanner, now);
        }
        // Any one of them could share the scanner's budget by chance.
        let waits = ["192.0.2.2", "192.0.2.3", "192.0.2.4"].map(|ip| pacer.begin(source(ip), now));
        assert!(waits.contains(&Duration::ZERO), "{waits:?}");
    }
}
