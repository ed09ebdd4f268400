//! The question "whose connection is this?", and the rule for how sure an answer is.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use crate::{Direction, Endpoint, Gap, Proto, Record, named_enum};

/// A connection as someone else saw it. At least one of its ends is given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    /// Our end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<Endpoint>,
    /// Their end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peer: Option<Endpoint>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proto: Option<Proto>,
}

impl Question {
    /// Whether the far side of `record` would describe it this way.
    pub fn matches(&self, record: &Record) -> bool {
        let far_ends = [record.remote, record.true_remote()];
        // A forwarded connection has two far sides: the backend, and the client that dialled us.
        self.fits(record.proto, record.seen_as(), &far_ends)
            || (record.direction == Direction::Forward
                && self.fits(record.proto, record.remote, &[record.local]))
    }

    /// Whether the owner's own socket would describe `record` this way, before any NAT.
    pub fn matches_socket(&self, record: &Record) -> bool {
        self.fits(record.proto, record.local, &[record.remote, record.true_remote()])
    }

    fn fits(&self, proto: Proto, ours: Endpoint, theirs: &[Endpoint]) -> bool {
        self.proto.is_none_or(|asked| asked == proto)
            && self.address.is_none_or(|asked| asked.covers(ours))
            && self.peer.is_none_or(|asked| theirs.iter().any(|end| asked.covers(*end)))
    }
}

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
}

impl Answer {
    pub const MAX_MATCHES: usize = 1000;

    /// Judges all the records that match a question, beside the gaps that touch it.
    pub fn judge(mut matches: Vec<Record>, gaps: Vec<Gap>, address_is_ours: bool) -> Self {
        let is_known = |record: &Record| !record.unresolved && record.owner.same_owner(&record.owner);
        matches.sort_by_key(|record| Reverse((is_known(record), record.start)));
        let (answer, reason) = match matches.first() {
            None if !gaps.is_empty() => (Verdict::NotRecorded, "nothing matches, but the record has a gap"),
            None if !address_is_ours => (Verdict::NotRecorded, "the address is not known to be this node's"),
            None => (Verdict::None, "no connection matches"),
            Some(_) if matches.iter().any(|record| record.unresolved) => {
                (Verdict::Ambiguous, "the container runtime has not confirmed the owner")
            }
            Some(_) if !matches.iter().all(is_known) => {
                (Verdict::Ambiguous, "a matching connection has no known owner")
            }
            Some(first) if !matches.iter().all(|record| record.owner.same_owner(&first.owner)) => (
                Verdict::Ambiguous,
                "connections of several owners match; the ports and the peer narrow it down",
            ),
            Some(_) if !gaps.is_empty() => {
                (Verdict::Ambiguous, "the record has a gap, so others may match too")
            }
            Some(_) => (Verdict::Exact, ""),
        };
        let matches_omitted = matches.len().checked_sub(Self::MAX_MATCHES).filter(|omitted| *omitted > 0);
        matches.truncate(Self::MAX_MATCHES);
        let reason = (answer != Verdict::Exact).then(|| reason.to_owned());
        Self { answer, reason, matches, matches_omitted, gaps }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::record::tests::example;
    use crate::{Identity, Kind, Party, Timestamp};

    fn owned_by(identity: Identity) -> Record {
        Record { owner: Party::new(Arc::new(identity)), ..example() }
    }

    fn verdict(matches: Vec<Record>, gap: bool, ours: bool) -> Verdict {
        let gaps =
            gap.then(|| Gap { from: Timestamp::MIN, to: Timestamp::MAX, reason: "agent stopped".into() });
        Answer::judge(matches, gaps.into_iter().collect(), ours).answer
    }

    #[test]
    fn one_owner_is_exact_whatever_the_process() {
        let mut other_process = example();
        other_process.owner.pid = Some(7);
        assert_eq!(verdict(vec![example(), other_process], false, true), Verdict::Exact);
    }

    #[test]
    fn any_doubt_makes_a_match_ambiguous() {
        let namesake = owned_by(Identity { uid: Some("u2".into()), ..(*example().owner.identity).clone() });
        assert_eq!(verdict(vec![example(), namesake], false, true), Verdict::Ambiguous);
        assert_eq!(
            verdict(vec![owned_by(Identity::of_kind(Kind::Unknown))], false, true),
            Verdict::Ambiguous
        );
        assert_eq!(verdict(vec![Record { unresolved: true, ..example() }], false, true), Verdict::Ambiguous);
        assert_eq!(verdict(vec![example()], true, true), Verdict::Ambiguous);
    }

    #[test]
    fn none_needs_our_address_and_a_whole_record() {
        assert_eq!(verdict(vec![], false, true), Verdict::None);
        assert_eq!(verdict(vec![], true, true), Verdict::NotRecorded);
        assert_eq!(verdict(vec![], false, false), Verdict::NotRecorded);
    }

    #[test]
    fn omitted_matches_still_decide_the_verdict() {
        let mut matches = vec![example(); Answer::MAX_MATCHES];
        matches.push(Record {
            start: Timestamp::MIN,
            ..owned_by(Identity::named(Kind::Unit, "backup.service"))
        });
        let answer = Answer::judge(matches, vec![], true);
        assert_eq!((answer.answer, answer.matches_omitted), (Verdict::Ambiguous, Some(1)));
    }

    #[test]
    fn a_question_matches_the_address_after_nat() {
        let ask = |address: &str| Question { address: address.parse().ok(), ..Question::default() };
        assert!(ask("192.0.2.11:37250").matches(&example()));
        assert!(ask("192.0.2.11").matches(&example()));
        assert!(!ask("192.0.2.11:47244").matches(&example()));
        assert!(!ask("10.244.1.2:47244").matches(&example()));
        assert!(ask("10.244.1.2:47244").matches_socket(&example()));
    }
}
