//! Istio's ztunnel, from the folder in `PLATFORMS`, in a pod of its own on each of two nodes.

use podwire_lab::{Lab, Mesh, Ztunnel, route_pods};

use crate::platform::{BACKEND_PORT, Platform, Proxy, Workload};
use crate::support::{Agent, add_service, service_v4, service_v6};

#[test]
#[ignore = "the agent gives ztunnel's sockets in a pod to ztunnel's own pod"]
fn real_ztunnel() {
    if !Ztunnel::is_available() {
        return;
    }
    let Some(lab) = Lab::start_with_containerd() else { return };
    let nodes = [(); 2].map(|()| lab.node().with_containerd().start());
    nodes.iter().for_each(|node| route_pods(node, &nodes));
    let [n1, n2] = &nodes;
    let (here, there) = (Agent::start(n1, &[]), Agent::start(n2, &[]));
    let [red, blue] = ["red", "blue"].map(|tenant| n1.pod(tenant, "cart").start());
    let (near, far) = (n1.pod("shop", "near").start(), n2.pod("shop", "far").start());
    // UDP does not pass through ztunnel.
    add_service(n1, &[(&near, BACKEND_PORT), (&far, BACKEND_PORT)]);

    let mesh = Mesh {
        pods: &[&red, &blue, &near, &far],
        service: &[service_v4(), service_v6()],
        backends: &[&near, &far],
        backend_port: BACKEND_PORT,
    };
    let ztunnels = nodes
        .each_ref()
        .map(|node| Ztunnel::start(&lab, &node.pod("istio-system", "ztunnel").start(), &mesh));
    for (pod, ztunnel) in mesh.pods.iter().zip([0, 0, 0, 1]) {
        // TLS writes more than a packet at once, which nftables would count as one.
        pod.ip("link set eth0 gso_max_segs 1");
        ztunnels[ztunnel].enrol(pod);
    }

    let clients = [&red, &blue].map(|pod| Workload::pod(&here, pod));
    let backends = [Workload::pod(&here, &near), Workload::pod(&there, &far)];
    let proxy = Some(Proxy { process: "ztunnel", pid: ztunnels[0].pid(), pools: true });
    Platform { proxy, ..Platform::new(&lab, clients, &backends) }.check();
}
