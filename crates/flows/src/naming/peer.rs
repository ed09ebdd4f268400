//! Names the far end: by its own record where that is on this node, and else by its address.

use std::net::IpAddr;
use std::time::Duration;

use podwire_directory::{Directory, Naming};
use podwire_model::{Direction, Identity, Kind, Outcome, Party, Proto, Ranges, Record, Timestamp};

use super::{Namer, Names, OWNER_PATIENCE, Round};
use crate::flow::Flow;
use crate::table::{FlowKey, FlowTable};

/// How long it goes on asking whether its peer is a pod that the runtime has yet to list.
const PEER_PATIENCE: Duration = Duration::from_secs(3);
/// How far apart in time the two ends of one connection can be seen.
const SKEW: Duration = Duration::from_secs(2);

/// How long a first packet takes from one workload of a node to another.
const HOP: Duration = Duration::from_millis(100);

impl Namer {
    pub(super) fn name_peer(&mut self, flows: &mut FlowTable, key: FlowKey, round: &Round<'_>) {
        let Some(flow) = flows.get_mut(key) else { return };
        self.confirm_far_end(flow, round);
        if flow.record.summary {
            return self.name_peer_of_summary(flow, round);
        }
        if is_refused_inside_its_pod(&flow.record) {
            return self.name_its_own_pod(flow);
        }
        let other_end = flow.names.other_end.or_else(|| find_other_end(flows, key));
        if let Some(other_end) = other_end.or_else(|| find_redirected_client(flows, key)) {
            self.introduce(flows, key, other_end);
            self.introduce(flows, other_end, key);
        } else if let Some(flow) = flows.get_mut(key).filter(|flow| !flow.names.peer_settled) {
            self.name_peer_by_address(flow, round);
        }
    }

    /// Such as the first address of `localhost`. No container is there, and it counts nowhere.
    fn name_its_own_pod(&self, flow: &mut Flow) {
        let pod = Identity { container: None, image: None, ..Identity::clone(&flow.record.owner.identity) };
        let peer = Party { node: Some(self.names.node.clone()), ..Party::new(pod.into()) };
        flow.reported.stale |= peer != flow.record.peer;
        (flow.record.peer, flow.names.peer_settled) = (peer, flow.names.owner_settled);
    }

    /// It has no one other end. What stays inside a pod has that pod as its peer, and so counts nowhere.
    fn name_peer_of_summary(&mut self, flow: &mut Flow, round: &Round<'_>) {
        let record = &mut flow.record;
        if record.remote.ip.is_loopback() {
            let peer = Party { node: Some(self.names.node.clone()), watched: true, ..record.owner.clone() };
            flow.reported.stale |= peer != record.peer;
            (record.peer, flow.names.peer_settled) = (peer, true);
        } else if record.remote.ip.is_unspecified() {
            flow.names.peer_settled = true;
        } else if !flow.names.peer_settled {
            self.name_peer_by_address(flow, round);
        }
    }

    fn name_peer_by_address(&mut self, flow: &mut Flow, round: &Round<'_>) {
        let Round { directory, now, .. } = *round;
        let ip = flow.record.true_remote().ip;
        let naming = if round.addresses.contains(ip) {
            Naming::Settled(Some(self.names.this_node.clone()))
        } else {
            directory.holder(ip, flow.names.peer_at())
        };
        let in_doubt = matches!(naming, Naming::Pending(Some(_)));
        let patience = if in_doubt { OWNER_PATIENCE } else { PEER_PATIENCE };
        flow.names.peer_settled = naming.is_settled() || now.monotonic > flow.opened_at + patience;
        flow.names.peer_in_doubt = in_doubt && !flow.names.peer_settled;

        let facts = flow.names.facts.as_deref();
        let far = facts.and_then(|facts| facts.far.as_ref());
        let is_confirmed = facts.is_some_and(|facts| facts.confirmed_pod().is_some());
        let peer = match (naming.into_inner(), far) {
            // The runtime is slow, or the pod went between two of its listings.
            (Some(local), Some(far)) if is_confirmed && (in_doubt || local.kind == Kind::Unknown) => {
                (flow.names.peer_settled, flow.names.peer_in_doubt) = (true, false);
                far.clone()
            }
            // Each pod has a loopback of its own.
            (Some(_), _) if in_doubt || ip.is_loopback() && flow.names.own.kind == Kind::Pod => {
                Party::new(self.names.unknown.clone())
            }
            // Of its own node, this agent knows more recently than the cluster does.
            (Some(local), _) => {
                let same =
                    far.map(|far| &far.identity).filter(|far| far.kind == local.kind && far.uid == local.uid);
                // The other end has a record too, though a summary is matched with none.
                let watched = flow.record.direction != Direction::Forward
                    && local.kind.is_contained()
                    && (flow.record.summary && flow.source.is_socket()
                        || round.summaries.cover(flow.record.true_remote(), flow.record.proto));
                Party {
                    node: Some(self.names.node.clone()),
                    watched,
                    ..Party::new(self.names.with_facts(&local, same, far))
                }
            }
            (None, Some(far)) => far.clone(),
            (None, None) => match self.settings.ranges.find(ip) {
                Some(range) => Party::new(range.clone()),
                None if self.settings.has_cluster => Party::new(self.names.unknown.clone()),
                None => Party::new(self.names.external.clone()),
            },
        };
        let peer = self.names.in_its_range(peer, &self.settings.ranges, ip);
        flow.reported.stale |= peer != flow.record.peer;
        flow.record.peer = peer;
    }

    /// Makes the owner of `other_end` the peer of `key`, unless that has another. A UDP server's flow can
    /// have several, one for each socket that a client made on the same port.
    fn introduce(&mut self, flows: &mut FlowTable, key: FlowKey, other_end: FlowKey) {
        let Some(other) = flows.get(other_end) else {
            // What it last said of itself stands.
            if let Some(flow) = flows.get_mut(key) {
                (flow.names.peer_settled, flow.names.peer_in_doubt) = (true, false);
            }
            return;
        };
        let Some(flow) = flows.get(key) else { return };
        if flow.names.other_end.is_some_and(|known| known != other_end) {
            // Another workload has taken the address and port, and gets a record of its own.
            let (before, after) = (&flow.record.peer.identity, &other.record.owner.identity);
            if other.first > flow.first
                && before.same_workload(before)
                && after.same_workload(after)
                && !before.same_workload(after)
                && !other.record.unresolved
            {
                flows.give_up(Some(key));
            }
            return;
        }
        let via = flow.names.facts.as_ref().and_then(|facts| facts.far.as_ref());
        // Its sockets may have outlasted all that the runtime knew of it.
        let own = &other.record.owner.identity;
        let confirmed = flow.names.facts.as_ref().and_then(|facts| facts.confirmed_pod());
        let own = confirmed.filter(|_| own.kind == Kind::Unknown).unwrap_or(own);
        let identity = self.names.with_facts(own, None, via);
        let peer = Party {
            identity,
            node: Some(self.names.node.clone()),
            watched: true,
            ..other.record.owner.clone()
        };
        let is_settled = other.names.owner_settled;
        if peer != flow.record.peer || flow.names.other_end.is_none() || is_settled != flow.names.peer_settled
        {
            let Some(flow) = flows.touch(key) else { return };
            flow.reported.stale |= peer != flow.record.peer;
            flow.record.peer = peer;
            (flow.names.other_end, flow.names.peer_settled, flow.names.peer_in_doubt) =
                (Some(other_end), is_settled, !is_settled);
        }
    }
}

fn is_refused_inside_its_pod(record: &Record) -> bool {
    record.outcome == Outcome::Refused
        && record.remote.ip.is_loopback()
        && record.owner.identity.networked_pod().is_some()
}

/// The client of a server's flow, where what it dialled was changed unseen: by a sidecar's firewall rule inside
/// its pod, or by a load balancer in tc.
fn find_redirected_client(flows: &mut FlowTable, key: FlowKey) -> Option<FlowKey> {
    let server = flows.get(key).filter(|flow| {
        flow.record.direction == Direction::In && flow.source.is_socket() && flow.record.proto.has_ports()
    })?;
    let is_its_client = |other: &Flow| {
        let is_free = other.names.other_end.is_none()
            && other.claim.is_none()
            && !other.path.is_seen
            && other.record.direction == Direction::Out;
        let is_alike =
            (other.record.proto, other.record.local) == (server.record.proto, server.record.remote);
        let is_beside = server.netns.is_some() && other.netns == server.netns;
        let skew = match () {
            () if is_beside && server.record.proto == Proto::TCP && server.claim.is_none() => SKEW,
            () if is_beside || server.record.remote.ip.is_loopback() => Duration::ZERO,
            () => HOP,
        };
        is_free && is_alike && other.first.abs_diff(server.first) < skew
    };
    let clients = flows.around(server.record.remote, None).filter(|(_, other)| is_its_client(other));
    let client = clients.min_by_key(|(_, other)| other.first.abs_diff(server.first))?.0;
    let backend = server.record.local;
    flows.readdress(client, |flow| (flow.record.backend, flow.reported.stale) = (Some(backend), true));
    Some(client)
}

/// A datagram socket can go on sending to an address while that passes from one pod to another.
pub(crate) fn keeps_its_peer(flows: &FlowTable, key: FlowKey, directory: &Directory, at: Timestamp) -> bool {
    let Some(flow) = flows.get(key).filter(|flow| flow.names.peer_settled) else { return true };
    let (ip, peer) = (flow.record.true_remote().ip, &flow.record.peer);
    match directory.holder(ip, at) {
        Naming::Settled(Some(holder)) | Naming::Pending(Some(holder)) if holder.kind.is_contained() => {
            holder.same_workload(&peer.identity) || peer.identity.kind == Kind::Unknown && peer.node.is_none()
        }
        _ => true,
    }
}

/// The other end's socket has the reverse of this end's translated tuple.
fn find_other_end(flows: &FlowTable, key: FlowKey) -> Option<FlowKey> {
    let flow = flows.get(key)?;
    let theirs = flow.translated_tuple().reversed();
    let is_other_end = |other: &Flow| {
        let is_free = other.names.other_end.is_none() || flow.record.proto != Proto::TCP;
        let is_opposite = other.record.direction != flow.record.direction || flow.record.proto != Proto::TCP;
        let overlaps = other.first <= flow.last + SKEW && flow.first <= other.last + SKEW;
        let is_end =
            flow.record.direction != Direction::Forward && other.record.direction != Direction::Forward;
        is_end && other.tuple() == theirs && is_free && is_opposite && overlaps && can_reach(flow, other)
    };

    let candidates = flows
        .with_tuple_near(theirs, key)
        .filter(|(other_key, other)| *other_key != key && is_other_end(other));
    candidates.min_by_key(|(_, other)| other.first.abs_diff(flow.first)).map(|(key, _)| key)
}

impl Names {
    /// The agent may have ranges that its hub lacks.
    pub(super) fn in_its_range(&mut self, peer: Party, ranges: &Ranges, ip: IpAddr) -> Party {
        match ranges.find(ip).filter(|_| peer.identity.kind == Kind::External) {
            Some(range) => Party::new(self.with_facts(range, None, Some(&peer))),
            None => peer,
        }
    }
}

/// Each network namespace has a loopback of its own.
fn can_reach(flow: &Flow, other: &Flow) -> bool {
    let is_contained = |flow: &Flow| flow.record.owner.identity.kind.is_contained();
    match flow.netns.zip(other.netns) {
        _ if !other.record.local.ip.is_loopback() => true,
        Some((ours, theirs)) => ours == theirs,
        None => {
            flow.record.owner.same_owner(&other.record.owner) || !is_contained(flow) && !is_contained(other)
        }
    }
}
