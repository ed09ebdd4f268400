//! Makes the bytes of a log. No I/O.

use podwire_model::{Counts, Timestamp, Value};

use super::{CLOSED, Header, RECORD, SEALED_IN_A_GROUP, STATE};
use crate::connection::{Connection, Span, Tally};
use crate::dictionary::Interner;
use crate::frame;
use crate::metadata::{Commit, Ending, Metadata, Notes, Versioned};
use crate::row::{Row, Stored, gauges, number_of, sums};
use crate::row_group::Bounds;
use crate::varint::Put;

pub(crate) struct Encoder {
    base: Timestamp,
    names: Interner,
    slots: u32,
    /// The names and the slots that are in the file.
    written: (u32, u32),
    pending: Pending,
}

/// The commit that is being made.
struct Pending {
    sealed: Vec<Vec<u8>>,
    rows: u32,
    span: Span,
    counted_from: Timestamp,
    entries: Vec<u8>,
    open_since: Timestamp,
}

impl Pending {
    const EMPTY: Self = Self {
        sealed: Vec::new(),
        rows: 0,
        span: Span::EMPTY,
        counted_from: Timestamp::MAX,
        entries: Vec::new(),
        open_since: Timestamp::MAX,
    };
}

impl Encoder {
    /// Returns the log's first bytes. The connections get their slots in the order given.
    pub(crate) fn begin(metadata: &mut Metadata, parts: &[Bounds], open: &[&Connection]) -> (Self, Vec<u8>) {
        let (base, names) = (metadata.covered, Interner::default());
        let mut encoder =
            Self { base, names, slots: open.len() as u32, written: (0, 0), pending: Pending::EMPTY };
        for (slot, connection) in (0..).zip(open) {
            encoder.put_record(slot, connection);
            encoder.put_state(slot, connection);
        }
        metadata.open_since = encoder.pending.open_since;
        let columns = Stored::all().iter().map(|column| column.name().into_owned()).collect();
        let (mut bytes, mut checkpoint) = (Vec::new(), Vec::new());
        Versioned::put(&Header { metadata: metadata.clone(), parts: parts.to_vec(), columns }, &mut bytes);
        checkpoint.part(&encoder.new_names());
        checkpoint.extend(std::mem::replace(&mut encoder.pending, Pending::EMPTY).entries);
        frame::put(&mut bytes, &checkpoint);
        encoder.confirm();
        (encoder, bytes)
    }

    /// Rows are numbered in the order of these calls.
    pub(crate) fn seal(&mut self, row: &Row) {
        let pending = &mut self.pending;
        if pending.rows.is_multiple_of(SEALED_IN_A_GROUP) {
            pending.sealed.push(Vec::new());
        }
        if let Some(bytes) = pending.sealed.last_mut() {
            put_row(bytes, row, |column| column != Stored::Seq, &mut self.names, self.base);
        }
        pending.rows += 1;
        pending.span = pending.span.joined(row.span);
        pending.counted_from = pending.counted_from.min(row.last_seen);
    }

    /// Brings a connection up to date, and gives it a slot if it is new.
    pub(crate) fn follow(&mut self, connection: &mut Connection) {
        let is_new = connection.slot.is_none();
        let slot = *connection.slot.get_or_insert(self.slots);
        self.slots += u32::from(is_new);
        if std::mem::take(&mut connection.has_changed) || is_new {
            self.put_record(slot, connection);
        }
        self.put_state(slot, connection);
    }

    pub(crate) fn close(&mut self, slot: u32) {
        self.pending.entries.number((u64::from(slot) << 2) | CLOSED);
    }

    /// The frame with all that was given since the last. It must then be confirmed, or taken back.
    pub(crate) fn commit(
        &mut self,
        now: Timestamp,
        age: i64,
        ends: Ending,
        notes: Option<Notes>,
    ) -> (Vec<u8>, Commit) {
        let Pending { sealed, rows, span, counted_from, entries, open_since } =
            std::mem::replace(&mut self.pending, Pending::EMPTY);
        let (mut payload, mut bytes) = (Vec::new(), Vec::new());
        payload.time(now, self.base);
        payload.difference(age);
        payload.number(ends as u64);
        payload.time(open_since.min(now), self.base);
        payload.part(&notes.as_ref().and_then(|notes| serde_json::to_vec(notes).ok()).unwrap_or_default());
        payload.number(rows.into());
        if rows > 0 {
            [span.earliest, span.latest, counted_from]
                .into_iter()
                .for_each(|time| payload.time(time, self.base));
        }
        payload.part(&self.new_names());
        sealed.iter().for_each(|rows| payload.part(rows));
        payload.extend(entries);
        frame::put(&mut bytes, &payload);
        (bytes, Commit { now, age, ends, open_since: open_since.min(now), rows, span, counted_from, notes })
    }

    pub(crate) fn confirm(&mut self) {
        self.written = (self.names.dictionary.len(), self.slots);
    }

    pub(crate) fn take_back(&mut self) {
        self.names.truncate(self.written.0);
        self.slots = self.written.1;
    }

    fn new_names(&self) -> Vec<u8> {
        let (dictionary, mut names) = (&self.names.dictionary, Vec::new());
        (self.written.0 + 1..=dictionary.len())
            .filter_map(|code| dictionary.get(code))
            .for_each(|it| names.part(it));
        names
    }

    fn put_record(&mut self, slot: u32, connection: &Connection) {
        let mut entry = Vec::with_capacity(96);
        entry.number(connection.anchor.is_some().into());
        entry.number(connection.anchor.unwrap_or(0));
        let row = Row::of(connection, &Tally::idle(connection.last_seen), false);
        put_row(&mut entry, &row, Stored::describes, &mut self.names, self.base);
        self.pending.entries.number((u64::from(slot) << 2) | RECORD);
        self.pending.entries.part(&entry);
    }

    fn put_state(&mut self, slot: u32, connection: &Connection) {
        let Connection { record, last_seen, span, unsealed, .. } = connection;
        let mut state = Vec::with_capacity(64);
        state.time(*last_seen, self.base);
        state.time(span.earliest, *last_seen);
        state.time(span.latest, *last_seen);
        gauges().for_each(|column| state.number(number_of(&column.get(record)).unwrap_or(0).cast_unsigned()));
        state.number(record.counts.is_some().into());
        put_counts(&mut state, record.counts.unwrap_or_default());
        for tally in unsealed {
            state.time(tally.last_seen, *last_seen);
            state.time(tally.first_written, *last_seen);
            put_counts(&mut state, tally.counts);
        }
        self.pending.entries.number((u64::from(slot) << 2) | STATE);
        self.pending.entries.part(&state);
        self.pending.open_since = self.pending.open_since.min(span.earliest);
    }
}

fn put_counts(bytes: &mut Vec<u8>, mut counts: Counts) {
    sums().for_each(|column| bytes.number(column.count(&mut counts).map_or(0, |count| *count)));
}

fn put_row(
    bytes: &mut Vec<u8>,
    row: &Row,
    is_wanted: impl Fn(Stored) -> bool,
    names: &mut Interner,
    base: Timestamp,
) {
    let bits = bytes.len();
    bytes.resize(bits + Stored::all().len().div_ceil(8), 0);
    let mut nth = 0;
    Stored::each(
        #[inline(always)]
        |column| {
            nth += 1;
            match column.get(row) {
                _ if !is_wanted(column) => return,
                Value::Null | Value::Flag(false) => return,
                Value::Number(number) => bytes.number(number),
                Value::Time(time) => bytes.time(time, base),
                value => bytes.number(names.code(&value).into()),
            }
            bytes[bits + (nth - 1) / 8] |= 1 << ((nth - 1) % 8);
        },
    );
}
