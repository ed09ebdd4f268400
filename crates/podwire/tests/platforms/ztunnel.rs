//! Istio's ztunnel, from the folder in `PLATFORMS`, in a pod of its own on each of two nodes.

use podwire_lab::{Host, Lab, Listen, Mesh, Pod, Proto, RuntimeKind, Serve, Ztunnel, route_pods};
use serde_json::json;

use crate::platform::{BACKEND_PORT, MAPPED_PORT, NODE_PORT, Platform, Proxy, Workload};
use crate::support::{Agent, add_service, assert_has, service_v4, service_v6};

#[test]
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
    let near = n1.pod("shop", "near").port(NODE_PORT, MAPPED_PORT, Proto::Tcp).start();
    let far = n2.pod("shop", "far").start();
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

    for (backend, ztunnel) in backends.iter().zip(&ztunnels) {
        the_last_leg_is_the_servers(&red, backend, ztunnel);
    }
    a_visitor_is_answered_by_the_pod(&lab, &backends[0]);
    for agent in [&here, &there] {
        assert_eq!(json!(agent.flows(&["--from-namespace", "istio-system"])), json!([]));
    }
}

/// ztunnel calls a server from the client's address, but inside the server's pod.
fn the_last_leg_is_the_servers(client: &Host, backend: &Workload, ztunnel: &Ztunnel) {
    let server = backend.host.traffic("server");
    let to = backend.host.v4(server.serve_tcp(Listen::V4(0), Serve::greet("server")));
    let connection = client.traffic("client").connect(to);
    let seen = connection.greeting().peer;
    assert_eq!(seen.ip(), client.ipv4());

    let leg = backend.agent.flow_at(seen);
    assert_has(&leg, json!({"owner": backend.identity, "remote": to}));
    assert_has(&leg, json!({"owner": {"process": "ztunnel", "pid": ztunnel.pid()}}));
}

/// A client outside the mesh is redirected to ztunnel's port for plain text.
fn a_visitor_is_answered_by_the_pod(lab: &Lab, mapped: &Workload) {
    let server = mapped.host.traffic("server");
    server.serve_tcp(Listen::V4(MAPPED_PORT), Serve::greet("mapped"));
    let to = mapped.agent.node.v4(NODE_PORT);
    let connection = lab.outside().traffic("visitor").connect(to);
    assert_eq!(connection.greeting().tag, "mapped");
    assert_has(&mapped.agent.who_is(to, connection.local()), json!({"owner": mapped.identity}));

    connection.finish();
    let visits = ["--ip", "192.0.2.1", "--port", &format!("{NODE_PORT},{MAPPED_PORT},15006")];
    mapped
        .agent
        .flows_when(&visits, |flows| flows.len() >= 3 && flows.iter().all(|flow| flow.get("end").is_some()));
    let total = mapped.agent.flows(&[&visits[..], &["--group-by", "node"]].concat());
    assert!(total[0]["connections"] == 1, "{total:?} of {}", json!(mapped.agent.flows(&visits)));
}

#[test]
fn real_ztunnel_may_be_older_than_the_agent() {
    if !Ztunnel::is_available() || !RuntimeKind::CriO.is_available() {
        return;
    }
    let Some(lab) = Lab::start() else { return };
    // Under CRI-O no infra container stands for a pod's network namespace.
    let node = lab.node().with_runtime(RuntimeKind::CriO).start();
    let pods = ["red", "blue"].map(|tenant| node.pod(tenant, "cart").start());
    let mesh = Mesh { pods: &pods.each_ref(), service: &[], backends: &[], backend_port: BACKEND_PORT };
    let ztunnel = Ztunnel::start(&lab, &node.pod("istio-system", "ztunnel").start(), &mesh);
    pods.iter().for_each(|pod| ztunnel.enrol(pod));
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let call = |pod: &Pod| {
        let connection = pod.traffic("client").connect(to);
        let seen = connection.greeting().peer;
        (connection, seen)
    };

    let older = pods.each_ref().map(call);
    let agent = Agent::start(&node, &[]);
    let newer = pods.each_ref().map(call);
    for (pod, (_, seen)) in pods.iter().cycle().zip(older.iter().chain(&newer)) {
        assert_has(&agent.who_is(seen, to), json!({"owner": {"uid": pod.uid(), "process": "ztunnel"}}));
    }
}
