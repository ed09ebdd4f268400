//! Totals over a window: for each tenant of each slice, from a rollup if one will do, or else from rows.

use podwire_model::{
    Attribute, Condition, Counts, Direction, Filter, GroupBy, GroupId, Query, Record, Share, Step, Timestamp,
    Totals, Window,
};

use super::flows::Join;
use crate::bucket;
use crate::connection::{Connection, Span};
use crate::error::Error;
use crate::packed::read::{Pick, Rollup};
use crate::packed::rollup::{self, Needs};
use crate::row::Row;
use crate::snapshot::Search;
use crate::survey::{Survey, Visitor};
use crate::view::View;

pub(crate) fn add_up(survey: &mut Survey, search: Search, query: &Query) -> Result<Totals, Error> {
    let (totals, filter, by) = (Totals::new(query), &query.filter, query.group_by.as_ref());
    let sees_one_end = |condition: &Condition| match condition.subject().0 {
        Attribute::Direction => condition.value() != Direction::Forward.name(),
        other => other == Attribute::Fqdn,
    };
    // Rollups were counted once within the node, with both ends included.
    let is_plain = query.reach.is_empty()
        && query.scope.is_everything()
        && query.distinct.is_empty()
        && !filter.conditions().any(sees_one_end);
    let to_filter = if is_plain { Needs::of_filter(filter) } else { Needs::ROWS };
    let to_group = by.map_or(Needs::ROWS, Needs::of_grouping);
    let (window, step) = (search.window, by.and_then(GroupBy::step));
    let mut adder =
        Adder { join: Join::new(window), window, step, query, filter, to_filter, to_group, totals };
    if search.window.since < search.window.until {
        survey.walk(search, &mut adder)?;
    }
    for record in std::mem::replace(&mut adder.join, Join::new(window)).rest() {
        adder.add_joined(&record, record.counts.unwrap_or_default());
    }
    Ok(adder.totals)
}

struct Adder<'a> {
    /// For the slices that are not packed, which are the newest.
    join: Join,
    window: Window,
    step: Option<Step>,
    query: &'a Query,
    filter: &'a Filter,
    to_filter: Needs,
    to_group: Needs,
    totals: Totals,
}

impl Adder<'_> {
    fn add(&mut self, record: &Record, counts: Counts, moved: Timestamp, is_whole: bool) {
        if let Some(counted) = self.query.count(record) {
            self.totals.add(&counted, counts, moved, is_whole);
        }
    }

    /// Over time, its counts have been added already, each in its own step.
    fn add_joined(&mut self, record: &Record, in_window: Counts) {
        self.add(record, if self.step.is_some() { Counts::default() } else { in_window }, record.start, true);
    }

    fn add_over_time(&mut self, record: &Record, counts: Counts, moved: Timestamp) {
        if self.step.is_some() && Span::at(moved).touches(self.window) {
            self.add(record, counts, moved, false);
        }
    }
}

impl Visitor for Adder<'_> {
    fn row(&mut self, row: &Row) -> Result<(), Error> {
        self.add_over_time(&row.record, row.in_bucket, row.last_seen);
        if let Some(in_window) = self.join.row(row) {
            self.add_joined(&row.record, in_window);
        }
        Ok(())
    }

    fn live(&mut self, connection: Connection, cut_off: Option<Timestamp>) -> Result<(), Error> {
        for tally in &connection.unsealed {
            self.add_over_time(&connection.record, tally.counts, tally.last_seen);
        }
        self.join.live(connection, cut_off);
        Ok(())
    }

    fn packed(&mut self, view: &mut View, search: Search, _: bool) -> Result<(), Error> {
        let (window, meta, hours) = (search.window, view.meta, bucket::align_to_hours(search.window));
        if !meta.span.touches(window) {
            return Ok(());
        }
        let hours_will_do = (window.since == hours.since || window.since <= meta.counted_from)
            && (window.until == hours.until || window.until > meta.span.latest)
            && self.step.is_none_or(Step::is_whole_hours);
        let (to_filter, to_group, evicted) = (self.to_filter, self.to_group, view.evictions()?);
        let meets = |needs: Needs, rollup: &Rollup| needs.are_met(rollup.detail, rollup.lowest_port);
        for (tenant, rollups) in view.rollups()? {
            (search.pulse)()?;
            let mut filterable = rollups.iter().filter(|rollup| meets(to_filter, rollup));
            let enough = filterable.clone().find(|rollup| meets(to_group, rollup));
            let is_evicted = evicted.contains_key(&tenant);
            if !is_evicted && (enough.is_none() || !hours_will_do) {
                // A rollup too coarse to add up can still show that the rows have nothing to add.
                if let Some(rollup) = filterable.next() {
                    let mut has_match = false;
                    view.cells(rollup, &mut |cell| {
                        has_match = has_match || self.filter.matches(&cell.record);
                        Ok(())
                    })?;
                    if !has_match {
                        continue;
                    }
                }
                // Packing gave each row its connection's names, so each adds up alone.
                view.blocks(search, Pick { tenant: Some(&tenant), only_final: false }, &mut |row| {
                    if row.span.touches(window) {
                        self.add(&row.record, row.counts_in(window), row.last_seen, row.is_final);
                    }
                    Ok(())
                })?;
            } else if let Some(rollup) = enough.or_else(|| filterable.next()) {
                view.cells(rollup, &mut |cell| {
                    match enough {
                        _ if !cell.span.touches(hours) || !self.filter.matches(&cell.record) => {}
                        Some(_) => {
                            let group = self.totals.group_of(&cell.record, cell.record.start);
                            let is_turned =
                                self.query.count(&cell.record).is_some_and(|it| it.share.is_turned);
                            let share = Share { is_turned, ..Share::WHOLE };
                            self.totals.add_to(group, share.of(cell.in_bucket, cell.record.id.0));
                        }
                        None => self.totals.add_to(GroupId::OVERFLOW, rollup::sum_of(cell)),
                    }
                    Ok(())
                })?;
            }
        }
        Ok(())
    }
}
