use std::ops::ControlFlow;

use podwire_model::{Direction, Identity, Kind, PublicAddress, Record, Scope};
use podwire_store::Error;

use crate::fixture::*;

const NODE: &str = "192.0.2.11";

fn public(pair: &str) -> [PublicAddress; 1] {
    [pair.parse().unwrap()]
}

#[test]
fn each_outside_port_names_its_own_pod_after_a_restart() {
    let (history, mut writer) = History::started();
    let changes = [of("a", 1001, ended(1, 100, 105, 1)), of("b", 1002, ended(2, 100, 101, 1))];
    writer.write(&changes, &[], at(105)).unwrap();
    writer.write(&[of("c", 1001, ended(3, 200, 200, 1))], &[], at(200)).unwrap();
    writer.close(at(400)).unwrap();

    history.in_each_form(&mut history.writer(500), 500, || {
        for (address, peer, time, expected) in [
            ("192.0.2.11:1001", "192.0.2.1:80", 100, "exact 1"),
            ("192.0.2.11:1002", "", 131, "exact 2"),
            ("192.0.2.11:1002", "", 132, "none"),
            ("192.0.2.11:1001", "", 170, "exact 3"),
            ("192.0.2.11:1001", "192.0.2.1:81", 100, "none"),
            (NODE, "", 104, "ambiguous 1 2"),
            ("", "192.0.2.1", 200, "exact 3"),
            ("10.244.1.2:47244", "", 200, "exact 3"),
            ("10.244.1.2:1", "", 200, "none"),
            ("192.0.2.1:80", "", 100, "not-recorded"),
            ("198.51.100.7", "", 100, "not-recorded"),
            ("192.0.2.11:1001", "", -100, "not-recorded"),
            ("192.0.2.11:1001", "", 450, "not-recorded"),
        ] {
            assert_eq!(history.whois(address, peer, time), expected, "{address} {peer} at {time}");
        }
    });
}

#[test]
fn a_scope_is_answered_as_if_others_had_no_records() {
    let (history, mut writer) = History::started();
    writer
        .write(&[of("a", 1001, ended(1, 100, 105, 1)), of("b", 1002, ended(2, 100, 101, 1))], &[], at(105))
        .unwrap();
    let mut unnamed = of("", 1003, ended(3, 200, 200, 1));
    (unnamed.record.owner.identity, unnamed.record.unresolved) = (Identity::of_kind(Kind::Pod).into(), true);
    writer.write(&[unnamed], &[], at(200)).unwrap();
    writer.close(at(400)).unwrap();
    history.in_each_form(&mut history.writer(500), 500, || {
        let scope = Scope::from_iter(["a".to_owned()]);
        let answer =
            history.reader.whois(&question(NODE, "", 200, 30), &scope, &mut || ControlFlow::Continue(()));
        assert_eq!(told(&answer.unwrap()), "not-recorded");
        for (namespace, address, expected) in [
            ("a", NODE, "exact 1"),
            ("a", "192.0.2.11:1002", "none"),
            ("a", "10.244.1.2:1", "none"),
            ("c", "10.244.1.2:1", "not-recorded"),
        ] {
            let (asked, scope) = (question(address, "", 100, 30), Scope::from_iter([namespace.to_owned()]));
            let answer = history.reader.whois(&asked, &scope, &mut || ControlFlow::Continue(())).unwrap();
            assert_eq!(told(&answer), expected, "{namespace} {address}");
        }
    });
}

#[test]
fn an_idle_connection_matches_once_with_its_whole_counts_and_its_real_end() {
    let (history, mut writer) = History::started();
    writer.write(&[open(1, 100, 100, 1)], &[], at(100)).unwrap();
    let now = idle(&mut writer, 100, 3);
    assert_eq!(history.ask(&question(NODE, "", HOUR, 0)).matches, [open(1, 100, 100, 1).record]);
    writer.write(&[ended(1, 100, now, 20)], &[], at(now)).unwrap();

    let whole = Record { counts: sent(21), ..ended(1, 100, now, 0).record };
    history.in_each_form(&mut writer, now, || {
        for time in [100, 2 * HOUR, now] {
            assert_eq!(history.ask(&question(NODE, "", time, 0)).matches, std::slice::from_ref(&whole));
        }
    });
}

#[test]
fn the_present_is_no_gap_but_the_future_and_the_time_after_a_kill_are() {
    let (history, mut writer) = History::started();
    writer.set_addresses(&[NODE.parse().unwrap()], &[]);
    writer.write(&[], &[], at(0)).unwrap();
    writer.write(&[open(1, 100, 100, 1)], &[], at(200)).unwrap();
    assert_eq!([201, 300].map(|time| history.whois(NODE, "", time)), ["exact 1", "not-recorded"]);
    assert_eq!(history.whois("192.0.2.11:1", "", 200), "none");
    assert_eq!(history.ask(&question(NODE, "", 300, 30)).gaps[0].reason, "in the future");

    drop(writer);
    let answers = [150, 200, 300].map(|time| history.whois(NODE, "", time));
    assert_eq!(answers, ["exact 1", "ambiguous 1", "not-recorded"]);
}

#[test]
fn an_address_is_ours_while_the_node_held_it() {
    let (history, mut writer) = History::started();
    let mut forwarded = ended(1, 100, 100, 1);
    (forwarded.record.direction, forwarded.record.outside) = (Direction::Forward, None);
    writer.write(&[forwarded], &[], at(100)).unwrap();
    writer.set_addresses(&["192.0.2.12".parse().unwrap()], &[]);
    history.refusing(|| writer.write(&[], &[], at(200))).unwrap_err();
    writer.write(&[], &[], at(200)).unwrap();
    let now = idle(&mut writer, 200, 1);
    writer.set_addresses(&[], &[]);
    writer.write(&[], &[], at(now + 100)).unwrap();
    writer.write(&[], &[], at(now + 300)).unwrap();

    history.in_each_form(&mut writer, now + 300, || {
        let answers = [100, 1000, now + 50, now + 200].map(|time| history.whois("192.0.2.12:1", "", time));
        assert_eq!(answers, ["not-recorded", "none", "none", "not-recorded"]);
        assert_eq!(history.whois("10.244.1.2:1", "", 100), "not-recorded");
    });
}

#[test]
fn a_public_address_leads_to_the_node_only_for_its_time() {
    let (history, mut writer) = History::started();
    let mapping = public("203.0.113.9=192.0.2.11");
    writer.write(&[ended(1, 100, 100, 1)], &[], at(100)).unwrap();
    writer.set_addresses(&[NODE.parse().unwrap()], &mapping);
    writer.write(&[], &[], at(200)).unwrap();
    writer.write(&[ended(2, 210, 210, 1)], &[], at(210)).unwrap();
    writer.write(&[ended(3, 390, 390, 1)], &[], at(390)).unwrap();
    // The mapping stays, and leads to another node now.
    writer.set_addresses(&[], &mapping);
    writer.write(&[], &[], at(400)).unwrap();
    writer.write(&[ended(4, 500, 500, 1)], &[], at(600)).unwrap();

    history.in_each_form(&mut writer, 600, || {
        for (address, time, expected) in [
            ("203.0.113.9:37250", 100, "not-recorded"),
            ("203.0.113.9:37250", 500, "not-recorded"),
            ("203.0.113.9:37250", 300, "none"),
            // Only the margin reaches into the time when it was someone else's.
            ("203.0.113.9:37250", 210, "exact 2"),
            ("203.0.113.9", 210, "ambiguous 2"),
            ("203.0.113.9:1", 210, "not-recorded"),
            ("203.0.113.9:37250", 410, "ambiguous 3"),
        ] {
            assert_eq!(history.whois(address, "", time), expected, "{address} at {time}");
        }
        assert_eq!(history.ask(&question("203.0.113.9", "", 300, 30)).public_address, Some(mapping[0]));
    });
}

#[test]
fn a_connection_that_outlives_the_nodes_address_does_not_keep_it_ours() {
    let (history, mut writer) = History::started();
    writer.set_addresses(&[NODE.parse().unwrap()], &[]);
    writer.write(&[], &[], at(0)).unwrap();
    writer.write(&[open(1, 190, 190, 1)], &[], at(190)).unwrap();
    writer.set_addresses(&[], &[]);
    writer.write(&[], &[], at(200)).unwrap();
    writer.write(&[ended(1, 190, 900, 1)], &[], at(900)).unwrap();
    let answers = [100, 190, 240, 600].map(|time| history.whois("192.0.2.11:1", "", time));
    assert_eq!(answers, ["none", "not-recorded", "not-recorded", "not-recorded"]);
}

#[test]
fn an_address_that_is_both_own_and_mapped_is_the_nodes_own() {
    let (history, mut writer) = History::started();
    writer.set_addresses(
        &["192.0.2.11", "10.0.0.4"].map(|ip| ip.parse().unwrap()),
        &public("192.0.2.11=10.0.0.4"),
    );
    writer.write(&[], &[], at(0)).unwrap();
    let from_inside = |id, port: u16, remote: &str| {
        let mut change = of("other", port, ended(id, 100, 100, 1));
        change.record.outside = format!("10.0.0.4:{port}").parse().ok();
        change.record.remote = remote.parse().unwrap();
        change
    };
    let changes = [
        ended(1, 100, 100, 1),
        from_inside(2, 37250, "192.0.2.1:80"),
        from_inside(3, 3, "10.0.0.5:80"),
        from_inside(4, 4, "192.0.2.1:80"),
    ];
    writer.write(&changes, &[], at(200)).unwrap();

    history.in_each_form(&mut writer, 200, || {
        let answers = [37250, 3, 4].map(|port| history.whois(&format!("{NODE}:{port}"), "", 100));
        assert_eq!(answers, ["exact 1", "none", "ambiguous 4"]);
        assert_eq!(history.ask(&question(NODE, "", 100, 30)).public_address, None);
    });
}

#[test]
fn a_clock_stepped_back_hides_nothing() {
    let (history, mut writer) = History::started();
    writer.write(&[], &[], at(HOUR)).unwrap();
    writer.set_addresses(&[NODE.parse().unwrap()], &public("203.0.113.9=192.0.2.11"));
    writer
        .write(&[of("a", 1, ended(1, 5000, 5000, 1)), of("a", 2, open(2, 5000, 5000, 1))], &[], at(5000))
        .unwrap();
    writer
        .write(&[of("a", 2, ended(2, 5000, 100, 1)), of("a", 3, ended(3, 100, 100, 1))], &[], at(100))
        .unwrap();

    history.in_each_form(&mut writer, 100, || {
        for (port, time) in [(1, 5000), (2, 5000), (2, 100), (3, 100)] {
            assert_eq!(history.whois(&format!("203.0.113.9:{port}"), "", time), format!("exact {port}"));
        }
    });
}

#[test]
fn the_latest_record_of_an_owner_is_found_and_each_owner_judged_once() {
    let (history, mut writer) = History::started();
    writer.write(&[of("a", 1, ended(1, 1, 1, 1)), of("b", 1, ended(2, 1, 1, 1))], &[], at(1)).unwrap();
    let changes =
        [of("a", 1, ended(3, 1, HOUR, 1)), of("a", 1, ended(4, 1, 2, 1)), of("c", 1, open(5, 1, 1, 1))];
    writer.write(&changes, &[], at(HOUR)).unwrap();

    history.in_each_form(&mut writer, HOUR, || {
        for (namespace, id) in [("a", Some(3)), ("b", Some(2)), ("c", Some(5)), ("d", None)] {
            let mut calls = 0;
            let mut wanted = |owner: &Identity| {
                calls += 1;
                owner.namespace.as_deref() == Some(namespace)
            };
            let latest = history.reader.latest_of(&mut wanted, &mut go_on).unwrap();
            assert_eq!((latest.map(|record| record.id.0), calls <= 5), (id, true));
        }
    });
}

#[test]
fn every_query_stops_when_its_client_leaves() {
    let (history, mut writer) = History::started();
    writer.write(&[ended(1, 1, 1, 1)], &[], at(1)).unwrap();
    let (reader, leave) = (&history.reader, &mut || ControlFlow::Break(()));
    assert!(matches!(
        reader.whois(&question(NODE, "", 1, 30), &Scope::EVERYTHING, leave),
        Err(Error::Cancelled)
    ));
    assert!(matches!(reader.totals(&query(ALL_TIME, "", "pod"), leave), Err(Error::Cancelled)));
    assert!(matches!(reader.latest_of(&mut |_| true, leave), Err(Error::Cancelled)));
}
