//! What readers remember of each slice, so that a query opens only those that it needs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use podwire_model::Gap;

use crate::connection::Span;
use crate::copy::Copied;
use crate::error::Error;
use crate::folder::{Folder, Stamp, private_file};
use crate::gaps;
use crate::metadata::Metadata;
use crate::slice::{LogFile, Slice};

/// The newest slice's, and the one before it while that waits to be packed.
const LOGS_KEPT: usize = 2;

pub(crate) struct Catalog {
    pub(crate) folder: Folder,
    /// Stands in for the folder, which then has only a name.
    pub(crate) copy: Option<Copied>,
    memory: Mutex<Memory>,
    logs: Mutex<BTreeMap<u32, LogFile>>,
}

#[derive(Default)]
struct Memory {
    metadata: BTreeMap<u32, (Stamp, Arc<Metadata>)>,
    /// For a copied folder, in which nothing is set aside.
    unreadable: BTreeSet<u32>,
    /// The times of the damaged row groups that queries have met, by slice.
    damage: BTreeMap<u32, Vec<Gap>>,
}

impl Catalog {
    pub(crate) fn new(folder: Folder) -> Self {
        Self { folder, copy: None, memory: Mutex::default(), logs: Mutex::default() }
    }

    pub(crate) fn of_copy(name: Folder, copy: Copied) -> Self {
        Self { copy: Some(copy), ..Self::new(name) }
    }

    /// All slices, oldest first, and at least one.
    pub(crate) fn numbers(&self) -> Result<Vec<u32>, Error> {
        let numbers = match &self.copy {
            Some(copy) => copy.numbers(),
            None => self.folder.check_format().and_then(|_| self.folder.numbers())?,
        };
        let oldest = *numbers.first().ok_or_else(|| Error::NoHistory { dir: self.folder.0.clone() })?;
        let mut memory = self.memory.lock();
        memory.unreadable.retain(|number| *number >= oldest);
        memory.metadata.retain(|number, _| *number >= oldest);
        memory.damage.retain(|number, _| *number >= oldest);
        Ok(numbers)
    }

    /// That of a slice that is no longer written.
    pub(crate) fn metadata(&self, number: u32) -> Result<Option<Arc<Metadata>>, Error> {
        if let Some(copy) = &self.copy {
            return Ok(copy.metadata(number));
        }
        // Taken first, so that what is read is never older than its stamp.
        let stamp = self.folder.stamp(number);
        if let Some((_, known)) =
            self.memory.lock().metadata.get(&number).filter(|known| Some(known.0) == stamp)
        {
            return Ok(Some(known.clone()));
        }
        let metadata = self.open(number)?.map(|slice| slice.metadata);
        let mut memory = self.memory.lock();
        if let Some(known) = stamp.zip(metadata.clone())
            && memory.metadata.insert(number, known).is_some()
        {
            // It has been rewritten with the gap, or put back from a copy.
            memory.damage.remove(&number);
        }
        Ok(metadata)
    }

    /// `None` if the slice is gone, or cannot be opened.
    pub(crate) fn open(&self, number: u32) -> Result<Option<Slice>, Error> {
        if let Some(copy) = &self.copy {
            return Ok(copy.open(number));
        }
        if self.memory.lock().unreadable.contains(&number) {
            return Ok(None);
        }
        let opened = self.open_any_form(number);
        let Err(error @ Error::Damaged { .. }) = opened else { return opened };
        if self.memory.lock().unreadable.insert(number) {
            warn(&error);
        }
        if self.folder.has_writer()
            && let Err(error) = self.folder.set_aside(number)
        {
            tracing::warn!(%error, "a damaged slice stays in place");
        }
        Ok(None)
    }

    pub(crate) fn is_unreadable(&self, number: u32) -> bool {
        self.memory.lock().unreadable.contains(&number) || self.folder.is_set_aside(number)
    }

    /// Turns damage to a part of a slice into `None`, and into a gap over `span`.
    pub(crate) fn unless_damaged<T>(
        &self,
        slice: u32,
        span: Span,
        result: Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let Err(error @ Error::Damaged { .. }) = result else { return result.map(Some) };
        let (mut memory, gap) = (self.memory.lock(), gaps::damaged(span));
        let known = memory.damage.entry(slice).or_default();
        if !known.contains(&gap) {
            warn(&error);
            known.push(gap);
        }
        Ok(None)
    }

    pub(crate) fn damage(&self) -> Vec<Gap> {
        self.memory.lock().damage.values().flatten().cloned().collect()
    }

    /// Lets go of a slice's log, once it has been packed.
    pub(crate) fn forget_log(&self, number: u32) {
        self.logs.lock().remove(&number);
    }

    fn open_any_form(&self, number: u32) -> Result<Option<Slice>, Error> {
        // A slice's next file appears before its last one goes, so a second look finds what the first missed.
        for _ in 0..2 {
            if let Some(packed) = Slice::open_packed(&self.folder, number)? {
                self.forget_log(number);
                return Ok(Some(packed));
            }
            if let Some(live) = self.open_live(number)? {
                return Ok(Some(live));
            }
        }
        Ok(None)
    }

    fn open_live(&self, number: u32) -> Result<Option<Slice>, Error> {
        let mut logs = self.logs.lock();
        let mut known = logs.remove(&number);
        if !known.as_mut().map_or(Ok(false), |file| file.catch_up(&self.folder, number))? {
            drop(known);
            known = LogFile::open(&self.folder, number)?;
        }
        let Some(mut file) = known else { return Ok(None) };
        if file.log.metadata.is_damaged && self.folder.has_writer() {
            // Otherwise the writer finds out at its next checkpoint.
            let _ = private_file(&self.folder.stop(number));
        }
        let slice = file.slice(&self.folder, number);
        logs.insert(number, file);
        if logs.len() > LOGS_KEPT {
            logs.pop_first();
        }
        slice
    }
}

fn warn(error: &Error) {
    tracing::warn!(%error, "part of the history cannot be read, and shows as a gap");
}
