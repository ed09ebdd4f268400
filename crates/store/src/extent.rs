//! Which times the history covers, and how finely.

use std::time::Duration;

use podwire_model::{Gap, Timestamp, Window};

use crate::coverage::{Coverage, IN_FLIGHT, State};
use crate::metadata::{Form, Metadata};
use crate::snapshot::Snapshot;
use crate::{bucket, gaps};

/// A row is sealed within a bucket and the wait for its owner. Until then only the next slice has it.
pub(crate) const UNSEALED: Duration = Duration::from_secs(120);

pub(crate) struct Extent {
    pub(crate) from: Timestamp,
    /// The latest time at which the newest slice is known to have been up to date.
    pub(crate) until: Timestamp,
    pub(crate) is_recording: bool,
    /// All but those of evictions. The first and the last may reach to the ends of time.
    pub(crate) gaps: Vec<Gap>,
}

impl Snapshot<'_> {
    pub(crate) fn extent(&self) -> Extent {
        let first = self.slices.values().next();
        let from = first.map_or(Timestamp::MAX, |first| first.began);
        let first_is_lost = self
            .numbers
            .first()
            .is_some_and(|first| !self.slices.contains_key(first) && self.catalog.is_unreadable(*first));
        let began = first.and_then(|first| first.emptied_since).unwrap_or(from);
        let mut gaps = self.catalog.damage();
        gaps.push(gaps::between(
            Timestamp::MIN,
            began,
            if first_is_lost { Gap::DAMAGED } else { Gap::BEFORE_HISTORY },
        ));
        let mut extent = Extent { from, until: Timestamp::MIN, is_recording: false, gaps };
        for (&number, slice) in &self.slices {
            let emptied = slice.emptied_since.map(|since| gaps::between(since, slice.began, Gap::DAMAGED));
            extent.gaps.extend(slice.gaps.iter().cloned().chain(slice.damage()).chain(emptied));
            match self.after(number) {
                None => self.end_with(number, slice, &mut extent),
                Some(next) if self.is_cut_off(number) => {
                    extent.gaps.push(gaps::between(
                        slice.covered - UNSEALED,
                        next.began,
                        self.reason_for_a_hole(),
                    ));
                }
                Some(_) => {}
            }
        }
        extent
    }

    pub(crate) fn evictions(&self) -> impl Iterator<Item = Gap> {
        self.slices.values().flat_map(|slice| slice.eviction_gaps())
    }

    /// Widens `window` to whole buckets, and an edge that cuts a compacted slice to a whole hour.
    pub(crate) fn align(&self, window: Window) -> Window {
        let (fine, coarse) = (bucket::align(window), bucket::align_to_hours(window));
        let cuts =
            |edge| self.slices.values().any(|slice| slice.form == Form::Compacted && slice.is_cut_at(edge));
        if fine.since >= fine.until {
            return fine;
        }
        Window {
            since: if cuts(fine.since) { coarse.since } else { fine.since },
            until: if cuts(fine.until) { coarse.until } else { fine.until },
        }
    }

    fn reason_for_a_hole(&self) -> &'static str {
        if self.catalog.copy.is_some() { gaps::NOT_COPIED } else { Gap::DAMAGED }
    }

    /// Adds the gap after the newest readable slice, unless it is being written.
    fn end_with(&self, number: u32, slice: &Metadata, extent: &mut Extent) {
        if let Some(mut gap) = self.catalog.copy.as_ref().map(|copy| copy.last_gap()) {
            if self.is_cut_off(number) {
                gap = gaps::between(slice.covered - UNSEALED, Timestamp::MAX, gaps::NOT_COPIED);
            }
            extent.until = gap.from;
            return extent.gaps.push(gap);
        }
        let folder = &self.catalog.folder;
        let coverage = Coverage::read(folder, number, slice);
        extent.until = coverage.until;
        let (from, reason) = match coverage.state {
            _ if self.is_cut_off(number) => (slice.covered - UNSEALED, Gap::DAMAGED),
            _ if slice.is_damaged => (slice.covered - IN_FLIGHT, Gap::DAMAGED),
            State::Running if folder.has_writer() => return extent.is_recording = true,
            State::Failing if folder.has_writer() => (coverage.sure_until(), gaps::FAILING),
            _ => (coverage.sure_until(), gaps::STOPPED),
        };
        extent.gaps.push(gaps::between(from, Timestamp::MAX, reason));
    }
}
