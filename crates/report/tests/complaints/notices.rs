//! Labelled lines, and prose.

use podwire_report::complaint::{Complaint, Ours};
use podwire_report::questions::Asked;

use crate::{BOTH, END, HOST, US, check, check_with, clock, describe, questions, read};

const NOTICE: &str = "\
Hello,

one of your machines tried passwords here. Ticket 88123, opened 2026-12-14 08:00.

  Source IP:         192.0.2.11
  Source port:       40112
  Destination IP:    198.51.100.7
  Destination port:  22
  Time:              2026-12-12 12:06:49 +0100

Our own mail relay is 203.0.113.25. Please answer by 2026-12-16 12:00.
";

#[test]
fn labelled_lines_are_one_question() {
    let quoted = String::from_iter(NOTICE.lines().map(|line| format!("> > {line}\r\n")));
    check(&[
        (NOTICE, BOTH),
        (&format!("On Mon, 14 Dec 2026 at 08:00, desk@example.com wrote:\n{quoted}"), BOTH),
        (&NOTICE.replace(":  ", "\t"), BOTH),
        ("Source IP: 192.0.2.11\nDate: 2026-12-12\nTime (UTC+1): 12:06:49", HOST),
        (
            "Notice Date: 2026-12-14T08:00:00Z\nInfringer's IP Address: 192.0.2.11\nInfringer's Port: 40112\nInitial Infringement Timestamp: 2026-12-12T11:06:49Z",
            END,
        ),
        (
            "Time zone: Asia/Tokyo\nIP: 192.0.2.11 (a.example.com)\nPort: 40112\nSeen at: 2026-12-12 20:06:49",
            END,
        ),
        (
            "IP: 192.0.2.11\nFirst seen: 2026-12-12 11:06:49\nLast seen: 2026-12-12 11:07:48",
            "192.0.2.11 at 11:06:49 for 60s",
        ),
        (
            "We saw 192.0.2.11 misbehave.\n\nSource port: 40112\nTarget: 198.51.100.7:22\nTime: 2026-12-12 11:06:49",
            BOTH,
        ),
    ]);
    assert_eq!(questions(NOTICE, &[]).unwrap().lines[0].line, 5);
    assert_eq!(read(NOTICE).unwrap().reference.as_deref(), Some("88123"));
}

#[test]
fn a_bare_port_is_not_guessed_at() {
    let notice = "IP: 192.0.2.11\nPort: 22\nTime: 2026-12-12 11:06:49";
    check(&[(notice, HOST)]);
    assert!(questions(notice, &[]).unwrap().notes[0].contains("port 22 was not used"));
    let x_arf = "Reported-From: a@example.com\nCategory: abuse\nDate: 2026-12-12T11:06:49Z\nSource: 192.0.2.11\nPort: 22";
    check(&[
        (x_arf, "192.0.2.11 to 0.0.0.0:22 at 11:06:49"),
        (&x_arf.replace("abuse", "fraud"), "192.0.2.11:22 at 11:06:49"),
    ]);
}

#[test]
fn a_label_that_comes_again_begins_the_next_event() {
    let two = "192.0.2.11 at 11:06:49; 192.0.2.12 at 11:07:00";
    check(&[
        ("IP: 192.0.2.11\nTime: 2026-12-12 11:06:49\n\nIP: 192.0.2.12\nTime: 2026-12-12 11:07:00", two),
        ("Time: 2026-12-12 11:06:49\nIP: 192.0.2.11\nTime: 2026-12-12 11:07:00\nIP: 192.0.2.12", two),
        ("Date: 2026-12-12 11:06:49\nIP: 192.0.2.11\nDate: 2026-12-12 11:07:00\nIP: 192.0.2.12", two),
        (
            "These sent us spam last week:\n192.0.2.11 (S)\n - 2026-12-12 11:06:49\n192.0.2.12 (S)\n - 2026-12-12 11:07:00",
            two,
        ),
        (
            "IP: 192.0.2.11\nTime: 2026-12-12 11:06:49\nTime: 2026-12-12 11:07:00",
            "192.0.2.11 at 11:06:49; 192.0.2.11 at 11:07:00",
        ),
        (
            "Time: 2026-12-14 08:00\nIP: 192.0.2.11\nTime: 2026-12-12 11:06:49\nIP: 192.0.2.12\nTime: 2026-12-12 11:07:00",
            "!which go together",
        ),
    ]);
}

#[test]
fn prose() {
    check(&[
        (
            "Your server 192.0.2.11 attacked our server 198.51.100.7 on port 22 on\n12 December 2026 at 11:06:49 UTC.",
            "192.0.2.11 to 198.51.100.7:22 at 11:06:49",
        ),
        (
            "We saw mining that came from IP 192.0.2.11 and VM ID 4411:us-central1-b to destination IP\n198.51.100.7 on remote port 3333 between 2026-12-12 03:06 and 2026-12-12 03:15 (Pacific Time).",
            "192.0.2.11 to 198.51.100.7:3333 at 11:06:00 for 600s",
        ),
        (
            "We were scanned from 192.0.2.11 on Dec 12, 2026 from 12:06 to 12:15 CET.",
            "192.0.2.11 at 11:06:00 for 600s",
        ),
        ("We had a scan from 192.0.2.11 at 11:06:49 UTC on 2026-12-12.", HOST),
        ("We had a scan from 192.0.2.11 this week.\n\nIt took place at 2026-12-12 11:06:49.", HOST),
        ("We had a scan from 192.0.2.11 on 2026-12-12.", "192.0.2.11 at 00:00:00 for 86400s"),
        ("We had a scan from 192.0.2.11. Please answer by 2026-12-16 12:00.", "!no time of the event"),
        (
            "We had a scan from 192.0.2.11 at 2026-12-12 11:06:49, as we did at 2026-12-10 09:00.",
            "!two times",
        ),
        ("Report generated 2026-12-14 08:00 for abuse from 192.0.2.11", "!no time of the event"),
        (
            "Date: 2026-12-14 08:00\n\nWe had a scan from 192.0.2.11 at 2026-12-12 11:06:49.",
            "!gives the time as",
        ),
        (
            "Date: 2026-12-14 08:00\nIP: 192.0.2.11\n\nWe had a scan from 192.0.2.11 at 2026-12-12 11:06:49.",
            "!gives the time as",
        ),
        (
            "Date: 2026-12-14 08:00\nIP: 192.0.2.11\n\nDec 12 11:06:49 gate sshd[3]: Bad key from 192.0.2.11",
            HOST,
        ),
        (
            "Below are the date, time, source, and more.\nDec 12 11:06:49 gate sshd[3]: Bad key from 192.0.2.11",
            HOST,
        ),
        ("We host 192.0.2.0/24 and saw something odd at 2026-12-12 11:06:49.", "!no question"),
    ]);
    let either = "There was odd traffic at 2026-12-12 11:06:49 with 198.51.100.7 and also 192.0.2.11 in it.";
    check_with(&[US], &[(either, HOST)]);
    check_with(&[], &[(either, "!our end may be")]);
}

#[test]
fn a_stated_zone_holds_for_times_without_one() {
    let log = "Dec 12 12:06:49 gate sshd[311]: Failed password for root from 192.0.2.11 port 40112 ssh2";
    check(&[
        (&format!("Note: Local timezone is +0100 (CET)\n\n{log}"), END),
        (&format!("{log}\n\n(All times are in Europe/Berlin.)"), END),
        (&format!("Times are UTC.\n{log}\nOur time zone is JST."), "!name the right zone with --tz"),
    ]);
}

#[test]
fn flags_stand_in_for_what_a_complaint_lacks() {
    let [since, until] = ["2026-12-12 11:00", "2026-12-12 11:09"].map(|text| clock().read(text).unwrap());
    assert!(until.through(&since).unwrap_err().to_string().contains("before it begins"));
    let defaults =
        Asked { moment: since.through(&until).ok(), peer: "198.51.100.7".parse().ok(), ..Asked::default() };
    let complaint =
        Complaint::read(&b"Source IP: 192.0.2.11\nDestination port: 22"[..], &clock(), &defaults).unwrap();
    let questions = complaint.questions(&Ours::default()).unwrap();
    assert_eq!(describe(&questions.lines[0]), "192.0.2.11 to 198.51.100.7:22 at 11:00:00 for 600s");
}
