//! The slices as one query sees them, and the walk over their rows.

use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;
use std::sync::Arc;

use podwire_model::Timestamp;

use crate::catalog::{Card, Catalog};
use crate::connection::Connection;
use crate::error::Error;
use crate::row::Row;
use crate::schema::Form;
use crate::snapshot::{Search, Snapshot};
use crate::view::View;

/// How often a query starts again because the slices changed under it.
const TRIES: u32 = 4;

pub(crate) struct Survey<'a> {
    pub(crate) catalog: &'a Catalog,
    pub(crate) numbers: Vec<u32>,
    /// The slices that can be read.
    pub(crate) cards: BTreeMap<u32, Arc<Card>>,
    /// The newest two are held open. Packing drops what a query needs of the one, its open
    /// connections, and applies to the other corrections that the query has not seen.
    held: BTreeMap<u32, View>,
    has_lost_a_slice: bool,
}

/// Is shown, oldest slice first, all that a search may want.
pub(crate) trait Visitor {
    fn row(&mut self, row: &Row) -> Result<(), Error>;

    /// A connection that was unfinished in the newest slice, or in one that ends at `cut_off` and
    /// whose successor is lost.
    fn live(&mut self, connection: Connection, cut_off: Option<Timestamp>) -> Result<(), Error>;

    /// A packed slice, to be read as suits the visitor.
    fn packed(&mut self, view: &mut View, search: Search, successor_is_lost: bool) -> Result<(), Error>;
}

impl<'a> Survey<'a> {
    pub(crate) fn take(catalog: &'a Catalog) -> Result<Self, Error> {
        let mut survey = Self::take_once(catalog)?;
        for _ in 1..TRIES {
            // Only a list that has gone stale, or a folder that has lost files, ends in a packed slice.
            if survey.cards.get(&survey.newest()).is_none_or(|card| card.meta.form == Form::Rows) {
                break;
            }
            survey = Self::take_once(catalog)?;
        }
        Ok(survey)
    }

    /// Runs `query`, and again if a slice was lost meanwhile: its neighbours then have more to say.
    pub(crate) fn settled<T>(
        catalog: &'a Catalog,
        mut query: impl FnMut(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        for _ in 1..TRIES {
            let mut survey = Self::take(catalog)?;
            let result = query(&mut survey)?;
            if !survey.has_lost_a_slice {
                return Ok(result);
            }
        }
        query(&mut Self::take(catalog)?)
    }

    pub(crate) fn newest(&self) -> u32 {
        self.numbers.last().copied().unwrap_or(0)
    }

    /// The next slice that can be read.
    pub(crate) fn after(&self, number: u32) -> Option<&Arc<Card>> {
        self.cards.range((Bound::Excluded(number), Bound::Unbounded)).next().map(|(_, card)| card)
    }

    /// `None` if the slice turns out to be gone or damaged. It then counts as a gap.
    pub(crate) fn read<T>(
        &mut self,
        number: u32,
        read: impl FnOnce(&mut View) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let result = match self.held.get_mut(&number) {
            Some(view) => Some(read(view)),
            None => self.catalog.open(number)?.map(|mut view| read(&mut view)),
        };
        let value = result.map(|result| self.catalog.unless_damaged(number, result)).transpose()?.flatten();
        if value.is_none() {
            self.cards.remove(&number);
            self.has_lost_a_slice = true;
        }
        Ok(value)
    }

    pub(crate) fn walk(&mut self, search: Search, visitor: &mut dyn Visitor) -> Result<(), Error> {
        // First, so that the query shows the instant at which it began.
        let (newest, mut latest) = (self.newest(), None);
        if self.cards.get(&newest).is_some_and(|card| card.meta.form == Form::Rows) {
            latest = self.read(newest, |view| view.snapshot(search, true))?;
        }
        for (number, card) in self.cards.clone() {
            (search.pulse)()?;
            let next = self.after(number).cloned();
            let successor = next.as_ref().filter(|next| next.number == number + 1);
            let is_last = successor.is_none();
            if !is_last && !card.meta.span.touches(search.window) {
                continue;
            }
            let corrected = match (successor, &latest) {
                (Some(next), Some(Snapshot { superseded, .. })) if next.number == newest => {
                    superseded.clone()
                }
                (Some(next), _) => next.superseded.clone(),
                (None, _) => HashSet::new(),
            };
            let taken = latest.take_if(|_| number == newest);
            self.read(number, |view| {
                if view.is_packed() {
                    return visitor.packed(view, search, is_last);
                }
                let mut snapshot = taken.map_or_else(|| view.snapshot(search, is_last), Ok)?;
                snapshot.superseded.extend(corrected);
                view.sealed(&snapshot, search, &mut |row| visitor.row(row))?;
                let cut_off = next.as_ref().map(|_| view.meta.covered);
                snapshot.live.into_iter().try_for_each(|connection| visitor.live(connection, cut_off))
            })?;
        }
        Ok(())
    }

    fn take_once(catalog: &'a Catalog) -> Result<Self, Error> {
        let numbers = catalog.numbers()?;
        let (mut cards, mut held) = (BTreeMap::new(), BTreeMap::new());
        for (nth, &number) in numbers.iter().enumerate() {
            if nth + 2 < numbers.len() {
                cards.extend(catalog.card(number)?.map(|card| (number, card)));
            } else if let Some(mut view) = catalog.open(number)?
                && let Some(card) = catalog.unless_damaged(number, Card::of(&mut view))?
            {
                cards.insert(number, Arc::new(card));
                held.insert(number, view);
            }
        }
        Ok(Self { catalog, numbers, cards, held, has_lost_a_slice: false })
    }
}
