//! Turns the probe's rows into flows.

use std::time::Duration;

use podwire_directory::Directory;
use podwire_model::sockets::{ProcessName, Readout, Release, Rewrite, Role, Row, RowKind};
use podwire_model::{Clock, Direction, Gap, Proto, Tuple, is_a_resolvers_port};

use crate::Tracker;
use crate::fair::Tenant;
use crate::flow::{CountSource, Flow};
use crate::naming::keeps_its_peer;
use crate::path::Basis;

use crate::summaries::priority;
use crate::table::FlowKey;

/// The flows of one socket that are examined for a rewrite or a look-up.
pub(crate) const LATEST_PEERS: usize = 64;
/// Rounds this far apart may put bytes in another minute than their own.
const STANDSTILL: Duration = Duration::from_secs(10);

impl Tracker {
    /// The tuples of new connections for which no entry is waiting. Most often there is none, but the
    /// kernel may be reusing an old entry, or the table may be a file that has to be read again.
    pub fn unmatched(&self, readout: &Readout) -> Vec<Tuple> {
        let (mut tuples, mut shares) = (Vec::new(), self.flows.shares.clone());
        for row in &readout.rows {
            let is_new = match row.kind {
                RowKind::Stream { role, .. } => {
                    role == Role::Connecting || self.flows.with_cookie(row.cookie).next().is_none()
                }
                RowKind::Handshake { .. } => row.received.syn,
                RowKind::Datagram { .. } | RowKind::Raw => {
                    !is_overheard(row) && self.datagram_flow(row.cookie, self.own_tuple(row)).is_none()
                }
                RowKind::Summary => false,
            };
            if !is_new || !shares.has_room(Tenant::Cgroup(row.cgroup), priority(row)) {
                continue;
            }
            shares.take(Tenant::Cgroup(row.cgroup));
            if !row.tuple.dst.ip.is_loopback() && !self.nat.has_unclaimed(self.own_tuple(row)) {
                tuples.push(row.tuple);
                if may_be_translated(row) && self.is_node_address(row.tuple.src.ip) {
                    tuples.push(row.tuple.reversed());
                }
            }
        }
        tuples
    }

    /// `now` is from just before the probe was read.
    pub fn on_readout(&mut self, readout: Readout, directory: &Directory, now: Clock) {
        self.dns.skipped += readout.dns_dropped;
        if now.monotonic > self.read_at + STANDSTILL {
            self.add_gap(Gap::STOOD_STILL, now);
        }
        if readout.overflow_packets > 0 {
            self.losses.overflow_bytes += readout.overflow_bytes;
            self.losses.overflow_packets += readout.overflow_packets;
            self.add_gap("the eBPF tables were full (see --table-rows)", now);
        }
        self.executables = readout.executables;
        let mut unjoined: Vec<_> =
            readout.rows.iter().filter_map(|row| self.on_row(row, directory, now)).collect();
        unjoined.sort_unstable();
        unjoined.dedup();
        // Only now is it known how long each connection lasted, and which have a successor.
        for key in unjoined {
            self.join(key, now);
        }
        for rewrite in readout.rewrites {
            self.on_rewrite(rewrite);
        }
        self.wire.add(readout.sightings);
        for release in readout.releases {
            self.on_release(release);
        }
        self.read_at = now.monotonic;
        self.hellos.expire(now.monotonic);
    }

    /// Returns the row's flow if it needs a conntrack entry.
    fn on_row(&mut self, row: &Row, directory: &Directory, now: Clock) -> Option<FlowKey> {
        let key = match row.kind {
            RowKind::Stream { role, .. } => self.stream_of(row, role, now)?,
            RowKind::Handshake { sequence } => self.handshake_of(row, sequence, now)?,
            RowKind::Datagram { .. } | RowKind::Raw => self.datagram_of(row, directory, now)?,
            RowKind::Summary => {
                self.summarise_row(row, row.tuple, now);
                return None;
            }
        };
        let flow = self.flows.touch(key)?;
        flow.add_row(row);
        if let Some(name) = self.hellos.take(row.cookie) {
            let record = &mut flow.record;
            record.dns =
                record.dns.take().or_else(|| (record.direction == Direction::Out).then(|| name.clone()));
            record.sni = Some(name);
        }
        if flow.record.direction == Direction::In && flow.record.local.port.is_some_and(is_a_resolvers_port) {
            self.dns.failures.on_serving(row.cgroup, row.last);
        }
        flow.netns = flow.netns.or_else(|| self.preexisting.netns_of(row.cookie));
        // The listener's process does not outrank the one that accepted, nor a reader the writer.
        let speaks_for_owner = match row.kind {
            RowKind::Stream { .. } => true,
            RowKind::Handshake { .. } | RowKind::Summary => false,
            RowKind::Datagram { .. } | RowKind::Raw => row.counts.tx_packets > 0,
        };
        let owner = &mut flow.record.owner;
        let is_news = |process: &ProcessName| {
            speaks_for_owner && flow.signer != Some((process.pid, process.uid)) || owner.pid.is_none()
        };
        if let Some(process) = row.process.filter(is_news) {
            self.namer.names.sign(owner, process, self.executables.get(&process.pid));
            flow.signer = Some((process.pid, process.uid));
        } else if let Some(process) = self.preexisting.process_of(row).filter(|_| owner.pid.is_none()) {
            process.sign(owner);
        }
        self.active.push(key);
        let awaits_pick_up = flow.path.basis == Basis::Memory && flow.record.proto == Proto::TCP;
        (flow.claim.is_none() && !awaits_pick_up).then_some(key)
    }

    /// Without room for its flow, the row goes into a summary.
    fn admit(
        &mut self,
        source: CountSource,
        tuple: Tuple,
        direction: Direction,
        row: &Row,
        now: Clock,
    ) -> Option<FlowKey> {
        let tenant = Tenant::Cgroup(row.cgroup);
        if !self.flows.shares.has_room(tenant, priority(row)) {
            self.summarise_row(row, tuple, now);
            return None;
        }
        self.release_socket(row.cookie, row.first);
        Some(self.open(tenant, source, tuple, direction, row.first, now))
    }

    fn stream_of(&mut self, row: &Row, role: Role, now: Clock) -> Option<FlowKey> {
        let source = CountSource::Stream { cgroup: row.cgroup, cookie: row.cookie };
        let known = self
            .flows
            .with_cookie(row.cookie)
            .next()
            .filter(|(_, flow)| flow.record.end.is_none())
            .map(|(key, _)| key);
        match (role, known) {
            (Role::Connecting, _) => {
                self.flows.give_up(known);
                return self.open_connection(source, row.tuple, Direction::Out, row, now);
            }
            (_, Some(key)) => return Some(key),
            _ => {}
        }
        let handshake = self
            .latest_in_cgroup(row.tuple, row.cgroup)
            .filter(|(_, flow)| matches!(flow.source, CountSource::Listener { .. }));
        if let Some((key, _)) = handshake {
            self.flows.accept(key, row.cgroup, row.cookie);
            return Some(key);
        }
        let direction = match role {
            Role::Connecting | Role::Connected => Direction::Out,
            Role::Accepted => Direction::In,
            Role::Unknown => Direction::Unknown,
        };
        self.admit(source, row.tuple, direction, row, now)
    }

    fn handshake_of(&mut self, row: &Row, sequence: u32, now: Clock) -> Option<FlowKey> {
        let tuple = self.own_tuple(row);
        let repeats = |flow: &Flow| matches!(flow.source, CountSource::Listener { sequence: known, .. } if known == sequence);
        match self.latest_in_cgroup(tuple, row.cgroup) {
            Some((key, flow)) if !row.received.syn || repeats(flow) => Some(key),
            _ => {
                let source = CountSource::Listener {
                    cgroup: row.cgroup,
                    sequence,
                    syn_received: false,
                    syn_sent: false,
                };
                self.open_connection(source, tuple, Direction::In, row, now)
            }
        }
    }

    /// A SYN shows that the previous connection with its tuple is over, whether or not we saw it close.
    fn open_connection(
        &mut self,
        source: CountSource,
        tuple: Tuple,
        direction: Direction,
        row: &Row,
        now: Clock,
    ) -> Option<FlowKey> {
        self.flows.give_up(self.latest_in_cgroup(tuple, row.cgroup).map(|(key, _)| key));
        self.admit(source, tuple, direction, row, now)
    }

    fn datagram_of(&mut self, row: &Row, directory: &Directory, now: Clock) -> Option<FlowKey> {
        let tuple = self.own_tuple(row);
        match self.datagram_flow(row.cookie, tuple) {
            Some(key)
                if keeps_its_peer(&self.flows, key, directory, now.timestamp_of(row.first))
                    && self.keeps_its_translation(key, row, now) =>
            {
                return Some(key);
            }
            None if is_overheard(row) => return None,
            outdated => self.flows.give_up(outdated),
        }
        // Ping sockets and scanners only ever ask.
        let always_asks =
            row.counts.tx_packets > 0 && (row.kind == RowKind::Raw || tuple.proto == Proto::ICMP);
        let direction = match self.preexisting.direction_of(row.cookie) {
            Some(direction) => direction,
            None if row.sent_first || always_asks => Direction::Out,
            None => Direction::In,
        };
        let source = CountSource::Datagram { cgroup: row.cgroup, cookie: row.cookie };
        let key = self.admit(source, tuple, direction, row, now)?;
        self.resume(key);
        Some(key)
    }

    fn on_rewrite(&mut self, Rewrite { cookie, dialled, reached }: Rewrite) {
        // A socket can have thousands of peers, but a rewritten one is among its latest.
        let latest =
            self.flows.with_cookie(cookie).take(LATEST_PEERS).find(|(_, flow)| flow.tuple().dst == reached);
        let is_news =
            |flow: &&mut Flow| flow.path.reached.is_none() && flow.record.direction == Direction::Out;
        if let Some(flow) = latest.map(|(key, _)| key).and_then(|key| self.flows.touch(key)).filter(is_news) {
            flow.set_dialled(dialled);
        }
    }

    fn on_release(&mut self, release: Release) {
        self.preexisting.forget(release.cookie);
        self.dns.forget_socket(release.cookie);
        self.release_socket(release.cookie, release.at);
        let keys: Vec<_> = self.flows.with_cookie(release.cookie).map(|(key, _)| key).collect();
        for key in keys {
            if let Some(flow) = self.flows.touch(key) {
                flow.release(release);
            }
        }
    }

    /// A row's tuple as its socket has it.
    fn own_tuple(&self, row: &Row) -> Tuple {
        let own_port = if let RowKind::Datagram { port } = row.kind { port } else { None };
        may_be_translated(row)
            .then(|| self.nat.untranslated(row.tuple, own_port))
            .flatten()
            .unwrap_or(row.tuple)
    }

    fn datagram_flow(&self, cookie: u64, tuple: Tuple) -> Option<FlowKey> {
        let is_it = |flow: &Flow| {
            flow.source.cookie() == Some(cookie) && flow.record.end.is_none() && !flow.closing.gone
        };
        self.flows.of_sockets_with(tuple).find(|(_, flow)| is_it(flow)).map(|(key, _)| key)
    }

    /// Pods have the same loopback addresses, so a tuple alone does not name a TCP connection.
    fn latest_in_cgroup(&self, tuple: Tuple, cgroup: u64) -> Option<(FlowKey, &Flow)> {
        let is_stream =
            |flow: &Flow| !matches!(flow.source, CountSource::Datagram { .. }) && flow.record.end.is_none();
        self.flows
            .of_sockets_with(tuple)
            .find(|(_, flow)| flow.source.cgroup() == Some(cgroup) && is_stream(flow))
    }
}

/// The egress hook runs after the NAT of the socket's own namespace.
fn may_be_translated(row: &Row) -> bool {
    row.sent_first && !matches!(row.kind, RowKind::Stream { .. })
}

/// A raw socket gets a copy of every packet of its protocol, whoever that is meant for.
fn is_overheard(row: &Row) -> bool {
    row.kind == RowKind::Raw
        && row.counts.tx_packets == 0
        && (row.tuple.proto.has_ports() || row.tuple.proto == Proto::ICMP)
}
