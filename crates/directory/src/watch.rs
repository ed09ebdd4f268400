//! Starts and stops what feeds a directory.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::cgroup::{self, CgroupTree};
use crate::cri::Cri;
use crate::shared::{Progress, Shared, SharedDirectory};
use crate::source::{self, Source};
use crate::state::CGROUPS;
use crate::workloads::{self, Attachments, NomadApi};
use crate::{Engine, Error};

/// A hanging runtime may delay the start no longer.
const FIRST_ATTEMPT: Duration = Duration::from_secs(2);
/// Bounds how long a step of the clock goes unnoticed.
const TICK: Duration = Duration::from_millis(500);

/// Keeps a directory fresh until it is dropped.
#[must_use = "the directory goes stale once this is dropped"]
pub struct Watchers {
    shared: Arc<Shared>,
    tasks: JoinSet<()>,
}

impl Watchers {
    /// Adds the workloads outside Kubernetes: attachments, Docker's and Podman's containers, and Nomad's
    /// allocations. Returns after a first look at the attachments.
    pub async fn watch_workloads(&mut self, attachments: Attachments, nomad: Option<NomadApi>) {
        workloads::spawn(&mut self.tasks, &self.shared, attachments, nomad);
        let mut progress = self.shared.engines[Engine::Attachments as usize].subscribe();
        let _ = timeout(FIRST_ATTEMPT, progress.wait_for(|listing| listing.began.is_some())).await;
    }
}

impl Drop for Watchers {
    fn drop(&mut self) {
        if let Some(waker) = self.shared.waker.get() {
            waker.stop();
        }
    }
}

/// Watches the cgroups, and the runtime at the socket `cri` or else at any of the usual ones.
///
/// Returns after a first look at each. What is wrong with either shows in [`crate::Directory::sources`].
pub async fn watch(tree: Result<CgroupTree, Error>, cri: Option<PathBuf>) -> (SharedDirectory, Watchers) {
    watch_source(tree, cri.map_or_else(Cri::at_usual_sockets, Cri::at)).await
}

/// Like [`watch`], with the pods from any source.
pub async fn watch_source(
    tree: Result<CgroupTree, Error>,
    source: impl Source,
) -> (SharedDirectory, Watchers) {
    let shared = Arc::new(Shared::default());
    let origin = source.origin();
    // Until the source has been asked, nothing may be settled on the ground that there is none.
    let silent = Error::late(&origin, FIRST_ATTEMPT).status(source.name());
    shared.update(|directory, _| {
        directory.listing_failed();
        directory.set_runtime_status(silent);
    });
    shared.listings.send_replace(Progress { origin, ..Progress::default() });

    if let Err(error) = tree.and_then(|tree| cgroup::spawn(tree, &shared)) {
        shared.update(|directory, _| directory.set_cgroup_status(error.status(CGROUPS)));
    }
    let mut tasks = JoinSet::new();
    tasks.spawn(source::run(source, shared.clone()));
    tasks.spawn(tick(shared.clone()));
    let watchers = Watchers { shared: shared.clone(), tasks };

    let first_look = async {
        if shared.waker.get().is_some() {
            let _ = shared.scans.subscribe().wait_for(|scan| scan.began.is_some()).await;
        }
        let _ = shared.listings.subscribe().wait_for(|listing| listing.began.is_some()).await;
    };
    let _ = timeout(FIRST_ATTEMPT, first_look).await;
    (SharedDirectory(shared), watchers)
}

async fn tick(shared: Arc<Shared>) {
    loop {
        sleep(TICK).await;
        shared.update(|_, _| ());
    }
}
