//! Gives the rows of slices that are not packed their connections' latest names.

use std::borrow::Cow;
use std::collections::BTreeSet;

use foldhash::HashMap;
use podwire_model::{Column, FlowId, Record};

use crate::catalog::Catalog;
use crate::dictionary::Names;
use crate::error::Error;
use crate::metadata::Corrections;
use crate::row::{Row, Stored};
use crate::row_group::{RowGroup, RowReader};
use crate::slice::Slice;

/// A row's slice, and its number.
type Place = (u32, i64);

pub(crate) struct Corrector {
    superseded: BTreeSet<i64>,
    /// For each connection that was renamed, its latest row.
    latest: HashMap<FlowId, Option<(Place, Record)>>,
}

impl Corrector {
    pub(crate) fn new(Corrections { superseded, renamed }: Corrections) -> Self {
        Self { superseded, latest: renamed.into_iter().map(|id| (id, None)).collect() }
    }

    pub(crate) fn is_needless(&self) -> bool {
        self.latest.is_empty() && self.superseded.is_empty()
    }

    /// Looks for later names in `slice`.
    pub(crate) fn learn(&mut self, catalog: &Catalog, slice: &Slice, names: &mut Names) -> Result<(), Error> {
        for group in slice.sealed.iter().chain(&slice.open) {
            catalog.read(group, |group| {
                let (rows, mut reader) = (self.rows_of(&group)?, RowReader::new(group));
                for index in rows {
                    let row = reader.row(index, names)?;
                    let (rank, latest) =
                        ((slice.number, row.seq), self.latest.entry(row.record.id).or_default());
                    if latest.as_ref().is_none_or(|(known, _)| *known < rank) {
                        *latest = Some((rank, row.record.clone()));
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// The rows that it may change, in order.
    pub(crate) fn rows_of(&self, group: &RowGroup) -> Result<Vec<usize>, Error> {
        if self.is_needless() {
            return Ok(Vec::new());
        }
        let (ids, seqs) = (group.numbers(Stored::Record(Column::Id))?, group.numbers(Stored::Seq)?);
        let is_renamed =
            |row| ids.get(row).is_some_and(|id| self.latest.contains_key(&FlowId(id.cast_unsigned())));
        let is_superseded = |row| seqs.get(row).is_some_and(|seq| self.superseded.contains(&seq));
        Ok((0..group.rows).filter(|row| is_renamed(*row) || is_superseded(*row)).collect())
    }

    pub(crate) fn apply<'a>(&self, row: &'a Row) -> Cow<'a, Row> {
        let mut row = Cow::Borrowed(row);
        if self.superseded.contains(&row.seq) {
            row.to_mut().reopen();
        }
        if let Some(Some((_, latest))) = self.latest.get(&row.record.id).filter(|_| !row.is_final) {
            let Record { end, counts, signs, .. } = row.record;
            row.to_mut().record = Record { end, counts, signs, ..latest.clone() };
        }
        row
    }
}
