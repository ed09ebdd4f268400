//! flannel's own daemon, from the folder in `PLATFORMS`, set up as its manifest has it.

use serde_json::json;

use super::ControlPlane;
use super::worker::{self, ALL_PODS};
use crate::{Node, NodeBuilder, Process, platform_programs, platforms, wait_until};

/// That of the lab's links, less VXLAN's headers over IPv6.
const MTU: u16 = 1430;

/// `flanneld` on some nodes, with the vxlan backend and `--ip-masq`. It takes their subnets from the API server.
pub struct Flannel {
    _daemons: Vec<Process>,
}

impl Flannel {
    pub const VXLAN_PORT: u16 = 8472;

    /// See [`platform_programs`].
    #[must_use]
    #[track_caller]
    pub fn is_available() -> bool {
        platform_programs(&["flanneld"])
    }

    /// Sets the bridge plugin as flannel's CNI plugin would, which only hands on to it.
    pub fn prepare(node: NodeBuilder<'_>) -> NodeBuilder<'_> {
        node.bridge_setting("ipMasq", false).bridge_setting("mtu", MTU)
    }

    /// Registers the nodes, and returns once each masquerades and has routes to the others' pods.
    #[track_caller]
    pub fn start(plane: &ControlPlane, nodes: &[Node]) -> Self {
        let config = json!({
            "Network": ALL_PODS[0], "IPv6Network": ALL_PODS[1], "EnableIPv6": true, "Backend": {"Type": "vxlan"},
        });
        let config = plane.write_file("flannel", &config.to_string());
        let start = |node: &Node| {
            plane.apply(&worker::object(node).to_string());
            let mut command =
                node.command_in_cgroup("system.slice/flanneld.service", platforms::program("flanneld"));
            command.env("NODE_NAME", node.name()).args(["--ip-masq", "--kube-subnet-mgr", "--iface=eth0"]);
            command.args(["--kubeconfig-file", plane.admin_kubeconfig(), "--net-config-path", &config]);
            Process::spawn(&format!("flanneld on {}", node.name()), &mut command)
        };
        let mut daemons: Vec<_> = nodes.iter().map(start).collect();
        for (node, daemon) in nodes.iter().zip(&mut daemons) {
            wait_until(&format!("flannel's routes and rules on {}", node.name()), || {
                assert!(daemon.is_running(), "flanneld ended as it started");
                is_wired(node, nodes.len() - 1)
            });
        }
        Self { _daemons: daemons }
    }
}

fn is_wired(node: &Node, peers: usize) -> bool {
    [("-4", "iptables"), ("-6", "ip6tables")].into_iter().all(|(family, iptables)| {
        let routes = node.run("ip", &[family, "route"]);
        let to_peers =
            routes.lines().filter(|route| route.contains(" via ") && route.contains("dev flannel"));
        to_peers.count() == peers && node.run(iptables, &["-t", "nat", "-S"]).contains("MASQUERADE")
    })
}
