//! A connection can outlive its translation and get another. Each answers for its own time.

use std::net::SocketAddr;

use podwire_lab::{Connection, Host, Lab, Listen, Node, Proto, Serve, SnatMaps, wait_for, wait_until};
use serde_json::json;

use crate::support::{Agent, assert_has, now};

const PORT: u16 = 80;

/// The server's firewall logs the source of each packet, and drops what belongs to no connection.
fn start_firewall(server: &Host) {
    server.sysctl("net.netfilter.nf_conntrack_tcp_loose", "0");
    server.nft(&format!(
        "table ip wall {{
             set strays {{ type ipv4_addr . inet_service; flags dynamic; }}
             chain in {{
                 type filter hook input priority 0
                 tcp dport {PORT} ct state invalid add @strays {{ ip saddr . tcp sport }} drop
             }}
         }}"
    ));
}

fn stray_source(server: &Host) -> SocketAddr {
    wait_for("the server to drop a packet", || {
        let listing = server.nft("list set ip wall strays");
        let (address, rest) = listing.split_once("elements = { ")?.1.split_once(" . ")?;
        format!("{address}:{}", rest.split([' ', ',']).next()?).parse().ok()
    })
}

/// `forget` has NAT forget the connection, and returns the agent that runs from then on.
fn each_tuple_answers_for_its_own_time<'n>(
    lab: &Lab,
    node: &'n Node,
    forget: impl FnOnce(Agent<'n>, &Connection, SocketAddr) -> Agent<'n>,
) {
    let (guest, server) =
        (node.guest("idle").cgroup("system.slice/idle.service").start(), lab.outside().traffic("server"));
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(PORT), Serve::greet("outside")));
    start_firewall(lab.outside());
    let agent = Agent::start(node, &[]);
    let connection = guest.traffic("client").connect(to);
    let (old, began) = (connection.greeting().peer, now());
    agent.who_is(old, to);

    let agent = forget(agent, &connection, to);
    connection.send(1);
    let (new, woke) = (stray_source(lab.outside()), now());
    // The chance that a random port is the old one again is one in tens of thousands.
    if new == old {
        return;
    }
    let owner = json!({"name": "idle.service", "process": "client"});
    assert_has(&agent.who_is(new, to), json!({"owner": owner, "local": connection.local(), "outside": new}));
    for (seen, at) in [(old, began), (new, woke)] {
        let answer = agent.whois(seen, &["--peer", &to.to_string(), "--at", &at, "--within", "100ms"]);
        assert_has(&answer["matches"][0], json!({"owner": owner, "outside": seen}));
        // A restart leaves a gap of its own.
        assert!(answer["answer"] == "exact" || answer["gaps"] != json!([]), "{answer:#}");
    }
    assert_eq!(agent.whois(old, &[])["matches"], json!([]));
}

fn node_that_soon_forgets(lab: &Lab) -> Node {
    let node = lab.node().start();
    node.nft("table ip shuffle { chain out { type nat hook postrouting priority 50; oifname eth0 masquerade fully-random; }; }");
    node.sysctl("net.netfilter.nf_conntrack_tcp_timeout_established", "4");
    node
}

fn wait_for_expiry(node: &Node) {
    wait_until("the entry to expire", || node.run("conntrack", &["-L", "-p", "tcp"]).is_empty());
}

#[test]
fn an_idle_connection_that_outlives_its_entry() {
    let Some(lab) = Lab::start() else { return };
    let node = node_that_soon_forgets(&lab);
    each_tuple_answers_for_its_own_time(&lab, &node, |agent, _, _| {
        wait_for_expiry(&node);
        agent
    });
}

#[test]
fn an_idle_connection_whose_entry_goes_while_the_agent_is_down() {
    let Some(lab) = Lab::start() else { return };
    let node = node_that_soon_forgets(&lab);
    each_tuple_answers_for_its_own_time(&lab, &node, |agent, _, _| {
        agent.stop();
        wait_for_expiry(&node);
        Agent::start(&node, &[])
    });
}

#[test]
fn a_connection_whose_ebpf_mapping_is_collected() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let mut cilium = node.cilium().masquerade().notrack().random_ports().maps(SnatMaps::Pinned).start();
    each_tuple_answers_for_its_own_time(&lab, &node, |agent, connection, to| {
        cilium.forget(Proto::Tcp, connection.local(), to);
        agent
    });
}
