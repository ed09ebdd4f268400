//! Finding the owner: through NAT, on the node itself, and while things change.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use podwire_lab::{Lab, Listen, Proto, Serve, wait_until};

use crate::asker::{Asker, ident};
use crate::{NO_USER, agent, connect, greeter, naming_agent, user};

#[test]
fn two_pods_with_one_source_port_each_get_their_name_in_both_families() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server) = (lab.node().with_containerd().start(), greeter(&lab));
    let _agent = naming_agent(&node);
    let clients = ["cart", "till"].map(|name| node.pod("shop", name).start().traffic("client"));

    for to in [lab.outside().v4(80), lab.outside().v6(80)] {
        let seen = clients.each_ref().map(|client| client.connect_from(40_000, to).greeting().peer);
        assert_ne!(seen[1].port(), 40_000);
        assert_eq!(seen.map(|seen| ident(&lab, seen)), [user("cart"), user("till")]);
    }
}

#[test]
fn a_connection_through_a_mapped_port_names_the_pod_that_serves_it() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let _agent = naming_agent(&node);
    let server = node.pod("shop", "web").port(8080, 80, Proto::Tcp).start().traffic("web");
    server.serve_tcp(Listen::Dual(80), Serve::greet("web"));

    for dialled in [node.v4(8080), node.v6(8080)] {
        let visit = lab.outside().traffic("visitor").connect(dialled);
        visit.greeting();
        let mut asker = Asker::connect(lab.outside(), dialled.ip());
        assert_eq!(asker.ask(8080, visit.local().port()), user("web"));
        assert_eq!(asker.ask(80, visit.local().port()), NO_USER);
    }
}

#[test]
fn only_the_other_end_of_a_live_connection_is_told() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server) = (lab.node().with_containerd().start(), greeter(&lab));
    let (_agent, stranger) = (naming_agent(&node), lab.node().start());
    let client = node.pod("shop", "cart").start().traffic("client");
    let [closed, reset] = [(); 2].map(|()| client.connect(lab.outside().v4(80)));
    let seen = [closed.greeting().peer, reset.greeting().peer];
    assert_eq!(seen.map(|seen| ident(&lab, seen)), [user("cart"), user("cart")]);

    assert_eq!(Asker::connect(&stranger, node.ipv4()).ask(seen[0].port(), 80), NO_USER);
    assert_eq!(Asker::connect(lab.outside(), node.ipv6()).ask(seen[0].port(), 80), NO_USER);
    assert_eq!(Asker::connect(lab.outside(), node.ipv4()).ask(80, seen[0].port()), NO_USER);

    closed.finish();
    reset.reset();
    assert_eq!(seen.map(|seen| ident(&lab, seen)), [NO_USER; 2]);
    assert!(node.run("conntrack", &["-L", "-p", "tcp", "--dport", "80"]).contains("TIME_WAIT"));
}

#[test]
fn what_shares_the_nodes_address_is_told_apart() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server) = (lab.node().with_containerd().start(), greeter(&lab));
    let _agent = agent(&node, &["--ident-reply", "{name}.{process}"]);
    let pod = node.pod("system", "proxy").host_network().start().traffic("envoy");
    let unit = node.in_cgroup("system.slice/backup.service").traffic("rsync");
    let process = node.traffic("curl");

    assert_eq!(ident(&lab, connect(&lab, &pod)), user("proxy.envoy"));
    assert_eq!(ident(&lab, connect(&lab, &unit)), user("backup.service.rsync"));
    let reply = ident(&lab, connect(&lab, &process));
    assert_eq!(reply.strip_prefix("USERID:OTHER:").map(str::len), Some(10), "{reply}");
}

#[test]
fn connections_older_than_the_agent_or_in_another_zone_are_named() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server) = (lab.node().with_containerd().start(), greeter(&lab));
    let client = node.pod("shop", "cart").start().traffic("client");
    let older = connect(&lab, &client);
    let _agent = naming_agent(&node);
    assert_eq!(ident(&lab, older), user("cart"));

    node.nft("table inet zones { chain in { type filter hook prerouting priority raw; ct zone set 7; }; }");
    let zoned = connect(&lab, &client);
    assert!(node.run("conntrack", &["-L", "-p", "tcp", "--dport", "80"]).contains("zone=7"));
    assert_eq!(ident(&lab, zoned), user("cart"));
}

#[test]
fn a_reused_address_confuses_neither_pod_with_the_other() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server) = (lab.node().with_containerd().pod_addresses(1).start(), greeter(&lab));
    let _agent = naming_agent(&node);
    // The node sees the first client's socket, and only the second one's packets.
    let clients = |pod: &podwire_lab::Pod| [pod.traffic("socket"), pod.outside_cgroup().traffic("packets")];
    let first = node.pod("shop", "first").start();
    let old_clients = clients(&first);
    let old = old_clients.each_ref().map(|client| connect(&lab, client));
    assert_eq!(old.map(|seen| ident(&lab, seen)), [user("first"), user("first")]);
    // No FIN gets out, so both entries stay established.
    first.crash();

    let second = node.pod("bank", "second").start();
    assert_eq!(second.ipv4(), first.ipv4());
    for client in clients(&second) {
        assert_eq!(ident(&lab, connect(&lab, &client)), user("second"));
    }
    for reply in old.map(|seen| ident(&lab, seen)) {
        assert!(reply == NO_USER || reply == user("first"), "{reply}");
    }
}

#[test]
fn a_pod_whose_addresses_came_late_is_found_by_each_of_them() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server) = (lab.node().with_containerd().start(), greeter(&lab));
    let _agent = naming_agent(&node);
    let early = node.pod("shop", "early").start().outside_cgroup().traffic("client");

    // The plugin that hands out addresses waits for this lock.
    let lock = File::open(node.path("/var/lib/cni/networks/lab/lock")).unwrap();
    lock.lock().unwrap();
    let late = std::thread::scope(|scope| {
        let starting = scope.spawn(|| node.pod("shop", "late").start());
        let inode = format!(":{} ", lock.metadata().unwrap().ino());
        let waits = |line: &str| line.contains("->") && line.contains(&inode);
        wait_until("the plugin to wait", || fs::read_to_string("/proc/locks").unwrap().lines().any(waits));
        // To answer this, the agent has to list the pods.
        assert_eq!(ident(&lab, connect(&lab, &early)), user("early"));
        drop(lock);
        starting.join().unwrap()
    });

    let client = late.outside_cgroup().traffic("client");
    for to in [lab.outside().v6(80), lab.outside().v4(80)] {
        assert_eq!(ident(&lab, client.connect(to).greeting().peer), user("late"));
    }
}

#[test]
fn a_runtime_that_hangs_or_is_down_gives_an_error_until_it_is_back() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server) = (lab.node().with_containerd().start(), greeter(&lab));
    let pod = node.pod("shop", "cart").start();
    let unit = node.in_cgroup("system.slice/backup.service").traffic("rsync");
    node.runtime().freeze();
    let _agent = agent(&node, &["--ident-reply", "{name}", "--cri", "/run/containerd/containerd.sock"]);
    let client = pod.traffic("client");
    let seen = connect(&lab, &client);

    assert_eq!(ident(&lab, seen), "ERROR:UNKNOWN-ERROR");
    assert_eq!(ident(&lab, connect(&lab, &unit)), user("backup.service"));
    node.runtime().stop();
    assert_eq!(ident(&lab, seen), "ERROR:UNKNOWN-ERROR");
    node.runtime().restart();
    wait_until("the name", || ident(&lab, seen) == user("cart"));
}

#[test]
fn a_pod_gets_no_stand_in_name_while_no_runtime_is_found() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server) = (lab.node().with_containerd().start(), greeter(&lab));
    let pod = node.pod("shop", "cart").start();
    node.runtime().stop();
    let (_agent, client) = (naming_agent(&node), pod.traffic("client"));
    let seen = connect(&lab, &client);
    assert_eq!(ident(&lab, seen), "ERROR:UNKNOWN-ERROR");

    node.runtime().restart();
    wait_until("a new connection's name", || ident(&lab, connect(&lab, &client)) == user("cart"));
}
