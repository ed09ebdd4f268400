//! Records the history.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use podwire_model::{Change, Gap, PublicAddress, Timestamp, Unfinished};

use crate::catalog::Catalog;
use crate::compactor::Compactor;
use crate::connection::Sealing;
use crate::coverage::{Coverage, CoverageFile, IN_FLIGHT, State};
use crate::error::Error;
use crate::folder::Folder;
use crate::gaps;
use crate::holdings::{self, Holding};
use crate::live::LiveSlice;
use crate::memtable::{Batch, Memtable};
use crate::metadata::{Ending, Form, Metadata, store_wide};
use crate::reader::Reader;
use crate::recovery::{Recovered, recover};
use crate::shelf::{Limits, SharedShelf, Shelf};
use crate::tail::{Head, Start, Tail};

/// A longer jump between two writes is a step of the clock, and makes no slice older.
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// This long into a slice, the one before it takes no more corrections, and can be packed.
const SETTLING: Duration = Duration::from_secs(300);

/// The one writer of a history folder. Dropping it without [`close`](Self::close) is like a kill.
pub struct Writer {
    folder: Folder,
    limits: Limits,
    memtable: Memtable,
    /// What the node's addresses are to become with the next write.
    addresses: Option<BTreeSet<Holding>>,
    catalog: Arc<Catalog>,
    shelf: Arc<SharedShelf>,
    previous_is_settled: bool,
    slice: LiveSlice,
    slice_is_damaged: bool,
    /// When the history began, as far as this run knows.
    began: Timestamp,
    /// The latest `now`, and the same instant on the store's own clock.
    clock: Timestamp,
    age: i64,
    /// Downtime that may be only a clock that is wrong at boot. It counts once the clock has stood by it
    /// for the length of a slice.
    doubtful_age: Duration,
    age_at_start: i64,
    /// The `now` of the latest write that succeeded.
    covered: Timestamp,
    is_failing: bool,
    coverage_file: CoverageFile,
    /// The time since the last run, until it is stored.
    downtime: Option<Gap>,
    unconfirmed: Vec<Change>,
    preserved: Vec<(PathBuf, Vec<u8>)>,
    /// Last, so that it is released after all else is closed.
    lock: File,
}

impl Writer {
    /// Makes or takes over the folder, and records the time since its last run as a gap.
    pub fn open(dir: &Path, limits: Limits, now: Timestamp) -> Result<Self, Error> {
        let folder = Folder(dir.to_owned());
        let lock = folder.claim()?;
        let (numbers, catalog) = (folder.numbers()?, Arc::new(Catalog::new(folder.clone())));
        let Recovered { readable, mut memtable, parts, mut unconfirmed } = recover(&catalog, &numbers)?;

        let last_run =
            readable.last().map(|(number, meta)| (*number, meta, Coverage::read(&folder, *number, meta)));
        let away = last_run.map_or(Duration::ZERO, |(_, meta, _)| now.since(meta.clock_high));
        let age = last_run.map_or(0, |(_, meta, _)| meta.age.saturating_add(millis(away.min(LONGEST_PAUSE))));
        let (slice, covered, downtime) = match last_run {
            Some((number, meta, coverage))
                if numbers.last() == Some(&number) && meta.form == Form::Live && !meta.is_damaged =>
            {
                let downtime = gaps::between(coverage.sure_until(), now, gaps::STOPPED);
                (
                    LiveSlice::existing(&folder, number, Metadata::clone(meta), parts),
                    coverage.until,
                    Some(downtime),
                )
            }
            // Readers show what is missing before a slice as a gap, which spans the downtime too.
            _ => {
                // A packed slice once had a successor, whose number is not used again.
                let packed = last_run.filter(|(_, meta, _)| meta.form != Form::Live);
                let number = numbers
                    .last()
                    .copied()
                    .max(packed.map(|(number, ..)| number + 1))
                    .map_or(1, |used| used + 1);
                let holdings =
                    last_run.map(|(_, meta, _)| holdings::current(&meta.holdings)).unwrap_or_default();
                memtable.drop_unsealed();
                unconfirmed.clear();
                let metadata = Metadata { holdings, ..Metadata::new(number, now, age) };
                (LiveSlice::create(&folder, number, metadata, &mut memtable)?, now, None)
            }
        };

        let (mut shelf, sizes) = (Shelf::new(folder.clone(), limits, age), folder.sizes());
        for (&old, &bytes) in sizes.range(..slice.number) {
            // A damaged slice is kept as long as the next readable one.
            let next_readable = readable.get(readable.partition_point(|(number, _)| *number < old));
            let form = next_readable.filter(|(number, _)| *number == old).map(|(_, meta)| meta.form);
            shelf.add(old, form, bytes, next_readable.map_or(age, |(_, meta)| meta.age));
        }
        catalog.forget_log(slice.number);
        let mut writer = Self {
            slice,
            slice_is_damaged: false,
            is_failing: false,
            began: readable.first().map_or(now, |(_, first)| first.began),
            clock: now,
            covered,
            coverage_file: CoverageFile::open(&folder)?,
            preserved: Vec::new(),
            lock,
            folder,
            limits,
            memtable,
            addresses: None,
            catalog,
            shelf: Arc::new(SharedShelf::new(shelf)),
            previous_is_settled: false,
            age,
            doubtful_age: away.saturating_sub(LONGEST_PAUSE),
            age_at_start: age,
            downtime,
            unconfirmed,
        };
        // A full disk must not keep the agent from starting. The next write reports it.
        if let Err(error) = writer.write(&[], &[], now) {
            tracing::warn!(%error, "the history cannot be written yet");
        }
        Ok(writer)
    }

    /// The connections that are open in the history, with their total counts. Before the first
    /// write, these are the ones that the last run left open.
    pub fn unfinished(&mut self) -> Result<Vec<Unfinished>, Error> {
        let open = self.memtable.connections().into_iter().filter(|each| each.record.end.is_none());
        Ok(open
            .map(|each| Unfinished {
                record: each.record.clone(),
                last_seen: each.last_seen,
                anchor: each.anchor,
            })
            .collect())
    }

    /// The connections that had ended when the last run did, with peers that the cluster had yet to confirm.
    pub fn take_unconfirmed(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.unconfirmed)
    }

    /// The node's own addresses and its public ones, from the next write on.
    pub fn set_addresses(&mut self, own: &[IpAddr], public: &[PublicAddress]) {
        self.addresses = Some(holdings::listed(own, public));
    }

    /// Also keeps the history from taking the last sixth of its disk.
    pub fn leave_free_space(&mut self) {
        self.shelf.lock().max_disk_if_free = Some(self.limits.max_disk);
    }

    /// Remembers a small file of the folder, if it is there, and puts it back should the folder be emptied.
    pub fn preserve(&mut self, name: &str) {
        let path = self.folder.0.join(name);
        self.preserved.extend(fs::read(&path).map(|bytes| (path, bytes)));
    }

    /// To be run on a thread of its own, so that it never holds up a write.
    pub fn compactor(&self) -> Compactor {
        Compactor::new(self.catalog.clone(), self.shelf.clone())
    }

    /// It shares what it has read with the compactor and the tails.
    pub fn reader(&self) -> Reader {
        Reader::of(self.catalog.clone())
    }

    /// Follows the sealed rows, from any thread.
    pub fn tail(&self, start: Start) -> Result<Tail, Error> {
        let tail = Tail::new(self.catalog.clone(), self.shelf.clone(), self.slice.number, start)?;
        self.tell_tails(IN_FLIGHT);
        Ok(tail)
    }

    /// Seals an open connection's row once it is this old, and not only at the end of its minute.
    pub fn seal_every(&mut self, interval: Duration) {
        self.memtable.sealing = Sealing::Every(interval);
    }

    /// Stores `changes` and `gaps`, and notes that the time up to `now` is covered.
    ///
    /// After an error nothing of the call has been stored, and it can be made again.
    pub fn write(&mut self, changes: &[Change], gaps: &[Gap], now: Timestamp) -> Result<(), Error> {
        self.doubtful_age = self.doubtful_age.saturating_sub(self.clock.since(now));
        let pause = Some(now.since(self.clock)).filter(|pause| *pause <= LONGEST_PAUSE);
        (self.clock, self.age) = (now, self.age.saturating_add(pause.map_or(0, millis)));

        let written = match self.store(changes, gaps, now) {
            Err(error @ Error::Damaged { .. }) => {
                tracing::warn!(%error, "the history goes on in a new slice");
                self.slice_is_damaged = true;
                self.store(changes, gaps, now)
            }
            written => written,
        };
        self.is_failing = written.is_err();
        if self.is_failing {
            self.note(State::Failing);
        } else {
            self.covered = now;
            self.note(State::Running);
            self.settle();
            self.tell_tails(IN_FLIGHT);
        }
        // Also after a failure, for which this may be the cure. Its own failure is not returned,
        // since the caller would then send the stored changes again.
        if let Err(error) = self.shelf.lock().trim(self.age, self.slice.bytes()) {
            tracing::warn!(%error, "the history is past its limits");
        }
        written
    }

    /// Ends the run at `now`. Open connections stay open, for the next run to carry on with.
    /// If the latest write failed, the run ends at the last one that did not.
    pub fn close(mut self, now: Timestamp) -> Result<(), Error> {
        if self.is_failing {
            return self.slice.sync();
        }
        // The node may be about to go, with its disk.
        if self.shelf.lock().has_tails() {
            self.memtable.sealing = Sealing::Now;
        }
        self.write(&[], &[], now)?;
        self.end(now, self.age, Ending::Run)?;
        self.note(State::Closed);
        self.tell_tails(Duration::ZERO);
        Ok(())
    }

    fn store(&mut self, changes: &[Change], gaps: &[Gap], now: Timestamp) -> Result<(), Error> {
        if !self.folder.is_locked_by(&self.lock) {
            tracing::warn!("{} has been emptied or removed, and is made again", self.folder.0.display());
            self.lock = self.folder.claim()?;
            self.restore_files()?;
        }
        if self.slice_is_damaged {
            self.start_over(now)?;
        }
        self.slice.check()?;
        // A slice that began by a wrong clock is filed under the wrong day in a bucket, and would expire with it.
        let has_stepped = now.since(self.covered) > LONGEST_PAUSE;
        if self.slice_is_full() || has_stepped {
            if self.slice.metadata.age_began >= self.age_at_start {
                self.age = self.age.saturating_add(millis(std::mem::take(&mut self.doubtful_age)));
            }
            // After a long downtime, the slice is as old as what it holds.
            let age = self.age.saturating_sub(millis(now.since(self.covered))).max(self.slice.metadata.age);
            // Synced first, so that no power cut leaves the new slice without all of the old one.
            self.end(self.covered, age, Ending::Slice)?;
            self.start_slice(now, age, None)?;
        }
        self.slice.checkpoint_if_due(&mut self.memtable)?;
        let mut batch = self.memtable.plan(changes, now);
        batch.notes.gaps.extend(self.downtime.iter().chain(gaps).cloned());
        batch.notes.holdings = holdings::changed(&self.slice.metadata.holdings, self.addresses.as_ref(), now);
        if !batch.is_empty() {
            let first_seq = self.slice.commit(&mut batch, now, self.age, Ending::Nothing)?;
            self.memtable.apply(batch, first_seq);
            self.downtime = None;
        }
        self.addresses = None;
        Ok(())
    }

    fn slice_is_full(&self) -> bool {
        let copied = self.slice.copied_bytes();
        self.age.saturating_sub(self.slice.metadata.age_began) >= self.limits.slice_millis()
            || self.slice.bytes().saturating_sub(copied) >= self.limits.slice_bytes(copied)
            || !self.slice.has_room_for_parts()
    }

    fn end(&mut self, now: Timestamp, age: i64, ends: Ending) -> Result<(), Error> {
        self.slice.checkpoint_if_due(&mut self.memtable)?;
        self.slice.commit(&mut Batch::default(), now, age, ends)?;
        self.slice.sync()
    }

    fn restore_files(&mut self) -> Result<(), Error> {
        self.folder.state_format()?;
        self.coverage_file = CoverageFile::open(&self.folder)?;
        let mut missing = self.preserved.iter().filter(|(path, _)| !path.exists());
        missing.try_for_each(|(path, bytes)| self.folder.publish(path, bytes).map(drop))
    }

    /// Leaves a slice that is damaged or gone, as the rest of the folder may be.
    fn start_over(&mut self, now: Timestamp) -> Result<(), Error> {
        self.restore_files()?;
        self.shelf.lock().take_stock();
        // With no slice before it, readers would take the new one for the history's beginning.
        let since = self.began.max(now - self.limits.retention).min(now);
        let emptied_since = self.folder.numbers()?.is_empty().then_some(since);
        self.memtable.forget_before(i64::MAX);
        self.start_slice(now, self.age, emptied_since)
    }

    fn start_slice(
        &mut self,
        now: Timestamp,
        age_of_old: i64,
        emptied_since: Option<Timestamp>,
    ) -> Result<(), Error> {
        let (old, holdings) = (self.slice.number, holdings::current(&self.slice.metadata.holdings));
        let metadata = Metadata {
            covered: self.covered,
            holdings,
            emptied_since,
            ..Metadata::new(old + 1, now, self.age)
        };
        self.slice = LiveSlice::create(&self.folder, old + 1, metadata, &mut self.memtable)?;
        (self.slice_is_damaged, self.previous_is_settled) = (false, false);
        let mut shelf = self.shelf.lock();
        shelf.add(old, Some(Form::Live), self.folder.bytes(old), age_of_old);
        shelf.newest_bytes = self.slice.bytes();
        // Readers look for a row's correction no further than the next slice.
        self.memtable.forget_before(store_wide(old, 0));
        Ok(())
    }

    /// Tells the compactor which slices can no longer change.
    fn settle(&mut self) {
        let number = self.slice.number;
        if !self.previous_is_settled
            && self.age.saturating_sub(self.slice.metadata.age_began) >= millis(SETTLING)
        {
            self.memtable.forget_before(store_wide(number, 0));
            self.previous_is_settled = true;
        }
        self.shelf.lock().settled_before =
            if self.previous_is_settled { number } else { number.saturating_sub(1) };
    }

    fn tell_tails(&self, in_flight: Duration) {
        if self.shelf.lock().has_tails() {
            let unsealed = self.memtable.unsealed_since().map_or(Timestamp::MAX, |since| since - IN_FLIGHT);
            let sealed_until = unsealed.min(self.covered - in_flight);
            self.shelf.lock().head = Head { slice: self.slice.number, sealed_until };
        }
    }

    fn note(&self, state: State) {
        self.coverage_file.note(
            self.slice.number,
            &self.slice.metadata,
            Coverage { until: self.covered, state },
        );
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.shelf.lock().is_closed = true;
    }
}

fn millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}
