//! A tunnel's bytes: *outbound* from its end to the link, and *inbound* from the link to its end.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::Instant;

use super::window::{Share, Window};
use super::{End, Relay, Side, TunnelId};
use crate::net::{Net, Socket, describe, would_block};
use crate::queue::Queue;

/// What a tunnel may send in one turn.
pub(super) const QUANTUM: usize = 64 << 10;
/// A turn up to this size leaves a tunnel among the light ones.
const LIGHT_TURN: usize = 4 << 10;
/// What a light turn counts for at least, so that a crowd of empty ones cannot keep out the heavy.
const TURN_COST: usize = 64;
const MAX_WRITE: usize = 512 << 10;
/// More than an answer to all that can wait for a reader.
const MAX_DISCARDED: usize = 32 << 20;

/// A dial that has succeeded.
pub(crate) struct Opening<'a> {
    pub(crate) end: End,
    pub(crate) destination: Box<str>,
    /// What a client sent behind its request.
    pub(crate) early: &'a [u8],
}

/// How far the reading of our own end has come.
#[derive(PartialEq)]
pub(super) enum Local {
    Open,
    Ended,
    Failed(Box<str>),
}

/// What is known of the end beyond the link.
#[derive(PartialEq)]
pub(super) enum Remote {
    Open,
    /// It sends no more, and still reads.
    Ended,
    Closed,
    Aborted(Box<str>),
}

/// Whether an agent without credit has shown that it has all of an upload.
#[derive(PartialEq)]
pub(super) enum UploadAck {
    Unasked,
    Asked,
    Shown,
}

pub(super) struct Tunnel {
    /// `None` once a gRPC client has left. What it sent still goes out.
    pub(super) end: Option<End>,
    pub(super) local: Local,
    pub(super) remote: Remote,
    pub(super) inbound: Queue,
    /// Only for bytes that we could not leave unread: a gRPC client's, and those behind a CONNECT request.
    pub(super) outbound: Queue,
    /// What we may still send. `None` on a link without credit.
    pub(super) credit: Option<usize>,
    /// What it began with, and keeps however long it is idle.
    pub(super) first_credit: usize,
    /// When more last came.
    pub(super) credited: Instant,
    pub(super) window: Window,
    /// For `outbound`, and what a gRPC client has been invited to add to it.
    pub(super) client_window: Share,
    /// By how much `inbound` is over its limit, on a link without credit.
    pub(super) excess: usize,
    /// Until when it may be.
    pub(super) patience: Instant,
    /// Our end reads no more, so inbound bytes are dropped.
    pub(super) is_deaf: bool,
    /// What our end has said after the other closed.
    pub(super) discarded: usize,
    pub(super) upload_ack: UploadAck,
    /// Why a write failed, if that was not a close in good order.
    pub(super) write_error: Option<Box<str>>,
    /// Inbound bytes wait until the client has had time to see that the dial succeeded.
    pub(super) is_held: bool,
    pub(super) has_sent_end: bool,
    pub(super) has_finished_writing: bool,
    pub(super) is_scheduled: bool,
    pub(super) is_heavy: bool,
    pub(super) is_outbound_full: bool,
    pub(super) opened: Instant,
    /// When bytes last moved, or an end was last lost.
    pub(super) progress: Instant,
    /// Since when `inbound` has waited with none of it taken.
    pub(super) inbound_since: Instant,
    pub(super) sent: u64,
    pub(super) received: u64,
    pub(super) peer: Arc<str>,
    pub(super) destination: Box<str>,
}

impl Tunnel {
    pub(super) fn has_ended_both_ways(&self) -> bool {
        self.has_sent_end && self.remote == Remote::Ended
    }

    pub(super) fn is_remote_reading(&self) -> bool {
        matches!(self.remote, Remote::Open | Remote::Ended)
    }

    pub(super) fn deafen(&mut self, now: Instant) {
        if !std::mem::replace(&mut self.is_deaf, true) {
            (self.progress, self.is_held) = (now, false);
        }
        self.inbound.clear();
    }

    /// A write can take a reset's error for itself, and leave the read to see a clean end.
    fn stop_reading(&mut self, error: Option<io::Error>) {
        let reason = error.map(|error| describe(&error).into()).or(self.write_error.take());
        self.local = reason.map_or(Local::Ended, Local::Failed);
    }
}

impl<N: Net> Relay<N> {
    pub(crate) fn has_tunnel(&self, id: TunnelId) -> bool {
        self.tunnels.contains_key(&id)
    }

    /// The link must be open, and the ID unused.
    pub(crate) fn open_tunnel(&mut self, id: TunnelId, opening: Opening<'_>) {
        let (Opening { end, destination, early }, now) = (opening, self.now);
        let Some(link) = self.links.get(&id.link) else { return };
        let mut tunnel = Tunnel {
            end: Some(end),
            local: Local::Open,
            remote: Remote::Open,
            inbound: Queue::default(),
            outbound: Queue::default(),
            credit: link.credit,
            first_credit: link.credit.unwrap_or_default(),
            credited: now,
            window: Window::new(now),
            client_window: Share::new(),
            excess: 0,
            patience: now,
            is_deaf: false,
            discarded: 0,
            upload_ack: UploadAck::Unasked,
            write_error: None,
            is_held: self.side == Side::Server,
            has_sent_end: false,
            has_finished_writing: false,
            is_scheduled: false,
            is_heavy: false,
            is_outbound_full: false,
            opened: now,
            progress: now,
            inbound_since: now,
            sent: 0,
            received: 0,
            peer: link.peer.clone(),
            destination,
        };
        tunnel.outbound.push(early);
        self.tunnels.insert(id, tunnel);
        match end {
            End::Socket(socket) => {
                self.by_socket.insert(socket, id);
                self.socket_changed(id, socket);
            }
            End::Call(call) => _ = self.calls.entry(call).and_modify(|call| call.tunnel = Some(id)),
        }
    }

    pub(super) fn socket_changed(&mut self, id: TunnelId, socket: Socket) {
        let Some(tunnel) = self.tunnels.get_mut(&id) else { return };
        if self.net.has_left(socket) {
            tunnel.deafen(self.now);
        }
        if tunnel.is_deaf || !tunnel.inbound.is_empty() || tunnel.remote != Remote::Open {
            self.to_deliver.add(id);
        }
        if !tunnel.outbound.is_empty() || (tunnel.local == Local::Open && self.net.is_readable(socket)) {
            self.schedule(id);
        }
    }

    pub(super) fn queue_outbound(&mut self, id: TunnelId, bytes: &[u8]) {
        if let Some(tunnel) = self.tunnels.get_mut(&id).filter(|tunnel| tunnel.is_remote_reading()) {
            tunnel.outbound.push(bytes);
            self.schedule(id);
        }
    }

    /// Sends up to a quantum. Returns what that counts for if the tunnel was a light one, and else 0.
    pub(super) fn take_turn(&mut self, id: TunnelId, room: usize) -> usize {
        let Some(tunnel) = self.tunnels.get_mut(&id) else { return 0 };
        tunnel.is_scheduled = false;
        let limit = room.min(QUANTUM).min(tunnel.credit.unwrap_or(usize::MAX));
        if limit == 0 || !tunnel.is_remote_reading() {
            return 0;
        }
        let mut count = tunnel.outbound.len().min(limit);
        if count > 0 {
            self.connections.send_data(id.link, id.number, &tunnel.outbound.front(count));
            tunnel.outbound.advance(count);
        } else if let (Some(End::Socket(socket)), Local::Open) = (tunnel.end, &tunnel.local) {
            match self.net.read(socket, &mut self.buffer[..limit]) {
                Ok(0) => tunnel.stop_reading(None),
                Ok(read) => {
                    count = read;
                    self.connections.send_data(id.link, id.number, &[IoSlice::new(&self.buffer[..read])]);
                }
                Err(error) if would_block(&error) => {}
                Err(error) => tunnel.stop_reading(Some(error)),
            }
        }
        let cost = if tunnel.is_heavy { 0 } else { count.max(TURN_COST) };
        if count > 0 {
            tunnel.credit = tunnel.credit.map(|credit| credit - count);
            (tunnel.sent, tunnel.progress) = (tunnel.sent + count as u64, self.now);
            tunnel.is_heavy = count > LIGHT_TURN || count == limit;
            // A client that speaks has seen its reply.
            if std::mem::take(&mut tunnel.is_held) {
                self.to_deliver.add(id);
            }
        }
        let is_readable = match tunnel.end {
            Some(End::Socket(socket)) => tunnel.local == Local::Open && self.net.is_readable(socket),
            _ => false,
        };
        let end = tunnel.end;
        if is_readable || !tunnel.outbound.is_empty() {
            self.schedule(id);
        }
        if let Some(End::Call(call)) = end {
            self.invite_more(call, Some(id));
        }
        self.settle(id);
        cost
    }

    pub(super) fn queue_inbound(&mut self, id: TunnelId, bytes: &[u8]) {
        let Some(tunnel) = self.tunnels.get_mut(&id).filter(|tunnel| tunnel.remote == Remote::Open) else {
            return;
        };
        if tunnel.credit.is_some() && !tunnel.window.spend(bytes.len()) {
            return self.abort(id, "the peer sent more than its credit");
        }
        if tunnel.inbound.is_empty() {
            tunnel.inbound_since = self.now;
        }
        if !tunnel.is_deaf {
            tunnel.inbound.push(bytes);
        }
        self.to_deliver.add(id);
    }

    pub(super) fn deliver(&mut self, id: TunnelId) {
        let Some(tunnel) = self.tunnels.get_mut(&id) else { return };
        let mut count = 0;
        match tunnel.end.filter(|_| !tunnel.is_held && !tunnel.inbound.is_empty()) {
            Some(End::Socket(socket)) => {
                let written = self.net.write(socket, &tunnel.inbound.front(MAX_WRITE));
                match written {
                    Ok(written) => count = written,
                    Err(error) if would_block(&error) => {}
                    Err(error) => {
                        if error.kind() != io::ErrorKind::BrokenPipe {
                            tunnel.write_error = Some(describe(&error).into());
                        }
                        tunnel.deafen(self.now);
                    }
                }
                if count > 0 && count < tunnel.inbound.len() {
                    self.to_deliver.add(id);
                }
            }
            Some(End::Call(call)) => {
                count = tunnel.inbound.len().min(2 * QUANTUM).min(self.connections.room(call));
                if count > 0 {
                    self.connections.send_data(call, id.number, &tunnel.inbound.front(count));
                    if let Some(connection) =
                        self.connections.get(call.socket).filter(|_| count < tunnel.inbound.len())
                    {
                        connection.http2.yield_turn(call.stream);
                    }
                }
            }
            None => {}
        }
        if count > 0 {
            tunnel.inbound.advance(count);
            (tunnel.received, tunnel.progress) = (tunnel.received + count as u64, self.now);
            self.metrics
                .write_duration
                .observe(self.now - std::mem::replace(&mut tunnel.inbound_since, self.now));
        }
        self.discard_unwanted(id);
        self.make_room(id, count);
        self.settle(id);
    }

    /// An end that is stuck in a write never reads the rest of what the other left for it.
    fn discard_unwanted(&mut self, id: TunnelId) {
        let Some(tunnel) = self.tunnels.get_mut(&id) else { return };
        let (Some(End::Socket(socket)), Remote::Closed, Local::Open) =
            (tunnel.end, &tunnel.remote, &tunnel.local)
        else {
            return;
        };
        if tunnel.inbound.is_empty() || tunnel.discarded >= MAX_DISCARDED {
            return;
        }
        if let Ok(count @ 1..) = self.net.read(socket, &mut self.buffer) {
            tunnel.discarded += count;
            self.to_deliver.add(id);
        }
    }
}
