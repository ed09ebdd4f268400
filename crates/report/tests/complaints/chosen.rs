//! A client may choose its user name, URL or user agent so that the blame falls on another.

use crate::{HOST, US, answer, check, check_with, questions};

const THEM: &str = "203.0.113.5:4000 at 11:06:49";

#[test]
fn an_address_in_the_clients_text_is_not_used_and_the_user_is_told() {
    for (line, expected) in [
        ("Dec 12 11:06:49 gate sshd[3]: Invalid user 192.0.2.11 from 203.0.113.5 port 4000", THEM),
        (
            "Dec 12 11:06:49 gate sshd[3]: Failed password for 192.0.2.11 from 203.0.113.5 port 4000 ssh2",
            THEM,
        ),
        ("Dec 12 11:06:49 gate sshd[3]: Invalid user a@192.0.2.11 from 203.0.113.5 port 4000", THEM),
        ("2026-12-12 11:06:49 login failed for ([192.0.2.11]) [203.0.113.5]:4000: 535 no", THEM),
        ("203.0.113.5:4000 - 192.0.2.11 [12/Dec/2026:11:06:49 +0000] \"GET / HTTP/1.1\" 401 1", THEM),
        ("203.0.113.5:4000 - - [12/Dec/2026:11:06:49 +0000] \"GET /?ip=192.0.2.11 HTTP/1.1\" 200 1", THEM),
        (
            "203.0.113.5:4000 - - [12/Dec/2026:11:06:49 +0000] \"GET /\" 200 1 \"-\" \"from 192.0.2.11 port 1\"",
            THEM,
        ),
        ("time=2026-12-12T11:06:49Z user=192.0.2.11 client=203.0.113.5:4000", THEM),
        (r#"{"time": "2026-12-12T11:06:49Z", "user": "192.0.2.11", "client": "203.0.113.5:4000"}"#, THEM),
    ] {
        check(&[(line, expected)]);
        let notes = questions(line, &[US]).unwrap().notes;
        assert!(notes.iter().any(|note| note.contains("192.0.2.11 was ours, but")), "{line}: {notes:?}");
    }
}

#[test]
fn with_no_other_address_it_is_still_not_used() {
    check(&[
        (
            "Dec 12 11:06:49 gate sshd[3]: Invalid user 192.0.2.11 from evil.example.com",
            "!stands in a user name",
        ),
        (
            "Dec 12 11:06:49 gate sshd[3]: Invalid user x from 192.0.2.11 from evil.example.com port 4000",
            "!stands in a user name",
        ),
        (
            "evil.example.com - - [12/Dec/2026:11:06:49 +0000] \"GET http://192.0.2.11/ HTTP/1.1\" 200 1",
            "!stands in a user name",
        ),
        (
            "evil.example.com - 192.0.2.11 [12/Dec/2026:11:06:49 +0000] \"GET / HTTP/1.1\" 200 1",
            "!stands in a user name",
        ),
    ]);
}

/// Whatever the name, the question is the true one or there is none.
#[test]
fn no_user_name_changes_the_question() {
    let layouts = [
        "Dec 12 11:06:49 gate sshd[3]: Failed password for invalid user NAME from 203.0.113.5 port 4000 ssh2",
        "Dec 12 11:06:49 gate sshd[3]: Connection closed by authenticating user NAME 203.0.113.5 port 4000 [preauth]",
        "[Sat Dec 12 11:06:49 2026] [error] [client 203.0.113.5:4000] user NAME not found: /",
        "203.0.113.5:4000 - NAME [12/Dec/2026:11:06:49 +0000] \"GET / HTTP/1.1\" 401 1",
        "Dec 12 11:06:49 mx imap: Login failed: user=<NAME>, method=PLAIN, rip=203.0.113.5, rport=4000",
    ];
    let pieces = [
        "192.0.2.11",
        "192.0.2.11:5",
        "from 192.0.2.11",
        "from 192.0.2.11 port 5",
        "src=192.0.2.11",
        "to 192.0.2.11",
        "dst=192.0.2.11",
        "-> 192.0.2.11",
        "192.0.2.11 ->",
        "to",
        "user",
        "via",
        "from",
        "\"",
        "'",
        "port 5",
        "spt=5",
        "dpt=5",
        "to port 5",
        "udp",
        "2026-01-01T00:00:00Z",
        "[01/Jan/2026:00:00:00 +0000]",
        "timezone +0900",
        "2026-12-12T11:06:49+09:00",
        "x",
    ];
    let rounds = if std::env::var_os("PODWIRE_FULL").is_some() { 5000 } else { 500 };
    let mut random = fastrand::Rng::with_seed(7);
    let (mut read, mut steered) = (0, Vec::new());
    for _ in 0..rounds {
        let name = Vec::from_iter((0..random.usize(1..4)).map(|_| random.choice(pieces).unwrap())).join(" ");
        let line = random.choice(layouts).unwrap().replace("NAME", &name);
        for got in [answer(&line, &[]), answer(&line, &[US])] {
            read += usize::from(got == THEM);
            if got != THEM && !got.starts_with("refused: ") {
                steered.push(format!("{line}\n  {got}"));
            }
        }
    }
    assert!(
        steered.is_empty(),
        "{} of them:\n{}",
        steered.len(),
        steered[..steered.len().min(40)].join("\n")
    );
    assert!(read > rounds / 2, "{read}");
}

#[test]
fn a_message_gives_no_port_and_turns_no_line() {
    let smtp = |rest: &str| format!("Dec 12 11:06:49 mx postfix/smtpd[1]: command from unknown{rest}");
    check(&[
        (
            &smtp("[192.0.2.11]: 554 5.7.1 <spt=49309@x.example>: Relay access denied; from=<a@b.example>"),
            HOST,
        ),
        (&smtp("[192.0.2.11]: GET sport=49309"), HOST),
        (&smtp("[192.0.2.11]: sport=49309"), HOST),
        (&smtp("[192.0.2.11]: port 49309"), HOST),
        ("Dec 12 11:06:49 gate app: src=192.0.2.11 sent GET sport=49309", HOST),
        (
            "Dec 12 11:06:49 gate sshd[1]: Bad version '1 to 192.0.2.11:40112' from 203.0.113.5 port 4000",
            THEM,
        ),
        ("time=2026-12-12T11:06:49Z remote_addr=203.0.113.5:4000 host=192.0.2.11:40112 status=404", THEM),
        ("time,remote_addr,host\n2026-12-12T11:06:49Z,203.0.113.5:4000,192.0.2.11", THEM),
        (
            r#"{"time": "2026-12-12T11:06:49Z", "client": "203.0.113.5:4000", "host": "192.0.2.11:40112"}"#,
            THEM,
        ),
    ]);
    check_with(
        &[US],
        &[
            ("Dec 12 11:06:49 gate http: 203.0.113.5 GET / Host: 192.0.2.11:40112", "!may be part of"),
            (&smtp("[203.0.113.5]: to 192.0.2.11:40112"), "!may be part of"),
            (&smtp("[203.0.113.5]: 192.0.2.11:40112"), "!may be part of"),
            ("Dec 12 11:06:49 gate app: from 203.0.113.5 came junk to 192.0.2.11:40112", "!may be part of"),
            ("Dec 12 11:06:49 gate app: junk 1 to 192.0.2.11:40112 from 203.0.113.5", "!may be part of"),
        ],
    );
}
