//! How a tunnel ends. Each side passes on all that it has before it says so, and a failure never looks clean.

use std::time::{Duration, Instant};

use super::tunnel::{Local, Remote, Tunnel, UploadAck};
use super::window::Budgets;
use super::{End, Relay, Side, Timer, TunnelId};
use crate::net::Net;
use crate::record::{Outcome, Record};
use crate::wire::grpc::{Code, Status};
use crate::wire::packet::{self, Abort, Packet};

/// kube-apiserver fails a CONNECT, and its gRPC library drops data, if bytes come right behind the reply.
const HOLD: Duration = Duration::from_millis(20);
/// Konnectivity's agent drops what it has not yet written when it is asked to close, so we ask only after a lull.
/// That begins once it has shown that the last bytes have crossed the link.
const LULL: Duration = Duration::from_secs(1);
/// For the bytes that came before an abort to be read.
const AFTER_ABORT: Duration = Duration::from_secs(5);
/// For one end to read on, after the other has left.
const AFTER_CLOSE: Duration = Duration::from_secs(60);

pub(super) const STUCK: &str = "the reader is stuck, and this link's peer cannot pause a single tunnel";
const ABANDONED: &str = "one end has left, and the other has read nothing for 60 s";

/// What becomes of a tunnel in which nothing more happens.
enum Disposal {
    Release,
    Close,
    Abort(&'static str),
}

impl Tunnel {
    fn disposal(&self, side: Side) -> Option<(Instant, Disposal)> {
        // A client that only pauses may take its time over what a destination has left for it.
        let is_abandoned = if side == Side::Server {
            self.is_deaf || self.discarded > 0
        } else {
            self.remote == Remote::Closed
        };
        if self.is_held && (!self.inbound.is_empty() || self.remote != Remote::Open) {
            Some((self.opened + HOLD, Disposal::Release))
        } else if self.excess > 0 {
            Some((self.patience, Disposal::Abort(STUCK)))
        } else if let Remote::Aborted(_) = self.remote {
            Some((self.progress + AFTER_ABORT, Disposal::Abort("")))
        } else if self.awaits_lull(side) {
            let wait = if self.upload_ack == UploadAck::Shown { LULL } else { AFTER_CLOSE };
            Some((self.progress + wait, Disposal::Close))
        } else {
            is_abandoned.then_some((self.progress + AFTER_CLOSE, Disposal::Abort(ABANDONED)))
        }
    }

    fn has_sent_all(&self) -> bool {
        self.is_remote_reading() && self.local != Local::Open && self.outbound.is_empty()
    }

    fn awaits_lull(&self, side: Side) -> bool {
        side == Side::Server && self.credit.is_none() && self.sent > 0 && self.has_sent_all()
    }
}

/// Turns a tunnel's number into one below -1, which no agent has, and back. An agent answers a request to close
/// that in the order of its stream.
pub(super) fn mirror(number: i64) -> i64 {
    !number
}

impl<N: Net> Relay<N> {
    /// Ends a tunnel now, with an error at both ends.
    pub(crate) fn abort(&mut self, id: TunnelId, reason: &str) {
        let Some(tunnel) = self.tunnels.get(&id) else { return };
        if tunnel.is_remote_reading() {
            let packet = match (tunnel.credit, self.side) {
                (Some(_), _) => Packet::Abort(Abort { connect_id: id.number, reason: reason.to_owned() }),
                (None, Side::Server) => Packet::close_request(id.number),
                (None, Side::Agent) => Packet::close_response(id.number, reason),
            };
            self.connections.send(id.link, packet);
        }
        let reason =
            if let Remote::Aborted(first) = &tunnel.remote { first.to_string() } else { reason.to_owned() };
        self.remove(id, Some(reason));
    }

    pub(super) fn remote_ended(&mut self, id: TunnelId, how: Remote) {
        let Some(tunnel) = self.tunnels.get_mut(&id).filter(|tunnel| tunnel.is_remote_reading()) else {
            return;
        };
        (tunnel.remote, tunnel.progress) = (how, self.now);
        if !tunnel.is_remote_reading() {
            tunnel.outbound.clear();
        }
        self.to_deliver.add(id);
    }

    /// A gRPC client's call has ended.
    pub(super) fn client_left(&mut self, id: TunnelId, fault: Option<&str>) {
        let Some(tunnel) = self.tunnels.get_mut(&id) else { return };
        tunnel.end = None;
        tunnel.local = fault.map_or(Local::Ended, |fault| Local::Failed(fault.into()));
        tunnel.deafen(self.now);
        self.to_deliver.add(id);
    }

    /// Takes whatever steps towards the end have become possible.
    pub(super) fn settle(&mut self, id: TunnelId) {
        let Some(tunnel) = self.tunnels.get_mut(&id) else { return };
        if tunnel.has_sent_all() {
            if let Local::Failed(reason) = &tunnel.local {
                let whose = if self.side == Side::Server { "client" } else { "destination" };
                let reason = format!("the {whose} failed: {reason}");
                return self.abort(id, &reason);
            } else if tunnel.credit.is_some() && !tunnel.is_deaf {
                if !std::mem::replace(&mut tunnel.has_sent_end, true) {
                    self.connections.send(id.link, Packet::End(packet::End { connect_id: id.number }));
                }
            } else if !tunnel.awaits_lull(self.side) {
                return self.close(id);
            } else if tunnel.upload_ack == UploadAck::Unasked {
                tunnel.upload_ack = UploadAck::Asked;
                self.connections.send(id.link, Packet::close_request(mirror(id.number)));
            }
        }
        let is_unflushed = matches!(tunnel.end, Some(End::Socket(socket)) if !self.net.is_flushed(socket));
        if tunnel.inbound.is_empty() && !tunnel.is_held && !is_unflushed {
            match (&tunnel.remote, tunnel.end) {
                (Remote::Open, _) | (Remote::Ended, None) => {}
                (Remote::Ended, Some(End::Socket(_))) if tunnel.has_sent_end => return self.remove(id, None),
                (Remote::Ended, Some(End::Socket(socket))) => {
                    if !std::mem::replace(&mut tunnel.has_finished_writing, true) {
                        self.net.finish(socket);
                    }
                }
                // A gRPC client knows no half-close.
                (Remote::Ended, Some(End::Call(call))) => {
                    self.part(call, id.number);
                    return self.client_left(id, None);
                }
                (Remote::Closed, _) => return self.remove(id, None),
                (Remote::Aborted(_), _) => return self.abort(id, ""),
            }
        }
        if let Some((deadline, _)) = tunnel.disposal(self.side) {
            self.timers.wake_by(Timer::Tunnel(id), deadline);
        }
    }

    /// The answer to a request to close the tunnel `mirror(id.number)`.
    pub(super) fn handed_over(&mut self, id: TunnelId) {
        if let Some(tunnel) = self.tunnels.get_mut(&id).filter(|tunnel| tunnel.upload_ack == UploadAck::Asked)
        {
            (tunnel.upload_ack, tunnel.progress) = (UploadAck::Shown, self.now);
            self.settle(id);
        }
    }

    pub(super) fn check_tunnel(&mut self, id: TunnelId) {
        // The delay may be our own, so the reader gets another chance first.
        self.deliver(id);
        let Some(tunnel) = self.tunnels.get_mut(&id) else { return };
        match tunnel.disposal(self.side) {
            Some((deadline, _)) if self.now < deadline => self.timers.wake_by(Timer::Tunnel(id), deadline),
            Some((_, Disposal::Release)) => {
                tunnel.is_held = false;
                self.to_deliver.add(id);
            }
            Some((_, Disposal::Close)) => self.close(id),
            Some((_, Disposal::Abort(reason))) => self.abort(id, reason),
            None => {}
        }
    }

    /// Tells the peer that we neither send nor want any more. What has come is still delivered.
    fn close(&mut self, id: TunnelId) {
        let packet = match self.side {
            Side::Server => Packet::close_request(id.number),
            Side::Agent => Packet::close_response(id.number, ""),
        };
        self.send(id.link, packet);
        self.remote_ended(id, Remote::Closed);
    }

    fn remove(&mut self, id: TunnelId, failure: Option<String>) {
        let Some(mut tunnel) = self.tunnels.remove(&id) else { return };
        self.timers.cancel(Timer::Tunnel(id));
        self.timers.cancel(Timer::Credit(id));
        self.holders.remove(&(tunnel.window.size(), id));
        let Budgets { credit, without_credit, clients } = &mut self.budgets;
        tunnel.window.release(if tunnel.credit.is_some() { credit } else { without_credit });
        tunnel.client_window.resize(0, clients);
        self.metrics.full_client_queues.follow(&mut tunnel.is_outbound_full, false);
        if tunnel.excess > 0 {
            self.metrics.full_link_queues.follow(&mut true, false);
            self.links.entry(id.link).and_modify(|link| link.excess -= tunnel.excess);
            self.invite_more(id.link, None);
        }
        match tunnel.end {
            Some(End::Socket(socket)) => {
                self.by_socket.remove(&socket);
                if failure.is_some() { self.net.reset(socket) } else { self.net.close(socket) }
            }
            Some(End::Call(call)) => match &failure {
                Some(reason) => {
                    self.send(call, Packet::close_response(id.number, reason));
                    self.finish_call(call, &Status::new(Code::Unavailable, reason));
                }
                None => self.part(call, id.number),
            },
            None => {}
        }
        let (up, down) = match self.side {
            Side::Server => (tunnel.sent, tunnel.received),
            Side::Agent => (tunnel.received, tunnel.sent),
        };
        let duration = self.now - tunnel.opened;
        self.metrics.connection_duration.observe(duration);
        self.records.push(Record {
            peer: Some(tunnel.peer),
            destination: tunnel.destination,
            bytes_up: up,
            bytes_down: down,
            duration,
            outcome: failure.map_or(Outcome::Closed, Outcome::Aborted),
        });
    }
}
