//! Who is at an end of a connection.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Labels, Proto, is_false, named_enum};

named_enum! {
    /// What sort of thing an owner or a peer is.
    Kind, "one of pod, container, attachment, unit, process, service, node, range, external or unknown" {
        Pod = "pod",
        /// A container outside Kubernetes: Docker's, Podman's or Nomad's.
        Container = "container",
        /// A workload of `podwire net`.
        Attachment = "attachment",
        /// A systemd unit.
        Unit = "unit",
        /// A process that belongs to none of the above.
        Process = "process",
        /// A peer at a Service's address, whose backend is not known.
        Service = "service",
        /// A peer at one of a node's own addresses.
        Node = "node",
        /// A peer in a range that the config names.
        Range = "range",
        External = "external",
        Unknown = "unknown",
    }
}

impl Kind {
    /// Whether it can have a network namespace, and so addresses that pass to another when it goes.
    pub fn is_contained(self) -> bool {
        matches!(self, Self::Pod | Self::Container | Self::Attachment)
    }

    /// Whether it is a node, or runs on one outside any container.
    pub fn is_of_the_host(self) -> bool {
        matches!(self, Self::Node | Self::Unit | Self::Process)
    }
}

/// The names of a workload. Many connections share one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub kind: Kind,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// A pod's UID, a container's full ID or a Nomad allocation's ID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    /// The container within a pod, or the task within an allocation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    /// What runs a container outside Kubernetes: `docker`, `podman` or `nomad`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtime: Option<String>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// A pod's topmost controller: the CronJob, not its Job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workload: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workload_kind: Option<String>,
    /// The Service through which a peer was reached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_namespace: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub region: Option<String>,
    /// With `ports`, what a network policy can select a pod by after it has gone.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub namespace_labels: Labels,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<NamedPort>,
    /// A pod that shares its node's network.
    #[serde(default, skip_serializing_if = "is_false")]
    pub host_network: bool,
    /// A Service, dialled at its cluster IP, whose endpoints are all pods.
    #[serde(default, skip_serializing_if = "is_false")]
    pub served_by_pods: bool,
    /// What its container was made from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
}

/// A container's port that has a name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NamedPort {
    pub name: String,
    pub port: u16,
    pub proto: Proto,
}

impl Identity {
    /// Its own, or else its namespace's.
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).or_else(|| self.namespace_labels.get(key))
    }

    /// Whom a gap names, and who shares the disk: each namespace, and each kind of owner that has none.
    pub fn tenant(&self) -> String {
        match &self.namespace {
            Some(namespace) => format!("{}{namespace}", crate::Gap::OF_NAMESPACE),
            None => format!("owners of kind {}", self.kind),
        }
    }

    /// An identity of which only the kind is known.
    pub const fn of_kind(kind: Kind) -> Self {
        Self {
            kind,
            namespace: None,
            name: None,
            uid: None,
            container: None,
            runtime: None,
            labels: Labels::NONE,
            workload: None,
            workload_kind: None,
            service: None,
            service_namespace: None,
            zone: None,
            region: None,
            namespace_labels: Labels::NONE,
            ports: Vec::new(),
            host_network: false,
            served_by_pods: false,
            image: None,
        }
    }

    pub fn named(kind: Kind, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..Self::of_kind(kind) }
    }

    /// Itself, if it is a pod that a network policy can select.
    pub fn networked_pod(&self) -> Option<&Self> {
        Some(self).filter(|it| it.kind == Kind::Pod && !it.host_network && it.namespace.is_some())
    }

    /// Whether it has its node's network. One that is only unknown may be any pod.
    pub fn is_on_host(&self) -> bool {
        self.host_network || self.kind.is_of_the_host()
    }

    /// Whether both are the same pod, container, attachment or unit. Two containers of a pod are one owner.
    pub fn same_workload(&self, other: &Self) -> bool {
        (self.kind.is_contained() || self.kind == Kind::Unit)
            && (self.kind, &self.namespace, &self.name, &self.uid)
                == (other.kind, &other.namespace, &other.name, &other.uid)
    }
}

/// The owner or the peer of a connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Party {
    #[serde(flatten)]
    pub identity: Arc<Identity>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<Arc<str>>,
    /// The node of a peer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<Arc<str>>,
    /// A peer whose own end of the connection has a record too.
    #[serde(default, skip_serializing_if = "is_false")]
    pub watched: bool,
    #[serde(flatten)]
    pub program: Program,
}

/// What a process is, whatever it calls itself. Many connections share one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Running", into = "Running")]
pub struct Program(Option<Arc<Running>>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Running {
    /// The real user's ID, as the node has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<Arc<str>>,
    /// The path of its file, as the process itself would see it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exe: Option<Arc<str>>,
}

impl Program {
    pub fn new(user: Option<u32>, exe: Option<Arc<str>>) -> Self {
        Running { user: user.map(|id| id.to_string().into()), exe }.into()
    }

    /// A long path keeps its end, which names the file.
    pub fn exe_of(path: &std::path::Path) -> Arc<str> {
        const MAX_BYTES: usize = 256;
        let path = path.to_string_lossy();
        match path.len().checked_sub(MAX_BYTES) {
            Some(excess @ 1..) => format!("…{}", &path[path.ceil_char_boundary(excess)..]).into(),
            _ => path.into(),
        }
    }

    pub fn user(&self) -> Option<&str> {
        self.running().user.as_deref()
    }

    pub fn exe(&self) -> Option<&str> {
        self.running().exe.as_deref()
    }

    pub(crate) fn running(&self) -> &Running {
        static UNKNOWN: Running = Running { user: None, exe: None };
        self.0.as_deref().unwrap_or(&UNKNOWN)
    }
}

impl From<Running> for Program {
    fn from(running: Running) -> Self {
        Self((running != Running::default()).then(|| running.into()))
    }
}

impl From<Program> for Running {
    fn from(program: Program) -> Self {
        program.running().clone()
    }
}

impl Party {
    pub fn new(identity: Arc<Identity>) -> Self {
        Self { identity, pid: None, process: None, node: None, watched: false, program: Program::default() }
    }

    /// Takes the other's process, and keeps its own names.
    pub fn take_process_of(&mut self, other: Self) {
        (self.pid, self.process, self.program) = (other.pid, other.process, other.program);
    }

    /// Whether both are known, and are the same owner.
    pub fn same_owner(&self, other: &Self) -> bool {
        match (self.identity.kind, other.identity.kind) {
            (Kind::Process, Kind::Process) => self.pid.is_some() && self.pid == other.pid,
            _ => self.identity.same_workload(&other.identity),
        }
    }
}
