//! flannel, from the folder in `PLATFORMS`: VXLAN between two nodes, and its own masquerade.

use podwire_lab::{Flannel, Lab, Proto, RuntimeKind, wait_until};
use serde_json::json;

use crate::platform::{BACKEND_PORT, MAPPED_PORT, NODE_PORT, Platform, Workload};
use crate::support::{Agent, add_service, assert_has, has, tally};

#[test]
fn real_flannel() {
    if !Flannel::is_available() || !RuntimeKind::Containerd.is_available() {
        return;
    }
    let Some(lab) = Lab::start_with_control_plane() else { return };
    let plane = lab.control_plane().start();
    let nodes = [(); 2].map(|()| Flannel::prepare(lab.node().with_containerd()).start());
    let _flannel = Flannel::start(&plane, &nodes);
    let [n1, n2] = &nodes;
    let (here, there) = (Agent::start(n1, &[]), Agent::start(n2, &[]));
    let clients = ["red", "blue"].map(|tenant| Workload::pod(&here, &n1.pod(tenant, "cart").start()));
    let near = n1.pod("shop", "near").port(NODE_PORT, MAPPED_PORT, Proto::Tcp);
    let near = near.port(NODE_PORT, MAPPED_PORT, Proto::Udp).start();
    let far = n2.pod("shop", "far").start();
    add_service(n1, &[(&near, BACKEND_PORT), (&far, BACKEND_PORT)]);

    let backends = [Workload::pod(&here, &near), Workload::pod(&there, &far)];
    let (mapped, overlay_port) = (Some(backends[0].clone()), Some(Flannel::VXLAN_PORT));
    Platform { mapped, overlay_port, ..Platform::new(&lab, clients, &backends) }.check();

    // The suite has added up the clients' node. The far one too sees each packet twice, and counts it once.
    let (inner, outer) = (BACKEND_PORT.to_string(), Flannel::VXLAN_PORT.to_string());
    let wrapped = there.flows_when(&["--port", &outer], |flows| tally(flows, "rx").0 > 10_000);
    wrapped.iter().for_each(|flow| assert_has(flow, json!({"tunnel": true})));
    wait_until("the far node's total to be that of its pod", || {
        let served = there.flows(&["--port", &inner, "--pod", "far"]);
        let bytes = tally(&served, "tx").0 + tally(&served, "rx").0;
        let total = there.flows(&["--port", &format!("{inner},{outer}"), "--group-by", "node"]);
        has(&total[0], &json!({"bytes": bytes, "connections": served.len()}))
    });
}
