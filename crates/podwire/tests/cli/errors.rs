//! Every mistake gets one line, and exit status 2.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::agent::{Agent, PODWIRE, Ran, run, three_records};

#[track_caller]
fn assert_one_line(ran: &Ran, words: &str) {
    assert!(ran.code == 2 && ran.out.is_empty() && ran.err.lines().count() == 1, "{ran:?}");
    assert!(ran.err.starts_with("podwire: ") && ran.err.contains(words), "{words}: {ran:?}");
}

#[test]
fn a_mistake_is_named_with_the_right_form() {
    let agent = Agent::with(vec![]);
    for (line, words) in [
        ("", "name a command: agent, status, whois, flows, health, top, ui, net, cost, policy"),
        (
            "net",
            "name a command: attach, detach, check, list, gc, reload, leaks, run or status; see `podwire net --help`",
        ),
        ("flow", "did you mean flows?"),
        ("flows --namspace shop", "\"--namspace\"; did you mean --namespace?"),
        ("flows shop", "unexpected argument \"shop\"; see `podwire flows --help`"),
        ("-n shop flows", "-n goes after its command"),
        ("status -n shop", "unknown flag \"-n\"; see `podwire status --help`"),
        ("flows --port", "--port needs a value"),
        ("flows --port 70000", "--port: \"70000\" is not a port"),
        ("flows --to-ip 10.0.0.0/33", "--to-ip: \"10.0.0.0/33\" is not an address or range"),
        ("flows -l =web", "is not a label selector such as"),
        ("flows --since soon", "--since: \"soon\" is not a time such as"),
        ("flows --since 1h --until 2h", "must be earlier than --until"),
        ("flows --since 1h --since 2h", "--since is given more than once"),
        ("flows --group-by colour", "--group-by: \"colour\" is not a field: use namespace"),
        ("flows --port 1 --not", "--not needs a filter after it"),
        ("flows --not --not --port 1", "--not needs a filter after it"),
        ("flows -f --group-by pod", "-f cannot go with --group-by"),
        ("flows -f --since 1h", "-f cannot go with --since"),
        ("status -o yaml", "\"yaml\" is not one of table, json or csv"),
        ("whois", "whois needs an address"),
        ("whois 192.0.2.11 --at 03/04/2026", "2026-04-03 (3 April) or 2026-03-04 (4 March)"),
        ("whois 192.0.2.11 --at 5m --tz Mars/Olympus", "--tz: \"Mars/Olympus\" is not a zone"),
        ("whois 192.0.2.11 --at 5m --within 30", "--within: \"30\" is not a duration"),
        ("whois 192.0.2.11 --within 5m", "add --at"),
        ("whois 192.0.2.11 --token abc", "--token names its owner alone"),
        ("whois 192.0.2.11 --file report.csv", "only one of them"),
        ("whois --file /nonexistent/report.csv", "cannot read /nonexistent/report.csv"),
        ("whois 192.0.2.11 --data-dir /nonexistent", "give a time with --at"),
        ("whois 192.0.2.11 --at 5m --data-dir /nonexistent/copy", "/nonexistent/copy"),
        ("flows -f --data-dir /nonexistent", "-f needs a running agent"),
        ("flows --since 2999-01-01", "in the future; it was read in UTC"),
        ("whois web:80", "\"web:80\" is not an address such as"),
        ("whois \x1b[2J", "is not an address"),
        ("status --socket /nonexistent/agent.sock", "start one with `sudo podwire agent`"),
        ("--socket /nonexistent/\x1b[2J status", "/nonexistent/\\u{1b}[2J"),
        ("agent --config /nonexistent/podwire.toml", "cannot read /nonexistent/podwire.toml"),
        ("agent --config /nonexistent/podwire.toml --retention 14", "--retention: \"14\" is not a duration"),
    ] {
        assert_one_line(&agent.run(line), words);
    }
}

#[test]
fn a_full_disk_is_an_error() {
    let agent = Agent::with(three_records());
    let ran = run(agent.command("status").stdout(File::create("/dev/full").unwrap()));
    assert_one_line(&ran, "cannot write to standard output");
}

#[test]
fn another_user_is_refused_even_on_a_loosened_socket() {
    if !rustix::process::geteuid().is_root() {
        return podwire_lab::skip("it needs root, to run as another user");
    }
    let agent = Agent::with(three_records());
    let open_to_all = |path| fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
    open_to_all(agent.folder.path());
    // The build folder may be closed to that user, so the binary runs from a descriptor.
    let as_nobody = || {
        let mut command = Command::new("/proc/self/fd/0");
        command.stdin(File::open(PODWIRE).unwrap()).uid(65534).gid(65534);
        run(command.arg("flows").arg("--socket").arg(&agent.socket))
    };
    assert_one_line(&as_nobody(), "run this as root");
    open_to_all(&agent.socket);
    assert_one_line(&as_nobody(), "run this as root");
}

#[test]
fn input_past_a_limit_is_refused_with_the_limit() {
    let agent = Agent::with(vec![]);
    let labels: Vec<_> = (0..15).map(|number| format!("label:l{number}")).collect();
    for (line, words) in [
        (&*format!("flows --group-by {}", labels.join(",")), "at most 14 fields"),
        (&format!("flows --since {}1h", "0".repeat(200)), "is not a time such as"),
        ("hub --node-timeout 9s", "is not a duration from 100ms to 8s"),
        ("cost --prices /dev/zero", "/dev/zero: it is larger than 1MiB"),
        ("policy check /dev/zero", "/dev/zero: it is larger than 16MiB"),
    ] {
        assert_one_line(&agent.run(line), words);
    }
}

#[test]
fn the_plugin_refuses_a_request_past_the_limit() {
    let endless = File::open("/dev/zero").unwrap();
    let ran = run(Command::new(PODWIRE).env_clear().env("CNI_COMMAND", "ADD").stdin(endless));
    assert!(ran.code == 1 && ran.out.contains("the request: it is larger than 16MiB"), "{ran:?}");
}
