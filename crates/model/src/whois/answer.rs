//! The answer, and the rule for how sure it is.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::{PublicAddress, Question, When};
use crate::{Gap, Party, Record, Window, named_enum};

const NOTHING_BUT_GAP: &str = "nothing matches, but the record has a gap";
const MATCH_BESIDE_GAP: &str = "the record has a gap, so others may match too";

named_enum! {
    /// How sure an answer is.
    Verdict, "one of exact, none, ambiguous or not-recorded" {
        /// Every match has the same known owner, and no gap touches the question.
        Exact = "exact",
        /// The address is ours, everything was recorded, and nothing matches.
        None = "none",
        /// Something matches, but with several owners, an unknown one, or beside a gap.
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
    /// The likeliest first, and at most [`Answer::MAX_MATCHES`].
    pub matches: Vec<Record>,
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
}

impl Answer {
    pub const MAX_MATCHES: usize = 1000;

    /// Judges all the records that match a question, beside the gaps that touch it.
    pub fn judge(question: &Question, matches: Vec<Record>, gaps: Vec<Gap>, address_is_ours: bool) -> Self {
        let mut found = Matches::new(question);
        matches.into_iter().for_each(|record| found.add(record));
        found.judge(gaps, address_is_ours)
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

/// The matches of a question. However many are added, only the likeliest are kept, and all are judged.
#[derive(Debug)]
pub struct Matches {
    question: Question,
    likeliest: Vec<Record>,
    count: usize,
    first_owner: Option<Party>,
    has_unresolved: bool,
    has_unknown: bool,
    has_several_owners: bool,
}

impl Matches {
    pub fn new(question: &Question) -> Self {
        Self {
            question: *question,
            likeliest: Vec::new(),
            count: 0,
            first_owner: None,
            has_unresolved: false,
            has_unknown: false,
            has_several_owners: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn add(&mut self, record: Record) {
        self.count += 1;
        self.has_unresolved |= record.unresolved;
        self.has_unknown |= !is_known(&record);
        self.has_several_owners |=
            !self.first_owner.get_or_insert_with(|| record.owner.clone()).same_owner(&record.owner);
        self.likeliest.push(record);
        if self.likeliest.len() >= 2 * Answer::MAX_MATCHES {
            self.keep_the_likeliest();
        }
    }

    /// `gaps` are those that touch the question.
    pub fn judge(mut self, gaps: Vec<Gap>, address_is_ours: bool) -> Answer {
        self.keep_the_likeliest();
        let (answer, reason) = self.verdict(!gaps.is_empty(), address_is_ours);
        // Behind a shared gateway, one node's candidates are not the whole of them.
        let caveat = self.question.address.is_none().then_some(
            "asked by the peer alone, which gives only candidates; a node that was not asked may have more",
        );
        let reasons: Vec<_> = reason.into_iter().chain(caveat).collect();
        Answer {
            answer,
            reason: (!reasons.is_empty()).then(|| reasons.join("; ")),
            matches_omitted: Some(self.count - self.likeliest.len()).filter(|omitted| *omitted > 0),
            matches: self.likeliest,
            gaps,
            window: self.question.when.map(When::window),
            public_address: None,
        }
    }

    fn verdict(&self, has_gap: bool, address_is_ours: bool) -> (Verdict, Option<&'static str>) {
        let (verdict, reason) = match self.is_empty() {
            true if has_gap => (Verdict::NotRecorded, NOTHING_BUT_GAP),
            true if !address_is_ours => (
                Verdict::NotRecorded,
                "the address is not known to be this node's; map a cloud's public address with --public-address, \
                 or ask by --peer alone if it is a NAT gateway's",
            ),
            true => (Verdict::None, "no connection matches"),
            false if self.has_unresolved => {
                (Verdict::Ambiguous, "the container runtime has not confirmed the owner")
            }
            false if self.has_unknown => (Verdict::Ambiguous, "a matching connection has no known owner"),
            false if self.has_several_owners => (Verdict::Ambiguous, "connections of several owners match"),
            false if has_gap => (Verdict::Ambiguous, MATCH_BESIDE_GAP),
            false => return (Verdict::Exact, None),
        };
        (verdict, Some(reason))
    }

    /// Those open at the very time come first, then those with a known owner, then the latest.
    fn keep_the_likeliest(&mut self) {
        let when = self.question.when;
        self.likeliest.sort_by_key(|record| {
            (when.map(|when| when.distance(record)), Reverse((is_known(record), record.start)))
        });
        self.likeliest.truncate(Answer::MAX_MATCHES);
    }
}

fn is_known(record: &Record) -> bool {
    !record.unresolved && record.owner.same_owner(&record.owner)
}
