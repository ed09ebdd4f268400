//! The tables of a slice, and the row that describes it.

use podwire_model::Timestamp;
use rusqlite::{Connection as Db, params};

use crate::connection::Span;
use crate::error::malformed;

/// The version of the folder and of each slice.
pub(crate) const FORMAT: u32 = 1;

/// The columns that `sealed` and `live` share, in order. `columns.rs` gives their meaning.
macro_rules! record_columns {
    () => {
        "start, seen, ended, flags, node, owner, owner_pid, peer, peer_pid, \
         local, remote, outside, backend, origin, tx_bytes, rx_bytes, tx_packets, rx_packets, cluster, dns"
    };
}

/// What a slice has in every form.
pub(crate) const COMMON_TABLES: &str = "
    CREATE TABLE meta (form, began, covered, clock_low, clock_high, age_began, age, commits, id_base,
                       earliest, counted_from, latest);
    INSERT INTO meta DEFAULT VALUES;
    CREATE TABLE gaps (since, until, reason);
    CREATE TABLE holdings (address, inside, since, until);
    CREATE TABLE texts (id INTEGER PRIMARY KEY, text);
    CREATE TABLE parties (id INTEGER PRIMARY KEY, identity, process, node, watched);";

pub(crate) const ROW_TABLES: &str = concat!(
    "CREATE TABLE sealed (seq INTEGER PRIMARY KEY, id, ",
    record_columns!(),
    ", whole);
     CREATE TABLE live (id INTEGER PRIMARY KEY, anchor, ",
    record_columns!(),
    ", earliest, latest, unsealed);
     CREATE TABLE buckets (bucket INTEGER PRIMARY KEY, first_seq, last_seq);
     CREATE TABLE spans (earliest, seq, latest, PRIMARY KEY (earliest, seq)) WITHOUT ROWID;
     CREATE TABLE superseded (seq INTEGER PRIMARY KEY);
     CREATE TABLE addresses (id INTEGER PRIMARY KEY, octets);
     CREATE TABLE hostnames (id INTEGER PRIMARY KEY, name);"
);

/// The stages of a slice's life. Their numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// As the writer left it.
    Rows = 0,
    /// The same rows in blocks, with rollups.
    Packed = 1,
    /// One row for each connection and hour.
    Compacted = 2,
}

/// The store-wide sequence number of a slice's row. Slice numbers are never used twice, so it
/// rises even where a slice is lost.
pub(crate) fn store_wide(slice: u32, seq: i64) -> i64 {
    (i64::from(slice) << 32) | seq
}

/// What a slice says about itself. Ages are milliseconds on the store's own clock, which steps of
/// the wall clock do not move.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Meta {
    pub(crate) form: Form,
    /// When the slice was made. Its rows' times are differences from this.
    pub(crate) began: Timestamp,
    /// The time of its last commit.
    pub(crate) covered: Timestamp,
    /// The earliest and the latest time of any of its commits.
    pub(crate) clock_low: Timestamp,
    pub(crate) clock_high: Timestamp,
    pub(crate) age_began: i64,
    pub(crate) age: i64,
    pub(crate) commits: i64,
    /// Sealed rows' flow ids are differences from this. The first of them sets it.
    pub(crate) id_base: Option<i64>,
    /// Holds the spans of all its sealed rows.
    pub(crate) span: Span,
    /// None of them has counts, or ends, before this.
    pub(crate) counted_from: Timestamp,
}

impl Meta {
    pub(crate) fn new(began: Timestamp, age: i64) -> Self {
        Self {
            form: Form::Rows,
            began,
            covered: began,
            clock_low: began,
            clock_high: began,
            age_began: age,
            age,
            commits: 0,
            id_base: None,
            span: Span::EMPTY,
            counted_from: Timestamp::MAX,
        }
    }

    /// Whether it may have counts on both sides of `edge`.
    pub(crate) fn is_cut_at(&self, edge: Timestamp) -> bool {
        self.counted_from < edge && edge <= self.span.latest
    }

    pub(crate) fn load(db: &Db) -> rusqlite::Result<Self> {
        db.query_row("SELECT * FROM meta", [], |row| {
            let time = |column: usize| row.get(column).map(Timestamp::from_millis);
            let form = [Form::Rows, Form::Packed, Form::Compacted].get(usize::from(row.get::<_, u8>(0)?));
            Ok(Self {
                form: *form.ok_or_else(|| malformed("form"))?,
                began: time(1)?,
                covered: time(2)?,
                clock_low: time(3)?,
                clock_high: time(4)?,
                age_began: row.get(5)?,
                age: row.get(6)?,
                commits: row.get(7)?,
                id_base: row.get(8)?,
                span: Span { earliest: time(9)?, latest: time(11)? },
                counted_from: time(10)?,
            })
        })
    }

    pub(crate) fn save(&self, db: &Db) -> rusqlite::Result<()> {
        let mut update = db.prepare_cached(
            "UPDATE meta SET (form, began, covered, clock_low, clock_high, age_began, age, commits, id_base,
                              earliest, counted_from, latest) = (?,?,?,?,?,?,?,?,?,?,?,?)",
        )?;
        update.execute(params![
            self.form as u8,
            self.began.millis(),
            self.covered.millis(),
            self.clock_low.millis(),
            self.clock_high.millis(),
            self.age_began,
            self.age,
            self.commits,
            self.id_base,
            self.span.earliest.millis(),
            self.counted_from.millis(),
            self.span.latest.millis(),
        ])?;
        Ok(())
    }
}
