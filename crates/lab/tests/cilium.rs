//! The imitation of Cilium does what it says, with no agent. The truth is the servers' greetings.
#![allow(clippy::unwrap_used, reason = "test helpers fail by panicking")]

use std::net::SocketAddr;

use podwire_lab::{Attach, Host, Lab, Listen, Proto, Serve, SnatMaps, Traffic, has_programs};

podwire_lab::helpers!();

type AddressOf = fn(&Host, u16) -> SocketAddr;

/// `Host::v4` and `Host::v6`, each with a Service's address.
const FAMILIES: [(AddressOf, &str); 2] = [(Host::v4, "10.96.0.80:80"), (Host::v6, "[fd00:96::80]:80")];

fn greeter(host: &Host, port: u16) -> Traffic {
    let server = host.traffic("server");
    server.serve_tcp(Listen::Dual(port), Serve::greet(host.name()));
    server.serve_udp(Listen::Dual(port), Serve::greet(host.name()));
    server
}

/// What the server saw of a connection that is left open.
fn seen(client: &Traffic, proto: Proto, port: u16, to: SocketAddr) -> SocketAddr {
    match proto {
        Proto::Tcp => client.connect_from(port, to).greeting().peer,
        Proto::Udp => client.udp(Listen::Dual(port)).ask(to).peer,
    }
}

fn conntrack(node: &Host) -> String {
    node.sh("conntrack -L -f ipv4; conntrack -L -f ipv6")
}

/// Checks that the client reaches `backend` over TCP and UDP, and is shown only `service`.
#[track_caller]
fn reaches(client: &Traffic, service: SocketAddr, backend: &Host) -> SocketAddr {
    let connection = client.connect(service);
    let greeting = connection.greeting();
    assert_eq!((greeting.tag.as_str(), connection.peer()), (backend.name(), service));
    connection.round_trips(2, 50_000);
    for is_connected in [false, true] {
        let socket = client.udp(if service.is_ipv4() { Listen::V4(0) } else { Listen::V6(0) });
        if is_connected {
            socket.connect(service);
        }
        assert_eq!(socket.ask(service).tag, backend.name());
        socket.send(service, 1);
        assert_eq!(socket.receive().1, service);
    }
    greeting.peer
}

#[test]
fn masquerade_keeps_a_free_port_and_its_maps_say_what_the_server_saw() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let (first, second) = (node.guest("first").start(), node.guest("second").start());
    let mut cilium = node.cilium().masquerade().start();
    let _server = greeter(lab.outside(), 80);
    // Checksums are only made and checked where the link does not promise to.
    node.sh("ethtool -K eth0 tx off rx off");
    lab.outside().sh("ethtool -K n1 tx off rx off");

    let clients = [&first, &second].map(|guest| guest.traffic("client"));
    for (at, _) in FAMILIES {
        for proto in [Proto::Tcp, Proto::Udp] {
            let to = at(lab.outside(), 80);
            let port = if to.is_ipv4() { 20004 } else { 20006 };
            let [kept, changed] = clients.each_ref().map(|client| seen(client, proto, port, to));
            assert_eq!((kept, changed.ip()), (at(&node, port), kept.ip()));
            assert_ne!(changed, kept);
            assert_eq!(cilium.mapping(proto, at(&first, port), to), Some(kept));
            assert_eq!(cilium.mapping(proto, at(&second, port), to), Some(changed));
        }
    }
    let entries = conntrack(&node);
    assert!(entries.contains("dst=10.101.2.2") && !entries.contains("192.0.2.11"), "{entries}");
    assert_eq!(node.sh("ls /sys/fs/bpf/tc/globals"), "cilium_snat_v4_external\ncilium_snat_v6_external\n");
    let own = node.traffic("own").connect(lab.outside().v4(80));
    assert_eq!(own.greeting().peer, own.local());
}

#[test]
fn the_maps_can_lie_and_forget() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let guest = node.guest("client").start();
    let mut cilium = node.cilium().masquerade().notrack().random_ports().maps(SnatMaps::OtherSizes).start();
    let (_server, client, to) = (greeter(lab.outside(), 80), guest.traffic("client"), lab.outside().v4(80));

    let socket = client.udp(Listen::V4(20000));
    let before = socket.ask(to).peer;
    assert_ne!(before.port(), 20000);
    assert_eq!(cilium.mapping(Proto::Udp, guest.v4(20000), to), Some(before));
    cilium.forget(Proto::Udp, guest.v4(20000), to);
    assert_eq!(cilium.mapping(Proto::Udp, guest.v4(20000), to), None);

    cilium.lie(true);
    let after = socket.ask(to).peer;
    assert_ne!(cilium.mapping(Proto::Udp, guest.v4(20000), to).unwrap(), after);
    assert_eq!(conntrack(&node), "");
}

#[test]
fn pods_are_masqueraded_in_tc_alone_and_hidden_maps_leave_no_trace() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let _cilium = node.cilium().masquerade().maps(SnatMaps::Hidden).start();
    let (_server, client) = (greeter(lab.outside(), 80), node.pod("shop", "cart").start().traffic("client"));
    for (at, _) in FAMILIES {
        assert_eq!(seen(&client, Proto::Tcp, 0, at(lab.outside(), 80)).ip(), at(&node, 0).ip());
    }
    let entries = conntrack(&node);
    assert!(!entries.contains("192.0.2.11") && !entries.contains("2001:db8::11"), "{entries}");
    assert_eq!(node.sh("ls /sys/fs/bpf"), "");
}

#[test]
fn services_at_connect_never_reach_the_wire_and_a_link_stops_the_clearing() {
    let Some(lab) = Lab::start().filter(|_| has_programs(&["bpftool"])) else { return };
    let node = lab.node().start();
    let (guest, web) = (node.guest("client").start(), node.guest("web").start());
    let (_server, client) = (greeter(&web, 8080), guest.traffic("client"));
    node.clear_socket_hooks().unwrap();

    for attach in [Attach::Links, Attach::Exclusively] {
        let mut balancer = node.balance_sockets(attach).unwrap();
        for (at, service) in FAMILIES {
            balancer.add_service(service.parse().unwrap(), &[at(&web, 8080)]);
            reaches(&client, service.parse().unwrap(), &web);
        }
        assert_eq!(node.balance_sockets(Attach::Links).is_ok(), attach == Attach::Links);
        assert_eq!(node.clear_socket_hooks().is_ok(), attach == Attach::Exclusively);
    }
    assert!(!conntrack(&node).contains("dport=80 "));
}

#[test]
fn services_and_node_ports_in_tc_show_conntrack_only_the_backend() {
    let Some(lab) = Lab::start() else { return };
    let (node, beyond) = (lab.node().start(), lab.node().start());
    let (guest, web) = (node.guest("client").start(), node.guest("web").start());
    let _servers = [greeter(&web, 8080), greeter(&beyond, 8080)];
    let (client, visitor) = (guest.traffic("client"), lab.outside().traffic("visitor"));
    let mut cilium = node.cilium().masquerade().start();
    cilium.balance_packets(&guest);

    for (at, service) in FAMILIES {
        let service = service.parse().unwrap();
        cilium.add_service(service, &[at(&web, 8080)]);
        cilium.add_service(at(&node, 30080), &[at(&web, 8080)]);
        cilium.add_service(at(&node, 30081), &[at(&beyond, 8080)]);
        assert_eq!(reaches(&client, service, &web).ip(), at(&guest, 0).ip());
        assert_eq!(reaches(&visitor, at(&node, 30080), &web).ip(), at(lab.outside(), 0).ip());
        assert_eq!(reaches(&visitor, at(&node, 30081), &beyond).ip(), at(&node, 0).ip());
    }
    let entries = conntrack(&node);
    assert!(
        entries.lines().all(|entry| entry.contains("dport=8080 ") || entry.contains("icmp")),
        "{entries}"
    );
    assert!(entries.contains("dport=8080 ") && !entries.contains("192.0.2.12"), "{entries}");
}
