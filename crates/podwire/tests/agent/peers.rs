//! The far end of a connection is named as carefully as the near one.

use podwire_lab::{Lab, Listen, Proto, Serve, wait_until};
use serde_json::json;

use crate::support::{Agent, Counters, assert_has, tally};

#[test]
fn a_udp_flow_follows_its_peers_address_to_the_next_pod() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().pod_addresses(1).start();
    let agent = Agent::start(&node, &[]);
    let socket = node.traffic("sender").udp(Listen::V4(0));

    for (name, count) in [("old", 2), ("new", 3)] {
        let pod = node.pod("stats", name).start();
        let server = pod.traffic("statsd");
        server.serve_udp(Listen::V4(8125), Serve::Sink);
        node.sh("ip neigh flush all");
        wait_until("the agent to know the pod", || agent.status()["pods"] == 1);
        (0..count).for_each(|_| socket.send(pod.v4(8125), 100));
        wait_until("the datagrams", || server.served().datagrams == count);
        agent.flows_when(&["--direction", "out", "--to-pod", name], |flows| tally(flows, "tx").1 == count);
        server.exit();
        pod.remove();
    }
    assert_eq!(tally(&agent.flows(&["--direction", "out", "--to-pod", "old"]), "tx").1, 2);
}

#[test]
fn each_pod_has_a_loopback_of_its_own() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let agent = Agent::start(&node, &[]);
    let (a, b, on_node) = (
        node.pod("t", "a").start(),
        node.pod("t", "b").start(),
        node.pod("t", "on-node").host_network().start(),
    );
    let (in_a, in_b, to) = (a.traffic("app"), b.traffic("app"), "127.0.0.1:323".parse().unwrap());
    in_a.serve_udp(Listen::At(to), Serve::greet("a"));
    let sockets = [&in_a, &in_b].map(|client| client.udp(Listen::V4(6001)));
    sockets[0].ask(to);
    sockets[1].send(to, 1);
    let flows = agent.flows_when(&["--port", "323"], |flows| {
        flows.len() == 3 && flows.iter().all(|flow| flow["unresolved"].is_null())
    });
    for flow in &flows {
        assert_has(flow, json!({"peer": {"name": (flow["owner"]["name"] == "a").then_some("a")}}));
    }

    // A hostNetwork pod does share the node's.
    let unit = node.in_cgroup("system.slice/chrony.service").traffic("chronyd");
    unit.serve_udp(Listen::At(to), Serve::greet("unit"));
    on_node.traffic("app").udp(Listen::V4(0)).ask(to);
    let flows = agent.flows_when(&["--pod", "on-node", "--direction", "out"], |flows| flows.len() == 1);
    assert_has(&flows[0], json!({"peer": {"name": "chrony.service"}}));
}

#[test]
fn a_sidecar_makes_one_edge_each_way_and_the_legs_inside_its_pod_are_not_billed() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let agent = Agent::start(&node, &[]);
    let outside = lab.outside().traffic("outside");
    let to = lab.outside().v4(outside.serve_tcp(Listen::V4(80), Serve::Echo));
    let pod = node.pod("mesh", "cart").port(8080, 80, Proto::Tcp).start();
    // The proxy's own connections are told by their source port.
    pod.nft(
        "table ip mesh {
             chain out { type nat hook output priority -100; tcp sport != 15002 tcp dport 80 redirect to 15001; }
             chain in { type nat hook prerouting priority -100; tcp dport 80 redirect to 15006; }
         }",
    );
    let truth = Counters::of_port(lab.outside(), 80);
    let (app, proxy) = (pod.traffic("app"), pod.traffic("envoy"));
    proxy.serve_tcp(Listen::V4(15001), Serve::Echo);
    proxy.serve_tcp(Listen::V4(15006), Serve::Echo);

    for connection in [app.connect(to), proxy.connect_from(15002, to)] {
        connection.round_trips(10, 1000);
        connection.finish();
    }
    agent.ended(&["--pod", "cart", "--proto", "tcp"], 3);
    let total = &agent.flows(&["--pod", "cart", "--proto", "tcp", "--group-by", "pod"])[0];
    assert_has(total, json!({"bytes": truth.read("rx").0 + truth.read("tx").0, "connections": 1}));

    let inbound = outside.connect(node.v4(8080));
    assert_has(
        &agent.who_is(node.v4(8080), inbound.local()),
        json!({"local": pod.v4(15006), "owner": {"process": "envoy"}}),
    );
    inbound.finish();
    agent.ended(&["--pod", "cart", "--proto", "tcp"], 4);
}
