//! Folders that come from elsewhere: a copy of a node's, and the one that format 1 is pinned by.

use std::fs;
use std::path::{Path, PathBuf};

use podwire_model::Change;

use crate::fixture::*;

const END: i64 = 28 * HOUR;

pub(crate) fn stored_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/format-1")
}

/// Has what a plain connection lacks.
fn unusual() -> Change {
    let mut change = ended(5, 100, 110, 7);
    let record = &mut change.record;
    (record.local, record.remote) = ("[fd00::2]:5000".parse().unwrap(), "[fd00:96::1]:443".parse().unwrap());
    (record.outside, record.backend) =
        ("[2001:db8::11]:5000".parse().ok(), "[2001:db8::80]:8443".parse().ok());
    (record.cluster, record.dns) = (Some("east".into()), Some("web.example".into()));
    change
}

#[test]
fn the_stored_folder_opens_answers_and_is_carried_on() {
    let history = History::copy_of(&stored_folder());
    let check = || {
        for (address, peer, time, expected) in [
            ("203.0.113.9:1", "", 100, "exact 1"),
            ("192.0.2.11:2", "", END - HOUR - 100, "exact 2"),
            ("192.0.2.11:3", "", END - 100, "exact 3"),
            ("192.0.2.11:4", "", 2000, "exact 4"),
            ("192.0.2.11:10007", "", 100, "not-recorded"),
            ("192.0.2.11:10007", "198.51.100.1", 100, "none"),
            ("192.0.2.11:1", "", DAY, "not-recorded"),
        ] {
            assert_eq!(history.whois(address, peer, time), expected, "{address} {peer} at {time}");
        }
        assert_eq!(history.ask(&question("", "2001:db8::80", 100, 0)).matches, [unusual().record]);
        assert_eq!(
            history.ask(&question("192.0.2.11:1", "", 100, 0)).matches[0].dns,
            Some("mail.example".into())
        );
        let flood = history.totals(ALL_TIME, "namespace=flood", "pod")[0].sum;
        assert_eq!((flood.connections, flood.bytes), (3000, 180_000));
    };
    check();
    assert_eq!(history.bytes(ALL_TIME), [(1, 1), (2, 2), (3, 3), (4, 4), (5, 7)]);
    assert_eq!(history.copy().read_only(|copy| copy.flows(ALL_TIME)), history.flows(ALL_TIME));

    let mut writer = history.writer(END + 300);
    assert_eq!(writer.unfinished().unwrap(), [of("shop", 4, open(4, 100, 100, 4))]);
    writer.write(&[of("shop", 4, ended(4, 100, END + 300, 40))], &[], at(END + 300)).unwrap();
    history.in_each_form(&mut writer, END + 300, check);
    assert_eq!(history.bytes(ALL_TIME), [(1, 1), (2, 2), (3, 3), (4, 44), (5, 7)]);
}

/// A summary of evicted rows ends up in this form once it takes too much of its tenant's share.
#[test]
fn a_stored_summary_that_has_lost_its_ports_still_answers() {
    let history = History::copy_of(&stored_folder());
    let slice = rusqlite::Connection::open(&history.with_extension("pack")[0]).unwrap();
    slice
        .execute_batch(
            "UPDATE missing SET ports = NULL WHERE tenant = 'namespace flood';
         DELETE FROM rollups WHERE tenant = 'namespace flood' AND detail > 1",
        )
        .unwrap();
    assert_eq!(history.whois("192.0.2.11:9", "", 100), "not-recorded");
    assert_eq!(history.whois("192.0.2.11:9", "198.51.100.1", 100), "none");
    assert_eq!(history.totals(ALL_TIME, "namespace=flood", "pod")[0].sum.bytes, 180_000);
}

#[test]
fn a_read_only_copy_of_a_running_agents_folder_answers() {
    let (history, mut writer) = History::started();
    writer.write(&[of("a", 1, ended(1, 100, 100, 1))], &[], at(100)).unwrap();
    let now = idle(&mut writer, 100, 2);
    writer.write(&[of("a", 2, ended(2, now, now, 1))], &[], at(now + 100)).unwrap();

    let ask = |copy: &History| [copy.whois("192.0.2.11:1", "", 100), copy.whois("192.0.2.11:2", "", now)];
    assert_eq!(history.copy().read_only(ask), ["exact 1", "exact 2"]);
}

#[test]
fn other_files_in_the_folder_are_left_alone() {
    let (history, writer) = History::started();
    drop(writer);
    let others = ["ident.key", "slice-00000001.log.bak"].map(|name| history.dir.join(name));
    others.iter().for_each(|file| fs::write(file, "mine").unwrap());
    idle(&mut history.writer(20 * DAY), 20 * DAY, 2);
    assert_eq!(history.reader.summary().unwrap().history_from, at(20 * DAY));
    assert!(others.iter().all(|file| fs::read(file).unwrap() == b"mine"));
}
