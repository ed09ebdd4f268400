//! Zones, and lines with several times.

use podwire_report::complaint::{Complaint, Ours};
use podwire_report::questions::Asked;
use podwire_report::time::{Clock, DateOrder};

use crate::{BOTH, END, HOST, US, check, check_note, check_with, clock, describe};

fn log(time: &str) -> String {
    format!("Dec 12 {time} sshd[311]: Failed password for root from 192.0.2.11 port 40112 ssh2")
}

fn read_with(clock: &Clock, text: &str) -> (String, Vec<String>) {
    let complaint = Complaint::read(text.as_bytes(), clock, &Asked::default()).unwrap();
    let questions = complaint.questions(&Ours::default()).unwrap();
    (describe(&questions.lines[0]), questions.notes)
}

#[test]
fn only_a_statement_or_a_heading_gives_the_zone() {
    for (text, time, expected) in [
        ("Please reply with timestamps in CET.", "11:06:49", END),
        ("Please reply with\ntimestamps in CET.", "11:06:49", END),
        ("Support hours 9-17, timezone America/New_York", "11:06:49", END),
        ("-- \nTimezone: America/New_York", "11:06:49", END),
        ("Times are approximate.", "11:06:49", END),
        ("All times are GMT + 1", "12:06:49", END),
        ("All times are GMT - 5", "06:06:49", END),
        ("Please note that all timestamps below are in CET.", "12:06:49", END),
        ("Log times are 5 hours behind UTC.", "06:06:49", END),
        ("All times are Moscow time.", "14:06:49", END),
        ("Log excerpt (UTC+2):", "13:06:49", END),
        ("Time (CET)  Host  Message", "12:06:49", END),
        ("All times are UTC+5.5", "16:36:49", "!--tz"),
        ("All times are UTC plus 1", "12:06:49", "!--tz"),
        ("All times are one hour ahead of UTC.", "12:06:49", "!--tz"),
        ("All times are Ship Time.", "12:06:49", "!--tz"),
    ] {
        check(&[(&format!("{text}\n\n{}", log(&format!("{time} gate"))), expected)]);
    }
}

#[test]
fn the_flag_comes_before_a_stated_zone() {
    let berlin = Clock { zone: "Europe/Berlin".parse().unwrap(), ..clock() };
    let (got, notes) = read_with(&berlin, &format!("All times are UTC.\n{}", log("12:06:49 gate")));
    assert_eq!(got, END);
    assert!(notes[0].contains("in UTC, but --tz names Europe/Berlin"), "{notes:?}");
}

#[test]
fn a_zone_beside_the_time_is_used_or_refused() {
    for (time, expected) in [
        ("14:06:49 Moscow time", HOST),
        ("06:06:49 New York time", HOST),
        ("20:06:49 (Japan Standard Time)", HOST),
        ("21:06:49 Australian Eastern Standard Time", HOST),
        ("16:36:49 India Standard Time", HOST),
        ("12:06:49 UTC + 01:00", HOST),
        ("06:06:49 UTC - 05:00", HOST),
        ("16:36:49 +530", HOST),
        ("11:06:49 UTC - 5 times", HOST),
        ("11:06:49 Atlantis Standard Time", "!no sure zone"),
        ("11:06:49 Ship time", "!no sure zone"),
        ("11:06-12 UTC", "192.0.2.11 at 11:06:00 for 3300s"),
        ("11:06-1200 UTC", "192.0.2.11 at 11:06:00 for 3300s"),
        ("11:06-1200", "!or the range"),
    ] {
        check(&[(&format!("We saw attacks from 192.0.2.11 on 12 December 2026 at {time}."), expected)]);
    }
    let pairs = "date=2026-12-12 time=12:06:49 tz=\"+0100\" srcip=192.0.2.11 srcport=40112";
    check(&[
        (&format!("From: a@example.com\nSubject: abuse\n\n{pairs}"), END),
        (&format!("Dec 12 12:06:49 fw {pairs}"), END),
        (&format!("Dec 12 11:06:49 fw {pairs}"), END),
        (&format!("fw {}", pairs.replace("tz=", "eventtime=1797073609000000000 tz=")), END),
        (
            "Dec 12 11:06:49 gate sshd[3]: Invalid user tz=+0900 from 192.0.2.11",
            "!may be part of a user name",
        ),
        ("Dec 12 11:06:49 Connection time out from 192.0.2.11", HOST),
    ]);
}

#[test]
fn a_hosts_name_is_no_zone() {
    for host in ["PT-FW01", "WEST-1", "CAT", "EST.example.com", "NET"] {
        check(&[(&log(&format!("11:06:49 {host}")), END)]);
    }
    check(&[(&log("12:06:49 CET gate"), END), (&log("12:06:49 MSK"), "!a zone or the name of a host")]);
}

#[test]
fn an_hour_is_no_year() {
    let line =
        |day: &str| format!("{day}-11:06:49.123456  [**] scan {{TCP}} 192.0.2.11:40112 -> 198.51.100.7:22");
    check(&[(&line("12/12"), BOTH), (&line("01/03"), "!--date-order")]);
    let (got, _) = read_with(&Clock { date_order: Some(DateOrder::Mdy), ..clock() }, &line("01/03"));
    assert_eq!(got, BOTH.replace("at ", "at 2027-01-03T"));
}

#[test]
fn times_that_differ_are_a_range() {
    let record = r#"{"src_ip": "192.0.2.11", "start": "2026-12-12T11:06:49Z", "end": "2026-12-12T11:06:50Z", "@timestamp": "2026-12-12T11:07:48Z"}"#;
    check(&[
        (
            "Dec 12 11:07:48 lb haproxy[1]: 192.0.2.11:40112 [12/Dec/2026:11:06:49.000] fe be/s1",
            &format!("{END} for 60s"),
        ),
        (
            "Dec 12 12:07:48 lb proxy[1]: 192.0.2.11:40112 [12/Dec/2026:12:06:49 +0100] fe",
            &format!("{END} for 60s"),
        ),
        ("Dec 12 18:07:48 lb haproxy[1]: 192.0.2.11:40112 [12/Dec/2026:11:06:49.000] fe", "!two times"),
        (
            "Dec 12 11:06:49 lb haproxy[1]: 192.0.2.11 [12/Dec/2015:11:06:49.000] fe",
            "192.0.2.11 at 2015-12-12T11:06:49",
        ),
        (record, &format!("{HOST} for 60s")),
    ]);
    let row = "1,2026/12/12 11:07:48,0012,TRAFFIC,drop,2561,2026/12/12 11:06:49,192.0.2.11,198.51.100.7,rule";
    check_with(&[US], &[(row, "192.0.2.11 to 198.51.100.7 at 11:06:49 for 60s")]);
}

#[test]
fn a_full_date_counts_for_more_than_its_weekday() {
    let notice = "Source-IP: 192.0.2.11\nArrival-Date: Thu, 12 Dec 2026 11:06:49 +0000";
    check(&[(notice, HOST), (&format!("Thu {}", log("11:06:49 gate")), "!wrong weekday")]);
    check(&[(
        &format!("We had spam from 192.0.2.12 on Thu, 12 Dec 2026 11:06:49 +0000.\n\n{notice}"),
        "!names another address",
    )]);
    check_note(notice, "the weekday does not fit the date");
}
