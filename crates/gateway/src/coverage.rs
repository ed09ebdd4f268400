//! The times that the logs cover.

use std::time::Duration;

use podwire_model::{Timestamp, When, Window};

/// Files that are no further apart follow one another.
const SEAM: Duration = Duration::from_secs(300);

/// Each file covers the time from its earliest line to its latest.
#[derive(Default)]
pub(crate) struct Coverage(Vec<Window>);

impl Coverage {
    pub(crate) fn add(&mut self, file: Option<Window>) {
        self.0.extend(file);
        self.0 = merged(std::mem::take(&mut self.0), SEAM);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What to say if the time, give or take its tolerance, is not inside it.
    pub(crate) fn lack(&self, when: When) -> Option<String> {
        let named = when.named();
        let covers = |span: &Window| {
            span.since - when.within <= named.last() && named.since < span.until + when.within
        };
        // All of a range must be there, but one unit of a time is a moment.
        let covers_all = |span: &Window| {
            let allowance = when.within + Duration::from_secs(1);
            span.since - allowance <= named.since && named.until <= span.until + allowance
        };
        if self.0.iter().any(|span| covers(span) && covers_all(span)) {
            return None;
        }
        let distance = |span: &&Window| span.since.since(named.since).max(named.since.since(span.until));
        Some(self.0.iter().min_by_key(distance).map_or_else(
            || "the gateway's log is empty".to_owned(),
            |span| {
                let all_of = if covers(span) { "all of " } else { "" };
                let (first, last) = (span.since, span.last());
                format!("the gateway's log does not cover {all_of}that time: it runs from {first} to {last}")
            },
        ))
    }
}

pub(crate) fn widen(span: &mut Option<Window>, first: Timestamp, last: Timestamp) {
    let new = Window::through(first, last);
    *span = Some(
        span.map_or(new, |old| Window { since: old.since.min(new.since), until: old.until.max(new.until) }),
    );
}

/// In order, with those that are at most `seam` apart joined.
pub(crate) fn merged(mut windows: Vec<Window>, seam: Duration) -> Vec<Window> {
    windows.sort_unstable_by_key(|window| window.since);
    windows.dedup_by(|next, earlier| {
        let is_joined = next.since <= earlier.until + seam;
        if is_joined {
            earlier.until = earlier.until.max(next.until);
        }
        is_joined
    });
    windows
}
