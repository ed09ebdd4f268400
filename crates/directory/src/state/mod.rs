//! The core: takes what sources saw and when, and answers questions. No I/O, no clock.

mod cgroups;
mod leases;
mod listing;
mod path;
mod pods;
mod remembered;
mod timeline;
mod workloads;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use podwire_model::{Health, Identity, Kind, SourceStatus, Timestamp};

use cgroups::Cgroups;
use leases::{Claim, Leases};
pub use listing::{Container, Listing, Network, Pod};
pub(crate) use path::is_uuid;
use path::{Place, PodPlace};
pub(crate) use pods::ADDRESS_WAIT;
use pods::Pods;
use timeline::{Moment, Timeline};
use workloads::Workloads;
pub use workloads::{Engine, Workload};

pub(crate) const CGROUPS: &str = "cgroups";
pub(crate) const CRI: &str = "cri";

/// A runtime makes a sandbox's cgroup first, and lists the sandbox once it has started.
const LISTING_LAG: Duration = Duration::from_secs(2);

/// An answer, and whether it is final.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Naming<T> {
    Settled(T),
    /// The best so far; a refresh may change it.
    Pending(T),
}

impl<T> Naming<T> {
    pub fn is_settled(&self) -> bool {
        matches!(self, Self::Settled(_))
    }

    pub fn into_inner(self) -> T {
        let (Self::Settled(value) | Self::Pending(value)) = self;
        value
    }

    fn settled_if(settled: bool, value: T) -> Self {
        if settled { Self::Settled(value) } else { Self::Pending(value) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Runtime {
    Absent,
    Answering,
    Down,
}

/// Who held each address and cgroup of this node, now and in the last few minutes.
#[derive(Debug)]
pub struct Directory {
    timeline: Timeline,
    cgroups: Cgroups,
    pods: Pods,
    leases: Leases,
    workloads: Workloads,
    runtime: Runtime,
    /// When the latest successful listing began.
    listed: Option<Moment>,
    cgroup_status: SourceStatus,
    runtime_status: SourceStatus,
    unknown: Arc<Identity>,
}

impl Default for Directory {
    fn default() -> Self {
        Self::new()
    }
}

/// Questions.
impl Directory {
    /// A directory with no runtime, whose cgroups have yet to be scanned.
    pub fn new() -> Self {
        Self {
            timeline: Timeline::default(),
            cgroups: Cgroups::default(),
            pods: Pods::default(),
            leases: Leases::default(),
            workloads: Workloads::default(),
            runtime: Runtime::Absent,
            listed: None,
            cgroup_status: SourceStatus::ok(CGROUPS, "not watched"),
            runtime_status: SourceStatus::ok(CRI, "not watched"),
            unknown: Arc::new(Identity::of_kind(Kind::Unknown)),
        }
    }

    /// The pod (with its container), container or unit of a cgroup that was in use at `seen`.
    /// `None` is an ordinary cgroup, whose owner is just a process.
    pub fn cgroup(&self, id: u64, seen: Timestamp) -> Naming<Option<Arc<Identity>>> {
        let Some(cgroup) = self.cgroups.get(id) else {
            let settled = self.cgroups.confirm_miss(self.timeline.moment(seen));
            return Naming::settled_if(settled, Some(self.unknown.clone()));
        };
        match &cgroup.place {
            Place::Ordinary => Naming::Settled(None),
            Place::Named(identity) => Naming::Settled(Some(identity.clone())),
            Place::Pod(place) => self.pod_at(place, cgroup.learnt),
            Place::Engine(place) => {
                let owner = self.workloads.owner(place, cgroup.learnt);
                Naming::settled_if(owner.is_settled(), Some(owner.into_inner()))
            }
        }
    }

    /// The workload that held `ip` at `at`; an identity of kind unknown where that is contested or unsure.
    pub fn holder(&self, ip: IpAddr, at: Timestamp) -> Naming<Option<Arc<Identity>>> {
        let (ip, at) = (ip.to_canonical(), self.timeline.moment(at));
        self.workloads.holder(ip, at, self.pod_holding(ip, at), &self.unknown)
    }

    fn pod_holding(&self, ip: IpAddr, at: Moment) -> Naming<Option<Arc<Identity>>> {
        if self.runtime == Runtime::Absent {
            return Naming::Settled(None);
        }
        let listed = self.listed_since(at);
        let complete = listed && !self.pods.awaits_addresses(at);
        match self.leases.claim(ip, at) {
            Claim::Nobody => Naming::settled_if(complete, None),
            Claim::Unsure => Naming::settled_if(complete, Some(self.unknown.clone())),
            Claim::Ending(lease) => Naming::settled_if(complete, Some(lease.identity.clone())),
            Claim::Held(lease) => {
                let settled = listed || (self.runtime == Runtime::Down && self.still_runs(&lease.pod));
                Naming::settled_if(settled, Some(lease.identity.clone()))
            }
        }
    }

    /// How many pods were running at the latest listing.
    pub fn pods(&self) -> usize {
        self.pods.running()
    }

    /// The state of `cgroups`, of `cri`, and of each engine that has a part on this node.
    pub fn sources(&self) -> Vec<SourceStatus> {
        let cgroups = if self.cgroup_status.health != Health::Unavailable && self.containers_are_elsewhere() {
            SourceStatus::degraded(
                CGROUPS,
                format!(
                    "{}; none of the runtime's running containers has a cgroup there, so their sockets \
                     are not seen or not named",
                    self.cgroup_status.detail
                ),
                "if the agent runs in a container, mount the node's /sys/fs/cgroup into it and name that \
                 with --cgroup; if the runtime uses only cgroup v1, boot the node with \
                 systemd.unified_cgroup_hierarchy=1",
            )
        } else {
            self.cgroup_status.clone()
        };
        [cgroups, self.runtime_status.clone()].into_iter().chain(self.workloads.statuses()).collect()
    }

    fn pod_at(&self, place: &PodPlace, learnt: Moment) -> Naming<Option<Arc<Identity>>> {
        if let Some(identity) = place.container.as_deref().and_then(|id| self.pods.container(id)) {
            return Naming::Settled(Some(identity.clone()));
        }
        let pod = place.uid.as_deref().and_then(|uid| self.pods.by_uid(uid));
        let settled = self.runtime == Runtime::Absent
            || (pod.is_some() && place.container.is_none())
            || self.listed_since(learnt + LISTING_LAG);
        Naming::settled_if(settled, Some(pod.unwrap_or(&place.fallback).clone()))
    }

    fn listed_since(&self, moment: Moment) -> bool {
        self.listed.is_some_and(|began| began >= moment)
    }

    /// The pod's own cgroup does not count: it outlives the sandbox, and so the address.
    fn still_runs(&self, pod: &str) -> bool {
        self.pods.containers_of(pod).any(|container| self.cgroups.is_running(container))
    }

    fn containers_are_elsewhere(&self) -> bool {
        let is_listed = |place: &PodPlace| {
            place.container.as_deref().is_some_and(|id| self.pods.container(id).is_some())
                || place.uid.as_deref().is_some_and(|uid| self.pods.by_uid(uid).is_some())
        };
        self.pods.has_running_containers() && !self.cgroups.pod_places().any(is_listed)
    }
}

/// What sources tell it. A cgroup's path is relative to the cgroup2 mount.
impl Directory {
    /// Time has passed: forgets what is long gone, and notices if the clock was set back.
    pub fn tick(&mut self, now: Timestamp) {
        let now = self.timeline.advance(now);
        self.cgroups.expire(now);
        self.pods.expire(now);
        self.workloads.expire(now);
    }

    /// Returns whether the runtime has to be asked whose it is.
    pub fn cgroup_created(&mut self, id: u64, path: &str, now: Timestamp) -> bool {
        self.cgroups.insert(id, path, self.timeline.moment(now), &mut self.workloads)
    }

    /// Returns whether it was a pod's.
    pub fn cgroup_removed(&mut self, id: u64, now: Timestamp) -> bool {
        self.cgroups.remove(id, self.timeline.moment(now), &mut self.workloads)
    }

    /// Every cgroup that a scan of the whole tree found. Returns whether a pod's came or went.
    pub fn cgroups_scanned<'a>(
        &mut self,
        began: Timestamp,
        found: impl IntoIterator<Item = (u64, &'a str)>,
    ) -> bool {
        self.cgroups.replace(self.timeline.moment(began), found, &mut self.workloads)
    }

    /// With [`Health::Unavailable`] no scan will come, so no miss waits for one.
    pub fn set_cgroup_status(&mut self, status: SourceStatus) {
        self.cgroups.set_scannable(status.health != Health::Unavailable);
        self.cgroup_status = status;
    }

    /// Every pod that the runtime knows.
    pub fn listed(&mut self, listing: &Listing) {
        let began = self.timeline.moment(listing.began);
        let ended = self.timeline.moment(listing.ended).max(began);
        // The runtime's stamp may date from before the clock was set back.
        let created = |pod: &Pod| self.timeline.moment(pod.created).min(ended);
        let pods: Vec<_> = listing.pods.iter().map(|pod| (pod, created(pod))).collect();
        self.pods.replace(&pods, began, ended);
        self.leases.renew(&pods, began, ended);
        self.leases.yield_to_predecessors(|pod| self.pods.first_listed(pod));
        self.listed = Some(began);
        self.runtime = Runtime::Answering;
    }

    /// There is a runtime, but it hangs or is down.
    pub fn listing_failed(&mut self) {
        self.runtime = Runtime::Down;
    }

    /// No runtime was found. One that has answered before is merely down.
    pub fn no_runtime(&mut self) {
        self.runtime = if self.listed.is_some() { Runtime::Down } else { Runtime::Absent };
    }

    pub(crate) fn set_runtime_status(&mut self, status: SourceStatus) {
        self.runtime_status = status;
    }

    pub(crate) fn runtime_is_down(&self) -> bool {
        self.runtime == Runtime::Down
    }

    /// Whether a question has waited for a scan since this was last called.
    pub(crate) fn take_cgroup_miss(&self) -> bool {
        self.cgroups.take_miss()
    }
}
