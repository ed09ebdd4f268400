//! Accepts connections, and ends them at shutdown.

mod link;
mod routes;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use podwire_api::serving::Site;
use podwire_bucket::Bucket;
use podwire_clickhouse::Archive;
use podwire_http::{Connections, Http1};
use podwire_tls::ServerConfig;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

pub use self::routes::ask_bucket;
use self::routes::{Caller, Routes};
use crate::bucket::Histories;

use crate::{Cluster, Hub};

/// Further clients wait in the kernel's backlog. A connection that has become a link no longer counts.
const MAX_CONNECTIONS: usize = 2048;
/// So that one stranger cannot hold them all.
const MAX_FROM_ONE_ADDRESS: usize = 128;
const MAX_HANDSHAKES: usize = 512;
const BACKLOG: i32 = 4096;
/// For the handshake, and again for the request's line and headers.
const OPENING_TIME: Duration = Duration::from_secs(5);
const HTTP: Http1 = Http1::new(OPENING_TIME, 64 << 10);
/// Ends a connection whose client has vanished or reads nothing, a little after its query gave up.
const DEAD_TIME: Duration = Duration::from_secs(6 * 60);

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// How long an agent has for an answer before its node is a gap.
    pub node_timeout: Duration,
    /// The longest between checks of the credential of a link or a follower.
    pub recheck_interval: Duration,
    /// How soon after its start a hub can expect its agents.
    pub warm_up: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        let [node_timeout, recheck_interval, warm_up] = [5, 60, 10].map(Duration::from_secs);
        Self { node_timeout, recheck_interval, warm_up }
    }
}

/// A listening socket.
#[derive(Debug)]
pub struct Server {
    listener: TcpListener,
    tls: Arc<ServerConfig>,
    archive: Option<Arc<Archive>>,
    bucket: Option<Arc<Histories>>,
    site: Option<Arc<dyn Site>>,
}

impl Server {
    /// Needs a runtime.
    pub fn bind(address: SocketAddr, tls: Arc<ServerConfig>) -> io::Result<Self> {
        Ok(Self {
            listener: podwire_http::listen(address, BACKLOG)?,
            tls,
            archive: None,
            bucket: None,
            site: None,
        })
    }

    /// Has the past answered from ClickHouse.
    #[must_use]
    pub(crate) fn with_archive(self, archive: Option<Archive>) -> Self {
        Self { archive: archive.map(Arc::new), ..self }
    }

    /// Has the nodes that cannot answer stood in for by their histories there.
    #[must_use]
    pub fn with_bucket(self, bucket: Option<Bucket>) -> Self {
        Self { bucket: bucket.map(|bucket| Histories::new(bucket).into()), ..self }
    }

    /// Has the web page served too.
    #[must_use]
    pub fn with_site(self, site: Option<Arc<dyn Site>>) -> Self {
        Self { site, ..self }
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// At `shutdown` it closes every link and connection. A stream then lacks its `end`.
    pub async fn serve(self, cluster: Arc<impl Cluster>, timing: Timing, shutdown: impl Future) {
        let hub = Arc::new(Hub { bucket: self.bucket.clone(), ..Hub::new(cluster, timing, self.archive) });
        let mut listing = JoinSet::new();
        self.bucket
            .into_iter()
            .for_each(|bucket| _ = listing.spawn(async move { bucket.keep_listed().await }));
        let (_stop, stopping) = watch::channel(());
        let (routes, acceptor) =
            (Arc::new(Routes::new(hub, self.site, stopping)), TlsAcceptor::from(self.tls));
        let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
        let mut places = HashMap::<IpAddr, Arc<Semaphore>>::new();
        let serve = |(stream, from): (TcpStream, SocketAddr)| {
            let source = from.ip().to_canonical();
            places.retain(|_, free| free.available_permits() < MAX_FROM_ONE_ADDRESS);
            let free = places.entry(source).or_insert_with(|| Semaphore::new(MAX_FROM_ONE_ADDRESS).into());
            let place = free.clone().try_acquire_owned();
            let served = converse(stream, source, acceptor.clone(), handshakes.clone(), routes.clone());
            async move {
                if place.is_err() {
                    tracing::debug!(%source, "too many connections from one address");
                } else if let Err(error) = served.await {
                    tracing::debug!(%source, %error, "a connection ended early");
                }
            }
        };
        let mut connections = Connections::new(MAX_CONNECTIONS);
        tokio::select! {
            _ = shutdown => {}
            _ = connections.accept(|| self.listener.accept(), serve) => {}
        }
        connections.close(Duration::ZERO).await;
    }
}

async fn converse(
    stream: TcpStream,
    source: IpAddr,
    acceptor: TlsAcceptor,
    handshakes: Arc<Semaphore>,
    routes: Arc<Routes<impl Cluster>>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(DEAD_TIME / 4))?;
    SockRef::from(&stream).set_tcp_user_timeout(Some(DEAD_TIME))?;
    let handshake = async {
        let _turn = handshakes.acquire().await;
        acceptor.accept(stream).await
    };
    let stream = timeout(OPENING_TIME, handshake).await??;
    let caller = Caller { source, chain: stream.get_ref().1.peer_certificates().map(<[_]>::to_vec) };
    let respond = move |request| {
        let (routes, caller) = (routes.clone(), caller.clone());
        async move { routes.respond(request, caller).await }
    };
    HTTP.serve(stream, respond).await;
    Ok(())
}
