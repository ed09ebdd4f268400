//! A slice, opened for reading.
//!
//! Sealed rows never change, so they are read in short runs, with no transaction left open while
//! the caller works. A slow client therefore cannot make the writer's log grow.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use podwire_model::{Gap, Record, Window};
use rusqlite::{Connection as Db, OpenFlags};

use crate::connection::Connection;
use crate::error::{Context, Error};
use crate::folder::Folder;
use crate::names::Lookup;
use crate::row::{Decoder, Part};
use crate::schema::{self, FORMAT, Meta};
use crate::{bucket, gaps};

/// The writer shuts readers out only for the instant in which it changes a slice's journal mode.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const ROWS_AT_ONCE: i64 = 1024;

pub(crate) struct View {
    pub(crate) number: u32,
    pub(crate) meta: Meta,
    path: PathBuf,
    db: Db,
    names: Lookup,
}

/// What a query needs of a slice, as it was at one instant.
pub(crate) struct Snapshot {
    /// The sealed rows to read, in order.
    pub(crate) runs: Vec<RangeInclusive<i64>>,
    /// Store-wide numbers of rows, here or in the slice before, that are no longer final.
    pub(crate) superseded: HashSet<i64>,
    pub(crate) live: Option<Vec<Connection>>,
}

pub(crate) struct SealedRow {
    /// Store-wide.
    pub(crate) seq: i64,
    pub(crate) record: Record,
    pub(crate) part: Part,
}

impl View {
    /// `None` if the slice has been deleted or set aside.
    pub(crate) fn open(folder: &Folder, number: u32) -> Result<Option<Self>, Error> {
        let path = folder.slice(number);
        match Self::open_file(path.clone(), number) {
            Err(_) if matches!(path.try_exists(), Ok(false)) => Ok(None),
            opened => opened.map(Some),
        }
    }

    fn open_file(path: PathBuf, number: u32) -> Result<Self, Error> {
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let db = Db::open_with_flags(&path, flags).during("open", &path)?;
        db.busy_timeout(BUSY_TIMEOUT).during("open", &path)?;
        let found = db.query_row("PRAGMA user_version", [], |row| row.get(0)).during("read", &path)?;
        if found > FORMAT {
            return Err(Error::NewerFormat { path, found });
        }
        let meta = Meta::load(&db).during("read", &path)?;
        Ok(Self { number, meta, path, db, names: Lookup::default() })
    }

    pub(crate) fn gaps(&self) -> Result<Vec<Gap>, Error> {
        gaps::load(&self.db).during("read", &self.path)
    }

    pub(crate) fn live(&mut self) -> Result<Vec<Connection>, Error> {
        let mut decoder = Decoder { db: &self.db, names: &mut self.names, began: self.meta.began };
        let select = self.db.prepare("SELECT * FROM live");
        let rows = select.and_then(|mut select| select.query_map([], |row| decoder.live(row))?.collect());
        rows.during("read", &self.path)
    }

    /// `window` is aligned. A slice that may still be written must be taken `with_live`.
    pub(crate) fn snapshot(&mut self, window: Window, with_live: bool) -> Result<Snapshot, Error> {
        self.db.execute_batch("BEGIN").during("read", &self.path)?;
        self.meta = Meta::load(&self.db).during("read", &self.path)?;
        let superseded = self.db.prepare("SELECT seq FROM superseded");
        let superseded = superseded.and_then(|mut select| select.query_map([], |row| row.get(0))?.collect());
        let snapshot = Snapshot {
            runs: self.runs(window).during("read", &self.path)?,
            superseded: superseded.during("read", &self.path)?,
            live: with_live.then(|| self.live()).transpose()?,
        };
        self.db.execute_batch("COMMIT").during("read", &self.path)?;
        Ok(snapshot)
    }

    pub(crate) fn sealed(&mut self, run: RangeInclusive<i64>) -> Result<Vec<SealedRow>, Error> {
        let mut decoder = Decoder { db: &self.db, names: &mut self.names, began: self.meta.began };
        let id_base = self.meta.id_base.unwrap_or(0);
        let select = self.db.prepare_cached("SELECT * FROM sealed WHERE seq BETWEEN ? AND ?");
        let rows = select.and_then(|mut select| {
            let rows = select.query_map(run.into_inner(), |row| {
                let (record, part) = decoder.record(row, id_base.wrapping_add(row.get(1)?))?;
                Ok(SealedRow { seq: schema::store_wide(self.number, row.get(0)?), record, part })
            })?;
            rows.collect()
        });
        rows.during("read", &self.path)
    }

    fn runs(&self, window: Window) -> rusqlite::Result<Vec<RangeInclusive<i64>>> {
        // As `u32`, so that a damaged number cannot ask for endless runs.
        let (first, last): (u32, u32) = self.db.query_row(
            "SELECT ifnull(min(first_seq), 1), ifnull(max(last_seq), 0) FROM buckets
             WHERE bucket >= ? AND bucket < ?",
            [bucket::of(window.since), bucket::of(window.until)],
            |row| Ok((row.get(0)?, row.get(1)?)),
        )?;
        let (first, last) = (i64::from(first), i64::from(last));
        let mut select = self.db.prepare(
            "SELECT seq FROM spans WHERE earliest < ? AND latest >= ? AND seq NOT BETWEEN ? AND ?",
        )?;
        let bounds = [window.until.millis(), window.since.millis(), first, last];
        let singles = select.query_map(bounds, |row| row.get(0).map(|seq: i64| seq..=seq))?;
        let mut runs = singles.collect::<rusqlite::Result<Vec<_>>>()?;
        let starts = (first..=last).step_by(ROWS_AT_ONCE as usize);
        runs.extend(starts.map(|start| start..=last.min(start + ROWS_AT_ONCE - 1)));
        runs.sort_unstable_by_key(|run| *run.start());
        Ok(runs)
    }
}
