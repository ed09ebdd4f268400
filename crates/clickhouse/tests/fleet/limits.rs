//! A server that takes too long, says too much, or has too many matches.

use std::time::Duration;

use podwire_clickhouse::{Archive, Inserter, Settings};
use podwire_export::{Delivery, HttpUrl, Secret, Sink, now};
use podwire_model::{Filter, Query, Question, Scope, When, Window};
use podwire_store::Writer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::faults::brief;
use crate::rig::{Engine, Node, TTL, status_when};

async fn server() -> (TcpListener, Settings) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = HttpUrl::of_clickhouse(&format!("http://{}", listener.local_addr().unwrap())).unwrap();
    (listener, Settings { url, password: Secret::None, ca: None })
}

async fn request(listener: &TcpListener) -> TcpStream {
    let (mut stream, _) = listener.accept().await.unwrap();
    stream.read_u8().await.unwrap();
    stream
}

/// Takes a request, and moves tokio's clock on without an answer.
async fn keep_silent(listener: &TcpListener, seconds: u64) -> TcpStream {
    let stream = request(listener).await;
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(seconds)).await;
    tokio::time::resume();
    stream
}

#[tokio::test]
async fn a_silent_server_fails_a_delivery_after_a_minute() {
    let ((listener, settings), folder) = (server().await, tempfile::tempdir().unwrap());
    let (mut inserter, delivery) =
        (Inserter::new(settings, TTL, "n1", folder.path()).unwrap(), Delivery::default());
    let (sent, _stream) = tokio::join!(inserter.send(&delivery), keep_silent(&listener, 61));
    let problem = sent.unwrap_err().problem;
    assert!(problem.contains("was silent for 60s"), "{problem}");
}

#[tokio::test]
async fn a_silent_server_fails_a_query_after_ten_minutes() {
    let (listener, settings) = server().await;
    let (archive, filter) = (Archive::new(settings).unwrap(), Filter::default());
    let query = Query { filter, ..Query::new(Window { since: now(), until: now() }) };
    let asked = archive.flows(&query);
    let (listing, _stream) = tokio::join!(asked, keep_silent(&listener, 601));
    let problem = listing.err().unwrap().problem;
    assert!(problem.contains("was silent for 600s"), "{problem}");
}

#[tokio::test]
async fn a_line_past_the_limit_is_an_error_that_names_it() {
    let (listener, settings) = server().await;
    tokio::spawn(async move {
        let mut stream = request(&listener).await;
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        // The client leaves before the end. Until then, a close with its request unread would be a reset.
        let _ = stream.write_all(&vec![b'x'; 5 << 20]).await;
        let _ = stream.read_to_end(&mut Vec::new()).await;
    });
    let (archive, filter) = (Archive::new(settings).unwrap(), Filter::default());
    let mut listing =
        archive.flows(&Query { filter, ..Query::new(Window { since: now(), until: now() }) }).await.unwrap();
    let problem = listing.next().await.unwrap_err().problem;
    assert!(problem.ends_with("a line longer than 4 MiB"), "{problem}");
}

#[test]
fn matches_past_those_that_are_judged_are_a_gap() {
    let Some(engine) = Engine::start() else { return };
    let (node, at) = (Node::new("n1"), now());
    let mut writer = node.writer(at);
    writer.write(&brief(0..5001, at), &[], now()).unwrap();
    let exporters = node.exporters(&engine, "only", &writer);
    status_when(&exporters, |status| status.records == 5001);
    exporters.finish();

    let question = Question { address: "192.0.2.11:40000".parse().ok(), ..Question::default() };
    let when = When::new(at, When::DEFAULT_WITHIN);
    let asked =
        async { engine.archive().whois(&question, when, None, &Scope::EVERYTHING).await.unwrap().gaps };
    let gaps = tokio::runtime::Runtime::new().unwrap().block_on(asked);
    assert!(gaps.iter().any(|gap| gap.reason.starts_with("too many connections match")), "{gaps:?}");
}

#[test]
fn a_row_past_the_largest_batch_follows_in_another() {
    let Some(engine) = Engine::start() else { return };
    let (node, at) = (Node::new("n1"), now());
    let mut writer = node.writer(at);
    let send_up_to = |rows: u64, writer: &Writer| {
        let exporters = node.exporters(&engine, "only", writer);
        status_when(&exporters, |status| status.records == rows);
        exporters.finish();
    };
    // The first batch makes the table, whose parts then show each insert.
    writer.write(&brief(0..1, at), &[], now()).unwrap();
    send_up_to(1, &writer);
    engine.sql("SYSTEM STOP MERGES podwire.flows");
    writer.write(&brief(1..32_770, at), &[], now()).unwrap();
    send_up_to(32_769, &writer);
    let parts = "SELECT max(rows), sum(rows) FROM system.parts WHERE active AND table = 'flows'";
    assert_eq!(engine.sql(parts), "32768\t32770");
}
