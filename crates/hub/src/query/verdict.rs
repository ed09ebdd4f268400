//! One verdict from the answers of several nodes.

use std::collections::HashSet;
use std::sync::Arc;

use podwire_model::{
    Answer, Direction, Gap, Holder, Match, Matches, PublicAddress, Question, Record, Scope, Verdict,
};

use super::hops::MAX_JOINED;
use super::named_gaps;

const NOT_OURS: &str = "no node knows the address as its own; map a cloud's public address with \
                        `whois --public-address`, or give --nat-log or ask by --peer alone if it is a NAT gateway's";
const NOT_YOURS: &str = "the address is not known as a node's, or as that of a pod in your namespaces";
const NONE_OF_YOURS: &str = "no connection of your namespaces matches";
const UNJOINED: &str = "the connection was forwarded, and no node has a record of its owner";
const BY_PEER: &str = "matched by the peer alone, so these are the candidates of every node";

/// What the nodes have said about one question.
pub(super) struct Evidence {
    question: Question,
    scope: Scope,
    /// The records whose owners are the answer.
    pub(super) ends: Matches,
    /// Forwarded connections that lead to one of `ends`.
    pub(super) hops: Vec<Record>,
    pub(super) gaps: Vec<Gap>,
    /// When none of the nodes that had the address at some time had it. `None` until one of them is heard.
    not_held: Option<Vec<Gap>>,
    /// The matches that the nodes left out.
    omitted: usize,
    forwarded: usize,
    pub(super) public_address: Option<PublicAddress>,
    pub(super) holder: Holder,
    /// The Service whose address was asked about.
    pub(super) service: Option<String>,
    /// Why a node was unsure of matches that are not all here.
    doubt: Option<String>,
}

impl Evidence {
    pub(super) fn new(question: &Question, scope: &Scope, gaps: Vec<Gap>) -> Self {
        Self {
            question: *question,
            scope: scope.clone(),
            ends: Matches::new(question),
            hops: Vec::new(),
            gaps,
            not_held: None,
            omitted: 0,
            forwarded: 0,
            public_address: None,
            holder: Holder::Unknown,
            service: None,
            doubt: None,
        }
    }

    pub(super) fn add(&mut self, node: &Arc<str>, mut answer: Answer) {
        let mut matches = answer.take_matches(&self.question);
        matches.retain(|found| self.scope.concerns(&found.record));
        // A node that neither has the address nor a gap says `not-recorded` too, and that hides nothing.
        let uses_it = answer.answer == Verdict::None || matches.iter().any(|found| !found.fit.is_borrowed());
        if answer.node_address {
            self.holder = Holder::Node;
        } else if uses_it && self.holder == Holder::Unknown {
            self.holder = Holder::Workload;
        }
        self.public_address =
            self.public_address.or(answer.public_address.filter(|_| uses_it || answer.node_address));

        let not_held: Vec<_> = answer.gaps.extract_if(.., |gap| gap.reason == Gap::NOT_HELD).collect();
        if answer.node_address || !not_held.is_empty() {
            self.not_held = Some(match &self.not_held {
                Some(so_far) => common_times(so_far, &not_held),
                None => not_held,
            });
        }
        self.gaps.extend(named_gaps(node, answer.gaps));

        if answer.matches_omitted.is_some() && answer.answer != Verdict::Exact {
            self.doubt = answer.reason;
        }
        self.omitted = self.omitted.saturating_add(answer.matches_omitted.unwrap_or(0));
        for Match { fit, record } in matches {
            self.forwarded += usize::from(record.direction == Direction::Forward);
            self.ends.add(Match { fit, record: Record { node: node.clone(), ..record } });
        }
    }

    /// Whether the nodes that were heard had the address for all of the question's time.
    pub(super) fn is_held_throughout(&self) -> bool {
        self.holder != Holder::Unknown && self.not_held.as_ref().is_none_or(Vec::is_empty)
    }

    pub(super) fn judge(mut self) -> Answer {
        let mut seen = HashSet::new();
        self.hops.retain(|record| seen.insert((record.node.clone(), record.id)));
        let mut ends = self.ends.take(|_| true);
        ends.sort_by_key(|found| found.fit);
        ends.retain(|found| seen.insert((found.record.node.clone(), found.record.id)));
        ends.into_iter().for_each(|found| self.ends.add(found));
        self.gaps.extend(self.not_held.into_iter().flatten());
        self.gaps.sort_by(|a, b| (a.from, &a.reason).cmp(&(b.from, &b.reason)));
        self.gaps.dedup();

        let mut answer = self.ends.judge_for_every_node(self.gaps, self.holder);
        // A hop's owner is whoever began the connection, who may be the very one who reports it.
        let is_unjoined = self.forwarded > MAX_JOINED
            || answer.matches.iter().any(|record| record.direction == Direction::Forward);
        let doubt = self.doubt.or(is_unjoined.then(|| UNJOINED.to_owned()));
        match answer.answer {
            Verdict::Exact | Verdict::Ambiguous if doubt.is_some() => {
                (answer.answer, answer.reason) = (Verdict::Ambiguous, doubt);
            }
            Verdict::Exact if self.question.address.is_none() => answer.reason = Some(BY_PEER.to_owned()),
            Verdict::None if !self.scope.is_everything() => answer.reason = Some(NONE_OF_YOURS.to_owned()),
            Verdict::NotRecorded if answer.gaps.is_empty() => {
                let unknown = if self.scope.is_everything() { NOT_OURS } else { NOT_YOURS };
                answer.reason =
                    Some(self.service.map_or_else(|| unknown.to_owned(), |name| of_a_service(&name)));
            }
            _ => {}
        }
        let room = Answer::MAX_MATCHES.saturating_sub(answer.matches.len());
        let cut = self.hops.len().saturating_sub(room);
        answer.matches.extend(self.hops.into_iter().take(room));
        answer.matches.iter_mut().for_each(|record| self.scope.redact(record));
        let omitted = self.omitted.saturating_add(cut + answer.matches_omitted.unwrap_or(0));
        Answer {
            matches_omitted: (omitted > 0).then_some(omitted),
            public_address: self.public_address,
            namespaces: self.scope,
            ..answer
        }
    }
}

fn common_times(some: &[Gap], others: &[Gap]) -> Vec<Gap> {
    let common = |one: &Gap, other: &Gap| Gap {
        from: one.from.max(other.from),
        to: one.to.min(other.to),
        ..one.clone()
    };
    let pairs = some.iter().flat_map(|one| others.iter().map(move |other| common(one, other)));
    pairs.filter(|gap| gap.from <= gap.to).take(super::MAX_GAPS_OF_A_NODE).collect()
}

fn of_a_service(name: &str) -> String {
    format!("the address is that of the Service {name}; `podwire flows --service {name}` lists its backends")
}

#[cfg(test)]
mod tests {
    use podwire_model::FlowId;
    use serde_json::json;

    use super::*;

    #[test]
    fn every_owner_is_listed_however_many_matches_other_nodes_have() {
        let of = |name: &str, id| -> Record {
            serde_json::from_value(json!({
                "id": FlowId(id), "start": "2026-01-06T09:14:03Z", "node": "n1", "proto": "tcp", "direction": "out",
                "outcome": "established", "owner": {"kind": "pod", "namespace": "shop", "name": name},
                "local": "10.244.1.2:47244", "remote": "203.0.113.5:80", "peer": {"kind": "external"}
            }))
            .unwrap()
        };
        let question = Question { peer: Some(of("cart", 0).remote), ..Question::default() };
        for (last, verdict) in [("cart", Verdict::Exact), ("rare", Verdict::Ambiguous)] {
            let mut evidence = Evidence::new(&question, &Scope::EVERYTHING, Vec::new());
            let floods = (0..9).map(|_| (0..1000).map(|id| of("cart", id)).collect());
            for (node, matches) in floods.chain([vec![of(last, 0)]]).enumerate() {
                let answer = Answer::judge(&question, matches, Vec::new(), Holder::Workload);
                evidence.add(&format!("n{node}").into(), answer);
            }
            let answer = evidence.judge();
            assert_eq!(
                (answer.answer, answer.matches.len(), answer.matches_omitted),
                (verdict, 1000, Some(8001))
            );
            assert!(answer.matches.iter().any(|record| record.owner == of(last, 0).owner));
        }
    }
}
