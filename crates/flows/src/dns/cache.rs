//! Which name led each cgroup to each address, and when.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

/// About 12 MB.
pub(super) const MAX_PAIRS: usize = 65_536;
/// Names that one cgroup got one address for in turn, as with a CDN.
const NAMES_PER_PAIR: usize = 8;
/// Programs keep an address for longer than they are told to.
const GRACE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Cache(BTreeMap<(IpAddr, u64), SmallVec<[Answer; 1]>>);

/// Times are on the monotonic clock.
struct Answer {
    name: Arc<str>,
    first: Duration,
    latest: Duration,
    good_until: Duration,
}

impl Cache {
    pub(super) fn insert(&mut self, address: IpAddr, cgroup: u64, name: &Arc<str>, at: Duration, ttl: u32) {
        if self.0.len() >= MAX_PAIRS {
            self.forget_the_older_half();
        }
        let good_until = at + Duration::from_secs(ttl.into()) + GRACE;
        let answers = self.0.entry((address, cgroup)).or_default();
        match answers.last_mut() {
            Some(last) if last.name == *name => (last.latest, last.good_until) = (at, good_until),
            _ => answers.push(Answer { name: name.clone(), first: at, latest: at, good_until }),
        }
        if answers.len() > NAMES_PER_PAIR {
            answers.remove(0);
        }
    }

    /// The name that `own`, or else a sibling of it, had last been given `address` for at that time.
    pub(super) fn name(
        &self,
        address: IpAddr,
        at: Duration,
        own: u64,
        is_sibling: impl Fn(u64) -> bool,
    ) -> Option<Arc<str>> {
        fn current(answers: &[Answer], at: Duration) -> Option<&Answer> {
            answers.iter().rfind(|answer| answer.first <= at).filter(|answer| at <= answer.good_until)
        }
        let of_siblings = || {
            let askers = self
                .0
                .range((address, 0)..=(address, u64::MAX))
                .filter(|((_, cgroup), _)| is_sibling(*cgroup));
            askers.filter_map(|(_, answers)| current(answers, at)).max_by_key(|answer| answer.latest.min(at))
        };
        let answer =
            self.0.get(&(address, own)).and_then(|answers| current(answers, at)).or_else(of_siblings);
        answer.map(|answer| answer.name.clone())
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    fn forget_the_older_half(&mut self) {
        let latest = |answers: &[Answer]| answers.last().map(|answer| answer.latest);
        let mut times: Vec<_> = self.0.values().map(|answers| latest(answers)).collect();
        let (_, median, _) = times.select_nth_unstable(MAX_PAIRS / 2);
        self.0.retain(|_, answers| latest(answers) > *median);
    }
}
