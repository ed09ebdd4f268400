//! Names a flow's owner and its peer.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use podwire_directory::{Directory, Naming};
use podwire_kernel::Clock;
use podwire_model::{
    Counts, Direction, FlowId, Identity, Kind, Outcome, Party, Proto, Record, Timestamp, Tuple,
};

use crate::Tracker;
use crate::flow::Flow;
use crate::table::FlowKey;

/// How long a flow goes on asking for its owner. After that it stays `unresolved`.
const OWNER_PATIENCE: Duration = Duration::from_secs(60);
/// How long it goes on asking whether its peer is a pod that the runtime has yet to list.
const PEER_PATIENCE: Duration = Duration::from_secs(3);
/// How far apart in time the two ends of one connection can be seen.
const SKEW: Duration = Duration::from_secs(2);
const MAX_CACHED_NAMES: usize = 4096;

/// How far the naming of a flow has got.
pub(crate) struct NameState {
    /// The time for which addresses are looked up.
    pub at: Timestamp,
    owner_settled: bool,
    peer_settled: bool,
    /// The peer is taken for a pod that the runtime has not confirmed.
    peer_in_doubt: bool,
    /// The record of the connection's other end, where that is on this node too.
    mate: Option<FlowKey>,
}

impl NameState {
    pub(crate) fn new(at: Timestamp) -> Self {
        Self { at, owner_settled: false, peer_settled: false, peer_in_doubt: false, mate: None }
    }

    /// NAT has shown who the peer really is.
    pub(crate) fn look_again(&mut self) {
        self.peer_settled &= self.mate.is_some();
    }

    pub(crate) fn keep_peer(&mut self) {
        self.peer_settled = true;
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.owner_settled && self.peer_settled
    }

    /// Whether a refresh of the directory could change a name that matters.
    pub(crate) fn awaits_runtime(&self) -> bool {
        !self.owner_settled || self.peer_in_doubt
    }
}

/// The names that many records share.
pub(crate) struct Names {
    node: Arc<str>,
    unknown: Arc<Identity>,
    external: Arc<Identity>,
    this_node: Arc<Identity>,
    comms: HashMap<[u8; 16], Arc<str>>,
    processes: HashMap<Arc<str>, Arc<Identity>>,
}

impl Names {
    pub(crate) fn new(node: &Arc<str>) -> Self {
        Self {
            node: node.clone(),
            unknown: Arc::new(Identity::of_kind(Kind::Unknown)),
            external: Arc::new(Identity::of_kind(Kind::External)),
            this_node: Arc::new(Identity::named(Kind::Node, node)),
            comms: HashMap::new(),
            processes: HashMap::new(),
        }
    }

    pub(crate) fn blank_record(
        &self,
        id: FlowId,
        tuple: Tuple,
        direction: Direction,
        start: Timestamp,
    ) -> Record {
        Record {
            id,
            start,
            end: None,
            node: self.node.clone(),
            proto: tuple.proto,
            direction,
            outcome: Outcome::NoReply,
            owner: Party::new(self.unknown.clone()),
            local: tuple.src,
            remote: tuple.dst,
            outside: None,
            backend: None,
            origin: None,
            peer: Party::new(self.unknown.clone()),
            counts: Some(Counts::default()),
            unresolved: false,
            tunnel: false,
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
        let Some(flow) = self.flows.get(key) else { return };
        // A bare process is named after itself, and a socket can pass to another.
        let follows_process =
            matches!(flow.record.owner.identity.kind, Kind::Process | Kind::Unknown) && flow.told.stale;
        if flow.names.owner_settled && !follows_process {
            return;
        }
        let naming = self.owner_of(flow, directory, now);
        let Some(flow) = self.flows.get_mut(key) else { return };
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
        flow.told.stale |= (unresolved, &identity) != (flow.record.unresolved, &flow.record.owner.identity);
        (flow.record.unresolved, flow.record.owner.identity) = (unresolved, identity);
        flow.names.owner_settled = !unresolved || now.monotonic > flow.opened_at + OWNER_PATIENCE;
    }

    /// `None` is an ordinary process, or nobody.
    fn owner_of(&self, flow: &Flow, directory: &Directory, now: Clock) -> Naming<Option<Arc<Identity>>> {
        if flow.record.direction == Direction::Forward {
            return Naming::Settled(None);
        }
        let by_cgroup = flow
            .witness
            .cgroup()
            .map_or(Naming::Settled(None), |cgroup| directory.cgroup(cgroup, now.timestamp_of(flow.first)));
        let (Naming::Settled(workload) | Naming::Pending(workload)) = &by_cgroup;
        let is_container =
            workload.as_ref().is_some_and(|identity| matches!(identity.kind, Kind::Pod | Kind::Container));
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

    /// The owners of both ends come first.
    pub(crate) fn name_peer(&mut self, key: FlowKey, directory: &Directory, now: Clock) {
        let Some(flow) = self.flows.get(key) else { return };
        if let Some(mate) = flow.names.mate.or_else(|| self.find_mate(key, flow)) {
            self.introduce(key, mate);
            self.introduce(mate, key);
            return;
        }
        if flow.names.peer_settled {
            return;
        }
        let ip = flow.record.true_remote().ip;
        let naming = if self.is_node_address(ip) {
            Naming::Settled(Some(self.names.this_node.clone()))
        } else {
            directory.holder(ip, flow.names.at)
        };
        let Some(flow) = self.flows.get_mut(key) else { return };
        let in_doubt = matches!(naming, Naming::Pending(Some(_)));
        flow.names.peer_settled = naming.is_settled() || now.monotonic > flow.opened_at + PEER_PATIENCE;
        flow.names.peer_in_doubt = in_doubt && !flow.names.peer_settled;
        let peer = match naming.into_inner() {
            None => Party::new(self.names.external.clone()),
            // Each pod has a loopback of its own.
            Some(_) if in_doubt || ip.is_loopback() && flow.record.owner.identity.kind == Kind::Pod => {
                Party::new(self.names.unknown.clone())
            }
            Some(identity) => Party { node: Some(self.names.node.clone()), ..Party::new(identity) },
        };
        flow.told.stale |= peer != flow.record.peer;
        flow.record.peer = peer;
    }

    /// A datagram socket can go on sending to an address while that passes from one pod to another.
    pub(crate) fn keeps_its_peer(&self, key: FlowKey, directory: &Directory, at: Timestamp) -> bool {
        let Some(flow) = self.flows.get(key).filter(|flow| flow.names.peer_settled) else { return true };
        let (ip, peer) = (flow.record.true_remote().ip, &flow.record.peer);
        match directory.holder(ip, at) {
            Naming::Settled(Some(holder)) | Naming::Pending(Some(holder)) if holder.kind == Kind::Pod => {
                holder.same_workload(&peer.identity)
                    || peer.identity.kind == Kind::Unknown && peer.node.is_none()
            }
            _ => true,
        }
    }

    /// The other end's socket has the reverse of this end's translated tuple.
    fn find_mate(&self, key: FlowKey, flow: &Flow) -> Option<FlowKey> {
        let theirs = flow.translated_tuple().reversed();
        let is_mate = |other: &Flow| {
            let is_free = other.names.mate.is_none() || flow.record.proto != Proto::TCP;
            let is_opposite =
                other.record.direction != flow.record.direction || flow.record.proto != Proto::TCP;
            let overlaps = other.first <= flow.last + SKEW && flow.first <= other.last + SKEW;
            let is_end =
                flow.record.direction != Direction::Forward && other.record.direction != Direction::Forward;
            is_end && other.tuple() == theirs && is_free && is_opposite && overlaps && can_reach(flow, other)
        };

        let mates = self
            .flows
            .with_tuple_near(theirs, key)
            .filter(|(other_key, other)| *other_key != key && is_mate(other));
        mates.min_by_key(|(_, other)| other.first.abs_diff(flow.first)).map(|(key, _)| key)
    }

    /// Makes the owner of `mate` the peer of `key`, unless that has another. A UDP server's flow can
    /// have several, one for each socket that a client made on the same port.
    fn introduce(&mut self, key: FlowKey, mate: FlowKey) {
        let (Some(flow), Some(other)) = (self.flows.get(key), self.flows.get(mate)) else { return };
        if flow.names.mate.is_some_and(|known| known != mate) {
            // Another workload has taken the address and port, and gets a record of its own.
            let (before, after) = (&flow.record.peer.identity, &other.record.owner.identity);
            if other.first > flow.first
                && before.same_workload(before)
                && after.same_workload(after)
                && !before.same_workload(after)
                && !other.record.unresolved
            {
                self.give_up(Some(key));
            }
            return;
        }
        let peer = Party { node: Some(self.names.node.clone()), watched: true, ..other.record.owner.clone() };
        let is_settled = other.names.owner_settled;
        if peer != flow.record.peer || flow.names.mate.is_none() || is_settled != flow.names.peer_settled {
            let Some(flow) = self.flows.touch(key) else { return };
            flow.told.stale |= peer != flow.record.peer;
            flow.record.peer = peer;
            (flow.names.mate, flow.names.peer_settled, flow.names.peer_in_doubt) =
                (Some(mate), is_settled, !is_settled);
        }
    }
}

/// Each network namespace has a loopback of its own.
fn can_reach(flow: &Flow, other: &Flow) -> bool {
    let is_contained = |flow: &Flow| matches!(flow.record.owner.identity.kind, Kind::Pod | Kind::Container);
    match flow.netns.zip(other.netns) {
        _ if !other.record.local.ip.is_loopback() => true,
        Some((ours, theirs)) => ours == theirs,
        None => {
            flow.record.owner.same_owner(&other.record.owner) || !is_contained(flow) && !is_contained(other)
        }
    }
}
