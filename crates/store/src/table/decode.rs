//! Reads a column chunk whose checksum has held.
//!
//! The `parquet` crate reads the pages, and whole columns of numbers. It does not give out a dictionary's codes, which
//! a query wants in the place of texts, as runs, or for a few rows alone. So those are taken from the page here.

use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::Encoding;
use parquet::column::page::{Page, PageReader};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::Int64Type;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;
use podwire_model::Type;

use super::hybrid::{Coded, Hybrid};
use crate::buffers;
use crate::chunk::{Chunk, Numbers, Run, Texts, extend_runs, runs_of};
use crate::dictionary::Dictionary;
use crate::error::Malformed;
use crate::row::Stored;

/// A page that takes less than a byte for this many rows is mostly runs.
const ROWS_FOR_A_BYTE: usize = 8;

/// `bytes` are the chunk alone.
pub(super) fn pages(
    chunk: &ColumnChunkMetaData,
    bytes: Bytes,
    rows: usize,
) -> Result<SerializedPageReader<Bytes>> {
    let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
    let at_zero = ColumnChunkMetaData::builder(chunk.column_descr_ptr())
        .set_compression(chunk.compression())
        .set_total_compressed_size(bytes.len() as i64)
        .set_dictionary_page_offset(chunk.dictionary_page_offset().map(|_| 0))
        .set_data_page_offset(chunk.data_page_offset().saturating_sub(start).max(0))
        .build()?;
    SerializedPageReader::new(Arc::new(bytes), &at_zero, rows, None)
}

/// `None` unless all of them are codes.
pub(super) fn coded(mut pages: impl PageReader, rows: usize) -> Result<Option<Coded>> {
    let Some(Page::DictionaryPage { buf: entries, .. }) = pages.get_next_page()? else { return Ok(None) };
    let Some(Page::DataPageV2 {
        buf,
        encoding: Encoding::RLE_DICTIONARY,
        num_nulls: 0,
        def_levels_byte_len,
        ..
    }) = pages.get_next_page()?
    else {
        return Ok(None);
    };
    let mut dictionary: Vec<_> = entries.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    dictionary.resize(dictionary.len().next_power_of_two(), 0);
    Ok(Some(Coded { dictionary, codes: codes(&buf, def_levels_byte_len as usize, rows)? }))
}

/// They follow the levels, and their width.
fn codes(page: &Bytes, levels: usize, count: usize) -> Result<Hybrid, Malformed> {
    let width = *page.get(levels).ok_or(Malformed("page"))?;
    Hybrid::new(page.slice(levels + 1..), width, count)
}

pub(super) fn chunk(
    column: Stored,
    chunk: &ColumnChunkMetaData,
    pages: impl PageReader + 'static,
    rows: usize,
) -> Result<Option<Chunk>> {
    if !column.is_numeric() {
        return texts(column, pages, rows).map(|texts| Some(Chunk::Texts(texts)));
    }
    if chunk.column_type() != parquet::basic::Type::INT64 {
        return Err(Malformed("type").into());
    }
    let mut reader = ColumnReaderImpl::<Int64Type>::new(chunk.column_descr_ptr(), Box::new(pages));
    let (mut values, mut levels) = (buffers::take(rows), buffers::take(rows));
    if reader.read_records(rows, Some(&mut levels), None, &mut values)?.0 != rows {
        return Err(Malformed("number of rows").into());
    }
    if values.is_empty() {
        return Ok(None);
    }
    if values.len() == rows {
        levels.clear();
    } else {
        spread(&mut values, &runs_of(levels.iter().map(|level| *level as u32)));
    }
    Ok(Some(Chunk::Numbers(Numbers { values, levels })))
}

fn texts(column: Stored, mut pages: impl PageReader, rows: usize) -> Result<Texts> {
    let (mut page, mut dictionary) = (pages.get_next_page()?, Dictionary::default());
    if let Some(Page::DictionaryPage { buf, .. }) = page {
        dictionary = Dictionary::of_page(buf.into())?;
        page = pages.get_next_page()?;
    }
    let Some(Page::DataPageV2 { buf, num_values, encoding, num_nulls, def_levels_byte_len, .. }) = page
    else {
        return Err(Malformed("page").into());
    };
    let (levels, value_type) = (def_levels_byte_len as usize, column.value_type());
    let values = rows
        .checked_sub(num_nulls as usize)
        .filter(|_| num_values as usize == rows && levels <= buf.len())
        .ok_or(Malformed("page"))?;
    if values == 0 {
        return Ok(Texts::nulls(value_type, rows));
    }
    let present = if values == rows {
        vec![Run { end: rows as u32, code: 1 }]
    } else {
        Hybrid::new(buf.slice(..levels), 1, rows)?.runs(0)
    };
    let (hybrid, base, last) = match (value_type, encoding) {
        // They follow their length.
        (Type::Flag, Encoding::RLE) => {
            (Hybrid::new(buf.slice(buf.len().min(levels + 4)..), 1, values)?, 0, 1)
        }
        (_, Encoding::RLE_DICTIONARY) => (codes(&buf, levels, values)?, 1, dictionary.len()),
        _ => return Err(Malformed("encoding").into()),
    };
    let held = |(run, start): (&Run, u32)| (run.end - start) * run.code;
    let starts = [0].into_iter().chain(present.iter().map(|run| run.end));
    if present.iter().zip(starts).map(held).sum::<u32>() as usize != values {
        return Err(Malformed("page").into());
    }
    let (texts, highest) = if column.is_shared() || buf.len() * ROWS_FOR_A_BYTE < rows {
        let runs = with_nulls(hybrid.runs(base), &present);
        let highest = runs.iter().map(|run| run.code).max();
        (Texts::of_runs(value_type, dictionary, runs), highest)
    } else {
        let mut codes = hybrid.codes(base, rows);
        let highest = codes.iter().copied().max();
        spread(&mut codes, &present);
        (Texts::of_codes(value_type, dictionary, codes), highest)
    };
    if highest > Some(last) { Err(Malformed("code").into()) } else { Ok(texts) }
}

/// Moves values to the rows that are `present`, and gives the others zero.
fn spread<T: Copy + Default>(values: &mut Vec<T>, present: &[Run]) {
    let mut left = values.len();
    values.resize(present.last().map_or(0, |run| run.end as usize), T::default());
    for (place, run) in present.iter().enumerate().rev() {
        let rows = place.checked_sub(1).map_or(0, |before| present[before].end as usize)..run.end as usize;
        if run.code == 0 {
            values[rows].fill(T::default());
        } else if left < rows.end {
            left = left.saturating_sub(rows.len());
            values.copy_within(left..left + rows.len(), rows.start);
        }
    }
}

/// The same for runs.
fn with_nulls(values: Vec<Run>, present: &[Run]) -> Vec<Run> {
    if present.len() == 1 {
        return values;
    }
    let (mut runs, mut values) = (Vec::new(), values.into_iter().peekable());
    let (mut row, mut taken) = (0, 0);
    for stretch in present {
        while let Some(value) = values.peek().filter(|_| stretch.code != 0 && row < stretch.end) {
            let rows = (value.end - taken).min(stretch.end - row);
            extend_runs(&mut runs, value.code, rows as usize);
            (row, taken) = (row + rows, taken + rows);
            values.next_if(|value| value.end == taken);
        }
        extend_runs(&mut runs, 0, (stretch.end - row) as usize);
        row = stretch.end;
    }
    runs
}

impl From<Malformed> for ParquetError {
    fn from(cause: Malformed) -> Self {
        Self::General(cause.to_string())
    }
}
