//! Spares a sorted listing the rows that cannot be among its first.

use std::collections::BinaryHeap;
use std::ops::Range;

use podwire_model::{Column, Query, RankByNumbers, Record, Timestamp};

use crate::error::Error;
use crate::row::{Stored, counts_of};
use crate::row_group::{Counters, RowGroup};

/// Knows the best ranks among the rows that it has let through. The caller still sorts those.
pub(super) struct Cutoff {
    rank_of: RankByNumbers,
    limit: usize,
    /// The worst is on top.
    best: BinaryHeap<u64>,
    /// Has only the times and the counts of a row.
    record: Record,
}

impl Cutoff {
    /// `None` unless the query has a limit, and an order by times or counts.
    pub(super) fn of(query: &Query) -> Option<Self> {
        let (rank_of, limit) = (query.order.as_ref()?.by_numbers()?, query.limit?);
        Some(Self { rank_of, limit, best: BinaryHeap::new(), record: Record::blank() })
    }

    /// For final rows that are selected, and lie inside the window. One that `has_more` counts is always picked.
    pub(super) fn pick<'g>(
        &mut self,
        group: &'g RowGroup,
        counters: &mut Option<Counters<'g>>,
        rows: Range<usize>,
        has_more: impl Fn(usize) -> bool,
        picked: &mut Vec<u32>,
    ) -> Result<(), Error> {
        let (starts, ends) =
            (group.numbers(Stored::Record(Column::Start))?, group.numbers(Stored::Record(Column::End))?);
        let counters = group.counters_in(counters)?;
        for rows in Counters::blocks(rows) {
            let block = counters.read(rows.clone());
            for (nth, row) in rows.enumerate() {
                self.record.start = Timestamp::from_millis(starts.get(row).unwrap_or(0));
                self.record.end = ends.get(row).map(Timestamp::from_millis);
                self.record.counts = Some(counts_of(block.iter().map(|column| column[nth])));
                picked.extend((has_more(row) || self.lets_through()).then_some(row as u32));
            }
        }
        Ok(())
    }

    /// Ties are let through, since other fields break them.
    #[inline]
    fn lets_through(&mut self) -> bool {
        let rank = self.rank_of.rank(&self.record);
        if self.best.len() >= self.limit {
            if self.best.peek().is_some_and(|worst| *worst < rank) {
                return false;
            }
            self.best.pop();
        }
        self.best.push(rank);
        true
    }
}
