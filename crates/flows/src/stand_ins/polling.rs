//! Conntrack announces no traffic, so the counters of stand-ins' entries are looked up in turn.
//! So are entries that may go without an event.

use std::time::Duration;

use podwire_model::Clock;
use podwire_model::nat::{Key, Translation};

use crate::Tracker;

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(900);
/// About 20 ms of look-ups. More entries than this take turns.
const POLLS_PER_ROUND: usize = 2000;

impl Tracker {
    /// The entries whose counters it is time to look up: all of them, for the last round.
    pub fn due_for_polling(&mut self, now: Clock, is_last_round: bool) -> Vec<Key> {
        let mut keys = self.sends_to_poll();
        if is_last_round {
            let wanted = self
                .nat
                .live_entries()
                .map(|(_, each)| each)
                .filter(|each| each.is_watched || each.is_undecided);
            keys.extend(wanted.map(|each| each.entry.key));
            return keys;
        }
        for queue in 0..self.nat.to_poll.len() {
            while keys.len() < POLLS_PER_ROUND
                && let Some((_, id)) = self.nat.to_poll[queue].pop_front_if(|(due, _)| *due <= now.monotonic)
            {
                if let Some(tracked) =
                    self.nat.get(id).filter(|tracked| tracked.is_watched && tracked.died.is_none())
                {
                    keys.push(tracked.entry.key);
                    self.nat.to_poll[1].push_back((now.monotonic + POLL_INTERVAL, id));
                }
            }
        }
        while keys.len() < POLLS_PER_ROUND
            && let Some((_, id)) = self.nat.unannounced.pop_front_if(|(due, _)| *due <= now.monotonic)
        {
            if let Some(tracked) = self.nat.get(id).filter(|each| !each.witnessed && each.died.is_none()) {
                keys.extend((tracked.end_is_awaited() && !tracked.is_watched).then_some(tracked.entry.key));
                self.nat.unannounced.push_back((now.monotonic + POLL_INTERVAL, id));
            }
        }
        keys
    }

    /// What a look-up of `key` found at `then`.
    pub fn on_polled(&mut self, key: &Key, found: Option<Translation>, then: Clock) {
        let Some(id) = self.nat.live_id(key) else { return };
        // An event since the look-up may have brought a successor.
        let Some(tracked) = self.nat.get_mut(id).filter(|tracked| tracked.noticed <= then.monotonic) else {
            return;
        };
        match found {
            Some(entry) if tracked.entry.continues_in(&entry) => {
                tracked.update(entry, then);
                self.nat.reconsider(id);
            }
            Some(successor) => self.nat.on_found(successor, then),
            None => self.nat.end_live(key, then),
        }
    }
}
