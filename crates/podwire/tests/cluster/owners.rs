//! Who is at each end: workloads, nodes and named ranges.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use podwire_lab::{Cluster, Listen, Serve, wait_until};
use serde_json::json;

use crate::shop::{Shop, eventually, record};
use crate::steps::{Step, steps};

pub(crate) const STEPS: &[Step] = steps![
    each_pod_has_its_topmost_controller,
    labels_and_named_ports_outlive_their_pod,
    other_peers_are_nodes_ranges_or_outside,
    a_report_about_a_nodes_external_ip_names_the_pod,
];

fn each_pod_has_its_topmost_controller(shop: &Shop) {
    shop.cluster.apply(include_str!("controllers.yaml"));
    shop.cluster.kubectl(&["-n", "shop", "create", "job", "tonight", "--from=cronjob/report"]);
    roll_out(shop, "canary");
    let server = shop.cart.traffic("collector");
    let to = shop.cart.v6(server.serve_tcp(Listen::Dual(7000), Serve::greet("cart")));

    let visits = [("db", "StatefulSet"), ("logs", "DaemonSet"), ("report", "CronJob"), ("canary", "Rollout")]
        .map(|(workload, kind)| {
            let pod = shop.cluster.pod("shop", &format!("app={workload}"));
            let expected =
                json!({"name": pod.pod_name(), "workload": workload, "workload_kind": kind, "zone": "b"});
            (pod.traffic("worker").visit(to, 1, 0..0).remove(0).local, expected)
        });
    for (local, expected) in visits {
        record(&shop.n2, local, to, json!({"owner": expected}));
        record(&shop.n1, to, local, json!({"peer": expected}));
    }
}

/// Does what Argo's controller does for a Rollout.
fn roll_out(shop: &Shop, name: &str) {
    shop.cluster.kubectl(&["wait", "--for=condition=Established", "crd/rollouts.argoproj.io"]);
    let (version, labels) = ("argoproj.io/v1alpha1", json!({"app": name}));
    let rollout =
        json!({"apiVersion": version, "kind": "Rollout", "metadata": {"namespace": "shop", "name": name}});
    shop.cluster.apply(&rollout.to_string());
    let uid = &shop.cluster.get(&["-n", "shop", "rollout", name])["metadata"]["uid"];
    let owner =
        json!({"apiVersion": version, "kind": "Rollout", "name": name, "uid": uid, "controller": true});
    let pod = json!({"nodeName": "n2", "containers": [{"name": "main", "image": Cluster::IMAGE}]});
    let replica_set = json!({
        "apiVersion": "apps/v1", "kind": "ReplicaSet",
        "metadata": {"namespace": "shop", "name": format!("{name}-5d8f"), "ownerReferences": [owner]},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    });
    shop.cluster.apply(&replica_set.to_string());
}

fn labels_and_named_ports_outlive_their_pod(shop: &Shop) {
    let pod = shop.start_pod("brief", "n2");
    let server = pod.traffic("server");
    let to = pod.v4(server.serve_tcp(Listen::V4(9000), Serve::greet("brief")));
    let local = shop.cart.traffic("admin").visit(to, 1, 0..0).remove(0).local;
    // A pod that is deleted within 2 s of a connection is confirmed as its peer only after half a minute.
    let beyond_doubt = Instant::now() + Duration::from_secs(3);

    let expected = json!({
        "kind": "pod", "name": "brief", "uid": pod.uid(), "labels": {"app": "brief", "track": "canary"},
        "namespace_labels": {"team": "retail"},
        "ports": [{"name": "admin", "port": 9000, "proto": "tcp"}, {"name": "stats", "port": 9001, "proto": "udp"}],
    });
    record(&shop.n2, to, local, json!({"owner": expected}));
    record(&shop.n1, local, to, json!({"peer": expected}));

    wait_until("the pod to be beyond doubt", || Instant::now() > beyond_doubt);
    shop.cluster.delete_pod(&pod);
    eventually(json!([{"node": "n1", "peer": expected}, {"node": "n2", "owner": expected}]), || {
        let mut history = shop.hub.flows(&["--label", "app=brief,track=canary"]);
        history.sort_by_key(|flow| flow["node"].to_string());
        history.into()
    });
}

fn other_peers_are_nodes_ranges_or_outside(shop: &Shop) {
    let n2 = shop.cluster.node(2);
    let servers = [shop.outside, n2].map(|host| host.traffic("server"));
    for server in &servers {
        server.serve_tcp(Listen::Dual(7001), Serve::greet("server"));
    }
    let client = shop.cart.traffic("explorer");
    let node = json!({"kind": "node", "name": "n2", "zone": "b"});
    let mut peers: Vec<_> = [
        (n2.v4(7001), node.clone()),
        (n2.v6(7001), node),
        (shop.outside.v4(7001), json!({"kind": "range", "name": "orders-db", "zone": "c"})),
        (shop.outside.v6(7001), json!({"kind": "external", "name": null, "zone": null})),
    ]
    .map(|(to, peer)| (client.visit(to, 1, 0..0).remove(0).local, to, peer))
    .into();
    // No pod has this address, but it is one for pods.
    let vacant = client.scan([10, 244, 2, 250], &[7001], Duration::ZERO)[0];
    peers.push((vacant.local, vacant.remote, json!({"kind": "unknown"})));

    for (local, to, peer) in peers {
        record(&shop.n1, local, to, json!({"owner": {"workload": "cart"}, "peer": peer}));
    }
}

fn a_report_about_a_nodes_external_ip_names_the_pod(shop: &Shop) {
    let server = shop.outside.traffic("victim");
    let to = shop.outside.v4(server.serve_tcp(Listen::V4(7002), Serve::greet("outside")));
    let connection = shop.cart.traffic("culprit").connect(to);
    let seen = connection.greeting().peer;
    // A cloud's one-to-one NAT keeps the port.
    let reported = SocketAddr::from((shop.cluster.external_ip(1), seen.port()));

    let owner = json!({"name": shop.cart.pod_name(), "workload": "cart", "process": "culprit"});
    let expected = json!({"answer": "exact", "matches": [{"owner": owner, "outside": seen}]});
    eventually(expected.clone(), || shop.n1.whois(reported, &["--peer", &to.to_string()]));
    eventually(expected, || shop.hub.whois(reported, to));
    let other_node = SocketAddr::from((shop.cluster.external_ip(2), seen.port()));
    eventually(json!({"answer": "none"}), || shop.hub.whois(other_node, to));
}
