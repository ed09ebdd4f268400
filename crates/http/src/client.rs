//! From a name to a connection, and from a connection to a response. No redirect is followed.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_util::either::Either;

use crate::Stream;

/// For resolving, and for connecting to each address with its TLS handshake.
const STEP_TIME: Duration = Duration::from_secs(5);
/// Of one name. More would be a mistake in the name, not a set of replicas.
const MAX_ADDRESSES: usize = 16;

/// A name or an address, and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    pub name: ServerName<'static>,
    pub port: u16,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("it has no address")]
    NoAddress,
    #[error("no answer in {STEP_TIME:?}")]
    Silent,
    #[error(transparent)]
    Tcp(#[from] io::Error),
    #[error("TLS failed: {0}")]
    Tls(io::Error),
}

impl Host {
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let name = self.name.to_str();
        let found = timeout(STEP_TIME, lookup_host((&*name, self.port))).await;
        let found = found.map_err(|_| io::Error::other("the resolver does not answer"))?;
        Ok(found?.take(MAX_ADDRESSES).collect())
    }

    /// Tries each address in turn. A failure of TLS says the most, so no later one replaces it.
    pub async fn connect(
        &self,
        addresses: &[SocketAddr],
        tls: Option<Arc<ClientConfig>>,
    ) -> Result<impl Stream + use<>, ConnectError> {
        let mut failure = ConnectError::NoAddress;
        for address in addresses {
            let attempt = async {
                let stream = TcpStream::connect(address).await?;
                stream.set_nodelay(true)?;
                let Some(tls) = tls.clone() else { return Ok(Either::Left(stream)) };
                let secured = TlsConnector::from(tls).connect(self.name.clone(), stream).await;
                secured.map(Either::Right).map_err(ConnectError::Tls)
            };
            match timeout(STEP_TIME, attempt).await.unwrap_or(Err(ConnectError::Silent)) {
                Ok(stream) => return Ok(stream),
                Err(_) if matches!(failure, ConnectError::Tls(_)) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.to_str() {
            name if name.contains(':') => write!(f, "[{name}]:{}", self.port),
            name => write!(f, "{name}:{}", self.port),
        }
    }
}

/// A task runs the connection, and keeps `held`, until the sender and its last response are dropped.
pub async fn handshake<B>(stream: impl Stream, held: impl Send + 'static) -> hyper::Result<SendRequest<B>>
where
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(async move { (connection.with_upgrades().await, drop(held)) });
    Ok(sender)
}

/// One request on a connection of its own, which the response may upgrade.
pub async fn send<B>(
    stream: impl Stream,
    request: Request<B>,
    held: impl Send + 'static,
) -> hyper::Result<Response<Incoming>>
where
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    handshake(stream, held).await?.send_request(request).await
}
