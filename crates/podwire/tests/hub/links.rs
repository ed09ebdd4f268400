use podwire_lab::{Bound, Lab, wait_until};

use crate::stage::{Linked, NAME, Stage, write};
use crate::support::{Agent, PODWIRE, lines};

pub(crate) fn only_a_credential_bound_to_the_node_may_link(stage: &Stage) {
    let of_pod = stage.account("podwire", "podwire-agent", Bound::Pod("agent"));
    let cases = [
        (stage.agent_token("n2"), "bound to the node n2, not n1"),
        (of_pod.clone(), "bound to the node n2, not n1"),
        (stage.account("podwire", "podwire-agent", Bound::Nothing), "bound to no node"),
        (stage.account("shop", "dev", Bound::Node("n1")), "may not create links.podwire.io"),
        (stage.plane.admin_kubeconfig().to_owned(), "bound to no node"),
    ];
    for (kubeconfig, cause) in cases {
        stage.dial("n1", &kubeconfig).wait_for(cause);
    }
    stage.link("n2", &of_pod);
}

pub(crate) fn an_agent_reaches_both_replicas_behind_a_name(stage: &Stage, lab: &Lab) {
    let (plane, node) = (&stage.plane, lab.node().start());
    let _replica = stage.replica(&plane.v6(7443).to_string());
    let hosts = write(lab, "hosts", &format!("{} {NAME}\n{} {NAME}\n", plane.ipv4(), plane.ipv6()));
    node.run("mount", &["--bind", &hosts, "/etc/hosts"]);
    let (kubeconfig, url) = (stage.agent_token("n2"), format!("https://{NAME}:7443"));
    let agent = Agent::start(
        &node,
        &["--cri", "none", "--node-name", "n2", "--kubeconfig", &kubeconfig, "--hub", &url],
    );
    wait_until("the agent to watch its node", || agent.source("kubernetes")["health"] == "ok");
    for address in [plane.v4(7443), plane.v6(7443)] {
        wait_until("the replica to hear from the agent", || {
            let hub = address.to_string();
            let status = plane.output(
                PODWIRE,
                &["status", "-o", "json", "--hub", &hub, "--kubeconfig", plane.admin_kubeconfig()],
            );
            lines(&status.stdout).first().is_some_and(|status| status["nodes"][0]["node"] == "n2")
        });
    }
}

pub(crate) fn link_and_lose_the_right(stage: &Stage) -> Linked {
    let kubelet = stage.plane.authority().client("system:node:n3", &["system:nodes"]);
    stage.plane.kubectl(&[
        "create",
        "clusterrolebinding",
        "kubelets",
        "--clusterrole=podwire-agent",
        "--group=system:nodes",
    ]);
    let linked = stage.link("n3", &stage.plane.kubeconfig_with_certificate(&kubelet));
    stage.plane.kubectl(&["delete", "clusterrolebinding", "kubelets"]);
    linked
}

/// A token dies with the pod that it is bound to.
pub(crate) fn link_and_lose_the_token(stage: &Stage) -> Linked {
    let linked = stage.link("n2", &stage.account("podwire", "podwire-agent", Bound::Pod("agent")));
    stage.plane.kubectl(&["-n", "podwire", "delete", "pod", "agent", "--force"]);
    linked
}
