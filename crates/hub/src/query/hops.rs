//! Follows a forwarded connection to the end that a question is about.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use podwire_model::{Direction, Endpoint, Gap, Kind, Match, Question, Record, When};

use super::Inquiry;
use super::verdict::Evidence;
use crate::Cluster;

/// Each costs a question. Further ones stay unjoined, and so make the answer ambiguous.
pub(super) const MAX_JOINED: usize = 64;
/// Those whose next node is not known cost a question to every node.
const MAX_BLIND: usize = 4;
const MAX_HOPS: usize = 3;
/// How far two nodes may differ on the time of one connection.
const SKEW: Duration = Duration::from_secs(2);

/// The way from a forwarding node to one end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Toward {
    Target,
    Initiator,
}

/// Where a forwarded connection led.
#[derive(Default)]
struct Path {
    ends: Vec<Match>,
    hops: Vec<Record>,
    gaps: Vec<Gap>,
}

impl<C: Cluster> Inquiry<'_, C> {
    /// Puts the record of its own end in the place of each forwarded match, which becomes a hop.
    pub(super) async fn join_hops(&self, question: &Question, evidence: &mut Evidence) {
        let public = evidence.public_address;
        let question = &question.behind(public.as_slice()).map_or(*question, |(inside, _)| inside);
        let leads_to_a_stranger = |Match { record, .. }: &Match| {
            let is_target =
                record.direction == Direction::Forward && side_of(question, record) == Toward::Target;
            !self
                .scope
                .shows(if is_target { &record.peer.identity } else { &record.owner.identity }, record.start)
        };
        evidence.ends.take(leads_to_a_stranger);
        let (mut joined, mut blind) = (0, 0);
        let is_followed = |Match { record, .. }: &Match| {
            if record.direction != Direction::Forward || record.summary {
                return false;
            }
            joined += 1;
            blind += usize::from(next_node(record, side_of(question, record)).is_none());
            joined <= MAX_JOINED
                && (blind <= MAX_BLIND || next_node(record, side_of(question, record)).is_some())
        };
        let hops = evidence.ends.take(is_followed);
        let entered = self.entry_hops(question, evidence);
        let followed = join_all(hops.into_iter().map(|hop| self.follow_hop(question, hop)));
        let (entered, followed) = tokio::join!(entered, followed);
        evidence.hops.extend(entered);
        for mut found in followed {
            found.ends.into_iter().for_each(|end| evidence.ends.add(end));
            evidence.hops.append(&mut found.hops);
            evidence.gaps.append(&mut found.gaps);
        }
    }

    async fn follow_hop(&self, question: &Question, first: Match) -> Path {
        // An end is no surer than the least sure step on the way to it.
        let Match { mut fit, record: mut hop } = first;
        let (toward, mut path) = (side_of(question, &hop), Path::default());
        while path.hops.len() < MAX_HOPS {
            let (ours, theirs) = match toward {
                Toward::Target => (hop.true_remote(), hop.seen_as()),
                Toward::Initiator => (hop.local, hop.remote),
            };
            let next = about(question, &hop, ours, theirs);
            let mut found = match next_node(&hop, toward) {
                Some(node) => self.ask_node(node, next).await,
                None if is_outside(&hop, toward) => break,
                None => self.ask_all(next).await,
            };
            let is_new = |it: &Match| path.hops.iter().chain([&hop]).all(|seen| seen.node != it.record.node);
            let (mut further, mut ends): (Vec<_>, Vec<_>) =
                found.ends.take(is_new).into_iter().partition(|it| it.record.direction == Direction::Forward);
            // This question gave both ends, so what passes unseen cannot be another sure match.
            let is_found = ends.iter().chain(&further).any(|it| it.fit.is_sure());
            path.gaps.extend(found.gaps.into_iter().filter(|gap| !(is_found && gap.is_passing_unseen())));
            keep_nearest(&mut ends, &hop);
            keep_nearest(&mut further, &hop);
            // A sure step onward is not given up for a candidate here.
            let goes_on =
                further.iter().any(|it| it.fit.is_sure()) && ends.iter().all(|it| !it.fit.is_sure());
            path.ends
                .extend(ends.iter().map(|end| Match { fit: end.fit.max(fit), record: end.record.clone() }));
            if !ends.is_empty() && !goes_on {
                path.hops.push(hop);
                return path;
            }
            let Some(further) = further.into_iter().next() else { break };
            fit = fit.max(further.fit);
            path.hops.push(std::mem::replace(&mut hop, further.record));
        }
        path.ends.push(Match { fit, record: hop });
        path
    }

    /// The hops behind which masquerade hid the clients of `ends`. They add to an answer and never change
    /// its owner, so a node that cannot give one is no gap.
    async fn entry_hops(&self, question: &Question, evidence: &Evidence) -> Vec<Record> {
        let is_hidden =
            |end: &&Record| end.direction == Direction::In && end.peer.identity.kind == Kind::Node;
        let find = async |end: &Record| {
            let node = end.peer.node.as_ref().filter(|node| **node != end.node)?;
            let mut heard = self.ask_node(node, about(question, end, end.remote, end.seen_as())).await;
            let mut found =
                heard.ends.take(|it| it.fit.is_sure() && it.record.direction == Direction::Forward);
            keep_nearest(&mut found, end);
            found.into_iter().next().map(|hop| hop.record)
        };
        let ends = evidence.ends.iter().map(|found| &found.record);
        let asked: Vec<_> = ends.filter(is_hidden).take(MAX_JOINED).map(find).collect();
        join_all(asked).await.into_iter().flatten().collect()
    }
}

/// A client that reports the address it dialled means the target. A target that reports where a
/// connection came from means the initiator, and must never be given its own name.
fn side_of(question: &Question, hop: &Record) -> Toward {
    if question.address.is_none_or(|asked| asked.covers(hop.remote))
        && question.peer.is_none_or(|asked| asked.covers_peer(hop.local))
    {
        Toward::Target
    } else {
        Toward::Initiator
    }
}

fn next_node(hop: &Record, toward: Toward) -> Option<&Arc<str>> {
    let party = if toward == Toward::Target { &hop.peer } else { &hop.owner };
    party.node.as_ref().filter(|node| **node != hop.node)
}

/// An initiator in the cluster would have its node in the record.
fn is_outside(hop: &Record, toward: Toward) -> bool {
    toward == Toward::Initiator || hop.peer.identity.kind == Kind::Range
}

/// Asks about the same connection as `record`, at a time when it was open.
fn about(question: &Question, record: &Record, ours: Endpoint, theirs: Endpoint) -> Question {
    let when = question.when.map(|when| {
        let at = record.end.map_or(when.at, |end| when.at.min(end)).max(record.start);
        When::new(at, SKEW)
    });
    Question { address: Some(ours), peer: Some(theirs), proto: Some(record.proto), when }
}

/// A port can be used twice within the skew. If one owner had it both times, the closer record is the
/// one; if not, all stay, and the answer is ambiguous.
fn keep_nearest(found: &mut Vec<Match>, to: &Record) {
    found.sort_by_key(|it| (it.fit, it.record.start.millis().abs_diff(to.start.millis())));
    if found.windows(2).all(|pair| pair[0].record.owner.same_owner(&pair[1].record.owner)) {
        found.truncate(1);
    }
}
