//! One conntrack entry, with its lifetime and who speaks for each of its ends.

use std::time::Duration;

use podwire_model::nat::Translation;
use podwire_model::{Clock, Counts, Proto, Tuple};

use crate::fair::Tenant;
use crate::table::FlowKey;

/// Rises in the order in which entries were noticed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct EntryId(u64);

impl EntryId {
    pub(super) fn advance(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

/// An end of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Initiator,
    Responder,
}

impl Side {
    pub(crate) const BOTH: [Self; 2] = [Self::Initiator, Self::Responder];
}

/// A flow's hold on its end of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    pub id: EntryId,
    pub side: Side,
}

/// An entry as one of its ends sees it. Both tuples go from that end to the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EndTuples {
    pub own: Tuple,
    pub translated: Tuple,
}

/// Who records one end.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct End {
    /// A socket has, so conntrack never will.
    pub has_socket: bool,
    pub stand_in: Option<FlowKey>,
    /// A packet from this end was seen to leave as the entry says.
    pub is_seen: bool,
}

/// Times are on the monotonic clock.
pub(crate) struct Tracked {
    /// The latest sighting.
    pub entry: Translation,
    pub born: Option<Duration>,
    pub noticed: Duration,
    /// Exact only if `entry.stopped` is there.
    pub died: Option<Duration>,
    /// Its birth was announced, so no other entry with its key came unseen just before it.
    pub was_announced: bool,
    /// Its traffic so far is older than the agent's knowledge of it, and is not recorded.
    pub is_preexisting: bool,
    /// A time at which its addresses were certainly its ends'.
    pub in_use_at: Duration,
    /// When it will expire if it stays quiet. A later deadline is a sign of traffic.
    deadline: Duration,
    /// Traffic was seen that no stand-in has been told of.
    pub has_news: bool,
    /// When that was, as nearly as can be told: halfway between the sightings around it.
    pub news_at: Duration,
    /// When `entry` was true.
    pub seen_at: Duration,
    /// It has been looked up since its birth was announced, so `entry.counts` says whether it counts.
    pub is_polled: bool,
    /// The counts that stand-ins have been given, or that are older than our knowledge.
    pub accounted: Counts,
    pub was_recorded: bool,
    /// A question fits it, so it gets a record however quiet it is.
    pub is_asked_for: bool,
    pub tenant: Tenant,
    /// When a listing last had it.
    pub listed_at: Duration,
    ends: [End; 2],
    /// The open flows that have a claim.
    pub holders: u32,
    pub is_undecided: bool,
    /// Only conntrack sees one of its ends, so the entry is looked up again and again.
    pub is_watched: bool,
}

impl Tracked {
    pub(super) fn newborn(entry: Translation, was_announced: bool, now: Clock) -> Self {
        let born = birth(&entry, now);
        Self {
            born,
            noticed: now.monotonic,
            died: None,
            was_announced,
            is_preexisting: false,
            in_use_at: born.unwrap_or(now.monotonic),
            deadline: now.monotonic + entry.expires_in,
            has_news: true,
            news_at: now.monotonic,
            seen_at: now.monotonic,
            is_polled: !was_announced,
            accounted: Counts::default(),
            was_recorded: false,
            is_asked_for: false,
            tenant: Tenant::PASSING,
            listed_at: Duration::ZERO,
            ends: Default::default(),
            holders: 0,
            is_undecided: false,
            is_watched: false,
            entry,
        }
    }

    /// `quiet` is the longest that it can have gone without a packet, to within a second.
    pub(super) fn preexisting(entry: Translation, quiet: Duration, now: Clock) -> Self {
        Self {
            is_preexisting: true,
            in_use_at: birth(&entry, now).unwrap_or(now.monotonic.saturating_sub(quiet)),
            has_news: false,
            accounted: entry.counts.unwrap_or_default(),
            ..Self::newborn(entry, false, now)
        }
    }

    pub(super) fn learn_birth(&mut self, entry: &Translation, now: Clock) {
        if self.born.is_none() {
            self.born = birth(entry, now).map(|born| born.min(self.noticed));
            self.entry.started = entry.started;
            self.in_use_at = self.born.unwrap_or(self.in_use_at);
        }
    }

    /// Takes in a later sighting of the same connection.
    pub(crate) fn update(&mut self, entry: Translation, now: Clock) {
        // The time left comes in whole seconds, and a file's may be a second old.
        const SLACK: Duration = Duration::from_secs(3);
        self.learn_birth(&entry, now);
        let deadline = now.monotonic + entry.expires_in;
        let has_changed = match entry.counts {
            Some(counts) => counts != self.entry.counts.unwrap_or_default(),
            None => deadline > self.deadline + SLACK || entry.progress != self.entry.progress,
        };
        if has_changed {
            let halfway = self.seen_at + now.monotonic.saturating_sub(self.seen_at) / 2;
            (self.has_news, self.news_at, self.deadline) = (true, halfway, deadline);
        }
        (self.is_polled, self.seen_at) = (true, now.monotonic);
        self.entry = entry;
    }

    pub(crate) fn tuples_of(&self, side: Side) -> EndTuples {
        let (original, reply) = (self.entry.key.original, self.entry.reply);
        match side {
            Side::Initiator => EndTuples { own: original, translated: reply.reversed() },
            Side::Responder => EndTuples { own: reply, translated: original.reversed() },
        }
    }

    /// The end whose socket has `tuple`.
    pub(crate) fn side_of(&self, tuple: Tuple) -> Side {
        if self.entry.key.original == tuple { Side::Initiator } else { Side::Responder }
    }

    pub(crate) fn end(&self, side: Side) -> End {
        self.ends[side as usize]
    }

    pub(crate) fn end_mut(&mut self, side: Side) -> &mut End {
        &mut self.ends[side as usize]
    }

    /// When the traffic took place that a new stand-in would record.
    pub(crate) fn time_of_news(&self) -> Duration {
        if self.has_news && (self.is_preexisting || self.was_recorded) {
            self.seen_at
        } else {
            self.in_use_at
        }
    }

    /// Whether it has gone, and with it a translation that may now be another's.
    pub(crate) fn has_lapsed(&self) -> bool {
        self.died.is_some() && self.entry.is_translated()
    }

    /// Whether something waits for its end, which no socket will show.
    pub(crate) fn end_is_awaited(&self) -> bool {
        let is_udp = self.entry.key.original.proto == Proto::UDP;
        self.holders > 0 && is_udp && self.entry.is_translated()
    }

    pub(crate) fn is_over(&self) -> bool {
        self.died.is_some() || self.entry.progress.closed
    }

    pub(super) fn is_needed(&self) -> bool {
        self.holders > 0 || self.is_undecided || self.is_watched
    }

    pub(super) fn tuples(&self) -> impl Iterator<Item = Tuple> + use<> {
        let (original, reply) = (self.entry.key.original, self.entry.reply);
        std::iter::once(original).chain((reply != original).then_some(reply))
    }
}

/// The wall clock may have been set back since.
fn birth(entry: &Translation, now: Clock) -> Option<Duration> {
    entry.started.map(|wall| now.monotonic_of(wall).min(now.monotonic))
}
