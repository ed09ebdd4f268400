//! What went wrong, in one line that names the thing, the cause and the cure.

use std::fmt::Display;
use std::io;
use std::path::Path;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The text can hold a plugin's words, so escape it before it reaches a terminal.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    code: Option<u32>,
}

/// What sort of failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request or a network's file cannot be used.
    Invalid,
    /// There is no such network, plugin, namespace or workload.
    NotFound,
    /// A port, an address or an interface's name is taken.
    Conflict,
    /// A plugin failed, or what it made is not in order.
    Plugin,
    /// A plugin or another operation passed its deadline.
    Timeout,
    /// [`Request::cancel`](crate::Request::cancel) was set.
    Cancelled,
    /// The kernel, a file or a firewall tool refused.
    System,
}

impl Error {
    /// Its sort, which unlike its text stays the same between releases.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The code of the plugin's error document, if there was one.
    pub fn code(&self) -> Option<u32> {
        self.code
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), code: None }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn with_code(self, code: u32) -> Self {
        Self { code: Some(code), ..self }
    }

    pub(crate) fn about(self, subject: impl Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    pub(crate) fn and(self, more: impl Display) -> Self {
        Self { message: format!("{}; {more}", self.message), ..self }
    }

    /// The first of `errors`, with the words of the others.
    pub(crate) fn all(errors: impl IntoIterator<Item = Self>) -> Result<()> {
        errors.into_iter().reduce(Self::and).map_or(Ok(()), Err)
    }

    fn system(message: String, cause: io::ErrorKind) -> Self {
        let error = Self::new(ErrorKind::System, message);
        if cause == io::ErrorKind::PermissionDenied { error.and("run as root") } else { error }
    }

    pub(crate) fn of_kernel(error: podwire_kernel::Error) -> Self {
        Self::system(error.to_string(), error.kind())
    }
}

/// In place of `From`, which would make an internal type part of this crate's interface.
pub(crate) trait Kernel<T> {
    fn kernel(self) -> Result<T>;
}

impl<T> Kernel<T> for Result<T, podwire_kernel::Error> {
    fn kernel(self) -> Result<T> {
        self.map_err(Error::of_kernel)
    }
}

pub(crate) trait Context<T> {
    fn cannot(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn cannot(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| {
            Error::system(format!("cannot {verb} {}: {cause}", path.display()), cause.kind())
        })
    }
}

/// "a, b, c", or "none".
pub(crate) fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".to_owned() } else { items.join(", ") }
}
