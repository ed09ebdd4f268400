//! What a server and an agent have in common: gRPC calls, links, and the tunnels that pass through them.
//!
//! It reads no clock and opens no socket. Whoever drives it sets the time, says which sockets have changed, and
//! calls [`Relay::run`]. What it cannot decide goes to a [`Role`].

mod calls;
mod connection;
mod credit;
mod ending;
mod link;
mod tunnel;
mod window;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use self::calls::Call;
use self::connection::Connections;
pub(crate) use self::connection::{Keepalive, Peer};
use self::link::Link;
pub(crate) use self::tunnel::Opening;
use self::tunnel::Tunnel;
use self::window::Budgets;
pub(crate) use self::window::{INITIAL_CREDIT, read_credit};
use crate::metrics::Metrics;
use crate::net::{Net, Socket};
use crate::record::Record;
use crate::schedule::{Timers, UniqueQueue};
use crate::wire::grpc::Status;
use crate::wire::hpack::Headers;
use crate::wire::packet::Packet;

/// Tunnels and dials together. The limit on open files usually comes first.
const MAX_TUNNELS: usize = 100_000;
const READ_BUFFER: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Server,
    Agent,
}

/// A gRPC stream: a link, or one client's tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct CallId {
    pub(crate) socket: Socket,
    pub(crate) stream: u32,
}

/// An agent numbers the tunnels of each link from 1, so the number alone names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TunnelId {
    pub(crate) link: CallId,
    pub(crate) number: i64,
}

/// Where a tunnel's bytes come from and go to on this side of its link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum End {
    /// A CONNECT client, or a destination.
    Socket(Socket),
    /// A gRPC client.
    Call(CallId),
}

pub(crate) enum Notice {
    /// A request at a server, or its response at an agent.
    Headers(CallId, Headers),
    /// A packet that is not about an open tunnel.
    Packet(CallId, Packet),
    /// DATA on a call that is neither a link nor a tunnel.
    EarlyData(CallId),
    Ended(CallId, Status),
    /// The peer takes no more calls, and lets those that have begun go on.
    GoingAway(Socket),
    /// The peer has left a ping unanswered, and the connection is kept only for its open tunnels.
    Silent(Socket),
    /// With the reason, unless the peer just closed it.
    Disconnected(Socket, Option<String>),
}

/// A server or an agent.
pub(crate) trait Role<N> {
    fn notice(&mut self, relay: &mut Relay<N>, notice: Notice);

    /// A socket that the relay does not know has changed.
    fn ready(&mut self, relay: &mut Relay<N>, socket: Socket);

    fn tick(&mut self, relay: &mut Relay<N>);

    fn deadline(&self) -> Option<Instant>;

    /// Brings the gauges up to date.
    fn publish(&self, relay: &Relay<N>);
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Connection(Socket),
    Tunnel(TunnelId),
    Credit(TunnelId),
    Parting(CallId),
}

pub(crate) struct Relay<N> {
    pub(crate) net: N,
    pub(crate) now: Instant,
    pub(crate) metrics: Arc<Metrics>,
    /// Of the tunnels that have ended, for the driver to take.
    pub(crate) records: Vec<Record>,
    pub(crate) max_tunnels: usize,
    side: Side,
    connections: Connections,
    calls: BTreeMap<CallId, Call>,
    links: BTreeMap<CallId, Link>,
    tunnels: BTreeMap<TunnelId, Tunnel>,
    by_socket: BTreeMap<Socket, TunnelId>,
    budgets: Budgets,
    /// The tunnels that have some of the budget for links without credit, by the size of their windows.
    holders: BTreeSet<(usize, TunnelId)>,
    timers: Timers<Timer>,
    notices: VecDeque<Notice>,
    to_read: UniqueQueue<Socket>,
    to_deliver: UniqueQueue<TunnelId>,
    to_pump: UniqueQueue<CallId>,
    /// Every read goes through this one buffer.
    buffer: Vec<u8>,
}

impl<N: Net> Relay<N> {
    pub(crate) fn new(side: Side, net: N, now: Instant, metrics: Arc<Metrics>) -> Self {
        Self {
            net,
            now,
            records: Vec::new(),
            max_tunnels: MAX_TUNNELS,
            side,
            connections: Connections::new(metrics.clone()),
            metrics,
            calls: BTreeMap::new(),
            links: BTreeMap::new(),
            tunnels: BTreeMap::new(),
            by_socket: BTreeMap::new(),
            budgets: Budgets::WHOLE,
            holders: BTreeSet::new(),
            timers: Timers::new(),
            notices: VecDeque::new(),
            to_read: UniqueQueue::new(),
            to_deliver: UniqueQueue::new(),
            to_pump: UniqueQueue::new(),
            buffer: vec![0; READ_BUFFER],
        }
    }

    /// A socket may have become readable or writable, or have failed.
    pub(crate) fn ready(&mut self, role: &mut impl Role<N>, socket: Socket) {
        if let Some(&id) = self.by_socket.get(&socket) {
            self.socket_changed(id, socket);
        } else if self.connections.touch(socket).is_some() {
            self.to_read.add(socket);
        } else {
            role.ready(self, socket);
        }
    }

    /// Gives everything that waits one turn, and returns when to be called again: `now`, if work is left.
    pub(crate) fn run(&mut self, role: &mut impl Role<N>) -> Option<Instant> {
        self.each(|relay| &mut relay.to_read, |relay, socket| relay.read(role, socket));
        // After the reads, so that our own delay is not taken for a peer's silence.
        while let Some(timer) = self.timers.pop_due(self.now) {
            match timer {
                Timer::Connection(socket) => self.check_connection(socket),
                Timer::Tunnel(id) => self.check_tunnel(id),
                Timer::Credit(id) => self.release_unused_credit(id),
                Timer::Parting(call) => self.finish_call(call, &Status::OK),
            }
        }
        self.tell(role);
        role.tick(self);
        self.each(|relay| &mut relay.to_deliver, Self::deliver);
        self.each(|relay| &mut relay.to_pump, Self::pump);
        self.each(|relay| &mut relay.connections.to_flush, Self::flush);
        self.tell(role);
        role.publish(self);
        let left =
            self.to_read.len() + self.to_deliver.len() + self.to_pump.len() + self.connections.to_flush.len();
        if left > 0 { Some(self.now) } else { self.timers.next().into_iter().chain(role.deadline()).min() }
    }

    pub(crate) fn tunnel_count(&self) -> usize {
        self.tunnels.len()
    }

    /// Whether no tunnel is open, and all that they sent has been taken.
    pub(crate) fn is_idle(&self) -> bool {
        self.tunnels.is_empty()
            && !self.calls.values().any(|call| call.is_parting)
            && self.connections.are_flushed()
    }

    /// Ends everything at once, so that no peer takes a cut tunnel for a whole one.
    pub(crate) fn stop(&mut self, role: &mut impl Role<N>, reason: &str) {
        while let Some(&id) = self.tunnels.keys().next() {
            self.abort(id, reason);
        }
        for socket in self.connections.sockets() {
            self.disconnect(socket, reason);
        }
        self.tell(role);
    }

    /// The bytes that wait in tunnels, and whether the budgets for larger windows are whole.
    #[cfg(test)]
    pub(crate) fn held(&self) -> (usize, bool) {
        let bytes = self.tunnels.values().map(|it| it.inbound.len() + it.outbound.len()).sum();
        (bytes, self.budgets == Budgets::WHOLE && self.holders.is_empty())
    }

    /// What `work` adds to the queue waits for the next run.
    fn each<K: Copy + Ord>(
        &mut self,
        queue: fn(&mut Self) -> &mut UniqueQueue<K>,
        mut work: impl FnMut(&mut Self, K),
    ) {
        for _ in 0..queue(self).len() {
            if let Some(key) = queue(self).pop() {
                work(self, key);
            }
        }
    }

    fn tell(&mut self, role: &mut impl Role<N>) {
        while let Some(notice) = self.notices.pop_front() {
            role.notice(self, notice);
        }
    }
}
