//! The ways to the other side, and how each one's failures are worded.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use http::header::{HOST, HeaderValue};
use http::uri::PathAndQuery;
use http::{Request, Response};
use http_body_util::Empty;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;

use crate::credentials::Access;
use crate::link::streams::Opener;
use crate::reader::Fault;
use crate::{ClientError, HubUrl};

pub(crate) enum Transport {
    Socket(PathBuf),
    /// With the name that errors give it.
    InProcess(PathBuf, Box<dyn Fn() -> io::Result<UnixStream> + Send + Sync>),
    Hub(HubUrl, Access),
    /// From a hub to an agent.
    Link(Opener),
}

impl Transport {
    pub(super) async fn send(&self, target: PathAndQuery) -> Result<Response<Incoming>, ClientError> {
        let mut request = Request::new(Empty::new());
        *request.uri_mut() = target.into();
        request.headers_mut().insert(HOST, HeaderValue::from_static("podwire"));
        let response = match self {
            Self::Socket(path) => {
                let stream = UnixStream::connect(path).await.map_err(|cause| unconnected(path, cause))?;
                Self::exchange(stream, request, ()).await
            }
            Self::InProcess(name, connect) => {
                Self::exchange(connect().map_err(|cause| unconnected(name, cause))?, request, ()).await
            }
            Self::Hub(url, access) => {
                let unreached =
                    |cause| ClientError::Remote(format!("cannot reach the hub at {url}: {cause}"));
                let stream = url.connect_to_any(access).await.map_err(unreached)?;
                request.headers_mut().extend(url.headers(access));
                Self::exchange(stream, request, ()).await
            }
            Self::Link(opener) => {
                let (stream, turn) = opener.open().await.map_err(|fault| self.fault(fault))?;
                Self::exchange(stream, request, turn).await
            }
        };
        response.map_err(|fault| self.fault(fault))
    }

    /// One request on a connection of its own, which the response may upgrade. `held` lasts as long.
    pub(crate) async fn exchange(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        request: Request<Empty<Bytes>>,
        held: impl Send + 'static,
    ) -> Result<Response<Incoming>, Fault> {
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        // It ends once the response has been read or dropped.
        tokio::spawn(async move { (connection.with_upgrades().await, drop(held)) });
        Ok(sender.send_request(request).await?)
    }

    pub(super) fn refusal(&self, reason: String) -> ClientError {
        match self {
            Self::Socket(_) => ClientError::Refused(reason),
            Self::InProcess(..) => ClientError::Failed(reason),
            Self::Hub(url, _) => ClientError::Remote(format!("the hub at {url} refuses: {reason}")),
            Self::Link(_) => ClientError::Remote(reason),
        }
    }

    pub(super) fn fault(&self, fault: Fault) -> ClientError {
        match (self, fault) {
            (Self::Socket(path) | Self::InProcess(path, _), fault) => match fault {
                Fault::Silent => ClientError::Silent(path.clone()),
                Fault::CutShort => ClientError::CutShort(path.clone()),
                Fault::Garbled(cause) => ClientError::Garbled(path.clone(), cause),
            },
            (Self::Hub(url, _), fault) => ClientError::Remote(format!(
                "no whole answer from the hub at {url}: {fault}; see its log, and ask again"
            )),
            (Self::Link(_), fault) => ClientError::Remote(fault.to_string()),
        }
    }
}

fn unconnected(socket: &Path, cause: io::Error) -> ClientError {
    let socket = socket.to_owned();
    match cause.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => ClientError::NoAgent(socket),
        ErrorKind::PermissionDenied => ClientError::Forbidden(socket),
        ErrorKind::WouldBlock => ClientError::Silent(socket),
        _ => ClientError::Connect(socket, cause),
    }
}
