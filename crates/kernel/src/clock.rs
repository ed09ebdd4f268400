//! The two clocks that the kernel stamps things with, read together.

use std::time::Duration;

use podwire_model::Timestamp;
use rustix::time::{ClockId, clock_gettime};

/// One moment on both clocks. eBPF stamps with the monotonic one and conntrack with the wall's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clock {
    pub monotonic: Duration,
    /// Since the Unix epoch.
    pub wall: Duration,
}

impl Clock {
    /// Joining a socket to its conntrack entry needs the offset between the clocks to within microseconds,
    /// so of three readings this takes the one that was least interrupted.
    pub fn now() -> Self {
        let read = |id| Duration::try_from(clock_gettime(id)).unwrap_or_default();
        let sample = || {
            let (before, wall, after) =
                (read(ClockId::Monotonic), read(ClockId::Realtime), read(ClockId::Monotonic));
            (after.saturating_sub(before), Self { monotonic: after, wall })
        };
        let better = |a: (Duration, Self), b: (Duration, Self)| if b.0 < a.0 { b } else { a };
        better(better(sample(), sample()), sample()).1
    }

    pub fn timestamp(self) -> Timestamp {
        Timestamp::MIN + self.wall
    }

    /// The wall-clock time of a monotonic one.
    pub fn timestamp_of(self, monotonic: Duration) -> Timestamp {
        Timestamp::MIN + self.wall.saturating_add(monotonic).saturating_sub(self.monotonic)
    }

    /// The monotonic time of a past wall-clock one.
    pub fn monotonic_of(self, wall: Duration) -> Duration {
        self.monotonic.saturating_add(wall).saturating_sub(self.wall)
    }
}

/// A number that changes with each boot, after which socket cookies repeat.
pub fn boot_id() -> Option<u64> {
    let uuid = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    u64::from_str_radix(uuid.replace('-', "").get(..16)?, 16).ok()
}
