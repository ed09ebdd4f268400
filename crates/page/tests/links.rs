//! The map's links, from a history with more DNS names than it keeps.
#![cfg(test)]

use std::time::Duration;

use http_body_util::BodyExt;
use podwire_api::SourceKind;
use podwire_api::serving::Site;
use podwire_model::{Change, FlowId, Timestamp};
use podwire_page::Answers;
use podwire_report::time::Clock;
use podwire_store::{Limits, Writer};
use serde_json::{Value, json};

const NAMES: u64 = 1500;

/// It sent `id` bytes, and got one.
fn call(id: u64, at: Timestamp, [owner, peer]: [&Value; 2], direction: &str, dns: Option<String>) -> Change {
    let record = json!({
        "id": FlowId(id), "start": at, "end": at, "node": "a", "proto": "tcp", "direction": direction, "dns": dns,
        "outcome": "established", "owner": owner, "peer": peer, "local": "10.244.1.2:443", "remote": "192.0.2.1:443",
        "tx_bytes": id, "rx_bytes": 1, "tx_packets": 1, "rx_packets": 1
    });
    Change { record: serde_json::from_value(record).unwrap(), last_seen: at, anchor: None }
}

#[tokio::test]
async fn the_busiest_of_many_names_keep_their_links_and_every_byte_counts_once() {
    let at = Timestamp::from_millis(1_700_000_040_000);
    let pod = |name, watched| json!({"kind": "pod", "namespace": "shop", "name": name, "watched": watched});
    let (cart, outside) = (pod("cart", false), json!({"kind": "external"}));
    let name = |id| Some(format!("h{id}.example"));
    let mut changes = Vec::from_iter((1..=NAMES).map(|id| call(id, at, [&cart, &outside], "out", name(id))));
    // The busiest name also leads to a pod, whose own record has what it sent.
    changes.push(call(10_000, at, [&cart, &pod("db", true)], "out", name(NAMES)));
    changes.push(call(20_000, at, [&pod("db", false), &pod("cart", true)], "in", None));
    let folder = tempfile::tempdir().unwrap();
    let limits = Limits { retention: Duration::from_secs(86_400), max_disk: 1 << 30 };
    let mut writer = Writer::open(folder.path(), limits, at).unwrap();
    writer.write(&changes, &[], at).unwrap();
    writer.close(at + Duration::from_secs(60)).unwrap();

    let site = Answers::new(SourceKind::Folder, Clock::new(None, None), Default::default());
    let links = async |filter: &str| {
        let (request, ()) =
            http::Request::get(format!("/ui/links?since={filter}")).body(()).unwrap().into_parts();
        let response = site.answer(&request, podwire_agent::open_history(folder.path()).unwrap()).await;
        let answer: Value =
            serde_json::from_slice(&response.into_body().collect().await.unwrap().to_bytes()).unwrap();
        let [named, rest] = ["totals", "rest"].map(|part| answer[part].as_array().unwrap().clone());
        let bytes: u64 = named.iter().chain(&rest).map(|total| total["bytes"].as_u64().unwrap()).sum();
        (Vec::from_iter(named.iter().map(|total| total["dns"].as_str().map(str::to_owned))), bytes)
    };
    let outward = NAMES * (NAMES + 1) / 2 + NAMES;
    let busiest = Vec::from_iter((NAMES - 49..=NAMES).rev().map(name));
    assert_eq!(links("").await, (busiest.clone(), outward + 30_000));
    assert_eq!(links("&fqdn=*.example").await, (busiest, outward + 10_001));
    assert_eq!(links("&fqdn=h7.example").await, (vec![name(7)], 8));
}
