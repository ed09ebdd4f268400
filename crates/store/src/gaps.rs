//! Gaps in a slice, and the rule that merges them.

use std::time::Duration;

use podwire_model::{Gap, Timestamp, Window};

use crate::connection::Span;

pub(crate) const STOPPED: &str = "agent stopped";
pub(crate) const NOT_COPIED: &str = "its history of this time has not reached the bucket";
pub(crate) const FUTURE: &str = "in the future";
pub(crate) const FAILING: &str = "the history cannot be written";

/// Gaps of one reason this close together are one: a fault is reported once in each write.
const ADJACENT: Duration = Duration::from_secs(1);
/// Past this many in a slice, a gap widens the latest of its reason, however far off that is.
const MAX_PER_SLICE: usize = 256;

pub(crate) fn store(stored: &mut Vec<Gap>, gap: &Gap) {
    let (gap, is_full) = (between(gap.from, gap.to, &gap.reason), stored.len() >= MAX_PER_SLICE);
    match stored.iter_mut().rfind(|each| each.reason == gap.reason) {
        Some(last) if is_full || last.from <= gap.to + ADJACENT && gap.from <= last.to + ADJACENT => {
            (last.from, last.to) = (last.from.min(gap.from), last.to.max(gap.to));
        }
        _ => stored.push(gap),
    }
}

pub(crate) fn damaged(span: Span) -> Gap {
    between(span.earliest, span.latest, Gap::DAMAGED)
}

/// The gap between two times, which a stepped clock may have put in either order.
pub(crate) fn between(one: Timestamp, other: Timestamp, reason: &str) -> Gap {
    Gap { from: one.min(other), to: one.max(other), reason: reason.to_owned() }
}

/// Those that touch `window`, merged. One that reaches to an end of time ends at the window's edge.
pub(crate) fn touching(gaps: Vec<Gap>, window: Window) -> Vec<Gap> {
    let mut gaps = merged(gaps);
    gaps.retain(|gap| gap.touches(window));
    for gap in &mut gaps {
        if gap.from == Timestamp::MIN {
            gap.from = window.since;
        }
        if gap.to == Timestamp::MAX {
            gap.to = window.until;
        }
    }
    gaps
}

/// Joins adjacent gaps of one reason, and puts the oldest first.
pub(crate) fn merged(mut gaps: Vec<Gap>) -> Vec<Gap> {
    gaps.sort_by(|one, other| (&one.reason, one.from).cmp(&(&other.reason, other.from)));
    gaps.dedup_by(|next, kept| {
        let joins = next.reason == kept.reason && next.from <= kept.to + ADJACENT;
        if joins {
            kept.to = kept.to.max(next.to);
        }
        joins
    });
    gaps.sort_by_key(|gap| (gap.from, gap.to));
    gaps
}
