//! Connections get the name of their pod, whatever becomes of the pod or the runtime.

use std::time::Duration;

use podwire_lab::{Lab, Listen, Outcome, Proto, Serve, wait_until};
use serde_json::json;

use crate::support::{Agent, Counters, assert_has, tally};

#[test]
fn an_address_seen_from_outside_names_the_pod_in_both_families() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let agent = Agent::start(&node, &[]);
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::Dual(80), Serve::greet("outside"));
    server.serve_udp(Listen::Dual(80), Serve::greet("outside"));

    // With one source port between them, masquerade has to give one of the pods another.
    let pods = ["cart", "web"]
        .map(|name| (name, node.pod("shop", name).label("app", name).container("main").start()));
    let clients = pods.each_ref().map(|(_, pod)| pod.traffic("node"));
    let sockets = clients.each_ref().map(|client| client.udp(Listen::Dual(40001)));
    for to in [lab.outside().v4(80), lab.outside().v6(80)] {
        let connections = clients.each_ref().map(|client| client.connect_from(40000, to));
        for (index, (name, pod)) in pods.iter().enumerate() {
            let owner = json!({"kind": "pod", "namespace": "shop", "name": name, "uid": pod.uid(), "container": "main",
                               "labels": {"app": name}, "pid": clients[index].pid(), "process": "node"});
            let (tcp, udp) = (connections[index].greeting().peer, sockets[index].ask(to).peer);
            let local = connections[index].local();
            assert_has(
                &agent.who_is(tcp, to),
                json!({"owner": owner, "proto": "tcp", "local": local, "outside": tcp, "remote": to}),
            );
            assert_has(
                &agent.who_is(udp, to),
                json!({"owner": owner, "proto": "udp", "outside": udp, "peer": {"kind": "external"}}),
            );
            assert_has(&agent.whois(tcp, &[])["matches"][0], json!({"owner": owner}));
        }
    }
    assert_eq!(agent.whois(node.ipv4(), &[])["answer"], "ambiguous");
    assert_eq!(agent.whois(node.v4(9), &[])["answer"], "none");
    assert_eq!(agent.whois("198.51.100.7:40000", &[])["answer"], "not-recorded");
    agent.flows_when(&["-l", "app=cart", "--from-namespace", "shop", "--to-port", "80"], |flows| {
        flows.len() == 4
    });
}

#[test]
fn a_mapped_port_names_the_pod_behind_it() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let agent = Agent::start(&node, &[]);
    let pod = node.pod("shop", "web").port(8080, 80, Proto::Tcp).port(8080, 80, Proto::Udp).start();
    let server = pod.traffic("nginx");
    server.serve_tcp(Listen::Dual(80), Serve::greet("web"));
    server.serve_udp(Listen::Dual(80), Serve::greet("web"));

    let client = lab.outside().traffic("client");
    for (mapped, inner) in [(node.v4(8080), pod.v4(80)), (node.v6(8080), pod.v6(80))] {
        let connection = client.connect(mapped);
        for peer in [connection.greeting().peer, client.udp(Listen::Dual(0)).ask(mapped).peer] {
            let expected = json!({"owner": {"name": "web", "process": "nginx"}, "direction": "in", "local": inner, "outside": mapped});
            assert_has(&agent.who_is(mapped, peer), expected);
        }
    }
}

#[test]
fn a_host_network_pod_a_masqueraded_pod_and_a_unit_are_three_owners() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let agent = Agent::start(&node, &[]);
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(0), Serve::greet("outside")));

    let (exporter, cart) =
        (node.pod("monitoring", "exporter").host_network().start(), node.pod("shop", "cart").start());
    let unit = node.in_cgroup("system.slice/backup.service");
    for (host, kind, name) in
        [(&*exporter, "pod", "exporter"), (&*cart, "pod", "cart"), (&unit, "unit", "backup.service")]
    {
        let connection = host.traffic("client").connect(to);
        let seen = connection.greeting().peer;
        assert_eq!(seen.ip(), node.ipv4());
        assert_has(&agent.who_is(seen, to), json!({"owner": {"kind": kind, "name": name}}));
    }
}

#[test]
fn a_reused_address_keeps_old_names_on_old_connections() {
    // By its cgroup, and then by its address alone, as for a pod in a virtual machine.
    for by_address in [false, true] {
        let Some(lab) = Lab::start_with_containerd() else { return };
        let node = lab.node().with_containerd().pod_addresses(1).start();
        let agent = Agent::start(&node, &[]);
        let server = lab.outside().traffic("server");
        let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
        server.serve_udp(Listen::V4(80), Serve::greet("outside"));

        let mut addresses = Vec::new();
        for (name, port) in [("old", 40001), ("new", 40002)] {
            let pod = node.pod("shop", name).start();
            addresses.push(pod.ipv4());
            let client =
                if by_address { pod.outside_cgroup().traffic("client") } else { pod.traffic("client") };
            let connection = client.connect_from(port, to);
            assert_has(&agent.who_is(connection.greeting().peer, to), json!({"owner": {"name": name}}));
            // Both pods send through the very same entry.
            let socket = client.udp(Listen::V4(40000));
            let seen = socket.ask(to).peer;
            agent.flows_when(&["--pod", name, "--proto", "udp"], |flows| tally(flows, "tx").1 == 1);
            assert_has(&agent.who_is(seen, to), json!({"owner": {"name": name}}));
            if name == "old" {
                // Cut off, it cannot say goodbye, so its entry stays established.
                pod.ip("link set eth0 down");
                client.exit();
                pod.remove();
            }
        }
        assert_eq!(addresses[0], addresses[1]);
        assert!(node.run("conntrack", &["-L", "-p", "tcp", "--sport", "40001"]).contains("ESTABLISHED"));
        for (name, port) in [("old", "40001"), ("new", "40002")] {
            let flows = agent.flows(&["--port", port]);
            assert_eq!(flows.len(), 1, "{flows:#?}");
            assert_has(&flows[0], json!({"owner": {"name": name}}));
        }
        assert_eq!(agent.flows(&["--proto", "udp"]).len(), 2);
    }
}

#[test]
fn a_stopped_sandbox_that_still_lists_an_address_does_not_get_its_connections() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().pod_addresses(1).start();
    let crashed = node.pod("shop", "crashed").start();
    crashed.crash();
    let running = node.pod("shop", "running").start();
    assert_eq!(crashed.ipv4(), running.ipv4());
    let agent = Agent::start(&node, &[]);
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::Dual(80), Serve::greet("outside"));

    // Outside its cgroup only the address can tell, and the IPv6 one is the sandbox's second.
    for to in [lab.outside().v4(80), lab.outside().v6(80)] {
        let connection = running.outside_cgroup().traffic("client").connect(to);
        assert_has(&agent.who_is(connection.greeting().peer, to), json!({"owner": {"name": "running"}}));
    }
}

#[test]
fn a_pod_that_lives_for_a_second_names_its_connections() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let agent = Agent::start(&node, &[]);
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::V4(80), Serve::Send(100));

    for round in 1..=3 {
        let pod = node.pod("jobs", &format!("job-{round}")).command(&["nc", "192.0.2.1", "80"]).start();
        wait_until("the job to call", || server.served().closed == round);
        pod.remove();
    }
    for (index, flow) in agent.ended(&["--port", "80"], 3).iter().enumerate() {
        assert_has(
            flow,
            json!({"owner": {"namespace": "jobs", "name": format!("job-{}", index + 1), "process": "nc"}}),
        );
    }
}

#[test]
fn a_runtime_that_hangs_or_restarts_costs_only_the_new_names_and_only_for_a_time() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let known = node.pod("shop", "known").start();
    let mut agent = Agent::start(&node, &[]);
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));

    // The agent gets no chance to ask about this pod before the runtime hangs.
    agent.process.freeze();
    let stranger = node.pod("shop", "stranger").start();
    node.runtime().freeze();
    agent.process.thaw();
    let (familiar, strange) = (known.traffic("client").connect(to), stranger.traffic("client").connect(to));
    assert_has(&agent.who_is(familiar.greeting().peer, to), json!({"owner": {"name": "known"}}));
    let seen = strange.greeting().peer;
    let answer = agent.whois(seen, &[]);
    assert_has(&answer, json!({"answer": "ambiguous"}));
    assert_has(
        &answer["matches"][0],
        json!({"unresolved": true, "owner": {"name": null, "uid": stranger.uid()}}),
    );
    assert!(answer["reason"].as_str().unwrap().contains("containerd.sock"), "{answer}");
    wait_until("the status to show the hang", || agent.source("cri")["health"] != "ok");

    node.runtime().thaw();
    assert_has(&agent.flow_at(strange.local()), json!({"owner": {"name": "stranger"}}));
    assert_has(&agent.who_is(seen, to), json!({"owner": {"name": "stranger"}}));

    node.runtime().restart();
    let later = node.pod("shop", "later").start();
    let connection = later.traffic("client").connect(to);
    assert_has(&agent.flow_at(connection.local()), json!({"owner": {"name": "later"}}));
    assert_eq!(agent.source("cri")["health"], "ok");
}

#[test]
fn a_port_scan_has_its_owner_and_the_outcome_of_each_attempt() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let agent = Agent::start(&node, &[]);
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::V4(20), Serve::Sink);
    lab.outside().nft(
        "table inet wall { chain in { type filter hook input priority 0; tcp dport 22-40 drop; tcp dport 41 reject; }; }",
    );

    let pod = node.pod("evil", "scanner").start();
    let ports: Vec<u16> = (20..=41).collect();
    let attempts = pod.traffic("nmap").scan(lab.outside().ipv4(), &ports, Duration::from_millis(1300));
    let flows = agent.ended(&["--to-ip", "192.0.2.1"], ports.len());
    for attempt in attempts {
        let outcome = match attempt.outcome {
            Outcome::Established => "established",
            Outcome::Refused => "refused",
            Outcome::NoReply => "no-reply",
        };
        let flow = flows.iter().find(|flow| flow["remote"] == json!(attempt.remote)).unwrap();
        assert_has(
            flow,
            json!({"owner": {"name": "scanner", "process": "nmap"}, "outcome": outcome, "local": attempt.local}),
        );
        assert!(flow["outside"].as_str().unwrap().starts_with("192.0.2.11:"), "{flow}");
    }
}

#[test]
fn a_pod_is_charged_for_what_it_downloads_through_masquerade() {
    const SIZE: u64 = 50_000_000;
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let agent = Agent::start(&node, &[]);
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::V4(80), Serve::Send(SIZE));
    let pod = node.pod("shop", "cart").start();
    node.run("ethtool", &["-K", "cni0", "tso", "off", "gso", "off"]);
    let truth = Counters::of_port(&pod, 80);

    assert_eq!(pod.traffic("curl").connect(lab.outside().v4(80)).finish(), SIZE);
    agent.ended(&["--port", "80"], 1);
    let totals = agent.flows(&["--port", "80", "--group-by", "pod"]);
    assert_eq!(totals.len(), 1, "{totals:#?}");
    assert_has(&totals[0], json!({"namespace": "shop", "pod": "cart", "rx_bytes": truth.read("rx").0}));
    assert!(truth.read("rx").0 > SIZE);
}
