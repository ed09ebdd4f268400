//! The newest slice, the only one that is written.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use podwire_model::{Counts, Timestamp};
use rusqlite::{Connection as Db, OpenFlags};

use crate::columns::Encoder;
use crate::connection::{Connection, Span};
use crate::error::{Context, Error};
use crate::folder::{Folder, private_file};
use crate::holdings::Holdings;
use crate::ledger::{Batch, Step};
use crate::names::Interner;
use crate::schema::{self, COMMON_TABLES, FORMAT, Meta, ROW_TABLES};
use crate::{bucket, gaps};

const PAGE_BYTES: u64 = 4096;
/// Readers delay only the switch into WAL mode, and only for one of their short reads.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

const SEAL: &str = "INSERT INTO sealed VALUES (?,?, ?,?,?,?,?,?,?,?,?, ?,?,?,?,?,?,?,?,?, ?,?, ?)";
const FOLLOW: &str = "REPLACE INTO live VALUES (?,?, ?,?,?,?,?,?,?,?,?, ?,?,?,?,?,?,?,?,?, ?,?, ?,?,?)";
const WIDEN_BUCKET: &str =
    "INSERT INTO buckets VALUES (?1, ?2, ?3) ON CONFLICT (bucket) DO UPDATE SET last_seq = ?3";

pub(crate) struct Slice {
    pub(crate) number: u32,
    /// As last committed.
    pub(crate) meta: Meta,
    path: PathBuf,
    wal_bytes: u64,
    /// Opened by the first commit, so that a full disk fails a write, which is retried.
    session: Option<Session>,
}

struct Session {
    db: Db,
    /// Dropped by a failed commit, which takes back the numbers that it gave out.
    names: Option<Interner>,
}

impl Slice {
    pub(crate) fn existing(folder: &Folder, number: u32, meta: Meta, wal_bytes: u64) -> Self {
        Self { number, meta, path: folder.slice(number), wal_bytes, session: None }
    }

    /// Makes a slice that holds the `carried` connections. It appears whole or not at all.
    pub(crate) fn create(
        folder: &Folder,
        number: u32,
        meta: Meta,
        carried: &[&Connection],
        holdings: &Holdings,
    ) -> Result<(), Error> {
        let (draft, path) = (folder.draft(), folder.slice(number));
        private_file(&draft)?.set_len(0).during("write", &path)?;
        let fill = || {
            let db = Db::open(&draft)?;
            db.execute_batch(&format!(
                "PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
                 BEGIN; PRAGMA user_version = {FORMAT}; {COMMON_TABLES} {ROW_TABLES}"
            ))?;
            meta.save(&db)?;
            holdings.store(&db, meta.began)?;
            let mut encoder = Encoder { db: &db, names: &mut Interner::default(), began: meta.began };
            let mut follow = db.prepare(FOLLOW)?;
            for connection in carried {
                encoder.bind_live(&mut follow, connection)?;
                follow.raw_execute()?;
            }
            db.execute_batch("COMMIT")
        };
        fill().during("write", &path).and_then(|()| folder.publish_draft(&path)).inspect_err(|_| {
            // Gives the space back. The next attempt would overwrite the file anyway.
            let _ = fs::remove_file(&draft);
        })
    }

    /// Stores all of `batch` or none of it. Returns the sequence number of its first sealed row.
    pub(crate) fn commit(&mut self, batch: &Batch, now: Timestamp, age: i64) -> Result<i64, Error> {
        // SQLite would go on writing to a deleted file, for nobody to read.
        if matches!(self.path.try_exists(), Ok(false)) {
            return Err(Error::Damaged { path: self.path.clone(), cause: "it has been deleted".into() });
        }
        let mut meta = Meta {
            covered: now,
            clock_low: self.meta.clock_low.min(now),
            clock_high: self.meta.clock_high.max(now),
            age,
            commits: self.meta.commits.wrapping_add(1),
            ..self.meta
        };
        let session = match self.session.take() {
            Some(session) => session,
            None => self.connect().during("open", &self.path)?,
        };
        let first_seq = self.session.insert(session).commit(batch, &mut meta).during("write", &self.path)?;
        self.meta = meta;
        Ok(schema::store_wide(self.number, first_seq))
    }

    /// Syncs the slice, and folds its log into it, so that it opens on a read-only disk too.
    pub(crate) fn rest(&mut self) {
        let Some(Session { db, .. }) = self.session.take() else { return };
        let folded = db
            .busy_timeout(Duration::ZERO)
            .and_then(|()| db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE); PRAGMA journal_mode = DELETE"));
        // A reader has it open. With its log beside it, the slice is just as whole.
        if let Err(error) = folded {
            tracing::debug!(%error, path = %self.path.display(), "the slice keeps its log");
        }
    }

    /// Lets go of a damaged slice.
    pub(crate) fn abandon(&mut self) {
        self.session = None;
    }

    fn connect(&self) -> rusqlite::Result<Session> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let db = Db::open_with_flags(&self.path, flags)?;
        db.busy_timeout(BUSY_TIMEOUT)?;
        db.execute_batch(&format!(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
             PRAGMA wal_autocheckpoint = {}; PRAGMA journal_size_limit = {}",
            (self.wal_bytes / PAGE_BYTES).max(1),
            self.wal_bytes,
        ))?;
        Ok(Session { db, names: None })
    }
}

impl Session {
    fn commit(&mut self, batch: &Batch, meta: &mut Meta) -> rusqlite::Result<i64> {
        let mut names = self.names.take().map_or_else(|| Interner::load(&self.db), Ok)?;
        let transaction = self.db.transaction()?;
        let mut encoder = Encoder { db: &transaction, names: &mut names, began: meta.began };
        let first_seq = seal(&mut encoder, &batch.steps, meta)?;
        follow(&mut encoder, &batch.steps)?;
        for seq in &batch.superseded {
            transaction.prepare_cached("REPLACE INTO superseded VALUES (?)")?.execute([seq])?;
        }
        batch.gaps.iter().try_for_each(|gap| gaps::store(&transaction, gap))?;
        batch.holdings.iter().try_for_each(|holdings| holdings.store(&transaction, meta.covered))?;
        meta.save(&transaction)?;
        transaction.commit()?;
        self.names = Some(names);
        Ok(first_seq)
    }
}

/// Appends rows to `sealed`, and notes where a query will find them. Returns the first's number.
fn seal(encoder: &mut Encoder, steps: &[Step], meta: &mut Meta) -> rusqlite::Result<i64> {
    let db = encoder.db;
    let mut select = db.prepare_cached("SELECT ifnull(max(seq), 0) + 1 FROM sealed")?;
    let first_seq = select.query_row([], |row| row.get(0))?;
    let mut insert = db.prepare_cached(SEAL)?;
    let mut buckets = BTreeMap::new();
    let newest_id = || steps.iter().map(|step| step.connection.record.id.0).max().unwrap_or(0).cast_signed();
    let rows = steps.iter().flat_map(|step| (1..).zip(&step.to_seal).map(move |row| (step, row)));

    for (seq, (Step { connection, to_seal, .. }, (nth, tally))) in (first_seq..).zip(rows) {
        let Connection { record, span: Span { earliest, latest }, .. } = &**connection;
        let is_final = connection.is_finished() && nth == to_seal.len();
        let id = record.id.0.cast_signed().wrapping_sub(*meta.id_base.get_or_insert_with(newest_id));
        insert.raw_bind_parameter(1, seq)?;
        insert.raw_bind_parameter(2, id)?;
        encoder.bind_sealed(&mut insert, connection, tally, is_final)?;
        insert.raw_execute()?;
        meta.span = meta.span.joined(if is_final { connection.span } else { Span::at(tally.last_seen) });
        meta.counted_from = meta.counted_from.min(tally.last_seen);

        // A query needs the rows with counts in its window, and the last row of each connection
        // that lived then. `buckets` finds the former, and the latter for the shortest lives.
        let fits_a_bucket = bucket::of(*earliest) == bucket::of(*latest);
        if tally.counts != Counts::default() || (is_final && fits_a_bucket) {
            buckets.entry(bucket::of(tally.last_seen)).or_insert((seq, seq)).1 = seq;
        }
        if is_final && !fits_a_bucket {
            let span = (earliest.millis(), seq, latest.millis());
            db.prepare_cached("INSERT INTO spans VALUES (?, ?, ?)")?.execute(span)?;
        }
    }
    for (bucket, (first, last)) in buckets {
        db.prepare_cached(WIDEN_BUCKET)?.execute((bucket, first, last))?;
    }
    Ok(first_seq)
}

/// Brings `live` up to date.
fn follow(encoder: &mut Encoder, steps: &[Step]) -> rusqlite::Result<()> {
    let mut replace = encoder.db.prepare_cached(FOLLOW)?;
    let mut delete = encoder.db.prepare_cached("DELETE FROM live WHERE id = ?")?;
    for Step { connection, was_followed, .. } in steps {
        if !connection.is_finished() {
            encoder.bind_live(&mut replace, connection)?;
            replace.raw_execute()?;
        } else if *was_followed {
            delete.execute([connection.record.id.0.cast_signed()])?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_named_with_its_cure() {
        let dir = tempfile::tempdir().unwrap();
        let (folder, meta) = (Folder(dir.path().to_owned()), Meta::new(Timestamp::MIN, 0));
        Slice::create(&folder, 1, meta, &[], &Holdings::default()).unwrap();
        let mut slice = Slice::existing(&folder, 1, meta, 1 << 20);
        let session = slice.connect().unwrap();
        session.db.execute_batch("PRAGMA max_page_count = 1").unwrap();
        slice.session = Some(session);

        let mut batch = Batch::default();
        batch.gaps.push(gaps::between(meta.began, meta.began, &"long".repeat(5000)));
        let message = slice.commit(&batch, meta.began, 0).unwrap_err().to_string();
        let cause_and_cure = "database or disk is full; free some space on its disk, or lower --max-disk";
        assert_eq!(message, format!("cannot write {}: {cause_and_cure}", folder.slice(1).display()));
    }
}
