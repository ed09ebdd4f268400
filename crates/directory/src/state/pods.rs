//! The names of the pods and containers that the runtime lists or lately did.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use podwire_model::{Identity, Kind};

use super::listing::{Network, Pod};
use super::remembered::Remembered;
use super::timeline::Moment;

/// How long one pod without known addresses may keep every miss pending.
pub(crate) const ADDRESS_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug)]
struct Running {
    first_listed: Moment,
    /// Its own ID and its containers'.
    containers: Vec<String>,
}

#[derive(Debug, Default)]
pub(super) struct Pods {
    /// By the ID of a container or of a sandbox.
    containers: Remembered<String, Arc<Identity>>,
    by_uid: Remembered<String, Arc<Identity>>,
    running: HashMap<String, Running>,
    has_running_containers: bool,
    /// The earliest creation of a pod whose addresses are still awaited.
    awaited_from: Option<Moment>,
}

impl Pods {
    pub(super) fn container(&self, id: &str) -> Option<&Arc<Identity>> {
        self.containers.get(id)
    }

    pub(super) fn by_uid(&self, uid: &str) -> Option<&Arc<Identity>> {
        self.by_uid.get(uid)
    }

    pub(super) fn containers_of(&self, pod: &str) -> impl Iterator<Item = &String> {
        self.running.get(pod).into_iter().flat_map(|pod| &pod.containers)
    }

    /// When the first listing began that had this pod as ready.
    pub(super) fn first_listed(&self, pod: &str) -> Option<Moment> {
        self.running.get(pod).map(|pod| pod.first_listed)
    }

    pub(super) fn running(&self) -> usize {
        self.running.len()
    }

    pub(super) fn has_running_containers(&self) -> bool {
        self.has_running_containers
    }

    /// Whether a pod that existed at `at` may yet turn out to hold any address.
    pub(super) fn awaits_addresses(&self, at: Moment) -> bool {
        self.awaited_from.is_some_and(|created| created <= at)
    }

    /// The `Arc` that has been given out for this pod, unless its names have changed.
    fn shared_identity(&self, pod: &Pod) -> Arc<Identity> {
        self.containers.get(&pod.id).filter(|known| **known == pod.identity).unwrap_or(&pod.identity).clone()
    }

    /// `pods` come with the moment of their creation.
    pub(super) fn replace(&mut self, pods: &[(&Pod, Moment)], began: Moment, ended: Moment) {
        self.replace_running(pods, began);
        let mut containers = HashMap::new();
        let mut by_uid = HashMap::new();
        // A cgroup's path says more about a nameless pod than the runtime does.
        for (pod, _) in pods.iter().filter(|(pod, _)| pod.identity.kind != Kind::Unknown) {
            let identity = self.shared_identity(pod);
            by_uid.extend(identity.uid.clone().map(|uid| (uid, identity.clone())));
            containers.insert(pod.id.clone(), identity);
            for container in &pod.containers {
                let identity = Identity {
                    container: container.name.clone(),
                    image: container.image.clone(),
                    ..(*pod.identity).clone()
                };
                let known = self.containers.get(&container.id).filter(|known| ***known == identity);
                containers.insert(container.id.clone(), known.cloned().unwrap_or_else(|| identity.into()));
            }
        }
        self.containers.replace(containers, ended);
        self.by_uid.replace(by_uid, ended);
    }

    pub(super) fn expire(&mut self, now: Moment) {
        self.containers.expire(now);
        self.by_uid.expire(now);
    }

    fn replace_running(&mut self, pods: &[(&Pod, Moment)], began: Moment) {
        let before = std::mem::take(&mut self.running);
        self.awaited_from = None;
        self.has_running_containers = false;
        for &(pod, created) in pods.iter().filter(|(pod, _)| pod.network != Network::Stopped) {
            let first_listed = before.get(&pod.id).map_or(began, |known| known.first_listed);
            if pod.network == Network::Unknown && began.since(first_listed) < ADDRESS_WAIT {
                self.awaited_from = Some(self.awaited_from.map_or(created, |other| other.min(created)));
            }
            self.has_running_containers |= pod.containers.iter().any(|container| container.running);
            let containers = pod.containers.iter().map(|each| &each.id).chain([&pod.id]).cloned().collect();
            self.running.insert(pod.id.clone(), Running { first_listed, containers });
        }
    }
}
