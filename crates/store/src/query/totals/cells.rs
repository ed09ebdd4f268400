//! Adds rows up by integers alone. Names are written out once for each cell, when the cells are emptied.
//!
//! The cells are a tree. A root is a [`Base`], each level below it is one column that the grouping reads, and the last
//! is the step of time.

mod reading;

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};
use podwire_model::{
    Column, Distinct, FieldValue, Measure, Meter, Query, Share, Step, Sum, Term, Timestamp, Totals, Vitals,
    Window,
};

pub(super) use self::reading::Reading;
use crate::dictionary::Interner;
use crate::row::{SUMS, Stored, counts_of};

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
    pub(super) meter: Option<Meter>,
}

pub(super) struct Cells {
    window: Window,
    step: Option<Step>,
    distinct: Vec<Distinct>,
    measure: Measure,
    /// Each with its root, and the columns of its levels.
    bases: Vec<(Base, u32, Vec<Column>)>,
    tree: Tree,
    texts: Interner,
}

struct Tree {
    /// Each cell's parent and value. A root's value is its base's number.
    cells: Vec<(u32, i64)>,
    children: HashMap<(u32, i64), u32>,
    /// For each cell, one for each summed column, and then its connections.
    sums: Vec<[u64; SUMS + 1]>,
    /// Of as many cells as have been given any.
    vitals: Vec<Vitals>,
}

impl Tree {
    fn new() -> Self {
        Self {
            cells: vec![(NOWHERE, NULL)],
            children: HashMap::default(),
            sums: vec![[0; SUMS + 1]],
            vitals: Vec::new(),
        }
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
            measure: query.measure,
            bases: Vec::new(),
            tree: Tree::new(),
            texts: Interner::default(),
        }
    }

    pub(super) fn is_full(&self) -> bool {
        // Histograms take most of the room.
        self.tree.cells.len() >= if self.measure == Measure::Health { MAX_CELLS / 8 } else { MAX_CELLS }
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

    /// Forgets the bases too.
    pub(super) fn empty_into(&mut self, totals: &mut Totals) {
        let tree = std::mem::replace(&mut self.tree, Tree::new());
        // Writing out the names of too many groups, only to drop them, takes longer than adding them up.
        if totals.gives_up_at(|| self.groups_of(&tree)) {
            return (self.bases, self.texts) = Default::default();
        }
        let (mut path, mut values, mut last_base) = (Vec::new(), Vec::new(), None);
        for (mut cell, sums) in
            tree.sums.iter().enumerate().skip(1).filter(|(_, sums)| sums.iter().any(|sum| *sum > 0))
        {
            let vitals = tree.vitals.get(cell);
            path.clear();
            while cell != NOWHERE as usize {
                path.push(tree.cells[cell].1);
                cell = tree.cells[cell].0 as usize;
            }
            path.reverse();
            let (Base { share, terms, .. }, _, columns) = &self.bases[path[0] as usize];
            let sum = share.of(counts_of(sums.iter().copied()), sums[SUMS]);
            if sum == Sum::default() {
                continue;
            }
            // Cells of one base mostly follow one another, and its fixed values can be long.
            let is_new_base = last_base.replace(path[0]) != Some(path[0]);
            values.resize(terms.len(), None);
            for (value, term) in values.iter_mut().zip(terms) {
                match term {
                    Term::Fixed(fixed) if is_new_base => value.clone_from(fixed),
                    Term::Fixed(_) => {}
                    Term::Column(column) => {
                        *value = self.value(*column, path[1 + columns.partition_point(|it| it < column)]);
                    }
                    Term::Step => {
                        *value = path
                            .last()
                            .map(|start| FieldValue::Text(Timestamp::from_millis(*start).to_string()));
                    }
                }
            }
            let (keys, distinct) = values.split_at(values.len() - self.distinct.len());
            let group = totals.group(keys);
            totals.add_to(group, sum);
            vitals.into_iter().for_each(|vitals| totals.vitals_of(group).merge(vitals));
            for (which, value) in self.distinct.iter().zip(distinct) {
                value.iter().for_each(|value| totals.note_distinct(group, *which, value.fingerprint()));
            }
        }
        (self.bases, self.texts) = Default::default();
    }

    /// How many groups its cells make, where that may be too many. Bases that differ only in their shares make the same.
    fn groups_of(&self, tree: &Tree) -> usize {
        if tree.cells.len() <= Totals::MAX_GROUPS {
            return 0;
        }
        let (hasher, mut paths, mut groups) = (RandomState::default(), vec![0], HashSet::default());
        for (&(parent, value), sums) in tree.cells.iter().zip(&tree.sums).skip(1) {
            let path = match parent {
                NOWHERE => hasher.hash_one(&self.bases[value as usize].0.terms),
                _ => hasher.hash_one((paths[parent as usize], value)),
            };
            paths.push(path);
            groups.extend(sums.iter().any(|sum| *sum > 0).then_some(path));
        }
        groups.len()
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
