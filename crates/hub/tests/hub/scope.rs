//! What a namespace's user is told must be the same whatever other tenants are, and do.

use std::time::Duration;

use podwire_api::Event;
use podwire_model::{Field, Filter, FlowId, Gap, Query, Question, Record, Verdict, When, Window};
use serde_json::{Value, json};

use crate::agent::{Script, pod, record, then};
use crate::rig::{N1, N2, Rig};

const PAYMENTS: &str = "203.0.113.5:443";

/// `shop` has called a pod of `bank`, and has been refused at an address that `bank` holds only if it `is_busy`.
fn world(is_busy: bool) -> [Script; 2] {
    let (name, node) = if is_busy { ("teller", "n1") } else { ("clerk", "n2") };
    let theirs = json!({
        "kind": "pod", "namespace": "bank", "name": name, "uid": name, "workload": name, "labels": {"app": name},
        "namespace_labels": {"tier": name}, "zone": "a", "node": node, "watched": is_busy, "process": name, "pid": 7
    });
    let holder = if is_busy { theirs.clone() } else { json!({"kind": "unknown", "node": "n2"}) };
    let own = |id, remote, more| Record {
        id: FlowId(id),
        ..record("out", pod("shop", "cart"), "10.244.1.2:4000", remote, more)
    };
    let mut n1 = vec![
        own(1, "10.244.2.8:80", json!({"peer": theirs})),
        own(2, "10.244.2.9:80", json!({"peer": holder, "outcome": "refused"})),
        own(3, "198.51.100.7:443", json!({"outside": "192.0.2.11:37250"})),
    ];
    let mut n2 = Vec::new();
    if is_busy {
        let call = |local, outside: &str| {
            record("out", pod("bank", name), local, PAYMENTS, json!({"outside": outside}))
        };
        n1.extend((0..1200).map(|port| call("10.244.1.9:1", &format!("192.0.2.11:{}", 37_250 + port))));
        n2.push(call("10.244.2.9:1", "192.0.2.12:1"));
    }
    let evicted = Vec::from_iter(is_busy.then(|| Gap::evicted("namespace bank", then(), then())));
    [Script { gaps: evicted, ..Script::new(N1, &n1) }, Script::new(N2, &n2)]
}

fn question(address: &str, peer: &str) -> Question {
    let when = Some(When::new(then(), When::DEFAULT_WITHIN));
    Question { address: address.parse().ok(), peer: peer.parse().ok(), proto: None, when }
}

/// Each question, with its whole answer.
async fn answers(is_busy: bool) -> Vec<(String, Value)> {
    let rig = Rig::start(world(is_busy)).await;
    let (shop, mut answers) = (rig.user("shop"), Vec::new());
    for address in ["", "192.0.2.11", "192.0.2.11:37250", "192.0.2.12:1", "10.244.2.9", "10.244.1.2"] {
        for peer in ["", PAYMENTS, "10.244.2.9"].into_iter().skip(usize::from(address.is_empty())) {
            answers.push((
                format!("whois {address} {peer}"),
                json!(shop.whois(question(address, peer)).await.unwrap()),
            ));
        }
    }
    answers.push(("token".to_owned(), json!(shop.token("teller").await.unwrap())));

    let window = Window { since: then(), until: then() + Duration::from_secs(60) };
    let filters = "label=app=teller to-label=app!=teller pod=tel workload=teller node=n2 process=teller pid=7 \
                   kind=unknown not-kind=pod to-namespace=bank not-pod=bank/tel";
    let filters = filters.split_whitespace().map(|it| (Filter::from(vec![it.parse().unwrap()]), None));
    let groups = Field::ALL.iter().map(|field| (Filter::default(), field.name().parse().ok()));
    for (filter, group_by) in filters.chain(groups).chain([(Filter::default(), None)]) {
        let query = Query { filter, group_by, ..Query::new(window) };
        let (mut events, mut all) = (shop.flows(&query).await.unwrap(), Vec::new());
        while let Some(event) = events.next().await.unwrap() {
            all.extend((event != Event::Alive {}).then_some(event));
        }
        assert_eq!(json!(all[0]), json!({"namespaces": ["shop"]}));
        answers.push((format!("{query:?}"), json!(all)));
    }

    let mut events = shop.follow(&Filter::from(vec!["not-label=app=teller".parse().unwrap()])).await.unwrap();
    rig.agents[0].script.emit(&rig.agents[0].script.records);
    for nth in 0..3 {
        let interval = loop {
            if let Some(Event::Interval(interval)) = events.next().await.unwrap() {
                break interval;
            }
        };
        answers.push((format!("interval {nth}"), json!(interval)));
    }
    answers
}

#[tokio::test]
async fn a_tenants_answers_do_not_depend_on_what_others_are_or_do() {
    let (quiet, busy) = (answers(false).await, answers(true).await);
    quiet.iter().zip(&busy).for_each(|(quiet, busy)| assert_eq!(quiet, busy));
    let peers = busy.iter().rev().take(3).map(|(_, interval)| &interval["peer"]);
    let expected =
        json!([{"kind": "external"}, {"kind": "unknown"}, {"kind": "pod", "namespace": "bank", "zone": "a"}]);
    assert_eq!(json!(Vec::from_iter(peers)), expected);
}

#[tokio::test]
async fn a_verdict_is_about_the_callers_namespaces_and_says_so() {
    let rig = Rig::start(world(true)).await;
    for (user, address, peer, verdict, matches) in [
        ("shop", "192.0.2.11:37250", "", Verdict::Exact, 1),
        ("admin", "192.0.2.11:37250", "", Verdict::Ambiguous, 2),
        ("shop", "", PAYMENTS, Verdict::None, 0),
        ("shop", "10.244.2.9", "", Verdict::NotRecorded, 0),
        ("bank", "192.0.2.11", "", Verdict::Ambiguous, 1000),
    ] {
        let answer = rig.user(user).whois(question(address, peer)).await.unwrap();
        assert_eq!((answer.answer, answer.matches.len()), (verdict, matches), "{user} {address} {peer}");
        assert_eq!(json!(answer)["namespaces"], json!((user != "admin").then_some([user])));
    }
    let window = Window { since: then(), until: then() + Duration::from_secs(1) };
    assert_eq!(json!(rig.user("shop").coverage(window).await.unwrap())["namespaces"], json!(["shop"]));
}

#[tokio::test]
async fn gaps_do_not_show_on_which_node_anothers_pod_runs() {
    let stopped = || vec![Gap { from: then(), to: then(), reason: "agent stopped".to_owned() }];
    let rig =
        Rig::start([N1, N2].map(|addresses| Script { gaps: stopped(), ..Script::new(addresses, &[]) })).await;
    // The cluster knows these as pods of `shop`.
    let gaps = async |user, address| rig.user(user).whois(question(address, "")).await.unwrap().gaps.len();
    assert_eq!(
        [gaps("shop", "10.9.1.1").await, gaps("bank", "10.9.1.1").await, gaps("bank", "10.9.9.9").await],
        [1, 2, 2]
    );
}
