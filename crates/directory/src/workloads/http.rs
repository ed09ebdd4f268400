//! One GET, over a connection of its own.

use std::io;
use std::time::Duration;

use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper::header::HOST;
use hyper::{Request, StatusCode};
use podwire_http::Stream;
use serde::de::DeserializeOwned;

const DEADLINE: Duration = Duration::from_secs(2);
const MAX_BODY: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("cannot be reached: {0}")]
    Connect(io::Error),
    #[error("did not answer within {DEADLINE:?}")]
    Late,
    #[error("answered {0}")]
    Status(StatusCode),
    #[error("gave an answer that cannot be read: {0}")]
    Unreadable(Box<dyn std::error::Error + Send + Sync>),
}

pub(super) async fn get<T: DeserializeOwned, S: Stream>(
    connect: impl Future<Output = io::Result<S>>,
    path: &str,
    header: Option<(&str, &str)>,
) -> Result<T, Failure> {
    let exchange = async {
        let stream = connect.await.map_err(Failure::Connect)?;
        let request = header
            .into_iter()
            .fold(Request::get(path).header(HOST, "localhost"), |request, (name, value)| {
                request.header(name, value)
            });
        let request = request.body(Empty::<Bytes>::new()).map_err(unreadable)?;
        let response = podwire_http::send(stream, request, ()).await.map_err(unreadable)?;
        if !response.status().is_success() {
            return Err(Failure::Status(response.status()));
        }
        let body =
            Limited::new(response.into_body(), MAX_BODY).collect().await.map_err(Failure::Unreadable)?;
        serde_json::from_slice(&body.to_bytes()).map_err(unreadable)
    };
    tokio::time::timeout(DEADLINE, exchange).await.unwrap_or(Err(Failure::Late))
}

fn unreadable(cause: impl std::error::Error + Send + Sync + 'static) -> Failure {
    Failure::Unreadable(cause.into())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// Of an answer that has this many MiB, and no end.
    async fn failure(mebibytes: usize) -> String {
        let (ours, mut theirs) = tokio::io::duplex(1 << 20);
        tokio::spawn(async move {
            theirs.read_u8().await?;
            theirs.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            theirs.write_all(&vec![b' '; mebibytes << 20]).await?;
            theirs.read_to_end(&mut Vec::new()).await
        });
        get::<(), _>(std::future::ready(Ok(ours)), "/", None).await.unwrap_err().to_string()
    }

    #[tokio::test(start_paused = true)]
    async fn an_answer_that_is_late_or_too_large_is_a_failure() {
        assert_eq!(failure(0).await, "did not answer within 2s");
        assert_eq!(failure(65).await, "gave an answer that cannot be read: length limit exceeded");
    }
}
