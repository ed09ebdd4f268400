//! Sources of pods, and the loop that decides when to ask one.

use std::sync::Arc;
use std::time::Duration;

use podwire_http::Backoff;
use podwire_model::SourceStatus;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::shared::{Progress, Shared, now};
use crate::{Error, Listing, Pod};

const PERIOD: Duration = Duration::from_secs(2);
/// From the end of one listing to the start of the next, so that a slow source gets its rest too.
const MIN_PAUSE: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// For a whole listing. A source's own calls have shorter deadlines, and better messages.
const DEADLINE: Duration = Duration::from_secs(10);

/// Something that knows the node's pods.
pub trait Source: Send + 'static {
    /// Its name in `podwire status`.
    fn name(&self) -> &'static str;

    /// What it reads from, as the subject of a sentence: "the runtime at /run/crio/crio.sock".
    fn origin(&self) -> String;

    /// Every pod, as of some time during the call. The future may be dropped at any point.
    fn list(&mut self) -> impl Future<Output = Result<Report, Error>> + Send;
}

/// What a [`Source`] found.
#[derive(Clone, Debug)]
pub struct Report {
    pub pods: Vec<Pod>,
    pub status: SourceStatus,
}

/// The source of a node whose runtime is not to be asked.
pub struct NoRuntime;

impl Source for NoRuntime {
    fn name(&self) -> &'static str {
        "cri"
    }

    fn origin(&self) -> String {
        "no runtime".to_owned()
    }

    async fn list(&mut self) -> Result<Report, Error> {
        Err(Error::absent(
            "the runtime is switched off, so owners come from cgroup paths alone",
            "leave out `--cri none`",
        ))
    }
}

/// Lists periodically, on request, and whenever a pod's cgroup comes or goes.
pub(crate) async fn run(mut source: impl Source, shared: Arc<Shared>) {
    let mut interval = PERIOD;
    // Jitter takes off at most half, which leaves the least pause.
    let mut backoff = Backoff::new(MIN_PAUSE * 2, MAX_BACKOFF);
    loop {
        if attempt(&mut source, &shared).await.is_err() {
            sleep(backoff.pause()).await;
            continue;
        }
        backoff.reset();
        let due = Instant::now() + interval;
        sleep(MIN_PAUSE).await;
        interval = tokio::select! {
            biased;
            // The runtime lists a sandbox some time after making its cgroup, so look again soon.
            () = shared.pod_cgroups_changed.notified() => MIN_PAUSE,
            () = shared.listing_wanted.notified() => (interval * 2).min(PERIOD),
            () = sleep_until(due) => (interval * 2).min(PERIOD),
        };
    }
}

/// Finding that there is no source is no failure: the directory is as fresh as it can be.
async fn attempt(source: &mut impl Source, shared: &Shared) -> Result<(), Error> {
    let (started, began) = (std::time::Instant::now(), now());
    let listed = timeout(DEADLINE, source.list()).await;
    let listed = listed.unwrap_or_else(|_| Err(Error::late(&source.origin(), DEADLINE)));
    let error = shared.update(|directory, ended| match listed {
        Ok(Report { pods, status }) => {
            directory.listed(&Listing { began: began.min(ended), ended, pods });
            directory.set_runtime_status(status);
            None
        }
        Err(error) => {
            directory.set_runtime_status(error.status(source.name()));
            if error.is_absent() {
                directory.no_runtime();
            } else {
                directory.listing_failed();
            }
            directory.runtime_is_down().then_some(error)
        }
    });
    let progress = Progress { origin: source.origin(), began: Some(started), error: error.clone() };
    match (shared.listings.send_replace(progress).error, &error) {
        (None, Some(error)) => tracing::warn!(source = source.name(), %error, "cannot list pods"),
        (Some(_), None) => tracing::info!(source = source.name(), "listing pods again"),
        _ => {}
    }
    error.map_or(Ok(()), Err)
}
