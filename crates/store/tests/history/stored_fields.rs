//! The folder of format 1 that has every field of a record in every form of a slice, as a kill left it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use podwire_model::{Change, Direction, Field, FlowId, Kind, Outcome, Proto, Question, Record, When};
use podwire_store::{Start, Writer};
use serde_json::json;

use crate::fixture::*;
use crate::tail::drain;

/// When the same traffic begins in the compacted slice, in the packed one, and in the one of rows.
const ROUNDS: [i64; 3] = [100, 26 * HOUR + 100, 27 * HOUR + 400];
const KILLED: i64 = ROUNDS[2] + 130;
const STILL_OPEN: u64 = 7;
const LOST: &str = "a table was full";
/// The rows' sequence numbers as they were first given out. Exporters' cursors hold them.
const SEQUENCE: &str = "sequence.txt";

// Not the model's own lists, which may grow.
const OWNERS: [Kind; 6] =
    [Kind::Pod, Kind::Container, Kind::Attachment, Kind::Unit, Kind::Process, Kind::Unknown];
const PEERS: [Kind; 5] = [Kind::Pod, Kind::Service, Kind::Node, Kind::Range, Kind::External];
const DIRECTIONS: [Direction; 4] = [Direction::Out, Direction::In, Direction::Forward, Direction::Unknown];
const OUTCOMES: [Outcome; 3] = [Outcome::Established, Outcome::Refused, Outcome::NoReply];

fn stored_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/format-1-fields")
}

/// No two of its fields are alike, so none can be read as another.
fn with_every_field(began: i64, nth: usize) -> Change {
    let party = |end: &str, kind: Kind, pid: usize| {
        let text = |field: &str| format!("{end}-{field}");
        json!({
            "kind": kind, "namespace": text("namespace"), "name": text("näme"), "uid": text("uid"),
            "container": text("container"), "runtime": text("runtime"), "labels": {"app": text("label")},
            "workload": text("workload"), "workload_kind": text("kind"), "service": text("service"),
            "service_namespace": text("space"), "zone": text("zone"), "region": text("region"),
            "namespace_labels": {"team": text("team")}, "ports": [{"name": text("port"), "port": 8, "proto": "udp"}],
            "host_network": nth == 6, "pid": pid, "process": text("process"), "node": text("node"),
            "watched": end == "peer" && nth == 5,
        })
    };
    let end = |host: usize| match nth < 6 {
        true => format!("198.51.100.{host}:{}", 1000 * host + nth),
        false => format!("[2001:db8::{host}]:{}", 1000 * host + nth),
    };
    let (start, last_seen) = (at(began) + Duration::from_millis(nth as u64), at(began + 2));
    let record = json!({
        "id": id(began, nth as u64), "start": start, "end": last_seen, "cluster": "east", "node": "n1",
        "proto": if nth < 8 { "tcp" } else { "udp" }, "direction": DIRECTIONS[nth % 4], "outcome": OUTCOMES[nth % 3],
        "owner": party("owner", OWNERS[nth % 6], 4121), "peer": party("peer", PEERS[nth % 5], 77),
        "local": end(1), "remote": end(2), "outside": end(3), "backend": end(4), "origin": end(5),
        "dns": "web.example", "tx_bytes": 5_000_000_000_u64, "rx_bytes": 70_000, "tx_packets": 300, "rx_packets": 4,
        "unresolved": nth == 9, "peer_unresolved": nth == 10, "tunnel": nth == 11,
    });
    Change { record: serde_json::from_value(record).unwrap(), last_seen, anchor: None }
}

fn id(began: i64, nth: u64) -> FlowId {
    FlowId(100 * began as u64 + nth)
}

/// Those that are written once.
fn short_ones(began: i64) -> Vec<Change> {
    let mut bare = ended(id(began, 20).0, began, began + 1, 0);
    let record = &mut bare.record;
    (record.local.port, record.remote.port, record.outside) = (None, None, None);
    (record.proto, record.counts) = (Proto::ICMP, None);
    (0..12).map(|nth| with_every_field(began, nth)).chain([bare]).collect()
}

/// It has a row in each of three minutes.
fn long_one(began: i64, tx_bytes: u64) -> Change {
    ended(id(began, 21).0, began, began + 130, tx_bytes)
}

/// It changes after its last row was sealed.
fn corrected(began: i64, outcome: Outcome, tx_bytes: u64) -> Change {
    let mut change = ended(id(began, 22).0, began, began + 2, tx_bytes);
    change.record.outcome = outcome;
    change
}

fn still_open() -> Change {
    open(STILL_OPEN, KILLED, KILLED, 9)
}

/// What was written, by id.
fn written() -> Vec<Record> {
    let mut changes = vec![still_open()];
    for began in ROUNDS {
        changes.extend(short_ones(began));
        changes.extend([long_one(began, 123), corrected(began, Outcome::Refused, 15)]);
    }
    changes.into_iter().map(|change| change.record).collect()
}

fn sequence(writer: &Writer) -> String {
    let mut text = String::new();
    for row in drain(&mut writer.tail(Start::Oldest).unwrap(), 100).rows {
        let (seq, record) = (row.interval.seq, row.interval.record);
        if record.id != FlowId(STILL_OPEN) {
            text += &format!("{seq} {} {}\n", record.id, record.counts.unwrap_or_default().tx_bytes);
        }
    }
    text
}

fn assert_is_whole(history: &History) {
    let (written, mut read) = (written(), history.flows(ALL_TIME));
    read.sort_by_key(|record| record.id);
    assert_eq!(read, written);
    for record in &written {
        let when = Some(When::new(record.start, Duration::ZERO));
        let answer = history.ask(&Question { address: Some(record.seen_as()), when, ..Question::default() });
        assert!(answer.matches.contains(record), "{record:?} is not in {answer:?}");
    }
    for by in Field::ALL.iter().map(|field| field.name()).chain(["label:app"]) {
        assert_eq!(history.totals(ALL_TIME, "", by), added_up(&written, "", by), "by {by}");
    }
    for began in ROUNDS {
        let (from, to) = (began + 3, began + 4);
        assert_eq!(history.gaps(from, to), [format!("{from}..{to} {LOST}")]);
    }
}

#[test]
fn every_field_of_the_stored_folder_is_read_and_carried_on() {
    let history = History::copy_of(&stored_folder());
    assert_is_whole(&history);

    let mut writer = history.writer(KILLED);
    assert_eq!(writer.unfinished().unwrap(), [still_open()]);
    assert_eq!(sequence(&writer), fs::read_to_string(history.dir.join(SEQUENCE)).unwrap());
    catch_up(&mut writer.compactor());
    assert_eq!(
        (history.packed().len(), history.with_extension("pack").len(), history.with_extension("db").len()),
        (3, 0, 0)
    );
    assert_is_whole(&history);
    assert_eq!(sequence(&writer), fs::read_to_string(history.dir.join(SEQUENCE)).unwrap());
    // A day later all is compacted, by today's code from the stored rows.
    idle(&mut writer, KILLED, 26);
    assert_is_whole(&history);
}

#[test]
fn it_answers_from_a_read_only_disk() {
    History::copy_of(&stored_folder()).read_only(assert_is_whole);
}

#[test]
fn a_cursor_of_format_1_goes_on_from_its_row_before_and_after_the_migration() {
    let expected = fs::read_to_string(stored_folder().join(SEQUENCE)).unwrap();
    let numbers: Vec<u64> =
        expected.lines().map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect();
    let history = History::copy_of(&stored_folder());
    let writer = history.writer(KILLED);
    for _ in ["before", "after"] {
        for (nth, &seq) in numbers.iter().enumerate().step_by(4) {
            let rest = drain(&mut writer.tail(Start::After { seq, time: at(0) }).unwrap(), 7);
            assert_eq!(
                (Vec::from_iter(rest.rows.iter().map(|row| row.interval.seq)), rest.lost),
                (numbers[nth + 1..].to_vec(), vec![])
            );
        }
        catch_up(&mut writer.compactor());
    }
}

/// A kill leaves the files of one step, with any of those of the next: a draft, the new file, or its old ones not all gone.
#[test]
fn a_kill_at_any_point_of_the_migration_loses_and_repeats_nothing() {
    let history = History::copy_of(&stored_folder());
    let mut steps = vec![history.copy()];
    let writer = history.writer(KILLED);
    steps.push(history.copy());
    while writer.compactor().step(&false.into()).unwrap() {
        steps.push(history.copy());
    }
    assert_eq!(steps.len(), 5);
    for (before, after) in steps.iter().zip(&steps[1..]) {
        let is_new = |file: &PathBuf| !before.dir.join(file.file_name().unwrap()).exists();
        let mut new: Vec<_> = after.files().into_iter().filter(is_new).collect();
        // A part is written before the log that names it.
        new.sort_by_key(|file| file.extension().is_some_and(|it| it == "log"));
        for arrived in 0..=new.len() {
            let killed = before.copy();
            fs::write(killed.dir.join("format"), "2\n").unwrap();
            ["draft", "draft.pack"]
                .iter()
                .for_each(|draft| fs::write(killed.dir.join(draft), "PAR1").unwrap());
            new[..arrived]
                .iter()
                .for_each(|file| _ = fs::copy(file, killed.dir.join(file.file_name().unwrap())).unwrap());
            assert_eq!(killed.flows(ALL_TIME), steps[0].flows(ALL_TIME));
            let writer = killed.writer(KILLED);
            catch_up(&mut writer.compactor());
            assert_eq!(killed.flows(ALL_TIME), steps[0].flows(ALL_TIME));
            assert_eq!(sequence(&writer), fs::read_to_string(killed.dir.join(SEQUENCE)).unwrap());
            assert_eq!(
                [killed.with_extension("pack"), killed.with_extension("db"), killed.with_extension("db-wal")]
                    .concat(),
                [] as [PathBuf; 0]
            );
        }
    }
}
