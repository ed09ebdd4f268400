//! Joins rows, met in the order in which they were written, into one record for each connection.
//!
//! A connection is held only from its first counts in the window until its final row, so memory
//! follows the number that were open at once, not the number in the window.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use podwire_model::{Counts, FlowId, Record, Timestamp, Window};

use crate::connection::Connection;
use crate::row::Part;

pub(crate) struct Join {
    window: Window,
    pending: HashMap<FlowId, Pending>,
}

struct Pending {
    record: Record,
    in_window: Counts,
    /// Its end, should the rest of it turn out to be in a lost slice. `None` for one that is open.
    last_known: Option<Timestamp>,
}

impl Join {
    pub(crate) fn new(window: Window) -> Self {
        Self { window, pending: HashMap::new() }
    }

    /// Returns the connection that this row completes, if the window has it.
    pub(crate) fn sealed(&mut self, record: Record, part: Part) -> Option<Record> {
        let mut in_window = self.inside(part.last_seen, part.counts.unwrap_or_default());
        if !part.is_final {
            if in_window != Counts::default() {
                self.hold(Pending { record, in_window, last_known: Some(part.last_seen) });
            }
            return None;
        }
        if let Some(earlier) = self.pending.remove(&record.id) {
            in_window += earlier.in_window;
        }
        finished(self.window, record, in_window)
    }

    /// Takes a slice's `live` table. `cut_off` is the slice's end, if its successor is lost.
    pub(crate) fn live(&mut self, connections: Vec<Connection>, cut_off: Option<Timestamp>) {
        for Connection { record, unsealed, .. } in connections {
            let mut in_window = Counts::default();
            unsealed.iter().for_each(|tally| in_window += self.inside(tally.last_seen, tally.counts));
            self.hold(Pending { record, in_window, last_known: cut_off });
        }
    }

    /// The connections that have no final row, oldest first.
    pub(crate) fn rest(self) -> Vec<Record> {
        let records =
            self.pending.into_values().filter_map(|Pending { mut record, in_window, last_known }| {
                record.end = record.end.or(last_known.map(|time| time.max(record.start)));
                finished(self.window, record, in_window)
            });
        let mut records: Vec<Record> = records.collect();
        records.sort_unstable_by_key(|record| (record.start, record.id));
        records
    }

    fn inside(&self, last_seen: Timestamp, counts: Counts) -> Counts {
        if (self.window.since..self.window.until).contains(&last_seen) { counts } else { Counts::default() }
    }

    fn hold(&mut self, mut latest: Pending) {
        match self.pending.entry(latest.record.id) {
            Entry::Occupied(mut earlier) => {
                latest.in_window += earlier.get().in_window;
                earlier.insert(latest);
            }
            Entry::Vacant(place) => {
                place.insert(latest);
            }
        }
    }
}

/// After a step of the clock, counts may lie outside their connection's life. They still show.
fn finished(window: Window, record: Record, in_window: Counts) -> Option<Record> {
    let lived_then = record.start < window.until && record.end.is_none_or(|end| end >= window.since);
    let has_counts = in_window != Counts::default();
    let counts = (has_counts || record.counts.is_some()).then_some(in_window);
    (lived_then || has_counts).then_some(Record { counts, ..record })
}
