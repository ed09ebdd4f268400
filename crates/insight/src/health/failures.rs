//! Why connections failed, from what each of their ends saw.

use std::collections::BTreeMap;

use podwire_model::{EndedBy, Gap, Kind, Outcome, Proto, Timestamp};

use super::group::{Group, Pair};
use super::{Problem, Symptom};

const DNS_PORT: u16 = 53;
/// Of one pair's reasons, such as names that fail.
const MAX_REASONS: usize = 3;

/// What the servers' nodes can tell.
pub(super) struct Witnesses<'a> {
    pub(super) unanswered: &'a [Group],
    pub(super) reaches_every_node: bool,
    pub(super) gaps: &'a [Gap],
}

#[derive(Default)]
struct Tally {
    span: Option<(Timestamp, Timestamp)>,
    reasons: BTreeMap<String, u64>,
    is_unanswered: bool,
}

impl Tally {
    fn add(&mut self, reason: String, count: u64, (first, last): (Timestamp, Timestamp)) {
        *self.reasons.entry(reason).or_default() += count;
        self.span = Some(self.span.map_or((first, last), |span| (span.0.min(first), span.1.max(last))));
    }

    fn into_symptom(self, problem: Problem) -> Option<Symptom> {
        let mut reasons = Vec::from_iter(self.reasons);
        reasons.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let word = |(reason, count): &(String, u64)| {
            if reasons.len() > 1 { format!("{reason} ({count})") } else { reason.clone() }
        };
        let rest = (reasons.len() > MAX_REASONS).then(|| format!("and {} more", reasons.len() - MAX_REASONS));
        let evidence = Vec::from_iter(reasons.iter().take(MAX_REASONS).map(word).chain(rest)).join("; ");
        let affected = reasons.iter().map(|(_, count)| count).sum();
        Some(Symptom { problem, affected, span: self.span?, evidence, is_unanswered: self.is_unanswered })
    }
}

pub(super) fn judge<'a>(
    pair: &Pair,
    failed: impl Iterator<Item = &'a Group> + Clone,
    stalled: &[&Group],
    witnesses: &Witnesses,
) -> Vec<Symptom> {
    let mut tallies = BTreeMap::<Problem, Tally>::new();
    let was_refused = failed.clone().any(|group| group.outcome == Some(Outcome::Refused));
    for group in failed {
        let Some((span, (problem, reason))) =
            group.vitals.failing.zip(cause(pair, group, was_refused, witnesses))
        else {
            continue;
        };
        let tally = tallies.entry(problem).or_default();
        tally.add(reason, group.vitals.failures, span);
        tally.is_unanswered |= group.outcome == Some(Outcome::NoReply)
            && matches!(problem, Problem::Dropped | Problem::NoReply | Problem::Dns);
    }
    // A server that had to send again did answer the first SYN.
    for group in stalled
        .iter()
        .filter(|group| !pair.client.is_outside() && group.sum.connections > group.vitals.retransmits)
    {
        let (reason, count) = (
            "the server let SYNs wait a second or more".into(),
            group.sum.connections - group.vitals.retransmits,
        );
        tallies.entry(Problem::Backlog).or_default().add(reason, count, (group.time, group.time));
    }
    tallies.into_iter().filter_map(|(problem, tally)| tally.into_symptom(problem)).collect()
}

fn cause(pair: &Pair, group: &Group, was_refused: bool, witnesses: &Witnesses) -> Option<(Problem, String)> {
    if let Some(error) = group.text("dns_error") {
        return Some((Problem::Dns, format!("{}: {error}", group.text("dns_query").unwrap_or("a look-up"))));
    }
    let (ended_by, is_dns) =
        (group.text("ended_by").and_then(|end| end.parse().ok()), pair.port == Some(DNS_PORT));
    let (problem, reason) = match (group.outcome?, ended_by) {
        (Outcome::Established, Some(EndedBy::ServerReset)) => (Problem::Reset, "the server reset them"),
        (Outcome::NoReply, _) if !group.is_by_client => {
            let seen = witnesses.unanswered.iter().filter(|seen| seen.pair == *pair);
            seen.filter_map(handshake).find(|(problem, _)| *problem == Problem::Backlog)?
        }
        // Strangers scan ports, and go away.
        _ if pair.client.is_outside() => return None,
        (Outcome::Established, Some(EndedBy::Timeout)) => {
            (Problem::Reset, "they timed out, as the other end fell silent")
        }
        (Outcome::Established, _) => {
            (Problem::Reset, "the client reset them, with no answer after a second or more")
        }
        // A node sends few ICMP errors a second, and is silent about the rest.
        _ if pair.server.kind == Kind::Service && was_refused => {
            (Problem::NoEndpoints, "the Service had no backend to pass them to")
        }
        (Outcome::Refused, _) if is_dns => (Problem::Dns, "nothing listens at the resolver's address"),
        (Outcome::Refused, _) => (Problem::Refused, "nothing listens on that port"),
        (Outcome::NoReply, _) if is_dns => (Problem::Dns, "the resolver does not answer"),
        (Outcome::NoReply, _) if pair.proto != Proto::TCP && was_refused => {
            (Problem::Refused, "nothing listens on that port")
        }
        (Outcome::NoReply, _) if pair.proto != Proto::TCP => {
            (Problem::NoReply, "the server cannot be reached")
        }
        (Outcome::NoReply, _) => witnesses.explain(pair, group),
    };
    Some((problem, reason.to_owned()))
}

/// What a server's record of an unanswered handshake shows. One with no process only stands in for a socket.
fn handshake(group: &Group) -> Option<(Problem, &'static str)> {
    match (group.sum.tx_packets, group.text("process")) {
        (0, None) => None,
        (0, Some(_)) => {
            Some((Problem::Backlog, "the listener saw the SYNs and did not answer: its accept queue is full"))
        }
        _ => Some((Problem::Dropped, "the server answered, and the client never saw it")),
    }
}

impl Witnesses<'_> {
    fn explain(&self, pair: &Pair, group: &Group) -> (Problem, &'static str) {
        let node = group.text("peer_node").or(group.text("node"));
        let is_about_it = |seen: &&Group| {
            let Pair { client, server, port, .. } = &seen.pair;
            let is_the_server = *server == pair.server || server.is_on_host && pair.server.is_on_host;
            // NAT may have hidden the client.
            let is_the_client = *client == pair.client || client.is_on_host;
            *port == pair.port && seen.text("node") == node && is_the_server && is_the_client
        };
        let is_in_a_gap = |gap: &Gap| {
            let overlaps =
                group.vitals.failing.is_some_and(|(first, last)| gap.from <= first && gap.to >= last);
            overlaps && gap.reason.split([' ', ':', ',']).any(|word| Some(word) == node)
        };
        let is_watched = (pair.server.kind.is_contained() || pair.server.is_on_host)
            && (self.reaches_every_node || node == group.text("node"))
            && !self.gaps.iter().any(is_in_a_gap);
        match self.unanswered.iter().filter(is_about_it).find_map(handshake) {
            Some(seen) => seen,
            None if is_watched => (Problem::Dropped, "the SYNs left, and the server never saw them"),
            None => (Problem::NoReply, "the SYNs left, and no answer came; the server's end is not watched"),
        }
    }
}
