//! The lab's imitation of an ambient mesh, on the bridge plugin. UDP goes past the proxy.

use podwire_lab::{AmbientMesh, Lab};

use crate::platform::{BACKEND_PORT, Platform, Proxy, Workload};
use crate::support::{Agent, add_service, service_v4, service_v6};

#[test]
fn a_proxy_whose_sockets_are_in_the_pods() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let agent = Agent::start(&node, &[]);
    let mut mesh = AmbientMesh::start(&node.pod("istio-system", "ztunnel").start());
    let [red, blue, web] = [("red", "cart"), ("blue", "cart"), ("shop", "web")].map(|(namespace, name)| {
        let pod = node.pod(namespace, name).start();
        mesh.enrol(&pod);
        Workload::pod(&agent, &pod)
    });
    mesh.add_service(service_v4(), &[web.host.v4(BACKEND_PORT)]);
    mesh.add_service(service_v6(), &[web.host.v6(BACKEND_PORT)]);
    add_service(&node, &[(&web.host, BACKEND_PORT)]);

    let proxy = Some(Proxy { process: AmbientMesh::PROCESS, pid: mesh.pid(), pools: false });
    Platform { proxy, ..Platform::new(&lab, [red, blue], &[web]) }.check();
}
