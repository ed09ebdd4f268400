//! The health and admin ports.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HOST, HeaderValue, LOCATION};
use hyper::http::uri::Authority;
use hyper::{Request, Response, StatusCode};
use podwire_http::Http1;

use super::listen::accept_each;
use super::{Common, Error};
use crate::metrics::Metrics;
use crate::relay::Side;

const MAX_CONNECTIONS: usize = 512;
const MAX_HEAD: usize = 16 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
/// Ends a client that never reads its answers.
const MAX_LIFETIME: Duration = Duration::from_secs(3600);
const NO_PROFILES: &str =
    "These profiles are Go's, and podwire has none. Use perf, and the process_* metrics.\n";

type Reply = Response<Full<Bytes>>;

struct Site {
    side: Side,
    is_admin: bool,
    has_profiling: bool,
    health_port: u16,
    metrics: Arc<Metrics>,
}

pub(super) fn serve(side: Side, common: &Common, metrics: &Arc<Metrics>) -> Result<(), Error> {
    for (listen, is_admin) in [(&common.health, false), (&common.admin, true)] {
        let (has_profiling, health_port) = (common.has_profiling, common.health.port);
        let site = Arc::new(Site { side, is_admin, has_profiling, health_port, metrics: metrics.clone() });
        tokio::spawn(accept_each(listen.bind()?, MAX_CONNECTIONS, move |stream, _| {
            let site = site.clone();
            let http = Http1 { half_close: true, ..Http1::new(HEAD_TIMEOUT, MAX_HEAD) };
            let connection = http.serve(stream, move |request| std::future::ready(site.answer(&request)));
            async move { _ = tokio::time::timeout(MAX_LIFETIME, connection).await }
        }));
    }
    Ok(())
}

impl Site {
    fn answer<B>(&self, request: &Request<B>) -> Reply {
        match (request.uri().path(), self.is_admin, self.side) {
            ("/metrics", true, Side::Agent) => self.redirect(request),
            ("/metrics", ..) => {
                let mut reply = reply(StatusCode::OK, self.metrics.render());
                let kind = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
                reply.headers_mut().insert(CONTENT_TYPE, kind);
                reply
            }
            ("/healthz", false, _) => reply(StatusCode::OK, "ok"),
            ("/readyz" | "/ready", false, Side::Server) => self.server_readiness(),
            ("/readyz" | "/ready", false, Side::Agent) => {
                let query = request.uri().query().unwrap_or_default();
                self.agent_readiness(
                    form_urlencoded::parse(query.as_bytes()).any(|(key, _)| key == "verbose"),
                )
            }
            ("/debug/pprof" | "/debug/pprof/", true, _) if self.has_profiling => {
                reply(StatusCode::OK, NO_PROFILES)
            }
            (path, true, _) if self.has_profiling && path.starts_with("/debug/pprof/") => {
                reply(StatusCode::NOT_IMPLEMENTED, NO_PROFILES)
            }
            _ => reply(StatusCode::NOT_FOUND, "404 page not found\n"),
        }
    }

    fn server_readiness(&self) -> Reply {
        if self.metrics.is_stopping.load(Relaxed) {
            reply(StatusCode::INTERNAL_SERVER_ERROR, "the server is stopping")
        } else if self.metrics.has_backend() {
            reply(StatusCode::OK, "ok")
        } else {
            reply(StatusCode::INTERNAL_SERVER_ERROR, "no connection to any proxy agent")
        }
    }

    fn agent_readiness(&self, is_verbose: bool) -> Reply {
        let (links, known) = (self.metrics.links.get(), self.metrics.known_servers.get());
        if links == 0 {
            let checks = "[+]ping ok\n[-]server-connected failed: no servers connected\n";
            return reply(StatusCode::SERVICE_UNAVAILABLE, checks);
        }
        // One link is enough to be of use, so a gap is shown and fails nothing.
        let gap = (links < known).then(|| {
            format!("[!]all-servers: connected to {links} of {known}; if a balancer hides some, list them in --proxy-server-host\n")
        });
        let checks = format!("[+]ping ok\n[+]server-connected ok\n{}check passed\n", gap.unwrap_or_default());
        reply(StatusCode::OK, if is_verbose { checks } else { "ok".to_owned() })
    }

    fn redirect<B>(&self, request: &Request<B>) -> Reply {
        let named = request.headers().get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let host = named.as_ref().map_or("localhost", Authority::host);
        let mut reply = reply(StatusCode::MOVED_PERMANENTLY, "");
        let location = HeaderValue::try_from(format!("http://{host}:{}/metrics", self.health_port));
        reply.headers_mut().extend(location.map(|location| (LOCATION, location)));
        reply
    }
}

fn reply(status: StatusCode, text: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(text.into()));
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    reply
}

#[cfg(test)]
mod tests {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;
    use tokio::time::timeout;

    use super::*;
    use crate::shell::Listen;

    #[tokio::test]
    async fn silent_connections_keep_out_no_health_check() {
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let listen = |port| Listen { host: "127.0.0.1".to_owned(), port, flag: "--port" };
        let common = Common {
            health: listen(address.port()),
            admin: listen(0),
            has_profiling: false,
            kubeconfig: None,
            access_log: None,
        };
        serve(Side::Server, &common, &Arc::new(Metrics::new(Side::Server, &[]))).unwrap();
        let mut silent = Vec::new();
        for _ in 0..512 {
            silent.push(TcpStream::connect(address).await.unwrap());
        }
        let (mut late, mut start) = (TcpStream::connect(address).await.unwrap(), [0; 12]);
        late.write_all(b"GET /healthz HTTP/1.1\r\n\r\n").await.unwrap();
        timeout(Duration::from_secs(30), late.read_exact(&mut start)).await.unwrap().unwrap();
        assert_eq!(&start, b"HTTP/1.1 200");
        assert_eq!(silent[0].read(&mut start).await.unwrap(), 0);
    }
}
