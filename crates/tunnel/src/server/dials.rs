//! A dial, from the choice of an agent to its answer.

use std::time::{Duration, Instant};

use super::Server;
use super::clients::{hang_up, reply};
use super::routes::Health;
use crate::metrics::{DIAL_FAILURES, DIALS_MOVED};
use crate::net::Net;
use crate::record::{Outcome, Record};
use crate::relay::{CallId, End, Opening, Relay, TunnelId};
use crate::throttle::throttled;
use crate::wire::packet::{CloseDial, DialRequest, DialResponse, Packet, clip};
use crate::wire::{connect, split_address};

/// How often a dial without an answer is looked at. Most are answered sooner, and cost no probe.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Without `--backend-dial-timeout`. kube-apiserver gives up then as well.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_MOVES: u8 = 8;
/// A name of 253 bytes, with its port.
const MAX_ADDRESS: usize = 260;

pub(super) struct Dial {
    address: Box<str>,
    /// The link that has it, and the number that it has there. Clients' own numbers could collide.
    asked: Option<(CallId, i64)>,
    began: Instant,
    moves: u8,
}

#[derive(Clone, Copy)]
pub(super) enum Failure<'a> {
    Invalid(&'a str),
    Full,
    NoAgent,
    AgentSaid(&'a str),
    Declined,
    LinkLost,
    TimedOut,
    ClientLeft,
}

impl Failure<'_> {
    /// Its `reason` in the metrics, its HTTP status, and its text.
    fn describe(&self) -> (&'static str, &'static str, &str) {
        match *self {
            Self::Invalid(problem) => ("invalid_request", connect::BAD_REQUEST, problem),
            Self::Full => {
                ("too_many_tunnels", connect::UNAVAILABLE, "the server has its limit of 100,000 tunnels")
            }
            Self::NoAgent => ("no_agent", connect::INTERNAL_ERROR, "No agent available"),
            Self::AgentSaid(error) => ("error_response", connect::status_of_dial_error(error), error),
            Self::Declined => ("backend_close", connect::BAD_GATEWAY, "the agent gave up the dial"),
            Self::LinkLost => {
                ("backend_close", connect::BAD_GATEWAY, "the link to the agent was lost during the dial")
            }
            Self::TimedOut => {
                ("backend_dial_timeout", connect::GATEWAY_TIMEOUT, "timed out waiting for backend dial")
            }
            Self::ClientLeft => ("frontend_close", "", "the client has left"),
        }
    }
}

impl Server {
    pub(super) fn dial(&mut self, relay: &mut Relay<impl Net>, end: End, protocol: &str, address: &str) {
        let Some(client) = self.clients.get_mut(&end) else { return };
        client.dial = Some(Dial { address: clip(address).into(), asked: None, began: relay.now, moves: 0 });
        let failure = if protocol != "tcp" {
            Failure::Invalid("only tcp can be dialled")
        } else if address.len() > MAX_ADDRESS || split_address(address).is_none() {
            Failure::Invalid("the destination is not HOST:PORT")
        } else if self.asked.len() + relay.tunnel_count() >= relay.max_tunnels {
            Failure::Full
        } else if self.offer(relay, end, Health::Suspect) {
            return self.watch_dial(relay, end, relay.now);
        } else {
            Failure::NoAgent
        };
        self.fail(relay, end, failure);
    }

    pub(super) fn dial_answered(
        &mut self,
        relay: &mut Relay<impl Net>,
        link: CallId,
        response: &DialResponse,
    ) {
        let id = TunnelId { link, number: response.connect_id };
        let Some(&end) = self.asked.get(&(link, response.random)) else {
            // Konnectivity's agent finishes a dial that was cancelled.
            relay.metrics.count(DIAL_FAILURES, &[("reason", "unrecognized_response")]);
            if response.error.is_empty() && !relay.has_tunnel(id) && self.agents.contains_key(&link) {
                relay.send(link, Packet::close_request(id.number));
            }
            return;
        };
        if !response.error.is_empty() {
            return self.fail(relay, end, Failure::AgentSaid(clip(&response.error)));
        } else if id.number <= 0 || relay.has_tunnel(id) {
            // Neither of two tunnels under one ID could trust its bytes.
            let problem = "the agent gave a connectID that cannot be used";
            relay.abort(id, problem);
            return self.fail(relay, end, Failure::AgentSaid(problem));
        }
        self.asked.remove(&(link, response.random));
        let Some(client) = self.take_client(end) else { return };
        let Some(dial) = client.dial else { return };
        relay.metrics.dial_duration.observe(relay.now - dial.began);
        match end {
            End::Socket(socket) => reply(relay, socket, connect::ESTABLISHED),
            End::Call(call) => relay.send(call, Packet::dial_succeeded(client.random, id.number)),
        }
        relay.open_tunnel(id, Opening { end, destination: dial.address, early: &client.bytes });
    }

    pub(super) fn dial_declined(&mut self, relay: &mut Relay<impl Net>, link: CallId, number: i64) {
        if let Some(&end) = self.asked.get(&(link, number)) {
            self.fail(relay, end, Failure::Declined);
        }
    }

    pub(super) fn check_dial(&mut self, relay: &mut Relay<impl Net>, end: End) {
        let dial = self.clients.get(&end).and_then(|client| client.dial.as_ref());
        let Some(&Dial { asked: Some((link, _)), began, .. }) = dial else { return };
        if relay.now >= self.dial_deadline(began) {
            return self.fail(relay, end, Failure::TimedOut);
        }
        if self.is_unresponsive(relay, link) {
            self.offer(relay, end, Health::Draining);
        }
        self.watch_dial(relay, end, began);
    }

    /// Finds other agents for the dials of a link that has left the routes.
    pub(super) fn rescue_dials(&mut self, relay: &mut Relay<impl Net>, link: CallId) {
        let ends: Vec<_> = self.asked.range((link, 0)..=(link, i64::MAX)).map(|(_, end)| *end).collect();
        for end in ends {
            if !self.offer(relay, end, Health::Suspect) {
                self.fail(relay, end, Failure::LinkLost);
            }
        }
    }

    pub(super) fn fail(&mut self, relay: &mut Relay<impl Net>, end: End, failure: Failure<'_>) {
        let Some(client) = self.take_client(end) else { return };
        let Some(dial) = client.dial else { return };
        let agent = dial.asked.and_then(|(link, _)| self.agents.get(&link)).map(|agent| agent.id.clone());
        if let Some(asked @ (link, random)) = dial.asked {
            self.asked.remove(&asked);
            if let Failure::TimedOut | Failure::ClientLeft = failure {
                relay.send(link, Packet::CloseDial(CloseDial { random }));
            }
        }
        let (reason, status, text) = failure.describe();
        match (end, failure) {
            (_, Failure::ClientLeft) | (End::Socket(_), Failure::Declined) => {}
            (End::Call(call), Failure::Declined) => {
                relay.send(call, Packet::CloseDial(CloseDial { random: client.random }))
            }
            (End::Call(call), _) => relay.send(call, Packet::dial_failed(client.random, text)),
            (End::Socket(socket), Failure::NoAgent) => {
                reply(
                    relay,
                    socket,
                    &connect::refusal(status, &format!("currently no tunnels available: {text}")),
                );
            }
            (End::Socket(socket), _) => reply(relay, socket, &connect::refusal(status, text)),
        }
        hang_up(relay, end);
        relay.metrics.count(DIAL_FAILURES, &[("reason", reason)]);
        let outcome = if let Failure::ClientLeft = failure {
            Outcome::Cancelled
        } else {
            let destination = &*dial.address;
            throttled!(
                self.dial_log,
                relay.now,
                warn,
                destination,
                agent = agent.as_deref(),
                reason = text,
                "a dial failed"
            );
            Outcome::DialFailed(text.to_owned())
        };
        relay.records.push(Record::of_dial(agent, dial.address, relay.now - dial.began, outcome));
    }

    /// Gives the dial to a link that is at least this healthy, if there is one, and takes it from the link that had it.
    fn offer(&mut self, relay: &mut Relay<impl Net>, end: End, worst: Health) -> bool {
        let Some(dial) = self.clients.get_mut(&end).and_then(|client| client.dial.as_mut()) else {
            return false;
        };
        let host = split_address(&dial.address).filter(|_| dial.moves < MAX_MOVES);
        let Some(link) = host.and_then(|(host, _)| self.routes.choose(host, worst)) else { return false };
        self.last_dial += 1;
        if let Some(earlier @ (link, random)) = dial.asked.replace((link, self.last_dial)) {
            self.asked.remove(&earlier);
            relay.send(link, Packet::CloseDial(CloseDial { random }));
            relay.metrics.count(DIALS_MOVED, &[]);
            dial.moves += 1;
        }
        self.asked.insert((link, self.last_dial), end);
        let request =
            DialRequest { protocol: "tcp".into(), address: dial.address.to_string(), random: self.last_dial };
        relay.send(link, Packet::DialRequest(request));
        true
    }

    fn watch_dial(&mut self, relay: &Relay<impl Net>, end: End, began: Instant) {
        self.timers.wake_by(end, (relay.now + CHECK_INTERVAL).min(self.dial_deadline(began)));
    }

    fn dial_deadline(&self, began: Instant) -> Instant {
        began + self.rules.dial_timeout.unwrap_or(DEFAULT_TIMEOUT)
    }
}
