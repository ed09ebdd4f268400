//! What the server needs from an agent.

use std::error::Error;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use podwire_model::{
    Answer, Gap, Interval, Query, QueryError, Question, Record, Scope, Status, Totals, Window,
};
use tokio::sync::broadcast;

use crate::Replay;

/// `Break` ends the batch.
pub type EachAnswer<'a> = &'a mut dyn FnMut(Option<(usize, Answer)>) -> ControlFlow<()>;

/// The source of the API's answers.
pub trait Backend: Send + Sync + 'static {
    fn status(&self) -> impl Future<Output = Result<Status, Failure>> + Send;

    /// The question has at least one end. The answer must be as if only the records that concern `scope` existed.
    fn whois(&self, question: Question, scope: Scope)
    -> impl Future<Output = Result<Answer, Failure>> + Send;

    /// Gives `each` the answers that the history has at once, in any order, with the places of their questions, and
    /// now and then `None`. The client asks the others one by one. May block, and so may `each`.
    fn whois_many(&self, _questions: &[Question], _scope: &Scope, _each: EachAnswer) -> Result<(), Failure> {
        Ok(())
    }

    /// The latest connection of the owner for whom ident answers with `token`.
    fn token(&self, token: String, scope: Scope) -> impl Future<Output = Result<Answer, Failure>> + Send;

    /// The window that a query for `window` really uses, and the gaps in it. May block.
    fn coverage(&self, window: Window) -> Result<(Window, Vec<Gap>), Failure>;

    /// Gives `each` the records that the query [selects](Query::select) until it breaks, and now and then `None`. It
    /// need not apply the order or the limit. The window is the one that [`Self::coverage`] returned. May block, and
    /// so may `each` while the client is slow.
    fn flows(
        &self,
        query: &Query,
        each: &mut dyn FnMut(Option<&Record>) -> ControlFlow<()>,
    ) -> Result<(), Failure>;

    /// `keep_going` must be asked often. May block.
    fn totals(
        &self,
        query: &Query,
        keep_going: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<Totals, Failure>;

    /// Intervals and gaps as they are emitted. The channel closes at shutdown.
    fn follow(&self) -> broadcast::Receiver<Arc<Batch>>;

    /// The same from `ago` on, if it keeps what it has emitted.
    fn follow_from(&self, _ago: Duration) -> Option<Replay> {
        None
    }
}

/// What the agent emitted at one time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    pub intervals: Vec<Interval>,
    pub gaps: Vec<Gap>,
}

/// Why a backend has no answer. The client is shown the text.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// Asking this again will not help.
    #[error(transparent)]
    Query(#[from] QueryError),
    /// Asking again may help.
    #[error("it is stopping, or too busy to answer in time; ask again")]
    Busy,
    /// The history, the kernel or ClickHouse has failed, or this source cannot know the answer.
    #[error(transparent)]
    Source(Box<dyn Error + Send + Sync>),
}

impl Failure {
    pub fn new(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Source(cause.into())
    }
}
