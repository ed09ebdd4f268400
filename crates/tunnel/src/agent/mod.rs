//! The agent's decisions: which servers to hold links to, and what to dial for them.

mod allowed;
mod dials;
mod roster;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::allowed::Allowed;
use self::dials::Dial;
pub(crate) use self::dials::{DIAL_TIMEOUT, DialId};
use self::roster::Roster;
pub use self::roster::{CountSource, Search};
use crate::metrics::LINK_FAILURES;
use crate::net::{Net, Socket};
use crate::relay::{CallId, INITIAL_CREDIT, Keepalive, Notice, Peer, Relay, Role, read_credit};
use crate::schedule::Timers;
use crate::throttle::{Throttle, throttled};
use crate::wire::grpc::{CONNECT_PATH, CONTENT_TYPE, Code, Status};
use crate::wire::hpack::Headers;
use crate::wire::metadata;
use crate::wire::packet::{Drain, Packet, clip};

/// Konnectivity's server drops a peer that pings more often than every 30 s.
const MIN_KEEPALIVE: Duration = Duration::from_secs(35);
/// As gRPC has it.
const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// A retired link is closed once it has been unused for so long, by when its last bytes have passed any proxy.
const UNUSED_WITH_SUCCESSOR: Duration = Duration::from_secs(5);
/// Until it has a successor, it may be its server's only way to this agent.
const UNUSED_WITHOUT_SUCCESSOR: Duration = Duration::from_secs(60);
const RETIRED_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// How an agent behaves, apart from its credentials and its listeners.
#[derive(Clone, Debug)]
pub struct AgentRules {
    /// Each is `HOST:PORT`, and may have several servers behind it.
    pub servers: Vec<String>,
    pub id: String,
    pub identifiers: String,
    pub search: Search,
    /// The silence before Konnectivity's server is pinged.
    pub keepalive: Duration,
    /// The silence after which the tunnels of a link to a podwire server are cut.
    pub link_timeout: Duration,
    pub allowed: Allowed,
}

/// Work that may wait, and so is the driver's.
#[derive(Debug)]
pub(crate) enum Job {
    /// Connect to this one of the servers' addresses, and answer with [`Agent::reached`].
    Reach(usize),
    /// Answer with [`Agent::resolved`].
    Resolve(DialId, String),
}

struct Link {
    address: usize,
    /// `None` until the server has answered.
    server: Option<Arc<str>>,
    has_credit: bool,
    /// It no longer counts, and stays only for its tunnels.
    is_retired: bool,
    /// When a retired link was last seen in use.
    used: Instant,
}

pub(crate) struct Agent {
    pub(crate) jobs: Vec<Job>,
    rules: AgentRules,
    roster: Roster,
    is_draining: bool,
    links: BTreeMap<CallId, Link>,
    /// Counts across links, since Konnectivity's server mixes up equal numbers from two links of one agent.
    last_tunnel: i64,
    /// When to look at the retired links, if there are any.
    next_check: Option<Instant>,
    dials: BTreeMap<DialId, Dial>,
    connecting: BTreeMap<Socket, DialId>,
    timers: Timers<DialId>,
    dial_log: Throttle,
    link_log: Throttle,
}

impl Agent {
    pub(crate) fn new(rules: AgentRules, now: Instant) -> Self {
        Self {
            jobs: Vec::new(),
            roster: Roster::new(rules.search, rules.servers.len(), now),
            rules,
            is_draining: false,
            links: BTreeMap::new(),
            last_tunnel: 0,
            next_check: None,
            dials: BTreeMap::new(),
            connecting: BTreeMap::new(),
            timers: Timers::new(),
            dial_log: Throttle::default(),
            link_log: Throttle::default(),
        }
    }

    /// The outcome of [`Job::Reach`]: a socket, with the token to show on it.
    pub(crate) fn reached(
        &mut self,
        relay: &mut Relay<impl Net>,
        address: usize,
        outcome: Result<(Socket, Option<String>), String>,
    ) {
        let (socket, token) = match outcome {
            Ok((socket, _)) if self.is_draining => return relay.net.close(socket),
            Ok(reached) => reached,
            Err(reason) => return self.attempt_failed(relay, address, &reason),
        };
        let keepalive = Keepalive {
            idle: self.rules.keepalive.max(MIN_KEEPALIVE),
            timeout: PING_TIMEOUT,
            reprieve: Duration::ZERO,
        };
        relay.attach(socket, Peer::Server, keepalive);
        let (credit, authorization) =
            (INITIAL_CREDIT.to_string(), token.map(|token| format!("Bearer {token}")));
        let mut fields = vec![
            (":method", "POST"),
            (":scheme", "https"),
            (":path", CONNECT_PATH),
            (":authority", &self.rules.servers[address]),
            CONTENT_TYPE,
            ("user-agent", concat!("podwire/", env!("CARGO_PKG_VERSION"))),
            ("te", "trailers"),
            (metadata::AGENT_ID, &self.rules.id),
            (metadata::IDENTIFIERS, &self.rules.identifiers),
            (metadata::CREDIT, &credit),
        ];
        fields.extend(authorization.as_deref().map(|value| (metadata::AUTHORIZATION, value)));
        let staying = self.links.values().filter(|link| !link.is_retired);
        fields.extend(staying.filter_map(|link| Some((metadata::LINKED, link.server.as_deref()?))));
        if let Some(call) = relay.request(socket, &fields) {
            let link = Link { address, server: None, has_credit: false, is_retired: false, used: relay.now };
            self.links.insert(call, link);
        }
    }

    pub(crate) fn set_leases(&mut self, count: usize) {
        self.roster.set_leases(count);
    }

    /// Asks the servers to prefer other agents, and makes no more links. Dials are still served.
    pub(crate) fn drain(&mut self, relay: &mut Relay<impl Net>) {
        self.is_draining = true;
        self.links.keys().for_each(|link| relay.send(*link, Packet::Drain(Drain {})));
    }

    fn answered(&mut self, relay: &mut Relay<impl Net>, call: CallId, headers: &Headers) {
        let Some(link) = self.links.get_mut(&call).filter(|link| link.server.is_none()) else { return };
        let said = headers.only(metadata::SERVER_ID).and_then(|id| {
            let count = headers.only(metadata::SERVER_COUNT)?.parse::<i64>();
            Ok((Arc::<str>::from(clip(id)), count.map_err(|_| "the server's count is not a number")?))
        });
        let (server, count) = match said {
            Ok((server, count)) => (server, count.try_into().unwrap_or(0)),
            Err(problem) => return relay.finish_call(call, &Status::new(Code::Internal, problem)),
        };
        if !self.roster.answered(link.address, server.clone(), count, relay.now) {
            self.links.remove(&call);
            relay.finish_call(call, &Status::OK);
            return relay.disconnect(call.socket, "the agent has a link to this server already");
        }
        let credit = read_credit(headers);
        if credit.is_some() {
            // That server pings after a third of the time, so it is seldom that we have to.
            relay.set_keepalive(call.socket, Keepalive::of_link(self.rules.link_timeout, |stall| stall / 2));
        }
        let (address, flow_control) = (&self.rules.servers[link.address], credit.is_some());
        tracing::info!(%server, %address, flow_control, "connected to a server");
        (link.server, link.has_credit) = (Some(server.clone()), flow_control);
        relay.open_link(call, server, credit);
    }

    /// The link stays for its tunnels, while another is looked for. That may lead to the same server.
    fn retire(&mut self, relay: &mut Relay<impl Net>, socket: Socket, reason: &str) {
        let Some((call, link)) = self.links.iter_mut().find(|(call, _)| call.socket == socket) else {
            return;
        };
        if let Some(server) = link.server.as_ref().filter(|_| !link.is_retired) {
            throttled!(self.link_log, relay.now, info, %server, reason, "a link stays only for its open tunnels");
            relay.send(*call, Packet::Drain(Drain {}));
            self.roster.lost(server, relay.now);
            (link.is_retired, link.used) = (true, relay.now);
            self.next_check.get_or_insert(relay.now + RETIRED_CHECK_INTERVAL);
        }
    }

    fn close_unused_links(&mut self, relay: &mut Relay<impl Net>) {
        let limit = if self.roster.is_complete() { UNUSED_WITH_SUCCESSOR } else { UNUSED_WITHOUT_SUCCESSOR };
        self.next_check = None;
        for (&call, link) in self.links.iter_mut().filter(|(_, link)| link.is_retired) {
            let has_dials = self.dials.range((call, i64::MIN)..=(call, i64::MAX)).next().is_some();
            if has_dials || !relay.is_unused(call) {
                link.used = relay.now;
            } else if relay.now >= link.used + limit {
                relay.finish_call(call, &Status::OK);
            }
            self.next_check = Some(relay.now + RETIRED_CHECK_INTERVAL);
        }
    }

    fn link_ended(&mut self, relay: &mut Relay<impl Net>, call: CallId, status: &Status) {
        self.cancel_dials(relay, call);
        let Some(link) = self.links.remove(&call) else { return };
        relay.disconnect(call.socket, &status.message);
        let Some(server) = link.server else {
            return self.attempt_failed(relay, link.address, &status.message);
        };
        if link.is_retired {
            return;
        }
        throttled!(self.link_log, relay.now, warn, %server, reason = %status, "lost the link to a server");
        relay.metrics.count(LINK_FAILURES, &[("direction", "from_server")]);
        self.roster.lost(&server, relay.now);
    }

    fn attempt_failed(&mut self, relay: &Relay<impl Net>, address: usize, reason: &str) {
        self.roster.failed(address, relay.now);
        relay.metrics.count(LINK_FAILURES, &[("direction", "to_server")]);
        let address = &self.rules.servers[address];
        throttled!(self.link_log, relay.now, warn, %address, reason, "cannot connect to a server; will try again");
    }

    fn next_attempt(&self) -> Option<(Instant, usize)> {
        // Konnectivity's server would have a token reviewed for each look, and by default has only five a second.
        let may_look = self.links.values().all(|link| link.has_credit || link.server.is_none());
        self.roster.next(may_look).filter(|_| !self.is_draining)
    }
}

impl<N: Net> Role<N> for Agent {
    fn notice(&mut self, relay: &mut Relay<N>, notice: Notice) {
        match notice {
            Notice::Headers(call, headers) => self.answered(relay, call, &headers),
            Notice::Packet(link, Packet::DialRequest(request)) => self.dial(relay, link, &request),
            Notice::Packet(link, Packet::CloseDial(close)) => self.cancel_dial(relay, (link, close.random)),
            Notice::Packet(link, Packet::Drain(_)) => {
                self.retire(relay, link.socket, "the server is stopping")
            }
            Notice::GoingAway(socket) => self.retire(relay, socket, "the server or a proxy has sent GOAWAY"),
            Notice::Silent(socket) => self.retire(relay, socket, "the server is silent"),
            Notice::Ended(call, status) => self.link_ended(relay, call, &status),
            Notice::Packet(..) | Notice::EarlyData(_) | Notice::Disconnected(..) => {}
        }
    }

    fn ready(&mut self, relay: &mut Relay<N>, socket: Socket) {
        self.check_socket(relay, socket);
    }

    fn tick(&mut self, relay: &mut Relay<N>) {
        while let Some(id) = self.timers.pop_due(relay.now) {
            self.dial_timed_out(relay, id);
        }
        if self.next_check.is_some_and(|time| time <= relay.now) {
            self.close_unused_links(relay);
        }
        while let Some((_, address)) = self.next_attempt().filter(|(time, _)| *time <= relay.now) {
            self.roster.trying(address);
            self.jobs.push(Job::Reach(address));
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.next_attempt()
            .map(|(time, _)| time)
            .into_iter()
            .chain(self.timers.next())
            .chain(self.next_check)
            .min()
    }

    fn publish(&self, relay: &Relay<N>) {
        relay.metrics.links.set(self.roster.linked());
        relay.metrics.known_servers.set(self.roster.expected());
        relay.metrics.tunnels.set(relay.tunnel_count());
    }
}
