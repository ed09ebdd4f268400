//! Reads a slice that is not packed.
//!
//! Sealed rows never change, so they are read in short runs, with no transaction left open while
//! the caller works. A slow client therefore cannot make the writer's log grow.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use podwire_model::{Endpoint, Window};
use rusqlite::{Connection as Db, Result};

use crate::bucket;
use crate::columns::{self, Decoder};
use crate::connection::Connection;
use crate::error::{Context, Error};
use crate::row::Row;
use crate::schema::{self, Meta};
use crate::view::View;

const ROWS_AT_ONCE: i64 = 1024;

/// Called between short pieces of work. Its error ends the work.
pub(crate) type Pulse<'a> = &'a dyn Fn() -> Result<(), Error>;

/// What a query looks for. It may be given more.
#[derive(Clone, Copy)]
pub(crate) struct Search<'a> {
    pub(crate) window: Window,
    /// A row passes each of these.
    pub(crate) ends: &'a [Ends],
    /// An SQL condition on the columns of a record.
    pub(crate) condition: &'a str,
    pub(crate) pulse: Pulse<'a>,
}

/// A row passes if it has one of the `listed` ends, or meets one of the `others`, which are SQL conditions.
#[derive(Default)]
pub(crate) struct Ends {
    pub(crate) listed: Vec<Endpoint>,
    pub(crate) others: Vec<String>,
}

impl<'a> Search<'a> {
    pub(crate) fn new(window: Window, pulse: Pulse<'a>) -> Self {
        Self { window, ends: &[], condition: "true", pulse }
    }
}

/// What a search needs of a slice, as it was at one instant.
pub(crate) struct Snapshot {
    /// The sealed rows to read, in order.
    runs: Vec<RangeInclusive<i64>>,
    select: String,
    /// Store-wide numbers of rows, here or in the slice before, that are no longer final.
    pub(crate) superseded: HashSet<i64>,
    pub(crate) live: Vec<Connection>,
}

impl View {
    pub(crate) fn snapshot(&mut self, search: Search, with_live: bool) -> Result<Snapshot, Error> {
        let (meta, snapshot) = self.read(|db, names| {
            let _instant = db.unchecked_transaction()?;
            let (meta, condition) = (Meta::load(db)?, condition(db, search)?);
            let mut live = Vec::new();
            if with_live {
                let mut decoder = Decoder { db, names, began: meta.began };
                let mut select =
                    db.prepare(&format!("SELECT * FROM live WHERE start + earliest < ? AND {condition}"))?;
                let until = search.window.until.millis() - meta.began.millis();
                live = select.query_map([until], |row| decoder.live(row))?.collect::<Result<_>>()?;
            }
            let select = format!("SELECT * FROM sealed WHERE seq BETWEEN ? AND ? AND {condition}");
            Ok((meta, Snapshot { runs: runs(db, search.window)?, select, superseded: superseded(db)?, live }))
        })?;
        self.meta = meta;
        Ok(snapshot)
    }

    /// Gives the rows of `snapshot` in the order in which they were sealed.
    pub(crate) fn sealed(
        &mut self,
        snapshot: &Snapshot,
        search: Search,
        each: &mut dyn FnMut(&Row) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut decoder = Decoder { db: &self.db, names: &mut self.names, began: self.meta.began };
        let id_base = self.meta.id_base.unwrap_or(0);
        let mut select = self.db.prepare(&snapshot.select).during("read", &self.path)?;
        let mut rows = Vec::new();
        for run in &snapshot.runs {
            (search.pulse)()?;
            let found = select.query_map(run.clone().into_inner(), |row| {
                let seq = schema::store_wide(self.number, row.get(0)?);
                let mut row = decoder.sealed(row, seq, id_base.wrapping_add(row.get(1)?))?;
                if snapshot.superseded.contains(&seq) {
                    row.reopen();
                }
                Ok(row)
            });
            let read = found.and_then(|mut found| found.try_for_each(|row| row.map(|row| rows.push(row))));
            read.during("read", &self.path)?;
            rows.iter().try_for_each(&mut *each)?;
            rows.clear();
        }
        Ok(())
    }
}

pub(crate) fn superseded(db: &Db) -> Result<HashSet<i64>> {
    db.prepare("SELECT seq FROM superseded")?.query_map([], |row| row.get(0))?.collect()
}

/// Lets SQLite pass over most rows, which is many times quicker than decoding them.
fn condition(db: &Db, search: Search) -> Result<String> {
    let mut all = vec![search.condition.to_owned()];
    for ends in search.ends {
        let mut any = vec!["false".to_owned()];
        any.extend_from_slice(&ends.others);
        for end in &ends.listed {
            any.extend(columns::tests_for(db, *end)?);
        }
        all.push(format!("({})", any.join(" OR ")));
    }
    Ok(all.join(" AND "))
}

fn runs(db: &Db, window: Window) -> Result<Vec<RangeInclusive<i64>>> {
    let buckets = bucket::align(window);
    // As `u32`, so that a damaged number cannot ask for endless runs.
    let (first, last): (u32, u32) = db.query_row(
        "SELECT ifnull(min(first_seq), 1), ifnull(max(last_seq), 0) FROM buckets WHERE bucket >= ? AND bucket < ?",
        [bucket::of(buckets.since), bucket::of(buckets.until)],
        |row| Ok((row.get(0)?, row.get(1)?)),
    )?;
    // No bucket lists a row that has nothing to count, and packing must keep those too.
    let all = || {
        db.query_row("SELECT 1, ifnull(max(seq), 0) FROM sealed", [], |row| Ok((row.get(0)?, row.get(1)?)))
    };
    let (first, last) = if window == bucket::ALL_TIME { all()? } else { (first, last) };
    let (first, last) = (i64::from(first), i64::from(last));
    let mut select =
        db.prepare("SELECT seq FROM spans WHERE earliest < ? AND latest >= ? AND seq NOT BETWEEN ? AND ?")?;
    let bounds = [window.until.millis(), window.since.millis(), first, last];
    let singles = select.query_map(bounds, |row| row.get(0).map(|seq: i64| seq..=seq))?;
    let mut runs = singles.collect::<Result<Vec<_>>>()?;
    let starts = (first..=last).step_by(ROWS_AT_ONCE as usize);
    runs.extend(starts.map(|start| start..=last.min(start + ROWS_AT_ONCE - 1)));
    runs.sort_unstable_by_key(|run| *run.start());
    Ok(runs)
}
