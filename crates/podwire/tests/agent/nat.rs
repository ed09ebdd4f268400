//! Each connection gets its own translation, however conntrack reuses its entries.

use std::collections::HashMap;

use podwire_lab::{Lab, Listen, Serve};
use serde_json::json;

use crate::support::{Agent, add_service, assert_has, service_v4, service_v6, tally};

#[test]
fn short_connections_that_reuse_source_ports_each_have_their_true_backend() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let agent = Agent::start(&node, &[]);
    let backends = ["blue", "green"].map(|name| {
        let pod = node.pod("shop", name).start();
        let server = pod.traffic("server");
        server.serve_tcp(Listen::Dual(8080), Serve::greet(name));
        (pod, server)
    });
    add_service(&node, &backends.each_ref().map(|(pod, _)| (&**pod, 8080)));

    // A pod's packets pass the probe before conntrack, and the node's own after it.
    let (cart, unit) = (node.pod("shop", "cart").start(), node.in_cgroup("system.slice/cart.service"));
    for (host, process, service) in [(&*cart, "in-pod", service_v4()), (&unit, "on-node", service_v6())] {
        let visits = host.traffic(process).visit(service, 1000, 20000..20100);
        let mut flows = agent.ended(&["--process", process, "--direction", "out"], 1000);
        flows.sort_by_key(|flow| flow["id"].as_str().map(str::to_owned));
        for (visit, flow) in visits.iter().zip(&flows) {
            let (pod, _) = &backends[usize::from(visit.greeting.tag == "green")];
            let backend = if service.is_ipv4() { pod.v4(8080) } else { pod.v6(8080) };
            let expected = json!({"local": visit.local, "remote": service, "backend": backend, "peer": {"name": visit.greeting.tag}});
            assert_has(flow, expected);
        }

        let mut served = HashMap::<String, usize>::new();
        for flow in agent.ended(&["--process", process, "--direction", "in"], 1000) {
            assert_has(&flow, json!({"outside": service, "outcome": "established"}));
            *served.entry(flow["owner"]["name"].as_str().unwrap().to_owned()).or_default() += 1;
        }
        assert_eq!(served["blue"], visits.iter().filter(|visit| visit.greeting.tag == "blue").count());
        assert!(served["blue"] > 100 && served["green"] > 100, "{served:?}");
    }
    assert_eq!(agent.flows(&["--port", "8080"]).len(), 4000, "conntrack must not count any of them again");
}

#[test]
fn udp_from_the_node_to_a_service_is_one_flow() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let dns = node.guest("dns").start();
    let server = dns.traffic("server");
    server.serve_udp(Listen::Dual(5353), Serve::greet("dns"));
    add_service(&node, &[(&dns, 5353)]);
    let agent = Agent::start(&node, &[]);

    let client = node.traffic("resolver");
    for (service, backend) in [(service_v4(), dns.v4(5353)), (service_v6(), dns.v6(5353))] {
        let socket = client.udp(Listen::Dual(0));
        (0..3).for_each(|_| drop(socket.ask(service)));
        socket.close();
        let flow = &agent.ended(&["--direction", "out", "--ip", &service.ip().to_string()], 1)[0];
        assert_has(flow, json!({"remote": service, "backend": backend, "tx_packets": 3, "rx_packets": 3}));
    }
    assert_eq!(agent.flows(&["--proto", "udp"]).len(), 4);
}

#[test]
fn a_udp_flow_whose_entry_comes_back_with_another_port_gets_another_record() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    node.nft("table ip shuffle { chain out { type nat hook postrouting priority 50; oifname eth0 masquerade fully-random; }; }");
    let guest = node.guest("quiet").start();
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_udp(Listen::V4(0), Serve::greet("outside")));
    let agent = Agent::start(&node, &[]);

    let socket = guest.traffic("client").udp(Listen::V4(0));
    let before = socket.ask(to).peer;
    agent.who_is(before, to);
    node.run("conntrack", &["-D", "-p", "udp"]);
    let after = socket.ask(to).peer;

    assert_has(&agent.who_is(after, to), json!({"owner": {"process": "client"}, "tx_packets": 1}));
    assert_eq!(agent.whois(before, &[])["answer"], "none");
    let flows =
        agent.flows_when(&["--proto", "udp"], |flows| flows.len() == 2 && flows[0].get("end").is_some());
    assert_has(&flows[0], json!({"outside": before, "tx_packets": 1}));
}

#[test]
fn an_entry_in_another_zone_is_found() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    node.nft("table inet zones { chain raw { type filter hook prerouting priority raw; tcp sport 80 ct zone set 7; tcp dport 80 ct zone set 7; }; }");
    let (watched, forwarded) = (node.guest("watched").start(), node.guest("forwarded").forwarded().start());
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::Dual(80), Serve::greet("outside"));
    let client = watched.traffic("client");
    let (v4, v6) = (lab.outside().v4(80), lab.outside().v6(80));
    let older = client.connect(v4);
    let agent = Agent::start(&node, &[]);

    for (connection, to) in [(&older, v4), (&client.connect(v4), v4), (&client.connect(v6), v6)] {
        assert_has(&agent.who_is(connection.greeting().peer, to), json!({"local": connection.local()}));
    }
    assert_eq!(node.run("conntrack", &["-L", "--zone", "7"]).lines().count(), 3);

    // Only a look-up in the right zone gets the counters of a connection that is still open.
    let connection = forwarded.traffic("client").connect(v4);
    connection.greeting();
    connection.round_trips(10, 1000);
    let flows = agent.flows_when(&["--direction", "forward"], |flows| tally(flows, "tx").0 > 10_000);
    assert_has(&flows[0], json!({"local": connection.local(), "end": null}));
}

#[test]
fn masquerade_of_an_inbound_client_shows_its_origin() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let web = node.guest("web").port(30080, 80, podwire_lab::Proto::Tcp).start();
    node.nft("table inet hide { chain out { type nat hook postrouting priority 50; ct status dnat masquerade; }; }");
    let server = web.traffic("server");
    server.serve_tcp(Listen::V4(80), Serve::greet("web"));
    let agent = Agent::start(&node, &[]);

    let connection = lab.outside().traffic("client").connect(node.v4(30080));
    let hidden = connection.greeting().peer;
    assert_ne!(hidden.ip(), connection.local().ip());
    let expected = json!({"remote": hidden, "origin": connection.local(), "backend": null, "peer": {"kind": "external"}});
    assert_has(&agent.who_is(node.v4(30080), connection.local()), expected);
}

#[test]
fn a_live_answer_is_never_a_closed_connections() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(0), Serve::greet("outside")));
    let agent = Agent::start(&node, &[]);

    // Two units take turns with one tuple, more quickly than the agent's rounds.
    let clients =
        ["a", "b"].map(|name| (name, node.in_cgroup(&format!("system.slice/{name}.service")).traffic(name)));
    for (name, client) in clients.iter().cycle().take(10) {
        let connection = client.connect_from(40000, to);
        let seen = connection.greeting().peer;
        assert_has(&agent.who_is(seen, to), json!({"owner": {"name": format!("{name}.service")}}));
        connection.reset();
    }
    assert_has(&agent.whois(node.v4(40000), &[]), json!({"answer": "none", "matches": []}));
}

#[test]
fn a_quiet_udp_flow_loses_its_outside_port_with_its_entry() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let (quiet, brief) = (node.guest("quiet").start(), node.guest("brief").start());
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_udp(Listen::V4(0), Serve::greet("outside")));
    // The end of an entry that is older than the agent is not announced.
    let socket = quiet.traffic("quiet").udp(Listen::V4(6000));
    let seen = socket.ask(to).peer;
    let agent = Agent::start(&node, &[]);
    socket.ask(to);
    assert_has(&agent.who_is(seen, to), json!({"owner": {"process": "quiet"}}));

    node.run("conntrack", &["-D", "-p", "udp"]);
    let successor = brief.traffic("successor").udp(Listen::V4(6000));
    assert_eq!(successor.ask(to).peer, seen);
    assert_has(&agent.who_is(seen, to), json!({"owner": {"process": "successor"}}));
    successor.close();
    assert_eq!(agent.whois(seen, &[])["answer"], "none");
}

#[test]
fn a_udp_mapping_is_still_answered_for_after_a_restart() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let pod = node.pod("shop", "cart").start();
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_udp(Listen::V4(0), Serve::greet("outside")));
    let client = pod.traffic("client");
    let (unrecorded, recorded) = (client.udp(Listen::V4(0)), client.udp(Listen::V4(0)));
    let agent = Agent::start(&node, &[]);
    let seen = recorded.ask(to).peer;
    let before = agent.who_is(seen, to);
    agent.stop();
    let seen_while_down = unrecorded.ask(to).peer;

    let agent = Agent::start(&node, &[]);
    assert_has(
        &agent.who_is(seen, to),
        json!({"id": before["id"], "owner": before["owner"], "tx_packets": 1}),
    );
    assert_has(&agent.whois(seen_while_down, &[])["matches"][0], json!({"owner": {"name": "cart"}}));
}

#[test]
fn nat_inside_a_pod_counts_a_connection_once() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let agent = Agent::start(&node, &[]);
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let pod = node.pod("ci", "dind").start();
    // The first rule redirects. With the others, a socket's address is masqueraded as a nested container's is.
    pod.ip("address add 172.17.0.2/32 dev lo\nroute add 192.0.2.1/32 via 10.244.1.1 src 172.17.0.2");
    pod.nft(
        "table ip inner {
             chain out { type nat hook output priority -100; ip daddr 192.0.2.99 dnat to 192.0.2.1; }
             chain post { type nat hook postrouting priority 100; ip saddr 172.17.0.2 masquerade; }
         }",
    );

    let client = pod.traffic("client");
    for dialled in ["192.0.2.99:80".parse().unwrap(), to] {
        let connection = client.connect(dialled);
        let seen = connection.greeting().peer;
        assert_has(
            &agent.who_is(seen, to),
            json!({"local": connection.local(), "owner": {"process": "client"}}),
        );
        connection.finish();
    }
    agent.ended(&["--port", "80"], 2);
}
