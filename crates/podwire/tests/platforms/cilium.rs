//! The lab's imitation of Cilium, in the set-ups that people run, and in either order of start.

use std::net::SocketAddr;

use podwire_lab::{Attach, Cilium, Host, Lab, Listen, Node, Serve, SnatMaps, has_programs};
use serde_json::json;

use crate::platform::{BACKEND_PORT, MAPPED_PORT, NODE_PORT, Platform, Workload, unit};
use crate::support::{Agent, assert_has, service_v4, service_v6};

/// No table shows what tc does to a Service or a NodePort.
const ONLY_SAMPLED: &[&str] = &["wire"];

/// The suite's Service in each family, with its backends.
fn services(backends: &[Workload]) -> [(SocketAddr, Vec<SocketAddr>); 2] {
    let at = |end: fn(&Host, u16) -> SocketAddr| {
        backends.iter().map(|backend| end(&backend.host, BACKEND_PORT)).collect()
    };
    [(service_v4(), at(Host::v4)), (service_v6(), at(Host::v6))]
}

/// Runs the suite on guests whose Services are translated in tc.
fn check_with_services_in_tc(lab: &Lab, node: &Node, agent: &Agent, cilium: &mut Cilium) {
    let guests = ["red", "blue", "web", "spare"].map(|name| unit(node, name).start());
    guests.iter().for_each(|guest| cilium.balance_packets(guest));
    let [red, blue, backends @ ..] = guests.each_ref().map(|guest| Workload::unit(agent, guest));
    services(&backends).iter().for_each(|(address, backends)| cilium.add_service(*address, backends));
    Platform { degraded: ONLY_SAMPLED, ..Platform::new(lab, [red, blue], &backends) }.check();
}

#[test]
fn in_place_of_kube_proxy_with_ebpf_host_routing() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let mut cilium = node.cilium().masquerade().notrack().start();
    let mut sockets = node.balance_sockets(Attach::Links).unwrap();
    let agent = Agent::start(&node, &[]);
    let [red, blue, backends @ ..] = [("red", "cart"), ("blue", "cart"), ("shop", "web"), ("shop", "spare")]
        .map(|(namespace, name)| Workload::pod(&agent, &node.pod(namespace, name).start()));
    services(&backends).iter().for_each(|(address, backends)| sockets.add_service(*address, backends));
    for at in [Host::v4, Host::v6] {
        cilium.add_service(at(&node, NODE_PORT), &[at(&backends[0].host, MAPPED_PORT)]);
    }

    Platform {
        mapped: Some(backends[0].clone()),
        degraded: ONLY_SAMPLED,
        ..Platform::new(&lab, [red, blue], &backends)
    }
    .check();
    assert_eq!(agent.source("cilium")["health"], "ok");
}

#[test]
fn started_after_the_agent_with_legacy_routing_and_services_in_tc() {
    let Some(lab) = Lab::start().filter(|_| has_programs(&["bpftool"])) else { return };
    let node = lab.node().start();
    let agent = Agent::start(&node, &[]);
    node.clear_socket_hooks().unwrap();
    check_with_services_in_tc(&lab, &node, &agent, &mut node.cilium().masquerade().start());
    assert_eq!(agent.source("cilium")["health"], "ok");
}

#[test]
fn as_a_data_plane_that_nobody_has_heard_of() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let mut unknown = node.cilium().masquerade().notrack().random_ports().maps(SnatMaps::Hidden).start();
    check_with_services_in_tc(&lab, &node, &Agent::start(&node, &[]), &mut unknown);
}

/// Cilium's Services must go on working, and processes must be named, in cgroups old and new.
fn shares_the_root_cgroup(attach: Attach, is_agent_first: bool) {
    let Some(lab) = Lab::start().filter(|_| has_programs(&["bpftool"])) else { return };
    let node = lab.node().start();
    let (early, web) = (unit(&node, "early").start(), unit(&node, "web").start());
    let first = is_agent_first.then(|| Agent::start(&node, &[]));
    let mut sockets = node.balance_sockets(attach).unwrap();
    let agent = first.unwrap_or_else(|| Agent::start(&node, &[]));
    let late = node.guest("late").cgroup("late.slice/late.service").start();
    let server = web.traffic("server");
    server.serve_tcp(Listen::V4(BACKEND_PORT), Serve::greet("web"));
    sockets.add_service(service_v4(), &[web.v4(BACKEND_PORT)]);

    for guest in [&early, &late] {
        let client = guest.traffic("client");
        let connection = client.connect(service_v4());
        let found = agent.who_is(connection.greeting().peer, web.v4(BACKEND_PORT));
        assert_has(&found, json!({"owner": Workload::unit(&agent, guest).identity}));
        assert_has(&found, json!({"owner": {"process": "client", "pid": client.pid()}}));
        assert_eq!(connection.peer(), service_v4());
        // The kernel lets nothing run before an exclusive program, so there the address that was dialled may be lost.
        if attach == Attach::Links {
            assert_has(&found, json!({"remote": service_v4(), "backend": web.v4(BACKEND_PORT)}));
        }
    }
}

#[test]
fn its_links_come_before_the_agent() {
    shares_the_root_cgroup(Attach::Links, false);
}

#[test]
fn its_links_come_after_the_agent() {
    shares_the_root_cgroup(Attach::Links, true);
}

#[test]
fn its_exclusive_programs_come_before_the_agent() {
    shares_the_root_cgroup(Attach::Exclusively, false);
}

#[test]
fn its_exclusive_programs_come_after_the_agent() {
    shares_the_root_cgroup(Attach::Exclusively, true);
}

#[test]
fn a_node_port_that_leads_beyond_the_node_is_neither_denied_nor_laid_on_a_tenant() {
    let Some(lab) = Lab::start() else { return };
    let (node, beyond) = (lab.node().start(), lab.node().start());
    let mut cilium = node.cilium().masquerade().notrack().start();
    cilium.add_service(node.v4(NODE_PORT), &[beyond.v4(BACKEND_PORT)]);
    let agent = Agent::start(&node, &[]);
    let server = beyond.traffic("server");
    server.serve_tcp(Listen::V4(BACKEND_PORT), Serve::greet("beyond"));

    // The tenant has the same source port, towards the same server.
    let visitor = lab.outside().traffic("visitor").connect_from(40000, node.v4(NODE_PORT));
    let seen = visitor.greeting().peer;
    let tenant = unit(&node, "tenant").start();
    let own = tenant.traffic("client").connect_from(40000, beyond.v4(BACKEND_PORT));
    let found = agent.who_is(own.greeting().peer, beyond.v4(BACKEND_PORT));
    assert_has(&found, json!({"owner": {"name": "tenant.service"}}));

    let answer = agent.whois(seen, &[]);
    assert!(answer["answer"] == "ambiguous" || answer["answer"] == "not-recorded", "{answer:#}");
}
