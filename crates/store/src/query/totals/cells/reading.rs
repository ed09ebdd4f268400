//! Takes the rows of one group to their cells. It reads a column only once a stretch needs it.

use std::ops::Range;

use podwire_model::Column;

use super::{Cells, NOWHERE, NULL, Tree};
use crate::chunk::Chunk;
use crate::connection::Span;
use crate::error::Error;
use crate::row::{SUMS, Stored};
use crate::row_group::{Counters, RowGroup, Times};
use crate::table::RunSums;

/// A row group seldom spans more steps.
const STEPS_KEPT: usize = 64;

pub(in crate::query::totals) struct Reading<'a> {
    cells: &'a mut Cells,
    group: &'a RowGroup,
    needs_times: bool,
    times: Option<Times<'a>>,
    counters: Option<Counters<'a>>,
    run_sums: Option<RunSums>,
    /// The cell of each row of a block.
    path: Vec<u32>,
    /// For each column and each of its codes: the cells' own code, the latest parent, and its child.
    known: Vec<Vec<[u32; 3]>>,
    /// By the lowest bits of a step's number: that number, the latest parent, and its child.
    steps: [(u64, u32, u32); STEPS_KEPT],
}

impl<'a> Reading<'a> {
    pub(in crate::query::totals) fn new(cells: &'a mut Cells, group: &'a RowGroup) -> Self {
        Self {
            needs_times: cells.step.is_some() || !group.is_within(cells.window),
            cells,
            group,
            times: None,
            counters: None,
            run_sums: None,
            path: Vec::new(),
            known: vec![Vec::new(); Column::ALL.len()],
            steps: [(0, NOWHERE, NOWHERE); STEPS_KEPT],
        }
    }

    /// Takes stretches in order.
    pub(in crate::query::totals) fn add(
        &mut self,
        rows: Range<usize>,
        base: u32,
        is_final: bool,
    ) -> Result<(), Error> {
        let base = base as usize;
        if !self.needs_times && self.add_run(&rows, base, is_final)? {
            return Ok(());
        }
        if self.counters.is_none() {
            self.times = self.needs_times.then(|| self.group.times()).transpose()?;
            self.counters = Some(self.group.counters()?);
        }
        Counters::blocks(rows).try_for_each(|rows| self.add_block(rows, base, is_final))
    }

    /// False unless the rows are a whole run, and all go to one cell.
    fn add_run(&mut self, rows: &Range<usize>, base: usize, is_final: bool) -> Result<bool, Error> {
        let at = &self.group.at;
        let Some(counts) = self.run_sums.get_or_insert_with(|| at.source.run_sums(at.index)).of(rows) else {
            return Ok(false);
        };
        for column in &self.cells.bases[base].2 {
            if !self.group.chunk(Stored::Record(*column))?.is_constant_in(rows) {
                return Ok(false);
            }
        }
        self.find_cells(rows.start..rows.start + 1, base)?;
        let sums = &mut self.cells.tree.sums[self.path[0] as usize];
        sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum = sum.saturating_add(count));
        sums[SUMS] += if is_final { rows.len() as u64 } else { 0 };
        Ok(true)
    }

    fn add_block(&mut self, rows: Range<usize>, base: usize, is_final: bool) -> Result<(), Error> {
        self.find_cells(rows.clone(), base)?;
        self.place_in_time(rows.clone(), is_final);
        let Some(block) = self.counters.as_mut().map(|counters| counters.read(rows)) else { return Ok(()) };
        let (all, connections) = (&mut self.cells.tree.sums[..], u64::from(is_final && !self.needs_times));
        for (cell, nth) in self.path.iter().zip(0..Counters::BLOCK) {
            let sums = &mut all[*cell as usize];
            sums.iter_mut().zip(block).for_each(|(sum, counts)| *sum = sum.saturating_add(counts[nth]));
            sums[SUMS] += connections;
        }
        Ok(())
    }

    /// Takes each row from its root down through the columns of its base.
    #[inline]
    fn find_cells(&mut self, rows: Range<usize>, base: usize) -> Result<(), Error> {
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
                    for (cell, code) in
                        self.path.iter_mut().zip(texts.codes().get(rows.clone()).unwrap_or_default())
                    {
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
    fn place_in_time(&mut self, rows: Range<usize>, is_final: bool) {
        let (Some(times), Cells { tree, window, step, .. }) = (&self.times, &mut *self.cells) else { return };
        let (is_within, steps) = (self.group.is_within(*window), &mut self.steps);
        let length = step.map_or(0, |step| step.length().as_millis() as u64);
        let mut in_step = |tree: &mut Tree, cell: u32, millis: i64| {
            let Some(number) = millis.cast_unsigned().checked_div(length) else { return (cell, 0) };
            let known = &mut steps[number as usize % STEPS_KEPT];
            if (known.0, known.1) != (number, cell) {
                *known = (number, cell, tree.child(cell, (number * length).cast_signed()));
            }
            (known.2, (number * length).cast_signed())
        };
        let [starts, last_seen] =
            [times.start, &times.last_seen].map(|all| all.get(rows.clone()).unwrap_or_default());
        for (((cell, start), moved), row) in self.path.iter_mut().zip(starts).zip(last_seen).zip(rows) {
            let (counted, from) = in_step(tree, *cell, *moved);
            if is_final && (is_within || times.life(row, true).touches(*window)) {
                let began =
                    if (from..=*moved).contains(start) { counted } else { in_step(tree, *cell, *start).0 };
                tree.sums[began as usize][SUMS] += 1;
            }
            *cell =
                if is_within || Span::at(times.last_seen(row)).touches(*window) { counted } else { NOWHERE };
        }
    }
}
