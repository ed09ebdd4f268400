//! The rule that counts each byte and each connection once.
//!
//! A byte counts at its sender, or at its receiver where the total does not have the sender's record.

#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::sync::Arc;

use crate::{
    Call, Counts, Direction, Endpoint, Identity, Kind, Listener, Outcome, Party, Program, Reach, Record,
    Sighting, Sum,
};

/// What a record adds to a total.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counted<'a> {
    /// The record in whose group it belongs.
    pub like: Cow<'a, Record>,
    pub share: Share,
    /// Its peer may be on another node, which only a hub can tell.
    pub unplaced: Option<Sighting>,
    /// Its far end may count the same bytes, which also only a hub can tell.
    pub call: Option<Call>,
}

/// Which parts of a record count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Share {
    pub sent: bool,
    pub received: bool,
    pub connection: bool,
    /// What the record sent counts as received, and the reverse.
    pub is_turned: bool,
}

impl Share {
    pub const WHOLE: Self = Self { sent: true, received: true, connection: true, is_turned: false };

    /// Its part of some connections that are alike, and of their counts.
    pub fn of(self, counts: Counts, connections: u64) -> Sum {
        let keep = |wanted, count| if wanted { count } else { 0 };
        let counts = Counts {
            tx_bytes: keep(self.sent, counts.tx_bytes),
            tx_packets: keep(self.sent, counts.tx_packets),
            rx_bytes: keep(self.received, counts.rx_bytes),
            rx_packets: keep(self.received, counts.rx_packets),
            retransmits: 0,
        };
        Sum::new(if self.is_turned { counts.reversed() } else { counts }, keep(self.connection, connections))
    }

    pub(crate) fn is_nothing(self) -> bool {
        !(self.sent || self.received || self.connection)
    }
}

/// The record's part of a total of the records that are `included`. A hop that stands in for its target comes with
/// the target's record.
pub(crate) fn share(
    record: &Record,
    reach: &Reach,
    included: impl Fn(&Record) -> bool,
) -> (Share, Option<Record>) {
    match record.direction {
        _ if !record.adds_to_totals() => (Share::default(), None),
        Direction::Forward => share_of_hop(record, reach, included),
        _ => (share_of_end(record, reach, included), None),
    }
}

/// A filter or a caller's rights can include one end and not the other, which knows neither the name
/// that was asked for nor the addresses before NAT. Then this end counts both directions.
fn share_of_end(record: &Record, reach: &Reach, included: impl Fn(&Record) -> bool) -> Share {
    // The pod behind a Service may be on any other node.
    let is_elsewhere = match record.reached_an_unknown_pod() {
        true => reach.has_several(),
        false => reach.has_other(record.peer.node.as_deref(), &record.node),
    };
    if !is_elsewhere && !record.peer.watched {
        return Share::WHOLE;
    }
    let far_end = as_the_far_end_has_it(record);
    if !included(&far_end) {
        return Share::WHOLE;
    }
    let own = Share { received: false, connection: record.counts_as_connection(), ..Share::WHOLE };
    if !is_elsewhere {
        return own;
    }
    if let Some(share) = share_through_a_node_port(record, &far_end, &included) {
        return share;
    }
    // A server that sees only a masquerading node takes itself for the one end that is included.
    let is_masqueraded = record.direction == Direction::Out && record.outside.is_some();
    if is_masqueraded
        && record.peer.identity.kind != Kind::Service
        && !included(&as_the_far_end_has_it(&far_end))
    {
        return Share::default();
    }
    let speaks_for_both = match record.direction {
        Direction::Out | Direction::Forward => true,
        Direction::In => false,
        Direction::Unknown => Some(&record.node) > record.peer.node.as_ref(),
    };
    Share { connection: own.connection && speaks_for_both, ..own }
}

/// A NodePort may hide the client from its server, which then takes itself for the one end that is included. The client
/// cannot know whether it does, so the server counts both directions in any case.
fn share_through_a_node_port(
    record: &Record,
    far_end: &Record,
    included: impl Fn(&Record) -> bool,
) -> Option<Share> {
    let is_translated_here = record.outside.is_some() && record.owner.identity.service.is_some();
    let (server, share) = match record.direction {
        Direction::Out if record.peer.identity.kind == Kind::Service && record.peer.node.is_some() => {
            (far_end, Share::default())
        }
        Direction::In if is_translated_here => (record, Share::WHOLE),
        _ => return None,
    };
    let node = Party {
        node: Some(server.node.clone()),
        ..Party::new(Identity::named(Kind::Node, &server.node).into())
    };
    let blind = Record { peer: node, ..server.clone() };
    (included(&blind) && !included(&as_the_far_end_has_it(&blind))).then_some(share)
}

/// For an end on another node than its peer. Where nobody saw who began, the node with the lower name is the client's.
pub(crate) fn call_of(record: &Record) -> Option<Call> {
    let listener = |address, pod| Listener { proto: record.proto, address, pod };
    let pod = |party: &Party| party.identity.name.clone().filter(|_| party.identity.kind == Kind::Pod);
    let is_client = match record.direction {
        Direction::Out => true,
        Direction::In => false,
        Direction::Unknown => Some(&record.node) < record.peer.node.as_ref(),
        Direction::Forward => return None,
    };
    if is_client {
        return Some(Call {
            called: Some(listener(record.true_remote(), pod(&record.peer))),
            served: Vec::new(),
        });
    }
    // Its clients may know it by the node's address, and by no name.
    let nameless = [record.local, record.seen_as()].map(|address| listener(address, None));
    let named = pod(&record.owner).map(|name| listener(record.local, Some(name)));
    Some(Call { called: None, served: nameless.into_iter().chain(named).collect() })
}

fn share_of_hop(hop: &Record, reach: &Reach, included: impl Fn(&Record) -> bool) -> (Share, Option<Record>) {
    let from_watched = reach.has_other(hop.owner.node.as_deref(), &hop.node);
    let target = reach.has_other(hop.peer.node.as_deref(), &hop.node).then(|| as_the_far_end_has_it(hop));
    let target = target.filter(included);
    // An end that sees the hop in the place of the other end leaves what it receives to the hop.
    let target_takes_over = target.is_some() && hop.outside.is_none();
    let initiator_takes_over = from_watched && hop.backend.is_none();
    let onward = !from_watched && !target_takes_over;
    let received = target.is_none() && !initiator_takes_over && !hop.peer.watched;
    let share = Share { sent: onward, received, connection: onward, is_turned: target.is_some() };
    // The hop only stands in for the target, which could not see who sent this.
    let stand_in = target.map(|target| {
        let owner = Party { node: None, ..target.owner.clone() };
        let peer = match hop.owner.node {
            Some(_) => hop.owner.clone(),
            None => Party::new(Identity::of_kind(Kind::External).into()),
        };
        Record { owner, peer, remote: hop.local, ..target }
    });
    (share, stand_in)
}

impl Record {
    /// Whether a pod behind a Service answered this client, and the translation was not seen.
    pub fn reached_an_unknown_pod(&self) -> bool {
        let Party { identity, node, watched, .. } = &self.peer;
        (self.direction, self.outcome) == (Direction::Out, Outcome::Established)
            && identity.kind == Kind::Service
            && identity.served_by_pods
            && node.is_none()
            && !watched
    }
}

/// The record of the other end, as far as this one can tell.
fn as_the_far_end_has_it(record: &Record) -> Record {
    let is_server = record.direction == Direction::In;
    // On one node both ends have the same conntrack entry. A client is taken to know what its server does.
    let knows_nat = is_server || record.peer.watched;
    let ours = if record.outside.is_some() && !knows_nat {
        Party::new(Identity::named(Kind::Node, &record.node).into())
    } else {
        record.owner.clone()
    };
    // Another node knows a pod, but not what runs in it.
    let from_afar = |party: Party| {
        if record.peer.watched {
            return party;
        }
        let identity = match party.identity.container {
            Some(_) => Arc::new(Identity { container: None, image: None, ..(*party.identity).clone() }),
            None => party.identity,
        };
        Party { identity, pid: None, process: None, program: Program::default(), ..party }
    };
    let (owner, local) = if record.reached_an_unknown_pod() {
        pod_behind_the_service(record)
    } else {
        (record.peer.clone(), record.true_remote())
    };
    Record {
        node: record.peer.node.clone().unwrap_or_else(|| record.node.clone()),
        direction: match record.direction {
            Direction::Out | Direction::Forward => Direction::In,
            Direction::In => Direction::Out,
            Direction::Unknown => Direction::Unknown,
        },
        owner,
        peer: from_afar(Party { node: Some(record.node.clone()), ..ours }),
        local,
        remote: record.seen_as(),
        outside: Some(record.remote).filter(|_| knows_nat),
        backend: Some(record.local).filter(|_| knows_nat),
        origin: None,
        dns: None,
        dns_query: None,
        dns_error: None,
        ..record.clone()
    }
}

/// It is in the Service's namespace, and most likely named after it. It never saw the address that was
/// dialled, and its own is of the same network as its client's.
fn pod_behind_the_service(client: &Record) -> (Party, Endpoint) {
    let service = &*client.peer.identity;
    let pod = Identity { kind: Kind::Pod, workload: service.name.clone(), ..service.clone() };
    (Party { identity: pod.into(), ..client.peer.clone() }, Endpoint::new(client.seen_as().ip, None))
}
