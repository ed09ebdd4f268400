//! Names a flow's owner and its peer.

mod peer;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use podwire_directory::{Directory, Naming};
use podwire_kernel::Clock;
use podwire_model::{Counts, Direction, FlowId, Identity, Kind, Outcome, Party, Record, Timestamp, Tuple};

use crate::Tracker;
use crate::flow::Flow;
use crate::table::FlowKey;

/// How long a flow goes on asking for its owner. After that it stays `unresolved`.
const OWNER_PATIENCE: Duration = Duration::from_secs(60);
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
            cluster: None,
            dns: None,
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
}
