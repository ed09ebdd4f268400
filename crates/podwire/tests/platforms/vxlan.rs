//! Two nodes whose workloads reach each other through VXLAN. The workloads need no runtime.

use podwire_lab::{Lab, Node, Proto};

use crate::platform::{BACKEND_PORT, MAPPED_PORT, NODE_PORT, Platform, Workload, unit};
use crate::support::{Agent, add_service};

const VXLAN_PORT: u16 = 4789;

/// Routes the guests of node number `far` through a tunnel from node number `near`.
fn join(node: &Node, near: u8, far: u8) {
    node.ip(&format!(
        "link add overlay type vxlan id 1 remote 192.0.2.1{far} dstport {VXLAN_PORT} dev eth0
         address add 10.77.0.{near}/24 dev overlay
         address add fd00:77::{near}/64 dev overlay nodad
         link set overlay up
         route add 10.10{far}.0.0/16 via 10.77.0.{far}
         route add fd00:10{far}::/32 via fd00:77::{far}"
    ));
}

#[test]
fn a_vxlan_overlay() {
    let Some(lab) = Lab::start() else { return };
    let (n1, n2) = (lab.node().start(), lab.node().start());
    join(&n1, 1, 2);
    join(&n2, 2, 1);
    let (here, there) = (Agent::start(&n1, &[]), Agent::start(&n2, &[]));
    let tenants = ["red", "blue"].map(|name| unit(&n1, name).start());
    let near = unit(&n1, "near").port(NODE_PORT, MAPPED_PORT, Proto::Tcp);
    let near = near.port(NODE_PORT, MAPPED_PORT, Proto::Udp).start();
    let far = unit(&n2, "far").start();
    add_service(&n1, &[(&near, BACKEND_PORT), (&far, BACKEND_PORT)]);

    let clients = tenants.each_ref().map(|guest| Workload::unit(&here, guest));
    let backends = [Workload::unit(&here, &near), Workload::unit(&there, &far)];
    let mapped = Some(backends[0].clone());
    Platform { mapped, overlay_port: Some(VXLAN_PORT), ..Platform::new(&lab, clients, &backends) }.check();
}
