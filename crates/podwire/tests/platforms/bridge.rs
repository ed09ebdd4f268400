//! The CNI's `bridge` and `portmap` plugins under containerd, with Services by DNAT in netfilter.

use podwire_lab::{Lab, Node, Proto};

use crate::platform::{BACKEND_PORT, MAPPED_PORT, NODE_PORT, Platform, Workload};
use crate::support::{Agent, add_service};

#[test]
fn the_bridge_plugin() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    check(&lab, &node, &Agent::start(&node, &[]));
}

/// Starts pods with the node's runtime, and runs the suite on them.
pub(crate) fn check(lab: &Lab, node: &Node, agent: &Agent) {
    let clients = ["red", "blue"].map(|tenant| Workload::pod(agent, &node.pod(tenant, "cart").start()));
    let web = node.pod("shop", "web").port(NODE_PORT, MAPPED_PORT, Proto::Tcp);
    let pods = [web.port(NODE_PORT, MAPPED_PORT, Proto::Udp).start(), node.pod("shop", "spare").start()];
    add_service(node, &pods.each_ref().map(|pod| (&**pod, BACKEND_PORT)));

    let backends = pods.each_ref().map(|pod| Workload::pod(agent, pod));
    Platform { mapped: Some(backends[0].clone()), ..Platform::new(lab, clients, &backends) }.check();
}
