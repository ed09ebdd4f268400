//! CRI-O, from the folder in `PLATFORMS`. It maps ports itself, and its sandboxes have no infra container.

use podwire_lab::{Lab, Listen, PodBuilder, RuntimeKind, Serve, wait_until};
use serde_json::{Value, json};

use crate::bridge;
use crate::support::{Agent, assert_has, has};

fn lab() -> Option<Lab> {
    if RuntimeKind::CriO.is_available() { Lab::start() } else { None }
}

#[test]
fn real_cri_o() {
    let Some(lab) = lab() else { return };
    let node = lab.node().with_runtime(RuntimeKind::CriO).start();
    let agent = Agent::start(&node, &[]);
    bridge::check(&lab, &node, &agent);

    let runtime = agent.source("cri")["detail"].to_string();
    assert!(runtime.contains("cri-o 1.") && runtime.contains("/run/crio/crio.sock"), "{runtime}");
}

#[test]
fn real_cri_o_names_each_kind_of_pod_with_its_container() {
    let Some(lab) = lab() else { return };
    let node = lab.node().with_runtime(RuntimeKind::CriO).start();
    let agent = Agent::start(&node, &[]);
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::Send(100)));

    let call = ["nc", "192.0.2.1", "80"];
    let pod = |name| node.pod("jobs", name).label("app", name).container("nc").command(&call);
    let pods = [pod("plain"), pod("host").host_network(), pod("bare").no_cgroup_parent()];
    let _pods = pods.map(PodBuilder::start);
    agent.ended(&["--port", "80"], 3);
    for name in ["plain", "host", "bare"] {
        let owner = json!({"kind": "pod", "container": "nc", "process": "nc", "labels": {"app": name}});
        assert_has(&agent.ended(&["--pod", name], 1)[0], json!({"owner": owner, "remote": to}));
    }

    // CRI-O may list the node's address as that of the pod on the host's network.
    let pod = node.pod("shop", "cart").start();
    let server = node.in_cgroup("system.slice/sshd.service").traffic("sshd");
    let connection = pod.traffic("client").connect(node.v4(server.serve_tcp(Listen::V4(0), Serve::Sink)));
    let peer = &agent.flow_at(connection.local())["peer"];
    assert!(peer.is_object() && peer["kind"] != "pod", "{peer}");
}

#[test]
fn real_cri_o_keeps_a_stopped_sandboxs_cgroup_but_not_its_address() {
    let Some(lab) = lab() else { return };
    let node = lab.node().with_runtime(RuntimeKind::CriO).pod_addresses(1).start();
    let old = node.pod("shop", "old").start();
    let mut agent = Agent::start(&node, &[]);
    wait_until("the agent to know the pod", || agent.status()["pods"] == 1);

    // The agent gets no chance to hear of the change before the runtime is down.
    agent.process.freeze();
    old.stop();
    let new = node.pod("shop", "new").start();
    node.runtime().stop();
    agent.process.thaw();
    assert_eq!(new.ipv4(), old.ipv4());
    assert!(old.cgroup_dir().with_file_name(format!("crio-{}", old.sandbox_id())).exists());
    wait_until("the status to show the outage", || agent.source("cri")["health"] != "ok");

    // Outside the pod's cgroup, only its address can name the server.
    let server = new.outside_cgroup().traffic("server");
    let to = new.v4(server.serve_tcp(Listen::V4(80), Serve::greet("new")));
    let client = node.traffic("client");
    let meanwhile = client.connect(to);
    assert_eq!(meanwhile.greeting().tag, "new");
    assert_has(&agent.flow_at(meanwhile.local()), json!({"peer": {"kind": "unknown"}}));

    node.runtime().restart();
    wait_until("the agent to list pods again", || agent.source("cri")["health"] == "ok");
    let later = client.connect(to);
    let is_named = |flow: &Value| has(flow, &json!({"local": later.local(), "peer": {"name": "new"}}));
    agent.flows_when(&["--port", "80"], |flows| flows.iter().any(is_named));
}
