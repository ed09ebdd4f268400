//! The imitations of the AWS VPC CNI and of an ambient mesh do what they say, with no agent.
#![allow(clippy::unwrap_used, reason = "test helpers fail by panicking")]

use std::net::SocketAddr;

use podwire_lab::{AmbientMesh, Eni, Host, Lab, Listen, Serve, Vpc};

podwire_lab::helpers!();

#[test]
fn a_vpcs_pods_are_masqueraded_only_beyond_it_and_keep_to_their_interface() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let vpc = Vpc::start(&lab);
    let node = vpc.node();
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::V4(80), Serve::greet("outside"));
    node.nft("table ip seen { set sources { typeof ip saddr; flags dynamic; }
              chain out { type filter hook postrouting priority 200; oifname eth1 add @sources { ip saddr }; }; }");

    for (name, eni) in [("first", Eni::Primary), ("second", Eni::Secondary)] {
        let pod = vpc.start_pod(node.pod("shop", name), eni);
        assert_eq!(pod.ipv4().octets()[..3], node.ipv4().octets()[..3]);
        let client = pod.traffic("client");
        let near = client.connect(lab.outside().v4(80));
        assert_eq!(near.greeting().peer, near.local());
        let far = client.visit((Vpc::INTERNET, 80).into(), 2, 20000..20002);
        assert!(far.iter().all(|visit| visit.greeting.peer.ip() == node.ipv4()), "{far:?}");
        assert!(far.iter().any(|visit| visit.greeting.peer.port() != visit.local.port()), "{far:?}");

        let by_eth1 = node.nft("list set ip seen sources");
        assert_eq!(by_eth1.contains(&pod.ipv4().to_string()), eni == Eni::Secondary, "{by_eth1}");
        assert!(!by_eth1.contains(&node.ipv4().to_string()), "{by_eth1}");
    }
}

#[test]
fn a_meshs_proxy_stays_at_home_while_its_sockets_are_in_the_pods() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let [home, cart, web] = ["home", "cart", "web"].map(|name| node.guest(name).start());
    let mut mesh = AmbientMesh::start(&home);
    let servers = [&*web, lab.outside()].map(|host| {
        let server = host.traffic("server");
        server.serve_tcp(Listen::Dual(80), Serve::greet(host.name()));
        server
    });
    mesh.enrol(&cart);
    mesh.enrol(&web);

    let client = cart.traffic("client");
    let sockets_of_proxy = |host: &Host| {
        let sockets = host.run("ss", &["-Htnp"]);
        sockets.lines().filter(|socket| socket.contains(&format!("pid={},", mesh.pid()))).count()
    };
    let mut open = Vec::new();
    for (to, seen_as) in [
        (web.v4(80), cart.v4(0)),
        (web.v6(80), cart.v6(0)),
        (lab.outside().v4(80), node.v4(0)),
        (lab.outside().v6(80), node.v6(0)),
    ] {
        let connection = client.connect(to);
        assert_eq!(connection.greeting().peer.ip(), seen_as.ip());
        connection.round_trips(2, 1000);
        open.push(connection);
    }
    assert_eq!([&cart, &web, &home].map(|host| sockets_of_proxy(host)), [8, 4, 0]);
    let netns = |path: std::path::PathBuf| std::fs::read_link(path).unwrap();
    assert_eq!(netns(format!("/proc/{}/ns/net", mesh.pid()).into()), netns(home.netns()));

    let service: SocketAddr = "10.96.0.80:443".parse().unwrap();
    mesh.add_service(service, &[web.v4(80)]);
    assert_eq!(client.visit(service, 1, 0..0)[0].greeting.tag, "web");
    assert_eq!(servers[0].served().accepted, 3);
}
