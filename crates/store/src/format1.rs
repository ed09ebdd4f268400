//! Reads history format 1, in which each slice was a SQLite file. No other module knows that format.
//!
//! A slice of rows is read as a log in memory, and a packed one as row groups. Queries therefore answer from a
//! folder that cannot be written. In one that can, the writer and the compactor rewrite these slices as they do
//! any other: the new file is synced and renamed into place, wins over the old one, and only then is that deleted.
//! Rows keep their sequence numbers, so exporters' cursors hold.

mod blocks;
mod packed;
mod rows;
mod tables;

use std::path::Path;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection as Db, ErrorCode, OpenFlags};

use crate::error::{CHECK_DISK, Context, Error, Malformed};
use crate::folder::Folder;
use crate::log::Log;
use crate::slice::Slice;

pub(crate) const ROWS: &str = "db";
pub(crate) const PACKED: &str = "pack";
pub(crate) const FILES: [&str; 6] = [ROWS, PACKED, "db-wal", "db-shm", "db-journal", "damaged-wal"];

/// An agent of that format shuts readers out only for the instant in which it changes a journal's mode.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const READ_ONLY: OpenFlags = OpenFlags::SQLITE_OPEN_READ_ONLY.union(OpenFlags::SQLITE_OPEN_NO_MUTEX);

pub(crate) fn is_packed(folder: &Folder, number: u32) -> bool {
    folder.file(number, PACKED).exists()
}

/// Whether what [`open_rows`] gave is still the slice: no agent of format 1 writes it, and none has replaced it.
pub(crate) fn is_at_rest(folder: &Folder, number: u32) -> bool {
    let may_grow = || folder.check_format().is_ok_and(|is_ours| !is_ours) && folder.has_writer();
    !folder.log(number).exists() && folder.file(number, ROWS).exists() && !may_grow()
}

pub(crate) fn open_packed(folder: &Folder, number: u32) -> Result<Option<Slice>, Error> {
    open(folder, &folder.file(number, PACKED), |db, path| {
        packed::slice(db, path, number).during("read", path)
    })
}

pub(crate) fn open_rows(folder: &Folder, number: u32) -> Result<Option<Log>, Error> {
    open(folder, &folder.file(number, ROWS), |db, path| {
        Log::parse(path, rows::log(&db, folder, number).during("read", path)?)
    })
}

/// `None` if there is no such file.
fn open<T>(
    folder: &Folder,
    path: &Path,
    read: impl FnOnce(Db, &Path) -> Result<T, Error>,
) -> Result<Option<T>, Error> {
    let is_gone = || matches!(path.try_exists(), Ok(false));
    if is_gone() {
        return Ok(None);
    }
    if path.with_extension("db-journal").exists() {
        // A kill left it, and only a writer can roll it back.
        let _ = Db::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE).and_then(begin);
    }
    let opened = Db::open_with_flags(path, READ_ONLY).and_then(begin).or_else(|error| {
        let is_refused =
            matches!(error.sqlite_error_code(), Some(ErrorCode::CannotOpen | ErrorCode::ReadOnly));
        if is_refused && !folder.has_writer() { open_copy(path).and_then(begin) } else { Err(error) }
    });
    let read = opened.during("open", path).and_then(|db| read(db, path));
    // Also after a success: a file that went meanwhile may have been read without its journal.
    if is_gone() { Ok(None) } else { read.map(Some) }
}

/// All is read in one transaction. The first statement is the one that meets a read-only disk.
fn begin(db: Db) -> rusqlite::Result<Db> {
    db.busy_timeout(BUSY_TIMEOUT)?;
    db.execute_batch("BEGIN")?;
    db.query_row("PRAGMA user_version", [], |_| Ok(())).map(|()| db)
}

/// Opens a slice that was copied while in WAL mode, in a folder where SQLite cannot make its files.
fn open_copy(path: &Path) -> rusqlite::Result<Db> {
    if !path.with_extension("db-wal").exists() {
        let escaped: String =
            path.as_os_str().as_encoded_bytes().iter().map(|byte| format!("%{byte:02x}")).collect();
        return Db::open_with_flags(
            format!("file:{escaped}?immutable=1"),
            READ_ONLY | OpenFlags::SQLITE_OPEN_URI,
        );
    }
    // In exclusive mode the journal's index is kept in memory.
    let db = Db::open_with_flags_and_vfs(path, READ_ONLY, c"unix-none")?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    db.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
    Ok(db)
}

impl<T> Context<T> for rusqlite::Result<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|error| {
            let (path, cause) = (path.to_owned(), error.to_string());
            match error.sqlite_error_code() {
                // Our statements are fixed, so a missing table or a value of the wrong type is the file's fault.
                None | Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) => {
                    Error::Damaged { path, cause }
                }
                Some(ErrorCode::DatabaseBusy) => {
                    Error::Io { action, path, cause, cure: "close the other program that has it open" }
                }
                Some(_) => Error::Io { action, path, cause, cure: CHECK_DISK },
            }
        })
    }
}

impl From<Malformed> for rusqlite::Error {
    fn from(cause: Malformed) -> Self {
        Self::SqliteFailure(rusqlite::ffi::Error::new(rusqlite::ffi::SQLITE_CORRUPT), Some(cause.to_string()))
    }
}
