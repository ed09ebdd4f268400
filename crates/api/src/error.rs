//! Errors of set-up.

use std::io;
use std::path::PathBuf;

/// Why the server cannot listen, or a hub cannot be asked.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another agent is listening at {0}: stop it, or choose another --socket")]
    InUse(PathBuf),
    #[error("{0} exists and is not a socket: move it, or choose another --socket")]
    NotASocket(PathBuf),
    #[error("the path {0} is longer than the 107 bytes that a socket's may be: choose a shorter --socket")]
    TooLong(PathBuf),
    #[error(
        "cannot listen at {path}: {cause}; run as root, or choose a --socket in a folder that you can write"
    )]
    Io { path: PathBuf, cause: io::Error },
    #[error("{0}")]
    Credentials(String),
    #[error("{0}")]
    Hub(String),
}

impl From<podwire_tls::Error> for Error {
    fn from(error: podwire_tls::Error) -> Self {
        Self::Credentials(error.to_string())
    }
}
