//! Times for which the record is incomplete.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Timestamp, Window};

/// A span in which connections or counts may be missing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    pub from: Timestamp,
    pub to: Timestamp,
    pub reason: String,
}

impl Gap {
    /// The reason of the gap that every history begins with.
    pub const BEFORE_HISTORY: &str = "before the history began";
    pub const DAMAGED: &str = "a history file is damaged or missing";
    /// Some connections have no record, though those that have one are whole. It can last for as long as the agent
    /// runs, so it counts only against `whois`.
    pub const PASSING_UNSEEN: &str = "connections pass this node with no socket or conntrack entry";
    /// The same, where the data plane could do so and no sample has shown it. Such connections are too few to cast
    /// doubt on a match at the very port.
    pub const MAYBE_PASSING_UNSEEN: &str =
        "samples cannot rule out that connections pass this node with no socket or conntrack entry";
    /// See [`Scope::might_own`](crate::Scope::might_own).
    pub const UNNAMED: &str = "a connection matches whose pod the runtime has not named, and it may be yours";
    /// The reason of [`Self::not_held`].
    pub const NOT_HELD: &str = "the address is not known to have been ours then";

    /// Sockets still get their translations, by look-ups.
    pub const EVENTS_LOST: &str = "conntrack events were dropped";
    pub const STOOD_STILL: &str = "the agent stood still, so the bytes of this time count at its end";
    /// Ends the reason for nodes outside the agents' DaemonSet. It lasts for good, and the other nodes' totals are whole.
    pub const NO_AGENT: &str = "can have no agent";
    /// Begins the reason of [`Self::unplaced`].
    const UNPLACED: &str = "some peers are unknown, so ";

    /// Comes before a namespace's name, where that is an [`Identity::tenant`](crate::Identity::tenant).
    pub(crate) const OF_NAMESPACE: &str = "namespace ";
    /// Allows for a hub's clock and an agent's to differ.
    const PRESENT: Duration = Duration::from_secs(60);
    const EVICTED: [&str; 2] = ["records of ", " were evicted to stay within --max-disk"];

    const SUMMARISED: [&str; 2] =
        ["connections of ", " were too many, and some are summaries, whose bytes may count at both ends"];
    const UNCOUNTED: [&str; 2] = ["connections of ", " were too many, and some are summaries with no counts"];

    pub fn evicted(tenant: &str, from: Timestamp, to: Timestamp) -> Self {
        Self { from, to, reason: Self::EVICTED.join(tenant) }
    }

    /// The only one whose records it touches.
    pub(crate) fn tenant(&self) -> Option<&str> {
        [Self::EVICTED, Self::SUMMARISED, Self::UNCOUNTED].into_iter().find_map(|words| self.tenant_in(words))
    }

    fn tenant_in(&self, [before, after]: [&str; 2]) -> Option<&str> {
        Some(self.reason.strip_suffix(after)?.split_once(before)?.1)
    }

    /// While a tenant has [summaries](crate::Record::summary).
    pub fn of_summaries(tenant: &str, has_counts: bool, from: Timestamp, to: Timestamp) -> Self {
        Self { from, to, reason: if has_counts { Self::SUMMARISED } else { Self::UNCOUNTED }.join(tenant) }
    }

    /// Of a total in which `bytes` came from peers that may have counted them too.
    pub fn unplaced(bytes: u64, window: Window) -> Self {
        let reason = format!("{}up to {bytes} bytes may be counted twice, or not at all", Self::UNPLACED);
        Self { from: window.since, to: window.until, reason }
    }

    /// Whether it is a time that totals lack. If not, its reason says what it can change.
    pub fn leaves_time_out(&self) -> bool {
        self.tenant_in(Self::SUMMARISED).is_none()
            && !self.reason.contains(Self::UNPLACED)
            && !self.reason.ends_with(Self::NO_AGENT)
    }

    /// If not, it bears only on counts. A summary is a candidate by itself.
    pub fn can_hide_an_owner(&self) -> bool {
        (self.leaves_time_out() || self.reason.ends_with(Self::NO_AGENT))
            && self.tenant_in(Self::UNCOUNTED).is_none()
            && !self.reason.ends_with(Self::STOOD_STILL)
    }

    /// Whether every socket's connection has its record all the same.
    pub fn spares_sockets(&self) -> bool {
        self.is_passing_unseen() || self.reason.ends_with(Self::EVENTS_LOST)
    }

    /// A part of a question's time in which its address may have been someone else's.
    pub fn not_held(part: Window) -> Self {
        Self { from: part.since, to: part.last(), reason: Self::NOT_HELD.to_owned() }
    }

    /// Whether its reason is [`Self::PASSING_UNSEEN`] or [`Self::MAYBE_PASSING_UNSEEN`], before which a hub puts
    /// the node's name.
    pub fn is_passing_unseen(&self) -> bool {
        self.reason.ends_with(Self::PASSING_UNSEEN)
    }

    /// Equal for two gaps of which a query that `began` then need tell only one. A gap grows with the clock if it reaches
    /// the present, and damage also as more of it is found.
    pub fn key(&self, began: Timestamp) -> (Timestamp, String, Option<Timestamp>) {
        let is_past_damage = self.reason.ends_with(Self::DAMAGED) && self.to + Self::PRESENT < began;
        (self.from, self.reason.clone(), is_past_damage.then_some(self.to))
    }

    pub fn touches(&self, window: Window) -> bool {
        self.from < window.until && self.to >= window.since
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_is_told_again_if_it_reaches_further_but_not_as_the_clock_moves_on() {
        let at = |second: i64| Timestamp::from_millis(1000 * second);
        let key = |to| Gap { from: at(0), to: at(to), reason: Gap::DAMAGED.to_owned() }.key(at(1000));
        assert_ne!(key(100), key(200));
        assert_ne!(key(100), key(1000));
        assert_eq!(key(1000), key(1005));
    }
}
