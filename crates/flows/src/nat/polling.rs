//! Conntrack announces no traffic, so the counters of stand-ins' entries are looked up in turn.
//! So are entries that may go without an event.

use std::time::Duration;

use podwire_model::Clock;
use podwire_model::nat::{Key, Translation};

use super::{EntryId, NatTable};

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(900);
/// About 20 ms of look-ups. More entries than this take turns.
const POLLS_PER_ROUND: usize = 2000;

impl NatTable {
    /// An entry has got a stand-in.
    pub(crate) fn start_polling(&mut self, id: EntryId, now: Clock) {
        self.to_poll[0].push_back((now.monotonic, id));
    }

    /// Adds to `keys`, which count towards the round's limit.
    pub(crate) fn due_for_polling(
        &mut self,
        mut keys: Vec<Key>,
        now: Clock,
        is_last_round: bool,
    ) -> Vec<Key> {
        if is_last_round {
            let wanted =
                self.live_entries().map(|(_, each)| each).filter(|each| each.is_watched || each.is_undecided);
            keys.extend(wanted.map(|each| each.entry.key));
            return keys;
        }
        for queue in 0..self.to_poll.len() {
            while keys.len() < POLLS_PER_ROUND
                && let Some((_, id)) = self.to_poll[queue].pop_front_if(|(due, _)| *due <= now.monotonic)
            {
                if let Some(tracked) =
                    self.get(id).filter(|tracked| tracked.is_watched && tracked.died.is_none())
                {
                    keys.push(tracked.entry.key);
                    self.to_poll[1].push_back((now.monotonic + POLL_INTERVAL, id));
                }
            }
        }
        while keys.len() < POLLS_PER_ROUND
            && let Some((_, id)) = self.unannounced.pop_front_if(|(due, _)| *due <= now.monotonic)
        {
            if let Some(tracked) = self.get(id).filter(|each| !each.was_announced && each.died.is_none()) {
                keys.extend((tracked.end_is_awaited() && !tracked.is_watched).then_some(tracked.entry.key));
                self.unannounced.push_back((now.monotonic + POLL_INTERVAL, id));
            }
        }
        keys
    }

    pub(crate) fn on_polled(&mut self, key: &Key, found: Option<Translation>, then: Clock) {
        let Some(id) = self.live_id(key) else { return };
        // An event since the look-up may have brought a successor.
        let Some(tracked) = self.get_mut(id).filter(|tracked| tracked.noticed <= then.monotonic) else {
            return;
        };
        match found {
            Some(entry) if tracked.entry.continues_in(&entry) => {
                tracked.update(entry, then);
                self.reconsider(id);
            }
            Some(successor) => self.on_found(successor, then),
            None => self.end_live(key, then),
        }
    }
}
