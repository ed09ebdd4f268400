//! `--data-dir`: a history that the store wrote, with no agent.

use std::process::Command;
use std::time::Duration;

use podwire_api::{Event, Search};
use podwire_model::{Change, Query, Timestamp, Window};
use podwire_store::{Limits, Writer};
use serde_json::json;
use tempfile::TempDir;

use crate::agent::{PODWIRE, Ran, a_reused_port, record, run};

/// Recorded from 09:10 to 09:30 on 6 January 2026.
fn history() -> TempDir {
    let (folder, start) =
        (tempfile::tempdir().unwrap(), "2026-01-06T09:10:00Z".parse::<Timestamp>().unwrap());
    let limits = Limits { retention: Duration::from_secs(86_400), max_disk: 1 << 30 };
    let mut writer = Writer::open(folder.path(), limits, start).unwrap();
    writer.set_addresses(&["192.0.2.11".parse().unwrap()], &[]);
    let times = (0..=1200).map(|second| start + Duration::from_secs(second));
    for now in times {
        let ending = a_reused_port().into_iter().filter(|record| record.end == Some(now));
        let changes: Vec<_> = ending.map(|record| Change { record, last_seen: now, anchor: None }).collect();
        writer.write(&changes, &[], now).unwrap();
    }
    writer.close(start + Duration::from_secs(1200)).unwrap();
    folder
}

fn ask(folder: &TempDir, line: &str) -> Ran {
    let mut command = Command::new(PODWIRE);
    command.env_clear().env("TZ", "UTC0").env("PODWIRE_SOCKET", folder.path().join("absent.sock"));
    run(command.args(line.split(' ')).arg("--data-dir").arg(folder.path()))
}

#[test]
fn a_folder_answers_with_no_agent() {
    let folder = history();
    for (question, code, owner) in [
        ("192.0.2.11:37250 --at 2026-01-06T09:15:00Z", 0, json!("shop")),
        (
            "203.0.113.9:37250 --at 2026-01-06T09:20:00Z --public-address 203.0.113.9=192.0.2.11",
            0,
            json!("ci"),
        ),
        ("192.0.2.11:37250 --at 2026-01-06T09:18:00Z", 1, json!(null)),
        ("203.0.113.9:37250 --at 2026-01-06T09:20:00Z", 4, json!(null)),
        ("192.0.2.11:37250 --at 2026-01-05T09:15:00Z", 4, json!(null)),
        ("192.0.2.11:37250 --at 2999-01-06T09:15:00Z", 4, json!(null)),
    ] {
        let ran = ask(&folder, &format!("whois -o json {question}"));
        assert_eq!(ran.code, code, "{question}: {ran:?}");
        assert_eq!(ran.json()[0]["matches"][0]["owner"]["namespace"], owner, "{question}");
    }
    let flows = ask(&folder, "flows --since 2026-01-06 --until 2026-01-07 -n ci -o json");
    assert_eq!(
        flows.json().iter().map(|row| &row["owner"]["name"]).collect::<Vec<_>>(),
        ["build-41"],
        "{flows:?}"
    );

    let list = folder.path().join("questions.txt");
    std::fs::write(&list, "192.0.2.11:37250\n192.0.2.11:37250 2026-01-06 09:20:00\n").unwrap();
    let many = ask(&folder, &format!("whois --file {}", list.display()));
    assert!(
        many.code == 2 && many.out.contains("ci/build-41") && many.err.contains("line 1: it has no time"),
        "{many:?}"
    );
}

#[test]
fn the_bill_covers_all_of_history_and_says_how_much_of_it_was_recorded() {
    let folder = history();
    let prices = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/prices.example.toml");
    let ran = ask(&folder, &format!("cost -o json --until 2026-01-06T09:50:00Z --prices {prices}"));
    assert!(ran.err.contains("09:10:00 to 09:50:00 UTC: 50% of this time was recorded"), "{ran:?}");
    let flows = ask(&folder, "flows -o json --since 2026-01-06 --group-by proto").json();
    let bytes =
        |rows: &[serde_json::Value]| rows.iter().map(|row| row["bytes"].as_u64().unwrap()).sum::<u64>();
    assert_eq!(bytes(&ran.json()), bytes(&flows));
    assert!(ran.json()[0]["class"] == "internet-out" && ran.json()[0]["cost"].is_number(), "{ran:?}");
}

#[test]
fn policies_are_checked_with_an_exit_status_and_a_bad_file_is_named_with_its_line() {
    let folder = history();
    let generated = ask(&folder, "policy generate -n shop");
    assert!(generated.out.contains("# WARNING: the window has gaps"), "{generated:?}");
    let file = folder.path().join("shop.yaml");
    let check = |text: String| {
        std::fs::write(&file, text).unwrap();
        ask(&folder, &format!("policy check -o json --until 2026-01-06T09:29:00Z {}", file.display()))
    };
    assert_eq!(check(format!("\u{feff}{}", generated.out.replace('\n', "\r\n"))).code, 0);
    for (window, reason) in [("09:50", "gap from"), ("09:11", "nothing was checked")] {
        let unsure =
            ask(&folder, &format!("policy check --until 2026-01-06T{window}:00Z {}", file.display()));
        assert!(unsure.code == 3 && unsure.err.contains(reason), "{unsure:?}");
    }
    let blocked = check(generated.out.replace("protocol: TCP", "protocol: UDP"));
    assert!(blocked.code == 1 && blocked.json()[0]["blocked_at"] == "egress", "{blocked:?}");
    let line = 1 + generated.out.lines().position(|line| line == "  egress:").unwrap();
    let bad = check(generated.out.replace("  egress:", "  egres:"));
    assert!(bad.code == 2 && bad.err.contains(&format!("shop.yaml:{line}: ")), "{bad:?}");
    assert!(ask(&folder, "policy generate -n shop --proto tcp").out.contains("the filters leave out"));
    for wrong in
        ["-n shpo", "-n shop,ci", "-n shop --proto udp", "-n shop --outcome refused", "--not -n shop"]
    {
        assert_eq!(ask(&folder, &format!("policy generate {wrong}")).code, 2, "{wrong}");
    }
}

#[test]
fn the_policies_of_thousands_of_namespaces_are_checked_at_once() {
    let folder = history();
    let names = (0..2111).map(|number| format!("a-team-with-a-long-name-{number}")).chain(["shop".into()]);
    let items = names.map(
        |name| json!({"metadata": {"name": "deny", "namespace": name}, "spec": {"policyTypes": ["Egress"]}}),
    );
    let list = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicyList", "items": Vec::from_iter(items)});
    let file = folder.path().join("all.json");
    std::fs::write(&file, list.to_string()).unwrap();
    let ran = ask(&folder, &format!("policy check -o json {}", file.display()));
    assert!(ran.code == 1 && ran.json()[0]["policies"] == json!(["shop/deny"]), "{ran:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_newest_connections_are_those_of_a_whole_listing() {
    let (folder, start) =
        (tempfile::tempdir().unwrap(), "2026-01-06T09:00:00Z".parse::<Timestamp>().unwrap());
    let at = |minute: u64| start + Duration::from_mins(minute);
    let limits = Limits { retention: Duration::from_secs(86_400), max_disk: 1 << 30 };
    let mut writer = Writer::open(folder.path(), limits, start).unwrap();
    // One begins every ten minutes, and all of them have traffic to the end.
    for minute in (0..120).step_by(10) {
        let change = |began| {
            let record = record(json!({"id": format!("{:x}", began + 1), "start": at(began)}));
            Change { record, last_seen: at(minute), anchor: None }
        };
        writer.write(&Vec::from_iter((0..=minute).step_by(10).map(change)), &[], at(minute)).unwrap();
    }
    writer.close(at(111)).unwrap();

    let client = podwire_agent::open_history(folder.path()).unwrap();
    let list = async |query: Query| {
        let (mut records, mut search) =
            (Vec::new(), Search::new(client.clone(), Window::through(start, at(111))));
        let each = |event| {
            if let Event::Record(record) = event {
                records.push(record);
            }
        };
        search.ask(query, each).await.map(|()| records).unwrap()
    };
    let mut all = list(Query::default()).await;
    all.sort_by_key(|record| std::cmp::Reverse(record.start));
    for limit in [1, 2, 3, 12] {
        let query = Query { order: "start:desc".parse().ok(), limit: Some(limit), ..Query::default() };
        assert_eq!(list(query).await, all[..limit]);
    }
}
