//! The 60 s buckets that counts belong to.

use podwire_model::{Timestamp, Window};

const BUCKET_MILLIS: i64 = 60_000;

/// The bucket of `time`, in minutes since the Unix epoch.
pub(crate) fn of(time: Timestamp) -> i64 {
    time.millis() / BUCKET_MILLIS
}

/// Widens `window` to whole buckets.
pub(crate) fn align(window: Window) -> Window {
    let past_the_last = (window.until.millis() + BUCKET_MILLIS - 1) / BUCKET_MILLIS;
    Window {
        since: Timestamp::from_millis(of(window.since) * BUCKET_MILLIS),
        until: Timestamp::from_millis(past_the_last * BUCKET_MILLIS),
    }
}
