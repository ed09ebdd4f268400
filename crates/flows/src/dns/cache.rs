//! Which name led each cgroup to each address, and when.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

/// About 12 MB, and twice that with the longest names.
pub(super) const MAX_ANSWERS: usize = 65_536;
/// Names that one cgroup got one address for in turn, as with a CDN.
const NAMES_PER_PAIR: usize = 8;
/// Programs keep an address for longer than they are told to.
const GRACE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Cache {
    pairs: BTreeMap<(IpAddr, u64), SmallVec<[Answer; 1]>>,
    answers: usize,
}

/// Times are on the monotonic clock.
struct Answer {
    name: Arc<str>,
    first: Duration,
    latest: Duration,
    good_until: Duration,
}

impl Cache {
    pub(super) fn insert(&mut self, address: IpAddr, cgroup: u64, name: &Arc<str>, at: Duration, ttl: u32) {
        if self.answers >= MAX_ANSWERS {
            self.make_room();
        }
        let good_until = at + Duration::from_secs(ttl.into()) + GRACE;
        let answers = self.pairs.entry((address, cgroup)).or_default();
        self.answers -= answers.len();
        match answers.last_mut() {
            Some(last) if last.name == *name => (last.latest, last.good_until) = (at, good_until),
            _ => answers.push(Answer { name: name.clone(), first: at, latest: at, good_until }),
        }
        if answers.len() > NAMES_PER_PAIR {
            answers.remove(0);
        }
        self.answers += answers.len();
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
                .pairs
                .range((address, 0)..=(address, u64::MAX))
                .filter(|((_, cgroup), _)| is_sibling(*cgroup));
            askers.filter_map(|(_, answers)| current(answers, at)).max_by_key(|answer| answer.latest.min(at))
        };
        let answer =
            self.pairs.get(&(address, own)).and_then(|answers| current(answers, at)).or_else(of_siblings);
        answer.map(|answer| answer.name.clone())
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.answers
    }

    /// Forgets the older half of the pairs of each cgroup that has many. The others hold less than half in all.
    fn make_room(&mut self) {
        let latest = |answers: &[Answer]| answers.last().map(|answer| answer.latest);
        let mut times = HashMap::<u64, Vec<_>>::new();
        for ((_, cgroup), answers) in &self.pairs {
            times.entry(*cgroup).or_default().extend(std::iter::repeat_n(latest(answers), answers.len()));
        }
        let many = self.answers / times.len().max(1) / 2;
        let median = |(cgroup, mut times): (u64, Vec<_>)| {
            let middle = times.len() / 2;
            (cgroup, *times.select_nth_unstable(middle).1)
        };
        let medians: HashMap<_, _> =
            times.into_iter().filter(|(_, times)| times.len() >= many).map(median).collect();
        self.pairs.retain(|(_, cgroup), answers| {
            medians.get(cgroup).is_none_or(|median| latest(answers) > *median)
        });
        self.answers = self.pairs.values().map(SmallVec::len).sum();
    }
}
