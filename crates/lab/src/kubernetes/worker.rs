//! What makes a node part of a cluster: its routes, its Node object, the kubelet and kube-proxy.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::{Cluster, ControlPlane, programs};
use crate::{Node, Process};

pub(super) const ALL_PODS: [&str; 2] = ["10.244.0.0/16", "fd00:244::/32"];

/// How kube-proxy writes its rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProxyMode {
    #[default]
    Iptables,
    Nftables,
}

pub(super) fn external_ip(node: &Node) -> Ipv4Addr {
    Ipv4Addr::new(198, 51, 100, 10 + node.number)
}

fn pod_ranges(node: &Node) -> [String; 2] {
    [format!("10.244.{}.0/24", node.number), format!("fd00:244:{}::/64", node.number)]
}

/// Lets the pods of `node` reach those of the others under their own addresses.
pub fn route_pods(node: &Node, all: &[Node]) {
    for other in all.iter().filter(|other| other.number != node.number) {
        let [v4, v6] = pod_ranges(other);
        node.ip(&format!("route add {v4} via {}\nroute add {v6} via {}", other.ipv4(), other.ipv6()));
    }
    // The bridge plugin masquerades whatever leaves its own subnet.
    for (program, pods) in ["iptables", "ip6tables"].into_iter().zip(ALL_PODS) {
        node.run(program, &["-t", "nat", "-A", "POSTROUTING", "-s", pods, "-d", pods, "-j", "ACCEPT"]);
    }
}

/// The Node as a cloud's controller would fill it in.
pub(super) fn object(node: &Node) -> Value {
    let ranges = pod_ranges(node);
    let zone = char::from(b'a' + node.number - 1);
    json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": node.name(), "labels": {
            "kubernetes.io/hostname": node.name(),
            "topology.kubernetes.io/region": "lab",
            "topology.kubernetes.io/zone": zone,
        }},
        "spec": {"podCIDR": ranges[0], "podCIDRs": ranges},
        "status": {"addresses": [
            {"type": "InternalIP", "address": node.ipv4()},
            {"type": "InternalIP", "address": node.ipv6()},
            {"type": "ExternalIP", "address": external_ip(node)},
            {"type": "Hostname", "address": node.name()},
        ]},
    })
}

pub(super) fn start_kubelet(node: &Node, plane: &ControlPlane) -> Process {
    node.sh(include_str!("../shell/kubelet-sysctls.sh"));
    let authority = plane.authority();
    let serving = authority.server(&[&node.ipv4().to_string(), node.name()]);
    let identity = authority.client(&format!("system:node:{}", node.name()), &["system:nodes"]);
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": authority.files().cert}},
        "tlsCertFile": serving.cert, "tlsPrivateKeyFile": serving.key,
        "clusterDomain": "cluster.local", "clusterDNS": [Cluster::DNS], "resolvConf": "",
        "nodeStatusUpdateFrequency": "2s",
        // It must change nothing of the machine's, and fail rather than set a sysctl.
        "protectKernelDefaults": true, "oomScoreAdj": 0, "volumePluginDir": "/var/lib/kubelet/volumeplugins",
        // Nor may the state of the machine evict a pod, or remove the image, which cannot be pulled again.
        "failSwapOn": false, "localStorageCapacityIsolation": false,
        "evictionHard": {"memory.available": "1Mi"}, "imageGCHighThresholdPercent": 100,
    });
    // With an external cloud, the kubelet leaves the Node's addresses as they are.
    let flags = format!(
        "--config={} --kubeconfig={} --cloud-provider=external",
        plane.write_file("kubelet", &config.to_string()),
        plane.kubeconfig_with_certificate(&identity),
    );
    programs::spawn(&node.in_cgroup("system.slice/kubelet.service"), "kubelet", &flags)
}

pub(super) fn start_proxy(node: &Node, plane: &ControlPlane, mode: ProxyMode) -> Process {
    let config = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": plane.admin_kubeconfig()},
        "mode": if mode == ProxyMode::Iptables { "iptables" } else { "nftables" },
        "clusterCIDR": ALL_PODS.join(","),
        // The size of the conntrack table belongs to the whole machine.
        "conntrack": {"maxPerCore": 0}, "oomScoreAdj": 0,
    });
    let flags = format!("--config={}", plane.write_file("kube-proxy", &config.to_string()));
    programs::spawn(&node.in_cgroup("system.slice/kube-proxy.service"), "kube-proxy", &flags)
}
