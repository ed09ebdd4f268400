//! The CRI's sandboxes and containers, as the directory's pods.

use std::collections::HashMap;

use podwire_model::{Identity, Kind, Timestamp};

use super::networks::Networks;
use super::proto::{self, ContainerState, PodSandbox};
use crate::{Container, Pod};

/// The kubelet repeats a pod's names in labels that start with this.
const BOOKKEEPING: &str = "io.kubernetes.";

pub(super) fn assemble(
    sandboxes: Vec<PodSandbox>,
    containers: Vec<proto::Container>,
    networks: &Networks,
) -> Vec<Pod> {
    let mut by_sandbox: HashMap<String, Vec<Container>> = HashMap::new();
    for container in containers {
        let running = container.state() == ContainerState::ContainerRunning;
        let name = container.metadata.map(|metadata| metadata.name).filter(|name| !name.is_empty());
        let siblings = by_sandbox.entry(container.pod_sandbox_id).or_default();
        // The kubelet gives the image's ID, and newer ones also the name in the pod's spec.
        let image = container
            .image
            .into_iter()
            .flat_map(|spec| [spec.user_specified_image, spec.image])
            .find(|it| !it.is_empty());
        siblings.push(Container { id: container.id, name, image, running });
    }
    let pod = |sandbox: PodSandbox| Pod {
        identity: identity(&sandbox).into(),
        created: Timestamp::from_millis(sandbox.created_at / 1_000_000),
        network: networks.of(&sandbox.id),
        containers: by_sandbox.remove(&sandbox.id).unwrap_or_default(),
        id: sandbox.id,
    };
    sandboxes.into_iter().map(pod).collect()
}

fn identity(sandbox: &PodSandbox) -> Identity {
    let metadata = sandbox.metadata.clone().unwrap_or_default();
    let or_label = |value: String, field: &str| {
        let label = || sandbox.labels.get(&format!("{BOOKKEEPING}pod.{field}")).cloned();
        Some(value).filter(|value| !value.is_empty()).or_else(label)
    };
    let (name, uid) = (or_label(metadata.name, "name"), or_label(metadata.uid, "uid"));
    if name.is_none() && uid.is_none() {
        return Identity::of_kind(Kind::Unknown);
    }
    let labels = sandbox.labels.iter().filter(|(key, _)| !key.starts_with(BOOKKEEPING));
    Identity {
        namespace: or_label(metadata.namespace, "namespace"),
        name,
        uid,
        labels: labels.collect(),
        ..Identity::of_kind(Kind::Pod)
    }
}
