//! Spares a sorted listing the rows that cannot be among its first.

use std::collections::BinaryHeap;
use std::ops::Range;

use podwire_model::{Basis, Column, Query, Rank, Record, RecordOrder, Timestamp};

use crate::error::Error;
use crate::row::{Stored, counts_of};
use crate::row_group::{Counters, RowGroup};

/// Knows the best ranks among the rows that it has let through. The caller still sorts those.
pub(super) struct Cutoff {
    order: RecordOrder,
    best: Best,
    /// For an order by names, the rank of each class of rows.
    classes: Vec<Rank>,
    /// Has only what the order looks at.
    record: Record,
}

struct Best {
    limit: usize,
    /// With their starts. The worst is on top.
    ranks: BinaryHeap<(Rank, Timestamp)>,
}

impl Cutoff {
    /// `None` unless the query has an order and a limit.
    pub(super) fn of(query: &Query) -> Option<Self> {
        let (order, best) =
            (query.order.as_ref()?.of_records()?, Best { limit: query.limit?, ranks: BinaryHeap::new() });
        Some(Self { order, best, classes: Vec::new(), record: Record::blank() })
    }

    /// A number for the rows that have ended, and have the names of `like`.
    pub(super) fn class_of(&mut self, like: &Record) -> Option<u32> {
        (self.order.basis == Basis::Names).then(|| {
            self.classes.push(self.order.rank(&Record { end: Some(like.start), ..like.clone() }));
            self.classes.len() as u32 - 1
        })
    }

    /// Rows that it let through may have been lost to damage, and must not keep others out.
    pub(super) fn forget_ranks(&mut self) {
        self.best.ranks.clear();
    }

    pub(super) fn forget_classes(&mut self) {
        self.classes.clear();
    }

    /// For final rows that are selected, and lie inside the window. One that `has_more` counts is always picked.
    pub(super) fn pick<'g>(
        &mut self,
        group: &'g RowGroup,
        counters: &mut Option<Counters<'g>>,
        (rows, class): (Range<usize>, Option<u32>),
        has_more: impl Fn(usize) -> bool,
        picked: &mut Vec<u32>,
    ) -> Result<(), Error> {
        let Self { order, best, classes, record } = self;
        let numbers = |column| group.numbers(Stored::Record(column));
        let starts = numbers(Column::Start)?;
        let start = |row| Timestamp::from_millis(starts.get(row).unwrap_or(0));
        if let Some(rank) = class.map(|class| &classes[class as usize]) {
            let (ends, may_pass) = (numbers(Column::End)?, best.may_take(rank, Timestamp::MIN));
            let passes = |row: &usize| {
                has_more(*row) || ends.get(*row).is_none() || may_pass && best.takes(rank, start(*row))
            };
            picked.extend(rows.filter(passes).map(|row| row as u32));
        } else if order.basis == Basis::Remote {
            let (ips, ports) = (group.texts(Stored::Record(Column::RemoteIp))?, numbers(Column::RemotePort)?);
            let passes = |row: &usize| {
                // A malformed row is picked, so that reading it tells of the damage.
                let (false, Ok(Some(ip))) = (has_more(*row), ips.address(ips.code(*row))) else {
                    return true;
                };
                (record.remote.ip, record.remote.port) = (ip, ports.get(*row).map(|port| port as u16));
                best.takes(&order.rank(record), start(*row))
            };
            picked.extend(rows.filter(passes).map(|row| row as u32));
        } else {
            let (ends, counters) = (numbers(Column::End)?, group.counters_in(counters)?);
            for rows in Counters::blocks(rows) {
                let block = counters.read(rows.clone());
                let best_of = |column: &[u64; Counters::BLOCK]| {
                    let counts = column[..rows.len()].iter().copied();
                    if order.is_descending { counts.max() } else { counts.min() }
                };
                record.counts = Some(counts_of(block.iter().filter_map(best_of)));
                if order.basis == Basis::Counts && !best.may_take(&order.rank(record), Timestamp::MIN) {
                    picked.extend(rows.filter(|row| has_more(*row)).map(|row| row as u32));
                    continue;
                }
                for (nth, row) in rows.enumerate() {
                    (record.start, record.end) = (start(row), ends.get(row).map(Timestamp::from_millis));
                    record.counts = Some(counts_of(block.iter().map(|column| column[nth])));
                    let passes = has_more(row) || best.takes(&order.rank(record), record.start);
                    picked.extend(passes.then_some(row as u32));
                }
            }
        }
        Ok(())
    }
}

impl Best {
    /// Ties are let through, since other fields break them.
    #[inline]
    fn may_take(&self, rank: &Rank, start: Timestamp) -> bool {
        self.ranks.len() < self.limit
            || self.ranks.peek().is_some_and(|worst| (rank, start) <= (&worst.0, worst.1))
    }

    #[inline]
    fn takes(&mut self, rank: &Rank, start: Timestamp) -> bool {
        let is_taken = self.may_take(rank, start);
        if is_taken {
            if self.ranks.len() >= self.limit {
                self.ranks.pop();
            }
            self.ranks.push((rank.clone(), start));
        }
        is_taken
    }
}
