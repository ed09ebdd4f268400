//! Follows a hub across lost connections. The next replica sends the last moments again, and repeats are dropped.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::StatusCode;
use podwire_model::{Gap, Timestamp};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::{Client, ClientError, Opened};
use crate::Event;

/// Enough for a hub's pod to be replaced.
const RECONNECT_TIME: Duration = Duration::from_secs(2 * 60);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);
/// What may have been on its way through the hub, from any node.
const IN_FLIGHT: Duration = Duration::from_secs(5);
/// An event that took this long to come was not waiting in a buffer.
const FRESH: Duration = Duration::from_millis(20);
const GAPS_KEPT: usize = 256;

#[derive(Debug)]
pub(super) struct Following {
    target: String,
    began: Instant,
    /// All that the hub had by then has been read.
    heard: Timestamp,
    /// The key under which the hub holds the rest of the stream.
    pub(super) paused: Option<String>,
    /// In a task, so that reading can be cancelled meanwhile.
    pub(super) reconnecting: JoinSet<Result<Opened, ClientError>>,
    /// When to tell that the hub is away, and why it is.
    pub(super) notice: Option<(Instant, String)>,
    last_seq: HashMap<Arc<str>, u64>,
    gaps: VecDeque<Gap>,
    namespaces: Option<BTreeSet<String>>,
    repeats_until: Instant,
}

impl Following {
    pub(super) fn new(target: String, began: Instant) -> Self {
        Self {
            target,
            began,
            heard: now(),
            paused: None,
            reconnecting: JoinSet::new(),
            notice: None,
            last_seq: HashMap::new(),
            gaps: VecDeque::new(),
            namespaces: None,
            repeats_until: began,
        }
    }

    /// False for a repeat. The reader `waited` for it.
    pub(super) fn takes(&mut self, event: &Event, waited: Duration) -> bool {
        if waited >= FRESH {
            self.heard = now();
        }
        match event {
            Event::Interval(interval) => {
                self.heard = self.heard.max(interval.to.min(now()));
                let last = self.last_seq.get(&interval.record.node);
                let is_new =
                    last.is_none_or(|last| *last < interval.seq) || Instant::now() >= self.repeats_until;
                if is_new {
                    self.last_seq.insert(interval.record.node.clone(), interval.seq);
                }
                is_new
            }
            Event::Gap(gap) if self.gaps.contains(gap) => false,
            Event::Gap(gap) => {
                self.gaps.truncate(GAPS_KEPT - 1);
                self.gaps.push_front(gap.clone());
                true
            }
            Event::Namespaces(names) => self.namespaces.replace(names.clone()).as_ref() != Some(names),
            _ => true,
        }
    }

    pub(super) fn gap(&self, reason: &str) -> Event {
        Event::Gap(Gap { from: self.heard, to: now(), reason: reason.to_owned() })
    }

    pub(super) fn reconnect(&mut self, client: &Client) {
        let (client, target, paused) = (client.clone(), self.target.clone(), self.paused.take());
        let (deadline, heard, began) = (Instant::now() + RECONNECT_TIME, self.heard, self.began);
        self.repeats_until = deadline + RECONNECT_TIME;
        self.reconnecting.spawn(async move {
            loop {
                // A hub that has just stopped may still take a connection.
                if paused.is_none() {
                    sleep(RECONNECT_PAUSE).await;
                }
                let ago = (now().since(heard) + IN_FLIGHT).min(began.elapsed());
                match client.clone().replaying(Some(ago)).open(&target, paused.as_deref()).await {
                    Ok(opened) => return Ok(opened),
                    // Whoever cancelled a login must not be asked again and again.
                    Err((_, error @ ClientError::Login(_))) => return Err(error),
                    Err((None | Some(StatusCode::SERVICE_UNAVAILABLE), _)) if Instant::now() < deadline => {
                        sleep(RECONNECT_PAUSE).await;
                    }
                    Err((_, error)) => return Err(error),
                }
            }
        });
    }
}

fn now() -> Timestamp {
    SystemTime::now().into()
}
