use std::sync::Arc;

use super::*;
use crate::record::tests::example;
use crate::{Gap, Identity, Kind, Party};

fn owned_by(identity: Identity) -> Record {
    Record { owner: Party::new(Arc::new(identity)), ..example() }
}

fn verdict(matches: Vec<Record>, gap: bool, ours: bool) -> Verdict {
    let gaps = gap.then(|| Gap { from: Timestamp::MIN, to: Timestamp::MAX, reason: "agent stopped".into() });
    Answer::judge(&Question::default(), matches, gaps.into_iter().collect(), ours).answer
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
fn omitted_matches_still_decide_the_verdict() {
    let mut matches = vec![example(); Answer::MAX_MATCHES];
    matches.push(Record { start: Timestamp::MIN, ..owned_by(Identity::named(Kind::Unit, "backup.service")) });
    let answer = Answer::judge(&Question::default(), matches, vec![], true);
    assert_eq!((answer.answer, answer.matches_omitted), (Verdict::Ambiguous, Some(1)));
}

#[test]
fn a_question_matches_the_address_after_nat() {
    let ask = |address: &str| Question { address: address.parse().ok(), ..Question::default() };
    assert!(ask("192.0.2.11:37250").matches(&example()));
    assert!(ask("192.0.2.11").matches(&example()));
    assert!(!ask("192.0.2.11:47244").matches(&example()));
    assert!(!ask("10.244.1.2:47244").matches(&example()));
    assert!(ask("10.244.1.2:47244").matches_socket(&example()));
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
        when: Some(When { at, within: 30 * second }),
        ..Question::default()
    };
    let fits = [lived(0, 69), lived(0, 70), lived(130, 200), lived(131, 200), example()]
        .map(|record| question.matches(&record));
    assert_eq!(fits, [false, true, true, false, true]);

    let answer = Answer::judge(&question, vec![lived(120, 121), lived(90, 110), lived(80, 95)], vec![], true);
    assert_eq!(answer.matches, [lived(90, 110), lived(80, 95), lived(120, 121)]);
}
