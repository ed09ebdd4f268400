//! Totals over a window. Each row adds up alone: its counts if they moved then, and its connection if it is final.

mod cells;

use std::ops::Range;

use foldhash::HashMap;
use podwire_model::{Counts, Meter, Query, Totals};

use self::cells::{Base, Cells, Reading};
use super::flows;
use super::select::Selector;
use crate::connection::Span;
use crate::corrector::Corrector;
use crate::dictionary::Names;
use crate::error::Error;
use crate::metadata::Form;
use crate::row::Row;
use crate::row_group::{RowGroup, RowReader};
use crate::snapshot::{CancelCheck, Snapshot};

pub(crate) fn add_up(snapshot: &mut Snapshot, query: &Query, check: CancelCheck) -> Result<Totals, Error> {
    let (window, catalog) = (query.window, snapshot.catalog);
    let mut adder = Adder {
        query,
        totals: Totals::new(query),
        selector: Selector::new(query),
        bases: HashMap::default(),
        cells: Cells::new(query),
        names: Names::default(),
    };
    let (mut corrector, is_joined) = (None, query.adds_whole_connections());
    if is_joined {
        flows::join(snapshot, &Query { order: None, ..query.clone() }, &mut |record| {
            record.into_iter().for_each(|record| adder.totals.add_record(query, record));
            check()
        })?;
    }
    for number in snapshot.touching(window) {
        let Some(slice) = snapshot.open(number)? else { continue };
        if slice.metadata.form == Form::Live && corrector.is_none() {
            corrector = Some(latest_names(snapshot, &mut adder.names)?);
        }
        let corrector = corrector.as_ref().filter(|_| slice.metadata.form == Form::Live);
        for group in snapshot.groups(&slice, window).into_iter().filter(|_| !is_joined) {
            check()?;
            // Whoever asks for these tries fewer fields.
            if query.measure.is_internal() && adder.totals.has_overflowed() {
                return Ok(adder.totals);
            }
            catalog.read(&group, |group| adder.add(group, corrector))?;
        }
        if slice.metadata.evictions.values().any(|span| span.touches(window)) {
            let rollups = catalog.unless_damaged(number, slice.metadata.span, slice.rollups())?;
            rollups.iter().flatten().for_each(|rollup| rollup.add_to(&mut adder.totals, query));
        }
    }
    adder.cells.empty_into(&mut adder.totals);
    Ok(adder.totals)
}

fn latest_names(snapshot: &mut Snapshot, names: &mut Names) -> Result<Corrector, Error> {
    let mut corrector = Corrector::new(snapshot.corrections());
    if !corrector.is_needless() {
        let live = snapshot.slices.iter().filter(|(_, slice)| slice.form == Form::Live);
        for number in Vec::from_iter(live.map(|(number, _)| *number)) {
            if let Some(slice) = snapshot.open(number)? {
                corrector.learn(snapshot.catalog, &slice, names)?;
            }
        }
    }
    Ok(corrector)
}

#[derive(Clone, Copy)]
enum Verdict {
    /// Their share, and all of their group that is not read from a column, are those of this base.
    Alike {
        base: u32,
        is_final: bool,
    },
    OneByOne,
}

struct Adder<'a> {
    query: &'a Query,
    totals: Totals,
    selector: Selector<'a, Verdict>,
    bases: HashMap<Base, u32>,
    cells: Cells,
    names: Names,
}

impl Adder<'_> {
    fn add(&mut self, group: RowGroup, corrector: Option<&Corrector>) -> Result<(), Error> {
        if self.selector.is_full() || self.cells.is_full() {
            self.cells.empty_into(&mut self.totals);
            self.selector.forget();
            self.bases.clear();
        }
        let (query, bases, cells) = (self.query, &mut self.bases, &mut self.cells);
        let stretches = self.selector.select(&group, &mut self.names, |row| {
            if query.needs_whole_row(&row.record) {
                return Some(Verdict::OneByOne);
            }
            let counted = query.count(&row.record)?;
            let base = Base {
                share: counted.share,
                terms: query.terms(&counted.like),
                meter: Meter::of(query, &counted),
            };
            let base = *bases.entry(base).or_insert_with_key(|base| cells.begin(base.clone()));
            Some(Verdict::Alike { base, is_final: row.is_final })
        })?;
        if stretches.is_empty() && corrector.is_none() {
            return Ok(());
        }
        let corrected = corrector.map(|corrector| corrector.rows_of(&group)).transpose()?.unwrap_or_default();
        let (mut singles, mut reading) = (corrected.clone(), Reading::new(&mut self.cells, &group));
        for (rows, verdict) in stretches {
            for rows in around(rows, &corrected) {
                match verdict {
                    Verdict::Alike { base, is_final } => reading.add(rows, base, is_final)?,
                    Verdict::OneByOne => singles.extend(rows),
                }
            }
        }
        reading.finish()?;
        if singles.is_empty() {
            return Ok(());
        }
        let mut reader = RowReader::new(group);
        for index in singles {
            let row = reader.row(index, &mut self.names)?;
            add_one(
                &mut self.totals,
                query,
                corrector.map(|corrector| corrector.apply(row)).as_deref().unwrap_or(row),
            );
        }
        Ok(())
    }
}

fn add_one(totals: &mut Totals, query: &Query, row: &Row) {
    let counts = if Span::at(row.last_seen).touches(query.window) { row.counts() } else { Counts::default() };
    let is_whole = row.is_final && row.life().touches(query.window);
    if (is_whole || counts != Counts::default())
        && let Some(counted) = query.count(&row.record)
    {
        totals.add(query, &counted, counts, row.last_seen, is_whole);
    }
}

/// The parts of `rows` between the `holes`, which are in order.
fn around(rows: Range<usize>, holes: &[usize]) -> impl Iterator<Item = Range<usize>> {
    let inside = &holes
        [holes.partition_point(|hole| *hole < rows.start)..holes.partition_point(|hole| *hole < rows.end)];
    let starts = [rows.start].into_iter().chain(inside.iter().map(|hole| hole + 1));
    starts.zip(inside.iter().copied().chain([rows.end])).map(|(start, end)| start..end)
}
