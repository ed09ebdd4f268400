//! A model of a node's data plane, which knows what really left the node and tells the tracker what a kernel would.

use std::convert::Infallible;

use podwire_model::Endpoint;
use podwire_model::nat::Source;
use podwire_model::sockets::{Sighting, SightingKind};
use podwire_model::survey::{Opener, Socket, SocketUse, Survey};

use super::*;

pub(super) const TENANTS: u64 = 3;
pub(super) const NODE: &str = "192.0.2.11";
/// So few that they pass from tenant to tenant.
const OUTSIDE_PORTS: u16 = 4;
/// How long a mapping outlasts its latest packet, at the least.
pub(super) const MAPPING_LIFE: Duration = Duration::from_secs(11);

/// What a node does to new connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Plane {
    Routed,
    Netfilter,
    /// NAT after conntrack, if that runs at all.
    Beyond {
        is_tracked: bool,
        map: Map,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Map {
    True,
    Lying,
    Absent,
}

pub(super) struct Connection {
    pub tenant: u64,
    own: Tuple,
    pub plane: Plane,
    pub wire: Option<Tuple>,
    entry: Option<Translation>,
    last: Duration,
    pub is_open: bool,
}

/// A line of a server's log.
#[derive(Clone, Copy, Debug)]
pub(super) struct Logged {
    pub tenant: u64,
    pub wire: Tuple,
    pub at: Duration,
    /// Nothing hides its translation.
    pub is_visible: bool,
}

#[derive(Default)]
pub(super) struct Network {
    /// By cookie.
    pub connections: Vec<Connection>,
    pub log: Vec<Logged>,
    pub events: Vec<Event>,
    pub readout: Readout,
    next_port: u16,
}

impl Network {
    pub(super) fn open(&mut self, tenant: u64, own: Tuple, plane: Plane, at: Duration, is_sampled: bool) {
        let is_taken = |other: &Connection| other.own == own && (other.is_open || other.wire.is_some());
        if !self.connections.iter().any(is_taken) {
            self.connections.push(Connection {
                tenant,
                own,
                plane,
                wire: None,
                entry: None,
                last: at,
                is_open: true,
            });
            self.packet(self.connections.len() - 1, at, is_sampled, true);
        }
    }

    pub(super) fn send(&mut self, index: usize, at: Duration, is_sampled: bool) {
        if self.connections.get(index).is_some_and(|it| it.is_open) {
            self.packet(index, at, is_sampled, false);
        }
    }

    pub(super) fn close(&mut self, index: usize, at: Duration) {
        let Some(connection) = self.connections.get(index).filter(|it| it.is_open) else { return };
        if connection.own.proto == Proto::TCP {
            self.packet(index, at, false, false);
            let row = self.readout.rows.pop().unwrap();
            self.readout.rows.push(with_fins(row));
            self.connections[index].entry.iter_mut().for_each(|entry| entry.progress.closed = true);
        }
        self.connections[index].is_open = false;
        self.readout.releases.push(Release { cookie: cookie(index), at, state: SocketState::Closed });
    }

    /// A firewall drops its SYN before conntrack has made an entry.
    pub(super) fn attempt(&mut self, tenant: u64, own: Tuple, at: Duration) {
        let (cookie, state) = (cookie(10_000 + at.as_millis() as usize), SocketState::Connecting);
        let syn = connecting(cookie, own, at, at);
        self.readout.rows.push(Row { cgroup: cgroup(tenant), received: Flags::default(), ..syn });
        self.readout.releases.push(Release { cookie, at, state });
    }

    /// Netfilter finds a packet invalid, and lets it go as it is.
    pub(super) fn leak(&mut self, index: usize, at: Duration) {
        let is_tracked = |it: &&Connection| {
            it.is_open && it.plane == Plane::Netfilter && it.own.proto == Proto::TCP && it.entry.is_some()
        };
        if let Some(&Connection { own, .. }) = self.connections.get(index).filter(is_tracked) {
            let kind = SightingKind::Sent { cookie: cookie(index), sent: own };
            self.readout.sightings.push(Sighting { at, tuple: own, kind });
        }
    }

    /// NAT forgets the connections that have been quiet for long enough.
    pub(super) fn collect(&mut self, at: Duration) {
        for connection in self.connections.iter_mut().filter(|it| at > it.last + MAPPING_LIFE) {
            connection.wire = None;
            let ended =
                connection.entry.take().map(|entry| Translation { stopped: Some(BOOT + at), ..entry });
            self.events.extend(ended.map(Event::Destroyed));
        }
    }

    pub(super) fn entries(&self) -> Vec<Translation> {
        self.connections.iter().filter_map(|it| it.entry.clone()).collect()
    }

    pub(super) fn survey(&self) -> Survey {
        let open = self.connections.iter().enumerate().filter(|(_, it)| it.is_open);
        let sockets = open.map(|(index, it)| Socket {
            cookie: cookie(index),
            cgroup: cgroup(it.tenant),
            netns: None,
            tuple: it.own,
            usage: SocketUse::Connected(Opener::Local),
            process: None,
        });
        Survey { sockets: sockets.collect(), ..Survey::default() }
    }

    fn packet(&mut self, index: usize, at: Duration, is_sampled: bool, is_first: bool) {
        let Connection { tenant, own, plane, wire, .. } = self.connections[index];
        let wire = wire.unwrap_or_else(|| self.map(index, at));
        self.connections[index].last = at;
        let (cookie, answered) = (cookie(index), at + Duration::from_micros(100));
        let row = match own.proto {
            Proto::TCP if is_first => connecting(cookie, own, at, answered),
            Proto::TCP => connected(cookie, own, at, answered),
            _ => row(RowKind::Datagram { port: own.src.port }, cookie, own, at, answered),
        };
        self.readout.rows.push(Row { cgroup: cgroup(tenant), ..row });
        let sighting = Sighting { at, tuple: wire, kind: SightingKind::Sent { cookie, sent: own } };
        self.readout.sightings.extend(is_sampled.then_some(sighting));
        self.log.push(Logged { tenant, wire, at, is_visible: is_sampled || plane == Plane::Netfilter });
    }

    fn map(&mut self, index: usize, at: Duration) -> Tuple {
        let Connection { own, plane, .. } = self.connections[index];
        self.next_port += 1;
        let from = |port| Tuple { src: Endpoint::new(NODE.parse().unwrap(), Some(port)), ..own };
        let ports =
            (0..OUTSIDE_PORTS).map(|step| 50000 + (self.next_port + step) % OUTSIDE_PORTS).chain(51000..);
        let free = ports.map(from).find(|wire| self.connections.iter().all(|it| it.wire != Some(*wire)));
        let wire = if plane == Plane::Routed { own } else { free.unwrap() };
        let tracked = match plane {
            Plane::Routed | Plane::Netfilter => Some(wire),
            Plane::Beyond { is_tracked, .. } => is_tracked.then_some(own),
        };
        let new = tracked.map(|tracked| entry(own, tracked.reversed()));
        self.events.extend(new.clone().map(Event::New));
        let progress = Progress { answered: true, assured: true, ..Progress::default() };
        let started = Some(BOOT + at + Duration::from_micros(10));
        self.connections[index].entry = new.map(|new| Translation { started, progress, ..new });
        *self.connections[index].wire.insert(wire)
    }
}

impl Source for Network {
    type Error = Infallible;

    fn find(&mut self, tuple: Tuple) -> Result<Option<Translation>, Infallible> {
        let reported = |it: &Connection| match (it.plane, it.wire.filter(|_| it.own == tuple)?) {
            (Plane::Beyond { map: Map::True, .. }, wire) => Some(wire),
            (Plane::Beyond { map: Map::Lying, .. }, wire) => {
                Some(Tuple { src: Endpoint { port: wire.src.port.map(|port| port ^ 1), ..wire.src }, ..wire })
            }
            _ => None,
        };
        Ok(self.connections.iter().find_map(reported).map(|wire| entry(tuple, wire.reversed())))
    }
}

pub(super) fn cgroup(tenant: u64) -> u64 {
    CGROUP + 1 + tenant
}

fn cookie(index: usize) -> u64 {
    100 + index as u64
}
