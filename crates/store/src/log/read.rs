//! A log in memory. No I/O.
//!
//! Taking in a commit only notes where its rows and entries are. They are decoded when a query wants them.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwire_model::{Column, Counts, Merge, Timestamp, Type, Value};

use super::{CLOSED, Header, OPEN_SEQ, RECORD, SEALED_IN_A_GROUP, STATE};
use crate::connection::{Connection, Span, Tally};
use crate::dictionary::{Dictionary, Names};
use crate::error::{Context, Error, Malformed};
use crate::frame;
use crate::metadata::{Commit, Ending, FORMAT, Metadata, Versioned};
use crate::row::{Row, Stored};
use crate::row_group::{Bounds, Builder, GroupRef, Source};
use crate::varint::Input;

const SECTOR: usize = 512;
const SLOTS_IN_A_GROUP: usize = 32_768;

#[derive(Clone)]
pub(crate) struct Log {
    pub(crate) metadata: Arc<Metadata>,
    pub(crate) parts: Vec<Bounds>,
    path: PathBuf,
    /// Its whole frames.
    bytes: Vec<u8>,
    base: Timestamp,
    columns: Vec<Stored>,
    sums: Vec<Column>,
    gauges: Vec<Column>,
    names: Dictionary,
    /// The rows of one commit after another.
    sealed: Vec<(Bounds, Vec<Range<usize>>)>,
    slots: Vec<Slot>,
}

/// Where an open connection's latest entries are. Both are zero once it has closed.
#[derive(Clone, Copy, Default)]
struct Slot {
    record: usize,
    state: usize,
}

/// A value as the log has it.
enum Raw {
    Number(i64),
    Code(u32),
}

impl Log {
    /// Only damage to the header is an error. Any other ends the log, and shows in its metadata.
    pub(crate) fn parse(path: &Path, bytes: Vec<u8>) -> Result<Self, Error> {
        let header =
            frame::payload(&bytes).and_then(|it| it.ok_or(Malformed("header"))).during("read", path)?;
        let checkpoint = frame::HEAD + header.len();
        let Header { metadata, parts, columns } = Versioned::read(header, path)?;
        let columns: Option<Vec<_>> = columns.iter().map(|name| Stored::named(name)).collect();
        let columns =
            columns.ok_or_else(|| Error::NewerFormat { path: path.to_owned(), found: FORMAT + 1 })?;
        let that = |merge| {
            let is_one = |column: &Stored| match column {
                Stored::Record(column) if column.merge() == merge => Some(*column),
                _ => None,
            };
            columns.iter().filter_map(is_one).collect()
        };
        let mut log = Self {
            base: metadata.covered,
            metadata: metadata.into(),
            parts,
            path: path.to_owned(),
            bytes: Vec::new(),
            sums: that(Merge::Sum),
            gauges: that(Merge::Gauge),
            columns,
            names: Dictionary::default(),
            sealed: Vec::new(),
            slots: Vec::new(),
        };
        match log.take_checkpoint(&bytes, checkpoint) {
            Ok(end) => log.take_commits(bytes, end),
            Err(_) => {
                Arc::make_mut(&mut log.metadata).lose_the_open();
                log.slots.clear();
            }
        }
        Ok(log)
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Takes what the file has after its first [`len`](Self::len) bytes.
    pub(crate) fn extend(&mut self, more: &[u8]) {
        let (end, mut bytes) = (self.len(), std::mem::take(&mut self.bytes));
        bytes.extend_from_slice(more);
        self.take_commits(bytes, end);
    }

    pub(crate) fn sealed_groups(self: &Arc<Self>, slice: u32) -> impl Iterator<Item = GroupRef> {
        let groups = self.sealed.iter().enumerate();
        groups.map(move |(index, (bounds, _))| GroupRef {
            slice,
            source: self.clone(),
            index,
            bounds: *bounds,
        })
    }

    /// The connections that are open, or have rows that are not sealed, as rows.
    pub(crate) fn open_groups(self: &Arc<Self>, slice: u32) -> impl Iterator<Item = GroupRef> {
        let span = Span { earliest: self.metadata.open_since, latest: Timestamp::MAX };
        self.slots.chunks(SLOTS_IN_A_GROUP).enumerate().map(move |(nth, slots)| {
            let bounds = Bounds { rows: slots.len() as u32, first_seq: OPEN_SEQ, last_seq: i64::MAX, span };
            GroupRef { slice, source: self.clone(), index: self.sealed.len() + nth, bounds }
        })
    }

    /// The same, for a writer that carries on with them.
    pub(crate) fn connections(&self) -> Result<Vec<Connection>, Error> {
        let mut names = Names::default();
        let open = self.slots.iter().filter(|slot| slot.state != 0);
        open.map(|slot| self.connection(*slot, &mut names))
            .collect::<Result<_, _>>()
            .during("read", &self.path)
    }

    fn take_checkpoint(&mut self, bytes: &[u8], at: usize) -> Result<usize, Malformed> {
        let payload = frame::payload(&bytes[at..])?.ok_or(Malformed("checkpoint"))?;
        let (mut input, end) = (Input(payload), at + frame::HEAD + payload.len());
        self.take_names(Input(input.part()?))?;
        self.take_entries(input, end).map(|()| end)
    }

    fn take_commits(&mut self, mut bytes: Vec<u8>, mut end: usize) {
        let is_damaged = loop {
            match frame::payload(&bytes[end..]) {
                Ok(None) => break false,
                Ok(Some(payload)) if self.take_commit(payload, end + frame::HEAD + payload.len()).is_ok() => {
                    end += frame::HEAD + payload.len();
                }
                _ => break !is_torn(&bytes, end),
            }
        };
        if is_damaged {
            let metadata = Arc::make_mut(&mut self.metadata);
            (metadata.is_damaged, metadata.ended) = (true, Ending::Nothing);
        }
        bytes.truncate(end);
        self.bytes = bytes;
    }

    /// `end` is where the payload ends in the file.
    fn take_commit(&mut self, payload: &[u8], end: usize) -> Result<(), Malformed> {
        let (mut input, base) = (Input(payload), self.base);
        let (now, age) = (input.time(base)?, input.difference()?);
        let ends = *[Ending::Nothing, Ending::Slice, Ending::Run]
            .get(input.number()? as usize)
            .ok_or(Malformed("commit"))?;
        let (open_since, notes) = (input.time(base)?, input.part()?);
        let notes =
            (!notes.is_empty()).then(|| serde_json::from_slice(notes).map_err(|_| Malformed("notes")));
        let (notes, rows) = (notes.transpose()?, input.number()? as u32);
        let (mut span, mut counted_from) = (Span::EMPTY, Timestamp::MAX);
        if rows > 0 {
            (span.earliest, span.latest, counted_from) =
                (input.time(base)?, input.time(base)?, input.time(base)?);
        }
        self.take_names(Input(input.part()?))?;
        let mut places = Vec::new();
        for _ in 0..rows.div_ceil(SEALED_IN_A_GROUP) {
            let length = input.part()?.len();
            places.push(end - input.0.len() - length..end - input.0.len());
        }
        self.take_entries(input, end)?;

        let before = self.metadata.last_seq;
        Arc::make_mut(&mut self.metadata).apply(Commit {
            now,
            age,
            ends,
            open_since,
            rows,
            span,
            counted_from,
            notes,
        });
        for (place, done) in places.into_iter().zip((0..rows).step_by(SEALED_IN_A_GROUP as usize)) {
            let (rows, before) = ((rows - done).min(SEALED_IN_A_GROUP), before.wrapping_add(done.into()));
            let bounds = Bounds {
                rows,
                first_seq: before.wrapping_add(1),
                last_seq: before.wrapping_add(rows.into()),
                span,
            };
            match self.sealed.last_mut().filter(|(last, _)| last.rows < SEALED_IN_A_GROUP) {
                Some((last, places)) => {
                    *last = last.joined(bounds);
                    places.push(place);
                }
                None => self.sealed.push((bounds, vec![place])),
            }
        }
        Ok(())
    }

    fn take_names(&mut self, mut names: Input) -> Result<(), Malformed> {
        while !names.is_empty() {
            self.names.push(names.part()?);
        }
        Ok(())
    }

    fn take_entries(&mut self, mut input: Input, end: usize) -> Result<(), Malformed> {
        while !input.is_empty() {
            let tag = input.number()?;
            let (slot, here) = ((tag >> 2) as usize, end - input.0.len());
            if slot == self.slots.len() {
                self.slots.push(Slot::default());
            }
            let slot = self.slots.get_mut(slot).ok_or(Malformed("slot"))?;
            match tag & 3 {
                RECORD => slot.record = input.part().map(|_| here)?,
                STATE => slot.state = input.part().map(|_| here)?,
                CLOSED => *slot = Slot::default(),
                _ => return Err(Malformed("entry")),
            }
        }
        Ok(())
    }

    fn entry(&self, at: usize) -> Result<Input<'_>, Malformed> {
        Input(self.bytes.get(at..).unwrap_or_default()).part().map(Input)
    }

    /// Gives the values that are not null.
    #[inline]
    fn each_value(
        &self,
        input: &mut Input,
        mut each: impl FnMut(Stored, Raw) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        let bits = input.take(self.columns.len().div_ceil(8))?;
        for (nth, &column) in self.columns.iter().enumerate() {
            if bits[nth / 8] & (1 << (nth % 8)) != 0 {
                let raw = match column.value_type() {
                    Type::Time => Raw::Number(input.time(self.base)?.millis()),
                    Type::Number | Type::Id => Raw::Number(input.number()?.cast_signed()),
                    _ => Raw::Code(input.number()? as u32),
                };
                each(column, raw)?;
            }
        }
        Ok(())
    }

    fn name(&self, code: u32) -> Result<&[u8], Malformed> {
        self.names.get(code).ok_or(Malformed("name"))
    }

    /// Sets all of `connection` that changes with its traffic.
    fn read_state(&self, slot: Slot, connection: &mut Connection) -> Result<(), Malformed> {
        let mut input = self.entry(slot.state)?;
        let last_seen = input.time(self.base)?;
        connection.last_seen = last_seen;
        connection.span = Span { earliest: input.time(last_seen)?, latest: input.time(last_seen)? };
        for column in &self.gauges {
            let value =
                Some(input.number()?).filter(|number| *number != 0).map_or(Value::Null, Value::Number);
            column.set(&mut connection.record, &value).ok_or(Malformed(column.name()))?;
        }
        connection.record.counts = (input.number()? != 0).then_some(self.counts(&mut input)?);
        connection.unsealed.clear();
        while !input.is_empty() {
            let (seen, first_written) = (input.time(last_seen)?, input.time(last_seen)?);
            connection.unsealed.push(Tally {
                last_seen: seen,
                first_written,
                counts: self.counts(&mut input)?,
            });
        }
        Ok(())
    }

    fn counts(&self, input: &mut Input) -> Result<Counts, Malformed> {
        let mut counts = Counts::default();
        for column in &self.sums {
            *column.count(&mut counts).ok_or(Malformed("counts"))? = input.number()?;
        }
        Ok(counts)
    }

    /// A connection's anchor, and its row.
    fn record(&self, slot: Slot) -> Result<(Option<u64>, Input<'_>), Malformed> {
        let mut input = self.entry(slot.record)?;
        Ok(((input.number()? != 0).then_some(input.number()?), input))
    }

    fn connection(&self, slot: Slot, names: &mut Names) -> Result<Connection, Malformed> {
        let ((anchor, mut input), mut row) = (self.record(slot)?, Row::blank());
        self.each_value(&mut input, |column, raw| match (raw, column.value_type()) {
            (Raw::Number(number), _) => column.set(&mut row, &column.value_of(Some(number))),
            (Raw::Code(_), Type::Flag) => column.set(&mut row, &Value::Flag(true)),
            (Raw::Code(code), value_type) => {
                column.set(&mut row, &names.parse(value_type, self.name(code)?)?)
            }
        })?;
        let mut connection = Connection { anchor, ..Connection::resumed(row.record) };
        self.read_state(slot, &mut connection).map(|()| connection)
    }

    fn build_sealed(&self, bounds: Bounds, places: &[Range<usize>]) -> Result<Builder, Malformed> {
        let mut copier = Copier::new(self);
        for place in places {
            let mut input = Input(&self.bytes[place.clone()]);
            while !input.is_empty() {
                copier.copy(&mut input)?;
                let builder = &mut copier.builder;
                builder.put_number(Stored::Seq, bounds.first_seq.wrapping_add(builder.rows as i64));
                builder.rows += 1;
            }
        }
        Ok(copier.builder)
    }

    /// A connection has a row for each of its tallies, and at least one. The last is final.
    fn build_open(&self, slots: &[Slot]) -> Result<Builder, Malformed> {
        let (mut copier, mut row) = (Copier::new(self), Row::blank());
        let mut connection = Connection::resumed(row.record.clone());
        let of_the_state: Vec<_> = Stored::all().iter().copied().filter(|it| !it.describes()).collect();
        for &slot in slots.iter().filter(|slot| slot.state != 0) {
            self.read_state(slot, &mut connection)?;
            row.record.signs = connection.record.signs;
            if connection.unsealed.is_empty() {
                connection.unsealed.push(Tally::idle(connection.last_seen));
            }
            for (nth, tally) in (1..).zip(&connection.unsealed) {
                (row.record.start, row.record.end) = copier.copy(&mut self.record(slot)?.1)?;
                row.count(
                    connection.record.counts,
                    tally,
                    (nth == connection.unsealed.len()).then_some(connection.span),
                );
                row.seq = OPEN_SEQ + if row.is_final { row.record.start.millis() + 1 } else { 0 };
                of_the_state.iter().for_each(|column| copier.builder.put(*column, &row));
                copier.builder.rows += 1;
            }
        }
        Ok(copier.builder)
    }
}

/// Whether the frame at `at` runs into sectors that a power cut kept from being written, and that read as zeros.
fn is_torn(bytes: &[u8], at: usize) -> bool {
    let written = bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
    written <= at
        || matches!(frame::payload(&bytes[at..written.next_multiple_of(SECTOR).min(bytes.len())]), Ok(None))
}

impl Source for Log {
    fn path(&self) -> &Path {
        &self.path
    }

    fn chunks(&self, group: usize) -> Result<Option<Builder>, Error> {
        let built = match self.sealed.get(group) {
            Some((bounds, places)) => self.build_sealed(*bounds, places),
            None => self.build_open(
                self.slots.chunks(SLOTS_IN_A_GROUP).nth(group - self.sealed.len()).unwrap_or_default(),
            ),
        };
        built.map(Some).during("read", &self.path)
    }
}

/// Takes rows from the log into columns, without making records of them.
struct Copier<'a> {
    log: &'a Log,
    builder: Builder,
    /// For each column, the log's codes that it has met, and its own for them.
    codes: Vec<foldhash::HashMap<u32, u32>>,
}

impl<'a> Copier<'a> {
    fn new(log: &'a Log) -> Self {
        Self { log, builder: Builder::new(), codes: vec![Default::default(); Stored::PLACES] }
    }

    /// Returns the record's start and end.
    fn copy(&mut self, input: &mut Input) -> Result<(Timestamp, Option<Timestamp>), Malformed> {
        let (mut start, mut end) = (Timestamp::MIN, None);
        self.log.each_value(input, |column, raw| {
            match raw {
                Raw::Number(number) => {
                    self.builder.put_number(column, number);
                    match column {
                        Stored::Record(Column::Start) => start = Timestamp::from_millis(number),
                        Stored::Record(Column::End) => end = Some(Timestamp::from_millis(number)),
                        _ => {}
                    }
                }
                Raw::Code(_) if column.value_type() == Type::Flag => self.builder.put_code(column, 1),
                Raw::Code(code) => {
                    let (name, known) = (self.log.name(code)?, self.codes[column.place()].entry(code));
                    let own = *known.or_insert_with(|| self.builder.code_of(column, name));
                    self.builder.put_code(column, own);
                }
            }
            Ok(())
        })?;
        Ok((start, end))
    }
}
