//! The counts of each run of like rows, added up in advance.
//!
//! A total that tells no rows of a run apart then needs none of their counts. They cost under 1% of a file.

use std::ops::Range;

use crate::chunk::Chunk;
use crate::error::Malformed;
use crate::row::{SUMS, Stored, sums};
use crate::varint::{Input, Put};

/// The number of columns that add up, and then for each run its length and their sums.
pub(super) fn encode(chunks: &[Option<Chunk>], runs: &[Vec<u32>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    bytes.number(SUMS as u64);
    for rows in runs {
        bytes.number(rows.len() as u64);
        for column in sums() {
            let counts = match &chunks[Stored::Record(column).place()] {
                Some(Chunk::Numbers(counts)) => Some(counts),
                _ => None,
            };
            let counts = rows.iter().filter_map(|row| counts?.get(*row as usize));
            bytes.number(counts.fold(0, |sum, count| sum.saturating_add(count.cast_unsigned())));
        }
    }
    bytes
}

/// Those of one row group, for runs that are asked for in order. The default has none.
#[derive(Default)]
pub(crate) struct RunSums {
    /// The next one last.
    runs: Vec<(Range<usize>, [u64; SUMS])>,
}

impl RunSums {
    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let (mut input, mut runs, mut start) = (Input(bytes), Vec::new(), 0usize);
        // Those of a file that is older than one of the columns are of no use.
        let is_of_use = input.number()? == SUMS as u64;
        while is_of_use && !input.is_empty() {
            let (end, mut sums) = (start.saturating_add(input.number()? as usize), [0; SUMS]);
            for sum in &mut sums {
                *sum = input.number()?;
            }
            runs.push((std::mem::replace(&mut start, end)..end, sums));
        }
        runs.reverse();
        Ok(Self { runs })
    }

    /// `None` unless `rows` are exactly a run.
    #[inline]
    pub(crate) fn of(&mut self, rows: &Range<usize>) -> Option<[u64; SUMS]> {
        while self.runs.pop_if(|(run, _)| run.start < rows.start).is_some() {}
        self.runs.last().filter(|(run, _)| run == rows).map(|(_, sums)| *sums)
    }
}
