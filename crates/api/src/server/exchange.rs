//! The requests and responses that an agent and a hub have in common.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{ALLOW, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{Method, StatusCode};
use http_body_util::{BodyExt, Either, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use podwire_model::{Filter, Query, Question, Window};
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::body::{self, Lines};
use crate::wire::Refusal;
use crate::{Client, query};

/// How long a request waits for its turn before it is refused.
const TURN_TIME: Duration = Duration::from_secs(3);
/// For the longest filter, escaped, and what a hub adds.
const MAX_FORM_BYTES: usize = 12 << 20;
const FORM_TIME: Duration = Duration::from_secs(30);

pub type Response = http::Response<Either<Full<Bytes>, Lines>>;

/// The web page and its answers, which a hub serves beside its API.
pub trait Site: std::fmt::Debug + Send + Sync {
    /// The same for everyone.
    fn page(&self) -> Response;

    /// For a request below `/ui/`. `client` has the rights of whoever made it.
    fn answer<'a>(
        &'a self,
        request: &'a Parts,
        client: Client,
    ) -> Pin<Box<dyn Future<Output = Response> + Send + 'a>>;
}

/// What a request asks for.
#[derive(Debug)]
pub enum Route {
    Status,
    Whois(Question),
    Token(String),
    Coverage(Window),
    Flows(Query),
    Follow(Filter),
    /// Of the namespaces that it names.
    Policies(Filter),
}

impl Route {
    /// Parameters that are too long for a URL come as a form.
    pub async fn read(request: &Parts, body: Incoming) -> Result<Self, Refused> {
        let mut parameters = request.uri.query().unwrap_or_default().to_owned();
        match request.method {
            Method::GET => {}
            Method::POST if ["/v1/flows", "/v1/follow"].contains(&request.uri.path()) => {
                parameters = format!("{parameters}&{}", String::from_utf8_lossy(&read_form(body).await?));
            }
            _ => {
                let reason = "every route takes GET, and only /v1/flows and /v1/follow take POST";
                return Err(Refused::new(StatusCode::METHOD_NOT_ALLOWED, reason));
            }
        }
        let parameters = parameters.as_str();
        let flows = || query::read_query(parameters, SystemTime::now().into());
        let route = match request.uri.path() {
            "/v1/status" => Ok(Self::Status),
            "/v1/whois" => query::read_question(parameters).map(Self::Whois),
            "/v1/token" => query::read_token(parameters).map(Self::Token),
            "/v1/coverage" => flows().map(|query| Self::Coverage(query.window)),
            "/v1/flows" => flows().map(Self::Flows),
            "/v1/follow" => query::read_filter(parameters).map(Self::Follow),
            "/v1/policies" => query::read_filter(parameters).map(Self::Policies),
            _ => {
                let routes = "/v1/status, /v1/whois, /v1/token, /v1/coverage, /v1/flows or /v1/follow";
                return Err(Refused::new(StatusCode::NOT_FOUND, format!("no such route: use {routes}")));
            }
        };
        route.map_err(|error| Refused::new(StatusCode::BAD_REQUEST, error))
    }
}

pub(super) async fn read_form(body: Incoming) -> Result<Bytes, Refused> {
    match timeout(FORM_TIME, Limited::new(body, MAX_FORM_BYTES).collect()).await {
        Ok(Ok(form)) => Ok(form.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            let reason = format!("a form has at most {} MiB; use fewer filters", MAX_FORM_BYTES >> 20);
            Err(Refused::new(StatusCode::PAYLOAD_TOO_LARGE, reason))
        }
        _ => Err(Refused::new(
            StatusCode::BAD_REQUEST,
            format!("the form did not arrive whole in {FORM_TIME:?}"),
        )),
    }
}

/// Why a request has no answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refused {
    pub status: StatusCode,
    pub reason: String,
}

impl Refused {
    pub fn new(status: StatusCode, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into() }
    }

    pub fn into_response(self) -> Response {
        let mut response = json(&Refusal { error: self.reason });
        *response.status_mut() = self.status;
        response.headers_mut().extend(match self.status {
            StatusCode::METHOD_NOT_ALLOWED => Some((ALLOW, HeaderValue::from_static("GET"))),
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        });
        response
    }
}

/// A bound on the requests of one kind that are served at once.
#[derive(Debug)]
pub struct Turns {
    free: Arc<Semaphore>,
    most: usize,
    what: &'static str,
}

impl Turns {
    pub fn new(most: usize, what: &'static str) -> Self {
        Self { free: Arc::new(Semaphore::new(most)), most, what }
    }

    pub async fn take(&self) -> Result<OwnedSemaphorePermit, Refused> {
        timeout(TURN_TIME, self.free.clone().acquire_owned()).await.ok().and_then(Result::ok).ok_or_else(
            || {
                let reason =
                    format!("it is serving {} {} already; try again when one ends", self.most, self.what);
                Refused::new(StatusCode::SERVICE_UNAVAILABLE, reason)
            },
        )
    }
}

pub fn json(value: &impl Serialize) -> Response {
    typed(Response::new(Either::Left(body::line(value).into())), "application/json")
}

pub fn stream(lines: Lines) -> Response {
    typed(Response::new(Either::Right(lines)), "application/x-ndjson")
}

fn typed(mut response: Response, content_type: &'static str) -> Response {
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
