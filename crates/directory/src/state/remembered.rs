//! A map that keeps what was removed for a while.

use std::borrow::Borrow;
use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::time::Duration;

use super::timeline::Moment;

/// Longer than a conntrack entry outlives its pod, and than a record waits for its names.
pub(super) const RETENTION: Duration = Duration::from_secs(600);
/// Past this many of one sort, the longest gone are forgotten early.
pub(super) const MAX_GONE: usize = 16_384;

#[derive(Debug)]
pub(super) struct Remembered<K, V> {
    live: HashMap<K, V>,
    gone: HashMap<K, (Moment, V)>,
    /// Oldest first. A key that came back leaves an entry here that no longer matches `gone`.
    departures: VecDeque<(Moment, K)>,
}

impl<K, V> Default for Remembered<K, V> {
    fn default() -> Self {
        Self { live: HashMap::new(), gone: HashMap::new(), departures: VecDeque::new() }
    }
}

impl<K: Clone + Eq + Hash, V> Remembered<K, V> {
    pub(super) fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.live.get(key).or_else(|| self.gone.get(key).map(|(_, value)| value))
    }

    pub(super) fn live(&self) -> &HashMap<K, V> {
        &self.live
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &V> {
        self.live.values().chain(self.gone.values().map(|(_, value)| value))
    }

    /// The keys that were retired less than `span` before `now`.
    pub(super) fn lately_gone(&self, now: Moment, span: Duration) -> impl Iterator<Item = &K> {
        self.departures.iter().rev().take_while(move |(left, _)| now.since(*left) < span).map(|(_, key)| key)
    }

    pub(super) fn insert(&mut self, key: K, value: V) {
        self.gone.remove(&key);
        self.live.insert(key, value);
    }

    pub(super) fn retire(&mut self, key: &K, now: Moment) {
        if let Some((key, value)) = self.live.remove_entry(key) {
            self.bury(key, value, now);
        }
    }

    /// Retires whatever `live` lacks.
    pub(super) fn replace(&mut self, live: HashMap<K, V>, now: Moment) {
        for (key, value) in std::mem::replace(&mut self.live, live) {
            if !self.live.contains_key(&key) {
                self.bury(key, value, now);
            }
        }
    }

    pub(super) fn expire(&mut self, now: Moment) {
        while self.departures.front().is_some_and(|(left, _)| now.since(*left) > RETENTION) {
            self.forget_oldest();
        }
    }

    fn bury(&mut self, key: K, value: V, now: Moment) {
        if self.departures.len() >= MAX_GONE {
            self.forget_oldest();
        }
        self.departures.push_back((now, key.clone()));
        self.gone.insert(key, (now, value));
    }

    fn forget_oldest(&mut self) {
        if let Some((left, key)) = self.departures.pop_front()
            && self.gone.get(&key).is_some_and(|(latest, _)| *latest == left)
        {
            self.gone.remove(&key);
        }
    }
}
