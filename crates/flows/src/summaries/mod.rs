//! What becomes of the connections of a tenant that has used up its share: they go into summaries, flows that each
//! stand for many. A summary keeps the owner and the bytes, and as much of the two ends as there is room for.

mod holds;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use podwire_model::nat::Translation;
use podwire_model::sockets::{Role, Row, RowKind};
use podwire_model::survey::{Socket, SocketUse};
use podwire_model::{Clock, Direction, Endpoint, Gap, Outcome, Proto, Tuple};

use self::holds::Holds;
use crate::Tracker;
use crate::fair::{Priority, Shares, Tenant};
use crate::flow::{CountSource, Flow};
use crate::nat::Claim;
use crate::preexisting::direction_of;
use crate::table::FlowKey;

/// A summary ends after this long without traffic, so that it is a candidate for little more than its own time.
pub(crate) const SUMMARY_PATIENCE: Duration = Duration::from_secs(10);
/// A summary whose connections are idle tells the history this often that they live.
const HEARTBEAT: Duration = Duration::from_secs(4);
/// Connections that are held, for each of `max_connections`.
const HOLDS: usize = 3;
/// One for this many of `max_connections` may be a summary that knows its peer's address.
const CONNECTIONS_TO_A_SUMMARY: usize = 16;
/// A tenant's summaries beyond those, for each step by which they get wider.
const SPARE: usize = 64;
/// A peer's port is worth keeping from this many rows in a round on. A scan never comes back to one so often.
const REPEATS: u8 = 8;
/// How long after its rows an entry or the other end of a connection may be looked at.
const LAG: Duration = Duration::from_secs(3);

type Key = (Tenant, Direction, Tuple);

pub(crate) struct Summaries {
    open: HashMap<Key, FlowKey>,
    shares: Shares,
    /// Past this many, only a tenant's first is opened.
    limit: usize,
    repeats: HashMap<Key, u8>,
    /// When a socket last went into a summary with each local end.
    addresses: HashMap<(Endpoint, Proto), Duration>,
    pub sockets: Holds,
    /// Only those that no socket speaks for.
    pub entries: Holds,
    hasher: RandomState,
    /// When an entry last found no room.
    refused_at: Option<Duration>,
}

impl Summaries {
    pub(crate) fn new(max_connections: usize) -> Self {
        let fine = max_connections / CONNECTIONS_TO_A_SUMMARY;
        let (open, repeats, addresses, hasher, refused_at) = Default::default();
        let [sockets, entries] = [(); 2].map(|()| Holds::new(HOLDS * max_connections));
        Self {
            open,
            shares: Shares::new(fine),
            limit: 2 * fine + 16 * SPARE,
            repeats,
            addresses,
            sockets,
            entries,
            hasher,
            refused_at,
        }
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = FlowKey> {
        self.open.values().copied()
    }

    /// Whether a socket at `local` that has no flow may have its bytes in a summary.
    pub(crate) fn cover(&self, local: Endpoint, proto: Proto) -> bool {
        [local, any_port(local)].iter().any(|end| self.addresses.contains_key(&(*end, proto)))
    }

    /// Whether a packet that left just now may have an entry that we have not kept.
    pub(crate) fn have_taken_an_entry(&self, now: Clock) -> bool {
        self.refused_at.is_some_and(|at| now.monotonic < at + LAG)
    }

    pub(crate) fn end_round(&mut self, now: Clock) {
        self.repeats = HashMap::new();
        self.addresses.retain(|_, at| now.monotonic < *at + LAG);
    }

    pub(crate) fn forget(&mut self, key: FlowKey, flow: &Flow) {
        let of = (flow.tenant, flow.record.direction, flow.tuple());
        if self.open.get(&of) == Some(&key) {
            self.open.remove(&of);
        }
        self.shares.give_back(flow.tenant);
    }

    /// The narrowest tuple for which a summary is open, or may be opened. `None` if there is no room at all.
    fn choose(&mut self, tenant: Tenant, direction: Direction, tuple: Tuple) -> Option<Tuple> {
        let Tuple { src: local, dst: remote, proto } = tuple;
        let of = |src, dst| Tuple { src, dst, proto };
        let held = self.shares.held(tenant);
        let has_room = self.shares.has_room(tenant, Priority::Normal);
        let has_spare = |steps: usize| self.open.len() < self.limit && held < self.limit / 4 + steps * SPARE;
        let (client, nowhere) = (any_port(local), any_port(any_address(remote)));
        let narrow = match direction {
            _ if remote.ip.is_loopback() => {
                let loopback = any_port(Endpoint { ip: loopback_like(remote.ip), ..remote });
                return Some(of(loopback, loopback));
            }
            Direction::In => [
                (of(local, any_port(remote)), has_room),
                (of(local, nowhere), has_spare(0)),
                (of(client, nowhere), has_spare(1)),
            ],
            Direction::Out => {
                let repeats = self.repeats.entry((tenant, direction, of(client, remote))).or_default();
                *repeats = repeats.saturating_add(1);
                [
                    (of(client, remote), has_room && *repeats >= REPEATS),
                    (of(client, any_port(remote)), has_room),
                    (of(client, any_address(remote)), has_spare(0) && remote.port != Some(0)),
                ]
            }
            Direction::Forward => [(of(nowhere, nowhere), true); 3],
            Direction::Unknown => [(of(client, nowhere), has_spare(1)); 3],
        };
        let wide = [
            (of(client, nowhere), has_spare(1)),
            (of(nowhere, nowhere), self.open.len() < 2 * self.limit || held == 0),
        ];
        let is_open = |tuple: Tuple| self.open.contains_key(&(tenant, direction, tuple));
        narrow.into_iter().chain(wide).find(|(tuple, may_open)| *may_open || is_open(*tuple)).map(|it| it.0)
    }
}

impl Tracker {
    /// `tuple` is the socket's own.
    pub(crate) fn summarise_row(&mut self, row: &Row, tuple: Tuple, now: Clock) {
        self.losses.records_cut_short += 1;
        let direction = match row.kind {
            RowKind::Summary | RowKind::Stream { role: Role::Unknown, .. } => Direction::Unknown,
            _ if is_served(row) => Direction::In,
            _ => Direction::Out,
        };
        let (tenant, source) =
            (Tenant::Cgroup(row.cgroup), CountSource::Summary { cgroup: Some(row.cgroup) });
        let Some(key) = self.summary(tenant, source, direction, tuple, row.first, now) else {
            self.losses.overflow_bytes += row.counts.bytes();
            self.losses.overflow_packets += row.counts.packets();
            return;
        };
        self.hold_socket(key, row, now);
        if let Some((&id, tracked)) =
            self.nat.ids_with(tuple).last().and_then(|id| Some((id, self.nat.get(*id)?)))
        {
            let side = tracked.side_of(tuple);
            self.note_translation(key, tuple, tracked.tuples_of(side).translated);
            self.hand_to_socket(Claim { id, side });
        }
        let Some(flow) = self.flows.touch(key) else { return };
        self.summaries.addresses.insert((flow.record.local, tuple.proto), now.monotonic);
        flow.add(row.counts, row.last);
        flow.netns = flow.netns.or(row.netns);
        let totals = flow.record.counts.unwrap_or_default();
        if totals.tx_packets > 0 && row.received.plain {
            flow.record.outcome = Outcome::Established;
        }
        if let Some(process) = row.process.filter(|_| flow.record.owner.pid.is_none()) {
            self.namer.names.sign(&mut flow.record.owner, process, self.executables.get(&process.pid));
        }
    }

    /// Whether a socket that has no flow may be one that found no room.
    pub(crate) fn may_be_in_a_summary(&self, socket: &Socket) -> bool {
        self.summaries.shares.held(Tenant::Cgroup(socket.cgroup)) > 0
    }

    /// For a TCP socket that a survey found, and that has no flow.
    pub(crate) fn summarise_socket(&mut self, socket: &Socket, now: Clock) {
        if !matches!(socket.usage, SocketUse::Connected(_))
            || self.summaries.sockets.renew(socket.cookie, now.monotonic)
        {
            return;
        }
        let direction = direction_of(socket.usage);
        let (tenant, source) =
            (Tenant::Cgroup(socket.cgroup), CountSource::Summary { cgroup: Some(socket.cgroup) });
        let Some(key) = self.summary(tenant, source, direction, socket.tuple, now.monotonic, now) else {
            return;
        };
        self.summaries.sockets.hold(Some(socket.cookie), key, now.monotonic);
        if let Some(flow) = self.flows.touch(key) {
            (flow.netns, flow.record.outcome) = (flow.netns.or(socket.netns), Outcome::Established);
        }
    }

    /// For an entry that has no room. Its address stays a candidate, though nothing is counted.
    pub(crate) fn summarise_entry(&mut self, entry: &Translation, may_have_a_socket: bool, now: Clock) {
        self.losses.conntrack_entries_dropped += 1;
        self.summaries.refused_at = Some(now.monotonic);
        let (tenant, direction) = self.nat.tenant_of(entry);
        let tenant = if direction == Direction::Forward { Tenant::PASSING } else { tenant };
        let (original, reply) = (entry.key.original, entry.reply);
        let (tuple, translated) = if direction == Direction::In {
            (reply, original.reversed())
        } else {
            (original, reply.reversed())
        };
        let has_sockets =
            may_have_a_socket && self.nat.has_sockets(tuple.src.ip) && direction != Direction::Forward;
        // It was made some time since the previous round.
        let Some(key) =
            self.summary(tenant, CountSource::Summary { cgroup: None }, direction, tuple, self.read_at, now)
        else {
            return;
        };
        self.prolong(Some(key), now.monotonic);
        self.note_translation(key, tuple, translated);
        if let Some(flow) = self.flows.touch(key).filter(|_| !has_sockets) {
            flow.record.counts = None;
            if !entry.progress.closed {
                self.summaries.entries.hold(
                    Some(self.summaries.hasher.hash_one(entry.key)),
                    key,
                    now.monotonic,
                );
            }
        }
    }

    /// Widens a summary to be found by the ends that NAT gives one of its connections.
    fn note_translation(&mut self, key: FlowKey, own: Tuple, translated: Tuple) {
        let outside = Some(any_port(translated.src))
            .filter(|end| end.ip != own.src.ip && !self.is_node_address(end.ip));
        let Some(Flow { record, .. }) = self.flows.touch(key) else { return };
        record.backend_unknown |= translated.dst != own.dst;
        record.outside_unknown |= translated.src != own.src;
        if let Some(outside) = outside {
            record.outside = Some(if record.outside.is_none_or(|known| known == outside) {
                outside
            } else {
                any_address(outside)
            });
        }
    }

    fn summary(
        &mut self,
        tenant: Tenant,
        source: CountSource,
        direction: Direction,
        tuple: Tuple,
        first: Duration,
        now: Clock,
    ) -> Option<FlowKey> {
        let Some(tuple) = self.summaries.choose(tenant, direction, tuple) else {
            self.add_gap("too many tenants had too many connections (see --max-memory)", now);
            return None;
        };
        let known = self.summaries.open.get(&(tenant, direction, tuple)).copied();
        if known.and_then(|key| self.flows.get(key)).is_some_and(|flow| !flow.is_closed()) {
            return known;
        }
        let may_be_translated =
            !tuple.dst.ip.is_loopback() && (direction != Direction::In || self.may_be_published(tuple.src));
        let mut flow = self.new_flow(tenant, source, tuple, direction, first, now);
        (flow.record.summary, flow.record.outside_unknown) = (true, may_be_translated);
        flow.record.backend_unknown = !tuple.dst.ip.is_loopback() && self.trust.has_hidden_nat();
        let key = self.flows.insert(flow);
        self.summaries.open.insert((tenant, direction, tuple), key);
        self.summaries.shares.take(tenant);
        Some(key)
    }

    /// Whether clients may know a server by one of the node's addresses.
    fn may_be_published(&self, server: Endpoint) -> bool {
        server.port == Some(0) || self.trust.has_hidden_nat() || self.nat.is_published(server)
    }
}

/// Tells those who add up a summary's tenant that its groups are coarse.
pub(crate) fn gap_of(summary: &Flow, since: Duration, now: Clock) -> Gap {
    let since = if summary.record.counts.is_none() { since.saturating_sub(HEARTBEAT) } else { since };
    let (record, from) = (&summary.record, now.timestamp_of(since.max(summary.first).min(summary.last)));
    Gap::of_summaries(
        &record.owner.identity.tenant(),
        record.counts.is_some(),
        from,
        now.timestamp_of(summary.last),
    )
}

/// Traffic inside a pod matters least, and so do a server's single clients, whose own nodes know them.
pub(crate) fn priority(row: &Row) -> Priority {
    match row.kind {
        _ if row.tuple.dst.ip.is_loopback() => Priority::Low,
        RowKind::Stream { .. } | RowKind::Handshake { .. } => Priority::High,
        _ if is_served(row) => Priority::Low,
        _ => Priority::Normal,
    }
}

fn is_served(row: &Row) -> bool {
    match row.kind {
        RowKind::Stream { role, .. } => role == Role::Accepted,
        RowKind::Handshake { .. } => true,
        RowKind::Datagram { .. } => !row.sent_first,
        RowKind::Raw | RowKind::Summary => false,
    }
}

fn any_port(end: Endpoint) -> Endpoint {
    Endpoint { port: end.port.and(Some(0)), ..end }
}

fn any_address(end: Endpoint) -> Endpoint {
    let ip = if end.ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    Endpoint { ip, ..end }
}

fn loopback_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}
