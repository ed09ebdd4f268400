//! Each way in which a connection can look from outside.

use std::net::SocketAddr;

use podwire_lab::{Lab, Listen, Proto, Serve, patience, wait_until};
use podwire_whois::ErrorKind::{NoConnection, NoPod};
use podwire_whois::Protocol;

use crate::{Asker, connect, greeter};

#[test]
fn two_pods_with_one_source_port_are_told_apart_in_both_families() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server) = (lab.node().with_containerd().start(), greeter(&lab));
    let askers = Asker::both(&node);
    let pods = ["cart", "till"].map(|name| (name, node.pod("shop", name).start()));

    for to in [lab.outside().v4(80), lab.outside().v6(80)] {
        let connections = pods.each_ref().map(|(_, pod)| pod.traffic("client").connect_from(40_000, to));
        let seen = connections.each_ref().map(|connection| connection.greeting().peer);
        assert_ne!(seen[1].port(), 40_000);
        for (index, (name, pod)) in pods.iter().enumerate() {
            for asker in &askers {
                let found = asker.tcp((seen[index], to)).unwrap();
                assert_eq!((&*found.namespace, &*found.name, &*found.uid), ("shop", *name, pod.uid()));
                assert_eq!(found.address, connections[index].local());
            }
        }
    }
}

#[test]
fn udp_mapped_ports_and_routed_addresses_resolve() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server, to) = (lab.node().with_containerd().start(), greeter(&lab), lab.outside().v4(80));
    let pod = node.pod("shop", "web").port(8080, 80, Proto::Tcp).start();
    let (inside, visitor) = (pod.traffic("web"), lab.outside().traffic("visitor"));
    inside.serve_tcp(Listen::Dual(80), Serve::greet("web"));
    lab.outside().ip(&format!("route add {} via {}", pod.ipv4(), node.ipv4()));
    let udp = inside.udp(Listen::V4(0));
    let seen = udp.ask(to).peer;

    for asker in Asker::both(&node) {
        assert_eq!(asker.ask(Protocol::Udp, (seen, to), patience()).unwrap().address, pod.v4(udp.port()));
        assert_eq!(asker.tcp((seen, to)), Err(NoConnection));
        for (dialled, inner) in
            [(node.v4(8080), pod.v4(80)), (node.v6(8080), pod.v6(80)), (pod.v4(80), pod.v4(80))]
        {
            assert_eq!(asker.tcp((dialled, visitor.connect(dialled).local())).unwrap().address, inner);
        }
    }
}

#[test]
fn only_a_pods_live_connection_as_the_far_side_saw_it_resolves() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server, to) = (lab.node().with_containerd().start(), greeter(&lab), lab.outside().v4(80));
    let askers = Asker::both(&node);
    let connection = node.pod("shop", "cart").start().traffic("client").connect(to);
    let seen = connection.greeting().peer;
    let on_the_node =
        [node.traffic("ssh"), node.pod("system", "proxy").host_network().start().traffic("proxy")];
    let mapped = |end: SocketAddr| format!("[::ffff:{}]:{}", end.ip(), end.port()).parse().unwrap();

    for asker in &askers {
        assert_eq!(asker.name((mapped(seen), mapped(to))).as_deref(), Ok("cart"));
        assert_eq!(asker.name((seen, "192.0.2.2:80".parse().unwrap())), Err(NoConnection));
        assert_eq!(asker.name((seen, lab.outside().v6(80))), Err(NoConnection));
        assert_eq!(asker.name((to, seen)), Err(NoConnection));
        for client in &on_the_node {
            assert_eq!(asker.name(connect(client, to)), Err(NoPod));
        }
    }
    connection.finish();
    let lingers =
        || node.run("conntrack", &["-L", "-p", "tcp", "--reply-port-dst", &seen.port().to_string()]);
    wait_until("the last ACK", || lingers().contains("TIME_WAIT"));
    for asker in &askers {
        assert_eq!(asker.name((seen, to)), Err(NoConnection));
    }
}

#[test]
fn a_connection_in_another_zone_resolves() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server) = (lab.node().with_containerd().start(), greeter(&lab));
    let askers = Asker::both(&node);
    let client = node.pod("shop", "cart").start().traffic("client");
    node.nft("table inet zones { chain in { type filter hook prerouting priority raw; ct zone set 7; }; }");
    let ends = connect(&client, lab.outside().v4(80));
    assert!(node.run("conntrack", &["-L", "-p", "tcp"]).contains("zone=7"));
    for asker in askers {
        assert_eq!(asker.name(ends).as_deref(), Ok("cart"));
    }
}

#[test]
fn data_that_awaits_its_ack_does_not_hide_the_pod() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server, to) = (lab.node().with_containerd().start(), greeter(&lab), lab.outside().v4(80));
    let connection = node.pod("shop", "cart").start().traffic("client").connect(to);
    let (seen, asker) = (connection.greeting().peer, Asker::over_netlink(&node));
    lab.outside()
        .nft("table inet loss { chain in { type filter hook input priority 0; tcp dport 80 drop; }; }");
    connection.send(100);
    // Retransmissions renew the entry, though only for 300 s.
    wait_until("a retransmission", || asker.name((seen, to)).as_deref() == Ok("cart"));
}
