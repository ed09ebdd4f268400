//! containerd 2, from the folder in `PLATFORMS`.

use podwire_lab::{Lab, RuntimeKind};

use crate::bridge;
use crate::support::Agent;

#[test]
fn real_containerd_2() {
    if !RuntimeKind::Containerd2.is_available() {
        return;
    }
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().with_runtime(RuntimeKind::Containerd2).start();
    let agent = Agent::start(&node, &[]);
    bridge::check(&lab, &node, &agent);

    let runtime = agent.source("cri")["detail"].to_string();
    assert!(
        runtime.contains("containerd v2.") && runtime.contains("/run/containerd/containerd.sock"),
        "{runtime}"
    );
}
