//! What passes a bound is kept another way, or stated.

use std::time::Duration;

use podwire_lab::{Authority, Lab, Listen, Serve, full, wait_until};
use serde_json::{Value, json};

use crate::crowd::{Crowd, NAME};
use crate::support::{Agent, Counters, assert_has, now, tally};

fn has_gap(status: &Value, reason: &str) -> bool {
    status["gaps"].as_array().unwrap().iter().any(|gap| gap["reason"].as_str().unwrap().contains(reason))
}

#[test]
fn a_burst_past_its_share_of_the_kernels_tables_is_counted_to_the_byte_and_leaves_room() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let truth = Counters::with(&node, |name| format!("meta l4proto udp counter name {name}"));
    let mut agent = Agent::start(&node, &["--table-rows", "64"]);
    let [noisy, quiet] = ["noisy", "quiet"]
        .map(|name| node.in_cgroup(&format!("system.slice/{name}.service")).traffic(name).udp(Listen::V4(0)));

    agent.process.freeze();
    (1..=200).for_each(|port| noisy.send(lab.outside().v4(port), usize::from(port)));
    (1..=10).for_each(|port| quiet.send(lab.outside().v4(port), 1));
    agent.process.thaw();

    wait_until("a gap", || has_gap(&agent.status(), "some are summaries"));
    let flows = agent.flows_when(&["--proto", "udp"], |flows| tally(flows, "tx") == truth.read("tx"));
    let summaries = Vec::from_iter(flows.iter().filter(|flow| flow["summary"] == true));
    assert_eq!(summaries.len(), 1, "{flows:?}");
    assert_has(summaries[0], json!({"owner": {"name": "noisy.service"}, "remote": "0.0.0.0:0"}));
    assert_eq!(agent.flows(&["--unit", "quiet.service"]).len(), 10);
    assert_eq!(agent.status()["losses"]["overflow_packets"], 0);
    assert!(agent.output(&["flows"]).stderr.contains("some are summaries"));
}

#[test]
fn a_connection_whose_close_was_lost_to_an_overflow_still_ends() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    // On a busy machine a time-wait stub answers now and then, and that is nobody's socket.
    let truth = Counters::with(&node, |name| format!("meta skuid >= 0 tcp dport 80 counter name {name}"));
    let mut agent = Agent::start(&node, &["--table-rows", "64"]);
    let client = node.traffic("client");
    let (closing, lasting) = (client.connect(to), client.connect(to));
    let local = closing.local();
    agent.flow_at(local);

    agent.process.freeze();
    client.visit(to, 200, 0..0);
    closing.finish();
    agent.process.thaw();
    wait_until("the connection to end", || agent.flow_at(local).get("end").is_some());
    assert_has(&agent.flow_at(lasting.local()), json!({"end": null}));
    let counted = || tally(&agent.flows(&["--proto", "tcp"]), "tx");
    wait_until("every byte to be counted once", || counted() == truth.read("tx"));
}

#[test]
fn after_conntrack_events_are_dropped_the_agent_resynchronises_and_records_a_gap() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let (guest, behind) = (node.guest("watched").start(), node.guest("behind").forwarded().start());
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let mut agent = Agent::start(&node, &[]);

    agent.process.freeze();
    // Each refused attempt makes an entry and destroys it, so the table, which all namespaces share, stays small.
    let (scanner, ports) = (behind.traffic("scanner"), (1000..1500).collect::<Vec<u16>>());
    let dropped =
        || node.sh("awk '$2 == 12 { drops += $9 } END { print drops + 0 }' /proc/net/netlink").trim() != "0";
    for _ in 0..400 {
        scanner.scan(lab.outside().ipv4(), &ports, podwire_lab::patience());
        if dropped() {
            break;
        }
    }
    assert!(dropped(), "the kernel dropped no event");
    let (watched, forwarded) = (guest.traffic("client").connect(to), behind.traffic("client").connect(to));
    agent.process.thaw();

    wait_until("a gap", || has_gap(&agent.status(), "conntrack events were dropped"));
    assert!(agent.status()["losses"]["conntrack_resyncs"].as_u64() > Some(0));
    let flows = agent.flows_when(&["--port", "80"], |flows| flows.len() == 2);
    for connection in [&watched, &forwarded] {
        let flow = flows.iter().find(|flow| flow["local"] == json!(connection.local())).unwrap();
        assert_has(flow, json!({"outside": connection.greeting().peer}));
    }
}

#[test]
fn past_its_share_of_open_connections_a_tenant_loses_no_byte_and_keeps_room_for_tcp() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let truth = Counters::with(&node, |name| format!("meta l4proto udp counter name {name}"));
    let agent = Agent::start(&node, &["--max-connections", "100"]);
    let socket = node.traffic("many").udp(Listen::V4(0));
    (1..=300).chain(1..=300).for_each(|port| socket.send(lab.outside().v4(port), 10));
    agent.flows_when(&["--proto", "udp"], |flows| tally(flows, "tx") == truth.read("tx"));

    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::Echo));
    let client = node.traffic("client");
    let connections: Vec<_> = (0..20).map(|_| client.connect(to)).collect();
    connections.iter().for_each(|connection| drop(agent.who_is(connection.local(), to)));
    let status = agent.status();
    assert!(
        status["open_connections"].as_u64() <= Some(100)
            && status["losses"]["records_cut_short"].as_u64() >= Some(250),
        "{status}"
    );
}

#[test]
fn the_time_for_which_the_agent_was_frozen_is_marked_and_its_connections_are_still_exact() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let mut agent = Agent::start(&node, &[]);
    agent.process.freeze();
    let client = node.in_cgroup("system.slice/app.service").traffic("client");
    let connection = client.connect(to);
    let (local, at) = (connection.greeting().peer, now());
    connection.round_trips(1, 10);
    drop(connection);
    // The length of the pause is what is being tested.
    std::thread::sleep(Duration::from_secs(if full() { 75 } else { 11 }));
    agent.process.thaw();

    wait_until("a gap", || has_gap(&agent.status(), "the agent stood still"));
    assert!(agent.output(&["flows", "--group-by", "time:1m"]).stderr.contains("the agent stood still"));
    assert_eq!(agent.whois(local, &["--at", &at, "--within", "0s"])["answer"], "exact");
}

#[test]
fn a_stream_of_short_connections_is_stored_whole() {
    let count = if full() { 50_000 } else { 3_000 };
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    node.sysctl("net.netfilter.nf_conntrack_tcp_timeout_time_wait", "1");
    let guest = node.guest("busy").start();
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let agent = Agent::start(&node, &[]);

    let client = guest.traffic("client");
    let visits: Vec<_> = (0..count / 1000).flat_map(|_| client.visit(to, 1000, 10000..11000)).collect();
    let mut flows = agent.ended(&["--port", "80"], count);
    flows.sort_by_key(|flow| flow["id"].as_str().map(str::to_owned));
    for (visit, flow) in visits.iter().zip(&flows) {
        assert_has(
            flow,
            json!({"local": visit.local, "outside": visit.greeting.peer, "owner": {"pid": client.pid()}}),
        );
    }
    wait_until("the agent to let go of them", || agent.status()["open_connections"] == 0);
}

#[test]
fn with_a_full_disk_live_answers_go_on_and_recording_resumes() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    node.sh("mkdir /run/small && mount -t tmpfs -o size=4m tmpfs /run/small");
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let agent = Agent::start(&node, &["--data-dir", "/run/small/history"]);

    node.sh("cat /dev/zero >/run/small/filler || true");
    let client = node.traffic("client");
    client.visit(to, 500, 0..0);
    wait_until("the status to fail", || agent.output(&["status"]).status.code() == Some(1));
    assert!(agent.source("store")["fix"].as_str().unwrap().contains("space"));
    assert!(agent.process.stderr().contains("the history is held to"));
    let connection = client.connect(to);
    agent.who_is(connection.greeting().peer, to);
    connection.finish();

    node.sh("rm /run/small/filler");
    agent.ended(&["--port", "80"], 501);
    assert!(agent.output(&["status"]).status.success());
}

#[test]
fn only_so_many_addresses_of_a_receiver_or_a_hub_are_dialled() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let crowd = Crowd::on(&lab, &node);
    let agent = Agent::started(&node, crowd.podwire(&["agent", &format!("--export=otlp+http://{NAME}:81")]));
    node.in_cgroup("system.slice/ping.service").traffic("client").ping(lab.outside().ipv4(), 1, 56);
    wait_until("an attempt to fail", || agent.status()["exports"][0]["problem"].is_string());
    assert_eq!(crowd.dialled(81), 16);

    let (ca, hub) = (Authority::new(&lab).files().cert, format!("--hub=https://{NAME}:82"));
    let mut command = crowd.podwire(&["status", &hub, "--hub-ca", &ca]);
    command.wait_for_output("refused");
    assert_eq!(crowd.dialled(82), 16);
}
