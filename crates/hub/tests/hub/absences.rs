//! Nodes whose agents have not linked yet, and nodes that can have none.

use std::time::Duration;

use podwire_api::{Client, Event};
use podwire_hub::Member;
use podwire_model::{Query, Question, Timestamp, Verdict, When, Window};
use serde_json::Value;

use crate::agent::{Script, pod, record, then};
use crate::rig::{Agent, Hub, N1, Rig, reasons};

fn script() -> Script {
    Script::new(N1, &[record("out", pod("shop", "cart"), "10.244.1.2:1", "203.0.113.5:80", Value::Null)])
}

fn question(address: &str, peer: &str) -> Question {
    Question {
        address: address.parse().ok(),
        peer: peer.parse().ok(),
        proto: None,
        when: Some(When::new(then(), Duration::ZERO)),
    }
}

#[tokio::test]
async fn a_replica_that_has_just_started_holds_a_question_until_its_agents_have_linked() {
    let rig = Rig::start([]).await;
    rig.list("n1", None);
    let hub = Hub::warming_up(&rig.pki, rig.cluster.clone(), Duration::from_secs(600));
    let admin = hub.client(&rig.pki.token("admin"));
    let asked = tokio::spawn(async move { admin.whois(question("10.244.1.2:1", "")).await.unwrap() });
    assert!(crate::rig::comes_true(async || rig.cluster.seen.lock().contains("admin")).await);
    let _agent = Agent::start(&[hub.url()], "n1", rig.pki.token("system:node:n1"), script());
    let answer = asked.await.unwrap();
    assert_eq!((answer.answer, answer.gaps), (Verdict::Exact, vec![]));
}

async fn gaps_of(client: Client, condition: &str) -> Vec<String> {
    let filter = Vec::from_iter(condition.parse().ok()).into();
    let query =
        Query { filter, ..Query::new(Window { since: then(), until: then() + Duration::from_secs(60) }) };
    let mut events = client.flows(&query).await.unwrap();
    loop {
        if let Event::Coverage(coverage) = events.next().await.unwrap().unwrap() {
            assert!(coverage.gaps.iter().all(|gap| !gap.leaves_time_out()));
            return coverage.gaps.into_iter().map(|gap| gap.reason).collect();
        }
    }
}

#[tokio::test]
async fn a_node_that_can_have_no_agent_is_a_gap_only_for_what_it_could_answer() {
    let rig = Rig::start([script()]).await;
    let add = |name: &str, namespaces: &[&str]| {
        let without_agent = Some(namespaces.iter().map(ToString::to_string).collect());
        rig.cluster.members.lock().push(Member {
            name: name.into(),
            from: Timestamp::MIN,
            until: None,
            without_agent,
        });
    };
    let (admin, by_peer) = (rig.user("admin"), question("", "203.0.113.5:80"));
    add("n2", &[]);
    assert_eq!(admin.whois(by_peer).await.unwrap().answer, Verdict::Exact);
    assert_eq!(
        reasons(&admin.whois(question("192.0.2.12:1", "")).await.unwrap().gaps),
        ["node n2: it can have no agent"]
    );

    add("n3", &["bank"]);
    let status = admin.cluster_status().await.unwrap();
    assert_eq!(
        (status.recording, status.gaps, status.without_agents),
        (true, vec![], vec!["n2".into(), "n3".into()])
    );
    assert_eq!(admin.whois(by_peer).await.unwrap().answer, Verdict::Ambiguous);
    assert_eq!(rig.user("shop").whois(by_peer).await.unwrap().answer, Verdict::Exact);
    assert_eq!(admin.whois(question("10.244.1.2:1", "")).await.unwrap().answer, Verdict::Exact);
    for (user, condition, node) in [
        ("admin", "", Some("n3")),
        ("admin", "namespace=bank", Some("n3")),
        ("bank", "", Some("n3")),
        ("admin", "node=n2", Some("n2")),
        ("admin", "node=n1", None),
        ("admin", "namespace=shop", None),
        ("shop", "", None),
        ("shop", "node=n3", None),
    ] {
        let expected = Vec::from_iter(node.map(|node| format!("node {node}: it can have no agent")));
        assert_eq!(gaps_of(rig.user(user), condition).await, expected, "{user} {condition}");
    }
}
