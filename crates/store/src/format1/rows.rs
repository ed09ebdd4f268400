//! A slice of rows, as a log.
//!
//! Its times are differences: `start` from the slice's beginning, `seen` from `start`, and `ended` from `seen`.

use std::fs;

use podwire_model::{Counts, Endpoint, FlowId, Party, Timestamp};
use rusqlite::{Connection as Db, Result, Row as Columns};

use super::tables::{self, Lookup};
use crate::connection::{Connection, Span, Tally};
use crate::coverage;
use crate::error::Malformed;
use crate::folder::Folder;
use crate::log::Encoder;
use crate::metadata::{Corrections, Ending, Notes};
use crate::row::Row;
use crate::varint::Input;

/// `sealed` and `live` have two columns of their own before the record's.
const FIRST: usize = 2;
const COUNTS: usize = FIRST + 14;
/// Where the further columns of either table begin.
const REST: usize = FIRST + 20;

// An endpoint is its address's number above these bits and the port.
const HAS_PORT: i64 = 1 << 16;
const ADDRESS_SHIFT: u32 = 17;

/// Two times and four counts.
const TALLY_BYTES: usize = 6 * 8;
const ROWS_IN_A_COMMIT: i64 = 1024;

pub(super) fn log(db: &Db, folder: &Folder, number: u32) -> Result<Vec<u8>> {
    let mut metadata = tables::metadata(db, number)?;
    // An idle agent noted how far it had got in `covered`, as `SLICE COMMITS MILLISECONDS STATE`.
    let line = fs::read_to_string(folder.0.join(coverage::FILE)).unwrap_or_default();
    let noted =
        line.strip_prefix(&format!("{number} {} ", metadata.commits)).and_then(|it| it.split_once(' '));
    let now =
        noted.and_then(|(until, _)| until.parse().ok()).map_or(metadata.covered, Timestamp::from_millis);
    let ends =
        if noted.is_some_and(|(_, state)| state.trim() == "Closed") { Ending::Run } else { Ending::Slice };

    let mut decoder = Decoder { db, names: Lookup::default(), began: metadata.began };
    let open = tables::all(db, "SELECT * FROM live", |row| decoder.live(row))?;
    let (mut encoder, mut bytes) = Encoder::begin(&mut metadata, &[], &Vec::from_iter(&open));

    // That format did not note which connections were renamed, so all that have several rows may have been.
    let superseded = tables::all(db, "SELECT seq FROM superseded", |row| row.get(0))?.into_iter().collect();
    let mut corrections = Corrections { superseded, renamed: open.iter().map(|it| it.record.id).collect() };
    let id_base = db.query_row("SELECT ifnull(id_base, 0) FROM meta", [], |row| row.get::<_, i64>(0))?;
    let mut select = db.prepare("SELECT * FROM sealed ORDER BY seq")?;
    let (mut rows, mut seq) = (select.query([])?, 0);
    while let Some(columns) = rows.next()? {
        seq += 1;
        if columns.get::<_, i64>(0)? != seq {
            return Err(Malformed("sequence number").into());
        }
        let row = decoder.sealed(columns, id_base.wrapping_add(columns.get(1)?))?;
        if !row.is_final || row.whole.is_some() || corrections.superseded.contains(&(metadata.last_seq + seq))
        {
            corrections.renamed.insert(row.record.id);
        }
        encoder.seal(&row);
        if seq % ROWS_IN_A_COMMIT == 0 {
            bytes.extend(encoder.commit(now, metadata.age, Ending::Nothing, None).0);
            encoder.confirm();
        }
    }
    bytes.extend(encoder.commit(now, metadata.age, ends, Some(Notes { corrections, ..Notes::default() })).0);
    Ok(bytes)
}

struct Decoder<'a> {
    db: &'a Db,
    names: Lookup,
    began: Timestamp,
}

impl Decoder<'_> {
    fn sealed(&mut self, columns: &Columns, id: i64) -> Result<Row> {
        let mut row = self.row(columns, id)?;
        row.span = row.plain_span();
        if let Some(whole) = columns.get::<_, Option<Vec<u8>>>(REST)? {
            let mut whole = Input(&whole);
            row.whole =
                row.record.counts.and(Some(tables::counts(&mut whole)?)).filter(|it| *it != row.counts());
            row.span = Span { earliest: whole.time(row.record.start)?, latest: whole.time(row.last_seen)? };
        }
        Ok(row)
    }

    fn live(&mut self, columns: &Columns) -> Result<Connection> {
        let Row { record, last_seen, .. } = self.row(columns, columns.get(0)?)?;
        let packed: Vec<u8> = columns.get(REST + 2)?;
        let tallies = packed.as_chunks::<TALLY_BYTES>().0.iter().map(|bytes| {
            let word = |index: usize| i64::from_le_bytes(bytes.as_chunks().0[index]);
            let [last_seen, first_written] = [0, 1].map(word).map(Timestamp::from_millis);
            Tally { last_seen, first_written, counts: counts([2, 3, 4, 5].map(word)) }
        });
        Ok(Connection {
            anchor: columns.get::<_, Option<i64>>(1)?.map(i64::cast_unsigned),
            span: Span {
                earliest: after(record.start, columns.get(REST)?),
                latest: after(last_seen, columns.get(REST + 1)?),
            },
            unsealed: tallies.collect(),
            last_seen,
            ..Connection::resumed(record)
        })
    }

    fn row(&mut self, columns: &Columns, id: i64) -> Result<Row> {
        let optional = |column: usize| columns.get::<_, Option<i64>>(column);
        let (flags, node) =
            (columns.get::<_, i64>(FIRST + 3)?, self.names.text(self.db, columns.get(FIRST + 4)?)?);
        let (owner, peer) = (self.party(columns, FIRST + 5)?, self.party(columns, FIRST + 7)?);
        let mut row = tables::row(flags.cast_unsigned(), node, owner, peer)?;
        let record = &mut row.record;
        (record.id, record.start) = (FlowId(id.cast_unsigned()), after(self.began, columns.get(FIRST)?));
        row.last_seen = after(record.start, columns.get(FIRST + 1)?);
        record.end = optional(FIRST + 2)?.map(|millis| after(row.last_seen, millis));
        record.local = self.endpoint(columns, FIRST + 9)?.ok_or(Malformed("local end"))?;
        record.remote = self.endpoint(columns, FIRST + 10)?.ok_or(Malformed("remote end"))?;
        record.outside = self.endpoint(columns, FIRST + 11)?;
        record.backend = self.endpoint(columns, FIRST + 12)?;
        record.origin = self.endpoint(columns, FIRST + 13)?;
        if let Some(sent) = optional(COUNTS)? {
            record.counts = Some(counts([
                sent,
                columns.get(COUNTS + 1)?,
                columns.get(COUNTS + 2)?,
                columns.get(COUNTS + 3)?,
            ]));
        }
        record.cluster = optional(FIRST + 18)?.map(|id| self.names.text(self.db, id)).transpose()?;
        record.dns = optional(FIRST + 19)?.map(|id| self.names.hostname(self.db, id)).transpose()?;
        Ok(row)
    }

    fn party(&mut self, columns: &Columns, column: usize) -> Result<Party> {
        Ok(Party { pid: columns.get(column + 1)?, ..self.names.party(self.db, columns.get(column)?)? })
    }

    fn endpoint(&mut self, columns: &Columns, column: usize) -> Result<Option<Endpoint>> {
        let Some(packed) = columns.get::<_, Option<i64>>(column)? else { return Ok(None) };
        let ip = self.names.address(self.db, packed >> ADDRESS_SHIFT)?;
        Ok(Some(Endpoint { ip, port: (packed & HAS_PORT != 0).then_some(packed as u16) }))
    }
}

fn after(time: Timestamp, millis: i64) -> Timestamp {
    Timestamp::from_millis(time.millis().saturating_add(millis))
}

fn counts(words: [i64; 4]) -> Counts {
    tables::counts_of(words.map(i64::cast_unsigned))
}
