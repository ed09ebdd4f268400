//! Histories of more workloads than a lab can run, made up from a seed and written by the real store.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use podwire_model::{Change, Counts, FlowId, Record, Timestamp};
use podwire_store::{Limits, Writer};
use serde_json::{Value, json};

pub(crate) const HOSTILE: &str = "<img src=x onerror=alert(1)>";
const MINUTE: Duration = Duration::from_secs(60);

/// From, to, port, connections a minute, and KiB a minute. With no connections, one stays open. With no bytes,
/// they are refused. An end is `namespace/workload`, a DNS name, or nothing for a visitor.
pub(crate) type Link = (String, String, u16, u32, u64);

pub(crate) enum Ending {
    /// With a restart on the way.
    Now,
    TenMinutesAgo,
}

pub(crate) fn shop() -> Vec<Link> {
    let links = [
        ("", "edge/gateway", 443, 14, 61_000),
        ("edge/gateway", "shop/storefront", 8080, 9, 48_000),
        ("edge/gateway", "shop/checkout", 8080, 3, 5_200),
        ("shop/storefront", "shop/catalog", 8080, 6, 26_000),
        ("shop/storefront", "shop/search", 8080, 3, 9_000),
        ("shop/storefront", "shop/cart", 8080, 4, 3_100),
        ("shop/checkout", "shop/cart", 8080, 1, 700),
        ("shop/checkout", "shop/orders", 8080, 2, 1_900),
        ("shop/checkout", "shop/payments", 8443, 2, 800),
        ("shop/cart", "data/redis", 6379, 0, 6_500),
        ("shop/catalog", "data/postgres", 5432, 0, 39_000),
        ("shop/catalog", "images.example.net", 443, 2, 14_000),
        ("shop/search", "data/opensearch", 9200, 2, 17_000),
        ("shop/orders", "data/postgres", 5432, 0, 4_800),
        ("shop/orders", "mail.example.org", 587, 1, 0),
        ("shop/payments", "api.pay.example", 443, 2, 600),
        ("ops/backup", "data/postgres", 5432, 0, 11_000),
        ("ops/backup", "vault.example.com", 443, 1, 7_000),
    ];
    links.map(|(from, to, port, connections, size)| (from.into(), to.into(), port, connections, size)).into()
}

/// In 45 namespaces, of which `platform` has 60, and with 80 names outside.
pub(crate) fn five_hundred() -> Vec<Link> {
    let teams = "ads analytics audit billing catalog chat checkout content crm delivery docs email events fraud geo \
                 growth identity images inventory legal loyalty maps media ml mobile notify orders partners payments \
                 pricing promo ranking reports returns reviews risk search shipping stock support tax video wallet web";
    let roles =
        ["api", "worker", "db", "cache", "web", "sync", "indexer", "scheduler", "gateway", "exporter"];
    let of_teams = teams.split_whitespace().flat_map(|team| roles.map(|role| format!("{team}/{role}")));
    let of_platform = (0..59).map(|nth| format!("platform/{}-{}", roles[nth % 10], nth / 10 + 1));
    let all: Vec<_> = of_platform.chain([format!("platform/{HOSTILE}")]).chain(of_teams).collect();
    let (mut random, mut links) = (Rng::with_seed(9), Vec::new());
    for (nth, from) in all.iter().enumerate() {
        let mut skewed = |count: usize| (random.f64().powi(3) * count as f64) as usize;
        let (neighbour, popular, outside) = (nth / 10 * 10 + [2, 3, 0][nth % 3], skewed(50) * 10, skewed(80));
        let sizes = [(); 3].map(|()| 20 + skewed(300).pow(2) as u64);
        links.push((from.clone(), all[neighbour].clone(), 5432, 1, sizes[0]));
        links.push((from.clone(), all[popular].clone(), 8080, 1, sizes[1] / 4 + 1));
        links.extend(
            (nth % 3 == 0).then(|| (from.clone(), format!("api.vendor-{outside}.example"), 443, 1, sizes[2])),
        );
    }
    links.retain(|(from, to, ..)| from != to);
    links
}

pub(crate) fn write(folder: &str, links: &[Link], minutes: u32, ending: Ending) {
    let now = Timestamp::from(SystemTime::now());
    let (until, outage) = match ending {
        Ending::Now => (now, minutes * 2 / 5..minutes * 2 / 5 + minutes / 15),
        Ending::TenMinutesAgo => (now - MINUTE * 10, 0..0),
    };
    let (began, mut random) = (until - MINUTE * minutes, Rng::with_seed(1));
    let open = |time| {
        let limits = Limits { retention: Duration::from_secs(14 * 86_400), max_disk: 1 << 30 };
        let mut writer = Writer::open(Path::new(folder), limits, time).unwrap();
        writer.set_addresses(&["192.0.2.11".parse().unwrap()], &[]);
        writer
    };
    let mut numbers = BTreeMap::new();
    let samples: Vec<_> = links.iter().map(|link| sample(link, began, &mut numbers)).collect();
    let (mut writer, mut next_id) = (open(began), links.len() as u64);
    for minute in (0..minutes).filter(|minute| !outage.contains(minute)) {
        let (start, mut changes) = (began + MINUTE * minute, Vec::new());
        if !outage.is_empty() && minute == outage.end {
            writer.close(began + MINUTE * outage.start).unwrap();
            writer = open(start);
        }
        let tide = 1.0 + 0.3 * (f64::from(minute) / 7.0).sin();
        for (nth, (sample, (.., count, size))) in samples.iter().zip(links).enumerate() {
            for _ in 0..(*count).max(1) {
                let last_seen = start
                    + Duration::from_millis(if *count == 0 { 30_000 } else { random.u64(1000..59_000) });
                let bytes = (*size as f64 * 1024.0 * tide * (0.8 + 0.4 * random.f64())) as u64
                    / u64::from(*count).max(1);
                let counts = Counts {
                    tx_bytes: 60 + bytes / 12,
                    rx_bytes: 40 + bytes,
                    tx_packets: 1,
                    rx_packets: 1,
                    retransmits: 0,
                };
                let is_inbound = sample.direction.name() == "in";
                let mut record = Record {
                    counts: Some(if is_inbound { counts.reversed() } else { counts }),
                    ..sample.clone()
                };
                if *count == 0 {
                    (record.id, record.end) =
                        (FlowId(nth as u64), (minute + 1 == minutes).then_some(last_seen));
                } else {
                    next_id += 1;
                    (record.id, record.start, record.end) =
                        (FlowId(next_id), last_seen - MINUTE / 100, Some(last_seen));
                    let port = Some(random.u16(32_768..61_000));
                    (if is_inbound { &mut record.remote } else { &mut record.local }).port = port;
                    record.outside.iter_mut().for_each(|outside| outside.port = port);
                }
                changes.push(Change { record, last_seen, anchor: None });
            }
        }
        changes.sort_by_key(|change| change.last_seen);
        writer.write(&changes, &[], start + MINUTE).unwrap();
    }
    writer.close(until).unwrap();
}

fn sample((from, to, port, _, size): &Link, start: Timestamp, numbers: &mut BTreeMap<String, u32>) -> Record {
    let mut end = |name: &str| -> (Value, Ipv4Addr) {
        let next = numbers.len() as u32 + 2;
        let number = *numbers.entry(name.to_owned()).or_insert(next);
        let Some((namespace, workload)) = name.split_once('/') else {
            return (json!({"kind": "external"}), Ipv4Addr::from(0xcb00_7100 + number % 250));
        };
        let pod = json!({
            "kind": "pod", "namespace": namespace, "name": format!("{workload}-7d9f8b6c5-x{number:04}"),
            "workload": workload, "workload_kind": if namespace == "data" { "StatefulSet" } else { "Deployment" },
            "labels": {"app": workload}, "zone": if number.is_multiple_of(3) { "b" } else { "a" }
        });
        (pod, Ipv4Addr::from(0x0af5_0000 + number))
    };
    let ((client, client_ip), (mut server, server_ip)) = (end(from), end(to));
    let (ours, theirs) = (format!("{client_ip}:40000"), format!("{server_ip}:{port}"));
    let mut record = json!({"local": ours, "remote": theirs, "direction": "out", "owner": client});
    match to.split_once('/') {
        Some((namespace, name)) => {
            (server["service"], server["service_namespace"]) = (json!(name), json!(namespace))
        }
        None => (record["dns"], record["outside"]) = (json!(to), json!("192.0.2.11:40000")),
    }
    record["peer"] = server.clone();
    if from.is_empty() {
        record = json!({"local": theirs, "remote": ours, "direction": "in", "owner": server, "peer": client});
    }
    record["owner"]["process"] = json!("server");
    let outcome = if *size == 0 { "refused" } else { "established" };
    let rest = json!({"id": "0", "start": start, "node": "n1", "proto": "tcp", "outcome": outcome});
    record.as_object_mut().unwrap().extend(rest.as_object().unwrap().clone());
    serde_json::from_value(record).unwrap()
}
