//! Nodes without a runtime. These also run on other kernels.

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use podwire_lab::{CgroupView, Lab, Listen, Outcome, Proto, Serve, Signal, wait_until};

podwire_lab::helpers!(shout);

fn shout(args: &[String]) {
    for line in std::io::stdin().lines().map_while(Result::ok) {
        println!("{}{}", line.to_uppercase(), args[0]);
    }
}

#[test]
fn the_outside_sees_a_guest_as_its_node() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let guest = node.guest("web").start();
    let (outside, client) = (lab.outside(), guest.traffic("client"));
    let server = outside.traffic("server");
    server.serve_tcp(Listen::Dual(80), Serve::greet("tcp"));
    server.serve_udp(Listen::Dual(53), Serve::greet("udp"));

    let connection = client.connect_from(4000, outside.v4(80));
    assert_eq!((connection.local(), connection.greeting().peer), (guest.v4(4000), node.v4(4000)));
    assert_eq!(client.connect_from(4001, outside.v6(80)).greeting().peer, node.v6(4001));
    let udp = client.udp(Listen::Dual(4002));
    assert_eq!(udp.ask(outside.v4(53)).peer, node.v4(4002));
    assert_eq!(udp.ask(outside.v6(53)).peer, node.v6(4002));
}

#[test]
fn a_mapped_port_leads_to_a_forwarded_guest() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let guest = node.guest("vm").forwarded().port(8080, 80, Proto::Tcp).start();
    assert!(!guest.cgroup_dir().starts_with(node.cgroup_dir()));
    let server = guest.traffic("server");
    server.serve_tcp(Listen::Dual(80), Serve::greet("vm"));

    for address in [node.v4(8080), node.v6(8080)] {
        let mut stream = lab.outside().in_netns(|| TcpStream::connect(address)).unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        let mut greeting = String::new();
        stream.read_to_string(&mut greeting).unwrap();
        assert_eq!(greeting, format!("{} vm\n", stream.local_addr().unwrap()));
    }
}

#[test]
fn two_labs_use_the_same_addresses_side_by_side() {
    let (Some(first), Some(second)) = (Lab::start(), Lab::start()) else { return };
    let servers = [(&first, "first"), (&second, "second")].map(|(lab, tag)| {
        let server = lab.outside().traffic("server");
        server.serve_tcp(Listen::V4(80), Serve::greet(tag));
        server
    });
    let ask = |lab: &Lab| {
        let node = lab.node().start();
        node.traffic("client").connect(lab.outside().v4(80)).greeting().tag
    };
    assert_eq!(ask(&first), "first");
    drop(first);
    assert_eq!(ask(&second), "second");
    assert_eq!(servers[1].served().accepted, 1);
}

#[test]
fn a_node_sees_itself_alone() {
    let Some(lab) = Lab::start() else { return };
    let (node, other) = (lab.node().start(), lab.node().start());
    assert_eq!(
        node.sh("uname -n; ls /sys/class/net | grep -x eth0; grep ^0: /proc/self/cgroup"),
        "n1\neth0\n0::/\n"
    );
    for file in ["/run/lab-mark", "/var/lib/lab-mark", "/var/log/lab-mark"] {
        node.run("touch", &[file]);
        assert!(
            node.path(file).exists() && !other.path(file).exists() && !std::path::Path::new(file).exists()
        );
    }
    let writable = |file| node.output("test", &["-w", file]).status.success();
    assert!(writable("/proc/sys/net/ipv4/ip_forward") && !writable("/proc/sys/vm/swappiness"));

    let unit = node.in_cgroup("system.slice/backup.service");
    assert_eq!(unit.sh("grep ^0: /proc/self/cgroup"), "0::/system.slice/backup.service\n");
    assert!(node.path("/sys/fs/cgroup/system.slice/backup.service").is_dir());
    assert!(!other.path("/sys/fs/cgroup/system.slice").exists());
}

#[test]
fn each_view_mounts_cgroup2_in_its_own_place() {
    let Some(lab) = Lab::start() else { return };
    for (view, expected) in [
        (CgroupView::V2, "/sys/fs/cgroup\n"),
        (CgroupView::Hybrid, "/sys/fs/cgroup/unified\n"),
        (CgroupView::V1Only, ""),
    ] {
        let node = lab.node().cgroups(view).start();
        assert_eq!(node.sh("grep ' cgroup2 ' /proc/mounts | cut -d' ' -f2"), expected);
    }
}

#[test]
fn programs_keep_their_pid_and_helpers_take_a_name() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let mut shell = node.spawn("sh", &["-c", "trap 'exit 7' USR1; echo pid $$; sleep 600 & wait"]);
    shell.wait_for_output(&format!("pid {}\n", shell.pid()));
    shell.signal(Signal::USR1);
    assert_eq!(shell.wait().code(), Some(7));

    let mut helper = node.helper("=\x1b[2Jodd name", "shout", &["!"]);
    assert_eq!(helper.ask("hello"), "HELLO!");
    assert_eq!(
        std::fs::read_to_string(format!("/proc/{}/comm", helper.pid())).unwrap(),
        "=\x1b[2Jodd name\n"
    );
    helper.close();
}

#[test]
fn transfers_arrive_whole() {
    let Some(lab) = Lab::start() else { return };
    let (node, outside) = (lab.node().start(), lab.outside());
    let (client, server) = (node.traffic("client"), outside.traffic("server"));

    let download = client.connect(outside.v4(server.serve_tcp(Listen::V4(0), Serve::Send(300_000))));
    download.receive(100_000);
    assert_eq!(download.finish(), 200_000);

    let echo = client.connect(outside.v6(server.serve_tcp(Listen::V6(0), Serve::Echo)));
    echo.round_trips(10, 64);
    echo.reset();

    let udp = client.udp(Listen::V4(0));
    udp.send_segmented(outside.v4(server.serve_udp(Listen::V4(0), Serve::Sink)), 5000, 1000);
    wait_until("five datagrams", || server.served().datagrams == 5);

    let queued = client.connect(outside.v4(server.serve_tcp(Listen::V4(0), Serve::HeldSink))).fill();
    client.exit();
    assert_eq!(server.served().bytes, 640 + 5000);
    server.release();
    wait_until("every connection to close", || server.served().closed == 3);
    assert_eq!(server.served().bytes, 640 + 5000 + queued);
}

#[test]
fn short_connections_reuse_ports_and_reach_both_backends() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let guest = node.guest("client").start();
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::V4(81), Serve::greet("a"));
    server.serve_tcp(Listen::V4(82), Serve::greet("b"));
    node.nft(
        "table ip service {
            chain prerouting {
                type nat hook prerouting priority -100
                ip daddr 10.96.0.80 tcp dport 80 numgen inc mod 2 == 0 dnat to 192.0.2.1:81
                ip daddr 10.96.0.80 tcp dport 80 dnat to 192.0.2.1:82
            }
        }",
    );
    let visits = guest.traffic("client").visit("10.96.0.80:80".parse().unwrap(), 30, 5000..5003);
    let seen: Vec<_> = visits.iter().map(|visit| (visit.local.port(), visit.greeting.tag.as_str())).collect();
    assert_eq!(seen, (5000..5003).cycle().zip(["a", "b"].repeat(15)).collect::<Vec<_>>());
}

#[test]
fn scans_and_pings_reach_the_outside() {
    let Some(lab) = Lab::start() else { return };
    let (node, outside) = (lab.node().start(), lab.outside());
    let _listener = outside.in_netns(|| TcpListener::bind(outside.v4(1))).unwrap();
    outside.nft(
        "table inet test {
            counter pings { }
            chain input {
                type filter hook input priority 0
                tcp dport 3 drop
                icmp type echo-request counter name pings
                icmpv6 type echo-request counter name pings
            }
        }",
    );
    let client = node.traffic("scanner");
    client.ping(outside.ipv4(), 3, 56);
    client.ping(outside.ipv6(), 2, 56);
    assert!(outside.nft("list counter inet test pings").contains("packets 5 bytes 460"));

    let attempts = client.scan(outside.ipv4(), &[1, 2, 3], Duration::from_millis(500));
    let outcomes: Vec<_> = attempts.iter().map(|attempt| attempt.outcome).collect();
    assert_eq!(outcomes, [Outcome::Established, Outcome::Refused, Outcome::NoReply]);
    assert!(attempts.iter().all(|attempt| attempt.local.ip() == node.ipv4() && attempt.local.port() != 0));
}
