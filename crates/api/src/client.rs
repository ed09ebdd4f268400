//! Asks an agent or a hub.

mod batch;
mod events;
mod following;
mod hub;
mod search;
mod transport;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use http::header::{CONTENT_TYPE, HOST};
use http::{Request, StatusCode};
use http_body_util::Full;
use podwire_model::{Answer, ClusterStatus, Filter, Query, Question, Scope, Status, Syntax, Window};
use serde::de::DeserializeOwned;

pub use self::batch::Answers;
pub use self::events::Events;
use self::hub::Hub;
pub use self::search::{Search, SourceKind};
pub(crate) use self::transport::Transport;
use crate::reader::{Fault, Reader};
use crate::wire::{
    BATCH_PATH, REPLAY_HEADER, RESUME_HEADER, ROWS_HEADER, Refusal, SCOPE_HEADER, rows_header, write_scope,
};
use crate::{Backend, Coverage, Credentials, Error, HubUrl, Kubectl, query, server};

/// Several heartbeats long.
const PATIENCE: Duration = Duration::from_secs(10);
/// Longer than a hub waits for its agents.
const HUB_PATIENCE: Duration = Duration::from_secs(30);
/// Far above the longest line, a `whois` answer with all its matches.
const MAX_LINE_BYTES: usize = 32 << 20;
/// What a proxy in front of a hub is sure to pass. Longer parameters go as a form.
const MAX_TARGET_BYTES: usize = 8000;
const FORM: &str = "application/x-www-form-urlencoded";

/// Makes one connection for each request, or one stream of a link.
#[derive(Clone)]
pub struct Client {
    transport: Arc<Transport>,
    patience: Duration,
    scope: Scope,
    rows: Option<Syntax>,
    /// How far back a stream of intervals is to begin.
    replay: Option<Duration>,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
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
    #[error("cannot renew the credentials for the hub: {0}")]
    Login(String),
    /// Between a user and a hub, or a hub and an agent.
    #[error("{0}")]
    Remote(String),
}

impl Client {
    pub fn new(socket: impl AsRef<Path>) -> Self {
        Self::over(Transport::Socket(socket.as_ref().to_owned()))
    }

    /// Asks `backend` itself. Errors call it `name`.
    pub fn in_process(name: impl AsRef<Path>, backend: Arc<impl Backend>) -> Self {
        Self::over(Transport::InProcess(name.as_ref().to_owned(), Box::new(server::in_process(backend))))
    }

    /// Asks whatever serves the streams that `connect` makes. Errors call it `name`.
    pub fn through(
        name: impl AsRef<Path>,
        connect: impl Fn() -> io::Result<tokio::net::UnixStream> + Send + Sync + 'static,
    ) -> Self {
        Self::over(Transport::InProcess(name.as_ref().to_owned(), Box::new(connect)))
            .with_patience(HUB_PATIENCE)
    }

    /// Asks a hub, which answers for its cluster. May block. Reads the credentials again when they are refused.
    pub fn of_hub(url: HubUrl, credentials: &Credentials) -> Result<Self, Error> {
        Ok(Self::over(Transport::Hub(Hub::at(url, credentials)?.into())).with_patience(HUB_PATIENCE))
    }

    /// Asks the hub that the chart installed, by a port-forward. Blocks.
    pub fn of_cluster(kubectl: &Kubectl, credentials: &Credentials) -> Result<Self, Error> {
        Ok(Self::over(Transport::Hub(Hub::through(kubectl, credentials)?.into())).with_patience(HUB_PATIENCE))
    }

    pub(crate) fn over(transport: Transport) -> Self {
        Self {
            transport: Arc::new(transport),
            patience: PATIENCE,
            scope: Scope::EVERYTHING,
            rows: None,
            replay: None,
        }
    }

    /// Sets how long the other side may stay silent.
    #[must_use]
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Has an agent answer as if it held only what `scope` may see.
    #[must_use]
    pub fn within(self, scope: &Scope) -> Self {
        Self { scope: scope.clone(), ..self }
    }

    /// Has [`Self::follow`] begin `ago`. [`Events::is_replayed`] says whether it did.
    #[must_use]
    pub fn replaying(self, ago: Option<Duration>) -> Self {
        Self { replay: ago, ..self }
    }

    /// Of an agent.
    pub async fn status(&self) -> Result<Status, ClientError> {
        self.read("/v1/status").await
    }

    /// Of a hub.
    pub async fn cluster_status(&self) -> Result<ClusterStatus, ClientError> {
        self.read("/v1/status").await
    }

    pub async fn whois(&self, question: Question) -> Result<Answer, ClientError> {
        self.read(&format!("/v1/whois?{}", query::write_question(question))).await
    }

    /// Turns one of ident's tokens back into its owner.
    pub async fn token(&self, token: &str) -> Result<Answer, ClientError> {
        self.read(&format!("/v1/token?{}", query::write_token(token))).await
    }

    /// What [`Self::flows`] would cover.
    pub async fn coverage(&self, window: Window) -> Result<Coverage, ClientError> {
        self.read(&format!("/v1/coverage?{}", query::write_query(&Query::new(window)))).await
    }

    /// Of a hub: the NetworkPolicies of those of `namespaces` that the caller may see.
    pub async fn policies<'a>(
        &self,
        namespaces: impl IntoIterator<Item = &'a str>,
    ) -> Result<Vec<serde_json::Value>, ClientError> {
        let mut target =
            form_urlencoded::Serializer::for_suffix(String::from("/v1/policies?"), "/v1/policies?".len());
        let target = target.extend_pairs(namespaces.into_iter().map(|name| ("namespace", name))).finish();
        self.read(&target).await
    }

    /// Gives the coverage, then records or totals.
    pub async fn flows(&self, query: &Query) -> Result<Events, ClientError> {
        let client =
            self.clone().within(if query.scope.is_everything() { &self.scope } else { &query.scope });
        client.stream(&format!("/v1/flows?{}", query::write_query(query))).await
    }

    /// The same, but records and totals may come as [`Event::Rows`](crate::Event::Rows), written in `syntax`.
    pub async fn flows_as(&self, query: &Query, syntax: Syntax) -> Result<Events, ClientError> {
        Ok(Self { rows: Some(syntax), ..self.clone() }.flows(query).await?.with_rows())
    }

    /// Gives intervals and gaps from the time that it returns until the agent stops, or a hub stays away.
    pub async fn follow(&self, filter: &Filter) -> Result<Events, ClientError> {
        let target = format!("/v1/follow?{}", query::write_filter(filter));
        let (began, events) = (tokio::time::Instant::now(), self.stream(&target).await?);
        Ok(if matches!(*self.transport, Transport::Hub(_)) {
            events.reconnecting_to(target, began)
        } else {
            events
        })
    }

    async fn read<T: DeserializeOwned>(&self, target: &str) -> Result<T, ClientError> {
        let mut opened = self.open(target, None).await.map_err(|(_, error)| error)?;
        opened.reader.next(self.patience).await.map_err(|fault| self.transport.fault(fault))
    }

    async fn stream(&self, target: &str) -> Result<Events, ClientError> {
        let opened = self.open(target, None).await.map_err(|(_, error)| error)?;
        Ok(Events::new(self.clone(), opened))
    }

    /// An error comes with the response's status, if there was one.
    async fn open(
        &self,
        target: &str,
        paused: Option<&str>,
    ) -> Result<Opened, (Option<StatusCode>, ClientError)> {
        let transport = &*self.transport;
        let too_long = || transport.refusal("the request is too long; use fewer filters".to_owned());
        let has_body = |(path, _): &(&str, &str)| target.len() > MAX_TARGET_BYTES || *path == BATCH_PATH;
        let (request, form) = match target.split_once('?').filter(has_body) {
            Some((path, form)) => (Request::post(path).header(CONTENT_TYPE, FORM), form),
            None => (Request::get(target), ""),
        };
        let mut request = request.header(HOST, "podwire");
        if let Some(scope) = write_scope(&self.scope) {
            request = request.header(SCOPE_HEADER, scope);
        }
        if let Some(syntax) = self.rows {
            request = request.header(ROWS_HEADER, rows_header(syntax));
        }
        if let Some(ago) = self.replay {
            request = request.header(REPLAY_HEADER, u32::try_from(ago.as_millis()).unwrap_or(u32::MAX));
        }
        if let Some(key) = paused {
            request = request.header(RESUME_HEADER, key);
        }
        let request = request.body(Full::from(form.to_owned())).map_err(|_| (None, too_long()))?;
        let response = transport.send(request, self.patience).await.map_err(|error| (None, error))?;
        let (head, body) = response.into_parts();
        let mut reader = Reader::new(body, MAX_LINE_BYTES);
        let error = match (head.status, transport) {
            (StatusCode::OK, _) => {
                let [is_resumed, is_replayed] =
                    [RESUME_HEADER, REPLAY_HEADER].map(|it| head.headers.contains_key(it));
                return Ok(Opened { reader, is_resumed, is_replayed });
            }
            (StatusCode::FORBIDDEN, Transport::Socket(path)) => ClientError::Forbidden(path.clone()),
            (StatusCode::URI_TOO_LONG | StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, _) => too_long(),
            (other, _) => match reader.next(self.patience).await {
                Ok(Refusal { error }) => transport.refusal(error),
                Err(_) => transport.fault(Fault::Garbled(format!("HTTP status {other}"))),
            },
        };
        Err((Some(head.status), error))
    }
}

/// The body of a response whose status was 200.
#[derive(Debug)]
struct Opened {
    reader: Reader,
    /// It carries on with a paused stream.
    is_resumed: bool,
    is_replayed: bool,
}
