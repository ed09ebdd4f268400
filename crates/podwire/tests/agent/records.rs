//! A connection's records add up, never overlap, and outlast the agent.

use std::io::{BufRead, Read, Write};
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};

use podwire_lab::{Lab, Listen, Serve, Signal, wait_for, wait_until};
use serde_json::{Value, json};

use crate::support::{Agent, Counters, assert_has, lines, tally};

#[track_caller]
fn assert_consecutive(intervals: &[Value]) {
    assert_eq!(intervals[0]["from"], intervals[0]["start"]);
    for pair in intervals.windows(2) {
        assert_eq!((&pair[0]["id"], &pair[0]["to"]), (&pair[1]["id"], &pair[1]["from"]));
        assert!(
            pair[0]["seq"].as_u64() < pair[1]["seq"].as_u64()
                && pair[1]["from"].as_str() <= pair[1]["to"].as_str()
        );
        assert_eq!(pair[0]["final"], false);
    }
}

#[test]
fn intervals_come_at_the_start_in_between_and_at_the_end_and_add_up() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let truth = Counters::of_port(&node, 80);
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::V4(80), Serve::Echo);
    let agent = Agent::start(&node, &["--report-interval", "1s", "--idle-timeout", "1s"]);
    let follower = agent.follow(&["--port", "80"]);

    let connection = node.traffic("client").connect(lab.outside().v4(80));
    for seen in 1..=3 {
        wait_until("another interval", || lines(&follower.stdout()).len() >= seen);
        connection.round_trips(10, 100);
    }
    // However idle, a TCP connection stays open: a UDP flow that began later ends first.
    let socket = node.traffic("other").udp(Listen::V4(0));
    socket.send(lab.outside().v4(81), 10);
    agent.ended(&["--port", "81"], 1);
    assert_has(&agent.flow_at(connection.local()), json!({"end": null}));
    connection.finish();

    let is_over = |intervals: &Vec<Value>| intervals.last().is_some_and(|last| last["final"] == true);
    let intervals = wait_for("the final interval", || Some(lines(&follower.stdout())).filter(is_over));
    assert_consecutive(&intervals);
    assert_eq!((tally(&intervals, "tx"), tally(&intervals, "rx")), (truth.read("tx"), truth.read("rx")));
    assert_eq!(tally(&agent.ended(&["--port", "80"], 1), "tx"), truth.read("tx"));
}

#[test]
fn counts_not_yet_written_are_flushed_when_a_flow_goes_idle_and_when_the_agent_stops() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let behind = node.guest("behind").forwarded().start();
    let agent = Agent::start(&node, &["--report-interval", "1h", "--idle-timeout", "3s"]);
    let follower = agent.follow(&["--proto", "udp"]);
    let sockets = [node.traffic("client").udp(Listen::V4(0)), behind.traffic("client").udp(Listen::V4(0))];
    let send = |port| sockets.iter().for_each(|socket| socket.send(lab.outside().v4(port), 72));
    let to_port = |all: &[Value], port| {
        all.iter().filter(|each| each["remote"] == json!(lab.outside().v4(port))).cloned().collect::<Vec<_>>()
    };
    let packets_shown = |port| tally(&to_port(&lines(&follower.stdout()), port), "tx").1;

    send(1);
    wait_until("the first intervals", || packets_shown(1) == 2);
    send(1);
    wait_until("the idle flows' last intervals", || packets_shown(1) == 4);

    send(2);
    wait_until("the first intervals", || packets_shown(2) == 2);
    send(2);
    send(3);
    agent.stop();
    let followed = follower.finish();
    assert!(followed.status.success(), "{followed:?}");

    let (intervals, stored) = (lines(&followed.stdout), Agent::start(&node, &[]).flows(&["--proto", "udp"]));
    for (port, packets) in [(1, 4), (2, 4), (3, 2)] {
        assert_eq!(tally(&to_port(&intervals, port), "tx"), (packets * 100, packets));
        assert_eq!(tally(&to_port(&stored, port), "tx"), (packets * 100, packets));
    }
    for flow in &stored {
        assert_consecutive(
            &intervals.iter().filter(|each| each["id"] == flow["id"]).cloned().collect::<Vec<_>>(),
        );
    }
}

#[test]
fn when_one_of_a_servers_connections_closes_the_others_go_on_being_counted() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let truth = Counters::of_port(&node, 80);
    let agent = Agent::start(&node, &[]);
    let server = node.traffic("server");
    server.serve_tcp(Listen::V4(80), Serve::Echo);

    let client = lab.outside().traffic("client");
    let mut connections: Vec<_> = (0..5).map(|_| client.connect(node.v4(80))).collect();
    for connection in &connections {
        connection.round_trips(3, 100);
    }
    connections.remove(2).finish();
    agent.flows_when(&[], |flows| flows.iter().filter(|flow| flow.get("end").is_some()).count() == 1);
    for connection in &connections {
        connection.round_trips(3, 1000);
    }

    let flows = agent.flows_when(&["--port", "80"], |flows| tally(flows, "rx") == truth.read("rx"));
    assert_eq!(
        flows
            .iter()
            .filter(|flow| flow.get("end").is_none() && flow["rx_bytes"].as_u64() > Some(3000))
            .count(),
        4
    );
}

#[test]
fn a_connection_keeps_its_id_and_its_traffic_flows_while_the_agent_is_killed_and_restarted() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let (guest, behind) = (node.guest("watched").start(), node.guest("behind").forwarded().start());
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::Echo));
    let mut agent = Agent::start(&node, &[]);
    let client = guest.traffic("client");
    let (lasting, passing, closed) =
        (client.connect(to), behind.traffic("client").connect(to), client.connect(to));
    let locals = [&lasting, &passing, &closed].map(|connection| connection.local());
    agent.flows_when(&["--port", "80"], |flows| {
        flows.len() == 3 && flows.iter().all(|flow| flow["tx_packets"] == 2)
    });
    let before = locals.map(|local| agent.flow_at(local));

    agent.process.signal(Signal::KILL);
    agent.process.wait();
    lasting.round_trips(5, 100);
    closed.finish();
    let agent = Agent::start(&node, &[]);
    for connection in [lasting, passing] {
        connection.round_trips(5, 1000);
        connection.finish();
    }

    let after = agent.ended(&["--port", "80"], 3);
    for (before, grew) in before.iter().zip([true, true, false]) {
        let after = after.iter().find(|flow| flow["id"] == before["id"]).unwrap();
        assert_has(
            after,
            json!({"start": before["start"], "outside": before["outside"], "owner": before["owner"]}),
        );
        assert_eq!(after["tx_bytes"].as_u64() > Some(5000), grew);
    }
    assert_eq!(agent.status()["gaps"][0]["reason"], "agent stopped");
}

/// With no arguments, listens and leaves the accepting to a child. The child has the listener as its input.
pub(crate) fn prefork_server(_: &[String]) {
    const WORKER: &str = "WORKER";
    if std::env::var_os(WORKER).is_some() {
        std::fs::write("/proc/self/comm", "worker").unwrap();
        let listener = TcpListener::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
        let (mut stream, _) = listener.accept().unwrap();
        let mut request = [0; 10];
        stream.read_exact(&mut request).unwrap();
        return stream.write_all(&request).unwrap();
    }
    let listener = OwnedFd::from(TcpListener::bind("0.0.0.0:80").unwrap());
    let mut command = Command::new(std::env::current_exe().unwrap());
    let mut worker = command
        .args(std::env::args().skip(1))
        .env(WORKER, "1")
        .stdin(listener)
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    println!("{}", worker.id());
    worker.wait().unwrap();
    std::io::stdin().lock().lines().next();
}

#[test]
fn a_pre_forked_worker_owns_the_connection_that_it_accepts() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let agent = Agent::start(&node, &[]);
    let mut master = node.in_cgroup("system.slice/web.service").helper("master", "prefork_server", &[]);
    let worker: u32 = master.hear().parse().unwrap();

    let connection = lab.outside().traffic("client").connect(node.v4(80));
    connection.round_trips(1, 10);
    connection.finish();
    assert_has(&agent.ended(&["--port", "80"], 1)[0], json!({"owner": {"pid": worker}, "direction": "in"}));
}

#[test]
fn a_close_that_the_peer_never_answers_stays_one_record() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let truth = Counters::of_port(&node, 80);
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::Sink));
    let agent = Agent::start(&node, &[]);
    let connection = node.traffic("client").connect(to);
    agent.flow_at(connection.local());

    lab.outside()
        .nft("table inet silence { chain in { type filter hook input priority 0; tcp dport 80 drop; }; }");
    connection.close();
    // The last of these repeats comes more than a second after the one before.
    let flows = agent.flows_when(&["--port", "80"], |flows| {
        tally(flows, "tx").1 >= 8 && tally(flows, "tx") == truth.read("tx")
    });
    assert_eq!(flows.len(), 1, "{flows:#?}");
}

#[test]
fn a_socket_whose_process_has_left_its_cgroup_is_found_by_the_survey() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::Echo));
    let client = node.in_cgroup("system.slice/x.socket").traffic("client");
    let connection = client.connect(to);
    let service = node.in_cgroup("system.slice/x.service");
    std::fs::write(service.cgroup_dir().join("cgroup.procs"), client.pid().to_string()).unwrap();

    let agent = Agent::start(&node, &[]);
    assert_has(
        &agent.who_is(connection.local(), to),
        json!({"owner": {"name": "x.socket", "pid": client.pid()}}),
    );
}
