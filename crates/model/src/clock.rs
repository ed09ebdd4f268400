//! The two clocks that the kernel stamps things with.

use std::time::Duration;

use crate::Timestamp;

/// One moment on both clocks. eBPF stamps with the monotonic one and conntrack with the wall's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clock {
    pub monotonic: Duration,
    /// Since the Unix epoch.
    pub wall: Duration,
}

impl Clock {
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
