//! Users with few rights, replicas that are behind, and what a fleet asks of its server.

use std::time::Duration;

use podwire_clickhouse::{Archive, Inserter};
use podwire_export::{Delivery, Sink, now};
use podwire_lab::wait_until;
use podwire_model::{Filter, Health, Query, Verdict, Window};

use crate::faults::{TOTALS, brief};
use crate::resumed::{catch_up, minutes, started, verdict};
use crate::rig::{Engine, Node, status_when};

#[tokio::test]
async fn the_agents_user_can_read_no_record_and_one_that_can_is_noticed() {
    let Some(mut engine) = Engine::set_up() else { return };
    let node = Node::new("n1");
    let mut writer = node.writer(now());
    writer.write(&brief(0..1, now()), &[], now()).unwrap();
    let status = status_when(&node.exporters(&engine, "url", &writer), |status| status.records == 1);
    assert_eq!((status.health, status.failures), (Health::Ok, 0));
    let (archive, filter) = (Archive::new(engine.settings_of("agent")).unwrap(), Filter::default());
    let listing = archive
        .flows(&Query { filter, ..Query::new(Window { since: now() - minutes(1), until: now() }) })
        .await;
    assert!(listing.err().unwrap().problem.contains("Not enough privileges"));

    engine.agents_user = "default";
    let status = status_when(&node.exporters(&engine, "new", &writer), |status| status.records == 1);
    assert_eq!(status.health, Health::Degraded);
    assert!(status.problem.unwrap().contains("can read every node's records"));
}

#[tokio::test]
async fn a_user_that_may_not_add_columns_goes_on_without_the_marks_and_is_told_the_sql() {
    let Some(engine) = Engine::set_up() else { return };
    engine.sql("ALTER TABLE podwire.flows DROP COLUMN outside_unknown, DROP COLUMN backend_unknown");
    let (node, began) = (Node::new("n1"), now() - minutes(300));
    let ((mut writer, mut tail), mut inserter) = (started(&node, began), node.inserter(&engine));
    let mut write_marked = |id, at| {
        let mut changes = brief(id..id + 1, at);
        changes[0].record.outside_unknown = true;
        writer.write(&changes, &[], at + minutes(2)).unwrap();
    };
    write_marked(0, began + minutes(5));
    catch_up(&mut inserter, &mut tail).await;
    assert_eq!(engine.sql(TOTALS), "1\t100\t1");
    assert_eq!(verdict(&engine, &node, began + minutes(6)).await, Verdict::NotRecorded);

    let fix = inserter.warning().unwrap().fix;
    engine.sql(&fix[fix.find("ALTER").unwrap()..]);
    write_marked(1, began + minutes(200));
    catch_up(&mut inserter, &mut tail).await;
    assert_eq!(engine.sql("SELECT id FROM podwire.flows WHERE outside_unknown"), "1");
    assert_eq!(verdict(&engine, &node, began + minutes(199)).await, Verdict::None);
    assert_eq!(inserter.warning(), None);
}

#[tokio::test]
async fn a_replica_that_is_behind_neither_doubles_rows_nor_passes_for_a_loss() {
    let Some(mut engine) = Engine::set_up() else { return };
    engine.forget_tokens();
    for (kind, nodes) in [("Replicated", 1), ("Shared", 2)] {
        engine.post(&format!("/pretend?engine={kind}"), "");
        let node = Node::new(kind);
        let ((mut writer, mut tail), mut inserter) = (started(&node, now()), node.inserter(&engine));
        writer.write(&brief(0..5, now()), &[], now()).unwrap();
        let portion = tail.read(100, None).unwrap();
        let delivery = Delivery { portion, is_repeat: true, ..Delivery::default() };
        engine.post("/lose?replies=2", "");
        for is_taken in [false, false, true] {
            assert_eq!(inserter.send(&delivery).await.is_ok(), is_taken);
        }
        writer.write(&brief(5..10, now()), &[], now()).unwrap();
        catch_up(&mut inserter, &mut tail).await;
        engine.post("/pretend", "");
        assert_eq!(engine.sql(TOTALS), format!("{0}\t{0}00\t{0}", 10 * nodes));
        assert_eq!(
            engine.sql("SELECT count() FROM podwire.coverage WHERE kind IN ('gap', 'resending')"),
            "0"
        );
    }

    engine.agents_user = "default";
    for kind in ["Replicated", "Shared"] {
        engine.sql("ALTER TABLE podwire.flows DROP COLUMN tunnel");
        engine.post(&format!("/pretend?engine={kind}"), "");
        Node::new("n3").inserter(&engine).send(&Delivery::default()).await.unwrap();
        assert_eq!(engine.sql("SELECT count() FROM system.columns WHERE name = 'tunnel'"), "1");
    }
}

#[tokio::test]
async fn a_replica_that_cannot_sync_holds_up_only_a_delivery_that_may_have_landed() {
    let Some(engine) = Engine::set_up() else { return };
    engine.post("/pretend?engine=Replicated&stuck=1", "");
    let node = Node::new("n1");
    let (mut inserter, (mut writer, mut tail)) = (node.inserter(&engine), started(&node, now()));
    for id in 0..2 {
        writer.write(&brief(id..id + 1, now()), &[], now()).unwrap();
        catch_up(&mut inserter, &mut tail).await;
        inserter = node.inserter(&engine);
    }
    writer.write(&brief(2..3, now()), &[], now()).unwrap();
    let mut delivery =
        Delivery { after: tail.place(), portion: tail.read(100, None).unwrap(), ..Delivery::default() };
    // The first attempt fails before it inserts, and the second after.
    engine.post("/pretend?version=1.1", "");
    inserter.send(&delivery).await.unwrap_err();
    engine.post("/pretend?engine=Replicated&stuck=1", "");
    engine.post("/lose?replies=1", "");
    delivery.is_repeat = true;
    inserter.send(&delivery).await.unwrap_err();
    assert_eq!(engine.sql("SELECT count() FROM podwire.flows"), "3");
    assert!(inserter.send(&delivery).await.unwrap_err().fix.contains("SYSTEM DROP REPLICA"));
    assert!(engine.post("/heard", "").contains("{'receive_timeout': '10'} b'SYSTEM SYNC"));
}

#[tokio::test]
async fn a_reader_waits_for_a_replica_to_fetch_and_takes_one_that_does_not_for_a_gap() {
    let Some(engine) = Engine::set_up() else { return };
    let (node, began) = (Node::new("n1"), now() - minutes(50));
    let (mut writer, mut tail) = started(&node, began);
    writer.write(&brief(0..1, began), &[], now()).unwrap();
    catch_up(&mut node.inserter(&engine), &mut tail).await;
    for (polls, expected) in [(1, Verdict::None), (1000, Verdict::NotRecorded)] {
        engine.post(&format!("/pretend?engine=Replicated&fetching={polls}"), "");
        assert_eq!(verdict(&engine, &node, began + minutes(5)).await, expected);
    }
}

#[tokio::test]
async fn inserts_are_gathered_by_the_server_and_have_a_token_only_where_that_is_safe() {
    let Some(engine) = Engine::set_up() else { return };
    engine.sql(
        "ALTER TABLE podwire.flows ADD COLUMN sent String DEFAULT concat(
             getSetting('wait_for_async_insert'), ' ', getSetting('async_insert_busy_timeout_max_ms'), ' ',
             getSetting('async_insert'), ' ', getSetting('insert_deduplication_token') != '')",
    );
    for (name, server, has_token) in
        [("n1", "", 1), ("n2", "version=25.8.1", 0), ("n3", "version=25.8.1&engine=Replicated", 1)]
    {
        engine.post(&format!("/pretend?{server}"), "");
        let node = Node::new(name);
        let ((mut writer, mut tail), mut inserter) = (started(&node, now()), node.inserter(&engine));
        writer.write(&brief(0..1, now()), &[], now()).unwrap();
        catch_up(&mut inserter, &mut tail).await;
        let sent = engine.sql(&format!("SELECT sent FROM podwire.flows WHERE node = '{name}'"));
        assert_eq!(sent, format!("true 1000 true {has_token}"));
        wait_until("its connection to be closed", || !engine.has_clients());
    }
    assert!(5000 * 3 / Inserter::BATCH_TIME.as_secs() <= 500);
}

#[test]
fn a_query_that_nobody_waits_for_is_ended_and_a_user_that_cannot_ask_for_that_is_told() {
    let Some(engine) = Engine::set_up() else { return };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for (user, health) in [("reader", Health::Ok), ("readonly", Health::Degraded)] {
        let status = runtime.block_on(Archive::new(engine.settings_of(user)).unwrap().status());
        assert_eq!(status.health, health, "{status:?}");
    }

    engine.sql("RENAME TABLE podwire.coverage TO podwire.real");
    engine.sql(
        "CREATE VIEW podwire.coverage SQL SECURITY NONE AS SELECT * FROM podwire.real
         UNION ALL SELECT 'compacted', '', 0, 0, now(), '', '', 0, sleepEachRow(0.05) + number FROM numbers(2000)
         WHERE NOT sleepEachRow(0.05) SETTINGS max_block_size = 1",
    );
    let is_running =
        || engine.sql("SELECT count() FROM system.processes WHERE query LIKE 'SELECT countIf%'") == "1";
    let archive = engine.archive();
    let window = Window { since: now() - Duration::from_secs(60), until: now() };
    let asking = runtime.spawn(async move { archive.survey(window).await.unwrap() });
    wait_until("the query to run", is_running);
    asking.abort();
    wait_until("the query to be ended", || !is_running());
}
