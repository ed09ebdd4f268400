//! The wrong caller is turned away, and a workload's names stay text.

use podwire_lab::{Lab, Listen, Output, has_programs};

use crate::support::{Agent, PODWIRE};

#[track_caller]
fn assert_refused(output: &Output, words: &[&str]) {
    assert_eq!((output.status.code(), output.stderr.lines().count()), (Some(2), 1), "{output:?}");
    assert!(words.iter().all(|word| output.stderr.contains(word)), "{output:?}");
}

#[test]
fn a_second_agent_on_the_same_folder_or_socket_is_refused() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let agent = Agent::start(&node, &[]);

    let pid = agent.process.pid().to_string();
    assert_refused(&agent.output(&["agent"]), &["/var/lib/podwire", &pid]);
    assert_refused(&agent.output(&["agent", "--socket", "/run/other.sock"]), &["/var/lib/podwire", &pid]);
    assert_refused(&agent.output(&["agent", "--data-dir", "/run/other"]), &["/run/podwire/agent.sock"]);
    assert!(agent.output(&["status"]).status.success());
}

#[test]
fn a_bad_path_stops_the_agent_with_one_line() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    for (flag, path) in [
        ("--cgroup", "/run"),
        ("--conntrack-file", "/run/absent"),
        ("--conntrack-file", "/etc/passwd"),
        ("--data-dir", "/dev/null/x"),
    ] {
        assert_refused(&node.output(PODWIRE, &["agent", flag, path]), &[path]);
    }
}

#[test]
fn other_users_can_neither_ask_nor_read_nor_run_the_agent() {
    let Some(lab) = Lab::start().filter(|_| has_programs(&["setpriv"])) else { return };
    let node = lab.node().start();
    // The build folder may be closed to other users.
    node.sh(&format!("install -m 755 '{PODWIRE}' /run/podwire-copy"));
    let as_nobody = |args: &[&str]| {
        node.output("setpriv", &[&["--reuid=65534", "--regid=65534", "--clear-groups"], args].concat())
    };
    assert_refused(&as_nobody(&["/run/podwire-copy", "agent"]), &["as root"]);
    assert_refused(&node.output(PODWIRE, &["status"]), &["podwire agent"]);

    let _agent = Agent::start(&node, &[]);
    assert_refused(&as_nobody(&["/run/podwire-copy", "flows"]), &["sudo"]);
    assert!(!as_nobody(&["ls", "/var/lib/podwire"]).status.success());
}

#[test]
fn a_process_cannot_move_the_cursor_or_become_a_formula() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let agent = Agent::start(&node, &[]);
    let names = ["\u{1b}[2J\u{9b}H\rx", "=1+cmd|'x'!A0"];
    let sockets = names.map(|name| node.traffic(name).udp(Listen::V4(0)));
    sockets.iter().for_each(|socket| socket.send(lab.outside().v4(9), 1));

    let flows = agent.flows_when(&[], |flows| flows.len() == 2);
    assert_eq!([&flows[0]["owner"]["process"], &flows[1]["owner"]["process"]], names);
    for args in [
        &["flows"][..],
        &["flows", "-o", "csv"],
        &["flows", "-o", "json"],
        &["flows", "--group-by", "process"],
        &["whois", "192.0.2.11"],
    ] {
        let printed = agent.output(args).stdout;
        assert!(printed.contains("[2J") && !printed.contains(['\u{1b}', '\u{9b}']), "{printed:?}");
    }
    let csv = agent.output(&["flows", "-o", "csv"]).stdout;
    assert!(csv.contains("'=1+cmd") && !csv.contains(",=1+cmd"), "{csv}");
}
