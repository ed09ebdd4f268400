//! The agent's end of one link.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, UPGRADE};
use http::{Request, StatusCode};
use http_body_util::Empty;
use hyper::upgrade::Upgraded;
use podwire_model::Lookups;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep, timeout};
use yamux::Mode;

use super::accept::{Ask, LINK_PATH};
use super::hubs::Slot;
use super::streams::{Connection, Stream};
use super::{HEARTBEAT, PROTOCOL, Reply};
use crate::credentials::Access;
use crate::reader::{Fault, Reader};
use crate::server::{Routes, body, converse};
use crate::wire::Refusal;
use crate::{Backend, Credentials, HubUrl};

/// The hub asks the API server before it agrees.
const OPEN_TIME: Duration = Duration::from_secs(15);
/// A kubelet replaces a token two minutes or more before it expires.
const TOKEN_INTERVAL: Duration = Duration::from_secs(10);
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
        let mut connection = Connection::new(link, Mode::Client);
        let lines = Reader::new(connection.open().await.map_err(|fault| fault.to_string())?, MAX_REPLY_BYTES);
        let (news, new_tokens) = mpsc::channel(1);
        let ended = tokio::select! {
            ended = self.answer(connection) => ended,
            ended = self.ask(slot, lines, new_tokens) => ended,
            ended = self.watch_token(access.token, news) => ended,
        };
        ended.map_err(|fault| fault.to_string())
    }

    async fn answer(&self, mut connection: Connection) -> Result<Infallible, Fault> {
        let (mut requests, never_stops) = (JoinSet::new(), watch::Sender::new(()));
        loop {
            let stream = connection.accept().await?;
            while requests.try_join_next().is_some() {}
            requests.spawn(converse(stream, true, self.routes.clone(), never_stops.subscribe()));
        }
    }

    async fn open(&self, url: &HubUrl, to: SocketAddr, access: &Access) -> Result<Upgraded, String> {
        let node: String = form_urlencoded::byte_serialize(self.node.as_bytes()).collect();
        let mut request = Request::get(format!("{LINK_PATH}?node={node}"))
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, PROTOCOL)
            .body(Empty::<Bytes>::new())
            .map_err(|error| error.to_string())?;
        request.headers_mut().extend(url.headers(access));
        let response = podwire_http::send(url.connect(&[to], access).await?, request, ()).await;
        let response = response.map_err(|error| Fault::from(error).to_string())?;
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
        slot: &Slot,
        mut lines: Reader<Stream>,
        mut new_tokens: mpsc::Receiver<String>,
    ) -> Result<Infallible, Fault> {
        let heartbeat = Bytes::from(body::line(&Ask::LookUp(Lookups::default())));
        exchange(&mut lines, heartbeat.clone()).await?.map_err(Fault::Garbled)?;
        let (mut jobs, mut beats) = (slot.set_up(), interval_at(Instant::now() + HEARTBEAT, HEARTBEAT));
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(job) = jobs.recv() => if !job.reply.is_closed() {
                    let _ = job.reply.send(exchange(&mut lines, job.line).await?);
                },
                unasked = lines.next::<Reply>(Duration::MAX) => {
                    return Err(unasked.err().unwrap_or(Fault::Garbled("a reply to nothing".to_owned())));
                }
                _ = beats.tick() => {
                    exchange(&mut lines, heartbeat.clone()).await?.map_err(Fault::Garbled)?;
                }
                Some(token) = new_tokens.recv() => lines.send(body::line(&Ask::Token(token)).into(), HEARTBEAT).await?,
            }
        }
    }

    /// Apart from the asks, since a login plugin can take long.
    async fn watch_token(
        &self,
        mut token: Option<String>,
        news: mpsc::Sender<String>,
    ) -> Result<Infallible, Fault> {
        while token.is_some() {
            sleep(TOKEN_INTERVAL).await;
            if let Ok(Access { token: Some(latest), .. }) = self.credentials.reload().await
                && Some(&latest) != token.as_ref()
            {
                token = Some(latest.clone());
                news.send(latest).await.map_err(|_| Fault::CutShort)?;
            }
        }
        std::future::pending().await
    }
}

async fn exchange(lines: &mut Reader<Stream>, ask: Bytes) -> Result<Reply, Fault> {
    lines.send(ask, HEARTBEAT).await?;
    lines.next(HEARTBEAT).await
}
