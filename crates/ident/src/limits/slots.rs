//! Which connections are open, and which has to go when another comes.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::Source;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SlotId(u64);

struct Slot<T> {
    source: Source,
    /// The turn at which it began to wait for its client. Absent while a query is being answered.
    idle_since: Option<u64>,
    holder: T,
}

/// Each slot keeps a `T`, which is dropped when the slot is given up or taken away.
pub(crate) struct Slots<T> {
    max: usize,
    max_per_source: usize,
    slots: HashMap<SlotId, Slot<T>>,
    per_source: HashMap<Source, usize>,
    turn: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    Admitted(SlotId),
    /// An idle connection has lost its slot to this one.
    Replaced(SlotId),
    /// Every slot that it could take is answering a query.
    Refused,
}

impl<T> Slots<T> {
    pub(crate) fn new(max: usize, max_per_source: usize) -> Self {
        Self { max, max_per_source, slots: HashMap::new(), per_source: HashMap::new(), turn: 0 }
    }

    pub(crate) fn admit(&mut self, source: Source, holder: T) -> Admission {
        let has_its_share = self.held_by(source) >= self.max_per_source;
        let is_full = has_its_share || self.slots.len() >= self.max;
        if is_full {
            let Some(idlest) = self.idlest(has_its_share.then_some(source)) else {
                return Admission::Refused;
            };
            self.release(idlest);
        }
        self.turn += 1;
        let id = SlotId(self.turn);
        self.slots.insert(id, Slot { source, idle_since: Some(self.turn), holder });
        *self.per_source.entry(source).or_default() += 1;
        if is_full { Admission::Replaced(id) } else { Admission::Admitted(id) }
    }

    /// Returns whether the slot is still held.
    pub(crate) fn set_idle(&mut self, id: SlotId, is_idle: bool) -> bool {
        self.turn += 1;
        self.slots.get_mut(&id).map(|slot| slot.idle_since = is_idle.then_some(self.turn)).is_some()
    }

    pub(crate) fn release(&mut self, id: SlotId) -> Option<T> {
        let Slot { source, holder, .. } = self.slots.remove(&id)?;
        match self.held_by(source) {
            0 | 1 => self.per_source.remove(&source),
            held => self.per_source.insert(source, held - 1),
        };
        Some(holder)
    }

    fn held_by(&self, source: Source) -> usize {
        self.per_source.get(&source).copied().unwrap_or(0)
    }

    /// The source that holds the most pays first, so a flood cannot push out a client whose query is on its way.
    fn idlest(&self, of: Option<Source>) -> Option<SlotId> {
        let candidates = self.slots.iter().filter(|(_, slot)| of.is_none_or(|source| source == slot.source));
        candidates
            .filter_map(|(id, slot)| Some((*id, (Reverse(self.held_by(slot.source)), slot.idle_since?))))
            .min_by_key(|(_, rank)| *rank)
            .map(|(id, _)| id)
    }
}

#[cfg(test)]
mod tests {
    use super::super::source;
    use super::*;

    fn admit(slots: &mut Slots<()>, ip: &str) -> SlotId {
        match slots.admit(source(ip), ()) {
            Admission::Admitted(id) | Admission::Replaced(id) => id,
            Admission::Refused => panic!("{ip} was refused"),
        }
    }

    #[test]
    fn a_source_at_its_limit_loses_its_own_idlest() {
        let mut slots = Slots::new(10, 2);
        let ids = ["192.0.2.9", "192.0.2.1", "192.0.2.1"].map(|ip| admit(&mut slots, ip));
        slots.set_idle(ids[1], true);
        admit(&mut slots, "192.0.2.1");
        assert_eq!(ids.map(|id| slots.release(id).is_some()), [true, true, false]);
    }

    #[test]
    fn a_flood_does_not_push_out_a_lone_client() {
        let mut slots = Slots::new(4, 4);
        let lone = admit(&mut slots, "192.0.2.9");
        for _ in 0..100 {
            admit(&mut slots, "192.0.2.1");
        }
        assert_eq!((slots.slots.len(), slots.set_idle(lone, false)), (4, true));
    }

    #[test]
    fn a_query_in_progress_keeps_its_slot() {
        let mut slots = Slots::new(1, 1);
        let busy = admit(&mut slots, "192.0.2.1");
        slots.set_idle(busy, false);
        assert_eq!(slots.admit(source("192.0.2.2"), ()), Admission::Refused);
        slots.release(busy);
        assert!(slots.per_source.is_empty());
        assert!(matches!(slots.admit(source("192.0.2.2"), ()), Admission::Admitted(_)));
    }
}
