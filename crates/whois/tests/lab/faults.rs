//! The runtime or conntrack out of order.

use std::time::Duration;

use podwire_lab::{Lab, wait_until};
use podwire_whois::ErrorKind::{ConntrackUnavailable, DeadlinePassed, NoConnection, RuntimeDown};
use podwire_whois::{Config, Protocol};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::{Asker, config, connect, greeter};

#[test]
fn a_runtime_that_hangs_or_dies_is_told_apart_and_recovered_from() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server, to) = (lab.node().with_containerd().start(), greeter(&lab), lab.outside().v4(80));
    let client = node.pod("shop", "cart").start().traffic("client");
    let (ends, asker) = (connect(&client, to), Asker::over_netlink(&node));

    node.runtime().freeze();
    assert_eq!(asker.ask(Protocol::Tcp, ends, Duration::from_millis(50)), Err(DeadlinePassed));
    assert_eq!(asker.name(ends), Err(RuntimeDown));
    assert_eq!(asker.name((node.v4(9), to)), Err(NoConnection));

    node.runtime().stop();
    let opened_meanwhile = Asker::over_netlink(&node);
    assert_eq!(opened_meanwhile.name(ends), Err(RuntimeDown));

    node.runtime().restart();
    for asker in [asker, opened_meanwhile] {
        wait_until("the resolver to recover", || asker.name(ends).as_deref() == Ok("cart"));
    }
}

#[test]
fn a_containerd_without_the_cri_is_down_and_not_empty() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server) = (lab.node().start(), greeter(&lab));
    node.sh(r#"printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]\n' >/run/docker.toml"#);
    let mut containerd = node.spawn("containerd", &["--config", "/run/docker.toml"]);
    containerd.wait_for_output("successfully booted");
    let asker = Asker::open(&node, Config::new(node.path("/run/containerd/containerd.sock"))).unwrap();
    let client = node.traffic("client");
    assert_eq!(asker.name(connect(&client, lab.outside().v4(80))), Err(RuntimeDown));
}

#[test]
fn conntrack_that_cannot_be_read_stops_the_opening() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let refusal = |config| Asker::open(&node, config).err().unwrap();
    for (file, cause) in [("/run/nothing", "No such file"), ("/etc/passwd", "line 1 is not an entry")] {
        let error = refusal(config(&node).conntrack_file(node.path(file)));
        assert!(error.kind() == ConntrackUnavailable && error.to_string().contains(cause), "{error}");
    }
    // Capabilities belong to a thread, and pass to those that it starts.
    let error = node.in_netns(|| {
        let mut sets = capabilities(None).unwrap();
        sets.effective.remove(CapabilitySet::NET_ADMIN);
        set_capabilities(None, sets).unwrap();
        refusal(config(&node))
    });
    assert!(error.kind() == ConntrackUnavailable && error.to_string().contains("CAP_NET_ADMIN"), "{error}");
}
