//! Which connections a query is about.

mod clause;
mod condition;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::clause::Clause;
pub(crate) use self::clause::MAX_ALIKE;
pub use self::condition::{Attribute, Condition, Side, Test};
use crate::{Direction, Endpoint, Party, QueryError, Record};

/// Conditions on a connection. Those of one flag are alternatives, and all the flags must hold.
/// A negated condition excludes whatever it would match alone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Condition>", into = "Vec<Condition>")]
pub struct Filter {
    /// The negated ones come last. Shared, since a hub hands a long list to every agent.
    clauses: Arc<Vec<Clause>>,
}

impl Filter {
    pub const MAX_VALUES: usize = 50_000;
    pub const MAX_BYTES: usize = 2 << 20;

    pub fn add(&mut self, condition: Condition) {
        let clauses = Arc::make_mut(&mut self.clauses);
        match clauses.iter_mut().find(|clause| clause.first().same_flag(&condition)) {
            Some(clause) => clause.push(condition),
            None => {
                clauses.push(Clause::new(condition));
                clauses.sort_by_key(Clause::is_negated);
            }
        }
    }

    /// The same, with `conditions` in the place of those that it has of their flags.
    pub fn with(&self, conditions: Vec<Condition>) -> Self {
        let is_kept = |own: &&Condition| !conditions.iter().any(|other| other.same_flag(own));
        Vec::from_iter(self.conditions().filter(is_kept).chain(&conditions).cloned()).into()
    }

    #[must_use]
    pub fn without(&self, is_dropped: impl Fn(Attribute) -> bool) -> Self {
        Vec::from_iter(self.conditions().filter(|it| !is_dropped(it.subject().0)).cloned()).into()
    }

    pub fn has(&self, is_wanted: impl Fn(Attribute) -> bool) -> bool {
        self.clauses.iter().any(|clause| is_wanted(clause.subject().0))
    }

    /// Refuses one that is too long to travel, or to be quick.
    pub fn check(&self) -> Result<(), QueryError> {
        let bytes: usize = self.conditions().map(|condition| condition.value().len()).sum();
        if self.len() > Self::MAX_VALUES || bytes > Self::MAX_BYTES {
            return Err(QueryError::TooManyValues);
        }
        self.clauses.iter().try_for_each(Clause::check)
    }

    /// One for each flag, and one for each negated flag.
    pub fn clauses(&self) -> &[Clause] {
        &self.clauses
    }

    pub fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.clauses.iter().flat_map(Clause::conditions)
    }

    pub fn len(&self) -> usize {
        self.clauses.iter().map(|clause| clause.conditions().len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.clauses.is_empty()
    }

    #[inline]
    pub fn matches(&self, record: &Record) -> bool {
        self.is_empty() || self.clauses_hold(record)
    }

    fn clauses_hold(&self, record: &Record) -> bool {
        let ends = End::both(record);
        let anywhere = |clause: &Clause| ends.iter().any(|end| clause.holds(record, end));
        let clauses =
            |naming: bool| self.clauses.iter().filter(move |clause| clause.names_workload() == naming);
        // `-n shop --pod cart` names one pod, not a namespace at one end and a pod at the other.
        let is_named = |end: &End| clauses(true).all(|clause| clause.holds(record, end));
        ends.iter().any(is_named) && clauses(false).all(|clause| anywhere(clause) != clause.is_negated())
    }

    /// Whether the owner, and whether the peer, is the one whom the plain flags ask about.
    pub(crate) fn asks_about(&self, record: &Record) -> [bool; 2] {
        let clauses = || self.clauses.iter().filter(|clause| clause.names_party());
        End::both(record).map(|end| clauses().all(|clause| clause.holds(record, &end)))
    }
}

impl From<Vec<Condition>> for Filter {
    fn from(conditions: Vec<Condition>) -> Self {
        let mut filter = Self::default();
        conditions.into_iter().for_each(|condition| filter.add(condition));
        filter
    }
}

impl From<Filter> for Vec<Condition> {
    fn from(filter: Filter) -> Self {
        filter.conditions().cloned().collect()
    }
}

/// One end of a connection, with its addresses before and after NAT.
struct End<'a> {
    party: &'a Party,
    addresses: [Option<Endpoint>; 3],
    /// `Either` where nobody saw who began.
    side: Side,
}

impl<'a> End<'a> {
    fn both(record: &'a Record) -> [Self; 2] {
        let (ours, theirs) = match record.direction {
            Direction::Out | Direction::Forward => (Side::From, Side::To),
            Direction::In => (Side::To, Side::From),
            Direction::Unknown => (Side::Either, Side::Either),
        };
        let remote = [Some(record.remote), record.backend, record.origin];
        [
            Self { party: &record.owner, addresses: [Some(record.local), record.outside, None], side: ours },
            Self { party: &record.peer, addresses: remote, side: theirs },
        ]
    }
}
