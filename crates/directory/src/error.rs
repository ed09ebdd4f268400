//! What keeps owners from being found, and what to do about it.

use std::path::PathBuf;
use std::time::Duration;

use podwire_model::SourceStatus;

/// Displays as the thing, the cause and the cure.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}; {fix}")]
pub struct Error {
    problem: String,
    fix: String,
    /// There is nothing to ask, as opposed to something that does not answer.
    absent: bool,
}

impl Error {
    /// Something that should answer does not. Trying again may help.
    pub fn new(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { problem: problem.into(), fix: fix.into(), absent: false }
    }

    /// The node has no such source, so no question should wait for it.
    pub fn absent(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { absent: true, ..Self::new(problem, fix) }
    }

    pub fn problem(&self) -> &str {
        &self.problem
    }

    pub fn fix(&self) -> &str {
        &self.fix
    }

    pub(crate) fn is_absent(&self) -> bool {
        self.absent
    }

    pub(crate) fn status(&self, source: &str) -> SourceStatus {
        SourceStatus::unavailable(source, &self.problem, &self.fix)
    }

    pub(crate) fn late(what: &str, deadline: Duration) -> Self {
        Self::new(
            format!("{what} did not answer within {deadline:?}"),
            "check that it is not stopped or overloaded",
        )
    }

    pub(crate) fn unreadable(path: impl Into<PathBuf>, cause: impl Into<std::io::Error>) -> Self {
        Self::new(
            format!("cannot read {}: {}", path.into().display(), cause.into()),
            "run as root, and name the cgroup2 mount with --cgroup, such as /sys/fs/cgroup",
        )
    }
}
