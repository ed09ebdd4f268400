//! The example of the crate's documentation, as a process on a node.

use podwire_lab::Lab;

use crate::greeter;

#[allow(dead_code, reason = "its `main` takes the process's arguments, which here are libtest's")]
mod resolve {
    include!("../../examples/resolve.rs");

    pub(crate) fn example(arguments: &[String]) {
        println!("{}", tokio::runtime::Runtime::new().unwrap().block_on(describe(arguments)).unwrap());
    }
}

pub(crate) use resolve::example;

#[test]
fn the_example_names_a_pod_over_netlink_and_from_the_file() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server, to) = (lab.node().with_containerd().start(), greeter(&lab), lab.outside().v4(80));
    let pods = node.pod("shop", "cart").start().traffic("client").connect(to);
    let nodes = node.traffic("client").connect(to);
    let settings =
        || node.sh("grep . /proc/sys/net/netfilter/nf_conntrack_[ae]* /proc/sys/net/netfilter/*stamp");
    let before = settings();

    for (ours, expected) in [
        (pods.greeting().peer, format!("shop/cart from {}", pods.local())),
        (nodes.greeting().peer, "not a pod's".to_owned()),
        (node.v4(9), "no such connection".to_owned()),
    ] {
        let (ours, to) = (ours.to_string(), to.to_string());
        let arguments =
            ["unix:///run/containerd/containerd.sock", "tcp", &ours, &to, "/proc/net/nf_conntrack"];
        for arguments in [&arguments[..4], &arguments] {
            assert_eq!(node.helper("resolve", "example", arguments).hear(), expected, "{arguments:?}");
        }
    }
    assert_eq!(settings(), before);
}
