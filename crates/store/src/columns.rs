//! A record as columns, and back.
//!
//! SQLite stores a small integer in few bytes, so times are differences: `start` from the slice's
//! beginning, `seen` from `start`, and `ended` from `seen`.

use podwire_model::{Counts, Endpoint, FlowId, Party, Record, Timestamp};
use rusqlite::{Connection as Db, Result, Row as Columns, Statement};

use crate::connection::{Connection, Span, Tally};
use crate::error::malformed;
use crate::names::{self, Interner, Lookup};
use crate::row::{BACKEND_UNKNOWN, Flags, OUTSIDE_UNKNOWN, Row, flags};
use crate::varint::{Bytes, Put};

/// Both tables have two columns of their own before the record's.
const FIRST: usize = 2;
const FLAGS: usize = FIRST + 3;
const COUNTS: usize = FIRST + 14;
/// Where the further columns of either table begin.
const REST: usize = FIRST + 20;

// An endpoint is its address's number above these bits and the port.
const HAS_PORT: i64 = 1 << 16;
const ADDRESS_SHIFT: u32 = 17;

/// An SQL condition, as are the two below.
pub(crate) const HAS_BACKEND: &str = "backend NOT NULL";

pub(crate) fn outside_unknown() -> String {
    format!("flags & {OUTSIDE_UNKNOWN}")
}

pub(crate) fn backend_unknown() -> String {
    format!("flags & {BACKEND_UNKNOWN}")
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
        let numbers = self.names.numbers(self.db, record)?;
        let columns: [Option<i64>; REST - FIRST] = [
            Some(record.start.millis() - self.began.millis()),
            Some(part.last_seen.millis() - record.start.millis()),
            record.end.map(|end| end.millis() - part.last_seen.millis()),
            Some(flags(record, part.is_final)),
            Some(numbers.node),
            Some(numbers.owner),
            record.owner.pid.map(i64::from),
            Some(numbers.peer),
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
            numbers.cluster,
            record.dns.as_ref().map(|name| self.names.hostname(self.db, name)).transpose()?,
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
        let Flags {
            proto,
            direction,
            outcome,
            unresolved,
            peer_unresolved,
            outside_unknown,
            backend_unknown,
            tunnel,
            is_final,
        } = Flags::new(row.get(FLAGS)?)?;
        let counts = match row.get(COUNTS)? {
            Some(tx) => Some(counts([tx, row.get(COUNTS + 1)?, row.get(COUNTS + 2)?, row.get(COUNTS + 3)?])),
            None => None,
        };
        let record = Record {
            id: FlowId(id.cast_unsigned()),
            start,
            end: row.get::<_, Option<i64>>(FIRST + 2)?.map(|millis| after(last_seen, millis)),
            proto,
            direction,
            outcome,
            cluster: row
                .get::<_, Option<i64>>(FIRST + 18)?
                .map(|id| self.names.text(self.db, id))
                .transpose()?,
            dns: row
                .get::<_, Option<i64>>(FIRST + 19)?
                .map(|id| self.names.hostname(self.db, id))
                .transpose()?,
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
            peer_unresolved,
            outside_unknown,
            backend_unknown,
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
