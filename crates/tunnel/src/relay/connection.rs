//! HTTP/2 connections: reading, writing, and noticing that a peer has gone silent.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{CallId, Notice, Relay, Role, Timer};
use crate::metrics::{Metrics, Segment};
use crate::net::{Net, Socket, describe, would_block};
use crate::schedule::UniqueQueue;
use crate::wire::grpc::{self, Code, Status};
use crate::wire::http2::{Allowance, ErrorCode, Event, Fault, Http2};
use crate::wire::packet::{Packet, PacketType, clip};

/// For a client to begin HTTP/2, or a link to be agreed. A token's review can take 10 s of it.
const GREETING_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_CLIENT_STREAMS: usize = 16_384;
/// More than one only behind a balancer that joins agents' streams.
const MAX_AGENT_STREAMS: usize = 8;
/// Data waits for room, so only a peer that asks for answers and reads none can pile up this much.
const MAX_UNSENT: usize = 16 << 20;
/// Before its link, an agent has only to greet and to send its headers.
const STRANGERS_ALLOWANCE: Allowance = Allowance { frames: 100, bytes: 80 << 10 };
/// A client may have a connection for each tunnel, and what waits there is outside the windows' budget.
const CLIENTS_HIGH_WATER: usize = 4 << 10;
/// The silence after which a link gets no more dials, and its agent looks for another.
const MAX_STALL: Duration = Duration::from_secs(9);
const MAX_WRITE: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Peer {
    Client,
    Agent,
    Server,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Keepalive {
    /// The silence after which the peer is pinged.
    pub(crate) idle: Duration,
    /// The further silence after which it is given up.
    pub(crate) timeout: Duration,
    /// How much longer the connection is then kept if it has tunnels, which cannot move to another.
    pub(crate) reprieve: Duration,
}

impl Keepalive {
    /// For a link whose tunnels outlast a silence of `link_timeout`. `idle` says when to ping, given the stall after
    /// which the link is given up.
    pub(crate) fn of_link(link_timeout: Duration, idle: impl FnOnce(Duration) -> Duration) -> Self {
        let stall = link_timeout.min(MAX_STALL);
        let idle = idle(stall);
        Self { idle, timeout: stall - idle, reprieve: link_timeout - stall }
    }
}

pub(super) struct Connection {
    pub(super) http2: Http2,
    pub(super) peer: Peer,
    pub(super) links: usize,
    /// Since when it has had no link.
    pub(super) unused_since: Instant,
    pub(super) round_trip: Duration,
    keepalive: Keepalive,
    heard: Instant,
    /// When it was pinged, if it has been silent since.
    asked: Option<Instant>,
    /// When a ping went out whose answer has not come.
    pinged: Option<Instant>,
    is_reprieved: bool,
    is_swamped: bool,
    farewell: Option<Box<str>>,
}

pub(super) struct Connections {
    all: BTreeMap<Socket, Box<Connection>>,
    pub(super) to_flush: UniqueQueue<Socket>,
    metrics: Arc<Metrics>,
}

impl Peer {
    pub(super) fn inbound(self) -> Segment {
        match self {
            Self::Client => Segment::FromClient,
            Self::Agent => Segment::FromAgent,
            Self::Server => Segment::ToAgent,
        }
    }

    fn outbound(self) -> Segment {
        match self {
            Self::Client => Segment::ToClient,
            Self::Agent => Segment::ToAgent,
            Self::Server => Segment::FromAgent,
        }
    }
}

impl Connection {
    pub(super) fn ping(&mut self, now: Instant) {
        self.pinged.get_or_insert(now);
        self.http2.ping();
    }

    fn is_stranger(&self) -> bool {
        if self.peer == Peer::Client { !self.http2.is_greeted() } else { self.links == 0 }
    }

    fn deadline(&self) -> Instant {
        let Keepalive { idle, timeout, reprieve } = self.keepalive;
        let timeout = if self.is_reprieved { timeout + reprieve } else { timeout };
        let silence = self.asked.map_or(self.heard + idle, |asked| asked + timeout);
        if self.is_stranger() { silence.min(self.unused_since + GREETING_TIMEOUT) } else { silence }
    }
}

impl Connections {
    pub(super) fn new(metrics: Arc<Metrics>) -> Self {
        Self { all: BTreeMap::new(), to_flush: UniqueQueue::new(), metrics }
    }

    pub(super) fn get(&mut self, socket: Socket) -> Option<&mut Connection> {
        self.all.get_mut(&socket).map(|connection| &mut **connection)
    }

    /// For changes that may leave something to write.
    pub(super) fn touch(&mut self, socket: Socket) -> Option<&mut Connection> {
        let connection = self.all.get_mut(&socket)?;
        self.to_flush.add(socket);
        Some(connection)
    }

    pub(super) fn send(&mut self, call: CallId, packet: Packet) {
        self.send_message(call, packet.kind(), &grpc::message(packet), &[]);
    }

    pub(super) fn send_data(&mut self, call: CallId, number: i64, bytes: &[IoSlice<'_>]) {
        let length = bytes.iter().map(|part| part.len()).sum();
        self.send_message(call, PacketType::Data, &grpc::data_head(number, length), bytes);
    }

    pub(super) fn room(&mut self, call: CallId) -> usize {
        self.get(call.socket).map_or(0, |connection| connection.http2.room(call.stream))
    }

    pub(super) fn replenish(&mut self, call: CallId, target: usize) {
        if self.get(call.socket).is_some_and(|connection| connection.http2.replenish(call.stream, target)) {
            self.to_flush.add(call.socket);
        }
    }

    pub(super) fn sockets(&self) -> Vec<Socket> {
        self.all.keys().copied().collect()
    }

    pub(super) fn are_flushed(&self) -> bool {
        self.all.values().all(|connection| connection.http2.is_flushed())
    }

    fn send_message(&mut self, call: CallId, kind: PacketType, head: &[u8], body: &[IoSlice<'_>]) {
        let Some(connection) = self.touch(call.socket) else { return };
        connection.http2.send(call.stream, head, body);
        connection.is_swamped |= connection.http2.pending(call.stream) > MAX_UNSENT;
        let segment = connection.peer.outbound();
        self.metrics.count_packet(segment, kind);
    }
}

impl<N: Net> Relay<N> {
    /// Takes over a socket on which HTTP/2 is about to begin.
    pub(crate) fn attach(&mut self, socket: Socket, peer: Peer, keepalive: Keepalive) {
        let mut http2 = match peer {
            Peer::Client => Http2::server(MAX_CLIENT_STREAMS),
            Peer::Agent => Http2::server(MAX_AGENT_STREAMS),
            Peer::Server => Http2::client(),
        };
        http2.allowance = (peer == Peer::Agent).then_some(STRANGERS_ALLOWANCE);
        if peer == Peer::Client {
            http2.high_water = CLIENTS_HIGH_WATER;
        }
        let connection = Connection {
            http2,
            peer,
            links: 0,
            unused_since: self.now,
            round_trip: Duration::ZERO,
            keepalive,
            heard: self.now,
            asked: None,
            pinged: None,
            is_reprieved: false,
            is_swamped: false,
            farewell: None,
        };
        self.timers.wake_by(Timer::Connection(socket), connection.deadline());
        self.connections.all.insert(socket, Box::new(connection));
        self.to_read.add(socket);
    }

    pub(crate) fn set_keepalive(&mut self, socket: Socket, keepalive: Keepalive) {
        if let Some(connection) = self.connections.get(socket) {
            connection.keepalive = keepalive;
            self.timers.wake_by(Timer::Connection(socket), connection.deadline());
        }
    }

    /// Has gRPC clients make their next calls on a new connection.
    pub(crate) fn send_clients_away(&mut self) {
        for socket in self.connections.sockets() {
            if let Some(client) = self.connections.touch(socket).filter(|it| it.peer == Peer::Client) {
                client.http2.go_away(ErrorCode::None, "");
            }
        }
    }

    /// Closes a connection, and tells its peer why.
    pub(crate) fn disconnect(&mut self, socket: Socket, reason: &str) {
        self.drop_connection(socket, Some(ErrorCode::None), Some(reason));
    }

    pub(super) fn read(&mut self, role: &mut impl Role<N>, socket: Socket) {
        let Some(connection) = self.connections.touch(socket) else { return };
        let mut buffer = std::mem::take(&mut self.buffer);
        match self.net.read(socket, &mut buffer) {
            Ok(0) => self.drop_connection(socket, None, None),
            Ok(count) => {
                (connection.heard, connection.asked, connection.is_reprieved) = (self.now, None, false);
                self.receive(role, socket, &buffer[..count]);
                if self.net.is_readable(socket) {
                    self.to_read.add(socket);
                }
            }
            Err(error) if would_block(&error) => {}
            Err(error) => self.drop_connection(socket, None, Some(&describe(&error))),
        }
        self.buffer = buffer;
    }

    pub(super) fn flush(&mut self, socket: Socket) {
        let Some(connection) = self.connections.get(socket) else { return };
        let out = &mut connection.http2.out;
        while !out.is_empty() {
            let written = self.net.write(socket, &out.front(MAX_WRITE));
            match written {
                Ok(count) => out.advance(count),
                Err(error) if would_block(&error) => break,
                Err(_) => {
                    // What the peer sent before it left is still to be read, and after that its end.
                    out.clear();
                    self.to_read.add(socket);
                }
            }
        }
        let unsent = out.len();
        if connection.is_swamped || unsent > MAX_UNSENT {
            let reason = "the peer does not read the answers that it asks for";
            return self.drop_connection(socket, Some(ErrorCode::EnhanceYourCalm), Some(reason));
        }
        while let Some(stream) = connection.http2.wake() {
            let call = CallId { socket, stream };
            match self.calls.get(&call).and_then(|call| call.tunnel) {
                Some(id) => self.to_deliver.add(id),
                None => self.to_pump.add(call),
            }
        }
        if connection.http2.out.len() > unsent {
            self.connections.to_flush.add(socket);
        }
    }

    pub(super) fn check_connection(&mut self, socket: Socket) {
        let now = self.now;
        let has_tunnels = self.links_of(socket).any(|link| self.tunnels_of(link).next().is_some());
        let Some(connection) = self.connections.touch(socket) else { return };
        if connection.is_stranger() && now >= connection.unused_since + GREETING_TIMEOUT {
            return self.disconnect(socket, "no call was set up within 20 s");
        }
        if now >= connection.deadline() {
            if connection.asked.is_none() {
                connection.asked = Some(now);
                connection.ping(now);
            } else if has_tunnels && !connection.is_reprieved && !connection.keepalive.reprieve.is_zero() {
                // The answer will say nothing of the round trip.
                (connection.is_reprieved, connection.pinged) = (true, None);
                self.notices.push_back(Notice::Silent(socket));
            } else {
                let reason = format!("it has been silent for {} s", (now - connection.heard).as_secs());
                return self.disconnect(socket, &reason);
            }
        }
        self.timers.wake_by(Timer::Connection(socket), connection.deadline());
    }

    /// Sets the timer anew, after a change that may have brought the deadline forward.
    pub(super) fn watch_connection(&mut self, socket: Socket) {
        if let Some(connection) = self.connections.get(socket) {
            self.timers.wake_by(Timer::Connection(socket), connection.deadline());
        }
    }

    fn receive(&mut self, role: &mut impl Role<N>, socket: Socket, mut input: &[u8]) {
        let call = |stream| CallId { socket, stream };
        while let Some(connection) = self.connections.get(socket) {
            let peer = connection.peer;
            match connection.http2.receive(&mut input) {
                Ok(None) => return,
                Ok(Some(Event::Data { stream, bytes })) => {
                    self.receive_messages(role, call(stream), peer, bytes)
                }
                Ok(Some(Event::Headers { stream, headers, is_new, is_last })) => {
                    self.receive_headers(role, call(stream), headers, is_new, is_last);
                }
                Ok(Some(Event::End { stream })) => self.finish_call(call(stream), &Status::OK),
                Ok(Some(Event::Reset { stream })) => {
                    self.forget_call(
                        call(stream),
                        peer,
                        &Status::new(Code::Canceled, "the peer reset the stream"),
                    );
                }
                Ok(Some(Event::Overrun { stream })) => {
                    self.forget_call(
                        call(stream),
                        peer,
                        &Status::new(Code::Aborted, "the peer overran its HTTP/2 window"),
                    );
                }
                Ok(Some(Event::Pong)) => {
                    if let Some(pinged) = connection.pinged.take() {
                        connection.round_trip = self.now - pinged;
                    }
                    self.watch_connection(socket);
                }
                // Calls that have begun go on after it.
                Ok(Some(Event::GoAway { reason })) => {
                    connection.farewell = Some(clip(&reason).into()).filter(|_| !reason.is_empty());
                    self.notices.push_back(Notice::GoingAway(socket));
                }
                Err(Fault(code, reason)) => self.drop_connection(socket, Some(code), Some(reason)),
            }
            self.tell(role);
        }
    }

    /// With a code, the peer may still listen.
    fn drop_connection(&mut self, socket: Socket, code: Option<ErrorCode>, reason: Option<&str>) {
        let Some(mut connection) = self.connections.all.remove(&socket) else { return };
        if let Some(code) = code {
            connection.http2.go_away(code, reason.unwrap_or_default());
            let _ = self.net.write(socket, &connection.http2.out.front(MAX_WRITE));
        }
        self.net.close(socket);
        self.timers.cancel(Timer::Connection(socket));
        let reason = connection.farewell.as_deref().filter(|_| code.is_none()).or(reason);
        let is_cut_client = code.is_some() && connection.peer == Peer::Client;
        let how = if is_cut_client { Code::Aborted } else { Code::Unavailable };
        let status = Status::new(how, reason.unwrap_or("the connection was closed"));
        let its_calls = CallId { socket, stream: 0 }..=CallId { socket, stream: u32::MAX };
        while let Some((&call, _)) = self.calls.range(its_calls.clone()).next() {
            self.forget_call(call, connection.peer, &status);
        }
        self.notices.push_back(Notice::Disconnected(socket, reason.map(str::to_owned)));
    }
}
