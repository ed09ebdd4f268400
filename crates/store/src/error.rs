//! What can go wrong with the history.

use std::io;
use std::path::{Path, PathBuf};

use crate::metadata::FORMAT;

/// A failure of the history. Its text is one line with the file, the cause and the cure.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(
        "{} is in use by another podwire agent{}; stop it, or choose another --data-dir",
        dir.display(),
        pid.map(|pid| format!(" (pid {pid})")).unwrap_or_default()
    )]
    InUse { dir: PathBuf, pid: Option<u32> },
    #[error(
        "{} has history format {found}, and this podwire reads up to {FORMAT}; upgrade podwire, or choose \
         another --data-dir",
        path.display()
    )]
    NewerFormat { path: PathBuf, found: u32 },
    #[error("{} holds no podwire history; give the agent's --data-dir, or a copy of it", dir.display())]
    NoHistory { dir: PathBuf },
    #[error("{} is damaged: {cause}; restore it from a copy, or remove it", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error("the query was abandoned")]
    Cancelled,
    /// The place of a copy has failed.
    #[error("{0}")]
    Elsewhere(String),
    /// The disk or the system refused. A retry can help.
    #[error("cannot {action} {}: {cause}; {cure}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: String, cure: &'static str },
}

const FREE_SPACE: &str = "free some space on its disk, or lower --max-disk";
const GET_ACCESS: &str = "run as the folder's owner on a writable disk, or choose another --data-dir";
pub(crate) const CHECK_DISK: &str = "check the folder, its disk and the disk's free space";

/// Turns a bare failure into one that names its file.
pub(crate) trait Context<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T> Context<T> for io::Result<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|error| {
            if action == "read" && error.kind() == io::ErrorKind::UnexpectedEof {
                return Error::Damaged { path: path.to_owned(), cause: error.to_string() };
            }
            let cure = match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => FREE_SPACE,
                io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => GET_ACCESS,
                _ => CHECK_DISK,
            };
            Error::Io { action, path: path.to_owned(), cause: error.to_string(), cure }
        })
    }
}

/// Stored bytes that no writer would have stored. It names the part that is wrong.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("wrong {0}")]
pub(crate) struct Malformed(pub(crate) &'static str);

impl<T> Context<T> for Result<T, Malformed> {
    fn during(self, _: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::Damaged { path: path.to_owned(), cause: cause.to_string() })
    }
}

/// The crate is given only bytes in memory, so a failure to read them is theirs.
impl<T> Context<T> for parquet::errors::Result<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|error| match (action, path.to_owned(), error.to_string()) {
            ("read", path, cause) => Error::Damaged { path, cause },
            (action, path, cause) => Error::Io { action, path, cause, cure: "report this as a bug" },
        })
    }
}
