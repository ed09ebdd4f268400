//! The rules of `health`, on made-up records. The cluster's tests inject each problem for real.
#![allow(clippy::unwrap_used, reason = "test helpers fail by panicking")]

use std::time::Duration;

use fastrand::Rng;
use podwire_insight::health::{Examination, Finding, Problem, Sight};
use podwire_insight::policy::Policies;
use podwire_model::{Endpoint, Filter, Gap, Micros, Record, Timestamp, Totals, Window};
use serde_json::{Value, json};

fn at(second: i64) -> Timestamp {
    Timestamp::from_millis(1_800_000_000_000 + second * 1000)
}

fn pod(name: &str, node: &str) -> Value {
    json!({"kind": "pod", "namespace": "shop", "name": name, "node": node})
}

/// A client's record of a sound connection, but for `changes`.
fn call(second: i64, changes: Value) -> Record {
    let mut record = json!({
        "id": "1", "start": at(second), "end": at(second), "node": "n1", "proto": "tcp", "direction": "out",
        "outcome": "established", "owner": pod("cart", "n1"), "peer": pod("web", "n2"),
        "local": "10.0.1.1:40000", "remote": "10.0.2.1:80", "tx_bytes": 900, "rx_bytes": 900, "tx_packets": 10, "rx_packets": 10,
        "connect_us": 200, "rtt_us": 200, "response_us": 5000, "ended_by": "close",
    });
    record.as_object_mut().unwrap().append(&mut changes.as_object().unwrap().clone());
    serde_json::from_value(record).unwrap()
}

fn examine(records: &[Record], is_a_fleet: bool, gaps: &[Gap]) -> Vec<Finding> {
    let mut examination = Examination::new(Window { since: at(0), until: at(900) }, Filter::default());
    while let Some(question) = examination.next_question() {
        examination.take_answer(Totals::of(&question, records).finish().collect()).unwrap();
    }
    examination.finish(Sight { has_every_node: is_a_fleet, has_every_namespace: true }, gaps)
}

fn problems(records: &[Record]) -> Vec<Problem> {
    examine(records, true, &[]).iter().map(|finding| finding.problem).collect()
}

/// One a second, of which those from the tenth minute on have `changes`.
fn course(changes: &Value) -> Vec<Record> {
    (-900..900).map(|second| call(second, if second < 600 { json!({}) } else { changes.clone() })).collect()
}

#[test]
fn a_change_is_named_with_the_step_in_which_it_began() {
    for (changes, problem) in [
        (json!({"retransmits": 2}), Problem::Loss),
        (json!({"response_us": 400_000}), Problem::SlowServer),
        // A slow server's acknowledgements wait too.
        (json!({"response_us": 400_000, "rtt_us": 40_000}), Problem::SlowServer),
        (json!({"connect_us": 80_000, "rtt_us": 80_000, "response_us": 85_000}), Problem::SlowNetwork),
    ] {
        let found = examine(&course(&changes), true, &[]);
        let found =
            Vec::from_iter(found.iter().map(|it| (it.problem, it.since, it.affected, it.connections)));
        assert_eq!(found, [(problem, at(600), 300, 900)], "{changes}");
    }
}

#[test]
fn what_was_always_slow_or_varies_by_chance_is_no_problem() {
    let random = &mut Rng::with_seed(1);
    let mut records = Vec::new();
    for server in 0..200 {
        let usual = 1e-3 * 500_f64.powf(random.f64());
        for _ in 0..random.usize(5..150) {
            let response = Micros::of(Duration::from_secs_f64(usual * 100_f64.powf(random.f64().powi(2))));
            let changes = json!({"peer": pod(&format!("s{server}"), "n2"), "response_us": response, "retransmits": u8::from(random.u8(..10) == 0)});
            records.push(call(random.i64(-3600..900), changes));
        }
    }
    assert_eq!(problems(&records), []);
}

#[test]
fn a_drop_is_claimed_only_where_the_servers_end_was_watched() {
    let unanswered = [call(10, json!({"outcome": "no-reply", "failed": true, "ended_by": null}))];
    let gap = |node| [Gap { from: at(0), to: at(60), reason: format!("node {node}: agent stopped") }];
    assert_eq!(examine(&unanswered, true, &gap("n3"))[0].problem, Problem::Dropped);
    assert_eq!(examine(&unanswered, true, &gap("n2"))[0].problem, Problem::NoReply);
    assert_eq!(examine(&unanswered, false, &[])[0].problem, Problem::NoReply);
}

#[test]
fn strangers_who_scan_are_no_problem_but_a_server_that_resets_them_is() {
    let visit = |outcome, ended_by: Value| {
        vec![
            call(
                10,
                json!({"direction": "in", "peer": {"kind": "external"}, "outcome": outcome, "ended_by": ended_by, "failed": true})
            );
            8
        ]
    };
    assert_eq!(problems(&visit("refused", Value::Null)), []);
    assert_eq!(problems(&visit("established", "timeout".into())), []);
    let mut resets = visit("established", "server-reset".into());
    assert_eq!((problems(&resets), problems(&resets[..1])), (vec![Problem::Reset], vec![]));
    resets.extend(vec![call(20, json!({"direction": "in", "peer": {"kind": "external"}})); 1000]);
    assert_eq!(problems(&resets), []);
}

#[test]
fn a_client_that_gives_up_at_once_is_dropped_only_if_it_no_longer_gets_through() {
    let mut records = Vec::from_iter(
        (100..110).map(|second| call(second, json!({"outcome": "no-reply", "ended_by": null}))),
    );
    records.push(call(1, json!({})));
    assert_eq!(problems(&records), [Problem::Dropped]);
    records.push(call(110, json!({})));
    assert_eq!(problems(&records), []);
}

#[test]
fn a_kubelet_that_is_refused_until_its_pod_has_started_is_no_problem() {
    let probe = |second, outcome| {
        call(
            second,
            json!({"owner": {"kind": "unit", "name": "kubelet.service"}, "peer": pod("web", "n1"), "outcome": outcome}),
        )
    };
    assert_eq!(problems(&[probe(1, "refused")]), [Problem::Refused]);
    assert_eq!(problems(&[probe(1, "refused"), probe(2, "established")]), []);
    assert_eq!(problems(&[probe(1, "established"), probe(300, "refused")]), [Problem::Refused]);
    let another =
        Record { peer: serde_json::from_value(pod("db", "n1")).unwrap(), ..probe(2, "established") };
    assert_eq!(problems(&[probe(1, "refused"), another]), [Problem::Refused]);
}

#[test]
fn a_service_whose_backend_resets_has_endpoints() {
    let refusal = |resets| {
        [call(
            1,
            json!({"peer": {"kind": "service", "namespace": "shop", "name": "web"}, "outcome": "refused", "rx_packets": resets}),
        )]
    };
    assert_eq!([problems(&refusal(0)), problems(&refusal(1))], [[Problem::NoEndpoints], [Problem::Refused]]);
}

#[test]
fn a_scan_is_one_row_and_hides_no_other() {
    for ports in [100, 60_000] {
        let (mut records, probe) = (
            course(&json!({"retransmits": 2})),
            call(5, json!({"owner": pod("nmap", "n1"), "outcome": "refused"})),
        );
        records.extend(
            (0..ports).map(|port| Record {
                remote: Endpoint { port: Some(port), ..probe.remote },
                ..probe.clone()
            }),
        );
        let found = Vec::from_iter(
            examine(&records, true, &[]).into_iter().map(|it| (it.problem, it.client, it.affected)),
        );
        assert_eq!(
            found,
            [(Problem::Refused, "shop/nmap".into(), ports.into()), (Problem::Loss, "shop/cart".into(), 300)]
        );
    }
}

fn unanswered(second: i64) -> Record {
    call(second, json!({"outcome": "no-reply", "failed": true, "ended_by": null}))
}

#[test]
fn an_outage_is_not_taken_for_the_loss_that_it_begins_with() {
    for (dead_of_three, dropped) in [(3, 240), (1, 80)] {
        let attempt = |second| {
            if second >= 660 && second % 3 < dead_of_three {
                unanswered(second)
            } else {
                call(second, json!({}))
            }
        };
        let mut records = Vec::from_iter((0..900).map(attempt));
        records.extend(vec![call(659, json!({"retransmits": 10})); 4]);
        let found = Vec::from_iter(examine(&records, true, &[]).iter().map(|it| (it.problem, it.affected)));
        assert_eq!(found, [(Problem::Dropped, dropped)]);
    }
}

#[test]
fn loss_accounts_for_the_few_attempts_that_it_cuts_off_and_for_none_at_another_time() {
    let mut records = course(&json!({"retransmits": 2}));
    records.extend((600..900).step_by(10).map(unanswered));
    assert_eq!(problems(&records), [Problem::Loss]);
    records.truncate(1800);
    records.extend((10..14).map(unanswered));
    assert_eq!(problems(&records), [Problem::Dropped, Problem::Loss]);
}

#[test]
fn a_server_in_a_named_range_can_be_slow() {
    let mut records = course(&json!({"response_us": 3_000_000}));
    let range: podwire_model::Party =
        serde_json::from_value(json!({"kind": "range", "name": "orders-db"})).unwrap();
    records.iter_mut().for_each(|record| record.peer = range.clone());
    assert_eq!(problems(&records), [Problem::SlowServer]);
}

#[test]
fn a_policy_is_blamed_only_if_it_forbids_whoever_may_be_there() {
    let blamed = |rules: &str, changes: Value, has_every_namespace| {
        let policy = format!(
            "{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{name: p}}, spec: {{podSelector: {{}}, policyTypes: [Ingress, Egress], egress: {rules}}}}}"
        );
        let mut record = call(10, changes);
        (record.outcome, record.signs) = (unanswered(0).outcome, unanswered(0).signs);
        let mut finding = examine(std::slice::from_ref(&record), true, &[]).remove(0);
        finding.blame(
            &record,
            &Policies::read(&policy, "shop").unwrap(),
            Sight { has_every_node: true, has_every_namespace },
        );
        !finding.policies.is_empty()
    };
    let to_the_bank = "[{to: [{namespaceSelector: {matchLabels: {team: bank}}}], ports: [{port: 80}]}]";
    let (unknown, service) = (
        json!({"peer": {"kind": "unknown"}}),
        json!({"peer": {"kind": "service", "namespace": "bank", "name": "api"}, "remote": "10.96.0.9:443"}),
    );
    assert!(blamed(to_the_bank, unknown.clone(), true) && !blamed(to_the_bank, unknown, false));
    assert!(blamed("[{ports: [{port: 53}]}]", service.clone(), true) && !blamed(to_the_bank, service, true));
    let kubelet =
        |node| json!({"owner": {"kind": "unit", "name": "kubelet.service"}, "peer": pod("web", node)});
    assert!(blamed("[]", kubelet("n2"), true) && !blamed("[]", kubelet("n1"), true));
}

#[test]
fn a_server_that_took_syns_late_has_a_backlog() {
    let accepted = |second| {
        call(
            second,
            json!({"direction": "in", "node": "n2", "owner": pod("web", "n2"), "peer": pod("cart", "n1"), "local": "10.0.2.1:80", "remote": "10.0.1.1:40000", "connect_us": 1_000_000}),
        )
    };
    assert_eq!(problems(&Vec::from_iter((10..20).map(accepted))), [Problem::Backlog]);
}

#[test]
fn a_resolver_behind_another_port_is_one_too() {
    let look_up = json!({"proto": "udp", "remote": "10.96.0.10:53", "backend": "10.0.2.1:5353", "outcome": "no-reply", "failed": true});
    assert_eq!(problems(&[call(10, look_up)]), [Problem::Dns]);
}
