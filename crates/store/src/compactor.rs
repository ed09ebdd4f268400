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
use crate::catalog::Catalog;
use crate::error::{Context, Error};
use crate::folder::{Folder, private_file};
use crate::packed::draft::Draft;
use crate::schema::Form;
use crate::shelf::SharedShelf;
use crate::snapshot::Pulse;

/// Works beside the [`Writer`](crate::Writer) that made it, on any thread, until that is gone.
pub struct Compactor {
    catalog: Catalog,
    shelf: Arc<SharedShelf>,
    shares: Shares,
}

impl Compactor {
    pub(crate) fn new(folder: Folder, shelf: Arc<SharedShelf>) -> Self {
        Self { catalog: Catalog::new(folder), shelf, shares: Shares::new() }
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
        let pulse = || if stop.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) };
        let done = pulse().and_then(|()| self.run(number, &job, &pulse));
        match self.catalog.unless_damaged(number, done) {
            Ok(Some(true)) => {}
            Ok(Some(false) | None) => shared.lock().note_lost(number),
            Err(Error::Cancelled) => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// False if the slice is gone.
    fn run(&mut self, number: u32, job: &Job, pulse: Pulse) -> Result<bool, Error> {
        let Some(mut view) = self.catalog.open(number)? else {
            return if matches!(job, Job::Delete) { self.delete(number) } else { Ok(false) };
        };
        self.shares.remove(&number);
        let (draft, form) = match job {
            Job::Pack => (rewrite::pack(&mut view, &self.catalog, pulse)?, Form::Packed),
            Job::Compact => (rewrite::compact(&mut view, pulse)?, Form::Compacted),
            Job::Evict(tenant) => (rewrite::evict(&mut view, tenant, pulse)?, Form::Compacted),
            Job::Fade(tenant) => (rewrite::fade(&mut view, tenant)?, Form::Compacted),
            Job::Weigh => {
                self.shares.insert(number, view.shares()?);
                return Ok(true);
            }
            Job::Delete => return self.delete(number),
        };
        drop(view);
        let published = self.publish(number, draft, form);
        // Gives the space back, if it has not become the slice.
        let _ = fs::remove_file(self.catalog.folder.packed_draft());
        self.shelf.lock().release(number);
        if let (Ok(()), Job::Evict(tenant)) = (&published, job) {
            tracing::info!(tenant, slice = number, "evicted old records to stay within --max-disk");
        }
        published.map(|()| true)
    }

    fn delete(&self, number: u32) -> Result<bool, Error> {
        self.shelf.lock().delete_through(number).map(|()| true)
    }

    fn publish(&self, number: u32, mut draft: Draft, form: Form) -> Result<(), Error> {
        let folder = &self.catalog.folder;
        let (temporary, path) = (folder.packed_draft(), folder.packed(number));
        let bytes = draft.finish().during("write", &path)?;
        if !self.shelf.lock().reserve(number, bytes)? {
            return Ok(());
        }
        let file = private_file(&temporary)?;
        let absolute =
            file.set_len(0).and_then(|()| std::path::absolute(&temporary)).during("write", &path)?;
        // Whatever SQLite calls this failure, the slice that was read is not at fault.
        draft.write_to(&absolute).during("write", &path).map_err(Error::not_damage)?;
        file.sync_all().during("write", &path)?;
        // The writer deletes under this lock, so a slice that has expired is not brought back.
        if self.shelf.lock().replace(number, form, || fs::rename(&temporary, &path).during("write", &path))? {
            folder.sync();
            folder.delete_rows(number)?;
        }
        Ok(())
    }
}
