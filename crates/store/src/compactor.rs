//! Rewrites the slices that are no longer written: packs them, compacts them, and evicts from them.
//!
//! A new file is made under another name, synced, and renamed into place. A crash therefore leaves
//! the old slice or the new one, and at worst a file that the next run deletes.

mod plan;
mod rewrite;

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use self::plan::{Job, Shares};
use self::rewrite::Rewrite;
use crate::buffers::Reuse;
use crate::catalog::Catalog;
use crate::error::{Context, Error};
use crate::folder::write_draft;
use crate::metadata::Form;
use crate::shelf::SharedShelf;
use crate::snapshot::CancelCheck;

/// Works beside the [`Writer`](crate::Writer) that made it, on any thread, until that is gone.
pub struct Compactor {
    catalog: Arc<Catalog>,
    shelf: Arc<SharedShelf>,
    shares: Shares,
}

impl Compactor {
    pub(crate) fn new(catalog: Arc<Catalog>, shelf: Arc<SharedShelf>) -> Self {
        Self { catalog, shelf, shares: Shares::new() }
    }

    /// Works on one slice, and says whether there was anything to do. With nothing, it does no I/O.
    ///
    /// `stop` abandons the work in hand. After an error nothing has changed, and a later step tries again.
    pub fn step(&mut self, stop: &AtomicBool) -> Result<bool, Error> {
        let shared = self.shelf.clone();
        let Some(_turn) = shared.take_turn() else { return Ok(false) };
        let (number, job) = {
            let shelf = shared.lock();
            let oldest = shelf.slices.front().map_or(u32::MAX, |slice| slice.number);
            self.shares.retain(|number, _| *number >= oldest);
            match plan::next(&shelf, &self.shares) {
                Some(next) if !shelf.is_closed => next,
                _ => return Ok(false),
            }
        };
        let check = || if stop.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) };
        match check().and_then(|()| self.run(number, &job, &check)) {
            Ok(true) => {}
            Ok(false) => shared.lock().note_lost(number),
            Err(Error::Cancelled) => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// False if the slice is gone, or is better left as it is.
    fn run(&mut self, number: u32, job: &Job, check: CancelCheck) -> Result<bool, Error> {
        if matches!(job, Job::Delete) {
            return self.shelf.lock().delete_through(number).map(|()| true);
        }
        let Some(slice) = self.catalog.open(number)? else { return Ok(false) };
        self.shares.remove(&number);
        let _buffers = Reuse::begin();
        let mut rewrite = Rewrite::new(slice, &self.catalog, check)?;
        match job {
            Job::Pack => rewrite.pack()?,
            Job::Migrate => rewrite.copy()?,
            Job::Compact => rewrite.compact()?,
            Job::Shrink { evict, fade } => rewrite.shrink(evict, fade)?,
            Job::Weigh | Job::Delete => {
                self.shares.insert(number, rewrite.shares(self.catalog.folder.bytes(number))?);
                return Ok(true);
            }
        }
        // Queries can still use the other columns of a damaged row group, which a new file would not have.
        if rewrite.has_met_damage() && !matches!(job, Job::Pack | Job::Migrate) {
            return Ok(false);
        }
        let (bytes, form) = rewrite.finish()?;
        let published = self.publish(number, &bytes, form);
        // Gives the space back, if it has not become the slice.
        let _ = fs::remove_file(self.catalog.folder.packed_draft());
        self.shelf.lock().release(number);
        if let (Ok(()), Job::Shrink { evict, .. }) = (&published, job) {
            evict.iter().for_each(|tenant| {
                tracing::info!(tenant, slice = number, "evicted old records to stay within --max-disk")
            });
        }
        published.map(|()| true)
    }

    fn publish(&self, number: u32, bytes: &[u8], form: Form) -> Result<(), Error> {
        let folder = &self.catalog.folder;
        let (draft, path) = (folder.packed_draft(), folder.table(number));
        if !self.shelf.lock().reserve(number, bytes.len() as u64)? {
            return Ok(());
        }
        write_draft(&draft, &path, bytes)?;
        // The writer deletes under this lock, so a slice that has expired is not brought back.
        if self.shelf.lock().replace(number, form, || fs::rename(&draft, &path).during("write", &path))? {
            folder.sync();
            self.catalog.forget_log(number);
            folder.delete_sources(number)?;
        }
        Ok(())
    }
}
