//! The agent's picture of conntrack: the entries that matter now, each with its lifetime.
//!
//! An entry is kept while a flow holds it or only conntrack sees its traffic, and for a few seconds more.
//! Most entries outlive their sockets by two minutes, and are not kept for that.

mod chain;
mod join;
mod polling;
mod tenants;
mod tracked;

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

pub(crate) use join::Span;
use podwire_model::nat::{Event, Key, Timeouts, Translation};
use podwire_model::{Clock, Tuple};
pub(crate) use polling::POLL_INTERVAL;
use smallvec::SmallVec;
pub(crate) use tracked::{Claim, EntryId, Side, Tracked};

use self::tenants::Locals;
use crate::fair::{Priority, Shares};

/// How long an entry that nothing needs is kept, while the table is less than half full.
const RETENTION: Duration = Duration::from_secs(5);
/// An unknown entry younger than this cannot be one that was dropped, so all its traffic is news.
const NEVER_SEEN: Duration = Duration::from_secs(4);

pub(crate) struct NatTable {
    entries: HashMap<EntryId, Box<Tracked>>,
    live: HashMap<Key, EntryId>,
    /// Under both directions' tuples, oldest first.
    by_tuple: HashMap<Tuple, SmallVec<[EntryId; 2]>>,
    /// The entries of which it is not yet known whether conntrack must stand in for a socket.
    pub undecided: Vec<EntryId>,
    /// Stand-ins' entries with the time of their next look-up: those never looked up, then the rest.
    to_poll: [VecDeque<(Duration, EntryId)>; 2],
    /// The same for entries whose birth was not announced, and whose end may not be.
    unannounced: VecDeque<(Duration, EntryId)>,
    to_expire: VecDeque<(Duration, EntryId)>,
    shares: Shares,
    locals: Locals,
    timeouts: Timeouts,
    began: Duration,
    /// The latest birth of an entry that was dropped before its time.
    forgot_until: Duration,
    last_id: EntryId,
}

impl NatTable {
    pub(crate) fn new(limit: usize, timeouts: Timeouts, now: Clock) -> Self {
        Self {
            entries: HashMap::new(),
            live: HashMap::new(),
            by_tuple: HashMap::new(),
            undecided: Vec::new(),
            to_poll: Default::default(),
            unannounced: VecDeque::new(),
            to_expire: VecDeque::new(),
            shares: Shares::new(limit),
            locals: Locals::default(),
            timeouts,
            began: now.monotonic,
            forgot_until: Duration::ZERO,
            last_id: EntryId::default(),
        }
    }

    pub(crate) fn get(&self, id: EntryId) -> Option<&Tracked> {
        self.entries.get(&id).map(AsRef::as_ref)
    }

    pub(crate) fn get_mut(&mut self, id: EntryId) -> Option<&mut Tracked> {
        self.entries.get_mut(&id).map(AsMut::as_mut)
    }

    pub(crate) fn live_id(&self, key: &Key) -> Option<EntryId> {
        self.live.get(key).copied()
    }

    pub(crate) fn live_entries(&self) -> impl Iterator<Item = (EntryId, &Tracked)> {
        self.entries
            .iter()
            .filter(|(_, tracked)| tracked.died.is_none())
            .map(|(id, tracked)| (*id, tracked.as_ref()))
    }

    /// Whether the entry may have been made before the agent started.
    pub(crate) fn predates_us(&self, tracked: &Tracked) -> bool {
        tracked.is_preexisting && tracked.born.is_none_or(|born| born < self.began)
    }

    /// The entries that have `tuple` in either direction, oldest first.
    pub(crate) fn ids_with(&self, tuple: Tuple) -> &[EntryId] {
        self.by_tuple.get(&tuple).map_or(&[], SmallVec::as_slice)
    }

    /// Gives back a new entry whose tenant has no room.
    pub(crate) fn on_event(&mut self, event: Event, now: Clock) -> Option<Translation> {
        let (entry, was_announced) = match event {
            Event::New(entry) => (entry, true),
            Event::Appeared(entry) => (entry, false),
            Event::Destroyed(entry) => return self.on_destroyed(entry, now),
        };
        // A listing or a look-up can overtake the event.
        let overtook = |known: &Tracked| !known.was_announced && now.monotonic < known.noticed + NEVER_SEEN;
        if let Some(id) = self.same_as(&entry)
            && let Some(known) = self.get_mut(id).filter(|known| overtook(known))
        {
            known.was_announced = was_announced;
            return None;
        }
        self.end_live(&entry.key, now);
        if !self.has_room_for(&entry) {
            return Some(entry);
        }
        self.insert(Tracked::newborn(entry, was_announced, now));
        None
    }

    /// Look-ups are made for flows, which have a limit of their own.
    pub(crate) fn on_found(&mut self, entry: Translation, now: Clock) {
        if let Some(known) = self.same_as(&entry).and_then(|id| self.get_mut(id)) {
            known.learn_birth(&entry, now);
            return;
        }
        self.end_live(&entry.key, now);
        let tracked = if self.was_never_seen(&entry, now) {
            Tracked::newborn(entry, false, now)
        } else {
            let quiet = self.timeouts.quiet_for(&entry);
            Tracked::preexisting(entry, quiet, now)
        };
        self.insert(tracked);
    }

    /// One entry of a listing. Gives it back if it is new, and its tenant has no room.
    pub(crate) fn on_listed(&mut self, entry: Translation, now: Clock) -> Option<Translation> {
        let key = entry.key;
        if !self.live.contains_key(&key) {
            if entry.progress.closed && !self.was_never_seen(&entry, now) {
                return None;
            }
            if !self.has_room_for(&entry) {
                return Some(entry);
            }
        }
        self.on_found(entry, now);
        self.live_id(&key).and_then(|id| self.get_mut(id))?.listed_at = now.monotonic;
        None
    }

    /// Ends the entries that the listing lacked.
    pub(crate) fn on_listing_ended(&mut self, began: Clock, now: Clock) {
        let vanished = self.live_entries().filter(|(_, each)| each.listed_at < began.monotonic);
        for key in Vec::from_iter(vanished.map(|(_, each)| each.entry.key)) {
            self.end_live(&key, now);
        }
    }

    fn on_destroyed(&mut self, mut entry: Translation, now: Clock) -> Option<Translation> {
        let is_news =
            self.same_as(&entry).is_none() && self.was_never_seen(&entry, now) && !self.knows_dead(&entry);
        let refused = is_news.then(|| self.on_event(Event::Appeared(entry.clone()), now)).flatten();
        if let Some(id) = self.same_as(&entry) {
            let key = entry.key;
            if let Some(known) = self.get_mut(id) {
                // Linux 5.10 leaves TCP's state out of this event.
                entry.progress.closed |= known.entry.progress.closed;
                known.update(entry, now);
            }
            self.end_live(&key, now);
        }
        refused
    }

    /// Marks the entry that has `key` as gone. Its stand-ins get their last counts in the next report.
    pub(crate) fn end_live(&mut self, key: &Key, now: Clock) {
        let Some(id) = self.live.remove(key) else { return };
        let Some(tracked) = self.get_mut(id) else { return };
        tracked.died = Some(
            tracked.entry.stopped.map_or(now.monotonic, |wall| now.monotonic_of(wall).min(now.monotonic)),
        );
        if tracked.is_watched {
            self.reconsider(id);
        }
    }

    pub(crate) fn reconsider(&mut self, id: EntryId) {
        if let Some(tracked) = self.get_mut(id).filter(|tracked| !tracked.is_undecided) {
            tracked.is_undecided = true;
            self.undecided.push(id);
        }
    }

    /// Something has stopped needing the entry. It goes in a while unless something else still does.
    pub(crate) fn let_go(&mut self, id: EntryId, now: Clock) {
        self.to_expire.push_back((now.monotonic + RETENTION, id));
    }

    pub(crate) fn expire(&mut self, now: Clock) {
        while let Some((_, id)) =
            self.to_expire.pop_front_if(|(due, _)| *due <= now.monotonic || self.shares.is_half_full())
        {
            if let Some(tracked) = self.get(id).filter(|tracked| !tracked.is_needed()) {
                if now.monotonic < tracked.noticed + NEVER_SEEN {
                    self.forgot_until = self.forgot_until.max(tracked.noticed);
                }
                self.remove(id);
            }
        }
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.live.is_empty() && self.by_tuple.is_empty()
    }

    fn same_as(&self, entry: &Translation) -> Option<EntryId> {
        self.live_id(&entry.key)
            .filter(|id| self.get(*id).is_some_and(|known| known.entry.continues_in(entry)))
    }

    fn knows_dead(&self, entry: &Translation) -> bool {
        let latest = self.ids_with(entry.key.original).iter().rev().find_map(|id| self.get(*id));
        latest.is_some_and(|known| known.entry.continues_in(entry))
    }

    fn was_never_seen(&self, entry: &Translation, now: Clock) -> bool {
        entry.started.map(|wall| now.monotonic_of(wall)).is_some_and(|born| {
            born >= self.began.max(self.forgot_until) && now.monotonic < born + NEVER_SEEN
        })
    }

    fn has_room_for(&self, entry: &Translation) -> bool {
        self.shares.has_room(self.tenant_of(entry).0, Priority::High)
    }

    fn insert(&mut self, mut tracked: Tracked) {
        tracked.tenant = self.tenant_of(&tracked.entry).0;
        self.shares.take(tracked.tenant);
        let id = self.last_id.advance();
        self.live.insert(tracked.entry.key, id);
        for tuple in tracked.tuples() {
            self.by_tuple.entry(tuple).or_default().push(id);
        }
        if !tracked.was_announced {
            self.unannounced.push_back((tracked.noticed, id));
        }
        self.entries.insert(id, Box::new(tracked));
        self.reconsider(id);
    }

    fn remove(&mut self, id: EntryId) {
        let Some(tracked) = self.entries.remove(&id) else { return };
        self.shares.give_back(tracked.tenant);
        if tracked.died.is_none() {
            self.live.remove(&tracked.entry.key);
        }
        for tuple in tracked.tuples() {
            let Some(ids) = self.by_tuple.get_mut(&tuple) else { continue };
            if let Ok(position) = ids.binary_search(&id) {
                ids.remove(position);
            }
            if ids.is_empty() {
                self.by_tuple.remove(&tuple);
            }
        }
    }
}
