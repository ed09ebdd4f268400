//! The state that all the steps share, and the ways in for conntrack and the cluster.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use podwire_directory::Directory;
use podwire_model::nat::{Event, Key, Timeouts, Translation};
use podwire_model::sockets::Piece;
use podwire_model::survey::Residence;
use podwire_model::{Change, Clock, Direction, Findings, FlowId, Gap, Lookups, Losses, Ranges, Tuple};

use crate::dns::Dns;
use crate::fair::Tenant;
use crate::flow::{CountSource, Flow};
use crate::hello::Hellos;
use crate::naming::Namer;
use crate::nat::NatTable;
use crate::nested::Unjoined;
use crate::path::{Trust, Wire};
use crate::preexisting::Preexisting;
use crate::summaries::Summaries;
use crate::table::{FlowKey, FlowTable};
use crate::unhooked::Unhooked;
use crate::unseen_sends::UnseenSends;

/// Leaves four million ids for each millisecond between one run's start and the next.
const ID_BITS_PER_MILLISECOND: u32 = 22;

/// So that a follower can tell a new run's intervals from those that it has had. The product is exact in JavaScript.
const SEQS_PER_MILLISECOND: u64 = 1000;

/// What stays the same while a tracker runs.
#[derive(Clone, Debug)]
pub struct Settings {
    pub cluster_name: Option<Arc<str>>,
    pub node: Arc<str>,
    /// Whether anything answers [`Tracker::take_lookups`].
    pub has_cluster: bool,
    pub ranges: Ranges,
    /// A flow that no socket or reset ends is over after this long without a packet.
    pub idle_timeout: Duration,
    /// How often a busy connection gets an interval.
    pub report_interval: Duration,
    /// The most open flows, and the most conntrack entries, that tenants share.
    pub max_connections: usize,
    /// Whether the probe is running. Without it conntrack speaks for every connection.
    pub sees_sockets: bool,
    /// The cgroup whose own sockets have no hook on their system calls.
    pub unhooked_cgroup: Option<u64>,
    /// The cookie of the node's network namespace.
    pub netns: Option<NonZeroU64>,
    pub boot_id: u64,
    pub timeouts: Timeouts,
}

#[derive(Default)]
pub(crate) struct NodeAddresses(HashSet<IpAddr>);

impl NodeAddresses {
    pub(crate) fn contains(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.0.contains(&ip)
    }
}

/// Every open connection of a node.
///
/// It joins sockets' rows to conntrack's entries itself, in `sockets`, `claims`, `stand_ins` and `path`. Its
/// other parts keep their own state, and are lent the two tables.
pub struct Tracker {
    pub(crate) settings: Settings,
    pub(crate) flows: FlowTable,
    pub(crate) nat: NatTable,
    pub(crate) summaries: Summaries,
    pub(crate) preexisting: Preexisting,
    pub(crate) namer: Namer,
    pub(crate) dns: Dns,
    pub(crate) hellos: Hellos,
    /// Of the processes of this round's rows.
    pub(crate) executables: HashMap<u32, Arc<str>>,
    pub(crate) unjoined: Unjoined,
    pub(crate) trust: Trust,
    pub(crate) wire: Wire,
    /// The flows that have had traffic since the last report.
    pub(crate) active: Vec<FlowKey>,
    unhooked: Unhooked,
    pub(crate) unseen_sends: UnseenSends,
    pub(crate) losses: Losses,
    pub(crate) gaps: Vec<Gap>,
    /// When the probe was last read.
    pub(crate) read_at: Duration,
    pub(crate) reported_at: Duration,
    pub(crate) swept_at: Duration,
    pub(crate) next_seq: u64,
    pub(crate) addresses: NodeAddresses,
    next_id: u64,
}

impl Tracker {
    pub fn new(settings: Settings, now: Clock) -> Self {
        Self {
            flows: FlowTable::new(settings.max_connections),
            summaries: Summaries::new(settings.max_connections),
            nat: NatTable::new(settings.max_connections, settings.timeouts, now),
            preexisting: Preexisting::default(),
            namer: Namer::new(settings.clone()),
            unjoined: Unjoined::default(),
            trust: Trust::default(),
            wire: Wire::default(),
            active: Vec::new(),
            unhooked: Unhooked::new(&settings),
            dns: Dns::default(),
            hellos: Hellos::default(),
            executables: HashMap::new(),
            unseen_sends: UnseenSends::default(),
            losses: Losses::default(),
            gaps: Vec::new(),
            read_at: now.monotonic,
            reported_at: now.monotonic,
            swept_at: now.monotonic,
            next_seq: now.timestamp().millis().cast_unsigned() * SEQS_PER_MILLISECOND,
            addresses: NodeAddresses::default(),
            next_id: now.timestamp().millis().cast_unsigned() << ID_BITS_PER_MILLISECOND,
            settings,
        }
    }

    /// The node's own addresses.
    pub fn set_addresses(&mut self, addresses: HashSet<IpAddr>) {
        addresses.iter().for_each(|ip| self.nat.note_local(*ip, false));
        self.addresses = NodeAddresses(addresses);
    }

    pub fn on_event(&mut self, event: Event, now: Clock) {
        if let Event::New(Translation { key, reply, .. }) = &event
            && key.original.dst != reply.src
            && self.is_node_address(key.original.dst.ip)
        {
            self.nat.note_published(reply.src);
        }
        let destroyed = if let Event::Destroyed(entry) = &event { Some(entry.key) } else { None };
        if let Some(refused) = self.nat.on_event(event, now) {
            self.summarise_entry(&refused, true, now);
        }
        destroyed.iter().for_each(|key| self.release_entry(key, now));
    }

    /// An entry that a look-up found.
    pub fn on_found(&mut self, entry: Translation, now: Clock) {
        self.nat.on_found(entry, now);
    }

    /// One entry of the whole table, which is listed at the start and after events were lost.
    pub fn on_listed(&mut self, entry: Translation, now: Clock) {
        let is_held = self.renew_entry(&entry.key, now);
        if let Some(refused) = self.nat.on_listed(entry, now).filter(|_| !is_held) {
            self.summarise_entry(&refused, true, now);
        }
    }

    pub fn on_listing_ended(&mut self, began: Clock, now: Clock) {
        self.nat.on_listing_ended(began, now);
        self.summaries.entries.sweep(began.monotonic);
    }

    /// Conntrack's events since the previous round may be incomplete.
    pub fn on_events_lost(&mut self, now: Clock) {
        self.losses.conntrack_resyncs += 1;
        self.add_gap(Gap::EVENTS_LOST, now);
    }

    /// Hellos and answers come before the rows of the connections that they belong or led to.
    pub fn on_piece(&mut self, piece: Piece<'_>) {
        if piece.is_hello { self.hellos.on_piece(piece) } else { self.dns.on_piece(piece) }
    }

    /// The questions for the cluster that flows have noted since the last call.
    pub fn take_lookups(&mut self) -> Lookups {
        self.namer.cluster.take_lookups()
    }

    pub fn has_lookups(&self) -> bool {
        self.namer.cluster.has_questions()
    }

    pub fn on_findings(&mut self, lookups: Lookups, findings: Findings, now: Clock) {
        self.namer.cluster.learn(lookups, findings, now);
    }

    /// A look-up failed. Its flows will ask again.
    pub fn on_lookup_failed(&mut self, lookups: &Lookups) {
        self.losses.cluster_lookups_failed += (lookups.far_ends.len() + lookups.pods.len()) as u64;
    }

    /// The namespaces, by cookie, that [`Tracker::on_residences`] is to tell of.
    pub fn wanted_residences(&self) -> &[NonZeroU64] {
        self.namer.netns_owners.wanted()
    }

    /// What was found of them. One that no process is in is left out.
    pub fn on_residences(&mut self, found: &[Residence], directory: &Directory, now: Clock) {
        self.namer.netns_owners.on_residences(found, directory, now);
    }

    /// Takes records that have ended. Those with no confirmed peer are corrected once the cluster has answered.
    pub fn ask_again<'a>(&mut self, ended: impl IntoIterator<Item = &'a Change>, now: Clock) {
        self.namer.ask_again(ended, now);
    }

    /// Ends the flows of [`Settings::unhooked_cgroup`] whose sockets have gone. `held` gives the cookie of the socket
    /// in the node's network namespace that a process holds with a tuple. Its outer `None` is a failure.
    pub fn poll_unhooked(&mut self, held: impl FnMut(Tuple) -> Option<Option<u64>>, now: Clock) {
        self.unhooked.poll(&mut self.flows, &self.addresses, held, now);
    }

    /// The entries whose counters it is time to look up: all of them, for the last round.
    pub fn due_for_polling(&mut self, now: Clock, is_last_round: bool) -> Vec<Key> {
        let sends = self.unseen_sends.due_for_polling(&self.flows, &self.nat);
        self.nat.due_for_polling(sends, now, is_last_round)
    }

    /// What a look-up of `key` found at `then`.
    pub fn on_polled(&mut self, key: &Key, found: Option<Translation>, then: Clock) {
        self.nat.on_polled(key, found, then);
    }

    pub fn open_connections(&self) -> usize {
        self.flows.len()
    }

    pub fn losses(&self) -> Losses {
        Losses { dns_answers_skipped: self.dns.skipped, ..self.losses }
    }

    /// Records that something is missing between the previous round and `now`.
    pub fn add_gap(&mut self, reason: &str, now: Clock) {
        match self.gaps.iter_mut().find(|gap| gap.reason == reason) {
            Some(gap) => gap.to = gap.to.max(now.timestamp()),
            None => self.gaps.push(Gap {
                from: now.timestamp_of(self.read_at),
                to: now.timestamp(),
                reason: reason.to_owned(),
            }),
        }
    }

    pub fn is_node_address(&self, ip: IpAddr) -> bool {
        self.addresses.contains(ip)
    }

    /// Begins a flow, for which its tenant has room.
    pub(crate) fn open(
        &mut self,
        tenant: Tenant,
        source: CountSource,
        tuple: Tuple,
        direction: Direction,
        first: Duration,
        now: Clock,
    ) -> FlowKey {
        if source.is_socket() && !tuple.src.ip.is_loopback() {
            self.nat.note_local(tuple.src.ip, true);
        }
        let flow = self.new_flow(tenant, source, tuple, direction, first, now);
        let key = self.flows.insert(flow);
        self.active.push(key);
        self.unhooked.on_open(key, source);
        key
    }

    pub(crate) fn new_flow(
        &mut self,
        tenant: Tenant,
        source: CountSource,
        tuple: Tuple,
        direction: Direction,
        first: Duration,
        now: Clock,
    ) -> Flow {
        self.next_id = self.next_id.wrapping_add(1);
        let record =
            self.namer.names.blank_record(FlowId(self.next_id), tuple, direction, now.timestamp_of(first));
        Flow::new(record, tenant, source, first, now.monotonic)
    }
}
