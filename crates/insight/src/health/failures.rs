//! Why connections failed, from what each of their ends saw.

use std::collections::{BTreeMap, BTreeSet};

use podwire_model::{EndedBy, Gap, Kind, Outcome, Proto, Timestamp, is_a_resolvers_port};

use super::group::{Group, Pair};
use super::{Problem, Sight, Symptom};

/// Of one pair's reasons, such as names that fail.
const MAX_REASONS: usize = 3;
/// A client that fails at more ports of one server gets one row for them all.
const MAX_PORTS: usize = 32;

/// What the servers' nodes can tell.
pub(super) struct Witnesses<'a> {
    /// By their ports.
    unanswered: BTreeMap<Option<u16>, Vec<&'a Group>>,
    sight: Sight,
    gaps: &'a [Gap],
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

pub(super) fn merge_scans(groups: &mut [Group]) {
    let whole = |group: &Group| Pair { port: None, ..group.pair.clone() };
    let is_an_attempt = |group: &Group| group.outcome != Some(Outcome::Established);
    let mut ports = BTreeMap::<_, BTreeSet<_>>::new();
    groups
        .iter()
        .filter(|it| is_an_attempt(it))
        .for_each(|it| _ = ports.entry(whole(it)).or_default().insert(it.pair.port));
    groups
        .iter_mut()
        .filter(|it| is_an_attempt(it) && ports[&whole(it)].len() > MAX_PORTS)
        .for_each(|it| it.pair.port = None);
}

/// A refusal within a node, such as a kubelet gets while a pod starts, or a program at the first address of `localhost`.
pub(super) fn may_be_a_probe(group: &Group) -> bool {
    let (Pair { client, server, .. }, is_local) =
        (&group.pair, group.text("peer_node").is_none_or(|it| Some(it) == group.text("node")));
    group.outcome == Some(Outcome::Refused)
        && client.is_on_host
        && is_local
        && !server.is_outside()
        && server.kind != Kind::Service
}

pub(super) fn judge<'a>(
    pair: &Pair,
    failed: impl Iterator<Item = &'a Group> + Clone,
    stalled: &[&Group],
    witnesses: &Witnesses,
) -> Vec<Symptom> {
    let mut tallies = BTreeMap::<Problem, Tally>::new();
    // A socket's reset would have been counted, and a node's ICMP error is not.
    let was_rejected =
        failed.clone().any(|group| group.outcome == Some(Outcome::Refused) && group.sum.rx_packets == 0);
    for group in failed {
        let Some((span, (problem, reason))) =
            group.vitals.failing.zip(cause(pair, group, was_rejected, witnesses))
        else {
            continue;
        };
        let reason = if pair.port.is_none() && pair.proto.has_ports() {
            format!("at many ports: {reason}")
        } else {
            reason
        };
        let tally = tallies.entry(problem).or_default();
        tally.add(reason, group.vitals.failures, span);
        tally.is_unanswered |= group.outcome == Some(Outcome::NoReply)
            && matches!(problem, Problem::Dropped | Problem::NoReply | Problem::Dns);
    }
    for group in stalled.iter().filter(|_| !pair.client.is_outside()) {
        let reason = "the server let SYNs wait a second or more".into();
        tallies.entry(Problem::Backlog).or_default().add(
            reason,
            group.sum.connections,
            (group.time, group.time),
        );
    }
    tallies.into_iter().filter_map(|(problem, tally)| tally.into_symptom(problem)).collect()
}

fn cause(pair: &Pair, group: &Group, was_rejected: bool, witnesses: &Witnesses) -> Option<(Problem, String)> {
    if let Some(error) = group.text("dns_error") {
        return Some((Problem::Dns, format!("{}: {error}", group.text("dns_query").unwrap_or("a look-up"))));
    }
    let (ended_by, is_dns) =
        (group.text("ended_by").and_then(|end| end.parse().ok()), pair.port.is_some_and(is_a_resolvers_port));
    let (problem, reason) = match (group.outcome?, ended_by) {
        (Outcome::Established, Some(EndedBy::ServerReset)) => (Problem::Reset, "the server reset them"),
        (Outcome::NoReply, _) if !group.is_by_client => {
            let seen = witnesses.at(pair.port).filter(|seen| seen.pair == *pair);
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
        _ if pair.server.kind == Kind::Service && was_rejected && group.text("peer_node").is_none() => {
            (Problem::NoEndpoints, "the Service had no backend to pass them to")
        }
        (Outcome::Refused, _) if is_dns => (Problem::Dns, "nothing listens at the resolver's address"),
        (Outcome::Refused, _) => (Problem::Refused, "nothing listens there"),
        (Outcome::NoReply, _) if is_dns => (Problem::Dns, "the resolver does not answer"),
        (Outcome::NoReply, _) if pair.proto != Proto::TCP && was_rejected => {
            (Problem::Refused, "nothing listens there")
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

impl<'a> Witnesses<'a> {
    pub(super) fn new(handshakes: &'a [Group], sight: Sight, gaps: &'a [Gap]) -> Self {
        let mut unanswered = BTreeMap::<_, Vec<_>>::new();
        handshakes
            .iter()
            .filter(|it| handshake(it).is_some())
            .for_each(|it| unanswered.entry(it.pair.port).or_default().push(it));
        Self { unanswered, sight, gaps }
    }

    fn at(&self, port: Option<u16>) -> impl Iterator<Item = &'a Group> {
        self.unanswered.get(&port).into_iter().flatten().copied()
    }

    fn explain(&self, pair: &Pair, group: &Group) -> (Problem, &'static str) {
        let node = group.text("peer_node").or(group.text("node"));
        let is_about_it = |seen: &&Group| {
            let Pair { client, server, .. } = &seen.pair;
            let is_the_server = *server == pair.server || server.is_on_host && pair.server.is_on_host;
            // NAT may have hidden the client.
            let is_the_client = *client == pair.client || client.is_on_host;
            seen.text("node") == node && is_the_server && is_the_client
        };
        let is_in_a_gap = |gap: &Gap| {
            let overlaps =
                group.vitals.failing.is_some_and(|(first, last)| gap.from <= first && gap.to >= last);
            overlaps && gap.reason.split([' ', ':', ',']).any(|word| Some(word) == node)
        };
        let is_watched = (pair.server.kind.is_contained() || pair.server.is_on_host)
            && (self.sight.has_every_namespace || pair.server.is_a_named_pod())
            && (self.sight.has_every_node || node == group.text("node"))
            && !self.gaps.iter().any(is_in_a_gap);
        match self.at(pair.port).filter(is_about_it).find_map(handshake) {
            Some(seen) => seen,
            None if is_watched => (Problem::Dropped, "the SYNs left, and the server never saw them"),
            None => (Problem::NoReply, "the SYNs left, and no answer came; the server's end is not watched"),
        }
    }
}
