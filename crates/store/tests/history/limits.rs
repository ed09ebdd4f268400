use std::time::Duration;

use podwire_store::{Limits, Writer};

use crate::fixture::*;

const TWO_HOURS: Limits = Limits { retention: Duration::from_secs(7200), ..ROOMY };

#[test]
fn retention_deletes_old_slices_and_an_idle_connection_outlives_them() {
    let history = History::new();
    let mut writer = Writer::open(&history.dir, TWO_HOURS, at(0)).unwrap();
    writer.write(&[open(1, 1, 1, 5), ended(2, 1, 1, 7)], &[], at(1)).unwrap();
    (1..=120).for_each(|minute| writer.write(&[], &[], at(minute * 60)).unwrap());
    assert_eq!(history.bytes(ALL_TIME), [(1, 5), (2, 7)]);

    (121..=245).for_each(|minute| writer.write(&[], &[], at(minute * 60)).unwrap());
    assert_eq!(history.bytes(ALL_TIME), [(1, 0)]);
    assert_eq!(history.gaps(0, DAY), ["0..7200 before the history began"]);
    drop(writer);
    assert_eq!(history.writer(5 * HOUR).unfinished().unwrap(), [open(1, 1, 1, 5)]);
}

#[test]
fn downtime_counts_towards_retention() {
    let (history, mut writer) = History::started();
    writer.write(&[ended(1, 1, 1, 1)], &[], at(1)).unwrap();
    writer.close(at(2)).unwrap();
    let mut writer = history.writer(15 * DAY);
    writer.write(&[], &[], at(15 * DAY + HOUR)).unwrap();
    assert_eq!(history.flows(ALL_TIME), []);
    assert_eq!(history.reader.summary().unwrap().history_from, at(15 * DAY));
}

#[test]
fn a_clock_that_is_far_ahead_at_boot_and_then_corrected_expires_nothing() {
    let (history, mut writer) = History::started();
    writer.write(&[ended(1, 1, 1, 1)], &[], at(1)).unwrap();
    writer.close(at(2)).unwrap();
    let mut writer = history.writer(900 * DAY);
    for now in [900 * DAY + 10, 20, HOUR, 2 * HOUR, 3 * HOUR] {
        writer.write(&[], &[], at(now)).unwrap();
    }
    assert_eq!(history.flows(ALL_TIME).len(), 1);
}

#[test]
fn a_clock_stepped_by_years_either_way_expires_nothing() {
    let (history, mut writer) = History::started();
    for (id, now) in (1..).zip([1, HOUR, 900 * DAY, 900 * DAY + HOUR, -900 * DAY, HOUR - 900 * DAY, 3 * HOUR])
    {
        writer.write(&[ended(id, now, now, 1), open(0, 1, now, 1)], &[], at(now)).unwrap();
    }
    writer.write(&[ended(0, 1, -5, 0)], &[], at(3 * HOUR)).unwrap();
    let records = history.flows(ALL_TIME);
    assert_eq!((records.len(), records[7].end, records[7].counts), (8, Some(at(1)), sent(7)));
}

#[test]
fn max_disk_holds_and_what_is_left_is_whole() {
    let (history, max_disk) = (History::new(), 1 << 20);
    let mut writer = Writer::open(&history.dir, Limits { max_disk, ..ROOMY }, at(0)).unwrap();
    let mut change = ended(0, 0, 0, 1);
    for now in 1..=100 {
        change.record.start = at(now);
        (change.record.end, change.last_seen) = (Some(at(now)), at(now));
        let next = |_| {
            change.record.id.0 += 1;
            change.clone()
        };
        writer.write(&(0..300).map(next).collect::<Vec<_>>(), &[], at(now)).unwrap();
        let on_disk = history.bytes_on_disk();
        assert!(on_disk <= max_disk + 100, "{on_disk} bytes at {now}");
    }
    let summary = history.reader.summary().unwrap();
    assert!(summary.history_from > at(0) && summary.disk_bytes > max_disk / 2, "{summary:?}");
    let seconds = at(101).since(summary.history_from).as_secs();
    assert_eq!(history.flows(ALL_TIME).len() as u64, seconds * 300);
}
