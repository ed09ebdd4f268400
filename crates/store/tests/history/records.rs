use std::ops::ControlFlow;
use std::sync::Arc;

use podwire_model::{
    Change, Counts, Direction, DnsError, EndedBy, Identity, Kind, Micros, Outcome, Proto, Query, Record,
    Signs,
};
use podwire_store::{Start, Writer};

use crate::fixture::*;
use crate::tail::drain;

fn sealed_rows(writer: &Writer) -> usize {
    drain(&mut writer.tail(Start::Oldest).unwrap(), 100).rows.len()
}

#[test]
fn every_field_reads_back() {
    let (history, mut writer) = History::started();
    let time = |micros| Some(Micros::of(std::time::Duration::from_micros(micros)));
    let mut changes = Vec::new();
    for (id, (direction, outcome)) in
        [0, 1, 1 << 63, u64::MAX].into_iter().zip(Direction::ALL.iter().zip(Outcome::ALL.iter().cycle()))
    {
        let mut change = ended(id, 1, 2, 0);
        let mut identity = Identity::named(Kind::Unit, "it's \"a\"; name\0\u{1b}");
        identity.labels = [("app", "wéb")].into_iter().collect();
        change.record.peer = podwire_model::Party {
            identity: Arc::new(identity),
            pid: Some(u32::MAX),
            process: Some("".into()),
            node: Some("n2".into()),
            watched: true,
            program: podwire_model::Program::new(Some(0), Some("/bin/a b".into())),
        };
        change.record = Record {
            direction: *direction,
            outcome: *outcome,
            proto: Proto::from_number(255),
            local: "2001:db8::1".parse().unwrap(),
            backend: Some("[2001:db8::2]:0".parse().unwrap()),
            origin: Some("192.0.2.9:65535".parse().unwrap()),
            counts: Some(Counts {
                tx_bytes: u64::MAX,
                rx_bytes: 2,
                tx_packets: 3,
                rx_packets: 4,
                retransmits: 5,
            }),
            tunnel: true,
            cluster: Some("east".into()),
            dns: Some("wéb.example".into()),
            signs: Signs {
                connect_us: time(1),
                rtt_us: time(95),
                response_us: time(u64::MAX),
                ended_by: Some(EndedBy::Timeout),
                failed: true,
            },
            sni: Some("tls.example".into()),
            dns_query: Some("gone.example".into()),
            dns_error: Some(DnsError::ServFail),
            ..change.record
        };
        changes.push(change);
    }
    writer.write(&changes, &[], at(3)).unwrap();
    let records: Vec<_> = changes.into_iter().map(|change| change.record).collect();
    history.in_each_form(&mut writer, 3, || assert_eq!(history.flows(ALL_TIME), records));
}

#[test]
fn buckets_count_whole() {
    let (history, mut writer) = History::started();
    assert_eq!(history.reader.align(window(61, 121)).unwrap(), window(60, 180));
    assert_eq!(history.reader.align(window(60, 120)).unwrap(), window(60, 120));
    assert_eq!(history.reader.align(ALL_TIME).unwrap(), ALL_TIME);

    for (time, bytes) in [(10, 1), (65, 20), (110, 300), (120, 4000)] {
        writer.write(&[open(1, 10, time, bytes)], &[], at(time)).unwrap();
    }
    assert_eq!(history.bytes(window(70, 80)), [(1, 320)]);
}

#[test]
fn a_connection_that_spans_slices_shows_once_with_its_latest_names_and_end() {
    let (history, mut writer) = History::started();
    writer.write(&[open(1, 5, 5, 1)], &[], at(5)).unwrap();
    writer.write(&[open(1, 5, HOUR, 20)], &[], at(HOUR)).unwrap();
    let mut last = ended(1, 5, 2 * HOUR, 300);
    last.record.owner.process = Some("later".into());
    writer.write(&[last.clone()], &[], at(2 * HOUR)).unwrap();

    assert_eq!(history.slices().len(), 3);
    for (window, bytes) in [(window(0, 60), 1), (window(600, 660), 0), (ALL_TIME, 321)] {
        assert_eq!(history.flows(window), [Record { counts: sent(bytes), ..last.record.clone() }]);
    }
    assert_eq!(history.flows(window(3 * HOUR, 4 * HOUR)), []);
}

#[test]
fn unknown_counts_stay_unknown_when_a_change_of_zero_ends_them() {
    let (history, mut writer) = History::started();
    let mut uncounted = open(1, 1, 1, 0);
    uncounted.record.counts = None;
    writer.write(&[uncounted], &[], at(1)).unwrap();
    assert_eq!(history.flows(ALL_TIME)[0].counts, None);
    writer.write(&[ended(1, 1, 1, 0)], &[], at(200)).unwrap();
    assert_eq!(history.flows(ALL_TIME)[0].counts, None);
}

#[test]
fn the_next_run_carries_on_with_open_connections_or_ends_them_in_the_past() {
    let (history, mut writer) = History::started();
    writer.write(&[open(1, 1, 1, 1), open(2, 2, 2, 5), ended(3, 3, 3, 7)], &[], at(3)).unwrap();
    writer.write(&[open(1, 1, HOUR, 20)], &[], at(HOUR)).unwrap();
    drop(writer);

    let mut writer = history.writer(3 * HOUR);
    assert_eq!(writer.unfinished().unwrap(), [open(1, 1, HOUR, 21), open(2, 2, 2, 5)]);
    writer.write(&[open(1, 1, 3 * HOUR, 300), ended(2, 2, 2, 0)], &[], at(3 * HOUR)).unwrap();
    assert_eq!(history.bytes(ALL_TIME), [(1, 321), (2, 5), (3, 7)]);
    assert_eq!(history.bytes(window(600, 660)), [(1, 0)]);
}

#[test]
fn a_row_is_sealed_when_its_bucket_ends_and_waits_a_minute_for_its_owner() {
    let (history, mut writer) = History::started();
    let unresolved = |mut change: Change| {
        change.record.unresolved = true;
        change
    };
    let changes = [open(1, 30, 30, 1), unresolved(ended(2, 30, 30, 1)), unresolved(ended(3, 30, 30, 1))];
    writer.write(&changes, &[], at(30)).unwrap();
    assert_eq!((sealed_rows(&writer), history.flows(ALL_TIME).len()), (0, 3));
    writer.write(&[ended(2, 30, 30, 0)], &[], at(31)).unwrap();
    for (now, sealed) in [(59, 1), (60, 2), (89, 2), (90, 3)] {
        writer.write(&[], &[], at(now)).unwrap();
        assert_eq!(sealed_rows(&writer), sealed, "at {now}");
    }
}

#[test]
fn a_row_waits_a_minute_for_its_peer_and_then_keeps_its_mark() {
    let (history, mut writer) = History::started();
    let mut changes = [ended(1, 30, 30, 1), ended(2, 30, 30, 1)];
    changes.iter_mut().for_each(|change| change.record.peer_unresolved = true);
    writer.write(&changes, &[], at(30)).unwrap();
    writer.write(&[ended(1, 30, 30, 0)], &[], at(33)).unwrap();
    for (now, sealed) in [(89, 1), (90, 2)] {
        writer.write(&[], &[], at(now)).unwrap();
        assert_eq!(sealed_rows(&writer), sealed, "at {now}");
    }
    let marks: Vec<_> = history.flows(ALL_TIME).iter().map(|record| record.peer_unresolved).collect();
    assert_eq!(marks, [false, true]);
}

#[test]
fn a_correction_after_the_last_row_was_sealed_makes_no_second_record() {
    let (history, mut writer) = History::started();
    writer.write(&[ended(1, 1, 2, 5)], &[], at(2)).unwrap();
    let mut late = ended(1, 1, 2, 10);
    late.record.outcome = Outcome::Refused;
    writer.write(&[late.clone()], &[], at(HOUR)).unwrap();
    assert_eq!(history.flows(window(0, 60)), [Record { counts: sent(15), ..late.record }]);
}

#[test]
fn a_query_stops_when_told_and_sees_one_instant_while_the_writer_goes_on() {
    let (history, mut writer) = History::started();
    writer.write(&[ended(1, 1, 1, 1), ended(2, 1, 1, 2), open(3, 1, 1, 3)], &[], at(1)).unwrap();

    let mut seen = Vec::new();
    let read = history.reader.flows(&Query::default(), |record| {
        seen.extend(record.map(|record| record.counts));
        record
            .iter()
            .for_each(|_| writer.write(&[open(3, 1, 1, 100)], &[], at(HOUR * seen.len() as i64)).unwrap());
        ControlFlow::Continue(())
    });
    read.unwrap();
    assert_eq!(seen, [1, 2, 3].map(sent));
    assert_eq!(history.bytes(ALL_TIME), [(1, 1), (2, 2), (3, 303)]);

    let mut calls = 0;
    let read = history.reader.flows(&Query::default(), |_| {
        calls += 1;
        ControlFlow::Break(())
    });
    assert_eq!((read.is_ok(), calls), (true, 1));
}

#[test]
fn the_next_run_can_name_the_peers_that_the_last_was_waiting_for() {
    for has_exporter in [false, true] {
        let (history, mut writer) = History::started();
        let _tail = has_exporter.then(|| writer.tail(Start::Oldest).unwrap());
        let mut waiting = ended(1, 30, 30, 7);
        waiting.record.peer_unresolved = true;
        writer.write(&[waiting, ended(2, 30, 30, 1)], &[], at(30)).unwrap();
        writer.close(at(31)).unwrap();

        let mut writer = history.writer(35);
        let ids: Vec<_> = writer.take_unconfirmed().iter().map(|change| change.record.id.0).collect();
        assert_eq!(ids, [1]);
        writer.write(&[ended(1, 30, 30, 0)], &[], at(36)).unwrap();
        let mut records = history.flows(ALL_TIME);
        records.sort_by_key(|record| record.id);
        let told: Vec<_> = records.iter().map(|record| (record.counts, record.peer_unresolved)).collect();
        assert_eq!(told, [(sent(7), false), (sent(1), false)]);
    }
}
