//! Puts the tracker's questions to the cluster: to a hub, to the agent's own watch, or to both.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use podwire_api::{Hubs, Links};
use podwire_kernel::read_clock;
use podwire_kube::{Api, Cluster, Scope, Watchers};
use podwire_model::{Findings, Lookups, PublicAddress, SourceStatus};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::timeout;

use crate::engine::Core;
use crate::{Config, Error};

/// With no flow to ask about, the node's zone and addresses are still kept current, and new labels are heard of.
const IDLE_INTERVAL: Duration = Duration::from_millis(1500);
/// The next batch may go to another hub, whose watch was this far ahead.
const HUB_LAG: Duration = Duration::from_secs(2);

/// The node's public addresses: those that were configured, and then its Node's ExternalIPs.
#[derive(Clone)]
pub(crate) struct PublicAddresses {
    configured: Arc<[PublicAddress]>,
    learnt: Arc<RwLock<Vec<PublicAddress>>>,
}

impl PublicAddresses {
    pub(crate) fn new(configured: &[PublicAddress]) -> Self {
        Self { configured: configured.into(), learnt: Arc::default() }
    }

    pub(crate) fn get(&self) -> Vec<PublicAddress> {
        [&self.configured[..], &self.learnt.read()].concat()
    }
}

pub(crate) struct ClusterSources {
    node: Arc<str>,
    hubs: Option<Hubs>,
    own_watch: Option<(Cluster, Watchers)>,
    /// Changes whenever a batch has been answered, or has failed.
    asked: watch::Sender<()>,
}

impl ClusterSources {
    /// Waits for nobody. The links must be served for the hubs to be reached.
    pub(crate) async fn connect(config: &Config, node: &Arc<str>) -> Result<(Self, Option<Links>), Error> {
        let kubeconfig = config.credentials.kubeconfig.as_deref();
        let (hubs, links) = match config.hubs[..] {
            [] => (None, None),
            _ => Some(Hubs::dial(&config.hubs, node, config.credentials.clone())?).unzip(),
        };
        let api = match kubeconfig {
            Some(_) => Some(Api::connect(kubeconfig).await?),
            // A hub can serve nodes outside Kubernetes too.
            None if hubs.is_some() => Api::connect(None).await.ok(),
            None => None,
        };
        let scope = if hubs.is_some() { Scope::Node(node.to_string()) } else { Scope::Cluster };
        let own_watch = api.map(|api| Cluster::watch(api, scope, config.ranges.clone()));
        Ok((Self { node: node.clone(), hubs, own_watch, asked: watch::Sender::new(()) }, links))
    }

    pub(crate) fn exist(&self) -> bool {
        self.hubs.is_some() || self.own_watch.is_some()
    }

    pub(crate) fn statuses(&self) -> impl Iterator<Item = SourceStatus> {
        self.own_watch.iter().map(|(cluster, _)| cluster.status()).chain(self.hubs.iter().map(Hubs::status))
    }

    /// Changes when the next batch is done with.
    pub(crate) fn next_batch(&self) -> watch::Receiver<()> {
        self.asked.subscribe()
    }

    /// Asks after each round that has questions, until the engine stops. Rounds never wait for this.
    pub(crate) async fn keep_asking(
        &self,
        core: &Mutex<Core>,
        mut questions: watch::Receiver<()>,
        public: &PublicAddresses,
    ) {
        let mut heard_until = Instant::now();
        while self.exist() && !matches!(timeout(IDLE_INTERVAL, questions.changed()).await, Ok(Err(_))) {
            let mut lookups = block_in_place(|| core.lock().tracker.take_lookups());
            let began = Instant::now();
            lookups.relabelled_within = Some(began - heard_until + HUB_LAG);
            let (findings, is_whole) = self.look_up(&lookups).await;
            if is_whole {
                heard_until = began;
            }
            if findings.node.is_some() {
                public.learnt.write().clone_from(&findings.public_addresses);
            }
            block_in_place(|| {
                let tracker = &mut core.lock().tracker;
                if !is_whole {
                    tracker.on_lookup_failed(&lookups);
                }
                tracker.on_findings(lookups, findings, read_clock());
            });
            self.asked.send_replace(());
        }
    }

    /// Also says whether every source answered.
    async fn look_up(&self, lookups: &Lookups) -> (Findings, bool) {
        let watched = self.own_watch.as_ref().map(|(cluster, _)| cluster);
        let own = || watched.map(|cluster| cluster.look_up(&self.node, lookups));
        let Some(hubs) = &self.hubs else { return (own().unwrap_or_default(), true) };
        let from_hubs = hubs.look_up(lookups).await;
        if let (Some(cluster), Ok(findings)) = (watched, &from_hubs) {
            cluster.take_namespaces(findings);
        }
        match (from_hubs, own()) {
            (Ok(hubs), Some(own)) => {
                let pods = own.pods.into_iter().zip(hubs.pods).map(|(own, hubs)| own.or(hubs)).collect();
                let (node, public_addresses) = if own.node.is_some() {
                    (own.node, own.public_addresses)
                } else {
                    (hubs.node, hubs.public_addresses)
                };
                let relabelled = [own.relabelled, hubs.relabelled].concat();
                (Findings { far_ends: hubs.far_ends, pods, node, public_addresses, relabelled }, true)
            }
            (Ok(hubs), None) => (hubs, true),
            (Err(error), own) => {
                tracing::debug!("{error}");
                (own.unwrap_or_default(), false)
            }
        }
    }
}
