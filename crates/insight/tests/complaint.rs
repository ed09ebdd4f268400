//! One verdict from many answers, on made-up records.
#![allow(clippy::unwrap_used, reason = "test helpers fail by panicking")]

use podwire_insight::complaint::{Finding, Judgement, Quotes, Strength, Tally};
use podwire_model::{Answer, Gap, Holder, Question, Record, Timestamp, Totals, When};
use serde_json::json;

const AT: i64 = 1_800_000_000_000;

/// Of the pod `name`, whose workload is its first letter. `?` has no known owner.
fn call(name: &str, to: &str) -> Record {
    let owner = match name {
        "?" => json!({"kind": "unknown"}),
        _ => {
            json!({"kind": "pod", "namespace": "inner-ns", "name": format!("inner-{name}"), "uid": name, "workload": format!("inner-{}", &name[..1]), "workload_kind": "Deployment", "labels": {"inner": "inner"}})
        }
    };
    let at = Timestamp::from_millis(AT);
    serde_json::from_value(json!({
        "id": "1", "start": at, "end": at, "node": "inner-node", "proto": "tcp", "direction": "out", "outcome": "established",
        "owner": owner, "peer": {"kind": "external"}, "local": "10.0.1.1:40000", "outside": "192.0.2.11:40000", "remote": to,
    }))
    .unwrap()
}

/// Lines are parted by commas, and each lists the pods that match it. `gap` adds one.
fn tally(address: &str, lines: &str) -> (Judgement, Quotes) {
    let when = Some(When::new(Timestamp::from_millis(AT), When::DEFAULT_WITHIN));
    let (question, mut tally, mut quotes) = (
        Question { address: address.parse().ok(), when, ..Question::default() },
        Tally::default(),
        Quotes::default(),
    );
    for line in lines.split(',') {
        let records =
            line.split_whitespace().filter(|word| *word != "gap").map(|name| call(name, "198.51.100.7:22"));
        let gap = line.contains("gap").then(|| Gap {
            from: Timestamp::MIN,
            to: Timestamp::MAX,
            reason: "inner-node: agent stopped".into(),
        });
        let answer = Answer::judge(&question, records.collect(), Vec::from_iter(gap), Holder::Workload);
        tally.add(&question, &answer);
        quotes.add(&question, &answer);
    }
    (tally.judge(), quotes)
}

fn judge(lines: &str) -> Judgement {
    tally("192.0.2.11", lines).0
}

#[test]
fn the_lines_together_say_more_than_each() {
    use {Finding::*, Strength::*};
    for (lines, verdict, strength) in [
        ("a1, a2, a1", Exact, Option::None),
        ("a b, a c, a d", Likely, Some(Strong)),
        ("a b, a b, a", Likely, Some(Weak)),
        ("a b, a, a", Likely, Some(Strong)),
        ("a, a, a,", Likely, Some(Strong)),
        ("a b, a c", Likely, Some(Weak)),
        ("a b, a b, a c, a c", Likely, Some(Weak)),
        ("a, gap, gap", Likely, Some(Weak)),
        ("a b, a b", Ambiguous, Option::None),
        // Whoever is in a gap, or has no name, may fit every line.
        ("a b, a gap", Ambiguous, Option::None),
        ("a ?, a ?, a ?", Ambiguous, Option::None),
        ("a, b gap", Ambiguous, Option::None),
        // One match among many misses is chance, or the wrong zone.
        ("a,,,", Ambiguous, Option::None),
        ("a, b, a", Several, Option::None),
        (",", None, Option::None),
        (", gap", NotRecorded, Option::None),
    ] {
        let judgement = judge(lines);
        assert_eq!((judgement.verdict, judgement.strength), (verdict, strength), "{lines}");
    }
}

#[test]
fn a_verdict_says_who_and_how_many() {
    let all = judge(&["a1", "a2"].repeat(19)[..37].join(","));
    assert_eq!(all.summary, "all 37 lines are Deployment inner-ns/inner-a");
    assert_eq!(Vec::from_iter(&all.owners[0].pods), ["inner-a1", "inner-a2"]);
    let vague = judge("a1 a2 b, a1 c, a1 d, a1 b, a1 e, a1 f,");
    assert_eq!(vague.summary, "only Deployment inner-ns/inner-a fits 6 of 7 lines; 1 with no match");
    assert_eq!(
        vague.evidence.unwrap(),
        "no other owner can fit more than 2 of them, so at least 3 would have had to share them"
    );
}

#[test]
fn what_else_it_did_leaves_out_the_complaints_own_peer_and_other_owners() {
    let mut records = Vec::from_iter((1..=40).map(|host| call("a1", &format!("198.51.100.{host}:22"))));
    records.extend([call("a2", "203.0.113.1:443"), call("b", "203.0.113.2:22")]);
    let mut culprit = judge("a1").owners.remove(0);
    culprit.take_activity(&Vec::from_iter(Totals::of(&culprit.activity_query().unwrap(), &records).finish()));
    let found = culprit.activity;
    assert_eq!(
        Vec::from_iter(found.iter().map(|it| (it.port, it.other_addresses))),
        [(Some(22), 39), (Some(443), 1)]
    );
}

#[test]
fn a_reply_has_nothing_from_inside() {
    for lines in ["a", "a b, a c, a d", "a b", "a, b", "", "gap", "a gap"] {
        for address in ["192.0.2.11", "10.0.1.1"] {
            let (judgement, quotes) = tally(address, lines);
            let reply = judgement.reply(&quotes, Some("case-7"));
            assert!(
                ["inner", "10.0.", "198.51.100.7", "40000"].iter().all(|secret| !reply.contains(secret)),
                "{reply}"
            );
            assert!(reply.contains("case-7") && reply.contains("2027-01-15T08:00:00Z"), "{reply}");
            assert_eq!(reply.contains(address), address == "192.0.2.11", "{reply}");
        }
    }
}

#[test]
fn among_owners_that_fit_every_line_the_quiet_one_that_began_then_comes_first() {
    let when = Some(When::new(Timestamp::from_millis(AT), When::DEFAULT_WITHIN));
    let (question, mut tally) =
        (Question { address: "192.0.2.11".parse().ok(), when, ..Question::default() }, Tally::default());
    let mut records = Vec::from(["a", "b", "b", "c"].map(|name| call(name, "198.51.100.7:22")));
    records[0].start = Timestamp::from_millis(AT - 3_600_000);
    tally.add(&question, &Answer::judge(&question, records, Vec::new(), Holder::Workload));
    let order = Vec::from_iter(
        tally.judge().owners.into_iter().map(|it| (it.name.chars().last().unwrap(), it.began)),
    );
    assert_eq!(order, [('c', 1), ('b', 1), ('a', 0)]);
}
