use std::fs;
use std::ops::ControlFlow;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use podwire_model::Query;
use podwire_store::Writer;

use crate::fixture::*;

/// Three slices of an hour, each with a short connection. Connection 9 ends in the second.
fn three_hours() -> (History, Writer) {
    let (history, mut writer) = History::started();
    writer
        .write(&[of("a", 1, ended(1, 100, 100, 1)), of("a", 9, open(9, 100, 100, 10))], &[], at(200))
        .unwrap();
    let changes = [of("a", 2, ended(2, 4000, 4000, 1)), of("a", 9, ended(9, 100, 4000, 10))];
    [HOUR - 1, HOUR].into_iter().for_each(|now| writer.write(&[], &[], at(now)).unwrap());
    writer.write(&changes, &[], at(4000)).unwrap();
    writer.write(&[of("a", 3, ended(3, 7200, 7200, 1))], &[], at(2 * HOUR)).unwrap();
    (history, writer)
}

const ALL: [(u64, u64); 4] = [(1, 1), (2, 1), (3, 1), (9, 20)];

#[test]
fn counts_are_by_the_minute_for_a_day_and_then_by_the_hour() {
    let (history, mut writer) = History::started();
    (1..=50).for_each(|minute| writer.write(&[open(1, 60, minute * 60, 1)], &[], at(minute * 60)).unwrap());
    writer.write(&[ended(1, 60, 3000, 0)], &[], at(3000)).unwrap();
    let asked = window(600, 720);
    let seen = || (history.reader.align(asked).unwrap(), history.bytes(asked));
    let size = || number(&history.with_extension("pack")[0], "SELECT sum(length(data)) FROM blocks");

    let now = idle(&mut writer, 3000, 20);
    assert_eq!(seen(), (asked, vec![(1, 2)]));
    let packed = size();
    idle(&mut writer, now, 6);
    assert_eq!(seen(), (window(0, HOUR), vec![(1, 50)]));
    assert!(size() < packed / 5);
}

#[test]
fn a_slice_is_packed_only_once_it_takes_no_more_corrections() {
    let (history, mut writer) = History::started();
    writer.write(&[ended(1, 1, 1, 1)], &[], at(1)).unwrap();
    idle(&mut writer, 1, 1);
    assert!(history.with_extension("pack").is_empty());
    writer.write(&[ended(1, 1, 1, 20)], &[], at(HOUR + 301)).unwrap();
    catch_up(&mut writer.compactor());
    assert_eq!(history.with_extension("pack")[0].metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(
        (history.bytes(ALL_TIME), history.whois("192.0.2.11", "", 31)),
        (vec![(1, 21)], "exact 1".into())
    );
}

#[test]
fn a_compactor_rests_when_it_is_stopped_or_its_writer_is_gone() {
    let (history, writer) = three_hours();
    let mut compactor = writer.compactor();
    assert!(!compactor.step(&AtomicBool::new(true)).unwrap());
    drop(writer);
    assert!(!compactor.step(&AtomicBool::new(false)).unwrap());
    assert!(history.with_extension("pack").is_empty());
}

#[test]
fn a_crash_before_or_after_the_rename_loses_and_repeats_nothing() {
    let (history, writer) = three_hours();
    let before = history.copy();
    catch_up(&mut writer.compactor());
    let packed = fs::read(history.dir.join("slice-00000001.pack")).unwrap();
    for (name, bytes) in [("draft.pack", &packed[..3000]), ("slice-00000001.pack", &packed)] {
        let crashed = before.copy();
        fs::write(crashed.dir.join(name), bytes).unwrap();
        assert_eq!(crashed.bytes(ALL_TIME), ALL);
        catch_up(&mut crashed.writer(2 * HOUR).compactor());
        assert_eq!(crashed.bytes(ALL_TIME), ALL);
        assert_eq!((crashed.slices().len(), crashed.with_extension("pack").len()), (2, 1));
    }
}

#[test]
fn a_failed_rewrite_changes_nothing_and_is_tried_again() {
    let (history, writer) = three_hours();
    let (mut compactor, obstacle) = (writer.compactor(), history.dir.join("draft.pack"));
    fs::create_dir(&obstacle).unwrap();
    let message = compactor.step(&AtomicBool::new(false)).unwrap_err().to_string();
    assert!(message.starts_with(&format!("cannot open {}", obstacle.display())), "{message}");
    fs::remove_dir(&obstacle).unwrap();
    catch_up(&mut compactor);
    assert_eq!((history.bytes(ALL_TIME), history.with_extension("pack").len()), (ALL.to_vec(), 1));
}

#[test]
fn a_query_that_is_overtaken_by_the_compactor_sees_each_connection_once() {
    let (history, mut writer) = three_hours();
    writer.write(&[open(7, 7200, 7200, 1)], &[], at(2 * HOUR)).unwrap();
    let (mut ids, mut now) = (Vec::new(), 2 * HOUR);
    let read = history.reader.flows(&Query::default(), |record| {
        ids.extend(record.map(|record| record.id.0));
        now = idle(&mut writer, now, 13);
        ControlFlow::Continue(())
    });
    assert_eq!((read.is_ok(), ids), (true, vec![1, 2, 9, 3, 7]));
}

#[test]
fn readers_beside_a_busy_writer_and_compactor_miss_and_repeat_nothing() {
    let (history, mut writer) = History::started();
    let (mut compactor, stop) = (writer.compactor(), AtomicBool::new(false));
    thread::scope(|scope| {
        let writing = scope.spawn(|| {
            for n in 1..=120 {
                let now = n as i64 * HOUR / 2;
                writer.write(&[ended(n, now, now, 1), open(0, 0, now, 1)], &[], at(now)).unwrap();
            }
        });
        scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                compactor.step(&stop).unwrap();
                thread::yield_now();
            }
        });
        let mut seen = Vec::new();
        let reading = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            while !writing.is_finished() {
                seen.push((
                    history.bytes(ALL_TIME),
                    history.totals(ALL_TIME, "", "pod"),
                    history.gaps(1, 3 * DAY),
                ));
            }
        }));
        stop.store(true, Ordering::Relaxed);
        reading.unwrap();
        for (bytes, totals, gaps) in seen {
            let count = bytes.len().saturating_sub(1) as u64;
            assert!(
                bytes.is_empty()
                    || bytes.iter().copied().eq([(0, count)].into_iter().chain((1..=count).map(|n| (n, 1)))),
                "{bytes:?}"
            );
            assert!(
                totals.iter().all(|total| total.sum.bytes == 2 * (total.sum.connections - 1)),
                "{totals:?}"
            );
            assert_eq!(gaps, [""; 0]);
        }
    });
}

#[test]
fn damage_that_a_query_or_the_compactor_finds_stays_a_gap_after_a_restart() {
    for (is_packed, by_query) in [(false, false), (false, true), (true, false), (true, true)] {
        let (history, mut writer) = three_hours();
        writer.set_addresses(&["192.0.2.11".parse().unwrap()], &[]);
        let now = idle(&mut writer, 2 * HOUR, i64::from(is_packed));
        if is_packed {
            sql(
                &history.dir.join("slice-00000002.pack"),
                "UPDATE blocks SET data = unhex('01' || substr(hex(data), 3))",
            );
        } else {
            sql(&history.dir.join("slice-00000002.db"), "DELETE FROM parties");
        }
        if by_query {
            assert_eq!(history.whois("192.0.2.11:2", "", 4000), "not-recorded");
        } else {
            idle(&mut writer, now, 26);
        }
        assert!(history.dir.join("slice-00000002.damaged").exists());
        drop(writer);

        let history = history.copy();
        let _writer = history.writer(2 * DAY);
        assert!(history.gaps(4000, 4001)[0].ends_with("..7200 a history file is damaged or missing"));
        // Connection 9 had its last row in the lost slice, and that must not read as "none".
        let answers = [1, 5, 9].map(|port| history.whois(&format!("192.0.2.11:{port}"), "", 100));
        assert_eq!(answers, ["exact 1", "none", "not-recorded"]);
    }
}

#[test]
fn no_overwritten_page_of_a_packed_slice_gives_a_wrong_answer() {
    let (whole, writer) = three_hours();
    catch_up(&mut writer.compactor());
    let bytes = fs::read(&whole.with_extension("pack")[0]).unwrap();
    for page in 0..bytes.len() / 1024 {
        let (history, mut bytes) = (whole.copy(), bytes.clone());
        bytes[page * 1024..][..1024].fill(0xa5);
        fs::write(&history.with_extension("pack")[0], bytes).unwrap();
        let answer = history.whois("192.0.2.11:1", "", 100);
        assert!(["exact 1", "not-recorded"].contains(&answer.as_str()), "page {page}: {answer}");
        let is_whole = history.totals(ALL_TIME, "", "pod")[0].sum.bytes == 23;
        assert!(is_whole || !history.gaps(100, 101).is_empty(), "page {page}");
    }
}

#[test]
fn a_query_opens_only_the_slices_that_it_needs() {
    let (history, mut writer) = three_hours();
    idle(&mut writer, 2 * HOUR, 3);
    sql(&history.dir.join("slice-00000001.pack"), "DROP TABLE blocks; DROP TABLE holdings");
    assert_eq!(history.whois("192.0.2.11:2", "", 4000), "exact 2");
    assert!(history.with_extension("damaged").is_empty());
}
