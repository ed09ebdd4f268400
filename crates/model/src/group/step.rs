//! The length of the steps into which totals over time are cut.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::{ParseError, Timestamp};

const UNITS: [(char, u32); 3] = [('d', 24 * 60), ('h', 60), ('m', 1)];

/// A user's steps are whole minutes, as the history's buckets are, and are counted from the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    millis: i64,
    origin: Timestamp,
}

impl Step {
    /// Steps from `origin` on, after one that has all the time before it.
    pub fn counted_from(origin: Timestamp, length: Duration) -> Self {
        Self {
            millis: (Timestamp::MIN + length).millis().max(1),
            origin: origin.max(Timestamp::from_millis(1)),
        }
    }

    pub fn length(self) -> Duration {
        Duration::from_millis(self.millis.cast_unsigned())
    }

    pub fn origin(self) -> Timestamp {
        self.origin
    }

    pub fn is_whole_hours(self) -> bool {
        self.origin == Timestamp::MIN && self.millis % 3_600_000 == 0
    }

    /// The beginning of the step that `time` is in.
    pub fn start(self, time: Timestamp) -> Timestamp {
        Timestamp::from_millis(self.numbered_start(time.millis()).1)
    }

    /// The same in milliseconds, after a number that neighbouring steps do not share.
    #[inline]
    pub fn numbered_start(self, millis: i64) -> (u64, i64) {
        let Ok(after) = u64::try_from(millis.saturating_sub(self.origin.millis())) else {
            return (u64::MAX, 0);
        };
        let number = after / self.millis.cast_unsigned();
        (number, self.origin.millis() + number.cast_signed() * self.millis)
    }

    /// When a connection counts as having begun. One that was still in use at the origin belongs to the first step.
    #[inline]
    pub fn beginning(self, start: Timestamp, last_seen: Timestamp) -> Timestamp {
        if last_seen >= self.origin { start.max(self.origin) } else { start }
    }
}

impl FromStr for Step {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let counted = || {
            let (length, origin) = text.split_once("ms@")?;
            Some(Self::counted_from(origin.parse().ok()?, Duration::from_millis(length.parse().ok()?)))
        };
        let read = |(unit, minutes)| text.strip_suffix(unit)?.parse::<u32>().ok()?.checked_mul(minutes);
        let minutes =
            UNITS.into_iter().find_map(read).filter(|minutes| (1..=366 * 24 * 60).contains(minutes));
        minutes
            .map(|minutes| Self { millis: i64::from(minutes) * 60_000, origin: Timestamp::MIN })
            .or_else(counted)
            .ok_or_else(|| ParseError::new(text, "a step from 1m to 366d, as in time:5m, time:1h or time:1d"))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.origin != Timestamp::MIN {
            return write!(f, "{}ms@{}", self.millis, self.origin);
        }
        let whole = (self.millis / 60_000) as u32;
        let (unit, minutes) =
            UNITS.into_iter().find(|(_, minutes)| whole.is_multiple_of(*minutes)).unwrap_or(('m', 1));
        write!(f, "{}{unit}", whole / minutes)
    }
}
