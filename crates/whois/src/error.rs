//! Why no pod was named.

/// Why no pod was named. It displays as one line for people; programs match on [`Error::kind`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The sorts of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Conntrack has no such connection, or it is closed.
    NoConnection,
    /// The connection is not a running pod's: it is the node's own, passes through, or has outlived its pod.
    NoPod,
    /// Two pods claim the address, or the connection may be older than the pod that holds it.
    Unsure,
    /// The container runtime cannot be asked. The resolver recovers when the runtime does.
    RuntimeDown,
    /// Conntrack cannot be asked, or its file cannot be read.
    ConntrackUnavailable,
    /// The call ran out of time. A runtime that hangs gives this at first, and then `RuntimeDown`.
    DeadlinePassed,
}

impl Error {
    /// What sort of error this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }
}
