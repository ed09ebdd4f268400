//! Servers and agents in a [`World`], driven as the shell would drive them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::party::Party;
use super::world::{Host, ROOMY, TEST, World};
use crate::agent::{Agent, AgentRules, Allowed, CountSource, Job, Search};
use crate::metrics::Metrics;
use crate::net::{Net, Socket};
use crate::relay::{Relay, Role, Side};
use crate::server::{IdentityCheck, Mode, Server, ServerRules, Strategy};

pub(super) const SECOND: Duration = Duration::from_secs(1);

pub(super) struct Process<R> {
    pub(super) relay: Relay<Host>,
    pub(super) role: R,
    pub(super) is_frozen: bool,
    changed: Vec<Socket>,
    deadline: Option<Instant>,
}

pub(super) struct Cluster {
    pub(super) net: Host,
    pub(super) servers: BTreeMap<usize, Process<Server>>,
    pub(super) agents: BTreeMap<usize, Process<Agent>>,
    pub(super) mode: Mode,
    /// Of a link, each way.
    pub(super) delay: Duration,
    pub(super) link_capacity: usize,
    needs_tokens: bool,
    processes: usize,
}

impl<R: Role<Host>> Process<R> {
    fn run(&mut self, now: Instant) {
        if !self.is_frozen {
            self.relay.now = now;
            self.changed.drain(..).for_each(|socket| {
                if self.relay.net.0.borrow().has(socket) {
                    self.relay.ready(&mut self.role, socket);
                }
            });
            self.deadline = self.relay.run(&mut self.role);
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.deadline.filter(|_| !self.is_frozen)
    }
}

impl Cluster {
    pub(super) fn new(seed: u64, mode: Mode) -> Self {
        fastrand::seed(seed);
        Self {
            net: Host(Rc::new(RefCell::new(World::new())), TEST),
            servers: BTreeMap::new(),
            agents: BTreeMap::new(),
            mode,
            delay: Duration::from_millis(1),
            link_capacity: 256 << 10,
            needs_tokens: false,
            processes: 0,
        }
    }

    /// Adds server 0, and agents from 1, and waits for their links.
    pub(super) fn start(mut self, agents: usize) -> Self {
        self.add_server(1);
        (0..agents).for_each(|_| _ = self.add_agent());
        self.wait(SECOND, |cluster| {
            cluster.agents.values().all(|agent| agent.relay.metrics.links.get() == 1)
        });
        self.pass(4 * self.delay);
        self
    }

    pub(super) fn hiding_credit(self, hides: bool) -> Self {
        self.net.0.borrow_mut().hides_credit = hides;
        self
    }

    pub(super) fn needing_tokens(self) -> Self {
        Self { needs_tokens: true, ..self }
    }

    pub(super) fn now(&self) -> Instant {
        self.net.0.borrow().now
    }

    pub(super) fn server(&mut self) -> &mut Process<Server> {
        self.servers.values_mut().next().unwrap()
    }

    pub(super) fn add_server(&mut self, count: usize) -> usize {
        let rules = ServerRules {
            mode: self.mode,
            id: format!("s{}", self.processes),
            count,
            strategies: vec![Strategy::Default],
            keepalive: 3600 * SECOND,
            link_timeout: 120 * SECOND,
            client_keepalive: 3600 * SECOND,
            dial_timeout: None,
            identity_check: IdentityCheck::WhereNamed,
        };
        let process = self.process(Side::Server, Server::new(rules, self.needs_tokens));
        self.servers.insert(self.processes - 1, process);
        self.processes - 1
    }

    /// It knows one address, which leads to a random server.
    pub(super) fn add_agent(&mut self) -> usize {
        let rules = AgentRules {
            servers: vec!["balancer:8091".into()],
            id: format!("a{}", self.processes),
            identifiers: String::new(),
            search: Search {
                interval: SECOND,
                cap: 10 * SECOND,
                forever: false,
                count: CountSource::Servers,
            },
            keepalive: 3600 * SECOND,
            link_timeout: 120 * SECOND,
            allowed: Allowed::default(),
        };
        let process = self.process(Side::Agent, Agent::new(rules, self.now()));
        self.agents.insert(self.processes - 1, process);
        self.processes - 1
    }

    pub(super) fn kill(&mut self, process: usize) {
        self.servers.remove(&process);
        self.agents.remove(&process);
        self.sockets_of(process).into_iter().for_each(|socket| self.net.reset(socket));
    }

    pub(super) fn sockets_of(&self, process: usize) -> Vec<Socket> {
        self.net.0.borrow().sockets_of(process)
    }

    /// A connection to the first server, on the agents' port or else on the clients'.
    pub(super) fn connect(&mut self, as_agent: bool) -> Socket {
        let owners = [TEST, self.server().relay.net.1];
        let [ours, theirs] =
            self.net.0.borrow_mut().pair(owners, Duration::ZERO, fastrand::usize(8 << 10..256 << 10));
        let Process { role, relay, .. } = self.server();
        match as_agent {
            true => role.accept_agent(relay, theirs, Default::default()),
            false => role.accept_client(relay, theirs, false),
        }
        ours
    }

    /// A client that has asked for a port.
    pub(super) fn dial(&mut self, port: u16) -> Party {
        Party::client(self.net.clone(), self.connect(false), self.mode, port)
    }

    pub(super) fn accept(&mut self, port: u16) -> Option<Party> {
        let accepted = self.net.0.borrow_mut().accepted.extract_if(.., |(it, _)| *it == port).next();
        accepted.map(|(_, socket)| Party::destination(self.net.clone(), socket))
    }

    /// Both ends of a new tunnel.
    pub(super) fn open(&mut self) -> (Party, Party) {
        let mut client = self.dial(ROOMY);
        self.wait(3 * SECOND, |_| client.work().is_open);
        (client, self.accept(ROOMY).unwrap())
    }

    /// Runs the processes, and then moves the clock to the next thing that happens, but not past `latest`.
    pub(super) fn step(&mut self, latest: Instant) {
        let now = self.now();
        let mut has_news_for_test = false;
        while let Some((socket, owner)) = self.net.0.borrow_mut().pop_event() {
            self.servers.entry(owner).and_modify(|server| server.changed.push(socket));
            self.agents.entry(owner).and_modify(|agent| agent.changed.push(socket));
            has_news_for_test |= owner == TEST;
        }
        self.servers.values_mut().for_each(|server| server.run(now));
        for (number, agent) in &mut self.agents {
            agent.run(now);
            for job in std::mem::take(&mut agent.role.jobs) {
                let Job::Reach(address) = job else { continue };
                let outcome = fastrand::choice(&mut self.servers).map(|(to, server)| {
                    let [ours, theirs] =
                        self.net.0.borrow_mut().pair([*number, *to], self.delay, self.link_capacity);
                    server.role.accept_agent(&mut server.relay, theirs, Default::default());
                    (ours, None)
                });
                agent.role.reached(&mut agent.relay, address, outcome.ok_or("refused".into()));
                agent.deadline = Some(now);
            }
        }
        let deadlines =
            self.servers.values().map(Process::deadline).chain(self.agents.values().map(Process::deadline));
        let world = &mut *self.net.0.borrow_mut();
        if !has_news_for_test {
            world.now = deadlines.flatten().chain(world.next_event()).fold(latest, Instant::min).max(now);
        }
    }

    pub(super) fn pass(&mut self, time: Duration) {
        let until = self.now() + time;
        self.wait(time + SECOND, |cluster| {
            cluster.step(until);
            cluster.now() >= until
        });
    }

    /// Returns how long it took.
    #[track_caller]
    pub(super) fn wait(&mut self, limit: Duration, mut check: impl FnMut(&mut Self) -> bool) -> Duration {
        let (began, mut at_this_time) = (self.now(), 0);
        while !check(self) {
            let now = self.now();
            assert!(now < began + limit, "waited {limit:?} in vain");
            self.step((now + SECOND / 20).min(began + limit));
            at_this_time = if self.now() == now { at_this_time + 1 } else { 0 };
            assert!(at_this_time < 1_000_000, "something spins");
        }
        self.now() - began
    }

    /// Waits until no process has more than its links.
    #[track_caller]
    pub(super) fn wait_until_tidy(&mut self, limit: Duration) {
        self.wait(limit, |cluster| {
            let relays = cluster
                .servers
                .values()
                .map(|it| &it.relay)
                .chain(cluster.agents.values().map(|it| &it.relay));
            relays.into_iter().all(|relay| {
                let Metrics { links, tunnels, pending_dials, grpc_clients, http_clients, .. } =
                    &*relay.metrics;
                let Metrics { full_client_queues, full_link_queues, .. } = &*relay.metrics;
                let gauges = [
                    tunnels,
                    pending_dials,
                    grpc_clients,
                    http_clients,
                    full_client_queues,
                    full_link_queues,
                ];
                gauges.iter().all(|gauge| gauge.get() == 0)
                    && relay.held() == (0, true)
                    && cluster.sockets_of(relay.net.1).len() == links.get()
            })
        });
    }

    fn process<R>(&mut self, side: Side, role: R) -> Process<R> {
        let (net, now) = (Host(self.net.0.clone(), self.processes), self.now());
        self.processes += 1;
        let relay = Relay::new(side, net, now, Arc::new(Metrics::new(side, &[Strategy::Default])));
        Process { relay, role, is_frozen: false, changed: Vec::new(), deadline: Some(now) }
    }
}
