use std::fs;
use std::ops::ControlFlow;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use podwire_model::Query;
use podwire_store::{Start, Writer};

use crate::fixture::*;
use crate::tail::drain;

/// Three slices of an hour, each with a short connection. Connection 9 ends in the second.
pub(crate) fn three_hours() -> (History, Writer) {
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
    let rows = |writer: &Writer| drain(&mut writer.tail(Start::Oldest).unwrap(), 100).rows.len();

    let now = idle(&mut writer, 3000, 20);
    assert_eq!(seen(), (asked, vec![(1, 2)]));
    assert_eq!(rows(&writer), 50);
    idle(&mut writer, now, 6);
    assert_eq!(seen(), (window(0, HOUR), vec![(1, 50)]));
    assert_eq!(rows(&writer), 1);
}

#[test]
fn a_slice_is_packed_only_once_it_takes_no_more_corrections() {
    let (history, mut writer) = History::started();
    writer.write(&[ended(1, 1, 1, 1)], &[], at(1)).unwrap();
    idle(&mut writer, 1, 1);
    assert!(history.packed().is_empty());
    writer.write(&[ended(1, 1, 1, 20)], &[], at(HOUR + 301)).unwrap();
    catch_up(&mut writer.compactor());
    assert_eq!(history.packed()[0].metadata().unwrap().permissions().mode() & 0o777, 0o600);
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
    assert!(history.packed().is_empty());
}

#[test]
fn a_crash_before_or_after_the_rename_loses_and_repeats_nothing() {
    let (history, writer) = three_hours();
    let before = history.copy();
    catch_up(&mut writer.compactor());
    let packed = fs::read(history.dir.join("slice-00000001.parquet")).unwrap();
    for (name, bytes) in [("draft.pack", &packed[..3000]), ("slice-00000001.parquet", &packed)] {
        let crashed = before.copy();
        fs::write(crashed.dir.join(name), bytes).unwrap();
        assert_eq!(crashed.bytes(ALL_TIME), ALL);
        catch_up(&mut crashed.writer(2 * HOUR).compactor());
        assert_eq!(crashed.bytes(ALL_TIME), ALL);
        assert_eq!((crashed.slices().len(), crashed.packed().len()), (2, 1));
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
    assert_eq!((history.bytes(ALL_TIME), history.packed().len()), (ALL.to_vec(), 1));
}

#[test]
fn a_query_that_is_overtaken_by_the_compactor_sees_each_connection_once() {
    let (history, mut writer) = three_hours();
    writer.write(&[open(7, 7200, 7200, 1)], &[], at(2 * HOUR)).unwrap();
    let (mut ids, mut now) = (Vec::new(), 2 * HOUR);
    let read = history.reader.flows(&Query::default(), |record| {
        ids.extend(record.map(|record| record.id.0));
        now = idle(&mut writer, now, if record.is_some() { 13 } else { 0 });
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
fn a_query_opens_only_the_footers_that_it_needs() {
    let (history, mut writer) = three_hours();
    idle(&mut writer, 2 * HOUR, 3);
    garble(&history.packed()[0], "tx_bytes");
    assert_eq!(history.whois("192.0.2.11:2", "", 4000), "exact 2");
    assert_eq!(history.gaps(1, DAY), [""; 0]);
}
