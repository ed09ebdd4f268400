//! Sealed rows in a Parquet file.
//!
//! Parquet lets a file hold bytes that its footer does not point at. Ours are in two places:
//!
//! ```text
//! PAR1 | header | summaries | rollups | run sums ... | column chunks ... | footer's CRC-32 | footer | length | PAR1
//! ```
//!
//! Those before the chunks are [frames](crate::frame). The header has the slice's metadata, and the bounds and the
//! checksums of each row group, so that a query reads the footer only of a file whose rows it needs.

mod decode;
mod draft;
mod encode;
mod hybrid;
mod run_sums;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parquet::file::metadata::{
    ColumnChunkMetaData, ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader,
    ParquetStatisticsPolicy,
};
use parquet::file::serialized_reader::SerializedPageReader;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use self::draft::{Draft, class};
pub(crate) use self::hybrid::Coded;
pub(crate) use self::run_sums::{HOUR_MILLIS, RunSum, RunSums};
use crate::chunk::Chunk;
use crate::error::{Context, Error, Malformed};
use crate::evicted::{Rollup, Summary};
use crate::frame;
use crate::metadata::{Metadata, Versioned};
use crate::row::Stored;
use crate::row_group::{Bounds, GroupRef, Source};

const MAGIC: &[u8; 4] = b"PAR1";
/// The footer's length, and the magic.
const TAIL: u64 = 8;
/// Enough for most headers.
const FIRST_READ: u64 = 4096;

#[derive(Serialize, Deserialize)]
struct Header {
    metadata: Metadata,
    groups: Vec<GroupHeader>,
}

#[derive(Serialize, Deserialize)]
struct GroupHeader {
    bounds: Bounds,
    /// Of each column chunk, in the schema's order.
    checksums: Vec<u32>,
    /// The chunks that have only nulls, or only false, and so need not be read.
    empty: Vec<u16>,
    /// How far after the header the frame with the sums of its runs begins.
    run_sums: u64,
}

/// It goes on showing the file that it opened, whatever the compactor puts in its place.
pub(crate) struct Table {
    pub(crate) metadata: Arc<Metadata>,
    path: PathBuf,
    file: Box<dyn ReadAt>,
    size: u64,
    groups: Vec<GroupHeader>,
    /// Where the frame after the header begins.
    after_header: u64,
    footer: OnceLock<Footer>,
}

struct Footer {
    parquet: ParquetMetaData,
    /// The file's number for each [`Stored::place`]. One that is older than a column lacks it.
    columns: Vec<Option<usize>>,
}

/// A chunk whose checksum has held, and its number of rows.
type Pages<'a> = (&'a ColumnChunkMetaData, SerializedPageReader<Bytes>, usize);

impl Table {
    /// `None` if there is no such file.
    pub(crate) fn open(path: &Path) -> Result<Option<Arc<Self>>, Error> {
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file.during("open", path)?,
        };
        let size = file.metadata().during("read", path)?.len();
        Self::of(path, Box::new(file), size).map(Some)
    }

    /// `path` is for errors.
    pub(crate) fn of(path: &Path, file: Box<dyn ReadAt>, size: u64) -> Result<Arc<Self>, Error> {
        let reader = Reader { file: &*file, size, path };
        let frame = reader.frame(MAGIC.len() as u64)?;
        let Header { metadata, groups } = Versioned::read(&frame[frame::HEAD..], path)?;
        let after_header = (MAGIC.len() + frame.len()) as u64;
        let (metadata, path, footer) = (metadata.into(), path.to_owned(), OnceLock::new());
        Ok(Arc::new(Self { metadata, path, file, size, groups, after_header, footer }))
    }

    pub(crate) fn groups(self: &Arc<Self>, slice: u32) -> impl Iterator<Item = GroupRef> {
        let groups = self.groups.iter().enumerate();
        groups.map(move |(index, group)| GroupRef {
            slice,
            source: self.clone(),
            index,
            bounds: group.bounds,
        })
    }

    fn attachment<T: DeserializeOwned>(&self, at: u64) -> Result<T, Error> {
        let json = zstd::decode_all(&self.reader().frame(at)?[frame::HEAD..]).ok();
        let read = json.and_then(|json| serde_json::from_slice(&json).ok());
        read.ok_or(Malformed("summary")).during("read", &self.path)
    }

    fn footer(&self) -> Result<&Footer, Error> {
        if let Some(footer) = self.footer.get() {
            return Ok(footer);
        }
        let tail = self.reader().bytes(self.size.saturating_sub(TAIL), TAIL)?;
        let length = u64::from(u32::from_le_bytes(tail.as_chunks().0[0])) + 4;
        let bytes = self.reader().bytes(self.size.saturating_sub(TAIL + length), length)?;
        let (checksum, bytes) = (u32::from_le_bytes(bytes.as_chunks().0[0]), &bytes[4..]);
        frame::verify(bytes, checksum).during("read", &self.path)?;
        let options = ParquetMetaDataOptions::new()
            .with_encoding_stats_policy(ParquetStatisticsPolicy::SkipAll)
            .with_size_stats_policy(ParquetStatisticsPolicy::SkipAll)
            .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll);
        let parquet = ParquetMetaDataReader::decode_metadata_with_options(bytes, Some(&options));
        let parquet = parquet.during("read", &self.path)?;
        let mut columns = vec![None; Stored::PLACES];
        for (number, column) in parquet.file_metadata().schema_descr().columns().iter().enumerate() {
            Stored::named(column.name()).into_iter().for_each(|known| columns[known.place()] = Some(number));
        }
        Ok(self.footer.get_or_init(|| Footer { parquet, columns }))
    }

    /// With its checksum. `None` if it is empty.
    fn find(&self, group: usize, column: Stored) -> Result<Option<(&ColumnChunkMetaData, u32)>, Error> {
        let (Footer { parquet, columns }, header) = (self.footer()?, &self.groups[group]);
        let Some(number) = columns[column.place()].filter(|it| !header.empty.contains(&(*it as u16))) else {
            return Ok(None);
        };
        let found = parquet.row_groups().get(group).and_then(|chunks| chunks.columns().get(number));
        found
            .zip(header.checksums.get(number).copied())
            .ok_or(Malformed("footer"))
            .map(Some)
            .during("read", &self.path)
    }

    fn pages(&self, group: usize, column: Stored) -> Result<Option<Pages<'_>>, Error> {
        let Some((chunk, checksum)) = self.find(group, column)? else { return Ok(None) };
        let offset = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()).cast_unsigned();
        let bytes = self.reader().bytes(offset, chunk.compressed_size().cast_unsigned())?;
        frame::verify(&bytes, checksum).during("read", &self.path)?;
        let rows = self.groups[group].bounds.rows as usize;
        Ok(Some((chunk, decode::pages(chunk, bytes.into(), rows).during("read", &self.path)?, rows)))
    }

    fn reader(&self) -> Reader<'_> {
        Reader { file: &*self.file, size: self.size, path: &self.path }
    }
}

impl Source for Table {
    fn path(&self) -> &Path {
        &self.path
    }

    fn summaries(&self) -> Result<Vec<Summary>, Error> {
        self.attachment(self.after_header)
    }

    fn rollups(&self) -> Result<Vec<Rollup>, Error> {
        self.attachment(self.after_header + self.reader().frame_size(self.after_header)?)
    }

    fn chunk(&self, group: usize, column: Stored) -> Result<Option<Chunk>, Error> {
        let Some((chunk, pages, rows)) = self.pages(group, column)? else { return Ok(None) };
        decode::chunk(column, chunk, pages, rows).during("read", &self.path)
    }

    fn run_sums(&self, group: usize) -> RunSums {
        let frame = self.reader().frame(self.after_header.saturating_add(self.groups[group].run_sums));
        // Without them, the rows give the same.
        frame.map(|frame| RunSums::new(frame, frame::HEAD)).unwrap_or_default()
    }

    fn coded(&self, group: usize, column: Stored) -> Result<Option<Coded>, Error> {
        if self.find(group, column)?.is_none_or(|(chunk, _)| chunk.dictionary_page_offset().is_none()) {
            return Ok(None);
        }
        let Some((_, pages, rows)) = self.pages(group, column)? else { return Ok(None) };
        decode::coded(pages, rows).during("read", &self.path)
    }
}

/// A file's bytes, wherever they are.
pub(crate) trait ReadAt: Send + Sync {
    /// `range` lies within the file.
    fn read_at(&self, path: &Path, range: Range<u64>) -> Result<Vec<u8>, Error>;
}

impl ReadAt for File {
    fn read_at(&self, path: &Path, range: Range<u64>) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.read_exact_at(&mut bytes, range.start).during("read", path).map(|()| bytes)
    }
}

impl ReadAt for Bytes {
    fn read_at(&self, _: &Path, range: Range<u64>) -> Result<Vec<u8>, Error> {
        Ok(self[range.start as usize..range.end as usize].to_vec())
    }
}

struct Reader<'a> {
    file: &'a dyn ReadAt,
    size: u64,
    path: &'a Path,
}

impl Reader<'_> {
    fn bytes(&self, at: u64, length: u64) -> Result<Vec<u8>, Error> {
        if at.saturating_add(length) > self.size {
            return Err(Malformed("length")).during("read", self.path);
        }
        self.file.read_at(self.path, at..at + length)
    }

    fn frame_size(&self, at: u64) -> Result<u64, Error> {
        let size = frame::size(&self.bytes(at, frame::HEAD as u64)?).during("read", self.path)?;
        Ok(size.unwrap_or(0) as u64)
    }

    /// A whole frame, whose checksums hold.
    fn frame(&self, at: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = self.bytes(at, FIRST_READ.min(self.size.saturating_sub(at)))?;
        let size =
            frame::size(&bytes).and_then(|size| size.ok_or(Malformed("length"))).during("read", self.path)?;
        if size > bytes.len() {
            bytes = self.bytes(at, size as u64)?;
        }
        bytes.truncate(size);
        frame::payload(&bytes).during("read", self.path)?;
        Ok(bytes)
    }
}
