//! Records from conntrack, for the ends that have no socket here: forwarded connections, pods in
//! virtual machines, closed ports, and everything where the probe cannot run.

mod place;

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use podwire_directory::{Directory, Naming};
use podwire_model::nat::{Key, Translation};
use podwire_model::{Clock, Counts, Direction, Outcome, Proto, Tuple};

use self::place::Place;
use crate::Tracker;
use crate::fair::Priority;
use crate::flow::CountSource;
use crate::nat::{Claim, EntryId, Side, Tracked};
use crate::table::FlowKey;

/// How long a packet may take from conntrack to a socket.
const GRACE: Duration = Duration::from_millis(100);
/// How long an entry waits for the runtime to say whether an address is a pod's.
const RUNTIME_PATIENCE: Duration = Duration::from_millis(2500);

/// VXLAN as IANA and as Linux have it, Geneve, ESP in UDP, and WireGuard as flannel, Calico and Cilium run it.
const TUNNEL_PORTS: [u16; 7] = [4789, 8472, 6081, 4500, 51820, 51821, 51871];
/// IPv4 and IPv6 in IP, GRE and ESP.
const TUNNEL_PROTOCOLS: [u8; 4] = [4, 41, 47, 50];

impl Tracker {
    /// Begins, feeds and ends stand-ins. Returns whether an entry is waiting for the runtime.
    pub(crate) fn stand_in(&mut self, directory: &Directory, now: Clock, is_last_round: bool) -> bool {
        let mut wants_refresh = false;
        for id in std::mem::take(&mut self.nat.undecided) {
            let Some(tracked) = self.nat.get(id) else { continue };
            let age = self.read_at.saturating_sub(tracked.noticed);
            let places = self.places_of(id, directory, now);
            let is_unsure = places.contains(&Place::Unsure) && age < RUNTIME_PATIENCE;
            let is_placed = places.contains(&Place::Socket) || places.contains(&Place::Here);
            let is_early = age < GRACE && places != [Place::Socket; 2] && self.settings.sees_sockets;
            let must_wait = !is_last_round && (is_early || is_unsure && !is_placed);
            if !must_wait {
                self.record_ends(id, places, directory, now);
            }
            // The runtime is listed every few seconds anyway, which will do for the far end of a socket.
            wants_refresh |= must_wait && !is_early;
            let Some(tracked) = self.nat.get_mut(id) else { continue };
            if must_wait || is_unsure && !tracked.is_watched {
                self.nat.undecided.push(id);
            } else {
                tracked.is_undecided = false;
                if !tracked.is_watched {
                    self.nat.let_go(id, now);
                }
            }
        }
        wants_refresh
    }

    fn record_ends(&mut self, id: EntryId, places: [Place; 2], directory: &Directory, now: Clock) {
        let Some(tracked) = self.nat.get(id) else { return };
        let passes_through = !places.contains(&Place::Socket) && !places.contains(&Place::Here);
        let ends = match places {
            _ if self.is_echo_of_another_zone(tracked) || self.nat.is_continuation(tracked) => [None, None],
            _ if passes_through && is_for_everyone(tracked.entry.reply.src.ip) => [None, Some(Direction::In)],
            _ if passes_through => [Some(Direction::Forward), None],
            [initiator, responder] => [
                (initiator == Place::Here).then_some(Direction::Out),
                (responder == Place::Here).then_some(Direction::In),
            ],
        };
        let is_new = !tracked.is_watched && ends != [None, None];
        let is_refused = is_new && !self.flows.shares.has_room(tracked.tenant, Priority::Normal);
        if is_refused && (tracked.has_news || self.is_open_and_preexisting(tracked)) {
            let mut entry = tracked.entry.clone();
            entry.progress.closed |= tracked.died.is_some();
            self.summarise_entry(&entry, false, now);
        }
        let ends = if is_refused { [None, None] } else { ends };
        for (side, direction) in Side::BOTH.into_iter().zip(ends) {
            match direction {
                Some(direction) => self.record_end(Claim { id, side }, direction, directory, now),
                None => {
                    let stand_in =
                        self.nat.get_mut(id).and_then(|tracked| tracked.end_mut(side).stand_in.take());
                    self.flows.give_up(stand_in);
                }
            }
        }

        let Some(tracked) = self.nat.get_mut(id) else { return };
        let is_recorded = ends != [None, None];
        let was_watched = tracked.is_watched;
        // A closed connection is looked up once more, for its last packets.
        tracked.is_watched =
            is_recorded && tracked.died.is_none() && (tracked.has_news || !tracked.entry.progress.closed);
        if is_recorded && (tracked.is_polled || tracked.died.is_some()) {
            tracked.was_recorded |= Side::BOTH.iter().any(|side| tracked.end(*side).stand_in.is_some());
            (tracked.has_news, tracked.accounted) = (false, tracked.entry.counts.unwrap_or_default());
        }
        if tracked.is_watched && !was_watched {
            self.nat.start_polling(id, now);
        }
    }

    fn record_end(&mut self, claim: Claim, direction: Direction, directory: &Directory, now: Clock) {
        self.retire_if_reassigned(claim, directory, now);
        let Some(tracked) = self.nat.get(claim.id) else { return };
        let open = tracked
            .end(claim.side)
            .stand_in
            .filter(|key| self.flows.get(*key).is_some_and(|flow| flow.record.end.is_none()));
        let is_due = tracked.has_news || self.is_open_and_preexisting(tracked);
        let Some(key) = open.or_else(|| is_due.then(|| self.open_stand_in(claim, direction, now)).flatten())
        else {
            return;
        };
        let (Some(tracked), Some(flow)) = (self.nat.get(claim.id), self.flows.touch(key)) else { return };
        if tracked.is_polled {
            let news = tracked.entry.counts.map(|counts| counts.since(tracked.accounted));
            let news = news
                .map(|counts| if claim.side == Side::Initiator { counts } else { Counts::reversed(counts) });
            flow.record.counts = news.map(|news| {
                let mut total = flow.record.counts.unwrap_or_default();
                total += news;
                total
            });
            if flow.source == (CountSource::Conntrack { polled: false }) {
                (flow.source, flow.reported.stale) = (CountSource::Conntrack { polled: true }, true);
                // Until now we knew only when the entry was announced.
                if let Some(born) = tracked.born.filter(|_| !tracked.is_preexisting && !tracked.was_recorded)
                {
                    flow.record.start = flow.record.start.min(now.timestamp_of(born));
                }
            }
        }
        if tracked.has_news {
            flow.last = flow.last.max(tracked.news_at);
            flow.reported.stale = true;
        }
        // Conntrack does not show an ICMP error, which the wire may have.
        flow.record.outcome = match (outcome_of(tracked), flow.record.outcome) {
            (Outcome::NoReply, Outcome::Refused) => Outcome::Refused,
            (outcome, _) => outcome,
        };
        flow.closing.gone |= tracked.died.is_some() || tracked.entry.progress.closed && !tracked.has_news;
    }

    fn open_stand_in(&mut self, claim: Claim, direction: Direction, now: Clock) -> Option<FlowKey> {
        let tracked = self.nat.get(claim.id)?;
        let (tuple, used_at) = (tracked.tuples_of(claim.side).own, tracked.time_of_news());
        let first = match (tracked.has_news, tracked.born) {
            (true, _) => used_at.min(tracked.news_at),
            (false, born) => born.unwrap_or(tracked.noticed),
        };
        let is_tunnel = self.is_node_address(tuple.src.ip)
            && self.settings.sees_sockets
            && is_tunnel(tracked.entry.key.original);
        let anchor = self.anchor_of_birth(tracked.entry.started);
        let last = first.max(tracked.news_at);

        let key =
            self.open(tracked.tenant, CountSource::Conntrack { polled: false }, tuple, direction, first, now);
        self.claim(key, claim, now);
        self.nat.get_mut(claim.id)?.end_mut(claim.side).stand_in = Some(key);
        let flow = self.flows.touch(key)?;
        (flow.last, flow.record.counts, flow.record.tunnel) = (last, None, is_tunnel);
        flow.names.at = now.timestamp_of(used_at);
        self.resume_as(key, anchor);
        Some(key)
    }

    /// An entry outlives its pod, and the next holder of the address may even carry on with it.
    fn retire_if_reassigned(&mut self, claim: Claim, directory: &Directory, now: Clock) {
        let Some(tracked) = self.nat.get(claim.id) else { return };
        let Some((key, flow)) =
            tracked.end(claim.side).stand_in.and_then(|key| Some((key, self.flows.get(key)?)))
        else {
            return;
        };
        let owner = &flow.record.owner.identity;
        let holder_at = |time| directory.holder(flow.record.local.ip, time);
        let has_successor = holder_at(now.timestamp())
            .into_inner()
            .is_some_and(|holder| holder.kind.is_contained() && !holder.same_workload(owner));
        let has_left =
            holder_at((now.timestamp() - RUNTIME_PATIENCE).max(flow.names.at)) == Naming::Settled(None);
        // What was counted so far must not pass for the whole.
        let has_lost_counts =
            flow.record.counts.is_some() && tracked.is_polled && tracked.entry.counts.is_none();
        if has_lost_counts
            || owner.kind.is_contained() && !flow.record.unresolved && (has_successor || has_left)
        {
            self.flows.give_up(Some(key));
            if let Some(tracked) = self.nat.get_mut(claim.id) {
                tracked.end_mut(claim.side).stand_in = None;
            }
        }
    }

    /// Whether an entry from before our time deserves a record although we have seen no traffic.
    fn is_open_and_preexisting(&self, tracked: &Tracked) -> bool {
        // Otherwise it is most likely what a closed UDP socket left behind.
        let is_a_connection = tracked.entry.key.original.proto == Proto::TCP
            || !self.settings.sees_sockets
            || tracked.is_asked_for;
        tracked.is_preexisting && !tracked.was_recorded && !tracked.is_over() && is_a_connection
    }

    /// Open vSwitch tracks one connection in several zones. The one that translates, or else the first, speaks.
    fn is_echo_of_another_zone(&self, tracked: &Tracked) -> bool {
        let entry = &tracked.entry;
        let rank = |entry: &Translation| (!entry.is_translated(), entry.key.zone);
        let mut others =
            self.nat.ids_with(entry.key.original).iter().rev().take(4).filter_map(|id| self.nat.get(*id));
        let is_twin = |other: &Translation| {
            Key { zone: entry.key.zone, ..other.key } == entry.key && other.key.zone != entry.key.zone
        };
        !entry.is_translated()
            && others.any(|other| is_twin(&other.entry) && rank(&other.entry) < rank(entry))
    }
}

fn outcome_of(tracked: &Tracked) -> Outcome {
    let entry = &tracked.entry;
    let got_packets = entry.counts.is_some_and(|counts| counts.rx_packets > 0);
    match entry.key.original.proto {
        Proto::TCP if entry.progress.assured => Outcome::Established,
        // Conntrack drops an entry at once when a reset answers its SYN.
        Proto::TCP if !entry.progress.answered && (got_packets || entry.progress.closed) => Outcome::Refused,
        Proto::TCP => Outcome::NoReply,
        _ if entry.progress.answered => Outcome::Established,
        _ => Outcome::NoReply,
    }
}

pub(crate) fn is_tunnel(original: Tuple) -> bool {
    TUNNEL_PROTOCOLS.contains(&original.proto.number())
        || original.proto == Proto::UDP && original.dst.port.is_some_and(|port| TUNNEL_PORTS.contains(&port))
}

fn is_for_everyone(ip: IpAddr) -> bool {
    ip.is_multicast() || ip == Ipv4Addr::BROADCAST
}
