//! Which pod each network namespace belongs to.
//!
//! A node-wide proxy opens its sockets in the namespaces of the pods that it speaks for. An address alone cannot
//! show that, since a tenant can send from any. So a namespace is a pod's only if it has both that pod's address
//! and one of its processes.

use std::collections::HashMap;
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use podwire_directory::{Directory, Naming};
use podwire_model::survey::Residence;
use podwire_model::{Clock, Identity, Kind, Timestamp};

use crate::flow::Flow;

/// A node has a few hundred at once, and no two ever have the same cookie.
const MAX_NAMESPACES: usize = 8192;
/// How soon a namespace that seems to have a pod after all is looked at again.
const RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct NetnsOwners {
    known: HashMap<NonZeroU64, NetnsOwner>,
    wanted: Vec<NonZeroU64>,
}

enum NetnsOwner {
    Of(Arc<Identity>),
    Asked,
    /// No pod was found in it at this time.
    Vacant(Duration),
}

impl NetnsOwners {
    /// The pod in whose namespace a socket is, if that is not the pod of its own cgroup, `by_cgroup`. It is
    /// pending while that may be so.
    pub(super) fn host_of(
        &mut self,
        flow: &Flow,
        by_cgroup: Option<&Arc<Identity>>,
        directory: &Directory,
        now: Clock,
    ) -> Naming<Option<Arc<Identity>>> {
        let is_own = |pod: &Identity| by_cgroup.is_some_and(|own| own.uid == pod.uid);
        let home = flow.netns.and_then(|netns| self.known.get(&netns));
        if let Some(NetnsOwner::Of(pod)) = home {
            return Naming::Settled(Some(pod.clone()).filter(|pod| !is_own(pod)));
        }
        let holder = pod_at(flow.record.local.ip, flow.names.at, directory);
        if let Some(pod) = holder.as_ref().filter(|pod| is_own(pod)) {
            flow.netns.into_iter().for_each(|netns| self.set(netns, NetnsOwner::Of(pod.clone())));
            return Naming::Settled(None);
        }
        let is_open = match home {
            Some(NetnsOwner::Vacant(at)) if holder.is_none() || now.monotonic < *at + RETRY => false,
            Some(NetnsOwner::Asked) => true,
            _ => flow.netns.is_some_and(|netns| {
                self.wanted.push(netns);
                self.set(netns, NetnsOwner::Asked);
                true
            }),
        };
        // What runs in no container is named by its address in any case.
        let is_disputed = holder.is_some() && by_cgroup.is_some_and(|own| own.kind.is_contained());
        if is_open || is_disputed { Naming::Pending(None) } else { Naming::Settled(None) }
    }

    fn set(&mut self, netns: NonZeroU64, home: NetnsOwner) {
        if self.known.len() >= MAX_NAMESPACES {
            (self.known, self.wanted) = Default::default();
        }
        self.known.insert(netns, home);
    }

    pub(crate) fn wanted(&self) -> &[NonZeroU64] {
        &self.wanted
    }

    pub(crate) fn on_residences(&mut self, found: &[Residence], directory: &Directory, now: Clock) {
        let at = now.timestamp();
        let pod_in = |residence: &Residence| {
            let residents =
                || residence.cgroups.iter().filter_map(|cgroup| directory.cgroup(*cgroup, at).into_inner());
            let mut holders = residence.addresses.iter().filter_map(|ip| pod_at(*ip, at, directory));
            holders.find(|pod| residents().any(|resident| resident.uid == pod.uid))
        };
        for netns in std::mem::take(&mut self.wanted) {
            if matches!(self.known.get(&netns), Some(NetnsOwner::Asked)) {
                let pod = found.iter().find(|residence| residence.netns == netns).and_then(pod_in);
                self.set(netns, pod.map_or(NetnsOwner::Vacant(now.monotonic), NetnsOwner::Of));
            }
        }
    }
}

fn pod_at(ip: IpAddr, at: Timestamp, directory: &Directory) -> Option<Arc<Identity>> {
    directory.holder(ip, at).into_inner().filter(|holder| holder.kind == Kind::Pod && holder.uid.is_some())
}
