//! From a request to its response.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use http::request::Parts;
use http::{Method, StatusCode};
use http_body_util::{Either, Full};
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::body::{self, Lines};
use super::streams;
use crate::wire::Refusal;
use crate::{Backend, Failure, FlowsQuery, query};

/// Each holds a thread, and may keep a core busy.
const MAX_QUERIES: usize = 8;
const MAX_FOLLOWERS: usize = 32;
/// How long a stream waits for its turn before it is refused.
const TURN_TIME: Duration = Duration::from_secs(3);
/// Shorter than the client's patience, so that the client hears why.
const ANSWER_TIME: Duration = Duration::from_secs(8);

type Response = http::Response<Either<Full<Bytes>, Lines>>;
type Refused = (StatusCode, String);

pub(super) struct Routes<B> {
    backend: Arc<B>,
    queries: Arc<Semaphore>,
    followers: Arc<Semaphore>,
}

impl<B: Backend> Routes<B> {
    pub(super) fn new(backend: Arc<B>) -> Self {
        let turns = |count| Arc::new(Semaphore::new(count));
        Self { backend, queries: turns(MAX_QUERIES), followers: turns(MAX_FOLLOWERS) }
    }

    pub(super) async fn respond(&self, request: &Parts, trusted: bool) -> Response {
        self.route(request, trusted).await.unwrap_or_else(|(status, error)| {
            let mut response = json(&Refusal { error });
            *response.status_mut() = status;
            if status == StatusCode::METHOD_NOT_ALLOWED {
                response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET"));
            }
            response
        })
    }

    async fn route(&self, request: &Parts, trusted: bool) -> Result<Response, Refused> {
        if !trusted {
            return Err((StatusCode::FORBIDDEN, "only root and the agent's own user may ask".to_owned()));
        }
        if request.method != Method::GET {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "every route takes GET alone".to_owned()));
        }
        let parameters = request.uri.query().unwrap_or_default();
        let bad = |error| (StatusCode::BAD_REQUEST, error);
        match request.uri.path() {
            "/v1/status" => answer(self.backend.status()).await,
            "/v1/whois" => answer(self.backend.whois(query::read_question(parameters).map_err(bad)?)).await,
            "/v1/token" => answer(self.backend.token(query::read_token(parameters).map_err(bad)?)).await,
            "/v1/flows" => {
                let query = FlowsQuery::read(parameters, SystemTime::now().into()).map_err(bad)?;
                let turn = take_turn(&self.queries, MAX_QUERIES, "queries").await?;
                let (backend, runtime, (writer, lines)) =
                    (self.backend.clone(), Handle::current(), body::channel());
                // This and the follower's task end when `lines` is dropped with its connection.
                tokio::task::spawn_blocking(move || {
                    streams::flows(&*backend, query, writer, &runtime);
                    drop(turn);
                });
                Ok(stream(lines))
            }
            "/v1/follow" => {
                let filter = query::read_filter(parameters).map_err(bad)?;
                let turn = take_turn(&self.followers, MAX_FOLLOWERS, "followers").await?;
                let (batches, (writer, lines)) = (self.backend.follow(), body::channel());
                tokio::spawn(async move {
                    let _ = streams::follow(batches, filter, writer).await;
                    drop(turn);
                });
                Ok(stream(lines))
            }
            _ => Err((
                StatusCode::NOT_FOUND,
                "no such route: use /v1/status, /v1/whois, /v1/token, /v1/flows or /v1/follow".to_owned(),
            )),
        }
    }
}

async fn take_turn(turns: &Arc<Semaphore>, most: usize, what: &str) -> Result<OwnedSemaphorePermit, Refused> {
    timeout(TURN_TIME, turns.clone().acquire_owned()).await.ok().and_then(Result::ok).ok_or_else(|| {
        (
            StatusCode::SERVICE_UNAVAILABLE,
            format!("it is serving {most} {what} already; try again when one ends"),
        )
    })
}

async fn answer(work: impl Future<Output = Result<impl Serialize, Failure>>) -> Result<Response, Refused> {
    match timeout(ANSWER_TIME, work).await {
        Ok(Ok(value)) => Ok(json(&value)),
        Ok(Err(failure)) => Err((StatusCode::INTERNAL_SERVER_ERROR, failure.to_string())),
        Err(_) => Err((
            StatusCode::SERVICE_UNAVAILABLE,
            format!("it found no answer in {ANSWER_TIME:?}; see its log, and try again"),
        )),
    }
}

fn json(value: &impl Serialize) -> Response {
    typed(Response::new(Either::Left(body::line(value).into())), "application/json")
}

fn stream(lines: Lines) -> Response {
    typed(Response::new(Either::Right(lines)), "application/x-ndjson")
}

fn typed(mut response: Response, content_type: &'static str) -> Response {
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
