//! The far end of a connection is named as carefully as the near one.

use podwire_lab::{Lab, Listen, Serve, wait_until};
use serde_json::json;

use crate::support::{Agent, assert_has, tally};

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
    let flows = agent.flows_when(&["--port", "323"], |flows| flows.len() == 3);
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
