//! The pauses between attempts.

use std::time::Duration;

/// Pauses that double up to a limit, each [`jittered`].
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    last: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, last: Duration::ZERO }
    }

    /// How long to wait after one more failure.
    pub fn pause(&mut self) -> Duration {
        self.last = (self.last * 2).max(self.first).min(self.longest);
        jittered(self.last)
    }

    pub fn reset(&mut self) {
        self.last = Duration::ZERO;
    }

    pub fn is_failing(&self) -> bool {
        !self.last.is_zero()
    }
}

/// From half of `longest` to all of it, so that a fleet that failed together does not come back together.
pub fn jittered(longest: Duration) -> Duration {
    longest.mul_f64(0.5 + fastrand::f64() / 2.0)
}

#[test]
fn pauses_double_up_to_the_limit_and_start_again() {
    let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(10));
    for _ in 0..2 {
        for most in [2, 4, 8, 10, 10].map(Duration::from_secs) {
            assert!((most / 2..=most).contains(&backoff.pause()));
        }
        backoff.reset();
    }
}
