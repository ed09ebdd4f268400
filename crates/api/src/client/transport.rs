//! The ways to the other side, and how each one's failures are worded.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use podwire_http::Stream;
use tokio::net::UnixStream;
use tokio::time::{Instant, timeout};

use super::hub::{Hub, Stale};
use crate::credentials::Access;
use crate::link::streams::Opener;
use crate::reader::Fault;
use crate::wire::{IF_READY_HEADER, REPLAY_HEADER, asked_replay};
use crate::{ClientError, Error};

type Sent = Result<Response<Incoming>, ClientError>;

pub(crate) enum Transport {
    Socket(PathBuf),
    /// With the name that errors give it.
    InProcess(PathBuf, Box<dyn Fn() -> io::Result<UnixStream> + Send + Sync>),
    Hub(Box<Hub>),
    /// From a hub to an agent.
    Link(Opener),
}

impl Transport {
    /// `patience` is for each attempt.
    pub(super) async fn send(&self, request: Request<Full<Bytes>>, patience: Duration) -> Sent {
        let attempt = async {
            match self {
                Self::Socket(path) => {
                    let stream = UnixStream::connect(path).await.map_err(|cause| unconnected(path, cause))?;
                    self.exchange_on(stream, request, ()).await
                }
                Self::InProcess(name, connect) => {
                    self.exchange_on(connect().map_err(|cause| unconnected(name, cause))?, request, ()).await
                }
                // A hub has a thousand of these futures at once, and none of them needs room for TLS.
                Self::Hub(hub) => Box::pin(self.send_to_hub(hub, request, patience)).await,
                Self::Link(opener) => {
                    let (stream, turn) = opener.open().await.map_err(|fault| self.fault(fault))?;
                    self.exchange_on(stream, request, turn).await
                }
            }
        };
        let limit = if let Self::Hub(_) = self { Duration::MAX } else { patience };
        timeout(limit, attempt).await.unwrap_or_else(|_| Err(self.fault(Fault::Silent)))
    }

    /// Tries again with a new port-forward if the old one is dead, and with new credentials if those are refused.
    async fn send_to_hub(&self, hub: &Hub, request: Request<Full<Bytes>>, patience: Duration) -> Sent {
        let unreached = |cause| ClientError::Remote(format!("cannot reach the hub at {}: {cause}", hub.url));
        let began = Instant::now();
        let attempt = |access: Arc<Access>, has_a_choice: bool| {
            let mut request = request.clone();
            if has_a_choice {
                request.headers_mut().insert(IF_READY_HEADER, 1.into());
            }
            // A new login or port-forward takes time, which a replay must cover too.
            if let Some(ago) = asked_replay(request.headers()) {
                request
                    .headers_mut()
                    .insert(REPLAY_HEADER, ((ago + began.elapsed()).as_millis() as u64).into());
            }
            request.headers_mut().extend(hub.url.headers(&access));
            let attempt = timeout(patience, async move {
                let stream = hub.url.connect_to_any(&access).await.map_err(unreached)?;
                self.exchange_on(stream, request, access).await
            });
            Box::pin(async { attempt.await.unwrap_or_else(|_| Err(self.fault(Fault::Silent))) })
        };
        let access = hub.access();
        let stale = match attempt(access.clone(), access.through.is_some()).await {
            Ok(response)
                if response.status() == StatusCode::SERVICE_UNAVAILABLE && access.through.is_some() =>
            {
                Stale::PortForward
            }
            Ok(response) if response.status() == StatusCode::UNAUTHORIZED => Stale::Credentials,
            Err(_) if access.through.is_some() => Stale::PortForward,
            sent => return sent,
        };
        match hub.renew(&access, stale).await {
            Ok(renewed) => attempt(renewed, false).await,
            Err(Error::Credentials(cause)) => Err(ClientError::Login(cause)),
            Err(error) => Err(unreached(error.to_string())),
        }
    }

    async fn exchange_on(
        &self,
        stream: impl Stream,
        request: Request<Full<Bytes>>,
        held: impl Send + 'static,
    ) -> Sent {
        podwire_http::send(stream, request, held).await.map_err(|error| self.fault(error.into()))
    }

    pub(super) fn refusal(&self, reason: String) -> ClientError {
        match self {
            Self::Socket(_) => ClientError::Refused(reason),
            Self::InProcess(..) => ClientError::Failed(reason),
            Self::Hub(hub) => ClientError::Remote(format!("the hub at {} refuses: {reason}", hub.url)),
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
            (Self::Hub(hub), fault) => ClientError::Remote(format!(
                "no whole answer from the hub at {}: {fault}; see its log, and ask again",
                hub.url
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
