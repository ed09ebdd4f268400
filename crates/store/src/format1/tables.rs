//! What a slice has in every form: its metadata, its names, and the bits of a row's `flags`.

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use podwire_model::{Counts, Direction, Gap, Outcome, Party, Proto, Record, Timestamp};
use rusqlite::{Connection as Db, Result, Row as Columns};

use crate::connection::Span;
use crate::error::Malformed;
use crate::holdings::Held;
use crate::metadata::{Ending, Form, Metadata};
use crate::row::Row;
use crate::varint::Input;

/// Past this, a cache starts afresh.
const MAX_NAMES: usize = 14_000;

const DIRECTIONS: [Direction; 4] = [Direction::Out, Direction::In, Direction::Forward, Direction::Unknown];
const OUTCOMES: [Outcome; 3] = [Outcome::Established, Outcome::Refused, Outcome::NoReply];

pub(super) fn time(row: &Columns, column: usize) -> Result<Timestamp> {
    row.get(column).map(Timestamp::from_millis)
}

pub(super) fn all<T>(db: &Db, select: &str, read: impl FnMut(&Columns) -> Result<T>) -> Result<Vec<T>> {
    db.prepare(select)?.query_map([], read)?.collect()
}

pub(super) fn metadata(db: &Db, number: u32) -> Result<Metadata> {
    let gaps = all(db, "SELECT * FROM gaps", |row| {
        Ok(Gap { from: time(row, 0)?, to: time(row, 1)?, reason: row.get(2)? })
    })?;
    let holdings = all(db, "SELECT address, inside, since, until FROM holdings", |row| {
        let ip = |text: String| text.parse().map_err(|_| Malformed("address of the node"));
        let (address, inside) = (ip(row.get(0)?)?, row.get::<_, Option<String>>(1)?.map(ip).transpose()?);
        let until = row.get::<_, Option<i64>>(3)?.map(Timestamp::from_millis);
        Ok(Held { address, inside, since: time(row, 2)?, until })
    })?;
    db.query_row("SELECT * FROM meta", [], |row| {
        let form = [Form::Live, Form::Packed, Form::Compacted].get(usize::from(row.get::<_, u8>(0)?));
        Ok(Metadata {
            form: *form.ok_or(Malformed("form"))?,
            covered: time(row, 2)?,
            clock_low: time(row, 3)?,
            clock_high: time(row, 4)?,
            age: row.get(6)?,
            commits: row.get(7)?,
            ended: Ending::Slice,
            span: Span { earliest: time(row, 9)?, latest: time(row, 11)? },
            counted_from: time(row, 10)?,
            gaps,
            holdings,
            ..Metadata::new(number, time(row, 1)?, row.get(5)?)
        })
    })
}

/// A row that has its names and its `flags`, and nothing else.
pub(super) fn row(flags: u64, node: Arc<str>, owner: Party, peer: Party) -> Result<Row> {
    let bit = |nth: u32| flags & (1 << nth) != 0;
    let record = Record {
        unresolved: bit(1),
        tunnel: bit(2),
        summary: false,
        direction: DIRECTIONS[(flags >> 3) as usize & 3],
        outcome: *OUTCOMES.get((flags >> 5) as usize & 3).ok_or(Malformed("outcome"))?,
        peer_unresolved: bit(7),
        proto: Proto::from_number((flags >> 8) as u8),
        outside_unknown: bit(16),
        backend_unknown: bit(17),
        ..Record::between(node, owner, peer)
    };
    let last_seen = Timestamp::MIN;
    Ok(Row { seq: 0, record, whole: None, last_seen, is_final: bit(0), span: Span::at(last_seen) })
}

pub(super) fn counts(input: &mut Input) -> Result<Counts> {
    Ok(counts_of([input.number()?, input.number()?, input.number()?, input.number()?]))
}

#[allow(clippy::needless_update, reason = "the format has these four, whatever a record gains")]
pub(super) fn counts_of([tx_bytes, rx_bytes, tx_packets, rx_packets]: [u64; 4]) -> Counts {
    Counts { tx_bytes, rx_bytes, tx_packets, rx_packets, ..Counts::default() }
}

/// Turns the numbers in rows back into values.
#[derive(Default)]
pub(super) struct Lookup {
    texts: HashMap<i64, Arc<str>>,
    hostnames: HashMap<i64, Arc<str>>,
    parties: HashMap<i64, Party>,
    addresses: HashMap<i64, IpAddr>,
}

impl Lookup {
    pub(super) fn text(&mut self, db: &Db, id: i64) -> Result<Arc<str>> {
        cached(&mut self.texts, db, "SELECT text FROM texts WHERE id = ?", id, |row| row.get(0))
    }

    pub(super) fn hostname(&mut self, db: &Db, id: i64) -> Result<Arc<str>> {
        cached(&mut self.hostnames, db, "SELECT name FROM hostnames WHERE id = ?", id, |row| row.get(0))
    }

    pub(super) fn address(&mut self, db: &Db, id: i64) -> Result<IpAddr> {
        cached(&mut self.addresses, db, "SELECT octets FROM addresses WHERE id = ?", id, |row| {
            row.get::<_, [u8; 4]>(0)
                .map(IpAddr::from)
                .or_else(|_| row.get::<_, [u8; 16]>(0).map(IpAddr::from))
        })
    }

    pub(super) fn party(&mut self, db: &Db, id: i64) -> Result<Party> {
        let select = "SELECT (SELECT text FROM texts WHERE id = identity), (SELECT text FROM texts WHERE id = process),
                             (SELECT text FROM texts WHERE id = node), watched FROM parties WHERE id = ?";
        cached(&mut self.parties, db, select, id, |row| {
            let identity =
                serde_json::from_str(&row.get::<_, String>(0)?).map_err(|_| Malformed("identity"))?;
            Ok(Party {
                process: row.get(1)?,
                node: row.get(2)?,
                watched: row.get(3)?,
                ..Party::new(identity)
            })
        })
    }
}

fn cached<T: Clone>(
    cache: &mut HashMap<i64, T>,
    db: &Db,
    select: &str,
    id: i64,
    read: impl FnOnce(&Columns) -> Result<T>,
) -> Result<T> {
    if let Some(known) = cache.get(&id) {
        return Ok(known.clone());
    }
    if cache.len() >= MAX_NAMES {
        cache.clear();
    }
    let value = db.prepare_cached(select)?.query_row([id], read)?;
    Ok(cache.entry(id).or_insert(value).clone())
}
