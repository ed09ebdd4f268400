//! Agents' links: their admission, and their health.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Server;
use super::identity::Credential;
use super::routes::Health;
use crate::net::Net;
use crate::relay::{CallId, INITIAL_CREDIT, Relay, read_credit};
use crate::throttle::throttled;
use crate::wire::grpc::{Code, Status};
use crate::wire::hpack::Headers;
use crate::wire::identifiers::Identifiers;
use crate::wire::metadata;
use crate::wire::packet::{Drain, MAX_TEXT, Packet};

/// A probe is a request to close this tunnel, which no agent has. Every agent answers that, in the order of its
/// stream. So unlike a ping, it proves that the dials before it were taken, and no balancer can answer for it.
const PROBE_ID: i64 = -1;
const PROBE_TIMEOUT: Duration = Duration::from_millis(1500);
const MAX_REVIEWS_OF_A_CONNECTION: usize = 8;
/// For an agent to see that it has a link to this server already, and to hang up.
const DEFERRAL: Duration = Duration::from_secs(1);

pub(super) struct Agent {
    pub(super) id: Arc<str>,
    identifiers: Identifiers,
    credit: Option<usize>,
    is_draining: bool,
    is_suspect: bool,
    /// Its link stays only for the tunnels that it has.
    is_silent: bool,
    /// When a probe went out that has no answer yet.
    probed: Option<Instant>,
    is_introduced: bool,
}

impl Agent {
    fn read(headers: &Headers) -> Result<Self, String> {
        let id = headers.only(metadata::AGENT_ID)?;
        if id.len() > MAX_TEXT {
            return Err(format!("the agent's ID is longer than {MAX_TEXT} bytes"));
        }
        let identifiers = match headers.first(metadata::IDENTIFIERS) {
            Some(_) => Identifiers::parse(headers.only(metadata::IDENTIFIERS)?)?,
            None => Identifiers::default(),
        };
        let credit = read_credit(headers);
        Ok(Self {
            id: id.into(),
            identifiers,
            credit,
            is_draining: false,
            is_suspect: false,
            is_silent: false,
            probed: None,
            is_introduced: false,
        })
    }

    /// `None` while it is to get no dial at all.
    fn health(&self) -> Option<Health> {
        match (self.is_suspect, self.is_draining) {
            _ if self.is_silent => None,
            (true, _) => Some(Health::Suspect),
            (false, true) => Some(Health::Draining),
            (false, false) => Some(Health::Healthy),
        }
    }
}

impl Server {
    /// The verdict on a token from [`Server::reviews`]: the node that it is bound to, if any, or why it is refused.
    ///
    /// Returns whether the token was good, and yet did not bear out the agent's claims.
    pub(crate) fn reviewed(
        &mut self,
        relay: &mut Relay<impl Net>,
        call: CallId,
        verdict: Result<Option<String>, String>,
    ) -> bool {
        self.under_review.remove(&call);
        let Some(agent) = self.applicants.remove(&call) else { return false };
        let checked = verdict.map(|node| self.check_claims(&agent, &Credential::of_token(node.as_deref())));
        match &checked {
            Ok(Ok(())) => self.admit(relay, call, agent),
            Ok(Err(reason)) | Err(reason) => self.refuse_agent(relay, call, &agent.id, reason),
        }
        matches!(checked, Ok(Err(_)))
    }

    pub(super) fn consider_agent(&mut self, relay: &mut Relay<impl Net>, call: CallId, headers: &Headers) {
        // The agent was looking for another. Admitting it would cost a token review, and could get it dials.
        if headers.all(metadata::LINKED).any(|id| id == self.rules.id) {
            self.introduce(relay, call, false);
            return relay.finish_call(call, &Status::OK);
        }
        let checked = Agent::read(headers).and_then(|agent| {
            if let Some(names) = self.agent_sockets.get(&call.socket).filter(|_| !self.needs_token) {
                self.check_claims(&agent, &Credential::of_certificate(names))?;
            }
            let token = || {
                let token = headers.only(metadata::AUTHORIZATION)?.strip_prefix("Bearer ");
                token.ok_or_else(|| "the authorization does not begin with \"Bearer \"".to_owned())
            };
            Ok((agent, self.needs_token.then(token).transpose()?))
        });
        match checked {
            Ok((agent, None)) => self.admit(relay, call, agent),
            Ok((agent, Some(_))) if self.reviews_of(call) >= MAX_REVIEWS_OF_A_CONNECTION => {
                self.refuse_agent(relay, call, &agent.id, "this connection has too many tokens under review");
            }
            Ok((mut agent, Some(token))) => {
                // Konnectivity's agent cannot say which servers it has, and with --sync-forever calls each second.
                if agent.credit.is_none() && self.links_by_id.contains_key(&agent.id) {
                    self.introduce(relay, call, false);
                    agent.is_introduced = true;
                    self.deferred.insert(call, token.to_owned());
                    self.deferrals.wake_by(call, relay.now + DEFERRAL);
                } else {
                    self.reviews.push((call, token.to_owned()));
                }
                self.under_review.insert(call);
                self.applicants.insert(call, agent);
            }
            Err(reason) => {
                let id = headers.first(metadata::AGENT_ID).filter(|id| id.len() <= MAX_TEXT);
                self.refuse_agent(relay, call, id.unwrap_or_default(), &reason);
            }
        }
    }

    pub(super) fn packet_from_agent(&mut self, relay: &mut Relay<impl Net>, link: CallId, packet: Packet) {
        match packet {
            Packet::DialResponse(response) => self.dial_answered(relay, link, &response),
            Packet::CloseDial(close) => self.dial_declined(relay, link, close.random),
            Packet::Drain(_) => {
                self.applicants.entry(link).and_modify(|agent| agent.is_draining = true);
                if let Some(id) = self.change_agent(link, |agent| agent.is_draining = true) {
                    throttled!(self.link_log, relay.now, info, agent = %id, "an agent is draining");
                }
            }
            Packet::CloseResponse(response) if response.connect_id == PROBE_ID => {
                if let Some(id) = self.change_agent(link, |agent| {
                    (agent.probed, agent.is_suspect, agent.is_silent) = (None, false, false)
                }) {
                    throttled!(self.link_log, relay.now, info, agent = %id, "an agent takes dials again");
                }
            }
            _ => {}
        }
    }

    /// Probes the link, unless a probe is out. Returns whether that has been out for too long.
    pub(super) fn is_unresponsive(&mut self, relay: &mut Relay<impl Net>, link: CallId) -> bool {
        let Some(agent) = self.agents.get_mut(&link) else { return true };
        let probed = *agent.probed.get_or_insert_with(|| {
            relay.send(link, Packet::close_request(PROBE_ID));
            relay.now
        });
        let is_overdue = relay.now >= probed + PROBE_TIMEOUT;
        if let Some(id) = self.change_agent(link, |agent| agent.is_suspect = is_overdue) {
            throttled!(self.link_log, relay.now, warn, agent = %id, "an agent takes no dials; others are preferred");
        }
        is_overdue
    }

    /// It gets dials again when it has answered a probe.
    pub(super) fn agent_fell_silent(&mut self, relay: &mut Relay<impl Net>, link: CallId) {
        if let Some(id) = self.change_agent(link, |agent| agent.is_silent = true) {
            throttled!(self.link_log, relay.now, warn, agent = %id, "an agent is silent; its open tunnels wait for it");
        }
        self.is_unresponsive(relay, link);
        self.rescue_dials(relay, link);
    }

    pub(super) fn agent_left(&mut self, relay: &mut Relay<impl Net>, link: CallId, status: &Status) {
        self.applicants.remove(&link);
        if self.deferred.remove(&link).is_some() {
            self.deferrals.cancel(link);
            self.under_review.remove(&link);
        }
        let Some(agent) = self.agents.get(&link) else { return };
        if let Some(links @ 2..) = self.links_by_id.remove(&agent.id) {
            self.links_by_id.insert(agent.id.clone(), links - 1);
        }
        throttled!(self.link_log, relay.now, info, agent = %agent.id, reason = %status, "an agent has left");
        self.routes.remove(link, &agent.identifiers);
        self.rescue_dials(relay, link);
        self.agents.remove(&link);
    }

    /// An agent that counted this server would not look for its successor. Konnectivity's cannot be told.
    pub(super) fn send_agents_away(&self, relay: &mut Relay<impl Net>) {
        for (link, _) in self.agents.iter().filter(|(_, agent)| agent.credit.is_some()) {
            relay.send(*link, Packet::Drain(Drain {}));
        }
    }

    pub(super) fn close_unused_links(&self, relay: &mut Relay<impl Net>) {
        for &link in self.agents.keys() {
            let has_dials = self.asked.range((link, 0)..=(link, i64::MAX)).next().is_some();
            if !has_dials && relay.tunnels_of(link).next().is_none() {
                relay.finish_call(link, &Status::new(Code::Unavailable, "the server is stopping"));
            }
        }
    }

    fn check_claims(&self, agent: &Agent, credential: &Credential<'_>) -> Result<(), String> {
        credential.check(self.rules.identity_check, &agent.id, &agent.identifiers)
    }

    fn reviews_of(&self, CallId { socket, .. }: CallId) -> usize {
        self.under_review.range(CallId { socket, stream: 0 }..=CallId { socket, stream: u32::MAX }).count()
    }

    fn introduce(&self, relay: &mut Relay<impl Net>, call: CallId, has_credit: bool) {
        let (count, credit) = (self.rules.count.to_string(), INITIAL_CREDIT.to_string());
        let mut fields =
            vec![(metadata::SERVER_ID, self.rules.id.as_str()), (metadata::SERVER_COUNT, &count)];
        fields.extend(has_credit.then_some((metadata::CREDIT, credit.as_str())));
        relay.respond(call, &fields);
    }

    fn admit(&mut self, relay: &mut Relay<impl Net>, call: CallId, agent: Agent) {
        self.strangers.remove(&call.socket);
        if !agent.is_introduced {
            self.introduce(relay, call, agent.credit.is_some());
        }
        *self.links_by_id.entry(agent.id.clone()).or_default() += 1;
        relay.open_link(call, agent.id.clone(), agent.credit);
        let flow_control = agent.credit.is_some();
        throttled!(self.link_log, relay.now, info, agent = %agent.id, flow_control, "an agent has connected");
        if let Some(health) = agent.health() {
            self.routes.add(call, &agent.identifiers, health);
        }
        self.agents.insert(call, agent);
    }

    fn refuse_agent(&mut self, relay: &mut Relay<impl Net>, call: CallId, id: &str, reason: &str) {
        let status = Status::new(Code::Unknown, reason);
        throttled!(self.refusal_log, relay.now, warn, agent = %id, reason = %status, "refused an agent");
        relay.finish_call(call, &status);
    }

    /// Returns the agent's ID if its health has changed.
    fn change_agent(&mut self, link: CallId, change: impl FnOnce(&mut Agent)) -> Option<Arc<str>> {
        let agent = self.agents.get_mut(&link)?;
        let before = agent.health();
        change(agent);
        (agent.health() != before).then(|| {
            self.routes.remove(link, &agent.identifiers);
            if let Some(health) = agent.health() {
                self.routes.add(link, &agent.identifiers, health);
            }
            agent.id.clone()
        })
    }
}
