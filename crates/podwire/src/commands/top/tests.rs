use std::time::Duration;

use podwire_api::SourceKind;
use podwire_model::{Change, Filter, FlowId, Identity, Interval, Kind, Record, Timestamp, Window};
use podwire_store::{Limits, Writer};
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::{Event, KeyCode};
use serde_json::json;

use super::draw::Scene;
use super::feed::{Reading, State};
use super::meter::{MAX_CONNECTIONS, MAX_CONVERSATIONS, Meter};
use super::past;
use super::rows::Row;
use super::view::{Action, Navigation};
use crate::args::{TopBy, TopSort};

/// Its owner sent 1,000 bytes and got 20,000.
fn call(id: u64, from: &str, remote: &str) -> Record {
    let (namespace, name) = from.split_once('/').unwrap();
    serde_json::from_value(json!({
        "id": FlowId(id), "start": Timestamp::MIN, "node": "a", "proto": "tcp", "direction": "out",
        "outcome": "established", "owner": {"kind": "pod", "namespace": namespace, "name": name},
        "local": "[fd00:244:1111:2222:3333:4444:5555:6666]:40000", "remote": remote, "peer": {"kind": "external"},
        "tx_bytes": 1000, "rx_bytes": 20_000, "tx_packets": 1, "rx_packets": 1
    }))
    .unwrap()
}

fn interval(record: Record, from: u64, to: u64) -> Interval {
    let [from, to] = [from, to].map(|second| Timestamp::MIN + Duration::from_secs(second));
    Interval { seq: 0, from, to, is_final: false, record }
}

/// Ten seconds, with these new connections in them.
fn meter(records: impl IntoIterator<Item = Record>) -> Meter {
    let mut meter = Meter::default();
    records.into_iter().for_each(|record| meter.add_interval(interval(record, 0, 1)));
    meter.advance(Duration::from_secs(10));
    meter
}

fn view() -> Navigation {
    Navigation::new(TopBy::Workload, TopSort::Bytes, Filter::default())
}

fn rates(view: &mut Navigation, meter: &Meter) -> Vec<String> {
    let rows = view.tables(meter).rows;
    rows.iter().map(|row| format!("{}: {:.0} {:.1}", row.name, row.rate.bytes(), row.rate.opened)).collect()
}

fn press(view: &mut Navigation, keys: &str) -> Option<Action> {
    let code = |key| if key == '\n' { KeyCode::Enter } else { KeyCode::Char(key) };
    keys.chars().map(|key| view.take(&Event::Key(code(key).into()))).reduce(|_, last| last)
}

#[test]
fn a_steady_connection_has_a_steady_rate_and_goes_when_it_stops() {
    let (mut meter, mut seen) = (Meter::default(), Vec::new());
    for second in 0..45 {
        meter.advance(Duration::from_secs(second));
        if second % 2 == 0 && second < 30 {
            meter.add_interval(interval(call(1, "shop/cart", "192.0.2.1:80"), second + 2, second + 4));
        }
        seen.push(rates(&mut view(), &meter));
    }
    assert!(seen[1..=30].iter().all(|rows| rows == &["shop/cart: 10500 0.0"]), "{seen:?}");
    assert_eq!(meter.conversations().count(), 0);
}

#[test]
fn two_nodes_count_a_byte_once_and_an_opened_row_counts_both_directions() {
    let mut client = call(1, "shop/cart", "10.244.2.2:5432");
    let mut server = Record { node: "b".into(), ..call(1, "data/db", &client.local.to_string()) };
    (server.direction, server.local) = ("in".parse().unwrap(), client.remote);
    server.counts = client.counts.map(|counts| counts.reversed());
    (client.peer, server.peer) = (server.owner.clone(), client.owner.clone());
    (client.peer.node, server.peer.node) = (Some("b".into()), Some("a".into()));
    assert_eq!(rates(&mut view(), &meter([client.clone()])), ["shop/cart: 2100 0.1"]);

    let (mut view, both) = (view(), meter([client, server]));
    assert_eq!(rates(&mut view, &both), ["data/db: 2000 0.0", "shop/cart: 100 0.1"]);
    press(&mut view, "\n");
    assert_eq!(rates(&mut view, &both), ["from shop/cart, tcp 5432: 2100 0.1"]);
}

#[test]
fn a_call_through_masquerade_counts_once_whatever_the_user_may_see() {
    let mut client = call(1, "shop/cart", "10.244.2.2:5432");
    client.outside = Some("192.0.2.11:50000".parse().unwrap());
    let mut server = Record { node: "b".into(), ..call(1, "shop/db", "192.0.2.11:50000") };
    (server.direction, server.local) = ("in".parse().unwrap(), client.remote);
    server.counts = client.counts.map(|counts| counts.reversed());
    (client.peer, server.peer.identity) = (server.owner.clone(), Identity::named(Kind::Node, "a").into());
    (client.peer.node, server.peer.node) = (Some("b".into()), Some("a".into()));
    let mut both = meter([client, server]);
    assert_eq!(rates(&mut view(), &both), ["shop/db: 2000 0.0", "shop/cart: 100 0.1"]);
    both.namespaces = Some(["shop".to_owned()].into());
    assert_eq!(rates(&mut view(), &both), ["shop/db: 2100 0.1"]);
}

#[test]
fn the_past_is_averaged_over_its_window_and_a_late_row_still_opens() {
    let window = Window { since: Timestamp::MIN, until: Timestamp::MIN + Duration::from_secs(5) };
    let mut meter = Meter::of_the_past(window.until.since(window.since));
    let crowd = call(0, "shop/cart", "192.0.2.1:80");
    for id in 0..MAX_CONNECTIONS as u64 {
        let remote = podwire_model::Endpoint { port: Some(1 + (id / 100) as u16), ..crowd.remote };
        meter.add_record(Record { id: FlowId(id), remote, ..crowd.clone() }, window);
    }
    meter.add_record(call(u64::MAX, "ops/backup", "192.0.2.1:443"), window);
    let mut view = view();
    assert_eq!(rates(&mut view, &meter), ["shop/cart: 210000000 10000.0", "ops/backup: 4200 0.2"]);
    for keys in ["j\n", "\n"] {
        press(&mut view, keys);
        assert_eq!(rates(&mut view, &meter).len(), 1);
    }
    assert_eq!(view.tables(&meter).rows[0].record.as_ref().unwrap().id, FlowId(u64::MAX));
}

#[test]
fn a_scan_is_named_in_full_and_pushes_nobody_out() {
    let count = MAX_CONVERSATIONS as u64 + 5000;
    let scan = (1..=count).map(|port| call(port, "trial/scan", &format!("192.0.2.1:{port}")));
    let meter = meter(scan.chain([call(0, "ops/backup", "192.0.2.1:443")]));
    assert_eq!(rates(&mut view(), &meter), ["trial/scan: 52500000 2500.0", "ops/backup: 2100 0.1"]);
    assert!(meter.is_crowded() && meter.conversations().count() == MAX_CONVERSATIONS + 2);
}

#[test]
fn a_typed_condition_replaces_its_flag_and_a_bad_one_stays_to_be_corrected() {
    let flags = ["port=80", "proto=tcp"].map(|flag| flag.parse().unwrap()).to_vec();
    let mut view = Navigation::new(TopBy::Pod, TopSort::Bytes, flags.into());
    press(&mut view, "/Cart --port=443,8443\n");
    assert_eq!(json!(view.filter()), json!(["proto=tcp", "port=443", "port=8443"]));
    assert_eq!(view.level.words, ["cart"]);
    assert_eq!(press(&mut view, "/port=q\n"), Some(Action::Draw));
    assert!(view.typing.is_some() && view.mistake.unwrap().contains("a port"));
}

#[test]
fn every_level_fits_any_size_and_never_cuts_an_address() {
    let remote = "[2001:db8:1111:2222:3333:4444:5555:6666]:443";
    let meter = meter([call(1, "shop/日本語\u{1b}[2J", remote)]);
    let (mut view, reading) = (view(), Reading { meter, state: State::Live, ..Reading::default() });
    for (keys, expected) in
        [("", r"\u{1b}[2J"), ("\n", remote), ("\n", remote), ("?", "is a process"), ("x/a", "/a")]
    {
        press(&mut view, keys);
        for (width, height) in [(0, 0), (1, 1), (20, 5), (200, 60), (80, 24)] {
            let mut terminal = ratatui::Terminal::new(TestBackend::new(width, height)).unwrap();
            let tables = view.tables(&reading.meter);
            let scene = Scene {
                view: &view,
                tables,
                reading: &reading,
                source: SourceKind::Agent,
                has_colour: false,
            };
            terminal.draw(|frame| scene.draw(frame)).unwrap();
            let screen = terminal.backend();
            assert!(width < 80 || screen.to_string().contains(expected), "{screen}");
        }
    }
}

#[tokio::test]
async fn the_past_is_added_up_by_its_source_and_counts_only_new_connections_as_new() {
    let at = |second: i64| Timestamp::from_millis(1_700_000_040_000 + 1000 * second);
    let folder = tempfile::tempdir().unwrap();
    let limits = Limits { retention: Duration::from_secs(86_400), max_disk: 1 << 30 };
    let mut writer = Writer::open(folder.path(), limits, at(0)).unwrap();
    for (id, from, start, end) in
        [(1, "shop/cart", 10, 70), (2, "shop/cart", 75, 80), (3, "ops/backup", 85, 90)]
    {
        let record = Record { start: at(start), end: Some(at(end)), ..call(id, from, "192.0.2.1:80") };
        writer.write(&[Change { record, last_seen: at(end), anchor: None }], &[], at(end)).unwrap();
    }
    writer.close(at(200)).unwrap();
    let client = podwire_agent::open_history(folder.path()).unwrap();
    let screen = async |view: &mut Navigation| {
        let (meter, _) =
            past::read(&client, Window { since: at(60), until: at(120) }, &view.subject()).await.unwrap();
        let row = |row: &Row| format!("{}: {:.0} {:.0}", row.name, row.rate.bytes(), 60.0 * row.rate.opened);
        (Vec::from_iter(view.tables(&meter).rows.iter().map(row)), meter.conversations().count())
    };
    let mut view = view();
    assert_eq!(screen(&mut view).await, (vec!["shop/cart: 700 1".into(), "ops/backup: 350 1".into()], 0));
    press(&mut view, "\n");
    assert_eq!(screen(&mut view).await, (vec!["to   192.0.2.1, tcp 80: 700 1".into()], 1));
    press(&mut view, "4");
    assert_eq!(screen(&mut view).await, (vec!["192.0.2.1: 1050 2".into()], 0));
}
