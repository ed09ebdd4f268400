//! A directory that many threads read while its sources keep it fresh.

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::RwLock;
use podwire_model::Timestamp;
use tokio::sync::{Notify, watch};

use crate::cgroup::Waker;
use crate::{Directory, Error};

/// How far one source has got.
#[derive(Clone, Debug, Default)]
pub(crate) struct Progress {
    /// What it reads from, for messages.
    pub(crate) origin: String,
    /// When its latest finished attempt began.
    pub(crate) began: Option<Instant>,
    /// Why that attempt failed.
    pub(crate) error: Option<Error>,
}

#[derive(Default)]
pub(crate) struct Shared {
    directory: RwLock<Directory>,
    pub(crate) listing_wanted: Notify,
    pub(crate) pod_cgroups_changed: Notify,
    pub(crate) listings: watch::Sender<Progress>,
    pub(crate) scans: watch::Sender<Progress>,
    pub(crate) workloads_wanted: watch::Sender<()>,
    /// By [`crate::Engine`].
    pub(crate) engines: [watch::Sender<Progress>; 4],
    /// Wakes the cgroup watcher, where there is one.
    pub(crate) waker: std::sync::OnceLock<Waker>,
}

impl Shared {
    pub(crate) fn read(&self) -> impl Deref<Target = Directory> {
        self.directory.read()
    }

    /// The clock is read under the lock, so that only a real step makes it run backwards.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut Directory, Timestamp) -> T) -> T {
        let mut directory = self.directory.write();
        let now = now();
        directory.tick(now);
        change(&mut directory, now)
    }
}

pub(crate) fn now() -> Timestamp {
    SystemTime::now().into()
}

/// A handle on the node's [`Directory`].
#[derive(Clone)]
pub struct SharedDirectory(pub(crate) Arc<Shared>);

impl SharedDirectory {
    /// Sources wait while the guard lives: do not keep it over an `await`, or take a second.
    pub fn read(&self) -> impl Deref<Target = Directory> {
        self.0.read()
    }

    /// Asks for a listing of pods, and for a scan of the cgroups if a question waits for one.
    /// Never blocks, and may be called with a guard held. Requests share refreshes.
    pub fn request_refresh(&self) {
        self.0.listing_wanted.notify_one();
        self.0.workloads_wanted.send_replace(());
        if let Some(waker) = self.0.waker.get() {
            waker.wake();
        }
    }

    /// Waits for a refresh that begins after this call. Fails at once while the runtime is failing.
    pub async fn refreshed(&self, deadline: Duration) -> Result<(), Error> {
        let asked = Instant::now();
        self.request_refresh();
        let listed = wait(&self.0.listings, asked, deadline);
        let scanned = async {
            if self.0.waker.get().is_some() { wait(&self.0.scans, asked, deadline).await } else { Ok(()) }
        };
        // An engine that fails leaves its own workloads pending, and nothing else.
        let engines = async {
            for engine in self.0.engines.iter().filter(|engine| engine.borrow().began.is_some()) {
                let _ = wait(engine, asked, deadline.saturating_sub(asked.elapsed())).await;
            }
            Ok(())
        };
        tokio::try_join!(listed, scanned, engines).map(drop)
    }
}

async fn wait(source: &watch::Sender<Progress>, asked: Instant, deadline: Duration) -> Result<(), Error> {
    let mut progress = source.subscribe();
    let finished = async {
        let latest = progress.wait_for(|latest| latest.error.is_some() || latest.began >= Some(asked)).await;
        latest.ok().and_then(|latest| latest.error.clone())
    };
    match tokio::time::timeout(deadline, finished).await {
        Ok(error) => error.map_or(Ok(()), Err),
        Err(_) => Err(Error::late(&source.borrow().origin, deadline)),
    }
}
