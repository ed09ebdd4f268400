use std::sync::Arc;

use super::*;
use crate::record::tests::example;
use crate::{Gap, Identity, Kind, Party};

fn owned_by(identity: Identity) -> Record {
    Record { owner: Party::new(Arc::new(identity)), ..example() }
}

fn verdict(matches: Vec<Record>, gap: bool, ours: bool) -> Verdict {
    let gaps = gap.then(|| Gap { from: Timestamp::MIN, to: Timestamp::MAX, reason: "agent stopped".into() });
    Answer::judge(
        &Question::default(),
        matches,
        gaps.into_iter().collect(),
        if ours { Holder::Node } else { Holder::Unknown },
    )
    .answer
}

#[test]
fn one_owner_is_exact_whatever_the_process() {
    let mut other_process = example();
    other_process.owner.pid = Some(7);
    assert_eq!(verdict(vec![example(), other_process], false, true), Verdict::Exact);
}

#[test]
fn any_doubt_makes_a_match_ambiguous() {
    let namesake = owned_by(Identity { uid: Some("u2".into()), ..(*example().owner.identity).clone() });
    assert_eq!(verdict(vec![example(), namesake], false, true), Verdict::Ambiguous);
    assert_eq!(verdict(vec![owned_by(Identity::of_kind(Kind::Unknown))], false, true), Verdict::Ambiguous);
    assert_eq!(verdict(vec![Record { unresolved: true, ..example() }], false, true), Verdict::Ambiguous);
    assert_eq!(verdict(vec![example()], true, true), Verdict::Ambiguous);
}

#[test]
fn none_needs_our_address_and_a_whole_record() {
    assert_eq!(verdict(vec![], false, true), Verdict::None);
    assert_eq!(verdict(vec![], true, true), Verdict::NotRecorded);
    assert_eq!(verdict(vec![], false, false), Verdict::NotRecorded);
}

#[test]
fn a_flood_of_one_owner_hides_no_other() {
    let mut matches = vec![example(); 20_000];
    matches.push(Record { start: Timestamp::MIN, ..owned_by(Identity::named(Kind::Unit, "backup.service")) });
    let answer = Answer::judge(&Question::default(), matches, vec![], Holder::Node);
    assert_eq!((answer.answer, answer.matches_omitted), (Verdict::Ambiguous, Some(19_001)));
    assert_eq!(answer.matches[999].owner.identity.kind, Kind::Unit);
}

#[test]
fn a_port_alone_fits_any_peer_that_has_it() {
    let ask = |port| Question { peer: Some(Endpoint::new([0; 4].into(), port)), ..Question::default() };
    assert_eq!(ask(example().remote.port).fit(&example(), false), Some(Fit::Sure));
    assert_eq!((ask(Some(1)).fit(&example(), false), ask(None).fit(&example(), false)), (None, None));
}

#[test]
fn a_question_matches_the_address_after_nat() {
    let ask = |address: &str| Question { address: address.parse().ok(), ..Question::default() };
    assert!(ask("192.0.2.11:37250").matches(&example()));
    assert!(ask("192.0.2.11").matches(&example()));
    assert!(!ask("192.0.2.11:47244").matches(&example()));
    assert!(!ask("10.244.1.2:47244").matches(&example()));
}

#[test]
fn a_time_matches_by_the_connections_life_and_puts_the_nearest_first() {
    let second = Duration::from_secs(1);
    let at = example().start + 100 * second;
    let lived = |from: u32, to: u32| Record {
        start: example().start + from * second,
        end: Some(example().start + to * second),
        ..example()
    };
    let question = Question {
        address: example().outside,
        when: Some(When::new(at, 30 * second)),
        ..Question::default()
    };
    let fits = [lived(0, 69), lived(0, 70), lived(130, 200), lived(131, 200), example()]
        .map(|record| question.matches(&record));
    assert_eq!(fits, [false, true, true, false, true]);

    let answer =
        Answer::judge(&question, vec![lived(120, 121), lived(90, 110), lived(80, 95)], vec![], Holder::Node);
    assert_eq!(answer.matches, [lived(90, 110), lived(80, 95), lived(120, 121)]);
}

#[test]
fn owners_are_listed_past_the_limit_on_matches_and_up_to_their_own() {
    for (owners, listed, reason) in [(4000, 4000, "several owners"), (9000, 4000, "than can be listed")] {
        let records = (0..owners).map(|nth| owned_by(Identity::named(Kind::Unit, &nth.to_string())));
        let answer = Answer::judge(&Question::default(), records.collect(), vec![], Holder::Node);
        assert_eq!(answer.matches.len(), listed);
        assert!(answer.reason.unwrap().contains(reason));
    }
}

#[test]
fn a_pid_on_two_nodes_is_two_owners() {
    let mut process = owned_by(Identity::of_kind(Kind::Process));
    process.owner.pid = Some(7);
    let elsewhere = Record { node: "n2".into(), ..process.clone() };
    assert_eq!(verdict(vec![process, elsewhere], false, true), Verdict::Ambiguous);
}

#[test]
fn a_time_lasts_for_its_length() {
    let at = "2026-12-12T14:02:00Z".parse().unwrap();
    let when = When { at, length: Duration::from_secs(60), within: When::DEFAULT_WITHIN };
    let [since, until] = ["2026-12-12T14:01:30Z", "2026-12-12T14:03:30Z"].map(|time| time.parse().unwrap());
    assert_eq!(when.window(), Window { since, until });
    let question = Question { when: Some(when), ..Question::default() };
    let fits = [until - Duration::from_millis(1), until]
        .map(|start| question.matches(&Record { start, ..example() }));
    assert_eq!(fits, [true, false]);
}

/// A pod's connection from `port`, whose outside end is not known.
fn hidden(name: &str, port: u16) -> Record {
    let local = Endpoint { port: Some(port), ..example().local };
    Record { local, outside: None, outside_unknown: true, ..owned_by(Identity::named(Kind::Pod, name)) }
}

/// The verdict and the owners, with a `?` before each candidate. The node has 192.0.2.11.
fn told(address: &str, peer: &str, is_live: bool, records: &[Record], gap: Option<&str>) -> String {
    let when = (!is_live).then(|| When::new(example().start, When::DEFAULT_WITHIN));
    let question = Question { address: address.parse().ok(), peer: peer.parse().ok(), proto: None, when };
    let holder = if address.starts_with("192.0.2.11") { Holder::Node } else { Holder::Workload };
    let gaps = gap.map(|reason| Gap { from: Timestamp::MIN, to: Timestamp::MAX, reason: reason.into() });
    let answer = Answer::judge(&question, records.to_vec(), Vec::from_iter(gaps), holder);
    answer.matches.iter().enumerate().fold(answer.answer.to_string(), |text, (place, record)| {
        let mark = if answer.is_candidate(place) { "?" } else { "" };
        format!("{text} {mark}{}", record.owner.identity.name.as_ref().unwrap())
    })
}

#[test]
fn candidates_are_ranked_and_never_exact() {
    let records = [
        Record { backend_unknown: true, remote: "10.96.0.1:80".parse().unwrap(), ..hidden("any-peer", 1) },
        Record { start: example().start + Duration::from_secs(5), ..hidden("later", 1) },
        hidden("plain", 1),
        hidden("port", 4000),
        Record { outside: "192.0.2.11:4000".parse().ok(), ..hidden("believed", 1) },
    ];
    let ask = |records| told("192.0.2.11:4000", "192.0.2.1:80", false, records, None);
    assert_eq!(ask(&records), "ambiguous ?believed ?port ?plain ?later ?any-peer");
    assert_eq!(ask(&records[4..]), "ambiguous ?believed");
    assert_eq!(told("10.244.1.2:1", "", false, &records[4..], None), "exact believed");
    assert_eq!(told("10.244.1.3:1", "", false, &records, None), "none");
    let of_the_host = Record { local: "192.0.2.11:4000".parse().unwrap(), ..hidden("host", 1) };
    assert_eq!(ask(&[of_the_host]), "ambiguous ?host");
}

#[test]
fn beside_a_sure_match_only_another_owners_candidate_counts() {
    let own = Record { owner: example().owner, ..hidden("", 1) };
    let (same, other) = ([example(), own], [hidden("web", 1), example()]);
    let (address, peer) = ("192.0.2.11:37250", "192.0.2.1:80");
    assert_eq!(told(address, peer, false, &same, None), "exact cart");
    assert_eq!(told(address, peer, false, &other, None), "ambiguous cart ?web");
    assert_eq!(told(address, "192.0.2.1", true, &other, None), "ambiguous cart ?web");
    assert_eq!(told(address, peer, true, &other, None), "exact cart");
}

#[test]
fn a_proxys_legs_are_candidates() {
    let client = Record { outside: None, backend: "127.0.0.1:15001".parse().ok(), ..example() };
    let server = Party::new(Arc::new(Identity::named(Kind::Pod, "web")));
    let leg = Record {
        local: "10.244.1.2:41000".parse().unwrap(),
        remote: "10.244.1.3:8080".parse().unwrap(),
        outside: None,
        peer: Party { watched: true, ..server.clone() },
        owner: server,
        ..example()
    };
    let records = [leg, client.clone()];
    assert_eq!(told("10.244.1.2:41000", "10.244.1.3:8080", true, &records, None), "ambiguous ?cart ?web");
    assert_eq!(told("10.244.1.2:47244", "", true, &records, None), "exact cart");
    let direct = Record { outside_unknown: false, ..hidden("next", 5) };
    assert_eq!(told("10.244.1.2:5", "", false, &[client, direct], None), "exact next");
}

#[test]
fn what_passes_unseen_spares_only_a_sure_match_by_our_port_and_their_address() {
    let ask = |address, peer| told(address, peer, false, &[example()], Some(Gap::PASSING_UNSEEN));
    assert_eq!(ask("192.0.2.11:37250", "192.0.2.1"), "exact cart");
    for (address, peer) in [("192.0.2.11:37250", ""), ("192.0.2.11", "192.0.2.1:80"), ("", "192.0.2.1:80")] {
        assert_eq!(ask(address, peer), "ambiguous cart");
    }
    assert_eq!(ask("192.0.2.11:1", "192.0.2.1:80"), "not-recorded");
}
