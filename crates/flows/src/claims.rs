//! A flow's hold on its conntrack entry, from which it has its translation.

use podwire_model::sockets::Row;
use podwire_model::{Clock, Direction, Outcome, Proto};

use crate::Tracker;
use crate::flow::Flow;
use crate::nat::{Claim, Side, Span};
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
        let (Some(flow), Some(entry)) = (self.flows.get(key), self.nat.get_mut(claim.id)) else { return };
        entry.holders += 1;
        let view = entry.view(claim.side);
        let is_socket = flow.witness.is_socket();
        // Conntrack saw the first packet of a flow that we came to late. A TCP socket knows better still.
        let came_late =
            entry.is_elder && flow.record.proto == Proto::UDP && self.elders.knows(flow.witness.cookie());
        let direction = match claim.side {
            _ if !is_socket || !(came_late || flow.record.direction == Direction::Unknown) => {
                flow.record.direction
            }
            Side::Initiator => Direction::Out,
            Side::Responder => Direction::In,
        };
        if is_socket {
            self.hand_to_socket(claim);
        }
        let mut previous = None;
        self.flows.readdress(key, |flow| {
            previous = flow.claim.replace(claim);
            flow.record.direction = direction;
            flow.translate(view);
            flow.names.look_again();
        });
        self.unclaim(previous, now);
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
        let is_alike = self
            .nat
            .get(next.id)
            .is_some_and(|entry| entry.view(next.side).translated == flow.translated_tuple());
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
            self.give_up(stand_in);
        }
    }
}

pub(crate) fn span_of(flow: &Flow) -> Span {
    Span {
        first: flow.first,
        last: flow.last,
        established: flow.record.outcome == Outcome::Established,
        side: if flow.record.direction == Direction::In { Side::Responder } else { Side::Initiator },
        superseded: false,
    }
}
