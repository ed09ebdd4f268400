//! The slices as one query sees them.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use podwire_model::Window;

use crate::buffers::Reuse;
use crate::catalog::Catalog;
use crate::error::Error;
use crate::metadata::{Corrections, Ending, Form, Metadata};
use crate::row_group::{GroupRef, RowGroup};
use crate::slice::Slice;

/// How often a query starts again because the slices changed under it.
const TRIES: u32 = 4;

/// Called between short pieces of work. Its error ends the work.
pub(crate) type CancelCheck<'a> = &'a dyn Fn() -> Result<(), Error>;

pub(crate) struct Snapshot<'a> {
    pub(crate) catalog: &'a Catalog,
    pub(crate) numbers: Vec<u32>,
    /// Those that can be read.
    pub(crate) slices: BTreeMap<u32, Arc<Metadata>>,
    /// The newest two are held open. Packing drops what a query needs of the one, its open
    /// connections, and applies to the other corrections that the query has not seen.
    held: BTreeMap<u32, Arc<Slice>>,
    _buffers: Reuse,
}

impl<'a> Snapshot<'a> {
    pub(crate) fn take(catalog: &'a Catalog) -> Result<Self, Error> {
        let mut snapshot = Self::take_once(catalog)?;
        for _ in 1..TRIES {
            // Only a list that has gone stale, or a folder that has lost files, ends in a packed slice.
            if snapshot.slices.get(&snapshot.newest()).is_none_or(|newest| newest.form == Form::Live) {
                break;
            }
            drop(snapshot);
            snapshot = Self::take_once(catalog)?;
        }
        Ok(snapshot)
    }

    pub(crate) fn newest(&self) -> u32 {
        self.numbers.last().copied().unwrap_or(0)
    }

    /// The next slice that can be read.
    pub(crate) fn after(&self, number: u32) -> Option<&Metadata> {
        self.slices.range((Bound::Excluded(number), Bound::Unbounded)).next().map(|(_, slice)| &**slice)
    }

    /// Whether what became of the connections that were open at a slice's end is lost.
    pub(crate) fn is_cut_off(&self, number: u32) -> bool {
        self.slices.get(&number).is_some_and(|slice| match number == self.newest() {
            true => slice.form != Form::Live,
            false => slice.ended == Ending::Nothing || !self.slices.contains_key(&(number + 1)),
        })
    }

    /// The slices that may have rows in `window`, oldest first.
    pub(crate) fn touching(&self, window: Window) -> Vec<u32> {
        let is_wanted = |number: u32, slice: &Metadata| slice.span.touches(window) || number == self.newest();
        let slices = self
            .slices
            .iter()
            .filter(|(number, slice)| window.since < window.until && is_wanted(**number, slice));
        slices.map(|(number, _)| *number).collect()
    }

    /// `None` if the slice turns out to be gone. It then counts as a gap.
    pub(crate) fn open(&mut self, number: u32) -> Result<Option<Arc<Slice>>, Error> {
        if let Some(held) = self.held.get(&number) {
            return Ok(Some(held.clone()));
        }
        let slice = self.catalog.open(number)?;
        if slice.is_none() {
            self.slices.remove(&number);
        }
        Ok(slice.map(Arc::new))
    }

    /// A slice's row groups that touch `window`. Those of the newest include the open connections.
    pub(crate) fn groups(&self, slice: &Slice, window: Window) -> Vec<GroupRef> {
        let open = slice.open.iter().filter(|_| slice.number == self.newest());
        slice.sealed.iter().chain(open).filter(|group| group.bounds.span.touches(window)).cloned().collect()
    }

    /// Those that packing has not yet applied.
    pub(crate) fn corrections(&self) -> Corrections {
        let mut all = Corrections::default();
        self.slices.values().for_each(|slice| all.add(&slice.corrections));
        all
    }

    fn take_once(catalog: &'a Catalog) -> Result<Self, Error> {
        let numbers = catalog.numbers()?;
        let (mut slices, mut held) = (BTreeMap::new(), BTreeMap::new());
        for (nth, &number) in numbers.iter().enumerate() {
            if nth + 2 < numbers.len() {
                slices.extend(catalog.metadata(number)?.map(|metadata| (number, metadata)));
            } else if let Some(slice) = catalog.open(number)? {
                slices.insert(number, slice.metadata.clone());
                held.insert(number, Arc::new(slice));
            }
        }
        Ok(Self { catalog, numbers, slices, held, _buffers: Reuse::begin() })
    }
}

impl Catalog {
    /// `None` if the group turns out to be damaged. It then counts as a gap.
    pub(crate) fn read<T>(
        &self,
        group: &GroupRef,
        read: impl FnOnce(RowGroup) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.unless_damaged(group.slice, group.bounds.span, group.open().and_then(read))
    }
}
