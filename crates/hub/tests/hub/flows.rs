use std::time::{Duration, Instant};

use podwire_api::{Client, ClientError, Event, Events};
use podwire_model::{Distinct, Field, Filter, Gap, Query, Record, Sum, Total, Window};
use serde_json::{Value, json};

use crate::agent::{Script, pod, record, then, visit};
use crate::rig::{N1, N2, N3, Rig, comes_true, reasons};

#[derive(Default)]
struct Listing {
    records: Vec<Record>,
    totals: Vec<Total>,
    gaps: Vec<Gap>,
}

impl Listing {
    fn sum(&self) -> (u64, u64) {
        let mut sum = Sum::default();
        self.totals.iter().for_each(|total| sum += total.sum);
        (sum.bytes, sum.connections)
    }
}

fn query(conditions: &[&str], by: &str) -> Query {
    Query {
        filter: conditions.iter().map(|each| each.parse().unwrap()).collect::<Vec<_>>().into(),
        group_by: by.parse().ok(),
        ..Query::new(Window { since: then(), until: then() + Duration::from_secs(60) })
    }
}

async fn list(client: &Client, conditions: &[&str], by: &str) -> Result<Listing, ClientError> {
    ask(client, &query(conditions, by)).await
}

async fn ask(client: &Client, query: &Query) -> Result<Listing, ClientError> {
    let (mut events, mut listing) = (client.flows(query).await?, Listing::default());
    while let Some(event) = events.next().await? {
        match event {
            Event::Record(record) => listing.records.push(record),
            Event::Total(total) => listing.totals.push(total),
            Event::Gap(gap) => listing.gaps.push(gap),
            Event::Coverage(coverage) => listing.gaps.extend(coverage.gaps),
            _ => {}
        }
    }
    Ok(listing)
}

/// Three connections of 5100 bytes to one pod on n2: from a pod on n1, and from two visitors by way of n1,
/// with and without masquerade.
fn traffic() -> [Script; 2] {
    let on = |node: &str| json!({"peer": {"kind": "pod", "node": node}});
    let call = record("out", pod("bank", "teller"), "10.244.1.2:1", "10.244.2.2:8080", on("n2"));
    let called = record("in", pod("shop", "web"), "10.244.2.2:8080", "10.244.1.2:1", on("n1"));
    let [hop, end] = visit();
    let open_hop = Record { outside: None, ..visit()[0].clone() };
    let open_end = record("in", pod("shop", "web"), "10.244.2.2:8080", "198.51.100.7:5000", Value::Null);
    [Script::new(N1, &[call, hop, open_hop]), Script::new(N2, &[called, end, open_end])]
}

#[tokio::test]
async fn every_grouping_counts_each_byte_and_connection_once() {
    let rig = Rig::start(traffic()).await;
    let (admin, many) = (rig.user("admin"), "pod,container,unit,owner,kind,process,pid,node,proto,port,peer");
    for by in Field::ALL.iter().map(|field| field.name()).chain(["label:app", many]) {
        let listing = list(&admin, &[], by).await.unwrap();
        assert_eq!((listing.sum(), listing.gaps.len()), ((15300, 3), 0), "{by}");
    }
    let rows = json!(list(&admin, &[], "node").await.unwrap().totals);
    assert_eq!([&rows[0]["node"], &rows[0]["bytes"]], [&json!("n2"), &json!(15200)]);
    assert_eq!([&rows[1]["node"], &rows[1]["bytes"]], [&json!("n1"), &json!(100)]);
    assert_eq!(rows[0].get("peer_node"), None);
    // What the visitors sent counts at the pod that got it, even where only the hop saw them.
    let rows = json!(list(&admin, &[], "namespace").await.unwrap().totals);
    let of_shop = ["namespace", "rx_bytes", "connections"].map(|key| &rows[0][key]);
    assert_eq!((json!(of_shop), rows.as_array().unwrap().len()), (json!(["shop", 200, 2]), 2));
}

#[tokio::test]
async fn order_limit_and_distinct_counts_are_of_the_whole_cluster() {
    let call = |name, host: u8, port: u16, sent: u64| {
        record(
            "out",
            pod("shop", name),
            "10.244.1.2:1",
            &format!("203.0.113.{host}:{port}"),
            json!({"tx_bytes": sent}),
        )
    };
    // The pod that sent the most is the first on neither node.
    let n1 = [call("a", 1, 80, 900), call("both", 1, 80, 600), call("both", 2, 80, 1)];
    let n2 = [call("b", 1, 80, 800), call("both", 2, 443, 700), call("both", 3, 80, 2)];
    let rig = Rig::start([Script::new(N1, &n1), Script::new(N2, &n2)]).await;
    // Too long for a URL, both to the hub and from it.
    let addresses =
        Vec::from_iter((0..5000).map(|it| format!("to-ip=203.0.{}.{}", 113 + it / 256, it % 256)));
    let conditions = Vec::from_iter(addresses.iter().map(String::as_str));
    for user in ["admin", "shop"].map(|name| rig.user(name)) {
        let records = Query { order: "sent".parse().ok(), limit: Some(3), ..query(&conditions, "") };
        let listed = ask(&user, &records).await.unwrap().records;
        assert_eq!(Vec::from_iter(listed.iter().map(|it| it.counts.unwrap().tx_bytes)), [900, 800, 700]);
        let unsorted = Query { limit: Some(4), ..query(&[], "") };
        assert_eq!(ask(&user, &unsorted).await.unwrap().records.len(), 4);

        let (group_by, distinct) = ("pod".parse().ok(), Distinct::ALL.into());
        let totals =
            ask(&user, &Query { group_by, distinct, limit: Some(1), ..records }).await.unwrap().totals;
        let rows = totals
            .iter()
            .map(|it| json!([it.fields["pod"], it.sum.tx_bytes, it.peers, it.ports, it.sketches]));
        assert_eq!(Vec::from_iter(rows), [json!(["both", 1303, 3, 2, {}])]);
    }
}

#[tokio::test]
async fn a_download_between_nodes_is_received_in_a_group_that_has_both_ends() {
    let [mut n1, mut n2] = traffic();
    [&mut n1, &mut n2].into_iter().for_each(|script| script.records.truncate(1));
    let rig = Rig::start([n1, n2]).await;
    let totals = list(&rig.user("admin"), &["to-port=8080"], "port").await.unwrap().totals;
    assert_eq!(Vec::from_iter(totals.iter().map(|it| (it.sum.tx_bytes, it.sum.rx_bytes))), [(100, 5000)]);
}

#[tokio::test]
async fn totals_per_node_have_both_ends_but_show_a_viewer_only_its_own() {
    let rig = Rig::start(traffic()).await;
    let query = Query { per_node: true, ..query(&["namespace=shop", "namespace=bank"], "namespace") };
    // The hops that forwarded to shop have no owner.
    for (user, expected) in
        [("admin", json!([["shop", 3], [null, 2], ["bank", 1]])), ("shop", json!([["shop", 3]]))]
    {
        let query = if user == "admin" {
            query.clone()
        } else {
            Query { filter: Filter::default(), ..query.clone() }
        };
        let (mut events, mut rows) = (rig.user(user).flows(&query).await.unwrap(), Vec::new());
        while let Some(event) = events.next().await.unwrap() {
            if let Event::Total(total) = event {
                rows.push(json!([total.fields.get("namespace"), total.sum.connections]));
            }
        }
        assert_eq!(json!(rows), expected, "{user}");
    }
}

#[tokio::test]
async fn peers_that_no_hub_named_in_time_are_placed_when_they_are_added_up() {
    let unknown = || json!({"peer": {"kind": "unknown"}, "peer_unresolved": true});
    let call = |to| record("out", pod("shop", "cart"), "10.9.1.1:1", to, unknown());
    let called = record("in", pod("shop", "web"), "10.9.1.2:80", "10.9.1.1:1", unknown());
    let calls = [call("10.9.1.2:80"), call("203.0.113.5:80")];
    let mut rig = Rig::start([Script::new(N1, &calls), Script::new(N2, &[called])]).await;
    for (user, conditions, doubts) in [
        ("admin", &[][..], 0),
        ("admin", &["port=80"], 2),
        ("admin", &["namespace=shop"], 2),
        ("admin", &["pod=cart"], 1),
        ("shop", &[], 2),
    ] {
        let listing = list(&rig.user(user), conditions, "proto").await.unwrap();
        assert_eq!((listing.sum(), listing.gaps.len()), ((10200, 2), doubts), "{user} {conditions:?}");
    }

    rig.link("n3", Script::new(N3, &[call("10.9.9.9:80")])).await;
    let gaps = list(&rig.user("admin"), &[], "proto").await.unwrap().gaps;
    assert!(matches!(reasons(&gaps)[..], [only] if only.starts_with("node n3: some peers are unknown")));
}

#[tokio::test]
async fn attempts_on_unused_addresses_put_only_their_own_bytes_in_doubt() {
    let probe = |received: u64| {
        let unknown = json!({"peer": {"kind": "unknown"}, "outcome": "refused", "rx_bytes": received});
        record("out", pod("shop", "cart"), "10.9.1.1:1", "10.9.9.9:80", unknown)
    };
    let mut rig = Rig::start([Script::new(N1, &vec![probe(0); 10])]).await;
    assert_eq!(list(&rig.user("admin"), &[], "proto").await.unwrap().gaps, []);
    rig.link("n2", Script::new(N2, &vec![probe(40); 10])).await;
    let gaps = list(&rig.user("admin"), &[], "proto").await.unwrap().gaps;
    assert!(
        matches!(&gaps[..], [gap] if gap.reason.contains("up to 400 bytes") && !gap.leaves_time_out()),
        "{gaps:?}"
    );
}

#[tokio::test]
async fn a_filter_by_what_runs_at_both_ends_counts_once() {
    let runs = |name: &str, process: &str| json!({"kind": "pod", "namespace": "shop", "name": name, "process": process, "container": process, "pid": process.len()});
    let on = |node: &str, name: &str| json!({"peer": {"kind": "pod", "namespace": "shop", "name": name, "node": node}});
    let (mut clients, mut servers) = (vec![], vec![]);
    for (port, (client, server)) in (1..).zip([("java", "java"), ("java", "nginx"), ("sh", "java")]) {
        let (from, to) = (format!("10.244.1.2:{port}"), format!("10.244.2.2:{}", 8000 + server.len()));
        clients.push(record("out", runs("cart", client), &from, &to, on("n2", "web")));
        servers.push(record("in", runs("web", server), &to, &from, on("n1", "cart")));
    }
    let rig = Rig::start([Script::new(N1, &clients), Script::new(N2, &servers)]).await;
    for (condition, connections) in
        [("process=java", 3), ("container=java", 3), ("pid=4", 3), ("process=nginx", 1), ("process=sh", 1)]
    {
        let listing = list(&rig.user("admin"), &[condition], "proto").await.unwrap();
        assert_eq!((listing.sum(), listing.gaps), ((5100 * connections, connections), vec![]), "{condition}");
    }
}

#[tokio::test]
async fn a_call_through_a_node_port_counts_once_for_the_owner_of_both_ends() {
    let (client, port, backend) = ("10.244.1.2:1", "192.0.2.13:30080", "10.244.2.2:8080");
    let web = json!({"kind": "pod", "namespace": "shop", "name": "web", "service": "web", "service_namespace": "shop"});
    let on = |mut party: Value, node: &str| {
        party["node"] = node.into();
        party
    };
    let service = json!({"kind": "service", "namespace": "shop", "name": "web", "service": "web", "service_namespace": "shop"});
    let call = record("out", pod("shop", "cart"), client, port, json!({"peer": on(service, "n3")}));
    let nat = json!({"outside": "192.0.2.13:9", "backend": backend, "peer": on(web.clone(), "n2")});
    let hop = record("forward", on(pod("shop", "cart"), "n1"), client, port, nat);
    let hidden = record(
        "in",
        web.clone(),
        backend,
        "192.0.2.13:9",
        json!({"peer": {"kind": "node", "name": "n3", "node": "n3"}}),
    );
    let beside_the_port =
        record("in", web, backend, client, json!({"outside": port, "peer": on(pod("shop", "cart"), "n1")}));
    for (on_n2, on_n3) in [(vec![hidden], hop), (vec![], beside_the_port)] {
        let rig = Rig::start([
            Script::new(N1, std::slice::from_ref(&call)),
            Script::new(N2, &on_n2),
            Script::new(N3, &[on_n3]),
        ])
        .await;
        for (user, conditions) in [("admin", &[][..]), ("admin", &["namespace=shop"]), ("shop", &[])] {
            assert_eq!(
                list(&rig.user(user), conditions, "proto").await.unwrap().sum(),
                (5100, 1),
                "{user} {conditions:?} {on_n2:?}"
            );
        }
    }
}

#[tokio::test]
async fn replies_through_a_service_with_no_known_backend_count_once() {
    let call = |served_by_pods: bool, outcome: &str| {
        let peer =
            json!({"kind": "service", "namespace": "shop", "name": "web", "served_by_pods": served_by_pods});
        let more = json!({"peer": peer, "outcome": outcome});
        record("out", pod("bank", "teller"), "10.244.1.2:1", "10.96.0.80:80", more)
    };
    // Only the first has a record at its other end.
    let calls = [call(true, "established"), call(false, "established"), call(true, "refused")];
    let teller = json!({"peer": {"kind": "pod", "namespace": "bank", "name": "teller", "node": "n1"}});
    let called = record("in", pod("shop", "web"), "10.244.2.2:8080", "10.244.1.2:1", teller);
    let rig = Rig::start([Script::new(N1, &calls), Script::new(N2, &[called])]).await;
    for by in ["proto", "outcome", "peer-kind"] {
        let listing = list(&rig.user("admin"), &[], by).await.unwrap();
        assert_eq!((listing.sum(), listing.gaps.len()), ((15300, 3), 0), "{by}");
    }
    for (user, conditions) in [
        ("admin", &["namespace=shop"][..]),
        ("admin", &["pod=teller"]),
        ("admin", &["ip=10.96.0.80"]),
        ("bank", &[]),
    ] {
        let listing = list(&rig.user(user), conditions, "proto").await.unwrap();
        assert_eq!(listing.sum(), (15300, 3), "{user} {conditions:?}");
    }
    let _frozen = rig.agents[1].actor.freeze();
    assert_eq!(list(&rig.user("admin"), &[], "proto").await.unwrap().sum(), (15300, 3));
}

#[tokio::test]
async fn what_a_silent_or_failing_node_sent_counts_at_its_receiver() {
    let rig = Rig::start(traffic()).await;
    let _frozen = rig.agents[1].actor.freeze();
    let listing = list(&rig.user("admin"), &[], "proto").await.unwrap();
    assert_eq!(listing.sum(), (15300, 3));
    assert_eq!(reasons(&listing.gaps), ["node n2: its agent did not answer in time"]);

    let [n1, n2] = traffic();
    let rig = Rig::start([Script { fails: true, ..n1 }, n2]).await;
    let listing = list(&rig.user("admin"), &[], "proto").await.unwrap();
    assert_eq!(listing.sum(), (15300, 3));
    assert_eq!(reasons(&listing.gaps), ["node n1: its agent gave no answer: disk on fire"]);
    assert_eq!(list(&rig.user("admin"), &[], "").await.unwrap().gaps, listing.gaps);
}

#[tokio::test]
async fn records_bear_the_node_of_their_link_and_absent_nodes_are_gaps() {
    let rig = Rig::start(traffic()).await;
    rig.list("n3", None);
    let listing = list(&rig.user("admin"), &[], "").await.unwrap();
    let mut nodes: Vec<_> = listing.records.iter().map(|record| &*record.node).collect();
    nodes.sort_unstable();
    assert_eq!(nodes, ["n1", "n1", "n1", "n2", "n2", "n2"]);
    assert_eq!(reasons(&listing.gaps), ["node n3: its agent has no link to this hub"]);
    let status = rig.user("admin").cluster_status().await.unwrap();
    assert_eq!(
        (status.recording, status.nodes.len(), reasons(&status.gaps)),
        (false, 2, reasons(&listing.gaps))
    );
}

#[tokio::test]
async fn a_namespaces_viewer_gets_only_what_it_owns() {
    let rig = Rig::start(traffic()).await;
    let bank = rig.user("bank");
    let records = list(&bank, &[], "").await.unwrap().records;
    assert_eq!(records.iter().map(|it| it.owner.full_name().unwrap()).collect::<Vec<_>>(), ["bank/teller"]);
    for by in ["proto", "pod,container,unit,owner,kind,process,pid,node,proto,port,peer"] {
        assert_eq!(list(&bank, &[], by).await.unwrap().sum(), (5100, 1), "{by}");
    }
    for (client, conditions) in [(&bank, &["namespace=shop"][..]), (&rig.user("nobody"), &[])] {
        assert!(list(client, conditions, "").await.err().unwrap().to_string().contains("forbidden"));
    }
}

#[tokio::test]
async fn a_stalled_reader_holds_up_no_other_question() {
    let rig = Rig::start([Script::new(N1, &vec![visit()[1].clone(); 40_000])]).await;
    let admin = rig.user("admin");
    let mut stalled = admin.flows(&query(&[], "")).await.unwrap();
    while !matches!(stalled.next().await.unwrap().unwrap(), Event::Record(_)) {}
    assert_eq!(list(&admin, &[], "proto").await.unwrap().sum().1, 40_000);
    assert!(admin.cluster_status().await.unwrap().recording);
    rig.agents[0].hubs.look_up(&Default::default()).await.unwrap();
}

#[tokio::test]
async fn an_agent_stops_following_for_a_user_who_has_left() {
    let rig = Rig::start([Script::new(N1, &[])]).await;
    let followers = || rig.agents[0].script.feed.followers();
    // More than a link has streams, so that one that was never freed would show.
    for _ in 0..130 {
        let events = rig.user("admin").follow(&Filter::default()).await.unwrap();
        assert_eq!(followers(), 1);
        drop(events);
        assert!(comes_true(async || followers() == 0).await);
    }
}

async fn next(events: &mut Events) -> Result<String, ClientError> {
    let began = Instant::now();
    loop {
        assert!(began.elapsed() < Duration::from_secs(60), "only heartbeats came");
        match events.next().await?.unwrap() {
            Event::Interval(it) => {
                return Ok(format!("{} {}", it.record.node, it.record.owner.full_name().unwrap()));
            }
            Event::Gap(gap) => return Ok(gap.reason),
            _ => {}
        }
    }
}

#[tokio::test]
async fn a_follower_hears_of_nodes_that_come_and_go_until_it_loses_its_right() {
    let mut rig = Rig::start([Script::new(N1, &[])]).await;
    rig.list("n3", None);
    let records =
        ["bank", "shop"].map(|name| record("out", pod(name, "a"), "10.0.0.1:1", "10.0.0.2:2", Value::Null));
    let mut events = rig.user("shop").follow(&Filter::default()).await.unwrap();
    assert_eq!(next(&mut events).await.unwrap(), "node n3: its agent has no link to this hub");
    rig.agents[0].script.emit(&records);
    assert_eq!(next(&mut events).await.unwrap(), "n1 shop/a");

    rig.link("n3", Script::new(N3, &[])).await;
    assert_eq!(next(&mut events).await.unwrap(), "node n3: it was not followed until now");
    rig.agents[1].script.emit(&records);
    assert_eq!(next(&mut events).await.unwrap(), "n3 shop/a");
    rig.agents.remove(0);
    assert!(next(&mut events).await.unwrap().starts_with("node n1: "));

    rig.cluster.revoked.lock().insert("shop".to_owned());
    assert!(next(&mut events).await.unwrap_err().to_string().ends_with("revoked"));
}

#[tokio::test]
async fn agents_past_those_that_are_asked_at_once_have_their_turn() {
    let one = || record("out", pod("shop", "cart"), "10.244.1.2:4000", "198.51.100.7:443", json!({}));
    let rig = Rig::start((0..65).map(|_| Script::new(N1, &[one()]))).await;
    let admin = rig.user("admin");
    assert_eq!(list(&admin, &[], "").await.unwrap().records.len(), 65);
    assert_eq!(list(&admin, &[], "pod").await.unwrap().sum(), (65 * 5100, 65));
}
