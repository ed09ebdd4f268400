//! Accepts connections, and ends them at shutdown.

pub(crate) mod body;
pub(crate) mod exchange;
mod routes;
mod socket;
mod streams;

pub use self::streams::has_a_spare_core;

use std::io;
use std::os::unix::net::UnixListener as StdListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use podwire_http::{Connections, Http1, Stream};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;

pub(crate) use self::routes::Routes;
use self::socket::SocketFile;
use crate::{Backend, Error};

/// Further clients wait in the kernel's backlog. Streams have lower bounds of their own, so that they
/// cannot crowd out `status` and `whois`.
const MAX_CONNECTIONS: usize = 128;
/// For a request's line and headers.
const MAX_REQUEST_BYTES: usize = 64 * 1024;
/// Also ends a connection that idles between requests.
const HEADER_TIME: Duration = Duration::from_secs(5);
/// How long clients have, at shutdown, to read what is left.
const DRAIN_TIME: Duration = Duration::from_secs(2);

/// A listening socket. Dropping it removes the socket's file.
#[derive(Debug)]
pub struct Server {
    file: SocketFile,
    listener: StdListener,
}

impl Server {
    /// Makes the socket, and its folder if need be. Needs no runtime.
    pub fn bind(path: impl AsRef<Path>) -> Result<Self, Error> {
        socket::listen(path.as_ref()).map(|(listener, file)| Self { file, listener })
    }

    /// Serves until `shutdown`, then removes the socket and gives clients a moment to finish. Followers
    /// end cleanly if the backend closes their channel in that time.
    pub async fn serve(self, backend: Arc<impl Backend>, shutdown: impl Future) {
        let listener = match UnixListener::from_std(self.listener) {
            Ok(listener) => listener,
            Err(error) => return tracing::error!(%error, "cannot serve the API"),
        };
        let routes = Arc::new(Routes::new(backend));
        let (stop, stopping) = watch::channel(());
        let serve = |(stream, _)| {
            let trusted = is_trusted(&stream);
            converse(stream, trusted, routes.clone(), stopping.clone())
        };
        let mut connections = Connections::new(MAX_CONNECTIONS);
        tokio::select! {
            _ = shutdown => {}
            _ = connections.accept(|| listener.accept(), serve) => {}
        }
        drop((self.file, listener, stop));
        connections.close(DRAIN_TIME).await;
    }
}

/// Makes connections to a backend that has no socket. Each is served by a task of its own.
pub(crate) fn in_process(backend: Arc<impl Backend>) -> impl Fn() -> io::Result<UnixStream> + Send + Sync {
    let (routes, never_stops) = (Arc::new(Routes::new(backend)), watch::Sender::new(()));
    move || {
        let (ours, theirs) = UnixStream::pair()?;
        tokio::spawn(converse(ours, true, routes.clone(), never_stops.subscribe()));
        Ok(theirs)
    }
}

/// The socket's mode keeps others out; this holds even after someone has loosened it.
fn is_trusted(stream: &UnixStream) -> bool {
    let own_uid = rustix::process::geteuid().as_raw();
    stream.peer_cred().is_ok_and(|peer| [0, own_uid].contains(&peer.uid()))
}

pub(crate) async fn converse(
    stream: impl Stream,
    trusted: bool,
    routes: Arc<Routes<impl Backend>>,
    mut stopping: watch::Receiver<()>,
) {
    let respond = move |request: http::Request<_>| {
        let (routes, (head, body)) = (routes.clone(), request.into_parts());
        async move { routes.respond(&head, body, trusted).await }
    };
    let http = Http1 { keep_alive: trusted, ..Http1::new(HEADER_TIME, MAX_REQUEST_BYTES) };
    http.serve_until(stopping.changed(), stream, respond).await;
}
