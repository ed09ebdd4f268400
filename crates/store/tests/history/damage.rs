//! Files that are damaged or deleted, with an agent and without one.

use std::fs;
use std::ops::ControlFlow;

use podwire_model::{Change, Query, Record};
use podwire_store::{Error, Start};

use crate::compaction::three_hours;
use crate::faults::three_slices;
use crate::fixture::*;
use crate::tail::drain;

const DAMAGED: &str = "a history file is damaged or missing";

/// A compacted slice with an evicted tenant's traces comes from the stored folder. Then a packed one, a part and a log.
fn in_every_form() -> History {
    const START: i64 = 29 * HOUR;
    let history = History::copy_of(&crate::stored::stored_folder());
    let mut writer = history.writer(START);
    let mut id = 100;
    for now in (START..START + HOUR + 1500).step_by(30) {
        id += 1;
        let changes =
            [of("shop", id as u16, ended(id, now - 3, now, id)), of("bank", 9, open(9, START, now, 7))];
        writer.write(&changes, &[], at(now)).unwrap();
    }
    catch_up(&mut writer.compactor());
    writer.close(at(START + HOUR + 1500)).unwrap();
    assert!(["parquet", "part", "log"].iter().all(|form| !history.with_extension(form).is_empty()));
    history
}

#[test]
fn no_flipped_bit_changes_an_answer_silently() {
    let whole = in_every_form();
    let (records, totals) = (whole.flows(ALL_TIME), whole.totals(ALL_TIME, "", "pod,port"));
    let about = |record: &Record| {
        question(&record.seen_as().to_string(), "", (record.start.millis() - at(0).millis()) / 1000, 1)
    };
    let mut questions: Vec<_> = records.iter().step_by(20).map(about).collect();
    questions.push(question("192.0.2.11:10007", "", 100, 30));
    let answers: Vec<_> = questions.iter().map(|question| whole.ask(question)).collect();

    let mut random = fastrand::Rng::with_seed(5);
    let files: Vec<_> = whole.files().into_iter().filter(|file| !file.ends_with("lock")).collect();
    let (flips, mut noticed) = (if std::env::var_os("PODWIRE_FULL").is_some() { 3000 } else { 250 }, 0);
    for file in files.iter().cycle().take(flips) {
        let (history, bit) = (whole.copy(), random.usize(..8 * file.metadata().unwrap().len() as usize));
        flip(&history.dir.join(file.file_name().unwrap()), bit);
        let case = format!("bit {bit} of {}", file.display());
        if matches!(history.reader.summary(), Err(Error::NewerFormat { .. })) && file.ends_with("format") {
            continue;
        }
        let is_told = |window| history.reader.gaps(window).unwrap().iter().any(|gap| gap.reason == DAMAGED);
        for (question, expected) in questions.iter().zip(&answers) {
            let answer = history.ask(question);
            let has_a_gap = answer.gaps.iter().any(|gap| gap.reason == DAMAGED);
            assert!(answer == *expected || has_a_gap, "{case}: {answer:?}");
            assert!(
                answer.matches.iter().all(|it| expected.matches.iter().any(|known| is_alike(it, known))),
                "{case}"
            );
        }
        assert!(history.totals(ALL_TIME, "", "pod,port") == totals || is_told(ALL_TIME), "{case}");
        let read = history.flows(ALL_TIME);
        assert!(read.iter().all(|it| records.iter().any(|known| is_alike(it, known))), "{case}");
        for lost in records.iter().filter(|record| !read.contains(record)) {
            let life = podwire_model::Window::through(lost.start, lost.end.unwrap_or(at(2 * DAY)));
            assert!(is_told(life), "{case}: {lost:?}");
        }
        noticed += usize::from(is_told(ALL_TIME));
    }
    assert!(noticed > flips / 2, "{noticed}");
}

/// Damage may take some of a connection's rows, and with them counts and its end.
fn is_alike(one: &Record, other: &Record) -> bool {
    Record { counts: other.counts, end: other.end, ..one.clone() } == *other
}

#[test]
fn damage_to_a_row_group_costs_only_that_group_and_only_the_queries_that_read_the_column() {
    let (history, mut writer) = History::started();
    let short = |id: u64| ended(id, 100, 100, 1);
    let long = |id: u64| {
        let mut change = ended(id, 200, 900, 1);
        change.record.dns = Some("long.example".into());
        change
    };
    let changes: Vec<Change> = (0..3000).map(short).chain((3000..3005).map(long)).collect();
    writer.write(&changes, &[], at(1000)).unwrap();
    let now = idle(&mut writer, 1000, 2);
    garble(&history.packed()[0], "long.example");

    assert_eq!(
        (history.totals(ALL_TIME, "", "pod")[0].sum.connections, history.gaps(1, HOUR)),
        (3005, vec![])
    );
    let gap = vec![format!("200..900 {DAMAGED}")];
    assert_eq!((history.flows(ALL_TIME).len(), history.gaps(1, HOUR)), (3000, gap.clone()));
    let exported = drain(&mut writer.tail(Start::Oldest).unwrap(), 1000);
    assert_eq!((exported.rows.len(), exported.lost.len(), exported.lost[0].from), (3000, 1, at(200)));
    idle(&mut writer, now, 24);
    let copy = history.copy();
    assert_eq!(copy.totals(ALL_TIME, "", "pod")[0].sum.connections, 3005);
    assert_eq!((copy.flows(ALL_TIME).len(), copy.gaps(1, HOUR)), (3000, gap));
}

#[test]
fn damaged_rows_keep_no_others_out_of_a_sorted_listing() {
    let (history, mut writer) = History::started();
    let mut largest: Vec<Change> = (0..5).map(|id| ended(id, 100, 100, 900)).collect();
    largest.iter_mut().for_each(|change| change.record.dns = Some("large.example".into()));
    writer.write(&largest, &[], at(200)).unwrap();
    let now = idle(&mut writer, 200, 2);
    writer.write(&[ended(7, now, now, 1), ended(8, now, now, 2)], &[], at(now + 1)).unwrap();
    idle(&mut writer, now + 1, 2);
    garble(&history.packed()[0], "large.example");

    let query = Query { order: "bytes".parse().ok(), limit: Some(2), ..Query::default() };
    let mut ids = Vec::new();
    let each = |record: Option<&Record>| {
        ids.extend(record.map(|record| record.id.0));
        ControlFlow::Continue(())
    };
    history.reader.flows(&query, each).unwrap();
    assert_eq!(ids, [7, 8]);
}

#[test]
fn a_slice_that_cannot_be_opened_is_set_aside_and_shows_as_a_gap() {
    for (nth, gap, left) in [
        (0, "1..3600", [(2, 1), (3, 1), (9, 30)]),
        (1, "3479..7200", [(1, 1), (3, 1), (9, 20)]),
        (2, "7079..10800", [(1, 1), (2, 1), (9, 10)]),
    ] {
        let history = three_slices();
        let slice = history.slices().remove(nth);
        fs::write(&slice, "this is no log at all").unwrap();
        // First as a copied folder, and then with an agent.
        for with_agent in [false, true] {
            let mut writer = with_agent.then(|| history.writer(3 * HOUR));
            writer.iter_mut().for_each(|writer| writer.write(&[], &[], at(3 * HOUR + 120)).unwrap());
            assert_eq!(history.bytes(ALL_TIME), left);
            assert_eq!(history.gaps(1, 3 * HOUR)[0], format!("{gap} {DAMAGED}"));
            assert_eq!(slice.with_extension("damaged").exists(), with_agent);
        }
    }
}

#[test]
fn a_connection_whose_last_row_is_lost_never_reads_as_none() {
    for is_packed in [false, true] {
        let (history, mut writer) = three_hours();
        writer.set_addresses(&["192.0.2.11".parse().unwrap()], &[]);
        idle(&mut writer, 2 * HOUR, i64::from(is_packed));
        drop(writer);
        let is_second = |file: &std::path::PathBuf| file.to_str().unwrap().contains("slice-00000002");
        history.files().into_iter().filter(is_second).for_each(|file| fs::remove_file(file).unwrap());
        assert!(history.gaps(4000, 4001)[0].ends_with(&format!("..7200 {DAMAGED}")));
        let answers = [1, 5, 9].map(|port| history.whois(&format!("192.0.2.11:{port}"), "", 100));
        assert_eq!(answers, ["exact 1", "none", "not-recorded"]);
    }
}

#[test]
fn a_log_is_read_up_to_its_damage_and_recording_goes_on_in_a_new_slice() {
    for restarts in [false, true] {
        let (history, mut writer) = History::started();
        writer.write(&[ended(1, 200, 200, 1)], &[], at(200)).unwrap();
        writer.write(&[of("lost", 1, ended(2, 300, 300, 1))], &[], at(300)).unwrap();
        garble(&history.slices()[0], "lost");
        if restarts {
            drop(writer);
            writer = history.writer(400);
        } else {
            assert_eq!(history.gaps(1, 350), [format!("198..350 {DAMAGED}")]);
        }
        writer.write(&[ended(3, 400, 400, 1)], &[], at(400)).unwrap();
        assert_eq!(
            (history.bytes(ALL_TIME), history.gaps(1, DAY)),
            (vec![(1, 1), (3, 1)], vec![format!("80..400 {DAMAGED}")])
        );
        for hours in [0, 2] {
            idle(&mut writer, 400, hours);
            let exported = drain(&mut writer.tail(Start::Oldest).unwrap(), 10);
            assert_eq!((exported.rows.len(), exported.lost.len()), (2, 1));
        }
        assert_eq!(
            (history.bytes(ALL_TIME), history.copy().gaps(1, 400)),
            (vec![(1, 1), (3, 1)], vec![format!("80..400 {DAMAGED}")])
        );
    }
}

#[test]
fn a_commit_that_a_kill_or_a_power_cut_left_unfinished_is_no_damage() {
    let (history, mut writer) = History::started();
    writer.write(&[ended(1, 10, 10, 1)], &[], at(10)).unwrap();
    let (log, before) = (history.slices().remove(0), history.copy());
    let whole = log.metadata().unwrap().len() as usize;
    writer.write(&[ended(2, 11, 11, 1)], &[], at(11)).unwrap();
    let bytes = fs::read(&log).unwrap();
    let zeros = [&bytes[..whole], &[0; 4000]].concat();
    for left in (whole..bytes.len()).step_by(9).map(|length| &bytes[..length]).chain([&zeros[..]]) {
        let killed = before.copy();
        fs::write(&killed.slices()[0], left).unwrap();
        let mut writer = killed.writer(20);
        writer.write(&[ended(3, 21, 21, 1)], &[], at(21)).unwrap();
        assert_eq!(
            (killed.bytes(ALL_TIME), killed.gaps(1, 99)),
            (vec![(1, 1), (3, 1)], vec!["8..20 agent stopped".into()])
        );
    }
}

#[test]
fn a_folder_that_is_emptied_or_removed_is_made_again_with_its_lock_and_a_gap() {
    for removes in [false, true] {
        let (history, mut writer) = three_hours();
        writer.write(&[open(7, 7200, 7200, 1)], &[], at(2 * HOUR)).unwrap();
        writer.set_addresses(&["192.0.2.11".parse().unwrap()], &[]);
        let mut tail = writer.tail(Start::Now).unwrap();
        fs::write(history.dir.join("ident.key"), "secret").unwrap();
        writer.preserve("ident.key");
        history.files().into_iter().for_each(|file| fs::remove_file(file).unwrap());
        if removes {
            fs::remove_dir(&history.dir).unwrap();
        }
        writer.write(&[], &[], at(8000)).unwrap();
        writer.write(&[of("a", 4, ended(4, 8100, 8100, 1))], &[], at(8100)).unwrap();

        assert!(matches!(
            podwire_store::Writer::open(&history.dir, ROOMY, at(8100)),
            Err(Error::InUse { .. })
        ));
        assert_eq!(
            history.gaps(-100, DAY),
            ["-100..0 before the history began".to_owned(), format!("0..8000 {DAMAGED}")]
        );
        assert_eq!(
            [4, 3].map(|port| history.whois(&format!("192.0.2.11:{port}"), "", 7200 + 900 * (port - 3))),
            ["exact 4", "not-recorded"]
        );
        assert_eq!(history.bytes(ALL_TIME), [(4, 1), (7, 1)]);
        assert_eq!(fs::read_to_string(history.dir.join("ident.key")).unwrap(), "secret");
        assert_eq!(drain(&mut tail, 10).rows.last().unwrap().interval.record.id.0, 4);
        idle(&mut writer, 8100, 30);
        assert_eq!(history.copy().bytes(ALL_TIME), [(4, 1), (7, 1)]);
    }
}

/// Connection 9 has been open since the slice before, and 8 since this one.
#[test]
fn a_lost_log_costs_neither_its_parts_nor_questions_about_earlier_slices() {
    for deletes in [false, true] {
        let (history, mut writer) = History::started();
        writer.set_addresses(&["192.0.2.11".parse().unwrap()], &[]);
        writer.write(&[of("a", 9, open(9, 0, 0, 0))], &[], at(0)).unwrap();
        [HOUR - 1, HOUR].into_iter().for_each(|now| writer.write(&[], &[], at(now)).unwrap());
        for now in (HOUR + 1000..HOUR + 1700).step_by(10) {
            let changes =
                [of("a", 1, ended(now as u64, now, now, 1)), of("a", 8, open(8, HOUR + 900, now, 0))];
            writer.write(&changes, &[], at(now)).unwrap();
        }
        drop(writer);
        let log = history.slices().pop().unwrap();
        if deletes {
            fs::remove_file(log).unwrap()
        } else {
            flip(&log, 200)
        }

        let in_parts = || history.flows(ALL_TIME).iter().filter(|record| record.id.0 > 9).count();
        let kept = in_parts();
        assert!((10..70).contains(&kept), "{kept}");
        let answers = [(5, 100), (9, 100), (8, HOUR + 950)]
            .map(|(port, time)| history.whois(&format!("192.0.2.11:{port}"), "", time));
        assert_eq!(answers, ["none", "not-recorded", "not-recorded"]);
        idle(&mut history.writer(2 * HOUR), 2 * HOUR, 2);
        assert_eq!(in_parts(), kept);
    }
}
