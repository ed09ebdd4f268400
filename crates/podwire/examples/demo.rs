//! `make demo`: the agent on a throw-away node, with real containerd pods behind masquerade.
//!
//! With `--shell` it ends in a shell on the node, for trying commands of your own.
#![allow(clippy::expect_used, reason = "a demo that cannot go on has nothing better to do than say so")]

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use podwire_lab::{Host, Lab, Listen, Node, Pod, Serve, Signal, wait_for, wait_until};

fn main() -> ExitCode {
    podwire_lab::helper_main(&[]);
    let wants_shell = match std::env::args().nth(1).as_deref() {
        None => false,
        Some("--shell") => true,
        Some(other) => {
            eprintln!("{other:?} is not an option of the demo; the only one is --shell");
            return ExitCode::from(2);
        }
    };
    let Some(lab) = Lab::start_with_containerd() else { return ExitCode::FAILURE };

    say("Starting a node in namespaces of its own, with containerd. It has no link to your network.");
    let node = lab.node().with_containerd().start();
    node.sh(&format!("mkdir /run/bin && ln -s '{}' /run/bin/podwire", binary().display()));
    let internet = lab.outside().traffic("internet");
    internet.serve_tcp(Listen::Dual(443), Serve::Send(25_000_000));
    internet.serve_tcp(Listen::Dual(25), Serve::greet("mail"));

    prompt("podwire agent &");
    let mut agent = node.spawn("/run/bin/podwire", &["agent"]);
    agent.wait_for_output("recording;");
    show(&node, "podwire status");

    say("Now some pods start, and talk to each other and to the outside world at 192.0.2.1.");
    prompt("podwire flows -f");
    let mut follower =
        node.command("/run/bin/podwire").args(["flows", "-f"]).spawn().expect("follow the flows");
    let web = pod(&node, "shop", "web-58c4", "httpd -f -p 8080 -h /bin");
    let fetch =
        format!("until wget -qO /dev/null http://{}/busybox; do sleep 1; done; sleep 9999", web.v4(8080));
    let _cart = pod(&node, "shop", "cart-7d9f", &fetch);
    let _backup =
        pod(&node, "ops", "backup-2931", "nc 192.0.2.1 443 >/dev/null; nc 192.0.2.1 22; sleep 9999");
    let mailer = pod(&node, "trial-4711", "newsletter", "sleep 9999 | nc 192.0.2.1 25 >/tmp/seen");
    wait_until("the pods to finish", || ask(&node, "podwire flows -o json").matches("\"end\":").count() >= 4);
    let _ = rustix::process::kill_process(rustix::process::Pid::from_child(&follower), Signal::TERM);
    let _ = follower.wait();

    say("Who moved how much? Each byte counts once.");
    show(&node, "podwire flows --group-by pod");

    // The server greets each client with the address that it sees.
    let seen = wait_for("the mail server's greeting", || {
        mailer.exec(&["cat", "/tmp/seen"]).split_whitespace().next().map(str::to_owned)
    });
    say(&format!(
        "The mail server outside sees a client at {seen}. That is the node's address. Whose is it?"
    ));
    let is_named = show(&node, &format!("podwire whois {seen}"));

    if wants_shell {
        say("This is a shell on the node. Try `podwire --help`; `exit` ends the demo.");
        let _ = shell(&node).arg("-i").env("PS1", "n1# ").status();
    } else {
        say("`make demo ARGS=--shell` leaves you in a shell on the node.");
    }
    say("Removing the node and its pods.");
    agent.terminate();
    if is_named { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Cargo puts examples one folder below the binary.
fn binary() -> PathBuf {
    let example = std::env::current_exe().expect("find this program");
    let binary = example.ancestors().nth(2).expect("a build folder").join("podwire");
    assert!(binary.exists(), "{} is missing: run `make demo`, which builds it", binary.display());
    binary
}

fn pod(node: &Node, namespace: &str, name: &str, script: &str) -> Pod {
    let app = name.split('-').next().unwrap_or(name);
    node.pod(namespace, name).label("app", app).command(&["sh", "-c", script]).start()
}

fn shell(host: &Host) -> std::process::Command {
    let mut shell = host.command("sh");
    shell.env("PATH", "/run/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    shell.envs(
        ["TERM", "NO_COLOR", "TZ"].into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))),
    );
    shell
}

fn ask(host: &Host, command: &str) -> String {
    host.sh(&format!("/run/bin/{command}"))
}

/// Runs a command as if it were typed. Returns whether it succeeded.
fn show(host: &Host, command: &str) -> bool {
    prompt(command);
    shell(host).args(["-c", command]).status().is_ok_and(|status| status.success())
}

fn say(text: &str) {
    println!("\n{}", styled("36", &format!("# {text}")));
}

fn prompt(command: &str) {
    println!("{}", styled("1", &format!("$ {command}")));
}

fn styled(style: &str, text: &str) -> String {
    let is_plain = !std::io::stdout().is_terminal() || std::env::var_os("NO_COLOR").is_some();
    if is_plain { text.to_owned() } else { format!("\x1b[{style}m{text}\x1b[0m") }
}
