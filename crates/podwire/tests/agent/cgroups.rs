//! Every layout of cgroups gives an owner, or a diagnosis.

use podwire_lab::{CgroupView, Lab, Listen, Serve};
use serde_json::json;

use crate::support::{Agent, assert_has};

#[test]
fn pods_are_named_in_every_cgroup_layout() {
    for view in [CgroupView::V2, CgroupView::Hybrid, CgroupView::V1Only] {
        let Some(lab) = Lab::start_with_containerd() else { return };
        let node = lab.node().cgroups(view).with_containerd().start();
        let agent = Agent::start(&node, &[]);
        let server = lab.outside().traffic("server");
        let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
        let has_cgroup2 = view != CgroupView::V1Only;

        let (kubelets, flat) =
            (node.pod("shop", "kubelets").start(), node.pod("shop", "flat").no_cgroup_parent().start());
        // This containerd has no systemd driver, so that layout is made by hand around a real container's ID.
        let scope = format!(
            "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{}.slice/cri-containerd-{}.scope",
            kubelets.uid().replace('-', "_"),
            kubelets.container_id()
        );
        let systemds = node.in_cgroup(&scope);
        let hosts = [(&*kubelets, "kubelets"), (&*flat, "flat"), (&systemds, "kubelets")];
        for (host, name) in &hosts[..if has_cgroup2 { 3 } else { 2 }] {
            let client = host.traffic("client");
            let connection = client.connect(to);
            let owner = json!({"name": name, "pid": has_cgroup2.then(|| client.pid())});
            assert_has(&agent.who_is(connection.greeting().peer, to), json!({"owner": owner}));
        }

        let ebpf = agent.source("ebpf");
        assert_eq!(ebpf["health"], if has_cgroup2 { "ok" } else { "unavailable" });
        assert!(has_cgroup2 || ebpf["fix"].as_str().unwrap().contains("cgroup"), "{ebpf}");
    }
}

#[test]
fn with_no_runtime_the_cgroups_path_names_the_owner() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let agent = Agent::start(&node, &[]);
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));

    let (id, allocation) =
        ("3f2a9c1b7d4e".repeat(6)[..64].to_owned(), "5f0c6c1e-8a41-4b7e-9d52-0e6f3a7b9c11");
    let container = |runtime| json!({"kind": "container", "name": id[..12], "uid": id, "runtime": runtime});
    for (cgroup, owner) in [
        (format!("docker/{id}"), container("docker")),
        (format!("system.slice/docker-{id}.scope"), container("docker")),
        (format!("machine.slice/libpod-{id}.scope/container"), container("podman")),
        (
            format!("nomad/{allocation}.web"),
            json!({"kind": "container", "name": allocation, "container": "web"}),
        ),
        ("system.slice/nginx.service".to_owned(), json!({"kind": "unit", "name": "nginx.service"})),
        ("scratch".to_owned(), json!({"kind": "process", "name": "client"})),
    ] {
        let guest = node.guest("workload").cgroup(&cgroup).start();
        let connection = guest.traffic("client").connect(to);
        assert_has(&agent.who_is(connection.greeting().peer, to), json!({"owner": owner}));
    }
}

/// It has none of the hooks that Cilium clears.
#[test]
fn a_process_in_the_root_cgroup_itself_is_named_and_its_closes_are_noticed() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let agent = Agent::start(&node, &[]);
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::Dual(80), Serve::greet("outside"));
    server.serve_udp(Listen::Dual(80), Serve::greet("outside"));
    let client = node.traffic("client");
    let expected = json!({"direction": "out", "owner": {"process": "client", "pid": client.pid()}});

    for to in [lab.outside().v4(80), lab.outside().v6(80)] {
        let (connection, socket) = (client.connect(to), client.udp(Listen::Dual(0)));
        let seen = [connection.greeting().peer, socket.ask(to).peer];
        seen.iter().for_each(|seen| assert_has(&agent.who_is(seen, to), expected.clone()));
        connection.close();
        socket.close();
        seen.iter().for_each(|seen| assert_eq!(agent.whois(seen, &[])["answer"], "none"));
    }
    agent.ended(&["--port", "80"], 4);
}
