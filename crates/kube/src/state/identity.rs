//! Joins a pod with its workload, namespace and node.

use std::collections::HashSet;
use std::sync::Arc;

use podwire_model::{Identity, Kind, PublicAddress, Timestamp};

use super::ClusterState;
use super::coverage::{LATE, Lookup};
use super::facts::{Controller, ControllerKind, Key, Namespace, Node, Pod};
use super::names::Uid;
use super::table::{Fact, Table};
use crate::objects::Object;

/// An object that a pod refers to.
#[derive(PartialEq, Eq, Hash)]
pub(crate) enum Wanted {
    Namespace(Arc<str>),
    Controller { kind: ControllerKind, namespace: Arc<str>, name: Arc<str>, uid: Uid },
}

impl ClusterState {
    /// With whether all that can be known of it is known.
    pub(super) fn pod_identity(&self, fact: &Fact<Pod>, asked: &mut Lookup) -> (Identity, bool) {
        let (pod, now) = (&fact.value, asked.now);
        // Watches are not in step, but what has not come a good while after the pod is not coming.
        let mut is_complete = true;
        let mut missing = |heard: Timestamp| is_complete &= heard >= fact.from + LATE;
        let workload = pod.owner.as_ref().and_then(|owner| {
            let Some((kind, uid)) = owner.between else { return Some(&owner.workload) };
            let table = self.controllers(kind);
            // Deleting a controller can orphan its ReplicaSets, so the moment matters here too.
            let controller = table.nearest(Key::Object(uid), asked);
            if controller.is_none() {
                missing(table.coverage.heard(now));
            }
            controller?.value.top.as_ref()
        });
        let namespace = self.namespaces.nearest(Key::Name(&pod.namespace), asked);
        if namespace.is_none() {
            missing(self.namespaces.coverage.heard(now));
        }
        let node = self.nodes.nearest(Key::Name(&pod.node), asked).map(|node| &node.value);
        if node.is_none() {
            missing(self.nodes.coverage.heard(now));
        }
        let identity = Identity {
            namespace: Some(pod.namespace.to_string()),
            uid: Some(pod.uid.to_string()),
            labels: pod.labels.clone(),
            workload: workload.map(|workload| workload.name.to_string()),
            workload_kind: workload.map(|workload| workload.kind.to_string()),
            zone: node.and_then(|node| node.zone.as_deref()).map(str::to_owned),
            region: node.and_then(|node| node.region.as_deref()).map(str::to_owned),
            namespace_labels: namespace.map(|it| it.value.labels.clone()).unwrap_or_default(),
            ports: pod.ports.to_vec(),
            host_network: pod.host_network,
            ..Identity::named(Kind::Pod, &pod.name)
        };
        (identity, is_complete)
    }

    pub(super) fn own_pod(&self, asker: &str, uid: &str, now: Timestamp) -> Option<Arc<Identity>> {
        let facts = self.pods.find(Key::Object(Uid::of(uid)));
        let pod = facts.iter().rev().find(|pod| *pod.value.node == *asker && *pod.value.uid == *uid)?;
        let (identity, is_complete) = self.pod_identity(pod, &mut Lookup::new(now.min(pod.until), now));
        is_complete.then(|| Arc::new(identity))
    }

    /// What the pods that are remembered refer to.
    pub(crate) fn wanted(&self) -> HashSet<Wanted> {
        let mut wanted = HashSet::new();
        for Pod { namespace, owner, .. } in self.pods.all().map(|fact| &fact.value) {
            wanted.insert(Wanted::Namespace(namespace.clone()));
            if let Some(owner) = owner
                && let Some((kind, uid)) = owner.between
            {
                let (namespace, name) = (namespace.clone(), owner.workload.name.clone());
                wanted.insert(Wanted::Controller { kind, namespace, name, uid });
            }
        }
        wanted
    }

    /// Takes the answer to a request for one object. If it has gone, what was known of it stands.
    pub(crate) fn fetched<O: Object>(&mut self, wanted: &Wanted, found: Option<O>, now: Timestamp) {
        let uid = wanted.uid();
        // Another of the same name is not the pod's controller.
        if let Some(object) = found.filter(|object| object.uid() == uid) {
            return self.apply(object, false, now);
        }
        match wanted {
            Wanted::Namespace(name) if !self.namespaces.is_live(uid) => {
                let gone = Namespace { name: name.clone(), labels: self.names.labels(None), created: None };
                self.namespaces.set(uid, vec![gone], now);
            }
            Wanted::Controller { kind, .. } if !self.controllers(*kind).is_live(uid) => {
                self.controllers_mut(*kind).set(uid, vec![Controller { top: None }], now);
            }
            _ => {}
        }
    }

    /// Takes a namespace's labels from a pod that a hub has described.
    pub(crate) fn take_namespace_of(&mut self, pod: &Identity, now: Timestamp) {
        // Every namespace has at least its name as a label, so none means that it is not known.
        let Some(name) = pod.namespace.as_deref().filter(|_| !pod.namespace_labels.is_empty()) else {
            return;
        };
        if self.namespaces.is_live(Uid::of(name)) {
            let namespace = Namespace {
                name: self.names.text(name),
                labels: pod.namespace_labels.clone(),
                created: None,
            };
            self.namespaces.set(Uid::of(name), vec![namespace], now);
            self.note_relabelled(now);
        }
    }

    pub(crate) fn release(&mut self, unwanted: &Wanted, now: Timestamp) {
        match unwanted {
            Wanted::Namespace(_) => self.namespaces.set(unwanted.uid(), Vec::new(), now),
            Wanted::Controller { kind, uid, .. } => self.controllers_mut(*kind).set(*uid, Vec::new(), now),
        }
    }

    fn controllers(&self, kind: ControllerKind) -> &Table<Controller> {
        match kind {
            ControllerKind::ReplicaSet => &self.replica_sets,
            ControllerKind::Job => &self.jobs,
        }
    }

    fn controllers_mut(&mut self, kind: ControllerKind) -> &mut Table<Controller> {
        match kind {
            ControllerKind::ReplicaSet => &mut self.replica_sets,
            ControllerKind::Job => &mut self.jobs,
        }
    }
}

impl Wanted {
    fn uid(&self) -> Uid {
        match self {
            Self::Namespace(name) => Uid::of(name),
            Self::Controller { uid, .. } => *uid,
        }
    }
}

impl Node {
    pub(super) fn identity(&self) -> Identity {
        Identity {
            zone: self.zone.as_deref().map(str::to_owned),
            region: self.region.as_deref().map(str::to_owned),
            ..Identity::named(Kind::Node, &self.name)
        }
    }

    /// An ExternalIP that is also an internal one needs no mapping.
    pub(super) fn public_addresses(&self) -> Vec<PublicAddress> {
        let translated = self.external.iter().filter(|outside| !self.internal.contains(outside));
        let pair = |&outside: &std::net::IpAddr| {
            let inside = *self.internal.iter().find(|inside| inside.is_ipv4() == outside.is_ipv4())?;
            Some(PublicAddress { outside, inside })
        };
        translated.filter_map(pair).collect()
    }
}
