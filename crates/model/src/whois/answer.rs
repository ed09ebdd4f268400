//! The answer, and the rule for how sure it is.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fit::Cause;
use super::{Fit, Match, Matches, PublicAddress, Question, When};
use crate::{Direction, Gap, Record, Scope, Window, is_false, named_enum};

const NOTHING_BUT_GAP: &str = "nothing matches, but the record has a gap";
const MATCH_BESIDE_GAP: &str = "the record has a gap, so others may match too";
const BY_PEER: &str =
    "asked by the peer alone, which gives only candidates; a node that was not asked may have more";
const NOT_OURS: &str = "the address is not known to have been this node's; map a cloud's public address with \
                        `whois --public-address`, or give --nat-log or ask by --peer alone if it is a NAT gateway's";
/// How late an agent may learn that its node has a new address.
const LATE_NOTICE: Duration = Duration::from_secs(3);

named_enum! {
    /// How sure an answer is.
    Verdict, "one of exact, none, ambiguous or not-recorded" {
        /// Every match has the same known owner, and no gap touches the question.
        Exact = "exact",
        /// The address is ours, everything was recorded, and nothing matches.
        None = "none",
        /// Something matches, but only as a candidate, with several owners or an unknown one, or beside a gap.
        Ambiguous = "ambiguous",
        /// Nothing matches, but we might have missed it.
        NotRecorded = "not-recorded",
    }
}

impl Verdict {
    pub const fn exit_code(self) -> u8 {
        match self {
            Self::Exact => 0,
            Self::None => 1,
            Self::Ambiguous => 3,
            Self::NotRecorded => 4,
        }
    }
}

/// The answer to a [`Question`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    pub answer: Verdict,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The likeliest first, with at least one of each owner.
    pub matches: Vec<Record>,
    /// The place in `matches` from which they are only candidates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub candidates_from: Option<usize>,
    /// How many further matches the verdict took into account.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub matches_omitted: Option<usize>,
    pub gaps: Vec<Gap>,
    /// The time that was asked about, with its tolerance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub window: Option<Window>,
    /// How the address that was asked about leads to the one in the records.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub public_address: Option<PublicAddress>,
    /// The address was a node's own, or a public one that led to it.
    #[serde(default, skip_serializing_if = "is_false")]
    pub node_address: bool,
    /// The only ones whose connections were searched, for a caller who may not see all.
    #[serde(default, skip_serializing_if = "Scope::is_everything")]
    pub namespaces: Scope,
}

/// Who had the address in question.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// The node, as its own address or as a public one.
    Node,
    /// Something else on the node, such as a pod. Also for a question that gives no address.
    Workload,
    Unknown,
}

impl Answer {
    /// An answer lists more only to have a match of each owner.
    pub const MAX_MATCHES: usize = 1000;
    pub const MAX_OWNERS: usize = 4000;

    /// Whether a match of an exact answer only shows the way by which the connection came.
    pub fn is_hop(&self, record: &Record) -> bool {
        let is_forwarded = |record: &Record| record.direction == Direction::Forward;
        self.answer == Verdict::Exact
            && is_forwarded(record)
            && !self.matches.first().is_some_and(is_forwarded)
    }

    /// The matches of each owner, the likeliest owner first. Unknown owners count as one.
    pub fn by_owner(&self) -> Vec<Vec<&Record>> {
        let (mut owners, mut places) = (Vec::<Vec<&Record>>::new(), HashMap::new());
        for record in self.matches.iter().filter(|record| !self.is_hop(record)) {
            let place = *places.entry(record.owner_key()).or_insert(owners.len());
            match owners.get_mut(place) {
                Some(records) => records.push(record),
                None => owners.push(vec![record]),
            }
        }
        owners
    }

    /// How many of the owners, in the order of [`Self::by_owner`], have a sure match. The others have only candidates.
    pub fn sure_owners(&self) -> usize {
        let sure = self.matches.iter().take(self.candidates_from.unwrap_or(usize::MAX));
        sure.map(Record::owner_key).collect::<HashSet<_>>().len()
    }

    /// Judges all the records that [may match](Question::may_match), beside the gaps that touch the question.
    pub fn judge(question: &Question, records: Vec<Record>, gaps: Vec<Gap>, holder: Holder) -> Self {
        let (timeless, mut found) = (Question { when: None, ..*question }, Matches::new(question));
        for record in records {
            if let Some(fit) = timeless.fit(&record, holder == Holder::Node) {
                found.add(Match { fit, record });
            }
        }
        found.judge(gaps, holder)
    }

    pub fn is_candidate(&self, place: usize) -> bool {
        self.candidates_from.is_some_and(|first| place >= first)
    }

    /// Takes out the matches, to be judged again beside those of other nodes. A candidate stays one.
    pub fn take_matches(&mut self, question: &Question) -> Vec<Match> {
        let plain = Question { when: None, ..*question };
        let behind = plain.behind(self.public_address.as_slice()).map(|(behind, _)| behind);
        let doubt = |record: &Record| {
            let fits = behind.iter().chain([&plain]).filter_map(|it| it.fit(record, self.node_address));
            fits.filter(|fit| !fit.is_sure()).min().unwrap_or_else(|| plain.candidate(record, Cause::Mapped))
        };
        let fits = self.matches.iter().enumerate();
        let fits: Vec<_> = fits
            .map(|(place, record)| if self.is_candidate(place) { doubt(record) } else { Fit::Sure })
            .collect();
        fits.into_iter().zip(self.matches.drain(..)).map(|(fit, record)| Match { fit, record }).collect()
    }

    /// For an answer about a public address that is on the node's interface, if nothing matched. `question` and
    /// `behind` are about the address that it is mapped to, whose matches become candidates.
    #[must_use]
    pub fn or_behind(self, question: &Question, behind: Self) -> Self {
        let (timeless, mut found) = (Question { when: None, ..*question }, Matches::new(question));
        for record in behind.matches {
            if let Some(fit) = timeless.fit_behind_own(&record) {
                found.add(Match { fit, record });
            }
        }
        if found.is_empty() {
            self
        } else {
            Self { namespaces: self.namespaces, ..found.judge(self.gaps, Holder::Node) }
        }
    }

    /// Takes into account a gap that was not known when the matches were judged.
    pub fn add_gap(&mut self, gap: Gap) {
        self.gaps.push(gap);
        match self.answer {
            Verdict::Exact => {
                (self.answer, self.reason) = (Verdict::Ambiguous, Some(MATCH_BESIDE_GAP.to_owned()))
            }
            Verdict::None => {
                (self.answer, self.reason) = (Verdict::NotRecorded, Some(NOTHING_BUT_GAP.to_owned()))
            }
            Verdict::Ambiguous | Verdict::NotRecorded => {}
        }
    }
}

impl Matches {
    /// The answer of one node. `gaps` are those that touch the question.
    pub fn judge(self, gaps: Vec<Gap>, holder: Holder) -> Answer {
        // Behind a shared gateway, one node's candidates are not the whole of them.
        let is_by_peer = self.question.address.is_none();
        let mut answer = self.judge_for_every_node(gaps, holder);
        if is_by_peer {
            answer.reason =
                Some(answer.reason.map_or(BY_PEER.to_owned(), |reason| format!("{reason}; {BY_PEER}")));
        }
        answer
    }

    /// The same, where every node that might have a match was asked.
    pub fn judge_for_every_node(mut self, mut gaps: Vec<Gap>, holder: Holder) -> Answer {
        gaps.retain(Gap::can_hide_an_owner);
        self.keep_the_likeliest();
        let (answer, reason) = self.verdict(&gaps, holder);
        if answer == Verdict::Exact {
            self.keep_the_sure();
        }
        Answer {
            answer,
            reason: reason.map(str::to_owned),
            candidates_from: self.kept.iter().position(|found| !found.fit.is_sure()),
            matches_omitted: Some(self.omitted()).filter(|omitted| *omitted > 0),
            matches: self.kept.into_iter().map(|found| found.record).collect(),
            gaps,
            window: self.question.when.map(When::window),
            public_address: None,
            node_address: holder == Holder::Node && self.question.address.is_some(),
            namespaces: Scope::EVERYTHING,
        }
    }

    fn verdict(&self, gaps: &[Gap], holder: Holder) -> (Verdict, Option<&'static str>) {
        let Some(likeliest) = self.kept.first() else {
            return match holder {
                _ if !gaps.is_empty() => (Verdict::NotRecorded, Some(NOTHING_BUT_GAP)),
                Holder::Unknown => (Verdict::NotRecorded, Some(NOT_OURS)),
                Holder::Node | Holder::Workload => (Verdict::None, Some("no connection matches")),
            };
        };
        let sure = || self.kept.iter().filter(|found| found.fit.is_sure()).map(|found| &found.record);
        let is_another =
            |record: &Record| !record.has_known_owner() || record.owner_key() != likeliest.record.owner_key();
        let reason = match likeliest.fit.cause() {
            _ if self.has_too_many_owners => {
                "more owners match than can be listed; a port or --peer narrows them down"
            }
            Some(Cause::HiddenNat) => {
                "only candidates match: NAT that the agent cannot see may have changed their ends"
            }
            Some(Cause::Redirected) => {
                "only candidates match: a proxy took them in their pod, and chose a port of its own"
            }
            Some(Cause::Mapped) => {
                "only candidates match: they left from the address that this one is mapped to"
            }
            Some(Cause::Borrowed) => {
                "only candidates match: a proxy in their pod borrowed this address from its client"
            }
            Some(Cause::PassingSummary | Cause::Summary | Cause::WideSummary) => {
                "only candidates match: their owner had too many connections, and these are summaries"
            }
            None if sure().any(|record| record.unresolved) => {
                "the container runtime has not confirmed the owner"
            }
            None if sure().any(|record| !record.has_known_owner()) => {
                "a matching connection has no known owner"
            }
            None if sure().any(is_another) => "connections of several owners match",
            None if self.kept.iter().any(|found| is_another(&found.record)) => {
                "a connection of another owner may match too, as one of its ends is not known"
            }
            None if gaps.iter().any(|gap| self.may_hide_another_owner(gap)) => MATCH_BESIDE_GAP,
            None => return (Verdict::Exact, None),
        };
        (Verdict::Ambiguous, Some(reason))
    }

    /// Beside a sure match.
    fn may_hide_another_owner(&self, gap: &Gap) -> bool {
        let (Question { address, when, .. }, peer) = (self.question, self.question.addressed_peer());
        let has_port = address.is_some_and(|end| end.port.is_some());
        if gap.spares_sockets() {
            return !has_port || peer.is_none() && !gap.reason.ends_with(Gap::MAYBE_PASSING_UNSEEN);
        }
        // The match is at the very port, and the address was ours at the very time.
        let is_in_the_margin =
            |when: When| gap.from >= when.named().until || gap.to < when.named().since + LATE_NOTICE;
        !(gap.reason == Gap::NOT_HELD && has_port && when.is_some_and(is_in_the_margin))
    }
}
