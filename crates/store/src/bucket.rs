//! The 60 s buckets that counts belong to, and the hours of rollups and compacted slices.

use podwire_model::{Timestamp, Window};

pub(crate) const ALL_TIME: Window = Window { since: Timestamp::MIN, until: Timestamp::MAX };

const BUCKET_MILLIS: i64 = 60_000;
const HOUR_MILLIS: i64 = 3_600_000;

/// The bucket of `time`, in minutes since the Unix epoch.
pub(crate) fn of(time: Timestamp) -> i64 {
    time.millis() / BUCKET_MILLIS
}

/// The beginning of the bucket that `time` is in.
pub(crate) fn start(time: Timestamp) -> Timestamp {
    Timestamp::from_millis(of(time) * BUCKET_MILLIS)
}

/// The beginning of the hour that `time` is in.
pub(crate) fn hour(time: Timestamp) -> Timestamp {
    Timestamp::from_millis(time.millis() / HOUR_MILLIS * HOUR_MILLIS)
}

/// Widens `window` to whole buckets.
pub(crate) fn align(window: Window) -> Window {
    widen(window, BUCKET_MILLIS)
}

pub(crate) fn align_to_hours(window: Window) -> Window {
    widen(window, HOUR_MILLIS)
}

fn widen(window: Window, step: i64) -> Window {
    let down = |millis: i64| Timestamp::from_millis(millis / step * step);
    Window { since: down(window.since.millis()), until: down(window.until.millis() + step - 1) }
}
