use serde_json::json;

use super::*;
use crate::record::tests::example;
use crate::{Direction, Endpoint, Identity};

fn totals(by: &str, max_groups: usize, records: &[Record]) -> Vec<Total> {
    let query = Query { group_by: by.parse().ok(), ..Query::default() };
    let mut totals = Totals { most: max_groups, ..Totals::new(&query) };
    records.iter().for_each(|record| totals.add_record(&query, record));
    totals.finish().collect()
}

fn in_namespace(namespace: &str) -> Record {
    let mut record = example();
    let identity = Identity { namespace: Some(namespace.into()), ..(*record.owner.identity).clone() };
    record.owner.identity = Arc::new(identity);
    record
}

#[test]
fn rows_are_flat_and_read_back() {
    let rows = totals("pod,port,remote_ip,peer,peer-pod,label:a.b/c", 9, &[example(), example()]);
    let expected = json!([{
        "namespace": "shop", "pod": "cart", "port": 80, "remote_ip": "192.0.2.1", "peer": "192.0.2.1",
        "bytes": 10200, "packets": 12, "tx_bytes": 200, "rx_bytes": 10000, "tx_packets": 4, "rx_packets": 8,
        "connections": 2
    }]);
    assert_eq!(serde_json::to_value(&rows).unwrap(), expected);
    assert_eq!(serde_json::from_value::<Vec<Total>>(expected).unwrap(), rows);
}

#[test]
fn both_ends_of_a_service_connection_make_one_total() {
    let mut client = Record { backend: "10.244.2.2:8080".parse().ok(), ..example() };
    client.peer.watched = true;
    let server = Record {
        direction: Direction::In,
        local: client.true_remote(),
        counts: client.counts.map(Counts::reversed),
        ..client.clone()
    };
    let [row] = &totals("port", 9, &[client, server])[..] else { panic!("not one row") };
    assert_eq!(
        (&row.fields["port"], row.sum.bytes, row.sum.connections),
        (&FieldValue::Number(8080), 5100, 1)
    );
}

#[test]
fn namesakes_stay_apart_and_the_overflow_keeps_the_sum() {
    let rows = totals("pod", 2, &["a", "b", "c", "b", "d", "c"].map(in_namespace));
    let seen: Vec<_> = rows
        .iter()
        .map(|row| (row.fields.get("namespace").map(ToString::to_string), row.overflow, row.sum.bytes))
        .collect();
    assert_eq!(
        seen,
        [(Some("b".into()), false, 10200), (Some("a".into()), false, 5100), (None, true, 15300)]
    );
}

#[test]
fn a_bad_field_is_told_every_good_one() {
    let message = "pod,colour".parse::<GroupBy>().unwrap_err().to_string();
    assert!(message.starts_with("\"colour\" is not a field"), "{message}");
    for field in Field::ALL {
        assert_eq!(message.contains(&format!(" {field},")), !Field::INTERNAL.contains(field), "{message}");
    }
    for text in ["", "pod,", "label:", "label:a.b,label:a-b", "time:30s", "time:0m", "time:1m,time:1h"] {
        assert!(text.parse::<GroupBy>().is_err(), "{text}");
    }
}

fn dialling(namespace: &str, address: u32, port: u16) -> Record {
    Record {
        remote: Endpoint::new(std::net::Ipv4Addr::from(address).into(), Some(port)),
        ..in_namespace(namespace)
    }
}

#[test]
fn distinct_counts_merge_across_nodes_and_order_the_rows() {
    let query = Query {
        group_by: "namespace".parse().ok(),
        distinct: Distinct::ALL.into(),
        order: "peers".parse().ok(),
        limit: Some(1),
        ..Query::default()
    };
    let mut all = Totals::new(&query);
    for addresses in [0..30, 20..50] {
        let scan = addresses.map(|address| dialling("scan", address, 22));
        let records = Vec::from_iter(scan.chain((0..40).map(|port| dialling("busy", 1, port))));
        for total in Totals::of(&Query { is_partial: true, ..query.clone() }, &records).finish() {
            all.merge(serde_json::from_value(json!(total)).unwrap());
        }
    }
    let rows = all.finish().map(|it| json!([it.fields["namespace"], it.peers, it.ports, it.estimated]));
    assert_eq!(Vec::from_iter(rows), [json!(["scan", 50, 1, false])]);
}

#[test]
fn past_their_bound_the_largest_distinct_counts_are_estimates() {
    let query = Query { group_by: "pid".parse().ok(), distinct: vec![Distinct::Peers], ..Query::default() };
    let mut totals = Totals::new(&query);
    for (pid, count) in [(1, 1000), (2, 600_000)] {
        let group = totals.group(&[Some(FieldValue::Number(pid))]);
        totals.add_to(group, Sum::new(Counts::default(), 1));
        (0..count).for_each(|it| {
            totals.note_distinct(group, Distinct::Peers, FieldValue::Number(it).fingerprint())
        });
    }
    let [small, large] = &Vec::from_iter(totals.finish())[..] else { panic!("not two rows") };
    assert_eq!((small.peers, small.estimated, large.estimated), (Some(1000), false, true));
    assert!(large.peers.unwrap().abs_diff(600_000) < 6000, "{large:?}");
}

#[test]
fn steps_come_in_time_order_unless_another_is_asked_for() {
    let at = |hour: i64, port| Record {
        start: Timestamp::from_millis(hour * 3_600_000),
        ..dialling("shop", 1, port)
    };
    let records = [at(2, 9), at(2, 9), at(2, 9), at(1, 10), at(1, 80), at(1, 80)];
    for (order, ports) in
        [("", [80, 10, 9]), ("bytes", [9, 80, 10]), ("bytes:asc", [10, 80, 9]), ("port", [9, 10, 80])]
    {
        let query =
            Query { group_by: "port,time:1h".parse().ok(), order: order.parse().ok(), ..Query::default() };
        let rows = Totals::of(&query, &records).finish().map(|row| row.fields["port"].clone());
        assert_eq!(Vec::from_iter(rows), ports.map(FieldValue::Number), "{order}");
    }
}

#[test]
fn groups_are_not_sorted_once_some_found_no_room() {
    let check = |order: &str, most| {
        let query = Query { group_by: "pod".parse().ok(), order: order.parse().ok(), ..Query::default() };
        let mut totals = Totals { most, ..Totals::new(&query) };
        ["a", "b", "c"].map(in_namespace).iter().for_each(|record| totals.add_record(&query, record));
        totals.check().is_ok()
    };
    assert_eq!([check("bytes", 3), check("bytes", 2), check("", 2)], [true, false, true]);
}

#[test]
fn a_label_falls_back_to_the_namespaces() {
    let of = |own: &[(&str, &str)]| {
        let mut record = crate::record::tests::example();
        let who = std::sync::Arc::make_mut(&mut record.owner.identity);
        (who.labels, who.namespace_labels) =
            (own.iter().copied().collect(), [("team", "red")].into_iter().collect());
        record
    };
    let records = [of(&[]), of(&[]), of(&[("team", "blue")])];
    let connections = |filter: &str| {
        let query = Query {
            filter: vec![filter.parse().unwrap()].into(),
            group_by: "label:team".parse().ok(),
            ..Query::default()
        };
        Vec::from_iter(
            Totals::of(&query, &records)
                .finish()
                .map(|it| format!("{} {}", it.fields["label_team"], it.sum.connections)),
        )
    };
    assert_eq!(connections("label=team"), ["red 2", "blue 1"]);
    assert_eq!(connections("label=team=red"), ["red 2"]);
}
