//! The watched cluster, as its users see it.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use parking_lot::{Mutex, RwLock};
use podwire_model::{Findings, Kind, Lookups, NamedRange, Ranges, Selector, SourceStatus, Timestamp, Window};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::api::{Api, Error};
use crate::objects::{
    EndpointSlice, Job, Meta, Namespace, Node, Object, Pod, ReplicaSet, Service, ServiceCidr,
};
use crate::state::{ClusterState, Key, Nodes, Relist};
use crate::watch::{Part, Store};
use crate::{fetch, watch};

const SOURCE: &str = "kubernetes";
const TIDY_EVERY: Duration = Duration::from_secs(10);

/// How much of a cluster is watched.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    Cluster,
    /// One node and its pods.
    Node(String),
}

/// Who holds and held each address in a cluster.
#[derive(Clone)]
pub struct Cluster(pub(crate) Arc<Shared>);

/// The tasks that keep a [`Cluster`] current. They stop when this is dropped.
#[must_use = "the watches stop when this is dropped"]
pub struct Watchers {
    _tasks: JoinSet<()>,
}

pub(crate) struct Shared {
    pub state: RwLock<ClusterState>,
    /// Told of every change to the state.
    pub changed: Notify,
    scope: Scope,
    /// The latest failure for each resource that is failing.
    problems: Mutex<BTreeMap<&'static str, Error>>,
    failed_requests: AtomicU64,
    unknown_answers: AtomicU64,
}

impl Cluster {
    /// Returns at once. Must be called within a Tokio runtime.
    pub fn watch(api: Api, scope: Scope, ranges: Vec<NamedRange>) -> (Self, Watchers) {
        Self::watch_for_hub(api, scope, ranges, Vec::new())
    }

    /// The same, where only the nodes that match one of `agent_nodes` can have an agent.
    pub fn watch_for_hub(
        api: Api,
        scope: Scope,
        ranges: Vec<NamedRange>,
        agent_nodes: Vec<Selector>,
    ) -> (Self, Watchers) {
        let mut state = ClusterState::new(scope == Scope::Cluster, Ranges::new(ranges));
        state.agent_nodes = agent_nodes;
        let shared = Arc::new(Shared {
            state: RwLock::new(state),
            changed: Notify::new(),
            scope: scope.clone(),
            problems: Mutex::default(),
            failed_requests: AtomicU64::new(0),
            unknown_answers: AtomicU64::new(0),
        });
        let mut tasks = JoinSet::new();
        macro_rules! follow {
            ($part:expr => $($object:ty),+) => {
                $(tasks.spawn(follow::<$object>(api.clone(), shared.clone(), $part));)+
            };
        }
        match scope {
            Scope::Cluster => {
                follow!(Part::All => Pod, Node, Namespace, ReplicaSet, Job, Service, EndpointSlice, ServiceCidr);
            }
            Scope::Node(name) => {
                follow!(Part::PodsOf(name.clone()) => Pod);
                follow!(Part::Named(name.clone()) => Node);
                tasks.spawn(fetch::keep_fetching(api, shared.clone()));
            }
        }
        let tidied = shared.clone();
        tasks.spawn(async move {
            loop {
                tokio::time::sleep(TIDY_EVERY).await;
                tidied.state.write().tidy(now());
            }
        });
        (Self(shared), Watchers { _tasks: tasks })
    }

    /// Never waits on the API server. `asker` is the node that asks: `pods` gives only its own.
    ///
    /// No answer is final until two seconds after the time that it is about.
    pub fn look_up(&self, asker: &str, lookups: &Lookups) -> Findings {
        let findings = self.0.state.read().look_up(asker, lookups, now());
        let unknown = findings.far_ends.iter().filter(|found| found.peer.identity.kind == Kind::Unknown);
        self.0.unknown_answers.fetch_add(unknown.count() as u64, Ordering::Relaxed);
        findings
    }

    /// One node's state watches no namespaces, so it takes their labels from what a hub has said of its pods.
    pub fn take_namespaces(&self, from_hub: &Findings) {
        for pod in from_hub.pods.iter().flatten() {
            self.0.state.write().take_namespace_of(pod, now());
        }
    }

    /// Healthy once everything has been listed, and for as long as no request fails.
    pub fn status(&self) -> SourceStatus {
        let (counts, awaited, has_pods) = {
            let state = self.0.state.read();
            (state.counts(), state.awaited(), state.pods.coverage.known_since().is_some())
        };
        let watched = match &self.0.scope {
            Scope::Cluster => "the cluster".to_owned(),
            Scope::Node(name) => format!("node {name}"),
        };
        let detail = format!(
            "watching {watched}: {counts}; {} requests failed, {} look-ups found no name",
            self.0.failed_requests.load(Ordering::Relaxed),
            self.0.unknown_answers.load(Ordering::Relaxed),
        );
        let problems = self.0.problems.lock();
        let (trouble, fix) = if let Some(first) = problems.values().next() {
            let mut fixes: Vec<String> = problems.values().map(Error::fix).collect();
            fixes.sort();
            fixes.dedup();
            let others: Vec<&str> = problems.keys().skip(1).copied().collect();
            let others =
                if others.is_empty() { String::new() } else { format!(" (also {})", others.join(", ")) };
            (format!("{first}{others}"), fixes.join("; "))
        } else if !awaited.is_empty() {
            (
                format!("still listing {}", awaited.join(", ")),
                "wait, or check the API server's load".to_owned(),
            )
        } else {
            return SourceStatus::ok(SOURCE, detail);
        };
        let status = if has_pods { SourceStatus::degraded } else { SourceStatus::unavailable };
        status(SOURCE, format!("{trouble}; {detail}"), fix)
    }

    /// Up to `most` of those that exist now. `None` until they have been listed.
    pub fn namespaces(&self, most: usize) -> Option<Vec<String>> {
        let state = self.0.state.read();
        let present = state.namespaces.all().filter(|fact| fact.until == Timestamp::MAX).take(most);
        state.namespaces.coverage.known_since().map(|_| present.map(|it| it.value.name.to_string()).collect())
    }

    /// Of the one that has the name now.
    pub fn namespace_created(&self, name: &str) -> Option<Timestamp> {
        let state = self.0.state.read();
        state.namespaces.find(Key::Name(name)).iter().find(|fact| fact.until == Timestamp::MAX)?.value.created
    }

    /// Every node that existed at some time in the window.
    pub fn nodes(&self, window: Window) -> Nodes {
        self.0.state.read().nodes_during(window)
    }
}

impl Shared {
    pub(crate) fn failed(&self, resource: &'static str, error: Error) {
        self.failed_requests.fetch_add(1, Ordering::Relaxed);
        if self.problems.lock().insert(resource, error.clone()).is_none() {
            tracing::warn!(%error, fix = error.fix(), "Kubernetes is not answering");
        }
    }

    pub(crate) fn recovered(&self, resource: &'static str) {
        if self.problems.lock().remove(resource).is_some() {
            tracing::info!(resource, "Kubernetes is answering again");
        }
    }
}

pub(crate) fn now() -> Timestamp {
    SystemTime::now().into()
}

/// The part of the state that holds one resource.
struct Watched<O>(Arc<Shared>, PhantomData<fn() -> O>);

async fn follow<O: Object>(api: Api, shared: Arc<Shared>, part: Part) {
    watch::follow(api, Watched::<O>(shared, PhantomData), part).await;
}

impl<O: Object> Store for Watched<O> {
    type Item = O;
    type Staged = Relist<O::Fact>;
    const RESOURCE: &str = O::RESOURCE;
    const GROUP_PATH: &str = O::GROUP_PATH;
    const OPTIONAL: bool = O::OPTIONAL;
    const ACCEPT: &str = O::ACCEPT;
    const ACCEPT_LIST: &str = O::ACCEPT_LIST;

    fn meta(item: &O) -> &Meta {
        item.meta()
    }

    fn stage(&self, staged: &mut Self::Staged, items: Vec<O>, taken: Timestamp) {
        let mut state = self.0.state.write();
        items.into_iter().for_each(|object| state.stage(staged, object, taken));
    }

    fn swap_in(&self, staged: Self::Staged, taken: Timestamp) {
        let mut state = self.0.state.write();
        O::table(&mut state).0.swap_in(staged, taken);
        state.tidy(now());
        self.0.changed.notify_one();
    }

    fn apply(&self, item: O, is_deleted: bool) {
        self.0.state.write().apply(item, is_deleted, now());
        self.0.changed.notify_one();
    }

    fn failed(&self, error: Error) {
        self.0.failed(O::RESOURCE, error);
    }

    fn recovered(&self) {
        self.0.recovered(O::RESOURCE);
    }

    fn resumed(&self, at: Timestamp) {
        O::table(&mut self.0.state.write()).0.coverage.resumed(at);
    }

    fn broke(&self, at: Timestamp) {
        O::table(&mut self.0.state.write()).0.coverage.broke(at);
    }
}
