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

    /// Comes before a namespace's name, where that is the tenant of [`Self::evicted`].
    pub const OF_NAMESPACE: &str = "namespace ";
    /// Allows for a hub's clock and an agent's to differ.
    const PRESENT: Duration = Duration::from_secs(60);
    const EVICTED: [&str; 2] = ["records of ", " were evicted to stay within --max-disk"];

    pub fn evicted(tenant: &str, from: Timestamp, to: Timestamp) -> Self {
        Self { from, to, reason: Self::EVICTED.join(tenant) }
    }

    pub(crate) fn evicted_tenant(&self) -> Option<&str> {
        let (_, tenant) = self.reason.strip_suffix(Self::EVICTED[1])?.split_once(Self::EVICTED[0])?;
        Some(tenant)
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
