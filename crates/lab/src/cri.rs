//! Blocking calls to a container runtime.

use std::path::Path;

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status};

use crate::{Must, patience};

#[allow(unreachable_pub, clippy::all, clippy::allow_attributes_without_reason, reason = "generated")]
pub(crate) mod api {
    include!(concat!(env!("OUT_DIR"), "/runtime.v1.rs"));
}

/// Makes one call on a connection of its own, so that a restart of the runtime leaves nothing stale.
pub(crate) fn call<T>(
    socket: &Path,
    request: impl AsyncFnOnce(Channel) -> Result<Response<T>, Status>,
) -> Result<T, String> {
    let socket = socket.to_owned();
    let connector = tower::service_fn(move |_| {
        let socket = socket.clone();
        async { UnixStream::connect(socket).await.map(TokioIo::new) }
    });
    let exchange = async {
        let channel = Endpoint::from_static("http://localhost").connect_with_connector(connector).await;
        let response = request(channel.map_err(|error| format!("{error:?}"))?).await;
        response.map(Response::into_inner).map_err(|status| status.message().to_owned())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().must("start tokio");
    runtime
        .block_on(async { tokio::time::timeout(patience(), exchange).await })
        .unwrap_or_else(|_| Err(format!("the runtime gave no answer in {:?}", patience())))
}
