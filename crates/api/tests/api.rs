//! The server and its client on a real socket, with a backend that can fail and never run dry.
#![cfg(test)]

use std::fs;
use std::ops::ControlFlow;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use podwire_api::{Backend, Batch, Client, ClientError, Error, Event, Events, Failure, Missed, Server};
use podwire_model::{
    Answer, Filter, FlowId, Gap, Holder, Interval, Query, Question, Record, Scope, Status, Timestamp, Totals,
    Window,
};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{broadcast, oneshot};
use tokio::task::JoinHandle;

const ENDLESS: u64 = u64::MAX;

struct Fake {
    records: u64,
    fails: bool,
    given: AtomicU64,
    begun: AtomicU64,
    finished: AtomicU64,
    batches: broadcast::Receiver<Arc<Batch>>,
}

/// A history with so many records is damaged.
const DAMAGED: u64 = 13;

fn record(id: u64) -> Record {
    serde_json::from_value(json!({
        "id": FlowId(id), "start": Timestamp::MIN, "node": "n1", "proto": "tcp", "direction": "out",
        "outcome": "established", "owner": {"kind": "pod", "namespace": "shop", "name": "cart"},
        "local": "10.244.1.2:47244", "remote": format!("192.0.2.1:{}", 80 + id % 2), "peer": {"kind": "external"},
        "tx_bytes": 1, "rx_bytes": 2, "tx_packets": 1, "rx_packets": 1
    }))
    .unwrap()
}

impl Backend for Fake {
    async fn status(&self) -> Result<Status, Failure> {
        Err(Failure::new("no status today"))
    }

    async fn whois(&self, question: Question, _: Scope) -> Result<Answer, Failure> {
        Ok(Answer::judge(
            &question,
            (0..2).map(record).filter(|each| question.matches(each)).collect(),
            vec![],
            Holder::Workload,
        ))
    }

    async fn token(&self, token: String, _: Scope) -> Result<Answer, Failure> {
        Err(Failure::new(format!("no such token as {token}")))
    }

    fn coverage(&self, window: Window) -> Result<(Window, Vec<Gap>), Failure> {
        // Each search finds the damage to reach further.
        let to = window.since + Duration::from_secs(self.finished.load(SeqCst));
        let damage = Gap { from: window.since, to, reason: Gap::DAMAGED.to_owned() };
        Ok((window, Vec::from_iter(Some(damage).filter(|_| self.records == DAMAGED))))
    }

    fn flows(
        &self,
        query: &Query,
        each: &mut dyn FnMut(Option<&Record>) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        self.begun.fetch_add(1, SeqCst);
        let _ = (0..self.records)
            .try_for_each(|_| each(query.select(&record(self.given.fetch_add(1, SeqCst))).as_deref()));
        self.finished.fetch_add(1, SeqCst);
        if self.fails { Err(Failure::new("disk on fire")) } else { Ok(()) }
    }

    fn totals(
        &self,
        query: &Query,
        keep_going: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<Totals, Failure> {
        let mut totals = Totals::new(query);
        self.flows(query, &mut |record| {
            record.into_iter().for_each(|record| totals.add_record(query, record));
            keep_going()
        })?;
        Ok(totals)
    }

    fn follow(&self) -> broadcast::Receiver<Arc<Batch>> {
        self.batches.resubscribe()
    }
}

struct Agent {
    fake: Arc<Fake>,
    client: Client,
    socket: PathBuf,
    batches: broadcast::Sender<Arc<Batch>>,
    stop: oneshot::Sender<()>,
    serving: JoinHandle<()>,
    _folder: tempfile::TempDir,
}

fn agent(records: u64, fails: bool) -> Agent {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("run/agent.sock");
    let ((batches, receiver), (stop, stopped)) = (broadcast::channel(2), oneshot::channel());
    let fake = Arc::new(Fake {
        records,
        fails,
        given: 0.into(),
        begun: 0.into(),
        finished: 0.into(),
        batches: receiver,
    });
    let serving = tokio::spawn(Server::bind(&socket).unwrap().serve(fake.clone(), stopped));
    Agent { fake, client: Client::new(&socket), socket, batches, stop, serving, _folder: folder }
}

fn query(conditions: &[&str], group_by: Option<&str>) -> Query {
    Query {
        filter: conditions.iter().map(|each| each.parse().unwrap()).collect::<Vec<_>>().into(),
        group_by: group_by.map(|by| by.parse().unwrap()),
        ..Query::default()
    }
}

async fn drain(mut events: Events) -> Result<Vec<Event>, ClientError> {
    let mut all = Vec::new();
    while let Some(event) = events.next().await? {
        all.extend(Some(event).filter(|event| !matches!(event, Event::Alive {} | Event::Coverage(_))));
    }
    Ok(all)
}

async fn until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), wait).await.unwrap();
}

/// Everything that the server sends before it closes the connection.
async fn raw(socket: &Path, request: &str) -> String {
    let (mut stream, mut response) = (UnixStream::connect(socket).await.unwrap(), Vec::new());
    // The server may close before it has read everything.
    let _ = stream.write_all(request.as_bytes()).await;
    let _ = stream.read_to_end(&mut response).await;
    String::from_utf8(response).unwrap()
}

#[tokio::test]
async fn the_server_filters_and_groups() {
    let agent = agent(1001, false);
    let odd = query(&["not-to-port=80", "label=a notin (b, c)"], None);
    let records = drain(agent.client.flows(&odd).await.unwrap()).await.unwrap();
    assert_eq!(records, (1..1001).step_by(2).map(record).map(Event::Record).collect::<Vec<_>>());
    let totals = drain(agent.client.flows(&query(&[], Some("pod"))).await.unwrap()).await.unwrap();
    let [Event::Total(total)] = &totals[..] else { panic!("{totals:?}") };
    assert_eq!((total.sum.bytes, total.sum.connections), (3003, 1001));
}

#[tokio::test]
async fn damage_that_a_search_finds_to_reach_further_is_told_again() {
    let (agent, query) = (agent(DAMAGED, false), query(&[], None));
    let events = drain(agent.client.flows(&query).await.unwrap()).await.unwrap();
    let further = query.window.since + Duration::from_secs(1);
    assert!(matches!(events.last(), Some(Event::Gap(gap)) if gap.to == further), "{events:?}");
}

#[tokio::test]
async fn whois_passes_the_whole_question() {
    let question =
        Question { peer: "192.0.2.1:81".parse().ok(), proto: "tcp".parse().ok(), ..Question::default() };
    assert_eq!(agent(0, false).client.whois(question).await.unwrap().matches, [record(1)]);
}

#[tokio::test]
async fn a_failure_reaches_the_client_even_after_records() {
    let agent = agent(1000, true);
    let error = drain(agent.client.flows(&query(&[], None)).await.unwrap()).await.unwrap_err();
    assert!(error.to_string().ends_with("disk on fire"), "{error}");
    assert!(agent.client.status().await.unwrap_err().to_string().ends_with("no status today"));
}

#[tokio::test]
async fn a_query_stops_when_its_client_leaves_even_if_it_sends_nothing() {
    for query in [query(&[], None), query(&["port=1"], None), query(&[], Some("pod"))] {
        let agent = agent(ENDLESS, false);
        let events = agent.client.flows(&query).await.unwrap();
        until(|| agent.fake.given.load(SeqCst) > 0).await;
        drop(events);
        until(|| agent.fake.finished.load(SeqCst) == 1).await;
    }
}

#[tokio::test]
async fn idle_readers_hold_back_their_queries_and_leave_room_for_whois() {
    let (agent, query, mut readers) = (agent(ENDLESS, false), query(&[], None), Vec::new());
    let refusal = loop {
        match agent.client.flows(&query).await {
            Ok(events) => readers.push(events),
            Err(error) => break error.to_string(),
        }
    };
    assert!(readers.len() == 8 && refusal.contains("8 queries"), "{refusal}");
    assert!(agent.fake.given.load(SeqCst) < 8 * 5000);
    agent.client.whois(Question { address: "10.0.0.1".parse().ok(), ..Question::default() }).await.unwrap();
}

#[tokio::test]
async fn a_follower_that_leaves_gives_up_its_turn() {
    let (agent, filter, mut followers) = (agent(0, false), Filter::default(), Vec::new());
    while let Ok(events) = agent.client.follow(&filter).await {
        followers.push(events);
    }
    assert_eq!(followers.len(), 32);
    followers.pop();
    agent.client.follow(&filter).await.unwrap();
}

#[tokio::test]
async fn a_query_cut_short_by_shutdown_is_an_error() {
    let agent = agent(ENDLESS, false);
    let events = agent.client.flows(&query(&[], None)).await.unwrap();
    agent.stop.send(()).unwrap();
    agent.serving.await.unwrap();
    assert!(matches!(drain(events).await, Err(ClientError::CutShort(_))));
    assert!(matches!(agent.client.status().await, Err(ClientError::NoAgent(_))));
}

#[tokio::test]
async fn a_follower_hears_what_it_missed_and_gets_the_last_batches() {
    let agent = agent(0, false);
    let interval =
        |seq| Interval { seq, from: Timestamp::MIN, to: Timestamp::MAX, is_final: true, record: record(seq) };
    let batch = |seq| Arc::new(Batch { intervals: vec![interval(seq), interval(seq + 1)], gaps: vec![] });
    let mut events = agent.client.follow(&query(&["port=80"], None).filter).await.unwrap();
    assert_eq!(events.next().await.unwrap(), Some(Event::Alive {}));
    agent.batches.send(batch(0)).unwrap();
    assert_eq!(events.next().await.unwrap(), Some(Event::Interval(interval(0))));
    agent.stop.send(()).unwrap();
    until(|| !agent.socket.exists()).await;
    // The runtime has one thread, so the server sees none of these until all are sent.
    for seq in [2, 4, 6, 8, 10] {
        agent.batches.send(batch(seq)).unwrap();
    }
    drop(agent.batches);
    let missed = Event::Missed(Missed { batches: 3, intervals: Some(6) });
    assert_eq!(
        drain(events).await.unwrap(),
        [missed, Event::Interval(interval(8)), Event::Interval(interval(10))]
    );
}

#[tokio::test]
async fn bad_requests_are_refused_by_name() {
    let agent = agent(0, false);
    let huge = format!("GET /v1/status?{}", "x".repeat(200_000));
    for (line, status, reason) in [
        ("GET /v1/flows?colour=red", 400, "colour"),
        ("GET /v1/flows?port=http", 400, "a port"),
        ("GET /v1/flows?since=9000-01-01T00:00:00Z", 400, "earlier than until"),
        ("GET /v1/follow?group-by=pod", 400, "group-by"),
        ("GET /v1/whois", 400, "give address"),
        ("GET /v1/whois?peer=::1&peer=::2", 400, "its only value"),
        ("GET /", 404, "/v1/status"),
        ("POST /v1/status", 405, "allow: GET"),
        (&huge, 431, ""),
    ] {
        let response = raw(&agent.socket, &format!("{line} HTTP/1.1\r\nconnection: close\r\n\r\n")).await;
        assert!(
            response.starts_with(&format!("HTTP/1.1 {status}")) && response.contains(reason),
            "{response}"
        );
    }
}

#[tokio::test]
async fn a_request_that_never_ends_is_dropped() {
    assert!(!raw(&agent(0, false).socket, "GET /v1/status HTTP/1.1\r\n").await.contains("no status today"));
}

#[tokio::test]
async fn a_silent_agent_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("agent.sock");
    let _never_accepts = Server::bind(&socket).unwrap();
    let client = Client::new(&socket).with_patience(Duration::from_millis(50));
    assert!(matches!(client.follow(&Filter::default()).await, Err(ClientError::Silent(_))));
}

#[test]
fn only_a_stale_socket_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("agent.sock");
    drop(UnixListener::bind(&path).unwrap());
    let server = Server::bind(&path).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o7777, 0o600);
    assert!(matches!(Server::bind(&path), Err(Error::InUse(_))));
    fs::remove_file(&path).unwrap();
    fs::write(&path, "precious").unwrap();
    assert!(matches!(Server::bind(&path), Err(Error::NotASocket(_))));
    drop(server);
    assert_eq!(fs::read_to_string(&path).unwrap(), "precious");
    assert!(matches!(Server::bind(folder.path().join("x".repeat(120))), Err(Error::TooLong(_))));
}

#[tokio::test]
async fn a_connection_too_many_waits_until_another_ends() {
    let (agent, mut held) = (agent(0, false), Vec::new());
    for _ in 0..128 {
        held.push(UnixStream::connect(&agent.socket).await.unwrap());
    }
    let hasty = agent.client.clone().with_patience(Duration::from_millis(200));
    assert!(matches!(hasty.status().await, Err(ClientError::Silent(_))));
    held.pop();
    assert!(agent.client.status().await.unwrap_err().to_string().ends_with("no status today"));
}

#[tokio::test]
async fn a_line_past_the_limit_is_an_error() {
    let client = Client::through("endless", || {
        let (ours, mut theirs) = UnixStream::pair()?;
        tokio::spawn(async move {
            assert!(theirs.read(&mut [0; 1024]).await.unwrap() > 0);
            theirs.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            // The client leaves before the end.
            let _ = theirs.write_all(&vec![b'x'; 36 << 20]).await;
        });
        Ok(ours)
    });
    let error = client.status().await.unwrap_err().to_string();
    assert!(error.contains("a line is longer than 32768 KiB"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_silent_agent_gets_10_s_and_a_silent_hub_30() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("agent.sock");
    let _never_accepts = Server::bind(&socket).unwrap();
    let agent = Client::new(&socket);
    let hub = Client::through("hub", move || {
        let stream = std::os::unix::net::UnixStream::connect(&socket)?;
        stream.set_nonblocking(true)?;
        UnixStream::from_std(stream)
    });
    for (client, seconds) in [(agent, 10), (hub, 30)] {
        let began = tokio::time::Instant::now();
        assert!(matches!(client.status().await, Err(ClientError::Silent(_))));
        assert_eq!(began.elapsed().as_secs(), seconds);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_third_total_waits_until_one_of_two_ends() {
    let agent = agent(ENDLESS, false);
    let mut totals = Vec::new();
    for running in [1, 2, 2] {
        let mut events = agent.client.flows(&query(&[], Some("pod"))).await.unwrap();
        assert!(matches!(events.next().await.unwrap(), Some(Event::Coverage(_))));
        until(|| agent.fake.begun.load(SeqCst) == running).await;
        totals.push(events);
    }
    // A listing gets its turn on a core beside them.
    let one = Query { limit: Some(1), ..query(&[], None) };
    assert_eq!(drain(agent.client.flows(&one).await.unwrap()).await.unwrap().len(), 1);
    assert_eq!(agent.fake.begun.load(SeqCst), 3);
    drop(totals.remove(0));
    until(|| agent.fake.begun.load(SeqCst) == 4).await;
}
