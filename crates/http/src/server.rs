//! Listens, accepts a bounded number of connections, and serves HTTP/1 on one.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::Stream;

/// An accept fails when descriptors or memory run out, and trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// `[::]` takes IPv4 too, and only that on a host with no IPv6. Needs a runtime.
pub fn listen(address: SocketAddr, backlog: i32) -> io::Result<TcpListener> {
    let bind = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(backlog)?;
        TcpListener::from_std(socket.into())
    };
    match bind(address) {
        Err(error) if address.ip() == Ipv6Addr::UNSPECIFIED && error.kind() != io::ErrorKind::AddrInUse => {
            bind((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        bound => bound,
    }
}

/// The tasks that serve one listener's connections. Dropping it ends them.
pub struct Connections {
    limit: usize,
    evicts_after: Option<Duration>,
    tasks: JoinSet<()>,
    /// When each task may be evicted, the oldest first.
    evictable: VecDeque<(Instant, AbortHandle)>,
}

impl Connections {
    /// Beyond `limit`, clients wait in the kernel's backlog.
    pub fn new(limit: usize) -> Self {
        Self { limit, evicts_after: None, tasks: JoinSet::new(), evictable: VecDeque::new() }
    }

    /// At the limit the oldest makes way once it is this old, so that silent connections keep nobody out.
    #[must_use]
    pub fn evicting_after(self, age: Duration) -> Self {
        Self { evicts_after: Some(age), ..self }
    }

    /// Runs `serve` in a task for each connection that `accept` gives, until the future is dropped.
    pub async fn accept<C, A, S>(
        &mut self,
        accept: impl Fn() -> A,
        mut serve: impl FnMut(C) -> S,
    ) -> Infallible
    where
        A: Future<Output = io::Result<C>>,
        S: Future<Output = ()> + Send + 'static,
    {
        let mut quiet_until = Instant::now();
        loop {
            let has_room = self.tasks.len() < self.limit || self.evicts_after.is_some();
            let accepted = tokio::select! {
                Some(_) = self.tasks.join_next() => continue,
                accepted = accept(), if has_room => accepted,
            };
            match accepted {
                Ok(connection) => {
                    self.make_room().await;
                    let task = self.tasks.spawn(serve(connection));
                    self.evictable.extend(self.evicts_after.map(|age| (Instant::now() + age, task)));
                }
                Err(error) => {
                    if Instant::now() >= quiet_until {
                        tracing::warn!(%error, "cannot accept a connection");
                        quiet_until = Instant::now() + WARNING_INTERVAL;
                    }
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// Gives the connections `grace` to finish, and then ends them.
    pub async fn close(mut self, grace: Duration) {
        let _ = timeout(grace, async { while self.tasks.join_next().await.is_some() {} }).await;
        self.tasks.shutdown().await;
    }

    async fn make_room(&mut self) {
        while self.tasks.try_join_next().is_some() {}
        while self.evictable.pop_front_if(|(_, task)| task.is_finished()).is_some() {}
        if self.evictable.len() > 2 * self.limit {
            self.evictable.retain(|(_, task)| !task.is_finished());
        }
        if self.tasks.len() >= self.limit
            && let Some((deadline, oldest)) = self.evictable.front()
            && timeout_at(*deadline, self.tasks.join_next()).await.is_err()
        {
            oldest.abort();
            self.tasks.join_next().await;
        }
    }
}

/// How one connection is served.
#[derive(Clone, Copy, Debug)]
pub struct Http1 {
    /// For a request's line and headers. It also ends a connection that idles between requests.
    pub head_time: Duration,
    pub max_head_bytes: usize,
    pub keep_alive: bool,
    /// Whether a client that has shut down its sending side still gets its answer.
    pub half_close: bool,
}

impl Http1 {
    pub const fn new(head_time: Duration, max_head_bytes: usize) -> Self {
        Self { head_time, max_head_bytes, keep_alive: true, half_close: false }
    }

    /// Answers requests until the client leaves, or a response upgrades the connection.
    pub async fn serve<R, B>(self, stream: impl Stream, respond: impl Fn(Request<Incoming>) -> R)
    where
        R: Future<Output = Response<B>>,
        B: Body<Error: Into<Box<dyn Error + Send + Sync>>> + 'static,
    {
        self.serve_until(std::future::pending::<()>(), stream, respond).await;
    }

    /// After `stop` it finishes the response that it has begun, and takes no more requests.
    pub async fn serve_until<R, B>(
        self,
        stop: impl Future,
        stream: impl Stream,
        respond: impl Fn(Request<Incoming>) -> R,
    ) where
        R: Future<Output = Response<B>>,
        B: Body<Error: Into<Box<dyn Error + Send + Sync>>> + 'static,
    {
        let service = service_fn(move |request| {
            let response = respond(request);
            async { Ok::<_, Infallible>(response.await) }
        });
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(self.head_time)
                .max_buf_size(self.max_head_bytes)
                .keep_alive(self.keep_alive)
                .half_close(self.half_close)
                .serve_connection(TokioIo::new(stream), service)
                .with_upgrades()
        );
        let result = tokio::select! {
            result = connection.as_mut() => result,
            _ = stop => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        if let Err(error) = result {
            tracing::debug!(%error, "a connection ended early");
        }
    }
}
