//! The kernel's IPVS, set up as kube-proxy does it.

use std::net::SocketAddr;

use podwire_lab::{Guest, Lab, Listen, Node, Serve};
use serde_json::json;

use crate::platform::{BACKEND_PORT, MAPPED_PORT, NODE_PORT, Platform, Workload, unit};
use crate::support::{Agent, Counters, assert_has, service_v4, service_v6, tally};

/// Every node holds every Service's address, so that packets for it reach IPVS.
fn add_service(node: &Node, address: SocketAddr, backends: &[(&Guest, u16)]) {
    if ![node.v4(address.port()), node.v6(address.port())].contains(&address) {
        node.ip(&format!("address add {} dev kube-ipvs0", address.ip()));
    }
    let mut rules = String::new();
    for proto in ["-t", "-u"] {
        rules += &format!("-A {proto} {address} -s rr\n");
        for (guest, port) in backends {
            let backend = if address.is_ipv4() { guest.v4(*port) } else { guest.v6(*port) };
            rules += &format!("-a {proto} {address} -r {backend} -m\n");
        }
    }
    node.sh(&format!("echo '{rules}' | ipvsadm --restore"));
}

fn start_node(lab: &Lab, has_conntrack: bool) -> Node {
    let node = lab.node().start();
    node.run("ipvsadm", &["--clear"]);
    node.ip("link add kube-ipvs0 type dummy");
    node.sysctl("net.ipv4.vs.conntrack", if has_conntrack { "1" } else { "0" });
    node
}

#[test]
#[ignore = "needs IPVS: make test-data-planes"]
fn services_in_ipvs() {
    let Some(lab) = Lab::start() else { return };
    let node = start_node(&lab, true);
    let agent = Agent::start(&node, &[]);
    let [red, blue, web, spare] = ["red", "blue", "web", "spare"].map(|name| unit(&node, name).start());
    for address in [service_v4(), service_v6()] {
        add_service(&node, address, &[(&web, BACKEND_PORT), (&spare, BACKEND_PORT)]);
    }
    for address in [node.v4(NODE_PORT), node.v6(NODE_PORT)] {
        add_service(&node, address, &[(&web, MAPPED_PORT)]);
    }

    let clients = [&red, &blue].map(|guest| Workload::unit(&agent, guest));
    let backends = [&web, &spare].map(|guest| Workload::unit(&agent, guest));
    Platform { mapped: Some(backends[0].clone()), ..Platform::new(&lab, clients, &backends) }.check();
}

#[test]
#[ignore = "needs IPVS: make test-data-planes"]
fn a_services_address_is_not_the_nodes() {
    let Some(lab) = Lab::start() else { return };
    let node = start_node(&lab, true);
    let [cart, web] = ["cart", "web"].map(|name| unit(&node, name).start());
    let deserted: SocketAddr = "10.96.0.99:80".parse().unwrap();
    add_service(&node, service_v4(), &[(&web, BACKEND_PORT)]);
    add_service(&node, deserted, &[]);
    // The node's own clients send from the Service's address, and so are masqueraded.
    node.nft("add rule inet lab postrouting ip saddr 10.96.0.0/24 masquerade");
    let agent = Agent::start(&node, &[]);
    let server = web.traffic("server");
    server.serve_tcp(Listen::V4(BACKEND_PORT), Serve::greet("web"));
    server.serve_udp(Listen::V4(BACKEND_PORT), Serve::greet("web"));

    // Another node may have carried this connection, so this one cannot say that there was none.
    let at = format!("{:.3}", jiff::Timestamp::now());
    for when in [&[][..], &["--at", &at, "--within", "1ms"]] {
        let of_the_node = agent.whois(node.v4(9), when);
        let of_the_service = agent.whois(SocketAddr::new(service_v4().ip(), 9), when);
        let of_a_stranger = agent.whois("198.51.100.7:9", when);
        assert_eq!(of_the_service["reason"], of_a_stranger["reason"], "{of_the_service:#}");
        assert_ne!(of_the_service["reason"], of_the_node["reason"], "{of_the_service:#}");
    }

    let refused = cart.traffic("lost").scan(deserted.ip(), &[80], std::time::Duration::from_secs(2))[0];
    let (client, truth) = (node.traffic("daemon"), Counters::of_port(&web, BACKEND_PORT));
    let (connection, socket) = (client.connect(service_v4()), client.udp(Listen::V4(0)));
    for (proto, seen) in [("tcp", connection.greeting().peer), ("udp", socket.ask(service_v4()).peer)] {
        let answer = agent.whois(seen, &["--proto", proto, "--peer", &web.v4(BACKEND_PORT).to_string()]);
        assert_has(&answer, json!({"answer": "exact"}));
        let expected = json!({
            "owner": {"process": "daemon"}, "remote": service_v4(), "backend": web.v4(BACKEND_PORT), "outside": seen,
            "direction": "out",
        });
        assert_has(&answer["matches"][0], expected);
    }
    connection.round_trips(10, 1000);
    connection.finish();
    socket.close();
    let flows = agent.ended(&["--process", "daemon", "--direction", "out"], 2);
    assert_eq!((tally(&flows, "tx"), tally(&flows, "rx")), (truth.read("rx"), truth.read("tx")));
    flows.iter().for_each(|flow| assert_has(flow, json!({"outcome": "established"})));

    let flows = agent.flows_when(&["--port", &refused.local.port().to_string()], |flows| !flows.is_empty());
    assert_eq!(flows.len(), 1, "{}", json!(flows));
    assert_has(&flows[0], json!({"owner": {"process": "lost"}}));
    assert_ne!(flows[0]["peer"]["kind"], "node", "{}", flows[0]);
}

#[test]
#[ignore = "needs IPVS: make test-data-planes"]
fn translations_that_conntrack_does_not_show_are_seen_on_the_wire() {
    let Some(lab) = Lab::start() else { return };
    let node = start_node(&lab, false);
    let [cart, web] = ["cart", "web"].map(|name| unit(&node, name).start());
    add_service(&node, service_v4(), &[(&web, BACKEND_PORT)]);
    add_service(&node, node.v4(NODE_PORT), &[(&web, BACKEND_PORT)]);
    let agent = Agent::start(&node, &[]);
    let server = web.traffic("server");
    server.serve_tcp(Listen::V4(BACKEND_PORT), Serve::greet("web"));
    let truth = Counters::of_port(&cart, 80);

    let connection = cart.traffic("client").connect(service_v4());
    let seen = connection.greeting().peer;
    connection.round_trips(10, 1000);
    let visitor = lab.outside().traffic("visitor").connect(node.v4(NODE_PORT));
    visitor.greeting();
    let asked = [(web.v4(BACKEND_PORT), seen), (node.v4(NODE_PORT), visitor.local())];
    for (address, peer) in asked {
        assert_has(&agent.who_is(address, peer), json!({"owner": {"name": "web.service"}}));
    }
    assert_has(&agent.source("wire"), json!({"health": "degraded"}));
    connection.finish();
    let flows = agent.ended(&["--process", "client", "--direction", "out"], 1);
    let peer = json!({"name": "web.service", "watched": true});
    assert_has(&flows[0], json!({"remote": service_v4(), "backend": web.v4(BACKEND_PORT), "peer": peer}));
    assert_eq!(tally(&flows, "tx"), truth.read("tx"));
}
