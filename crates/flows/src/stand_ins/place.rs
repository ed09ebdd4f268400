//! Where each end of an entry is, which decides whether conntrack must speak for it.

use podwire_directory::Directory;
use podwire_model::{Clock, Direction};

use super::{GRACE, is_tunnel};
use crate::Tracker;
use crate::claims::span_of;
use crate::flow::Flow;
use crate::nat::{Claim, EntryId, POLL_INTERVAL, Side, Tracked};
use crate::path::Basis;

/// Where one end of an entry is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Socket,
    /// At an address of this node or of one of its pods, with no socket that the probe sees.
    Here,
    Elsewhere,
    /// Elsewhere, unless the runtime is about to report a new pod.
    Unsure,
}

impl Tracker {
    /// The initiator's place, and the responder's.
    pub(super) fn places_of(&mut self, id: EntryId, directory: &Directory, now: Clock) -> [Place; 2] {
        let Some(tracked) = self.nat.get(id) else { return [Place::Elsewhere; 2] };
        let places = Side::BOTH.map(|side| self.place_by_address(tracked, side, directory, now));
        let here = Side::BOTH
            .map(|side| (places[side as usize] == Place::Here).then(|| tracked.tuples_of(side).own.src.ip));
        here.into_iter().flatten().for_each(|ip| self.nat.note_local(ip, false));
        // By far the most common: a socket's connection to somewhere else.
        if places.contains(&Place::Socket) && !places.contains(&Place::Here) {
            return places;
        }
        Side::BOTH.map(|side| match places[side as usize] {
            Place::Socket => Place::Socket,
            _ if self.find_its_socket(Claim { id, side }, directory, now) => Place::Socket,
            Place::Here if self.is_summarised(Claim { id, side }) => Place::Socket,
            place => place,
        })
    }

    /// Whether an end that has no flow is most likely a socket's whose bytes are in a summary.
    fn is_summarised(&self, claim: Claim) -> bool {
        self.nat.get(claim.id).is_some_and(|tracked| {
            let own = tracked.tuples_of(claim.side).own;
            tracked.end(claim.side).stand_in.is_none()
                && !is_tunnel(tracked.entry.key.original)
                && self.summaries.cover(own.src, own.proto)
        })
    }

    fn place_by_address(&self, tracked: &Tracked, side: Side, directory: &Directory, now: Clock) -> Place {
        let (end, ip) = (tracked.end(side), tracked.tuples_of(side).own.src.ip);
        if end.has_socket {
            return Place::Socket;
        }
        let stand_in = end.stand_in.and_then(|key| self.flows.get(key));
        if self.is_node_address(ip)
            || stand_in.is_some_and(|flow| flow.record.direction != Direction::Forward)
        {
            return Place::Here;
        }
        let holder = directory.holder(ip, now.timestamp_of(tracked.time_of_news()));
        match (holder.is_settled(), holder.into_inner()) {
            (_, Some(_)) => Place::Here,
            (true, None) => Place::Elsewhere,
            (false, None) => Place::Unsure,
        }
    }

    /// A flow claims one entry, but others may be its traffic too: in another zone, or another ping's.
    fn find_its_socket(&mut self, claim: Claim, directory: &Directory, now: Clock) -> bool {
        let Some(tracked) = self.nat.get(claim.id) else { return false };
        let tuple = tracked.tuples_of(claim.side).own;
        let latest = self.flows.of_sockets_with(tuple).next();
        if let Some((key, flow)) =
            latest.filter(|(_, flow)| self.has_outlived_its_entry(flow) && flow.claim != Some(claim))
        {
            // A new socket with the same tuple may yet claim it.
            if self.read_at < tracked.noticed + GRACE {
                return false;
            }
            let held = flow.claim.and_then(|held| self.nat.get(held.id));
            // While the socket is open the tuple is its own, even if the row of that packet was lost.
            let is_heir = |held: &Tracked| {
                held.entry.key.zone == tracked.entry.key.zone
                    && (!flow.is_closed() || held.died.is_some_and(|died| flow.last + POLL_INTERVAL >= died))
            };
            if tracked.noticed >= flow.opened_at && held.is_none_or(is_heir) {
                self.pick_up(key, claim, now);
                return true;
            }
        }
        // The wire may have shown that a socket's packets reach conntrack so.
        let is_its_traffic = |flow: &Flow| {
            flow.source.is_socket() && (flow.tuple() == tuple || flow.path.basis == Basis::Wire)
        };
        let is_covered =
            self.flows.with_tuple(tuple).filter(|(_, flow)| is_its_traffic(flow)).any(|(_, flow)| {
                let span = span_of(flow);
                let is_active = tracked.has_news && flow.last + POLL_INTERVAL >= self.read_at;
                (tuple.proto.has_ports() || span.side == claim.side) && (span.overlaps(tracked) || is_active)
            });
        if is_covered {
            self.hand_to_socket(claim);
            return true;
        }
        !self.is_node_address(tuple.src.ip) && self.join_through_nested_nat(claim, directory, now)
    }
}
