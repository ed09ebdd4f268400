//! Agents and a ClickHouse that keep silent, on tokio's clock.

use std::net::IpAddr;
use std::sync::Arc;

use podwire_api::{Client, Event};
use podwire_clickhouse::{Archive, Settings};
use podwire_export::{HttpUrl, Secret};
use podwire_model::{Query, Question, Reach, Scope, When};
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::time::timeout;

use super::*;
use crate::Timing;

use crate::direct::NoCluster;

const HOUR: Duration = Duration::from_secs(3600);

fn hub(archive: Option<Archive>) -> Hub<NoCluster> {
    Hub::new(Arc::new(NoCluster), Timing::default(), archive.map(Arc::new))
}

fn agents(count: usize, client: &Client) -> Vec<Agent> {
    let source = IpAddr::from([192, 0, 2, 1]);
    (0..count).map(|number| Agent::linked(&format!("n{number}"), client.clone(), source)).collect()
}

#[tokio::test(start_paused = true)]
async fn rounds_of_silent_agents_end_after_24_s_in_all() {
    let (began, deadline) = (Instant::now(), deadline());
    for _ in 0..4 {
        let heard = in_time(
            "its agent",
            Duration::from_secs(8),
            deadline,
            std::future::pending::<Result<(), ClientError>>(),
        )
        .await;
        assert_eq!(heard.unwrap_err(), "its agent did not answer in time");
    }
    assert_eq!(began.elapsed().as_secs(), 24);
}

#[tokio::test(start_paused = true)]
async fn an_agent_too_many_is_asked_when_another_has_had_its_time() {
    let (hub, began) = (hub(None), Instant::now());
    let silence = |_: Agent| std::future::pending::<Result<(), ClientError>>();
    let heard = hub.ask_each(agents(1025, &Client::new("never-asked")), deadline(), silence);
    let seconds: Vec<_> = heard.map(|_| began.elapsed().as_secs()).collect().await;
    assert_eq!(seconds, [vec![5_u64; 1024], vec![10]].concat());
}

#[tokio::test(start_paused = true)]
async fn sixteen_agents_add_up_at_once_and_each_is_a_gap_after_ten_minutes() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("agent.sock");
    let _silent = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    let client = Client::new(&socket).with_patience(HOUR);
    let query = Query { group_by: "proto".parse().ok(), ..Query::new(present()) };
    let is_too_slow =
        |event: &&Event| matches!(event, Event::Gap(gap) if gap.reason.ends_with("did not finish adding up"));
    for (count, minutes) in [(16, 10), (17, 20)] {
        let began = Instant::now();
        let events: Vec<_> = hub(None).add_up(agents(count, &client), &query).await.unwrap().collect().await;
        assert_eq!(events.iter().filter(is_too_slow).count(), count, "{events:?}");
        assert_eq!(began.elapsed().as_secs() / 60, minutes);
    }
}

#[test]
fn a_large_cluster_is_told_which_nodes_are_left_out_if_the_hub_has_seen_them_all() {
    let (hub, linked) = (hub(None), agents(300, &Client::new("never-asked")));
    let _links = Vec::from_iter(linked.iter().map(|agent| hub.agents.add(agent.clone())));
    let lately = hub.reach(&linked[1..], present());
    assert_eq!(lately, Reach::all_but(["n0"]));
    let earlier = hub.reach(&linked[1..], Window { since: now() - HOUR, until: now() });
    assert_eq!(["n0", "n1", "gone"].map(|node| earlier.has(node)), [false, true, false]);
}

async fn hub_with_clickhouse() -> (Hub<NoCluster>, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = HttpUrl::of_clickhouse(&format!("http://{}", listener.local_addr().unwrap())).unwrap();
    (hub(Some(Archive::new(Settings { url, password: Secret::None, ca: None }).unwrap())), listener)
}

/// What becomes of `asked` if ClickHouse takes its request, and says nothing for 13 s.
async fn unanswered<T>(clickhouse: &TcpListener, asked: impl Future<Output = T>) -> T {
    let silence = async {
        let (mut stream, _) = clickhouse.accept().await.unwrap();
        stream.read_u8().await.unwrap();
        // Left paused, the clock would jump ahead of the real sockets.
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(13)).await;
        tokio::time::resume();
        stream
    };
    let both = async { tokio::join!(asked, silence) };
    timeout(Duration::from_secs(60), both).await.unwrap().0
}

#[tokio::test]
async fn a_silent_clickhouse_is_given_up_after_12_s() {
    let (hub, clickhouse) = hub_with_clickhouse().await;
    let when = Some(When::new(now() - HOUR, When::DEFAULT_WITHIN));
    let question = Question { address: "192.0.2.11:40000".parse().ok(), when, ..Question::default() };
    let inquiry = Inquiry { hub: &hub, scope: &Scope::EVERYTHING, deadline: Instant::now() + HOUR };
    let evidence = unanswered(&clickhouse, inquiry.ask_archive(question, None)).await;
    assert_eq!(evidence.unwrap().err().unwrap().problem, "ClickHouse gave no answer in 12s");

    let (hub, clickhouse) = hub_with_clickhouse().await;
    let window = Window { since: now() - HOUR, until: now() };
    assert!(unanswered(&clickhouse, hub.archive_for(window, &Scope::EVERYTHING)).await.is_none());
}
