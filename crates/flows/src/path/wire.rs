//! Holds what the wire check saw against the flows.

use std::time::Duration;

use podwire_model::sockets::{Sighting, SightingKind};
use podwire_model::{Clock, Direction, Gap, Outcome, Proto, Tuple};

use super::doubts::route_of;
use super::trust::HOLD;
use super::{Basis, Disagreement};
use crate::Tracker;
use crate::flow::Flow;
use crate::stand_ins::is_tunnel;
use crate::table::FlowKey;

const WRONG_BELIEF: &str = "NAT that the agent did not know of may have changed connections";
/// How often the gap is prolonged while connections pass unseen.
const GAP_RENEWAL: Duration = Duration::from_secs(60);

/// How far ahead the gap reaches while the check may miss them, which spares a write in each round.
const UNCHECKED_AHEAD: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct Wire {
    /// They wait for their flows' rows.
    sightings: Vec<Sighting>,
    /// When connections were last found to pass unseen.
    passed_unseen: Option<Duration>,
    /// Until when a gap says that they may have.
    unchecked_until: Duration,
}

impl Wire {
    pub(crate) fn add(&mut self, sightings: Vec<Sighting>) {
        self.sightings.extend(sightings);
    }
}

impl Tracker {
    /// The latest packet that left otherwise than the tables say, while that bears on new connections.
    pub fn disagreement(&self, now: Clock) -> Option<Disagreement> {
        self.trust.latest_disagreement(now.monotonic)
    }

    /// Whether the wire has disagreed with the second table, which has yet to earn its trust again.
    pub fn distrusts_the_map(&self, now: Clock) -> bool {
        self.trust.distrusts_the_map(now.monotonic)
    }

    /// Whether connections have lately passed with neither a socket nor an entry.
    pub fn lets_some_pass_unseen(&self, now: Clock) -> bool {
        self.wire.passed_unseen.is_some_and(|at| now.monotonic <= at + HOLD)
    }

    /// Since the previous round, connections may have passed that no sample showed.
    pub fn on_unchecked_forwarding(&mut self, now: Clock) {
        if now.monotonic >= self.wire.unchecked_until {
            self.wire.unchecked_until = now.monotonic + UNCHECKED_AHEAD;
            let (from, to) = (now.timestamp_of(self.reported_at), now.timestamp() + UNCHECKED_AHEAD);
            self.gaps.push(Gap { from, to, reason: Gap::MAYBE_PASSING_UNSEEN.to_owned() });
        }
    }

    /// Only samples show this, so the gap reaches as far either way as one speaks for.
    fn on_passing_unseen(&mut self, now: Clock) {
        if self.wire.passed_unseen.is_none_or(|at| now.monotonic >= at + GAP_RENEWAL) {
            self.wire.passed_unseen = Some(now.monotonic);
            let (from, to) = (now.timestamp() - HOLD, now.timestamp() + HOLD);
            self.gaps.push(Gap { from, to, reason: Gap::PASSING_UNSEEN.to_owned() });
        }
    }

    /// Takes in the sightings of the packets that the rows so far have counted.
    pub(crate) fn check_the_wire(&mut self, now: Clock) {
        let read_at = self.read_at;
        let mut due: Vec<_> = self.wire.sightings.extract_if(.., |each| each.at < read_at).collect();
        // Of the devices that a packet passes, the last shows how it leaves.
        due.sort_by_key(|each| each.at);
        for sightings in due.chunk_by(|one, other| (one.at, one.kind) == (other.at, other.kind)) {
            let Some(&Sighting { at, tuple, kind }) = sightings.last() else { continue };
            match kind {
                SightingKind::Refused | SightingKind::Unreachable => self.on_icmp_error(tuple, at, kind),
                _ if tuple.dst.ip.is_loopback() => {}
                SightingKind::Other { is_syn } => self.on_other_packet(tuple, is_syn, at, now),
                SightingKind::Sent { cookie, sent } => {
                    if let Some(key) = self.sender_of(cookie, sent, at) {
                        self.on_sockets_packet(key, tuple, at, now);
                    }
                }
            }
        }
    }

    /// A stand-in has no socket to tell its packets by, but its entry may have been seen.
    pub(super) fn credit_entrys_sighting(&mut self, key: FlowKey) {
        let Some(flow) = self.flows.get(key).filter(|flow| !flow.path.is_seen && !flow.source.is_socket())
        else {
            return;
        };
        let is_seen =
            |claim: crate::nat::Claim| self.nat.get(claim.id).is_some_and(|it| it.end(claim.side).is_seen);
        if flow.path.basis == Basis::Conntrack && flow.claim.is_some_and(is_seen) {
            self.weigh_sighting(key, flow.translated_tuple(), self.read_at);
            self.mark_seen(key);
        }
    }

    fn sender_of(&self, cookie: u64, sent: Tuple, at: Duration) -> Option<FlowKey> {
        let had_begun = |(_, flow): &(FlowKey, &Flow)| flow.first <= at;
        let is_stream = sent.proto == Proto::TCP;
        // A listener answers a SYN for the socket that it has yet to make.
        let is_its = |(_, flow): &(FlowKey, &Flow)| {
            flow.source.cookie() == Some(cookie)
                || is_stream && flow.source.is_socket() && flow.record.direction == Direction::In
        };
        // NAT inside a pod has changed a stream's packets, but a datagram socket has many peers.
        let by_cookie = self.flows.with_cookie(cookie).take_while(|_| is_stream).find(had_begun);
        by_cookie.or_else(|| self.flows.with_tuple(sent).filter(had_begun).find(is_its)).map(|(key, _)| key)
    }

    fn on_sockets_packet(&mut self, mut key: FlowKey, seen: Tuple, at: Duration, now: Clock) {
        let Some(flow) = self.flows.get(key) else { return };
        let (path, cookie, is_correction) = (flow.path, flow.source.cookie(), flow.has_had_only_one(at));
        if flow.translated_tuple() == seen {
            if matches!(path.basis, Basis::Conntrack | Basis::Map) {
                self.weigh_sighting(key, seen, at);
            }
            return self.mark_seen(key);
        }
        // Netfilter does not translate what it finds invalid, such as a FIN long after the entry has gone.
        if seen == flow.tuple() && flow.claim.is_some() && path.basis == Basis::Conntrack {
            return;
        }
        let is_of_same_socket =
            |other: &Flow| other.source.cookie() == cookie && other.translated_tuple() == seen;
        if self.flows.with_tuple(seen).any(|(_, other)| is_of_same_socket(other) && other.last >= at) {
            return;
        }
        match self.nat.leading_to(seen, at) {
            Some(_) if self.has_outlived_its_entry(flow) => return,
            // NAT inside its pod, or before conntrack, hid which entry is its own.
            Some(claim) if flow.claim.is_none() && path.basis == Basis::Conntrack => {
                self.claim(key, claim, now)
            }
            // Its tuple was reused so quickly that it was given another's entry.
            Some(_) if path.basis == Basis::Conntrack => self.translate(key, seen, Basis::Wire),
            _ => {
                if let Some(since) = self.weigh_sighting(key, seen, at) {
                    let (from, to) = (now.timestamp_of(since), now.timestamp());
                    self.gaps.push(Gap { from, to, reason: WRONG_BELIEF.to_owned() });
                }
                if !is_correction {
                    key = self.succeed(key, at, now);
                }
                self.translate(key, seen, Basis::Wire);
            }
        }
        if self.flows.get(key).is_some_and(|flow| flow.translated_tuple() == seen) {
            self.mark_seen(key);
        }
    }

    /// Returns since when ended records may be wrong.
    fn weigh_sighting(&mut self, key: FlowKey, seen: Tuple, at: Duration) -> Option<Duration> {
        let flow = self.flows.get(key)?;
        let began = if flow.path.is_successor { Duration::ZERO } else { flow.first };
        self.trust.weigh(route_of(flow, &self.addresses), [flow.translated_tuple(), seen], began, at)
    }

    fn mark_seen(&mut self, key: FlowKey) {
        if let Some(flow) = self.flows.touch(key) {
            (flow.path.is_seen, flow.path.lapses, flow.path.old_doubts) = (true, 0, [false; 2]);
            if flow.path.basis == Basis::Memory {
                flow.path.basis = Basis::Wire;
            }
        }
    }

    fn on_other_packet(&mut self, seen: Tuple, is_syn: bool, at: Duration, now: Clock) {
        if let Some(claim) = self.nat.leading_to(seen, at) {
            let end = self.nat.get_mut(claim.id).map(|tracked| tracked.end_mut(claim.side));
            let stand_in = end.and_then(|end| {
                end.is_seen = true;
                end.stand_in
            });
            stand_in.map(|key| self.flows.touch(key));
        } else if (is_syn || seen.proto == Proto::UDP && !is_tunnel(seen))
            && self.is_node_address(seen.src.ip)
            && !self.summaries.have_taken_an_entry(now)
            && self.flows.with_tuple(seen).next().is_none()
            && self.nat.ids_with(seen).is_empty()
            && self.nat.ids_with(seen.reversed()).is_empty()
        {
            self.on_passing_unseen(now);
        }
    }

    fn on_icmp_error(&mut self, quoted: Tuple, at: Duration, kind: SightingKind) {
        let asker = self.flows.with_tuple(quoted).find(|(_, flow)| flow.first <= at).map(|(key, _)| key);
        let Some(flow) = asker.and_then(|key| self.flows.touch(key)) else { return };
        if flow.record.direction != Direction::In && flow.record.outcome != Outcome::Established {
            flow.closing.is_unreachable = kind == SightingKind::Unreachable;
            flow.record.outcome =
                if flow.closing.is_unreachable { Outcome::NoReply } else { Outcome::Refused };
            flow.reported.stale = true;
        }
    }
}
