//! Queries as clients send them, well or badly.

use podwire_lab::Lab;

use crate::asker::{Asker, ident};
use crate::support::Agent;
use crate::{NO_USER, agent, connect, greeter, naming_agent, user};

#[test]
fn one_connection_takes_many_queries_in_any_spelling() {
    let Some(lab) = Lab::start() else { return };
    let (node, _server) = (lab.node().start(), greeter(&lab));
    let _agent = naming_agent(&node);
    let client = node.in_cgroup("system.slice/irc.service").traffic("client");
    let port = connect(&lab, &client).port();
    let named = format!("{port},80:USERID:UNIX:irc.service\r\n");

    let mut asker = Asker::connect(lab.outside(), node.ipv4());
    for (query, reply) in [
        ("0,80\r\n", "0,80:ERROR:INVALID-PORT\r\n"),
        ("80,65536\r\n", "80,65536:ERROR:INVALID-PORT\r\n"),
        ("-1,80\r\n", "0,80:ERROR:INVALID-PORT\r\n"),
        ("1.5,80\r\n", "0,80:ERROR:INVALID-PORT\r\n"),
        (&format!("{port} , 80\r\n"), &named),
        (&format!("\t{port},80 \n"), &named),
    ] {
        assert_eq!(asker.send(query).read(), reply, "{query:?}");
    }
    for piece in format!("{port},80\r\n").chars() {
        asker.send(&piece.to_string());
    }
    assert_eq!(asker.read(), named);

    for junk in ["GET / HTTP/1.1\r\n", "root,80\r\n", "\r\n", &" ".repeat(1000)] {
        assert_eq!(Asker::connect(lab.outside(), node.ipv4()).send(junk).read(), "", "{junk:?}");
    }
}

#[test]
fn silent_clients_delay_nobody_and_are_closed() {
    let Some(lab) = Lab::start() else { return };
    let (node, other, _server) = (lab.node().start(), lab.node().start(), greeter(&lab));
    let client = node.in_cgroup("system.slice/irc.service").traffic("client");
    let limits = ["--ident-max-connections", "8", "--ident-max-per-source", "6", "--ident-timeout", "1h"];
    let running = agent(&node, &[&["--ident-reply", "{name}"], &limits[..]].concat());

    let hosts = [&other, lab.outside()].map(|host| [host; 10]).concat();
    let mut silent: Vec<_> = hosts.iter().map(|host| Asker::connect(host, node.ipv4())).collect();
    assert_eq!(ident(&lab, connect(&lab, &client)), user("irc.service"));
    assert_eq!(silent[0].read(), "");
    let detail = running.source("ident")["detail"].to_string();
    assert!(detail.contains("1 named") && detail.contains("13 idle closed"), "{detail}");
    running.stop();

    let _agent = agent(&node, &["--ident-timeout", "1s"]);
    assert_eq!(Asker::connect(lab.outside(), node.ipv4()).send("1,").read(), "");
}

#[test]
fn the_two_families_can_be_listed_apart() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let _agent = agent(&node, &["--ident-listen", "0.0.0.0:113"]);
    assert_eq!(Asker::connect(lab.outside(), node.ipv4()).ask(9, 80), NO_USER);
    assert_eq!(Asker::connect(lab.outside(), node.ipv6()).ask(9, 80), NO_USER);
}

#[test]
fn no_port_is_open_unless_asked_for() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let _agent = Agent::start(&node, &[]);
    assert_eq!(node.run("ss", &["-Hltn"]), "");
}
