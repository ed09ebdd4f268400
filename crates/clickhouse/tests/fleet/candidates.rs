//! Records with an end that is not known, and tables from before there were any.

use std::sync::Arc;
use std::time::Duration;

use podwire_export::now;
use podwire_model::{
    Answer, Change, Gap, Identity, Kind, Query, Question, Scope, Timestamp, Verdict, When, Window,
};
use podwire_store::Writer;

use crate::faults::brief;
use crate::made_up::address_of;
use crate::rig::{Engine, Node, status_when};

fn ago(minutes: u64) -> Timestamp {
    now() - Duration::from_secs(60 * minutes)
}

fn started(node: &Node) -> Writer {
    let mut writer = node.writer(ago(30));
    writer.set_addresses(&[address_of("n1")], &[]);
    writer.write(&[], &[], ago(30)).unwrap();
    writer
}

fn plain(id: u64, at: Timestamp) -> Change {
    let mut change = brief(id..id + 1, at).remove(0);
    (change.record.local, change.record.backend) = ("10.244.1.2:47244".parse().unwrap(), None);
    change
}

fn hidden(id: u64, at: Timestamp) -> Change {
    let mut change = plain(id, at);
    (change.record.outside_unknown, change.record.backend_unknown) = (true, true);
    change
}

async fn ask(engine: &Engine, address: &str, peer: &str, at: Timestamp) -> Answer {
    let question = Question { address: address.parse().ok(), peer: peer.parse().ok(), ..Question::default() };
    let when = When::new(at, Duration::from_secs(5));
    engine
        .archive()
        .whois(&question, when, None, &Scope::EVERYTHING)
        .await
        .unwrap()
        .nodes
        .remove("n1")
        .unwrap()
}

fn make_the_first_tables(engine: &Engine) {
    include_str!("format-1.sql").split_terminator(";\n").for_each(|statement| drop(engine.sql(statement)));
}

#[tokio::test]
async fn the_first_tables_are_read_as_they_are_and_an_agent_adds_the_marks() {
    let Some(engine) = Engine::start() else { return };
    make_the_first_tables(&engine);
    let (node, earlier, later) = (Node::new("n1"), ago(20), ago(10));
    let mut writer = started(&node);
    writer.write(&[plain(1, earlier)], &[], ago(15)).unwrap();
    let exporters = node.exporters(&engine, "url", &writer);
    status_when(&exporters, |status| status.records == 1);
    exporters.finish();

    // As the first release left them.
    engine.sql("ALTER TABLE podwire.flows DROP COLUMN outside_unknown, DROP COLUMN backend_unknown");
    let before = ask(&engine, "192.0.2.11:40000", "", earlier).await;
    assert_eq!(before.answer, Verdict::Exact);
    let (archive, window) = (engine.archive(), Window { since: ago(30), until: now() });
    let mut listing = archive.flows(&Query::new(window)).await.unwrap();
    assert_eq!(listing.next().await.unwrap().as_ref(), before.matches.first());

    writer.write(&[hidden(2, later)], &[], ago(5)).unwrap();
    status_when(&node.exporters(&engine, "url", &writer), |status| status.records == 1);
    assert_eq!(ask(&engine, "192.0.2.11:40000", "", earlier).await, before);
    for (address, peer) in [("192.0.2.11:40000", ""), ("192.0.2.11:9", "203.0.113.77"), ("", "203.0.113.77")]
    {
        let answer = ask(&engine, address, peer, later).await;
        assert_eq!((answer.answer, answer.matches), (Verdict::Ambiguous, vec![hidden(2, later).record]));
    }
}

#[tokio::test]
async fn a_proxys_legs_and_what_passes_unseen_are_judged_as_on_the_node() {
    let Some(engine) = Engine::start() else { return };
    let (node, at, unseen) = (Node::new("n1"), ago(20), ago(10));
    let mut writer = started(&node);
    let (mut redirected, mut leg) = (plain(1, at), plain(2, at));
    (redirected.record.outside, redirected.record.backend) = (None, "127.0.0.1:15001".parse().ok());
    let record = &mut leg.record;
    (record.local, record.outside) = ("10.244.9.9:41000".parse().unwrap(), None);
    record.peer = record.owner.clone();
    record.peer.watched = true;
    let gap = Gap { from: unseen, to: unseen, reason: Gap::PASSING_UNSEEN.into() };
    writer.write(&[redirected, leg], &[gap], ago(5)).unwrap();
    status_when(&node.exporters(&engine, "url", &writer), |status| status.records == 2);

    for (address, at, verdict) in [
        ("10.244.1.2:9", at, Verdict::Ambiguous),
        ("10.244.9.9:41000", at, Verdict::Ambiguous),
        ("10.244.9.9:9", at, Verdict::NotRecorded),
        ("192.0.2.11:9", at, Verdict::None),
        ("192.0.2.11:9", unseen, Verdict::NotRecorded),
    ] {
        assert_eq!(ask(&engine, address, "", at).await.answer, verdict, "{address}");
    }
    let survey = engine.archive().survey(Window { since: ago(25), until: ago(8) }).await.unwrap();
    assert_eq!(survey.nodes["n1"].gaps, []);
}

#[tokio::test]
async fn a_flood_past_what_is_judged_hides_no_other_owner() {
    let Some(engine) = Engine::start() else { return };
    let (node, at) = (Node::new("n1"), ago(20));
    let mut writer = started(&node);
    let mut rare = plain(9999, at + Duration::from_secs(4));
    rare.record.owner.identity = Arc::new(Identity::named(Kind::Unit, "rare.service"));
    writer.write(&[brief(0..5100, at), vec![rare.clone()]].concat(), &[], ago(5)).unwrap();
    status_when(&node.exporters(&engine, "url", &writer), |status| status.records == 5101);
    assert_eq!(ask(&engine, "192.0.2.11", "", at).await.matches.last(), Some(&rare.record));
}
