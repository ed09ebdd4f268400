//! Adds rows up by integers alone. Names are written out once for each cell, when the cells are emptied.
//!
//! The cells are a tree. A root is a [`Base`], each level below it is one column that the grouping reads, and the last
//! is the step of time.

use std::ops::Range;

use foldhash::HashMap;
use podwire_model::{Column, Distinct, FieldValue, Query, Share, Step, Sum, Term, Timestamp, Totals, Window};

use crate::chunk::Chunk;
use crate::connection::Span;
use crate::dictionary::Interner;
use crate::error::Error;
use crate::row::{SUMS, Stored, counts_of};
use crate::row_group::{Counters, RowGroup, Times};

/// Some 20 MB, and a row group can add as many again.
const MAX_CELLS: usize = 131_072;
/// Takes the counts that moved outside the window, and is the parent of the roots.
const NOWHERE: u32 = 0;
const NULL: i64 = -1;

/// What rows that are alike have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Base {
    pub(super) share: Share,
    pub(super) terms: Vec<Term>,
}

pub(super) struct Cells {
    window: Window,
    step: Option<Step>,
    distinct: Vec<Distinct>,
    /// Each with its root, and the columns of its levels.
    bases: Vec<(Base, u32, Vec<Column>)>,
    tree: Tree,
    texts: Interner,
    /// The cell of each row of a stretch.
    path: Vec<u32>,
}

struct Tree {
    /// Each cell's parent and value. A root's value is its base's number.
    cells: Vec<(u32, i64)>,
    children: HashMap<(u32, i64), u32>,
    /// For each cell, one for each summed column, and then its connections.
    sums: Vec<[u64; SUMS + 1]>,
}

impl Tree {
    fn new() -> Self {
        Self { cells: vec![(NOWHERE, NULL)], children: HashMap::default(), sums: vec![[0; SUMS + 1]] }
    }

    #[inline]
    fn child(&mut self, parent: u32, value: i64) -> u32 {
        *self.children.entry((parent, value)).or_insert_with(|| {
            self.cells.push((parent, value));
            self.sums.push([0; SUMS + 1]);
            self.cells.len() as u32 - 1
        })
    }
}

impl Cells {
    pub(super) fn new(query: &Query) -> Self {
        Self {
            window: query.window,
            step: query.group_by.as_ref().and_then(|by| by.step()),
            distinct: query.distinct.clone(),
            bases: Vec::new(),
            tree: Tree::new(),
            texts: Interner::default(),
            path: Vec::new(),
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.tree.cells.len() >= MAX_CELLS
    }

    /// Returns the base's number.
    pub(super) fn begin(&mut self, base: Base) -> u32 {
        let mut columns: Vec<_> = base.terms.iter().filter_map(Term::column).collect();
        columns.sort_unstable();
        columns.dedup();
        let root = self.tree.child(NOWHERE, self.bases.len() as i64);
        self.bases.push((base, root, columns));
        self.bases.len() as u32 - 1
    }

    pub(super) fn read<'a>(&'a mut self, group: &'a RowGroup) -> Reading<'a> {
        let known = Column::ALL.iter().map(|_| Vec::new()).collect();
        Reading {
            cells: self,
            group,
            counters: None,
            times: None,
            known,
            step: (NOWHERE, Span::EMPTY, NOWHERE),
        }
    }

    /// Forgets the bases too.
    pub(super) fn empty_into(&mut self, totals: &mut Totals) {
        let tree = std::mem::replace(&mut self.tree, Tree::new());
        let (mut path, mut values) = (Vec::new(), Vec::new());
        for (mut cell, sums) in
            tree.sums.iter().enumerate().skip(1).filter(|(_, sums)| sums.iter().any(|sum| *sum > 0))
        {
            path.clear();
            while cell != NOWHERE as usize {
                path.push(tree.cells[cell].1);
                cell = tree.cells[cell].0 as usize;
            }
            path.reverse();
            let (Base { share, terms }, _, columns) = &self.bases[path[0] as usize];
            let sum = share.of(counts_of(sums.iter().copied()), sums[SUMS]);
            if sum == Sum::default() {
                continue;
            }
            values.clear();
            values.extend(terms.iter().map(|term| match term {
                Term::Fixed(value) => value.clone(),
                Term::Column(column) => {
                    self.value(*column, path[1 + columns.partition_point(|it| it < column)])
                }
                Term::Step => {
                    path.last().map(|start| FieldValue::Text(Timestamp::from_millis(*start).to_string()))
                }
            }));
            let (keys, distinct) = values.split_at(values.len() - self.distinct.len());
            let group = totals.group(keys);
            totals.add_to(group, sum);
            for (which, value) in self.distinct.iter().zip(distinct) {
                value.iter().for_each(|value| totals.note_distinct(group, *which, value.fingerprint()));
            }
        }
        (self.bases, self.texts) = Default::default();
    }

    fn value(&self, column: Column, value: i64) -> Option<FieldValue> {
        let number = u32::try_from(value).ok()?;
        if Stored::Record(column).is_numeric() {
            return Some(FieldValue::Number(number));
        }
        self.texts
            .dictionary
            .get(number)
            .map(|text| FieldValue::Text(String::from_utf8_lossy(text).into_owned()))
    }
}

/// Of a block. Plain addition can be done several at a time, and cannot overflow unless a count is absurd.
#[inline]
fn sum_of(counts: &[u64]) -> u64 {
    let (sum, bits) =
        counts.iter().fold((0u64, 0), |(sum, bits), count| (sum.wrapping_add(*count), bits | count));
    if bits <= u64::MAX / Counters::BLOCK as u64 {
        sum
    } else {
        counts.iter().fold(0, |sum, count| sum.saturating_add(*count))
    }
}

/// The cells, while they take the rows of one group. It reads a column only once a stretch needs it.
pub(super) struct Reading<'a> {
    cells: &'a mut Cells,
    group: &'a RowGroup,
    counters: Option<Counters<'a>>,
    times: Option<Times<'a>>,
    /// For each column and each of its codes: the cells' own code, the latest parent, and its child.
    known: Vec<Vec<[u32; 3]>>,
    /// The latest parent, its latest step, and the cell of that.
    step: (u32, Span, u32),
}

impl Reading<'_> {
    /// Takes stretches in order.
    pub(super) fn add(&mut self, rows: Range<usize>, base: u32, is_final: bool) -> Result<(), Error> {
        if self.counters.is_none() {
            let (cells, group) = (&*self.cells, self.group);
            self.times = (cells.step.is_some() || !group.is_within(cells.window))
                .then(|| group.times())
                .transpose()?;
            self.counters = Some(group.counters()?);
        }
        Counters::blocks(rows).try_for_each(|rows| self.add_block(rows, base as usize, is_final))
    }

    fn add_block(&mut self, rows: Range<usize>, base: usize, is_final: bool) -> Result<(), Error> {
        let (_, root, columns) = &self.cells.bases[base];
        let (root, levels, length) = (*root, columns.len(), rows.len());
        let is_one_cell = levels == 0 && self.times.is_none();
        if !is_one_cell {
            self.cells.path.clear();
            self.cells.path.resize(length, root);
            (0..levels).try_for_each(|level| self.descend(self.cells.bases[base].2[level], rows.clone()))?;
            self.place_in_time(rows.clone(), is_final);
        }
        let Some(block) = self.counters.as_mut().map(|counters| counters.read(rows)) else { return Ok(()) };
        let (Cells { tree, path, .. }, connections) =
            (&mut *self.cells, u64::from(is_final && self.times.is_none()));
        if is_one_cell {
            let sums = &mut tree.sums[root as usize];
            for (sum, counts) in sums.iter_mut().zip(block) {
                *sum = sum.saturating_add(sum_of(&counts[..length]));
            }
            sums[SUMS] += connections * length as u64;
            return Ok(());
        }
        for (cell, nth) in path.iter().zip(0..Counters::BLOCK) {
            let sums = &mut tree.sums[*cell as usize];
            sums.iter_mut().zip(block).for_each(|(sum, counts)| *sum = sum.saturating_add(counts[nth]));
            sums[SUMS] += connections;
        }
        Ok(())
    }

    /// Takes each row from its cell to that cell's child for its value in `column`.
    fn descend(&mut self, column: Column, rows: Range<usize>) -> Result<(), Error> {
        let Cells { tree, path, texts: interner, .. } = &mut *self.cells;
        match self.group.chunk(Stored::Record(column))? {
            Chunk::Numbers(numbers) => {
                let mut last = ((NOWHERE, NULL), NOWHERE);
                for (cell, row) in path.iter_mut().zip(rows) {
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
                for (cell, code) in path.iter_mut().zip(texts.codes().get(rows).unwrap_or_default()) {
                    let [own, parent, child] = &mut known[*code as usize];
                    if *parent == NOWHERE {
                        *own = texts.dictionary.get(*code).map_or(0, |text| interner.text(text));
                    }
                    if *parent != *cell {
                        (*parent, *child) = (*cell, tree.child(*cell, (*own).into()));
                    }
                    *cell = *child;
                }
            }
        }
        Ok(())
    }

    /// Adds the connections, each in the step of its start, and takes each row to the cell where its counts belong.
    fn place_in_time(&mut self, rows: Range<usize>, is_final: bool) {
        let (Some(times), Cells { tree, path, window, step, .. }) = (&self.times, &mut *self.cells) else {
            return;
        };
        let (is_within, latest) = (self.group.is_within(*window), &mut self.step);
        let mut in_step = |tree: &mut Tree, cell: u32, time: Timestamp| {
            let Some(step) = step else { return cell };
            if latest.0 != cell || time < latest.1.earliest || time >= latest.1.latest {
                let start = step.start(time);
                *latest = (
                    cell,
                    Span { earliest: start, latest: start + step.length() },
                    tree.child(cell, start.millis()),
                );
            }
            latest.2
        };
        for (cell, row) in path.iter_mut().zip(rows) {
            if is_final && (is_within || times.life(row, true).touches(*window)) {
                let began = in_step(tree, *cell, times.start(row));
                tree.sums[began as usize][SUMS] += 1;
            }
            let moved = times.last_seen(row);
            *cell = if is_within || Span::at(moved).touches(*window) {
                in_step(tree, *cell, moved)
            } else {
                NOWHERE
            };
        }
    }
}
