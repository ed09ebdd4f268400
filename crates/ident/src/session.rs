//! One client's queries.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use podwire_model::Record;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::limits::{Budget, Pacer, SlotId, Slots};
use crate::lines::Lines;
use crate::policy::{Decision, Policy};
use crate::protocol::{Ports, Query, Reply};
use crate::{DEADLINE, Found, Owners, StatusHandle, forward};

/// A line a second, in bursts of up to a minute's worth.
const LOG_LINE: Duration = Duration::from_secs(1);
const LOG_BURST: Duration = Duration::from_secs(60);
/// Within [`DEADLINE`], so that a silent pod is logged as one.
const FORWARD_DEADLINE: Duration = Duration::from_secs(2);

/// What all sessions have in common.
pub(crate) struct Shared {
    pub(crate) policy: Policy,
    pub(crate) timeout: Duration,
    /// Dropping a slot's sender ends its session.
    pub(crate) slots: Mutex<Slots<oneshot::Sender<Infallible>>>,
    pub(crate) pacer: Mutex<Pacer>,
    pub(crate) log: Mutex<Log>,
    pub(crate) status: StatusHandle,
    pub(crate) started: Instant,
}

/// Keeps clients from filling the node's log.
#[derive(Default)]
pub(crate) struct Log {
    budget: Budget,
    skipped: u64,
}

impl Log {
    /// If a line may be written: how many were not, since the last.
    fn permit(&mut self, now: Duration) -> Option<u64> {
        if self.budget.debt(now) >= LOG_BURST {
            self.skipped += 1;
            return None;
        }
        self.budget.spend(LOG_LINE, now);
        Some(std::mem::take(&mut self.skipped))
    }
}

pub(crate) struct Session {
    pub(crate) shared: Arc<Shared>,
    pub(crate) slot: SlotId,
    /// The address that the client dialled.
    pub(crate) ours: IpAddr,
    pub(crate) theirs: IpAddr,
}

impl Session {
    pub(crate) async fn run(
        self,
        stream: TcpStream,
        evicted: oneshot::Receiver<Infallible>,
        owners: Arc<impl Owners>,
    ) {
        tokio::select! {
            // The conversation goes first, so that a reply that is ready is sent.
            biased;
            _ = self.converse(stream, &*owners) => {}
            _ = evicted => {}
        }
    }

    /// Ends when the client leaves, stalls or sends something that is no query.
    async fn converse(&self, mut stream: TcpStream, owners: &impl Owners) -> Option<Infallible> {
        let (reader, mut writer) = stream.split();
        let mut lines = Lines::new(reader);
        loop {
            let query = Query::parse(&timeout(self.shared.timeout, lines.next()).await.ok()??)?;
            self.set_idle(false)?;
            let reply = timeout(DEADLINE, self.answer(query, owners)).await.unwrap_or(Reply::UnknownError);
            self.shared.status.count(&reply);
            let line = query.answer(&reply);
            // From here on only the client can hold things up.
            self.set_idle(true)?;
            timeout(self.shared.timeout, writer.write_all(line.as_bytes())).await.ok()?.ok()?;
        }
    }

    fn set_idle(&self, is_idle: bool) -> Option<()> {
        self.shared.slots.lock().set_idle(self.slot, is_idle).then_some(())
    }

    async fn answer(&self, query: Query, owners: &impl Owners) -> Reply {
        let wait = self.shared.pacer.lock().begin(self.theirs.into(), self.shared.started.elapsed());
        if !wait.is_zero() {
            self.shared.status.update(|counters| counters.slowed += 1);
            sleep(wait).await;
        }
        let Query::About(ports) = query else { return Reply::InvalidPort };
        let record =
            match owners.find((self.ours, ports.ours).into(), (self.theirs, ports.theirs).into()).await {
                Found::Owner(record) => record,
                Found::Nobody => return Reply::NoUser,
                Found::Unsure => return Reply::UnknownError,
            };
        self.shared.pacer.lock().hit(self.theirs.into());
        let reply = match self.shared.policy.decide(&record) {
            Decision::Say(reply) => reply,
            Decision::Ask(pod, ports) => self.forward(pod, ports).await,
        };
        self.log(ports, &record, &reply);
        reply
    }

    async fn forward(&self, pod: SocketAddr, ports: Ports) -> Reply {
        let asked = timeout(FORWARD_DEADLINE, forward::ask(pod, ports)).await;
        let late = |_| Err(format!("did not answer within {FORWARD_DEADLINE:?}"));
        asked.unwrap_or_else(late).unwrap_or_else(|problem| {
            if let Some(skipped) = self.permit_line() {
                tracing::warn!(skipped, "ident: the pod at {pod} {problem}; check the rule's forward-port");
            }
            Reply::UnknownError
        })
    }

    fn log(&self, ports: Ports, record: &Record, reply: &Reply) {
        let Some(skipped) = self.permit_line() else { return };
        let owner = &record.owner.identity;
        // A text field is written quoted, with its control characters escaped.
        tracing::info!(
            asker = %SocketAddr::new(self.theirs, ports.theirs),
            about = %SocketAddr::new(self.ours, ports.ours),
            kind = %owner.kind,
            namespace = owner.namespace.as_deref(),
            name = owner.name.as_deref(),
            skipped,
            "ident: {reply}"
        );
    }

    /// If a line may be logged: how many were skipped before it, if any.
    fn permit_line(&self) -> Option<Option<u64>> {
        let skipped = self.shared.log.lock().permit(self.shared.started.elapsed())?;
        Some((skipped > 0).then_some(skipped))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.shared.slots.lock().release(self.slot);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_keeps_to_its_rate_and_says_what_it_skipped() {
        let mut log = Log::default();
        assert_eq!((0..1000).filter_map(|_| log.permit(Duration::ZERO)).count(), 60);
        assert_eq!([log.permit(LOG_LINE), log.permit(LOG_LINE)], [Some(940), None]);
    }
}
