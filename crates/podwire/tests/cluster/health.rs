//! Each problem is injected for a client on the server's node and for one on another, beside healthy traffic.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::thread;
use std::time::Duration;

use podwire_lab::{Bound, Cluster, ClusterPod, Listen, LongPath, Serve, Traffic};
use serde_json::{Value, json};

use crate::faulty::{FULL, PONDERS, RESETS};
use crate::insight::start;
use crate::shop::{Shop, eventually};
use crate::steps::{Step, steps};
use crate::support::{lines, now};

pub(crate) const STEPS: &[Step] = steps![health_names_each_injected_problem_and_nothing_else];

const HEALTHY: u16 = 7300;
const CLOSED: u16 = 7301;
const LOSSY: u16 = 7305;
const DISTANT: u16 = 7306;
const FORBIDDEN: u16 = 7310;
const SILENT: u16 = 7311;
const GOOD_SERVICE: [u8; 4] = [10, 96, 0, 130];
const EMPTY_SERVICE: [u8; 4] = [10, 96, 0, 131];

fn exchange(client: &Traffic, to: SocketAddr, count: usize, size: usize) {
    for _ in 0..count {
        let connection = client.connect(to);
        connection.round_trips(1, size);
        connection.finish();
    }
}

fn behave_well(shop: &Shop, pod: &ClusterPod, server: &ClusterPod) {
    let client = pod.traffic("client");
    [HEALTHY, PONDERS, DISTANT].into_iter().for_each(|port| exchange(&client, server.v4(port), 10, 1));
    exchange(&client, server.v4(LOSSY), 2, 60_000);
    (0..3).for_each(|_| client.connect(server.v4(HEALTHY)).reset());
    let socket = client.udp(Listen::V4(0));
    [server.v4(HEALTHY), (Ipv4Addr::new(239, 1, 1, 1), HEALTHY).into()]
        .into_iter()
        .for_each(|to| socket.send(to, 40));
    socket.close();
    // The first suffix of the search list gives NXDOMAIN.
    shop.cluster.kubectl(&["-n", "clinic", "exec", pod.pod_name(), "--", "nc", "good.clinic", "80"]);
}

fn suffer(shop: &Shop, pod: &ClusterPod, server: &ClusterPod) {
    let (ip, wait) = (server.ipv4(), Duration::from_millis(1500));
    let work: [&(dyn Fn(Traffic) + Sync); 10] = [
        &|client| drop(client.scan(ip, &[CLOSED, CLOSED, FORBIDDEN, FORBIDDEN], wait)),
        &|client| drop(client.scan(ip, &[FULL; 4], wait)),
        &|client| drop(client.scan(EMPTY_SERVICE, &[80], wait)),
        &|client| drop(client.scan(shop.outside.ipv4(), &[SILENT], wait)),
        &|client| exchange(&client, server.v4(PONDERS), 8, 2),
        &|client| exchange(&client, server.v4(DISTANT), 10, 1),
        &|client| exchange(&client, server.v4(LOSSY), 8, 60_000),
        &|_| drop(pod.output("sh", &["-c", &format!("echo GET | busybox nc {ip} {RESETS}")])),
        &|_| {
            drop(pod.output(
                "busybox",
                &["nslookup", "-type=a", "gone.cluster.local.", &Cluster::DNS.to_string()],
            ))
        },
        &|_| {
            drop(pod.output("busybox", &["nslookup", "-type=a", "-timeout=2", "a.example.", &ip.to_string()]))
        },
    ];
    thread::scope(|scope| {
        work.into_iter().for_each(|work| drop(scope.spawn(move || work(pod.traffic("client")))))
    });
}

fn health_names_each_injected_problem_and_nothing_else(shop: &Shop) {
    let pods = start(shop, "clinic", &[("server", "n1"), ("near", "n1"), ("far", "n2")]);
    let (server, clients) = (&pods[0], &pods[1..]);
    let service = |name, ip, app| {
        let spec = json!({"clusterIP": Ipv4Addr::from(ip), "selector": {"app": app}, "ports": [{"port": 80, "targetPort": 7307}]});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "clinic", "name": name}, "spec": spec})
    };
    // The lab's network enforces no policy, so nftables does below.
    let policy = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": "clinic", "name": "ward"},
        "spec": {"podSelector": {"matchLabels": {"app": "server"}}, "ingress": [{"ports": [{"port": 7300, "endPort": 7309}, {"protocol": "UDP"}]}]},
    });
    let items = [service("empty", EMPTY_SERVICE, "nobody"), service("good", GOOD_SERVICE, "server"), policy];
    shop.cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
    let (servers, mut faulty) = (server.traffic("server"), server.helper("faulty", "faulty_server", &[]));
    faulty.hear();
    [HEALTHY, LOSSY, DISTANT, FORBIDDEN]
        .into_iter()
        .for_each(|port| _ = servers.serve_tcp(Listen::V4(port), Serve::Echo));
    servers.serve_udp(Listen::V4(HEALTHY), Serve::Sink);
    shop.cluster
        .wait_for_proxies(GOOD_SERVICE, server.v4(servers.serve_tcp(Listen::V4(7307), Serve::Send(1))));
    clients
        .iter()
        .for_each(|pod| _ = pod.run("ethtool", &["-K", "eth0", "tx", "off", "tso", "off", "gso", "off"]));
    let for_both = |work: fn(&Shop, &ClusterPod, &ClusterPod)| {
        thread::scope(|scope| {
            clients.iter().for_each(|pod| drop(scope.spawn(move || work(shop, pod, server))))
        });
    };

    for_both(behave_well);
    eventually(json!(true), || {
        let flows = shop.hub.flows(&["-n", "clinic", "--direction", "out", "--process", "nc"]);
        let has_ended = flows.iter().all(|flow| flow["end"].is_string());
        json!(has_ended && flows.iter().filter(|flow| flow["proto"] == "tcp").count() == 2)
    });
    let well = shop.hub.output(&["health", "-n", "clinic"]);
    assert_eq!((well.status.code(), well.stdout.as_str()), (Some(0), ""), "{well:?}");

    let since = now();
    let drop_in = |rules: String| {
        format!("table ip ill {{ chain in {{ type filter hook input priority 0; {rules}; }}; }}")
    };
    server.nft(&drop_in(format!(
        "tcp dport {FORBIDDEN} drop; udp dport 53 drop; tcp dport {LOSSY} numgen random mod 100 < 15 drop"
    )));
    shop.outside.nft(&drop_in(format!("tcp dport {SILENT} drop")));
    let _delay = LongPath::to_port(server, DISTANT, Duration::from_millis(40));
    for_both(suffer);
    for_both(|_, pod, server| exchange(&pod.traffic("client"), server.v4(HEALTHY), 10, 1));

    let resolver = "kube-system/kube-dns";
    let problems = [
        ("refused", "clinic/server", CLOSED),
        ("no-endpoints", "clinic/empty", 80),
        ("dropped", "clinic/server", FORBIDDEN),
        ("backlog", "clinic/server", FULL),
        ("no-reply", "orders-db", SILENT),
        ("reset", "clinic/server", RESETS),
        ("loss", "clinic/server", LOSSY),
        ("slow-network", "clinic/server", DISTANT),
        ("slow-server", "clinic/server", PONDERS),
        ("dns", "clinic/server", 53),
        ("dns", resolver, 53),
    ];
    let rows =
        |client| problems.map(|(problem, server, port)| format!("{problem} clinic/{client} {server} {port}"));
    let expected = BTreeSet::from_iter(["near", "far"].into_iter().flat_map(rows));
    let command = ["health", "-n", "clinic", "--since", &since];
    let in_brief = |row: &Value| {
        ["problem", "client", "server", "port"].map(|key| row[key].to_string().replace('"', "")).join(" ")
    };
    let found = eventually(json!({"rows": expected}), || {
        let all = lines(&shop.hub.output(&command).stdout);
        let mut rows = Vec::from_iter(all.iter().map(in_brief));
        rows.sort();
        json!({"rows": rows, "all": all})
    });
    // Who may see the flows and not the policies gets the same rows, with none named.
    shop.cluster.kubectl(&["-n", "clinic", "create", "serviceaccount", "nurse"]);
    shop.cluster.kubectl(&[
        "-n",
        "clinic",
        "create",
        "rolebinding",
        "nurse",
        "--clusterrole=podwire-viewer",
        "--serviceaccount=clinic:nurse",
    ]);
    let nurse = shop.cluster.kubeconfig_with_token(&shop.cluster.token("clinic", "nurse", Bound::Nothing));
    eventually(json!({"dropped": [null, null], "is_told": true}), || {
        let output = shop.hub.as_user(&nurse, &[&command[..], &["-o", "json"]].concat());
        let dropped = lines(&output.stdout)
            .into_iter()
            .filter(|row| row["problem"] == "dropped")
            .map(|row| row["policies"].clone());
        json!({"dropped": Vec::from_iter(dropped), "is_told": output.stderr.contains("no NetworkPolicy can be named"), "said": output.stderr})
    });
    let table = shop.hub.as_text(&command);
    eprintln!("{}{}", table.stdout, table.stderr);
    assert_eq!(table.status.code(), Some(1));
    for row in found["all"].as_array().unwrap() {
        let (counts, evidence) = ([&row["affected"], &row["connections"]], row["evidence"].as_str().unwrap());
        assert_eq!(
            row["policies"],
            if row["problem"] == "dropped" { json!(["clinic/ward"]) } else { Value::Null },
            "{row}"
        );
        match row["problem"].as_str().unwrap() {
            "refused" | "dropped" => assert_eq!(counts, [2, 2], "{row}"),
            "reset" => assert_eq!(evidence, "the server reset them"),
            "dns" if row["server"] == resolver => assert_eq!(evidence, "gone.cluster.local: nxdomain"),
            _ => {}
        }
        assert!(row["since"].as_str() >= Some(&since), "{row}");
    }
}
