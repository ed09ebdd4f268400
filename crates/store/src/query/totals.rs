//! Totals over a window. Each row adds up alone: its counts if they moved then, and its connection if it is final.

mod cells;

use std::ops::Range;
use std::sync::mpsc::{self, Receiver, TrySendError};
use std::thread;

use foldhash::HashMap;
use parking_lot::Mutex;
use podwire_model::{Counts, Meter, Query, Totals};

use self::cells::{Base, Cells, Reading};
use super::flows;
use super::select::Selector;
use crate::buffers::Reuse;
use crate::catalog::Catalog;
use crate::connection::Span;
use crate::corrector::Corrector;
use crate::dictionary::Names;
use crate::error::Error;
use crate::metadata::Form;
use crate::row::Row;
use crate::row_group::{GroupRef, RowGroup, RowReader};
use crate::snapshot::{CancelCheck, Snapshot};

/// A total of more rows may get a second thread.
const ROWS_FOR_ONE_THREAD: u64 = 200_000;
/// Row groups that wait for that thread.
const QUEUED: usize = 4;

pub(crate) fn add_up(
    snapshot: &mut Snapshot,
    query: &Query,
    spare_core: Option<&Mutex<()>>,
    check: CancelCheck,
) -> Result<Totals, Error> {
    let mut totals = Totals::new(query);
    if query.adds_whole_connections() {
        flows::join(snapshot, &Query { order: None, ..query.clone() }, &mut |record| {
            record.into_iter().for_each(|record| totals.add_record(query, record));
            check()
        })?;
    }
    let (totals, catalog) = (Mutex::new(totals), snapshot.catalog);
    thread::scope(|scope| {
        let (queue, queued) = mpsc::sync_channel(QUEUED);
        let (mut queued, mut helper, mut rows, totals) = (Some(queued), None, 0, &totals);
        let mut hold = None;
        let offer = |group: GroupRef| {
            rows += u64::from(group.bounds.rows);
            if rows > ROWS_FOR_ONE_THREAD && hold.is_none() {
                hold = spare_core.and_then(Mutex::try_lock);
            }
            if let Some(queued) = queued.take_if(|_| hold.is_some()) {
                let work = move || Adder::new(query, totals).add_all(catalog, queued);
                helper = thread::Builder::new().name("podwire-totals".into()).spawn_scoped(scope, work).ok();
            }
            match helper {
                None => Some(group),
                Some(_) => queue
                    .try_send(group)
                    .err()
                    .map(|(TrySendError::Full(it) | TrySendError::Disconnected(it))| it),
            }
        };
        let own = Adder::new(query, totals).add_slices(snapshot, check, offer);
        drop(queue);
        own.and(
            helper.map_or(Ok(()), |it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
        )
    })?;
    Ok(totals.into_inner())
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
    totals: &'a Mutex<Totals>,
    selector: Selector<'a, Verdict>,
    bases: HashMap<Base, u32>,
    cells: Cells,
    names: Names,
}

impl<'a> Adder<'a> {
    fn new(query: &'a Query, totals: &'a Mutex<Totals>) -> Self {
        let (selector, cells) = (Selector::new(query), Cells::new(query));
        Self { query, totals, selector, bases: HashMap::default(), cells, names: Names::default() }
    }

    /// `offer` gives a row group back unless another thread takes it.
    fn add_slices(
        mut self,
        snapshot: &mut Snapshot,
        check: CancelCheck,
        mut offer: impl FnMut(GroupRef) -> Option<GroupRef>,
    ) -> Result<(), Error> {
        let (query, catalog, mut corrector) = (self.query, snapshot.catalog, None);
        let (window, is_joined) = (query.window, query.adds_whole_connections());
        for number in snapshot.touching(window) {
            let Some(slice) = snapshot.open(number)? else { continue };
            if slice.metadata.form == Form::Live && corrector.is_none() {
                corrector = Some(latest_names(snapshot, &mut self.names)?);
            }
            let corrector =
                corrector.as_ref().filter(|it| slice.metadata.form == Form::Live && !it.is_needless());
            for group in snapshot.groups(&slice, window).into_iter().filter(|_| !is_joined) {
                check()?;
                if self.is_in_vain() {
                    return Ok(());
                }
                if let Some(group) = if corrector.is_some() { Some(group) } else { offer(group) } {
                    catalog.read(&group, |group| self.add(group, corrector))?;
                }
            }
            if slice.metadata.evictions.values().any(|span| span.touches(window)) {
                let rollups = catalog.unless_damaged(number, slice.metadata.span, slice.rollups())?;
                rollups.iter().flatten().for_each(|rollup| rollup.add_to(&mut self.totals.lock(), query));
            }
        }
        self.cells.empty_into(&mut self.totals.lock());
        Ok(())
    }

    fn add_all(mut self, catalog: &Catalog, groups: Receiver<GroupRef>) -> Result<(), Error> {
        let _buffers = Reuse::begin();
        for group in groups {
            if self.is_in_vain() {
                return Ok(());
            }
            catalog.read(&group, |group| self.add(group, None))?;
        }
        self.cells.empty_into(&mut self.totals.lock());
        Ok(())
    }

    /// Whoever asks for an internal measure tries fewer fields if its groups are too many.
    fn is_in_vain(&self) -> bool {
        self.query.measure.is_internal() && self.totals.lock().has_overflowed()
    }

    fn add(&mut self, group: RowGroup, corrector: Option<&Corrector>) -> Result<(), Error> {
        if self.selector.is_full() || self.cells.is_full() {
            self.cells.empty_into(&mut self.totals.lock());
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
        let (mut reader, mut totals) = (RowReader::new(group), self.totals.lock());
        for index in singles {
            let row = reader.row(index, &mut self.names)?;
            add_one(
                &mut totals,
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
