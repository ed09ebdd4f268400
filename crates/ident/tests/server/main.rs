//! The server on loopback, with owners that a test makes up.
#![allow(clippy::unwrap_used, reason = "a test that breaks should stop")]

mod connections;
mod replies;
mod settings;
mod tokens;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use podwire_ident::{Found, Owners, Rule, Server, Settings, StatusHandle, Tokens};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(30);
/// The look-up of this port never ends.
const HANGS: u16 = 999;

/// The owners of our ports 1, 2 and so on. Each socket's own port is 40000.
struct Listed(Vec<Value>);

impl Owners for Listed {
    async fn find(&self, ours: SocketAddr, theirs: SocketAddr) -> Found {
        if ours.port() == HANGS {
            std::future::pending().await
        }
        let Some(owner) = self.0.get(usize::from(ours.port()) - 1) else { return Found::Nobody };
        let record = json!({
            "id": "1", "start": "2026-01-06T09:14:03Z", "node": "n1", "proto": "tcp", "direction": "out",
            "outcome": "established", "owner": owner, "unresolved": owner["unresolved"] == true,
            "local": "127.0.0.1:40000", "remote": theirs, "peer": {"kind": "external"},
        });
        Found::Owner(serde_json::from_value(record).unwrap())
    }
}

fn pod(namespace: &str, name: &str) -> Value {
    json!({"kind": "pod", "namespace": namespace, "name": name, "uid": "u1"})
}

fn tokens() -> Tokens {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("ident.key"), "0123456789abcdef").unwrap();
    Tokens::open(&folder).unwrap()
}

fn token(owner: &Value) -> String {
    tokens().of(&serde_json::from_value(owner.clone()).unwrap())
}

fn rules(text: &str) -> Result<Vec<Rule>, String> {
    #[derive(Deserialize)]
    struct File {
        rule: Vec<Rule>,
    }
    toml::from_str(text).map(|file: File| file.rule).map_err(|error| error.message().to_owned())
}

/// Serves until the test's runtime ends.
fn serve(settings: Settings, owners: &[Value]) -> (SocketAddr, StatusHandle) {
    let settings = Settings { listen: vec!["127.0.0.1:0".parse().unwrap()], ..settings };
    let server = Server::bind(settings, tokens()).unwrap();
    let handles = (server.addresses()[0], server.status());
    tokio::spawn(server.serve(Arc::new(Listed(owners.to_vec())), std::future::pending::<()>()));
    handles
}

struct Client(BufReader<TcpStream>);

impl Client {
    /// From `127.0.0.<host>`.
    async fn connect(host: u8, server: SocketAddr) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, host], 0).into()).unwrap();
        Self(BufReader::new(socket.connect(server).await.unwrap()))
    }

    async fn send(&mut self, text: &str) {
        self.0.write_all(text.as_bytes()).await.unwrap();
    }

    /// Empty if the server has closed.
    async fn line(&mut self) -> String {
        let mut line = String::new();
        let _ = timeout(PATIENCE, self.0.read_line(&mut line)).await.unwrap();
        line
    }

    /// What follows the ports in the reply.
    async fn ask(&mut self, ours: u16) -> String {
        self.send(&format!("{ours},6667\r\n")).await;
        let line = self.line().await;
        line.strip_prefix(&format!("{ours},6667:")).unwrap().strip_suffix("\r\n").unwrap().to_owned()
    }
}
