//! Clients that are slow, silent or many.

use std::sync::Arc;
use std::time::Duration;

use podwire_ident::{Server, Settings};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use crate::{Client, HANGS, Listed, PATIENCE, serve, tokens};

const NO_USER: &str = "ERROR:NO-USER";

#[tokio::test]
async fn silent_clients_in_every_slot_keep_nobody_out() {
    let (server, status) =
        serve(Settings { max_connections: 4, max_per_source: 3, ..Settings::default() }, &[]);
    let mut silent = Vec::new();
    for host in [2, 2, 2, 2, 3] {
        silent.push(Client::connect(host, server).await);
    }
    assert_eq!(Client::connect(4, server).await.ask(1).await, NO_USER);
    for evicted in &mut silent[..2] {
        assert_eq!(evicted.line().await, "");
    }
    for kept in &mut silent[2..] {
        assert_eq!(kept.ask(1).await, NO_USER);
    }
    let detail = status.get().detail;
    assert!(detail.contains("4 queries") && detail.contains("2 idle closed, 0 refused"), "{detail}");
}

#[tokio::test]
async fn a_look_up_that_hangs_fails_alone_and_keeps_its_slot() {
    let (server, status) = serve(Settings { max_per_source: 1, ..Settings::default() }, &[]);
    let mut stuck = Client::connect(2, server).await;
    stuck.send(&format!("1,6667\r\n{HANGS},6667\r\n")).await;
    assert_eq!(stuck.line().await, "1,6667:ERROR:NO-USER\r\n");

    assert_eq!(Client::connect(2, server).await.line().await, "");
    assert_eq!(Client::connect(3, server).await.ask(1).await, NO_USER);
    assert!(status.get().detail.contains("0 failed"));
    assert_eq!(stuck.line().await, format!("{HANGS},6667:ERROR:UNKNOWN-ERROR\r\n"));
    let detail = status.get().detail;
    assert!(detail.contains("1 failed") && detail.contains("1 refused"), "{detail}");
}

#[tokio::test]
async fn a_trickle_does_not_put_off_the_time_out() {
    let (server, _) = serve(Settings { timeout: Duration::from_millis(100), ..Settings::default() }, &[]);
    let mut client = Client::connect(1, server).await;
    let mut sent = 0;
    while client.0.write_all(b" ").await.is_ok() {
        sent += 1;
        assert!(sent < 900, "only the limit on a line's length would end this");
        sleep(Duration::from_millis(10)).await;
    }
}

#[tokio::test]
async fn a_client_that_never_reads_is_closed() {
    let (server, _) = serve(Settings { timeout: Duration::from_millis(100), ..Settings::default() }, &[]);
    let mut client = Client::connect(1, server).await;
    socket2::SockRef::from(client.0.get_ref()).set_recv_buffer_size(1024).unwrap();
    let queries = "0,0\n".repeat(1000);
    timeout(PATIENCE, async { while client.0.write_all(queries.as_bytes()).await.is_ok() {} }).await.unwrap();
}

#[tokio::test]
async fn a_scan_is_slowed_and_still_answered() {
    let (server, status) = serve(Settings::default(), &[]);
    let mut client = Client::connect(1, server).await;
    let scan = async {
        while status.get().detail.contains(" 0 slowed") {
            client.send(&"1,6667\r\n".repeat(100)).await;
            for _ in 0..100 {
                assert_eq!(client.line().await, "1,6667:ERROR:NO-USER\r\n");
            }
        }
    };
    timeout(PATIENCE, scan).await.unwrap();
}

#[tokio::test]
async fn shutting_down_closes_clients_and_frees_the_port() {
    let bind = |address| Server::bind(Settings { listen: vec![address], ..Settings::default() }, tokens());
    let server = bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = server.addresses()[0];
    assert!(bind(address).err().unwrap().to_string().contains("stop the other ident server"));
    let mut client = Client::connect(1, address).await;
    server.serve(Arc::new(Listed(Vec::new())), async { assert_eq!(client.ask(1).await, NO_USER) }).await;
    assert_eq!(client.line().await, "");
    bind(address).unwrap();
}
