//! The hub's end of a link.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, HeaderValue, UPGRADE};
use http::request::Parts;
use http::uri::PathAndQuery;
use http::{Method, StatusCode};
use http_body_util::{Either, Full};
use hyper::client::conn::http2;
use hyper::rt::Executor;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioTimer;
use podwire_model::Lookups;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::{ASKS_PATH, CONNECTION_WINDOW, PING_INTERVAL, PROTOCOL, Reply, STREAM_WINDOW};
use crate::Client;
use crate::client::Transport;
use crate::reader::{Fault, Reader};
use crate::server::body;
use crate::server::exchange::{Refused, Response};

pub const LINK_PATH: &str = "/v1/link";

/// Twice a full batch of the longest addresses.
const MAX_ASK_BYTES: usize = 2 << 20;

/// What an agent sends of its own accord.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    LookUp(Lookups),
    /// Takes the place of the token that opened the link, and has no reply.
    Token(String),
}

/// The node for which a request to [`LINK_PATH`] wants a link.
pub fn claimed_node(request: &Parts) -> Result<String, Refused> {
    let mut parameters = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
    let node = parameters.find(|(key, _)| key == "node").map(|(_, node)| node.into_owned());
    node.filter(|_| request.headers.get(UPGRADE).is_some_and(|protocol| protocol == PROTOCOL)).ok_or_else(
        || {
            Refused::new(
                StatusCode::BAD_REQUEST,
                format!("a link needs a node, and an upgrade to {PROTOCOL}"),
            )
        },
    )
}

/// The response that grants a link.
pub fn switch_to_link() -> Response {
    let mut response = Response::new(Either::Left(Full::default()));
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("upgrade"));
    response.headers_mut().insert(UPGRADE, HeaderValue::from_static(PROTOCOL));
    response
}

/// Gives the client of the agent's API, and the agent's asks.
pub async fn accept_link(upgrade: OnUpgrade) -> Result<(Client, Asks), String> {
    let (_life, alive) = watch::channel(());
    let steps = async {
        let (mut sender, connection) = http2::Builder::new(WhileLinked(alive.clone()))
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_INTERVAL)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(upgrade.await?)
            .await?;
        WhileLinked(alive).execute(connection);
        let (replies, lines) = body::quiet_channel();
        let mut request = super::request(PathAndQuery::from_static(ASKS_PATH), Either::Right(lines));
        *request.method_mut() = Method::POST;
        let reader = Reader::new(sender.send_request(request).await?.into_body(), MAX_ASK_BYTES);
        Ok((Client::over(Transport::Link(sender)), Asks { reader, replies, _life }))
    };
    timeout(PING_INTERVAL, steps).await.unwrap_or(Err(Fault::Silent)).map_err(|fault| fault.to_string())
}

/// Runs a link's tasks until its [`Asks`] is dropped. Otherwise a stream that is open would keep the
/// connection of a node whose credential has been revoked.
#[derive(Clone)]
struct WhileLinked(watch::Receiver<()>);

impl<F: Future + Send + 'static> Executor<F> for WhileLinked {
    fn execute(&self, task: F) {
        let mut alive = self.0.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = task => {}
                _ = alive.changed() => {}
            }
        });
    }
}

/// Dropping it closes the link.
#[derive(Debug)]
pub struct Asks {
    reader: Reader,
    replies: mpsc::Sender<Bytes>,
    _life: watch::Sender<()>,
}

impl Asks {
    /// An error is the end of the link. Safe to cancel.
    pub async fn next(&mut self) -> Result<Ask, String> {
        self.reader.next(Duration::MAX).await.map_err(|fault| fault.to_string())
    }

    pub async fn reply(&mut self, reply: &Reply) -> Result<(), String> {
        let sent = self.replies.send_timeout(body::line(reply).into(), 2 * PING_INTERVAL).await;
        sent.map_err(|_| "it reads no replies".to_owned())
    }
}
