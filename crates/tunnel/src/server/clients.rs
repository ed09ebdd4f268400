//! A client, from its arrival until it has a tunnel or a refusal.

use std::io::IoSlice;
use std::time::Duration;

use super::Server;
use super::dials::{Dial, Failure};
use crate::net::{Net, Socket, would_block};
use crate::relay::{CallId, End, Relay};
use crate::throttle::throttled;
use crate::wire::connect::{self, MAX_HEAD, Request};
use crate::wire::grpc::{Code, Status};
use crate::wire::packet::Packet;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const SILENT: &str = "no request came within 60 s";

pub(super) struct Client {
    /// A CONNECT request's head so far, and then what came behind it.
    pub(super) bytes: Vec<u8>,
    /// A gRPC client's own name for its dial.
    pub(super) random: i64,
    pub(super) dial: Option<Dial>,
    can_tell_hang_up: bool,
}

impl Server {
    pub(super) fn await_request(&mut self, relay: &Relay<impl Net>, end: End, can_tell_hang_up: bool) {
        self.clients.insert(end, Client { bytes: Vec::new(), random: 0, dial: None, can_tell_hang_up });
        self.timers.wake_by(end, relay.now + REQUEST_TIMEOUT);
    }

    /// Reads a CONNECT client's request, and goes on reading during the dial to see whether it hangs up.
    pub(super) fn read_request(&mut self, relay: &mut Relay<impl Net>, socket: Socket) {
        let (end, mut buffer) = (End::Socket(socket), [0; 4096]);
        // Bytes behind the head are delivered even if the client leaves, so there is no need to look further.
        while let Some(client) =
            self.clients.get_mut(&end).filter(|it| it.dial.is_none() || it.bytes.is_empty())
        {
            let limit = buffer.len().min(MAX_HEAD - client.bytes.len());
            match relay.net.read(socket, &mut buffer[..limit]) {
                Ok(count @ 1..) => client.bytes.extend_from_slice(&buffer[..count]),
                Ok(0) if client.dial.is_some() && client.can_tell_hang_up && !relay.net.has_left(socket) => {
                    return;
                }
                Err(error) if would_block(&error) => return,
                _ => return self.client_left(relay, end),
            }
            if client.dial.is_none() {
                match connect::parse(&client.bytes) {
                    Request::Incomplete => {}
                    Request::Connect { target, rest } => {
                        let target = target.to_owned();
                        client.bytes = rest.to_vec();
                        self.dial(relay, end, "tcp", &target);
                    }
                    Request::Refused { status, reason } => self.refuse_request(relay, socket, status, reason),
                }
            }
        }
    }

    pub(super) fn packet_from_client(&mut self, relay: &mut Relay<impl Net>, call: CallId, packet: Packet) {
        let end = End::Call(call);
        let Some(client) = self.clients.get_mut(&end) else { return };
        match packet {
            Packet::DialRequest(request) if client.dial.is_none() => {
                client.random = request.random;
                self.dial(relay, end, &request.protocol, &request.address);
            }
            Packet::DialRequest(_) => self.dismiss(relay, call, 0, "this stream already has a dial"),
            Packet::CloseDial(_) => self.client_left(relay, end),
            Packet::CloseRequest(request) => {
                self.dismiss(relay, call, request.connect_id, "backend uninitialized")
            }
            _ => {}
        }
    }

    /// Ends the call of a gRPC client that has no tunnel, and acts as if it had.
    pub(super) fn dismiss(&mut self, relay: &mut Relay<impl Net>, call: CallId, id: i64, reason: &str) {
        if self.client_calls.contains(&call) {
            relay.send(call, Packet::close_response(id, reason));
            relay.finish_call(call, &Status::new(Code::InvalidArgument, reason));
        }
    }

    pub(super) fn client_left(&mut self, relay: &mut Relay<impl Net>, end: End) {
        if self.clients.get(&end).is_some_and(|client| client.dial.is_some()) {
            self.fail(relay, end, Failure::ClientLeft);
        } else if self.take_client(end).is_some() {
            hang_up(relay, end);
        }
    }

    pub(super) fn check_client(&mut self, relay: &mut Relay<impl Net>, end: End) {
        match (self.clients.get(&end), end) {
            (Some(Client { dial: Some(_), .. }), _) => self.check_dial(relay, end),
            (Some(_), End::Socket(socket)) => {
                self.refuse_request(relay, socket, connect::REQUEST_TIMEOUT, SILENT)
            }
            (Some(_), End::Call(call)) => {
                relay.finish_call(call, &Status::new(Code::DeadlineExceeded, SILENT))
            }
            (None, _) => {}
        }
    }

    pub(super) fn take_client(&mut self, end: End) -> Option<Client> {
        self.timers.cancel(end);
        self.clients.remove(&end)
    }

    fn refuse_request(&mut self, relay: &mut Relay<impl Net>, socket: Socket, status: &str, reason: &str) {
        throttled!(self.refusal_log, relay.now, warn, reason, "refused a client");
        self.take_client(End::Socket(socket));
        reply(relay, socket, &connect::refusal(status, reason));
        relay.net.close(socket);
    }
}

/// It is the socket's first write, and a short one, so it fails only if the client has gone.
pub(super) fn reply(relay: &mut Relay<impl Net>, socket: Socket, bytes: &[u8]) {
    let _ = relay.net.write(socket, &[IoSlice::new(bytes)]);
}

pub(super) fn hang_up(relay: &mut Relay<impl Net>, end: End) {
    match end {
        End::Socket(socket) => relay.net.close(socket),
        End::Call(call) => relay.finish_call(call, &Status::OK),
    }
}
