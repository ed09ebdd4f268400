//! An address is a node's, or leads to it, only for a time.

use std::net::SocketAddr;
use std::time::Duration;

use podwire_lab::{Lab, Listen, Node, Serve, wait_until};
use podwire_model::Timestamp;
use serde_json::{Value, json};

use crate::routes::{Route, Routes};
use crate::support::{Agent, assert_has};
use crate::{now, wait_past};

const EXTERNAL: &str = "192.0.2.99";
const INTERNAL: &str = "10.9.0.11";
const WITHIN: Duration = Duration::from_millis(500);

fn whois_at(route: &Route, address: SocketAddr, at: Timestamp, more: &[&str]) -> Value {
    route.whois(&[&[&address.to_string(), "--at", &at.to_string(), "--within=500ms"], more].concat())
}

/// As at DigitalOcean or Hetzner: the node sends from its public address, and has a private one beside it.
fn check_an_external_ip_on_the_interface(lab: &Lab, node: &Node, routes: Routes, flags: &[&str]) {
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(25), Serve::greet("mail")));
    let pod = node.pod("shop", "cart").start();
    wait_past(now() + WITHIN);
    let connection = pod.traffic("mailer").connect(to);
    let (seen, at) = (connection.greeting().peer, now());
    assert_eq!(seen.ip(), node.ipv4());

    let names_the_pod = |answer: Value| {
        assert_has(&answer, json!({"answer": "exact", "gaps": [], "public_address": null}));
        assert_has(&answer["matches"][0], json!({"owner": {"name": "cart"}, "outside": seen}));
    };
    for route in routes.live() {
        names_the_pod(route.whois(&[&seen.to_string()]));
        names_the_pod(route.whois(&[&[&*seen.to_string()], flags].concat()));
        assert_eq!(route.whois(&[&node.v4(9).to_string()])["answer"], "none");
    }
    connection.finish();
    routes.check_each(at + WITHIN, |route| {
        names_the_pod(whois_at(route, seen, at, &[]));
        names_the_pod(whois_at(route, seen, at, flags));
        assert_eq!(whois_at(route, node.v4(9), at, flags)["answer"], "none");
    });
}

fn node_with_a_private_address(lab: &Lab) -> Node {
    let node = lab.node().with_containerd().start();
    node.ip(&format!("address add {INTERNAL}/24 dev eth0"));
    node
}

#[test]
fn a_nodes_external_ip_on_its_own_interface_is_exact() {
    let Some(lab) = Lab::start_with_kubernetes() else { return };
    let (plane, node) = (lab.control_plane().start(), node_with_a_private_address(&lab));
    let address = |kind, ip: &str| json!({"type": kind, "address": ip});
    // The last is not on an interface, so it shows when the agent has heard of them.
    let addresses = [
        address("InternalIP", INTERNAL),
        address("ExternalIP", &node.ipv4().to_string()),
        address("ExternalIP", EXTERNAL),
    ];
    plane.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node.name()}}).to_string());
    let status = json!({"status": {"addresses": addresses}}).to_string();
    plane.kubectl(&["patch", "node", node.name(), "--subresource=status", "--type=merge", "-p", &status]);

    let Some(routes) = Routes::start(&lab, &node, Some(&plane), &[]) else { return };
    let [agent, _] = routes.live();
    wait_until("the agent to learn its Node's addresses", || {
        agent.whois(&[EXTERNAL])["public_address"]["inside"] == INTERNAL
    });
    check_an_external_ip_on_the_interface(&lab, &node, routes, &[]);
}

#[test]
fn a_public_address_flag_for_an_address_on_the_interface_changes_nothing() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = node_with_a_private_address(&lab);
    let flag = format!("--public-address={}={INTERNAL}", node.ipv4());
    let Some(routes) = Routes::start(&lab, &node, None, &[&flag]) else { return };
    check_an_external_ip_on_the_interface(&lab, &node, routes, &[&flag]);
}

#[test]
fn an_address_that_moved_is_each_nodes_only_for_its_time() {
    let Some(lab) = Lab::start() else { return };
    let nodes = [lab.node().start(), lab.node().start()];
    let agents = nodes.each_ref().map(|node| Agent::start(node, &[]));
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(25), Serve::greet("mail")));

    // Each node has it in turn.
    let visits = [0, 1].map(|nth| {
        let (node, agent) = (&nodes[nth], &agents[nth]);
        node.ip(&format!(
            "address add {EXTERNAL}/32 dev eth0\nroute add {} dev eth0 src {EXTERNAL}",
            to.ip()
        ));
        lab.outside().sh("ip neighbour flush all");
        wait_until("the agent to see the address", || agent.whois(EXTERNAL, &[])["node_address"] == true);
        wait_past(now() + 2 * WITHIN);
        let client = node.in_cgroup(&format!("system.slice/{}.service", node.name())).traffic("exim");
        let port = 40_000 + nth as u16;
        let visit = (client.visit(to, 1, port..port + 1).remove(0).greeting.peer, now());
        assert_eq!(visit.0.ip().to_string(), EXTERNAL);
        wait_past(visit.1 + WITHIN);
        node.ip(&format!("address del {EXTERNAL}/32 dev eth0"));
        wait_until("the agent to see it go", || agent.whois(EXTERNAL, &[])["node_address"].is_null());
        visit
    });

    let ask = |nth: usize, (seen, at): (SocketAddr, Timestamp), within: &str| {
        agents[nth].whois(seen, &["--at", &at.to_string(), "--within", within])
    };
    for (holder, other) in [(0, 1), (1, 0)] {
        let answer = ask(holder, visits[holder], "500ms");
        assert_has(&answer, json!({"answer": "exact"}));
        assert_eq!(answer["matches"][0]["owner"]["name"], format!("{}.service", nodes[holder].name()));
        // The server did see this connection, so no node may say `none`.
        assert_has(&ask(other, visits[holder], "500ms"), json!({"answer": "not-recorded"}));
    }
    let across_the_move = format!("{}ms", visits[1].1.since(visits[0].1).as_millis());
    assert_has(&ask(0, visits[1], &across_the_move), json!({"answer": "not-recorded"}));
}
