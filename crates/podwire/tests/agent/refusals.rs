//! An ICMP error is a refusal, as the client itself takes it.

use std::io::ErrorKind;
use std::net::{TcpStream, UdpSocket};

use podwire_lab::{Lab, has_programs, patience};
use serde_json::json;

use crate::support::{Agent, PODWIRE, assert_has, service_v4, service_v6};

/// As kube-proxy has it for a Service with no endpoints.
const REJECT: &str = "table inet deserted { chain pods { type filter hook forward priority 0; meta l4proto { tcp, udp } th dport 80 reject; }; }";

/// `PROTO ADDRESS`: says what came of it, and holds the socket until it is told to go.
pub(crate) fn knock(arguments: &[String]) {
    let address: std::net::SocketAddr = arguments[1].parse().unwrap();
    let udp = UdpSocket::bind("[::]:0").unwrap();
    let error = if arguments[0] == "tcp" {
        TcpStream::connect(address).unwrap_err()
    } else {
        udp.set_read_timeout(Some(patience())).unwrap();
        udp.connect(address).and_then(|()| udp.send(b"x")).and_then(|_| udp.recv(&mut [0])).unwrap_err()
    };
    println!("{:?}", error.kind());
    std::io::stdin().lines().count();
}

#[test]
fn a_service_with_no_endpoints_refuses() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    node.nft(REJECT);
    let (guest, agent) = (node.guest("client").start(), Agent::start(&node, &[]));

    for (proto, service) in ["tcp", "udp"].into_iter().flat_map(|it| [(it, service_v4()), (it, service_v6())])
    {
        let mut client = guest.helper("client", "knock", &[proto, &service.to_string()]);
        assert_eq!(client.hear(), format!("{:?}", ErrorKind::ConnectionRefused));
        let filters = ["--proto", proto, "--ip", &service.ip().to_string()];
        agent.flows_when(&filters, |flows| flows.len() == 1 && flows[0]["outcome"] == "refused");
    }
}

/// The kernel holds back ICMP errors that come in a crowd, so some of these clients repeat their SYN for a while.
#[test]
fn refusals_that_the_wire_check_misses_show_by_their_effect() {
    let Some(lab) = Lab::start().filter(|_| has_programs(&["setpriv"])) else { return };
    let node = lab.node().start();
    node.nft(REJECT);
    let guest = node.guest("client").start();
    let agent =
        Agent::started(&node, node.spawn("setpriv", &["--bounding-set", "-net_raw", PODWIRE, "agent"]));

    let knock = |_| guest.helper("client", "knock", &["tcp", &service_v4().to_string()]);
    for mut client in Vec::from_iter((0..6).map(knock)) {
        assert_eq!(client.hear(), format!("{:?}", ErrorKind::ConnectionRefused));
    }
    agent.ended(&["--port", "80"], 6).iter().for_each(|flow| assert_has(flow, json!({"outcome": "refused"})));
}

#[test]
fn a_host_that_cannot_be_reached_has_not_refused() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    node.ip("route add unreachable 198.51.100.0/24");
    let (guest, agent) = (node.guest("client").start(), Agent::start(&node, &[]));

    let mut client = guest.helper("client", "knock", &["tcp", "198.51.100.1:80"]);
    assert_eq!(client.hear(), format!("{:?}", ErrorKind::HostUnreachable));
    assert_has(&agent.ended(&["--port", "80"], 1)[0], json!({"outcome": "no-reply"}));
}
