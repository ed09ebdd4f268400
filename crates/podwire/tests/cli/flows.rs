//! `podwire flows`, into a pipe.

use std::io::{BufRead, BufReader, Read};
use std::net::Ipv4Addr;
use std::process::{Child, Stdio};

use serde_json::json;

use crate::agent::{Agent, Ran, Script, record, three_records};

fn spawn(agent: &Agent, line: &str) -> Child {
    agent.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Leaves the rest in the pipe.
fn read_line(pipe: &mut Option<impl Read>) -> String {
    let mut line = String::new();
    BufReader::with_capacity(1, pipe.as_mut().unwrap()).read_line(&mut line).unwrap();
    line
}

fn finish(child: Child) -> (Option<i32>, String) {
    let output = child.wait_with_output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn not_applies_to_the_next_filter_alone() {
    let agent = Agent::with(three_records());
    for (filters, expected) in [
        ("", &["a1", "a2", "a3"][..]),
        ("--not --port 53 -n shop", &["a1"]),
        ("--port 53 --not -nshop", &[]),
        ("--port 22 --not --port=53 --port 443", &["a1", "a3"]),
        ("--not --to-port 53,22", &["a1"]),
        ("--not --protocol udp --not --unit ssh", &["a1"]),
        ("--from-ip 198.51.100.0/24", &["a3"]),
        ("-l app=cart,!tier", &["a1", "a2"]),
    ] {
        let rows = agent.run(&format!("-o json flows {filters}")).json();
        let ids: Vec<_> =
            rows.iter().map(|row| row["id"].as_str().unwrap().trim_start_matches('0')).collect();
        assert_eq!(ids, expected, "{filters}");
    }
}

#[test]
fn the_window_used_and_its_gaps_go_to_standard_error() {
    let agent = Agent::start(Script { records: three_records(), has_gap: true, ..Script::default() });
    let ran = agent.run("flows --until 2026-01-06T09:05 -o json");
    assert_eq!(ran.json()[0], json!(three_records()[0]));
    assert_eq!(
        ran.err,
        "podwire: window 2026-01-06 08:59:00 to 09:05:00 UTC\n\
         podwire: gap from 2026-01-06 09:00:00 to 09:01:00 UTC: agent stopped\n"
    );
}

#[test]
fn totals_come_largest_first_in_every_format() {
    let agent = Agent::with(three_records());
    let rows = agent.run("flows --group-by namespace --group-by label:app -o json").json();
    assert_eq!((rows[0].get("namespace"), &rows[0]["bytes"]), (None, &json!(901_840)));
    assert_eq!((&rows[1]["label_app"], &rows[1]["connections"]), (&json!("cart"), &json!(2)));
    assert_eq!(
        agent.run("flows --group-by namespace -o csv").out,
        "namespace,bytes,packets,tx_bytes,rx_bytes,tx_packets,rx_packets,connections,overflow\n\
         ,901840,61,1840,900000,21,40,1,false\n\
         shop,56151,122,3680,52471,42,80,2,false\n"
    );
    assert_eq!(
        agent.run("flows --group-by namespace").out,
        "NAMESPACE   BYTES    SENT    RECV  PACKETS  CONNS\n\
         -          881KiB  1.8KiB  879KiB       61      1\n\
         shop        55KiB  3.6KiB   51KiB      122      2\n"
    );
}

#[test]
fn an_empty_csv_has_its_header() {
    let ran = Agent::with(vec![]).run("flows -o csv");
    assert!(ran.code == 0 && ran.out.starts_with("id,start,end,") && ran.out.lines().count() == 1, "{ran:?}");
}

#[test]
fn names_stay_text() {
    let name = " =a,\"b\x1b[2J\n\x7f\u{9b}\u{202e}";
    let agent = Agent::with(vec![record(json!({"owner": {"kind": "pod", "name": name, "process": name}}))]);
    for command in ["flows", "flows --group-by process,pod", "whois 192.0.2.11"] {
        for format in ["table", "json", "csv"] {
            let ran = agent.run(&format!("{command} -o {format}"));
            assert!(ran.out.contains("[2J") && !ran.out.contains("[2J\n"), "{ran:?}");
            assert!(!ran.out.contains(['\x1b', '\x7f', '\u{9b}', '\u{202e}']), "{ran:?}");
        }
    }
    assert_eq!(agent.run("flows -o json").json()[0]["owner"]["process"], name);
    let out = agent.run("flows --group-by process -o csv").out;
    let row = csv::Reader::from_reader(out.as_bytes()).into_records().next().unwrap().unwrap();
    assert!(row[0].starts_with("' =a,\"b"), "{row:?}");
}

#[test]
fn a_failed_query_prints_what_it_got_and_fails() {
    let ran =
        Agent::start(Script { records: three_records(), is_broken: true, ..Script::default() }).run("flows");
    assert_eq!((ran.code, ran.out.lines().count()), (2, 4));
    assert!(ran.err.ends_with("the agent could not answer: a slice is\\ndamaged\n"), "{ran:?}");
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let agent = Agent::with(vec![record(json!({})); 5000]);
    for line in ["flows", "flows -o json", "flows -o csv", "flows -f -o csv"] {
        let mut child = spawn(&agent, line);
        read_line(&mut child.stdout);
        child.stdout = None;
        let (code, err) = finish(child);
        assert_eq!((code, err.lines().count()), (Some(0), 1), "{line}: {err}");
    }
}

#[test]
fn a_follower_prints_as_things_happen_until_the_agent_stops() {
    let mut agent = Agent::with(vec![]);
    let mut child = spawn(&agent, "flows -f --proto udp -o json");
    assert!(read_line(&mut child.stderr).contains("following"));
    three_records().into_iter().for_each(|record| agent.emit(record));
    let interval: serde_json::Value = serde_json::from_str(&read_line(&mut child.stdout)).unwrap();
    assert_eq!((&interval["remote"], &interval["final"]), (&json!("10.96.0.10:53"), &json!(false)));
    agent.batches = None;
    assert_eq!(finish(child), (Some(0), "podwire: the agent has stopped\n".to_owned()));
}

#[test]
fn a_follower_fails_when_the_agent_dies() {
    let mut agent = Agent::with(vec![]);
    let mut child = spawn(&agent, "flows -f");
    read_line(&mut child.stderr);
    agent.runtime = None;
    let (code, err) = finish(child);
    assert!(code == Some(2) && err.contains("was cut short"), "{err}");
}

fn ids(ran: &Ran) -> String {
    assert_eq!(ran.code, 0, "{ran:?}");
    Vec::from_iter(ran.json().iter().map(|row| row["id"].as_str().unwrap().trim_start_matches('0'))).join(" ")
}

#[test]
fn rows_are_sorted_and_limited() {
    let agent = Agent::with(three_records());
    for (flags, expected) in [
        ("--sort bytes", "a3 a1 a2"),
        ("--sort received:asc --limit 2", "a2 a1"),
        ("--limit 1 --to-port 1-100", "a2"),
    ] {
        assert_eq!(ids(&agent.run(&format!("-o json flows {flags}"))), expected, "{flags}");
    }
    assert_eq!(
        agent.run("flows --group-by namespace --sort ports --distinct peers --limit 1 -o csv").out,
        "namespace,bytes,packets,tx_bytes,rx_bytes,tx_packets,rx_packets,connections,overflow,peers,ports,estimated\n\
         shop,56151,122,3680,52471,42,80,2,false,2,2,false\n"
    );
    for (flags, told) in [
        ("--sort size", "use one of bytes, sent"),
        ("--group-by pod --sort start", "connections, namespace, pod"),
        ("--distinct peers", "add --group-by"),
        ("--limit 0", "at least 1"),
        ("-f --limit 3", "need a window"),
    ] {
        let ran = agent.run(&format!("flows {flags}"));
        assert!(ran.code == 2 && ran.err.contains(told), "{flags}: {ran:?}");
    }
}

#[test]
fn a_filter_takes_its_values_from_a_file() {
    let agent = Agent::with(three_records());
    let many = |count: u32| {
        String::from_iter((0..count).map(|it| format!("{}\n", Ipv4Addr::from(0x6400_0000 + it))))
    };
    for (flags, file, expected) in [
        ("--ip @-", "\u{feff}# servers\r\n\r\n\"10.96.0.0/24\" ; SBL1\r\n203.0.113.5,\r\n".to_owned(), "a2"),
        ("--not --to-port @-", "22, 440-450".to_owned(), "a2"),
        ("--label @-", "app in (cart, web),!tier\n".to_owned(), "a1 a2"),
        ("--ip @-", many(49_999) + "10.96.0.10", "a2"),
    ] {
        assert_eq!(ids(&agent.feed(&format!("-o json flows {flags}"), file)), expected, "{flags}");
    }
    for (file, told) in [
        ("10.0.0.1\nweb\n".to_owned(), "-:2: \"web\" is not an address"),
        ("10.0.0.1\n10.0.0.2,10.0.0.3\n".to_owned(), "-:2: a line has several values"),
        ("# none yet\n".to_owned(), "has no value"),
        (many(50_001), "at most 50000 filter values"),
    ] {
        let ran = agent.feed("flows --ip @-", file);
        assert!(ran.code == 2 && ran.err.contains(told), "{ran:?}");
    }
}
