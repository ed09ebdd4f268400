//! With less than it wants, the agent does what it can and says what is missing.

use podwire_lab::{Lab, Listen, Process, Serve, has_programs};
use serde_json::json;

use crate::support::{Agent, PODWIRE, add_service, assert_has, service_v4, tally};

/// The agent as root, without some capabilities.
fn without(node: &podwire_lab::Node, capabilities: &str) -> Process {
    node.spawn("setpriv", &["--bounding-set", capabilities, PODWIRE, "agent"])
}

#[test]
fn where_ebpf_is_refused_conntrack_names_and_counts_the_pods() {
    let Some(lab) = Lab::start_with_containerd().filter(|_| has_programs(&["setpriv"])) else { return };
    let node = lab.node().with_containerd().start();
    let pod = node.pod("shop", "cart").start();
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let client = pod.traffic("client");
    let older = client.connect(to);
    let agent = Agent::started(&node, without(&node, "-bpf,-sys_admin"));

    let ebpf = agent.source("ebpf");
    assert_has(&ebpf, json!({"health": "unavailable"}));
    assert!(ebpf["detail"].as_str().unwrap().contains("conntrack alone"), "{ebpf}");
    assert!(ebpf["fix"].as_str().unwrap().contains("CAP_BPF"), "{ebpf}");

    let newer = client.connect(to);
    assert_has(
        &agent.who_is(newer.greeting().peer, to),
        json!({"owner": {"name": "cart", "pid": null}, "direction": "out"}),
    );
    // Conntrack has no counters for an entry that is older than its accounting.
    assert_has(
        &agent.who_is(older.greeting().peer, to),
        json!({"owner": {"name": "cart"}, "tx_bytes": null}),
    );
    newer.round_trips(10, 1000);
    agent.flows_when(&["--pod", "cart"], |flows| tally(flows, "tx").0 > 10_000);
}

#[test]
fn the_procfs_table_gives_the_same_translations() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let (guest, behind) = (node.guest("watched").start(), node.guest("behind").forwarded().start());
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::Dual(80), Serve::greet("outside"));
    add_service(&node, &[(lab.outside(), 80)]);
    let agent = Agent::start(&node, &["--conntrack-file", "/proc/net/nf_conntrack"]);
    assert_has(&agent.source("conntrack"), json!({"health": "degraded"}));

    let client = guest.traffic("client");
    for (dialled, reached) in
        [(lab.outside().v6(80), lab.outside().v6(80)), (service_v4(), lab.outside().v4(80))]
    {
        let connection = client.connect(dialled);
        let seen = connection.greeting().peer;
        assert_has(
            &agent.who_is(seen, reached),
            json!({"owner": {"pid": client.pid()}, "remote": dialled, "outside": seen}),
        );
        connection.finish();
        assert_eq!(agent.whois(seen, &[])["answer"], "none");
    }
    client.ping(lab.outside().ipv4(), 3, 56);
    assert_has(&agent.ended(&["--proto", "icmp"], 1)[0], json!({"outside": node.ipv4()}));

    let connection = behind.traffic("client").connect(lab.outside().v4(80));
    connection.greeting();
    connection.round_trips(10, 1000);
    connection.finish();
    assert!(tally(&agent.ended(&["--direction", "forward"], 1), "tx").0 > 10_000);
    assert_eq!(agent.flows(&["--port", "80"]).len(), 3);
}

#[test]
fn where_netlink_is_refused_the_procfs_table_is_read_unasked() {
    let Some(lab) = Lab::start_with_containerd().filter(|_| has_programs(&["setpriv"])) else { return };
    let node = lab.node().with_containerd().start();
    let pod = node.pod("shop", "cart").start();
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let agent = Agent::started(&node, without(&node, "-net_admin,-sys_admin"));

    let conntrack = agent.source("conntrack");
    assert!(conntrack["detail"].as_str().unwrap().contains("/proc/net/nf_conntrack"), "{conntrack}");
    assert!(conntrack["fix"].as_str().unwrap().contains("CAP_NET_ADMIN"), "{conntrack}");
    let connection = pod.traffic("client").connect(to);
    assert_has(&agent.who_is(connection.greeting().peer, to), json!({"owner": {"name": "cart"}}));
}
