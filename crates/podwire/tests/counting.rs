//! The eBPF programs against nftables' counters. These need no containerd, so they also run on other
//! kernels under QEMU.
#![allow(clippy::unwrap_used, clippy::panic, reason = "test helpers fail by panicking")]

#[path = "support/dns.rs"]
mod dns;
mod support;

use dns::{look_up, resolver};
use podwire_lab::{Host, Lab, Listen, Serve, full, has_programs, in_throwaway_vm, wait_until};
use serde_json::{Value, json};
use support::{Agent, Counters, assert_has, tally};

podwire_lab::helpers!(resolver, look_up);

/// Makes the kernel cut offloaded buffers into real packets before they leave by `link`.
fn force_segmentation(host: &Host, link: &str) {
    host.run("ethtool", &["-K", link, "tso", "off", "gso", "off", "tx-udp-segmentation", "off"]);
}

fn bulk() -> u64 {
    if full() { 100 << 20 } else { 5 << 20 }
}

fn at<'a>(flows: &'a [Value], direction: &'a str) -> impl Iterator<Item = &'a Value> {
    flows.iter().filter(move |flow| flow["direction"] == direction)
}

#[test]
fn tcp_counts_equal_the_receivers_with_segmentation_forced() {
    let Some(lab) = Lab::start().filter(|_| has_programs(&["ethtool"])) else { return };
    let node = lab.node().start();
    let guest = node.guest("sender").start();
    force_segmentation(&node, "eth0");
    let (near, far) = (Counters::of_port(&guest, 80), Counters::of_port(lab.outside(), 80));
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::Dual(80), Serve::Sink);
    let agent = Agent::start(&node, &[]);

    let client = guest.traffic("upload");
    for to in [lab.outside().v4(80), lab.outside().v6(80)] {
        let connection = client.connect(to);
        connection.send(bulk());
        connection.finish();
    }
    let flows = agent.ended(&["--port", "80"], 2);
    assert!(far.read("rx").1 > 2 * near.read("tx").1, "the sender did not offload, so nothing was corrected");
    assert_eq!(tally(&flows, "tx"), far.read("rx"));
    assert_eq!(tally(&flows, "rx"), near.read("rx"));
}

#[test]
fn udp_counts_equal_the_receivers_with_segmentation_forced() {
    let Some(lab) = Lab::start().filter(|_| has_programs(&["ethtool"])) else { return };
    let node = lab.node().start();
    let guest = node.guest("sender").start();
    force_segmentation(&node, "eth0");
    let far = Counters::of_port(lab.outside(), 53);
    let server = lab.outside().traffic("server");
    server.serve_udp(Listen::Dual(53), Serve::Sink);
    let agent = Agent::start(&node, &[]);

    let socket = guest.traffic("sender").udp(Listen::Dual(0));
    for to in [lab.outside().v4(53), lab.outside().v6(53)] {
        socket.send(to, 700);
        socket.send_segmented(to, 10_500, 1000);
    }
    wait_until("every datagram", || server.served().datagrams == 24);
    socket.close();
    let flows = agent.ended(&["--port", "53"], 2);
    assert_eq!(tally(&flows, "tx"), far.read("rx"));
    flows
        .iter()
        .for_each(|flow| assert_has(flow, json!({"direction": "out", "outcome": "no-reply", "rx_bytes": 0})));
}

#[test]
fn an_ipv4_client_of_a_dual_stack_listener_is_counted_at_both_ends() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let (web, user) = (node.guest("web").start(), node.guest("user").start());
    let truth = Counters::of_port(&web, 80);
    let agent = Agent::start(&node, &[]);
    let (server, client) = (web.traffic("server"), user.traffic("client"));
    server.serve_tcp(Listen::Dual(80), Serve::Echo);

    let connection = client.connect(web.v4(80));
    let local = connection.local().to_string();
    connection.round_trips(20, 300);
    connection.finish();

    let flows = agent.ended(&["--port", "80"], 2);
    let (served, asked) = (at(&flows, "in").next().unwrap(), at(&flows, "out").next().unwrap());
    assert_has(served, json!({"local": web.v4(80), "remote": local, "outcome": "established"}));
    assert_has(
        served,
        json!({"owner": {"pid": server.pid(), "process": "server"}, "peer": {"pid": client.pid()}}),
    );
    assert_has(
        asked,
        json!({"owner": {"pid": client.pid(), "process": "client"}, "peer": {"pid": server.pid()}}),
    );
    assert_eq!((tally([served], "rx"), tally([served], "tx")), (truth.read("rx"), truth.read("tx")));
    assert_eq!((tally([asked], "tx"), tally([asked], "rx")), (truth.read("rx"), truth.read("tx")));

    let total = &agent.flows(&["--port", "80", "--group-by", "node"])[0];
    assert_has(total, json!({"bytes": truth.read("rx").0 + truth.read("tx").0, "connections": 1}));
}

#[test]
fn data_still_queued_when_a_process_exits_is_counted() {
    let Some(lab) = Lab::start().filter(|_| has_programs(&["ethtool"])) else { return };
    let node = lab.node().start();
    let guest = node.guest("sender").start();
    force_segmentation(&node, "eth0");
    let far = Counters::of_port(lab.outside(), 80);
    let server = lab.outside().traffic("server");
    lab.outside().sysctl("net.ipv4.tcp_rmem", "4096 8192 8192");
    server.serve_tcp(Listen::V4(80), Serve::HeldSink);
    let agent = Agent::start(&node, &[]);

    let client = guest.traffic("hasty");
    let connection = client.connect(lab.outside().v4(80));
    let queued = connection.fill();
    client.exit();
    assert!(tally([&agent.flow_at(connection.local())], "tx").0 < queued, "nothing was left queued");
    server.release();
    wait_until("the queue to drain", || server.served().closed == 1);

    let flows = agent.ended(&["--port", "80"], 1);
    assert_has(&flows[0], json!({"owner": {"process": "hasty"}}));
    // The kernel may answer the peer's FIN from a time-wait stub, which is no socket.
    let (counted, received) = (tally(&flows, "tx"), far.read("rx"));
    assert!(
        [(0, 0), (52, 1)].contains(&(received.0 - counted.0, received.1 - counted.1)),
        "{counted:?} {received:?}"
    );
}

#[test]
fn every_destination_and_process_of_a_cgroup_keeps_its_own_counts() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let unit = node.in_cgroup("system.slice/stats.service");
    let agent = Agent::start(&node, &[]);

    let senders = [("first", 100), ("second", 300)].map(|(name, size)| (unit.traffic(name), name, size));
    for (sender, _, size) in &senders {
        let socket = sender.udp(Listen::V4(0));
        (1..=5).for_each(|step| socket.send(lab.outside().v4(7000 + step), size + usize::from(step)));
        socket.close();
    }
    let flows = agent.ended(&["--unit", "stats"], 10);
    for (sender, name, size) in &senders {
        for step in 1..=5 {
            let is_it = |flow: &&Value| {
                flow["owner"]["pid"] == sender.pid() && flow["remote"] == json!(lab.outside().v4(7000 + step))
            };
            let flow = flows.iter().find(is_it).unwrap();
            assert_has(
                flow,
                json!({"owner": {"process": name}, "tx_packets": 1, "tx_bytes": 28 + size + usize::from(step)}),
            );
        }
    }
}

#[test]
fn a_ping_flood_has_its_owner_and_no_ports() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let guest = node.guest("noisy").start();
    let agent = Agent::start(&node, &[]);

    let pinger = guest.traffic("ping");
    pinger.ping(lab.outside().ipv4(), 200, 56);
    pinger.ping(lab.outside().ipv6(), 200, 56);
    let flows = agent.ended(&["--proto", "icmp", "--process", "ping"], 2);
    for (local, outside, size) in
        [(json!(guest.ipv4()), json!(node.ipv4()), 84), (json!(guest.ipv6()), json!(node.ipv6()), 104)]
    {
        let flow = flows.iter().find(|flow| flow["local"] == local).unwrap();
        assert_has(flow, json!({"outside": outside, "direction": "out", "outcome": "established"}));
        assert_has(
            flow,
            json!({"tx_packets": 200, "rx_packets": 200, "tx_bytes": 200 * size, "rx_bytes": 200 * size}),
        );
    }
    assert_eq!(agent.flows(&["--proto", "icmp"]).len(), 2, "conntrack must not count the pings again");
}

#[test]
fn sockets_older_than_the_agent_get_their_owner_and_direction() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let (web, user) = (node.guest("web").start(), node.guest("user").start());
    let (server, client) = (web.traffic("server"), user.traffic("client"));
    // Both ports are ephemeral, so neither gives the direction away.
    server.serve_tcp(Listen::Dual(50000), Serve::Echo);
    server.serve_udp(Listen::V4(50000), Serve::greet("web"));
    let (idle, busy) = (client.connect_from(40001, web.v6(50000)), client.connect_from(40002, web.v4(50000)));
    busy.round_trips(1, 10);
    let udp = client.udp(Listen::V4(40003));
    let agent = Agent::start(&node, &[]);

    busy.round_trips(5, 48);
    udp.ask(web.v4(50000));
    let late = client.connect(web.v4(50000));
    let flows = agent.flows_when(&["--port", "50000"], |flows| flows.len() == 8);
    assert_eq!((at(&flows, "out").count(), at(&flows, "in").count()), (4, 4));
    at(&flows, "out")
        .for_each(|flow| assert_has(flow, json!({"owner": {"pid": client.pid(), "process": "client"}})));
    at(&flows, "in")
        .for_each(|flow| assert_has(flow, json!({"owner": {"pid": server.pid(), "process": "server"}})));
    assert_has(
        &agent.who_is(idle.local(), web.v6(50000)),
        json!({"outcome": "established", "tx_bytes": 0, "end": null}),
    );
    assert!(tally([&agent.flow_at(busy.local())], "tx").0 >= 5 * 100);

    for connection in [idle, busy, late] {
        connection.finish();
    }
    agent.ended(&["--port", "50000", "--proto", "tcp"], 6);
}

/// The kernel's own sockets are in the root cgroup, which only a throw-away machine may be watched from.
#[test]
fn what_the_kernel_answers_by_itself_is_no_processs_traffic() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let agent = if in_throwaway_vm() {
        let enter = format!("--net={}", node.netns().display());
        let (data, socket) = (tempfile::tempdir().unwrap().keep(), node.path("/run/podwire/agent.sock"));
        let mut command = std::process::Command::new("nsenter");
        // Without the wire check, only the hook on the kernel's own sockets can see an ICMP error.
        command
            .args([
                &enter,
                "setpriv",
                "--bounding-set",
                "-net_raw",
                support::PODWIRE,
                "agent",
                "--cri=none",
                "--data-dir",
            ])
            .arg(data)
            .arg("--socket")
            .arg(socket);
        Agent::started(&node, podwire_lab::Process::spawn("podwire", &mut command))
    } else {
        Agent::start(&node, &[])
    };

    let prober = lab.outside().traffic("prober");
    prober.scan(node.ipv4(), &[81], podwire_lab::patience());
    prober.scan(node.ipv6(), &[81], podwire_lab::patience());
    let flows = agent.flows_when(&["--port", "81", "--not", "--direction", "out"], |flows| {
        flows.len() >= 2 && flows.iter().all(|flow| flow.get("end").is_some())
    });
    assert_eq!(flows.len(), 2, "{flows:#?}");
    for flow in &flows {
        assert_has(
            flow,
            json!({"direction": "in", "outcome": "refused", "owner": {"kind": "unknown"}, "tx_packets": 1}),
        );
    }
    let from_node = agent.flows(&["--direction", "out", "--not", "--process", "prober", "--port", "81"]);
    assert_eq!(from_node, [] as [Value; 0]);

    let guest = node.guest("client").start();
    let (client, closed) = (guest.traffic("client"), node.v4(82));
    client.udp(Listen::V4(0)).send(closed, 1);
    agent.flows_when(&["--port", "82", "--direction", "out"], |flows| {
        flows.len() == 1 && flows[0]["outcome"] == "refused"
    });
}

#[test]
fn a_connection_has_the_name_that_its_own_workload_asked_for() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let agent = Agent::start(&node, &[]);
    let (server, mut resolver) =
        (lab.outside().traffic("server"), lab.outside().helper("resolver", "resolver", &[]));
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::Sink));
    resolver.hear();

    // Every name has the same address, and all are asked for before anyone connects.
    let askers = [
        ("udp", lab.outside().v6(53), "one.example"),
        ("tcp", lab.outside().v4(53), "two.example"),
        ("udp", lab.outside().v4(53), "broken.example"),
    ];
    let units = askers.map(|(proto, resolver, name)| {
        let unit = node.in_cgroup(&format!("system.slice/{name}.service"));
        unit.helper("client", "look_up", &[proto, &resolver.to_string(), name]).close();
        (unit, name)
    });
    for (unit, name) in &units {
        let connection = unit.traffic("client").connect(to);
        assert_has(
            &agent.who_is(connection.local(), to),
            json!({"dns": (*name != "broken.example").then_some(name)}),
        );
    }
    assert_eq!(agent.status()["losses"]["dns_answers_skipped"], 1);
}

#[test]
fn dns_answers_that_find_no_room_reach_their_askers_and_are_counted_as_skipped() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let mut agent = Agent::start(&node, &[]);
    let (server, mut resolver) =
        (lab.outside().traffic("server"), lab.outside().helper("resolver", "resolver", &[]));
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::Sink));
    resolver.hear();
    let (unit, resolver) = (node.in_cgroup("system.slice/asker.service"), lab.outside().v4(53).to_string());

    agent.process.freeze();
    // They take 2.5 MiB.
    unit.helper("client", "look_up", &["tcp", &resolver, "many.example", "400"]).close();
    agent.process.thaw();
    wait_until("the loss to be told", || agent.status()["losses"]["dns_answers_skipped"] != 0);

    unit.helper("client", "look_up", &["udp", &resolver, "later.example"]).close();
    let connection = unit.traffic("client").connect(to);
    assert_has(&agent.who_is(connection.local(), to), json!({"dns": "later.example"}));
}

/// Linux 5.10 charges maps to this limit, and later kernels do not.
#[test]
fn a_low_limit_on_locked_memory_costs_nothing_or_is_named() {
    let Some(lab) = Lab::start().filter(|_| podwire_lab::has_programs(&["setpriv"])) else { return };
    let node = lab.node().start();
    let limited = r#"ulimit -l 64 && exec setpriv --bounding-set -sys_resource "$0" agent"#;
    let ebpf = Agent::started(&node, node.spawn("bash", &["-c", limited, support::PODWIRE])).source("ebpf");
    if node.run("uname", &["-r"]).starts_with("5.10.") {
        assert!(ebpf["fix"].as_str().unwrap().contains("LimitMEMLOCK"), "{ebpf}");
    } else {
        assert_eq!(ebpf["health"], "ok", "{ebpf}");
    }
}
