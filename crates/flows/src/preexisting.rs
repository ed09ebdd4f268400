//! Connections that are older than this run of the agent: their sockets, and their stored records.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroU64;
use std::time::Duration;

use podwire_model::sockets::{Row, RowKind};
use podwire_model::survey::{Opener, Process, Socket, SocketUse, Survey};
use podwire_model::{Change, Clock, Direction, FlowId, Outcome, Proto, Record, Signs, Tuple, Unfinished};

use crate::Tracker;
use crate::fair::{Priority, Tenant};
use crate::flow::CountSource;
use crate::nat::Claim;
use crate::path::Basis;
use crate::table::FlowKey;

#[derive(Default)]
pub(crate) struct Preexisting {
    /// By cookie, until each is released.
    sockets: HashMap<u64, Socket>,
    /// The process behind a cgroup's raw and ping sockets, if there is just one.
    portless: HashMap<u64, Option<Process>>,
    /// Stored records whose connections may yet show that they live, by tuple and anchor.
    unfinished: HashMap<(Tuple, Option<u64>), Unfinished>,
    wait_until: Duration,
    ended: Vec<Change>,
}

impl Preexisting {
    pub(crate) fn knows(&self, cookie: Option<u64>) -> bool {
        cookie.is_some_and(|cookie| self.sockets.contains_key(&cookie))
    }

    pub(crate) fn forget(&mut self, cookie: u64) {
        self.sockets.remove(&cookie);
    }

    /// The owner of a socket that the probe could not sign.
    pub(crate) fn process_of(&self, row: &Row) -> Option<&Process> {
        if row.kind == RowKind::Raw || row.tuple.proto == Proto::ICMP {
            return self.portless.get(&row.cgroup)?.as_ref();
        }
        self.sockets.get(&row.cookie)?.process.as_ref()
    }

    pub(crate) fn netns_of(&self, cookie: u64) -> Option<NonZeroU64> {
        self.sockets.get(&cookie)?.netns
    }

    pub(crate) fn direction_of(&self, cookie: u64) -> Option<Direction> {
        Some(direction_of(self.sockets.get(&cookie)?.usage))
            .filter(|direction| *direction != Direction::Unknown)
    }

    pub(crate) fn unfinished_ids(&self) -> impl Iterator<Item = FlowId> {
        self.unfinished.values().map(|stored| stored.record.id)
    }

    /// The ends of the stored records that have shown no sign of life.
    pub(crate) fn take_ended(&mut self, now: Clock) -> Vec<Change> {
        if now.monotonic >= self.wait_until {
            self.ended.extend(std::mem::take(&mut self.unfinished).into_values().map(Change::into_ended));
        }
        std::mem::take(&mut self.ended)
    }
}

impl Tracker {
    /// Takes on what was there before the agent. Conntrack's listing comes first.
    pub fn adopt(&mut self, survey: Survey, unfinished: Vec<Unfinished>, now: Clock) {
        let anchors: HashMap<_, _> =
            survey.sockets.iter().map(|socket| (self.anchor(socket.cookie), socket.tuple)).collect();
        let streams: HashSet<_> = survey.sockets.iter().map(|socket| socket.tuple).collect();
        self.preexisting.wait_until = now.monotonic + self.settings.idle_timeout;
        for stored in unfinished {
            // A stream's record has the address that it dialled, which may not be its socket's peer.
            let of_its_socket = stored.anchor.and_then(|anchor| anchors.get(&anchor)).copied();
            let is_rewritten = |tuple: &Tuple| {
                tuple.proto == Proto::TCP
                    && tuple.src == stored.record.local
                    && stored.record.backend.is_some()
            };
            let tuple = of_its_socket.filter(is_rewritten).unwrap_or(tuple_of(&stored.record));
            let may_live = match stored.anchor {
                Some(anchor) => of_its_socket.is_some() || self.has_entry_anchored(tuple, anchor),
                // An accepted connection that never carried a packet showed only its listener.
                None => stored.record.direction == Direction::In && streams.contains(&tuple),
            };
            let displaced = if may_live {
                self.preexisting.unfinished.insert((tuple, stored.anchor), stored)
            } else {
                Some(stored)
            };
            self.preexisting.ended.extend(displaced.map(Change::into_ended));
        }
        for (cgroup, process) in survey.portless {
            let only = self.preexisting.portless.entry(cgroup).or_insert_with(|| Some(process.clone()));
            only.take_if(|other| *other != process);
        }
        let mut datagram_sockets = HashMap::new();
        for socket in survey.sockets {
            if socket.tuple.proto == Proto::TCP && socket.usage != SocketUse::Waiting {
                self.adopt_stream(socket, now);
            } else {
                datagram_sockets.insert(
                    self.anchor(socket.cookie),
                    CountSource::Datagram { cgroup: socket.cgroup, cookie: socket.cookie },
                );
                self.preexisting.sockets.insert(socket.cookie, socket);
            }
        }
        let of_datagram_sockets = self
            .preexisting
            .unfinished
            .keys()
            .filter_map(|(tuple, anchor)| Some((*tuple, *anchor, *datagram_sockets.get(&(*anchor)?)?)));
        for (tuple, anchor, source) in of_datagram_sockets.collect::<Vec<_>>() {
            self.adopt_datagram(tuple, anchor, source, now);
        }
    }

    /// Ends the TCP flows whose sockets are gone although we saw no sign of it, as when the kernel's
    /// tables were full. The survey began at `began`.
    pub fn reconcile(&mut self, survey: &Survey, began: Clock) {
        if survey.trouble.is_some() {
            return;
        }
        let cookies: HashSet<_> = survey.sockets.iter().map(|socket| socket.cookie).collect();
        let tuples: HashSet<_> = survey.sockets.iter().map(|socket| socket.tuple).collect();
        let vanished = self.flows.all().filter(|(_, flow)| {
            let exists = match flow.source {
                CountSource::Stream { cookie, .. } => cookies.contains(&cookie),
                CountSource::Listener { .. } => {
                    tuples.contains(&flow.tuple()) || flow.record.outcome != Outcome::Established
                }
                CountSource::Datagram { .. }
                | CountSource::Conntrack { .. }
                | CountSource::Summary { .. } => true,
            };
            !exists && flow.last < began.monotonic
        });
        for key in vanished.map(|(key, _)| key).collect::<Vec<_>>() {
            self.flows.give_up(Some(key));
        }
        self.preexisting.sockets.retain(|cookie, _| cookies.contains(cookie));
        for socket in survey.sockets.iter().filter(|socket| socket.tuple.proto == Proto::TCP) {
            if self.may_be_in_a_summary(socket) && self.flows.of_sockets_with(socket.tuple).next().is_none() {
                self.summarise_socket(socket, began);
            }
        }
        self.summaries.sockets.sweep(began.monotonic);
    }

    fn adopt_stream(&mut self, socket: Socket, now: Clock) {
        let source = CountSource::Stream { cgroup: socket.cgroup, cookie: socket.cookie };
        let tenant = Tenant::Cgroup(socket.cgroup);
        if !self.flows.shares.has_room(tenant, Priority::High) {
            return self.summarise_socket(&socket, now);
        }
        let key = self.open(tenant, source, socket.tuple, direction_of(socket.usage), now.monotonic, now);
        if let Some(flow) = self.flows.touch(key) {
            flow.netns = socket.netns;
            let record = &mut flow.record;
            socket.process.iter().for_each(|process| process.sign(&mut record.owner));
            if socket.usage != SocketUse::Connecting {
                record.outcome = Outcome::Established;
            }
        }
        self.join(key, now);
        if let Some(flow) = self.flows.touch(key)
            && let Some(entry) = flow.claim.and_then(|claim| self.nat.get(claim.id))
        {
            flow.record.start = entry.born.map_or(flow.record.start, |born| now.timestamp_of(born));
            // The peer's address may have changed hands while the connection lay idle.
            flow.names.at = now.timestamp_of(entry.in_use_at);
        }
        self.resume(key);
    }

    /// Carries on with a stored record whose socket is still open, if its translation still stands.
    fn adopt_datagram(&mut self, tuple: Tuple, anchor: Option<u64>, source: CountSource, now: Clock) {
        let Some(stored) = self.preexisting.unfinished.get(&(tuple, anchor)) else { return };
        let record = &stored.record;
        let translated = Tuple { src: record.seen_as(), dst: record.true_remote(), proto: tuple.proto };
        let claim = self.nat.ids_with(tuple).iter().find_map(|id| {
            let tracked = self.nat.get(*id)?;
            let side = tracked.side_of(tuple);
            (tracked.tuples_of(side).translated == translated).then_some(Claim { id: *id, side })
        });
        if claim.is_none() && translated != tuple {
            self.preexisting
                .ended
                .extend(self.preexisting.unfinished.remove(&(tuple, anchor)).map(Change::into_ended));
            return;
        }
        let last = now.monotonic.saturating_sub(now.timestamp().since(stored.last_seen));
        let (direction, owner) = (record.direction, record.owner.clone());
        let tenant = source.cgroup().map_or(Tenant::PASSING, Tenant::Cgroup);
        if !self.flows.shares.has_room(tenant, Priority::Normal) {
            return;
        }
        let key = self.open(tenant, source, tuple, direction, last, now);
        if let Some(claim) = claim {
            self.claim(key, claim, now);
        }
        self.resume(key);
        if let Some(flow) = self.flows.touch(key) {
            flow.record.owner.take_process_of(owner);
        }
    }

    /// Lets a socket's new flow carry on with the record that the last run left open for it.
    pub(crate) fn resume(&mut self, key: FlowKey) {
        let Some(source) = self.flows.get(key).map(|flow| flow.source) else { return };
        self.resume_as(key, source.cookie().map(|cookie| self.anchor(cookie)));
        if matches!(source, CountSource::Stream { .. }) {
            self.take_over(key, None);
        }
    }

    pub(crate) fn resume_as(&mut self, key: FlowKey, anchor: Option<u64>) {
        if anchor.is_some() {
            self.take_over(key, anchor);
        }
    }

    fn take_over(&mut self, key: FlowKey, anchor: Option<u64>) {
        let Some(flow) = self.flows.get_mut(key) else { return };
        let Some(Change { record: stored, last_seen, .. }) =
            self.preexisting.unfinished.remove(&(flow.tuple(), anchor))
        else {
            return;
        };
        let (own, now) = (flow.tuple(), flow.translated_tuple());
        let before = Tuple { src: stored.seen_as(), dst: stored.true_remote(), proto: own.proto };
        if stored.remote != own.dst {
            flow.set_dialled(stored.remote);
        }
        // It has been given another translation since, and the old one must answer for its own time.
        if now != own && now != before {
            self.preexisting.ended.push(Change { record: stored, last_seen, anchor }.into_ended());
            return;
        }
        if now != before && flow.source.is_socket() {
            self.translate(key, before, Basis::Memory);
        }
        let Some(flow) = self.flows.get_mut(key) else { return };
        // Its latest packet is older than this run, so the next ends a pause.
        flow.path.has_slept = true;
        flow.path.old_doubts = [stored.outside_unknown, stored.backend_unknown];
        // That it has no NAT need not be earned again.
        flow.path.is_seen = before == own && flow.path.old_doubts == [false; 2];
        let record = &mut flow.record;
        (record.id, record.start, record.counts, record.dns) =
            (stored.id, stored.start, stored.counts, stored.dns);
        record.signs = Signs { rtt_us: record.signs.rtt_us.or(stored.signs.rtt_us), ..stored.signs };
        (record.sni, record.dns_query, record.dns_error) = (stored.sni, stored.dns_query, stored.dns_error);
        if stored.outcome == Outcome::Established {
            record.outcome = stored.outcome;
        }
        if record.direction != Direction::Forward && stored.direction != Direction::Forward {
            record.direction = stored.direction;
        }
        (flow.reported.stored, flow.reported.emitted) =
            (stored.counts.unwrap_or_default(), stored.counts.unwrap_or_default());
        flow.reported.emitted_before = true;
        flow.names.resume(record, stored.peer, stored.peer_unresolved);
    }

    /// Cookies and conntrack's times mean nothing after a reboot.
    pub(crate) fn anchor(&self, serial: u64) -> u64 {
        self.settings.boot_id ^ serial
    }

    pub(crate) fn anchor_of_birth(&self, started: Option<Duration>) -> Option<u64> {
        Some(self.anchor(started?.as_nanos().try_into().ok()?))
    }

    fn has_entry_anchored(&self, tuple: Tuple, anchor: u64) -> bool {
        let mut entries = self.nat.ids_with(tuple).iter().filter_map(|id| self.nat.get(*id));
        entries.any(|tracked| self.anchor_of_birth(tracked.entry.started) == Some(anchor))
    }
}

pub(crate) fn direction_of(usage: SocketUse) -> Direction {
    match usage {
        SocketUse::Connecting | SocketUse::Connected(Opener::Local) => Direction::Out,
        SocketUse::Connected(Opener::Remote) => Direction::In,
        SocketUse::Connected(Opener::Unknown) | SocketUse::Waiting => Direction::Unknown,
    }
}

fn tuple_of(record: &Record) -> Tuple {
    Tuple { src: record.local, dst: record.remote, proto: record.proto }
}
