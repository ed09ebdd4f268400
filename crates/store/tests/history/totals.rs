use std::net::Ipv4Addr;

use podwire_model::{Endpoint, Total};

use crate::fixture::*;

#[test]
fn a_connection_that_lives_through_several_slices_counts_once() {
    let (history, mut writer) = History::started();
    for hour in 0..4 {
        let now = hour * HOUR + 10;
        let changes = [of("a", 40_000, ended(hour as u64, now, now, 1)), open(8, 10, now, 20)];
        writer.write(&changes, &[], at(now)).unwrap();
    }
    writer.write(&[ended(8, 10, 3 * HOUR + 20, 0)], &[], at(3 * HOUR + 20)).unwrap();
    idle(&mut writer, 3 * HOUR + 20, 2);
    let windows = [ALL_TIME, window(HOUR, 3 * HOUR)];
    let records = windows.map(|window| history.flows(window));
    assert_eq!(records.each_ref().map(Vec::len), [5, 3]);

    for by in
        ["namespace", "pod,container,label:app", "owner,process", "peer-pod,proto,direction", "port", "peer"]
    {
        for conditions in ["", "namespace=shop", "not-pod=a/ proto=tcp", "port=80", "to-ip=192.0.2.0/24"] {
            for (window, records) in windows.iter().zip(&records) {
                assert_eq!(history.totals(*window, conditions, by), added_up(records, conditions, by));
            }
        }
    }
}

#[test]
fn over_time_bytes_count_when_they_moved_and_a_connection_when_it_began() {
    let (history, mut writer) = History::started();
    for (now, bytes) in [(10, 1), (70, 20), (HOUR + 10, 300)] {
        writer.write(&[open(1, 10, now, bytes)], &[], at(now)).unwrap();
    }
    let steps = |window, by| {
        let minute = |total: &Total| total.fields["time"].to_string()[11..16].to_owned();
        let totals = history.totals(window, "", by);
        Vec::from_iter(
            totals.iter().map(|it| format!("{} {} {}", minute(it), it.sum.bytes, it.sum.connections)),
        )
    };
    let by_minute = ["08:00 1 1", "08:01 20 0", "09:00 300 0"];
    assert_eq!(steps(ALL_TIME, "time:1m"), by_minute);
    assert_eq!(steps(window(60, 120), "time:1m"), ["08:00 0 1", "08:01 20 0"]);

    writer.write(&[ended(1, 10, HOUR + 20, 0)], &[], at(HOUR + 20)).unwrap();
    let now = idle(&mut writer, HOUR + 20, 2);
    assert_eq!(steps(ALL_TIME, "time:1m"), by_minute);
    idle(&mut writer, now, 24);
    assert_eq!(steps(ALL_TIME, "time:1h"), ["08:00 21 1", "09:00 300 0"]);
}

#[test]
fn a_scan_takes_little_room_and_leaves_the_sums_whole() {
    let (history, mut writer) = History::started();
    let probe = |n: u16| {
        let mut change = ended(n.into(), 1, 1, 60);
        change.record.remote = Endpoint::new(Ipv4Addr::from(0xc612_0000 + u32::from(n)).into(), Some(n));
        change
    };
    writer.write(&(0..20_000).map(probe).collect::<Vec<_>>(), &[], at(1)).unwrap();
    idle(&mut writer, 1, 2);

    assert!(history.packed()[0].metadata().unwrap().len() < 20_000 * 20);
    for (by, groups) in [("pod", 1), ("port", 20_000)] {
        let totals = history.totals(ALL_TIME, "", by);
        assert_eq!((totals.len(), totals.iter().map(|total| total.sum.bytes).sum()), (groups, 1_200_000));
    }
}

#[test]
fn two_threads_add_up_what_one_does() {
    let (_history, mut writer) = History::started();
    let first = ended(0, 1, 1, 60);
    for second in 1..=40 {
        let call = |n: u64| {
            let mut change = first.clone();
            (change.record.id, change.anchor) = (podwire_model::FlowId(second * 10_000 + n), None);
            change.record.remote.port = Some((n % 7) as u16 + 1);
            change
        };
        writer.write(&Vec::from_iter((0..10_000).map(call)), &[], at(1)).unwrap();
    }
    idle(&mut writer, 1, 2);

    let by_port = query(ALL_TIME, "", "port,time:1m");
    let [one, two] = [writer.reader(), writer.reader().with_a_spare_core()]
        .map(|reader| Vec::from_iter(reader.totals(&by_port, &mut go_on).unwrap().finish()));
    assert_eq!(one, two);
    assert_eq!((two.len(), two.iter().map(|total| total.sum.bytes).sum()), (7, 400_000 * 60));
}

#[test]
fn an_owner_named_just_after_its_slice_ends_gets_all_its_bytes() {
    let (history, mut writer) = History::started();
    writer.write(&[of("guess", 1, open(1, HOUR - 70, HOUR - 70, 1))], &[], at(HOUR - 1)).unwrap();
    writer.write(&[ended(1, HOUR - 70, HOUR, 20)], &[], at(HOUR)).unwrap();
    let expected = added_up(&[ended(1, 0, 0, 21).record], "", "namespace");
    history
        .in_each_form(&mut writer, HOUR, || assert_eq!(history.totals(ALL_TIME, "", "namespace"), expected));
}
