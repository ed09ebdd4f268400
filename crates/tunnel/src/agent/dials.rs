//! The agent's connections to destinations.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Agent, Job};
use crate::metrics::ENDPOINT_FAILURES;
use crate::net::{Net, Socket, describe, would_block};
use crate::record::{Outcome, Record};
use crate::relay::{CallId, End, Opening, Relay, TunnelId};
use crate::throttle::throttled;
use crate::wire::packet::{DialRequest, Packet, clip};
use crate::wire::split_address;

/// For the name and all of its addresses together.
pub(crate) const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// What each of a name's addresses gets at least, before the next is tried.
const MIN_ATTEMPT: Duration = Duration::from_secs(1);
const TIMEOUT: &str = "i/o timeout";

/// A link, and the server's number for a dial.
pub(crate) type DialId = (CallId, i64);

pub(super) struct Dial {
    destination: Box<str>,
    began: Instant,
    untried: VecDeque<SocketAddr>,
    socket: Option<Socket>,
}

impl Agent {
    /// The outcome of [`Job::Resolve`].
    pub(crate) fn resolved(
        &mut self,
        relay: &mut Relay<impl Net>,
        id: DialId,
        name: &str,
        outcome: Result<Vec<IpAddr>, String>,
    ) {
        let Some(dial) = self.dials.get_mut(&id).filter(|dial| dial.socket.is_none()) else { return };
        // A server may have cancelled the dial, and used its number again.
        let Some((_, port)) = split_address(&dial.destination).filter(|(host, _)| *host == name) else {
            return;
        };
        let addresses = match outcome {
            Ok(addresses) => {
                addresses.into_iter().map(|address| SocketAddr::new(address.to_canonical(), port))
            }
            Err(problem) => return self.fail(relay, id, &format!("lookup {name}: {problem}")),
        };
        // What is checked is what is connected to, so no name can lead past the list.
        dial.untried = addresses.filter(|address| self.rules.allowed.has_address(*address)).collect();
        self.try_next(relay, id, self.rules.allowed.why_not_address().to_owned());
    }

    pub(super) fn dial(&mut self, relay: &mut Relay<impl Net>, link: CallId, request: &DialRequest) {
        let id = (link, request.random);
        if self.server_of(link).is_none() || self.dials.contains_key(&id) {
            return;
        }
        let destination = clip(&request.address);
        let dial = Dial {
            destination: destination.into(),
            began: relay.now,
            untried: VecDeque::new(),
            socket: None,
        };
        self.dials.insert(id, dial);
        let problem = match split_address(destination).filter(|_| destination == request.address) {
            _ if request.protocol != "tcp" => "this agent dials only tcp",
            _ if self.dials.len() + relay.tunnel_count() > relay.max_tunnels => "too many open files",
            None => "the destination is not HOST:PORT",
            Some((_, port)) if !self.rules.allowed.has_port(port) => {
                "the port is not among this agent's --allowed-ports"
            }
            Some((host, _)) => {
                self.timers.wake_by(id, relay.now + DIAL_TIMEOUT);
                return match host.parse() {
                    Ok(address) => self.resolved(relay, id, host, Ok(vec![address])),
                    Err(_) => self.jobs.push(Job::Resolve(id, host.to_owned())),
                };
            }
        };
        self.fail(relay, id, problem);
    }

    pub(super) fn check_socket(&mut self, relay: &mut Relay<impl Net>, socket: Socket) {
        let Some(&id @ (link, random)) = self.connecting.get(&socket) else { return };
        match relay.net.connected(socket) {
            Ok(()) => {}
            Err(error) if would_block(&error) => return,
            Err(error) => return self.try_next(relay, id, format!("connect: {}", describe(&error))),
        }
        self.connecting.remove(&socket);
        self.timers.cancel(id);
        let (Some(dial), Some(state)) = (self.dials.remove(&id), self.links.get_mut(&link)) else { return };
        state.used = relay.now;
        self.last_tunnel += 1;
        relay.metrics.dial_duration.observe(relay.now - dial.began);
        relay.send(link, Packet::dial_succeeded(random, self.last_tunnel));
        let opening = Opening { end: End::Socket(socket), destination: dial.destination, early: &[] };
        relay.open_tunnel(TunnelId { link, number: self.last_tunnel }, opening);
    }

    pub(super) fn dial_timed_out(&mut self, relay: &mut Relay<impl Net>, id: DialId) {
        self.try_next(relay, id, TIMEOUT.to_owned());
    }

    pub(super) fn cancel_dial(&mut self, relay: &mut Relay<impl Net>, id: DialId) {
        self.give_up(relay, id, Outcome::Cancelled);
    }

    pub(super) fn cancel_dials(&mut self, relay: &mut Relay<impl Net>, link: CallId) {
        while let Some((&id, _)) = self.dials.range((link, i64::MIN)..=(link, i64::MAX)).next() {
            self.cancel_dial(relay, id);
        }
    }

    /// Goes on to the next address, or fails with the last problem.
    fn try_next(&mut self, relay: &mut Relay<impl Net>, id: DialId, mut problem: String) {
        self.hang_up(relay, id);
        let Some(dial) = self.dials.get_mut(&id) else { return };
        let left = (dial.began + DIAL_TIMEOUT).saturating_duration_since(relay.now);
        if left.is_zero() {
            return self.fail(relay, id, TIMEOUT);
        }
        while let Some(address) = dial.untried.pop_front() {
            match relay.net.connect(address) {
                Ok(socket) => {
                    dial.socket = Some(socket);
                    self.connecting.insert(socket, id);
                    let share = left / (dial.untried.len() as u32 + 1);
                    return self.timers.wake_by(id, relay.now + share.max(MIN_ATTEMPT).min(left));
                }
                Err(error) => problem = format!("connect: {}", describe(&error)),
            }
        }
        self.fail(relay, id, &problem);
    }

    fn fail(&mut self, relay: &mut Relay<impl Net>, id @ (link, random): DialId, problem: &str) {
        let Some(dial) = self.dials.get(&id) else { return };
        let error = format!("dial tcp {}: {problem}", dial.destination);
        relay.send(link, Packet::dial_failed(random, &error));
        let reason = if problem.ends_with(TIMEOUT) { "timeout" } else { "unknown" };
        relay.metrics.count(ENDPOINT_FAILURES, &[("reason", reason)]);
        throttled!(self.dial_log, relay.now, warn, error, "a dial failed");
        self.give_up(relay, id, Outcome::DialFailed(error));
    }

    fn give_up(&mut self, relay: &mut Relay<impl Net>, id: DialId, outcome: Outcome) {
        self.hang_up(relay, id);
        if let Some(dial) = self.dials.remove(&id) {
            let duration = relay.now - dial.began;
            relay.records.push(Record::of_dial(self.server_of(id.0), dial.destination, duration, outcome));
        }
    }

    fn hang_up(&mut self, relay: &mut Relay<impl Net>, id: DialId) {
        self.timers.cancel(id);
        if let Some(socket) = self.dials.get_mut(&id).and_then(|dial| dial.socket.take()) {
            self.connecting.remove(&socket);
            relay.net.reset(socket);
        }
    }

    fn server_of(&self, link: CallId) -> Option<Arc<str>> {
        self.links.get(&link)?.server.clone()
    }
}
