//! Totals over a window.

use podwire_model::{Counts, Filter, GroupBy, Record, Sum, Timestamp, Totals};

use super::flows::Join;
use crate::connection::Connection;
use crate::error::Error;
use crate::row::{self, Row};
use crate::snapshot::Search;
use crate::survey::{Survey, Visitor};
use crate::view::View;

pub(crate) fn add_up(
    survey: &mut Survey,
    search: Search,
    filter: &Filter,
    by: &GroupBy,
) -> Result<Totals, Error> {
    let totals = Totals::new(by.clone(), Totals::MAX_GROUPS);
    let mut adder = Adder { join: Join::new(search.window), filter, totals };
    if search.window.since < search.window.until {
        survey.walk(search, &mut adder)?;
    }
    let Adder { join, mut totals, .. } = adder;
    join.rest().iter().filter(|record| filter.matches(record)).for_each(|record| totals.add(record));
    Ok(totals)
}

struct Adder<'a> {
    /// For the slices that are not packed, which are the newest.
    join: Join,
    filter: &'a Filter,
    totals: Totals,
}

impl Adder<'_> {
    fn add(&mut self, record: &Record, counts: Counts, is_whole: bool) {
        if self.filter.matches(record) {
            let (counts, connections) = row::counted_once(record, counts, is_whole);
            self.totals.add_sum(record, Sum::new(counts, connections));
        }
    }
}

impl Visitor for Adder<'_> {
    fn row(&mut self, row: &Row) -> Result<(), Error> {
        if let Some(in_window) = self.join.row(row) {
            self.add(&row.record, in_window, true);
        }
        Ok(())
    }

    fn live(&mut self, connection: Connection, cut_off: Option<Timestamp>) -> Result<(), Error> {
        self.join.live(connection, cut_off);
        Ok(())
    }

    fn packed(&mut self, view: &mut View, search: Search, _: bool) -> Result<(), Error> {
        let _ = (view, search);
        Ok(()) //PACKED
    }
}
