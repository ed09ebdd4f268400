//! The files of a history: their names, its format and its lock.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use crate::error::{Context, Error};
use crate::format1;
use crate::metadata::FORMAT;

/// A file system's own, and the usual `--state-dir` of `podwire net`.
const EXPECTED_FOLDERS: [&str; 2] = ["lost+found", "net"];
const STICKY: u32 = 0o1000;
const LOG: &str = "log";
const PART: &str = "part";
const TABLE: &str = "parquet";
const SET_ASIDE: &str = "damaged";
/// An empty file, by which a reader tells the writer that its log is damaged.
const STOP: &str = "stop";
/// A reader holds the lock for an instant, to see whether an agent runs.
const LOCK_TRIES: u32 = 20;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone, Debug)]
pub(crate) struct Folder(pub(crate) PathBuf);

/// Tells one state of a file from another: its inode, size and time of change.
pub(crate) type Stamp = (u64, u64, i64, i64);

impl Folder {
    /// Makes the folder if need be, and locks it for as long as the returned file is open.
    pub(crate) fn claim(&self) -> Result<File, Error> {
        self.check_format()?;
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).during("make", &self.0)?;
        self.make_private();
        let lock = self.lock()?;
        for draft in [self.draft(), self.packed_draft()] {
            // Left by a crash. One that stays is overwritten later.
            let _ = fs::remove_file(draft);
        }
        self.state_format().map(|()| lock)
    }

    /// In place, which needs no free space. It comes before any file of this format, so that an older podwire
    /// refuses the folder.
    pub(crate) fn state_format(&self) -> Result<(), Error> {
        if self.check_format()? {
            return Ok(());
        }
        let (path, line) = (self.0.join("format"), format!("{FORMAT}\n"));
        let file = private_file(&path)?;
        let written = file.write_all_at(line.as_bytes(), 0).and_then(|()| file.set_len(line.len() as u64));
        written.and_then(|()| file.sync_all()).during("write", &path)
    }

    /// Whether `lock` is still the folder's, as it is not once the folder has been emptied.
    pub(crate) fn is_locked_by(&self, lock: &File) -> bool {
        is_at(lock, &self.0.join("lock"))
    }

    /// A kubelet, an engine or `mkdir` makes a folder that all can list. One that is shared, as /tmp and /var/lib
    /// are, is not ours to close, and its files are private in any case.
    fn make_private(&self) {
        let is_anothers = |entry: fs::DirEntry| {
            entry.file_type().is_ok_and(|kind| kind.is_dir())
                && !EXPECTED_FOLDERS.iter().any(|name| entry.file_name() == *name)
        };
        let close = || {
            let mode = fs::metadata(&self.0)?.mode();
            if mode & 0o077 == 0 || mode & STICKY != 0 || fs::read_dir(&self.0)?.flatten().any(is_anothers) {
                return Ok(());
            }
            fs::set_permissions(&self.0, Permissions::from_mode(mode & !0o077))
        };
        if let Err(error) = close() {
            tracing::warn!("cannot close {} to other users: {error}", self.0.display());
        }
    }

    /// Refuses a newer format. False unless the folder states this one.
    pub(crate) fn check_format(&self) -> Result<bool, Error> {
        let path = self.0.join("format");
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            read => read.during("read", &path)?,
        };
        match String::from_utf8_lossy(&bytes).trim().parse() {
            Ok(found) if found > FORMAT => Err(Error::NewerFormat { path, found }),
            // Each slice states its format too, so a garbled file can safely be written again.
            parsed => Ok(parsed == Ok(FORMAT)),
        }
    }

    pub(crate) fn has_writer(&self) -> bool {
        let lock = File::open(self.0.join("lock"));
        lock.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// The numbers of all slices, those set aside included, oldest first.
    pub(crate) fn numbers(&self) -> Result<Vec<u32>, Error> {
        // One listing can miss both files of a slice that is packed meanwhile. That happens only once.
        let mut numbers: Vec<_> =
            self.files()?.into_iter().chain(self.files()?).map(|(number, _)| number).collect();
        numbers.sort_unstable();
        numbers.dedup();
        Ok(numbers)
    }

    pub(crate) fn numbers_with_several_files(&self) -> Result<Vec<u32>, Error> {
        let mut numbers: Vec<_> = self.files()?.into_iter().map(|(number, _)| number).collect();
        numbers.sort_unstable();
        Ok(numbers.chunk_by(PartialEq::eq).filter(|files| files.len() > 1).map(|files| files[0]).collect())
    }

    /// What each slice takes.
    pub(crate) fn sizes(&self) -> BTreeMap<u32, u64> {
        let mut sizes = BTreeMap::new();
        for (number, file) in self.files().unwrap_or_default() {
            *sizes.entry(number).or_default() += file.metadata().map_or(0, |file| file.len());
        }
        sizes
    }

    pub(crate) fn bytes(&self, number: u32) -> u64 {
        let files = self.files_of(number).unwrap_or_default();
        files.iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum()
    }

    pub(crate) fn log(&self, number: u32) -> PathBuf {
        self.file(number, LOG)
    }

    pub(crate) fn part(&self, number: u32, nth: usize) -> PathBuf {
        self.file(number, &format!("{:02}.{PART}", nth + 1))
    }

    pub(crate) fn table(&self, number: u32) -> PathBuf {
        self.file(number, TABLE)
    }

    pub(crate) fn stamp(&self, number: u32) -> Option<Stamp> {
        let file = self.main_files(number).find_map(|path| fs::metadata(path).ok())?;
        Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
    }

    pub(crate) fn delete(&self, number: u32) -> Result<(), Error> {
        self.delete_but(number, &[])
    }

    /// Deletes what a slice's present file was made from.
    pub(crate) fn delete_sources(&self, number: u32) -> Result<(), Error> {
        match [self.table(number), self.log(number)].map(|path| path.exists()) {
            [true, _] => self.delete_but(number, &[TABLE]),
            [_, true] => self.delete_but(number, &[TABLE, LOG, PART, STOP]),
            _ => Ok(()),
        }
    }

    /// Keeps a slice that cannot be opened for whoever wants to salvage it, under a name that is never read.
    pub(crate) fn set_aside(&self, number: u32) -> Result<(), Error> {
        let aside = self.file(number, SET_ASIDE);
        let mut files = self.main_files(number).rev();
        files.try_for_each(|path| if_present(fs::rename(&path, &aside)).during("set aside", &path))
    }

    pub(crate) fn is_set_aside(&self, number: u32) -> bool {
        self.file(number, SET_ASIDE).exists()
    }

    pub(crate) fn stop(&self, number: u32) -> PathBuf {
        self.file(number, STOP)
    }

    /// Where the writer makes a new file, so that it appears whole or not at all.
    pub(crate) fn draft(&self) -> PathBuf {
        self.0.join("draft")
    }

    /// The compactor's own, since it works beside the writer.
    pub(crate) fn packed_draft(&self) -> PathBuf {
        self.0.join("draft.pack")
    }

    /// Puts a file of the writer's in place, and returns it open.
    pub(crate) fn publish(&self, path: &Path, bytes: &[u8]) -> Result<File, Error> {
        let draft = self.draft();
        let published = write_draft(&draft, path, bytes)
            .and_then(|file| fs::rename(&draft, path).during("write", path).map(|()| file));
        // Gives the space back. The next attempt would overwrite the file anyway.
        published.inspect(|_| self.sync()).inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    /// Follows a rename. The file is in place, so failing now would only have it made twice.
    pub(crate) fn sync(&self) {
        if let Err(error) = File::open(&self.0).and_then(|dir| dir.sync_all()) {
            tracing::warn!(%error, dir = %self.0.display(), "cannot sync the history's folder");
        }
    }

    /// Makes a slice's commits outlast a power cut.
    pub(crate) fn sync_log(&self, number: u32) -> Result<(), Error> {
        let path = self.log(number);
        // If it is gone, the slice has been packed, and was synced then.
        if_present(File::open(&path).and_then(|log| log.sync_data())).during("sync", &path)
    }

    fn lock(&self) -> Result<File, Error> {
        let path = self.0.join("lock");
        let mut file = private_file(&path)?;
        for _ in 0..LOCK_TRIES {
            match file.try_lock() {
                Ok(()) => {
                    // The pid only improves a message, so a full disk must not stop us here.
                    let _ = file.set_len(0).and_then(|()| writeln!(file, "{}", std::process::id()));
                    return Ok(file);
                }
                Err(TryLockError::WouldBlock) => thread::sleep(LOCK_PAUSE),
                Err(TryLockError::Error(error)) => return Err(error).during("lock", &path),
            }
        }
        let pid = fs::read_to_string(&path).ok().and_then(|text| text.trim().parse().ok());
        Err(Error::InUse { dir: self.0.clone(), pid })
    }

    pub(crate) fn file(&self, number: u32, extension: &str) -> PathBuf {
        self.0.join(format!("slice-{number:08}.{extension}"))
    }

    /// Those that a slice can be opened from. Each wins over the ones after it.
    fn main_files(&self, number: u32) -> impl DoubleEndedIterator<Item = PathBuf> {
        [TABLE, format1::PACKED, LOG, format1::ROWS]
            .into_iter()
            .map(move |extension| self.file(number, extension))
    }

    /// Each slice's files, by its number.
    fn files(&self) -> Result<Vec<(u32, fs::DirEntry)>, Error> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.and_then(Iterator::collect::<io::Result<Vec<_>>>).during("list", &self.0)?,
        };
        let number = |name: &str| {
            let (number, extension) = name.strip_prefix("slice-")?.split_once('.')?;
            let is_a_part =
                extension.split_once('.').is_some_and(|(nth, end)| end == PART && nth.parse::<u8>().is_ok());
            let is_ours = is_a_part
                || [LOG, TABLE, SET_ASIDE, STOP].iter().chain(&format1::FILES).any(|it| *it == extension);
            // The upper bound keeps sequence numbers below those of open connections.
            number.parse::<u32>().ok().filter(|number| is_ours && *number < 1 << 30)
        };
        Ok(entries
            .into_iter()
            .filter_map(|entry| Some((number(entry.file_name().to_str()?)?, entry)))
            .collect())
    }

    fn files_of(&self, number: u32) -> Result<Vec<PathBuf>, Error> {
        Ok(self.files()?.into_iter().filter(|(of, _)| *of == number).map(|(_, file)| file.path()).collect())
    }

    fn delete_but(&self, number: u32, kept: &[&str]) -> Result<(), Error> {
        let mut files = self.files_of(number)?;
        files
            .retain(|path| !kept.iter().any(|extension| path.extension().is_some_and(|it| it == *extension)));
        // A log or a database goes before the files that it needs, so that no reader takes them for lost.
        files.sort_by_key(|path| self.main_files(number).all(|main| main != *path));
        files.iter().try_for_each(|path| if_present(fs::remove_file(path)).during("delete", path))
    }
}

/// Writes and syncs what is to become `path`.
pub(crate) fn write_draft(draft: &Path, path: &Path, bytes: &[u8]) -> Result<File, Error> {
    let file = private_file(draft)?;
    let written = file.set_len(0).and_then(|()| file.write_all_at(bytes, 0)).and_then(|()| file.sync_all());
    written.during("write", path).map(|()| file)
}

/// Whether `file` has not been deleted or replaced.
pub(crate) fn is_at(file: &File, path: &Path) -> bool {
    match (file.metadata(), fs::metadata(path)) {
        (Ok(held), Ok(there)) => (held.dev(), held.ino()) == (there.dev(), there.ino()),
        (_, Err(error)) => error.kind() != ErrorKind::NotFound,
        _ => true,
    }
}

/// Opens or makes a file that only its owner may read.
pub(crate) fn private_file(path: &Path) -> Result<File, Error> {
    OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path).during("open", path)
}

fn if_present(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
