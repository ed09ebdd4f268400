//! The matches of a question, ranked, in bounded memory.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::fit::Cause;
use super::{Answer, Fit, Question};
use crate::{Direction, Kind, Record};

/// A sure match rules out wide summaries for a time that is no vaguer than this, and no further from it than that.
const BRIEF: Duration = Duration::from_secs(60);
const NEAR: Duration = Duration::from_secs(10);

/// A record, and how it fits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Match {
    pub fit: Fit,
    pub record: Record,
}

/// However many matches are added, it keeps the likeliest of each owner, and then the likeliest of the rest.
#[derive(Debug)]
pub struct Matches {
    pub(super) question: Question,
    pub(super) kept: Vec<Match>,
    /// How many of each class were not kept.
    omitted: HashMap<Class, usize>,
    pub(super) has_too_many_owners: bool,
}

/// Matches of one class count, or do not, together.
type Class = (bool, Option<Cause>);

/// Equal for the records of one owner. Owners that are not known are equal if nothing tells them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OwnerKey<'a> {
    kind: Kind,
    names: [Option<&'a str>; 3],
    /// A pid means something only on its node.
    process: Option<(&'a str, Option<u32>)>,
}

impl Record {
    pub fn owner_key(&self) -> OwnerKey<'_> {
        let who = &*self.owner.identity;
        let process = (who.kind == Kind::Process).then_some((&*self.node, self.owner.pid));
        let is_named_by_pid = process.is_some_and(|(_, pid)| pid.is_some());
        let names =
            [&who.namespace, &who.name, &who.uid].map(|name| name.as_deref().filter(|_| !is_named_by_pid));
        OwnerKey { kind: who.kind, names, process }
    }

    pub fn has_known_owner(&self) -> bool {
        !self.unresolved && self.owner.same_owner(&self.owner)
    }
}

impl Match {
    fn class(&self) -> Class {
        (self.fit == Fit::BySocket, self.fit.cause())
    }
}

impl Matches {
    pub fn new(question: &Question) -> Self {
        Self { question: *question, kept: Vec::new(), omitted: HashMap::new(), has_too_many_owners: false }
    }

    pub fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    pub fn add(&mut self, found: Match) {
        self.kept.push(found);
        if self.kept.len() >= 2 * Answer::MAX_OWNERS {
            self.keep_the_likeliest();
        }
    }

    /// Those that are kept so far, in no order.
    pub fn iter(&self) -> impl Iterator<Item = &Match> {
        self.kept.iter()
    }

    /// Takes out those of [`Self::iter`] that are `wanted`.
    pub fn take(&mut self, mut wanted: impl FnMut(&Match) -> bool) -> Vec<Match> {
        self.kept.extract_if(.., |found| wanted(found)).collect()
    }

    pub fn omitted(&self) -> usize {
        self.omitted.values().sum()
    }

    /// Drops the candidates.
    pub(super) fn keep_the_sure(&mut self) {
        self.keep_classes(|(_, cause)| cause.is_none());
    }

    /// Sorts them, the likeliest first.
    pub(super) fn keep_the_likeliest(&mut self) {
        self.drop_the_outranked();
        let when = self.question.when;
        self.kept.sort_by_key(|Match { fit, record }| {
            (*fit, when.map(|when| when.distance(record)), Reverse((record.has_known_owner(), record.start)))
        });
        if self.kept.len() <= Answer::MAX_MATCHES {
            return;
        }
        // The first of each sort is all that a verdict needs.
        let mut sorts = HashSet::new();
        let is_first = self.kept.iter().map(|found| {
            let record = &found.record;
            sorts.insert((
                record.owner_key(),
                found.class(),
                record.unresolved,
                record.direction == Direction::Forward,
            ))
        });
        let is_first: Vec<bool> = is_first.collect();
        self.has_too_many_owners |= sorts.len() > Answer::MAX_OWNERS;
        let mut room = [Answer::MAX_MATCHES.saturating_sub(sorts.len()), Answer::MAX_OWNERS];
        for (found, is_first) in std::mem::take(&mut self.kept).into_iter().zip(is_first) {
            match &mut room[usize::from(is_first)] {
                0 => *self.omitted.entry(found.class()).or_default() += 1,
                room => {
                    *room -= 1;
                    self.kept.push(found);
                }
            }
        }
    }

    /// Drops those that count only while nothing better matches.
    fn drop_the_outranked(&mut self) {
        let Some(best) = self.kept.iter().map(|found| found.fit).min().filter(|fit| fit.is_sure()) else {
            return;
        };
        // One tuple has one owner at a time.
        let (Question { address, when, .. }, peer) = (self.question, self.question.addressed_peer());
        let has_both_ends = [address, peer].iter().all(|end| end.is_some_and(|end| end.port.is_some()));
        let is_one_tuple = when.is_none() && has_both_ends;
        // Conntrack keeps a closed connection's two ends from others for a while, so a scan does not run into them.
        let is_near = |found: &Match| {
            found.fit.is_sure()
                && when.is_none_or(|when| when.length <= BRIEF && when.distance(&found.record) <= NEAR)
        };
        let is_taken = has_both_ends && self.kept.iter().any(is_near);
        self.keep_classes(|(by_socket, cause)| match cause {
            None => by_socket == (best == Fit::BySocket),
            Some(Cause::Redirected | Cause::Mapped | Cause::PassingSummary) => false,
            Some(Cause::HiddenNat | Cause::Borrowed | Cause::Summary) => !is_one_tuple,
            Some(Cause::WideSummary) => !is_taken,
        });
    }

    fn keep_classes(&mut self, counts: impl Fn(Class) -> bool) {
        self.kept.retain(|found| counts(found.class()));
        self.omitted.retain(|class, _| counts(*class));
    }
}
