//! The slices that are no longer written, and the limits that delete them.

use std::collections::VecDeque;
use std::sync::Weak;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use crate::error::Error;
use crate::folder::Folder;
use crate::format1;
use crate::metadata::Form;
use crate::tail::Head;

/// A slice holds at most this part of either limit, so deleting one keeps most of the history.
const SHARES: u32 = 8;
const SHORTEST_SLICE: Duration = Duration::from_secs(1);
const LONGEST_SLICE: Duration = Duration::from_secs(3600);
/// A packed slice takes 6 KB for each row group, which a smaller one would not be worth.
const SMALLEST_SLICE: u64 = 64 << 10;
/// The compactor holds a packed slice in memory.
const USUAL_SLICE: u64 = 12 << 20;
/// A slice grows to this many times its copy of the open connections, so that copying stays cheap.
const TIMES_CARRIED: u64 = 4;
const LARGEST_SLICE: u64 = 256 << 20;
/// One of this many parts of the disk is left free. A kubelet evicts pods at 15%.
const FREE_PARTS: u64 = 6;
/// However full others have made the disk, if this is no more than a sixteenth of it.
const ALWAYS_ALLOWED: u64 = 1 << 30;

/// How much history is kept. The newest slice always is.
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

    /// Beside the `carried` bytes that it began with.
    pub(crate) fn slice_bytes(self, carried: u64) -> u64 {
        let wanted = carried.saturating_mul(TIMES_CARRIED).clamp(USUAL_SLICE, LARGEST_SLICE);
        (self.max_disk / u64::from(SHARES)).clamp(SMALLEST_SLICE, wanted)
    }

    /// Above this the compactor makes room fairly, before the writer has to delete whole slices.
    pub(crate) fn comfortable_bytes(self) -> u64 {
        self.max_disk.saturating_sub((2 * self.slice_bytes(0)).max(self.max_disk / 16))
    }
}

/// The shelf, between the writer and the compactor. Neither holds it while it writes a file.
pub(crate) struct SharedShelf {
    shelf: Mutex<Shelf>,
    turn: Mutex<()>,
}

impl SharedShelf {
    pub(crate) fn new(shelf: Shelf) -> Self {
        Self { shelf: Mutex::new(shelf), turn: Mutex::new(()) }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Shelf> {
        self.shelf.lock()
    }

    /// `None` while another compactor is at work.
    pub(crate) fn take_turn(&self) -> Option<MutexGuard<'_, ()>> {
        self.turn.try_lock()
    }
}

pub(crate) struct Shelf {
    folder: Folder,
    /// Its `max_disk` is lower than was asked for while the disk is short.
    pub(crate) limits: Limits,
    /// What was asked for, if the disk's free space is minded too.
    pub(crate) max_disk_if_free: Option<u64>,
    is_short_of_space: bool,
    /// Oldest first.
    pub(crate) slices: VecDeque<Shelved>,
    pub(crate) newest_bytes: u64,
    /// Room for the file that the compactor is writing.
    reserved: u64,
    age: i64,
    /// No row of a slice before this one can still be corrected.
    pub(crate) settled_before: u32,
    /// The writer is gone, and the folder may be another's.
    pub(crate) is_closed: bool,
    pub(crate) head: Head,
    /// The slice that each tail is in.
    pub(crate) tails: Vec<Weak<AtomicU32>>,
}

pub(crate) struct Shelved {
    pub(crate) number: u32,
    /// `None` if it cannot be read.
    pub(crate) form: Option<Form>,
    pub(crate) is_format_1: bool,
    pub(crate) bytes: u64,
    /// The store's age when the slice was last written.
    age: i64,
}

impl Shelf {
    pub(crate) fn new(folder: Folder, limits: Limits, age: i64) -> Self {
        let slices = VecDeque::new();
        Self {
            folder,
            limits,
            max_disk_if_free: None,
            is_short_of_space: false,
            slices,
            newest_bytes: 0,
            reserved: 0,
            age,
            settled_before: 0,
            is_closed: false,
            head: Head::default(),
            tails: Vec::new(),
        }
    }

    pub(crate) fn has_tails(&self) -> bool {
        self.tails.iter().any(|tail| tail.strong_count() > 0)
    }

    /// Whether a tail is in the slice, or about to be. Merging rows on both sides of its place would
    /// give it some counts twice.
    pub(crate) fn is_being_followed(&self, number: u32) -> bool {
        let mut places = self.tails.iter().filter_map(Weak::upgrade);
        places.any(|place| matches!(number.checked_sub(place.load(Ordering::Acquire)), Some(0 | 1)))
    }

    pub(crate) fn add(&mut self, number: u32, form: Option<Form>, bytes: u64, age: i64) {
        let is_format_1 = format1::is_packed(&self.folder, number);
        self.slices.push_back(Shelved { number, form, is_format_1, bytes, age });
    }

    /// Forgets the slices whose files someone has deleted.
    pub(crate) fn take_stock(&mut self) {
        let sizes = self.folder.sizes();
        self.slices.retain(|slice| sizes.contains_key(&slice.number));
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.slices.iter().map(|slice| slice.bytes).sum::<u64>() + self.newest_bytes + self.reserved
    }

    pub(crate) fn has_kept(&self, slice: &Shelved, time: Duration) -> bool {
        u128::try_from(self.age.saturating_sub(slice.age)).unwrap_or(0) > time.as_millis()
    }

    /// Deletes the oldest slices until both limits hold, with `newest_bytes` left for the newest.
    pub(crate) fn trim(&mut self, age: i64, newest_bytes: u64) -> Result<(), Error> {
        (self.age, self.newest_bytes) = (age, newest_bytes);
        if let Some(wanted) = self.max_disk_if_free
            && let Ok(disk) = rustix::fs::statvfs(&self.folder.0)
        {
            self.mind_free_space(
                wanted,
                [disk.f_blocks, disk.f_bavail].map(|it| it.saturating_mul(disk.f_frsize)),
            );
        }
        while let Some(oldest) = self.slices.front()
            && (self.has_kept(oldest, self.limits.retention) || self.bytes() > self.limits.max_disk)
        {
            self.delete_through(oldest.number)?;
        }
        Ok(())
    }

    /// The history stops growing before it would make a kubelet evict pods. It does not make way for what others write.
    fn mind_free_space(&mut self, wanted: u64, [size, free]: [u64; 2]) {
        let room = match free.checked_sub(size / FREE_PARTS) {
            Some(spare) => self.bytes() - self.reserved + spare,
            None if self.is_short_of_space => self.limits.max_disk,
            None => self.bytes(),
        };
        let was_short = std::mem::replace(&mut self.is_short_of_space, free < size / FREE_PARTS);
        self.limits.max_disk = room.max(ALWAYS_ALLOWED.min(size / 16)).min(wanted);
        if self.is_short_of_space && !was_short {
            let mib = self.limits.max_disk >> 20;
            tracing::warn!("the disk of --data-dir is nearly full, so the history is held to {mib} MiB");
        }
    }

    pub(crate) fn delete_through(&mut self, number: u32) -> Result<(), Error> {
        while let Some(oldest) =
            self.slices.front().filter(|oldest| oldest.number <= number && !self.is_closed)
        {
            self.folder.delete(oldest.number)?;
            self.slices.pop_front();
        }
        Ok(())
    }

    /// Makes room for a new file of a slice. False if the slice itself is gone.
    pub(crate) fn reserve(&mut self, number: u32, bytes: u64) -> Result<bool, Error> {
        if self.get(number).is_some() {
            self.reserved = bytes;
            self.trim(self.age, self.newest_bytes)?;
        }
        Ok(self.get(number).is_some())
    }

    /// Puts a slice's new file in place by `rename`, unless the slice is gone.
    pub(crate) fn replace(
        &mut self,
        number: u32,
        form: Form,
        rename: impl FnOnce() -> Result<(), Error>,
    ) -> Result<bool, Error> {
        if self.folder.is_set_aside(number) {
            return Ok(false);
        }
        let Some(slice) = self.get(number) else { return Ok(false) };
        rename()?;
        (slice.form, slice.is_format_1) = (Some(form), false);
        Ok(true)
    }

    /// Ends a reservation, whatever became of it.
    pub(crate) fn release(&mut self, number: u32) {
        let bytes = self.folder.bytes(number);
        self.reserved = 0;
        self.get(number).into_iter().for_each(|slice| slice.bytes = bytes);
    }

    pub(crate) fn note_lost(&mut self, number: u32) {
        self.release(number);
        self.get(number).into_iter().for_each(|slice| slice.form = None);
    }

    fn get(&mut self, number: u32) -> Option<&mut Shelved> {
        self.slices.iter_mut().find(|slice| slice.number == number && !self.is_closed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slices_time_and_size_stay_within_their_bounds() {
        let millis = |seconds| Limits { retention: Duration::from_secs(seconds), max_disk: 0 }.slice_millis();
        assert_eq!([1, 80, 14 * 86_400].map(millis), [1000, 10_000, 3_600_000]);
        let bytes = |max_disk, carried| Limits { retention: Duration::ZERO, max_disk }.slice_bytes(carried);
        assert_eq!(
            [0, 10 << 20, 1 << 30].map(|carried| bytes(8 << 30, carried)),
            [12 << 20, 40 << 20, 256 << 20]
        );
        assert_eq!([1, 8 << 20].map(|max_disk| bytes(max_disk, 0)), [64 << 10, 1 << 20]);
    }

    #[test]
    fn the_history_stops_at_a_sixth_of_free_space_and_is_not_given_up_for_others() {
        let limits = Limits { retention: Duration::ZERO, max_disk: 8 << 30 };
        let mut shelf = Shelf::new(Folder("unused".into()), limits, 0);
        // In GiB, on a disk of 60.
        for (history, free, most) in [(1, 40, 8), (3, 12, 5), (5, 9, 5), (4, 1, 5), (4, 30, 8), (0, 2, 1)] {
            shelf.newest_bytes = history << 30;
            shelf.mind_free_space(limits.max_disk, [60 << 30, free << 30]);
            assert_eq!(shelf.limits.max_disk, most << 30, "{history} {free}");
        }
    }
}
