use podwire_insight::policy::{Edges, Policies, Replay};
use podwire_model::{Outcome, Query, Record, Scope, Total, Totals};
use serde_json::{Value, json};

use crate::{blocked, outside, pod, records};

fn totals(history: &[Record], question: Query) -> Vec<Total> {
    Totals::of(&question, history).finish().collect()
}

fn generate(history: &[Record]) -> String {
    generate_with("", history)
}

fn generate_with(filters: &str, history: &[Record]) -> String {
    let filter = Vec::from_iter(filters.split_whitespace().map(|it| it.parse().unwrap()));
    let mut edges = Edges::new("shop", false, false).unwrap().narrowed(filter.into());
    while let Some(question) = edges.next_question() {
        edges.take_answer(totals(history, question));
    }
    edges.into_policies(false).unwrap().yaml
}

fn rules(policies: &str) -> Vec<&str> {
    policies.lines().filter(|line| !line.trim_start().starts_with('#')).collect()
}

fn workload(namespace: &str, name: &str, revision: &str) -> Value {
    let labels = json!({"app": name, "pod-template-hash": revision, "build": revision, "team": "retail"});
    let mut pod = pod(namespace, &format!("{name}-{revision}"), labels);
    (pod["workload"], pod["workload_kind"]) = (name.into(), "Deployment".into());
    pod
}

fn shop(revision: &str) -> Vec<Record> {
    let [cart, mut web] = ["cart", "web"].map(|name| workload("shop", name, revision));
    (web["service"], web["service_namespace"]) = ("storefront".into(), "shop".into());
    let resolver = pod("kube-system", "coredns-1", json!({"k8s-app": "kube-dns"}));
    let mut exporter = workload("ops", "exporter", revision);
    (exporter["host_network"], exporter["address"], exporter["node"]) =
        (true.into(), "192.168.0.2".into(), "n2".into());
    let cache = json!({"kind": "unit", "name": "dns.service", "node": "n1", "address": "169.254.20.10"});
    let kubelet = json!({"kind": "unit", "name": "kubelet.service", "node": "n1", "address": "10.244.1.1"});
    [
        records(&cart, &web, "tcp/8080"),
        records(&cart, &resolver, "udp/53"),
        records(&web, &cache, "udp/53"),
        records(&web, &exporter, "tcp/9100"),
        records(&kubelet, &web, "tcp/8081"),
        records(&cart, &outside("203.0.113.5"), "tcp/443"),
        (0..40).flat_map(|host| records(&outside(&format!("198.51.100.{host}")), &web, "tcp/8080")).collect(),
    ]
    .concat()
}

#[test]
fn the_file_reads_as_a_person_would_write_it() {
    assert_eq!(generate(&shop("1")), include_str!("shop.yaml"), "\n{}", generate(&shop("1")));
}

#[test]
fn a_namespaces_user_gets_policies_that_allow_all_its_traffic_and_no_false_verdict() {
    let scope = Scope::from_iter(["shop".to_owned()]);
    let seen: Vec<_> = shop("1").into_iter().filter_map(|record| scope.view(record)).collect();
    let theirs = generate(&seen);
    assert!(
        theirs.contains("you may not see those pods' labels") && !theirs.contains("kube-dns"),
        "{theirs}"
    );
    assert_eq!(blocked(&theirs, &shop("2")), []);
    // An administrator's policies select the resolver by a label.
    for (policies, undecided) in [(theirs, 0), (generate(&shop("1")), 1)] {
        let mut replay = Replay::new(Policies::read(&policies, "default").unwrap(), false);
        seen.iter().for_each(|record| replay.add(record));
        let findings = replay.finish();
        assert_eq!((findings.blocked, findings.undecided), (vec![], undecided));
    }
}

#[test]
fn policies_survive_a_rollout_and_allow_nothing_more() {
    let policies = generate(&shop("1"));
    assert_eq!(blocked(&policies, &shop("2")), []);
    assert_eq!(rules(&generate(&[shop("2"), shop("1")].concat())), rules(&policies));
    let [cart, web] = ["cart", "web"].map(|name| workload("shop", name, "1"));
    for (from, to, port) in [
        (&web, &cart, "tcp/8080"),
        (&cart, &web, "tcp/8081"),
        (&workload("bank", "cart", "1"), &web, "tcp/8080"),
        (&cart, &outside("203.0.113.6"), "tcp/443"),
        (&workload("shop", "unseen", "1"), &outside("203.0.113.5"), "tcp/443"),
    ] {
        assert_ne!(blocked(&policies, &records(from, to, port)), [], "{from} to {to} at {port}");
    }
}

#[test]
fn a_scan_allows_nothing_and_one_way_udp_is_pointed_out() {
    let (scanner, web) = (workload("evil", "nmap", "1"), workload("shop", "web", "1"));
    let with =
        |outcome, history: Vec<Record>| history.into_iter().map(move |record| Record { outcome, ..record });
    let mut history = shop("1");
    history.extend(with(Outcome::Refused, records(&scanner, &web, "tcp/22")));
    history.extend(with(Outcome::NoReply, records(&scanner, &web, "tcp/23")));
    assert_eq!(generate(&history), generate(&shop("1")));

    history.extend(with(Outcome::NoReply, records(&web, &workload("ops", "statsd", "1"), "udp/8125")));
    let policies = generate(&history);
    assert!(
        policies.contains("shop/web to ops/statsd, port 8125") && !policies.contains("port: 8125"),
        "{policies}"
    );
    let mut replay = Replay::new(Policies::read(&policies, "shop").unwrap(), false);
    history.iter().for_each(|record| replay.add(record));
    let findings = replay.finish();
    assert_eq!((findings.blocked.len(), findings.unanswered_udp), (0, 2));
}

#[test]
fn names_stay_text() {
    let mut odd = pod("shop", "a\nkind: Secret", json!({"app": "no", "1e3": "010", "bad key": "x"}));
    odd["workload"] = "Ü\n- {}".into();
    let history = records(&odd, &pod("shop", "b", json!({"tier": "null", "1e3": "010"})), "tcp/80");
    let policies = generate(&history);
    assert!(!policies.contains("\nkind: Secret") && !policies.contains("bad key"), "{policies}");
    assert_eq!(blocked(&policies, &history), []);
}

#[test]
fn any_history_passes_its_own_policies_in_any_order() {
    for seed in 0..10 {
        let mut random = fastrand::Rng::with_seed(seed);
        let end = |random: &mut fastrand::Rng| {
            let (number, host) = (random.u8(..4), random.u8(..30));
            match random.u8(..8) {
                0 => outside(&format!("203.0.113.{host}")),
                1 => outside(&format!("{}.{}.0.{host}", ["10", "192"][usize::from(number % 2)], 168)),
                2 => outside(&format!("2001:db8::{host}")),
                3 => {
                    json!({"kind": "node", "name": host.to_string(), "node": format!("n{number}"), "address": format!("172.16.0.{host}")})
                }
                4 => pod(
                    "shop",
                    &format!("bare-{number}"),
                    if number == 0 { json!({}) } else { json!({"rank": host.to_string()}) },
                ),
                5 => workload("bank", &format!("w{number}"), &host.to_string()),
                _ => workload("shop", &format!("w{number}"), &host.to_string()),
            }
        };
        let mut history = Vec::new();
        for _ in 0..random.usize(50..600) {
            let port =
                format!("{}/{}", ["tcp", "udp"][random.usize(..2)], random.u16(52..53 + seed as u16 % 5));
            history.extend(records(&end(&mut random), &end(&mut random), &port));
        }
        let policies = generate(&history);
        assert_eq!(blocked(&policies, &history), [], "seed {seed}\n{policies}");
        random.shuffle(&mut history);
        assert_eq!(generate(&history), policies, "seed {seed}");
    }
}

#[test]
fn a_neighbour_with_the_same_name_does_not_pin_a_selector_to_one_revision() {
    let history = |revision| {
        let (mut web, mut migration) =
            (workload("shop", "web", revision), workload("shop", "migrate", revision));
        (web["labels"]["role"], migration["labels"]["app"], migration["labels"]["build"]) =
            ("server".into(), "web".into(), "a".into());
        records(&migration, &web, "tcp/80")
    };
    let policies = generate(&history("4f2c91e"));
    assert!(policies.contains("keep the same role") && !policies.contains("4f2c91e"), "{policies}");
    assert_eq!(blocked(&policies, &history("77a01bd")), []);
}

#[test]
fn rules_that_may_not_last_say_so() {
    let (web, mut proxy) = (workload("shop", "web", "1"), workload("edge", "proxy", "1"));
    proxy["host_network"] = true.into();
    let unnamed = json!({"kind": "unknown", "node": "n1", "address": "10.244.1.9"});
    let mut history =
        [records(&web, &outside("203.0.113.5"), "tcp/443"), records(&unnamed, &web, "tcp/80")].concat();
    history[0].dns = Some("cdn.example".into());
    history.extend(records(&proxy, &web, "tcp/80"));
    let policies = generate(&history);
    for text in ["To cdn.example:", "if they rotate", "no pod is known", "hostNetwork pods of edge/proxy"] {
        assert!(policies.contains(text), "{text}\n{policies}");
    }
    assert_eq!(blocked(&generate(&history[..1]), &history)[0].from, "10.244.1.9");
}

#[test]
fn too_many_addresses_are_searched_for_only_on_request() {
    let history = records(&outside("172.16.0.5"), &workload("shop", "web", "1"), "tcp/443");
    for (peers, is_thorough, is_searched) in
        [(50_000, false, true), (50_001, false, false), (50_001, true, true)]
    {
        let mut edges = Edges::new("shop", false, is_thorough).unwrap();
        while let Some(question) = edges.next_question() {
            let mut answer = totals(&history, question);
            answer.iter_mut().for_each(|total| total.peers = Some(peers));
            edges.take_answer(answer);
        }
        let policies = edges.into_policies(false).unwrap().yaml;
        assert_eq!(policies.contains("172.16.0.5"), is_searched, "{policies}");
        assert_eq!(policies.contains("--thorough"), !is_searched, "{policies}");
    }
}

#[test]
fn a_crowd_of_clients_does_not_widen_what_is_called_at_the_same_port() {
    let web = workload("shop", "web", "1");
    let visit = records(&outside("172.16.0.0"), &web, "tcp/443").remove(0);
    let from = |nth| Record {
        remote: (format!("172.16.{}.{}:40000", nth / 256, nth % 256)).parse().unwrap(),
        ..visit.clone()
    };
    let mut history = Vec::from_iter((0..50_001).map(from));
    history.extend(records(&web, &outside("203.0.113.5"), "tcp/443"));
    let policies = generate(&history);
    assert!(policies.contains("203.0.113.5/32") && !policies.contains("0.0.0.0/0"), "{policies}");
}

#[test]
fn kinds_of_blocked_connection_past_those_that_are_listed_are_counted() {
    let history = records(&workload("shop", "web", "1"), &outside("203.0.113.5"), "tcp/20000");
    let mut replay = Replay::new(Policies::read(&generate(&history), "shop").unwrap(), false);
    let mut record = history[0].clone();
    for port in 1..=10_001 {
        record.remote.port = Some(port);
        replay.add(&record);
    }
    let findings = replay.finish();
    assert_eq!((findings.blocked.len(), findings.unlisted), (10_000, 1));
}

/// The same, with that outcome and that many packets from the client.
fn carrying(outcome: Outcome, packets: u64, history: Vec<Record>) -> Vec<Record> {
    let change = |record: Record| {
        let mut record = serde_json::to_value(Record { outcome, ..record }).unwrap();
        let (sent, back) = if record["direction"] == "out" { ("tx", "rx") } else { ("rx", "tx") };
        record[format!("{sent}_packets")] = packets.into();
        record[format!("{back}_packets")] = 0.into();
        serde_json::from_value(record).unwrap()
    };
    history.into_iter().map(change).collect()
}

#[test]
fn the_address_of_what_may_be_a_pod_is_never_a_rule() {
    let web = workload("shop", "web", "1");
    for kind in ["unknown", "service"] {
        let unnamed = json!({"kind": kind, "address": "10.244.2.9"});
        let history = [shop("1"), records(&unnamed, &web, "tcp/8080"), records(&web, &unnamed, "tcp/80")];
        let policies = generate(&history.concat());
        assert_eq!(rules(&policies), rules(&generate(&shop("1"))));
        assert!(policies.contains("TCP from shop/web to 10.244.2.9, port 80, has no rule"), "{policies}");
    }
}

#[test]
fn the_open_port_that_a_scan_finds_is_listed_and_a_true_client_keeps_its_rule() {
    let (scanner, web) = (workload("evil", "nmap", "1"), workload("shop", "web", "1"));
    let closed = (20..30).flat_map(|port| records(&scanner, &web, &format!("tcp/{port}"))).collect();
    let scan = [shop("1"), carrying(Outcome::Refused, 1, closed)].concat();
    let visit = |packets| carrying(Outcome::Established, packets, records(&scanner, &web, "tcp/8080"));
    let policies = generate(&[scan.clone(), visit(3)].concat());
    assert_eq!(rules(&policies), rules(&generate(&shop("1"))));
    assert!(
        policies.contains("evil/nmap to shop/web, port 8080, looks like part of a port scan"),
        "{policies}"
    );
    let often = (0..10).flat_map(|_| visit(3)).collect();
    for history in [[scan.clone(), visit(500)], [scan, often], [shop("1"), visit(3)]] {
        assert_eq!(blocked(&generate(&history.concat()), &visit(3)), []);
    }
}

#[test]
fn a_stream_of_one_way_udp_gets_a_rule_unless_it_comes_from_outside() {
    let (web, statsd) = (workload("shop", "web", "1"), workload("ops", "statsd", "1"));
    let stream = |from, to, port| carrying(Outcome::NoReply, 60, records(from, to, port));
    let (syslog, stranger) = (outside("203.0.113.7"), outside("198.51.100.99"));
    let streams = [
        stream(&web, &statsd, "udp/8125"),
        stream(&web, &syslog, "udp/514"),
        stream(&stranger, &web, "udp/161"),
    ];
    let policies = generate(&streams.concat());
    for (text, is_there) in [("port: 8125", true), ("203.0.113.7/32", true), ("port: 161", false)] {
        assert_eq!(policies.contains(text), is_there, "{text}\n{policies}");
    }
}

#[test]
fn a_servers_own_record_puts_no_service_in_a_comment() {
    let (cart, web) = (workload("shop", "cart", "1"), workload("shop", "web", "1"));
    let mut endpoint = web.clone();
    (endpoint["service"], endpoint["service_namespace"]) = ("storefront".into(), "shop".into());
    let history = [records(&cart, &web, "tcp/80").remove(0), records(&cart, &endpoint, "tcp/80").remove(1)];
    let policies = generate(&history);
    assert!(policies.contains("shop/cart: 1 connection.") && !policies.contains("storefront"), "{policies}");
}

#[test]
fn filters_narrow_the_rules_and_no_question_widens_them() {
    let cart = workload("shop", "cart", "1");
    let mut history = shop("1");
    history.extend(carrying(Outcome::NoReply, 60, records(&cart, &outside("203.0.113.7"), "udp/514")));
    history.extend(carrying(Outcome::NoReply, 60, records(&cart, &outside("203.0.113.7"), "tcp/25")));
    let policies = generate_with("proto=tcp not-to-port=8080", &history);
    assert!(policies.contains("203.0.113.5/32") && policies.contains("filters leave out"), "{policies}");
    assert!(["UDP", "8080", "port: 25"].iter().all(|text| !policies.contains(text)), "{policies}");
}

#[test]
fn a_scan_that_fills_an_answer_does_not_hide_one_way_udp() {
    let (web, statsd) = (workload("shop", "web", "1"), workload("ops", "statsd", "1"));
    let history = carrying(Outcome::NoReply, 60, records(&web, &statsd, "udp/8125"));
    let mut edges = Edges::new("shop", false, false).unwrap();
    while let Some(question) = edges.next_question() {
        let is_full = question.filter.conditions().any(|it| it.value() == "refused");
        let mut answer = totals(&history, question);
        for total in answer.iter_mut().filter(|_| is_full) {
            total.overflow = true;
            total.fields.clear();
        }
        edges.take_answer(answer);
    }
    assert!(edges.into_policies(false).unwrap().yaml.contains("port: 8125"));
}
