//! The counts of each run of like rows, added up in advance.
//!
//! A total that tells no rows of a run apart then needs none of their counts, times or ports. They cost about 2% of a
//! file.

use std::ops::Range;

use podwire_model::Column;

use crate::chunk::Chunk;
use crate::error::Malformed;
use crate::row::{SUMS, Stored, sums};
use crate::varint::{Input, Put};

pub(crate) const HOUR_MILLIS: u64 = 3_600_000;
/// One of them is the server's, which a run's rows usually share.
const PORTS: [Column; 3] = [Column::LocalPort, Column::RemotePort, Column::BackendPort];

/// Rows that are alike in their shared columns, and were last seen in the same hour.
pub(crate) struct RunSum {
    pub(crate) rows: Range<usize>,
    pub(crate) counts: [u64; SUMS],
    /// Since the epoch.
    pub(crate) hour: u64,
    /// How many began in the hour before. `None` if any began in yet another.
    pub(crate) began_before: Option<u64>,
    ports: [Option<u64>; PORTS.len()],
}

impl RunSum {
    /// The number that all of its rows have in `column`, where that is known.
    #[inline]
    pub(crate) fn only_number(&self, column: Column) -> Option<u64> {
        self.ports[PORTS.iter().position(|port| *port == column)?]
    }
}

/// The hour in which a row was last seen.
pub(super) fn hour(chunks: &[Option<Chunk>], row: u32) -> u64 {
    let time = number(chunks, Stored::LastSeen, row).or(number(chunks, Stored::Record(Column::End), row));
    time.unwrap_or(0) / HOUR_MILLIS
}

fn number(chunks: &[Option<Chunk>], column: Stored, row: u32) -> Option<u64> {
    let Some(Chunk::Numbers(numbers)) = &chunks[column.place()] else { return None };
    numbers.get(row as usize).map(i64::cast_unsigned)
}

/// The number of columns that add up, and then each [`RunSum`]. What may be unknown is one more, or else zero.
pub(super) fn encode(chunks: &[Option<Chunk>], runs: &[Vec<u32>]) -> Vec<u8> {
    let (mut bytes, mut last_hour) = (Vec::new(), 0);
    bytes.push(SUMS as u8);
    for rows in runs.iter().flat_map(|run| run.chunk_by(|a, b| hour(chunks, *a) == hour(chunks, *b))) {
        let values = |column| rows.iter().map(move |row| number(chunks, Stored::Record(column), *row));
        bytes.number(rows.len() as u64);
        sums().for_each(|column| bytes.number(values(column).flatten().fold(0, u64::saturating_add)));
        let hour = hour(chunks, rows[0]);
        bytes.number(hour ^ std::mem::replace(&mut last_hour, hour));
        let hours_back =
            |start: Option<u64>| hour.checked_sub(start? / HOUR_MILLIS).filter(|back| *back <= 1);
        let began_before: Option<u64> = values(Column::Start).map(hours_back).sum();
        let ports = PORTS.map(|column| values(column).reduce(|all, next| all.filter(|_| all == next))?);
        for known in [began_before].into_iter().chain(ports) {
            bytes.number(known.map_or(0, |number| number + 1));
        }
    }
    bytes
}

/// Those of one row group, for runs that are asked for in order. The default has none.
#[derive(Default)]
pub(crate) struct RunSums {
    bytes: Vec<u8>,
    /// Where the run after `next` is in `bytes`.
    at: usize,
    next: Option<RunSum>,
}

impl RunSums {
    /// `bytes` have what [`encode`] gave, from `at` on.
    pub(super) fn new(bytes: Vec<u8>, at: usize) -> Self {
        // Those of a file that is older than one of the columns are of no use.
        let is_of_use = bytes.get(at) == Some(&(SUMS as u8));
        let mut sums = Self { bytes, at: at + 1, next: None };
        sums.next = is_of_use.then(|| sums.read(0, 0).ok()).flatten();
        sums
    }

    /// Takes the run with which `rows` begin, if they have all of it.
    #[inline]
    pub(crate) fn first_of(&mut self, rows: &Range<usize>) -> Option<RunSum> {
        while self.next.as_ref()?.rows.start < rows.start {
            self.advance();
        }
        let run = &self.next.as_ref()?.rows;
        if run.start == rows.start && run.end <= rows.end { self.advance() } else { None }
    }

    #[inline]
    fn advance(&mut self) -> Option<RunSum> {
        let passed = self.next.take()?;
        self.next = self.read(passed.rows.end, passed.hour).ok();
        Some(passed)
    }

    #[inline]
    fn read(&mut self, start: usize, last_hour: u64) -> Result<RunSum, Malformed> {
        let mut input = Input(self.bytes.get(self.at..).unwrap_or_default());
        let rows = start..start.saturating_add(input.number()? as usize);
        let (mut counts, mut ports) = ([0; SUMS], [None; PORTS.len()]);
        for count in &mut counts {
            *count = input.number()?;
        }
        let (hour, began_before) = (last_hour ^ input.number()?, input.number()?.checked_sub(1));
        for port in &mut ports {
            *port = input.number()?.checked_sub(1);
        }
        self.at = self.bytes.len() - input.0.len();
        Ok(RunSum { rows, counts, hour, began_before, ports })
    }
}
