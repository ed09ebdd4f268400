//! CoreDNS: the cluster's resolver, and a node's cache in front of it.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::{Cluster, ControlPlane, SLOW, programs};
use crate::{Host, Process, wait_longer_for};

impl Cluster {
    /// The address of the Service in front of CoreDNS.
    pub const DNS: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 10);
    /// The lifetime of its answers, in seconds.
    pub const DNS_TTL: u64 = 5;
    /// Where [`Cluster::start_node_resolver`] listens.
    pub const NODE_DNS: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 53);

    /// Starts a resolver on a node, whose packets bypass conntrack as those of NodeLocal DNSCache do.
    #[track_caller]
    pub fn start_node_resolver(&self, number: u8) -> Process {
        let (node, address) = (self.node(number), Self::NODE_DNS);
        node.ip(&format!("address add {address}/32 dev lo"));
        node.nft(&format!(
            "table ip resolver {{
                 chain questions {{ type filter hook prerouting priority raw; ip daddr {address} notrack; }}
                 chain answers {{ type filter hook output priority raw; ip saddr {address} notrack; }}
             }}"
        ));
        let plugins = format!("bind {address}\nforward . {} {{\nforce_tcp\n}}", self.ipv4());
        let resolver = start(&node.in_cgroup("system.slice/node-dns.service"), self, &plugins);
        wait_longer_for(SLOW, "the node's resolver to answer", || answers(node, address).then_some(()));
        resolver
    }
}

pub(super) fn start_for_cluster(plane: &ControlPlane) -> Process {
    let (admin, ttl) = (plane.admin_kubeconfig(), Cluster::DNS_TTL);
    start(plane, plane, &format!("kubernetes {{\nkubeconfig {admin} lab\nttl {ttl}\n}}"))
}

/// The Service and its EndpointSlice.
pub(super) fn service(plane: &ControlPlane) -> [Value; 2] {
    let metadata = json!({
        "namespace": "kube-system", "name": "kube-dns", "labels": {"kubernetes.io/service-name": "kube-dns"},
    });
    let ports = json!([
        {"name": "dns", "port": 53, "protocol": "UDP"},
        {"name": "dns-tcp", "port": 53, "protocol": "TCP"},
    ]);
    [
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata,
               "spec": {"clusterIP": Cluster::DNS, "ports": ports}}),
        json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata,
               "addressType": "IPv4", "ports": ports, "endpoints": [{"addresses": [plane.ipv4()]}]}),
    ]
}

pub(super) fn answers(asker: &Host, server: Ipv4Addr) -> bool {
    let (name, server) = ("kubernetes.default.svc.cluster.local.", server.to_string());
    asker.output("busybox", &["nslookup", "-type=a", "-timeout=1", name, &server]).status.success()
}

/// It serves one zone alone, so no question leaves the lab.
fn start(host: &Host, plane: &ControlPlane, plugins: &str) -> Process {
    let corefile = plane.write_file("Corefile", &format!("cluster.local {{\nerrors\n{plugins}\n}}\n"));
    programs::spawn(host, "coredns", &format!("-conf {corefile}"))
}
