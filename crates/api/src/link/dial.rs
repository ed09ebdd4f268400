//! The agent's end of one link.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, UPGRADE};
use http::{Request, StatusCode};
use http_body_util::Empty;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::upgrade::Upgraded;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::sync::mpsc;
use tokio::time::{interval, timeout};

use super::accept::{Ask, LINK_PATH};
use super::hubs::{Job, Slot};
use super::{ASKS_PATH, CONNECTION_WINDOW, MAX_STREAMS, PING_INTERVAL, PROTOCOL, Reply};
use crate::client::Transport;
use crate::credentials::Access;
use crate::reader::{Fault, Reader};
use crate::server::exchange::stream;
use crate::server::{Routes, body};
use crate::wire::Refusal;
use crate::{Backend, Credentials, HubUrl};

/// The hub asks the API server before it agrees.
const OPEN_TIME: Duration = Duration::from_secs(15);
/// A kubelet replaces a token two minutes or more before it expires.
const TOKEN_INTERVAL: Duration = Duration::from_secs(10);
/// A hub that answers pings but not asks is worth dialling again.
const REPLY_TIME: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: usize = 64 << 20;
const MAX_REFUSAL_BYTES: usize = 64 << 10;

/// What all of an agent's links share.
pub(super) struct Dialler<B> {
    pub(super) node: String,
    pub(super) credentials: Credentials,
    pub(super) routes: Arc<Routes<B>>,
}

impl<B: Backend> Dialler<B> {
    /// Opens a link, and serves it until it fails.
    pub(super) async fn run(&self, url: &HubUrl, to: SocketAddr, slot: &Slot) -> Result<Infallible, String> {
        let access = self.credentials.reload().await?;
        let opened = timeout(OPEN_TIME, self.open(url, to, &access)).await;
        let link = opened.map_err(|_| Fault::Silent.to_string())??;
        let (announce, mut announced) = mpsc::channel(1);
        let service = service_fn(|request: Request<Incoming>| {
            let (routes, announce, (head, replies)) =
                (self.routes.clone(), announce.clone(), request.into_parts());
            async move {
                if head.uri.path() != ASKS_PATH {
                    return Ok::<_, Infallible>(routes.respond(&head, true).await);
                }
                let (asks, lines) = body::quiet_channel();
                let _ = announce.try_send((asks, Reader::new(replies, MAX_REPLY_BYTES)));
                Ok(stream(lines))
            }
        });
        let connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_INTERVAL)
            .max_concurrent_streams(MAX_STREAMS)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .serve_connection(link, service);
        let asking = async {
            let (asks, replies) =
                timeout(OPEN_TIME, announced.recv()).await.ok().flatten().ok_or(Fault::Silent)?;
            self.ask(slot.set_up(), asks, replies, access.token).await
        };
        tokio::select! {
            _ = connection => Err(Fault::CutShort.to_string()),
            ended = asking => ended.map_err(|fault| fault.to_string()),
        }
    }

    async fn open(&self, url: &HubUrl, to: SocketAddr, access: &Access) -> Result<Upgraded, String> {
        let node: String = form_urlencoded::byte_serialize(self.node.as_bytes()).collect();
        let mut request = Request::get(format!("{LINK_PATH}?node={node}"))
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, PROTOCOL)
            .body(Empty::new())
            .map_err(|error| error.to_string())?;
        request.headers_mut().extend(url.headers(access));
        let response = Transport::exchange(url.connect(to, access).await?, request).await;
        let response = response.map_err(|fault| fault.to_string())?;
        let status = response.status();
        if status == StatusCode::SWITCHING_PROTOCOLS {
            return hyper::upgrade::on(response).await.map_err(|error| error.to_string());
        }
        Err(match Reader::new(response.into_body(), MAX_REFUSAL_BYTES).next(OPEN_TIME).await {
            Ok(Refusal { error }) => format!("it refuses: {error}"),
            Err(_) => format!("it answers with HTTP status {status}"),
        })
    }

    /// One batch at a time, so that replies need no numbers.
    async fn ask(
        &self,
        mut jobs: mpsc::Receiver<Job>,
        asks: mpsc::Sender<Bytes>,
        mut replies: Reader,
        mut token: Option<String>,
    ) -> Result<Infallible, Fault> {
        let send = async |line| asks.send_timeout(line, REPLY_TIME).await.map_err(|_| Fault::CutShort);
        let mut rotation = interval(TOKEN_INTERVAL);
        loop {
            tokio::select! {
                Some(job) = jobs.recv() => if !job.reply.is_closed() {
                    send(job.line).await?;
                    let _ = job.reply.send(replies.next(REPLY_TIME).await?);
                },
                unasked = replies.next::<Reply>(Duration::MAX) => {
                    return Err(unasked.err().unwrap_or(Fault::Garbled("a reply to nothing".to_owned())));
                }
                _ = rotation.tick(), if token.is_some() => {
                    let latest = self.credentials.reload().await.ok().and_then(|access| access.token);
                    if let Some(latest) = latest.filter(|latest| Some(latest) != token.as_ref()) {
                        send(body::line(&Ask::Token(latest.clone())).into()).await?;
                        token = Some(latest);
                    }
                }
            }
        }
    }
}
