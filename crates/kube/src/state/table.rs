//! The facts of one resource, each with its lifetime.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use podwire_model::{Relabelled, Timestamp};
use smallvec::SmallVec;

use super::coverage::{Coverage, LAG, LATE};
use super::facts::{Indexed, Key};
use super::names::Uid;
use super::slots::Slots;

/// How far back an object's own word is taken. It covers a restart, and labels seldom change within it.
const HINDSIGHT: Duration = Duration::from_secs(600);

pub(crate) struct Fact<T> {
    pub value: T,
    pub object: Uid,
    /// It may have been true from here, before the watch showed it.
    pub earliest: Timestamp,
    pub from: Timestamp,
    /// `Timestamp::MAX` while it lasts.
    pub until: Timestamp,
    /// Its object shows that it was true from here, before the watch began. Else `Timestamp::MAX`.
    pub vouched: Timestamp,
}

pub(crate) struct Table<T> {
    pub coverage: Coverage,
    /// Facts that ended before this may have been dropped.
    pub horizon: Timestamp,
    slots: Vec<Option<Fact<T>>>,
    free: Vec<u32>,
    live: Slots<Uid>,
    /// Oldest first.
    ended: VecDeque<u32>,
    /// By a short hash of a key, which saves most of its room. `find` checks the key itself.
    index: Slots<u32>,
    hasher: RandomState,
    /// Until the state takes them.
    relabelled: Vec<Relabelled>,
}

/// A list being gathered beside the table. It holds only what differs, so that memory does not double.
pub(crate) struct Relist<T> {
    unchanged: Vec<Uid>,
    changed: Vec<(Uid, Vec<T>)>,
}

impl<T> Default for Relist<T> {
    fn default() -> Self {
        Self { unchanged: Vec::new(), changed: Vec::new() }
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            coverage: Coverage::default(),
            horizon: Timestamp::MIN,
            slots: Vec::new(),
            free: Vec::new(),
            live: Slots::default(),
            ended: VecDeque::new(),
            index: Slots::default(),
            hasher: RandomState::new(),
            relabelled: Vec::new(),
        }
    }
}

impl<T: Indexed> Table<T> {
    /// How many objects state a fact now.
    pub(crate) fn objects(&self) -> usize {
        self.live.len()
    }

    pub(crate) fn is_live(&self, object: Uid) -> bool {
        !self.live.get(object).is_empty()
    }

    /// Every fact, ended ones too.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Fact<T>> {
        self.slots.iter().flatten()
    }

    /// Every fact with this key, ended ones too, in the order in which they were learnt.
    pub(crate) fn find(&self, key: Key<'_>) -> SmallVec<[&Fact<T>; 4]> {
        let slots = self.index.get(self.hasher.hash_one(key) as u32).iter();
        let has_key = |fact: &&Fact<T>| {
            let mut found = false;
            fact.value.keys(fact.object, |own| found |= own == key);
            found
        };
        slots.filter_map(|slot| self.get(*slot)).filter(has_key).collect()
    }

    /// These are now all that the object states. Those that it stated before keep their start.
    pub(crate) fn set(&mut self, object: Uid, values: Vec<T>, now: Timestamp) {
        let mut old: VecDeque<u32> = self.live.get(object).iter().copied().collect();
        self.live.clear(object);
        let earliest = match old.front().and_then(|slot| self.get(*slot)) {
            Some(before) if before.value.is_starting() => {
                before.earliest.max(self.coverage.heard(now) - LATE * 2)
            }
            _ => now - LAG,
        };
        for value in values {
            let same = old.iter().position(|slot| self.get(*slot).is_some_and(|fact| fact.value == value));
            let slot = match same.and_then(|position| old.remove(position)) {
                Some(slot) => slot,
                None => {
                    let before = old.front().and_then(|slot| self.get(*slot));
                    self.relabelled.extend(before.and_then(|before| value.relabelled(&before.value)));
                    let (until, vouched) = (Timestamp::MAX, Timestamp::MAX);
                    self.insert(Fact { value, object, earliest, from: now, until, vouched })
                }
            };
            self.live.add(object, slot);
        }
        for slot in old {
            if let Some(Some(fact)) = self.slots.get_mut(slot as usize) {
                fact.until = now.max(fact.from);
                self.ended.push_back(slot);
            }
        }
        self.forget(now);
    }

    pub(crate) fn stage(&mut self, relist: &mut Relist<T>, object: Uid, values: Vec<T>, taken: Timestamp) {
        // No address is named before the first list ends, so that one needs no copy of the cluster beside it.
        if self.coverage.known_since().is_none() {
            self.set(object, values, taken);
            return relist.unchanged.push(object);
        }
        let known = self.live.get(object).iter().filter_map(|slot| self.get(*slot));
        if known.map(|fact| &fact.value).eq(&values) {
            relist.unchanged.push(object);
        } else {
            relist.changed.push((object, values));
        }
    }

    /// An object of the first list, made at `taken`, says since when it has had its addresses.
    pub(crate) fn vouch(&mut self, object: Uid, since: Timestamp, taken: Timestamp) {
        if self.coverage.known_since().is_some() {
            return;
        }
        // The API rounds its times down to the second, and they are from another clock.
        let since = (since + Duration::from_secs(1) + LAG).max(taken - HINDSIGHT);
        for slot in self.live.get(object) {
            if let Some(Some(fact)) = self.slots.get_mut(*slot as usize)
                && fact.value.is_lasting()
            {
                fact.vouched = since;
            }
        }
    }

    pub(crate) fn take_relabelled(&mut self) -> Vec<Relabelled> {
        std::mem::take(&mut self.relabelled)
    }

    /// Makes the table what the list showed at `taken`.
    pub(crate) fn swap_in(&mut self, relist: Relist<T>, taken: Timestamp) {
        let Relist { unchanged: mut listed, changed } = relist;
        self.coverage.listed(taken);
        listed.extend(changed.iter().map(|(object, _)| object));
        listed.sort_unstable();
        let gone: Vec<Uid> =
            self.live.keys().filter(|it| listed.binary_search(it).is_err()).copied().collect();
        for (object, values) in gone.into_iter().map(|object| (object, Vec::new())).chain(changed) {
            self.set(object, values, taken);
        }
    }

    /// Drops the ended facts that are too old, or too many.
    pub(crate) fn forget(&mut self, now: Timestamp) {
        while let Some(&slot) = self.ended.front() {
            let is_recent = self.get(slot).is_some_and(|fact| now.since(fact.until) < T::KEEP);
            if is_recent && self.ended.len() <= T::MAX_ENDED {
                return;
            }
            self.ended.pop_front();
            self.remove(slot);
        }
    }

    fn get(&self, slot: u32) -> Option<&Fact<T>> {
        self.slots.get(slot as usize)?.as_ref()
    }

    fn insert(&mut self, fact: Fact<T>) -> u32 {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            (self.slots.len() - 1) as u32
        });
        fact.value.keys(fact.object, |key| self.index.add(self.hasher.hash_one(key) as u32, slot));
        self.slots[slot as usize] = Some(fact);
        slot
    }

    fn remove(&mut self, slot: u32) {
        let Some(fact) = self.slots.get_mut(slot as usize).and_then(Option::take) else { return };
        fact.value.keys(fact.object, |key| self.index.remove(self.hasher.hash_one(key) as u32, slot));
        self.horizon = self.horizon.max(fact.until);
        self.free.push(slot);
    }

    /// The entries of every collection, for tests of growth.
    #[cfg(test)]
    pub(crate) fn entries(&self) -> usize {
        let indexed: usize = self.index.keys().map(|key| self.index.get(*key).len().max(1)).sum();
        self.slots.len() + self.live.len() + self.ended.len() + indexed
    }
}
