//! Asks an agent over its socket.

use std::fmt;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::header::HOST;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use podwire_model::{Answer, Filter, Question, Status};
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::wire::Refusal;
use crate::{Backend, Event, FlowsQuery, query, server};

/// Several heartbeats long.
const PATIENCE: Duration = Duration::from_secs(10);
/// Far above the longest line, a `whois` answer with all its matches.
const MAX_LINE_BYTES: usize = 32 << 20;

/// Makes one connection for each request.
#[derive(Clone)]
pub struct Client {
    /// Names the other side in errors, even where it is no socket.
    socket: PathBuf,
    in_process: Option<Arc<dyn Fn() -> io::Result<UnixStream> + Send + Sync>>,
    patience: Duration,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.socket).finish()
    }
}

/// Why a client has no answer, or only part of one.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(
        "no agent is listening at {0}: start one with `sudo podwire agent`, or name its socket with --socket"
    )]
    NoAgent(PathBuf),
    #[error("no permission to ask the agent at {0}: run this as root, with sudo")]
    Forbidden(PathBuf),
    #[error("the agent at {0} does not answer: see whether it is stopped or overloaded, and read its log")]
    Silent(PathBuf),
    #[error("cannot connect to {0}: {1}; --socket takes the path of the agent's socket")]
    Connect(PathBuf, io::Error),
    #[error("the agent could not answer: {0}")]
    Refused(String),
    #[error("{0}")]
    Failed(String),
    #[error("the answer from {0} was cut short: see whether the agent still runs, and ask again")]
    CutShort(PathBuf),
    #[error("cannot read the answer from {0}: {1}; check that it is a podwire agent of this version")]
    Garbled(PathBuf, String),
}

impl Client {
    pub fn new(socket: impl AsRef<Path>) -> Self {
        Self { socket: socket.as_ref().to_owned(), in_process: None, patience: PATIENCE }
    }

    /// Asks `backend` itself. Errors call it `name`.
    pub fn in_process(name: impl AsRef<Path>, backend: Arc<impl Backend>) -> Self {
        Self { in_process: Some(Arc::new(server::in_process(backend))), ..Self::new(name) }
    }

    /// Sets how long the agent may stay silent.
    #[must_use]
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    pub async fn status(&self) -> Result<Status, ClientError> {
        self.get("/v1/status".to_owned()).await?.read().await
    }

    pub async fn whois(&self, question: Question) -> Result<Answer, ClientError> {
        self.get(format!("/v1/whois?{}", query::write_question(question))).await?.read().await
    }

    /// Turns one of ident's tokens back into its owner.
    pub async fn token(&self, token: &str) -> Result<Answer, ClientError> {
        self.get(format!("/v1/token?{}", query::write_token(token))).await?.read().await
    }

    /// Gives the coverage, then records or totals.
    pub async fn flows(&self, query: &FlowsQuery) -> Result<Events, ClientError> {
        self.get(format!("/v1/flows?{}", query.write())).await
    }

    /// Gives intervals and gaps from the time that it returns until the agent stops.
    pub async fn follow(&self, filter: &Filter) -> Result<Events, ClientError> {
        self.get(format!("/v1/follow?{}", query::write_filter(filter))).await
    }

    async fn get(&self, target: String) -> Result<Events, ClientError> {
        let socket = || self.socket.clone();
        let too_long = || ClientError::Refused("the request is too long; use fewer filters".to_owned());
        let request =
            Request::get(target).header(HOST, "podwire").body(Empty::new()).map_err(|_| too_long())?;
        let response =
            timeout(self.patience, self.send(request)).await.map_err(|_| ClientError::Silent(socket()))??;
        let (head, body) = response.into_parts();
        let mut events = Events { client: self.clone(), body, buffer: BytesMut::new(), ended: false };
        match head.status {
            StatusCode::OK => Ok(events),
            StatusCode::FORBIDDEN => Err(ClientError::Forbidden(socket())),
            StatusCode::URI_TOO_LONG | StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE => Err(too_long()),
            other => Err(match events.read::<Refusal>().await {
                Ok(refusal) => self.refusal(refusal.error),
                Err(_) => ClientError::Garbled(socket(), format!("HTTP status {other}")),
            }),
        }
    }

    fn refusal(&self, reason: String) -> ClientError {
        if self.in_process.is_some() { ClientError::Failed(reason) } else { ClientError::Refused(reason) }
    }

    async fn send(&self, request: Request<Empty<Bytes>>) -> Result<http::Response<Incoming>, ClientError> {
        let socket = || self.socket.clone();
        let stream = match &self.in_process {
            Some(connect) => connect(),
            None => UnixStream::connect(&self.socket).await,
        };
        let stream = stream.map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => ClientError::NoAgent(socket()),
            ErrorKind::PermissionDenied => ClientError::Forbidden(socket()),
            ErrorKind::WouldBlock => ClientError::Silent(socket()),
            _ => ClientError::Connect(socket(), error),
        })?;
        let broken = |error: hyper::Error| match error.is_parse() {
            true => ClientError::Garbled(socket(), error.to_string()),
            false => ClientError::CutShort(socket()),
        };
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(broken)?;
        // It ends once the response has been read or dropped.
        tokio::spawn(connection);
        sender.send_request(request).await.map_err(broken)
    }
}

/// A streamed answer. Dropping it stops the query.
#[derive(Debug)]
pub struct Events {
    client: Client,
    body: Incoming,
    buffer: BytesMut,
    ended: bool,
}

impl Events {
    /// Gives `None` only after the agent has said that the stream is whole. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Event>, ClientError> {
        if self.ended {
            return Ok(None);
        }
        match self.read().await? {
            Event::End {} => {
                self.ended = true;
                Ok(None)
            }
            Event::Error(error) => Err(self.client.refusal(error)),
            event => Ok(Some(event)),
        }
    }

    async fn read<T: DeserializeOwned>(&mut self) -> Result<T, ClientError> {
        let socket = || self.client.socket.clone();
        let mut searched = 0;
        loop {
            if let Some(at) = self.buffer[searched..].iter().position(|byte| *byte == b'\n') {
                let line = self.buffer.split_to(searched + at + 1);
                return serde_json::from_slice(&line)
                    .map_err(|error| ClientError::Garbled(socket(), error.to_string()));
            }
            searched = self.buffer.len();
            if searched > MAX_LINE_BYTES {
                return Err(ClientError::Garbled(socket(), "a line has no end".to_owned()));
            }
            match timeout(self.client.patience, self.body.frame()).await {
                Ok(Some(Ok(frame))) => self.buffer.extend_from_slice(&frame.into_data().unwrap_or_default()),
                Ok(_) => return Err(ClientError::CutShort(socket())),
                Err(_) => return Err(ClientError::Silent(socket())),
            }
        }
    }
}
