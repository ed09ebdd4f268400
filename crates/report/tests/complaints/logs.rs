//! Lines of servers' and firewalls' logs.

use podwire_model::Proto;
use podwire_report::complaint::Kind;

use crate::{BOTH, END, HOST, US, check, check_note, check_with, questions, read};

#[test]
fn servers_lines() {
    check(&[
        ("Dec 12 11:06:49 gate sshd[311]: Failed password for root from 192.0.2.11 port 40112 ssh2", END),
        ("Dec 12 11:06:49 203.0.113.5 sshd[311]: Invalid user pi from 192.0.2.11 port 40112", END),
        (
            "Dec 12 11:06:49 west sshd[311]: Connection closed by invalid user  192.0.2.11 port 40112 [preauth]",
            END,
        ),
        (
            "Dec 12 11:06:49 gate sshd[311]: Connection from 192.0.2.11 port 40112 on 198.51.100.7 port 22",
            BOTH,
        ),
        (
            "/var/log/auth.log:2026-12-12T12:06:49.120+01:00 gate sshd[3]: Disconnected from 192.0.2.11 port 40112",
            END,
        ),
        (
            "192.0.2.11 - - [12/Dec/2026:12:06:49 +0100] \"POST /login HTTP/1.1\" 401 17 \"-\" \"Chrome/120.0.0.0\"",
            HOST,
        ),
        (
            "[Sat Dec 12 11:06:49.000000 2026] [auth_basic:error] [pid 311] [client 192.0.2.11:40112] wrong password",
            END,
        ),
        (
            "2026/12/12 11:06:49 [error] 7#7: *9 open() \"/www/.env\" failed, client: 192.0.2.11, server: _, request: \"GET /.env HTTP/1.1\", host: \"198.51.100.7\"",
            HOST,
        ),
        ("Dec 12 11:06:49 mx postfix/smtpd[9]: warning: unknown[192.0.2.11]:40112: SASL LOGIN failed", END),
        ("2026-12-12 11:06:49 login failed for (User) [192.0.2.11]:40112 I=[198.51.100.7]:22: 535 no", BOTH),
        ("12-Dec-2026 11:06:49.621 client @0x7f64 192.0.2.11#40112 (example.com): query denied", END),
        ("2026-12-12 11:06:49 UTC [88] shop@shop 192.0.2.11(40112) FATAL: no such role", END),
        ("261212 11:06:49 [Warning] Access denied for user 'user'@'192.0.2.11' (using password: NO)", HOST),
        ("1797073609.120 4 192.0.2.11 TCP_DENIED/403 4099 GET http://203.0.113.5/ - HIER_NONE/-", HOST),
        ("@400000006b1d2ad3077a9e94 imap-login: Aborted login: rip=192.0.2.11", HOST),
        ("2026-12-12 11:06:49 Host: 192.0.2.11/192.0.2.11 Port: 3389 TCP Blocked", HOST),
        ("Dec-12-25 11:06:49 [out] 192.0.2.11 failed", "192.0.2.11 at 2025-12-12T11:06:49"),
        ("Dec 12 25 11:06:49 [out] 192.0.2.11 failed a login", "!has no date"),
        ("[20261212-11:06:49] [INFO ] login failed: ip=192.0.2.11", HOST),
        ("192.0.2.11 - - [12/dec./2026:11:06:49 +0000] \"GET / HTTP/1.1\" 401 1", HOST),
        ("2026-12-12 11:06:49 '192.0.2.11' 13 failed attempts", HOST),
        ("2026-12-12 11:06:49 blocked 192[.]0[.]2[.]11:40112 for a day", END),
        ("Dec 12 11:06:49 gate ftpd: no entry from ::ffff:192.0.2.11", HOST),
        (
            "Dec 12 11:06:49 gate sshd[3]: Bad key from 2001:db8::11:49 port 40112",
            "[2001:db8::11:49]:40112 at 11:06:49",
        ),
        ("Dec 12 11:06:49 gate sshd[311]: Failed password for root from\n192.0.2.11 port 40112 ssh2", END),
        ("Dec 12 11:06:49 gate sshd[311]: Failed password for root from 192.0.2.11 port\n40112 ssh2", END),
    ]);
}

#[test]
fn firewalls_lines() {
    check(&[
        (
            "Dec 12 11:06:49 fw kernel: [88.1] [UFW BLOCK] IN=eth0 OUT= MAC=00:11:22:33:44:55:66:77:88:99:aa:bb:08:00 SRC=192.0.2.11 DST=198.51.100.7 LEN=60 PROTO=TCP SPT=40112 DPT=22",
            BOTH,
        ),
        ("2026-12-12 11:06:49  192.0.2.11 40112 ->  198.51.100.7    22   78 TCP", BOTH),
        ("> Sat Dec 12 11:06:49 2026 TCP  192.0.2.11 40112 =>  198.51.100.7 22", BOTH),
        ("2026-12-12 11:06:49.1 IP 192.0.2.11.40112 > 198.51.100.7.22: Flags [S], seq 1797000000", BOTH),
        (
            "12/12/2026-11:06:49.120 [**] [1:2001219:20] SSH scan [**] {TCP} 192.0.2.11:40112 -> 198.51.100.7:22",
            BOTH,
        ),
        (
            "Dec 12 2026 11:06:49: %ASA-4-106023: Deny tcp src outside:192.0.2.11/40112 dst inside:198.51.100.7/22 by group",
            BOTH,
        ),
        (
            "date=2026-12-12 time=11:06:49 user=\"bob\" srcip=192.0.2.11 srcport=40112 dstip=198.51.100.7 dstport=22",
            BOTH,
        ),
        ("2026-12-12 11:06:49 Failed login for root from 192.0.2.11:40112 to 198.51.100.7:22", BOTH),
        (
            "Dec 12 11:06:49 Built inbound TCP connection 7 for outside:192.0.2.11/40112 (192.0.2.11/40112) to inside:10.0.0.5/22 (198.51.100.7/22)",
            BOTH,
        ),
        ("2026-12-12 11:06:49 dropped 198.51.100.7:22 <- 192.0.2.11:40112", BOTH),
        (
            "Dec 12 11:06:49 fw kernel: SRC=192.0.2.11 DST=x.x.x.x PROTO=TCP SPT=40112 DPT=22",
            "192.0.2.11:40112 to 0.0.0.0:22 at 11:06:49",
        ),
        (
            "2026-12-12 11:06:49 connection from 192.0.2.11 to port 22 was dropped",
            "192.0.2.11 to 0.0.0.0:22 at 11:06:49",
        ),
    ]);
    let asked = questions("2026-12-12 11:06:49 192.0.2.11 40112 -> 198.51.100.7 53 78 UDP", &[]).unwrap();
    assert_eq!(asked.lines[0].asked.as_ref().unwrap().proto, Some(Proto::UDP));
}

#[test]
fn where_no_word_tells_the_ends_apart_our_address_does() {
    let lines = [
        "2026-12-12 11:06:49 DROP TCP 198.51.100.7 192.0.2.11 22 40112 60 S",
        "1797073609.120\tCx1\t192.0.2.11\t40112\t198.51.100.7\t22\ttcp\tssh",
        "<co ts=\"2026-12-12T11:06:49.12\" tr=\"TCP|198.51.100.7|22|192.0.2.11|40112\" ap=\"SMTP\"/>",
        "[2026-12-12 11:06:49] trap 198.51.100.7:22 heard 192.0.2.11:40112 knock",
    ];
    check_with(&[US], &lines.map(|line| (line, BOTH)));
    check_with(&[], &lines.map(|line| (line, "!none is known to have been ours")));
    check_with(&[US, "198.51.100.7"], &lines.map(|line| (line, "!the words around them do not tell")));
    let flow =
        "2 123456789012 eni-0a 192.0.2.11 198.51.100.7 40112 22 6 20 4249 1797073609 1797073668 REJECT OK";
    check_with(&[US], &[(flow, &format!("{BOTH} for 60s"))]);
}

#[test]
fn our_address_is_our_end_even_as_the_destination() {
    let line = "Dec 12 11:06:49 fw kernel: SRC=198.51.100.7 DST=192.0.2.11 PROTO=TCP SPT=22 DPT=40112";
    check_with(&[US], &[(line, BOTH)]);
    assert!(questions(line, &[US]).unwrap().notes[0].contains("stands as the destination"));
}

#[test]
fn their_inner_address_is_not_our_peer() {
    let line = "Dec 12 11:06:49 fw kernel: SRC=192.0.2.11 DST=10.0.0.5 PROTO=TCP SPT=40112 DPT=2222";
    check(&[(line, END)]);
    assert!(questions(line, &[]).unwrap().notes[0].contains("10.0.0.5 is their inner address"));
}

#[test]
fn a_time_in_doubt_is_named() {
    check(&[
        ("11:06 Dec 11:06 there was an attack from 192.0.2.11", "!has no date"),
        ("03/04/2026 11:06:49 attack from 192.0.2.11", "!--date-order"),
        ("2026-12-12 11:06:49 CST attack from 192.0.2.11", "!CST may be"),
        ("2026-12-12 11:06:49 BRT attack from 192.0.2.11", "!has no sure zone"),
        ("11:06:49.120 IP 192.0.2.11.40112 > 198.51.100.7.22: Flags [S], length 0", "!has no date"),
        ("gate sshd[311]: Failed password for root from 192.0.2.11 port 40112 ssh2", "!no time of the event"),
    ]);
}

#[test]
fn a_log_keeps_each_attempt_and_its_line() {
    let attempt =
        "Dec 12 11:06:49 gate sshd[311]: Failed password for root from 192.0.2.11 port 40112 ssh2\n";
    let log = format!("{attempt}Dec 12 11:06:49 gate cron[2]: started\n{attempt}");
    assert_eq!(Vec::from_iter(questions(&log, &[]).unwrap().lines.iter().map(|entry| entry.line)), [1, 3]);
    assert_eq!(read(log).unwrap().kind, Kind::Complaint);
}

#[test]
fn addresses_come_likeliest_first_each_with_its_time() {
    let line =
        |n| format!("2026-12-12 11:06:49 192.0.2.11 40112 -> 198.51.{}.{} 22 78 TCP\n", n / 250, n % 250);
    let addresses = read(String::from_iter((0..600).map(line))).unwrap().addresses();
    assert_eq!((addresses.len(), addresses[0].0.to_string()), (256, US.to_owned()));
    assert_eq!(addresses[0].1.unwrap().at.to_string(), "2026-12-12T11:06:49.000Z");
}

#[test]
fn an_inner_address_is_no_peer_in_any_layout() {
    check_with(
        &[US],
        &[
            ("2026-12-12T11:06:49.1Z my-elb 192.0.2.11:40112 10.0.0.1:80 0.086 0.048 200", END),
            ("Dec 12 11:06:49 fw kernel: SRC=10.0.0.1 DST=192.0.2.11 SPT=80 DPT=40112", END),
            (
                "From: a@example.com\nSubject: abuse\n\ntime,src_ip,src_port,dst_ip\n2026-12-12T11:06:49Z,192.0.2.11,40112,10.0.0.5",
                END,
            ),
        ],
    );
    check_with(
        &[],
        &[("2026-12-12T11:06:49.1Z my-elb 192.0.2.11:40112 198.51.100.7:22 0.086", "!our end may be")],
    );
}

#[test]
fn a_low_number_that_may_be_their_port_or_a_status_is_left_out() {
    for text in [
        r#"{"time": "2026-12-12T11:06:49Z", "ip": "192.0.2.11", "port": 3389, "attack": "bruteforce"}"#,
        "Your host 192.0.2.11 port 3389 scan detected on 2026-12-12 11:06:49 UTC",
        "2026-12-12 11:06:49 trap: blocked 192.0.2.11 port 3389 scan",
        "These came from your network:\n2026-12-12 11:06:49 192.0.2.11 3389",
    ] {
        check(&[(text, HOST), (&text.replace("3389", "40112"), END)]);
        check_note(text, "port 3389 was not used");
    }
}

#[test]
fn a_wrapped_line_is_whole_and_takes_no_sentence() {
    let closed = "Dec 12 11:06:49 gate sshd[311]: pam_unix(sshd:session): session closed for backup";
    check(&[
        ("Dec 12 11:06:49 gate sshd[311]: Failed password for root from 192.0.2.11\nport 40112 ssh2", END),
        ("Dec 12 11:06:49 gate sshd[311]: Invalid user 203.0.113.5\nfrom 192.0.2.11 port 40112", END),
        (
            "Dec 12 11:06:49 fw kernel: IN=eth0 OUT= MAC=00:11:22:33:44:55 SRC=192.0.2.11\nDST=198.51.100.7 LEN=60 ID=1 DF PROTO=TCP\nSPT=40112 DPT=22 WINDOW=64240",
            BOTH,
        ),
        (&format!("{closed}\nPlease stop 192.0.2.11 from doing this."), "!no time of the event"),
        (&format!("{closed}\nBlock 192.0.2.11 now"), "!no time of the event"),
    ]);
}
