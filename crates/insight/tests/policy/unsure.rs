use podwire_insight::policy::{Findings, Policies, Replay};
use podwire_model::{Direction, Outcome, Record};
use serde_json::json;

use crate::{outside, pod, records};

fn replay(egress: &str, history: &[Record]) -> Findings {
    let head = "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: a}";
    let file = format!("{head}\nspec: {{policyTypes: [Egress], egress: [{egress}]}}");
    let mut replay = Replay::new(Policies::read(&file, "shop").unwrap(), false);
    history.iter().for_each(|record| replay.add(record));
    replay.finish()
}

#[test]
fn what_could_not_be_judged_is_no_pass() {
    let web = pod("shop", "web", json!({}));
    let allowed = records(&web, &outside("203.0.113.5"), "udp/53").remove(0);
    let statsd = records(&web, &outside("203.0.113.5"), "udp/8125").remove(0);
    let unnamed = records(&web, &json!({"kind": "unknown", "address": "10.244.2.9"}), "tcp/80").remove(0);
    let rules = "{ports: [{port: 53, protocol: UDP}]}, {to: [{podSelector: {}}]}";
    assert!(replay(rules, std::slice::from_ref(&allowed)).is_conclusive());
    assert!(!replay(rules, &[]).is_conclusive());
    for doubtful in [
        Record { outcome: Outcome::NoReply, ..statsd.clone() },
        Record { direction: Direction::Unknown, ..statsd },
        unnamed,
    ] {
        let findings = replay(rules, &[allowed.clone(), doubtful]);
        assert!(findings.blocked.is_empty() && !findings.is_conclusive(), "{findings:?}");
    }
}

#[test]
fn a_pass_that_rests_on_the_address_of_a_pod_or_a_node_is_counted() {
    let (block, both) =
        ("{to: [{ipBlock: {cidr: 0.0.0.0/0}}]}", "{to: [{ipBlock: {cidr: 0.0.0.0/0}}, {podSelector: {}}]}");
    let node = json!({"kind": "node", "name": "n2", "address": "192.168.0.2"});
    let (web, db) = (pod("shop", "web", json!({})), pod("shop", "db", json!({})));
    for (rule, to, count) in
        [(block, &db, 1), (both, &db, 0), (both, &node, 1), (block, &outside("10.0.0.1"), 0)]
    {
        let findings = replay(rule, &records(&web, to, "tcp/80")[..1]);
        assert_eq!((findings.blocked.len(), findings.allowed_by_address), (0, count), "{rule} to {to}");
    }
}

#[test]
fn a_pod_that_reaches_itself_through_a_service_needs_a_rule_to_pass() {
    let web = pod("shop", "web", json!({}));
    let direct = records(&web, &web, "tcp/8080").remove(0);
    let hairpin =
        [Record { remote: "10.96.0.80:80".parse().unwrap(), backend: Some(direct.remote), ..direct.clone() }];
    assert_eq!(replay("", &[direct]).replayed, 0);
    let denied = replay("", &hairpin);
    assert_eq!((denied.hairpins, denied.is_conclusive()), (1, false));
    assert!(replay("{to: [{podSelector: {}}]}", &hairpin).is_conclusive());
}
