use std::fs;

use podwire_model::Gap;

use crate::fixture::*;

#[test]
fn the_time_before_the_history_and_between_runs_is_a_gap() {
    let (history, writer) = History::started();
    writer.close(at(100)).unwrap();
    assert_eq!(history.gaps(50, 500), ["100..500 agent stopped"]);
    let _writer = history.writer(200);
    assert_eq!(history.gaps(-50, 500), ["-50..0 before the history began", "100..200 agent stopped"]);
    assert!(history.gaps(1, 100).is_empty());
    let summary = history.reader.summary().unwrap();
    assert_eq!((summary.history_from, summary.gaps.len()), (at(0), 1));
}

#[test]
fn an_idle_writer_leaves_the_slice_alone_and_its_kill_leaves_a_tight_gap() {
    let (history, mut writer) = History::started();
    writer.write(&[open(1, 1, 1, 5)], &[], at(60)).unwrap();
    let log = history.slices().remove(0);
    let before = fs::read(&log).unwrap();
    (61..=900).for_each(|now| writer.write(&[], &[], at(now)).unwrap());
    assert!(fs::read(&log).unwrap() == before);

    let killed = history.copy();
    assert_eq!(killed.bytes(ALL_TIME), [(1, 5)]);
    assert_eq!(killed.gaps(1, 950), ["898..950 agent stopped"]);
    let _writer = killed.writer(1000);
    assert_eq!(killed.gaps(1, 2000), ["898..1000 agent stopped"]);
}

#[test]
fn a_power_cut_that_loses_a_commit_widens_the_gap() {
    let (history, mut writer) = History::started();
    writer.write(&[ended(1, 10, 10, 1)], &[], at(10)).unwrap();
    let after_the_cut = history.copy();
    writer.write(&[ended(2, 20, 20, 1)], &[], at(30)).unwrap();
    fs::copy(history.dir.join("covered"), after_the_cut.dir.join("covered")).unwrap();
    let _writer = after_the_cut.writer(100);
    assert_eq!(after_the_cut.gaps(1, 200), ["8..100 agent stopped"]);
}

#[test]
fn a_long_overload_is_one_gap() {
    let (history, mut writer) = History::started();
    let gap = |from, to, reason: &str| Gap { from: at(from), to: at(to), reason: reason.into() };
    for now in HOUR - 5..HOUR + 5 {
        writer.write(&[], &[gap(now - 1, now, "overflow"), gap(now, now, "dropped")], at(now)).unwrap();
    }
    writer.write(&[], &[gap(3700, 3701, "overflow")], at(3701)).unwrap();
    assert_eq!(history.gaps(1, DAY), ["3594..3604 overflow", "3595..3604 dropped", "3700..3701 overflow"]);
}

#[test]
fn very_many_gaps_are_widened_rather_than_dropped() {
    let (history, mut writer) = History::started();
    let gaps: Vec<_> =
        (1..=500).map(|n| Gap { from: at(n * 5), to: at(n * 5), reason: "x".into() }).collect();
    writer.write(&[], &gaps, at(2500)).unwrap();
    let stored = history.gaps(1, DAY);
    assert_eq!((stored.len(), stored[255].as_str()), (256, "1280..2500 x"));
}
