use super::*;

const SSH: &str = "198.51.100.7:22";
const WEB: &str = "198.51.100.8:443";

#[test]
fn a_port_that_was_used_in_turn_is_told_apart_by_the_time() {
    let all = [
        connection("a", "10.0.0.11:4000", 1024, SSH, (1000, 1002)),
        connection("b", "10.0.0.11:4001", 1024, SSH, (1500, 1502)),
        connection("c", "10.0.0.12:4002", 1024, SSH, (2000, 3000)),
    ];
    for log in [cloud_nat(&all), flow_log(&all, true), flow_log(&all, false)] {
        let ask = |second| History::of(&all).ask(&log, question(Some(1024), None, second));
        assert_eq!([1001, 1501, 2900].map(|it| ask(it).brief()), ["exact a", "exact b", "exact c"]);
        ask(1250).assert("not-recorded", "may leave some out");
        assert_eq!(ask(1501).links[0].inside, all[1].inside);
    }
}

#[test]
fn the_answer_names_the_lines() {
    let all = [
        connection("a", "10.0.0.11:4000", 1024, WEB, (1000, 1002)),
        connection("b", "10.0.0.11:4001", 1025, SSH, (1000, 1002)),
    ];
    let lines = |log: String| {
        let traced = History::of(&all).ask(&log, question(Some(1025), None, 1001));
        Vec::from_iter(traced.links.iter().map(|link| (link.line, link.inner_line)))
    };
    assert_eq!(lines(cloud_nat(&all)), [(2, None)]);
    assert_eq!(lines(flow_log(&all, true)), [(5, Some(4))]);
}

#[test]
fn a_nodes_port_that_went_to_another_pod_does_not_name_that_pod() {
    let all = [
        connection("a", "10.0.0.11:4000", 1024, SSH, (1000, 1002)),
        connection("b", "10.0.0.11:4000", 1025, SSH, (1020, 1022)),
    ];
    History::of(&all).ask(&cloud_nat(&all), question(Some(1024), Some(SSH), 1021)).assert("exact a", "");
}

#[test]
fn an_entry_that_was_left_out_makes_a_candidate_and_no_wrong_name() {
    let all = [
        connection("innocent", "10.0.0.11:4000", 1024, WEB, (900, 1100)),
        connection("guesser", "10.0.0.11:4001", 1024, SSH, (1000, 1002)),
    ];
    let ask = |peer| History::of(&all).ask(&cloud_nat(&all[..1]), question(Some(1024), peer, 1001));
    ask(None).assert("ambiguous innocent guesser?", "does not place it");
    ask(Some(SSH)).assert("ambiguous guesser?", "only candidates");
    ask(Some(WEB)).assert("exact innocent", "");
}

#[test]
fn a_peer_may_be_a_port_alone_and_a_time_a_range() {
    let all = [
        connection("a", "10.0.0.11:4000", 1024, WEB, (900, 1100)),
        connection("b", "10.0.0.12:4001", 1025, SSH, (1000, 1002)),
        connection("b", "10.0.0.12:4002", 1026, "198.51.100.9:22", (2000, 2002)),
    ];
    let mut asked = question(None, Some("0.0.0.0:22"), 500);
    asked.when.as_mut().unwrap().length = Duration::from_secs(2000);
    for log in [cloud_nat(&all), flow_log(&all, true), flow_log(&all, false)] {
        let traced = History::of(&all).ask(&log, asked);
        assert_eq!((traced.brief(), traced.answer.matches.len()), ("exact b".to_owned(), 2));
        assert_eq!(History::of(&all).ask(&log, Question { peer: None, ..asked }).answer.sure_owners(), 2);
    }
}

#[test]
fn a_machine_with_no_agent_is_named_by_its_address() {
    let all = [
        connection("a", "10.0.0.11:4000", 1024, SSH, (1000, 1002)),
        Connection { bytes: 7, ..connection("vm", "10.0.0.50:4000", 1025, SSH, (1000, 1002)) },
    ];
    for log in [cloud_nat(&all), flow_log(&all, true), flow_log(&all, false)] {
        let ask = |port| History::of(&all[..1]).ask(&log, question(port, Some(SSH), 1001));
        ask(Some(1025)).assert("not-recorded", "leads to 10.0.0.50");
        assert_eq!((ask(Some(1025)).links[0].inside, ask(Some(1025)).links[0].id), (all[1].inside, None));
        ask(None).assert("ambiguous a", "leads to 10.0.0.50");
        ask(Some(1024)).assert("exact a", "");
    }
}

#[test]
fn a_log_that_does_not_cover_the_time_says_so() {
    let all = [connection("a", "10.0.0.11:4000", 1024, SSH, (3500, 9000))];
    let ask = |log: &str| History::of(&all).ask(log, question(Some(1024), None, 8000));
    let runs = "does not cover that time: it runs from 2026-01-06T09:00:00.000Z to 2026-01-06T10:00:00";
    ask(&cloud_nat(&all)).assert("ambiguous a", runs);
    ask(&flow_log(&[], true)).assert("not-recorded", runs);
    ask("[]\n").assert("not-recorded", "is empty");

    let elsewhere = Question { address: "203.0.113.10:1024".parse().ok(), ..question(None, Some(SSH), 3550) };
    History::of(&all).ask(&cloud_nat(&all), elsewhere).assert("not-recorded", "nor in the gateway's log");
}

#[test]
fn a_gap_in_the_history_or_in_the_flow_log_rules_out_exact() {
    let all = [connection("a", "10.0.0.11:4000", 1024, SSH, (1000, 1002))];
    let asked = question(Some(1024), Some(SSH), 1001);
    let with_gap = |reason: &str| {
        let gaps = vec![Gap { from: at(990), to: at(995), reason: reason.to_owned() }];
        History { gaps, ..History::of(&all) }.ask(&cloud_nat(&all), asked)
    };
    with_gap("agent stopped").assert("ambiguous a", "has a gap");
    with_gap(Gap::PASSING_UNSEEN).assert("exact a", "");

    let skip = |interface| {
        let line =
            format!("2 111122223333 {interface} - - - - - - - {} {} - SKIPDATA\n", EPOCH + 960, EPOCH + 1020);
        History::of(&all).ask(&(flow_log(&all, false) + &line), asked)
    };
    skip("eni-1").assert("ambiguous a", "AWS skipped");
    skip("eni-2").assert("exact a", "");
}

#[test]
fn a_flow_log_singles_out_an_owner_only_by_counts_that_differ() {
    let mut all = [
        connection("a", "10.0.0.11:4000", 1024, SSH, (1000, 1002)),
        connection("b", "10.0.0.12:4001", 1025, SSH, (1040, 1042)),
    ];
    let asked = question(Some(1024), Some(SSH), 1001);
    for is_custom in [true, false] {
        all[1].bytes = 1000;
        History::of(&all).ask(&flow_log(&all, is_custom), asked).assert("ambiguous a b", "several owners");
        all[1].bytes = 1001;
        History::of(&all).ask(&flow_log(&all, is_custom), asked).assert("exact a", "");
    }
}

#[test]
fn an_inner_leg_with_other_counts_is_settled_by_our_own_or_not_at_all() {
    let mut all = [
        connection("a", "10.0.0.11:4000", 1024, SSH, (1000, 1002)),
        connection("b", "10.0.0.12:4001", 1025, SSH, (1000, 1002)),
    ];
    let ask = |all: &[Connection]| {
        let log = flow_log(all, true).replacen(" 10 1000 ", " 11 1040 ", 1);
        History::of(all).ask(&log, question(Some(1024), Some(SSH), 1001)).answer
    };
    // Only the bystander's inner leg has the outer leg's counts.
    assert_eq!((ask(&all).answer, ask(&all).sure_owners()), (Verdict::Ambiguous, 2));
    all[1].bytes = 2000;
    assert_eq!((ask(&all).answer, &*ask(&all).matches[0].node), (Verdict::Exact, "10.0.0.11"));
}

#[test]
fn outer_legs_alone_give_candidates_with_the_right_counts_first() {
    let all = [
        Connection { bytes: 7, ..connection("b", "10.0.0.12:4001", 1025, SSH, (1000, 1002)) },
        connection("a", "10.0.0.11:4000", 1024, SSH, (1000, 1002)),
    ];
    let log: String = all.iter().map(|it| it.legs(false)[1].clone()).collect();
    History::of(&all)
        .ask(&log, question(Some(1024), None, 1001))
        .assert("ambiguous a? b?", "leg from a node");
}

#[test]
fn an_elastic_ip_needs_its_gateway_or_both_our_port_and_the_peer() {
    let all = [connection("a", "10.0.0.11:4000", 1024, SSH, (1000, 1002))];
    let ask = |peer| {
        let asked = Question { address: "203.0.113.10:1024".parse().ok(), ..question(None, peer, 1001) };
        History::of(&all).ask(&flow_log(&all, true), asked)
    };
    ask(None).assert("ambiguous a?", "--public-address 203.0.113.10=10.0.0.220");
    ask(Some(SSH)).assert("exact a", "");
}
