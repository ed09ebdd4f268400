//! Serves `/metrics` and `/healthz`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{Method, Response, StatusCode};
use http_body_util::Full;
use podwire_http::{Connections, Http1};
use podwire_model::Status;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::Metrics;
use crate::{Failure, Secret};

/// Further clients wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 32;
const BACKLOG: i32 = 128;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const MIN_TOKEN_BYTES: usize = 16;
const HEADER_TIME: Duration = Duration::from_secs(5);
/// Each connection has one request.
const CONNECTION_TIME: Duration = Duration::from_secs(20);

pub struct MetricsServer {
    listener: TcpListener,
    token: Secret,
}

impl MetricsServer {
    /// `[::]` takes IPv4 too, and only that on a node with no IPv6. Needs a runtime.
    pub fn bind(address: SocketAddr) -> Result<Self, Failure> {
        let bound = podwire_http::listen(address, BACKLOG);
        bound.map(|listener| Self { listener, token: Secret::None }).map_err(|cause| {
            Failure::new(
                format!("cannot serve metrics at {address}: {cause}"),
                "choose another --metrics-listen",
            )
        })
    }

    /// Lets a scraper that is not on loopback see names, if it shows `token`.
    pub fn with_token(self, token: Secret) -> Result<Self, Failure> {
        if !matches!(token, Secret::None) && token.read()?.len() < MIN_TOKEN_BYTES {
            return Err(Failure::new(
                format!(
                    "the token in {token} has fewer than {MIN_TOKEN_BYTES} characters, and could be guessed"
                ),
                "make one with `openssl rand -hex 32`",
            ));
        }
        Ok(Self { token, ..self })
    }

    /// Serves until it is dropped. `status` may block.
    pub async fn serve(self, metrics: Metrics, status: impl Fn() -> Status + Send + Sync + 'static) {
        let pages = Arc::new(Pages { metrics, status, token: self.token, turn: Semaphore::new(1) });
        let http = Http1 { keep_alive: false, ..Http1::new(HEADER_TIME, MAX_REQUEST_BYTES) };
        let serve = |(stream, scraper)| {
            let pages = pages.clone();
            let served = http.serve(stream, move |request| {
                let (pages, (head, _)) = (pages.clone(), request.into_parts());
                async move { pages.respond(&head, scraper).await }
            });
            async { _ = timeout(CONNECTION_TIME, served).await }
        };
        Connections::new(MAX_CONNECTIONS).accept(|| self.listener.accept(), serve).await;
    }
}

struct Pages<F> {
    metrics: Metrics,
    status: F,
    token: Secret,
    /// Anyone who can reach the port can ask, and must not take more than one thread.
    turn: Semaphore,
}

impl<F: Fn() -> Status + Send + Sync + 'static> Pages<F> {
    async fn respond(self: Arc<Self>, request: &Parts, scraper: SocketAddr) -> Response<Full<Bytes>> {
        let (code, text) = match request.uri.path() {
            _ if ![Method::GET, Method::HEAD].contains(&request.method) => {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
            }
            "/metrics" => {
                let shown = request.headers.get(AUTHORIZATION).cloned();
                self.page(move |pages| pages.metrics_for(scraper, shown)).await
            }
            "/healthz" => {
                self.page(|pages| match (pages.status)().recording {
                    true => (StatusCode::OK, "recording\n".into()),
                    false => {
                        (StatusCode::SERVICE_UNAVAILABLE, "not recording; see `podwire status`\n".into())
                    }
                })
                .await
            }
            _ => (StatusCode::NOT_FOUND, "try /metrics or /healthz\n".into()),
        };
        let mut response = Response::new(Full::from(text));
        *response.status_mut() = code;
        if code == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
        response
    }

    /// Blocks.
    fn metrics_for(&self, scraper: SocketAddr, shown: Option<HeaderValue>) -> (StatusCode, String) {
        match shown {
            _ if scraper.ip().to_canonical().is_loopback() => {}
            None => return (StatusCode::OK, Metrics::render_without_names((self.status)())),
            Some(shown) if self.accepts(&shown) => {}
            Some(_) => {
                return (StatusCode::UNAUTHORIZED, "that is not the token of --metrics-token-file\n".into());
            }
        }
        (StatusCode::OK, self.metrics.render(&(self.status)()))
    }

    fn accepts(&self, shown: &HeaderValue) -> bool {
        let token = self.token.read().inspect_err(|failure| tracing::debug!("{failure}")).unwrap_or_default();
        let is_it = |(scheme, shown): (&str, &str)| {
            scheme.eq_ignore_ascii_case("bearer")
                && bool::from(shown.trim().as_bytes().ct_eq(token.as_bytes()))
        };
        // A file that is being rewritten may be empty for a moment.
        token.len() >= MIN_TOKEN_BYTES
            && shown.to_str().is_ok_and(|text| text.split_once(' ').is_some_and(is_it))
    }

    async fn page(
        self: Arc<Self>,
        make: impl FnOnce(&Self) -> (StatusCode, String) + Send + 'static,
    ) -> (StatusCode, String) {
        let (pages, failed) =
            (self.clone(), || (StatusCode::INTERNAL_SERVER_ERROR, "see the agent's log\n".into()));
        let Ok(turn) = self.turn.acquire().await else { return failed() };
        // The thread gives it back, since it goes on if the client leaves.
        turn.forget();
        let work = move || {
            let page = make(&pages);
            pages.turn.add_permits(1);
            page
        };
        tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| failed())
    }
}
