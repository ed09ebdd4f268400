//! A ClickHouse that loses rows which the node still has.

use podwire_export::{Delivery, Sink, now};
use podwire_model::{Health, Query, Verdict, Window};
use podwire_store::Start;

use crate::faults::{TOTALS, brief};
use crate::resumed::{catch_up, compact, minutes, send, started, three_minutes, verdict};
use crate::rig::{Engine, Node, status_when};

const TABLES: [&str; 3] = ["flows", "hourly", "coverage"];

fn back_up(engine: &Engine) {
    for table in TABLES {
        engine.sql(&format!("CREATE OR REPLACE TABLE old_{table} ENGINE = Memory AS FROM podwire.{table}"));
    }
}

/// Unlike `TRUNCATE`, this leaves the server its memory of tokens.
fn restore(engine: &Engine, tables: &[&str]) {
    for table in tables {
        engine.sql(&format!("ALTER TABLE podwire.{table} DELETE WHERE true SETTINGS mutations_sync = 1"));
        engine.sql(&format!("INSERT INTO podwire.{table} SELECT * FROM old_{table}"));
    }
}

#[tokio::test]
async fn whichever_tables_are_set_back_get_their_rows_again_with_no_request_failing() {
    let Some(engine) = Engine::set_up() else { return };
    let (node, began) = (Node::new("n1"), now() - minutes(50));
    let ((mut writer, mut tail), mut inserter) = (started(&node, began), node.inserter(&engine));
    let mut rows = 0;
    for (round, lost) in
        (0..).zip([&TABLES[..], &["flows"], &["hourly"], &["coverage"], &["flows", "coverage"]])
    {
        let at = began + minutes(5 * round + 1);
        back_up(&engine);
        for nth in 0..2 {
            writer.write(&brief(rows..rows + 1, at + minutes(nth)), &[], at + minutes(nth + 2)).unwrap();
            rows += 1;
            if nth == 1 {
                restore(&engine, lost);
            }
            // Some losses are found by the next run.
            if nth == 1 && round % 2 == 1 {
                inserter = node.inserter(&engine);
            }
            catch_up(&mut inserter, &mut tail).await;
        }
        assert_eq!(engine.sql(TOTALS), format!("{rows}\t{}\t{rows}", 100 * rows), "{lost:?}");
    }
    assert_eq!(verdict(&engine, &node, began + minutes(1)).await, Verdict::Exact);
    assert_eq!(verdict(&engine, &node, began + minutes(4)).await, Verdict::None);
}

#[test]
fn a_database_that_was_dropped_is_made_and_filled_again() {
    let Some(engine) = Engine::start() else { return };
    let node = Node::new("n1");
    let mut writer = node.writer(now());
    writer.write(&brief(0..1, now()), &[], now()).unwrap();
    let exporters = node.exporters(&engine, "url", &writer);
    status_when(&exporters, |status| status.records == 1);
    engine.sql("DROP DATABASE podwire SYNC");
    writer.write(&brief(1..2, now()), &[], now()).unwrap();
    status_when(&exporters, |status| status.records >= 2 && status.health != Health::Unavailable);
    assert_eq!(engine.sql(TOTALS), "2\t200\t2");
    assert_eq!(engine.sql("SELECT count() FROM podwire.coverage WHERE kind = 'gap'"), "0");
}

#[tokio::test]
async fn lost_rows_are_a_gap_until_they_are_back_also_across_a_restart() {
    let Some(engine) = Engine::set_up() else { return };
    let (node, began) = (Node::new("n1"), now() - minutes(50));
    let (mut writer, mut tail) = started(&node, began);
    for id in 0..3 {
        let at = began + minutes(10 * id + 5);
        writer.write(&brief(id..id + 1, at), &[], at + minutes(2)).unwrap();
    }
    catch_up(&mut node.inserter(&engine), &mut tail).await;
    engine.sql("TRUNCATE TABLE podwire.flows");
    let mut inserter = node.inserter(&engine);
    for _ in ["to find the loss", "for the first row"] {
        send(&mut inserter, &mut tail, 1).await;
    }
    assert_eq!(verdict(&engine, &node, began + minutes(15)).await, Verdict::NotRecorded);
    catch_up(&mut node.inserter(&engine), &mut tail).await;
    assert_eq!(verdict(&engine, &node, began + minutes(15)).await, Verdict::Exact);
    assert_eq!(engine.sql(TOTALS), "3\t300\t3");
}

#[tokio::test]
async fn what_the_node_has_lost_too_is_a_gap() {
    let Some(engine) = Engine::set_up() else { return };
    let (node, began) = (Node::new("n1"), now() - minutes(300));
    let (mut writer, mut tail) = started(&node, began);
    for id in 0..2 {
        back_up(&engine);
        let at = began + minutes(10 * id + 5);
        writer.write(&brief(id..id + 1, at), &[], at + minutes(2)).unwrap();
        catch_up(&mut node.inserter(&engine), &mut tail).await;
    }
    drop((writer, tail));
    let mut writer = node.forgetful_writer(began + minutes(17));
    (1..=5).for_each(|hour| writer.write(&[], &[], began + minutes(60 * hour)).unwrap());
    let mut tail = writer.tail(Start::Now).unwrap();
    restore(&engine, &TABLES);
    catch_up(&mut node.inserter(&engine), &mut tail).await;
    assert_eq!(verdict(&engine, &node, began + minutes(1)).await, Verdict::None);
    assert_eq!(verdict(&engine, &node, began + minutes(15)).await, Verdict::NotRecorded);
}

#[tokio::test]
async fn rows_that_were_compacted_since_add_only_what_each_table_lacks() {
    let Some(engine) = Engine::set_up() else { return };
    for (name, lost) in [("n1", &TABLES[..]), ("n2", &["hourly", "coverage"]), ("n3", &["coverage"])] {
        let node = Node::new(name);
        let (mut writer, mut tail, began) = three_minutes(&node);
        let mut inserter = node.inserter(&engine);
        send(&mut inserter, &mut tail, 1).await;
        back_up(&engine);
        catch_up(&mut inserter, &mut tail).await;
        drop(tail);
        compact(&mut writer, began);
        restore(&engine, lost);
        catch_up(&mut inserter, &mut writer.tail(Start::Now).unwrap()).await;
        let sums = format!(
            "SELECT (SELECT sum(tx_bytes) FROM podwire.flows WHERE node = '{name}'), sum(bytes), sum(connections)
             FROM podwire.hourly WHERE node = '{name}'"
        );
        assert_eq!(engine.sql(&sums), "300\t300\t1", "{lost:?}");
    }
}

#[tokio::test]
async fn a_table_that_never_shows_its_rows_is_not_sent_them_without_end() {
    let Some(engine) = Engine::set_up() else { return };
    engine.forget_tokens();
    for table in TABLES {
        let node = Node::new(table);
        let ((mut writer, mut tail), mut inserter) = (started(&node, now()), node.inserter(&engine));
        writer.write(&brief(0..1, now()), &[], now()).unwrap();
        catch_up(&mut inserter, &mut tail).await;
        writer.write(&brief(1..2, now()), &[], now()).unwrap();
        engine.post(&format!("/pretend?hidden={table}"), "");
        assert!(!send(&mut inserter, &mut tail, 100).await);
        let delivery =
            Delivery { after: tail.place(), portion: tail.read(100, None).unwrap(), ..Delivery::default() };
        for is_first in [true, false, false] {
            engine.post("/heard", "");
            let problem = inserter.send(&delivery).await.unwrap_err().problem;
            assert!(problem.contains("does not show the rows"), "{problem}");
            assert_eq!(engine.post("/heard", "").contains("INSERT"), is_first, "{table}");
        }
        engine.post("/pretend", "");
        inserter.send(&delivery).await.unwrap();
    }
}

#[tokio::test]
async fn a_resend_keeps_its_tokens_across_a_restart() {
    let Some(engine) = Engine::set_up() else { return };
    let node = Node::new("n1");
    let (mut writer, mut tail) = started(&node, now());
    writer.write(&brief(0..1, now()), &[], now()).unwrap();
    catch_up(&mut node.inserter(&engine), &mut tail).await;
    engine.post("/pretend?hidden=flows", "");
    for _ in 0..2 {
        let mut inserter = node.inserter(&engine);
        send(&mut inserter, &mut tail, 100).await;
        let delivery = Delivery { portion: tail.read(100, None).unwrap(), ..Delivery::default() };
        inserter.send(&delivery).await.unwrap_err();
        assert_eq!(engine.sql("SELECT count() FROM podwire.flows"), "2");
    }
}

#[tokio::test]
async fn a_loss_during_a_backfill_is_found_by_queries_that_have_bounds() {
    let Some(engine) = Engine::set_up() else { return };
    let (node, began) = (Node::new("n1"), now() - minutes(3 * 24 * 60));
    let ((mut writer, mut tail), mut inserter) = (started(&node, began), node.inserter(&engine));
    writer.write(&brief(0..3, began), &[], began + minutes(2)).unwrap();
    send(&mut inserter, &mut tail, 1).await;
    back_up(&engine);
    send(&mut inserter, &mut tail, 1).await;
    restore(&engine, &["flows", "hourly"]);
    catch_up(&mut inserter, &mut tail).await;
    assert_eq!(engine.sql(TOTALS), "3\t300\t3");

    let heard = engine.post("/heard", "");
    for query in heard.lines().filter(|line| line.contains("FROM")) {
        let bounds = ["'readonly': '2'", "on_client_close': '1'", "'max_execution_time': '50'"];
        assert!(bounds.iter().all(|bound| query.contains(bound)), "{query}");
    }
    assert_eq!(heard.matches("max(last_seen)").count(), 3, "4, 32 and 256 hours back");
}

#[tokio::test]
async fn rows_that_the_tables_own_ttl_takes_are_no_loss() {
    let Some(engine) = Engine::set_up() else { return };
    engine.sql("ALTER TABLE podwire.flows MODIFY TTL toDate(latest) + INTERVAL 2 DAY");
    let (node, began) = (Node::new("n1"), now() - minutes(3 * 24 * 60));
    let ((mut writer, mut tail), mut inserter) = (started(&node, began), node.inserter(&engine));
    writer.write(&brief(0..2, began), &[], began + minutes(2)).unwrap();
    send(&mut inserter, &mut tail, 1).await;
    engine.sql("OPTIMIZE TABLE podwire.flows FINAL");
    assert!(send(&mut inserter, &mut tail, 100).await);
}

#[tokio::test]
async fn a_bill_is_right_after_flows_lost_more_of_a_compacted_slice_than_hourly() {
    let Some(engine) = Engine::set_up() else { return };
    let node = Node::new("n1");
    let (mut writer, mut tail, began) = three_minutes(&node);
    let mut inserter = node.inserter(&engine);
    // It lets a bill read `hourly` from before those minutes.
    let (other, long_before) = (Node::new("n2"), began - minutes(300));
    let (mut others_writer, mut others_tail) = started(&other, long_before);
    let changes =
        [brief(0..1, long_before), brief(1..2, began - minutes(120)), brief(2..3, began + minutes(120))];
    others_writer.write(&changes.concat(), &[], now()).unwrap();
    catch_up(&mut other.inserter(&engine), &mut others_tail).await;

    send(&mut inserter, &mut tail, 1).await;
    back_up(&engine);
    send(&mut inserter, &mut tail, 1).await;
    drop(tail);
    compact(&mut writer, began);
    restore(&engine, &["flows"]);
    catch_up(&mut inserter, &mut writer.tail(Start::Now).unwrap()).await;
    let (window, by) = (Window { since: began - minutes(200), until: now() }, "locality".parse().unwrap());
    let bill = engine.archive().totals(&Query { group_by: Some(by), ..Query::new(window) }).await.unwrap().0;
    assert_eq!(bill.finish().map(|total| total.sum.bytes).sum::<u64>(), 300 + 200);
}
