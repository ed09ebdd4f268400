//! Hubs and agents, each on a thread that can be frozen.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use podwire_api::serving::Refused;
use podwire_api::{Client, Credentials, HubUrl, Hubs};
use podwire_hub::{Cluster, Credential, Member, Right, Roster, Server, Timing};
use podwire_model::{
    Finding, Findings, Gap, Health, Identity, Kind, Lookups, Party, SourceStatus, Timestamp, Window,
};
use podwire_tls::Subject;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::agent::Script;
use crate::guards::Blank;
use crate::pki::Pki;

const TIMING: Timing = Timing {
    node_timeout: Duration::from_secs(5),
    recheck_interval: Duration::from_millis(200),
    warm_up: Duration::ZERO,
};

pub(crate) const N1: &[&str] = &["192.0.2.11", "10.244.1."];
pub(crate) const N2: &[&str] = &["192.0.2.12", "10.244.2."];
pub(crate) const N3: &[&str] = &["192.0.2.13", "10.244.3."];

/// Stops when it is dropped.
pub(crate) struct Actor {
    runtime: Handle,
    running: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
}

impl Drop for Actor {
    fn drop(&mut self) {
        let (stop, thread) = self.running.take().unwrap();
        drop(stop);
        let _ = thread.join();
    }
}

impl Actor {
    fn start<F: Future + Send + 'static>(prepare: impl FnOnce(oneshot::Receiver<()>) -> F) -> Self {
        let (runtime, (stopper, stop)) =
            (Builder::new_current_thread().enable_all().build().unwrap(), oneshot::channel());
        let (handle, work) = (runtime.handle().clone(), (runtime.enter(), prepare(stop)).1);
        let thread = thread::spawn(move || drop(runtime.block_on(work)));
        Self { runtime: handle, running: Some((stopper, thread)) }
    }

    /// Its sockets stay open and silent until the result is dropped.
    pub(crate) fn freeze(&self) -> mpsc::SyncSender<()> {
        let (hold, held) = mpsc::sync_channel(0);
        self.runtime.spawn(async move { while held.recv().is_ok() {} });
        hold.send(()).unwrap();
        hold
    }

    /// Its clock moves only by [`Self::pass`] until the result is dropped.
    pub(crate) async fn stop_clock(&self) -> mpsc::SyncSender<()> {
        let (hold, held) = mpsc::sync_channel::<()>(0);
        let stop = async move {
            tokio::time::pause();
            // A paused clock jumps to the next timer, unless a blocking task runs.
            tokio::task::spawn_blocking(move || held.recv());
        };
        self.runtime.spawn(stop).await.unwrap();
        hold
    }

    pub(crate) async fn pass(&self, time: Duration) {
        self.runtime.spawn(tokio::time::advance(time)).await.unwrap();
    }
}

pub(crate) struct Hub {
    pub actor: Actor,
    pub address: SocketAddr,
}

impl Hub {
    pub(crate) fn start(pki: &Pki, cluster: Arc<impl Cluster>) -> Self {
        Self::warming_up(pki, cluster, TIMING.warm_up)
    }

    pub(crate) fn warming_up(pki: &Pki, cluster: Arc<impl Cluster>, warm_up: Duration) -> Self {
        let tls = podwire_tls::server_config(&pki.path("hub.crt"), &pki.path("hub.key")).unwrap();
        let mut address = "127.0.0.1:0".parse().unwrap();
        let actor = Actor::start(|stop| {
            let server = Server::bind(address, tls).unwrap().with_site(Some(Arc::new(Blank)));
            address = server.address().unwrap();
            server.serve(cluster, Timing { warm_up, ..TIMING }, stop)
        });
        Self { actor, address }
    }

    pub(crate) fn url(&self) -> HubUrl {
        self.address.to_string().parse().unwrap()
    }

    pub(crate) fn client(&self, credentials: &Credentials) -> Client {
        Client::of_hub(self.url(), credentials).unwrap()
    }
}

pub(crate) struct Agent {
    pub actor: Actor,
    pub hubs: Hubs,
    pub script: Arc<Script>,
}

impl Agent {
    pub(crate) fn start(urls: &[HubUrl], node: &str, credentials: Credentials, script: Script) -> Self {
        let ((hubs, links), script) = (Hubs::dial(urls, node, credentials).unwrap(), Arc::new(script));
        Self { actor: Actor::start(|stop| links.serve(script.clone(), stop)), hubs, script }
    }

    pub(crate) async fn wait_for(&self, health: Health, text: &str) {
        let fits = |status: SourceStatus| status.health == health && status.detail.contains(text);
        assert!(comes_true(async || fits(self.hubs.status())).await, "{:?}", self.hubs.status());
    }
}

/// A cluster in which a token is its user's name, up to a `+`. `admin` may read everything, and another
/// user the namespace of its own name. The node `nK` has the address 192.0.2.1K and a pod of `shop`
/// at 10.9.1.K, a Service has 10.96.0.80, and nobody knows who has 10.9.9.9.
#[derive(Default)]
pub(crate) struct Scripted {
    pub members: Mutex<Vec<Member>>,
    pub known_since: Mutex<Timestamp>,
    pub revoked: Mutex<HashSet<String>>,
    pub refused: Mutex<HashSet<String>>,
    pub seen: Mutex<HashSet<String>>,
    pub is_down: Mutex<bool>,
    pub more_namespaces: Mutex<Vec<String>>,
    pub reviews: AtomicUsize,
}

impl Cluster for Scripted {
    type User = Subject;

    fn look_up(&self, asker: &str, lookups: &Lookups) -> Findings {
        let find = |ip: String| {
            let number = ip.strip_prefix("192.0.2.1").or(ip.strip_prefix("10.9.1."));
            let node = number.map(|number| Arc::from(format!("n{number}")));
            let mut identity = Identity::of_kind(Kind::External);
            if ip.starts_with("10.9.1.") {
                (identity.kind, identity.namespace) = (Kind::Pod, Some("shop".into()));
            } else if node.is_some() {
                identity.kind = Kind::Node;
            } else if ip == "10.96.0.80" {
                (identity.kind, identity.service_namespace) = (Kind::Service, Some("shop".into()));
                identity.service = Some("web".into());
            } else if ip == "10.9.9.9" {
                identity.kind = Kind::Unknown;
            }
            let peer = Party { node, ..Party::new(identity.into()) };
            Finding { peer, is_final: true, since: *self.known_since.lock(), predates_watch: false }
        };
        let far_ends = lookups.far_ends.iter().map(|(end, _)| find(end.address.ip.to_string())).collect();
        Findings { far_ends, node: Some(Identity::named(Kind::Node, asker).into()), ..Findings::default() }
    }

    fn roster(&self, _: Window) -> Option<Roster> {
        Some(Roster {
            known_since: *self.known_since.lock(),
            unwatched: vec![],
            members: self.members.lock().clone(),
        })
    }

    fn namespaces(&self, _: usize) -> Result<Vec<String>, Refused> {
        Ok([vec!["shop".to_owned(), "bank".to_owned()], self.more_namespaces.lock().clone()].concat())
    }

    fn sources(&self) -> Vec<SourceStatus> {
        vec![]
    }

    async fn authenticate(&self, credential: &Credential) -> Result<Subject, Refused> {
        let Credential::Token(token) = credential else { panic!("a certificate") };
        self.reviews.fetch_add(1, SeqCst);
        self.seen.lock().insert(token.clone());
        if *self.is_down.lock() {
            return Err(Refused::new(StatusCode::SERVICE_UNAVAILABLE, "down"));
        }
        if self.revoked.lock().contains(token) {
            self.refused.lock().insert(token.clone());
            return Err(Refused::new(StatusCode::UNAUTHORIZED, "revoked"));
        }
        Ok(Subject { common_name: token.split('+').next().unwrap().to_owned(), organizations: vec![] })
    }

    async fn allows(&self, user: &Subject, right: Right<'_>) -> Result<bool, Refused> {
        let name = user.common_name.as_str();
        Ok(name == "admin" || right == Right::Link || right == Right::Flows(Some(name)))
    }
}

/// One hub, with the agents n1, n2 and so on.
pub(crate) struct Rig {
    pub pki: Pki,
    pub cluster: Arc<Scripted>,
    pub hub: Hub,
    pub agents: Vec<Agent>,
}

impl Rig {
    pub(crate) async fn start(scripts: impl IntoIterator<Item = Script>) -> Self {
        let (pki, cluster) = (Pki::new(), Arc::new(Scripted::default()));
        let mut rig = Self { hub: Hub::start(&pki, cluster.clone()), pki, cluster, agents: vec![] };
        for (number, script) in (1..).zip(scripts) {
            rig.list(&format!("n{number}"), None);
            rig.link(&format!("n{number}"), script).await;
        }
        rig
    }

    pub(crate) fn list(&self, node: &str, until: Option<Timestamp>) {
        self.cluster.members.lock().push(Member {
            name: node.to_owned(),
            from: Timestamp::MIN,
            until,
            without_agent: None,
        });
    }

    pub(crate) async fn link(&mut self, node: &str, script: Script) {
        let credentials = self.pki.token(&format!("system:node:{node}"));
        self.agents.push(Agent::start(&[self.hub.url()], node, credentials, script));
        let admin = self.user("admin");
        let is_linked = async || admin.cluster_status().await.unwrap().nodes.iter().any(|it| it.node == node);
        assert!(comes_true(is_linked).await);
    }

    pub(crate) fn user(&self, name: &str) -> Client {
        self.hub.client(&self.pki.token(name))
    }
}

pub(crate) async fn comes_true(condition: impl AsyncFn() -> bool) -> bool {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.is_ok()
}

pub(crate) fn reasons(gaps: &[Gap]) -> Vec<&str> {
    gaps.iter().map(|gap| gap.reason.as_str()).collect()
}
