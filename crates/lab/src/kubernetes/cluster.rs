//! A whole cluster: the control plane with its controllers and CoreDNS, and nodes that run pods.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::path::PathBuf;

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{ControlPlane, ControlPlaneBuilder, ProxyMode, SLOW, dns, programs, worker};
use crate::host::Anchor;
use crate::wait::wait_longer_for;
use crate::{Lab, Node, Process};

#[must_use = "call start()"]
pub struct ClusterBuilder<'lab> {
    plane: ControlPlaneBuilder<'lab>,
    nodes: u8,
    proxy: ProxyMode,
    driver: Option<PathBuf>,
    pod_addresses: u8,
}

/// A dual-stack cluster, which dereferences to its [`ControlPlane`].
///
/// Its nodes are in the region `lab`: `n1` in zone `a`, `n2` in zone `b`, and so on. The only image is
/// [`Cluster::IMAGE`]. CoreDNS runs on the control plane's host, behind the Service `kube-system/kube-dns`.
pub struct Cluster {
    daemons: Vec<Process>,
    nodes: Vec<Node>,
    plane: ControlPlane,
    proxy: ProxyMode,
    /// Kept open here, since a program that is starting in a pod needs its anchor after the pod's handle has gone.
    pub(super) pod_anchors: Mutex<Vec<Anchor>>,
}

impl<'lab> ClusterBuilder<'lab> {
    /// In place of two.
    pub fn nodes(self, nodes: u8) -> Self {
        Self { nodes, ..self }
    }

    pub fn proxy(self, proxy: ProxyMode) -> Self {
        Self { proxy, ..self }
    }

    /// Wires pods with this `podwire` binary, in place of `bridge` and `portmap`.
    pub fn built_in_driver(self, podwire: impl Into<PathBuf>) -> Self {
        Self { driver: Some(podwire.into()), ..self }
    }

    /// Of each family, on each node.
    pub fn pod_addresses(self, count: u8) -> Self {
        Self { pod_addresses: count, ..self }
    }

    /// Adds flags to the API server's. They are split at white space.
    pub fn api_server_flags(self, flags: &str) -> Self {
        Self { plane: self.plane.api_server_flags(flags), ..self }
    }

    /// Returns once pods can be scheduled, and names resolved on every node.
    #[track_caller]
    pub fn start(self) -> Cluster {
        let Self { plane, nodes, proxy, driver, pod_addresses } = self;
        let lab = plane.lab;
        let plane = plane.launch();
        let nodes: Vec<_> = (0..nodes)
            .map(|_| lab.node().with_containerd().pod_addresses(pod_addresses))
            .map(|node| node.built_in_driver(driver.as_deref()).start())
            .collect();
        nodes.iter().for_each(|node| worker::route_pods(node, &nodes));
        plane.wait_until_ready();

        let objects: Vec<_> = nodes.iter().map(worker::object).chain(dns::service(&plane)).collect();
        plane.apply(&json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string());
        let mut daemons = Vec::from(start_controllers(&plane));
        for node in &nodes {
            daemons.extend([worker::start_kubelet(node, &plane), worker::start_proxy(node, &plane, proxy)]);
        }

        let mut wait = |what: &str, check: &dyn Fn() -> bool| {
            wait_longer_for(SLOW, what, || {
                assert!(
                    daemons.iter_mut().all(Process::is_running),
                    "a part of Kubernetes ended as it started"
                );
                check().then_some(())
            });
        };
        for node in &nodes {
            wait(&format!("{} to be ready", node.name()), &|| is_ready(&plane.get(&["node", node.name()])));
            wait(&format!("DNS to work on {}", node.name()), &|| dns::answers(node, Cluster::DNS));
        }
        wait("the default service account", &|| plane.try_kubectl(&["get", "sa/default"]).status.success());
        Cluster { daemons, nodes, plane, proxy, pod_anchors: Mutex::default() }
    }

    pub(crate) fn new(lab: &'lab Lab) -> Self {
        Self {
            plane: ControlPlaneBuilder::new(lab),
            nodes: 2,
            proxy: ProxyMode::default(),
            driver: None,
            pod_addresses: 253,
        }
    }
}

impl Cluster {
    /// Busybox, which sleeps unless it is given a command.
    pub const IMAGE: &str = crate::runtime::IMAGE;

    pub fn control_plane(&self) -> &ControlPlane {
        &self.plane
    }

    /// How often the kubelets, the proxies and the controllers have logged `text`.
    pub fn times_logged(&self, text: &str) -> usize {
        self.daemons.iter().map(|daemon| daemon.stderr().matches(text).count()).sum()
    }

    /// `n1` is node 1.
    #[track_caller]
    pub fn node(&self, number: u8) -> &Node {
        self.nodes.iter().find(|node| node.number == number).expect("the cluster has no such node")
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// A node's ExternalIP. As in a cloud, no link has that address.
    #[track_caller]
    pub fn external_ip(&self, number: u8) -> Ipv4Addr {
        worker::external_ip(self.node(number))
    }

    /// Returns once it has its default service account, without which it takes no pod.
    #[track_caller]
    pub fn create_namespace(&self, name: &str, labels: &[(&str, &str)]) {
        let labels: BTreeMap<_, _> = labels.iter().copied().collect();
        let metadata = json!({"name": name, "labels": labels});
        self.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}).to_string());
        wait_longer_for(SLOW, &format!("the default service account of {name}"), || {
            self.try_kubectl(&["-n", name, "get", "sa/default"]).status.success().then_some(())
        });
    }

    /// A Service's cluster addresses, in the order of its families.
    #[track_caller]
    pub fn service_addresses(&self, namespace: &str, name: &str, port: u16) -> Vec<SocketAddr> {
        let service = self.get(&["-n", namespace, "service", name]);
        let addresses = service["spec"]["clusterIPs"].as_array().into_iter().flatten();
        addresses.filter_map(|ip| Some(SocketAddr::new(ip.as_str()?.parse().ok()?, port))).collect()
    }

    /// Waits until the rules of kube-proxy on every node name `address`, a Service's, and `backend`.
    #[track_caller]
    pub fn wait_for_proxies(&self, address: impl Into<IpAddr>, backend: SocketAddr) {
        let (address, backend) = (address.into().to_string(), backend.to_string());
        let listing = match self.proxy {
            ProxyMode::Iptables => "iptables-save -t nat; ip6tables-save -t nat",
            ProxyMode::Nftables => "nft list table ip kube-proxy; nft list table ip6 kube-proxy",
        };
        for node in &self.nodes {
            wait_longer_for(SLOW, &format!("{} to send {address} to {backend}", node.name()), || {
                let rules = node.output("sh", &["-c", listing]).stdout;
                let has = |word: &str| rules.split([' ', '/', '\n', '\t']).any(|found| found == word);
                (has(&address) && has(&backend)).then_some(())
            });
        }
    }
}

impl Deref for Cluster {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        &self.plane
    }
}

fn start_controllers(plane: &ControlPlane) -> [Process; 3] {
    let admin = plane.admin_kubeconfig();
    let common = format!("--kubeconfig={admin} --leader-elect=false --secure-port=0");
    // A test that stops the API server must not see its nodes given up for lost.
    let controllers = format!(
        "{common} --service-account-private-key-file={} --root-ca-file={} --flex-volume-plugin-dir=/run/flex
         --node-monitor-grace-period=1h --kube-api-qps=200 --kube-api-burst=200",
        plane.signing_key,
        plane.authority().files().cert
    );
    [
        programs::spawn(plane, "kube-controller-manager", &controllers),
        programs::spawn(plane, "kube-scheduler", &common),
        dns::start_for_cluster(plane),
    ]
}

fn is_ready(node: &Value) -> bool {
    let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
        && node["spec"]["taints"].is_null()
}
