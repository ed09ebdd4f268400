//! A record has the labels that its owner and its peer had at its latest packet.
//!
//! Every reply of the cluster says which pods and namespaces were relabelled. Only those are asked about again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use podwire_directory::Naming;
use podwire_model::{Clock, Identity, Kind, Relabelled, Timestamp};

use super::ClusterCache;
use super::facts::{PATIENCE, far_end_of};
use crate::flow::Flow;

/// Past this many, all are taken to have been relabelled.
const MAX_REMEMBERED: usize = 8192;
/// Word that anything may have changed has every busy peer asked about, on every node. This bounds that cost.
const ALL_INTERVAL: Duration = Duration::from_secs(30);

/// When word last came that a pod or a namespace was relabelled.
#[derive(Default)]
pub(super) struct Relabellings {
    heard: HashMap<Relabelled, Timestamp>,
    /// The same for all of them, on both clocks.
    all: Option<(Timestamp, Duration)>,
    is_all_due: bool,
}

impl Relabellings {
    /// Returns whether there is news.
    pub(super) fn hear(&mut self, relabelled: &[Relabelled], now: Clock) -> bool {
        for each in relabelled {
            if *each == Relabelled::ANY || self.heard.len() >= MAX_REMEMBERED {
                self.is_all_due = true;
            } else {
                self.heard.insert(*each, now.timestamp());
            }
        }
        if self.is_all_due && self.all.is_none_or(|(_, at)| now.monotonic >= at + ALL_INTERVAL) {
            *self = Self { all: Some((now.timestamp(), now.monotonic)), ..Self::default() };
            return true;
        }
        !relabelled.is_empty()
    }

    /// The latest word about a pod or its namespace.
    pub(super) fn of(&self, pod: &Identity) -> Timestamp {
        let names = [&pod.uid, &pod.namespace].into_iter().flatten().filter(|_| !self.heard.is_empty());
        let heard = names.filter_map(|name| self.heard.get(&Relabelled::of(name)).copied());
        heard.fold(self.all.map_or(Timestamp::MIN, |(at, _)| at), Timestamp::max)
    }
}

/// For a flow whose names are settled. Returns whether its owner's labels have changed.
pub(super) fn follow_labels(flow: &mut Flow, cluster: &mut ClusterCache, now: Clock) -> bool {
    let mut is_waiting = follow_peer(flow, cluster, now);
    let mut has_news = false;
    if let Some(home) = flow.names.facts.as_mut().and_then(|facts| facts.home.as_mut())
        && let Some(uid) = &home.uid
    {
        let naming = cluster.pod(uid, Some(home), flow.last, now.monotonic);
        is_waiting |= !naming.is_settled();
        if let Naming::Settled(Some(pod)) = naming {
            has_news = pod != *home;
            *home = pod;
        }
    }
    let since = flow.names.awaits_labels_since.unwrap_or(now.monotonic);
    flow.names.awaits_labels_since = (is_waiting && now.monotonic <= flow.last + PATIENCE).then_some(since);
    has_news
}

/// Returns whether an answer is awaited. A peer with a record on this node has its labels from that.
fn follow_peer(flow: &mut Flow, cluster: &mut ClusterCache, now: Clock) -> bool {
    let (peer, last) = (&flow.record.peer.identity, now.timestamp_of(flow.last));
    let is_followed = peer.kind == Kind::Pod && flow.names.other_end.is_none();
    let Some(facts) = flow.names.facts.as_deref_mut().filter(|_| is_followed) else { return false };
    let is_outdated = || facts.labelled_at < last && facts.labelled_at <= cluster.relabellings.of(peer);
    let Some(at) = facts.relabelling.or_else(|| is_outdated().then_some(last)) else { return false };
    facts.relabelling = Some(at);
    let Some(found) = cluster.far_end(far_end_of(&flow.record), at, now) else { return true };
    // Whoever has the address by now, only the same pod can lend its labels.
    let is_same = found.peer.identity.same_workload(peer);
    if is_same {
        let relabelled = with_labels_of(peer, &found.peer.identity);
        flow.reported.stale |= relabelled != *peer;
        if let Some(far) = facts.far.as_mut().filter(|far| far.identity.same_workload(peer)) {
            far.identity = with_labels_of(&far.identity, &relabelled);
        }
        flow.record.peer.identity = relabelled;
    } else if !found.is_final {
        return true;
    }
    (facts.labelled_at, facts.relabelling) = (at, None);
    false
}

/// A change of labels can also take a pod from its controller.
fn with_labels_of(pod: &Identity, later: &Identity) -> Arc<Identity> {
    Arc::new(Identity {
        labels: later.labels.clone(),
        namespace_labels: later.namespace_labels.clone(),
        workload: later.workload.clone(),
        workload_kind: later.workload_kind.clone(),
        ..pod.clone()
    })
}
