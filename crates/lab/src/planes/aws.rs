//! An imitation of the AWS VPC CNI, over IPv4. The lab's switch plays the VPC, which is `192.0.2.0/24`.

use std::net::Ipv4Addr;

use serde_json::json;

use crate::{Host, Lab, Node, Pod, PodBuilder};

const VPC: &str = "192.0.2.0/24";
const SECONDARY_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 21);
/// Marks a connection that must leave by the primary interface, whichever holds its pod's address.
const BY_PRIMARY: &str = "0x80";

/// The interface of the node to which the VPC delivers a pod's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eni {
    /// `eth0`
    Primary,
    /// `eth1`
    Secondary,
}

/// One node with containerd, whose pods have addresses of the node's own subnet.
pub struct Vpc {
    node: Node,
    router: Host,
}

impl Vpc {
    /// An address of the outside host that is not in the VPC, so that pods are masqueraded to it.
    pub const INTERNET: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 7);

    /// Makes the first node of a lab from [`Lab::start_with_containerd`].
    pub fn start(lab: &Lab) -> Self {
        // `ptp` wires a pod as the real plugin does: a veth and a /32 route. Its gateway must be in the subnet.
        let ipam = json!({"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}], "ranges": [
            [{"subnet": VPC, "rangeStart": "192.0.2.64", "rangeEnd": "192.0.2.95", "gateway": "192.0.2.11"}],
            // Unused, but every pod of the lab has an address of each family.
            [{"subnet": "fd00:244::/64"}],
        ]});
        let node = lab.node().with_containerd().bridge_setting("type", "ptp").bridge_setting("ipMasq", false);
        let vpc = Self { node: node.bridge_setting("ipam", ipam).start(), router: lab.outside().clone() };
        assert_eq!(vpc.node.number, 1, "the VPC has addresses for a lab's first node alone");
        vpc.add_secondary_interface();
        vpc.masquerade();
        vpc
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    /// Starts a pod of [`Vpc::node`], and gives its address to an interface.
    #[track_caller]
    pub fn start_pod(&self, pod: PodBuilder, eni: Eni) -> Pod {
        let pod = pod.start();
        let address = pod.ipv4();
        self.node.ip(&format!("rule add priority 512 to {address} lookup main"));
        if eni == Eni::Secondary {
            self.node.ip(&format!("rule add priority 1536 from {address} lookup 2"));
        }
        let interface = if eni == Eni::Primary { self.node.ipv4() } else { SECONDARY_ADDRESS };
        self.router.ip(&format!("route replace {address} via {interface}"));
        pod
    }

    fn add_secondary_interface(&self) {
        let Self { node, router } = self;
        // Each interface answers for its own address alone, and replies may leave by the other.
        node.sysctl("net.ipv4.conf.all.arp_ignore", "1");
        node.sysctl("net.ipv4.conf.all.rp_filter", "2");
        router.ip(&format!(
            "address add {}/32 dev lo
             link add eni1 type veth peer name eth1 netns {}
             link set eni1 master br0 up",
            Self::INTERNET,
            node.netns().display()
        ));
        let gateway = router.ipv4();
        node.ip(&format!(
            "address add {SECONDARY_ADDRESS}/24 dev eth1 noprefixroute
             link set eth1 up
             route add default via {gateway} dev eth0
             route add {gateway} dev eth1 table 2
             route add default via {gateway} dev eth1 table 2
             rule add priority 1024 fwmark {BY_PRIMARY}/{BY_PRIMARY} lookup main"
        ));
        node.wait_for_link("eth1");
        router.wait_for_link("eni1");
    }

    /// The marks are set after DNAT, so that a Service counts as its backend.
    fn masquerade(&self) {
        self.node.nft(&format!(
            r#"table ip aws {{
                chain marks {{
                    type filter hook prerouting priority -90
                    ct state new iifname eth0 ct status dnat ct mark set {BY_PRIMARY}
                    ct state new iifname "veth*" ip daddr != {VPC} ct mark set {BY_PRIMARY}
                    iifname "veth*" meta mark set ct mark
                }}
                chain out {{
                    type nat hook postrouting priority 100
                    ip daddr != {VPC} fib daddr type != local snat to {} fully-random
                }}
            }}"#,
            self.node.ipv4()
        ));
    }
}
