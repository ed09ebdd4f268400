//! IPVS sends a packet of the node's own on without its socket, so the probe sees only what comes back.
//! What such a socket sends is taken from conntrack.

use std::collections::BTreeMap;
use std::time::Duration;

use podwire_model::nat::Key;
use podwire_model::{Counts, Direction, Outcome};

use crate::nat::{Claim, NatTable, Side};
use crate::table::{FlowKey, FlowTable};
use crate::tracker::NodeAddresses;

/// Look-ups in one round. More sockets than this take turns.
const POLLS_PER_ROUND: usize = 1000;
/// Conntrack shows only between which look-ups a packet came, so a packet of the probe's this near dates it.
const NEAR: Duration = Duration::from_secs(1);

/// The node's own sockets that conntrack has led to another address, and that the probe has not seen send.
#[derive(Default)]
pub(crate) struct UnseenSends {
    sockets: BTreeMap<FlowKey, Sends>,
    polled_until: Option<FlowKey>,
}

struct Sends {
    /// The entry's counts that the record has, or that are not the record's.
    accounted: Option<Counts>,
    /// The packets that the record has as sent. If it gets more, the probe sees them after all.
    packets: Option<u64>,
}

impl UnseenSends {
    /// A flow is about to get this entry.
    pub(crate) fn watch(
        &mut self,
        flows: &mut FlowTable,
        nat: &NatTable,
        node: &NodeAddresses,
        key: FlowKey,
        claim: Claim,
    ) {
        let (Some(flow), Some(tracked)) = (flows.get(key), nat.get(claim.id)) else { return };
        let (own, tuples) = (flow.tuple(), tracked.tuples_of(claim.side));
        // A socket that dials a Service's address on the node sends from that address too.
        let is_the_nodes = own.src.ip == own.dst.ip || node.contains(own.src.ip);
        let is_redirected = claim.side == Side::Initiator && tuples.translated.dst != tuples.own.dst;
        let has_sent = flow.record.counts.unwrap_or_default().tx_packets > flow.reported.stored.tx_packets;
        if !(flow.source.is_socket() && is_the_nodes && is_redirected) || has_sent {
            return;
        }
        let is_first = !tracked.end(claim.side).has_socket;
        let sends = Sends { accounted: is_first.then_some(tracked.accounted), packets: None };
        self.sockets.insert(key, sends);
        if is_first
            && !tracked.is_preexisting
            && let Some(flow) = flows.touch(key)
        {
            flow.record.direction = Direction::Out;
        }
    }

    pub(crate) fn due_for_polling(&mut self, flows: &FlowTable, nat: &NatTable) -> Vec<Key> {
        let Self { sockets, polled_until } = self;
        let due = sockets.keys().filter(|key| Some(**key) > *polled_until).take(POLLS_PER_ROUND);
        let due: Vec<_> = due.copied().collect();
        *polled_until = due.last().copied().filter(|_| due.len() == POLLS_PER_ROUND);
        let entries = due.into_iter().filter_map(|key| nat.get(flows.get(key)?.claim?.id));
        entries.filter(|tracked| tracked.died.is_none()).map(|tracked| tracked.entry.key).collect()
    }

    /// Comes after the round's rows, so that no packet counts twice.
    pub(crate) fn count(&mut self, flows: &mut FlowTable, nat: &NatTable) {
        self.sockets.retain(|key, sends| {
            let Some(flow) = flows.get(*key).filter(|flow| flow.record.end.is_none()) else {
                return false;
            };
            let Some(tracked) = flow.claim.and_then(|claim| nat.get(claim.id)) else { return false };
            let packets = sends.packets.get_or_insert(flow.reported.stored.tx_packets);
            if flow.record.counts.unwrap_or_default().tx_packets != *packets {
                return false;
            }
            let Some(counts) = tracked.entry.counts else { return true };
            let news = counts.since(sends.accounted.replace(counts).unwrap_or(counts));
            if news.tx_packets > 0
                && let Some(flow) = flows.touch(*key)
            {
                let at = if tracked.news_at > flow.last + NEAR { tracked.news_at } else { flow.last };
                flow.add(Counts { rx_bytes: 0, rx_packets: 0, ..news }, at);
                *packets += news.tx_packets;
                flow.closing.gone |= tracked.entry.progress.closed;
                if tracked.entry.progress.answered && flow.record.outcome == Outcome::NoReply {
                    flow.record.outcome = Outcome::Established;
                }
            }
            true
        });
    }
}
