//! The places in a table that a key leads to.

use std::collections::HashMap;
use std::hash::Hash;

/// Most keys lead to one place, and a list for each would take four times the room.
pub(super) struct Slots<K> {
    single: HashMap<K, u32>,
    several: HashMap<K, Vec<u32>>,
}

impl<K> Default for Slots<K> {
    fn default() -> Self {
        Self { single: HashMap::new(), several: HashMap::new() }
    }
}

impl<K: Copy + Eq + Hash> Slots<K> {
    /// How many keys lead anywhere.
    pub(super) fn len(&self) -> usize {
        self.single.len() + self.several.len()
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &K> {
        self.single.keys().chain(self.several.keys())
    }

    /// In the order in which they were added.
    pub(super) fn get(&self, key: K) -> &[u32] {
        let single = self.single.get(&key).map(std::slice::from_ref);
        single.or_else(|| self.several.get(&key).map(Vec::as_slice)).unwrap_or_default()
    }

    /// Adding the latest one again changes nothing.
    pub(super) fn add(&mut self, key: K, slot: u32) {
        match *self.get(key) {
            [.., latest] if latest == slot => {}
            [] => drop(self.single.insert(key, slot)),
            [first] => {
                self.single.remove(&key);
                self.several.insert(key, vec![first, slot]);
            }
            _ => self.several.entry(key).or_default().push(slot),
        }
    }

    pub(super) fn remove(&mut self, key: K, slot: u32) {
        if self.single.get(&key) == Some(&slot) {
            self.single.remove(&key);
        } else if let Some(slots) = self.several.get_mut(&key) {
            slots.retain(|other| *other != slot);
            if let [last] = slots[..] {
                self.several.remove(&key);
                self.single.insert(key, last);
            }
        }
    }

    pub(super) fn clear(&mut self, key: K) {
        self.single.remove(&key);
        self.several.remove(&key);
    }
}
