//! The cgroups that exist or lately did, by ID. The kernel never gives an ID out twice.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};

use super::path::{Place, PodPlace};
use super::remembered::Remembered;
use super::timeline::Moment;
use super::workloads::Workloads;

#[derive(Debug)]
pub(super) struct Cgroup {
    pub(super) place: Place,
    pub(super) learnt: Moment,
}

#[derive(Debug, Default)]
pub(super) struct Cgroups {
    by_id: Remembered<u64, Cgroup>,
    /// How many cgroups show that a pod's container runs: its own and those below it.
    containers: HashMap<String, usize>,
    /// When the latest scan began.
    scanned: Option<Moment>,
    unscannable: bool,
    /// Set by readers, so that a refresh scans the tree only if someone waits for that.
    missed: AtomicBool,
}

impl Cgroups {
    pub(super) fn get(&self, id: u64) -> Option<&Cgroup> {
        self.by_id.get(&id)
    }

    /// Whether a scan has already looked for a cgroup seen at `seen`. If not, notes that one is due.
    pub(super) fn confirm_miss(&self, seen: Moment) -> bool {
        let confirmed = self.unscannable || self.scanned.is_some_and(|began| began >= seen);
        if !confirmed {
            self.missed.store(true, Ordering::SeqCst);
        }
        confirmed
    }

    pub(super) fn take_miss(&self) -> bool {
        self.missed.swap(false, Ordering::SeqCst)
    }

    pub(super) fn is_running(&self, id: &str) -> bool {
        self.containers.contains_key(id)
    }

    pub(super) fn pod_places(&self) -> impl Iterator<Item = &PodPlace> {
        self.by_id.values().filter_map(|cgroup| cgroup.place.pod())
    }

    pub(super) fn set_scannable(&mut self, scannable: bool) {
        self.unscannable = !scannable;
    }

    /// Returns whether it is new, and a pod's.
    pub(super) fn insert(&mut self, id: u64, path: &str, now: Moment, workloads: &mut Workloads) -> bool {
        if self.by_id.live().contains_key(&id) {
            return false;
        }
        let place = Place::of(path);
        if let Some(container) = place.pod().and_then(PodPlace::running_container) {
            *self.containers.entry(container.clone()).or_default() += 1;
        }
        if let Place::Engine(place) = &place {
            workloads.arrive(place.engine, &place.id, now);
        }
        let is_pod = place.pod().is_some();
        self.by_id.insert(id, Cgroup { place, learnt: now });
        is_pod
    }

    /// Returns whether it existed, and was a pod's.
    pub(super) fn remove(&mut self, id: u64, now: Moment, workloads: &mut Workloads) -> bool {
        if let Some(Cgroup { place: Place::Engine(place), .. }) = self.by_id.live().get(&id) {
            workloads.depart(place.engine, &place.id, now);
        }
        let pod = self.by_id.live().get(&id).and_then(|cgroup| cgroup.place.pod());
        if let Some(container) = pod.and_then(PodPlace::running_container)
            && let Some(count) = self.containers.get_mut(container)
        {
            *count -= 1;
            if *count == 0 {
                self.containers.remove(container);
            }
        }
        let was_pod = pod.is_some();
        self.by_id.retire(&id, now);
        was_pod
    }

    /// Returns whether a pod's cgroup came or went.
    pub(super) fn replace<'a>(
        &mut self,
        began: Moment,
        found: impl IntoIterator<Item = (u64, &'a str)>,
        workloads: &mut Workloads,
    ) -> bool {
        let mut missing: HashSet<u64> = self.by_id.live().keys().copied().collect();
        let mut pods_changed = false;
        for (id, path) in found {
            missing.remove(&id);
            pods_changed |= self.insert(id, path, began, workloads);
        }
        for id in missing {
            pods_changed |= self.remove(id, began, workloads);
        }
        self.scanned = Some(began);
        pods_changed
    }

    pub(super) fn expire(&mut self, now: Moment) {
        self.by_id.expire(now);
    }
}
