//! What lies past the hub's limits.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use podwire_api::{Client, Credentials};
use podwire_model::{Filter, Gap, Lookups, Window};
use podwire_tls::Pem;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::agent::{Script, then};
use crate::guards::status;
use crate::rig::{N1, Rig, comes_true};

#[tokio::test]
async fn one_address_holds_only_so_many_connections() {
    let rig = Rig::start([]).await;
    let mut held = Vec::new();
    for _ in 0..=128 {
        held.push(TcpStream::connect(rig.hub.address).await.unwrap());
    }
    assert_eq!(held[128].read(&mut [0]).await.unwrap(), 0);
    assert_eq!(held[0].try_read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    drop(held);
    assert!(comes_true(async || rig.user("admin").cluster_status().await.is_ok()).await);
}

#[tokio::test]
async fn a_head_past_the_limit_is_refused() {
    let rig = Rig::start([]).await;
    let token_file = Some(rig.pki.write("long", format!("admin+{}", "x".repeat(150_000))));
    assert_eq!(status(&rig.hub, &Credentials { token_file, ..rig.pki.anonymous() }, "/v1/status").await, 431);
}

#[tokio::test]
async fn a_follower_too_many_is_refused_and_questions_go_on() {
    let rig = Rig::start([]).await;
    let (admin, filter, mut followers) = (rig.user("admin"), Filter::default(), Vec::new());
    for _ in 0..16 {
        followers.push(admin.follow(&filter).await.unwrap());
    }
    let refusal = admin.follow(&filter).await.err().unwrap().to_string();
    assert!(refusal.contains("16 followers"), "{refusal}");
    admin.cluster_status().await.unwrap();
}

#[tokio::test]
async fn among_too_many_namespaces_a_viewer_must_name_its_own() {
    let rig = Rig::start([]).await;
    *rig.cluster.more_namespaces.lock() = (0..999).map(|number| format!("team{number}")).collect();
    let refusal = rig.user("shop").follow(&Filter::default()).await.err().unwrap().to_string();
    assert!(refusal.contains("name one with -n"), "{refusal}");
    assert_eq!(status(&rig.hub, &rig.pki.token("shop"), "/v1/follow?namespace=shop").await, 200);
}

#[tokio::test]
async fn an_ask_past_the_limit_costs_its_link_which_is_dialled_again() {
    let rig = Rig::start([Script::new(N1, &[])]).await;
    let hubs = &rig.agents[0].hubs;
    let is_answered = async || hubs.look_up(&Lookups::default()).await.is_ok();
    assert!(comes_true(is_answered).await);
    let long = Lookups { pods: vec!["x".repeat(3 << 20).as_str().into()], ..Lookups::default() };
    assert!(hubs.look_up(&long).await.is_err());
    assert!(comes_true(is_answered).await);
}

#[tokio::test]
async fn a_credential_in_an_endless_file_is_refused() {
    let rig = Rig::start([]).await;
    let endless = || Some("/dev/zero".into());
    for (credentials, limit) in [
        (Credentials { token_file: endless(), ..rig.pki.anonymous() }, "larger than 4MiB"),
        (Credentials { kubeconfig: endless(), ..rig.pki.anonymous() }, "larger than 4MiB"),
        (Credentials { ca: endless(), ..rig.pki.token("admin") }, "larger than 1MiB"),
    ] {
        let refusal = match Client::of_hub(rig.hub.url(), &credentials) {
            Ok(client) => client.cluster_status().await.unwrap_err().to_string(),
            Err(error) => error.to_string(),
        };
        assert!(refusal.contains("/dev/zero") && refusal.contains(limit), "{refusal}");
    }
}

#[tokio::test]
async fn a_query_or_a_question_too_many_is_refused_after_its_wait() {
    for (most, path) in [(4_usize, "/v1/coverage"), (32, "/v1/status")] {
        let rig = Rig::start([Script::new(N1, &[])]).await;
        let _stopped = rig.hub.actor.stop_clock().await;
        let frozen = rig.agents[0].actor.freeze();
        let users: Vec<_> = (0..=most).map(|number| rig.pki.token(&format!("admin+{number}"))).collect();
        let mut asked: FuturesUnordered<_> = users.iter().map(|user| status(&rig.hub, user, path)).collect();
        let arrived = || rig.cluster.seen.lock().iter().filter(|token| token.starts_with("admin+")).count();
        let wait = async {
            assert!(comes_true(async || arrived() > most).await);
            rig.hub.actor.pass(Duration::from_secs(4)).await;
        };
        let (first, ()) = tokio::join!(timeout(Duration::from_secs(60), asked.next()), wait);
        assert_eq!(first.unwrap(), Some(503), "{path}");
        drop(frozen);
        assert_eq!(asked.collect::<Vec<_>>().await, vec![200_u16; most], "{path}");
    }
}

#[tokio::test]
async fn a_client_that_is_late_with_its_handshake_or_its_head_is_closed() {
    let rig = Rig::start([]).await;
    let _stopped = rig.hub.actor.stop_clock().await;
    let tls = podwire_tls::client_config(&Pem::read(&rig.pki.path("ca.crt")).unwrap(), None).unwrap();
    let mut without_handshake = TcpStream::connect(rig.hub.address).await.unwrap();
    let socket = TcpStream::connect(rig.hub.address).await.unwrap();
    let mut without_head =
        TlsConnector::from(tls).connect(rig.hub.address.ip().into(), socket).await.unwrap();
    // Once this is answered, the hub is waiting for both.
    rig.user("admin").cluster_status().await.unwrap();
    rig.hub.actor.pass(Duration::from_secs(6)).await;
    let closed = async {
        let _ = without_handshake.read_to_end(&mut Vec::new()).await;
        let _ = without_head.read_to_end(&mut Vec::new()).await;
    };
    assert!(timeout(Duration::from_secs(60), closed).await.is_ok());
}

#[tokio::test]
async fn a_nodes_gaps_past_those_that_are_listed_are_one_gap() {
    let second = |number: u64| then() + Duration::from_secs(number);
    let gap = |number| Gap { from: second(number), to: second(number + 1), reason: "stopped".to_owned() };
    let rig = Rig::start([Script { gaps: (0..20).map(gap).collect(), ..Script::new(N1, &[]) }]).await;
    let gaps = rig.user("admin").coverage(Window { since: then(), until: second(60) }).await.unwrap().gaps;
    assert_eq!(gaps.len(), 17, "{gaps:?}");
    assert_eq!(gaps[16], Gap { from: second(16), to: second(20), reason: "node n1: 4 more gaps".to_owned() });
}

async fn connect_from(host: u8, rig: &Rig) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(SocketAddr::from(([127, 0, 0, host], 0))).unwrap();
    socket.connect(rig.hub.address).await.unwrap()
}

/// From each of 127.0.0.2 and onward, as many as one address may hold.
async fn silent_clients(addresses: u8, rig: &Rig) -> Vec<TcpStream> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let mut clients = Vec::new();
    for host in 2..2 + addresses {
        for _ in 0..128 {
            clients.push(connect_from(host, rig).await);
        }
    }
    clients
}

#[tokio::test]
async fn a_connection_too_many_waits_until_another_ends() {
    let rig = Rig::start([]).await;
    let _stopped = rig.hub.actor.stop_clock().await;
    let mut silent = silent_clients(16, &rig).await;
    // Its address has its share, so it is closed as soon as it is accepted.
    let mut late = connect_from(3, &rig).await;
    assert!(timeout(Duration::from_millis(200), late.read(&mut [0])).await.is_err());
    drop(silent.remove(0));
    assert_eq!(timeout(Duration::from_secs(60), late.read(&mut [0])).await.unwrap().unwrap(), 0);
}

#[tokio::test]
async fn a_handshake_too_many_waits_until_another_ends() {
    let rig = Rig::start([]).await;
    let _stopped = rig.hub.actor.stop_clock().await;
    let mut silent = silent_clients(4, &rig).await;
    let admin = rig.pki.token("admin");
    let mut late = pin!(status(&rig.hub, &admin, "/v1/status"));
    assert!(timeout(Duration::from_millis(300), &mut late).await.is_err());
    drop(silent.remove(0));
    assert_eq!(timeout(Duration::from_secs(60), late).await.unwrap(), 200);
}
