//! A sealed row, whichever way it is stored.

use podwire_model::{Counts, Direction, Outcome, Proto, Record, Timestamp, Window};
use rusqlite::Result;

use crate::connection::Span;
use crate::error::malformed;

// `flags` is the protocol's number above these bits. Directions and outcomes are stored as their
// places in the two lists, so neither may be reordered.
const FINAL: i64 = 1;
const UNRESOLVED: i64 = 1 << 1;
const TUNNEL: i64 = 1 << 2;
const DIRECTION_SHIFT: u32 = 3;
const OUTCOME_SHIFT: u32 = 5;
pub(crate) const PEER_UNRESOLVED: i64 = 1 << 7;
const PROTO_SHIFT: u32 = 8;
pub(crate) const OUTSIDE_UNKNOWN: i64 = 1 << (PROTO_SHIFT + 8);
pub(crate) const BACKEND_UNKNOWN: i64 = 1 << (PROTO_SHIFT + 9);
const DIRECTIONS: [Direction; 4] = [Direction::Out, Direction::In, Direction::Forward, Direction::Unknown];
const OUTCOMES: [Outcome; 3] = [Outcome::Established, Outcome::Refused, Outcome::NoReply];

/// A sealed row: a connection's record, and its counts in one bucket.
#[derive(Clone, Debug)]
pub(crate) struct Row {
    /// Store-wide.
    pub(crate) seq: i64,
    /// In a final row, with the counts of its whole life.
    pub(crate) record: Record,
    pub(crate) last_seen: Timestamp,
    pub(crate) in_bucket: Counts,
    pub(crate) is_final: bool,
    /// The connection's in a final row, and otherwise just `last_seen`.
    pub(crate) span: Span,
}

impl Row {
    /// Makes a final row one that others follow.
    pub(crate) fn reopen(&mut self) {
        (self.is_final, self.span) = (false, Span::at(self.last_seen));
        self.record.counts = self.record.counts.and(Some(self.in_bucket));
    }

    /// What its span is, unless the clock was stepped.
    pub(crate) fn plain_span(&self) -> Span {
        if self.is_final { Span::of(&self.record) } else { Span::at(self.last_seen) }
    }

    pub(crate) fn counts_in(&self, window: Window) -> Counts {
        if Span::at(self.last_seen).touches(window) { self.in_bucket } else { Counts::default() }
    }
}

/// What some counts of a connection add to a total, and how many connections they add.
pub(crate) fn counted_once(record: &Record, counts: Counts, is_whole: bool) -> (Counts, u64) {
    let connections = u64::from(is_whole && record.counts_as_connection());
    if record.counts == Some(counts) {
        return (record.counted_once(), connections);
    }
    (Record { counts: Some(counts), ..record.clone() }.counted_once(), connections)
}

/// A record's protocol, direction, outcome and marks, and whether its row is final.
pub(crate) fn flags(record: &Record, is_final: bool) -> i64 {
    (i64::from(record.proto.number()) << PROTO_SHIFT)
        | (place(&OUTCOMES, record.outcome) << OUTCOME_SHIFT)
        | (place(&DIRECTIONS, record.direction) << DIRECTION_SHIFT)
        | (i64::from(record.tunnel) * TUNNEL)
        | (i64::from(record.unresolved) * UNRESOLVED)
        | (i64::from(record.peer_unresolved) * PEER_UNRESOLVED)
        | (i64::from(record.outside_unknown) * OUTSIDE_UNKNOWN)
        | (i64::from(record.backend_unknown) * BACKEND_UNKNOWN)
        | (i64::from(is_final) * FINAL)
}

/// What [`flags`] holds.
pub(crate) struct Flags {
    pub(crate) proto: Proto,
    pub(crate) direction: Direction,
    pub(crate) outcome: Outcome,
    pub(crate) unresolved: bool,
    pub(crate) peer_unresolved: bool,
    pub(crate) outside_unknown: bool,
    pub(crate) backend_unknown: bool,
    pub(crate) tunnel: bool,
    pub(crate) is_final: bool,
}

impl Flags {
    pub(crate) fn new(flags: i64) -> Result<Self> {
        Ok(Self {
            proto: Proto::from_number((flags >> PROTO_SHIFT) as u8),
            direction: DIRECTIONS[(flags >> DIRECTION_SHIFT) as usize & 3],
            outcome: *OUTCOMES
                .get((flags >> OUTCOME_SHIFT) as usize & 3)
                .ok_or_else(|| malformed("outcome"))?,
            unresolved: flags & UNRESOLVED != 0,
            peer_unresolved: flags & PEER_UNRESOLVED != 0,
            outside_unknown: flags & OUTSIDE_UNKNOWN != 0,
            backend_unknown: flags & BACKEND_UNKNOWN != 0,
            tunnel: flags & TUNNEL != 0,
            is_final: flags & FINAL != 0,
        })
    }
}

fn place<T: PartialEq>(list: &[T], value: T) -> i64 {
    list.iter().take_while(|each| **each != value).count() as i64
}
