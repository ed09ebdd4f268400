//! Rows as columns. Every query reads these, whichever file they come from.

mod builder;
mod reader;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::iter::repeat;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwire_model::{Column, Timestamp, Window};
use serde::{Deserialize, Serialize};

pub(crate) use self::builder::Builder;
pub(crate) use self::reader::RowReader;
use crate::chunk::{Chunk, Numbers, Texts};
use crate::connection::Span;
use crate::dictionary::Names;
use crate::error::{Context, Error, Malformed};
use crate::evicted::{Rollup, Summary};
use crate::row::{Row, SUMS, Stored, sums};
use crate::table::{Coded, RunSums};

/// What is known of a row group without reading it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Bounds {
    pub(crate) rows: u32,
    pub(crate) first_seq: i64,
    pub(crate) last_seq: i64,
    /// Holds the lives of all its rows.
    pub(crate) span: Span,
}

impl Bounds {
    pub(crate) const EMPTY: Self = Self { rows: 0, first_seq: i64::MAX, last_seq: 0, span: Span::EMPTY };

    pub(crate) fn of(row: &Row) -> Self {
        Self { rows: 1, first_seq: row.seq, last_seq: row.seq, span: row.life() }
    }

    pub(crate) fn joined(self, other: Self) -> Self {
        Self {
            rows: self.rows.saturating_add(other.rows),
            first_seq: self.first_seq.min(other.first_seq),
            last_seq: self.last_seq.max(other.last_seq),
            span: self.span.joined(other.span),
        }
    }
}

/// A file that has row groups.
pub(crate) trait Source: Send + Sync {
    fn path(&self) -> &Path;

    /// The columns of a group. Those that it leaves out are asked for one by one, when they are needed.
    fn chunks(&self, _group: usize) -> Result<Option<Builder>, Error> {
        Ok(None)
    }

    /// `None` if the column has only nulls.
    fn chunk(&self, _group: usize, _column: Stored) -> Result<Option<Chunk>, Error> {
        Ok(None)
    }

    /// The same for numbers that can be read without decoding them all. `None` if these cannot.
    fn coded(&self, _group: usize, _column: Stored) -> Result<Option<Coded>, Error> {
        Ok(None)
    }

    fn run_sums(&self, _group: usize) -> RunSums {
        RunSums::default()
    }

    /// The number of a group's first row, if its bounds do not have it.
    fn first_seq(&self, _group: usize) -> Option<i64> {
        None
    }

    fn summaries(&self) -> Result<Vec<Summary>, Error> {
        Ok(Vec::new())
    }

    fn rollups(&self) -> Result<Vec<Rollup>, Error> {
        Ok(Vec::new())
    }
}

/// A row group that has not been read.
#[derive(Clone)]
pub(crate) struct GroupRef {
    pub(crate) slice: u32,
    pub(crate) source: Arc<dyn Source>,
    pub(crate) index: usize,
    pub(crate) bounds: Bounds,
}

pub(crate) struct RowGroup {
    pub(crate) at: GroupRef,
    pub(crate) rows: usize,
    /// By [`Stored::place`].
    chunks: Vec<OnceCell<Chunk>>,
}

impl GroupRef {
    pub(crate) fn open(&self) -> Result<RowGroup, Error> {
        let (rows, chunks) = match self.source.chunks(self.index)? {
            Some(built) => (
                built.rows,
                built.finish().into_iter().map(|it| it.map_or_else(OnceCell::new, From::from)).collect(),
            ),
            None => (self.bounds.rows as usize, (0..Stored::PLACES).map(|_| OnceCell::new()).collect()),
        };
        Ok(RowGroup { at: self.clone(), rows, chunks })
    }
}

impl RowGroup {
    pub(crate) fn numbers(&self, column: Stored) -> Result<&Numbers, Error> {
        let Chunk::Numbers(numbers) = self.chunk(column)? else {
            return self.checked(Err(Malformed("type")));
        };
        Ok(numbers)
    }

    pub(crate) fn texts(&self, column: Stored) -> Result<&Texts, Error> {
        let Chunk::Texts(texts) = self.chunk(column)? else { return self.checked(Err(Malformed("type"))) };
        Ok(texts)
    }

    #[inline]
    pub(crate) fn chunk(&self, column: Stored) -> Result<&Chunk, Error> {
        let cell = &self.chunks[column.place()];
        if let Some(chunk) = cell.get() {
            return Ok(chunk);
        }
        let chunk =
            self.at.source.chunk(self.at.index, column)?.unwrap_or_else(|| match column.is_numeric() {
                true => Chunk::Numbers(Numbers::default()),
                false => Chunk::Texts(Texts::nulls(column.value_type(), self.rows)),
            });
        Ok(cell.get_or_init(|| chunk))
    }

    /// Sets one column of `row` to what the row at `index` has.
    #[inline]
    pub(crate) fn copy(
        &self,
        column: Stored,
        index: usize,
        row: &mut Row,
        names: &mut Names,
    ) -> Result<(), Error> {
        let set = match self.chunk(column)? {
            Chunk::Numbers(numbers) => column.set(row, &column.value_of(numbers.get(index))),
            Chunk::Texts(texts) => {
                texts.value(texts.code(index), names).and_then(|value| column.set(row, &value))
            }
        };
        self.checked(set)
    }

    /// Reads every column, and keeps only `rows`, in that order. Column by column, that is many times as quick as
    /// going to and fro in all of them for each row.
    pub(crate) fn take(&mut self, rows: &[u32]) -> Result<(), Error> {
        for column in Stored::all() {
            self.chunk(*column)?;
            self.chunks[column.place()].get_mut().into_iter().for_each(|chunk| chunk.take(rows));
        }
        self.rows = rows.len();
        Ok(())
    }

    /// Reads them into `place`, unless they are there.
    pub(crate) fn counters_in<'a, 'b>(
        &'a self,
        place: &'b mut Option<Counters<'a>>,
    ) -> Result<&'b mut Counters<'a>, Error> {
        match place {
            Some(counters) => Ok(counters),
            unread => Ok(unread.insert(self.counters(true)?)),
        }
    }

    /// Retransmits are the last column. They stay zero if they are not wanted.
    pub(crate) fn counters(&self, with_retransmits: bool) -> Result<Counters<'_>, Error> {
        let counter = |column| match self.at.source.coded(self.at.index, Stored::Record(column))? {
            Some(coded) => Ok(Counter::Coded(coded, 0)),
            None => self.numbers(Stored::Record(column)).map(Counter::Plain),
        };
        Ok(Counters {
            columns: sums()
                .filter(|column| with_retransmits || *column != Column::Retransmits)
                .map(counter)
                .collect::<Result<_, _>>()?,
            block: [[0; Counters::BLOCK]; SUMS].into(),
        })
    }

    pub(crate) fn times(&self) -> Result<Times<'_>, Error> {
        let (end, last_seen) = (self.numbers(Stored::Record(Column::End))?, self.numbers(Stored::LastSeen)?);
        let either = |row| last_seen.get(row).or_else(|| end.get(row)).unwrap_or(0);
        Ok(Times {
            start: &self.numbers(Stored::Record(Column::Start))?.values,
            end,
            last_seen: if last_seen.values.is_empty() {
                Cow::from(&end.values)
            } else {
                (0..self.rows).map(either).collect()
            },
            earliest: self.numbers(Stored::Earliest)?,
            latest: self.numbers(Stored::Latest)?,
        })
    }

    /// Whether every row's life lies inside `window`, so that no time needs to be read.
    pub(crate) fn is_within(&self, window: Window) -> bool {
        let Span { earliest, latest } = self.at.bounds.span;
        window.since <= earliest && latest < window.until
    }

    /// Names the file in the error.
    #[inline]
    pub(crate) fn checked<T>(&self, result: Result<T, Malformed>) -> Result<T, Error> {
        result.or_else(|cause| Err(cause).during("read", self.at.source.path()))
    }
}

/// The columns that add up, for rows that are asked for in order.
pub(crate) struct Counters<'a> {
    columns: Vec<Counter<'a>>,
    block: Box<[[u64; Counters::BLOCK]; SUMS]>,
}

enum Counter<'a> {
    /// With the piece that it has got to.
    Coded(Coded, usize),
    Plain(&'a Numbers),
}

impl Counters<'_> {
    /// So many rows stay in the processor's first cache.
    pub(crate) const BLOCK: usize = 512;

    /// Each column's counts, with zero for unknown, from `rows.start` on. `rows` are at most a block.
    #[inline]
    pub(crate) fn read(&mut self, rows: Range<usize>) -> &[[u64; Counters::BLOCK]; SUMS] {
        for (column, block) in self.columns.iter_mut().zip(&mut *self.block) {
            let block = &mut block[..rows.len()];
            match column {
                Counter::Coded(coded, piece) => coded.read(rows.start, block, piece),
                Counter::Plain(numbers) => {
                    let counts = numbers.values.iter().skip(rows.start).chain(repeat(&0));
                    block.iter_mut().zip(counts).for_each(|(place, count)| *place = count.cast_unsigned());
                }
            }
        }
        &self.block
    }

    pub(crate) fn blocks(rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        rows.clone().step_by(Self::BLOCK).map(move |start| start..rows.end.min(start + Self::BLOCK))
    }
}

/// The times of a group's rows, as [`Row`] has them.
pub(crate) struct Times<'a> {
    /// These two are in milliseconds.
    pub(crate) start: &'a [i64],
    pub(crate) last_seen: Cow<'a, [i64]>,
    end: &'a Numbers,
    earliest: &'a Numbers,
    latest: &'a Numbers,
}

impl Times<'_> {
    #[inline]
    pub(crate) fn last_seen(&self, row: usize) -> Timestamp {
        Timestamp::from_millis(self.last_seen.get(row).copied().unwrap_or(0))
    }

    #[inline]
    pub(crate) fn life(&self, row: usize, is_final: bool) -> Span {
        if !is_final {
            return Span::at(self.last_seen(row));
        }
        let start = self.start.get(row).copied().unwrap_or(0);
        let latest = self.end.get(row).map_or(i64::MAX, |end| self.latest.get(row).unwrap_or(end.max(start)));
        let earliest =
            self.earliest.get(row).unwrap_or(self.end.get(row).map_or(start, |end| end.min(start)));
        Span { earliest: Timestamp::from_millis(earliest), latest: Timestamp::from_millis(latest) }
    }
}

/// Stands for a file that cannot be read.
pub(crate) struct Unreadable(pub(crate) PathBuf, pub(crate) String);

impl Source for Unreadable {
    fn path(&self) -> &Path {
        &self.0
    }

    fn chunks(&self, _: usize) -> Result<Option<Builder>, Error> {
        Err(Error::Damaged { path: self.0.clone(), cause: self.1.clone() })
    }
}
