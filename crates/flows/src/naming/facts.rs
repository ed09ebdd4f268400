//! What only the cluster knows of a flow: its workload, its zone, its Service and a peer on another node.

use std::sync::Arc;
use std::time::Duration;

use podwire_directory::Naming;
use podwire_model::{
    Clock, Direction, Endpoint, FarEnd, Findings, Identity, Kind, Lookups, Party, Proto, Record, Timestamp,
};

use super::bounded;
use crate::Tracker;
use crate::table::FlowKey;

/// How long a flow is kept waiting for the cluster. An open one goes on asking whenever it has traffic.
const PATIENCE: Duration = Duration::from_secs(60);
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
    /// Up to when `far` is known to have been the peer, and the time that is being asked about.
    confirmed: Timestamp,
    pub confirming: Option<Timestamp>,
}

impl Tracker {
    /// The questions for the cluster that flows have noted since the last call.
    pub fn take_lookups(&mut self) -> Lookups {
        self.cluster.take_lookups()
    }

    pub fn has_lookups(&self) -> bool {
        self.cluster.has_questions()
    }

    pub fn on_findings(&mut self, lookups: Lookups, findings: Findings, now: Clock) {
        self.cluster.learn(lookups, findings, now);
    }

    /// A look-up failed. Its flows will ask again.
    pub fn on_lookup_failed(&mut self, lookups: &Lookups) {
        self.losses.cluster_lookups_failed += (lookups.far_ends.len() + lookups.pods.len()) as u64;
    }

    /// The owner's own name comes first, since a pod is asked about by its UID. Returns whether there is news.
    pub(super) fn gather_facts(&mut self, key: FlowKey, now: Clock) -> bool {
        let is_crowded = self.flows.len() > self.settings.max_connections / 2;
        let Some(flow) =
            self.flows.get_mut(key).filter(|flow| self.settings.has_cluster && !flow.names.facts_settled)
        else {
            return false;
        };
        let (record, cluster, mut is_whole) = (&flow.record, &mut self.cluster, flow.names.owner_settled);

        let uid = flow.names.own.uid.as_deref().filter(|_| flow.names.own.kind == Kind::Pod);
        let pod = uid.map(|uid| cluster.pod(uid, now.monotonic));
        is_whole &= pod.as_ref().map_or(cluster.node.is_some(), Option::is_some);
        let home = pod.flatten().or_else(|| cluster.node.clone());

        let is_young = now.monotonic < flow.opened_at + TENTATIVE;
        let mut find = |end: FarEnd| {
            if end.address.ip.is_loopback() {
                return Naming::Settled(None);
            }
            let naming = cluster.far_end(end, flow.names.at, now);
            is_whole &= naming.is_settled();
            match naming {
                // If it is not confirmed soon, its address may be changing hands.
                Naming::Pending(Some(party)) if !is_young && party.identity.kind == Kind::Pod => {
                    Naming::Pending(Some(Party { identity: self.names.unknown.clone(), ..party }))
                }
                naming => naming,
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
        // Flows that wait for names must not crowd out those that are open.
        let is_patient = now.monotonic <= flow.opened_at + PATIENCE && !is_crowded;
        (names.facts_settled, names.awaits_cluster) = (is_whole, !is_whole && is_patient);
        let facts = Facts {
            home,
            near,
            far: far.into_inner(),
            is_far_in_doubt,
            confirmed: names.at,
            confirming: None,
        };
        let has_news = names.facts.as_deref() != Some(&facts);
        if has_news {
            names.facts = Some(Box::new(facts));
            names.peer_settled &= names.peer_is_kept;
        }
        has_news
    }

    /// A datagram socket can go on sending to an address while that passes to another pod, on any node. And a
    /// TCP connection that is older than the watch shows by its traffic that its peer still has the address.
    pub(super) fn confirm_far_end(&mut self, key: FlowKey, now: Clock) {
        let Some(flow) = self.flows.get_mut(key).filter(|flow| flow.names.facts_settled && !flow.is_closed())
        else {
            return;
        };
        let is_stream = flow.record.proto == Proto::TCP;
        let Some(facts) = flow.names.facts.as_deref_mut() else { return };
        let Some(before) = facts
            .far
            .as_ref()
            .filter(|far| far.identity.kind == Kind::Unknown || far.identity.kind == Kind::Pod && !is_stream)
        else {
            return;
        };
        let last = now.timestamp_of(flow.last);
        facts.confirming =
            facts.confirming.or((last.since(facts.confirmed) >= CONFIRM_INTERVAL).then_some(last));
        let Some(at) = facts.confirming else { return };
        let Naming::Settled(Some(after)) = self.cluster.far_end(far_end_of(&flow.record), at, now) else {
            return;
        };
        (facts.confirmed, facts.confirming) = (at, None);
        if is_stream && after.identity.kind != Kind::Unknown {
            (flow.names.at, flow.names.facts_settled, flow.names.awaits_cluster) = (at, false, true);
        } else if after.identity.kind != Kind::Unknown && !after.same_owner(before) {
            // The next packet begins a new record.
            flow.closing.gone = true;
        }
    }
}

fn far_end_of(record: &Record) -> FarEnd {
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
                    Identity { container: own.container.clone(), ..(**pod).clone() }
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
