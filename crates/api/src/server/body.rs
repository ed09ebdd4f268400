//! A response body of JSON lines, with a bounded queue behind it.

use std::convert::Infallible;
use std::mem;
use std::ops::ControlFlow;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use hyper::body::{Body, Frame};
use podwire_model::{Answer, Record, Renderer, Syntax, Total, TotalColumns};
use tokio::sync::mpsc;
use tokio::time::{Instant, Sleep, sleep, timeout};

use crate::Event;
use crate::wire::{HEARTBEAT, ROWS_HEADER, Rows, rows_header};

const CHUNK_BYTES: usize = 32 * 1024;
/// Each chunk wakes two threads, which must cost little beside the writing of its records.
const ROWS_BYTES: usize = 192 * 1024;
const QUEUED_CHUNKS: usize = 4;
/// Long enough for someone to read a page in a pager; after it, their query gives up its thread.
const STALL_TIME: Duration = Duration::from_secs(5 * 60);

/// A body that has heartbeats, and its writer.
pub fn channel() -> (Writer, Lines) {
    let (sender, chunks) = mpsc::channel(QUEUED_CHUNKS);
    let writer = Writer { sender, chunk: Vec::new(), syntax: None, rows: Vec::new(), renderer: None };
    (writer, Lines { chunks, silence: Box::pin(sleep(HEARTBEAT)) })
}

/// Gathers lines into chunks. A chunk holds whole lines, so that a heartbeat can go between any two.
#[derive(Debug)]
pub struct Writer {
    sender: mpsc::Sender<Bytes>,
    chunk: Vec<u8>,
    /// Set if the client wants its records and totals as [`Rows`].
    syntax: Option<Syntax>,
    /// Those that are not yet in the chunk.
    rows: Vec<u8>,
    renderer: Option<Box<Renderer>>,
}

impl Writer {
    /// Writes records as the request with these headers wants them.
    pub fn negotiate(&mut self, headers: &HeaderMap) {
        let wanted = headers.get(ROWS_HEADER);
        self.syntax =
            Syntax::ALL.iter().copied().find(|syntax| wanted.is_some_and(|it| *it == rows_header(*syntax)));
    }

    pub fn push(&mut self, event: &Event) {
        if let Event::Record(record) = event {
            return self.push_record(record);
        }
        self.close_rows(None);
        self.chunk.append(&mut line(event));
    }

    pub fn push_record(&mut self, record: &Record) {
        let syntax = self.syntax.unwrap_or(Syntax::Json);
        let renderer = self.renderer.get_or_insert_with(|| Renderer::new(syntax).into());
        if self.syntax.is_some() {
            renderer.write(record, &mut self.rows);
            self.rows.push(b'\n');
        } else {
            self.chunk.extend_from_slice(br#"{"record":"#);
            renderer.write(record, &mut self.chunk);
            self.chunk.extend_from_slice(b"}\n");
        }
    }

    pub(crate) fn push_total(&mut self, total: Total, columns: &TotalColumns) {
        // The client has a word to say about the overflow.
        match self.syntax.filter(|_| !total.overflow) {
            Some(Syntax::Json) => self.rows.append(&mut line(&total)),
            Some(Syntax::Csv) => {
                columns.write_csv(&total, &mut self.rows);
                self.rows.push(b'\n');
            }
            None => self.push(&Event::Total(total)),
        }
    }

    pub(crate) fn push_answer(&mut self, place: usize, answer: &Answer) {
        self.rows = line(answer);
        self.close_rows(Some(place));
    }

    pub fn is_full(&self) -> bool {
        self.chunk.len() >= CHUNK_BYTES || self.rows.len() >= ROWS_BYTES
    }

    fn close_rows(&mut self, question: Option<usize>) {
        if !self.rows.is_empty() {
            let rows = Rows { bytes: self.rows.len(), question, ..Rows::default() };
            self.chunk.append(&mut line(&Event::Rows(rows)));
            self.chunk.append(&mut self.rows);
        }
    }

    /// Breaks if the client has left, or has stopped reading. Safe to cancel.
    pub async fn flush(&mut self) -> ControlFlow<()> {
        self.close_rows(None);
        if !self.chunk.is_empty() {
            let Ok(Ok(room)) = timeout(STALL_TIME, self.sender.reserve()).await else {
                return ControlFlow::Break(());
            };
            room.send(mem::take(&mut self.chunk).into());
        }
        ControlFlow::Continue(())
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.sender.is_closed()
    }

    /// Resolves when the client leaves. The body does not end while this is held.
    pub fn abandonment(&self) -> impl Future<Output = ()> + use<> {
        let sender = self.sender.clone();
        async move { sender.closed().await }
    }
}

/// The reading side, which hyper drops when the client leaves.
#[derive(Debug)]
pub struct Lines {
    chunks: mpsc::Receiver<Bytes>,
    silence: Pin<Box<Sleep>>,
}

impl Body for Lines {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let chunk = match self.chunks.poll_recv(context) {
            Poll::Ready(chunk) => chunk,
            Poll::Pending if self.silence.as_mut().poll(context).is_ready() => {
                Some(line(&Event::Alive {}).into())
            }
            Poll::Pending => return Poll::Pending,
        };
        self.silence.as_mut().reset(Instant::now() + HEARTBEAT);
        Poll::Ready(chunk.map(|chunk| Ok(Frame::data(chunk))))
    }
}

pub(crate) fn line(value: &impl serde::Serialize) -> Vec<u8> {
    let mut line =
        serde_json::to_vec(value).unwrap_or_else(|_| br#"{"error":"the answer has no JSON form"}"#.to_vec());
    line.push(b'\n');
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_client_that_reads_nothing_gets_four_chunks_and_five_minutes() {
        let ((mut writer, _unread), began) = (channel(), Instant::now());
        for _ in 0..4 {
            writer.push(&Event::Alive {});
            assert!(writer.flush().await.is_continue());
        }
        writer.push(&Event::Alive {});
        assert!(writer.flush().await.is_break());
        assert_eq!(began.elapsed().as_secs(), 300);
    }
}
