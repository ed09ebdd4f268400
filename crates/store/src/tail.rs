//! Follows the sealed rows, in the order of their sequence numbers, through every form of a slice.

mod intervals;

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use podwire_model::{Gap, Timestamp};

use self::intervals::Intervals;
pub use self::intervals::Sealed;
use crate::catalog::Catalog;
use crate::dictionary::Names;
use crate::error::Error;
use crate::extent::UNSEALED;
use crate::gaps;
use crate::holdings::Held;
use crate::in_order::InOrder;
use crate::metadata::{Ending, Form, Metadata, slice_of, store_wide};
use crate::row::{Row, Stored};
use crate::row_group::{RowGroup, RowReader};
use crate::shelf::SharedShelf;

const GONE: &str = "records left the node's history before they were exported";
/// Of the rows before the start, which are read only to learn which connections are under way.
const SKIPPED_AT_ONCE: usize = 4096;

type SliceRows = (Arc<Metadata>, Vec<Row>);

/// Where a tail begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Oldest,
    /// With the next row that is sealed.
    Now,
    /// At the [`Portion::through`] of an earlier tail, whose rows reached to about `time`.
    After {
        seq: u64,
        time: Timestamp,
    },
}

/// How far the writer has got.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Head {
    pub(crate) slice: u32,
    /// All traffic before this is in sealed rows.
    pub(crate) sealed_until: Timestamp,
}

/// The next rows, all of one slice, and what that slice knows beside them.
#[derive(Clone, Debug, Default)]
pub struct Portion {
    pub rows: Vec<Sealed>,
    /// The place after them.
    pub through: u64,
    /// No sealed row is left. All traffic before this time has been given, or lies in a gap.
    pub complete_until: Option<Timestamp>,
    /// The times of rows that went before they could be given.
    pub lost: Vec<Gap>,
    /// When the slice was made. Its gaps and addresses come with each of its portions.
    pub began: Timestamp,
    pub gaps: Vec<Gap>,
    pub addresses: Vec<Held>,
    pub compacted: Option<Compacted>,
}

/// A slice in which a connection's rows of one hour have become one, with the number of the last.
#[derive(Clone, Copy, Debug)]
pub struct Compacted {
    /// The place before its rows.
    pub after: u64,
    /// The first and the last time that it may have counts of.
    pub from: Timestamp,
    pub to: Timestamp,
}

/// Works beside the [`Writer`](crate::Writer) that made it, and after it.
pub struct Tail {
    catalog: Arc<Catalog>,
    shelf: Arc<SharedShelf>,
    /// The slice of the latest portion, which the compactor leaves alone.
    hold: Arc<AtomicU32>,
    /// The last row that has been read, and the last that has been given. The first begins a slice earlier.
    position: i64,
    given: i64,
    /// About when the rows that have been given end. `None` if none can have been missed.
    reached: Option<Timestamp>,
    is_astray: bool,
    lost: Vec<Gap>,
    /// Those of the slice that it is in.
    told: Vec<Gap>,
    intervals: Intervals,
    /// The slice as it was when it was opened, until its rows run out.
    open: Option<(Arc<Metadata>, InOrder)>,
    names: Names,
}

impl Tail {
    pub(crate) fn new(
        catalog: Arc<Catalog>,
        shelf: Arc<SharedShelf>,
        newest: u32,
        start: Start,
    ) -> Result<Self, Error> {
        let metadata = catalog.open(newest)?.map(|slice| slice.metadata);
        let end = metadata.as_ref().map_or(store_wide(newest, 0), |metadata| metadata.last_seq);
        let (given, reached) = match start {
            Start::Oldest => (0, None),
            Start::Now => (end, Some(metadata.map_or(Timestamp::MIN, |it| it.covered))),
            // A folder that was put back from a copy lacks the last rows, and gives their numbers out again.
            Start::After { seq, time } => (end.min(seq.cast_signed()), Some(time).filter(|_| seq > 0)),
        };
        let hold = Arc::new(AtomicU32::new(slice_of(given)));
        shelf.lock().tails.push(Arc::downgrade(&hold));
        Ok(Self {
            catalog,
            shelf,
            hold,
            position: store_wide(slice_of(given).saturating_sub(1), 0),
            given,
            reached,
            is_astray: false,
            lost: Vec::new(),
            told: Vec::new(),
            intervals: Intervals::default(),
            open: None,
            names: Names::default(),
        })
    }

    /// The place after the latest portion.
    pub fn place(&self) -> u64 {
        self.given.cast_unsigned()
    }

    /// Goes back to the beginning of the slice that has the place `seq`, whose rows reached to about `time`.
    pub fn rewind(&mut self, seq: u64, time: Timestamp) {
        self.given = store_wide(slice_of(self.given.min(seq.cast_signed())), 0);
        self.hold.store(slice_of(self.given), Ordering::Release);
        self.enter(slice_of(self.given).saturating_sub(1));
        self.reached = Some(time).filter(|_| seq > 0);
        (self.is_astray, self.lost, self.intervals) = (false, Vec::new(), Intervals::default());
    }

    /// Up to `limit` rows, and none after the place `through`. After an error it can be called again.
    pub fn read(&mut self, limit: usize, through: Option<u64>) -> Result<Portion, Error> {
        loop {
            // First, so that the rows hold all that it speaks of.
            let head = self.shelf.lock().head;
            let number = slice_of(self.position);
            self.hold.store(number.max(slice_of(self.given)), Ordering::Release);
            let is_skipping = self.position < self.given;
            let (limit, through) = match through {
                _ if is_skipping => (SKIPPED_AT_ONCE, self.given),
                Some(through) => (limit, through.cast_signed()),
                None => (limit, i64::MAX),
            };
            let Some((meta, rows)) = self.read_slice(number, limit, through)? else {
                if number >= head.slice {
                    return Ok(Portion {
                        through: self.place(),
                        began: Timestamp::MAX,
                        ..Portion::default()
                    });
                }
                self.is_astray |= number >= slice_of(self.given);
                let next = self.catalog.numbers()?.into_iter().find(|next| *next > number);
                self.enter(next.unwrap_or(head.slice));
                // What was passed over may hold the start.
                self.is_astray |= slice_of(self.position) > slice_of(self.given);
                continue;
            };
            self.intervals.begin_at(if number == 1 || self.given == 0 { Timestamp::MIN } else { meta.began });
            if meta.ended == Ending::Nothing
                && number < head.slice
                && rows.len() < limit
                && self.position >= self.given
            {
                let next = self.catalog.metadata(number + 1)?.map_or(head.sealed_until, |next| next.began);
                self.note_lost([gaps::between(meta.covered - UNSEALED, next, Gap::DAMAGED)].into_iter());
            }
            if let Some(reached) = self.reached.filter(|_| mem::take(&mut self.is_astray)) {
                self.lost.push(gaps::between(reached.min(meta.began) - UNSEALED, meta.began, GONE));
            }
            self.position = rows.last().map_or(self.position, |row| row.seq);
            let (is_exhausted, mut portion) = (rows.len() < limit, Portion::of(number, &meta));
            portion.rows = rows.into_iter().map(|row| self.intervals.of(row)).collect();
            if is_exhausted && number < head.slice && through >= store_wide(number + 1, 0) {
                self.enter(number + 1);
            } else if is_exhausted && is_skipping {
                self.position = self.given;
            } else if is_exhausted && through == i64::MAX && !meta.is_damaged {
                portion.complete_until = Some(head.sealed_until);
            }
            if is_skipping {
                continue;
            }
            let latest = portion.rows.iter().map(|row| row.last_seen).max();
            self.reached = self.reached.max(latest).max(Some(meta.began)).max(portion.complete_until);
            (self.given, self.is_astray) = (self.position, false);
            return Ok(Portion { through: self.place(), lost: mem::take(&mut self.lost), ..portion });
        }
    }

    /// Sees to it that no power cut takes these rows back, and gives their numbers to others.
    pub fn sync(&self, portion: &Portion) -> Result<(), Error> {
        portion
            .rows
            .last()
            .map_or(Ok(()), |row| self.catalog.folder.sync_log(slice_of(row.interval.seq.cast_signed())))
    }

    /// The open connections that have been silent since `since`, as intervals at `now` with no counts.
    pub fn idle(&mut self, since: Timestamp, now: Timestamp) -> Result<Vec<Sealed>, Error> {
        let newest = self.shelf.lock().head.slice;
        let (mut idle, place) = (Vec::new(), self.place());
        for group in self.catalog.open(newest)?.into_iter().flat_map(|slice| slice.open) {
            let mut reader = RowReader::new(group.open()?);
            let times = reader.group.times()?;
            for index in Vec::from_iter((0..reader.group.rows).filter(|row| times.last_seen(*row) < since)) {
                let row = reader.row(index, &mut self.names)?;
                idle.extend(
                    (row.is_final && row.record.end.is_none()).then(|| Sealed::idle(row, place, now)),
                );
            }
        }
        Ok(idle)
    }

    fn enter(&mut self, number: u32) {
        (self.position, self.open, self.told) = (store_wide(number, 0), None, Vec::new());
    }

    /// Fewer rows than `limit` only if the slice has no more up to `through`. `None` if it is gone.
    fn read_slice(&mut self, number: u32, limit: usize, through: i64) -> Result<Option<SliceRows>, Error> {
        let mut rows: Vec<Row> = Vec::new();
        loop {
            let position = rows.last().map_or(self.position, |row| row.seq);
            let (is_new, (metadata, mut in_order)) = match self.open.take() {
                Some(open) => (false, open),
                None => {
                    let Some(slice) = self.catalog.open(number)? else { return Ok(None) };
                    if self.position >= self.given || number == slice_of(self.given) {
                        self.note_lost(slice.metadata.eviction_gaps().chain(slice.metadata.damage()));
                    }
                    let left = slice.sealed.into_iter().filter(|group| group.bounds.last_seq > position);
                    (true, (slice.metadata, InOrder::new(left)))
                }
            };
            let mut is_left = |group: &RowGroup, _: &mut Names| {
                let seq = group.numbers(Stored::Seq)?;
                Ok((0..group.rows as u32).filter(|row| seq.get(*row as usize) > Some(position)).collect())
            };
            while rows.len() < limit {
                match in_order.next(&mut self.names, through, &mut is_left) {
                    Ok(Some(row)) => rows.push(row.clone()),
                    Ok(None) => break,
                    Err(error) => {
                        self.catalog.unless_damaged::<()>(number, in_order.bounds.span, Err(error))?;
                        let is_missed = in_order.bounds.last_seq > self.given;
                        self.note_lost(is_missed.then(|| gaps::damaged(in_order.bounds.span)).into_iter());
                    }
                }
            }
            // One that is still written may have grown since it was opened.
            let may_have_more = rows.len() < limit && metadata.form == Form::Live;
            if !may_have_more {
                self.open = Some((metadata.clone(), in_order));
            }
            if is_new || !may_have_more {
                return Ok(Some((metadata, rows)));
            }
        }
    }

    /// A slice can be opened many times, and each loss is told once.
    fn note_lost(&mut self, gaps: impl Iterator<Item = Gap>) {
        for gap in gaps {
            if !self.told.contains(&gap) {
                self.told.push(gap.clone());
                self.lost.push(gap);
            }
        }
    }
}

impl Portion {
    /// Without its rows.
    fn of(number: u32, slice: &Metadata) -> Self {
        let compacted = (slice.form == Form::Compacted).then(|| Compacted {
            after: store_wide(number, 0).cast_unsigned(),
            from: slice.counted_from,
            to: slice.span.latest,
        });
        Self {
            began: slice.began,
            gaps: slice.gaps.clone(),
            addresses: slice.holdings.clone(),
            compacted,
            ..Self::default()
        }
    }
}
