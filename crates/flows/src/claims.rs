//! A flow's hold on its conntrack entry, from which it has its translation.

use podwire_model::sockets::Row;
use podwire_model::{Clock, Direction, Proto};

use smallvec::SmallVec;

use crate::Tracker;
use crate::flow::Flow;
use crate::nat::{Claim, Side, Span};
use crate::path::{Basis, NEWS_DELAY};
use crate::table::FlowKey;

impl Tracker {
    pub(crate) fn join(&mut self, key: FlowKey, now: Clock) {
        let Some(flow) = self.flows.get(key) else { return };
        let span = Span {
            superseded: self
                .flows
                .of_sockets_with(flow.tuple())
                .next()
                .is_some_and(|(latest, _)| latest != key),
            ..span_of(flow)
        };
        match self.nat.entry_for(flow.tuple(), span) {
            Some(claim) if flow.claim != Some(claim) => self.claim(key, claim, now),
            Some(_) => {}
            None => self.unjoined.note(key, flow),
        }
    }

    /// Gives a flow an entry's translation, and keeps the entry for as long as the flow is open.
    pub(crate) fn claim(&mut self, key: FlowKey, claim: Claim, now: Clock) {
        self.unseen_sends.watch(&mut self.flows, &self.nat, &self.addresses, key, claim);
        let (Some(flow), Some(entry)) = (self.flows.get(key), self.nat.get_mut(claim.id)) else { return };
        entry.holders += 1;
        let (is_socket, basis, before) = (flow.source.is_socket(), flow.path.basis, flow.translated_tuple());
        // Conntrack saw the first packet of a flow that we came to late. A TCP socket knows better still.
        let came_late = entry.is_preexisting
            && flow.record.proto == Proto::UDP
            && self.preexisting.knows(flow.source.cookie());
        let direction = match claim.side {
            _ if !is_socket || !(came_late || flow.record.direction == Direction::Unknown) => {
                flow.record.direction
            }
            Side::Initiator => Direction::Out,
            Side::Responder => Direction::In,
        };
        if is_socket {
            self.nat
                .chain(claim)
                .collect::<SmallVec<[_; 2]>>()
                .into_iter()
                .for_each(|it| self.hand_to_socket(it));
        }
        let Some((flow, translated)) = self.flows.touch(key).zip(self.nat.translated(claim)) else { return };
        let previous = flow.claim.replace(claim);
        flow.record.direction = direction;
        flow.translate(before);
        flow.names.look_again();
        // What happens after conntrack is known better from where it was learnt.
        if basis == Basis::Conntrack || basis == Basis::Memory && translated == before {
            self.translate(key, translated, Basis::Conntrack);
        }
        self.unclaim(previous, now);
    }

    /// Whether a TCP connection's next packet will make a new entry, which may translate it otherwise.
    pub(crate) fn has_outlived_its_entry(&self, flow: &Flow) -> bool {
        let has_none = match flow.claim.and_then(|claim| self.nat.get(claim.id)) {
            Some(held) => held.died.is_some() && !held.entry.progress.closed,
            None => flow.path.basis == Basis::Memory,
        };
        has_none && flow.record.proto == Proto::TCP && flow.is_established()
    }

    /// Conntrack has picked up a connection in mid-stream.
    pub(crate) fn pick_up(&mut self, mut key: FlowKey, claim: Claim, now: Clock) {
        let (Some(flow), Some(after)) = (self.flows.get(key), self.nat.translated(claim)) else { return };
        let before = match flow.claim {
            Some(held) => self.nat.translated(held),
            // An entry that changes nothing says nothing of NAT elsewhere.
            None => Some(if after == flow.tuple() { after } else { flow.translated_tuple() }),
        };
        if before != Some(after) {
            let noticed =
                self.nat.get(claim.id).map_or(flow.last, |entry| entry.born.unwrap_or(entry.noticed));
            let has_row = noticed < flow.last + NEWS_DELAY;
            key = self.succeed(key, if has_row { flow.last } else { noticed }, now);
        }
        self.claim(key, claim, now);
    }

    pub(crate) fn unclaim(&mut self, claim: Option<Claim>, now: Clock) {
        if let Some(claim) = claim
            && let Some(entry) = self.nat.get_mut(claim.id)
        {
            entry.holders = entry.holders.saturating_sub(1);
            self.nat.let_go(claim.id, now);
        }
    }

    /// A quiet UDP flow outlives its entry, and the next one may have another port or backend.
    pub(crate) fn keeps_its_translation(&mut self, key: FlowKey, row: &Row, now: Clock) -> bool {
        let Some(flow) = self.flows.get(key) else { return false };
        let Some(held) = flow.claim else { return true };
        if self.nat.get(held.id).is_some_and(|entry| entry.died.is_none_or(|died| died >= row.last)) {
            return true;
        }
        let established = row.counts.tx_packets > 0 && row.counts.rx_packets > 0;
        let side = if row.sent_first { Side::Initiator } else { Side::Responder };
        let span = Span { first: row.first, last: row.last, established, side, superseded: false };
        let Some(next) = self.nat.entry_for(flow.tuple(), span) else { return true };
        let is_alike = self.nat.translated(next) == self.nat.translated(held);
        if is_alike {
            self.claim(key, next, now);
        }
        is_alike
    }

    /// A socket speaks for this end from now on.
    pub(crate) fn hand_to_socket(&mut self, claim: Claim) {
        if let Some(tracked) = self.nat.get_mut(claim.id) {
            let end = tracked.end_mut(claim.side);
            end.has_socket = true;
            let stand_in = end.stand_in.take();
            self.flows.give_up(stand_in);
        }
    }
}

pub(crate) fn span_of(flow: &Flow) -> Span {
    Span {
        first: flow.first,
        last: flow.last,
        established: flow.is_established(),
        side: if flow.record.direction == Direction::In { Side::Responder } else { Side::Initiator },
        superseded: false,
    }
}
