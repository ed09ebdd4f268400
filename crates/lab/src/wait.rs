//! Deadlines, and waiting for conditions.

use std::time::{Duration, Instant};

use crate::Must;

pub(crate) const SLOWDOWN: &str = "PODWIRE_LAB_SLOWDOWN";

/// The bound on every wait in the lab: 30 s, times `PODWIRE_LAB_SLOWDOWN` where that is set.
pub fn patience() -> Duration {
    let factor = std::env::var(SLOWDOWN)
        .map_or(1, |text| text.parse().must(format_args!("read {SLOWDOWN}={text} as a whole number")));
    Duration::from_secs(30) * factor.max(1)
}

/// Calls `check` until it gives a value. Panics, naming `what`, after [`patience`].
#[track_caller]
pub fn wait_for<T>(what: &str, check: impl FnMut() -> Option<T>) -> T {
    wait_longer_for(1, what, check)
}

/// [`wait_for`], with `factor` times the patience.
#[track_caller]
pub fn wait_longer_for<T>(factor: u32, what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + patience() * factor;
    let mut pause = Duration::from_millis(2);
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "waited {:?} in vain for {what}", patience() * factor);
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

/// [`wait_for`], for a condition that has no value.
#[track_caller]
pub fn wait_until(what: &str, mut check: impl FnMut() -> bool) {
    wait_for(what, || check().then_some(()));
}
