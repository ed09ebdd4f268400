//! A question about the history. It is the same for a command, the page, a hub and an agent.

mod classes;

use std::borrow::Cow;
use std::sync::LazyLock;
use std::time::Duration;

pub use self::classes::Term;
use crate::filter::MAX_ALIKE;
use crate::share::{call_of, share};
use crate::{
    Attribute, Clause, Counted, Direction, Distinct, Field, Filter, GroupBy, Holders, Kind, Measure, Order,
    Outcome, Ranking, Reach, Record, Scope, Share, Side, Sighting, Window,
};

/// By default, every record of all time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Query {
    pub window: Window,
    pub filter: Filter,
    /// Whoever serves the query sets it, from the caller's rights.
    pub scope: Scope,
    /// Asks for totals in the place of records.
    pub group_by: Option<GroupBy>,
    pub distinct: Vec<Distinct>,
    pub measure: Measure,
    pub order: Option<Order>,
    pub limit: Option<usize>,
    /// Asks a hub to leave `reach` empty, so that traffic between two nodes counts at both.
    pub per_node: bool,
    /// A hub sets this and the next two for its agents.
    pub reach: Reach,
    pub holders: Holders,
    /// The totals will be merged with others.
    pub is_partial: bool,
}

/// Why a query has no answer, whatever the history holds.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueryError {
    #[error(
        "a query takes at most {} filter values, of {} MiB in all; split the list",
        Filter::MAX_VALUES,
        Filter::MAX_BYTES >> 20
    )]
    TooManyValues,
    #[error("--{0} takes at most {MAX_ALIKE} selectors, or values that end alike; split the list")]
    TooManyPatterns(Attribute),
    #[error("--distinct counts within groups: add --group-by, such as --group-by pod")]
    DistinctWithoutGroups,
    #[error("--health adds up within groups: add --group-by, such as --group-by workload,peer-workload")]
    HealthWithoutGroups,
    #[error("{rows} cannot be sorted by {key:?}: use one of {known}")]
    NoSuchOrder { rows: &'static str, key: String, known: String },
    #[error("--limit is at least 1")]
    NoRows,
    #[error("--sort keeps at most {} records: give a --limit up to that, or narrow the query", Ranking::MAX)]
    TooManyToSort,
    #[error(
        "there are more than {0} groups, so the first in the order cannot be told: narrow the filter or the window"
    )]
    TooManyGroupsToSort(usize),
}

impl Default for Query {
    fn default() -> Self {
        Self::new(Window::EVER)
    }
}

impl Query {
    /// The length of a window whose start is not given.
    pub const DEFAULT_SPAN: Duration = Duration::from_secs(5 * 60);

    /// For every record of `window`.
    pub fn new(window: Window) -> Self {
        Self {
            window,
            filter: Filter::default(),
            scope: Scope::EVERYTHING,
            group_by: None,
            distinct: Vec::new(),
            measure: Measure::Traffic,
            order: None,
            limit: None,
            per_node: false,
            reach: Reach::default(),
            holders: Holders::default(),
            is_partial: false,
        }
    }

    /// For a node's part of a sum that others will make over the whole cluster, as of metrics.
    pub fn of_every_node() -> &'static Self {
        static QUERY: LazyLock<Query> =
            LazyLock::new(|| Query { reach: Reach::every_node(), ..Query::default() });
        &QUERY
    }

    pub fn check(&self) -> Result<(), QueryError> {
        self.filter.check()?;
        self.order.iter().try_for_each(|order| order.check(self))?;
        match (&self.group_by, self.limit) {
            (_, Some(0)) => Err(QueryError::NoRows),
            (None, _) if self.measure != Measure::Traffic => Err(QueryError::HealthWithoutGroups),
            (None, _) if !self.distinct.is_empty() => Err(QueryError::DistinctWithoutGroups),
            (None, Some(limit)) if self.order.is_some() && limit > Ranking::MAX => {
                Err(QueryError::TooManyToSort)
            }
            _ => Ok(()),
        }
    }

    /// The record as the caller may see it, if it is theirs and then passes the filter.
    #[inline]
    pub fn select<'a>(&self, record: &'a Record) -> Option<Cow<'a, Record>> {
        if !self.scope.owns(record) {
            return None;
        }
        let mut record = Cow::Borrowed(record);
        if !self.scope.shows(&record.peer.identity, record.start) {
            self.scope.redact(record.to_mut());
        }
        self.filter.matches(&record).then_some(record)
    }

    /// What a record adds to the totals, if anything. It does not look at the record's counts, id or end.
    pub fn count<'a>(&self, record: &'a Record) -> Option<Counted<'a>> {
        self.count_among(record, |_| true)
    }

    /// The same for a total of only those records that are `wanted`.
    pub fn count_among<'a>(
        &self,
        record: &'a Record,
        wanted: impl Fn(&Record) -> bool,
    ) -> Option<Counted<'a>> {
        let mut like = self.select(record).filter(|record| wanted(record))?;
        let is_unplaced = self.may_be_unplaced(record) && like.peer.node.is_none();
        let unplaced = is_unplaced.then(|| Sighting {
            peer: like.true_remote().ip,
            initiator: Some(like.local.ip)
                .filter(|_| like.direction == Direction::Forward && like.owner.node.is_none()),
            // A namespace's user is never told who left an attempt unanswered.
            counts_replies: !like.peer.watched
                && (self.scope.is_everything() || like.outcome == Outcome::Established),
        });
        // The peer gets its node and no name, since its record has none.
        let holder = unplaced.and_then(|it| self.holders.of(it.peer, record.start));
        if let Some(holder) = holder {
            like.to_mut().peer.node.clone_from(&holder.node);
        }
        if let Some(initiator) = unplaced.and_then(|it| self.holders.of(it.initiator?, record.start)) {
            like.to_mut().owner.node.clone_from(&initiator.node);
        }
        let includes = |end: &Record| self.scope.owns(end) && self.filter.matches(end) && wanted(end);
        let (mut share, stand_in) = share(&like, &self.reach, |far_end| match holder {
            // The far end knows itself, and most likely could not name this end either.
            Some(holder) => {
                includes(&Record { owner: holder.clone(), peer: like.peer.clone(), ..far_end.clone() })
            }
            None => includes(far_end),
        });
        let call =
            (share == Share::WHOLE && self.may_be_picked_twice(&like)).then(|| call_of(&like)).flatten();
        if call.iter().flat_map(|call| &call.called).any(|server| self.holders.picked.contains(server)) {
            return None;
        }
        let like = stand_in.map_or(like, Cow::Owned);
        share.is_turned ^= self.takes_the_peers_side(&like, share);
        (!share.is_nothing()).then_some(Counted { like, share, unplaced, call })
    }

    /// False where [`Self::count`] depends on a record's addresses, ports, pids, DNS name and start only through which
    /// addresses it has, its peer's class, which clauses hold for each value alone, and which of the
    /// scope's beginnings have passed; and where `like` keeps those values in their places.
    pub fn needs_whole_row(&self, record: &Record) -> bool {
        self.may_be_unplaced(record)
            || self.may_be_picked_twice(record)
            || match record.direction {
                Direction::Unknown => record.peer.watched,
                Direction::Forward => self.reach.has_other(record.peer.node.as_deref(), &record.node),
                Direction::In | Direction::Out => false,
            }
    }

    /// Whether a total must join each connection's rows before it can judge them. Its bytes then count at its start.
    pub fn adds_whole_connections(&self) -> bool {
        let is_by_end = self.group_by.iter().flat_map(GroupBy::fields).any(|field| field == Field::EndedBy);
        match self.measure.is_internal() {
            true => self.filter.has(|it| it == Attribute::MinRetransmits),
            false => is_by_end || self.filter.has(Attribute::is_of_the_whole_life),
        }
    }

    /// Whether the filter asks what runs in a pod or on a host, which only that end's node knows.
    pub fn picks_by_what_runs(&self) -> bool {
        self.filter.clauses().iter().any(|it| !it.is_negated() && it.subject().0.is_of_what_runs())
    }

    fn may_be_picked_twice(&self, record: &Record) -> bool {
        self.is_partial
            && self.picks_by_what_runs()
            && self.reach.has_other(record.peer.node.as_deref(), &record.node)
    }

    /// No hub could be asked in time, so the peer may be on a node that counts the same bytes. A scope hides the node
    /// of a peer that has no name.
    fn may_be_unplaced(&self, record: &Record) -> bool {
        record.peer.identity.kind == Kind::Unknown
            && (record.peer.node.is_none() || !self.scope.is_everything())
            && self.is_partial
            && !self.reach.is_empty()
    }

    /// Whether it speaks of clients and what they call, so that even a server's own record is read from the client's side.
    pub fn is_about_calls(&self) -> bool {
        let is_directed = |clause: &Clause| match clause.subject() {
            _ if clause.is_negated() => false,
            (Attribute::Ip | Attribute::Port, _) => false,
            (attribute, side) => attribute == Attribute::Service || side != Side::Either,
        };
        self.filter.clauses().iter().any(is_directed)
            || self.group_by.iter().flat_map(GroupBy::fields).any(|field| field == Field::Service)
    }

    /// In a group that names no end, both ends' bytes would count as sent. So it takes the side of the end that the
    /// filter asks about, or else that of the client.
    fn takes_the_peers_side(&self, like: &Record, share: Share) -> bool {
        if self.group_by.as_ref().is_none_or(GroupBy::names_an_end) {
            return false;
        }
        match (self.filter.asks_about(like), like.direction) {
            ([owner, peer], _) if owner != peer => peer,
            _ if share.sent && share.received && !self.is_about_calls() => false,
            (_, Direction::Unknown) => !share.connection,
            (_, direction) => direction == Direction::In,
        }
    }
}
