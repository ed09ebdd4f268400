//! Keeps the directory's workloads outside Kubernetes fresh, with a task for each engine.

mod docker;
mod folder;
mod http;
mod nomad;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use podwire_model::SourceStatus;
use tokio::task::JoinSet;
use tokio::time::sleep;

use self::docker::Docker;
use self::folder::Folder;
pub use self::nomad::NomadApi;
use crate::shared::{Progress, Shared, now};
use crate::{Engine, Error, Workload};

const PERIOD: Duration = Duration::from_secs(2);
/// Between two questions to an engine, and so how late a new container's name can be.
const MIN_PAUSE: Duration = Duration::from_millis(200);
/// Between two listings that repeat what is known.
const REST: Duration = Duration::from_millis(20);
/// With no container coming or going, an engine is asked only for renames and added networks.
const REVISIT: Duration = Duration::from_secs(15);

/// The journals of `podwire net`, which a crate above this one reads.
pub struct Attachments {
    /// Changes whenever `list` has something else to say.
    pub folder: PathBuf,
    pub list: Arc<dyn Fn() -> Result<Vec<Workload>, Error> + Send + Sync>,
}

/// An engine's API.
trait Api: Send + 'static {
    fn origin(&self) -> String;

    /// Updates `known`, at least for the IDs in `wanted`.
    fn ask(
        &mut self,
        wanted: &[String],
        known: &mut Vec<Workload>,
    ) -> impl Future<Output = Result<(), Error>> + Send;
}

pub(crate) fn spawn(
    tasks: &mut JoinSet<()>,
    shared: &Arc<Shared>,
    attachments: Attachments,
    nomad: Option<NomadApi>,
) {
    let engines = Engine::ALL.into_iter().filter(|engine| *engine != Engine::Nomad || nomad.is_some());
    // From now on an answer waits for them.
    shared.update(|directory, now| {
        engines.for_each(|engine| directory.workloads_listed(engine, (now, now), &[], None))
    });
    tasks.spawn(follow_attachments(attachments, shared.clone()));
    tasks.spawn(follow(Engine::Docker, Docker::itself(), shared.clone()));
    tasks.spawn(follow(Engine::Podman, Docker::podman(), shared.clone()));
    if let Some(api) = nomad {
        tasks.spawn(follow(Engine::Nomad, nomad::Nomad::new(api), shared.clone()));
        tasks.spawn(nomad::follow_namespaces(shared.clone()));
    }
}

/// An engine is asked only while the node has workloads of it, so one that starts on demand can stay stopped.
async fn follow(engine: Engine, mut api: impl Api, shared: Arc<Shared>) {
    let mut wake = shared.workloads_wanted.subscribe();
    let (mut known, mut asked_about, mut status) = (Vec::new(), Vec::new(), None);
    let mut asked: Option<Instant> = None;
    loop {
        wake.mark_unchanged();
        let (started, began) = (Instant::now(), now());
        let (wanted, has_newcomers) = {
            let directory = shared.read();
            (directory.wanted_from(engine), directory.has_newcomers(engine, began))
        };
        let is_failing = status.as_ref().is_some_and(|status: &SourceStatus| status.fix.is_some());
        let interval = if is_failing { PERIOD } else { REVISIT };
        let is_due = wanted != asked_about
            || has_newcomers && !is_failing
            || asked.is_none_or(|asked| asked.elapsed() >= interval);
        if wanted.is_empty() {
            (known, status) = (Vec::new(), None);
        } else if is_due {
            status = Some(match api.ask(&wanted, &mut known).await {
                Ok(()) => SourceStatus::ok(engine.name(), api.origin()),
                Err(error) => SourceStatus::degraded(
                    engine.name(),
                    format!("{}, so new workloads have only their IDs", error.problem()),
                    error.fix(),
                ),
            });
            asked = Some(Instant::now());
        }
        publish(&shared, engine, (started, began), &known, status.clone());
        asked_about = wanted;
        sleep(if asked >= Some(started) { MIN_PAUSE } else { REST }).await;
        if !has_newcomers {
            let _ = tokio::time::timeout(PERIOD, wake.changed()).await;
        }
    }
}

async fn follow_attachments(Attachments { folder, list }: Attachments, shared: Arc<Shared>) {
    let (mut wake, mut watch) = (shared.workloads_wanted.subscribe(), Folder::watch(folder.clone()));
    let (mut known, mut status) = (Vec::new(), None);
    let name = Engine::Attachments.name();
    loop {
        wake.mark_unchanged();
        let (started, began) = (Instant::now(), now());
        if watch.take_change() || status.as_ref().is_some_and(|status: &SourceStatus| status.fix.is_some()) {
            let list = list.clone();
            let listed = tokio::task::spawn_blocking(move || list()).await;
            (known, status) = match listed
                .unwrap_or_else(|cause| Err(Error::new(cause.to_string(), "restart the agent")))
            {
                Ok(_) if !folder.exists() => (Vec::new(), None),
                Ok(found) => (found, Some(SourceStatus::ok(name, folder.display().to_string()))),
                Err(error) => (Vec::new(), Some(SourceStatus::degraded(name, error.problem(), error.fix()))),
            };
        }
        publish(&shared, Engine::Attachments, (started, began), &known, status.clone());
        // Short, since a `net run` may last only milliseconds, and its journal no longer.
        sleep(started.elapsed()).await;
        let woken = async {
            sleep(REST).await;
            let _ = tokio::time::timeout(PERIOD, wake.changed()).await;
        };
        tokio::select! {
            () = watch.changed() => {}
            () = woken => {}
        }
    }
}

fn publish(
    shared: &Shared,
    engine: Engine,
    (started, began): (Instant, podwire_model::Timestamp),
    workloads: &[Workload],
    status: Option<SourceStatus>,
) {
    // Nobody waits for one that has no part here, or that fails.
    let is_awaited = status.as_ref().is_some_and(|status| status.fix.is_none());
    let error = (!is_awaited).then(|| Error::absent(engine.name(), ""));
    shared.update(|directory, ended| {
        directory.workloads_listed(engine, (began.min(ended), ended), workloads, status)
    });
    shared.engines[engine as usize].send_replace(Progress {
        origin: engine.name().to_owned(),
        began: Some(started),
        error,
    });
}
