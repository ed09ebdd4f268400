use std::time::Duration;

use podwire_model::{Answer, Gap, Question, Verdict, When, Window};
use serde_json::json;

use crate::agent::{Script, pod, record, then, visit};
use crate::rig::{N1, N2, N3, Rig, reasons};

fn question(address: &str, peer: &str) -> Question {
    let when = Some(When::new(then(), When::DEFAULT_WITHIN));
    Question { address: address.parse().ok(), peer: peer.parse().ok(), proto: None, when }
}

async fn ask(rig: &Rig, address: &str, peer: &str) -> Answer {
    rig.user("admin").whois(question(address, peer)).await.unwrap()
}

/// Each match as `node owner`.
fn matches(answer: &Answer) -> (Verdict, Vec<String>) {
    let each =
        answer.matches.iter().map(|it| format!("{} {}", it.node, it.owner.full_name().unwrap_or_default()));
    (answer.answer, each.map(|text| text.trim().to_owned()).collect())
}

fn caller(addresses: &'static [&'static str], namespace: &str) -> Script {
    let masquerade = json!({"outside": format!("{}:37250", addresses[0])});
    let local = format!("{}2:47244", addresses[1]);
    Script::new(addresses, &[record("out", pod(namespace, "cart"), &local, "203.0.113.5:80", masquerade)])
}

#[tokio::test]
async fn another_nodes_not_my_address_is_no_gap() {
    let rig = Rig::start([caller(N1, "shop"), caller(N2, "bank")]).await;
    assert_eq!(
        matches(&ask(&rig, "192.0.2.12:37250", "").await),
        (Verdict::Exact, vec!["n2 bank/cart".into()])
    );
    assert_eq!(matches(&ask(&rig, "10.244.2.9:1", "").await), (Verdict::None, vec![]));
    let stranger = ask(&rig, "203.0.113.99:1", "").await;
    assert_eq!((stranger.answer, stranger.gaps.len()), (Verdict::NotRecorded, 0));
    let reason = ask(&rig, "10.96.0.80:80", "").await.reason.unwrap();
    assert!(reason.contains("flows --service shop/web"), "{reason}");
    let by_peer = ask(&rig, "", "203.0.113.5:80").await;
    assert_eq!((by_peer.answer, by_peer.matches.len()), (Verdict::Ambiguous, 2));
}

#[tokio::test]
async fn a_nodes_own_address_needs_no_other_node_and_any_other_question_names_them() {
    let gap = Gap { from: then(), to: then(), reason: "agent stopped".to_owned() };
    let rig = Rig::start([
        caller(N1, "shop"),
        Script { gaps: vec![gap], ..Script::new(N2, &[]) },
        Script::new(N3, &[]),
    ])
    .await;
    rig.list("n4", None);
    rig.list("n5", Some(then()));
    let _frozen = rig.agents[2].actor.freeze();
    assert_eq!(ask(&rig, "192.0.2.11:37250", "").await.answer, Verdict::Exact);
    *rig.cluster.known_since.lock() = then() + Duration::from_secs(3600);
    assert_eq!(ask(&rig, "192.0.2.11:37250", "").await.answer, Verdict::Exact);
    assert_eq!(ask(&rig, "192.0.2.11:1", "").await.answer, Verdict::None);
    let unlinked = ask(&rig, "192.0.2.14:1", "").await;
    assert_eq!(unlinked.answer, Verdict::NotRecorded);
    assert_eq!(reasons(&unlinked.gaps), ["node n4: its agent has no link to this hub"]);

    let by_peer = ask(&rig, "", "203.0.113.5:80").await;
    assert_eq!(matches(&by_peer), (Verdict::Ambiguous, vec!["n1 shop/cart".into()]));
    let expected = [
        "no hub was watching yet, so a node that left then is missing",
        "node n3: its agent did not answer in time",
        "node n4: its agent has no link to this hub",
        "node n5: it has left the cluster, with its history",
        "node n2: agent stopped",
    ];
    assert_eq!(reasons(&by_peer.gaps), expected);
}

#[tokio::test]
async fn a_node_port_connection_is_one_answer_with_both_hops() {
    let [hop, end] = visit();
    let mut rig = Rig::start([Script::new(N1, &[hop]), Script::new(N2, &[end])]).await;
    rig.list("n3", None);
    let joined = (Verdict::Exact, vec!["n2 shop/web".to_owned(), "n1".to_owned()]);
    let report = question("192.0.2.11:30080", "198.51.100.7:5000");
    for asked in [report, Question { when: None, ..report }, question("192.0.2.11:30080", "")] {
        assert_eq!(matches(&rig.user("admin").whois(asked).await.unwrap()), joined, "{asked:?}");
    }
    assert_eq!(matches(&rig.user("shop").whois(report).await.unwrap()), joined);
    rig.cluster.members.lock().pop();
    assert_eq!(matches(&ask(&rig, "10.244.2.2:8080", "192.0.2.11:4000").await), joined);
    assert_eq!(matches(&ask(&rig, "", "198.51.100.7").await), joined);
    // The pod's own log asks who called it, and that was not the pod.
    assert_eq!(matches(&ask(&rig, "192.0.2.11:4000", "").await), (Verdict::Ambiguous, vec!["n1".into()]));

    rig.agents.pop();
    let cut = ask(&rig, "192.0.2.11:30080", "198.51.100.7:5000").await;
    assert_eq!(matches(&cut), (Verdict::Ambiguous, vec!["n1".into()]));
    assert!(cut.gaps[0].reason.starts_with("node n2: "), "{cut:?}");
}

#[tokio::test]
async fn a_hop_that_hides_a_pod_of_another_node_leads_back_to_it() {
    let [mut hop, end] = visit();
    (hop.local, hop.owner.node) = ("10.244.3.2:5000".parse().unwrap(), Some("n3".into()));
    let caller = record("out", pod("bank", "teller"), "10.244.3.2:5000", "192.0.2.11:30080", json!({}));
    let rig =
        Rig::start([Script::new(N1, &[hop]), Script::new(N2, &[end]), Script::new(N3, &[caller])]).await;
    let answer = ask(&rig, "192.0.2.11:4000", "10.244.2.2:8080").await;
    assert_eq!(matches(&answer), (Verdict::Exact, vec!["n3 bank/teller".into(), "n1".into()]));
}

#[tokio::test]
async fn a_token_of_ident_is_found_on_its_node() {
    let rig = Rig::start([Script::new(N1, &[]), caller(N2, "bank")]).await;
    assert_eq!(matches(&rig.user("bank").token("cart").await.unwrap()).1, ["n2 bank/cart"]);
    assert_eq!(rig.user("shop").token("cart").await.unwrap().matches, []);
    rig.list("n3", None);
    assert_eq!(rig.user("admin").token("other").await.unwrap().answer, Verdict::NotRecorded);
}

#[tokio::test]
async fn forwarded_matches_past_those_that_are_followed_make_the_answer_ambiguous() {
    for (count, verdict) in [(64_u16, Verdict::Exact), (65, Verdict::Ambiguous)] {
        let (mut hops, mut ends) = (Vec::new(), Vec::new());
        for number in 0..count {
            let [mut hop, mut end] = visit();
            (hop.local.port, end.remote.port) = (Some(5000 + number), Some(4000 + number));
            hop.outside = Some(end.remote);
            hops.push(hop);
            ends.push(end);
        }
        let rig = Rig::start([Script::new(N1, &hops), Script::new(N2, &ends)]).await;
        let answer = ask(&rig, "192.0.2.11:30080", "").await;
        assert_eq!(answer.answer, verdict, "{:?}", answer.reason);
    }
}

/// A connection of `namespace`'s pod, whose outside end is not known.
fn hidden(namespace: &str, local: &str) -> podwire_model::Record {
    let believed = json!({"outside": "192.0.2.11:37250", "outside_unknown": true});
    record("out", pod(namespace, "cart"), local, "203.0.113.5:80", believed)
}

#[tokio::test]
async fn a_nodes_candidate_stays_one() {
    let scripts = [Script::new(N1, &[hidden("shop", "10.244.1.2:1")]), Script::new(N2, &[])];
    let rig = Rig::start(scripts).await;
    for address in ["192.0.2.11:37250", "192.0.2.11:9"] {
        let answer = ask(&rig, address, "203.0.113.5:80").await;
        assert_eq!(matches(&answer), (Verdict::Ambiguous, vec!["n1 shop/cart".into()]));
        assert_eq!((answer.candidates_from, answer.node_address), (Some(0), true));
    }
    assert_eq!(ask(&rig, "192.0.2.11:9", "203.0.113.6").await.answer, Verdict::None);
    assert_eq!(ask(&rig, "10.244.1.2:1", "").await.answer, Verdict::Exact);
}

#[tokio::test]
async fn a_hop_that_leads_to_a_candidate_is_no_sure_match() {
    let [hop, mut end] = visit();
    (end.remote, end.backend_unknown) = ("10.244.2.1:1".parse().unwrap(), true);
    let rig = Rig::start([Script::new(N1, &[hop]), Script::new(N2, &[end])]).await;
    let answer = ask(&rig, "192.0.2.11:30080", "198.51.100.7:5000").await;
    assert_eq!(matches(&answer), (Verdict::Ambiguous, vec!["n2 shop/web".into(), "n1".into()]));
}

#[tokio::test]
async fn what_passes_a_node_unseen_spares_only_a_question_with_both_ends() {
    let gap = Gap { from: then(), to: then(), reason: Gap::PASSING_UNSEEN.to_owned() };
    let rig = Rig::start([Script { gaps: vec![gap], ..caller(N1, "shop") }]).await;
    for (address, peer, verdict) in [
        ("192.0.2.11:37250", "203.0.113.5", Verdict::Exact),
        ("192.0.2.11:37250", "", Verdict::Ambiguous),
        ("", "203.0.113.5:80", Verdict::Ambiguous),
        ("192.0.2.11:9", "203.0.113.5", Verdict::NotRecorded),
    ] {
        assert_eq!(ask(&rig, address, peer).await.answer, verdict, "{address} {peer}");
    }
}

#[tokio::test]
async fn an_address_that_moved_is_asked_of_both_its_nodes() {
    let window = question("", "").when.unwrap().window();
    let moved = then() + Duration::from_secs(10);
    let [before, after] =
        [Window { until: moved, ..window }, Window { since: moved, ..window }].map(Gap::not_held);
    // The cluster says that it is n1's, which took it from n2.
    let rig = Rig::start([
        Script { gaps: vec![before], ..Script::new(N1, &[]) },
        Script { gaps: vec![after], ..caller(N1, "bank") },
    ])
    .await;
    let answer = ask(&rig, "192.0.2.11", "").await;
    assert_eq!((matches(&answer), answer.gaps), ((Verdict::Exact, vec!["n2 bank/cart".into()]), vec![]));
    assert_eq!(ask(&rig, "192.0.2.11:9", "").await.answer, Verdict::None);
}
