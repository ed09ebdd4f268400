//! Listening sockets.

use std::io;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use podwire_http::Connections;
use rustix::fs::Mode;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::{TcpListener, TcpStream};

use super::Error;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
/// After `accept` has failed, most likely for want of descriptors.
pub(super) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// For so long a connection keeps its place, however many wait.
const LEAST_TIME: Duration = Duration::from_secs(1);

/// Where to listen for TCP.
#[derive(Clone, Debug)]
pub struct Listen {
    /// An address or a name. Empty means every address of both families.
    pub host: String,
    pub port: u16,
    /// The flag that sets the port.
    pub flag: &'static str,
}

impl Listen {
    pub(super) fn bind(&self) -> Result<TcpListener, Error> {
        let Self { host, port, flag } = self;
        let bind = || match host.trim_matches(['[', ']']) {
            "" | "0.0.0.0" | "::" => podwire_http::listen((Ipv6Addr::UNSPECIFIED, *port).into(), BACKLOG),
            host => {
                let address = (host, *port).to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
                podwire_http::listen(address.ok_or(io::ErrorKind::AddrNotAvailable)?, BACKLOG)
            }
        };
        bind().map_err(|cause| Error::Listen { place: format!("{host}:{port}"), flag, cause })
    }
}

/// Runs `serve` for each connection, at most `limit` at once. The oldest makes way for one more, so that silent
/// connections keep nobody out.
pub(super) async fn accept_each<F>(
    listener: TcpListener,
    limit: usize,
    serve: impl Fn(TcpStream, SocketAddr) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    let mut connections = Connections::new(limit).evicting_after(LEAST_TIME);
    connections.accept(|| listener.accept(), move |(stream, peer)| serve(stream, peer)).await;
}

/// A listening Unix socket, whose file goes with it.
pub(super) struct UnixListener {
    pub(super) socket: Socket,
    path: PathBuf,
    file: Option<(u64, u64)>,
    is_abstract: bool,
}

impl UnixListener {
    /// A name that begins with `@` is an abstract one.
    pub(super) fn bind(path: &Path, replaces: bool) -> Result<Self, Error> {
        let bind = || {
            let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
            let is_leftover = |found: std::fs::Metadata| found.file_type().is_socket() || found.len() == 0;
            if replaces && path.symlink_metadata().is_ok_and(is_leftover) {
                std::fs::remove_file(path)?;
            }
            let name = path.to_str().and_then(|path| path.strip_prefix('@'));
            let address =
                name.map_or_else(|| SockAddr::unix(path), |name| SockAddr::unix(format!("\0{name}")))?;
            let mask = rustix::process::umask(Mode::RWXO);
            let bound = socket.bind(&address);
            rustix::process::umask(mask);
            bound.and_then(|()| socket.listen(BACKLOG))?;
            Ok(Self { socket, path: path.into(), file: identify(path), is_abstract: name.is_some() })
        };
        bind().map_err(|cause| Error::Listen { place: path.display().to_string(), flag: "--uds-name", cause })
    }

    pub(super) fn accept(&self) -> io::Result<Socket> {
        use rustix::net::{SocketFlags, accept_with};
        Ok(accept_with(&self.socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?.into())
    }

    /// An abstract socket has no file whose mode could keep out other users.
    pub(super) fn check(&self, client: &Socket) -> Result<(), String> {
        if !self.is_abstract {
            return Ok(());
        }
        let user = getsockopt(client, sockopt::PeerCredentials).map_err(|error| error.to_string())?.uid();
        if [0, rustix::process::geteuid().as_raw()].contains(&user) {
            return Ok(());
        }
        Err(format!("the user {user} is neither root nor the server's; for others, give --uds-name a path"))
    }
}

impl Drop for UnixListener {
    fn drop(&mut self) {
        // Our successor may have put its own there already.
        if self.file.is_some() && identify(&self.path) == self.file {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

fn identify(path: &Path) -> Option<(u64, u64)> {
    path.symlink_metadata().ok().map(|file| (file.dev(), file.ino()))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn a_connection_too_many_waits_a_second_and_then_takes_the_oldest_ones_place() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(accept_each(listener, 1, |mut stream: TcpStream, _| async move {
            stream.write_u8(7).await.unwrap();
            let _ = stream.read_u8().await;
        }));
        let mut first = TcpStream::connect(address).await.unwrap();
        let mut second = TcpStream::connect(address).await.unwrap();
        assert_eq!(first.read_u8().await.unwrap(), 7);
        assert!(timeout(Duration::from_millis(100), second.read_u8()).await.is_err());
        assert_eq!(timeout(Duration::from_secs(30), second.read_u8()).await.unwrap().unwrap(), 7);
        assert!(first.read_u8().await.is_err());
    }
}
