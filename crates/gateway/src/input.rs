//! A file as a stream of text, through a buffer of a fixed size.

use std::cell::Cell;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::rc::Rc;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use crate::{Place, Progress};

/// The longest line or entry.
const MAX_ITEM: usize = 64 << 10;
const CHUNK: usize = 256 << 10;
/// Logs shrink to a tenth or a thirtieth, and a file made to waste time to a thousandth.
const MAX_RATIO: u64 = 250;
const UNPACKED_FREELY: u64 = 16 << 20;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub(crate) struct Input<'a> {
    text: Box<dyn Read>,
    buffer: Vec<u8>,
    /// Where the rest begins in `buffer`.
    start: usize,
    place: Place,
    packed: Rc<Cell<u64>>,
    unpacked: u64,
    progress: Progress<'a>,
}

impl<'a> Input<'a> {
    pub(crate) fn open(path: &Path, file: usize, progress: Progress<'a>) -> io::Result<Self> {
        let packed = Rc::default();
        let mut raw = BufReader::with_capacity(MAX_ITEM, Counted(File::open(path)?, Rc::clone(&packed)));
        let bytes: Box<dyn Read> = match raw.fill_buf()?.starts_with(&GZIP_MAGIC) {
            true => Box::new(MultiGzDecoder::new(raw)),
            false => Box::new(raw),
        };
        let text = Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes));
        let place = Place { file: u32::try_from(file).map_err(io::Error::other)?, line: 1 };
        Ok(Self { text, buffer: Vec::new(), start: 0, place, packed, unpacked: 0, progress })
    }

    pub(crate) fn is_json(&mut self) -> io::Result<bool> {
        Ok(matches!(self.skip(|byte| byte.is_ascii_whitespace())?, Some(b'{' | b'[')))
    }

    /// Passes over some bytes, and gives the first one after them.
    pub(crate) fn skip(&mut self, is_skipped: impl Fn(u8) -> bool) -> io::Result<Option<u8>> {
        loop {
            let rest = self.rest()?;
            let count = rest.iter().take_while(|byte| is_skipped(**byte)).count();
            let next = rest.get(count).copied();
            self.consume(count);
            if next.is_some() || count == 0 {
                return Ok(next);
            }
        }
    }

    /// The next bytes: as many as a line or an entry may have, unless the file ends before that.
    pub(crate) fn rest(&mut self) -> io::Result<&[u8]> {
        if self.buffer.len() - self.start < MAX_ITEM {
            self.refill()?;
        }
        let rest = &self.buffer[self.start..];
        Ok(&rest[..rest.len().min(MAX_ITEM)])
    }

    /// Whether that much of [`Self::rest`] is all that a line or an entry may have.
    pub(crate) fn is_full(length: usize) -> bool {
        length == MAX_ITEM
    }

    pub(crate) fn consume(&mut self, count: usize) {
        let rest = &self.buffer[self.start..];
        let breaks = memchr::memchr2_iter(b'\n', b'\r', &rest[..count]);
        self.place.line += breaks.filter(|at| !rest[*at..].starts_with(b"\r\n")).count() as u64;
        self.start += count;
    }

    pub(crate) fn place(&self) -> Place {
        self.place
    }

    pub(crate) fn mistake(&self, problem: impl Display) -> io::Error {
        io::Error::new(io::ErrorKind::InvalidData, format!("line {}: {problem}", self.place.line))
    }

    pub(crate) fn too_long(&self) -> io::Error {
        self.mistake(format_args!("it is longer than {}KiB, which no gateway writes", MAX_ITEM >> 10))
    }

    fn refill(&mut self) -> io::Result<()> {
        // After a short read the file has ended.
        if !self.unpacked.is_multiple_of(CHUNK as u64) {
            return Ok(());
        }
        self.buffer.drain(..std::mem::take(&mut self.start));
        let count =
            self.text.by_ref().take(CHUNK as u64).read_to_end(&mut self.buffer).map_err(
                |cause| match cause.kind() {
                    io::ErrorKind::UnexpectedEof => {
                        io::Error::other("its gzip data is cut short; fetch it again")
                    }
                    _ => cause,
                },
            )?;
        self.unpacked += count as u64;
        (self.progress)(self.place.file as usize, self.packed.get());
        if self.unpacked > UNPACKED_FREELY + self.packed.get().saturating_mul(MAX_RATIO) {
            let problem =
                format!("it unpacks to over {MAX_RATIO} times its size; if it is a log, unpack it first");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, problem));
        }
        Ok(())
    }
}

struct Counted(File, Rc<Cell<u64>>);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1.update(|total| total + *count as u64))
    }
}
