//! What a cgroup's path says about its owner.
//!
//! A tenant chooses the names below its own cgroup, so the path is read from the top, and reading
//! stops at the first workload.

use std::sync::Arc;

use podwire_model::{Identity, Kind};

use super::workloads::Engine;

/// The units of runtimes and kubelets, below which pods are found on some nodes.
const RUNTIME_UNITS: &[&str] = &[
    "containerd.service",
    "crio.service",
    "docker.service",
    "k0scontroller.service",
    "k0sworker.service",
    "k3s-agent.service",
    "k3s.service",
    "kubelet.service",
    "rke2-agent.service",
    "rke2-server.service",
    "snap.microk8s.daemon-containerd.service",
];

/// What comes before a container's ID, the runtime that writes it, and whether that speaks the CRI.
const PREFIXES: &[(&str, &str, bool)] = &[
    ("cri-containerd", "containerd", true),
    ("crio", "cri-o", true),
    ("docker", "docker", false),
    ("libpod", "podman", false),
    ("libpod-payload", "podman", false),
    ("nerdctl", "containerd", false),
];

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Place {
    Ordinary,
    /// The path says all there is to know.
    Named(Arc<Identity>),
    /// The runtime has the names.
    Pod(PodPlace),
    /// Docker, Podman or Nomad has them.
    Engine(EnginePlace),
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct EnginePlace {
    pub(super) engine: Engine,
    /// A container's or an allocation's.
    pub(super) id: String,
    /// The owner if the engine does not know it.
    pub(super) fallback: Arc<Identity>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct PodPlace {
    pub(super) uid: Option<String>,
    pub(super) container: Option<String>,
    outlives_container: bool,
    /// The owner if the runtime knows neither.
    pub(super) fallback: Arc<Identity>,
}

impl PodPlace {
    /// The container that must be running for this cgroup to exist.
    pub(super) fn running_container(&self) -> Option<&String> {
        self.container.as_ref().filter(|_| !self.outlives_container)
    }
}

impl Place {
    pub(super) fn of(path: &str) -> Self {
        let mut names = path.split('/').filter(|name| !name.is_empty());
        let mut unit: Option<&str> = None;
        let (mut grandparent, mut parent) = ("", "");
        while let Some(name) = names.next() {
            // Any other unit, a user's manager above all, may have been given its subtree to name.
            let trusted = unit.is_none_or(|unit| RUNTIME_UNITS.contains(&unit));
            // This is how a path meant for the systemd driver comes out of the cgroupfs one.
            let (slice, scope) = name.split_once(".slice:").unzip();
            if trusted && let Some(uid) = pod_uid(grandparent, parent, slice, name) {
                let child = names.next().unwrap_or_default();
                let container = match scope {
                    Some(scope) => scope.rsplit(':').next().filter(|id| is_container_id(id)),
                    None => container(name, child).map(|found| found.id),
                };
                return Self::in_pod(uid, container, scope.is_none() && outlives_container(child));
            }
            if let Some(found) = container(parent, name) {
                let place = found.place(trusted, outlives_container(name));
                // A user's own containers are not the node's engines', whatever IDs the user gives them.
                return if unit.is_some_and(|unit| unit.starts_with("user@")) {
                    place
                } else {
                    place.with_engine()
                };
            }
            let task = || {
                nomad_task(grandparent, parent, name)
                    .or_else(|| lxc_container(name))
                    .or_else(|| attachment(name))
            };
            if trusted && let Some(identity) = task() {
                return Self::Named(identity.into()).with_engine();
            }
            if unit.is_none() && is_unit(name) {
                unit = Some(name);
            }
            (grandparent, parent) = (parent, name);
        }
        unit.map_or(Self::Ordinary, |name| Self::Named(Identity::named(Kind::Unit, name).into()))
    }

    pub(super) fn pod(&self) -> Option<&PodPlace> {
        match self {
            Self::Pod(place) => Some(place),
            Self::Ordinary | Self::Named(_) | Self::Engine(_) => None,
        }
    }

    fn with_engine(self) -> Self {
        let Self::Named(identity) = &self else { return self };
        let engine =
            Engine::ALL.into_iter().find(|engine| identity.runtime.as_deref() == Some(engine.name()));
        match (engine, identity.uid.clone()) {
            (Some(engine), Some(id)) => Self::Engine(EnginePlace { engine, id, fallback: identity.clone() }),
            _ => self,
        }
    }

    fn in_pod(uid: String, container: Option<&str>, outlives_container: bool) -> Self {
        let fallback = Identity { uid: Some(uid.clone()), ..Identity::of_kind(Kind::Pod) }.into();
        Self::Pod(PodPlace {
            uid: Some(uid),
            container: container.map(str::to_owned),
            outlives_container,
            fallback,
        })
    }
}

struct ContainerName<'a> {
    id: &'a str,
    runtime: Option<&'static str>,
    in_cri: bool,
}

impl ContainerName<'_> {
    fn place(&self, trusted: bool, outlives_container: bool) -> Place {
        let identity = Arc::new(Identity {
            name: Some(self.id.chars().take(12).collect()),
            uid: Some(self.id.to_owned()),
            runtime: self.runtime.map(str::to_owned),
            ..Identity::of_kind(Kind::Container)
        });
        if self.in_cri && trusted {
            Place::Pod(PodPlace {
                uid: None,
                container: Some(self.id.to_owned()),
                outlives_container,
                fallback: identity,
            })
        } else {
            Place::Named(identity)
        }
    }
}

/// conmon's `crio-conmon-<id>` and `libpod-conmon-<id>` match nothing here: they hold the monitor.
fn container<'a>(parent: &str, name: &'a str) -> Option<ContainerName<'a>> {
    if is_container_id(name) {
        let (runtime, in_cri) = match parent {
            // A Podman pod, whose containers are below it.
            "libpod_parent" => return None,
            "docker" => (Some("docker"), false),
            "k8s.io" => (Some("containerd"), true),
            _ => (None, false),
        };
        return Some(ContainerName { id: name, runtime, in_cri });
    }
    let name = name.strip_suffix(".scope").unwrap_or(name);
    let name = name.split_once(".slice:").map_or(name, |(_, scope)| scope);
    let (prefix, id) = name.rsplit_once(['-', ':']).filter(|(_, id)| is_container_id(id))?;
    let &(_, runtime, in_cri) = PREFIXES.iter().find(|(known, ..)| *known == prefix)?;
    Some(ContainerName { id, runtime: Some(runtime), in_cri })
}

/// systemd removes a scope once it is empty. CRI-O's other cgroups stay until the container or the sandbox is
/// removed, and that of a sandbox with no infra container is never a scope.
fn outlives_container(name: &str) -> bool {
    name.starts_with("crio-") && !name.ends_with(".scope")
}

fn is_container_id(name: &str) -> bool {
    name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A UID is usually a UUID, but a static pod's is a bare hash.
fn pod_uid(grandparent: &str, parent: &str, slice: Option<&str>, name: &str) -> Option<String> {
    let uid = if let Some(slice) = slice.or_else(|| name.strip_suffix(".slice")) {
        // The kubelet's `--cgroup-root` comes first, as in `kubelet-kubepods-pod….slice`.
        let (parents, uid) = slice.rsplit_once("-pod")?;
        parents.split('-').any(|part| part == "kubepods").then(|| uid.replace('_', "-"))
    } else {
        let in_class = grandparent == "kubepods" && matches!(parent, "burstable" | "besteffort");
        name.strip_prefix("pod").filter(|_| parent == "kubepods" || in_class).map(str::to_owned)
    };
    uid.filter(|uid| !uid.is_empty())
}

fn nomad_task(grandparent: &str, parent: &str, name: &str) -> Option<Identity> {
    let name = if [grandparent, parent].contains(&"nomad.slice") {
        name.strip_suffix(".scope")?
    } else {
        [grandparent, parent].contains(&"nomad").then_some(name)?
    };
    let (allocation, task) = name.split_at_checked(36).filter(|(id, _)| is_uuid(id))?;
    let task = task.strip_prefix(['.', '-']).filter(|task| !task.is_empty())?;
    Some(Identity {
        uid: Some(allocation.to_owned()),
        container: Some(task.to_owned()),
        runtime: Some("nomad".to_owned()),
        ..Identity::named(Kind::Container, allocation)
    })
}

pub(crate) fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}

/// A system container runs its own systemd, whose units must not pass for the node's.
fn lxc_container(name: &str) -> Option<Identity> {
    let name = name.strip_prefix("lxc.payload.").filter(|name| !name.is_empty())?;
    Some(Identity { runtime: Some("lxc".to_owned()), ..Identity::named(Kind::Container, name) })
}

/// The cgroup of `podwire net run`.
fn attachment(name: &str) -> Option<Identity> {
    let id = name.strip_prefix("podwire-")?.strip_suffix(".attachment").filter(|id| !id.is_empty())?;
    Some(Identity::named(Kind::Attachment, id))
}

fn is_unit(name: &str) -> bool {
    name.rsplit_once('.')
        .is_some_and(|(stem, suffix)| !stem.is_empty() && matches!(suffix, "service" | "scope" | "socket"))
}
