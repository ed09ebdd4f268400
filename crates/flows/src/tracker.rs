//! The state that all the steps share, and the ways in for conntrack.

use std::collections::{HashSet, VecDeque};
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use podwire_model::nat::{Event, Timeouts, Translation};
use podwire_model::{Clock, Direction, FlowId, Gap, Losses, Ranges, Tuple};

use crate::dns::Dns;
use crate::elders::Elders;
use crate::flow::{Flow, Witness};
use crate::naming::{ClusterView, Homes, Names, Unconfirmed};
use crate::nat::NatTable;
use crate::nested::Unjoined;
use crate::path::{Trust, Wire};
use crate::table::{FlowKey, FlowTable};
use crate::unseen_sends::UnseenSends;

/// Leaves four million ids for each millisecond between one run's start and the next.
const ID_BITS_PER_MILLISECOND: u32 = 22;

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
    /// The most open flows, and the most conntrack entries, that are kept.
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

/// Every open connection of a node.
pub struct Tracker {
    pub(crate) settings: Settings,
    pub(crate) flows: FlowTable,
    pub(crate) nat: NatTable,
    pub(crate) elders: Elders,
    pub(crate) names: Names,
    pub(crate) cluster: ClusterView,
    pub(crate) unconfirmed: Unconfirmed,
    pub(crate) dns: Dns,
    pub(crate) unjoined: Unjoined,
    pub(crate) homes: Homes,
    pub(crate) trust: Trust,
    pub(crate) wire: Wire,
    /// The flows that have had traffic since the last report.
    pub(crate) active: Vec<FlowKey>,
    /// The flows of [`Settings::unhooked_cgroup`], in their turn to be asked about.
    pub(crate) unhooked: VecDeque<FlowKey>,
    pub(crate) unseen_sends: UnseenSends,
    pub(crate) losses: Losses,
    pub(crate) gaps: Vec<Gap>,
    /// When the probe was last read.
    pub(crate) read_at: Duration,
    pub(crate) reported_at: Duration,
    pub(crate) swept_at: Duration,
    pub(crate) next_seq: u64,
    addresses: HashSet<IpAddr>,
    next_id: u64,
}

impl Tracker {
    /// The reason of the gap that lasts until conntrack has been listed again.
    pub const EVENTS_LOST: &str = "conntrack events were dropped";

    pub fn new(settings: Settings, now: Clock) -> Self {
        Self {
            flows: FlowTable::default(),
            nat: NatTable::new(settings.max_connections, settings.timeouts, now),
            elders: Elders::default(),
            names: Names::new(settings.cluster_name.clone(), &settings.node),
            unjoined: Unjoined::default(),
            homes: Homes::default(),
            trust: Trust::default(),
            wire: Wire::default(),
            active: Vec::new(),
            unhooked: VecDeque::new(),
            cluster: ClusterView::default(),
            unconfirmed: Unconfirmed::default(),
            dns: Dns::default(),
            unseen_sends: UnseenSends::default(),
            losses: Losses::default(),
            gaps: Vec::new(),
            read_at: now.monotonic,
            reported_at: now.monotonic,
            swept_at: now.monotonic,
            next_seq: 1,
            addresses: HashSet::new(),
            next_id: now.timestamp().millis().cast_unsigned() << ID_BITS_PER_MILLISECOND,
            settings,
        }
    }

    /// The node's own addresses.
    pub fn set_addresses(&mut self, addresses: HashSet<IpAddr>) {
        self.addresses = addresses;
    }

    pub fn on_event(&mut self, event: Event, now: Clock) {
        if !self.nat.on_event(event, now) {
            self.entry_dropped(now);
        }
    }

    /// An entry that a look-up found.
    pub fn on_found(&mut self, entry: Translation, now: Clock) {
        self.nat.on_found(entry, now);
    }

    /// The whole table, at the start or after events were lost.
    pub fn on_listing(&mut self, entries: Vec<Translation>, now: Clock) {
        for _ in 0..self.nat.on_listing(entries, now) {
            self.entry_dropped(now);
        }
    }

    /// Conntrack's events since the previous round may be incomplete.
    pub fn on_events_lost(&mut self, now: Clock) {
        self.losses.conntrack_resyncs += 1;
        self.add_gap(Self::EVENTS_LOST, now);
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

    fn entry_dropped(&mut self, now: Clock) {
        self.losses.conntrack_entries_dropped += 1;
        self.add_gap("more conntrack entries than --max-connections", now);
    }

    pub fn is_node_address(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.addresses.contains(&ip)
    }

    /// The flow can carry nothing more.
    pub(crate) fn give_up(&mut self, key: Option<FlowKey>) {
        if let Some(flow) = key.and_then(|key| self.flows.touch(key)) {
            flow.closing.gone = true;
        }
    }

    /// Begins a flow. One past the limit keeps its counts, but ends with this round.
    pub(crate) fn open(
        &mut self,
        witness: Witness,
        tuple: Tuple,
        direction: Direction,
        first: Duration,
        now: Clock,
    ) -> FlowKey {
        self.next_id = self.next_id.wrapping_add(1);
        let record = self.names.blank_record(FlowId(self.next_id), tuple, direction, now.timestamp_of(first));
        let mut flow = Flow::new(record, witness, first, now.monotonic);
        // Datagrams and forwarded packets cost their sender nothing, and must not crowd out TCP sockets.
        let limit = self.settings.max_connections;
        let is_stream = matches!(witness, Witness::Stream { .. } | Witness::Listener { .. });
        if self.flows.len() >= if is_stream { limit } else { limit - limit / 8 } {
            self.add_gap("more open connections than --max-connections", now);
            self.losses.records_cut_short += 1;
            flow.closing.cut = true;
        }
        let key = self.flows.insert(flow);
        self.active.push(key);
        if witness.is_socket()
            && witness.cgroup() == self.settings.unhooked_cgroup
            && self.unhooked.len() < limit
        {
            self.unhooked.push_back(key);
        }
        key
    }
}
