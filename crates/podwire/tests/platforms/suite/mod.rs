//! The suite. Its truth is what the servers say that they saw, and what nftables counted.

mod bytes;
mod call;
mod names;
mod nat;
mod services;

use std::net::{IpAddr, SocketAddr};
use std::panic::{AssertUnwindSafe, catch_unwind};

use podwire_lab::{Host, Listen, Proto, Serve, Traffic};
use serde_json::{Value, json};

use self::call::Socket;
use crate::platform::{BACKEND_PORT, Platform, Proxy, Workload};
use crate::support::{Agent, has};

const OUTSIDE_PORT: u16 = 5001;
/// The name of every server's process.
const SERVER: &str = "server";

type Part = fn(&Suite);

impl Platform<'_> {
    /// Runs every part of the suite, and then fails if any did.
    pub(crate) fn check(&self) {
        let suite = Suite::start(self);
        // Bytes come first, while the totals hold nothing else.
        let parts: [(&str, Part); 6] = [
            ("bytes", bytes::are_counted_once),
            ("names", names::are_right_at_both_ends),
            ("masquerade", nat::tenants_that_share_a_port_are_told_apart),
            ("mapped port", nat::a_mapped_port_leads_to_its_workload),
            ("Services", services::keep_what_was_dialled),
            ("status", only_what_is_due_is_degraded),
        ];
        let failed =
            parts.iter().filter(|(_, part)| catch_unwind(AssertUnwindSafe(|| part(&suite))).is_err());
        let failed: Vec<_> = failed.map(|(name, _)| name).collect();
        assert!(failed.is_empty(), "these parts failed: {failed:?}");
    }
}

/// A platform whose servers are running.
struct Suite<'a> {
    platform: &'a Platform<'a>,
    /// The clients' agent.
    agent: &'a Agent<'a>,
    backends: Vec<Server<'a>>,
    outside: Traffic,
}

/// It greets with its workload's name.
struct Server<'a> {
    workload: &'a Workload<'a>,
    process: Traffic,
}

impl<'a> Suite<'a> {
    fn start(platform: &'a Platform<'a>) -> Self {
        // An emulated machine takes longer over its questions than a quiet UDP flow's entry lasts.
        if podwire_lab::in_throwaway_vm() {
            for name in ["udp_timeout", "udp_timeout_stream"] {
                platform.clients[0].agent.node.sysctl(&format!("net.netfilter.nf_conntrack_{name}"), "600");
            }
        }
        let outside = platform.outside.traffic(SERVER);
        for address in &platform.internet {
            greet(&outside, Listen::At((*address, OUTSIDE_PORT).into()), "outside");
        }
        let backends = platform.backends.iter().map(|backend| Server::start(backend, BACKEND_PORT)).collect();
        Self { platform, agent: platform.clients[0].agent, backends, outside }
    }

    /// Each of `addresses` with each kind of socket that the platform carries.
    fn ways_to(&self, addresses: impl IntoIterator<Item = SocketAddr>) -> Vec<(Socket, SocketAddr)> {
        let sockets =
            || Socket::ALL.into_iter().filter(|socket| self.platform.protos.contains(&socket.proto()));
        addresses.into_iter().flat_map(|to| sockets().map(move |socket| (socket, to))).collect()
    }

    fn outside_addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.platform.internet.iter().map(|address| (*address, OUTSIDE_PORT).into())
    }

    /// A port of `host`, in each family that the platform has.
    fn addresses_of(&self, host: &Host, port: u16) -> Vec<SocketAddr> {
        self.platform.internet.iter().map(|family| in_family(host, port, *family)).collect()
    }

    /// The proxy that carries this kind of socket, if one does.
    fn proxy_of(&self, socket: Socket) -> Option<&Proxy> {
        self.platform.proxy.as_ref().filter(|_| socket.proto() == Proto::Tcp)
    }

    /// Returns once the agent has stored two more rounds, so that a record that should not exist has had its chance.
    fn wait_for_a_later_round(&self) {
        let process = self.agent.node.traffic("marker");
        for _ in 0..2 {
            let socket = process.udp(Listen::V4(0));
            socket.send(([127, 0, 0, 1], socket.port()).into(), 1);
            self.agent.flows_when(&["--port", &socket.port().to_string(), "--process", "marker"], |flows| {
                !flows.is_empty()
            });
        }
    }

    fn backend_called(&self, name: &str) -> &Server<'a> {
        self.backends.iter().find(|backend| backend.workload.name() == name).unwrap()
    }
}

impl<'a> Server<'a> {
    fn start(workload: &'a Workload<'a>, port: u16) -> Self {
        let process = workload.host.traffic(SERVER);
        greet(&process, Listen::Dual(port), workload.name());
        Self { workload, process }
    }

    fn owner(&self) -> Value {
        owner(self.workload, SERVER, self.process.pid())
    }
}

fn greet(process: &Traffic, listen: Listen, tag: &str) {
    process.serve_tcp(listen, Serve::greet(tag));
    process.serve_udp(listen, Serve::greet(tag));
}

fn in_family(host: &Host, port: u16, family: IpAddr) -> SocketAddr {
    if family.is_ipv4() { host.v4(port) } else { host.v6(port) }
}

fn owner(workload: &Workload, process: &str, pid: u32) -> Value {
    let mut owner = workload.identity.clone();
    owner["process"] = process.into();
    owner["pid"] = pid.into();
    owner
}

/// What `viewer`'s records should say of `peer`. With no cluster to ask, an agent names only its own node's.
fn as_peer_of(viewer: &Workload, peer: &Workload) -> Value {
    if std::ptr::eq(viewer.agent, peer.agent) { peer.identity.clone() } else { json!({}) }
}

/// Waits until just one record has the fields of `key`, and has those of `expected` too.
#[track_caller]
fn expect_record(agent: &Agent, key: Value, expected: Value) {
    let _shown = Expecting(&key, &expected);
    let port = ["local", "remote"].iter().find_map(|end| key[end].as_str()?.parse::<SocketAddr>().ok());
    let filters = ["--port", &port.unwrap().port().to_string(), "--proto", key["proto"].as_str().unwrap()];
    agent.flows_when(&filters, |flows| {
        let found: Vec<_> = flows.iter().filter(|flow| has(flow, &key)).collect();
        matches!(found[..], [flow] if has(flow, &expected) && flow.get("unresolved").is_none())
    });
}

struct Expecting<'a>(&'a Value, &'a Value);

impl Drop for Expecting<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("expected one record with {}, and in it {}", self.0, self.1);
        }
    }
}

fn only_what_is_due_is_degraded(suite: &Suite) {
    let status = suite.agent.status();
    let sources = status["sources"].as_array().unwrap().iter();
    let degraded = sources.filter(|source| source["health"] == "degraded");
    let degraded: Vec<_> = degraded.map(|source| source["name"].as_str().unwrap()).collect();
    assert_eq!(degraded, suite.platform.degraded, "{status:#}");
    assert_eq!(suite.agent.source("ebpf")["health"], "ok", "{status:#}");
}
