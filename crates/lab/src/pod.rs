//! Real pods, started over the CRI as the kubelet would.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Deref;
use std::sync::Arc;

use crate::cgroup::Cgroup;
use crate::cri::api;
use crate::host::{Anchor, Namespaces};
use crate::lab::random;
use crate::runtime::{LEASES, image};
use crate::{CgroupView, Host, Must, Node, Proto, Runtime, RuntimeKind, patience, wait_for, wait_until};

#[must_use = "call start()"]
pub struct PodBuilder<'node> {
    node: &'node Node,
    runtime: Arc<Runtime>,
    metadata: api::PodSandboxMetadata,
    labels: HashMap<String, String>,
    ports: Vec<api::PortMapping>,
    host_network: bool,
    cgroup_parent: Option<String>,
    container: String,
    command: Vec<String>,
}

/// A running pod. As a [`Host`] it runs the machine's programs in the pod's network namespace and its
/// container's cgroup. Dropping it leaves it running until the lab ends.
pub struct Pod {
    host: Host,
    node: Host,
    runtime: Arc<Runtime>,
    uid: String,
    sandbox_id: String,
    container_id: String,
    /// Holds the cgroups of the sandbox and the container.
    parent: Cgroup,
    elsewhere: Cgroup,
}

impl<'node> PodBuilder<'node> {
    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    pub fn host_network(self) -> Self {
        Self { host_network: true, ..self }
    }

    /// Maps a port of the node to one of the pod.
    pub fn port(mut self, host: u16, to: u16, proto: Proto) -> Self {
        let protocol = if proto == Proto::Tcp { api::Protocol::Tcp } else { api::Protocol::Udp }.into();
        self.ports.push(api::PortMapping { protocol, container_port: to.into(), host_port: host.into() });
        self
    }

    /// Leaves the cgroups to the runtime. containerd uses `/k8s.io/<container id>`.
    pub fn no_cgroup_parent(self) -> Self {
        Self { cgroup_parent: None, ..self }
    }

    /// The container's name, in place of `main`.
    pub fn container(self, name: &str) -> Self {
        Self { container: name.into(), ..self }
    }

    /// The container's busybox command, in place of a long sleep.
    pub fn command(self, command: &[&str]) -> Self {
        Self { command: command.iter().map(|word| word.to_string()).collect(), ..self }
    }

    #[track_caller]
    pub fn start(self) -> Pod {
        let name = format!("{}/{}", self.metadata.namespace, self.metadata.name);
        let parent = self.cgroup_parent.as_ref().map(|path| path.replace("{uid}", &self.metadata.uid));
        let config = self.sandbox_config(parent.as_deref());
        let request = api::RunPodSandboxRequest { config: Some(config.clone()) };
        let sandbox = self.runtime.call(async |mut cri| cri.run_pod_sandbox(request).await);
        let sandbox_id = sandbox.must(format_args!("start the sandbox of {name}")).id;

        let status = sandbox_status(&self.runtime, &sandbox_id);
        let addresses = if self.host_network { Some(self.node.addresses) } else { addresses(&status) };
        let kind = self.runtime.kind;
        let parent = self.node.cgroup.child(parent.as_deref().unwrap_or(kind.default_cgroup_parent()));
        let container = self.create_container(&sandbox_id, config).must(format_args!("create {name}"));
        // A sandbox with no infra container has no process, but a container has one once it is created.
        let pid = pid(&status.info).or_else(|| container_pid(&self.runtime, &container.id));
        let mut host = Host {
            name,
            cgroup: self.node.elsewhere.clone(),
            anchor: Anchor::open(pid.expect("the runtime's verbose status holds a pid")),
            namespaces: Namespaces::Network,
            addresses: addresses.expect("the sandbox has an address of each family"),
        };
        if !self.host_network {
            host.wait_for_link("eth0");
            // The node may still know these addresses by an earlier pod's link.
            self.node.ip(&format!("neigh flush to {}\nneigh flush to {}", host.ipv4(), host.ipv6()));
        }

        let started = self.runtime.call(async |mut cri| cri.start_container(container.clone()).await);
        started.must(format_args!("start {}", host.name));
        host.cgroup = parent.child(&kind.cgroup_name(&container.id));
        if self.node.view == CgroupView::V1Only {
            // A runc that sees only v1 makes no cgroup2 directory.
            host.cgroup.without_v1().created();
        }
        Pod {
            host,
            node: Host::clone(self.node),
            runtime: self.runtime,
            uid: self.metadata.uid,
            sandbox_id,
            container_id: container.id,
            parent,
            elsewhere: self.node.elsewhere.clone(),
        }
    }

    pub(crate) fn new(node: &'node Node, runtime: Arc<Runtime>, namespace: &str, name: &str) -> Self {
        let hex = format!("{:016x}{:016x}", random(), random());
        let uid = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
        let labels = [("name", name), ("namespace", namespace), ("uid", &uid)]
            .map(|(key, value)| (format!("io.kubernetes.pod.{key}"), value.to_owned()));
        Self {
            node,
            runtime,
            metadata: api::PodSandboxMetadata { name: name.into(), uid, namespace: namespace.into() },
            labels: labels.into(),
            ports: Vec::new(),
            host_network: false,
            cgroup_parent: Some("kubepods/besteffort/pod{uid}".into()),
            container: "main".into(),
            command: Vec::new(),
        }
    }

    fn namespace_options(&self) -> Option<api::NamespaceOption> {
        let network = if self.host_network { api::NamespaceMode::Node } else { api::NamespaceMode::Pod };
        Some(api::NamespaceOption { network: network.into(), pid: api::NamespaceMode::Container.into() })
    }

    fn sandbox_config(&self, cgroup_parent: Option<&str>) -> api::PodSandboxConfig {
        let cgroup_parent = cgroup_parent.map(|path| format!("/{}", path.trim_start_matches('/')));
        api::PodSandboxConfig {
            metadata: Some(self.metadata.clone()),
            hostname: if self.host_network { String::new() } else { "pod".into() },
            port_mappings: self.ports.clone(),
            labels: self.labels.clone(),
            linux: Some(api::LinuxPodSandboxConfig {
                cgroup_parent: cgroup_parent.unwrap_or_default(),
                security_context: Some(api::LinuxSandboxSecurityContext {
                    namespace_options: self.namespace_options(),
                }),
            }),
        }
    }

    fn create_container(&self, sandbox_id: &str, sandbox: api::PodSandboxConfig) -> Result<api::Id, String> {
        // The kubelet gives a container only the labels that identify it.
        let mut labels = self.labels.clone();
        labels.retain(|key, _| key.starts_with("io.kubernetes.pod."));
        labels.insert("io.kubernetes.container.name".into(), self.container.clone());
        let security = api::LinuxContainerSecurityContext { namespace_options: self.namespace_options() };
        let request = api::CreateContainerRequest {
            pod_sandbox_id: sandbox_id.into(),
            sandbox_config: Some(sandbox),
            config: Some(api::ContainerConfig {
                metadata: Some(api::ContainerMetadata { name: self.container.clone() }),
                image: Some(image()),
                command: self.command.clone(),
                labels,
                linux: Some(api::LinuxContainerConfig { security_context: Some(security) }),
            }),
        };
        self.runtime.call(async |mut cri| cri.create_container(request).await)
    }
}

impl Pod {
    pub fn uid(&self) -> &str {
        &self.uid
    }

    pub fn sandbox_id(&self) -> &str {
        &self.sandbox_id
    }

    pub fn container_id(&self) -> &str {
        &self.container_id
    }

    /// Runs a busybox command in the container through the runtime, and returns its standard output.
    #[track_caller]
    pub fn exec(&self, command: &[&str]) -> String {
        let request = api::ExecSyncRequest {
            container_id: self.container_id.clone(),
            cmd: command.iter().map(|word| word.to_string()).collect(),
            timeout: patience().as_secs().cast_signed(),
        };
        let response = self.runtime.call(async |mut cri| cri.exec_sync(request).await);
        let api::ExecSyncResponse { stdout, stderr, exit_code } =
            response.must(format_args!("run {command:?} in {}", self.name));
        let stderr = String::from_utf8_lossy(&stderr);
        assert!(exit_code == 0, "{command:?} failed in {} (exit {exit_code}):\n{stderr}", self.name);
        String::from_utf8_lossy(&stdout).into_owned()
    }

    /// The pod's network, with programs in a cgroup outside the node. As with a VM-based pod, the node sees
    /// their packets but not their sockets.
    pub fn outside_cgroup(&self) -> Host {
        self.with_cgroup(self.elsewhere.clone())
    }

    /// Ends its processes and frees its addresses. The runtime still lists it.
    #[track_caller]
    pub fn stop(&self) {
        // The runtime knows nothing of the programs that the test put there.
        self.cgroup.kill();
        let id = api::Id { id: self.sandbox_id.clone() };
        let stopped = wait_for(&format!("{} to stop", self.name), || {
            match self.runtime.call(async |mut cri| cri.stop_pod_sandbox(id.clone()).await) {
                // containerd fails the call if it is handling the container's exit at that moment.
                Err(error) if error.contains("failed to stop container") => None,
                result => Some(result),
            }
        });
        stopped.must(format_args!("stop {}", self.name));
    }

    /// Stops it, and removes it and its cgroups.
    #[track_caller]
    pub fn remove(&self) {
        self.stop();
        let id = api::Id { id: self.sandbox_id.clone() };
        let removed = self.runtime.call(async |mut cri| cri.remove_pod_sandbox(id).await);
        removed.must(format_args!("remove {}", self.name));
        self.cgroup.remove();
        if self.parent.dir().to_string_lossy().contains(&self.uid) {
            self.parent.remove();
        }
    }

    /// Kills it behind the runtime's back and frees its addresses, which its dead sandbox goes on listing.
    #[track_caller]
    pub fn crash(&self) {
        assert!(self.runtime.kind != RuntimeKind::CriO, "CRI-O's sandboxes have no process to kill");
        if self.addresses != self.node.addresses {
            self.outside_cgroup().ip("link delete eth0");
            for address in [self.ipv4().to_string(), self.ipv6().to_string()] {
                std::fs::remove_file(self.node.path(LEASES).join(address)).must("free a pod's address");
            }
        }
        self.cgroup.kill();
        let kill = ["--namespace", "k8s.io", "tasks", "kill", "--signal", "KILL", &self.sandbox_id];
        self.node.run("ctr", &kill);
        wait_until(&format!("the runtime to notice that {} died", self.name), || {
            let status = sandbox_status(&self.runtime, &self.sandbox_id).status;
            status.is_some_and(|status| status.state() == api::PodSandboxState::SandboxNotready)
        });
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

fn sandbox_status(runtime: &Runtime, id: &str) -> api::PodSandboxStatusResponse {
    let request = api::StatusRequest { id: id.into(), verbose: true };
    runtime.call(async |mut cri| cri.pod_sandbox_status(request).await).must("read a sandbox's status")
}

fn addresses(response: &api::PodSandboxStatusResponse) -> Option<(Ipv4Addr, Ipv6Addr)> {
    let network = response.status.as_ref()?.network.as_ref()?;
    let all = || network.additional_ips.iter().map(|extra| &extra.ip).chain([&network.ip]);
    Some((all().find_map(|ip| ip.parse().ok())?, all().find_map(|ip| ip.parse().ok())?))
}

fn container_pid(runtime: &Runtime, id: &str) -> Option<u32> {
    let request = api::StatusRequest { id: id.into(), verbose: true };
    let status = runtime.call(async |mut cri| cri.container_status(request).await);
    pid(&status.must("read a container's status").info)
}

fn pid(verbose: &HashMap<String, String>) -> Option<u32> {
    let info: serde_json::Value = serde_json::from_str(verbose.get("info")?).ok()?;
    info["pid"].as_u64()?.try_into().ok()
}
