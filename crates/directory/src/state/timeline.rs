//! Wall-clock times, made to run only forwards.

use std::ops::Add;
use std::time::Duration;

use podwire_model::Timestamp;

/// How far a time may be ahead of the latest tick and still be the present.
const PRESENT: Duration = Duration::from_secs(3);

/// A wall-clock time, plus all that the clock had been set back by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Moment(Timestamp);

impl Moment {
    pub(super) fn since(self, earlier: Self) -> Duration {
        self.0.since(earlier.0)
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0 + duration)
    }
}

#[derive(Debug, Default)]
pub(super) struct Timeline {
    now: Timestamp,
    offset: Duration,
    /// The clock's last reading before it was set back, and the offset until then.
    before_step: Option<(Timestamp, Duration)>,
}

impl Timeline {
    pub(super) fn advance(&mut self, now: Timestamp) -> Moment {
        let step = self.now.since(now);
        // A small correction must not hide a large one whose times are still asked about.
        if step > PRESENT {
            self.before_step = Some((self.now, self.offset));
        }
        self.offset += step;
        self.now = now;
        self.moment(now)
    }

    pub(super) fn present(&self) -> Moment {
        self.moment(self.now)
    }

    /// A time in the future that the clock has shown before was read before the step.
    pub(super) fn moment(&self, time: Timestamp) -> Moment {
        match self.before_step {
            Some((last, offset)) if time > self.now + PRESENT && time <= last + PRESENT => {
                Moment(time + offset)
            }
            _ => Moment(time + self.offset),
        }
    }
}
