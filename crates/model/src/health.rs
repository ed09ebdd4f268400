//! How one connection fared.

use std::num::NonZeroU32;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Outcome, Record, is_false, named_enum};

/// A time in microseconds, to two digits. No more can be measured, and equal values store and add up cheaply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Micros(pub NonZeroU32);

impl Micros {
    /// Of about 70 minutes.
    const MAX: u32 = 4_200_000_000;

    pub fn of(time: Duration) -> Self {
        let micros = u32::try_from(time.as_micros()).map_or(Self::MAX, |micros| micros.min(Self::MAX));
        let unit = 10_u32.pow(micros.max(10).ilog10() - 1);
        Self(NonZeroU32::new((micros + unit / 2) / unit * unit).unwrap_or(NonZeroU32::MIN))
    }

    pub fn get(self) -> u32 {
        self.0.get()
    }

    /// Such as `85us`, `1.2ms` or `3s`.
    pub fn text(micros: u32) -> String {
        match micros {
            ..1000 => format!("{micros}us"),
            1000..1_000_000 => format!("{}ms", f64::from(micros) / 1e3),
            _ => format!("{}s", f64::from(micros) / 1e6),
        }
    }
}

/// What a socket showed of its connection. Unlike its names, this changes as the connection goes on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signs {
    /// From the first SYN until this end was connected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connect_us: Option<Micros>,
    /// The kernel's smoothed round trip, at the latest packet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rtt_us: Option<Micros>,
    /// From the client's first byte to the server's first, as this end saw them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub response_us: Option<Micros>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended_by: Option<EndedBy>,
    /// It was refused, went unanswered, was cut off, or got an error from DNS.
    #[serde(default, skip_serializing_if = "is_false")]
    pub failed: bool,
}

named_enum! {
    /// How an established TCP connection ended.
    EndedBy, "one of close, client-reset, server-reset, reset or timeout" {
        Close = "close",
        ClientReset = "client-reset",
        ServerReset = "server-reset",
        /// Nobody saw which end was the client.
        Reset = "reset",
        Timeout = "timeout",
    }
}

impl EndedBy {
    /// As a filter, a reset is one by either end.
    pub fn includes(self, other: Self) -> bool {
        self == other || self == Self::Reset && matches!(other, Self::ClientReset | Self::ServerReset)
    }
}

named_enum! {
    /// The code of a DNS answer that is an error.
    DnsError, "one of nxdomain, servfail, refused, formerr, notimp or other" {
        NxDomain = "nxdomain",
        ServFail = "servfail",
        Refused = "refused",
        FormErr = "formerr",
        NotImp = "notimp",
        Other = "other",
    }
}

/// OpenShift's resolvers listen on the second, behind a Service at the first.
pub fn is_a_resolvers_port(port: u16) -> bool {
    matches!(port, 53 | 5353)
}

impl Record {
    /// A record of the first release tells only of refusals.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.signs.failed || self.outcome == Outcome::Refused
    }

    /// The segments that this end sent again. They are known where its round trip is.
    #[inline]
    pub fn retransmits(&self) -> Option<u64> {
        Some(self.counts?.retransmits).filter(|count| *count > 0 || self.signs.rtt_us.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_rounded_to_two_digits_and_is_never_zero() {
        for (micros, kept) in
            [(0, 1), (7, 7), (99, 99), (104, 100), (995, 1000), (12_345, 12_000), (1 << 40, Micros::MAX)]
        {
            assert_eq!(Micros::of(Duration::from_micros(micros)).get(), kept);
        }
    }
}
