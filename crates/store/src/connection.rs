//! One connection that the writer still follows, and the rule for sealing its rows.

use std::time::Duration;

use podwire_model::{Change, Counts, Record, Timestamp, Window};
use serde::{Deserialize, Serialize};

use crate::bucket;

/// How long a row waits for its owner and its peer to be confirmed.
const WAIT_FOR_NAMES_MILLIS: u64 = 60_000;

/// How long a row of an open connection takes further counts, unless its bucket ends first.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Sealing {
    #[default]
    ByBucket,
    Every(Duration),
    /// The run ends, so no row waits for anything.
    Now,
}

/// A connection that is open, or has rows that are not sealed.
#[derive(Clone, Debug)]
pub(crate) struct Connection {
    /// As last known, with its total counts.
    pub(crate) record: Record,
    pub(crate) last_seen: Timestamp,
    pub(crate) anchor: Option<u64>,
    pub(crate) span: Span,
    pub(crate) unsealed: Vec<Tally>,
    /// Its place in the log, and whether the record that the log has of it is out of date.
    pub(crate) slot: Option<u32>,
    pub(crate) has_changed: bool,
    /// Rows of it may have been sealed, under the names that it had then.
    pub(crate) has_rows: bool,
}

/// Holds every time that a connection was ever given. A stepped clock makes it wider than its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Span {
    pub(crate) earliest: Timestamp,
    pub(crate) latest: Timestamp,
}

impl Span {
    /// Holds no time.
    pub(crate) const EMPTY: Self = Self { earliest: Timestamp::MAX, latest: Timestamp::MIN };

    pub(crate) fn at(time: Timestamp) -> Self {
        Self { earliest: time, latest: time }
    }

    /// The life of a record that has ended.
    pub(crate) fn of(record: &Record) -> Self {
        Self::at(record.start).with(record.end.unwrap_or(record.start))
    }

    pub(crate) fn with(self, time: Timestamp) -> Self {
        self.joined(Self::at(time))
    }

    pub(crate) fn joined(self, other: Self) -> Self {
        Self { earliest: self.earliest.min(other.earliest), latest: self.latest.max(other.latest) }
    }

    pub(crate) fn touches(self, window: Window) -> bool {
        self.earliest < window.until && self.latest >= window.since
    }
}

/// A connection's counts in the bucket of `last_seen`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tally {
    pub(crate) last_seen: Timestamp,
    pub(crate) first_written: Timestamp,
    pub(crate) counts: Counts,
}

impl Connection {
    /// A connection with no counts yet, ready to [`absorb`](Self::absorb) its first change.
    pub(crate) fn before(change: &Change) -> Self {
        let record = Record { counts: Some(Counts::default()), ..change.record.clone() };
        Self {
            last_seen: change.last_seen,
            span: Span::at(change.last_seen),
            has_rows: false,
            ..Self::resumed(record)
        }
    }

    /// One that an earlier run followed.
    pub(crate) fn resumed(record: Record) -> Self {
        let (last_seen, span, unsealed) = (record.start, Span::of(&record), Vec::new());
        Self {
            record,
            last_seen,
            anchor: None,
            span,
            unsealed,
            slot: None,
            has_changed: false,
            has_rows: true,
        }
    }

    /// Returns whether rows that have been sealed now have old names.
    pub(crate) fn absorb(&mut self, change: &Change, now: Timestamp) -> bool {
        let Change { record, last_seen, anchor } = change;
        let end = record.end.map(|end| end.max(record.start));
        let latest = Record { end, counts: sum(self.record.counts, record.counts), ..record.clone() };
        // The log has the round trip beside the counts.
        self.record.signs.rtt_us = latest.signs.rtt_us;
        self.has_changed |= (self.record.end, self.anchor, self.record.signs) != (end, *anchor, latest.signs);
        (self.record.end, self.record.counts, self.record.signs) = (end, latest.counts, latest.signs);
        let is_renamed = self.record != latest;
        self.has_changed |= is_renamed;
        (self.record, self.last_seen, self.anchor) = (latest, *last_seen, *anchor);
        self.span = self.span.joined(Span::of(&self.record)).with(*last_seen);

        let counts = record.counts.unwrap_or_default();
        match self.unsealed.iter_mut().find(|tally| bucket::of(tally.last_seen) == bucket::of(*last_seen)) {
            Some(tally) => {
                tally.counts += counts;
                tally.last_seen = tally.last_seen.max(*last_seen);
            }
            None => {
                self.unsealed.reserve_exact(1);
                self.unsealed.push(Tally { last_seen: *last_seen, first_written: now, counts });
            }
        }
        is_renamed && self.has_rows
    }

    pub(crate) fn has_rows_due(&self, now: Timestamp, sealing: Sealing) -> bool {
        self.unsealed.iter().any(|tally| tally.is_due(&self.record, now, sealing))
    }

    /// Removes the rows that are ready to be sealed.
    pub(crate) fn take_rows_due(&mut self, now: Timestamp, sealing: Sealing) -> Vec<Tally> {
        let due: Vec<_> =
            self.unsealed.extract_if(.., |tally| tally.is_due(&self.record, now, sealing)).collect();
        self.has_rows |= !due.is_empty();
        self.unsealed.shrink_to_fit();
        due
    }

    /// Whether it has ended, and all its rows are sealed.
    pub(crate) fn is_finished(&self) -> bool {
        self.record.end.is_some() && self.unsealed.is_empty()
    }
}

impl Tally {
    /// Counts nothing.
    pub(crate) fn idle(last_seen: Timestamp) -> Self {
        Self { last_seen, first_written: last_seen, counts: Counts::default() }
    }

    // Both tests look in both directions, so that a clock stepped back holds no row up.
    fn is_due(&self, record: &Record, now: Timestamp, sealing: Sealing) -> bool {
        let is_ripe = match sealing {
            Sealing::ByBucket => false,
            Sealing::Every(interval) => now.since(self.first_written) >= interval,
            Sealing::Now => return true,
        };
        let is_complete = is_ripe || record.end.is_some() || bucket::of(self.last_seen) != bucket::of(now);
        let has_waited = now.millis().abs_diff(self.first_written.millis()) >= WAIT_FOR_NAMES_MILLIS;
        is_complete && (!record.unresolved && !record.peer_unresolved || has_waited)
    }
}

/// Adds counts that may be unknown. What is known is kept, but a zero never stands for "unknown".
fn sum(one: Option<Counts>, other: Option<Counts>) -> Option<Counts> {
    let mut total = one.unwrap_or_default();
    total += other.unwrap_or_default();
    (total != Counts::default() || (one.is_some() && other.is_some())).then_some(total)
}
