//! What becomes of a connection between its socket and the wire, and how well that is known.
//!
//! Conntrack gives a first belief, a second table may carry it further, and the wire outranks both.

mod doubts;
mod trust;
mod wire;

use std::time::Duration;

use podwire_model::nat::Source;
use podwire_model::{Clock, Endpoint, Tuple};

use self::doubts::route_of;
pub use self::trust::Disagreement;
pub(crate) use self::trust::Trust;
pub(crate) use self::wire::Wire;
use crate::Tracker;
use crate::flow::Flow;
use crate::table::FlowKey;

/// No NAT forgets a connection that has been quiet for less, or closed for less.
const SHORTEST_MAPPING: Duration = Duration::from_secs(10);
/// A pause that long is taken for the moment at which a translation changed.
const PAUSE: Duration = Duration::from_secs(1);
/// How long after a packet we learn of the translation that it made.
pub(crate) const NEWS_DELAY: Duration = Duration::from_secs(5);

/// Where a record's translation comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Basis {
    /// Conntrack, which may have no entry or change nothing.
    #[default]
    Conntrack,
    /// The second table.
    Map,
    Wire,
    /// It was true once: before a restart, or before the second table lost it.
    Memory,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Path {
    pub basis: Basis,
    /// The socket's own peer, where a load balancer gave it another than the one that it dialled.
    pub reached: Option<Endpoint>,
    /// A packet of it was seen to leave as the record says.
    pub is_seen: bool,
    /// Since its translation was last known, how often it may have got a new one.
    pub lapses: u8,
    /// What was in doubt before a restart, or when its translation became a memory. Only its own sighting ends that.
    pub old_doubts: [bool; 2],
    /// It has had no packet since before the agent started.
    pub has_slept: bool,
    /// It has had traffic after a pause in which NAT may have forgotten it.
    has_rested: bool,
    /// It carries on with the connection of an earlier flow.
    is_successor: bool,
    /// The first packet after its latest pause.
    woke_at: Duration,
}

impl Path {
    /// Traffic begins again at `first`, having ended at `last`.
    pub(crate) fn on_traffic(&mut self, last: Duration, first: Duration) {
        let last = if std::mem::take(&mut self.has_slept) { Duration::ZERO } else { last };
        if first >= last + PAUSE {
            self.woke_at = first;
        }
        if first >= last + SHORTEST_MAPPING {
            self.has_rested = true;
            self.lapses =
                self.lapses.saturating_add(matches!(self.basis, Basis::Wire | Basis::Memory).into());
        }
    }
}

impl Flow {
    /// As its record has them: about its local end, and about its remote one.
    pub(crate) fn doubts(&self) -> [bool; 2] {
        [self.record.outside_unknown, self.record.backend_unknown]
    }

    /// Whether a translation that it is found to have at that time is the one that it has always had.
    fn has_had_only_one(&self, at: Duration) -> bool {
        let Path { is_seen, has_rested, has_slept, basis, .. } = self.path;
        !(is_seen || has_rested || has_slept || basis == Basis::Memory) && at < self.last + SHORTEST_MAPPING
    }

    /// Whether NAT that tells of no ends may have given its outside port to another by that time.
    pub(crate) fn may_have_lapsed_by(&self, time: Duration) -> bool {
        let has_paused = self.path.has_slept || time >= self.last + SHORTEST_MAPPING;
        has_paused && self.path.basis != Basis::Conntrack && self.record.outside.is_some()
    }
}

impl Tracker {
    /// Asks a table that translates after conntrack, and announces nothing, about this round's traffic.
    pub fn consult(&mut self, source: &mut impl Source, now: Clock) {
        let mut keys = std::mem::take(&mut self.active);
        keys.sort_unstable();
        keys.dedup();
        for key in keys {
            let Some(flow) = self.flows.get(key).filter(|flow| flow.path.basis != Basis::Wire) else {
                continue;
            };
            // By now the table may speak of a later connection.
            let is_stale = flow.is_closed() && now.monotonic > flow.last + SHORTEST_MAPPING;
            if is_stale || flow.tuple().dst.ip.is_loopback() {
                continue;
            }
            let before = flow.claim.and_then(|claim| self.nat.translated(claim)).unwrap_or(flow.tuple());
            let found = source.find(before).ok().flatten().map(|found| found.reply.reversed());
            let (basis, is_closed, last) = (flow.path.basis, flow.is_closed(), flow.last);
            match found.filter(|after| *after != before) {
                Some(after)
                    if basis == Basis::Conntrack && !flow.path.has_rested
                        || after == flow.translated_tuple() =>
                {
                    self.translate(key, after, Basis::Map)
                }
                Some(after) => {
                    let successor = self.succeed(key, last, now);
                    self.translate(successor, after, Basis::Map);
                }
                None if basis == Basis::Map && !is_closed => {
                    if let Some(flow) = self.flows.touch(key) {
                        (flow.path.basis, flow.path.lapses, flow.path.old_doubts) =
                            (Basis::Memory, 1, flow.doubts());
                    }
                }
                None => {}
            }
        }
    }

    /// Puts into the record what the connection looks like beyond NAT.
    pub(crate) fn translate(&mut self, key: FlowKey, translated: Tuple, basis: Basis) {
        self.flows.readdress(key, |flow| {
            if translated != flow.translated_tuple() {
                flow.translate(translated);
                flow.names.look_again();
                flow.path.is_seen = false;
            }
            (flow.path.basis, flow.path.lapses) = (basis, 0);
        });
    }

    /// The connection has had another translation since `by` or before. A record has only one, so that each
    /// answers for its own time: this ends the flow, and begins one for the same socket.
    pub(crate) fn succeed(&mut self, key: FlowKey, by: Duration, now: Clock) -> FlowKey {
        let Some(old) = self.flows.touch(key) else { return key };
        let has_just_woken = (old.path.woke_at..old.path.woke_at + NEWS_DELAY).contains(&by);
        let first = if has_just_woken { old.path.woke_at } else { by.saturating_sub(PAUSE) }.max(old.first);
        let (record, closing, path) = (old.record.clone(), old.closing, old.path);
        let (source, tuple, netns, last, claim) = (old.source, old.tuple(), old.netns, old.last, old.claim);
        old.closing.gone = true;
        old.path.lapses = path.lapses.saturating_sub(1);

        let (tenant, symptoms) = (old.tenant, old.symptoms);
        let successor = self.open(tenant, source, tuple, record.direction, first, now);
        if let Some(new) = self.flows.touch(successor) {
            (new.netns, new.last, new.path.reached) = (netns, last.max(first), path.reached);
            new.path.is_successor = true;
            new.closing = closing;
            new.record.owner.take_process_of(record.owner);
            (new.symptoms, new.record.sni) = (symptoms, record.sni);
            (new.record.remote, new.record.outcome, new.record.dns) =
                (record.remote, record.outcome, record.dns);
            new.translate(tuple);
        }
        if let Some(claim) = claim {
            self.claim(successor, claim, now);
        }
        successor
    }

    /// Marks the ends of a record that NAT may have changed unseen. Its peer has been named.
    pub(crate) fn weigh_doubts(&mut self, key: FlowKey) {
        if self.flows.get(key).is_some_and(|flow| flow.record.summary) {
            return;
        }
        self.credit_entrys_sighting(key);
        let Some(flow) = self.flows.get(key) else { return };
        // kube-proxy masquerades for its Services whatever does so for the rest.
        if flow.record.outside.is_some() && (flow.record.backend.is_none() || flow.path.basis == Basis::Map) {
            self.trust.note(route_of(flow, &self.addresses), self.read_at);
        }
        let doubts = self.trust.doubts_about(flow, &self.addresses);
        if doubts != flow.doubts() {
            self.flows.set_doubts(key, doubts);
        }
    }
}
