//! Turns sealed rows into intervals. No I/O.

use std::collections::HashMap;
use std::mem;
use std::time::Duration;

use podwire_model::{Counts, FlowId, Interval, Record, Timestamp};

use crate::bucket;
use crate::connection::Span;
use crate::extent::UNSEALED;
use crate::row::Row;

/// In each of two generations. An open connection that is forgotten begins again.
const MAX_OPEN: usize = 450_000;
/// As many as the writer can still correct.
const MAX_FINISHED: usize = 56_000;

/// A sealed row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sealed {
    pub interval: Interval,
    /// No row of its connection came before it.
    pub is_first: bool,
    /// One that came before it was final too, and this one corrects it.
    pub is_correction: bool,
    /// Its counts belong to this minute.
    pub last_seen: Timestamp,
    /// The earliest and the latest time that the connection has been given, whatever the clock did.
    pub earliest: Timestamp,
    pub latest: Timestamp,
}

impl Sealed {
    pub(super) fn idle(row: &Row, seq: u64, now: Timestamp) -> Self {
        let record = Record { counts: row.record.counts.map(|_| Counts::default()), ..row.record.clone() };
        Self {
            interval: Interval { seq, from: now, to: now, is_final: false, record },
            is_first: false,
            is_correction: false,
            last_seen: row.last_seen,
            earliest: row.span.earliest,
            latest: row.span.latest.max(now),
        }
    }
}

/// Remembers where each connection's latest interval ended.
#[derive(Default)]
pub(super) struct Intervals {
    open: Recent,
    finished: Recent,
    /// A connection that began before this may have rows that were not seen.
    seen_from: Option<Timestamp>,
}

impl Intervals {
    /// Only the first call counts.
    pub(super) fn begin_at(&mut self, time: Timestamp) {
        self.seen_from.get_or_insert(time);
    }

    pub(super) fn of(&mut self, row: Row) -> Sealed {
        let Row { seq, record, whole, last_seen, is_final, span } = row;
        let (open, finished) = (self.open.take(record.id), self.finished.take(record.id));
        let is_whole =
            is_final && whole.is_none() && record.counts.is_some_and(|counts| counts != Counts::default());
        let is_first = open.or(finished).is_none()
            && (is_whole || self.seen_from.is_none_or(|from| record.start + UNSEALED >= from));
        let beginning = if is_first { record.start } else { bucket::start(last_seen).max(record.start) };
        let from = open.or(finished).unwrap_or(beginning);
        // A row that waited for its names, or was corrected, may have an end and not be the last.
        let end = record.end.filter(|_| is_final);
        // The interval is half open, and holds its latest packet.
        let to = (last_seen.max(end.unwrap_or(last_seen)) + Duration::from_millis(1)).max(from);
        if is_final {
            self.finished.insert(record.id, to, MAX_FINISHED);
        } else {
            self.open.insert(record.id, to, MAX_OPEN);
        }
        let Span { earliest, latest } = span.with(record.start).with(last_seen);
        let record = Record { end, ..record };
        Sealed {
            interval: Interval { seq: seq.cast_unsigned(), from, to, is_final, record },
            is_first,
            is_correction: finished.is_some(),
            last_seen,
            earliest,
            latest,
        }
    }
}

#[derive(Default)]
struct Recent {
    newer: HashMap<FlowId, Timestamp>,
    older: HashMap<FlowId, Timestamp>,
}

impl Recent {
    fn take(&mut self, id: FlowId) -> Option<Timestamp> {
        self.newer.remove(&id).or_else(|| self.older.remove(&id))
    }

    fn insert(&mut self, id: FlowId, time: Timestamp, bound: usize) {
        if self.newer.len() >= bound {
            mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(id, time);
    }
}
