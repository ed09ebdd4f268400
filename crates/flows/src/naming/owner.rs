//! Names a flow's owner: by its cgroup, its network namespace or its address.

use std::sync::Arc;

use podwire_directory::Naming;
use podwire_model::{Direction, Identity, Kind};

use super::{Namer, OWNER_PATIENCE, Round};
use crate::flow::Flow;

impl Namer {
    pub(super) fn name_owner(&mut self, flow: &mut Flow, round: &Round<'_>) {
        let is_renamed = self.name_owner_locally(flow, round);
        let has_new_facts = self.gather_facts(flow, round);
        if !is_renamed && !has_new_facts {
            return;
        }
        let facts = flow.names.facts.as_deref();
        let (home, near) =
            (facts.and_then(|facts| facts.home.as_ref()), facts.and_then(|facts| facts.near.as_ref()));
        if !flow.names.peer_is_kept {
            flow.record.peer_unresolved = facts.is_some_and(|facts| facts.is_far_in_doubt);
        }
        if flow.record.direction == Direction::Forward {
            flow.record.owner.node = near.and_then(|origin| origin.node.clone());
        } else {
            flow.record.owner.identity = self.names.with_facts(&flow.names.own, home, near);
        }
        flow.reported.stale = true;
        let name = round.dns.name_of(flow, round.directory);
        // What DNS said outranks a hello, which a client can fill as it likes.
        let has_only_a_hello = flow.record.dns == flow.record.sni && name.is_some();
        flow.record.dns = flow.record.dns.take().filter(|_| !has_only_a_hello).or(name);
    }

    /// Returns whether the name has changed.
    fn name_owner_locally(&mut self, flow: &mut Flow, round: &Round<'_>) -> bool {
        // A bare process is named after itself, and a socket can pass to another.
        let follows_process =
            matches!(flow.names.own.kind, Kind::Process | Kind::Unknown) && flow.reported.stale;
        if flow.names.owner_settled && !follows_process && !flow.names.is_a_nameless_pods() {
            return false;
        }
        let naming = self.owner_of(flow, round);
        let unresolved = !naming.is_settled();
        let identity = naming
            .into_inner()
            .unwrap_or_else(|| self.names.bare_process(flow.record.owner.process.as_ref()));
        // A guess by address could be a dead pod. One by cgroup is true as far as it goes.
        let is_guess = unresolved
            && identity.name.is_some()
            && identity.kind == Kind::Pod
            && identity.container.is_none();
        let identity = if is_guess { self.names.unknown.clone() } else { identity };
        let is_renamed = (unresolved, &identity) != (flow.record.unresolved, &flow.names.own);
        (flow.record.unresolved, flow.names.own) = (unresolved, identity);
        flow.names.owner_settled = !unresolved || round.now.monotonic > flow.opened_at + OWNER_PATIENCE;
        is_renamed
    }

    /// `None` is an ordinary process, or nobody.
    fn owner_of(&mut self, flow: &Flow, round: &Round<'_>) -> Naming<Option<Arc<Identity>>> {
        let Round { directory, now, .. } = *round;
        if flow.record.direction == Direction::Forward {
            return Naming::Settled(None);
        }
        let by_cgroup = flow
            .source
            .cgroup()
            .map_or(Naming::Settled(None), |cgroup| directory.cgroup(cgroup, now.timestamp_of(flow.first)));
        let (Naming::Settled(workload) | Naming::Pending(workload)) = &by_cgroup;
        let may_be_a_guest = flow.source.is_socket()
            && by_cgroup.is_settled()
            && directory.pods() > 0
            && (flow.netns.is_none() || flow.netns != self.settings.netns);
        match may_be_a_guest.then(|| self.netns_owners.host_of(flow, workload.as_ref(), directory, now)) {
            None | Some(Naming::Settled(None)) => {}
            Some(Naming::Pending(_)) => return Naming::Pending(by_cgroup.into_inner()),
            Some(host) => return host,
        }
        let is_container = workload.as_ref().is_some_and(|identity| identity.kind.is_contained());
        if is_container || round.addresses.contains(flow.record.local.ip) {
            return by_cgroup;
        }
        // A pod's address in another cgroup: a virtual machine, gVisor, or a runtime that leaves its
        // containers out of the cgroup2 tree.
        match directory.holder(flow.record.local.ip, flow.names.at) {
            Naming::Settled(None) => by_cgroup,
            Naming::Pending(None) => Naming::Pending(by_cgroup.into_inner()),
            by_address => by_address,
        }
    }
}
