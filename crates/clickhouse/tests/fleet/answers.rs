//! One suite of queries, put to each node's history and to ClickHouse.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::ops::ControlFlow;
use std::time::Duration;

use fastrand::Rng;
use podwire_clickhouse::Archive;
use podwire_export::now;
use podwire_model::{
    Attribute, Change, Condition, Distinct, Endpoint, Field, Filter, Gap, GroupBy, Measure, PublicAddress,
    Query, Question, Ranking, Reach, Record, Scope, Step, Timestamp, Totals, Verdict, When, Window,
};

use crate::made_up::{self, NODES, ODD, address_of};
use crate::rig::{Engine, Node, status_when};

const HOURS: u64 = 4;
const PUBLIC: &str = "203.0.113.9";
const FILTERS: &str = "|namespace=shop|namespace=shop&pod=cart|from-namespace=bank&to-pod=shop/|pod=shop/we&pod=odd
    |workload=deployment/cart&not-workload=bank/cart|to-service=shop/web|service=cart|fqdn=a_b.*&fqdn=*.shop.*|to-fqdn=*
    |label=app in (web,cart),rank!=7,team=a|label=rank>0&label=rank<0&label=rank=|from-label=!app&to-label=app|ip=10.0.0.0/8
    |from-ip=192.0.2.11&from-ip=fd00::/8|ip=::/0&not-port=80|to-port=8080|from-port=40000&proto=udp|direction=in&direction=forward
    |outcome=refused&pid=4121|process=a-long-name-cut-short|container=nginx&container=0123456789ab&container=redis
    |port=443-8080&not-from-port=40001-40002|unit=sshd|kind=external&not-kind=pod|node=n2|namespace=ODD|process=ODD
    |user=root&not-exe=/bin/*|image=images/*&sni=*.example.com|failed=true&ended-by=reset|dns-error=nxdomain&dns-error=other
    |min-connect=200us&min-rtt=200us|min-response=1ms&min-retransmits=1";
const ORDERS: &str =
    "bytes sent:asc received packets start:desc end duration owner:desc process remote:desc state";

/// Changes one connection's life.
type Adjust = fn(&mut [Change]);

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Hours of traffic up to a moment ago, with a restart and a loss in them, all exported.
fn live(node: &Node, engine: &Engine, random: &mut Rng, began: Timestamp, count: u64, adjust: Adjust) {
    let (until, mut due) = (began + seconds(HOURS * 3600), BTreeMap::<_, Vec<Change>>::new());
    for id in 0..count {
        let start = began + Duration::from_millis(id * HOURS * 3_600_000 / count + random.u64(..1000));
        let record = made_up::record(random, node.name, id, start);
        let mut changes = made_up::life(random, record, until);
        adjust(&mut changes);
        for change in changes {
            due.entry(change.last_seen).or_default().push(change);
        }
    }
    let mut writer = node.writer(began);
    let public = PublicAddress { outside: PUBLIC.parse().unwrap(), inside: address_of(node.name) };
    writer
        .set_addresses(&[public.inside], if node.name == "n1" { std::slice::from_ref(&public) } else { &[] });
    let loss = Gap { from: began + seconds(5000), to: began + seconds(5400), reason: ODD.into() };
    writer.write(&[], &[loss], began).unwrap();
    let (mut previous, halfway) = (began, due.len() / 2);
    for (nth, (time, changes)) in due.into_iter().enumerate() {
        if nth == halfway {
            writer.close(previous).unwrap();
            writer = node.writer(time);
        }
        writer.write(&changes, &[], time).unwrap();
        previous = time;
    }
    let exporters = node.exporters(engine, "url", &writer);
    writer.close(until).unwrap();
    let complete = format!(
        "SELECT max(toUnixTimestamp64Milli(until)) FROM podwire.coverage WHERE kind = 'covered' AND node = '{}'",
        node.name
    );
    status_when(&exporters, |status| {
        status.records > 0 && engine.sql(&complete) == until.millis().to_string()
    });
    exporters.finish();
}

fn stored(nodes: &[Node], window: Window) -> Vec<Record> {
    let mut records = Vec::new();
    for node in nodes {
        let each = |record: Option<&Record>| {
            records.extend(record.cloned());
            ControlFlow::Continue(())
        };
        node.reader.flows(&Query::new(window), each).unwrap();
    }
    records
}

/// With more values for each flag, which match nothing.
fn padded(filter: &Filter, count: u32) -> Filter {
    let mut padded = filter.clone();
    for (clause, number) in filter.clauses().iter().flat_map(|it| (0..count).map(move |number| (it, number)))
    {
        let value = match clause.subject().0 {
            Attribute::Label
            | Attribute::Proto
            | Attribute::Direction
            | Attribute::Outcome
            | Attribute::Kind
            | Attribute::EndedBy
            | Attribute::DnsError => continue,
            attribute if attribute.is_of_the_whole_life() => continue,
            Attribute::Ip => format!("{}/{}", Ipv4Addr::from(0x6400_0000 + number * 4), 30 + number % 3),
            _ => (10_000 + number).to_string(),
        };
        padded.add(Condition::from_pair(&clause.conditions()[0].key(), &value).unwrap());
    }
    padded
}

async fn list(archive: &Archive, query: &Query) -> Vec<Record> {
    let (mut listing, mut listed) = (archive.flows(query).await.unwrap(), Vec::new());
    while let Some(record) = listing.next().await.unwrap() {
        listed.push(record);
    }
    listed
}

/// A record does not say when its bytes moved, so each step is asked for by itself.
fn steps(window: Window, by: &GroupBy) -> Vec<Window> {
    let part = |since| {
        let until = by.step().map_or(window.until, |step| step.start(since) + step.length());
        (since < window.until).then(|| Window { since, until: until.min(window.until) })
    };
    std::iter::successors(part(window.since), |earlier| part(earlier.until)).collect()
}

async fn compare_flows(archive: &Archive, nodes: &[Node], began: Timestamp, random: &mut Rng) {
    let reach: Reach = NODES.into_iter().collect();
    let fields: Vec<_> =
        Field::ALL.iter().map(|field| field.name()).chain(["label:rank", "label:team"]).collect();
    let (mut groupings, mut attributes) = (fields.chunks(4).cycle(), BTreeSet::new());
    let mut orders = ORDERS.split(' ').cycle();
    for (nth, conditions) in FILTERS.split('|').chain([""; 3]).enumerate() {
        let conditions = conditions.trim().split('&').filter(|it| !it.is_empty());
        let filter =
            Filter::from(conditions.map(|it| it.replace("ODD", ODD).parse().unwrap()).collect::<Vec<_>>());
        let known = attributes.len();
        attributes.extend(filter.conditions().map(|condition| condition.subject().0));
        let since = began + seconds(random.u64(..HOURS * 3600 - 5000));
        let window = archive
            .survey(Window { since, until: since + seconds(random.u64(2000..4000)) })
            .await
            .unwrap()
            .window;
        let visible = if nth % 4 == 1 {
            Scope::from_iter([("shop".to_owned(), began), (ODD.to_owned(), window.since + seconds(600))])
        } else {
            Scope::EVERYTHING
        };
        let query =
            Query { filter: filter.clone(), scope: visible, reach: reach.clone(), ..Query::new(window) };
        let records = stored(nodes, window);
        let mut expected =
            Vec::from_iter(records.iter().filter_map(|it| Some(query.select(it)?.into_owned())));
        let mut listed = list(archive, &query).await;
        [&mut expected, &mut listed]
            .into_iter()
            .for_each(|all| all.sort_by_key(|it| (it.node.clone(), it.id)));
        assert!(!expected.is_empty(), "nothing passes {filter:?}");
        listed
            .iter()
            .zip(&expected)
            .for_each(|(listed, expected)| assert_eq!(listed, expected, "{filter:?} {window:?}"));
        assert_eq!(listed.len(), expected.len(), "{filter:?}");

        // The longest is past the size of statement that the server takes by default.
        let padded = Query { filter: padded(&filter, if nth == 14 { 6000 } else { 10 }), ..query.clone() };
        if padded != query && (attributes.len() > known || nth == 14 || podwire_lab::full()) {
            let mut listed = list(archive, &padded).await;
            listed.sort_by_key(|it| (it.node.clone(), it.id));
            assert!(listed == expected, "{filter:?} as a long list");
        }
        let query = if nth == 3 { padded } else { query };

        if nth % 3 == 1 || podwire_lab::full() {
            let sorted =
                Query { order: orders.next().unwrap().parse().ok(), limit: Some(7), ..query.clone() };
            let mut ranking = Ranking::new(&sorted);
            assert!(!expected.iter().any(|record| ranking.offer(record)));
            assert_eq!(list(archive, &sorted).await, Vec::from_iter(ranking.finish().unwrap()), "{sorted:?}");
        }

        // The server takes most of a second to plan each.
        let names_no_end = [2, 22].contains(&nth);
        if nth % 3 != 0 && !names_no_end && !podwire_lab::full() {
            continue;
        }
        let step = ["time:10m,", "", "time:1h,", ""][nth / 3 % 4];
        let fields =
            if names_no_end { "service,port".to_owned() } else { groupings.next().unwrap().join(",") };
        let by: GroupBy = format!("{step}{fields}").parse().unwrap();
        let query = Query { group_by: Some(by.clone()), distinct: Distinct::ALL.into(), ..query };
        // As a hub finds the servers that the filter picks too.
        let mut of_an_agent = Query { is_partial: true, ..query.clone() };
        of_an_agent.holders.picked = Totals::of(&of_an_agent, &stored(nodes, window)).take_unplaced().served;
        let mut totals = Totals::new(&query);
        for part in if query.adds_whole_connections() { vec![window] } else { steps(window, &by) } {
            for record in stored(nodes, part) {
                let Some(counted) = of_an_agent.count(&record) else { continue };
                let is_first = part.since == window.since || record.start >= part.since;
                let moved = if query.adds_whole_connections() { record.start } else { part.since };
                totals.add(&query, &counted, record.counts.unwrap_or_default(), moved, is_first);
            }
        }
        let summed = archive.totals(&query).await.unwrap().0;
        assert_eq!(Vec::from_iter(summed.finish()), Vec::from_iter(totals.finish()), "{filter:?} by {by}");
    }
    assert_eq!(Vec::from_iter(attributes), Attribute::ALL);
}

/// The truth is what the nodes' own histories add up to.
async fn compare_health(archive: &Archive, nodes: &[Node], began: Timestamp) {
    let window = archive
        .survey(Window { since: began + seconds(1500), until: began + seconds(4500) })
        .await
        .unwrap()
        .window;
    let trend = Step::counted_from(window.since + seconds(1200), seconds(420));
    for (measure, by, filter) in [
        (Measure::Health, "namespace,time:10m".to_owned(), "not-kind=unit"),
        (Measure::Health, "ended-by,image".to_owned(), "not-kind=unit"),
        (Measure::Trends, format!("direction,host,time:{trend}"), "proto=tcp"),
        (Measure::Failures, "outcome,dns-error".to_owned(), "not-kind=unit"),
    ] {
        let query = Query {
            measure,
            group_by: by.parse().ok(),
            filter: vec![filter.parse().unwrap()].into(),
            reach: NODES.into_iter().collect(),
            ..Query::new(window)
        };
        let (mut totals, partial) = (Totals::new(&query), Query { is_partial: true, ..query.clone() });
        for node in nodes {
            node.reader
                .totals(&partial, &mut || ControlFlow::Continue(()))
                .unwrap()
                .finish()
                .for_each(|total| totals.merge(total));
        }
        let [summed, expected] =
            [archive.totals(&query).await.unwrap().0, totals].map(|it| Vec::from_iter(it.finish()));
        assert!(expected.len() > 5);
        summed
            .iter()
            .zip(&expected)
            .for_each(|(summed, expected)| assert_eq!(summed, expected, "{measure} by {by}"));
        assert_eq!(summed.len(), expected.len());
    }
}

async fn compare_whois(archive: &Archive, nodes: &[Node], began: Timestamp, random: &mut Rng, count: usize) {
    let records =
        stored(nodes, Window { since: began + seconds(120), until: began + seconds(HOURS * 3600 - 600) });
    let mut verdicts = BTreeSet::new();
    for nth in 0..count {
        let record = &records[random.usize(..records.len())];
        let node = nodes.iter().find(|node| node.name == &*record.node).unwrap();
        let at = match nth % 5 {
            0 => began + seconds(random.u64(..HOURS * 3600 - 600)),
            1 => record.end.unwrap_or(record.start).min(began + seconds(HOURS * 3600 - 600)),
            _ => record.start,
        };
        let (ours, theirs) = (record.seen_as(), Some(record.true_remote()));
        let (address, peer) = match nth % 7 {
            0 => (None, theirs),
            1 => (Some(record.local), None),
            2 => (Some(Endpoint { ip: PUBLIC.parse().unwrap(), ..ours }), None),
            3 => (Some(Endpoint { port: None, ..ours }), theirs),
            4 => (Some(Endpoint::new(address_of(node.name), Some(1))), None),
            5 if nth % 2 == 0 && ours.port.is_some() => (
                Some(Endpoint { port: None, ..ours }),
                theirs.map(|end| Endpoint { ip: [0; 4].into(), ..end }),
            ),
            _ => (Some(ours), theirs),
        };
        let when = When::new(at, seconds(random.u64(..40)));
        let question =
            Question { address, peer, proto: random.bool().then_some(record.proto), when: Some(when) };
        let visible = if nth % 3 == 2 { Scope::from_iter(["shop".to_owned()]) } else { Scope::EVERYTHING };
        let expected = node.reader.whois(&question, &visible, &mut || ControlFlow::Continue(())).unwrap();
        assert_eq!(
            archive.whois(&question, when, Some(node.name), &visible).await.unwrap().nodes[node.name],
            expected,
            "{question:?}"
        );
        // A node's own address needs no hint as to where to look.
        if address.is_some_and(|end| end.ip == address_of(node.name)) {
            assert_eq!(
                Vec::from_iter(archive.whois(&question, when, None, &visible).await.unwrap().nodes),
                [(node.name.to_owned(), expected.clone())]
            );
        }
        verdicts.insert(expected.answer);
    }
    assert_eq!(Vec::from_iter(verdicts), Verdict::ALL);
}

#[tokio::test]
async fn the_history_and_clickhouse_give_the_same_answers() {
    let Some(engine) = Engine::start() else { return };
    let (mut random, nodes, began) = (Rng::with_seed(7), NODES.map(Node::new), now() - seconds(HOURS * 3600));
    nodes.iter().for_each(|node| live(node, &engine, &mut random, began, 500, |_| {}));
    let (archive, rounds) = (engine.archive(), if podwire_lab::full() { 8 } else { 1 });
    for _ in 0..rounds {
        compare_flows(&archive, &nodes, began, &mut random).await;
        compare_health(&archive, &nodes, began).await;
        compare_whois(&archive, &nodes, began, &mut random, 35).await;
    }

    let everything = Window { since: began - seconds(60), until: now() + seconds(60) };
    let survey = archive.survey(everything).await.unwrap();
    for node in &nodes {
        let told =
            |gaps: &[Gap]| gaps.iter().filter(|gap| gap.from > began).map(|gap| gap.from).collect::<Vec<_>>();
        assert_eq!(told(&survey.nodes[node.name].gaps), told(&node.reader.gaps(survey.window).unwrap()));
    }
    assert_eq!(
        survey.gaps,
        [Gap { from: survey.window.since, to: began, reason: "before the history began".into() }]
    );
}

/// Its peer keeps one name, and every node that it names has an agent.
fn settle(changes: &mut [Change]) {
    let Some(peer) = changes.first().map(|first| first.record.peer.clone()) else { return };
    for Change { record, .. } in changes {
        record.peer = peer.clone();
        for party in [&mut record.owner, &mut record.peer] {
            party.node.take_if(|node| !NODES.contains(&&**node));
        }
    }
}

#[tokio::test]
async fn a_bill_takes_its_whole_hours_from_the_rollup_unless_a_node_has_no_agent() {
    let Some(engine) = Engine::start() else { return };
    let (mut random, nodes, began) = (Rng::with_seed(7), NODES.map(Node::new), now() - seconds(HOURS * 3600));
    nodes.iter().for_each(|node| live(node, &engine, &mut random, began, 200, settle));
    let (archive, reach) = (engine.archive(), NODES.into_iter().collect::<Reach>());
    let window = archive.survey(Window { since: began + seconds(600), until: now() }).await.unwrap().window;
    let by: GroupBy = "kind,namespace,workload,zone,region,peer-kind,peer-namespace,peer-zone,peer-region,locality,direction"
        .parse()
        .unwrap();
    let query = Query { group_by: Some(by), reach, ..Query::new(window) };
    let expected = Vec::from_iter(Totals::of(&query, &stored(&nodes, window)).finish());
    let bill = async || Vec::from_iter(archive.totals(&query).await.unwrap().0.finish());

    // Whatever the minute, this hour is a whole one.
    let hour = (began + seconds(2 * 3600)).millis() / 3_600_000 * 3600;
    let of_the_hour = format!("toStartOfHour(last_seen) = {hour}");
    engine.sql(&format!(
        "ALTER TABLE podwire.flows UPDATE tx_bytes = 0 WHERE {of_the_hour} SETTINGS mutations_sync = 1"
    ));
    assert_eq!(bill().await, expected);

    engine.sql("DELETE FROM podwire.coverage WHERE node = 'n3'");
    engine.sql("TRUNCATE TABLE podwire.flows");
    assert_eq!(bill().await, []);
}

#[tokio::test]
async fn a_services_replies_are_left_to_its_pods_once_another_node_exports() {
    let Some(engine) = Engine::start() else { return };
    let (mut random, nodes, began) = (Rng::with_seed(7), NODES.map(Node::new), now() - seconds(HOURS * 3600));
    let dial: Adjust = |changes| {
        for Change { record, .. } in changes {
            *record = made_up::at_a_service(record.clone());
            record.owner.node = None;
        }
    };
    let (archive, by) = (engine.archive(), "direction,locality".parse::<GroupBy>().unwrap());
    for count in [1, 2] {
        live(&nodes[count - 1], &engine, &mut random, began, 60, dial);
        let window =
            archive.survey(Window { since: began + seconds(600), until: now() }).await.unwrap().window;
        let reach: Reach = NODES[..count].iter().copied().collect();
        // With no filter, the whole hours may come from the rollup.
        for condition in
            [None, Some("port=80"), Some("ip=10.96.0.80"), Some("kind=service"), Some("not-workload=web")]
        {
            let filter = Filter::from(Vec::from_iter(condition.map(|it| it.parse().unwrap())));
            let query =
                Query { filter, group_by: Some(by.clone()), reach: reach.clone(), ..Query::new(window) };
            let expected = Totals::of(&query, &stored(&nodes[..count], window));
            let summed = archive.totals(&query).await.unwrap().0;
            assert_eq!(
                Vec::from_iter(summed.finish()),
                Vec::from_iter(expected.finish()),
                "{count}: {condition:?}"
            );
        }
    }
}
