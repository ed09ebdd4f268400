//! DuckDB reads the history's folder, with the statements that the docs show.

use std::time::Duration;

use podwire_lab::Receivers;
use podwire_model::{Change, Timestamp};
use podwire_store::{Limits, Writer};
use serde_json::{Value, json};

#[test]
fn the_docs_statements_give_what_was_written() {
    let Some(receivers) = Receivers::find(&["duckdb"]) else { return };
    let (folder, start) =
        (tempfile::tempdir().unwrap(), "2026-01-06T09:10:00Z".parse::<Timestamp>().unwrap());
    let at = |second: u64| start + Duration::from_secs(second);
    let change = |id: u64, pod: &str, seen: u64, ends: bool| {
        Change {
        record: serde_json::from_value(json!({
            "id": format!("{id:x}"), "start": at(0), "end": ends.then(|| at(seen)), "node": "n1", "proto": "tcp",
            "direction": "out", "outcome": "established", "owner": {"kind": "pod", "namespace": "shop", "name": pod},
            "local": "10.244.1.2:47244", "remote": if pod == "cart" { "192.0.2.1:80" } else { "[2001:db8::1]:443" },
            "outside": format!("192.0.2.11:{}", id % 60_000), "peer": {"kind": "external"}, "dns": format!("{pod}.example"),
            "tx_bytes": 100 + id % 700, "rx_bytes": 7, "tx_packets": 1, "rx_packets": 1,
        }))
        .unwrap(),
        last_seen: at(seen),
        anchor: None,
    }
    };
    let limits = Limits { retention: Duration::from_secs(86_400), max_disk: 1 << 30 };
    let mut writer = Writer::open(folder.path(), limits, start).unwrap();
    let mut first: Vec<_> = (7000..10_500).map(|id| change(id, "wéb", 1, true)).collect();
    first.push(change(700, "cart", 1, false));
    for (second, changes) in
        [(1, first), (200, vec![change(700, "cart", 200, true)]), (3600, vec![]), (4000, vec![])]
    {
        writer.write(&changes, &[], at(second)).unwrap();
    }
    assert!(writer.compactor().step(&false.into()).unwrap());

    let docs = include_str!("../../../../docs/history.md");
    let statements = docs.split("```sql\n").skip(1).map(|block| block.split_once("```").unwrap().0);
    let answers: Vec<Value> =
        statements.map(|sql| serde_json::from_str(&receivers.duckdb(folder.path(), sql)).unwrap()).collect();
    let by_pod = json!([
        ["shop", "wéb", 3500 * 100 + 5 * (699 * 700 / 2), 3500 * 7, 3500],
        ["shop", "cart", 200, 14, 1]
    ]);
    let listed =
        json!([["00000000000002bc", "2026-01-06 09:10:00", "cart", "192.0.2.11", 700, "cart.example", 200]]);
    assert_eq!(answers, [by_pod, listed]);
}
