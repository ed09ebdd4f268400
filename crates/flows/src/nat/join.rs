//! Which entry is a socket's. A tuple can be reused many times between two rounds, each time with
//! another translation, so the choice goes by time.

use std::time::Duration;

use podwire_model::Tuple;

use super::{Claim, NatTable, Side, Tracked};

/// Entries examined for one flow.
const NEARBY: usize = 16;
/// A pod's first packet reaches conntrack after the probe, and later still if it waits for a neighbour.
const FIRST_PACKET_DELAY: Duration = Duration::from_secs(1);

/// What is known of when a socket used a tuple.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub first: Duration,
    pub last: Duration,
    /// Packets have gone both ways, and the peer did not refuse.
    pub established: bool,
    /// The end that it must be, if the tuple has no ports to tell; and which began, either way.
    pub side: Side,
    /// A later connection has the same tuple.
    pub superseded: bool,
}

impl NatTable {
    /// The entry of the socket that had `tuple` during `span`.
    pub(crate) fn entry_for(&self, tuple: Tuple, span: Span) -> Option<Claim> {
        let claim_of = |(id, tracked): &(_, &Tracked)| Claim { id: *id, side: tracked.side_of(tuple) };
        let ids = self.ids_with(tuple);
        if !tuple.proto.has_ports() {
            // Each ping has its own entry, and all between two addresses are translated alike.
            let mut latest = ids.iter().rev().take(NEARBY).filter_map(|id| Some((*id, self.get(*id)?)));
            return latest
                .find(|(_, each)| each.side_of(tuple) == span.side && span.overlaps(each))
                .as_ref()
                .map(claim_of);
        }

        let is_past = |id: &_| self.get(*id).is_some_and(|each| span.is_after(each, each.side_of(tuple)));
        let skip =
            if ids.len() > NEARBY { ids.partition_point(is_past).saturating_sub(NEARBY / 2) } else { 0 };
        let nearby = || {
            let entries = ids.iter().skip(skip).take(NEARBY).filter_map(|id| Some((*id, self.get(*id)?)));
            entries.filter(|(_, each)| span.overlaps(each))
        };
        // Zones have a history each. Open vSwitch tracks one connection in several, and translates in one.
        let best_in_zone = |zone| {
            let in_zone = || nearby().filter(|(_, each)| each.entry.key.zone == zone);
            in_zone().find(|(_, each)| span.fits(each, each.side_of(tuple))).or_else(|| in_zone().next())
        };
        nearby()
            .filter_map(|(_, each)| best_in_zone(each.entry.key.zone))
            .min_by_key(|(_, each)| (each.end(each.side_of(tuple)).has_socket, !each.entry.is_translated()))
            .as_ref()
            .map(claim_of)
    }

    /// The socket's own tuple, if `sent` is that of a packet which has already been translated.
    pub(crate) fn untranslated(&self, sent: Tuple, own_port: Option<u16>) -> Option<Tuple> {
        let is_own = |tuple: Tuple| own_port.is_none_or(|port| tuple.src.port == Some(port));
        let latest = |tuple| self.ids_with(tuple).last().and_then(|id| self.get(*id));
        if is_own(sent) && latest(sent).is_some() {
            return None;
        }
        let answer = latest(sent.reversed())?;
        Side::BOTH
            .map(|side| answer.tuples_of(side))
            .into_iter()
            .find(|tuples_of| tuples_of.translated == sent && is_own(tuples_of.own))
            .map(|tuples_of| tuples_of.own)
    }

    /// Whether an entry has `tuple` for an end that no socket has yet.
    pub(crate) fn has_unclaimed(&self, tuple: Tuple) -> bool {
        let mut latest = self.ids_with(tuple).iter().rev().take(NEARBY).filter_map(|id| self.get(*id));
        latest.any(|each| !each.end(each.side_of(tuple)).has_socket)
    }
}

impl Span {
    /// Whether the entry had died by the time that the socket certainly had one. Without exact times,
    /// entries and sockets are paired in order.
    fn is_after(self, tracked: &Tracked, side: Side) -> bool {
        let in_use_at = if self.established { self.last } else { self.first };
        let was_anothers = tracked.entry.stopped.is_none() && tracked.end(side).has_socket;
        tracked.died.is_some_and(|died| died < in_use_at || was_anothers)
    }

    /// Whether the entry can be the socket's at all.
    pub(crate) fn overlaps(self, tracked: &Tracked) -> bool {
        let born_in_time = match tracked.born {
            Some(born) if self.established || self.superseded && !tracked.was_announced => born <= self.last,
            Some(born) => born <= self.last + FIRST_PACKET_DELAY,
            // It may be the later connection's, with ours come and gone unseen.
            None => tracked.was_announced || !self.superseded,
        };
        born_in_time && tracked.died.is_none_or(|died| died >= self.first)
    }

    /// Of the entries that overlap, the socket's is the first that fits.
    ///
    /// A pod's first packet passes the probe, then ends the previous entry, and then makes its own. So
    /// the previous one overlaps too.
    fn fits(self, tracked: &Tracked, side: Side) -> bool {
        let is_free = !tracked.end(side).has_socket;
        if !self.established && self.side == Side::Initiator {
            return tracked.born.map_or(is_free && tracked.noticed >= self.first, |born| born >= self.first);
        }
        !self.is_after(tracked, side)
    }
}
