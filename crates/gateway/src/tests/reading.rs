use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::Value;

use super::*;
use crate::MAX_KEPT;

fn one() -> [Connection; 1] {
    [connection("a", "10.0.0.11:4000", 1024, "198.51.100.7:22", (1000, 1002))]
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// The verdict, and the line that led to it.
fn outcome(contents: &[&[u8]]) -> String {
    let asked = question(Some(1024), None, 1001);
    match read(contents, &[asked]).map(|logs| History::of(&one()).follow(&logs, asked)) {
        Ok(traced) => {
            format!("{} by {:?}", traced.brief(), Vec::from_iter(traced.links.iter().map(|it| it.line)))
        }
        Err(error) => error.cause.to_string(),
    }
}

#[test]
fn every_way_to_save_a_log_gives_the_same_answer() {
    for (log, line) in [(cloud_nat(&one()), 1), (flow_log(&one(), true), 3), (flow_log(&one(), false), 2)] {
        let (head, tail) = log.as_bytes().split_at(50);
        let forms = [
            log.trim_end().into(),
            gzip(log.as_bytes()),
            [gzip(head), gzip(tail)].concat(),
            format!("\u{feff}{}\r\n", log.replace('\n', "\r\n")).into_bytes(),
            format!("\u{feff}{log}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            log.replace('\n', "\r").into(),
            log.repeat(2).into(),
        ];
        for form in forms {
            assert_eq!(outcome(&[&form, b"", &form]), format!("exact a by [{line}]"));
        }
    }
}

#[test]
fn gclouds_array_is_read_with_its_lines_across_many_buffers() {
    let other = json!({"textPayload": "{\"nat_ip\": \"192.0.2.1\"}", "timestamp": at(0)});
    let dropped =
        json!({"jsonPayload": {"allocation_status": "DROPPED", "connection": {}}, "timestamp": at(0)});
    let mut entries: Vec<_> = [other, dropped].into_iter().cycle().take(6000).collect();
    let before = format!("{:#}", json!(entries)).lines().count();
    entries.extend(cloud_nat(&one()).lines().map(|line| line.parse::<Value>().unwrap()));
    let log = format!("{:#}", json!(entries)).replace(": 1024", ": 1024.0").replace(": 4000", ": \"4000\"");
    assert_eq!(outcome(&[log.as_bytes()]), format!("exact a by [{before}]"));

    let files = files(&[&gzip(log.as_bytes()), flow_log(&one(), true).as_bytes()]);
    let paths = [0, 1].map(|place| files[place].path().to_owned());
    let addresses = crate::public_addresses(&paths, &mut |_, _| ()).unwrap();
    assert_eq!(Vec::from_iter(addresses.iter().map(ToString::to_string)), [PUBLIC]);
}

#[test]
fn cloudwatchs_times_and_a_format_as_it_is_set_are_read() {
    let stamped = |log: String| {
        log.lines().map(|line| format!("2026-01-06T09:16:40.000Z {line}\n")).collect::<String>()
    };
    assert_eq!(outcome(&[stamped(flow_log(&one(), false)).as_bytes()]), "exact a by [2]");
    let format: String = HEADER.split_whitespace().map(|name| format!("${{{name}}} ")).collect();
    let log = format + "\n" + &stamped(flow_log(&one(), true).replace(HEADER, ""));
    assert_eq!(outcome(&[log.as_bytes()]), "exact a by [3]");
}

#[test]
fn a_connections_lines_add_up_however_each_leg_is_cut() {
    let [whole] = one();
    let [inner, outer] = whole.legs(false);
    let halves = ["4 300", "6 700"].map(|counts| outer.replace("10 1000", counts)).concat();
    let bystander =
        Connection { bytes: 300, ..connection("b", "10.0.0.12:1", 1, "198.51.100.7:22", (1000, 1002)) };
    let all = [whole, bystander];
    let log = inner + &halves + &flow_log(&all[1..], false);
    History::of(&all).ask(&log, question(Some(1024), None, 1001)).assert("exact a", "");
}

#[test]
fn what_is_not_a_whole_log_is_refused_with_its_line() {
    let (json, custom) = (cloud_nat(&one()), flow_log(&one(), true));
    let cases: [(Vec<u8>, &str); 11] = [
        (json[..json.len() - 9].into(), "line 3: the file ends inside"),
        (json.replace(":1024", ":70000").into(), "line 1: the entry's nat_port"),
        (json.replace(".000Z", "").into(), "line 1: the entry's timestamp"),
        (b"{\"a\": 1}".into(), "it is JSON, but no entry"),
        (format!("{json}{{\"a\": \"{}", "x".repeat(70_000)).into(), "line 4: it is longer than 64KiB"),
        (gzip(json.as_bytes())[..100].into(), "its gzip data is cut short"),
        (custom.replace(HEADER, "").into(), "line 1: it is neither"),
        (custom.replace(" srcport", "").into(), "line 1: the flow log's format lacks srcport"),
        (custom.replace(" 4000 ", " ").into(), "line 2: it has 14 fields, and the header has 15"),
        (custom.replace(" 4000 ", " 4o00 ").into(), "line 2: \"4o00\" cannot be a flow log's srcport"),
        (vec![b'x'; 70_000], "line 1: it is longer than 64KiB"),
    ];
    for (bytes, message) in cases {
        assert!(outcome(&[&bytes]).starts_with(message), "{} is not {message}", outcome(&[&bytes]));
    }
}

#[test]
fn a_file_that_unpacks_without_end_is_refused() {
    let bomb = gzip(&[b' '; 1 << 20]).repeat(1000);
    assert!(outcome(&[&bomb]).starts_with("it unpacks to over 250 times"));
}

#[test]
fn old_entries_make_room_and_too_many_that_fit_are_refused() {
    let crowd = |port: u16, second: i64| -> Vec<Connection> {
        let numbered =
            |it| connection("b", &format!("10.0.0.12:{it}"), port, "198.51.100.8:22", (second, second));
        (0..=MAX_KEPT).map(numbered).collect()
    };
    assert_eq!(
        outcome(&[cloud_nat(&one()).as_bytes(), cloud_nat(&crowd(7, 10)).as_bytes()]),
        "exact a by [1]"
    );
    assert!(outcome(&[cloud_nat(&crowd(1024, 1000)).as_bytes()]).starts_with("over 5000 entries fit"));
    assert!(outcome(&[flow_log(&crowd(7, 1000), true).as_bytes()]).starts_with("over 10000 lines"));
}

#[test]
fn no_damage_causes_a_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    for log in [cloud_nat(&one()), flow_log(&one(), true), flow_log(&one(), false)] {
        let refused = (0..200).filter(|_| {
            let (mut bytes, place) = (log.clone().into_bytes(), random.usize(..log.len() - 3));
            let junk: [&[u8]; 8] = [b"", b"-", b" ", b"\n", b"\xff", b"99999999999999999999", b"\"", b"}"];
            bytes.splice(place..place + random.usize(..3), junk[random.usize(..8)].iter().copied());
            !outcome(&[&bytes]).contains(" by [")
        });
        assert!((1..200).contains(&refused.count()));
    }
}
