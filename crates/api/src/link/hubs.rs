//! An agent's hubs, as something to ask.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use podwire_model::{Findings, Lookups, SourceStatus};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};

use super::accept::Ask;
use super::{Links, Reply};
use crate::server::body;
use crate::{Credentials, Error, HubUrl};

const NAME: &str = "hub";
/// For a batch, shared out among the hubs that are left to try.
const DEADLINE: Duration = Duration::from_secs(4);
/// A hub is asked last for this long after it has failed, or after it was linked: it may have just started,
/// and then knows less of the past than the others.
const DISFAVOUR: Duration = Duration::from_secs(30);
const QUEUED_BATCHES: usize = 16;
const DIALLING: &str = "dialling";

/// The addresses of a name, or why it has none.
type Slots = Result<Vec<Arc<Slot>>, String>;

/// Clones share their links.
#[derive(Clone, Debug)]
pub struct Hubs {
    names: Arc<Mutex<HashMap<HubUrl, Slots>>>,
    is_failing: Arc<AtomicBool>,
}

impl Hubs {
    /// The most far ends, and the most pods, in one batch.
    pub const MAX_BATCH: usize = 4096;

    /// Checks the credentials, and returns at once. Needs no runtime.
    pub fn dial(urls: &[HubUrl], node: &str, credentials: Credentials) -> Result<(Self, Links), Error> {
        credentials.load()?;
        let names: HashMap<_, _> = urls.iter().map(|url| (url.clone(), Err(DIALLING.to_owned()))).collect();
        let urls = names.keys().cloned().collect();
        let hubs = Self { names: Arc::new(Mutex::new(names)), is_failing: Arc::default() };
        Ok((hubs.clone(), Links { hubs, urls, node: node.to_owned(), credentials }))
    }

    /// Asks one hub after another for up to 4 s. Fails at once while there is no link.
    pub async fn look_up(&self, lookups: &Lookups) -> Result<Findings, Error> {
        if lookups.far_ends.len().max(lookups.pods.len()) > Self::MAX_BATCH {
            return Err(Error::Hub(format!("a batch holds at most {} look-ups", Self::MAX_BATCH)));
        }
        let mut slots: Vec<_> = self.names.lock().values().flatten().flatten().cloned().collect();
        slots.retain(|slot| slot.is_up());
        fastrand::shuffle(&mut slots);
        slots.sort_by_cached_key(|slot| slot.doubted.lock().filter(|when| when.elapsed() < DISFAVOUR));
        let (line, deadline) =
            (Bytes::from(body::line(&Ask::LookUp(lookups.clone()))), Instant::now() + DEADLINE);
        let mut error = "no hub is linked".to_owned();
        for (tried, slot) in slots.iter().enumerate() {
            let share = deadline.duration_since(Instant::now()).div_f64((slots.len() - tried) as f64);
            let cause = match timeout(share, slot.ask(line.clone())).await {
                Ok(Ok(found))
                    if (found.far_ends.len(), found.pods.len())
                        == (lookups.far_ends.len(), lookups.pods.len()) =>
                {
                    self.is_failing.store(false, Relaxed);
                    return Ok(found);
                }
                Ok(Ok(_)) => "its reply does not fit the batch".to_owned(),
                Ok(Err(cause)) => cause,
                Err(_) => "it is too slow".to_owned(),
            };
            *slot.doubted.lock() = Some(Instant::now());
            error = format!("the hub at {} gave no names: {cause}", slot.address);
        }
        self.is_failing.store(!slots.is_empty(), Relaxed);
        Err(Error::Hub(error))
    }

    pub fn status(&self) -> SourceStatus {
        let (mut linked, mut problems) = (Vec::new(), Vec::new());
        for (url, slots) in self.names.lock().iter() {
            let Ok(slots) = slots.as_ref().inspect_err(|cause| problems.push(format!("{url}: {cause}")))
            else {
                continue;
            };
            linked.extend(slots.iter().filter(|slot| slot.is_up()).map(|slot| slot.address.to_string()));
            // A name's two families lead to the same replicas, so one whole family is enough.
            let is_whole = |is_ipv4| {
                let mut family = slots.iter().filter(|slot| slot.address.is_ipv4() == is_ipv4).peekable();
                family.peek().is_some() && family.all(|slot| slot.is_up())
            };
            if !is_whole(true) && !is_whole(false) {
                let down = slots.iter().filter(|slot| !slot.is_up());
                problems.extend(down.map(|slot| format!("{url} at {}: {}", slot.address, slot.cause.lock())));
            }
        }
        if self.is_failing.load(Relaxed) && !linked.is_empty() {
            problems.push("the last look-up had no answer".to_owned());
        }
        linked.sort_unstable();
        problems.sort_unstable();
        let (linked, problems) = (linked.join(", "), problems.join("; "));
        let fix = "see that the hub runs, and check --hub and its credentials";
        match (linked.is_empty(), problems.is_empty()) {
            (true, _) => SourceStatus::unavailable(
                NAME,
                format!("no link, so remote peers lack names: {problems}"),
                fix,
            ),
            (false, true) => SourceStatus::ok(NAME, format!("linked to {linked}")),
            (false, false) => SourceStatus::degraded(NAME, format!("linked to {linked}; {problems}"), fix),
        }
    }

    pub(super) fn set_slots(&self, url: &HubUrl, slots: Slots) {
        self.names.lock().insert(url.clone(), slots);
    }
}

/// One address of a hub, with or without a link.
#[derive(Debug)]
pub(super) struct Slot {
    pub(super) address: SocketAddr,
    jobs: Mutex<Option<mpsc::Sender<Job>>>,
    /// Why it has no link.
    cause: Mutex<String>,
    doubted: Mutex<Option<Instant>>,
}

pub(super) struct Job {
    pub(super) line: Bytes,
    pub(super) reply: oneshot::Sender<Reply>,
}

impl Slot {
    pub(super) fn new(address: SocketAddr) -> Self {
        Self { address, jobs: None.into(), cause: DIALLING.to_owned().into(), doubted: None.into() }
    }

    pub(super) fn is_up(&self) -> bool {
        self.jobs.lock().as_ref().is_some_and(|jobs| !jobs.is_closed())
    }

    /// Since it was last set down.
    pub(super) fn was_up(&self) -> bool {
        self.jobs.lock().is_some()
    }

    /// It is up for as long as the receiver lives.
    pub(super) fn set_up(&self) -> mpsc::Receiver<Job> {
        tracing::info!(address = %self.address, "linked to a hub");
        let (sender, receiver) = mpsc::channel(QUEUED_BATCHES);
        *self.jobs.lock() = Some(sender);
        *self.doubted.lock() = Some(Instant::now());
        receiver
    }

    /// Whether that is news.
    pub(super) fn set_down(&self, cause: &str) -> bool {
        let was_up = self.jobs.lock().take().is_some();
        std::mem::replace(&mut *self.cause.lock(), cause.to_owned()) != cause || was_up
    }

    async fn ask(&self, line: Bytes) -> Reply {
        const LOST: &str = "the link was lost";
        let (jobs, (reply, replied)) = (self.jobs.lock().clone().ok_or(LOST)?, oneshot::channel());
        jobs.send(Job { line, reply }).await.map_err(|_| LOST)?;
        replied.await.map_err(|_| LOST)?
    }
}
