//! Exports that go on after a silence or a change of URL.

use std::sync::atomic::AtomicBool;
use std::time::Duration;

use podwire_clickhouse::Inserter;
use podwire_export::{Delivery, Sink, now};
use podwire_model::{Counts, Query, Question, Scope, Timestamp, Verdict, When, Window};
use podwire_store::{Start, Tail, Writer};

use crate::faults::{TOTALS, brief};
use crate::made_up::address_of;
use crate::rig::{Engine, Node};

pub(crate) fn minutes(count: u64) -> Duration {
    Duration::from_secs(60 * count)
}

pub(crate) fn started(node: &Node, at: Timestamp) -> (Writer, Tail) {
    let mut writer = node.writer(at);
    writer.set_addresses(&[address_of("n1")], &[]);
    writer.write(&[], &[], at).unwrap();
    let tail = writer.tail(Start::Oldest).unwrap();
    (writer, tail)
}

/// Says whether it has caught up.
pub(crate) async fn send(inserter: &mut Inserter, tail: &mut Tail, rows: usize) -> bool {
    let (after, portion) = (tail.place(), tail.read(rows, None).unwrap());
    let delivery = Delivery { portion, after, read_at: now(), ..Delivery::default() };
    inserter.send(&delivery).await.unwrap();
    let rewound = inserter.take_rewind().map(|(seq, time)| tail.rewind(seq, time));
    rewound.is_none() && delivery.portion.complete_until.is_some()
}

pub(crate) async fn catch_up(inserter: &mut Inserter, tail: &mut Tail) {
    while !send(inserter, tail, 100).await {}
}

pub(crate) async fn verdict(engine: &Engine, node: &Node, at: Timestamp) -> Verdict {
    let question = Question { address: "192.0.2.11:40000".parse().ok(), ..Question::default() };
    let when = When::new(at, Duration::from_secs(5));
    engine.archive().whois(&question, when, Some(node.name), &Scope::EVERYTHING).await.unwrap().nodes
        [node.name]
        .answer
}

#[tokio::test]
async fn what_left_the_history_before_a_new_cursor_began_is_a_gap() {
    let Some(engine) = Engine::start() else { return };
    let (node, began) = (Node::new("n1"), now() - minutes(300));
    let (mut writer, mut tail) = started(&node, began);
    writer.write(&brief(0..1, began), &[], began + minutes(1)).unwrap();
    catch_up(&mut node.inserter(&engine), &mut tail).await;
    drop((writer, tail));

    let mut writer = node.forgetful_writer(began + minutes(1));
    writer.write(&brief(1..2, began + minutes(5)), &[], began + minutes(5)).unwrap();
    (1..=5).for_each(|hour| writer.write(&[], &[], began + minutes(60 * hour)).unwrap());
    catch_up(&mut node.inserter(&engine), &mut writer.tail(Start::Oldest).unwrap()).await;
    assert_eq!(verdict(&engine, &node, began + minutes(5)).await, Verdict::NotRecorded);
}

#[tokio::test]
async fn heartbeats_do_not_outlive_an_end_that_is_found_after_them() {
    let Some(engine) = Engine::start() else { return };
    let began = now() - minutes(300);
    for (node, restarts) in [(Node::new("n1"), false), (Node::new("n2"), true)] {
        let ((mut writer, mut tail), mut inserter) = (started(&node, began), node.inserter(&engine));
        let (last_packet, heartbeat) = (began + minutes(1), began + minutes(200));
        let mut changes = brief(0..1, last_packet);
        changes[0].record.end = None;
        writer.write(&changes, &[], began + minutes(3)).unwrap();
        let portion = tail.read(100, None).unwrap();
        let idle = tail.idle(heartbeat - minutes(25), heartbeat).unwrap();
        assert_eq!(idle.len(), 1);
        inserter.send(&Delivery { portion, idle: Some(idle), ..Delivery::default() }).await.unwrap();

        changes[0].record.end = Some(last_packet);
        changes[0].record.counts = Some(Counts::default());
        writer.write(&changes, &[], began + minutes(290)).unwrap();
        if restarts {
            inserter = node.inserter(&engine);
        }
        catch_up(&mut inserter, &mut tail).await;
        for (minute, expected) in [(1, Verdict::Exact), (30, Verdict::None), (230, Verdict::None)] {
            assert_eq!(
                verdict(&engine, &node, began + minutes(minute)).await,
                expected,
                "{minute} {restarts}"
            );
        }
    }
}

#[tokio::test]
async fn reading_again_does_not_set_back_how_far_clickhouse_has_got() {
    let Some(engine) = Engine::start() else { return };
    let (node, began) = (Node::new("n1"), now() - minutes(5));
    let (mut writer, mut tail) = started(&node, began);
    writer.write(&brief(0..5, began), &[], now()).unwrap();
    catch_up(&mut node.inserter(&engine), &mut tail).await;
    let reached = || engine.sql("SELECT argMax(seq, written) FROM podwire.coverage WHERE kind = 'covered'");
    assert_eq!(reached(), tail.place().to_string());
    send(&mut node.inserter(&engine), &mut writer.tail(Start::Oldest).unwrap(), 2).await;
    assert_eq!(reached(), tail.place().to_string());
}

/// A history of one connection, with 100 bytes in each of three minutes. It begins ten minutes into an hour.
pub(crate) fn three_minutes(node: &Node) -> (Writer, Tail, Timestamp) {
    let began = Timestamp::from_millis((now().millis() / 3_600_000 - 30) * 3_600_000) + minutes(10);
    let (mut writer, tail) = started(node, began);
    for minute in 0..3 {
        let (mut changes, at) = (brief(0..1, began), began + minutes(minute));
        (changes[0].last_seen, changes[0].record.end) = (at, (minute == 2).then_some(at));
        writer.write(&changes, &[], at).unwrap();
    }
    (writer, tail, began)
}

pub(crate) fn compact(writer: &mut Writer, began: Timestamp) {
    (1..30).for_each(|hour| writer.write(&[], &[], began + minutes(60 * hour)).unwrap());
    let mut compactor = writer.compactor();
    while compactor.step(&AtomicBool::new(false)).unwrap() {}
}

#[tokio::test]
async fn a_window_that_cuts_compacted_rows_widens_as_on_their_node() {
    let Some(engine) = Engine::start() else { return };
    let node = Node::new("n1");
    let (mut writer, _, began) = three_minutes(&node);
    compact(&mut writer, began);
    send(&mut node.inserter(&engine), &mut writer.tail(Start::Oldest).unwrap(), 100).await;
    for (since, until) in [(began - minutes(1), began + minutes(1)), (began + minutes(1), began + minutes(5))]
    {
        let (asked, widened) = (Window { since, until }, node.reader.align(Window { since, until }).unwrap());
        assert_ne!(widened, asked);
        assert_eq!(engine.archive().survey(asked).await.unwrap().window, widened);
    }
}

#[tokio::test]
async fn a_row_that_was_merged_with_delivered_ones_adds_only_the_rest() {
    let Some(engine) = Engine::start() else { return };
    let node = Node::new("n1");
    let (mut writer, mut tail, began) = three_minutes(&node);
    send(&mut node.inserter(&engine), &mut tail, 1).await;
    drop(tail);
    compact(&mut writer, began);
    send(&mut node.inserter(&engine), &mut writer.tail(Start::Oldest).unwrap(), 100).await;
    assert_eq!(engine.sql(TOTALS), "2\t300\t1");
    assert_eq!(engine.sql("SELECT sum(tx_bytes) FROM podwire.flows"), "300");
}

#[tokio::test]
async fn a_node_that_is_behind_does_not_hide_what_hourly_has_lost() {
    let Some(engine) = Engine::start() else { return };
    let began = now() - minutes(600);
    let export = async |name, minute| {
        let node = Node::new(name);
        let (mut writer, mut tail) = started(&node, began);
        writer.write(&brief(0..1, began + minutes(minute)), &[], now()).unwrap();
        catch_up(&mut node.inserter(&engine), &mut tail).await;
    };
    export("n1", 300).await;
    engine.sql("TRUNCATE TABLE podwire.hourly");
    export("n2", 1).await;
    let (window, by) = (Window { since: began + minutes(120), until: now() }, "locality".parse().unwrap());
    let bill = engine.archive().totals(&Query { group_by: Some(by), ..Query::new(window) }).await.unwrap().0;
    assert_eq!(bill.finish().map(|total| total.sum.bytes).sum::<u64>(), 100);
}

#[tokio::test]
async fn an_insert_waits_for_an_attempt_that_is_still_running() {
    let Some(engine) = Engine::set_up() else { return };
    engine.forget_tokens();
    let node = Node::new("n1");
    let ((mut writer, mut tail), mut inserter) = (started(&node, now()), node.inserter(&engine));
    writer.write(&brief(0..5, now()), &[], now()).unwrap();
    let delivery =
        Delivery { portion: tail.read(100, None).unwrap(), is_repeat: true, ..Delivery::default() };
    engine.post("/stall", "");
    inserter.send(&delivery).await.unwrap_err();
    assert!(inserter.send(&delivery).await.unwrap_err().fix.contains("still running"));
    engine.post("/resume", "");
    inserter.send(&delivery).await.unwrap();
    assert_eq!(engine.sql(TOTALS), "5\t500\t5");
}
