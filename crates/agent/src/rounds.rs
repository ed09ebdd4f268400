//! How other tasks ask the engine for a round, hear of it, and stop it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{JoinHandle, Thread};
use std::time::Duration;

use parking_lot::Mutex;
use podwire_api::{Feed, Replay};
use podwire_kernel::read_clock;
use tokio::sync::watch;

use crate::Error;

/// What a question needs of a round. Each includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RoundKind {
    Round,
    /// One that holds nothing back from the store, and is on disk.
    StoredRound,
}

#[derive(Default)]
pub(crate) struct Requests {
    pub next: Mutex<Option<RoundKind>>,
    pub stop: AtomicBool,
}

#[derive(Clone)]
pub(crate) struct Rounds {
    pub requests: Arc<Requests>,
    pub thread: Thread,
    /// When the latest round of each kind read the probe.
    pub finished: watch::Receiver<Duration>,
    pub stored: watch::Receiver<Duration>,
    pub followers: Weak<Feed>,
}

pub(crate) struct Running {
    pub rounds: Rounds,
    pub thread: JoinHandle<Result<(), Error>>,
}

impl Rounds {
    /// Waits for a round that begins after this call. Returns false if the engine has stopped.
    pub(crate) async fn next(&self, kind: RoundKind) -> bool {
        let mut progress = if kind == RoundKind::Round { &self.finished } else { &self.stored }.clone();
        // The engine takes the request before it reads its clock, so the round that has it begins after `asked`.
        let asked = read_clock().monotonic;
        {
            let mut next = self.requests.next.lock();
            *next = (*next).max(Some(kind));
        }
        self.thread.unpark();
        progress.wait_for(|read_at| *read_at >= asked).await.is_ok()
    }

    pub(crate) fn follow(&self, ago: Duration) -> Replay {
        // After the engine has stopped, a channel that is closed from the start.
        self.followers.upgrade().unwrap_or_default().follow(ago)
    }
}

impl Running {
    /// Returns if the thread ends without having been asked to.
    pub(crate) async fn failed(&mut self) {
        while self.rounds.finished.changed().await.is_ok() {}
    }

    /// Runs a last round, and waits until it is on disk.
    pub(crate) fn stop(self) -> Result<(), Error> {
        self.rounds.requests.stop.store(true, Ordering::Release);
        self.thread.thread().unpark();
        self.thread.join().unwrap_or(Err(Error::Crashed("engine")))
    }
}
