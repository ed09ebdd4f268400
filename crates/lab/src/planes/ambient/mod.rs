//! An imitation of Istio's ambient mode: one proxy for the node, whose sockets are inside each pod.

pub(crate) mod proxy;

use std::net::SocketAddr;

use self::proxy::{MARK, OUTBOUND_PORT, Order};
use crate::{Helper, Host, Must};

/// Marks the replies to a transparent socket, which must stay in the pod although they are for another's address.
const STAY: &str = "0x111";

/// A running proxy, and what plays istio-cni for it.
#[must_use = "dropping this kills the proxy"]
pub struct AmbientMesh {
    proxy: Helper,
}

impl AmbientMesh {
    /// The name of the proxy's process.
    pub const PROCESS: &str = "ztunnel";

    /// Starts the proxy in the cgroup and the network namespace of `home`, which is usually a pod of its own.
    #[track_caller]
    pub fn start(home: &Host) -> Self {
        Self { proxy: home.helper(Self::PROCESS, proxy::FUNCTION, &[]) }
    }

    pub fn pid(&self) -> u32 {
        self.proxy.pid()
    }

    /// Has the proxy carry all TCP that `pod` begins: to another member through its port 15008, and otherwise
    /// straight to where it was going.
    #[track_caller]
    pub fn enrol(&mut self, pod: &Host) {
        self.order(&Order::Enrol { netns: pod.netns(), addresses: [pod.ipv4().into(), pod.ipv6().into()] });
        redirect_outbound(pod);
    }

    /// Has the proxy send TCP for `address` to each of `backends` in turn.
    #[track_caller]
    pub fn add_service(&mut self, address: SocketAddr, backends: &[SocketAddr]) {
        self.order(&Order::AddService { address, backends: backends.to_vec() });
    }

    #[track_caller]
    fn order(&mut self, order: &Order) {
        self.proxy.ask(&serde_json::to_string(order).must("write an order"));
    }
}

/// istio-cni's rules for the TCP that `pod` begins, and for the proxy's calls to the pod's servers.
#[track_caller]
pub(crate) fn redirect_outbound(pod: &Host) {
    pod.sh(&format!(
        "for family in -4 -6; do
             ip $family rule add fwmark {STAY} lookup 100
             ip $family route add local default dev lo table 100
         done"
    ));
    pod.nft(&format!(
        "table inet mesh {{
            chain transparent {{ type filter hook prerouting priority mangle; meta mark {MARK} ct mark set {STAY}; }}
            chain replies {{ type route hook output priority mangle; ct mark {STAY} meta mark set ct mark; }}
            chain capture {{
                type nat hook output priority -100
                meta mark != {MARK} oifname != lo meta l4proto tcp redirect to {OUTBOUND_PORT}
            }}
        }}"
    ));
}
