//! A hub with no agents and no port, with which a command asks ClickHouse itself.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use podwire_api::serving::Refused;
use podwire_api::{Backend, Batch, Client, Failure};
use podwire_clickhouse::Archive;
use podwire_model::{
    Answer, Findings, Gap, Lookups, Query, Question, Record, Scope, SourceStatus, Status, Totals, Window,
};
use tokio::runtime::Handle;
use tokio::sync::broadcast;

use crate::{Cluster, Credential, Hub, Right, Roster, Timing, User};

const ONLY_THE_PAST: &str = "ClickHouse holds only the past: give --at, or leave out --clickhouse";
/// How often a total that is under way looks whether its client has left.
const PULSE: Duration = Duration::from_millis(200);

/// A client whose answers come from `archive` alone.
pub fn ask_directly(archive: Archive) -> Client {
    let (name, archive) = (archive.name(), Arc::new(archive));
    let timing = Timing { node_timeout: Duration::ZERO, ..Timing::default() };
    let hub = Hub::new(Arc::new(NoCluster), timing, Some(archive.clone()));
    Client::in_process(name, Arc::new(Direct { hub, archive, doubt: Mutex::default() }))
}

struct Direct {
    hub: Hub<NoCluster>,
    archive: Arc<Archive>,
    /// Of the latest totals. The API asks for the gaps again after those.
    doubt: Mutex<Option<Gap>>,
}

impl Backend for Direct {
    async fn status(&self) -> Result<Status, Failure> {
        Err(Failure::new("only an agent or a hub has a status"))
    }

    async fn whois(&self, question: Question, _: Scope) -> Result<Answer, Failure> {
        let answer = self.hub.archived_whois(question).await.ok_or_else(|| Failure::new(ONLY_THE_PAST))?;
        answer.map_err(Failure::new)
    }

    async fn token(&self, _: String, _: Scope) -> Result<Answer, Failure> {
        Err(Failure::new(
            "the key to ident's tokens stays on its node: ask its agent or a hub, not ClickHouse",
        ))
    }

    fn coverage(&self, window: Window) -> Result<(Window, Vec<Gap>), Failure> {
        let mut coverage = Handle::current()
            .block_on(self.hub.archived_coverage(&self.archive, window, &Scope::EVERYTHING))
            .map_err(Failure::new)?;
        coverage.gaps.extend(self.doubt.lock().take());
        Ok((coverage.window, coverage.gaps))
    }

    fn flows(
        &self,
        query: &Query,
        each: &mut dyn FnMut(Option<&Record>) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        let runtime = Handle::current();
        let mut listing = runtime.block_on(self.archive.flows(query)).map_err(Failure::new)?;
        while let Some(record) = runtime.block_on(listing.next()).map_err(Failure::new)?
            && each(Some(&record)).is_continue()
        {}
        Ok(())
    }

    fn totals(
        &self,
        query: &Query,
        keep_going: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<Totals, Failure> {
        let mut asked = std::pin::pin!(self.archive.totals(query));
        while keep_going().is_continue() {
            if let Ok(found) =
                Handle::current().block_on(async { tokio::time::timeout(PULSE, &mut asked).await })
            {
                let (totals, doubt) = found.map_err(Failure::new)?;
                *self.doubt.lock() = doubt;
                return Ok(totals);
            }
        }
        Err(Failure::new("the query was abandoned"))
    }

    fn follow(&self) -> broadcast::Receiver<Arc<Batch>> {
        broadcast::Sender::new(1).subscribe()
    }
}

/// Knows no names and no nodes. Its one user is the command itself, so it must never be behind a port.
pub(crate) struct NoCluster;

impl User for NoCluster {
    fn name(&self) -> &str {
        ""
    }

    fn node(&self) -> Option<&str> {
        None
    }
}

impl Cluster for NoCluster {
    type User = Self;

    fn look_up(&self, _: &str, _: &Lookups) -> Findings {
        Findings::default()
    }

    fn roster(&self, _: Window) -> Option<Roster> {
        None
    }

    fn namespaces(&self, _: usize) -> Result<Vec<String>, Refused> {
        Ok(Vec::new())
    }

    fn sources(&self) -> Vec<SourceStatus> {
        Vec::new()
    }

    async fn authenticate(&self, _: &Credential) -> Result<Self, Refused> {
        Ok(Self)
    }

    async fn allows(&self, _: &Self, _: Right<'_>) -> Result<bool, Refused> {
        Ok(true)
    }
}
