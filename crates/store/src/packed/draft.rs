//! A packed slice in the making. It is built in memory, so its size is known before the disk is touched.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use podwire_model::Timestamp;
use rusqlite::types::{Value, ValueRef};
use rusqlite::{Connection as Db, Result, params_from_iter};

use super::block::BlockWriter;
use super::rollup::{Detail, RollupBuilder};
use super::sieve::Sieve;
use super::{TABLES, class, tenant};
use crate::connection::Span;
use crate::names::Interner;
use crate::row::Row;
use crate::schema::{COMMON_TABLES, FORMAT, Form, Meta};

/// Small, since every table takes a page, and an evicted slice has little else.
const PAGE_BYTES: u64 = 1024;
/// A query reads whole blocks, and each block spells its shapes out again.
const ROWS_IN_A_BLOCK: usize = 1024;
/// Host names that are stored once outlive eviction, so only a few that are much used may be.
const MAX_SHARED_HOSTNAMES: usize = 4096;
const USES_OF_A_SHARED_HOSTNAME: usize = 8;

pub(crate) struct Draft {
    db: Db,
    names: Interner,
    /// The places in `tenants`, by the numbers of their owners and by name.
    by_owner: HashMap<i64, usize>,
    by_name: HashMap<String, usize>,
    tenants: Vec<Tenant>,
    makes_rollups: bool,
}

struct Tenant {
    name: String,
    blocks: BTreeMap<u8, OpenBlock>,
    rollup: RollupBuilder,
}

struct OpenBlock {
    writer: BlockWriter,
    rows: usize,
    span: Span,
}

impl Draft {
    /// Has all of `source` but its rows. A slice's rollups are made once, when it is first packed.
    pub(crate) fn without_rows(source: &Db, form: Form) -> Result<Self> {
        let (db, meta) = (Db::open_in_memory()?, Meta::load(source)?);
        db.execute_batch(&format!(
            "PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
             PRAGMA temp_store = MEMORY; PRAGMA user_version = {FORMAT}; {COMMON_TABLES} {TABLES}"
        ))?;
        Meta { form, ..meta }.save(&db)?;
        let makes_rollups = meta.form == Form::Rows;
        let packed = if makes_rollups { &[][..] } else { &["rollups", "missing"] };
        for table in ["gaps", "holdings", "texts", "parties"].iter().chain(packed) {
            copy(source, &db, table)?;
        }
        let names = Interner::load_names(&db)?;
        Ok(Self {
            db,
            names,
            by_owner: HashMap::new(),
            by_name: HashMap::new(),
            tenants: Vec::new(),
            makes_rollups,
        })
    }

    /// A copy of a compacted slice.
    pub(crate) fn copy_of(source: &Db) -> Result<Self> {
        let draft = Self::without_rows(source, Form::Compacted)?;
        copy(source, &draft.db, "blocks")?;
        Ok(draft)
    }

    /// Stores the most used host names once. Blocks spell the others out.
    pub(crate) fn share_hostnames(&mut self, uses: HashMap<Arc<str>, usize>) -> Result<()> {
        let mut uses: Vec<_> =
            uses.into_iter().filter(|(_, uses)| *uses >= USES_OF_A_SHARED_HOSTNAME).collect();
        uses.sort_unstable_by_key(|(name, uses)| (Reverse(*uses), name.clone()));
        uses.iter()
            .take(MAX_SHARED_HOSTNAMES)
            .try_for_each(|(name, _)| self.names.text(&self.db, name).map(drop))
    }

    /// Takes rows in the order in which they were sealed.
    pub(crate) fn push(&mut self, row: &Row) -> Result<()> {
        let numbers = self.names.numbers(&self.db, &row.record)?;
        let place = *self.by_owner.entry(numbers.owner).or_insert_with(|| {
            *self.by_name.entry(tenant(&row.record.owner.identity)).or_insert_with_key(|name| {
                self.tenants.push(Tenant {
                    name: name.clone(),
                    blocks: BTreeMap::new(),
                    rollup: RollupBuilder::new(),
                });
                self.tenants.len() - 1
            })
        });
        let Tenant { name, blocks, rollup } = &mut self.tenants[place];
        if self.makes_rollups {
            rollup.add(row, &self.db, &mut self.names)?;
        }
        let block = blocks.entry(class(row)).or_insert_with(OpenBlock::new);
        block.writer.push(row, numbers, &self.names);
        (block.rows, block.span) = (block.rows + 1, block.span.joined(row.span));
        if block.rows == ROWS_IN_A_BLOCK {
            mem::replace(block, OpenBlock::new()).store(&self.db, name, class(row))?;
        }
        Ok(())
    }

    /// Notes rows that this slice does not have: a tenant's, or those that the next one took over.
    pub(crate) fn note_missing(&self, tenant: Option<&str>, span: Span, sieve: Sieve) -> Result<()> {
        let (addresses, ports) = sieve.into_columns();
        let row = (tenant, span.earliest.millis(), span.latest.millis(), addresses, ports);
        self.db.execute("INSERT INTO missing VALUES (?, ?, ?, ?, ?)", row).map(drop)
    }

    pub(crate) fn drop_rows(&self, tenant: &str) -> Result<()> {
        self.db.execute("DELETE FROM blocks WHERE tenant = ?", [tenant]).map(drop)
    }

    /// Keeps the least of a tenant's evicted rows: one small summary, and the two coarsest rollups.
    pub(crate) fn fade(&self, tenant: &str) -> Result<()> {
        let mut delete = self.db.prepare("DELETE FROM missing WHERE tenant = ? RETURNING *")?;
        let (mut rows, mut span, mut sieves) = (delete.query([tenant])?, Span::EMPTY, Vec::new());
        while let Some(row) = rows.next()? {
            span = [row.get(1)?, row.get(2)?].map(Timestamp::from_millis).into_iter().fold(span, Span::with);
            sieves.push(Sieve::stored(row.get(3)?, row.get(4)?)?);
        }
        self.db.execute(
            "DELETE FROM rollups WHERE tenant = ? AND detail > ?",
            (tenant, Detail::Parties as u8),
        )?;
        self.note_missing(Some(tenant), span, Sieve::faded(&sieves))
    }

    /// Returns the size that the file will have, at most.
    pub(crate) fn finish(&mut self) -> Result<u64> {
        for Tenant { name, blocks, rollup } in mem::take(&mut self.tenants) {
            let mut begun = blocks.into_iter().filter(|(_, block)| block.rows > 0);
            begun.try_for_each(|(class, block)| block.store(&self.db, &name, class))?;
            if self.makes_rollups {
                rollup.store(&name, &self.db, &mut self.names)?;
            }
        }
        self.db
            .query_row("PRAGMA page_count", [], |row| row.get(0))
            .map(|pages: u32| u64::from(pages) * PAGE_BYTES)
    }

    /// `path` is an empty file, and absolute, since SQLite takes some other names for URIs.
    pub(crate) fn write_to(&self, path: &Path) -> Result<()> {
        let name = ValueRef::Text(path.as_os_str().as_bytes());
        self.db.execute("VACUUM INTO ?", [name]).map(drop)
    }
}

impl OpenBlock {
    fn new() -> Self {
        Self { writer: BlockWriter::default(), rows: 0, span: Span::EMPTY }
    }

    fn store(self, db: &Db, tenant: &str, class: u8) -> Result<()> {
        let row =
            (tenant, class, self.span.earliest.millis(), self.span.latest.millis(), self.writer.finish());
        db.prepare_cached("INSERT INTO blocks VALUES (?, ?, ?, ?, ?)")?.execute(row).map(drop)
    }
}

fn copy(from: &Db, to: &Db, table: &str) -> Result<()> {
    let mut select = from.prepare(&format!("SELECT * FROM {table} ORDER BY rowid"))?;
    let columns = select.column_count();
    let mut insert = to.prepare(&format!("INSERT INTO {table} VALUES ({})", vec!["?"; columns].join(",")))?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        let values = (0..columns).map(|column| row.get(column)).collect::<Result<Vec<Value>>>()?;
        insert.execute(params_from_iter(values))?;
    }
    Ok(())
}
