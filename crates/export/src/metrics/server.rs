//! Serves `/metrics` and `/healthz`.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HeaderValue};
use http::{Method, Response, StatusCode};
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use podwire_model::Status;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Metrics;
use crate::Failure;

/// Further clients wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const HEADER_TIME: Duration = Duration::from_secs(5);
/// Each connection has one request.
const CONNECTION_TIME: Duration = Duration::from_secs(20);
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

pub struct MetricsServer(TcpListener);

impl MetricsServer {
    /// `[::]` takes IPv4 too, and only that on a node with no IPv6. Needs a runtime.
    pub fn bind(address: SocketAddr) -> Result<Self, Failure> {
        let has_ipv6 = || Socket::new(Domain::IPV6, Type::STREAM, None).is_ok();
        let everywhere = (Ipv4Addr::UNSPECIFIED, address.port()).into();
        let bound = listen(if address.ip().is_unspecified() && !has_ipv6() { everywhere } else { address });
        bound.map(Self).map_err(|cause| {
            Failure::new(
                format!("cannot serve metrics at {address}: {cause}"),
                "choose another --metrics-listen",
            )
        })
    }

    /// Serves until it is dropped. `status` may block.
    pub async fn serve(self, metrics: Metrics, status: impl Fn() -> Status + Send + Sync + 'static) {
        let (pages, mut connections) =
            (Arc::new(Pages { metrics, status, turn: Semaphore::new(1) }), JoinSet::new());
        loop {
            let accepted = tokio::select! {
                Some(_) = connections.join_next() => continue,
                accepted = self.0.accept(), if connections.len() < MAX_CONNECTIONS => accepted,
            };
            let Ok((stream, _)) =
                accepted.inspect_err(|error| tracing::debug!(%error, "cannot accept a scraper"))
            else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let pages = pages.clone();
            let service = service_fn(move |request: hyper::Request<_>| {
                let (pages, (head, _)) = (pages.clone(), request.into_parts());
                async move { Ok::<_, Infallible>(pages.respond(&head.method, head.uri.path()).await) }
            });
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(HEADER_TIME)
                .max_buf_size(MAX_REQUEST_BYTES)
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), service);
            connections.spawn(timeout(CONNECTION_TIME, connection));
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(128)?;
    TcpListener::from_std(socket.into())
}

struct Pages<F> {
    metrics: Metrics,
    status: F,
    /// Anyone who can reach the port can ask, and must not take more than one thread.
    turn: Semaphore,
}

impl<F: Fn() -> Status + Send + Sync + 'static> Pages<F> {
    async fn respond(self: Arc<Self>, method: &Method, path: &str) -> Response<Full<Bytes>> {
        let (code, text) = match path {
            _ if ![Method::GET, Method::HEAD].contains(method) => {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
            }
            "/metrics" => self.page(|pages| (StatusCode::OK, pages.metrics.render(&(pages.status)()))).await,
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
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
        response
    }

    async fn page(self: Arc<Self>, make: fn(&Self) -> (StatusCode, String)) -> (StatusCode, String) {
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
