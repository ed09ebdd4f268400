//! Puts a question about a record to a row group, once for each class of rows that the query cannot tell apart.
//!
//! A class is the values of the shared columns, which addresses a row has, and the [class](Query::class_of) of each
//! other value that the query looks at. The rules for a filter, a scope and a total thus stay in the model, written
//! for one record, and a row costs only its part of a run.

use std::ops::Range;

use foldhash::HashMap;
use podwire_model::{Column, Query, Type, Value};

use crate::chunk::{Chunk, Numbers, Run, Texts, extend_runs, runs_of};
use crate::dictionary::{Names, address};
use crate::error::{Error, Malformed};
use crate::row::{Row, Stored};
use crate::row_group::RowGroup;

/// Past this, the verdicts are forgotten and asked for again.
const MAX_CLASSES: usize = 32_768;
/// In a key, for a column that differs within the row group.
const VARIES: u32 = u32::MAX;
/// Ports, and most pids, are below this. Their classes are kept in a table.
const SMALL_NUMBERS: usize = 1 << 16;

pub(super) struct Selector<'a, V> {
    query: &'a Query,
    /// The columns that are not shared, and that the query looks at, each with the classes of its small numbers.
    probed: Vec<(Column, Vec<Option<u16>>)>,
    /// Those that a verdict may depend on, in the order in which they are set.
    needed: Vec<Stored>,
    /// A number for each set of what a whole row group has in common.
    groups: HashMap<Box<[u32]>, u32>,
    /// By that number and the codes of the shared columns that vary.
    shapes: HashMap<Box<[u32]>, Shape<V>>,
    judged: usize,
    row: Row,
}

/// The verdicts on rows that are alike in their shared columns, by the classes of the others. It seldom has many.
type Shape<V> = Vec<(Box<[u32]>, Option<V>)>;

/// A column's runs, and how far they have been passed.
struct Lane {
    runs: Vec<Run>,
    passed: usize,
}

impl<'a, V: Copy> Selector<'a, V> {
    pub(super) fn new(query: &'a Query) -> Self {
        let probed = Column::ALL.iter().copied().filter(|column| query.looks_at(*column));
        let is_needed = |column: &Stored| match column {
            Stored::Record(Column::RemoteIp) if query.minds_the_peer_class() => true,
            Stored::Record(it) if query.looks_at(*it) || Column::OPTIONAL_ENDS.contains(it) => true,
            _ => column.is_shared(),
        };
        Self {
            query,
            probed: probed.map(|column| (column, Vec::new())).collect(),
            needed: Stored::all().iter().copied().filter(is_needed).collect(),
            shapes: HashMap::default(),
            groups: HashMap::default(),
            judged: 0,
            row: Row::blank(),
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.judged >= MAX_CLASSES
    }

    pub(super) fn forget(&mut self) {
        self.shapes.clear();
        self.groups.clear();
        self.judged = 0;
    }

    /// The stretches of rows for which `judge` has a verdict. The row that it is shown has only what its class has.
    pub(super) fn select(
        &mut self,
        group: &RowGroup,
        names: &mut Names,
        mut judge: impl FnMut(&Row) -> Option<V>,
    ) -> Result<Vec<(Range<usize>, V)>, Error> {
        let (mut outer, mut inner) = self.lanes(group, names)?;
        let common: Box<[u32]> =
            outer.iter().chain(&inner).map(|lane| lane.only_code().unwrap_or(VARIES)).collect();
        [&mut outer, &mut inner]
            .into_iter()
            .for_each(|lanes| lanes.retain(|lane| lane.only_code().is_none()));
        let (unused, mut class) = (self.groups.len() as u32, vec![0; inner.len()]);
        let mut key = vec![*self.groups.entry(common).or_insert(unused); outer.len() + 1];

        let (mut stretches, mut row) = (Vec::new(), 0);
        while row < group.rows {
            let shape_end = advance(&mut outer, row, group.rows, &mut key[1..]);
            let shape = match self.shapes.get_mut(&key[..]) {
                Some(shape) => shape,
                None => self.shapes.entry(key[..].into()).or_default(),
            };
            while row < shape_end {
                let end = advance(&mut inner, row, shape_end, &mut class);
                let verdict = match shape.binary_search_by(|(known, _)| known.iter().cmp(&class)) {
                    Ok(place) => shape[place].1,
                    Err(place) => {
                        self.needed
                            .iter()
                            .try_for_each(|column| group.copy(*column, row, &mut self.row, names))?;
                        shape.insert(place, (class[..].into(), judge(&self.row)));
                        self.judged += 1;
                        shape[place].1
                    }
                };
                stretches.extend(verdict.map(|verdict| (row..end, verdict)));
                row = end;
            }
        }
        Ok(stretches)
    }

    /// Those of the shared columns and of the addresses that a row has, and those of the other columns' classes.
    fn lanes(&mut self, group: &RowGroup, names: &mut Names) -> Result<(Vec<Lane>, Vec<Lane>), Error> {
        let (mut outer, mut inner) = (Vec::new(), Vec::new());
        for column in self.needed.iter().filter(|column| column.is_shared()) {
            let texts = group.texts(*column)?;
            let number = |code| texts.dictionary.get(code).map_or(code, |text| names.number(text));
            let numbers: Vec<_> = (0..=texts.last_code()).map(number).collect();
            outer.push(Lane::of(texts, |code| numbers[code as usize]));
        }
        for column in Column::OPTIONAL_ENDS {
            outer.push(Lane::of(group.texts(Stored::Record(column))?, |code| (code != 0).into()));
        }
        for (column, known) in &mut self.probed {
            let (stored, query) = (Stored::Record(*column), self.query);
            let class_of = |value: &Value| query.class_of(*column, value);
            let is_one_class = |times: &[i64]| {
                let [first, last] = [times.iter().min(), times.iter().max()]
                    .map(|it| class_of(&stored.value_of(it.copied())));
                Some(first).filter(|_| first == last)
            };
            let lane = match group.chunk(stored)? {
                Chunk::Numbers(times)
                    if column.value_type() == Type::Time
                        && let Some(class) = is_one_class(&times.values) =>
                {
                    Lane::constant(class.into(), group.rows)
                }
                Chunk::Numbers(numbers) => {
                    known.resize(if column.value_type() == Type::Number { SMALL_NUMBERS } else { 0 }, None);
                    let of_null = class_of(&Value::Null);
                    Lane::of_numbers(numbers, group.rows, |number| {
                        let Some(number) = number else { return of_null };
                        let class = || class_of(&stored.value_of(Some(number)));
                        known
                            .get_mut(number as usize)
                            .map_or_else(class, |known| *known.get_or_insert_with(class))
                    })
                }
                Chunk::Texts(texts) => {
                    let class = |code| match texts.dictionary.get(code) {
                        Some(text) if column.value_type() == Type::Address => {
                            address(text).map(|ip| class_of(&Value::Address(ip)))
                        }
                        Some(text) => str::from_utf8(text)
                            .map(|text| query.class_of_text(*column, text))
                            .map_err(|_| Malformed("text")),
                        None => Ok(class_of(&Value::Null)),
                    };
                    let classes: Vec<_> = group.checked((0..=texts.last_code()).map(class).collect())?;
                    match classes.iter().all(|class| *class == classes[0]) {
                        true => Lane::constant(classes[0].into(), group.rows),
                        false => Lane::of(texts, |code| classes[code as usize].into()),
                    }
                }
            };
            inner.push(lane);
        }
        Ok((outer, inner))
    }
}

impl Lane {
    fn only_code(&self) -> Option<u32> {
        if let [run] = self.runs[..] { Some(run.code) } else { None }
    }

    fn constant(code: u32, rows: usize) -> Self {
        Self { runs: vec![Run { end: rows as u32, code }], passed: 0 }
    }

    fn of(texts: &Texts, class: impl Fn(u32) -> u32) -> Self {
        Self { runs: texts.runs_by(class), passed: 0 }
    }

    fn of_numbers(numbers: &Numbers, rows: usize, mut class: impl FnMut(Option<i64>) -> u16) -> Self {
        let mut runs = runs_of((0..numbers.values.len()).map(|row| class(numbers.get(row)).into()));
        extend_runs(&mut runs, class(None).into(), rows.saturating_sub(numbers.values.len()));
        Self { runs, passed: 0 }
    }
}

/// Puts each lane's code at `row` in `key`, and returns the row at which one of them changes, or `limit`.
#[inline]
fn advance(lanes: &mut [Lane], row: usize, limit: usize, key: &mut [u32]) -> usize {
    let mut end = limit;
    for (lane, code) in lanes.iter_mut().zip(key) {
        while lane.runs.get(lane.passed).is_some_and(|run| run.end as usize <= row) {
            lane.passed += 1;
        }
        if let Some(run) = lane.runs.get(lane.passed) {
            (*code, end) = (run.code, end.min(run.end as usize));
        }
    }
    end
}
