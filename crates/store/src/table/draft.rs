//! A Parquet file in the making. It is built in memory, so its size is known before the disk is touched.

use std::mem;

use foldhash::HashMap;
use parquet::errors::Result;
use parquet::file::properties::{WriterProperties, WriterVersion};
use parquet::file::writer::SerializedFileWriter;
use podwire_model::Column;
use serde::Serialize;

use super::encode::{self, Encoded};
use super::{GroupHeader, Header, TAIL, run_sums};
use crate::chunk::Chunk;
use crate::evicted::{Rollup, Summary};
use crate::frame;
use crate::metadata::{Metadata, Versioned};
use crate::row::{Row, Stored};
use crate::row_group::{Bounds, Builder};

/// Larger groups make totals quicker and files smaller. Smaller ones make `whois` quicker, and damage cheaper.
const ROWS_IN_A_GROUP: usize = 80_000;
/// A group costs some 6 KB, so the classes that have fewer rows than this in all share one.
const FEWEST_ROWS: usize = 2048;

#[derive(Default)]
pub(crate) struct Draft {
    classes: [Class; 4],
    groups: Vec<Group>,
    pub(crate) summaries: Vec<Summary>,
    pub(crate) rollups: Vec<Rollup>,
}

struct Group {
    bounds: Bounds,
    chunks: Vec<Encoded>,
    run_sums: Vec<u8>,
}

#[derive(Default)]
struct Class {
    /// Its rows, for as long as they are few.
    few: Vec<Row>,
    open: Option<(Builder, Bounds)>,
}

/// Rows are kept apart by their length of life. One long life among short ones would have their group read for
/// every time that it spans.
pub(crate) fn class(row: &Row) -> usize {
    match row.span.latest.since(row.span.earliest).as_secs() {
        _ if !row.is_final => 0,
        0..120 => 1,
        120..3600 => 2,
        _ => 3,
    }
}

impl Draft {
    /// Takes rows in the order in which they were sealed.
    pub(crate) fn push(&mut self, row: &Row) -> Result<()> {
        let Class { few, open } = &mut self.classes[class(row)];
        let Some((builder, bounds)) = open else {
            few.push(row.clone());
            if few.len() == FEWEST_ROWS {
                *open = Some(built(&mem::take(few)));
            }
            return Ok(());
        };
        builder.push(row);
        *bounds = bounds.joined(Bounds::of(row));
        if builder.rows == ROWS_IN_A_GROUP {
            let full = (mem::replace(builder, Builder::new()), mem::replace(bounds, Bounds::EMPTY));
            self.groups.push(encoded(full)?);
        }
        Ok(())
    }

    pub(crate) fn finish(mut self, metadata: Metadata) -> Result<Vec<u8>> {
        let mut rest = Vec::new();
        let mut open = Vec::new();
        for class in self.classes {
            rest.extend(class.few);
            open.extend(class.open);
        }
        for group in open.into_iter().chain([built(&rest)]).filter(|(builder, _)| builder.rows > 0) {
            self.groups.push(encoded(group)?);
        }
        let (mut attached, mut groups) = (Vec::new(), Vec::new());
        attach(&self.summaries, &mut attached)?;
        attach(&self.rollups, &mut attached)?;
        for Group { bounds, chunks, run_sums } in &self.groups {
            groups.push(GroupHeader {
                bounds: *bounds,
                checksums: chunks.iter().map(|chunk| crc32fast::hash(&chunk.bytes)).collect(),
                empty: (0..)
                    .zip(chunks)
                    .filter(|(_, chunk)| chunk.is_empty)
                    .map(|(number, _)| number)
                    .collect(),
                run_sums: attached.len() as u64,
            });
            frame::put(&mut attached, run_sums);
        }
        let mut frames = Vec::new();
        Versioned::put(&Header { metadata, groups }, &mut frames);
        frames.extend(attached);

        let properties = WriterProperties::builder().set_writer_version(WriterVersion::PARQUET_2_0);
        let (schema, properties) =
            (encode::schema()?.root_schema_ptr(), properties.set_offset_index_disabled(true));
        let mut writer = SerializedFileWriter::new(Vec::new(), schema, properties.build().into())?;
        writer.write_all(&frames)?;
        for Group { chunks, .. } in self.groups {
            let mut group = writer.next_row_group()?;
            chunks.into_iter().try_for_each(|chunk| group.append_column(&chunk.bytes, chunk.written))?;
            group.close()?;
        }
        writer.write_all(&[0; 4])?;
        let footer = writer.bytes_written();
        let mut bytes = writer.into_inner()?;
        let checksum = crc32fast::hash(&bytes[footer..bytes.len() - TAIL as usize]);
        bytes[footer - 4..footer].copy_from_slice(&checksum.to_le_bytes());
        Ok(bytes)
    }
}

fn attach(value: &impl Serialize, frames: &mut Vec<u8>) -> Result<()> {
    let json = serde_json::to_vec(value).map_err(std::io::Error::other)?;
    frame::put(frames, &zstd::encode_all(&json[..], 0)?);
    Ok(())
}

fn built(rows: &[Row]) -> (Builder, Bounds) {
    let mut builder = Builder::new();
    rows.iter().for_each(|row| builder.push(row));
    (builder, rows.iter().map(Bounds::of).fold(Bounds::EMPTY, Bounds::joined))
}

fn encoded((builder, bounds): (Builder, Bounds)) -> Result<Group> {
    let (chunks, schema) = (builder.finish(), encode::schema()?);
    let runs = runs(&chunks, bounds.rows);
    let order = runs.concat();
    let columns = Stored::all().iter().zip(schema.columns());
    let encode = |(column, field): (&Stored, &_)| {
        encode::column(*column, Clone::clone(field), chunks[column.place()].as_ref(), &order)
    };
    Ok(Group {
        bounds,
        chunks: columns.map(encode).collect::<Result<_>>()?,
        run_sums: run_sums::encode(&chunks, &runs),
    })
}

/// Puts rows that share their names side by side. The names then take next to no room, and a query judges each run of
/// them once.
///
/// The other columns are mostly stored as differences, in blocks as wide as their largest. So runs lie beside those
/// whose ports are alike, and then whose rows are as far apart in time; and they go forward and back in time by turns.
fn runs(chunks: &[Option<Chunk>], rows: u32) -> Vec<Vec<u32>> {
    let codes = |column: Stored| match &chunks[column.place()] {
        Some(Chunk::Texts(texts)) => Some(texts.codes()),
        _ => None,
    };
    let ends: Vec<_> = Column::OPTIONAL_ENDS.into_iter().map(Stored::Record).filter_map(codes).collect();
    let shared = Stored::all().iter().copied().filter(|column| column.is_shared());
    let shared: Vec<_> =
        [Stored::Record(Column::Direction)].into_iter().chain(shared).filter_map(codes).collect();
    let (mut runs, mut key) = (HashMap::<Vec<u32>, Vec<u32>>::default(), Vec::new());
    for row in 0..rows {
        key.clear();
        key.extend(ends.iter().map(|codes| u32::from(codes[row as usize] != 0)));
        key.extend(shared.iter().map(|codes| codes[row as usize]));
        match runs.get_mut(&key) {
            Some(run) => run.push(row),
            None => _ = runs.insert(key.clone(), vec![row]),
        }
    }
    let mut runs: Vec<_> = runs.into_iter().collect();
    runs.sort_by_cached_key(|(key, rows)| {
        (Vec::from_iter(key.iter().copied().take(ends.len() + 1)), rows.len().ilog2(), key.clone())
    });
    runs.iter_mut().for_each(|(_, rows)| rows.sort_by_key(|row| run_sums::hour(chunks, *row)));
    runs.iter_mut().skip(1).step_by(2).for_each(|(_, rows)| rows.reverse());
    runs.into_iter().map(|(_, rows)| rows).collect()
}
