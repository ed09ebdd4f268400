//! Names a flow's owner and its peer.

mod cluster;
mod ended;
mod facts;
mod homes;
mod labels;
mod peer;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use podwire_directory::{Directory, Naming};
use podwire_model::{
    Clock, Counts, Direction, FlowId, Identity, Kind, Outcome, Party, Record, Timestamp, Tuple,
};

pub(crate) use self::cluster::ClusterView;
pub(crate) use self::ended::Unconfirmed;
use self::facts::Facts;
pub(crate) use self::facts::TENTATIVE;
pub(crate) use self::homes::Homes;
use crate::Tracker;
use crate::table::FlowKey;

/// How long a flow goes on asking for its owner. After that it stays `unresolved`.
const OWNER_PATIENCE: Duration = Duration::from_secs(60);
const MAX_CACHED_NAMES: usize = 4096;

/// How far the naming of a flow has got.
pub(crate) struct NameState {
    /// The time for which addresses are looked up.
    pub at: Timestamp,
    /// The same for the peer's, where a better time is known.
    peer_at: Option<Timestamp>,
    /// How many packets have come from the peer, and when the latest did that was no reset.
    received: u64,
    heard_at: Timestamp,
    /// The owner as this node alone knows it.
    own: Arc<Identity>,
    owner_settled: bool,
    peer_settled: bool,
    /// The peer is taken for a pod that the runtime has not confirmed.
    peer_in_doubt: bool,
    /// The record of the connection's other end, where that is on this node too.
    mate: Option<FlowKey>,
    /// An earlier run named the peer.
    peer_is_kept: bool,
    facts: Option<Box<Facts>>,
    facts_settled: bool,
    /// The cluster's answer is still worth waiting for.
    pub awaits_cluster: bool,
    /// An end has been relabelled, and the new labels have been asked for since then.
    pub awaits_labels_since: Option<Duration>,
}

impl NameState {
    pub(crate) fn new(record: &Record) -> Self {
        Self {
            at: record.start,
            peer_at: None,
            received: 0,
            heard_at: Timestamp::MIN,
            own: record.owner.identity.clone(),
            owner_settled: false,
            peer_settled: false,
            peer_in_doubt: false,
            mate: None,
            peer_is_kept: false,
            facts: None,
            facts_settled: false,
            awaits_cluster: false,
            awaits_labels_since: None,
        }
    }

    /// NAT has shown who the peer really is.
    pub(crate) fn look_again(&mut self) {
        self.peer_settled &= self.mate.is_some();
        self.facts_settled = false;
    }

    /// `record` carries on with one of an earlier run. A pod that is gone by now still was its peer. A peer
    /// that has no confirmed name is asked about again, for the time when the connection began.
    pub(crate) fn resume(&mut self, record: &mut Record, peer: Party, is_unresolved: bool) {
        self.peer_at = Some(record.start);
        self.received = record.counts.unwrap_or_default().rx_packets;
        if peer.identity.kind != Kind::Unknown && (!is_unresolved || peer.watched) {
            (self.peer_settled, self.peer_is_kept) = (true, true);
            (record.peer, record.peer_unresolved) = (peer, false);
        }
    }

    fn peer_at(&self) -> Timestamp {
        self.peer_at.unwrap_or(self.at)
    }

    /// A runtime that was down or absent may yet name it.
    pub(crate) fn is_a_nameless_pods(&self) -> bool {
        self.own.kind == Kind::Pod && self.own.name.is_none()
    }

    /// Whether the cluster has yet to say anything of the peer.
    pub(crate) fn awaits_first_answer(&self) -> bool {
        self.awaits_cluster && self.facts.as_ref().is_none_or(|facts| facts.far.is_none())
    }

    pub(crate) fn has_mate(&self) -> bool {
        self.mate.is_some()
    }

    pub(crate) fn is_settled(&self) -> bool {
        let is_confirming = self.facts.as_ref().is_some_and(|facts| facts.confirming.is_some());
        let is_asking = self.awaits_cluster || is_confirming || self.awaits_labels_since.is_some();
        self.owner_settled && self.peer_settled && !is_asking
    }

    /// Whether a refresh of the directory could change a name that matters.
    pub(crate) fn awaits_runtime(&self) -> bool {
        !self.owner_settled || self.peer_in_doubt
    }
}

/// The names that many records share.
pub(crate) struct Names {
    cluster: Option<Arc<str>>,
    node: Arc<str>,
    unknown: Arc<Identity>,
    external: Arc<Identity>,
    this_node: Arc<Identity>,
    comms: HashMap<[u8; 16], Arc<str>>,
    processes: HashMap<Arc<str>, Arc<Identity>>,
    /// By the identities that each was made of.
    merged: HashMap<[Option<Arc<Identity>>; 3], Arc<Identity>>,
}

impl Names {
    pub(crate) fn new(cluster: Option<Arc<str>>, node: &Arc<str>) -> Self {
        Self {
            cluster,
            node: node.clone(),
            unknown: Arc::new(Identity::of_kind(Kind::Unknown)),
            external: Arc::new(Identity::of_kind(Kind::External)),
            this_node: Arc::new(Identity::named(Kind::Node, node)),
            comms: HashMap::new(),
            processes: HashMap::new(),
            merged: HashMap::new(),
        }
    }

    pub(crate) fn blank_record(
        &self,
        id: FlowId,
        tuple: Tuple,
        direction: Direction,
        start: Timestamp,
    ) -> Record {
        let unknown = || Party::new(self.unknown.clone());
        Record {
            id,
            start,
            cluster: self.cluster.clone(),
            proto: tuple.proto,
            direction,
            outcome: Outcome::NoReply,
            local: tuple.src,
            remote: tuple.dst,
            counts: Some(Counts::default()),
            ..Record::between(self.node.clone(), unknown(), unknown())
        }
    }

    pub(crate) fn process(&mut self, comm: [u8; 16]) -> Arc<str> {
        let name =
            || String::from_utf8_lossy(comm.split(|byte| *byte == 0).next().unwrap_or_default()).into();
        bounded(&mut self.comms).entry(comm).or_insert_with(name).clone()
    }

    fn bare_process(&mut self, name: Option<&Arc<str>>) -> Arc<Identity> {
        let Some(name) = name else { return self.unknown.clone() };
        bounded(&mut self.processes)
            .entry(name.clone())
            .or_insert_with(|| Arc::new(Identity::named(Kind::Process, name)))
            .clone()
    }
}

fn bounded<K, V>(cache: &mut HashMap<K, V>) -> &mut HashMap<K, V> {
    if cache.len() >= MAX_CACHED_NAMES {
        cache.clear();
    }
    cache
}

impl Tracker {
    pub(crate) fn name_owner(&mut self, key: FlowKey, directory: &Directory, now: Clock) {
        let is_renamed = self.name_owner_locally(key, directory, now);
        let has_new_facts = self.gather_facts(key, now);
        let Some(flow) = self.flows.get_mut(key).filter(|_| is_renamed || has_new_facts) else { return };
        let facts = flow.names.facts.as_deref();
        let (home, near) =
            (facts.and_then(|facts| facts.home.as_ref()), facts.and_then(|facts| facts.near.as_ref()));
        if !flow.names.peer_is_kept {
            flow.record.peer_unresolved = facts.is_some_and(|facts| facts.is_far_in_doubt);
        }
        if flow.record.direction == Direction::Forward {
            flow.record.owner.node = near.and_then(|origin| origin.node.clone());
        } else {
            flow.record.owner.identity = self.names.with_facts(&flow.names.own, home, near);
        }
        flow.told.stale = true;

        let name = self.flows.get(key).and_then(|flow| self.dns_name_of(flow, directory));
        if let Some(flow) = self.flows.get_mut(key) {
            flow.record.dns = flow.record.dns.take().or(name);
        }
    }

    /// Returns whether the name has changed.
    fn name_owner_locally(&mut self, key: FlowKey, directory: &Directory, now: Clock) -> bool {
        let Some(flow) = self.flows.get(key) else { return false };
        // A bare process is named after itself, and a socket can pass to another.
        let follows_process = matches!(flow.names.own.kind, Kind::Process | Kind::Unknown) && flow.told.stale;
        if flow.names.owner_settled && !follows_process && !flow.names.is_a_nameless_pods() {
            return false;
        }
        let naming = self.owner_of(key, directory, now);
        let Some(flow) = self.flows.get_mut(key) else { return false };
        let unresolved = !naming.is_settled();
        let identity = naming
            .into_inner()
            .unwrap_or_else(|| self.names.bare_process(flow.record.owner.process.as_ref()));
        // A guess by address could be a dead pod. One by cgroup is true as far as it goes.
        let is_guess = unresolved
            && identity.name.is_some()
            && identity.kind == Kind::Pod
            && identity.container.is_none();
        let identity = if is_guess { self.names.unknown.clone() } else { identity };
        let is_renamed = (unresolved, &identity) != (flow.record.unresolved, &flow.names.own);
        (flow.record.unresolved, flow.names.own) = (unresolved, identity);
        flow.names.owner_settled = !unresolved || now.monotonic > flow.opened_at + OWNER_PATIENCE;
        is_renamed
    }

    /// `None` is an ordinary process, or nobody.
    fn owner_of(&mut self, key: FlowKey, directory: &Directory, now: Clock) -> Naming<Option<Arc<Identity>>> {
        let Some(flow) = self.flows.get(key).filter(|flow| flow.record.direction != Direction::Forward)
        else {
            return Naming::Settled(None);
        };
        let by_cgroup = flow
            .witness
            .cgroup()
            .map_or(Naming::Settled(None), |cgroup| directory.cgroup(cgroup, now.timestamp_of(flow.first)));
        let (Naming::Settled(workload) | Naming::Pending(workload)) = &by_cgroup;
        let may_be_a_guest = flow.witness.is_socket()
            && by_cgroup.is_settled()
            && directory.pods() > 0
            && (flow.netns.is_none() || flow.netns != self.settings.netns);
        match may_be_a_guest.then(|| self.homes.host_of(flow, workload.as_ref(), directory, now)) {
            None | Some(Naming::Settled(None)) => {}
            Some(Naming::Pending(_)) => return Naming::Pending(by_cgroup.into_inner()),
            Some(host) => return host,
        }
        let is_container = workload.as_ref().is_some_and(|identity| identity.kind.is_contained());
        if is_container || self.is_node_address(flow.record.local.ip) {
            return by_cgroup;
        }
        // A pod's address in another cgroup: a virtual machine, gVisor, or a runtime that leaves its
        // containers out of the cgroup2 tree.
        match directory.holder(flow.record.local.ip, flow.names.at) {
            Naming::Settled(None) => by_cgroup,
            Naming::Pending(None) => Naming::Pending(by_cgroup.into_inner()),
            by_address => by_address,
        }
    }
}
