//! The question "whose connection is this?".

mod answer;
mod fit;
mod inquiry;
mod matches;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::answer::{Answer, Holder, Verdict};
pub use self::fit::{Doubt, Fit};
pub use self::inquiry::{Inquiry, Reading, Tenure};
pub use self::matches::{Match, Matches, OwnerKey};
use crate::{Direction, Endpoint, ParseError, Proto, Record, Timestamp, Window};

/// A connection as someone else saw it. At least one of its ends is given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Question {
    /// Our end.
    pub address: Option<Endpoint>,
    /// Their end, or [its port alone](Endpoint::is_a_port_alone).
    pub peer: Option<Endpoint>,
    pub proto: Option<Proto>,
    /// Without it, the question is about the connections that are open now.
    pub when: Option<When>,
}

/// A time as someone else's clock had it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct When {
    pub at: Timestamp,
    /// A time means all of its last unit, so `14:02` lasts a minute from `at` on.
    pub length: Duration,
    /// How far that clock may be from ours, either way.
    pub within: Duration,
}

impl When {
    pub const DEFAULT_WITHIN: Duration = Duration::from_secs(30);
    /// How far from its window a record still shows that an address was in use here.
    const AROUND: Duration = Duration::from_secs(60);

    /// The one millisecond `at`.
    pub fn new(at: Timestamp, within: Duration) -> Self {
        Self { at, length: Duration::from_millis(1), within }
    }

    /// The last unit of the time of day that `clock` begins with, as in `14`, `1402` or `14:02:03.5`. Each of its
    /// hour, minute and second has two digits.
    pub fn last_unit(clock: &str) -> Duration {
        let written = clock.chars().take_while(|c| c.is_ascii_digit() || matches!(c, ':' | '.' | ','));
        Duration::from_millis(match written.filter(char::is_ascii_digit).count() {
            ..=2 => 3_600_000,
            3..=4 => 60_000,
            5..=6 => 1000,
            7 => 100,
            8 => 10,
            _ => 1,
        })
    }

    /// All that the time itself can mean.
    pub fn named(self) -> Window {
        Window { since: self.at, until: self.at + self.length }
    }

    /// The same with the tolerance, which is what is searched.
    pub fn window(self) -> Window {
        Window { since: self.at - self.within, until: self.named().until + self.within }
    }

    /// The time in which an address's use, or the node's hold on it, bears on the answer.
    pub fn around(self) -> Window {
        Self { within: self.within.saturating_add(Self::AROUND), ..self }.window()
    }

    /// How far the connection's life is from the time. Zero if it was open then.
    pub fn distance(self, record: &Record) -> Duration {
        let ended_before = record.end.map_or(Duration::ZERO, |end| self.at.since(end));
        record.start.since(self.named().last()).max(ended_before)
    }
}

/// An address that a cloud translates, one to one, to an address of the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PublicAddress {
    pub outside: IpAddr,
    pub inside: IpAddr,
}

impl FromStr for PublicAddress {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let ip =
            |part: &str| part.parse::<Endpoint>().ok().filter(|end| end.port.is_none()).map(|end| end.ip);
        text.split_once('=')
            .and_then(|(outside, inside)| Some(Self { outside: ip(outside)?, inside: ip(inside)? }))
            .ok_or_else(|| {
                ParseError::new(text, "a pair of addresses, OUTSIDE=INSIDE, such as 203.0.113.9=10.0.0.4")
            })
    }
}

impl Question {
    /// The peer, if its address is given.
    pub fn addressed_peer(&self) -> Option<Endpoint> {
        self.peer.filter(|peer| !peer.is_a_port_alone())
    }

    /// The same about the node's own address, if the one that is asked about is among `public`.
    pub fn behind(self, public: &[PublicAddress]) -> Option<(Self, PublicAddress)> {
        let address = self.address?;
        let pair = *public.iter().find(|pair| pair.outside == address.ip)?;
        Some((Self { address: Some(Endpoint { ip: pair.inside, ..address }), ..self }, pair))
    }

    /// Whether the far side of `record` would describe it this way, if its ends are as the agent believes.
    /// [`Self::fit`] has the whole rule.
    pub fn matches(&self, record: &Record) -> bool {
        let far_ends = [record.remote, record.true_remote()];
        self.fits(record, record.seen_as(), &far_ends)
            || (record.direction == Direction::Forward && self.fits(record, record.remote, &[record.local]))
    }

    fn fits(&self, record: &Record, ours: Endpoint, theirs: &[Endpoint]) -> bool {
        self.fits_proto_and_time(record) && self.fits_ends(ours, theirs)
    }

    fn fits_proto_and_time(&self, record: &Record) -> bool {
        self.proto.is_none_or(|asked| asked == record.proto)
            && self.when.is_none_or(|when| when.distance(record) <= when.within)
    }

    fn fits_ends(&self, ours: Endpoint, theirs: &[Endpoint]) -> bool {
        self.address.is_none_or(|asked| asked.covers(ours))
            && self.peer.is_none_or(|asked| theirs.iter().any(|end| asked.covers_peer(*end)))
    }
}
