use std::fs;
use std::os::unix::fs::PermissionsExt;

use podwire_store::{Error, Writer};

use crate::fixture::*;

/// Three slices of an hour, each with a short connection, and connection 9 open throughout.
pub(crate) fn three_slices() -> History {
    let (history, mut writer) = History::started();
    for (id, now) in [(1, 0), (2, HOUR), (3, 2 * HOUR)] {
        writer.write(&[ended(id, now, now, 1)], &[], at(now)).unwrap();
        writer.write(&[open(9, 0, now + HOUR - 1, 10)], &[], at(now + HOUR - 1)).unwrap();
    }
    writer.close(at(3 * HOUR - 1)).unwrap();
    history
}

#[test]
fn only_the_owner_may_read_the_history() {
    let (history, mut writer) = History::started();
    writer.write(&[ended(1, 1, 1, 1)], &[], at(1)).unwrap();
    let mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&history.dir), 0o700);
    assert_eq!(history.files().iter().map(|file| mode(file)).collect::<Vec<_>>(), [0o600; 4]);
}

#[test]
fn a_folder_that_another_made_is_closed_unless_it_is_shared() {
    for (before, inside, after) in
        [(0o755, "lost+found", 0o700), (0o755, "net", 0o700), (0o755, "apt", 0o755), (0o1777, "", 0o1777)]
    {
        let history = History::new();
        std::fs::create_dir_all(history.dir.join(inside)).unwrap();
        std::fs::set_permissions(&history.dir, PermissionsExt::from_mode(before)).unwrap();
        history.writer(0);
        assert_eq!(history.dir.metadata().unwrap().permissions().mode() & 0o7777, after, "{inside}");
    }
}

#[test]
fn a_second_agent_is_refused_with_the_folder_and_the_pid() {
    let (history, _writer) = History::started();
    let message = Writer::open(&history.dir, ROOMY, at(1)).err().unwrap().to_string();
    let (dir, pid) = (history.dir.display(), std::process::id());
    assert!(
        message.starts_with(&format!("{dir} is in use by another podwire agent (pid {pid})")),
        "{message}"
    );
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let history = three_slices();
    fs::write(history.dir.join("format"), "3\n").unwrap();
    let contents = || history.files().iter().map(|file| fs::read(file).unwrap()).collect::<Vec<_>>();
    let before = contents();
    assert!(matches!(Writer::open(&history.dir, ROOMY, at(DAY)), Err(Error::NewerFormat { found: 3, .. })));
    assert!(matches!(history.reader.summary(), Err(Error::NewerFormat { found: 3, .. })));
    assert!(contents() == before);
}

#[test]
fn a_folder_without_a_history_is_not_an_empty_answer() {
    assert!(matches!(History::new().reader.gaps(ALL_TIME), Err(Error::NoHistory { .. })));
}

#[test]
fn a_failed_write_stores_nothing_and_is_a_gap_until_it_is_retried() {
    let (history, mut writer) = History::started();
    writer.write(&[open(1, 1, 1, 1)], &[], at(10)).unwrap();
    let mut changes = [open(1, 1, 11, 20), ended(2, 11, 11, 5)];
    changes[1].record.remote = "192.0.2.77:443".parse().unwrap();
    history.refusing(|| writer.write(&changes, &[], at(11))).unwrap_err();
    assert_eq!(history.bytes(ALL_TIME), [(1, 1)]);
    assert_eq!(history.gaps(1, 50), ["8..50 the history cannot be written"]);

    writer.write(&changes, &[], at(60)).unwrap();
    assert_eq!(history.bytes(ALL_TIME), [(1, 21), (2, 5)]);
    assert!(history.flows(ALL_TIME).contains(&changes[1].record) && history.gaps(1, 50).is_empty());
}

#[test]
fn closing_after_a_failed_write_does_not_cover_what_was_lost() {
    let (history, mut writer) = History::started();
    writer.write(&[], &[], at(10)).unwrap();
    history.refusing(|| writer.write(&[ended(1, 11, 11, 1)], &[], at(11))).unwrap_err();
    writer.close(at(50)).unwrap();
    let _writer = history.writer(60);
    assert_eq!(history.gaps(1, 100), ["8..60 agent stopped"]);
}
