//! Real traffic to and from attached workloads.

use std::net::{Ipv4Addr, Ipv6Addr};

use podwire_lab::{Listen, Outcome, Serve};
use serde_json::json;

use crate::rig::{Driver, Rig, assert_says, outcome, who_answers, with_both_drivers};
use crate::support::assert_has;

with_both_drivers!(
    both_addresses_are_usable_on_return,
    a_host_port_answers_the_workload_its_neighbour_and_loopback,
    a_port_can_be_bound_to_one_host_address,
    a_steady_udp_sender_reaches_the_replacement,
    a_live_holder_keeps_its_port_and_a_dead_one_does_not,
    another_runtimes_port_is_respected_while_its_container_lives,
    twenty_at_once_on_a_fresh_node_make_no_duplicate_rule,
    several_networks_give_numbered_interfaces,
);

fn both_addresses_are_usable_on_return(rig: &Rig) {
    let outside = rig.outside().traffic("server");
    outside.serve_tcp(Listen::Dual(443), Serve::greet("outside"));
    let attachment = rig.attach("web -p 8080:80");
    let tentative =
        rig.node.sh("ip address show br1 tentative; ip -n web address show scope global tentative");
    assert_eq!(tentative, "");
    let expected = json!({
        "id": "web", "network": "apps", "netns": "/run/netns/web", "interface": "eth0",
        "addresses": ["10.77.1.2/24", "fd77:1::2/64"], "dns": {"servers": [], "searches": [], "options": []},
        "ports": [{"host": 8080, "to": 80, "proto": "tcp"}, {"host": 8080, "to": 80, "proto": "udp"}],
    });
    assert_has(&attachment, expected);
    assert_eq!(rig.net("list"), [attachment]);

    let web = rig.serve("web");
    // Nothing resends a datagram, so each of these shows that the first packet arrives.
    let client = rig.outside().traffic("client");
    for (listen, address) in [(Listen::V4(0), rig.node.v4(8080)), (Listen::V6(0), rig.node.v6(8080))] {
        assert_eq!(client.udp(listen).ask(address).tag, "web");
        let connection = client.connect(address);
        assert_eq!(connection.greeting().peer, connection.local());
    }
    assert_eq!(web.server.connect(rig.outside().v4(443)).greeting().peer.ip(), rig.node.ipv4());
    assert_eq!(web.server.connect(rig.outside().v6(443)).greeting().peer.ip(), rig.node.ipv6());

    rig.net("detach web");
    assert_eq!(outcome(rig.outside(), rig.node.v4(8080)), Outcome::Refused);
    rig.net("detach web");
}

fn a_host_port_answers_the_workload_its_neighbour_and_loopback(rig: &Rig) {
    rig.attach("web -p 8080:80/tcp");
    rig.attach("db");
    let (web, db) = (rig.serve("web"), rig.serve("db"));
    for filters_bridges in ["1", "0"] {
        rig.node.sysctl("net.bridge.bridge-nf-call-iptables", filters_bridges);
        rig.node.sysctl("net.bridge.bridge-nf-call-ip6tables", filters_bridges);
        for client in [&*web.host, &*db.host, &*rig.node] {
            assert_eq!(
                [rig.node.v4(8080), rig.node.v6(8080)].map(|port| who_answers(client, port)),
                ["web"; 2]
            );
        }
        assert_eq!(db.server.connect(web.host.v4(80)).greeting().peer.ip(), db.host.ipv4());
    }
    assert_eq!(who_answers(&rig.node, (Ipv4Addr::LOCALHOST, 8080).into()), "web");
    assert_eq!(outcome(&rig.node, (Ipv6Addr::LOCALHOST, 8080).into()), Outcome::Refused);
}

fn a_port_can_be_bound_to_one_host_address(rig: &Rig) {
    rig.ipv4_only("10.77.1.0/24");
    rig.node.ip("address add 192.0.2.77/24 dev eth0");
    rig.attach("one -p 192.0.2.11:8080:80/tcp -p 127.0.0.1:8081:80/tcp");
    rig.attach("two -p 192.0.2.77:8080:80/tcp");
    rig.attach("any -p 198.51.100.1:80/tcp --ignore-host-ip");
    let _servers = ["one", "two", "any"].map(|id| rig.serve(id));
    let answers = ["192.0.2.11:8080", "192.0.2.77:8080", "192.0.2.77:80"]
        .map(|to| who_answers(rig.outside(), to.parse().unwrap()));
    assert_eq!(answers, ["one", "two", "any"]);
    assert_eq!(who_answers(&rig.node, (Ipv4Addr::LOCALHOST, 8081).into()), "one");
    assert_eq!(outcome(rig.outside(), rig.node.v4(8081)), Outcome::Refused);
    assert_says(&rig.refusal("attach all --network apps -p 8080"), &["8080/tcp is mapped to one"]);
    assert_says(
        &rig.refusal("attach six --network apps -p [2001:db8::11]:90"),
        &["no address that [2001:db8::11]:90"],
    );
}

fn a_steady_udp_sender_reaches_the_replacement(rig: &Rig) {
    let sender = rig.outside().traffic("sender");
    let sockets = [
        (sender.udp(Listen::V4(4000)), rig.node.v4(5353)),
        (sender.udp(Listen::V6(4000)), rig.node.v6(5353)),
    ];
    // The second keeps the node's rules in use, as on any real node.
    rig.attach("other -p 9:9/udp");
    for id in ["old", "new"] {
        sockets.iter().for_each(|(socket, to)| socket.send(*to, 1));
        rig.attach(&format!("{id} -p 5353:80/udp"));
        let _server = rig.serve(id);
        assert_eq!(sockets.each_ref().map(|(socket, to)| socket.ask(*to).tag), [id; 2]);
        rig.net(&format!("detach {id}"));
        assert_eq!(rig.node.sh("conntrack -L -p udp --dport 5353 2>/dev/null"), "");
    }
}

fn a_live_holder_keeps_its_port_and_a_dead_one_does_not(rig: &Rig) {
    rig.ipv4_only("10.77.1.0/24");
    rig.attach("old -p 8080:80");
    let before = rig.snapshot();
    assert_says(&rig.refusal("attach new --network apps -p 8080:81/udp"), &["8080/udp is mapped to old"]);
    let listener = rig.node.traffic("sshd");
    listener.serve_tcp(Listen::V4(22), Serve::Echo);
    assert_says(
        &rig.refusal("attach new --network apps -p 22"),
        &["22/tcp has a program of the node listening"],
    );
    rig.assert_as_before(&before, "after the refusals");

    rig.node.ip("netns delete old");
    rig.attach("new -p 8080:80");
    let _new = rig.serve("new");
    assert_eq!(who_answers(rig.outside(), rig.node.v4(8080)), "new");
    assert_eq!(rig.net("list").len(), 1);
}

fn another_runtimes_port_is_respected_while_its_container_lives(rig: &Rig) {
    rig.ipv4_only("10.77.1.0/24");
    rig.attach_as_another("theirs", 8080);
    assert_says(
        &rig.refusal("attach ours --network apps -p 8080:80"),
        &["8080/tcp is mapped to theirs", "another runtime"],
    );
    rig.node.ip("netns delete theirs");
    rig.attach("ours -p 8080:80");
    let _ours = rig.serve("ours");
    assert_eq!(who_answers(rig.outside(), rig.node.v4(8080)), "ours");
}

fn twenty_at_once_on_a_fresh_node_make_no_duplicate_rule(rig: &Rig) {
    rig.ipv4_only("10.77.1.0/24");
    let all = |command: &dyn Fn(u16) -> String| {
        let running: Vec<_> = (0..20).map(|nth| rig.spawn(&command(nth))).collect();
        for output in running.into_iter().map(|process| process.finish()) {
            assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        }
    };
    all(&|nth| format!("attach w{nth} --network apps -p {}:80/tcp", 8000 + nth));
    let mut addresses: Vec<_> = rig.net("list").iter().map(|each| each["addresses"][0].to_string()).collect();
    addresses.sort();
    addresses.dedup();
    assert_eq!(addresses.len(), 20);
    assert_eq!(rig.node.sh("iptables-save | grep -e ^-A | sort | uniq -d"), "");
    let _last = rig.serve("w19");
    assert_eq!(who_answers(rig.outside(), rig.node.v4(8019)), "w19");

    let rules = || rig.node.sh("nft -t -s list ruleset 2>/dev/null");
    let with_twenty = rules();
    all(&|nth| format!("detach w{nth}"));
    assert_eq!(
        rules() == with_twenty,
        rig.driver == Driver::BuiltIn,
        "only the built-in driver has no rule for a workload"
    );
    assert_eq!(rig.node.sh("nft list ruleset 2>/dev/null | grep -E '10.77.1.[1-9]' || true"), "");
}

fn several_networks_give_numbered_interfaces(rig: &Rig) {
    rig.define(&rig.network("data", 2));
    let attachments = rig.net("attach web --network apps --network data --interface-prefix net -p 8080:80");
    assert_has(&attachments[0], json!({"interface": "net0", "addresses": ["10.77.1.2/24", "fd77:1::2/64"]}));
    assert_has(
        &attachments[1],
        json!({"interface": "net1", "addresses": ["10.77.2.2/24", "fd77:2::2/64"], "ports": []}),
    );
    let _web = rig.serve("web");
    assert_eq!(
        ["10.77.1.2:80", "[fd77:2::2]:80"].map(|to| who_answers(&rig.node, to.parse().unwrap())),
        ["web"; 2]
    );
    rig.net("detach web");
    assert!(!rig.snapshot().contains("10.77.2.2"));
}

#[test]
fn a_workload_cannot_reach_the_nodes_loopback_through_route_localnet() {
    let Some(rig) = Rig::start(Driver::BuiltIn) else { return };
    rig.attach("web -p 8080:80");
    let private = rig.node.traffic("private");
    private.serve_tcp(Listen::At((Ipv4Addr::LOCALHOST, 2379).into()), Serve::Echo);
    let web = rig.serve("web");
    web.host.sysctl("net.ipv4.conf.eth0.route_localnet", "1");
    web.host.ip("address flush dev lo\nroute add 127.0.0.0/8 via 10.77.1.1");
    assert_eq!(outcome(&web.host, (Ipv4Addr::LOCALHOST, 2379).into()), Outcome::NoReply);
    rig.node.nft("flush chain inet podwire guard");
    assert_eq!(outcome(&web.host, (Ipv4Addr::LOCALHOST, 2379).into()), Outcome::Established);
}

#[test]
fn the_built_in_driver_starts_no_process() {
    let Some(rig) = Rig::start(Driver::BuiltIn).filter(|_| podwire_lab::has_programs(&["strace"])) else {
        return;
    };
    for command in ["attach web --network apps -p 8080:80", "check", "detach web"] {
        let mut traced = rig.node.command("strace");
        traced
            .args(["-f", "-qq", "-e", "trace=execve", crate::support::PODWIRE])
            .args(rig.arguments(command));
        let output = podwire_lab::Process::spawn(command, &mut traced).finish();
        assert!(output.status.success() && output.stderr.matches("execve(").count() == 1, "{output:?}");
    }
}
