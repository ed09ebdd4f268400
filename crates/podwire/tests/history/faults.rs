//! The history survives kills, damage and slow readers, and keeps to its limits.

use std::collections::HashSet;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use podwire_lab::{Lab, Listen, Node, Serve, Signal, full, wait_until};
use podwire_model::Timestamp;
use serde_json::{Value, json};

use crate::support::{Agent, PODWIRE, assert_has};
use crate::{now, time_of, wait_past};

const NODES: u64 = 4;
/// The longest that an agent lives: long enough that not all of its time is within reach of the gap.
const LONGEST_LIFE_MS: u64 = 4500;

#[test]
fn killed_at_random_moments_under_load_the_agent_loses_only_what_it_states() {
    let Some(lab) = Lab::start() else { return };
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let nodes: Vec<_> = (0..NODES).map(|_| lab.node().start()).collect();
    let kills = if full() { 200 } else { 12 } / NODES;
    thread::scope(|scope| {
        for (seed, node) in (1..).zip(&nodes) {
            scope.spawn(move || kill_again_and_again(node, to, kills, seed));
        }
    });
}

fn kill_again_and_again(node: &Node, to: std::net::SocketAddr, kills: u64, seed: u64) {
    // Slices roll as the agents come and go.
    let flags = ["agent", "--max-disk", "4MiB"];
    let (client, is_done) = (node.traffic("load"), AtomicBool::new(false));
    Agent::start(node, &flags[1..]).stop();
    let (batches, killed) = thread::scope(|scope| {
        let load = scope.spawn(|| {
            let batch = |first: u16| {
                thread::sleep(Duration::from_millis(100));
                let began = now();
                (client.visit(to, 10, first..first + 10), began, now())
            };
            (10_000..60_000)
                .step_by(10)
                .take_while(|_| !is_done.load(Ordering::Relaxed))
                .map(batch)
                .collect::<Vec<_>>()
        });
        let mut random = fastrand::Rng::with_seed(seed);
        let kill = |number| {
            let mut agent = node.spawn(PODWIRE, &flags);
            // Some die while they start, and the first lives long enough to have covered something.
            let life = match number {
                0 => LONGEST_LIFE_MS,
                _ if random.u8(..4) == 0 => random.u64(..300),
                _ => random.u64(..LONGEST_LIFE_MS),
            };
            if life >= 300 {
                agent.wait_for_output("recording;");
            }
            let began = now();
            thread::sleep(Duration::from_millis(life));
            assert!(agent.is_running() && !agent.stderr().contains("damaged"), "{}", agent.stderr());
            let killed = now();
            agent.signal(Signal::KILL);
            agent.wait();
            (began, killed)
        };
        let killed: Vec<_> = (0..kills).map(kill).collect();
        is_done.store(true, Ordering::Relaxed);
        (load.join().unwrap(), killed)
    });

    let agent = Agent::start(node, &flags[1..]);
    let everything = agent.whois(node.v4(9), &["--at", &now().to_string(), "--within", "1h"]);
    let gaps: Vec<_> = everything["gaps"]
        .as_array()
        .unwrap()
        .iter()
        .map(|gap| (time_of(&gap["from"]), time_of(&gap["to"])))
        .collect();
    let in_a_gap = |from: Timestamp, to: Timestamp| gaps.iter().any(|gap| gap.0 <= to && from <= gap.1);
    for (began, killed) in killed {
        assert!(
            in_a_gap(killed + Duration::from_millis(5), killed + Duration::from_millis(5)),
            "no gap states the kill at {killed}"
        );
        // Gaps that are less than a second apart are joined.
        let safe_until = killed - Duration::from_secs(3);
        assert!(
            safe_until < began + Duration::from_secs(1) || !in_a_gap(safe_until, safe_until),
            "more than 3 s before {killed}: {gaps:?}"
        );
    }

    let flows = agent.flows(&["--port", "80"]);
    let stored: HashSet<_> = flows.iter().map(|flow| flow["local"].as_str().unwrap()).collect();
    let covered: Vec<_> = batches.iter().filter(|(_, began, ended)| !in_a_gap(*began, *ended)).collect();
    assert!(!covered.is_empty(), "the gaps cover everything: {gaps:?}");
    for (visits, began, _) in covered {
        assert!(
            visits.iter().all(|visit| stored.contains(&*visit.local.to_string())),
            "lost without a gap at {began}: {gaps:?}"
        );
    }
}

fn slices(node: &Node) -> Vec<String> {
    node.sh("cd /var/lib/podwire && ls slice-*.log").lines().map(str::to_owned).collect()
}

#[test]
fn a_damaged_slice_is_set_aside_and_shown_as_a_gap() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let client = node.traffic("client");
    let agent = Agent::start(&node, &[]);
    let (lost, at) = (client.visit(to, 1, 0..0).remove(0).local, now());
    agent.ended(&["--port", "80"], 1);
    agent.stop();

    node.sh(&format!(
        "dd if=/dev/urandom of=/var/lib/podwire/{} bs=4096 count=2 conv=notrunc",
        slices(&node)[0]
    ));
    let agent = Agent::start(&node, &[]);
    assert!(node.sh("ls /var/lib/podwire").contains(".damaged"));
    let answer = agent.whois(lost, &["--at", &at.to_string(), "--within", "1s"]);
    assert_has(&answer, json!({"answer": "not-recorded"}));
    let is_damage = |gap: &Value| gap["reason"].as_str().unwrap().contains("damaged");
    assert!(answer["gaps"].as_array().unwrap().iter().any(is_damage), "{answer}");

    client.visit(to, 1, 0..0);
    agent.ended(&["--port", "80"], 1);
}

#[test]
fn a_history_of_a_later_format_is_refused_untouched() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    Agent::start(&node, &[]).stop();
    node.sh("echo 999 >/var/lib/podwire/format");
    let contents = || node.sh("cd /var/lib/podwire && sha256sum *");
    let before = contents();

    for args in [&["agent"][..], &["flows", "--data-dir", "/var/lib/podwire"]] {
        let output = node.output(PODWIRE, args);
        assert!(output.status.code() == Some(2) && output.stderr.contains("format 999"), "{output:?}");
    }
    assert_eq!(contents(), before);
}

#[test]
fn a_query_whose_client_stalls_holds_up_no_recording_and_stops_when_the_client_leaves() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    server.serve_tcp(Listen::V4(81), Serve::greet("outside"));
    let agent = Agent::start(&node, &[]);
    let client = node.traffic("client");
    // Far more than the socket and the stream's queue hold.
    client.visit(to, 4000, 0..0);
    agent.ended(&["--port", "80"], 4000);

    let stall = || {
        let mut stream = UnixStream::connect(node.path("/run/podwire/agent.sock")).unwrap();
        stream.write_all(b"GET /v1/flows HTTP/1.1\r\nhost: podwire\r\n\r\n").unwrap();
        stream
    };
    let stalled: Vec<_> = (0..8).map(|_| stall()).collect();
    wait_until("the stalled queries to take every turn", || {
        agent.output(&["flows", "--port", "1"]).stderr.contains("8 queries")
    });

    client.visit(lab.outside().v4(81), 10, 0..0);
    let from_disk =
        || node.run(PODWIRE, &["flows", "--data-dir", "/var/lib/podwire", "--port", "81", "-o", "json"]);
    wait_until("new connections to reach the disk", || from_disk().lines().count() == 10);
    drop(stalled);
    wait_until("the queries to stop", || agent.output(&["flows", "--port", "1"]).status.success());
}

#[test]
fn what_is_older_than_the_retention_goes_and_is_then_not_recorded() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let agent = Agent::start(&node, &["--retention", "4s"]);
    let client = node.traffic("client");
    let lasting = client.connect(to);
    let (brief, at) = (client.visit(to, 1, 0..0).remove(0).local, now());
    agent.flow_at(brief);

    wait_until("the history to move on", || {
        time_of(&agent.status()["history_from"]) > at + Duration::from_secs(3)
    });
    assert_eq!(agent.whois(brief, &["--at", &at.to_string(), "--within", "1s"])["answer"], "not-recorded");
    wait_past(at + Duration::from_secs(4));
    assert_eq!(agent.whois(lasting.local(), &["--at", "now", "--within", "1s"])["answer"], "exact");
}

#[test]
fn a_flood_stays_within_the_disk_limit_and_a_quiet_tenant_keeps_its_history() {
    const LIMIT: u64 = 4 << 20;
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    node.sysctl("net.netfilter.nf_conntrack_udp_timeout", "1");
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let agent = Agent::start(&node, &["--max-disk", &LIMIT.to_string()]);
    let (quiet, noisy) = (node.pod("quiet", "app").start(), node.pod("noisy", "flood").start());
    wait_past(time_of(&agent.status()["started"]) + Duration::from_secs(1));
    let (seen, at) = (quiet.traffic("app").visit(to, 1, 0..0).remove(0).greeting.peer, now());

    let (flooder, ports) = (noisy.traffic("flood"), (1000..1500).collect::<Vec<u16>>());
    let flood = || flooder.scan(lab.outside().ipv4(), &ports, podwire_lab::patience());
    let (first, flooded_at) = (flood().remove(0), now());
    let ask = |address: String, peer: String, at: Timestamp| {
        agent.whois(address, &["--peer", &peer, "--at", &at.to_string(), "--within", "900ms"])
    };
    let first_is_gone = || {
        ask(node.v4(first.local.port()).to_string(), first.remote.to_string(), flooded_at)["answer"]
            == "not-recorded"
    };
    // A limit this small is less than a second of flood, so the compactor is given time to keep up.
    let used = || node.sh("cat /var/lib/podwire/* 2>/dev/null | wc -c").trim().parse::<u64>().unwrap();
    let flood_again = |_: &u32| {
        flood();
        wait_until("the compactor to make room", || used() <= LIMIT / 8 * 7);
    };
    // Telling that the shares are fair takes an eviction, and so a flood several times the limit.
    let most = if full() { 1000 } else { 40 };
    let rounds = (0..most).take_while(|_| !first_is_gone()).inspect(flood_again).count();
    assert!(rounds < most as usize || !full(), "nothing was evicted");

    assert_has(
        &ask(seen.to_string(), to.to_string(), at)["matches"][0],
        json!({"owner": {"namespace": "quiet"}}),
    );
}

#[test]
fn what_a_stalled_writer_has_not_written_is_a_gap() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let agent = Agent::start(&node, &[]);
    wait_past(time_of(&agent.status()["started"]) + Duration::from_secs(1));

    // One thread is frozen, as if by a disk that hangs.
    let (pid, cgroup) = (agent.process.pid(), node.cgroup_dir().join("agent"));
    let freeze = |value| std::fs::write(cgroup.join("stalled/cgroup.freeze"), value).unwrap();
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().map(|thread| thread.unwrap());
    let writer = threads.into_iter().find(|thread| {
        std::fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"podwire-store\n")
    });
    std::fs::create_dir_all(cgroup.join("stalled")).unwrap();
    std::fs::write(cgroup.join("stalled/cgroup.type"), "threaded").unwrap();
    std::fs::write(cgroup.join("cgroup.procs"), pid.to_string()).unwrap();
    std::fs::write(cgroup.join("stalled/cgroup.threads"), writer.unwrap().file_name().as_encoded_bytes())
        .unwrap();
    freeze("1");

    let (seen, at) = (node.traffic("client").visit(to, 1, 0..0).remove(0).local, now());
    let ask = || agent.whois(seen, &["--at", &at.to_string(), "--within", "500ms"])["answer"].clone();
    assert_eq!(ask(), "not-recorded");
    wait_past(at + Duration::from_secs(4));
    assert_eq!((ask(), &agent.source("store")["health"]), (json!("not-recorded"), &json!("degraded")));
    assert!(agent.output(&["flows"]).stderr.contains("not written to disk yet"));

    freeze("0");
    wait_until("the answer to be sure", || ask() == "exact");
}
