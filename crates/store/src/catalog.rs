//! What readers remember of each slice, so that a query opens only those that it needs.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use podwire_model::Gap;

use crate::error::Error;
use crate::folder::{Folder, Stamp};
use crate::schema::Meta;
use crate::view::View;
use crate::{gaps, snapshot};

pub(crate) struct Card {
    pub(crate) number: u32,
    pub(crate) meta: Meta,
    pub(crate) gaps: Vec<Gap>,
    /// The times of rows that have been evicted.
    pub(crate) evictions: Vec<Gap>,
    /// Rows, here or in the slice before, that are no longer final. Packing applies them.
    pub(crate) superseded: HashSet<i64>,
}

impl Card {
    pub(crate) fn of(view: &mut View) -> Result<Self, Error> {
        let (number, meta, is_packed) = (view.number, view.meta, view.is_packed());
        let evictions = if is_packed { view.evictions()?.into_values().collect() } else { Vec::new() };
        view.read(|db, _| {
            let superseded = if is_packed { HashSet::new() } else { snapshot::superseded(db)? };
            Ok(Self { number, meta, gaps: gaps::load(db)?, evictions, superseded })
        })
    }
}

pub(crate) struct Catalog {
    pub(crate) folder: Folder,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    cards: BTreeMap<u32, (Stamp, Arc<Card>)>,
    /// For a copied folder, in which nothing is set aside.
    damaged: BTreeSet<u32>,
}

impl Catalog {
    pub(crate) fn new(folder: Folder) -> Self {
        Self { folder, memory: Mutex::default() }
    }

    /// All slices, oldest first, and at least one.
    pub(crate) fn numbers(&self) -> Result<Vec<u32>, Error> {
        self.folder.check_format()?;
        let numbers = if self.folder.0.exists() { self.folder.numbers()? } else { Vec::new() };
        let oldest = *numbers.first().ok_or_else(|| Error::NoHistory { dir: self.folder.0.clone() })?;
        let mut memory = self.memory();
        memory.damaged.retain(|number| *number >= oldest);
        memory.cards.retain(|number, _| *number >= oldest);
        Ok(numbers)
    }

    /// The card of a slice that is no longer written.
    pub(crate) fn card(&self, number: u32) -> Result<Option<Arc<Card>>, Error> {
        // Taken first, so that a card is never older than its stamp.
        let stamp = self.folder.stamp(number);
        if let Some((_, card)) = self.memory().cards.get(&number).filter(|known| Some(known.0) == stamp) {
            return Ok(Some(card.clone()));
        }
        let Some(mut view) = self.open(number)? else { return Ok(None) };
        let card = self.unless_damaged(number, Card::of(&mut view))?.map(Arc::new);
        self.memory().cards.extend(stamp.zip(card.clone()).map(|known| (number, known)));
        Ok(card)
    }

    /// `None` if the slice is gone or damaged.
    pub(crate) fn open(&self, number: u32) -> Result<Option<View>, Error> {
        if self.memory().damaged.contains(&number) {
            return Ok(None);
        }
        Ok(self.unless_damaged(number, View::open(&self.folder, number))?.flatten())
    }

    pub(crate) fn is_damaged(&self, number: u32) -> bool {
        self.memory().damaged.contains(&number) || self.folder.is_set_aside(number)
    }

    /// Turns damage into `None`. A folder that an agent is recording in has the slice set aside.
    pub(crate) fn unless_damaged<T>(
        &self,
        number: u32,
        result: Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let Err(error @ Error::Damaged { .. }) = result else { return result.map(Some) };
        self.memory().cards.remove(&number);
        if self.memory().damaged.insert(number) {
            tracing::warn!(%error, "part of the history cannot be read, and shows as a gap");
        }
        if self.folder.has_writer()
            && let Err(error) = self.folder.set_aside(number)
        {
            tracing::warn!(%error, "a damaged slice stays in place");
        }
        Ok(None)
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
