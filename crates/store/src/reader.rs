//! Questions to the history.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use podwire_model::{Gap, Record, Timestamp, Window};

use crate::coverage::{Coverage, IN_FLIGHT, State};
use crate::error::Error;
use crate::flows::Join;
use crate::folder::Folder;
use crate::row::Part;
use crate::schema::Meta;
use crate::view::{SealedRow, Snapshot, View};
use crate::{bucket, gaps};

const LATEST_GAPS: usize = 10;

/// Reads a history, beside its writer or in a copied folder.
#[derive(Clone, Debug)]
pub struct Reader {
    folder: Folder,
    /// Slices in which this reader or one of its clones has met damage.
    damaged: Arc<Mutex<BTreeSet<u32>>>,
}

/// The history at a glance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    pub history_from: Timestamp,
    pub disk_bytes: u64,
    /// The latest ten since `history_from`, oldest first.
    pub gaps: Vec<Gap>,
}

impl Reader {
    /// Touches nothing until it is asked.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self { folder: Folder(dir.into()), damaged: Arc::default() }
    }

    /// The window that [`flows`](Self::flows) really uses: buckets count whole.
    pub fn align(window: Window) -> Window {
        bucket::align(window)
    }

    /// Streams one record for each connection end that lived in the aligned window, with its latest
    /// names and end, and its counts inside the window. They come in the order in which they
    /// ended, and then the open ones, oldest first.
    ///
    /// Damage is skipped and becomes a gap, so ask for [`gaps`](Self::gaps) afterwards.
    pub fn flows(
        &self,
        window: Window,
        mut each: impl FnMut(Record) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let (window, numbers) = (Self::align(window), self.numbers()?);
        if window.since >= window.until {
            return Ok(());
        }
        let mut slices = numbers.iter().filter_map(|number| {
            self.read(*number, |mut view| {
                let snapshot = view.snapshot(window, Some(number) == numbers.last())?;
                Ok((view, snapshot))
            })
            .transpose()
        });
        let mut join = Join::new(window);
        let mut next = slices.next().transpose()?;
        while let Some((mut view, Snapshot { runs, mut superseded, live })) = next {
            next = slices.next().transpose()?;
            superseded.extend(next.iter().flat_map(|(_, snapshot)| &snapshot.superseded));
            for run in runs {
                let rows = self.unless_damaged(view.number, view.sealed(run))?.unwrap_or_default();
                for SealedRow { seq, record, part } in rows {
                    let part = Part { is_final: part.is_final && !superseded.contains(&seq), ..part };
                    if join.sealed(record, part).is_some_and(|record| each(record).is_break()) {
                        return Ok(());
                    }
                }
            }
            // Otherwise the next slice took these connections over.
            if next.as_ref().is_none_or(|(next, _)| next.number != view.number + 1) {
                let live = self.unless_damaged(view.number, live.map_or_else(|| view.live(), Ok))?;
                join.live(live.unwrap_or_default(), next.as_ref().map(|_| view.meta.covered));
            }
        }
        let _ = join.rest().into_iter().try_for_each(each);
        Ok(())
    }

    /// The gaps that touch `window` as given, oldest first. They include the time before the
    /// history, and the time after it when nothing is being recorded; those end at the window's edge.
    pub fn gaps(&self, window: Window) -> Result<Vec<Gap>, Error> {
        let (_, mut gaps) = self.all_gaps(&self.numbers()?)?;
        gaps.retain(|gap| gap.touches(window));
        for gap in &mut gaps {
            if gap.from == Timestamp::MIN {
                gap.from = window.since;
            }
            if gap.to == Timestamp::MAX {
                gap.to = window.until;
            }
        }
        Ok(gaps)
    }

    /// A gap that is still going on reaches to [`Timestamp::MAX`].
    pub fn summary(&self) -> Result<Summary, Error> {
        let numbers = self.numbers()?;
        let (history_from, mut gaps) = self.all_gaps(&numbers)?;
        gaps.retain(|gap| gap.to >= history_from && gap.reason != gaps::BEFORE_HISTORY);
        gaps.drain(..gaps.len().saturating_sub(LATEST_GAPS));
        let disk_bytes = numbers.iter().map(|number| self.folder.bytes(*number)).sum();
        Ok(Summary { history_from, disk_bytes, gaps })
    }

    /// The start of the history, and every gap.
    fn all_gaps(&self, numbers: &[u32]) -> Result<(Timestamp, Vec<Gap>), Error> {
        let mut all = Vec::new();
        let mut history_from = Timestamp::MAX;
        let mut previous: Option<(u32, Meta)> = None;
        for &number in numbers {
            let read = self.read(number, |view| Ok((view.meta, view.gaps()?)))?;
            let Some((meta, stored)) = read.filter(|_| !self.damaged().contains(&number)) else { continue };
            all.extend(stored);
            match previous {
                None => history_from = meta.began,
                Some((before, _)) if before + 1 == number => {}
                Some((_, before)) => {
                    all.push(gaps::between(before.covered - IN_FLIGHT, meta.began, gaps::DAMAGED));
                }
            }
            previous = Some((number, meta));
        }
        let first_is_lost = numbers
            .first()
            .is_some_and(|first| self.damaged().contains(first) || self.folder.is_set_aside(*first));
        let reason = if first_is_lost { gaps::DAMAGED } else { gaps::BEFORE_HISTORY };
        all.push(gaps::between(Timestamp::MIN, history_from, reason));
        all.extend(previous.and_then(|(number, meta)| self.gap_after(number, &meta, numbers)));
        Ok((history_from, gaps::merged(all)))
    }

    /// The gap after the newest readable slice, unless it is being written.
    fn gap_after(&self, number: u32, meta: &Meta, numbers: &[u32]) -> Option<Gap> {
        let coverage = Coverage::read(&self.folder, number, meta);
        let reason = match coverage.state {
            _ if numbers.last() != Some(&number) => gaps::DAMAGED,
            _ if !self.folder.has_writer() => gaps::STOPPED,
            State::Closed => gaps::STOPPED,
            State::Failing => gaps::FAILING,
            State::Running => return None,
        };
        Some(gaps::between(coverage.sure_until(), Timestamp::MAX, reason))
    }

    fn numbers(&self) -> Result<Vec<u32>, Error> {
        self.folder.check_format()?;
        let numbers = if self.folder.0.exists() { self.folder.numbers()? } else { Vec::new() };
        let oldest = *numbers.first().ok_or_else(|| Error::NoHistory { dir: self.folder.0.clone() })?;
        self.damaged().retain(|number| *number >= oldest);
        Ok(numbers)
    }

    /// `None` if the slice is gone or damaged.
    fn read<T>(&self, number: u32, read: impl FnOnce(View) -> Result<T, Error>) -> Result<Option<T>, Error> {
        let result = View::open(&self.folder, number).and_then(|view| view.map(read).transpose());
        Ok(self.unless_damaged(number, result)?.flatten())
    }

    fn unless_damaged<T>(&self, number: u32, result: Result<T, Error>) -> Result<Option<T>, Error> {
        match result {
            Err(error @ Error::Damaged { .. }) => {
                if self.damaged().insert(number) {
                    tracing::warn!(%error, "part of the history cannot be read, and shows as a gap");
                }
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    fn damaged(&self) -> MutexGuard<'_, BTreeSet<u32>> {
        self.damaged.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
