//! The bill against nftables, and policies against the API server.

use podwire_lab::{Cluster, ClusterPod, Listen, Serve, wait_for};
use serde_json::{Value, json};

use crate::shop::{Shop, eventually, look_up};
use crate::steps::{Step, steps};
use crate::support::{Counters, lines};

pub(crate) const STEPS: &[Step] =
    steps![the_bill_is_what_crossed_the_wire, generated_policies_allow_the_past_and_need_every_rule];

pub(crate) fn start(shop: &Shop, namespace: &str, pods: &[(&str, &str)]) -> Vec<ClusterPod> {
    shop.cluster.create_namespace(namespace, &[]);
    let deployment = |(name, node): &(&str, &str)| {
        let (labels, containers) = (json!({"app": name}), json!([{"name": "main", "image": Cluster::IMAGE}]));
        let spec = json!({"nodeName": node, "containers": containers, "hostNetwork": *name == "exporter"});
        json!({
            "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"namespace": namespace, "name": name},
            "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
        })
    };
    let items: Vec<_> = pods.iter().map(deployment).collect();
    shop.cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
    pods.iter().map(|(name, _)| shop.cluster.pod(namespace, &format!("app={name}"))).collect()
}

fn the_bill_is_what_crossed_the_wire(shop: &Shop) {
    let pods = start(shop, "billed", &[("sender", "n1"), ("near", "n1"), ("far", "n2")]);
    let outside = shop.outside.traffic("server");
    let servers = [&pods[1], &pods[2]].map(|pod| pod.traffic("server"));
    // Each way is counted where it arrives, since a sender's firewall sees buffers that are not cut up yet.
    let truths = [(&*pods[1], 7101), (&*pods[2], 7102), (shop.outside, 7103)]
        .map(|(server, port)| [server, &pods[0]].map(|host| Counters::of_port(host, port)));
    for pod in &pods {
        pod.run("ethtool", &["-K", "eth0", "tso", "off", "gso", "off"]);
    }
    let targets = [
        pods[1].v4(servers[0].serve_tcp(Listen::V4(7101), Serve::greet("near"))),
        pods[2].v4(servers[1].serve_tcp(Listen::V4(7102), Serve::greet("far"))),
        // Its other address is in a named range.
        shop.outside.v6(outside.serve_tcp(Listen::Dual(7103), Serve::greet("outside"))),
    ];
    let client = pods[0].traffic("sender");
    for (to, size) in targets.into_iter().zip([200_000, 400_000, 1000]) {
        let connection = client.connect(to);
        connection.greeting();
        connection.round_trips(if size > 1000 { 10 } else { 1000 }, size);
        connection.finish();
    }

    let prices = format!("{}/prices.toml", shop.files);
    std::fs::write(&prices, "unit = 'GB'\ncross-zone = 1000").unwrap();
    let [near, far, outside] = truths.map(|ends| ends.map(|end| end.read("rx").0));
    let expected = [
        ("same-node", near[0] + near[1]),
        ("cross-zone", far[0] + far[1]),
        ("internet-out", outside[0]),
        ("internet-in", outside[1]),
    ];
    // With a filter the hub adds up records, and without one the agents' totals.
    for filter in [&[][..], &["-n", "billed"]] {
        eventually(json!({"is_close": true}), || {
            let mut rows = lines(&shop.hub.output(&[&["cost", "--prices", &prices], filter].concat()).stdout);
            rows.retain(|row| row["namespace"] == "billed");
            let fits = |(class, bytes): &(&str, u64)| {
                let is_close = |row: &Value| row["bytes"].as_u64().unwrap().abs_diff(*bytes) * 100 <= *bytes;
                rows.iter().any(|row| row["class"] == *class && is_close(row))
            };
            let is_priced = |row: &Value| row["cost"] == json!(row["bytes"].as_f64().unwrap() / 1e6);
            let is_close = rows.len() == 4 && expected.iter().all(fits) && is_priced(&rows[0]);
            eprintln!("nftables: {expected:?}, podwire: {}", json!(rows));
            json!({"is_close": is_close})
        });
    }
}

fn generated_policies_allow_the_past_and_need_every_rule(shop: &Shop) {
    let (cluster, outside) = (shop.cluster, shop.outside.traffic("server"));
    let pods = start(shop, "fenced", &[("front", "n1"), ("back", "n2"), ("exporter", "n2")]);
    let service = |name, app, address, port| {
        let metadata = json!({"namespace": "fenced", "name": name, "labels": {"app": "decoy"}});
        let spec = json!({"clusterIP": address, "selector": {"app": app}, "ports": [{"port": 80, "targetPort": port}]});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
    };
    let job = json!({"spec": {"template": {
        "metadata": {"labels": {"app": "nightly"}},
        "spec": {"nodeName": "n1", "restartPolicy": "Never", "containers": [{"name": "main", "image": Cluster::IMAGE}]},
    }}});
    let nightly = json!({
        "apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"namespace": "fenced", "name": "nightly"},
        "spec": {"schedule": "0 3 * * *", "suspend": true, "jobTemplate": job},
    });
    let items = [
        service("api", "back", "10.96.0.120", 7200),
        service("stats", "exporter", "10.96.0.121", 7201),
        nightly,
    ];
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
    cluster.kubectl(&["-n", "fenced", "create", "job", "tonight", "--from=cronjob/nightly"]);

    let (front, servers) = (&pods[0], [pods[1].traffic("server"), cluster.node(2).traffic("exporter")]);
    let back = pods[1].v4(servers[0].serve_tcp(Listen::V4(7200), Serve::greet("back")));
    let exporter = cluster.node(2).v4(servers[1].serve_tcp(Listen::V4(7201), Serve::greet("exporter")));
    let partner = shop.outside.v6(outside.serve_tcp(Listen::Dual(7202), Serve::greet("partner")));
    cluster.wait_for_proxies([10, 96, 0, 120], back);
    cluster.wait_for_proxies([10, 96, 0, 121], exporter);
    look_up(front, Cluster::DNS, "api.fenced.svc.cluster.local", [10, 96, 0, 120].into());
    let client = front.traffic("client");
    for to in [([10, 96, 0, 120], 80).into(), ([10, 96, 0, 121], 80).into(), partner] {
        client.visit(to, 1, 0..0);
    }
    shop.cart.traffic("nmap").scan(back.ip(), &[22, 23, 7203], std::time::Duration::ZERO);
    let run = cluster.pod("fenced", "app=nightly");
    run.traffic("report").visit(back, 1, 0..0);
    eventually(json!({"is_named": true}), || {
        let flows = shop.hub.flows(&["-n", "fenced", "--outcome", "established"]);
        let is_named =
            |flow: &Value| flow.get("peer_unresolved").is_none() && flow["peer"]["kind"] != "unknown";
        json!({"is_named": flows.iter().filter(|it| it["proto"] == "tcp").count() >= 6 && flows.iter().all(is_named), "flows": flows})
    });
    cluster.kubectl(&["-n", "fenced", "delete", "job", "tonight", "--wait=false"]);

    let policies = wait_for("the policies", || {
        Some(shop.hub.as_text(&["policy", "generate", "-n", "fenced"])).filter(|it| it.status.success())
    })
    .stdout;
    eprintln!("{policies}");
    for text in ["CronJob fenced/nightly", "hostNetwork pods of fenced/exporter", "DNS to", "2001:db8::1/128"]
    {
        assert!(policies.contains(text), "{text}");
    }
    assert!(
        ["decoy", "hash", "job-name", "app: cart", "port: 22"].iter().all(|text| !policies.contains(text))
    );
    let check = |policies: &str| {
        let file = format!("{}/policies.yaml", shop.files);
        std::fs::write(&file, policies).unwrap();
        let output = shop.hub.output(&["policy", "check", &file]);
        // Earlier steps can leave gaps in the history.
        let passed = if output.stderr.contains("unsure, for the reasons") { 3 } else { 0 };
        assert_eq!(
            output.status.code(),
            Some(if output.stdout.is_empty() { passed } else { 1 }),
            "{output:?}"
        );
        lines(&output.stdout)
    };
    assert_eq!(json!(check(&policies)), json!([]));

    // The lab's network enforces none of them.
    cluster.apply(&policies);
    assert_eq!(json!(check(&cluster.kubectl(&["get", "networkpolicies", "-A", "-o", "yaml"]))), json!([]));
    let (accepted, mut rules) = (cluster.get(&["networkpolicies", "-n", "fenced"]), 0);
    for (place, policy) in accepted["items"].as_array().unwrap().iter().enumerate() {
        for way in ["ingress", "egress"] {
            for rule in 0..policy["spec"][way].as_array().map_or(0, Vec::len) {
                let mut fewer = accepted.clone();
                let gone = fewer["items"][place]["spec"][way].as_array_mut().unwrap().remove(rule);
                assert_eq!(
                    check(&fewer.to_string()).first().map(|it| &it["blocked_at"]),
                    Some(&json!(way)),
                    "{gone}"
                );
                rules += 1;
            }
        }
    }
    assert_eq!(rules, 7);
}
