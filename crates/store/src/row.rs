//! A record as columns, and back.
//!
//! SQLite stores a small integer in few bytes, so times are differences: `start` from the slice's
//! beginning, `seen` from `start`, and `ended` from `seen`.

use podwire_model::{Counts, Direction, Endpoint, FlowId, Outcome, Party, Proto, Record, Timestamp, Window};
use rusqlite::{Connection as Db, Result, Row as Columns, Statement};

use crate::connection::{Connection, Span, Tally};
use crate::error::malformed;
use crate::names::{self, Interner, Lookup};
use crate::varint::{Bytes, Put};

/// Both tables have two columns of their own before the record's.
const FIRST: usize = 2;
const FLAGS: usize = FIRST + 3;
const COUNTS: usize = FIRST + 14;
/// Where the further columns of either table begin.
const REST: usize = FIRST + 18;

// `flags` is the protocol's number above these bits. Directions and outcomes are stored as their
// places in the two lists, so neither may be reordered.
const FINAL: i64 = 1;
const UNRESOLVED: i64 = 1 << 1;
const TUNNEL: i64 = 1 << 2;
const DIRECTION_SHIFT: u32 = 3;
const OUTCOME_SHIFT: u32 = 5;
const PROTO_SHIFT: u32 = 8;
const DIRECTIONS: [Direction; 4] = [Direction::Out, Direction::In, Direction::Forward, Direction::Unknown];
const OUTCOMES: [Outcome; 3] = [Outcome::Established, Outcome::Refused, Outcome::NoReply];

// An endpoint is its address's number above these bits and the port.
const HAS_PORT: i64 = 1 << 16;
const ADDRESS_SHIFT: u32 = 17;

/// A sealed row: a connection's record, and its counts in one bucket.
#[derive(Clone, Debug)]
pub(crate) struct Row {
    /// Store-wide.
    pub(crate) seq: i64,
    /// In a final row, with the counts of its whole life.
    pub(crate) record: Record,
    pub(crate) last_seen: Timestamp,
    pub(crate) in_bucket: Counts,
    pub(crate) is_final: bool,
    /// The connection's in a final row, and otherwise just `last_seen`.
    pub(crate) span: Span,
}

impl Row {
    /// Makes a final row one that others follow.
    pub(crate) fn reopen(&mut self) {
        (self.is_final, self.span) = (false, Span::at(self.last_seen));
        self.record.counts = self.record.counts.and(Some(self.in_bucket));
    }

    pub(crate) fn counts_in(&self, window: Window) -> Counts {
        if Span::at(self.last_seen).touches(window) { self.in_bucket } else { Counts::default() }
    }
}

/// What some counts of a connection add to a total, and how many connections they add.
pub(crate) fn counted_once(record: &Record, counts: Counts, is_whole: bool) -> (Counts, u64) {
    let connections = u64::from(is_whole && record.counts_as_connection());
    if record.counts == Some(counts) {
        return (record.counted_once(), connections);
    }
    (Record { counts: Some(counts), ..record.clone() }.counted_once(), connections)
}

/// SQL conditions, one of which holds for each row that has `end`.
pub(crate) fn tests_for(db: &Db, end: Endpoint) -> Result<Vec<String>> {
    let mut tests = Vec::new();
    for address in names::numbers_of(db, end.ip)? {
        let columns = ["local", "remote", "outside", "backend", "origin"];
        tests.extend(columns.map(|column| match end.port {
            Some(port) => format!("{column} = {}", (address << ADDRESS_SHIFT) | HAS_PORT | i64::from(port)),
            None => format!("{column} >> {ADDRESS_SHIFT} = {address}"),
        }));
    }
    Ok(tests)
}

/// A record's protocol, direction, outcome and marks, and whether its row is final.
pub(crate) fn flags(record: &Record, is_final: bool) -> i64 {
    (i64::from(record.proto.number()) << PROTO_SHIFT)
        | (place(&OUTCOMES, record.outcome) << OUTCOME_SHIFT)
        | (place(&DIRECTIONS, record.direction) << DIRECTION_SHIFT)
        | (i64::from(record.tunnel) * TUNNEL)
        | (i64::from(record.unresolved) * UNRESOLVED)
        | (i64::from(is_final) * FINAL)
}

/// What [`flags`] holds.
pub(crate) struct Flags {
    pub(crate) proto: Proto,
    pub(crate) direction: Direction,
    pub(crate) outcome: Outcome,
    pub(crate) unresolved: bool,
    pub(crate) tunnel: bool,
    pub(crate) is_final: bool,
}

impl Flags {
    pub(crate) fn new(flags: i64) -> Result<Self> {
        Ok(Self {
            proto: Proto::from_number((flags >> PROTO_SHIFT) as u8),
            direction: DIRECTIONS[(flags >> DIRECTION_SHIFT) as usize & 3],
            outcome: *OUTCOMES
                .get((flags >> OUTCOME_SHIFT) as usize & 7)
                .ok_or_else(|| malformed("outcome"))?,
            unresolved: flags & UNRESOLVED != 0,
            tunnel: flags & TUNNEL != 0,
            is_final: flags & FINAL != 0,
        })
    }
}

/// What differs between the rows of one connection.
#[derive(Clone, Copy)]
struct Part {
    last_seen: Timestamp,
    counts: Option<Counts>,
    is_final: bool,
}

pub(crate) struct Encoder<'a> {
    pub(crate) db: &'a Db,
    pub(crate) names: &'a mut Interner,
    pub(crate) began: Timestamp,
}

impl Encoder<'_> {
    /// Binds the record's columns of an insert.
    fn bind(&mut self, insert: &mut Statement, record: &Record, part: Part) -> Result<()> {
        let counts = part.counts.map(count_words);
        let columns: [Option<i64>; REST - FIRST] = [
            Some(record.start.millis() - self.began.millis()),
            Some(part.last_seen.millis() - record.start.millis()),
            record.end.map(|end| end.millis() - part.last_seen.millis()),
            Some(flags(record, part.is_final)),
            Some(self.names.text(self.db, &record.node)?),
            Some(self.names.party(self.db, &record.owner)?),
            record.owner.pid.map(i64::from),
            Some(self.names.party(self.db, &record.peer)?),
            record.peer.pid.map(i64::from),
            self.endpoint(Some(record.local))?,
            self.endpoint(Some(record.remote))?,
            self.endpoint(record.outside)?,
            self.endpoint(record.backend)?,
            self.endpoint(record.origin)?,
            counts.map(|words| words[0]),
            counts.map(|words| words[1]),
            counts.map(|words| words[2]),
            counts.map(|words| words[3]),
        ];
        (FIRST + 1..).zip(columns).try_for_each(|(index, value)| insert.raw_bind_parameter(index, value))
    }

    /// Binds a row of `sealed`, but for its number and its id.
    pub(crate) fn bind_sealed(
        &mut self,
        insert: &mut Statement,
        connection: &Connection,
        tally: &Tally,
        is_final: bool,
    ) -> Result<()> {
        let Connection { record, span, .. } = connection;
        let counts = record.counts.and(Some(tally.counts));
        self.bind(insert, record, Part { last_seen: tally.last_seen, counts, is_final })?;
        let says_more = is_final && (counts != record.counts || *span != Span::of(record));
        let whole = says_more.then(|| {
            let mut whole = Vec::new();
            whole.counts(record.counts.unwrap_or_default());
            whole.time(span.earliest, record.start);
            whole.time(span.latest, tally.last_seen);
            whole
        });
        insert.raw_bind_parameter(REST + 1, whole)
    }

    /// Binds a whole row of `live`.
    pub(crate) fn bind_live(&mut self, insert: &mut Statement, connection: &Connection) -> Result<()> {
        let Connection { record, last_seen, anchor, span, unsealed } = connection;
        insert.raw_bind_parameter(1, record.id.0.cast_signed())?;
        insert.raw_bind_parameter(2, anchor.map(u64::cast_signed))?;
        self.bind(insert, record, Part { last_seen: *last_seen, counts: record.counts, is_final: false })?;
        insert.raw_bind_parameter(REST + 1, span.earliest.millis() - record.start.millis())?;
        insert.raw_bind_parameter(REST + 2, span.latest.millis() - last_seen.millis())?;
        let mut packed = Vec::with_capacity(unsealed.len() * TALLY_BYTES);
        for tally in unsealed {
            let times = [tally.last_seen.millis(), tally.first_written.millis()];
            for word in times.into_iter().chain(count_words(tally.counts)) {
                packed.extend_from_slice(&word.to_le_bytes());
            }
        }
        insert.raw_bind_parameter(REST + 3, packed)
    }

    fn endpoint(&mut self, endpoint: Option<Endpoint>) -> Result<Option<i64>> {
        let Some(Endpoint { ip, port }) = endpoint else { return Ok(None) };
        let port = port.map_or(0, |port| HAS_PORT | i64::from(port));
        Ok(Some((self.names.address(self.db, ip)? << ADDRESS_SHIFT) | port))
    }
}

/// Two times and four counts.
const TALLY_BYTES: usize = 6 * 8;

pub(crate) struct Decoder<'a> {
    pub(crate) db: &'a Db,
    pub(crate) names: &'a mut Lookup,
    pub(crate) began: Timestamp,
}

impl Decoder<'_> {
    pub(crate) fn sealed(&mut self, row: &Columns, seq: i64, id: i64) -> Result<Row> {
        let (mut record, Part { last_seen, counts, is_final }) = self.record(row, id)?;
        let mut span = if is_final { Span::of(&record) } else { Span::at(last_seen) };
        if let Some(mut whole) = row.get::<_, Option<Vec<u8>>>(REST)?.map(Bytes::new) {
            record.counts = counts.and(Some(whole.counts()?));
            span = Span { earliest: whole.time(record.start)?, latest: whole.time(last_seen)? };
        }
        Ok(Row { seq, record, last_seen, in_bucket: counts.unwrap_or_default(), is_final, span })
    }

    fn record(&mut self, row: &Columns, id: i64) -> Result<(Record, Part)> {
        let start = after(self.began, row.get(FIRST)?);
        let last_seen = after(start, row.get(FIRST + 1)?);
        let Flags { proto, direction, outcome, unresolved, tunnel, is_final } = Flags::new(row.get(FLAGS)?)?;
        let counts = match row.get(COUNTS)? {
            Some(tx) => Some(counts([tx, row.get(COUNTS + 1)?, row.get(COUNTS + 2)?, row.get(COUNTS + 3)?])),
            None => None,
        };
        let record = Record {
            // New in the model, and to be stored like the other texts, in compacted rows and rollups too.
            cluster: None,
            dns: None,
            id: FlowId(id.cast_unsigned()),
            start,
            end: row.get::<_, Option<i64>>(FIRST + 2)?.map(|millis| after(last_seen, millis)),
            proto,
            direction,
            outcome,
            node: self.names.text(self.db, row.get(FIRST + 4)?)?,
            owner: self.party(row, FIRST + 5)?,
            peer: self.party(row, FIRST + 7)?,
            local: self.endpoint(row, FIRST + 9)?.ok_or_else(|| malformed("local end"))?,
            remote: self.endpoint(row, FIRST + 10)?.ok_or_else(|| malformed("remote end"))?,
            outside: self.endpoint(row, FIRST + 11)?,
            backend: self.endpoint(row, FIRST + 12)?,
            origin: self.endpoint(row, FIRST + 13)?,
            counts,
            unresolved,
            tunnel,
        };
        Ok((record, Part { last_seen, counts, is_final }))
    }

    /// Decodes a whole row of `live`.
    pub(crate) fn live(&mut self, row: &Columns) -> Result<Connection> {
        let (record, Part { last_seen, .. }) = self.record(row, row.get(0)?)?;
        let packed: Vec<u8> = row.get(REST + 2)?;
        let tallies = packed.as_chunks::<TALLY_BYTES>().0.iter().map(|bytes| {
            let word = |index: usize| i64::from_le_bytes(bytes.as_chunks().0[index]);
            Tally {
                last_seen: Timestamp::from_millis(word(0)),
                first_written: Timestamp::from_millis(word(1)),
                counts: counts([2, 3, 4, 5].map(word)),
            }
        });
        Ok(Connection {
            anchor: row.get::<_, Option<i64>>(1)?.map(i64::cast_unsigned),
            span: Span {
                earliest: after(record.start, row.get(REST)?),
                latest: after(last_seen, row.get(REST + 1)?),
            },
            unsealed: tallies.collect(),
            record,
            last_seen,
        })
    }

    fn party(&mut self, row: &Columns, column: usize) -> Result<Party> {
        Ok(Party { pid: row.get(column + 1)?, ..self.names.party(self.db, row.get(column)?)? })
    }

    fn endpoint(&mut self, row: &Columns, column: usize) -> Result<Option<Endpoint>> {
        let Some(packed) = row.get::<_, Option<i64>>(column)? else { return Ok(None) };
        let ip = self.names.address(self.db, packed >> ADDRESS_SHIFT)?;
        Ok(Some(Endpoint { ip, port: (packed & HAS_PORT != 0).then_some(packed as u16) }))
    }
}

fn place<T: PartialEq>(list: &[T], value: T) -> i64 {
    list.iter().take_while(|each| **each != value).count() as i64
}

fn after(time: Timestamp, millis: i64) -> Timestamp {
    Timestamp::from_millis(time.millis().saturating_add(millis))
}

fn count_words(counts: Counts) -> [i64; 4] {
    [counts.tx_bytes, counts.rx_bytes, counts.tx_packets, counts.rx_packets].map(u64::cast_signed)
}

fn counts(words: [i64; 4]) -> Counts {
    let [tx_bytes, rx_bytes, tx_packets, rx_packets] = words.map(i64::cast_unsigned);
    Counts { tx_bytes, rx_bytes, tx_packets, rx_packets }
}
