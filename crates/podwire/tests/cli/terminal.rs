//! Output to a real pseudo-terminal.

use std::fs::File;
use std::io::Read;
use std::process::{Command, Stdio};

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};
use serde_json::json;
use unicode_width::UnicodeWidthStr;

use crate::agent::{Agent, LONG_IPV6, record, three_records};

fn on_terminal(mut command: Command, columns: u16, no_color: &str) -> String {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags).unwrap();
    pty::unlockpt(&master).unwrap();
    termios::tcsetwinsize(&master, Winsize { ws_row: 24, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })
        .unwrap();
    command.env("NO_COLOR", no_color).stdout(pty::ioctl_tiocgptpeer(&master, flags).unwrap());
    let mut child = command.stderr(Stdio::null()).spawn().unwrap();
    drop(command);
    let mut shown = Vec::new();
    // A terminal's end shows as an error.
    let _ = File::from(master).read_to_end(&mut shown);
    child.wait().unwrap();
    String::from_utf8(shown).unwrap()
}

#[test]
fn tables_fit_and_keep_addresses_whole() {
    let name = "日本語の長い名前".repeat(8);
    let mut records = three_records();
    records.push(record(json!({"remote": LONG_IPV6, "owner": {"kind": "container", "name": name}})));
    let agent = Agent::with(records);
    for columns in [80, 100, 132, 200] {
        for (line, address) in
            [("flows", LONG_IPV6), ("flows --group-by owner,peer", &LONG_IPV6[1..39]), ("status", "")]
        {
            let shown = on_terminal(agent.command(line), columns, "1");
            assert!(shown.lines().all(|line| line.width() <= columns.into()), "{columns}:\n{shown}");
            assert!(shown.contains(address) && shown.lines().count() > 3, "{columns}:\n{shown}");
        }
    }
    let piped = agent.run("flows").out;
    assert!(
        piped.contains(&name) && piped.lines().all(|line| line.split_whitespace().count() == 12),
        "{piped}"
    );
}

#[test]
fn colour_needs_a_terminal_and_consent() {
    let agent = Agent::with(three_records());
    assert!(on_terminal(agent.command("flows"), 80, "").contains('\x1b'));
    assert!(!on_terminal(agent.command("flows"), 80, "1").contains('\x1b'));
    assert!(!agent.run("flows").out.contains('\x1b'));
}
