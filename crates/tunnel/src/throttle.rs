//! Keeps a fault that repeats from flooding the log.

use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_secs(10);
const LINES_A_PERIOD: u32 = 5;

/// One kind of log line.
#[derive(Default)]
pub(crate) struct Throttle {
    since: Option<Instant>,
    written: u32,
    skipped: u64,
}

impl Throttle {
    /// If a line may be written, how many were skipped before it.
    pub(crate) fn admit(&mut self, now: Instant) -> Option<u64> {
        if self.since.is_none_or(|since| now >= since + PERIOD) {
            (self.since, self.written) = (Some(now), 0);
        }
        if self.written == LINES_A_PERIOD {
            self.skipped += 1;
            return None;
        }
        self.written += 1;
        Some(std::mem::take(&mut self.skipped))
    }
}

/// `throttled!(throttle, now, warn, fields…, "message")`
macro_rules! throttled {
    ($throttle:expr, $now:expr, $level:ident, $($line:tt)+) => {
        if let Some(skipped) = $throttle.admit($now) {
            tracing::$level!(lines_skipped = (skipped > 0).then_some(skipped), $($line)+);
        }
    };
}
pub(crate) use throttled;
