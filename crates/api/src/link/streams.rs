//! The streams of a link, each with its own flow control.
//!
//! They are yamux's, since an idle HTTP/2 connection holds several times the memory, and a hub has thousands.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use yamux::{Config, DEFAULT_CREDIT, Mode};

use crate::reader::{Fault, Reader, Source};

/// Further requests to one agent wait.
const MAX_REQUESTS: usize = 128;
/// Passing this ends a link, so it leaves room for streams whose end is on its way.
const MAX_STREAMS: usize = 4 * MAX_REQUESTS;
const FRAME_BYTES: usize = 64 << 10;

pub(crate) type Stream = Compat<yamux::Stream>;

/// Its streams move only while it is awaited.
pub(super) struct Connection(Box<yamux::Connection<Compat<TokioIo<Upgraded>>>>);

impl Connection {
    pub(super) fn new(link: Upgraded, mode: Mode) -> Self {
        let mut config = Config::default();
        // Windows never grow, so a hub holds 256 KiB of a stream whose own client is slow.
        let windows = MAX_STREAMS * DEFAULT_CREDIT as usize;
        config.set_max_num_streams(MAX_STREAMS).set_max_connection_receive_window(Some(windows));
        config.set_split_send_size(FRAME_BYTES);
        Self(Box::new(yamux::Connection::new(TokioIo::new(link).compat(), config, mode)))
    }

    pub(super) async fn open(&mut self) -> Result<Stream, Fault> {
        Ok(poll_fn(|context| self.0.poll_new_outbound(context)).await.map_err(|_| Fault::CutShort)?.compat())
    }

    pub(super) async fn accept(&mut self) -> Result<Stream, Fault> {
        let accepted = poll_fn(|context| self.0.poll_next_inbound(context)).await;
        Ok(accepted.and_then(Result::ok).ok_or(Fault::CutShort)?.compat())
    }

    /// Gives the work that keeps the link going, which ends when it does. It takes no more streams.
    pub(super) fn into_opener(mut self) -> (Opener, impl Future<Output = ()>) {
        let (wanted, mut wishes) = mpsc::channel::<oneshot::Sender<Stream>>(MAX_REQUESTS);
        let mut waiting = None;
        let work = poll_fn(move |context| {
            loop {
                if waiting.is_none()
                    && let Poll::Ready(wish) = wishes.poll_recv(context)
                {
                    waiting = wish;
                }
                if waiting.is_some()
                    && let Poll::Ready(opened) = self.0.poll_new_outbound(context)
                {
                    let Some((wish, stream)) = waiting.take().zip(opened.ok()) else {
                        return Poll::Ready(());
                    };
                    let _ = wish.send(stream.compat());
                } else if !matches!(ready!(self.0.poll_next_inbound(context)), Some(Ok(_))) {
                    return Poll::Ready(());
                }
            }
        });
        (Opener { wanted, turns: Arc::new(Semaphore::new(MAX_REQUESTS)) }, work)
    }
}

pub(crate) struct Opener {
    wanted: mpsc::Sender<oneshot::Sender<Stream>>,
    turns: Arc<Semaphore>,
}

impl Opener {
    /// The turn must be kept for as long as the stream.
    pub(crate) async fn open(&self) -> Result<(Stream, OwnedSemaphorePermit), Fault> {
        let turn = self.turns.clone().acquire_owned().await.map_err(|_| Fault::CutShort)?;
        let (wish, granted) = oneshot::channel();
        self.wanted.send(wish).await.map_err(|_| Fault::CutShort)?;
        Ok((granted.await.map_err(|_| Fault::CutShort)?, turn))
    }
}

impl Source for Stream {
    async fn read_into(&mut self, buffer: &mut BytesMut) -> Result<(), Fault> {
        self.read_buf(buffer).await.ok().filter(|count| *count > 0).map(drop).ok_or(Fault::CutShort)
    }
}

impl Reader<Stream> {
    /// After an error the stream is of no more use.
    pub(super) async fn send(&mut self, line: Bytes, patience: Duration) -> Result<(), Fault> {
        let written = timeout(patience, self.source.write_all(&line)).await;
        written.map_err(|_| Fault::Silent)?.map_err(|_| Fault::CutShort)
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::Empty;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_request_too_many_waits_until_another_ends() {
        let (ours, mut theirs) = tokio::io::duplex(1 << 20);
        let upgrade = async {
            assert!(theirs.read(&mut [0; 1024]).await.unwrap() > 0);
            theirs.write_all(b"HTTP/1.1 101 Switching Protocols\r\n\r\n").await.unwrap();
        };
        let asked = podwire_http::send(ours, http::Request::new(Empty::<bytes::Bytes>::new()), ());
        let (response, ()) = tokio::join!(asked, upgrade);
        let link = hyper::upgrade::on(response.unwrap()).await.unwrap();
        let (opener, work) = Connection::new(link, Mode::Server).into_opener();
        tokio::spawn(work);

        let mut requests = Vec::new();
        for _ in 0..128 {
            requests.push(opener.open().await.unwrap());
        }
        assert!(timeout(Duration::from_secs(1), opener.open()).await.is_err());
        requests.pop();
        assert!(matches!(timeout(Duration::from_secs(1), opener.open()).await, Ok(Ok(_))));
    }
}
