//! Joins rows, met in the order in which they were written, into one record for each connection.
//!
//! A connection is held only from its first counts in the window until its final row, so memory
//! follows the number that were open at once, not the number in the window.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::ControlFlow;

use podwire_model::{Counts, FlowId, Record, Timestamp, Window};

use crate::connection::{Connection, Span};
use crate::error::Error;
use crate::row::Row;
use crate::snapshot::Search;
use crate::survey::{Survey, Visitor};
use crate::view::View;

/// A `Break` from `each` ends it with [`Error::Cancelled`].
pub(crate) fn list(
    survey: &mut Survey,
    search: Search,
    each: impl FnMut(Record) -> ControlFlow<()>,
) -> Result<(), Error> {
    if search.window.since >= search.window.until {
        return Ok(());
    }
    let mut listing = Listing { join: Join::new(search.window), each };
    survey.walk(search, &mut listing)?;
    let _ = listing.join.rest().into_iter().try_for_each(listing.each);
    Ok(())
}

struct Listing<F> {
    join: Join,
    each: F,
}

impl<F: FnMut(Record) -> ControlFlow<()>> Visitor for Listing<F> {
    fn row(&mut self, row: &Row) -> Result<(), Error> {
        let Some(in_window) = self.join.row(row) else { return Ok(()) };
        (self.each)(with_counts(row.record.clone(), in_window)).continue_value().ok_or(Error::Cancelled)
    }

    fn live(&mut self, connection: Connection, cut_off: Option<Timestamp>) -> Result<(), Error> {
        self.join.live(connection, cut_off);
        Ok(())
    }

    fn packed(&mut self, view: &mut View, search: Search, _: bool) -> Result<(), Error> {
        view.in_order(search, &mut |row| self.row(row))
    }
}

pub(crate) struct Join {
    window: Window,
    pending: HashMap<FlowId, Pending>,
}

struct Pending {
    record: Record,
    in_window: Counts,
    span: Span,
    /// Its end, should the rest of it turn out to be lost. `None` for one that is open.
    last_known: Option<Timestamp>,
}

impl Join {
    pub(crate) fn new(window: Window) -> Self {
        Self { window, pending: HashMap::new() }
    }

    /// If this row completes a connection that the window has, returns its counts inside it.
    pub(crate) fn row(&mut self, row: &Row) -> Option<Counts> {
        let mut in_window = row.counts_in(self.window);
        if !row.is_final {
            if in_window != Counts::default() {
                let (record, last_known) = (row.record.clone(), Some(row.last_seen));
                self.hold(Pending { record, in_window, span: row.span, last_known });
            }
            return None;
        }
        if let Some(earlier) = self.pending.remove(&row.record.id) {
            in_window += earlier.in_window;
        }
        (row.span.touches(self.window) || in_window != Counts::default()).then_some(in_window)
    }

    pub(crate) fn live(&mut self, connection: Connection, cut_off: Option<Timestamp>) {
        let mut in_window = Counts::default();
        let inside =
            connection.unsealed.iter().filter(|tally| Span::at(tally.last_seen).touches(self.window));
        inside.for_each(|tally| in_window += tally.counts);
        let span = connection.span_if_open_until(cut_off.unwrap_or(Timestamp::MAX));
        self.hold(Pending { record: connection.record, in_window, span, last_known: cut_off });
    }

    /// The connections that have no final row, oldest first.
    pub(crate) fn rest(self) -> Vec<Record> {
        let pending = self.pending.into_values();
        let inside =
            pending.filter(|each| each.span.touches(self.window) || each.in_window != Counts::default());
        let records = inside.map(|Pending { mut record, in_window, last_known, .. }| {
            record.end = record.end.or(last_known.map(|time| time.max(record.start)));
            with_counts(record, in_window)
        });
        let mut records: Vec<Record> = records.collect();
        records.sort_unstable_by_key(|record| (record.start, record.id));
        records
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

/// Counts that were never known stay unknown.
fn with_counts(record: Record, in_window: Counts) -> Record {
    let counts = (in_window != Counts::default() || record.counts.is_some()).then_some(in_window);
    Record { counts, ..record }
}
