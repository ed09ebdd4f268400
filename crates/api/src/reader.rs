//! Reads JSON lines.

use std::time::Duration;

use bytes::BytesMut;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::Event;
use crate::wire::Rows;

/// How an exchange broke, whoever the other side is.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("it does not answer")]
    Silent,
    #[error("the connection was lost")]
    CutShort,
    #[error("what it sent cannot be read: {0}")]
    Garbled(String),
}

impl Fault {
    /// Whether another connection may do better.
    pub(crate) fn may_pass(&self) -> bool {
        !matches!(self, Self::Garbled(_))
    }
}

impl From<hyper::Error> for Fault {
    fn from(error: hyper::Error) -> Self {
        if error.is_parse() { Self::Garbled(error.to_string()) } else { Self::CutShort }
    }
}

impl From<serde_json::Error> for Fault {
    fn from(error: serde_json::Error) -> Self {
        Self::Garbled(error.to_string())
    }
}

pub(crate) trait Source {
    /// Its end is an error, since every reader knows its last line. Safe to cancel.
    async fn read_into(&mut self, buffer: &mut BytesMut) -> Result<(), Fault>;
}

impl Source for Incoming {
    async fn read_into(&mut self, buffer: &mut BytesMut) -> Result<(), Fault> {
        let frame = self.frame().await.and_then(Result::ok).ok_or(Fault::CutShort)?;
        buffer.extend_from_slice(&frame.into_data().unwrap_or_default());
        Ok(())
    }
}

#[derive(Debug)]
pub(crate) struct Reader<S = Incoming> {
    pub(crate) source: S,
    buffer: BytesMut,
    max_line_bytes: usize,
    /// Nobody checks what is in [`Rows`], so only a client that has asked for them takes them.
    pub(crate) takes_rows: bool,
    /// Their text is still to be read.
    announced: Option<Rows>,
}

impl<S: Source> Reader<S> {
    pub(crate) fn new(source: S, max_line_bytes: usize) -> Self {
        Self { source, buffer: BytesMut::new(), max_line_bytes, takes_rows: false, announced: None }
    }

    /// `patience` is for each silence. Safe to cancel.
    pub(crate) async fn next<T: DeserializeOwned>(&mut self, patience: Duration) -> Result<T, Fault> {
        Ok(serde_json::from_slice(&self.line(patience).await?)?)
    }

    /// The same, past the events that only a later release knows.
    pub(crate) async fn next_event(&mut self, patience: Duration) -> Result<Event, Fault> {
        loop {
            if let Some(Rows { bytes, question, .. }) = self.announced {
                while self.buffer.len() < bytes {
                    self.read_more(patience).await?;
                }
                self.announced = None;
                return Ok(Event::Rows(Rows { bytes, question, text: self.buffer.split_to(bytes).freeze() }));
            }
            let line = self.line(patience).await?;
            match serde_json::from_slice(&line) {
                Err(_) if Event::is_unknown(&line) => {}
                Ok(Event::Rows(rows)) if self.takes_rows && rows.bytes <= self.max_line_bytes => {
                    self.announced = Some(rows);
                }
                Ok(Event::Rows(_)) => {
                    return Err(Fault::Garbled("rows that were not asked for, or too many".into()));
                }
                event => return Ok(event?),
            }
        }
    }

    async fn read_more(&mut self, patience: Duration) -> Result<(), Fault> {
        timeout(patience, self.source.read_into(&mut self.buffer)).await.map_err(|_| Fault::Silent)?
    }

    async fn line(&mut self, patience: Duration) -> Result<BytesMut, Fault> {
        let mut searched = 0;
        loop {
            if let Some(at) = self.buffer[searched..].iter().position(|byte| *byte == b'\n') {
                let line = self.buffer.split_to(searched + at + 1);
                if self.buffer.is_empty() {
                    // A hub has thousands of these, and each would keep the room of its longest line.
                    self.buffer = BytesMut::new();
                }
                return Ok(line);
            }
            searched = self.buffer.len();
            if searched > self.max_line_bytes {
                return Err(Fault::Garbled(format!(
                    "a line is longer than {} KiB",
                    self.max_line_bytes >> 10
                )));
            }
            self.read_more(patience).await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Source for Option<&str> {
        async fn read_into(&mut self, buffer: &mut BytesMut) -> Result<(), Fault> {
            self.take().map(|text| buffer.extend_from_slice(text.as_bytes())).ok_or(Fault::CutShort)
        }
    }

    #[tokio::test]
    async fn rows_are_taken_only_if_they_were_asked_for_and_have_come_whole() {
        let read = async |text, takes_rows| {
            let mut reader = Reader { takes_rows, ..Reader::new(Some(text), 100) };
            reader.next_event(Duration::from_secs(1)).await
        };
        let rows = "{\"rows\":{\"bytes\":4}}\na,b\n{\"end\":{}}\n";
        assert!(matches!(read(rows, true).await, Ok(Event::Rows(rows)) if rows.text == "a,b\n"));
        assert!(matches!(read(rows, false).await, Err(Fault::Garbled(_))));
        assert!(matches!(read("{\"rows\":{\"bytes\":4}}\na,", true).await, Err(Fault::CutShort)));
        assert!(matches!(read("{\"rows\":{\"bytes\":101}}\n", true).await, Err(Fault::Garbled(_))));
    }

    #[tokio::test]
    async fn an_event_of_a_later_release_is_skipped_but_a_broken_one_is_not() {
        let mut reader = Reader::new(Some("{\"news\":[1]}\n{\"alive\":{}}\n{\"record\":[1]}\n"), 100);
        assert_eq!(reader.next_event(Duration::from_secs(1)).await.unwrap(), Event::Alive {});
        assert!(matches!(reader.next_event(Duration::from_secs(1)).await, Err(Fault::Garbled(_))));
    }
}
