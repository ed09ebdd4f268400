//! The health of a group of connections, in a form that merges exactly.

use serde::{Deserialize, Serialize};

use crate::{Counted, Direction, Outcome, Query, Timestamp, named_enum};

named_enum! {
    /// What a total has beside its traffic.
    Measure, "one of traffic, health, trends or failures" {
        Traffic = "traffic",
        /// A [`GroupHealth`].
        Health = "health",
        /// The [`Vitals`] themselves, for `podwire health`. Times have one digit, and a response is without its round
        /// trip. Each row is judged as it was written, so a filter on how connections ended may miss their bytes.
        Trends = "trends",
        /// The same with no times, which is quicker.
        Failures = "failures",
    }
}

impl Measure {
    pub fn is_internal(self) -> bool {
        matches!(self, Self::Trends | Self::Failures)
    }
}

/// How often each time was seen, in microseconds and in order. Times are rounded, so there are few.
#[derive(Clone, Debug, Default, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Histogram {
    times: Vec<(u32, u64)>,
    /// A bit for each time of one digit that it has been given. The bits below tell a time's place, with no search.
    #[serde(skip)]
    digits: [u64; 2],
}

impl PartialEq for Histogram {
    fn eq(&self, other: &Self) -> bool {
        self.times == other.times
    }
}

impl Histogram {
    /// More than there are times of two digits.
    const MAX_TIMES: usize = 1024;

    #[inline]
    pub fn add(&mut self, micros: u32, count: u64) {
        let place = self.times.partition_point(|(known, _)| *known < micros);
        let is_full = self.times.len() >= Self::MAX_TIMES;
        match self.times.get_mut(place) {
            Some((known, seen)) if *known == micros || is_full => *seen = seen.saturating_add(count),
            None if is_full => {}
            _ => self.times.insert(place, (micros, count)),
        }
    }

    /// Rounds a time above zero down to one digit.
    #[inline(always)]
    fn add_roughly(&mut self, micros: u32) {
        const POWERS: [u32; 10] =
            [1, 10, 100, 1000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000, 1_000_000_000];
        let power = micros.ilog10();
        let digit = micros / POWERS[power as usize];
        let (rounded, bit) = (digit * POWERS[power as usize], 1_u128 << (power * 9 + digit));
        let digits = u128::from(self.digits[1]) << 64 | u128::from(self.digits[0]);
        match self.times.get_mut((digits & (bit - 1)).count_ones() as usize) {
            Some((known, seen)) if *known == rounded => *seen = seen.saturating_add(1),
            _ => {
                self.digits = [(digits | bit) as u64, ((digits | bit) >> 64) as u64];
                self.add(rounded, 1);
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        if self.times.is_empty()
            && other.times.len() <= Self::MAX_TIMES
            && other.times.is_sorted_by(|a, b| a.0 < b.0)
        {
            return self.clone_from(other);
        }
        other.times.iter().for_each(|(micros, count)| self.add(*micros, *count));
    }

    pub fn count(&self) -> u64 {
        self.count_from(0)
    }

    /// Of those that took at least this long.
    pub fn count_from(&self, micros: u32) -> u64 {
        self.times
            .iter()
            .filter(|(known, _)| *known >= micros)
            .fold(0, |all, (_, count)| all.saturating_add(*count))
    }

    /// The least time that this many in a hundred do not pass.
    pub fn percentile(&self, percent: u64) -> Option<u32> {
        let mut left = self.count().saturating_mul(percent).div_ceil(100);
        let reaches = |(_, count): &&(u32, u64)| {
            left = left.saturating_sub(*count);
            left == 0
        };
        self.times.iter().find(reaches).map(|(micros, _)| *micros)
    }

    #[must_use]
    pub fn tail_from(&self, micros: u32) -> Self {
        Self {
            times: self.times.iter().copied().filter(|(known, _)| *known >= micros).collect(),
            digits: [0; 2],
        }
    }
}

/// What the records of one group add up to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vitals {
    pub failures: u64,
    /// The first and the last of them.
    pub failing: Option<(Timestamp, Timestamp)>,
    pub retransmits: u64,
    /// The packets that were sent by ends whose retransmits are known.
    pub segments: u64,
    pub connect: Histogram,
    /// One for each row that has traffic, so a long connection has one a minute.
    pub rtt: Histogram,
    pub response: Histogram,
}

impl Vitals {
    pub fn merge(&mut self, other: &Self) {
        self.failures = self.failures.saturating_add(other.failures);
        other.failing.into_iter().for_each(|span| self.note_failing(span));
        self.retransmits = self.retransmits.saturating_add(other.retransmits);
        self.segments = self.segments.saturating_add(other.segments);
        self.connect.merge(&other.connect);
        self.rtt.merge(&other.rtt);
        self.response.merge(&other.response);
    }

    fn note_failing(&mut self, (first, last): (Timestamp, Timestamp)) {
        self.failing =
            Some(self.failing.map_or((first, last), |known| (known.0.min(first), known.1.max(last))));
    }
}

/// Adds rows that are alike to their [`Vitals`]. Retransmits count at the end that sent them, and all else at the end
/// that counts the connection. A time of zero is unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Meter {
    sends: bool,
    speaks: bool,
    has_failed: bool,
    is_established: bool,
    is_server: bool,
    measure: Measure,
}

impl Meter {
    /// `None` if the query asks only for traffic.
    pub fn of(query: &Query, Counted { like, share, .. }: &Counted) -> Option<Self> {
        (query.measure != Measure::Traffic).then(|| Self {
            sends: share.sent,
            speaks: share.connection,
            has_failed: like.has_failed(),
            is_established: like.outcome == Outcome::Established,
            is_server: like.direction == Direction::In,
            measure: query.measure,
        })
    }

    /// For a row whose traffic lies in the window.
    #[inline(always)]
    pub fn add_traffic(self, vitals: &mut Vitals, [sent, received, retransmits]: [u64; 3], rtt: u32) {
        if self.sends && (rtt != 0 || retransmits != 0 || self.measure == Measure::Failures) {
            vitals.retransmits = vitals.retransmits.saturating_add(retransmits);
            vitals.segments = vitals.segments.saturating_add(sent);
        }
        if self.speaks && sent | received != 0 {
            self.add_time(&mut vitals.rtt, rtt);
        }
    }

    /// For a connection's last row, whose latest packet `moved` then.
    #[inline]
    pub fn add_outcome(self, vitals: &mut Vitals, start: Timestamp, moved: Timestamp) {
        if self.speaks && self.has_failed {
            vitals.failures += 1;
            vitals.note_failing((if self.is_established { moved } else { start }, moved));
        }
    }

    /// For the last row of a connection that began in the window.
    #[inline(always)]
    pub fn add_opening(self, vitals: &mut Vitals, [connect, rtt, response]: [u32; 3]) {
        if self.speaks {
            self.add_time(&mut vitals.connect, connect);
            // A lost SYN lengthens the one, and a slow answer the other.
            let way = if connect == 0 { rtt } else { connect.min(rtt) };
            let is_beyond = self.measure == Measure::Trends && !self.is_server && response != 0;
            self.add_time(
                &mut vitals.response,
                if is_beyond { response.saturating_sub(way).max(1) } else { response },
            );
        }
    }

    #[inline(always)]
    fn add_time(self, histogram: &mut Histogram, micros: u32) {
        match self.measure {
            _ if micros == 0 => {}
            Measure::Health => histogram.add(micros, 1),
            Measure::Trends => histogram.add_roughly(micros),
            Measure::Traffic | Measure::Failures => {}
        }
    }
}

/// A share from 0 to 1, in millionths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "f64", into = "f64")]
pub struct Ratio(u32);

impl From<f64> for Ratio {
    fn from(share: f64) -> Self {
        Self((share.min(1.0) * 1e6).round() as u32)
    }
}

impl From<Ratio> for f64 {
    fn from(ratio: Ratio) -> Self {
        Self::from(ratio.0) / 1e6
    }
}

/// What a user is told of [`Vitals`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupHealth {
    pub failures: u64,
    pub retransmits: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retransmit_share: Option<Ratio>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connect_p50_us: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connect_p99_us: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rtt_p50_us: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rtt_p99_us: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub response_p50_us: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub response_p99_us: Option<u32>,
}

impl GroupHealth {
    /// Of [`Self::values`], as JSON has them.
    pub const KEYS: [&str; 9] = [
        "failures",
        "retransmits",
        "retransmit_share",
        "connect_p50_us",
        "connect_p99_us",
        "rtt_p50_us",
        "rtt_p99_us",
        "response_p50_us",
        "response_p99_us",
    ];

    /// The share is in millionths.
    pub fn values(&self) -> impl Iterator<Item = Option<u64>> + use<> {
        let rest = [self.retransmit_share.map(|share| share.0)].into_iter().chain(self.times());
        [Some(self.failures), Some(self.retransmits)]
            .into_iter()
            .chain(rest.map(|value| value.map(u64::from)))
    }

    pub fn times(&self) -> [Option<u32>; 6] {
        [
            self.connect_p50_us,
            self.connect_p99_us,
            self.rtt_p50_us,
            self.rtt_p99_us,
            self.response_p50_us,
            self.response_p99_us,
        ]
    }
}

impl From<&Vitals> for GroupHealth {
    fn from(Vitals { failures, retransmits, segments, connect, rtt, response, .. }: &Vitals) -> Self {
        Self {
            failures: *failures,
            retransmits: *retransmits,
            retransmit_share: (*segments > 0).then(|| (*retransmits as f64 / *segments as f64).into()),
            connect_p50_us: connect.percentile(50),
            connect_p99_us: connect.percentile(99),
            rtt_p50_us: rtt.percentile(50),
            rtt_p99_us: rtt.percentile(99),
            response_p50_us: response.percentile(50),
            response_p99_us: response.percentile(99),
        }
    }
}
