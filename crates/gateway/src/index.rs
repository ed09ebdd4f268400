//! The places of a list's items, by a key.

use std::hash::{BuildHasher, Hash};
use std::marker::PhantomData;

use foldhash::quality::RandomState;

/// It holds only the keys' hashes, which takes a fraction of a map's memory.
pub(crate) struct Index<K> {
    hasher: RandomState,
    places: Vec<(u64, usize)>,
    key: PhantomData<K>,
}

impl<K: Hash> Index<K> {
    pub(crate) fn new<T>(items: &[T], key: impl Fn(&T) -> K) -> Self {
        let hasher = RandomState::default();
        let mut places: Vec<_> = items.iter().map(|item| hasher.hash_one(key(item))).zip(0..).collect();
        places.sort_unstable();
        Self { hasher, places, key: PhantomData }
    }

    /// The items with this key, from the last one that `has_begun` back to the first. `items` are in order of time.
    pub(crate) fn back<'a, T, F: Fn(&T) -> bool>(
        &'a self,
        items: &'a [T],
        key: K,
        has_begun: F,
    ) -> impl Iterator<Item = &'a T> + use<'a, K, T, F> {
        let hash = self.hasher.hash_one(key);
        let from = &self.places[self.places.partition_point(|(each, _)| *each < hash)..];
        let count = from.partition_point(|(each, place)| *each == hash && has_begun(&items[*place]));
        from[..count].iter().rev().map(|(_, place)| &items[*place])
    }
}
