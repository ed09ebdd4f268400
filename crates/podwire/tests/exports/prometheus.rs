//! The metrics, as Prometheus and promtool see them.

use std::fs;
use std::net::SocketAddr;

use podwire_lab::{
    Host, Lab, Listen, Pinned, Receivers, Signal, full, wait_for, wait_longer_for, wait_until,
};
use serde_json::Value;

use crate::support::{Agent, Counters};
use crate::{greeter, post, request, visit};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const SCRAPED_OFTEN: &str = "--metrics-scrape-interval=1s";

fn query(host: &Host, expression: &str) -> Option<Vec<Value>> {
    query_at(host, 9090, expression)
}

fn query_at(host: &Host, port: u16, expression: &str) -> Option<Vec<Value>> {
    let escaped: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
    let answer = post(host, port, "POST /api/v1/query", &format!("query={escaped}"))?;
    serde_json::from_str::<Value>(&answer).ok()?["data"]["result"].as_array().cloned()
}

fn number(host: &Host, expression: &str) -> Option<u64> {
    query(host, expression)?.first()?["value"][1].as_str()?.parse().ok()
}

#[test]
fn prometheus_scrapes_a_pods_traffic_and_promtool_accepts_it_all() {
    let (Some(lab), Some(receivers)) =
        (Lab::start_with_containerd(), Receivers::find(&["prometheus", "promtool"]))
    else {
        return;
    };
    let (node, far, _server) = (lab.node().with_containerd().start(), lab.node().start(), greeter(&lab));
    let range = "--range=192.0.2.1=the \"db\\@b";
    let token = format!("{}/token", lab.files());
    fs::write(&token, "5f1c0b7e9a2d4c6e8b3a\r\n").unwrap();
    fs::write(format!("{token}.list"), "# outside\r\n192.0.2.1/32\r\n").unwrap();
    let listed = format!("--metrics-filter=listed: ip=@{token}.list");
    let flags = [
        "--metrics-listen=9474",
        "--metrics-token-file",
        &token,
        range,
        "--export=file:-",
        SCRAPED_OFTEN,
        &listed,
        "--metrics-filter=mail: to-port=25 not-namespace=bank",
    ];
    let _agent = Agent::start(&node, &flags);
    let rules = format!("{ROOT}/deploy/prometheus/alerts.yaml");
    let config = format!(
        "global: {{scrape_interval: 1s, evaluation_interval: 1s}}\nrule_files: ['{rules}']\n\
         scrape_configs: [{{job_name: podwire, authorization: {{credentials_file: '{token}'}}, static_configs: [{{targets: ['{}']}}]}}]",
        node.v4(9474)
    );
    fs::write(far.path("/run/prometheus.yml"), config).unwrap();
    let flags = ["--config.file=/run/prometheus.yml", "--storage.tsdb.path=/run/tsdb"];
    let _prometheus = receivers.spawn(Some(&far), "prometheus", &flags);

    let (truth, pod) = (Counters::of_port(lab.outside(), 80), node.pod("shop", "cart").start());
    let client = pod.traffic("curl");
    (0..3).for_each(|_| _ = visit(&client, lab.outside().v4(80)));
    let sent = r#"{src_namespace="shop",src_workload="cart",dst_workload="the \"db\\",dst_zone="b"}"#;
    wait_longer_for(2, "three connections", || {
        number(&far, &format!("podwire_connections_total{sent}")).filter(|it| *it == 3)
    });
    wait_until("the bytes that the server's host counted", || {
        let seen = [format!("podwire_bytes_total{sent}"), format!("podwire_packets_total{sent}")]
            .map(|it| number(&far, &it));
        let received = number(&far, r#"podwire_bytes_total{src_zone="b",dst_workload="cart"}"#);
        (seen, received) == ([Some(truth.read("rx").0), Some(truth.read("rx").1)], Some(truth.read("tx").0))
    });
    // All three were over before their series was first scraped.
    assert_eq!(number(&far, &format!("min_over_time(podwire_connections_total{sent}[1h])")), Some(0));
    client.scan(lab.outside().ipv4(), &[25, 25, 26], std::time::Duration::from_secs(1));
    for (series, count) in [
        (format!("connection_failures_total{sent}"), 3),
        (format!("rtt_samples_total{sent}"), 3),
        (r#"failed_targets_total{owner_workload="cart"}"#.into(), 2),
        (r#"filter_connections_total{filter="mail",owner_workload="cart"}"#.into(), 2),
        (r#"filter_connections_total{filter="listed",owner_namespace="shop"}"#.into(), 6),
    ] {
        wait_until(&series, || {
            number(&far, &format!("podwire_{series}"))
                .is_some_and(|it| it == count || it > count && series.starts_with("rtt"))
        });
    }
    assert_eq!(post(&node, 9474, "GET /healthz", "").unwrap(), "recording\n");
    assert_eq!(post(&node, 9474, "GET /", ""), None);

    let open = far.run("busybox", &["wget", "-qO-", &format!("http://{}/metrics", node.v4(9474))]);
    assert!(
        open.contains(r#"exporter="file-1""#) && !open.contains("shop") && !open.contains("file:"),
        "{open}"
    );

    let page = post(&node, 9474, "GET /metrics", "").unwrap();
    let mut pinned = Pinned::default();
    let route = |route: &str| format!("{route} -> {}", request(&node, 9474, route, "", "").unwrap().0);
    pinned.add("routes", &["GET /healthz", "GET /metrics", "HEAD /metrics"].map(route).join("\n"));
    pinned.add_metrics("metrics", &page);
    pinned.check("metrics-agent.txt");
    let checked = receivers.run_with_input("promtool", &["check", "metrics"], &page);
    assert!(checked.status.success(), "{checked:?}");
    receivers.run(None, "promtool", &["check", "rules", &rules]);
    receivers.run(
        None,
        "promtool",
        &["test", "rules", &format!("{ROOT}/crates/podwire/tests/exports/alerts.test.yaml")],
    );

    let dashboard = fs::read_to_string(format!("{ROOT}/deploy/grafana/podwire.json")).unwrap();
    for panel in serde_json::from_str::<Value>(&dashboard).unwrap()["panels"].as_array().unwrap() {
        let expression = panel["targets"][0]["expr"].as_str().unwrap();
        let expression = expression.replace("$__rate_interval", "1m").replace("$namespace", ".*");
        // No zone is known for the pod.
        let may_be_empty = panel["title"] == "Between zones";
        wait_for(&expression, || {
            query(&far, &expression).filter(|series| may_be_empty || !series.is_empty())
        });
    }
    let both = dashboard + &fs::read_to_string(rules).unwrap();
    for name in
        both.split(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|it| it.starts_with("podwire_"))
    {
        assert!(page.contains(&format!("\n{name}")), "the agent has no {name}");
    }
}

/// With the default settings, which take minutes. The export crate has the same on a virtual clock.
#[test]
fn both_of_a_pair_of_servers_see_all_of_a_job_that_ended_just_before_the_agent_was_killed() {
    let Some((lab, receivers)) = full().then(|| Lab::start().zip(Receivers::find(&["prometheus"]))).flatten()
    else {
        return;
    };
    let (node, _server) = (lab.node().start(), greeter(&lab));
    let flags = ["--cri=none", "--metrics-listen=127.0.0.1:9474"];
    let mut agent = Agent::start(&node, &flags);
    let servers = [(9090, 15), (9091, 60)].map(|(port, interval)| {
        let config = format!(
            "global: {{scrape_interval: {interval}s}}\n\
             scrape_configs: [{{job_name: podwire, static_configs: [{{targets: ['127.0.0.1:9474']}}]}}]"
        );
        fs::write(node.path(format!("/run/{port}.yml")), config).unwrap();
        let flags = format!(
            "--config.file=/run/{port}.yml --storage.tsdb.path=/run/{port} --web.listen-address=:{port}"
        );
        (port, receivers.spawn(Some(&node), "prometheus", &flags.split(' ').collect::<Vec<_>>()))
    });
    let job = node.traffic("job");
    (0..3).for_each(|_| _ = visit(&job, lab.outside().v4(80)));
    agent.ended(&["--port", "80"], 3);
    agent.process.signal(Signal::KILL);
    agent.process.wait();
    let _agent = Agent::start(&node, &flags);
    for (port, _) in &servers {
        // Prometheus stretches what it has seen towards the ends of the range.
        let increase = r#"floor(increase(podwire_connections_total{src_workload="job"}[1h]))"#;
        let seen = wait_longer_for(8, "the job's connections", || {
            let seen: u64 = query_at(&node, *port, increase)?.first()?["value"][1].as_str()?.parse().ok()?;
            (seen > 0).then_some(seen)
        });
        assert!((3..=4).contains(&seen), "{seen}");
    }
}

#[test]
fn with_50_000_distinct_ports_and_peers_series_are_capped_and_the_overflow_keeps_the_sum() {
    let Some(lab) = Lab::start() else { return };
    let (node, peers) = (lab.node().start(), (0..250).map(|peer| format!("10.96.0.{peer}")));
    lab.outside().ip("route add local 10.96.0.0/24 dev lo");
    node.ip("route replace 10.96.0.0/24 via 192.0.2.1");
    // The datagrams are counted and dropped, so that nothing comes back.
    let truth =
        Counters::with(lab.outside(), |name| format!("ip daddr 10.96.0.0/24 counter name {name} drop"));
    let ranges: Vec<_> = peers.clone().map(|peer| format!("{peer}=peer-{peer}")).collect();
    let flags =
        ["--cri=none", "--metrics-listen=127.0.0.1:9474", "--metrics-max-pairs=100", "--export-interval=1s"];
    let agent = Agent::start(&node, &[&flags[..], &[SCRAPED_OFTEN, "--range", &ranges.join(",")]].concat());

    let bytes = || -> Vec<(String, u64)> {
        let page = post(&node, 9474, "GET /metrics", "").unwrap_or_default();
        let series =
            page.lines().filter_map(|line| line.strip_prefix("podwire_bytes_total")?.rsplit_once(' '));
        series.map(|(labels, value)| (labels.to_owned(), value.parse().unwrap())).collect()
    };
    // The scrapes are traffic too, and must have their series before these run out.
    wait_until("both directions of a scrape", || bytes().len() >= 3);

    // In a cgroup of its own, so that the scrapes do not go into summaries.
    let scanner = node.in_cgroup("system.slice/scan.service").traffic("scanner");
    let socket = scanner.udp(Listen::Dual(0));
    for (nth, peer) in (0..50_000).zip(peers.cycle()) {
        socket.send(SocketAddr::new(peer.parse().unwrap(), 10_000 + nth), 100);
    }
    assert_eq!(truth.read("rx"), (50_000 * 128, 50_000));
    let (series, sum) = wait_longer_for(4, "every byte", || {
        let series = bytes();
        let scanned =
            series.iter().filter(|(labels, _)| labels.contains("peer-") || labels.contains("overflow"));
        let sum: u64 = scanned.map(|(_, bytes)| bytes).sum();
        (sum >= 50_000 * 128).then_some((series.len(), sum))
    });
    assert_eq!((series, sum), (101, 50_000 * 128), "{}", agent.status());
}
