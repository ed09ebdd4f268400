//! Connections with no socket on the node are recorded from conntrack, once.

use podwire_lab::{Lab, Listen, Serve};
use serde_json::json;

use crate::support::{Agent, Counters, assert_has, tally};

#[test]
fn a_forwarded_connection_has_the_counts_that_its_sender_has() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let guest = node.guest("behind").forwarded().start();
    let truth = Counters::of_port(&guest, 80);
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::Dual(80), Serve::greet("outside"));
    server.serve_udp(Listen::Dual(80), Serve::greet("outside"));
    let agent = Agent::start(&node, &["--idle-timeout", "2s"]);

    let client = guest.traffic("client");
    for to in [lab.outside().v4(80), lab.outside().v6(80)] {
        client.udp(Listen::Dual(0)).ask(to);
        let connection = client.connect(to);
        let seen = connection.greeting().peer;
        let answer = agent.whois(seen, &["--proto", "tcp"]);
        assert_has(&answer, json!({"answer": "ambiguous"}));
        assert_has(
            &answer["matches"][0],
            json!({"local": connection.local(), "remote": to, "outside": seen}),
        );
        connection.round_trips(50, 500);
        connection.finish();
    }
    let flows = agent.ended(&["--port", "80"], 4);
    for flow in &flows {
        assert_has(
            flow,
            json!({"direction": "forward", "outcome": "established", "owner": {"kind": "unknown"}}),
        );
    }
    assert_eq!((tally(&flows, "tx"), tally(&flows, "rx")), (truth.read("tx"), truth.read("rx")));
}

#[test]
fn a_pod_in_a_virtual_machine_is_named_by_its_address_and_counted_once() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let agent = Agent::start(&node, &[]);
    let (kata, web) = (node.pod("shop", "kata").start(), node.pod("shop", "web").start());
    let truth = Counters::of_port(&kata, 80);
    let (hidden, plain) = (kata.outside_cgroup().traffic("hidden"), web.traffic("plain"));
    hidden.serve_tcp(Listen::V4(80), Serve::Echo);
    plain.serve_tcp(Listen::V4(80), Serve::Echo);

    for connection in [hidden.connect(web.v4(80)), plain.connect(kata.v4(80))] {
        connection.round_trips(10, 200);
        connection.finish();
    }
    let flows = agent.ended(&["--port", "80"], 4);
    let of_kata: Vec<_> = flows.iter().filter(|flow| flow["owner"]["name"] == "kata").collect();
    assert_eq!(of_kata.len(), 2);
    assert_ne!(of_kata[0]["direction"], of_kata[1]["direction"]);
    of_kata
        .iter()
        .for_each(|flow| assert_has(flow, json!({"owner": {"pid": null}, "peer": {"name": "web"}})));
    assert_eq!(tally(of_kata, "tx"), truth.read("tx"));
    let total = &agent.flows(&["--port", "80", "--group-by", "namespace"])[0];
    assert_has(total, json!({"bytes": truth.read("tx").0 + truth.read("rx").0, "connections": 2}));
}

#[test]
fn an_entry_that_a_dead_pod_left_before_the_agent_came_is_not_its_successors() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().pod_addresses(1).start();
    let pod = node.pod("shop", "successor").start();
    // Its last packet was an hour ago, long before the pod was made.
    let left = format!(
        "-I -p tcp -s {} -d 192.0.2.1 --sport 40000 --dport 80 -r 192.0.2.1 -q 192.0.2.11 --reply-port-src 80 \
         --reply-port-dst 40000 --state ESTABLISHED -u SEEN_REPLY,ASSURED -t 428400",
        pod.ipv4()
    );
    node.run("conntrack", &left.split_whitespace().collect::<Vec<_>>());
    let agent = Agent::start(&node, &[]);

    let answer = agent.whois(node.v4(40000), &[]);
    assert_has(&answer, json!({"answer": "ambiguous"}));
    assert_has(&answer["matches"][0], json!({"owner": {"kind": "unknown"}, "tx_bytes": null}));
}

#[test]
fn a_tunnels_outer_packets_add_nothing_to_a_total() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    for (host, far, inner) in [(&*node, lab.outside().ipv4(), 1), (lab.outside(), node.ipv4(), 2)] {
        host.ip(&format!(
            "link add overlay type vxlan id 1 remote {far} dstport 4789
             address add 10.77.0.{inner}/24 dev overlay
             link set overlay up"
        ));
    }
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::V4(80), Serve::Echo);
    let agent = Agent::start(&node, &[]);

    let connection = node.traffic("client").connect("10.77.0.2:80".parse().unwrap());
    connection.round_trips(10, 1000);
    connection.finish();
    let inner = agent.ended(&["--port", "80"], 1);
    let outer = agent.flows_when(&["--port", "4789"], |flows| tally(flows, "tx").0 > 10_000);
    outer.iter().for_each(|flow| assert_has(flow, json!({"tunnel": true})));
    let total = &agent.flows(&["--port", "80,4789", "--group-by", "node"])[0];
    assert_eq!(total["bytes"], tally(&inner, "tx").0 + tally(&inner, "rx").0);
}
