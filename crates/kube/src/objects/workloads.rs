//! Pods, their controllers and their namespaces.

use podwire_model::{NamedPort, Timestamp};
use serde::Deserialize;

use super::{List, Meta, Object, address, protocol};
use crate::state::{ClusterState, ControllerKind, Names, Table, Uid, facts};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Pod {
    metadata: Meta,
    spec: PodSpec,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: String,
    host_network: bool,
    containers: List<Container>,
    init_containers: List<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    ports: List<ContainerPort>,
    restart_policy: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerPort {
    name: Option<String>,
    container_port: u16,
    protocol: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    phase: String,
    #[serde(rename = "podIPs")]
    pod_ips: List<PodIp>,
    container_statuses: List<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    state: ContainerState,
}

#[derive(Default, Deserialize)]
struct ContainerState {
    running: Option<Running>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Running {
    started_at: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodIp {
    ip: String,
}

impl Object for Pod {
    type Fact = facts::Pod;
    const RESOURCE: &'static str = "pods";

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn table(state: &mut ClusterState) -> (&mut Table<Self::Fact>, &mut Names) {
        (&mut state.pods, &mut state.names)
    }

    fn is_finished(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    /// An address goes with the sandbox, and no container outlives that.
    fn held_since(&self) -> Option<Timestamp> {
        let running = self.status.container_statuses.iter().flatten().flat_map(|it| &it.state.running);
        let started = running.filter_map(|running| running.started_at.as_ref()?.parse().ok()).min();
        started.filter(|_| self.metadata.deletion_timestamp.is_none())
    }

    fn facts(self, names: &mut Names) -> Vec<Self::Fact> {
        let Self { metadata: meta, spec, status } = self;
        if spec.node_name.is_empty() {
            return Vec::new();
        }
        let mirror = meta.annotations.as_ref().and_then(|annotations| annotations.mirror.as_deref());
        let uid = mirror.unwrap_or(&meta.uid);
        let owner = meta.controller().filter(|_| mirror.is_none()).map(|owner| facts::Owner {
            workload: facts::Workload { kind: names.text(&owner.kind), name: names.text(&owner.name) },
            between: match (owner.api_version.split('/').next(), owner.kind.as_str()) {
                (Some("apps"), "ReplicaSet") => Some((ControllerKind::ReplicaSet, Uid::of(&owner.uid))),
                (Some("batch"), "Job") => Some((ControllerKind::Job, Uid::of(&owner.uid))),
                _ => None,
            },
        });
        let sidecars = spec.init_containers.into_iter().flatten().filter(|it| it.restart_policy.is_some());
        let ports = spec.containers.into_iter().flatten().chain(sidecars).flat_map(|it| it.ports).flatten();
        let ports = ports.filter_map(|port| {
            Some(NamedPort {
                name: port.name?,
                port: port.container_port,
                proto: protocol(port.protocol.as_deref())?,
            })
        });
        let mut addresses =
            status.pod_ips.iter().flatten().filter(|_| !spec.host_network).filter_map(|it| address(&it.ip));
        vec![facts::Pod {
            namespace: names.text(&meta.namespace),
            name: meta.name.as_str().into(),
            uid: uid.into(),
            known_as: Uid::of(uid),
            node: names.text(&spec.node_name),
            addresses: [addresses.next(), addresses.next()],
            host_network: spec.host_network,
            terminating: meta.deletion_timestamp.is_some(),
            labels: names.labels(meta.labels.as_ref()),
            ports: names.ports(ports.collect()),
            owner: owner.map(|owner| names.owner(owner)),
        }]
    }
}

/// Defines a resource that stands between a pod and its workload.
macro_rules! controller {
    ($type:ident, $resource:literal, $path:literal, $table:ident) => {
        #[derive(Deserialize)]
        pub(crate) struct $type {
            metadata: Meta,
        }

        impl Object for $type {
            type Fact = facts::Controller;
            const RESOURCE: &'static str = $resource;
            const GROUP_PATH: &'static str = $path;
            const METADATA_ONLY: bool = true;

            fn meta(&self) -> &Meta {
                &self.metadata
            }

            fn table(state: &mut ClusterState) -> (&mut Table<Self::Fact>, &mut Names) {
                (&mut state.$table, &mut state.names)
            }

            fn facts(self, names: &mut Names) -> Vec<Self::Fact> {
                let (kind, name) = match self.metadata.controller() {
                    Some(owner) => (owner.kind.as_str(), &owner.name),
                    None => (stringify!($type), &self.metadata.name),
                };
                let top = Some(facts::Workload { kind: names.text(kind), name: names.text(name) });
                vec![facts::Controller { top }]
            }
        }
    };
}

controller!(ReplicaSet, "replicasets.apps", "/apis/apps/v1", replica_sets);
controller!(Job, "jobs.batch", "/apis/batch/v1", jobs);

#[derive(Deserialize)]
pub(crate) struct Namespace {
    metadata: Meta,
}

impl Object for Namespace {
    type Fact = facts::Namespace;
    const RESOURCE: &'static str = "namespaces";
    const METADATA_ONLY: bool = true;

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn table(state: &mut ClusterState) -> (&mut Table<Self::Fact>, &mut Names) {
        (&mut state.namespaces, &mut state.names)
    }

    /// Pods refer to it by name alone.
    fn uid(&self) -> Uid {
        Uid::of(&self.metadata.name)
    }

    fn facts(self, names: &mut Names) -> Vec<Self::Fact> {
        let Meta { name, labels, creation_timestamp, .. } = &self.metadata;
        let created = creation_timestamp.as_ref().and_then(|time| time.parse().ok());
        vec![facts::Namespace { created, name: names.text(name), labels: names.labels(labels.as_ref()) }]
    }
}
