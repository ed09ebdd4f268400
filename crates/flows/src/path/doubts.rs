//! Which ends of a record NAT may have changed unseen.

use std::net::IpAddr;

use podwire_model::{Direction, Kind, Outcome};

use super::Basis;
use super::trust::{Route, Scope, Trust, TrustChange};
use crate::flow::Flow;
use crate::table::FlowTable;
use crate::tracker::NodeAddresses;

impl Trust {
    /// Has the next report look at the quiet flows that are judged otherwise now.
    pub(crate) fn reweigh_doubts(&mut self, flows: &mut FlowTable, node: &NodeAddresses) {
        let judged: Box<dyn Iterator<Item = _>> = match self.take_change() {
            TrustChange::None => return,
            TrustChange::MoreTrust => Box::new(flows.doubted()),
            TrustChange::LessTrust => Box::new(flows.all()),
        };
        let outdated: Vec<_> = judged
            .filter(|(_, flow)| !flow.record.summary && self.doubts_about(flow, node) != flow.doubts())
            .map(|(key, _)| key)
            .collect();
        for key in outdated {
            flows.touch(key);
        }
    }

    /// A flow has ended, and only a later gap can take back what its record says.
    pub(crate) fn note_reliance(&mut self, flow: &Flow, node: &NodeAddresses) {
        let is_between_pods = flow.record.peer.identity.networked_pod().is_some();
        if !(flow.record.summary
            || flow.path.is_seen
            || flow.record.outside_unknown
            || is_between_pods
            || stays_here(flow, node))
        {
            self.rely(route_of(flow, node), flow.first);
        }
    }

    pub(super) fn doubts_about(&self, flow: &Flow, node: &NodeAddresses) -> [bool; 2] {
        let (record, path) = (&flow.record, flow.path);
        let [was_outside, was_backend] = path.old_doubts;
        if path.lapses > 0 || path.basis == Basis::Memory {
            return [was_outside || path.lapses > 0 && record.outside.is_some(), was_backend];
        }
        if path.is_seen || stays_here(flow, node) {
            return [false; 2];
        }
        let route = route_of(flow, node);
        // Kubernetes forbids NAT between pods.
        let is_presumed = !route.scope.is_bare()
            || record.peer.identity.networked_pod().is_some()
            || record.direction == Direction::Forward;
        // A load balancer works before conntrack, or at connect().
        let has_its_backend = is_presumed || flow.claim.is_some() || path.reached.is_some();
        // The second table's layout is only a guess until the wire has borne it out.
        let is_presumed = [is_presumed && route.scope != Scope::Map, has_its_backend];
        let [outside, backend] = self.doubts(route, flow.first, is_presumed);
        let is_served_by_nobody = record.peer.identity.kind == Kind::Service
            && record.backend.is_none()
            && record.outcome == Outcome::Established;
        [outside || was_outside, backend || was_backend || is_served_by_nobody]
    }
}

fn stays_here(flow: &Flow, node: &NodeAddresses) -> bool {
    let (peer, ip) = (&flow.record.peer, flow.record.true_remote().ip);
    peer.watched || peer.node.as_ref() == Some(&flow.record.node) || node.contains(ip) || is_on_link(ip)
}

pub(super) fn route_of(flow: &Flow, node: &NodeAddresses) -> Route {
    let record = &flow.record;
    let (local, remote) = (record.local.ip, record.true_remote().ip);
    let scope = match flow.path.basis {
        Basis::Map => return Route::MAP,
        Basis::Conntrack if record.outside.is_some() => Scope::Conntrack,
        _ if node.contains(local) => Scope::Node,
        _ => Scope::bare(remote),
    };
    Route {
        scope,
        proto: record.proto,
        is_ipv4: local.is_ipv4(),
        is_inbound: record.direction == Direction::In,
    }
}

/// No router passes these on. IPv4's link-local addresses are not among them: clouds serve metadata there.
fn is_on_link(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_multicast() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_multicast() || ip.is_unicast_link_local(),
    }
}
