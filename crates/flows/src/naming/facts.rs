//! What only the cluster knows of a flow: its workload, its zone, its Service and a peer on another node.

use std::sync::Arc;
use std::time::Duration;

use podwire_directory::Naming;
use podwire_model::{Direction, Endpoint, FarEnd, Finding, Identity, Kind, Party, Proto, Record, Timestamp};

use super::labels::follow_labels;
use super::{Namer, Round, bounded};
use crate::flow::Flow;

/// How long a flow is kept waiting for the cluster. One whose peer has no name waits anew after each packet.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);
/// How long the store may show a pod that the cluster has not confirmed. No interval does.
pub(crate) const TENTATIVE: Duration = Duration::from_millis(3500);
const CONFIRM_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Facts {
    /// The owner, if it is a pod; else the node, for its zone.
    pub home: Option<Arc<Identity>>,
    /// The near end as others find it: a server as its Service's endpoint, or where a forwarded
    /// connection came from.
    pub near: Option<Party>,
    pub far: Option<Party>,
    /// The cluster has not named the peer, or is about to confirm the name.
    pub is_far_in_doubt: bool,
    /// The answers were about a time before the cluster was watched.
    predates_watch: bool,
    /// Up to when `far` is known to have been the peer, and the time that is being asked about.
    confirmed: Timestamp,
    pub confirming: Option<Timestamp>,
    /// The time whose labels the peer has, and the time that is being asked about.
    pub labelled_at: Timestamp,
    pub relabelling: Option<Timestamp>,
}

impl Facts {
    /// The peer, if the cluster's last word is that it was a pod.
    pub(super) fn confirmed_pod(&self) -> Option<&Arc<Identity>> {
        let far = &self.far.as_ref()?.identity;
        (far.kind == Kind::Pod && !self.is_far_in_doubt).then_some(far)
    }
}

impl Namer {
    /// The owner's own name comes first, since a pod is asked about by its UID. Returns whether there is news.
    pub(super) fn gather_facts(&mut self, flow: &mut Flow, round: &Round<'_>) -> bool {
        let Round { is_crowded, now, .. } = *round;
        if !self.settings.has_cluster {
            return false;
        }
        if flow.names.facts_settled {
            return follow_labels(flow, &mut self.cluster, now);
        }
        let (record, cluster, at) = (&flow.record, &mut self.cluster, flow.names.peer_at());

        let uid = flow.names.own.uid.as_deref().filter(|_| flow.names.own.kind == Kind::Pod);
        let had = flow.names.facts.as_ref().and_then(|facts| facts.home.as_ref());
        let had = had.filter(|home| home.uid.as_deref() == uid);
        let pod = uid.map(|uid| cluster.pod(uid, had, flow.last, now.monotonic));
        let is_home_known = pod.as_ref().map_or(cluster.node.is_some(), Naming::is_settled);
        let home = pod.and_then(Naming::into_inner).or_else(|| cluster.node.clone());

        let is_young = now.monotonic < flow.opened_at + TENTATIVE;
        let (mut are_ends_final, mut predates_watch) = (true, false);
        let mut find = |end: FarEnd| {
            if end.address.ip.is_loopback() || end.address.ip.is_unspecified() {
                return Naming::Settled(None);
            }
            let found = cluster.far_end(end, at, now);
            are_ends_final &= found.is_some_and(|found| found.is_final);
            predates_watch |= found.is_some_and(|found| found.predates_watch);
            match found {
                Some(found) if found.is_final => Naming::Settled(Some(found.peer.clone())),
                // If it is not confirmed soon, its address may be changing hands.
                Some(Finding { peer, .. }) if !is_young && peer.identity.kind == Kind::Pod => {
                    Naming::Pending(Some(Party { identity: self.names.unknown.clone(), ..peer.clone() }))
                }
                _ => Naming::Pending(found.map(|found| found.peer.clone())),
            }
        };
        let near = match record.direction {
            Direction::Forward => Some((any_port(record.local), None)),
            Direction::In if uid.is_some() => {
                Some((record.seen_as(), record.outside.and(Some(record.local))))
            }
            _ => None,
        };
        let near = near.and_then(|(address, backend)| {
            find(FarEnd { proto: record.proto, address, backend }).into_inner()
        });
        let far = find(far_end_of(record));
        // An outside address can stay tentative for half a minute, which is too long to hold its row back.
        let is_nameless = |party: &Party| party.identity.kind == Kind::Unknown;
        let is_far_in_doubt =
            matches!(&far, Naming::Pending(party) if is_young || party.as_ref().is_none_or(is_nameless));

        let names = &mut flow.names;
        let is_whole = names.owner_settled && is_home_known && are_ends_final;
        let waiting_since = if is_far_in_doubt { flow.last.max(flow.opened_at) } else { flow.opened_at };
        let is_patient = now.monotonic <= waiting_since + PATIENCE && !is_crowded;
        (names.facts_settled, names.awaits_cluster) = (is_whole, !is_whole && is_patient);
        names.awaits_labels_since = None;
        let facts = Facts {
            home,
            near,
            far: far.into_inner(),
            is_far_in_doubt,
            predates_watch,
            confirmed: at,
            confirming: None,
            labelled_at: if names.peer_is_kept { Timestamp::MIN } else { at },
            relabelling: None,
        };
        let has_news = names.facts.as_deref() != Some(&facts);
        if has_news {
            names.facts = Some(Box::new(facts));
            names.peer_settled &= names.peer_is_kept;
        }
        // The connection may have outlived a change of labels while it waited.
        let is_relabelled = is_whole && follow_labels(flow, &mut self.cluster, now);
        has_news || is_relabelled
    }

    /// A datagram socket can go on sending to an address while that passes to another pod, on any node. And a
    /// TCP connection that is older than the watch shows by its answers that its peer still has the address.
    pub(super) fn confirm_far_end(&mut self, flow: &mut Flow, round: &Round<'_>) {
        let Round { is_crowded, now, .. } = *round;
        let (is_stream, last) = (flow.record.proto == Proto::TCP, now.timestamp_of(flow.last));
        let may_ask = (is_stream || !flow.is_closed()) && !flow.record.remote.ip.is_unspecified();
        let names = &mut flow.names;
        // What we send shows nothing, and a reset may come from the next holder of the address.
        let received = flow.record.counts.map(|counts| counts.rx_packets);
        if received != Some(names.received) && !flow.closing.reset {
            names.heard_at = last;
        }
        names.received = received.unwrap_or_default();

        let Some(facts) = names.facts.as_deref_mut().filter(|_| names.facts_settled && may_ask) else {
            return;
        };
        let before = if names.peer_is_kept { Some(&flow.record.peer) } else { facts.far.as_ref() };
        let Some(before) = before.filter(|far| match far.identity.kind {
            Kind::Unknown => true,
            _ if is_stream => facts.predates_watch,
            kind => kind == Kind::Pod,
        }) else {
            return;
        };
        let evidence = if is_stream { names.heard_at } else { last };
        let is_due = evidence.since(facts.confirmed) >= CONFIRM_INTERVAL;
        facts.confirming = facts.confirming.or(is_due.then_some(evidence));
        let Some(at) = facts.confirming else { return };
        let found = self.cluster.far_end(far_end_of(&flow.record), at, now).filter(|found| found.is_final);
        let is_patient = now.monotonic <= flow.last + PATIENCE && !is_crowded;
        names.awaits_cluster = is_stream && found.is_none() && is_patient;
        let Some(Finding { peer: after, predates_watch, .. }) = found else { return };
        (facts.confirmed, facts.confirming, facts.predates_watch) = (at, None, *predates_watch);
        if is_stream && after.identity.kind != Kind::Unknown {
            (names.peer_at, names.facts_settled, names.awaits_cluster) = (Some(at), false, true);
        } else if after.identity.kind != Kind::Unknown && !after.same_owner(before) {
            // The next packet begins a new record.
            flow.closing.gone = true;
        }
    }
}

pub(super) fn far_end_of(record: &Record) -> FarEnd {
    let (address, backend) = match record.direction {
        Direction::Out | Direction::Forward => (record.remote, record.backend),
        Direction::In | Direction::Unknown => (any_port(record.true_remote()), None),
    };
    FarEnd { proto: record.proto, address, backend }
}

fn any_port(end: Endpoint) -> Endpoint {
    Endpoint { port: None, ..end }
}

impl super::Names {
    /// `own`, as the runtime or the cgroup names it, with what the cluster adds.
    pub(super) fn with_facts(
        &mut self,
        own: &Arc<Identity>,
        home: Option<&Arc<Identity>>,
        via: Option<&Party>,
    ) -> Arc<Identity> {
        let via = via.map(|party| &party.identity).filter(|identity| identity.service.is_some());
        if home.is_none() && via.is_none() {
            return own.clone();
        }
        let merge = || {
            let mut merged = match home {
                Some(pod) if pod.kind == Kind::Pod => {
                    Identity { container: own.container.clone(), image: own.image.clone(), ..(**pod).clone() }
                }
                Some(node) => {
                    Identity { zone: node.zone.clone(), region: node.region.clone(), ..(**own).clone() }
                }
                None => (**own).clone(),
            };
            if let Some(via) = via {
                (merged.service, merged.service_namespace) =
                    (via.service.clone(), via.service_namespace.clone());
            }
            Arc::new(merged)
        };
        bounded(&mut self.merged)
            .entry([Some(own.clone()), home.cloned(), via.cloned()])
            .or_insert_with(merge)
            .clone()
    }
}
