//! Nodes with containerd.

use podwire_lab::{CgroupView, Lab, Listen, Proto, RuntimeKind, Serve, wait_until};

podwire_lab::helpers!();

#[test]
fn pods_are_masqueraded_and_their_ports_mapped() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, outside) = (lab.node().with_containerd().start(), lab.outside());
    let pod = node.pod("shop", "cart").port(8080, 80, Proto::Tcp).start();
    let (inner, outer) = (pod.traffic("inner"), outside.traffic("outer"));
    inner.serve_tcp(Listen::Dual(80), Serve::greet("cart"));
    outer.serve_tcp(Listen::Dual(80), Serve::greet("outside"));

    let connection = inner.connect_from(4000, outside.v4(80));
    assert_eq!((connection.local(), connection.greeting().peer), (pod.v4(4000), node.v4(4000)));
    let connection = inner.connect_from(4001, outside.v6(80));
    assert_eq!((connection.local(), connection.greeting().peer), (pod.v6(4001), node.v6(4001)));
    assert_eq!(outer.connect(node.v4(8080)).greeting().tag, "cart");
    assert_eq!(outer.connect(node.v6(8080)).greeting().tag, "cart");
    assert!(pod.exec(&["nc", "192.0.2.1", "80"]).starts_with("192.0.2.11:"));

    let on_node = node.pod("system", "proxy").host_network().start();
    assert_eq!(on_node.traffic("proxy").connect_from(4002, outside.v4(80)).local(), node.v4(4002));
}

#[test]
fn programs_share_the_containers_cgroup_in_every_view() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    for view in [CgroupView::V2, CgroupView::Hybrid, CgroupView::V1Only] {
        let node = lab.node().cgroups(view).with_containerd().start();
        let pod = node.pod("shop", "cart").start();
        let path = format!("kubepods/besteffort/pod{}/{}", pod.uid(), pod.container_id());
        assert_eq!(pod.cgroup_dir(), node.cgroup_dir().join(&path));
        assert!(pod.sh("grep ^0: /proc/self/cgroup").trim_end().ends_with(&path));
        let members = format!("find /sys/fs/cgroup -path '*/{path}/cgroup.procs' -exec cat {{}} + | sort -u");
        assert_eq!(lab.outside().sh(&format!("ps -o comm= -p $({members})")), "sleep\n", "in {view:?}");
        assert!(!pod.outside_cgroup().sh("cat /proc/self/cgroup").contains("/n1"));
        pod.remove();
        assert!(!pod.cgroup_dir().parent().unwrap().exists(), "in {view:?}");
    }
}

#[test]
fn a_tiny_range_passes_an_address_from_pod_to_pod() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().pod_addresses(1).start();
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::Dual(80), Serve::greet("outside"));

    for name in ["removed", "crashed", "last"] {
        let pod = node.pod("shop", name).no_cgroup_parent().start();
        assert_eq!(pod.cgroup_dir(), node.cgroup_dir().join("k8s.io").join(pod.container_id()));
        let client = pod.traffic("client");
        assert_eq!(client.connect(lab.outside().v4(80)).local().ip().to_string(), "10.244.1.2");
        assert_eq!(client.connect(lab.outside().v6(80)).local().ip().to_string(), "fd00:244:1::2");
        if name == "crashed" { pod.crash() } else { pod.remove() }
    }
}

#[test]
fn pods_outlive_a_hang_and_a_restart_of_containerd() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let pod = node.pod("shop", "web").command(&["httpd", "-f", "-h", "/www"]).start();
    wait_until("httpd to listen", || pod.run("ss", &["-Hltn"]).contains(":80"));

    node.runtime().freeze();
    assert!(!node.output("timeout", &["0.5", "ctr", "version"]).status.success());
    node.runtime().thaw();
    node.run("ctr", &["version"]);
    node.runtime().restart();
    assert_eq!(pod.exec(&["wget", "-qO-", "http://127.0.0.1/"]), "hello\n");
}

#[test]
fn other_runtimes_start_and_remove_pods_too() {
    for kind in [RuntimeKind::Containerd2, RuntimeKind::CriO].into_iter().filter(|kind| kind.is_available()) {
        let Some(lab) = Lab::start_with_containerd() else { return };
        let node = lab.node().with_runtime(kind).start();
        let pod = node.pod("shop", "web").command(&["httpd", "-f", "-h", "/www"]).start();
        wait_until("httpd to listen", || pod.run("ss", &["-Hltn"]).contains(":80"));
        let members = std::fs::read_to_string(pod.cgroup_dir().join("cgroup.procs")).unwrap();
        assert_eq!(node.run("ps", &["-o", "comm=", "-p", members.trim()]), "httpd\n", "{kind:?}");

        node.runtime().restart();
        assert_eq!(pod.exec(&["wget", "-qO-", &format!("http://{}/", pod.ipv4())]), "hello\n");
        pod.remove();
        assert!(!pod.cgroup_dir().exists(), "{kind:?}");
    }
}
