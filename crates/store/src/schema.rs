//! The tables of a slice, and the row that describes it.

use podwire_model::Timestamp;
use rusqlite::{Connection as Db, params};

/// The version of the folder and of each slice.
pub(crate) const FORMAT: u32 = 1;

/// The columns that `sealed` and `live` share, in order. `row.rs` gives their meaning.
macro_rules! record_columns {
    () => {
        "start, seen, ended, flags, node, owner, owner_pid, peer, peer_pid, \
         local, remote, outside, backend, origin, tx_bytes, rx_bytes, tx_packets, rx_packets"
    };
}

pub(crate) const TABLES: &str = concat!(
    "CREATE TABLE meta (began, covered, clock_high, age_began, age, commits, id_base);
     INSERT INTO meta DEFAULT VALUES;
     CREATE TABLE sealed (seq INTEGER PRIMARY KEY, id, ",
    record_columns!(),
    ");
     CREATE TABLE live (id INTEGER PRIMARY KEY, anchor, ",
    record_columns!(),
    ", earliest, latest, unsealed);
     CREATE TABLE buckets (bucket INTEGER PRIMARY KEY, first_seq, last_seq);
     CREATE TABLE spans (earliest, seq, latest, PRIMARY KEY (earliest, seq)) WITHOUT ROWID;
     CREATE TABLE superseded (seq INTEGER PRIMARY KEY);
     CREATE TABLE gaps (since, until, reason);
     CREATE TABLE texts (id INTEGER PRIMARY KEY, text);
     CREATE TABLE parties (id INTEGER PRIMARY KEY, identity, process, node, watched);
     CREATE TABLE addresses (id INTEGER PRIMARY KEY, octets);"
);

/// The store-wide sequence number of a slice's row. Slice numbers are never used twice, so it
/// rises even where a slice is lost.
pub(crate) fn store_wide(slice: u32, seq: i64) -> i64 {
    (i64::from(slice) << 32) | seq
}

/// What a slice says about itself. Ages are milliseconds on the store's own clock, which steps of
/// the wall clock do not move.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Meta {
    /// When the slice was made. Its rows' times are differences from this.
    pub(crate) began: Timestamp,
    /// The time of its last commit.
    pub(crate) covered: Timestamp,
    /// The latest time of any of its commits.
    pub(crate) clock_high: Timestamp,
    pub(crate) age_began: i64,
    pub(crate) age: i64,
    pub(crate) commits: i64,
    /// Sealed rows' flow ids are differences from this. The first of them sets it.
    pub(crate) id_base: Option<i64>,
}

impl Meta {
    pub(crate) fn new(began: Timestamp, age: i64) -> Self {
        Self { began, covered: began, clock_high: began, age_began: age, age, commits: 0, id_base: None }
    }

    pub(crate) fn load(db: &Db) -> rusqlite::Result<Self> {
        db.query_row("SELECT * FROM meta", [], |row| {
            Ok(Self {
                began: Timestamp::from_millis(row.get(0)?),
                covered: Timestamp::from_millis(row.get(1)?),
                clock_high: Timestamp::from_millis(row.get(2)?),
                age_began: row.get(3)?,
                age: row.get(4)?,
                commits: row.get(5)?,
                id_base: row.get(6)?,
            })
        })
    }

    pub(crate) fn save(&self, db: &Db) -> rusqlite::Result<()> {
        let mut update = db.prepare_cached(
            "UPDATE meta SET (began, covered, clock_high, age_began, age, commits, id_base) = (?,?,?,?,?,?,?)",
        )?;
        let [began, covered, high] = [self.began, self.covered, self.clock_high].map(Timestamp::millis);
        update.execute(params![
            began,
            covered,
            high,
            self.age_began,
            self.age,
            self.commits,
            self.id_base
        ])?;
        Ok(())
    }
}
