//! Joins rows, met in the order in which they were written, into one record for each connection.
//!
//! A connection is held only from its first counts in the window until its final row, so memory
//! follows the number that were open at once, not the number in the window.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::ControlFlow;

use foldhash::HashMap;
use podwire_model::{Column, Counts, FlowId, Query, Record, Window};

use super::select::Selector;
use crate::connection::Span;
use crate::dictionary::Names;
use crate::error::Error;
use crate::in_order::InOrder;
use crate::row::{Row, Stored, counts_of, sums};
use crate::row_group::{Counters, RowGroup};
use crate::snapshot::Snapshot;

/// A `Break` from `each` ends it with [`Error::Cancelled`].
pub(crate) fn list(
    snapshot: &mut Snapshot,
    query: &Query,
    each: &mut dyn FnMut(Option<&Record>) -> ControlFlow<()>,
) -> Result<(), Error> {
    let mut give = |record: Option<&Record>| {
        each(record.and_then(|record| query.select(record)).as_deref())
            .continue_value()
            .ok_or(Error::Cancelled)
    };
    let (window, superseded) = (query.window, snapshot.corrections().superseded);
    let mut join =
        Join { query, window, superseded, selector: Selector::new(query), pending: HashMap::default() };
    let mut names = Names::default();
    for number in snapshot.touching(window) {
        give(None)?;
        let Some(slice) = snapshot.open(number)? else { continue };
        let mut rows = InOrder::new(snapshot.groups(&slice, window).into_iter());
        loop {
            match rows.next(&mut names, i64::MAX, &mut |group, names| join.pick(group, names)) {
                Ok(Some(row)) => join.row(row).map_or(Ok(()), |record| give(Some(&record)))?,
                Ok(None) => break,
                Err(error) => {
                    _ = snapshot.catalog.unless_damaged::<()>(number, rows.bounds.span, Err(error))?
                }
            }
        }
    }
    join.rest().iter().try_for_each(|record| give(Some(record)))
}

struct Join<'a> {
    query: &'a Query,
    window: Window,
    superseded: BTreeSet<i64>,
    /// Whether rows are selected, and whether they are final.
    selector: Selector<'a, (bool, bool)>,
    pending: HashMap<FlowId, Pending>,
}

#[derive(Default)]
struct Pending {
    in_window: Counts,
    /// As it is to be shown, should the rest of it turn out to be lost. `None` if it was not selected.
    last_known: Option<Box<Record>>,
}

impl Join<'_> {
    /// The rows that must be read whole. Of the others, only the counts matter, since a connection's last names decide.
    fn pick(&mut self, group: &RowGroup, names: &mut Names) -> Result<Vec<u32>, Error> {
        if self.selector.is_full() {
            self.selector.forget();
        }
        let (query, window) = (self.query, self.window);
        let judge = |row: &Row| Some((query.select(&row.record).is_some(), row.is_final));
        let stretches = self.selector.select(group, names, judge)?;
        let times = (!group.is_within(window)).then(|| group.times()).transpose()?;
        let lives_then =
            |row, is_final| times.as_ref().is_none_or(|times| times.life(row, is_final).touches(window));
        let bounds = group.at.bounds;
        let has_superseded =
            self.superseded.range(bounds.first_seq..).next().is_some_and(|seq| *seq <= bounds.last_seq);
        let wholes: Vec<_> =
            sums().take(1).map(|sum| group.numbers(Stored::Whole(sum))).collect::<Result<_, _>>()?;

        let (mut picked, mut counters) = (Vec::new(), None);
        for (rows, (is_selected, is_final)) in stretches {
            if is_selected || (is_final && has_superseded) {
                picked.extend(rows.filter(|row| lives_then(*row, is_final)).map(|row| row as u32));
            } else if is_final {
                // It ends what earlier rows have begun.
                for whole in wholes.iter().filter(|whole| !whole.values.is_empty()) {
                    picked.extend(rows.clone().filter(|row| whole.get(*row).is_some()).map(|row| row as u32));
                }
            } else {
                let ids = group.numbers(Stored::Record(Column::Id))?;
                let counters = match &mut counters {
                    Some(counters) => counters,
                    unread => unread.insert(group.counters()?),
                };
                for rows in Counters::blocks(rows) {
                    let block = counters.read(rows.clone());
                    for (nth, row) in rows.enumerate().filter(|(_, row)| lives_then(*row, false)) {
                        if block.iter().any(|column| column[nth] > 0) {
                            let pending = self
                                .pending
                                .entry(FlowId(ids.get(row).unwrap_or(0).cast_unsigned()))
                                .or_default();
                            pending.in_window += counts_of(block.iter().map(|column| column[nth]));
                        }
                    }
                }
            }
        }
        Ok(picked)
    }

    /// If this row completes a connection that the window has, returns it with its counts inside the window.
    fn row<'r>(&mut self, row: &'r Row) -> Option<Cow<'r, Record>> {
        let record = &row.record;
        let mut in_window =
            if Span::at(row.last_seen).touches(self.window) { row.counts() } else { Counts::default() };
        if !row.is_final || self.superseded.contains(&row.seq) {
            if in_window != Counts::default() {
                let pending = self.pending.entry(record.id).or_default();
                pending.in_window += in_window;
                let end = record.end.or(Some(row.last_seen.max(record.start)));
                pending.last_known = Some(Box::new(Record { end, ..record.clone() }));
            }
            return None;
        }
        self.pending.remove(&record.id).into_iter().for_each(|earlier| in_window += earlier.in_window);
        if in_window == Counts::default() && !row.life().touches(self.window) {
            return None;
        }
        // Counts that were never known stay unknown.
        let counts = (in_window != Counts::default() || record.counts.is_some()).then_some(in_window);
        Some(if counts == record.counts {
            Cow::Borrowed(record)
        } else {
            Cow::Owned(Record { counts, ..record.clone() })
        })
    }

    /// The connections whose final rows are lost, oldest first.
    fn rest(self) -> Vec<Record> {
        let record = |each: Pending| Some(Record { counts: Some(each.in_window), ..*each.last_known? });
        let mut records: Vec<_> = self.pending.into_values().filter_map(record).collect();
        records.sort_unstable_by_key(|record| (record.start, record.id));
        records
    }
}
