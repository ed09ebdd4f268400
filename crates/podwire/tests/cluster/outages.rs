//! Counting never waits for the hub or the API server, and names follow when they are back.

use std::net::SocketAddr;

use podwire_lab::{Connection, Listen, Serve, Signal, SnatMaps, wait_until};
use serde_json::{Value, json};

use crate::hub::Hub;
use crate::labels;
use crate::services::sum;
use crate::shop::{LATE, Shop, UNSEEN, agent_kubeconfig, eventually, record, start_agent};
use crate::steps::{Outage, steps};
use crate::support::{Agent, Counters, PODWIRE, assert_has, lines, now, tally};

/// The last three leave the cluster with fewer agents.
pub(crate) const STEPS: &[Outage] = steps![
    counting_goes_on_while_the_hub_hangs,
    the_past_stays_whole_after_a_restart_of_the_hub,
    peers_are_named_after_a_restart_of_the_agent,
    watches_survive_a_restart_of_the_api_server,
    a_service_in_tc_counts_once_with_no_sight_of_the_wire,
    a_node_that_does_not_answer_is_a_gap,
    an_agent_with_no_hub_counts_while_the_api_server_hangs,
    an_agent_with_no_hub_follows_labels,
];

fn counting_goes_on_while_the_hub_hangs(shop: &mut Shop) {
    let failures = |agent: &Agent| agent.status()["losses"]["cluster_lookups_failed"].as_u64().unwrap();
    shop.hub.process.freeze();
    let before = failures(&shop.n1);
    let client = shop.cart.traffic("no-hub");
    let brief = client.visit(LATE.v4(), 1, 0..0).remove(0);
    let open = client.connect(LATE.v6());
    let flow = counted(&shop.n1, &open);
    assert_eq!(flow["peer"]["name"], Value::Null, "only the hub knows the other node's pods: {flow}");
    assert_eq!(flow["peer_unresolved"], true, "{flow}");
    wait_until("a failed look-up to be counted", || failures(&shop.n1) > before);

    shop.hub.process.thaw();
    shop.hub.wait_for_agents();
    for (local, dialled) in [(brief.local, LATE.v4()), (open.local(), LATE.v6())] {
        record(&shop.n1, local, dialled, named(shop, dialled));
    }
}

fn the_past_stays_whole_after_a_restart_of_the_hub(shop: &mut Shop) {
    let (server, cluster) = (shop.outside.traffic("server"), shop.cluster);
    let to = shop.outside.v4(server.serve_tcp(Listen::V4(2525), Serve::greet("mail")));
    let client = shop.cart.traffic("before-restart");
    let connection = client.connect(to);
    connection.greeting();
    let (peer, at) = (to.to_string(), now());
    let by_peer = |hub: &Hub| {
        lines(&hub.output(&["whois", "--peer", &peer, "--at", &at, "--within", "0s"]).stdout).remove(0)
    };
    restart(shop);
    // The very first answer.
    assert_has(&by_peer(&shop.hub), json!({"answer": "exact"}));

    cluster.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "spot"}}).to_string());
    wait_until("the node to be remembered", || {
        cluster.kubectl(&["-n", "podwire", "get", "configmap/podwire-roster", "-o=json"]).contains("spot")
    });
    shop.hub.process.freeze();
    cluster.kubectl(&["delete", "node", "spot"]);
    restart(shop);
    let told = shop.hub.output(&["flows", "--since", "1m", "--process", "nobody"]).stderr;
    assert!(told.contains("node spot: it has left the cluster"), "{told}");
    shop.hub.wait_for_agents();
}

fn restart(shop: &mut Shop) {
    shop.hub.process.signal(Signal::KILL);
    shop.hub.process.wait();
    shop.hub = Hub::start(shop.cluster);
    shop.hub.process.wait_for_output("listening at");
}

/// The hub hangs, so each run ends with no name for a connection that has ended, one that ends while the
/// agent is away, and one that stays open and quiet. The second run has an exporter, and so seals its rows.
fn peers_are_named_after_a_restart_of_the_agent(shop: &mut Shop) {
    let client = shop.cart.traffic("restart");
    let export = format!("file:{}/restart.jsonl", shop.files);
    for (signal, next_flags) in [(Signal::KILL, &["--export", &export][..]), (Signal::TERM, &[])] {
        shop.hub.process.freeze();
        let [ended, ending, open] = [(); 3].map(|()| client.connect(LATE.v4()));
        let seen = [&ended, &ending, &open].map(|connection| connection.greeting().peer);
        ended.finish();
        let nameless = json!({"peer": {"kind": "unknown"}, "peer_unresolved": true});
        seen.iter().for_each(|seen| drop(record(&shop.n1, *seen, LATE.v4(), nameless.clone())));
        shop.n1.ended(&["--process", "restart", "--port", &seen[0].port().to_string()], 1);
        shop.n1.process.signal(signal);
        shop.n1.process.wait();
        ending.finish();

        shop.hub.process.thaw();
        shop.n1 = start_agent(shop.cluster, 1, &shop.hub, next_flags);
        seen.iter().for_each(|seen| drop(record(&shop.n1, *seen, LATE.v4(), named(shop, LATE.v4()))));
        shop.hub.wait_for_agents();
    }
}

fn watches_survive_a_restart_of_the_api_server(shop: &mut Shop) {
    shop.cluster.stop_api_server();
    let client = shop.cart.traffic("no-api");
    let during = client.connect(LATE.v4());
    counted(&shop.n1, &during);

    shop.cluster.restart_api_server();
    shop.hub.wait_for_agents();
    record(&shop.n1, during.local(), LATE.v4(), named(shop, LATE.v4()));
    let newcomer = shop.start_pod("newcomer", "n2");
    let server = newcomer.traffic("server");
    let to = newcomer.v4(server.serve_tcp(Listen::V4(9000), Serve::greet("newcomer")));
    let after = client.connect(to);
    // The runtime does not know a namespace's labels, so they show that a watch has seen the pod.
    let expected = json!({"uid": newcomer.uid(), "namespace_labels": {"team": "retail"}});
    // A pod that came within moments of the outage is vouched for only by later packets.
    eventually(json!([{"peer": expected}]), || {
        after.round_trips(1, 100);
        shop.n1.flows(&["--process", "no-api", "--port", "9000"]).into()
    });
    record(&shop.n2, to, after.local(), json!({"owner": expected}));
}

fn a_service_in_tc_counts_once_with_no_sight_of_the_wire(shop: &mut Shop) {
    let node = shop.cluster.node(1);
    shop.n1.process.terminate();
    let mut cilium = node.cilium().notrack().maps(SnatMaps::Hidden).start();
    cilium.balance_packets(&shop.cart);
    cilium.add_service(UNSEEN.v4(), &[shop.backend(UNSEEN, UNSEEN.v4())]);
    let (kubeconfig, url) = (agent_kubeconfig(shop.cluster, node), shop.hub.url());
    let command =
        ["--bounding-set", "-net_raw", PODWIRE, "agent", "--kubeconfig", &kubeconfig, "--hub", &url];
    shop.n1 = Agent::started(node, node.spawn("setpriv", &command));
    eventually(json!({"health": "ok"}), || shop.n1.source("hub"));

    let truth = Counters::of_port(&shop.web, UNSEEN.target());
    let client = shop.cart.traffic("unseen");
    let connection = client.connect(UNSEEN.v4());
    let local = connection.greeting().peer;
    connection.round_trips(200, 1000);
    connection.finish();
    let peer = json!({"kind": "service", "node": null, "served_by_pods": true});
    record(&shop.n1, local, UNSEEN.v4(), json!({"peer": peer, "backend": null, "backend_unknown": true}));
    for agent in [&shop.n1, &shop.n2] {
        agent.ended(&["--service", UNSEEN.name], 1);
    }
    let total = json!([truth.read("rx").0 + truth.read("tx").0, 1]);
    let of_the_service = |mut rows: Vec<Value>| {
        rows.retain(|row| row["service"] == "shop/unseen");
        json!([sum(&rows, "bytes"), sum(&rows, "connections")])
    };
    for filter in [&[][..], &["--service", UNSEEN.name], &["--process", "unseen"], &["--port", "80"]] {
        let flags = [filter, &["--group-by", "service"]].concat();
        eventually(total.clone(), || of_the_service(shop.hub.flows(&flags)));
    }
    assert_eq!(of_the_service(shop.n1.flows(&["--group-by", "service"])), total);

    shop.n1.process.terminate();
    drop(cilium);
    node.nft("flush chain inet lab untrack");
    shop.n1 = start_agent(shop.cluster, 1, &shop.hub, &[]);
    shop.hub.wait_for_agents();
}

fn a_node_that_does_not_answer_is_a_gap(shop: &mut Shop) {
    let connection = shop.cart.traffic("orphan").connect(LATE.v4());
    let (client, server) = (connection.local(), shop.backend(LATE, LATE.v4()));
    eventually(json!({"answer": "exact", "gaps": []}), || shop.hub.whois(server, client));
    shop.n2.process.terminate();

    let answer = eventually(json!({"answer": "not-recorded"}), || shop.hub.whois(server, client));
    assert!(answer["gaps"].to_string().contains("n2"), "{answer}");
    let flows = shop.hub.output(&["flows", "--process", "orphan"]);
    assert!(flows.stderr.contains("n2"), "{flows:?}");
}

fn an_agent_with_no_hub_counts_while_the_api_server_hangs(shop: &mut Shop) {
    let kubeconfig = watchers_kubeconfig(shop, "no-hub");
    shop.n1.process.terminate();
    shop.cluster.freeze_api_server();
    shop.n1 = Agent::start(shop.cluster.node(1), &["--kubeconfig", &kubeconfig]);
    let client = shop.cart.traffic("alone");
    let brief = client.visit(LATE.v4(), 1, 0..0).remove(0);
    let during = client.connect(LATE.v4());
    let flow = counted(&shop.n1, &during);
    assert_eq!(flow["peer"]["name"], Value::Null, "{flow}");

    shop.cluster.thaw_api_server();
    // They are older than the watch, but the pod and the Service show that they are older still.
    for local in [brief.local, during.local()] {
        record(&shop.n1, local, LATE.v4(), named(shop, LATE.v4()));
    }
    eventually(json!({"health": "ok"}), || shop.n1.source("kubernetes"));
    let after = client.visit(LATE.v6(), 1, 0..0).remove(0);
    record(&shop.n1, after.local, LATE.v6(), named(shop, LATE.v6()));
}

fn an_agent_with_no_hub_follows_labels(shop: &mut Shop) {
    let kubeconfig = watchers_kubeconfig(shop, "no-hub-labels");
    shop.n1.process.terminate();
    shop.n1 = Agent::start(shop.cluster.node(1), &["--kubeconfig", &kubeconfig]);
    labels::relabel(shop, "alone", None);
}

/// Lets n1's agent watch the whole cluster.
fn watchers_kubeconfig(shop: &Shop, binding: &str) -> String {
    let grant = ["--clusterrole=podwire-watcher", "--serviceaccount=podwire:podwire-agent"];
    shop.cluster.kubectl(&[&["create", "clusterrolebinding", binding], &grant[..]].concat());
    agent_kubeconfig(shop.cluster, shop.cluster.node(1))
}

/// Sends some bytes, and returns the record once they are in it.
#[track_caller]
fn counted(agent: &Agent, connection: &Connection) -> Value {
    connection.greeting();
    connection.round_trips(10, 1000);
    let port = connection.local().port().to_string();
    let is_it =
        |flow: &Value| flow["local"] == connection.local().to_string() && tally([flow], "rx").0 > 10_000;
    agent.flows_when(&["--port", &port], |flows| flows.iter().any(is_it)).into_iter().find(is_it).unwrap()
}

fn named(shop: &Shop, dialled: SocketAddr) -> Value {
    json!({
        "owner": {"workload": "cart", "zone": "a"}, "backend": shop.backend(LATE, dialled),
        "peer": shop.web_behind(LATE), "unresolved": null, "peer_unresolved": null,
    })
}
