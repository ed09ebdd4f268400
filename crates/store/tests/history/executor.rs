//! Random queries, against a plain scan of the changes that were written.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::Duration;

use fastrand::Rng;
use podwire_model::{
    Change, Condition, Counts, Direction, Distinct, DnsError, EndedBy, Endpoint, Field, FlowId, Measure,
    Micros, Outcome, Party, Proto, Query, Question, Ranking, Reach, Record, Scope, Signs, Timestamp, Totals,
    When, Window,
};
use podwire_store::Reader;
use serde_json::json;

use crate::copy::Copy;
use crate::fixture::*;

const SECONDS: i64 = 2 * HOUR + 900;
const ADDRESSES: [&str; 9] = [
    "10.244.1.2",
    "10.244.1.3",
    "10.244.2.9",
    "10.96.0.1",
    "192.0.2.11",
    "198.51.100.7",
    "127.0.0.1",
    "fd00::2",
    "2001:db8::5",
];
const PORTS: [u16; 6] = [0, 53, 80, 443, 8080, 40_000];
const CONDITIONS: &str = "namespace=n0 from-namespace=n1 to-namespace=n2 pod=n0/p pod=p1 workload=w0 service=n1/s1 \
    fqdn=h1.example fqdn=*.example label=app=a1 ip=10.244.1.2 ip=10.0.0.0/8 from-ip=192.0.2.11 to-ip=fd00::/8 \
    to-ip=198.51.100.0/24 port=80 port=1-1023 from-port=40000-50000 to-port=443 port=0 proto=udp direction=out \
    direction=in direction=forward outcome=refused process=q1 pid=101 pid=70000 container=main unit=u1 kind=pod \
    kind=external node=there user=1 exe=/bin/* image=i1 sni=*.example sni=h2.example failed=true failed=false ended-by=reset \
    ended-by=timeout dns-error=nxdomain min-connect=2ms min-rtt=500us min-response=30ms min-retransmits=2";

fn pick<T: Clone>(random: &mut Rng, all: &[T]) -> T {
    all[random.usize(..all.len())].clone()
}

fn maybe<T>(random: &mut Rng, one_in: u8, value: impl FnOnce(&mut Rng) -> T) -> Option<T> {
    (random.u8(..one_in) == 0).then(|| value(random))
}

fn parties() -> Vec<Party> {
    let pod = |nth: usize| {
        json!({
            "kind": "pod", "namespace": format!("n{}", nth % 3), "name": format!("p{nth}"), "uid": format!("u{nth}"),
            "container": "main", "workload": format!("w{}", nth % 2), "labels": {"app": format!("a{}", nth % 2)},
            "zone": format!("z{}", nth % 2), "process": format!("q{}", nth % 2), "watched": nth % 4 == 1,
            "user": (nth % 2).to_string(), "exe": format!("/bin/q{nth}"), "image": format!("i{}", nth % 3),
        "node": (["here", "there", "far"][nth % 3]), "service": format!("s{nth}"), "service_namespace": format!("n{}", nth % 3),
        })
    };
    let others = [
        json!({"kind": "external"}),
        json!({"kind": "external"}),
        json!({"kind": "unknown"}),
        json!({"kind": "range", "name": "vpc"}),
        json!({"kind": "unit", "name": "u1.service", "watched": true}),
        json!({"kind": "process", "process": "q1"}),
        json!({"kind": "service", "name": "s1", "namespace": "n1", "served_by_pods": true}),
    ];
    (0..6).map(pod).chain(others).map(|party| serde_json::from_value(party).unwrap()).collect()
}

fn end(random: &mut Rng) -> Endpoint {
    let port = if random.bool() { pick(random, &PORTS) } else { random.u16(32_768..) };
    Endpoint::new(pick(random, &ADDRESSES).parse().unwrap(), Some(port).filter(|_| random.u8(..10) > 0))
}

/// What many connections share, so that the files have long runs as well as short ones.
fn shape(random: &mut Rng, parties: &[Party]) -> Record {
    Record {
        node: "here".into(),
        proto: pick(random, &[Proto::TCP, Proto::UDP]),
        direction: pick(random, Direction::ALL),
        outcome: pick(random, Outcome::ALL),
        owner: Party { watched: false, ..pick(random, parties) },
        peer: pick(random, parties),
        outside: maybe(random, 2, end),
        backend: maybe(random, 3, end),
        origin: maybe(random, 5, end),
        tunnel: random.u8(..30) == 0,
        summary: false,
        dns_error: maybe(random, 9, |it| pick(it, DnsError::ALL)),
        outside_unknown: random.u8(..30) == 0,
        backend_unknown: random.u8(..30) == 0,
        ..Record::blank()
    }
}

/// Each connection's changes, the last of which has its true names.
fn traffic(random: &mut Rng, count: u64) -> Vec<Vec<Change>> {
    let parties = parties();
    let shapes: Vec<_> = (0..150).map(|_| shape(random, &parties)).collect();
    let connection = |id| {
        let common = random.usize(1..=shapes.len());
        let mut record = Record {
            id: FlowId(id),
            local: end(random),
            remote: end(random),
            ..pick(random, &shapes[..common])
        };
        for optional in [&mut record.outside, &mut record.backend, &mut record.origin].into_iter().flatten() {
            *optional = end(random);
        }
        record.dns = maybe(random, 2, |random| format!("h{}.example", random.u8(..4)).into());
        [record.owner.pid, record.peer.pid] =
            [2, 4].map(|one_in| maybe(random, one_in, |it| pick(it, &[101, 102, 70_000])));
        record.sni = maybe(random, 3, |random| format!("h{}.example", random.u8(..4)).into());
        record.dns_query = record.dns_error.map(|_| format!("gone{}", random.u8(..3)).into());
        let time = |random: &mut Rng| {
            maybe(random, 2, |it| Micros::of(Duration::from_micros(it.u64(50..100) << it.u32(..12))))
        };
        (record.signs.connect_us, record.signs.response_us) = (time(random), time(random));
        // Most begin in the first slice, so that its row groups are large.
        let latest = if random.u8(..4) == 0 { SECONDS } else { HOUR };
        record.start = at(0) + Duration::from_millis(random.u64(..1000 * latest as u64));
        let (beats, is_counted, mut seen) =
            (pick(random, &[1, 1, 1, 1, 2, 4]), random.u8(..20) > 0, record.start);
        let guess = maybe(random, 10, |random| pick(random, &parties));
        let change = |beat| {
            let pause = pick(random, &[50, 20_000, 100_000, 900_000]);
            seen = (seen + Duration::from_millis(random.u64(..pause))).min(at(SECONDS));
            let [tx_bytes, rx_bytes, tx_packets, rx_packets, retransmits] =
                [9000, 1 << 40, 9, 2, 2].map(|most| random.u64(..most));
            let counts =
                is_counted.then_some(Counts { tx_bytes, rx_bytes, tx_packets, rx_packets, retransmits });
            let owner = guess.clone().filter(|_| beat < beats).unwrap_or(record.owner.clone());
            let end = Some(seen).filter(|_| beat == beats && random.u8(..30) > 0);
            let ended_by = end.and_then(|_| maybe(random, 2, |it| pick(it, EndedBy::ALL)));
            record.signs = Signs {
                rtt_us: time(random).or(record.signs.rtt_us),
                ended_by,
                failed: ended_by.is_some() && random.bool(),
                ..record.signs
            };
            Change { record: Record { counts, owner, end, ..record.clone() }, last_seen: seen, anchor: None }
        };
        (1..=beats).map(change).collect()
    };
    (0..count).map(connection).collect()
}

fn random_query(random: &mut Rng) -> Query {
    let conditions: Vec<_> = CONDITIONS.split_whitespace().collect();
    let condition = |random: &mut Rng| {
        let condition: Condition = pick(random, &conditions).parse().unwrap();
        if random.u8(..4) == 0 { condition.negate() } else { condition }
    };
    let filter: Vec<_> = (0..pick(random, &[0, 1, 1, 2, 3])).map(|_| condition(random)).collect();
    let mut by: Vec<_> = (0..random.usize(1..4)).map(|_| pick(random, Field::ALL).name()).collect();
    by.extend(maybe(random, 3, |random| pick(random, &["time:1m", "time:7m", "time:1h", "label:app"])));
    let since = random.i64(-100..SECONDS);
    let until = since + random.i64(1..SECONDS);
    let beginning = at(random.i64(-HOUR..HOUR));
    Query {
        filter: filter.into(),
        group_by: Some(by.join(",").parse().unwrap()),
        measure: pick(random, &[Measure::Traffic, Measure::Health]),
        distinct: Distinct::ALL.iter().copied().filter(|_| random.u8(..4) == 0).collect(),
        scope: maybe(random, 4, |_| {
            Scope::from_iter([("n0".to_owned(), beginning), ("n1".to_owned(), Timestamp::MIN)])
        })
        .unwrap_or_default(),
        reach: pick(random, &[Reach::default(), Reach::every_node(), Reach::from_iter(["here", "there"])]),
        ..Query::new(if random.bool() { ALL_TIME } else { window(since, until) })
    }
}

/// The totals and the records of a query whose window is aligned.
fn plain_scan(connections: &[Vec<Change>], query: &Query) -> (Totals, Vec<Record>) {
    let (mut totals, mut records, Window { since, until }) = (Totals::new(query), Vec::new(), query.window);
    for changes in connections {
        let mut record = changes.last().unwrap().record.clone();
        if record.start >= until || record.end.is_some_and(|end| end < since) {
            continue;
        }
        let mut minutes = BTreeMap::<_, Change>::new();
        for change in changes.iter().filter(|change| (since..until).contains(&change.last_seen)) {
            let mut row = change.clone();
            let earlier = minutes.get(&(change.last_seen.millis() / 60_000)).and_then(|it| it.record.counts);
            row.record.counts.iter_mut().for_each(|counts| *counts += earlier.unwrap_or_default());
            minutes.insert(change.last_seen.millis() / 60_000, row);
        }
        let mut sum = Counts::default();
        minutes.values().for_each(|row| sum += row.record.counts.unwrap_or_default());
        record.counts = record.counts.map(|_| sum);
        if query.adds_whole_connections() {
            totals.add_record(query, &record);
        } else if let Some(mut counted) = query.count(&record) {
            totals.add(query, &counted, Counts::default(), changes.last().unwrap().last_seen, true);
            for (minute, Change { record, last_seen, .. }) in &minutes {
                // The round that seals a minute's row can bring the next minute's first change.
                let at_sealing = changes.iter().rfind(|it| it.last_seen.millis() <= (minute + 1) * 60_000);
                counted.like.to_mut().signs.rtt_us = at_sealing.unwrap().record.signs.rtt_us;
                totals.add(query, &counted, record.counts.unwrap_or_default(), *last_seen, false);
            }
        }
        records.extend(query.select(&record).map(|record| record.into_owned()));
    }
    (totals, records)
}

fn check_query(reader: &Reader, connections: &[Vec<Change>], query: &Query) {
    let (totals, expected) =
        plain_scan(connections, &Query { window: reader.align(query.window).unwrap(), ..query.clone() });
    let added: Vec<_> = reader.totals(query, &mut go_on).unwrap().finish().collect();
    let scanned = Vec::from_iter(totals.finish());
    assert!(
        added == scanned,
        "the totals of {query:?}: {:?}",
        added.iter().zip(&scanned).find(|(one, other)| one != other)
    );
    let mut listed = Vec::new();
    let each = |record: Option<&Record>| {
        listed.extend(record.cloned());
        ControlFlow::Continue(())
    };
    reader.flows(query, each).unwrap();
    listed.sort_by_key(|record| record.id);
    assert!(listed == expected, "the records of {query:?}");

    let keys =
        "bytes sent:asc received packets start:desc end duration owner -owner process state remote -remote";
    let keys = Vec::from_iter(keys.split(' '));
    let key = keys[expected.len() % keys.len()];
    let query = Query {
        group_by: None,
        distinct: Vec::new(),
        measure: Measure::Traffic,
        order: key.parse().ok(),
        limit: Some(20),
        ..query.clone()
    };
    let [mut first, mut of_all] = [(); 2].map(|()| Ranking::new(&query));
    expected.iter().for_each(|record| _ = of_all.offer(record));
    let each = |record: Option<&Record>| {
        record.into_iter().for_each(|record| _ = first.offer(record));
        ControlFlow::Continue(())
    };
    reader.flows(&query, each).unwrap();
    assert!(first.finish().unwrap().eq(of_all.finish().unwrap()), "the first of {query:?}");
}

/// A batch gives what a look at every record gives.
fn check_whois(reader: &Reader, connections: &[Vec<Change>], random: &mut Rng) {
    let (_, records) = plain_scan(connections, &Query::default());
    let question = |_| {
        let record = &records[random.usize(..records.len())];
        let some_end = |random: &mut Rng, ends: &[Endpoint]| Endpoint { port: None, ..pick(random, ends) };
        let address = Some(pick(random, &[record.seen_as(), record.local]));
        let peer = maybe(random, 2, |random| some_end(random, &[record.remote, record.true_remote()]));
        let port_alone = Endpoint { ip: [0; 4].into(), ..record.true_remote() };
        let peer = peer.or(Some(port_alone).filter(|end| end.port.is_some() && random.bool()));
        Question { address, peer, proto: None, when: Some(When::new(record.start, Duration::from_secs(2))) }
    };
    let questions: Vec<_> = (0..40).map(question).collect();
    let mut answered = 0;
    let mut check = |place: usize, answer: podwire_model::Answer| {
        let (question, when) = (questions[place], questions[place].when.unwrap());
        let mut inquiry = podwire_model::Inquiry::new(&question, when, &[], &Scope::EVERYTHING);
        records
            .iter()
            .for_each(|it| inquiry.consider(it, Window::through(it.start, it.end.unwrap_or(at(SECONDS)))));
        let ids = |matches: Vec<Record>| {
            std::collections::BTreeSet::from_iter(
                matches.iter().map(|it| (it.id, it.counts.map(Counts::bytes))),
            )
        };
        assert_eq!(ids(answer.matches), ids(inquiry.judge(Vec::new(), true).matches), "{question:?}");
        answered += 1;
    };
    reader.whois_many(&questions, &Scope::EVERYTHING, &mut go_on, &mut check).unwrap();
    assert_eq!(answered, questions.len());
}

#[test]
fn the_executor_agrees_with_a_plain_scan_in_a_folder_and_in_its_copy() {
    let (seeds, queries) = if std::env::var_os("PODWIRE_FULL").is_some() { (3, 60) } else { (1, 25) };
    for seed in 0..seeds {
        let random = &mut Rng::with_seed(seed);
        let connections = traffic(random, 6000);
        let mut rounds =
            BTreeMap::<_, Vec<_>>::from_iter((0..=SECONDS / 10).map(|round| (round, Vec::new())));
        for change in connections.iter().flatten() {
            rounds
                .entry((change.last_seen.millis() - at(0).millis() + 9999) / 10_000)
                .or_default()
                .push(change.clone());
        }
        let (history, mut writer) = History::started();
        let mut copy = Copy::default();
        for (round, changes) in &rounds {
            writer.write(changes, &[], at(round * 10)).unwrap();
            if round % 29 == 0 {
                copy.update(&history.reader, false);
            }
        }
        assert!(history.with_extension("part").len() > 3);

        for hours in [None, Some(0), Some(27)] {
            hours.into_iter().for_each(|hours| _ = idle(&mut writer, SECONDS, hours));
            // Once it is compacted, bytes are known only by the hour.
            let is_exact = |query: &Query| {
                hours != Some(27)
                    || query.measure == Measure::Traffic
                        && query
                            .group_by
                            .as_ref()
                            .and_then(|by| by.step())
                            .is_none_or(|step| step.length().as_secs() == 3600)
            };
            let mut asked: Vec<_> = (0..queries).map(|_| random_query(random)).filter(is_exact).collect();
            // These are answered from the sums of runs, and from the stored class of the peer's address.
            let stored = ["port,time:1h", "namespace,time:2h", "locality,peer-network"];
            asked.extend(stored.map(|by| Query { group_by: by.parse().ok(), ..Query::default() }));
            copy.update(&history.reader, false);
            for reader in [&history.reader, &copy.reader()] {
                asked.iter().for_each(|query| check_query(reader, &connections, query));
                check_whois(reader, &connections, random);
            }
        }
    }
}
