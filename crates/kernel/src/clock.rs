//! Reads the kernel's two clocks together.

use std::time::Duration;

use podwire_model::Clock;
use rustix::time::{ClockId, clock_gettime};

/// Joining a socket to its conntrack entry needs the offset between the clocks to within microseconds,
/// so of three readings this takes the one that was least interrupted.
pub fn read_clock() -> Clock {
    let read = |id| Duration::try_from(clock_gettime(id)).unwrap_or_default();
    let sample = || {
        let (before, wall, after) =
            (read(ClockId::Monotonic), read(ClockId::Realtime), read(ClockId::Monotonic));
        (after.saturating_sub(before), Clock { monotonic: after, wall })
    };
    let better = |a: (Duration, Clock), b: (Duration, Clock)| if b.0 < a.0 { b } else { a };
    better(better(sample(), sample()), sample()).1
}

/// A number that changes with each boot, after which socket cookies repeat.
pub fn boot_id() -> Option<u64> {
    let uuid = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    u64::from_str_radix(uuid.replace('-', "").get(..16)?, 16).ok()
}
