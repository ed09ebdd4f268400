//! Takes the rows of one group to their cells. It reads a column only once a stretch needs it.

use std::ops::Range;

use podwire_model::{Column, Counts, Measure, Meter, Step, Timestamp};

use super::{Cells, NOWHERE, NULL, Tree};
use crate::chunk::{Chunk, Numbers};
use crate::connection::Span;
use crate::error::Error;
use crate::row::{SUMS, Stored, counts_of};
use crate::row_group::{Counters, RowGroup, Times};
use crate::table::{HOUR_MILLIS, RunSum, RunSums};

/// A row group seldom spans more steps.
const STEPS_KEPT: usize = 64;
/// Shorter stretches are gathered, and added up together.
const FEW_ROWS: usize = 32;

/// A range, which is quickest, or a list.
trait Rows: ExactSizeIterator<Item = usize> + Clone {}

impl<T: ExactSizeIterator<Item = usize> + Clone> Rows for T {}

pub(in crate::query::totals) struct Reading<'a> {
    cells: &'a mut Cells,
    group: &'a RowGroup,
    needs_times: bool,
    times: Option<Times<'a>>,
    counters: Option<Counters<'a>>,
    run_sums: RunSums,
    /// Rows of one base, with whether they are final, that lie within a block.
    gathered: (Vec<usize>, usize, bool),
    /// The cell of each row of a block.
    path: Vec<u32>,
    /// The same for where its connection counts, if it is final.
    began: Vec<u32>,
    /// For each column and each of its codes: the cells' own code, the latest parent, and its child.
    known: Vec<Vec<[u32; 3]>>,
    /// By the lowest bits of a step's number: that number, the latest parent, and its child.
    steps: [(u64, u32, u32); STEPS_KEPT],
}

impl<'a> Reading<'a> {
    pub(in crate::query::totals) fn new(cells: &'a mut Cells, group: &'a RowGroup) -> Self {
        let (is_within, at) = (group.is_within(cells.window), &group.at);
        let is_metered = cells.measure != Measure::Traffic;
        let takes_runs = is_within && !is_metered && cells.step.is_none_or(Step::is_whole_hours);
        Self {
            needs_times: cells.step.is_some() || !is_within || is_metered,
            cells,
            group,
            times: None,
            counters: None,
            run_sums: if takes_runs { at.source.run_sums(at.index) } else { RunSums::default() },
            gathered: Default::default(),
            path: Vec::new(),
            began: Vec::new(),
            known: vec![Vec::new(); Column::ALL.len()],
            steps: [(0, NOWHERE, NOWHERE); STEPS_KEPT],
        }
    }

    /// Takes stretches in order. [`Self::finish`] must follow the last.
    pub(in crate::query::totals) fn add(
        &mut self,
        mut rows: Range<usize>,
        base: u32,
        is_final: bool,
    ) -> Result<(), Error> {
        let base = base as usize;
        while let Some(run) = self.run_sums.first_of(&rows)
            && self.add_run(&run, base, is_final)?
        {
            rows.start = run.rows.end;
        }
        if rows.is_empty() {
            return Ok(());
        }
        let (gathered, of_base, are_final) = &self.gathered;
        let is_near = gathered.first().is_none_or(|first| rows.end - first <= Counters::BLOCK);
        if rows.len() >= FEW_ROWS || !is_near || (*of_base, *are_final) != (base, is_final) {
            self.finish()?;
        }
        if rows.len() >= FEW_ROWS {
            return Counters::blocks(rows)
                .try_for_each(|rows| self.add_block(rows.clone(), rows, base, is_final));
        }
        self.gathered.0.extend(rows);
        (self.gathered.1, self.gathered.2) = (base, is_final);
        Ok(())
    }

    /// Adds the rows that it has gathered.
    pub(in crate::query::totals) fn finish(&mut self) -> Result<(), Error> {
        let (mut rows, base, is_final) = std::mem::take(&mut self.gathered);
        if let Some((first, last)) = rows.first().zip(rows.last()) {
            self.add_block(*first..last + 1, rows.iter().copied(), base, is_final)?;
        }
        rows.clear();
        self.gathered.0 = rows;
        Ok(())
    }

    /// False unless its rows all go to one cell, apart from the step in which they began.
    fn add_run(&mut self, run: &RunSum, base: usize, is_final: bool) -> Result<bool, Error> {
        let Cells { tree, bases, texts: interner, step, .. } = &mut *self.cells;
        let Some(began_before) = (if is_final && step.is_some() { run.began_before } else { Some(0) }) else {
            return Ok(false);
        };
        let (_, mut cell, ref columns) = bases[base];
        for &column in columns {
            let value = match run.only_number(column) {
                Some(number) => number.cast_signed(),
                None => match self.group.chunk(Stored::Record(column))? {
                    chunk if !chunk.is_constant_in(&run.rows) => return Ok(false),
                    Chunk::Numbers(numbers) => numbers.get(run.rows.start).unwrap_or(NULL),
                    Chunk::Texts(texts) => {
                        let text = texts.dictionary.get(texts.code(run.rows.start));
                        text.map_or(0, |text| interner.text(text)).into()
                    }
                },
            };
            cell = tree.child(cell, value);
        }
        let mut add = |hour: u64, counts: [u64; SUMS], connections: u64| {
            let cell = step.map_or(cell, |step| {
                let length = step.length().as_millis() as u64;
                tree.child(cell, (hour.saturating_mul(HOUR_MILLIS) / length * length).cast_signed())
            });
            let sums = &mut tree.sums[cell as usize];
            sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum = sum.saturating_add(count));
            sums[SUMS] += connections;
        };
        let connections = if is_final { run.rows.len() as u64 } else { 0 };
        add(run.hour, run.counts, connections.saturating_sub(began_before));
        if began_before > 0 {
            add(run.hour.saturating_sub(1), [0; SUMS], began_before);
        }
        Ok(true)
    }

    /// `rows` lie in `block`.
    fn add_block(
        &mut self,
        block: Range<usize>,
        rows: impl Rows,
        base: usize,
        is_final: bool,
    ) -> Result<(), Error> {
        if self.needs_times && self.times.is_none() {
            self.times = Some(self.group.times()?);
        }
        self.find_cells(rows.clone(), base)?;
        self.place_in_time(rows.clone(), is_final);
        let meter = self.cells.bases[base].0.meter;
        let counters = match &mut self.counters {
            Some(counters) => counters,
            unread => unread.insert(self.group.counters(meter.is_some())?),
        };
        let (first, block) = (block.start, counters.read(block));
        let (all, connections) = (&mut self.cells.tree.sums[..], u64::from(is_final && !self.needs_times));
        for (cell, row) in self.path.iter().zip(rows.clone()) {
            let (sums, nth) = (&mut all[*cell as usize], (row - first) % Counters::BLOCK);
            sums.iter_mut().zip(block).for_each(|(sum, counts)| *sum = sum.saturating_add(counts[nth]));
            sums[SUMS] += connections;
        }
        let Some((meter, times)) = meter.zip(self.times.as_ref()) else { return Ok(()) };
        let counts =
            |row: usize| counts_of(block.iter().map(|column| column[(row - first) % Counters::BLOCK]));
        let cells = self.path.iter().zip(&self.began).map(|(moved, began)| [*moved, *began]);
        measure(self.cells, self.group, times, meter, rows.zip(cells), counts)
    }

    /// Takes each row from its root down through the columns of its base.
    #[inline]
    fn find_cells(&mut self, rows: impl Rows, base: usize) -> Result<(), Error> {
        let Cells { tree, bases, texts: interner, .. } = &mut *self.cells;
        let (_, root, columns) = &bases[base];
        self.path.clear();
        self.path.resize(rows.len(), *root);
        for &column in columns {
            match self.group.chunk(Stored::Record(column))? {
                Chunk::Numbers(numbers) => {
                    let mut last = ((NOWHERE, NULL), NOWHERE);
                    for (cell, row) in self.path.iter_mut().zip(rows.clone()) {
                        let key = (*cell, numbers.get(row).unwrap_or(NULL));
                        if last.0 != key {
                            last = (key, tree.child(key.0, key.1));
                        }
                        *cell = last.1;
                    }
                }
                Chunk::Texts(texts) => {
                    let known = &mut self.known[column as usize];
                    known.resize(texts.last_code() as usize + 1, [0, NOWHERE, NOWHERE]);
                    let codes = texts.codes();
                    for (cell, row) in self.path.iter_mut().zip(rows.clone()) {
                        let code = codes.get(row).unwrap_or(&0);
                        let [own, parent, child] = &mut known[*code as usize];
                        if *parent != *cell {
                            if *parent == NOWHERE {
                                *own = texts.dictionary.get(*code).map_or(0, |text| interner.text(text));
                            }
                            (*parent, *child) = (*cell, tree.child(*cell, (*own).into()));
                        }
                        *cell = *child;
                    }
                }
            }
        }
        Ok(())
    }

    /// Adds the connections, each in the step of its start, and takes each row to the cell where its counts belong.
    #[inline]
    fn place_in_time(&mut self, rows: impl Rows, is_final: bool) {
        let (Some(times), Cells { tree, window, step, .. }) = (&self.times, &mut *self.cells) else { return };
        let (is_within, steps) = (self.group.is_within(*window), &mut self.steps);
        self.began.clear();
        let mut in_step = |tree: &mut Tree, cell: u32, millis: i64| {
            let Some((number, from)) = step.map(|step| step.numbered_start(millis)) else { return (cell, 0) };
            let known = &mut steps[number as usize % STEPS_KEPT];
            if (known.0, known.1) != (number, cell) {
                *known = (number, cell, tree.child(cell, from));
            }
            (known.2, from)
        };
        for (cell, row) in self.path.iter_mut().zip(rows) {
            let [start, moved] = [times.start, &times.last_seen].map(|all| all.get(row).unwrap_or(&0));
            let (counted, from) = in_step(tree, *cell, *moved);
            let mut began = NOWHERE;
            if is_final && (is_within || times.life(row, true).touches(*window)) {
                let beginning = |step: Step| {
                    step.beginning(Timestamp::from_millis(*start), Timestamp::from_millis(*moved)).millis()
                };
                began = if (from..=*moved).contains(start) {
                    counted
                } else {
                    in_step(tree, *cell, step.map_or(*start, beginning)).0
                };
                tree.sums[began as usize][SUMS] += 1;
            }
            self.began.push(began);
            *cell =
                if is_within || Span::at(times.last_seen(row)).touches(*window) { counted } else { NOWHERE };
        }
    }
}

/// Each row comes with the cell of its traffic, and that of its connection.
fn measure(
    Cells { tree, window, step, measure, .. }: &mut Cells,
    group: &RowGroup,
    times: &Times,
    meter: Meter,
    rows: impl Iterator<Item = (usize, [u32; 2])>,
    counts: impl Fn(usize) -> Counts,
) -> Result<(), Error> {
    let unread = Numbers::default();
    let read = |column| {
        if *measure == Measure::Failures { Ok(&unread) } else { group.numbers(Stored::Record(column)) }
    };
    let columns = [read(Column::ConnectUs)?, read(Column::RttUs)?, read(Column::ResponseUs)?];
    tree.vitals.resize_with(tree.cells.len(), Default::default);
    for (row, [moved, began]) in rows {
        let micros = columns.map(|column| column.values.get(row).map_or(0, |micros| *micros as u32));
        if moved != NOWHERE {
            let Counts { tx_packets, rx_packets, retransmits, .. } = counts(row);
            meter.add_traffic(
                &mut tree.vitals[moved as usize],
                [tx_packets, rx_packets, retransmits],
                micros[1],
            );
        }
        if began != NOWHERE {
            let (start, last_seen) =
                (Timestamp::from_millis(*times.start.get(row).unwrap_or(&0)), times.last_seen(row));
            let vitals = &mut tree.vitals[began as usize];
            meter.add_outcome(vitals, start, last_seen);
            if start >= window.since && step.is_none_or(|step| step.beginning(start, last_seen) == start) {
                meter.add_opening(vitals, micros);
            }
        }
    }
    Ok(())
}
