//! Joins rows, met in the order in which they were written, into one record for each connection.
//!
//! A connection is held only from its first counts in the window until its final row, so memory
//! follows the number that were open at once, not the number in the window.

mod cutoff;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, Range};

use foldhash::HashMap;
use podwire_model::{Attribute, Column, Counts, FlowId, Query, Record, Window};

use self::cutoff::Cutoff;
use super::select::Selector;
use crate::connection::Span;
use crate::dictionary::Names;
use crate::error::Error;
use crate::in_order::InOrder;
use crate::metadata::slice_of;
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
    join(snapshot, query, &mut give)
}

/// Gives at least the connections that the query selects, as they are stored.
pub(super) fn join(
    snapshot: &mut Snapshot,
    query: &Query,
    give: &mut dyn FnMut(Option<&Record>) -> Result<(), Error>,
) -> Result<(), Error> {
    let (window, mut names) = (query.window, Names::default());
    // A row has only some of its connection's retransmits, so those are judged once it is whole.
    let is_of_sum = |attribute| attribute == Attribute::MinRetransmits;
    let cutoff = Cutoff::of(query).filter(|_| !query.filter.has(is_of_sum));
    let query = &Query { filter: query.filter.without(is_of_sum), ..query.clone() };
    let mut join = Join {
        query,
        window,
        superseded: snapshot.corrections().superseded,
        selector: Selector::new(query),
        cutoff,
        pending: HashMap::default(),
    };
    for number in snapshot.touching(window) {
        give(None)?;
        let Some(slice) = snapshot.open(number)? else { continue };
        let mut rows = InOrder::new(snapshot.groups(&slice, window).into_iter());
        loop {
            match rows.next(&mut names, i64::MAX, &mut |group, names| join.pick(group, names)) {
                Ok(Some(row)) => join.row(row).map_or(Ok(()), |record| give(Some(&record)))?,
                Ok(None) => break,
                Err(error) => {
                    join.cutoff.iter_mut().for_each(Cutoff::forget_ranks);
                    _ = snapshot.catalog.unless_damaged::<()>(number, rows.bounds.span, Err(error))?
                }
            }
        }
    }
    // The connections whose final rows are lost end with the last row that they have.
    for (number, counts) in join.rest() {
        let Some(slice) = snapshot.open(number)? else { continue };
        let mut rows = InOrder::new(snapshot.groups(&slice, window).into_iter());
        let mut is_last = |group: &RowGroup, _: &mut Names| {
            let seq = group.numbers(Stored::Seq)?;
            Ok((0..group.rows as u32)
                .filter(|row| seq.get(*row as usize).is_some_and(|it| counts.contains_key(&it)))
                .collect())
        };
        loop {
            match rows.next(&mut names, i64::MAX, &mut is_last) {
                Ok(Some(Row { seq, record, last_seen, .. })) => {
                    let end = record.end.or(Some(record.start.max(*last_seen)));
                    give(Some(&Record { end, counts: counts.get(seq).copied(), ..record.clone() }))?;
                }
                Ok(None) => break,
                Err(error) => {
                    _ = snapshot.catalog.unless_damaged::<()>(number, rows.bounds.span, Err(error))?
                }
            }
        }
    }
    Ok(())
}

struct Join<'a> {
    query: &'a Query,
    window: Window,
    superseded: BTreeSet<i64>,
    selector: Selector<'a, Verdict>,
    cutoff: Option<Cutoff>,
    pending: HashMap<FlowId, Pending>,
}

#[derive(Clone, Copy)]
struct Verdict {
    is_selected: bool,
    is_final: bool,
    /// The cutoff's.
    class: Option<u32>,
}

#[derive(Default)]
struct Pending {
    in_window: Counts,
    /// The number of its latest row that was selected.
    last_seq: Option<i64>,
}

impl Join<'_> {
    /// The final rows that must be read whole. Of other rows only the counts matter, since a connection's last names
    /// decide.
    fn pick(&mut self, group: &RowGroup, names: &mut Names) -> Result<Vec<u32>, Error> {
        if self.selector.is_full() {
            self.selector.forget();
            self.cutoff.iter_mut().for_each(Cutoff::forget_classes);
        }
        let (query, window, bounds) = (self.query, self.window, group.at.bounds);
        let judge = |row: &Row| {
            let selected = query.select(&row.record);
            let class = self.cutoff.as_mut().zip(selected.as_ref()).and_then(|(it, like)| it.class_of(like));
            Some(Verdict { is_selected: selected.is_some(), is_final: row.is_final, class })
        };
        let stretches = self.selector.select(group, names, judge)?;
        let times = (!group.is_within(window)).then(|| group.times()).transpose()?;
        let lives_then =
            |row, is_final| times.as_ref().is_none_or(|times| times.life(row, is_final).touches(window));
        let has_superseded =
            self.superseded.range(bounds.first_seq..).next().is_some_and(|seq| *seq <= bounds.last_seq);
        let wholes = sums().next().map(|sum| group.numbers(Stored::Whole(sum))).transpose()?;
        let wholes = wholes.filter(|wholes| !wholes.values.is_empty());
        let ends_others = |row| wholes.is_some_and(|wholes| wholes.get(row).is_some());

        let (mut picked, mut counters) = (Vec::new(), None);
        let is_ranked = times.is_none() && !has_superseded;
        for (rows, Verdict { is_selected, is_final, class }) in stretches {
            if !is_final {
                self.note_counts(group, &mut counters, rows, is_selected, |row| lives_then(row, false))?;
            } else if let Some(cutoff) = self.cutoff.as_mut().filter(|_| is_selected && is_ranked) {
                cutoff.pick(group, &mut counters, (rows, class), ends_others, &mut picked)?;
            } else if is_selected || has_superseded {
                picked.extend(rows.filter(|row| lives_then(*row, true)).map(|row| row as u32));
            } else if wholes.is_some() {
                picked.extend(rows.filter(|row| ends_others(*row)).map(|row| row as u32));
            }
        }
        Ok(picked)
    }

    fn note_counts<'g>(
        &mut self,
        group: &'g RowGroup,
        counters: &mut Option<Counters<'g>>,
        rows: Range<usize>,
        is_selected: bool,
        is_in_window: impl Fn(usize) -> bool,
    ) -> Result<(), Error> {
        let ids = group.numbers(Stored::Record(Column::Id))?;
        let seqs = is_selected.then(|| group.numbers(Stored::Seq)).transpose()?;
        let counters = group.counters_in(counters)?;
        for rows in Counters::blocks(rows) {
            let block = counters.read(rows.clone());
            for (nth, row) in rows.enumerate().filter(|(_, row)| is_in_window(*row)) {
                let id = FlowId(ids.get(row).unwrap_or(0).cast_unsigned());
                self.hold(
                    id,
                    counts_of(block.iter().map(|column| column[nth])),
                    seqs.and_then(|seqs| seqs.get(row)),
                );
            }
        }
        Ok(())
    }

    #[inline]
    fn hold(&mut self, id: FlowId, counts: Counts, seq: Option<i64>) {
        if counts != Counts::default() {
            let pending = self.pending.entry(id).or_default();
            pending.in_window += counts;
            pending.last_seq = pending.last_seq.max(seq);
        }
    }

    /// If this row completes a connection that the window has, returns it with its counts inside the window.
    fn row<'r>(&mut self, row: &'r Row) -> Option<Cow<'r, Record>> {
        let record = &row.record;
        let mut in_window =
            if Span::at(row.last_seen).touches(self.window) { row.counts() } else { Counts::default() };
        if self.superseded.contains(&row.seq) {
            self.hold(record.id, in_window, Some(row.seq));
            return None;
        }
        if row.whole.is_some() {
            self.pending.remove(&record.id).into_iter().for_each(|earlier| in_window += earlier.in_window);
        }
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

    /// The counts of the connections that are still held, by the slice and the number of their last rows.
    fn rest(self) -> BTreeMap<u32, HashMap<i64, Counts>> {
        let mut slices = BTreeMap::<_, HashMap<_, _>>::new();
        for (seq, counts) in
            self.pending.into_values().filter_map(|each| Some((each.last_seq?, each.in_window)))
        {
            slices.entry(slice_of(seq)).or_default().insert(seq, counts);
        }
        slices
    }
}
