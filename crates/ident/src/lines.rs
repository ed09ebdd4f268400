//! Reads lines of a bounded length.

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

/// RFC 1413 lets a peer give up after this many characters without a line end.
const MAX_LINE: usize = 1000;

pub(crate) struct Lines<R>(BufReader<R>);

impl<R: AsyncRead + Unpin> Lines<R> {
    pub(crate) fn new(stream: R) -> Self {
        Self(BufReader::with_capacity(128, stream))
    }

    /// The next line, without its LF or CR LF. `None` once the stream ends, fails or overruns.
    pub(crate) async fn next(&mut self) -> Option<Vec<u8>> {
        let mut line = Vec::new();
        (&mut self.0).take(MAX_LINE as u64).read_until(b'\n', &mut line).await.ok()?;
        line.pop_if(|last| *last == b'\n')?;
        line.pop_if(|last| *last == b'\r');
        Some(line)
    }
}
