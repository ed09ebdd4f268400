//! A history folder that answers by itself, with no agent.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use podwire_api::{Backend, Batch, Client, EachAnswer, Failure};
use podwire_model::{Answer, Gap, Query, Question, Record, Scope, Status, Totals, Window};
use podwire_store::{KeepGoing, Reader};
use tokio::sync::broadcast;

use crate::Error;
use crate::cluster::PublicAddresses;
use crate::history::History;

const ONLY_THE_PAST: &str =
    "a folder holds only the past: give --at, or leave out --data-dir to ask the agent";

/// A client for the history in `dir`, which may be a copy, or a running agent's own. Needs a runtime.
pub fn open_history(dir: &Path) -> Result<Client, Error> {
    let history = History::new(dir, Reader::new(dir).with_a_spare_core(), PublicAddresses::new(&[]));
    history.summary()?;
    Ok(Client::in_process(dir, Arc::new(Archive(history))))
}

struct Archive(History);

impl Backend for Archive {
    async fn status(&self) -> Result<Status, Failure> {
        Err(Failure::new("only a running agent has a status"))
    }

    async fn whois(&self, question: Question, scope: Scope) -> Result<Answer, Failure> {
        question.when.ok_or_else(|| Failure::new(ONLY_THE_PAST))?;
        self.0.whois(question, scope).await
    }

    fn whois_many(&self, questions: &[Question], scope: &Scope, each: EachAnswer) -> Result<(), Failure> {
        self.0.whois_many(questions, |_| true, scope, each)
    }

    async fn token(&self, token: String, scope: Scope) -> Result<Answer, Failure> {
        self.0.token(&token, scope).await
    }

    fn coverage(&self, window: Window) -> Result<(Window, Vec<Gap>), Failure> {
        self.0.coverage(window)
    }

    fn flows(
        &self,
        query: &Query,
        each: &mut dyn FnMut(Option<&Record>) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        self.0.flows(query, each)
    }

    fn totals(&self, query: &Query, keep_going: KeepGoing) -> Result<Totals, Failure> {
        self.0.totals(query, keep_going)
    }

    fn follow(&self) -> broadcast::Receiver<Arc<Batch>> {
        broadcast::Sender::new(1).subscribe()
    }
}
