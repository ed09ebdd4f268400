//! Opens the slices of a copy. A file is touched only once a query needs its rows.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use podwire_model::Gap;

use super::{CopiedFile, Inventory};
use crate::chunk::Chunk;
use crate::error::{Context, Error, Malformed};
use crate::evicted::{Rollup, Summary};
use crate::gaps;
use crate::metadata::Metadata;
use crate::row::Stored;
use crate::row_group::{GroupRef, Source, Unreadable};
use crate::slice::Slice;
use crate::table::{Coded, ReadAt, RunSums, Table};

/// Where a copy's files are.
pub trait Files: Send + Sync {
    /// For errors.
    fn path(&self, file: &CopiedFile) -> PathBuf;

    /// Exactly those bytes, which lie within the file. May block.
    fn read(&self, file: &CopiedFile, range: Range<u64>) -> Result<Vec<u8>, Error>;
}

pub(crate) struct Copied {
    inventory: Inventory,
    metadata: Vec<(u32, Arc<Metadata>)>,
    files: Arc<dyn Files>,
}

impl Copied {
    pub(crate) fn new(inventory: Inventory, files: Arc<dyn Files>) -> Self {
        let metadata =
            inventory.slices.iter().map(|(number, entry)| (*number, entry.metadata.clone().into())).collect();
        Self { inventory, metadata, files }
    }

    pub(crate) fn numbers(&self) -> Vec<u32> {
        self.inventory.slices.keys().copied().collect()
    }

    pub(crate) fn metadata(&self, number: u32) -> Option<Arc<Metadata>> {
        Some(
            self.metadata[self.metadata.binary_search_by_key(&number, |(number, _)| *number).ok()?].1.clone(),
        )
    }

    /// What comes after the copy's end.
    pub(crate) fn last_gap(&self) -> Gap {
        let Inventory { until, is_closed, .. } = self.inventory;
        gaps::between(
            until,
            podwire_model::Timestamp::MAX,
            if is_closed { gaps::STOPPED } else { gaps::NOT_COPIED },
        )
    }

    pub(crate) fn open(&self, number: u32) -> Option<Slice> {
        let (entry, metadata) = (self.inventory.slices.get(&number)?, self.metadata(number)?);
        let groups = |file: &CopiedFile| {
            let remote = Remote { file: file.clone(), files: self.files.clone() };
            let source: Arc<dyn Source> =
                Arc::new(Unopened { path: self.files.path(file), remote, table: OnceLock::new() });
            let group = |(index, bounds): (usize, &_)| GroupRef {
                slice: number,
                source: source.clone(),
                index,
                bounds: *bounds,
            };
            (Vec::from_iter(file.groups.iter().enumerate().map(group)), source)
        };
        let (sealed, sources): (Vec<_>, Vec<_>) = entry.sealed.iter().map(groups).unzip();
        let source =
            sources.into_iter().next().unwrap_or_else(|| Arc::new(Unreadable(PathBuf::new(), String::new())));
        Some(Slice {
            number,
            metadata,
            sealed: sealed.concat(),
            open: entry.open.iter().flat_map(|file| groups(file).0).collect(),
            source,
        })
    }
}

#[derive(Clone)]
struct Remote {
    file: CopiedFile,
    files: Arc<dyn Files>,
}

impl ReadAt for Remote {
    fn read_at(&self, _: &Path, range: Range<u64>) -> Result<Vec<u8>, Error> {
        self.files.read(&self.file, range)
    }
}

struct Unopened {
    path: PathBuf,
    remote: Remote,
    table: OnceLock<Arc<Table>>,
}

impl Unopened {
    fn table(&self) -> Result<&Table, Error> {
        if let Some(table) = self.table.get() {
            return Ok(table);
        }
        let file = &self.remote.file;
        let table = Table::of(&self.path, Box::new(self.remote.clone()), file.size)?;
        if !table.groups(0).map(|group| group.bounds.rows).eq(file.groups.iter().map(|bounds| bounds.rows)) {
            return Err(Malformed("row groups")).during("read", &self.path);
        }
        Ok(self.table.get_or_init(|| table))
    }
}

impl Source for Unopened {
    fn path(&self) -> &Path {
        &self.path
    }

    fn chunk(&self, group: usize, column: Stored) -> Result<Option<Chunk>, Error> {
        self.table()?.chunk(group, column)
    }

    fn coded(&self, group: usize, column: Stored) -> Result<Option<Coded>, Error> {
        self.table()?.coded(group, column)
    }

    fn run_sums(&self, group: usize) -> RunSums {
        self.table().map(|table| table.run_sums(group)).unwrap_or_default()
    }

    fn summaries(&self) -> Result<Vec<Summary>, Error> {
        self.table()?.summaries()
    }

    fn rollups(&self) -> Result<Vec<Rollup>, Error> {
        self.table()?.rollups()
    }
}
