//! A packed slice, whose blocks become row groups.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use podwire_model::{FlowId, Record};
use rusqlite::{Connection as Db, Result};

use super::blocks::{self, checked};
use super::tables::{self, Lookup, time};
use crate::connection::Span;
use crate::error::{Context, Error, Malformed};
use crate::evicted::{Bloom, Cell, Detail, Rollup, Summary};
use crate::metadata::store_wide;
use crate::row_group::{Bounds, Builder, GroupRef, Source};
use crate::slice::Slice;

const DETAILS: [Detail; 4] = [Detail::Owners, Detail::Parties, Detail::Ports, Detail::Addresses];
const ROWS_IN_A_BLOCK: u32 = 1024;

struct Packed {
    path: PathBuf,
    open: Mutex<(Db, Lookup)>,
}

pub(super) fn slice(db: Db, path: &Path, number: u32) -> Result<Slice> {
    let mut metadata = tables::metadata(&db, number)?;
    let select = "SELECT tenant, min(since), max(until) FROM missing WHERE tenant NOT NULL GROUP BY tenant";
    metadata.evictions = tables::all(&db, select, |row| Ok((row.get(0)?, span(row)?)))?.into_iter().collect();
    let blocks = tables::all(&db, "SELECT rowid, earliest, latest FROM blocks", |row| {
        Ok((row.get::<_, u32>(0)?, span(row)?))
    })?;

    let source: Arc<dyn Source> =
        Arc::new(Packed { path: path.to_owned(), open: Mutex::new((db, Lookup::default())) });
    let (first_seq, last_seq) = (store_wide(number, 1), store_wide(number, u32::MAX.into()));
    let group = |(id, span): (u32, Span)| {
        let bounds = Bounds { rows: ROWS_IN_A_BLOCK, first_seq, last_seq, span };
        GroupRef { slice: number, source: source.clone(), index: id as usize, bounds }
    };
    Ok(Slice {
        number,
        metadata: metadata.into(),
        sealed: blocks.into_iter().map(group).collect(),
        open: Vec::new(),
        source,
    })
}

impl Packed {
    fn read<T>(&self, read: impl FnOnce(&Db, &mut Lookup) -> Result<T>) -> Result<T, Error> {
        let (db, names) = &mut *self.open.lock();
        read(db, names).during("read", &self.path)
    }
}

impl Source for Packed {
    fn path(&self) -> &Path {
        &self.path
    }

    fn chunks(&self, group: usize) -> Result<Option<Builder>, Error> {
        let mut builder = Builder::new();
        self.read(|db, names| {
            blocks::each_row(&block(db, group)?, db, names, |row, _| {
                builder.push(row);
                ControlFlow::Continue(())
            })
        })?;
        Ok(Some(builder))
    }

    fn first_seq(&self, group: usize) -> Option<i64> {
        let mut first = None;
        let read = self.read(|db, names| {
            blocks::each_row(&block(db, group)?, db, names, |row, _| {
                first = Some(row.seq);
                ControlFlow::Break(())
            })
        });
        read.ok().and(first)
    }

    fn summaries(&self) -> Result<Vec<Summary>, Error> {
        let bloom = |bytes: Vec<u8>| Ok::<_, Malformed>(Bloom(checked(&bytes)?.to_vec()));
        self.read(|db, _| {
            tables::all(db, "SELECT * FROM missing", |row| {
                let (addresses, ports) =
                    (bloom(row.get(3)?)?, row.get::<_, Option<Vec<u8>>>(4)?.map(bloom).transpose()?);
                Ok(Summary { tenant: row.get(0)?, span: span(row)?, addresses, ports })
            })
        })
    }

    /// The finest of each evicted tenant. A cell was a row whose id was its number of connections.
    fn rollups(&self) -> Result<Vec<Rollup>, Error> {
        let select = "SELECT tenant, max(detail), lowest_port, data FROM rollups
                      WHERE tenant IN (SELECT tenant FROM missing) GROUP BY tenant";
        self.read(|db, names| {
            tables::all(db, select, |row| {
                let mut cells = Vec::new();
                blocks::each_row(&row.get::<_, Vec<u8>>(3)?, db, names, |cell, counts| {
                    let like = Record { id: FlowId(0), ..cell.record.clone() };
                    cells.push(Cell { like, counts, connections: cell.record.id.0 });
                    ControlFlow::Continue(())
                })?;
                let detail = DETAILS.get(usize::from(row.get::<_, u8>(1)?)).ok_or(Malformed("rollup"))?;
                Ok(Rollup::new(row.get(0)?, *detail, row.get(2)?, cells))
            })
        })
    }
}

fn block(db: &Db, id: usize) -> Result<Vec<u8>> {
    db.prepare_cached("SELECT data FROM blocks WHERE rowid = ?")?.query_row([id as i64], |row| row.get(0))
}

/// From the second and the third column.
fn span(row: &rusqlite::Row) -> Result<Span> {
    Ok(Span { earliest: time(row, 1)?, latest: time(row, 2)? })
}
