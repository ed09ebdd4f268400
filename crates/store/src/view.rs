//! A slice, opened for reading.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection as Db, ErrorCode, OpenFlags};

use crate::error::{Context, Error};
use crate::folder::Folder;
use crate::names::Lookup;
use crate::schema::{FORMAT, Form, Meta};

/// The writer shuts readers out only for the instant in which it changes a slice's journal mode.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const READ_ONLY: OpenFlags = OpenFlags::SQLITE_OPEN_READ_ONLY.union(OpenFlags::SQLITE_OPEN_NO_MUTEX);

/// It goes on showing the file that it opened, whatever the compactor puts in its place.
pub(crate) struct View {
    pub(crate) number: u32,
    pub(crate) meta: Meta,
    pub(crate) path: PathBuf,
    pub(crate) db: Db,
    pub(crate) names: Lookup,
}

impl View {
    /// `None` if the slice has been deleted or set aside.
    pub(crate) fn open(folder: &Folder, number: u32) -> Result<Option<Self>, Error> {
        // The packed file appears before the other goes, so in this order one of the three is there.
        for path in [folder.packed(number), folder.slice(number), folder.packed(number)] {
            let is_gone = || matches!(path.try_exists(), Ok(false));
            if is_gone() {
                continue;
            }
            let opened = Self::open_file(folder, &path, number);
            // Also after a success: a file that went meanwhile may have been read without its log.
            if !is_gone() {
                return opened.map(Some);
            }
        }
        Ok(None)
    }

    pub(crate) fn is_packed(&self) -> bool {
        self.meta.form != Form::Rows
    }

    /// Runs `read`, and names the file in its error.
    pub(crate) fn read<T>(
        &mut self,
        read: impl FnOnce(&Db, &mut Lookup) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        read(&self.db, &mut self.names).during("read", &self.path)
    }

    fn open_file(folder: &Folder, path: &Path, number: u32) -> Result<Self, Error> {
        let opened = Db::open_with_flags(path, READ_ONLY).and_then(with_version).or_else(|error| {
            let is_refused =
                matches!(error.sqlite_error_code(), Some(ErrorCode::CannotOpen | ErrorCode::ReadOnly));
            if is_refused && !folder.has_writer() {
                open_copy(path).and_then(with_version)
            } else {
                Err(error)
            }
        });
        let (db, found) = opened.during("open", path)?;
        if found > FORMAT {
            return Err(Error::NewerFormat { path: path.to_owned(), found });
        }
        let meta = Meta::load(&db).during("read", path)?;
        if meta.form != Form::Rows {
            // Nobody writes a packed file, and one transaction spares a lock for each statement.
            db.execute_batch("BEGIN").during("read", path)?;
        }
        Ok(Self { number, meta, path: path.to_owned(), db, names: Lookup::default() })
    }
}

fn with_version(db: Db) -> rusqlite::Result<(Db, u32)> {
    db.busy_timeout(BUSY_TIMEOUT)?;
    let version = db.query_row("PRAGMA user_version", [], |row| row.get(0))?;
    Ok((db, version))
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
    // In exclusive mode the log's index is kept in memory.
    let db = Db::open_with_flags_and_vfs(path, READ_ONLY, c"unix-none")?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    db.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
    Ok(db)
}
