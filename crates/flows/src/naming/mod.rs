//! Names a flow's owner and its peer.

mod cluster;
mod ended;
mod facts;
mod labels;
mod netns_owners;
mod owner;
mod peer;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use podwire_directory::Directory;
use podwire_model::sockets::ProcessName;
use podwire_model::{
    Clock, Counts, Direction, FlowId, Identity, Kind, Outcome, Party, Program, Record, Timestamp, Tuple,
};

use self::cluster::ClusterCache;
use self::ended::Unconfirmed;
use self::facts::Facts;
pub(crate) use self::facts::TENTATIVE;
use self::netns_owners::NetnsOwners;
pub(crate) use self::peer::keeps_its_peer;
use crate::Settings;
use crate::dns::Dns;
use crate::fair::Priority;
use crate::summaries::Summaries;
use crate::table::{FlowKey, FlowTable};
use crate::tracker::NodeAddresses;

/// How long a flow goes on asking for its owner. After that it stays `unresolved`.
const OWNER_PATIENCE: Duration = Duration::from_secs(60);
const MAX_CACHED_NAMES: usize = 4096;

/// Gives flows their names, and remembers what it has asked for and learned on the way.
pub(crate) struct Namer {
    settings: Settings,
    pub names: Names,
    pub cluster: ClusterCache,
    pub netns_owners: NetnsOwners,
    unconfirmed: Unconfirmed,
}

/// What the node knows in one round.
#[derive(Clone, Copy)]
pub(crate) struct Round<'a> {
    pub directory: &'a Directory,
    pub dns: &'a Dns,
    pub addresses: &'a NodeAddresses,
    pub summaries: &'a Summaries,
    /// The flow's tenant has so many that those that wait for names would crowd out those that are open.
    pub is_crowded: bool,
    pub now: Clock,
}

impl Namer {
    pub(crate) fn new(settings: Settings) -> Self {
        Self {
            names: Names::new(settings.cluster_name.clone(), &settings.node),
            cluster: ClusterCache::default(),
            netns_owners: NetnsOwners::default(),
            unconfirmed: Unconfirmed::default(),
            settings,
        }
    }

    /// All owners come first, since one flow's owner may be another's peer.
    pub(crate) fn name(&mut self, flows: &mut FlowTable, keys: &BTreeSet<FlowKey>, round: &Round<'_>) {
        for key in keys {
            let round = self.turn_to(flows, *key, round);
            if let Some(flow) = flows.get_mut(*key) {
                self.name_owner(flow, &round);
            }
        }
        for key in keys {
            let round = self.turn_to(flows, *key, round);
            self.name_peer(flows, *key, &round);
        }
    }

    /// Charges what follows to a flow's tenant.
    fn turn_to<'a>(&mut self, flows: &FlowTable, key: FlowKey, round: &Round<'a>) -> Round<'a> {
        let Some(flow) = flows.get(key) else { return *round };
        self.cluster.asker = flow.tenant;
        Round { is_crowded: !flows.shares.has_room(flow.tenant, Priority::Normal), ..*round }
    }
}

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
    other_end: Option<FlowKey>,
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
            other_end: None,
            peer_is_kept: false,
            facts: None,
            facts_settled: false,
            awaits_cluster: false,
            awaits_labels_since: None,
        }
    }

    /// NAT has shown who the peer really is.
    pub(crate) fn look_again(&mut self) {
        self.peer_settled &= self.other_end.is_some();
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

    pub(crate) fn has_other_end(&self) -> bool {
        self.other_end.is_some()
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
    programs: HashMap<(u32, Option<Arc<str>>), Program>,
    processes: HashMap<Arc<str>, Arc<Identity>>,
    /// By the identities that each was made of.
    merged: HashMap<[Option<Arc<Identity>>; 3], Arc<Identity>>,
}

impl Names {
    fn new(cluster: Option<Arc<str>>, node: &Arc<str>) -> Self {
        Self {
            cluster,
            node: node.clone(),
            unknown: Arc::new(Identity::of_kind(Kind::Unknown)),
            external: Arc::new(Identity::of_kind(Kind::External)),
            this_node: Arc::new(Identity::named(Kind::Node, node)),
            comms: HashMap::new(),
            programs: HashMap::new(),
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

    /// Gives `owner` all that is known of its process.
    pub(crate) fn sign(&mut self, owner: &mut Party, process: ProcessName, exe: Option<&Arc<str>>) {
        let ProcessName { pid, comm, uid, .. } = process;
        let program = bounded(&mut self.programs).entry((uid, exe.cloned()));
        owner.program = program.or_insert_with(|| Program::new(Some(uid), exe.cloned())).clone();
        (owner.pid, owner.process) = (Some(pid), Some(self.process(comm)));
    }

    fn process(&mut self, comm: [u8; 16]) -> Arc<str> {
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
