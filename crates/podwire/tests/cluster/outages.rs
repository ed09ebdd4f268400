//! Counting never waits for the hub or the API server, and names follow when they are back.

use std::net::SocketAddr;

use podwire_lab::{Connection, Listen, Serve, wait_until};
use serde_json::{Value, json};

use crate::shop::{LATE, Shop, agent_kubeconfig, eventually, record};
use crate::steps::{Outage, steps};
use crate::support::{Agent, tally};

/// The last two leave the cluster with fewer agents.
pub(crate) const STEPS: &[Outage] = steps![
    counting_goes_on_while_the_hub_hangs,
    watches_survive_a_restart_of_the_api_server,
    a_node_that_does_not_answer_is_a_gap,
    an_agent_with_no_hub_counts_while_the_api_server_hangs,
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
    let grant = ["--clusterrole=podwire-watcher", "--serviceaccount=podwire:podwire-agent"];
    shop.cluster.kubectl(&[&["create", "clusterrolebinding", "no-hub"], &grant[..]].concat());
    let kubeconfig = agent_kubeconfig(shop.cluster, shop.cluster.node(1));
    shop.n1.process.terminate();
    shop.cluster.freeze_api_server();
    shop.n1 = Agent::start(shop.cluster.node(1), &["--kubeconfig", &kubeconfig]);
    let client = shop.cart.traffic("alone");
    let during = client.connect(LATE.v4());
    let flow = counted(&shop.n1, &during);
    assert_eq!(flow["peer"]["name"], Value::Null, "{flow}");

    shop.cluster.thaw_api_server();
    // It is older than the watch, so only its later packets show that the pod still has that address.
    eventually(json!([named(shop, LATE.v4())]), || {
        during.round_trips(1, 100);
        shop.n1.flows(&["--process", "alone"]).into()
    });
    eventually(json!({"health": "ok"}), || shop.n1.source("kubernetes"));
    let after = client.visit(LATE.v6(), 1, 0..0).remove(0);
    record(&shop.n1, after.local, LATE.v6(), named(shop, LATE.v6()));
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
