//! What became of one tunnel, or of one dial that made none.

use std::sync::Arc;
use std::time::Duration;

#[derive(Debug)]
pub(crate) struct Record {
    /// The agent's ID at a server, and the server's at an agent.
    pub(crate) peer: Option<Arc<str>>,
    pub(crate) destination: Box<str>,
    /// Towards the destination.
    pub(crate) bytes_up: u64,
    pub(crate) bytes_down: u64,
    pub(crate) duration: Duration,
    pub(crate) outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Closed,
    Aborted(String),
    DialFailed(String),
    /// The client left before the dial had an answer.
    Cancelled,
}

impl Record {
    pub(crate) fn of_dial(
        peer: Option<Arc<str>>,
        destination: Box<str>,
        duration: Duration,
        outcome: Outcome,
    ) -> Self {
        Self { peer, destination, bytes_up: 0, bytes_down: 0, duration, outcome }
    }
}
