//! A copy of a history on another machine, in Parquet files that never change, and the inventory that lists them.
//!
//! A packed slice is copied as it is. The newer ones are copied in pieces, of which the small ones keep being
//! merged, and with a file of the open connections. Queries read a copy as they do a folder.

mod read;
mod write;

use std::collections::BTreeMap;

use podwire_model::{Timestamp, Window};
use serde::{Deserialize, Serialize};

pub(crate) use self::read::Copied;
pub use self::read::Files;
pub use self::write::Update;
use crate::metadata::{Form, Metadata};
use crate::row_group::Bounds;

/// All that a query must know of a copy to choose its files.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    slices: BTreeMap<u32, Entry>,
    /// All traffic before this is in the copy, or in a gap.
    until: Timestamp,
    /// The agent stopped then.
    is_closed: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    metadata: Metadata,
    sealed: Vec<CopiedFile>,
    /// Only of the newest slice.
    open: Option<CopiedFile>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CopiedFile {
    /// Within one history, no other bytes ever have it.
    pub name: String,
    /// When its slice began.
    pub began: Timestamp,
    pub size: u64,
    groups: Vec<Bounds>,
}

impl Inventory {
    pub fn files(&self) -> impl Iterator<Item = &CopiedFile> {
        self.slices.values().flat_map(Entry::files)
    }

    /// Those that a query about `window` may need, and that the next update may replace.
    pub fn passing_files(&self, window: Window) -> impl Iterator<Item = &CopiedFile> {
        let unpacked =
            self.slices.values().filter(|entry| !self.is_closed && entry.metadata.form == Form::Live);
        unpacked.flat_map(Entry::files).filter(move |file| file.bounds().span.touches(window))
    }

    /// The part that began before `time`, if there is any.
    pub fn before(&self, time: Timestamp) -> Option<Self> {
        let mut slices = self.slices.clone();
        slices.retain(|_, entry| entry.metadata.began < time);
        (!slices.is_empty()).then(|| Self {
            slices,
            until: self.until.min(time),
            is_closed: self.is_closed || time < self.until,
        })
    }

    /// Forgets the slices that ended before `window`, or began after it. One always stays.
    pub fn trim(&mut self, window: Window) {
        while self.slices.len() > 1
            && self
                .slices
                .last_entry()
                .filter(|last| last.get().metadata.began >= window.until)
                .map(|last| last.remove())
                .is_some()
        {}
        while self.slices.len() > 1
            && self
                .slices
                .first_entry()
                .filter(|first| first.get().metadata.clock_high < window.since)
                .map(|first| first.remove())
                .is_some()
        {}
    }
}

impl Entry {
    fn files(&self) -> impl Iterator<Item = &CopiedFile> {
        self.sealed.iter().chain(&self.open)
    }
}

impl CopiedFile {
    fn bounds(&self) -> Bounds {
        self.groups.iter().copied().fold(Bounds::EMPTY, Bounds::joined)
    }
}
