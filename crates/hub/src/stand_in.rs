//! A history in the bucket, which answers as its agent would have.

use std::ops::ControlFlow;
use std::sync::Arc;

use podwire_api::{Backend, Batch, Failure};
use podwire_bucket::History;
use podwire_model::{Answer, Gap, Query, Question, Record, Scope, Status, Totals, When, Window};
use podwire_store::{KeepGoing, Reader};
use tokio::runtime::Handle;
use tokio::sync::{broadcast, oneshot};

use crate::now;

pub(crate) struct StandIn(pub(crate) History);

impl StandIn {
    /// Blocks.
    fn reader(&self, rows: Option<Window>) -> Result<Reader, Failure> {
        Handle::current().block_on(self.0.reader(rows)).map_err(Failure::new)
    }
}

impl Backend for StandIn {
    async fn status(&self) -> Result<Status, Failure> {
        Err(Failure::new("only an agent or a hub has a status"))
    }

    async fn whois(&self, question: Question, scope: Scope) -> Result<Answer, Failure> {
        let when = question.when.ok_or_else(|| Failure::new("a bucket holds only the past"))?;
        let reader = self.0.reader(Some(When::window(when))).await.map_err(Failure::new)?;
        let (answer, answered) = oneshot::channel();
        tokio::task::spawn_blocking(move || {
            let found = reader.whois(&question, &scope, &mut || {
                if answer.is_closed() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
            answer.send(found).is_ok()
        });
        answered.await.map_err(Failure::new)?.map_err(Failure::new)
    }

    async fn token(&self, _: String, _: Scope) -> Result<Answer, Failure> {
        Err(Failure::new("the key to ident's tokens stays on its node"))
    }

    fn coverage(&self, window: Window) -> Result<(Window, Vec<Gap>), Failure> {
        let reader = self.reader(None)?;
        let used = reader.align(window).map_err(Failure::new)?;
        Ok((used, reader.gaps(Window { until: used.until.min(now()), ..used }).map_err(Failure::new)?))
    }

    fn flows(
        &self,
        query: &Query,
        each: &mut dyn FnMut(Option<&Record>) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        self.reader(Some(query.window))?.flows(query, each).map_err(Failure::new)
    }

    fn totals(&self, query: &Query, keep_going: KeepGoing) -> Result<Totals, Failure> {
        self.reader(Some(query.window))?.totals(query, keep_going).map_err(Failure::new)
    }

    fn follow(&self) -> broadcast::Receiver<Arc<Batch>> {
        broadcast::Sender::new(1).subscribe()
    }
}
