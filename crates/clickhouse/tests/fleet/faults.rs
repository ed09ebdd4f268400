//! Lost replies, other people's tables, and nodes that come and go.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::time::Duration;

use fastrand::Rng;
use podwire_clickhouse::{Archive, Settings};
use podwire_export::{Delivery, HttpUrl, Secret, Sink, now};
use podwire_model::{
    Change, Counts, Direction, Gap, Health, Party, Query, Question, Record, Scope, Timestamp, Verdict, When,
    Window,
};
use podwire_store::{Start, Writer};

use crate::made_up::{address_of, record};
use crate::resumed::catch_up;
use crate::rig::{Engine, Node, status_when};

/// Whole connections of 100 bytes, out through n1's address.
pub(crate) fn brief(ids: std::ops::Range<u64>, at: Timestamp) -> Vec<Change> {
    let pod = serde_json::json!({"kind": "pod", "namespace": "shop", "name": "cart"});
    let plain = Record {
        end: Some(at),
        direction: Direction::Out,
        owner: serde_json::from_value::<Party>(pod).unwrap(),
        peer: serde_json::from_value(serde_json::json!({"kind": "external"})).unwrap(),
        outside: "192.0.2.11:40000".parse().ok(),
        counts: Some(Counts { tx_bytes: 100, ..Counts::default() }),
        proto: podwire_model::Proto::TCP,
        unresolved: false,
        peer_unresolved: false,
        outside_unknown: false,
        backend_unknown: false,
        tunnel: false,
        summary: false,
        ..record(&mut Rng::with_seed(1), "n1", 0, at)
    };
    let change = |id| Change {
        record: Record { id: podwire_model::FlowId(id), ..plain.clone() },
        last_seen: at,
        anchor: None,
    };
    ids.map(change).collect()
}

pub(crate) const TOTALS: &str =
    "SELECT (SELECT count() FROM podwire.flows), sum(bytes), sum(connections) FROM podwire.hourly";

#[test]
fn neither_lost_replies_nor_a_new_url_make_a_row_land_twice() {
    let Some(engine) = Engine::set_up() else { return };
    engine.forget_tokens();
    let (node, yesterday) = (Node::new("n1"), now() - Duration::from_secs(86_400));
    let mut writer = node.writer(now());
    // In two partitions.
    writer.write(&[brief(0..5, yesterday), brief(5..10, now())].concat(), &[], now()).unwrap();
    engine.post("/lose?replies=3", "");
    let exporters = node.exporters(&engine, "old", &writer);
    assert_eq!(status_when(&exporters, |status| status.records == 10).failures, 3);
    exporters.finish();
    assert_eq!(engine.sql(TOTALS), "10\t1000\t10");

    writer.write(&brief(10..15, now()), &[], now()).unwrap();
    status_when(&node.exporters(&engine, "new", &writer), |status| status.records == 15);
    assert_eq!(engine.sql(TOTALS), "15\t1500\t15");
}

#[test]
fn tables_of_the_first_format_take_rows_and_those_of_a_later_one_wait() {
    let Some(engine) = Engine::start() else { return };
    include_str!("format-1.sql").split_terminator(";\n").for_each(|statement| drop(engine.sql(statement)));
    engine.sql("ALTER TABLE podwire.hourly MODIFY COMMENT 'podwire format 2'");
    let node = Node::new("n1");
    let mut writer = node.writer(now());
    writer.write(&brief(0..10, now()), &[], now()).unwrap();
    let exporters = node.exporters(&engine, "fleet", &writer);
    let refused = status_when(&exporters, |status| status.failures > 0);
    assert!(refused.problem.unwrap().contains("format 2") && refused.records == 0);
    engine.sql("ALTER TABLE podwire.hourly MODIFY COMMENT 'podwire format 1'");
    status_when(&exporters, |status| status.records == 10);
    assert_eq!(engine.sql(TOTALS), "10\t1000\t10");
}

/// One attempt, as by an agent that is killed after it. With `is_heard`, it also gets to say how far it came.
async fn attempt(engine: &Engine, node: &Node, writer: &Writer, is_repeat: bool, is_heard: bool) {
    let portion = writer.tail(Start::Oldest).unwrap().read(100, None).unwrap();
    node.inserter(engine).send(&Delivery { portion, is_repeat, ..Delivery::default() }).await.unwrap();
    if !is_heard {
        engine.sql("TRUNCATE TABLE podwire.coverage");
    }
}

#[tokio::test]
async fn hourly_has_each_row_once_whatever_the_bounds_and_numbers_of_earlier_deliveries() {
    let Some(engine) = Engine::start() else { return };
    let (node, at) = (Node::new("n1"), now());
    let mut writer = node.writer(at);
    // Each is the first to a new URL, and has more rows than the last.
    for (ids, is_heard) in [(0..5, false), (5..10, true)] {
        writer.write(&brief(ids, at), &[], now()).unwrap();
        attempt(&engine, &node, &writer, false, is_heard).await;
    }
    assert_eq!(engine.sql(TOTALS), "10\t1000\t10");

    // The same history, from before it had those rows.
    let copy = Node::new("n1");
    let mut writer = copy.writer(now());
    writer.write(&brief(10..13, at), &[], now()).unwrap();
    engine.sql("TRUNCATE TABLE podwire.coverage");
    attempt(&engine, &node, &writer, true, true).await;
    assert_eq!(engine.sql(TOTALS), "13\t1300\t13");
}

#[test]
fn a_repeat_that_the_check_cannot_see_is_dropped_by_its_token() {
    let Some(engine) = Engine::start() else { return };
    let node = Node::new("n1");
    let mut writer = node.writer(now());
    writer.write(&brief(0..10, now()), &[], now()).unwrap();
    engine.post("/lose?replies=1000", "");
    let exporters = node.exporters(&engine, "url", &writer);
    status_when(&exporters, |status| status.failures > 0);
    // As on a replica that is behind, the rows that have landed cannot be found.
    assert_eq!(engine.sql("SELECT count() FROM podwire.flows"), "10");
    engine.sql("DELETE FROM podwire.flows WHERE true");
    let so_far = exporters.statuses().get()[0].failures;
    status_when(&exporters, |status| status.failures >= so_far + 2);
    assert_eq!(engine.sql("SELECT count() FROM podwire.flows"), "0");
}

#[test]
fn our_own_tables_are_migrated_and_an_operators_are_used_as_they_are() {
    let Some(engine) = Engine::start() else { return };
    let node = Node::new("n1");
    let mut writer = node.writer(now());
    let exporters = node.exporters(&engine, "url", &writer);
    writer.write(&brief(0..1, now()), &[], now()).unwrap();
    status_when(&exporters, |status| status.records == 1);
    engine.sql("ALTER TABLE podwire.flows DROP COLUMN tunnel");
    writer.write(&brief(1..2, now()), &[], now()).unwrap();
    status_when(&exporters, |status| status.records == 2);
    assert_eq!(engine.sql("SELECT count() FROM podwire.flows WHERE NOT tunnel"), "2");
    exporters.finish();

    engine.sql("ALTER TABLE podwire.flows DROP COLUMN tunnel");
    engine.sql("RENAME TABLE podwire.flows TO podwire.flows_local");
    engine.sql("CREATE TABLE podwire.flows AS podwire.flows_local ENGINE = Buffer(podwire, flows_local, 1, 0, 0, 0, 0, 0, 0)");
    let exporters = node.exporters(&engine, "url", &writer);
    writer.write(&brief(2..3, now()), &[], now()).unwrap();
    let fix = status_when(&exporters, |status| status.health == Health::Unavailable).fix.unwrap();
    let alter = &fix[fix.find("ALTER").unwrap()..];
    engine.sql(&alter.replace(".flows", ".flows_local"));
    engine.sql(alter);
    status_when(&exporters, |status| status.records == 1);
    assert_eq!(engine.sql("SELECT count() FROM podwire.flows_local"), "3");
    assert_eq!(engine.sql("SELECT engine FROM system.tables WHERE name = 'flows'"), "Buffer");
}

#[tokio::test]
async fn an_address_that_passed_from_a_vanished_node_to_a_new_one_is_each_ones_in_its_time() {
    let Some(engine) = Engine::start() else { return };
    let ago = |minutes: u64| now() - Duration::from_secs(60 * minutes);
    for (name, from, until) in [("n1", 50, 40), ("n2", 20, 1)] {
        let node = Node::new(name);
        let mut writer = node.writer(ago(from));
        writer.set_addresses(&[address_of("n1")], &[]);
        writer.write(&[], &[], ago(from)).unwrap();
        writer.write(&brief(0..1, ago(from - 5)), &[], ago(until)).unwrap();
        status_when(&node.exporters(&engine, "url", &writer), |status| status.records == 1);
    }
    let archive = engine.archive();
    for (minutes, expected) in [
        (45, ("n1", Verdict::Exact)),
        (43, ("n1", Verdict::None)),
        (30, ("n1", Verdict::NotRecorded)),
        (15, ("n2", Verdict::Exact)),
        (10, ("n2", Verdict::None)),
    ] {
        let when = When::new(ago(minutes), Duration::from_secs(50));
        let question = Question { address: "192.0.2.11:40000".parse().ok(), ..Question::default() };
        let answers = archive.whois(&question, when, None, &Scope::EVERYTHING).await.unwrap();
        assert_eq!(
            Vec::from_iter(answers.nodes.iter().map(|(node, it)| (node.as_str(), it.answer))),
            [expected],
            "{minutes}"
        );
    }
    let plan = "EXPLAIN indexes = 1 SELECT id FROM podwire.flows WHERE hasAny([local_ip, remote_ip, outside_ip, backend_ip, origin_ip], [toIPv6('203.0.113.1')])";
    assert!(
        engine.sql(plan).split("Name: addresses").nth(1).unwrap().contains("Granules: 0/"),
        "{}",
        engine.sql(plan)
    );
}

#[tokio::test]
async fn what_a_node_left_open_on_a_lost_disk_is_not_open_on_its_next() {
    let Some(engine) = Engine::start() else { return };
    let ago = |minutes: u64| now() - Duration::from_secs(60 * minutes);
    let mut open = brief(0..1, ago(20));
    open[0].record.end = None;
    for (from, changes, until) in [(21, open, 18), (15, brief(1..2, ago(2)), 1)] {
        let node = Node::new("n1");
        let mut writer = node.writer(ago(from));
        writer.set_addresses(&[address_of("n1")], &[]);
        writer.write(&[], &[], ago(from)).unwrap();
        writer.write(&changes, &[], ago(until)).unwrap();
        status_when(&node.exporters(&engine, "url", &writer), |status| status.records == 1);
    }
    let question = Question { address: "192.0.2.11:40000".parse().ok(), ..Question::default() };
    for (minutes, expected) in [(19, Verdict::Exact), (16, Verdict::NotRecorded), (10, Verdict::None)] {
        let when = When::new(ago(minutes), Duration::from_secs(5));
        let answers = engine.archive().whois(&question, when, None, &Scope::EVERYTHING).await.unwrap();
        assert_eq!(answers.nodes["n1"].answer, expected, "{minutes}");
    }
}

#[tokio::test]
async fn rows_that_were_deleted_or_may_have_expired_are_a_gap() {
    let Some(engine) = Engine::start() else { return };
    let (began, day) = (now(), 24 * 60);
    let ago = |minutes: u64| began - Duration::from_secs(60 * minutes);
    let (node, other, archive) = (Node::new("n1"), Node::new("n2"), engine.archive());
    let mut writer = node.writer(ago(3 * day));
    writer.set_addresses(&[address_of("n1")], &[]);
    writer.write(&[], &[], ago(3 * day)).unwrap();
    writer.write(&[brief(0..1, ago(2 * day)), brief(1..2, ago(20))].concat(), &[], ago(15)).unwrap();
    catch_up(&mut node.inserter(&engine), &mut writer.tail(Start::Oldest).unwrap()).await;
    let question = Question { address: "192.0.2.11:40000".parse().ok(), ..Question::default() };
    let answer = async |minutes| {
        let when = When::new(ago(minutes), Duration::from_secs(5));
        archive.whois(&question, when, None, &Scope::EVERYTHING).await.unwrap().nodes["n1"].answer
    };
    assert_eq!([answer(2 * day - 1).await, answer(20).await], [Verdict::None, Verdict::Exact]);

    // An expired part can stay for hours after its neighbours have gone.
    let ttl = "TTL toDateTime(toDate(latest), 'UTC') + INTERVAL 2 DAY";
    engine.sql("SYSTEM STOP MERGES");
    engine.post("/?materialize_ttl_after_modify=0", &format!("ALTER TABLE podwire.flows MODIFY {ttl}"));
    assert_eq!([answer(2 * day + 1).await, answer(18).await], [Verdict::NotRecorded, Verdict::None]);

    engine.sql("TRUNCATE TABLE podwire.flows");
    assert_eq!(answer(20).await, Verdict::NotRecorded);
    let survey = archive.survey(Window { since: ago(21), until: ago(19) }).await.unwrap();
    assert_eq!(survey.nodes["n1"].gaps.len(), 1);

    // Neither its own later rows nor another node's earlier ones make up for it.
    writer.write(&brief(2..3, now() + Duration::from_secs(1)), &[], now()).unwrap();
    catch_up(&mut node.inserter(&engine), &mut writer.tail(Start::Oldest).unwrap()).await;
    engine.sql("SYSTEM START MERGES");
    engine.sql("ALTER TABLE podwire.flows DELETE WHERE id < 2 SETTINGS mutations_sync = 1");
    let mut behind = other.writer(ago(4 * day));
    behind.write(&brief(0..1, ago(60)), &[], ago(1)).unwrap();
    attempt(&engine, &other, &behind, false, true).await;
    assert_eq!(answer(20).await, Verdict::NotRecorded);
}

#[tokio::test]
async fn gaps_past_those_that_are_listed_are_one_gap() {
    let Some(engine) = Engine::start() else { return };
    let (node, began) = (Node::new("n1"), now() - Duration::from_secs(7200));
    let minute = |nth: u64| began + Duration::from_secs(60 * nth);
    let gaps = (1..=70).map(|nth| Gap {
        from: minute(nth),
        to: minute(nth) + Duration::from_secs(5),
        reason: "lost".into(),
    });
    let mut writer = node.writer(began);
    writer.write(&[], &gaps.collect::<Vec<_>>(), now()).unwrap();
    attempt(&engine, &node, &writer, false, true).await;
    let survey = engine.archive().survey(Window { since: began, until: minute(80) }).await.unwrap();
    assert!(
        survey.nodes["n1"].gaps.iter().any(|gap| gap.from <= minute(70) && gap.to > minute(70)),
        "{survey:?}"
    );
}

/// The two forms that ClickHouse's documentation gives for an error after the status has been sent.
#[tokio::test]
async fn an_error_in_the_middle_of_a_result_is_no_short_result() {
    for body in [
        "Code: 241. DB::Exception: Memory limit exceeded\n",
        "\r\n__exception__\r\ntag\r\nCode: 241. DB::Exception: Memory limit\n",
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = HttpUrl::of_clickhouse(&format!("http://{}", listener.local_addr().unwrap())).unwrap();
        let server = std::thread::spawn(move || {
            let mut stream = BufReader::new(listener.accept().unwrap().0);
            while stream.read_line(&mut String::new()).unwrap() > 2 {}
            write!(stream.get_mut(), "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len())
                .unwrap();
            stream
        });
        let archive = Archive::new(Settings { url, password: Secret::None, ca: None }).unwrap();
        let mut listing = archive.flows(&Query::new(Window { since: now(), until: now() })).await.unwrap();
        assert!(listing.next().await.unwrap_err().to_string().contains("Memory limit"));
        server.join().unwrap();
    }
}
