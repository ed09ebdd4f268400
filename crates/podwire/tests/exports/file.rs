//! JSON lines.

use std::collections::HashSet;
use std::fs;

use podwire_lab::{Lab, Listen, Serve, Signal, wait_for, wait_until};
use serde_json::{Value, json};

use crate::support::{Agent, Counters, PODWIRE, assert_has, lines, tally};
use crate::{exporter_when, greeter, visit};

#[test]
fn lines_add_up_to_what_was_sent_and_a_restart_repeats_none() {
    let Some(lab) = Lab::start() else { return };
    let (node, _server) = (lab.node().start(), greeter(&lab));
    let truth = Counters::of_port(lab.outside(), 80);
    let flags =
        ["--cri=none", "--export=file:/var/lib/flows/out.jsonl", "--export=file:-", "--export-interval=1s"];
    let mut agent = Agent::start(&node, &flags);
    let exported = || lines(&fs::read_to_string(node.path("/var/lib/flows/out.jsonl")).unwrap());
    let finals = |lines: &[Value]| lines.iter().filter(|line| line["final"] == true).count();

    let client = node.traffic("client");
    let long = client.connect(lab.outside().v4(80));
    for intervals in 1..=2 {
        long.send(1000);
        wait_until("an interval of the open connection", || exported().len() >= intervals);
    }
    long.finish();
    wait_until("its end on standard output", || finals(&lines(&agent.process.stdout())) == 1);
    wait_until("its end in the file", || finals(&exported()) == 1);
    let intervals = exported();
    assert_has(&intervals[0], json!({"final": false, "end": null, "owner": {"process": "client"}}));
    assert!(intervals.windows(2).all(|pair| pair[0]["to"] == pair[1]["from"]), "{intervals:#?}");
    assert_eq!(tally(&intervals, "tx").0, truth.read("rx").0);
    assert!(agent.output(&["status"]).stdout.contains("file:/var/lib/flows/out.jsonl, lag "));

    // These are stored, and the agent is killed whether or not it has exported them.
    client.visit(lab.outside().v4(80), 50, 20_000..20_050);
    agent.ended(&[], 51);
    agent.process.signal(Signal::KILL);
    agent.process.wait();
    let agent = Agent::start(&node, &flags);
    let open = client.connect(lab.outside().v4(80));
    agent.flow_at(open.local());
    agent.stop();
    let all = exported();
    assert_eq!((finals(&all), &all.last().unwrap()["local"]), (51, &json!(open.local())));
    assert_eq!(all.iter().map(|line| line["seq"].as_u64()).collect::<HashSet<_>>().len(), all.len());
}

#[test]
fn a_receiver_that_hangs_delays_neither_the_agent_nor_another_exporter() {
    let Some(lab) = Lab::start() else { return };
    let (node, server) = (lab.node().start(), greeter(&lab));
    let hanging = lab.outside().in_netns(|| std::net::TcpListener::bind("0.0.0.0:4318")).unwrap();
    server.serve_tcp(Listen::Dual(81), Serve::greet("other"));
    let flags = ["--cri=none", "--export=otlp+http://192.0.2.1", "--export=file:-"];
    let (agent, client) = (Agent::start(&node, &flags), node.traffic("client"));
    visit(&client, lab.outside().v4(81));
    hanging.set_nonblocking(true).unwrap();
    let _request = wait_for("the first request", || hanging.accept().ok());

    let (local, _) = visit(&client, lab.outside().v4(80));
    wait_until("the other exporter", || {
        lines(&agent.process.stdout()).iter().any(|it| it["local"] == json!(local))
    });
    wait_until("the lag to show", || exporter_when(&agent, "ok")["lag_seconds"].as_u64() > Some(3));
    agent.stop();
}

#[test]
fn a_bad_setting_stops_start_up_and_shows_no_secret() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    fs::write(node.path("/run/headers"), "Bearer hunter2").unwrap();
    for (flags, words) in [
        ("--export=clickhouse+http://me:hunter2@192.0.2.1", "use --clickhouse-password-file"),
        ("--export=otlp+http://192.0.2.1 --otlp-headers-file=/run/headers", "line 1 of /run/headers"),
        ("--export=otlp+https://192.0.2.1 --otlp-ca=/run/headers", "holds no whole certificate"),
        ("--export=file:/run", "not a regular file"),
        ("--export=file:-,file:/dev/stdout", "twice"),
        ("--metrics-listen=192.0.2.99:9474", "choose another --metrics-listen"),
    ] {
        let output = node.output(
            PODWIRE,
            &["agent", "--cri=none"].into_iter().chain(flags.split(' ')).collect::<Vec<_>>(),
        );
        assert_eq!(output.status.code(), Some(2), "{output:?}");
        assert!(output.stderr.contains(words) && !output.stderr.contains("hunter2"), "{output:?}");
    }
}

#[test]
fn a_row_is_on_disk_before_it_leaves_so_that_no_power_cut_frees_its_number() {
    let Some(lab) = Lab::start().filter(|_| podwire_lab::has_programs(&["strace"])) else { return };
    let (node, _server) = (lab.node().start(), greeter(&lab));
    let strace = "-ff -o /run/calls -qq -y --seccomp-bpf -e signal=none -e trace=write,fdatasync,fsync";
    let args = strace.split(' ').chain([PODWIRE, "agent", "--cri=none", "--export=file:/run/out.jsonl"]);
    let _agent = Agent::started(&node, node.spawn("strace", &args.collect::<Vec<_>>()));
    visit(&node.traffic("client"), lab.outside().v4(80));
    let before = wait_for("the exporter's thread to write", || {
        let calls = node.sh(r#"grep -l 'out.jsonl>, "{' /run/calls.* | xargs -r cat"#);
        Some(calls.split_once(r#"out.jsonl>, "{"#)?.0.to_owned())
    });
    assert!(before.lines().any(|call| call.contains("sync(") && call.contains(".log>")), "{before}");
}
