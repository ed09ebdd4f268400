//! Leases, with Konnectivity's names and metrics.

use std::collections::BTreeMap;
use std::sync::Arc;

use podwire_kube::{Api, LeaseCall, LeaseVerb, Leases};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use crate::metrics::{CULLED_LEASES, Metrics};
use crate::relay::Side;

const COUNT_HELP: &str = "Requests for Leases";
const LATENCY_HELP: &str = "How long requests for Leases took";

/// Where a server keeps its Lease.
#[derive(Clone, Debug)]
pub struct LeaseRules {
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
}

/// A server's own Lease, while it is being renewed.
pub(super) struct Held {
    leases: Arc<Leases>,
    name: String,
    renewing: JoinHandle<()>,
}

impl Held {
    pub(super) fn new(
        runtime: &Runtime,
        api: Api,
        rules: LeaseRules,
        id: String,
        metrics: &Arc<Metrics>,
    ) -> Self {
        let selector: Vec<_> = rules.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let leases = Arc::new(observed(api, &rules.namespace, &selector.join(","), Side::Server, metrics));
        let name = format!("konnectivity-proxy-server-{id}");
        let (holder, own) = (leases.clone(), name.clone());
        Self {
            leases,
            name,
            renewing: runtime.spawn(async move { holder.hold(&own, &id, &rules.labels).await }),
        }
    }

    pub(super) async fn release(self) {
        self.renewing.abort();
        let _ = self.renewing.await;
        if let Err(error) = self.leases.release(&self.name).await {
            tracing::warn!("{error}; it will expire by itself");
        }
    }
}

pub(super) fn observed(
    api: Api,
    namespace: &str,
    selector: &str,
    side: Side,
    metrics: &Arc<Metrics>,
) -> Leases {
    let metrics = metrics.clone();
    Leases::new(api, namespace, selector, move |LeaseCall { verb, status, took }| {
        let (count, latency) = match (side, verb) {
            (Side::Server, LeaseVerb::Delete) => ("lease_delete_total", Some("lease_delete_latency_seconds")),
            (Side::Server, _) => ("lease_list_total", Some("lease_list_latency_seconds")),
            (Side::Agent, LeaseVerb::Watch) => ("lease_watches_total", None),
            (Side::Agent, _) => ("lease_lists_total", Some("lease_list_latency_seconds")),
        };
        let label = if side == Side::Server { "http_status_code" } else { "http_response_code" };
        let code = (label, status.as_ref().map_or("0", |status| status.as_str()));
        let failure =
            status.filter(|status| !status.is_success()).and_then(|status| status.canonical_reason());
        metrics
            .count((count, COUNT_HELP), &[code, ("reason", &failure.unwrap_or_default().replace(' ', ""))]);
        latency.into_iter().for_each(|name| metrics.time((name, LATENCY_HELP), &[code], took));
        if verb == LeaseVerb::Delete && status.is_some_and(|status| status.is_success()) {
            metrics.count(CULLED_LEASES, &[]);
        }
    })
}
