//! What is to be done next, and what is to be done later.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

/// A queue in which each key stands at most once.
pub(crate) struct UniqueQueue<K> {
    order: VecDeque<K>,
    listed: BTreeSet<K>,
}

impl<K: Copy + Ord> UniqueQueue<K> {
    pub(crate) fn new() -> Self {
        Self { order: VecDeque::new(), listed: BTreeSet::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.order.len()
    }

    pub(crate) fn add(&mut self, key: K) {
        if self.listed.insert(key) {
            self.order.push_back(key);
        }
    }

    pub(crate) fn pop(&mut self) -> Option<K> {
        self.order.pop_front().inspect(|key| _ = self.listed.remove(key))
    }
}

/// At most one deadline for each key.
pub(crate) struct Timers<K> {
    order: BTreeSet<(Instant, K)>,
    deadlines: BTreeMap<K, Instant>,
}

impl<K: Copy + Ord> Timers<K> {
    pub(crate) fn new() -> Self {
        Self { order: BTreeSet::new(), deadlines: BTreeMap::new() }
    }

    /// Keeps an earlier deadline: whoever is woken early looks at its state, and sets the next.
    pub(crate) fn wake_by(&mut self, key: K, deadline: Instant) {
        if self.deadlines.get(&key).is_none_or(|set| deadline < *set) {
            self.cancel(key);
            self.deadlines.insert(key, deadline);
            self.order.insert((deadline, key));
        }
    }

    pub(crate) fn cancel(&mut self, key: K) {
        if let Some(deadline) = self.deadlines.remove(&key) {
            self.order.remove(&(deadline, key));
        }
    }

    pub(crate) fn next(&self) -> Option<Instant> {
        self.order.first().map(|(deadline, _)| *deadline)
    }

    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<K> {
        let (_, key) = *self.order.first().filter(|(deadline, _)| *deadline <= now)?;
        self.cancel(key);
        Some(key)
    }
}
