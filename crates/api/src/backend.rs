//! What the server needs from an agent.

use std::fmt::Display;
use std::ops::ControlFlow;
use std::sync::Arc;

use podwire_model::{Answer, Gap, Interval, Question, Record, Status, Window};
use tokio::sync::broadcast;

/// The source of the API's answers. The server applies filters and grouping.
pub trait Backend: Send + Sync + 'static {
    fn status(&self) -> impl Future<Output = Result<Status, Failure>> + Send;

    /// The question has at least one end.
    fn whois(&self, question: Question) -> impl Future<Output = Result<Answer, Failure>> + Send;

    /// The window that a query for `window` really uses, and the gaps in it. May block.
    fn coverage(&self, window: Window) -> Result<(Window, Vec<Gap>), Failure>;

    /// Gives `each` one record for each end of each connection, until it breaks. `window` is the one
    /// that [`Self::coverage`] returned. May block, and so may `each` while the client is slow.
    fn flows(&self, window: Window, each: &mut dyn FnMut(Record) -> ControlFlow<()>) -> Result<(), Failure>;

    /// Intervals and gaps as they are emitted. The channel closes at shutdown.
    fn follow(&self) -> broadcast::Receiver<Arc<Batch>>;
}

/// What the agent emitted at one time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    pub intervals: Vec<Interval>,
    pub gaps: Vec<Gap>,
}

/// Why a backend has no answer. The client is shown the text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Failure(String);

impl Failure {
    pub fn new(cause: impl Display) -> Self {
        Self(cause.to_string())
    }
}
