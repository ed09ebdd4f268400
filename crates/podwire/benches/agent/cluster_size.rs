//! Whether an agent that has a hub grows with the cluster. The hub itself is the control.

use podwire_lab::{Bound, Lab, wait_until};
use serde_json::json;

use crate::measure::memory;
use crate::support::{Agent, PODWIRE};

const NODES: usize = 100;
const PODS_PER_NODE: usize = 40;

pub(crate) fn run(lab: &Lab) {
    let cluster = lab.cluster().nodes(1).start();
    cluster.apply(include_str!("../../../../deploy/rbac.yaml"));
    let account = |name, bound| cluster.kubeconfig_with_token(&cluster.token("podwire", name, bound));
    let (certificate, listen) =
        (cluster.authority().server(&[&cluster.ipv4().to_string()]), cluster.v4(8443).to_string());
    let tls = ["--tls-cert", &certificate.cert, "--tls-key", &certificate.key];
    let own = ["hub", "--listen", &listen, "--kubeconfig", &account("podwire-hub", Bound::Nothing)];
    let hub = cluster.control_plane().spawn(PODWIRE, &[&own[..], &tls].concat());
    let (node, url) = (cluster.node(1), format!("https://{listen}"));
    let agent = Agent::start(
        node,
        &["--hub", &url, "--kubeconfig", &account("podwire-agent", Bound::Node(node.name()))],
    );
    wait_until("the agent's link", || agent.source("hub")["health"] == "ok");
    let sizes = || [agent.process.pid(), hub.pid()].map(|pid| memory(pid, "RssAnon"));
    let before = sizes();

    for far in (0..NODES).map(|number| format!("far-{number}")) {
        let pod = |number| {
            json!({"apiVersion": "v1", "kind": "Pod",
                   "metadata": {"name": format!("{far}-{number}"), "namespace": "podwire", "labels": {"app": far}},
                   "spec": {"nodeName": far, "serviceAccountName": "podwire-agent", "containers": [{"name": "main", "image": "none"}]}})
        };
        let host = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": far}});
        let items: Vec<_> = [host].into_iter().chain((0..PODS_PER_NODE).map(pod)).collect();
        cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
        eprint!("\r{far}");
    }
    eprintln!();
    let after = sizes();
    println!("with {NODES} more nodes and {} more pods, heap and stacks go from", NODES * PODS_PER_NODE);
    for (name, (before, after)) in ["agent", "hub"].into_iter().zip(before.into_iter().zip(after)) {
        println!("{before:.2} to {after:.2} MiB in the {name}: {:.2} times", after / before);
    }
}
