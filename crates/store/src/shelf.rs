//! The slices that are no longer written, and the limits that delete them.

use std::collections::VecDeque;
use std::time::Duration;

use crate::error::Error;
use crate::folder::Folder;

/// A slice holds at most this part of either limit, so deleting one keeps most of the history.
const SHARES: u32 = 8;
const SHORTEST_SLICE: Duration = Duration::from_secs(1);
const LONGEST_SLICE: Duration = Duration::from_secs(3600);
/// An empty slice takes 44 KiB, which a smaller one would not be worth.
const SMALLEST_SLICE: u64 = 64 << 10;
const LARGEST_SLICE: u64 = 256 << 20;
const LARGEST_WAL: u64 = 4 << 20;

/// How much history is kept. The oldest slices go first, and the newest never does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub retention: Duration,
    /// In bytes.
    pub max_disk: u64,
}

impl Limits {
    pub(crate) fn slice_millis(self) -> i64 {
        (self.retention / SHARES).clamp(SHORTEST_SLICE, LONGEST_SLICE).as_millis() as i64
    }

    pub(crate) fn slice_bytes(self) -> u64 {
        (self.max_disk / u64::from(SHARES)).clamp(SMALLEST_SLICE, LARGEST_SLICE)
    }

    pub(crate) fn wal_bytes(self) -> u64 {
        (self.slice_bytes() / 4).min(LARGEST_WAL)
    }
}

#[derive(Default)]
pub(crate) struct Shelf {
    slices: VecDeque<Shelved>,
    bytes: u64,
}

struct Shelved {
    number: u32,
    bytes: u64,
    /// The store's age when the slice was last written.
    age: i64,
}

impl Shelf {
    pub(crate) fn add(&mut self, folder: &Folder, number: u32, age: i64) {
        let bytes = folder.bytes(number);
        self.slices.push_back(Shelved { number, bytes, age });
        self.bytes += bytes;
    }

    /// Deletes the oldest slices until both limits hold, with `newest_bytes` left for the newest.
    pub(crate) fn trim(
        &mut self,
        folder: &Folder,
        limits: Limits,
        age: i64,
        newest_bytes: u64,
    ) -> Result<(), Error> {
        while let Some(oldest) = self.slices.front() {
            let kept_for = u128::try_from(age.saturating_sub(oldest.age)).unwrap_or(0);
            if kept_for <= limits.retention.as_millis() && self.bytes + newest_bytes <= limits.max_disk {
                break;
            }
            folder.delete(oldest.number)?;
            self.bytes -= oldest.bytes;
            self.slices.pop_front();
        }
        Ok(())
    }
}
