//! Reused addresses, outages and bounds.

use std::time::Duration;

use podwire_model::Relabelled;

use podwire_model::Window;

use super::*;

const IP: &str = "10.244.1.5";

#[test]
fn a_reused_address_is_looked_up_at_the_time_asked() {
    let mut state = ClusterState::small();
    state.put::<api::Pod>(10, pod("old", &[IP]));
    state.put::<api::Pod>(50, with(pod("old", &[IP]), "status", "phase", json!("Succeeded")));
    state.put::<api::Pod>(70, pod("new", &[IP]));
    state.delete::<api::Pod>(80, pod("old", &[IP]));
    let answers = [5, 20, 60, 80].map(|seconds| state.says(IP, seconds, 200));
    assert_eq!(answers, ["unknown on n1", "pod old on n1", "unknown on n1", "pod new on n1"]);
    assert_eq!(state.ask(IP, 90, 200).since, at(70) - coverage::LAG);
}

#[test]
fn a_finished_pod_in_a_list_holds_no_address() {
    let mut state = ClusterState::small();
    state.list::<api::Pod>(1, vec![with(pod("done", &[IP]), "status", "phase", json!("Failed"))]);
    assert_eq!(state.says(IP, 20, 100), "unknown on n1");
}

#[test]
fn a_late_status_is_waited_for_and_fills_in_the_name() {
    let mut state = ClusterState::small();
    state.put::<api::Pod>(10, pod("web", &[]));
    assert_eq!(state.says(IP, 11, 30), "unknown on n1?");
    assert_eq!(state.says("10.244.1.1", 11, 30), "node n1 on n1?");
    state.put::<api::Pod>(31, pod("web", &[IP]));
    assert_eq!(state.says(IP, 11, 31), "pod web on n1");
    assert_eq!(state.says(IP, 31, 32), "pod web on n1?");
}

#[test]
fn a_pod_that_shows_its_address_only_as_it_finishes_is_named() {
    let mut state = ClusterState::small();
    state.put::<api::Pod>(10, pod("job", &[]));
    state.put::<api::Pod>(13, with(pod("job", &[IP]), "status", "phase", json!("Succeeded")));
    assert_eq!(state.says(IP, 11, 100), "pod job on n1");
    assert_eq!(state.says(IP, 14, 100), "unknown on n1");
}

#[test]
fn a_hand_over_is_unknown_or_not_final() {
    let mut state = ClusterState::small();
    state.put::<api::Pod>(1, pod("old", &[IP]));
    state.put::<api::Pod>(20, terminating(pod("old", &[IP])));
    assert_eq!(state.says(IP, 10, 30), "pod old on n1");
    assert_eq!(state.says(IP, 25, 30), "pod old on n1?");
    state.put::<api::Pod>(24, pod("new", &[]));
    state.put::<api::Pod>(31, pod("new", &[IP]));
    assert_eq!(state.says(IP, 25, 100), "unknown on n1");
    assert_eq!(state.says(IP, 35, 100), "pod new on n1?");
    state.delete::<api::Pod>(101, terminating(pod("old", &[IP])));
    assert_eq!(state.says(IP, 35, 102), "pod new on n1");
}

#[test]
fn two_running_holders_are_unknown() {
    let mut state = ClusterState::small();
    state.put::<api::Pod>(1, pod("one", &[IP]));
    state.put::<api::Pod>(20, pod("two", &[IP]));
    assert_eq!(state.says(IP, 30, 100), "unknown on n1");
}

#[test]
fn labels_are_those_of_the_time_asked() {
    let mut state = ClusterState::small();
    for (seconds, track) in [(1, "stable"), (20, "debug")] {
        state
            .put::<api::Pod>(seconds, with(pod("web", &[IP]), "metadata", "labels", json!({"track": track})));
    }
    assert_eq!(
        [19, 20].map(|it| state.ask(IP, it, 30).peer.identity.labels.get("track").unwrap().to_owned()),
        ["stable", "debug"]
    );
}

#[test]
fn the_past_before_the_watch_is_not_guessed() {
    let mut state = ClusterState::small();
    state.put::<api::Pod>(0, pod("web", &[IP]));
    assert_eq!(state.says(IP, -1, 100), "unknown on n1");
    assert_eq!(ClusterState::new(true, Ranges::default()).says(IP, 0, 100), "unknown?");
}

#[test]
fn a_first_list_that_was_cut_short_names_nothing() {
    let mut state = ClusterState::new(true, Ranges::default());
    state.stage(&mut Relist::default(), parse::<api::Pod>(pod("gone", &[IP])), at(0));
    assert_eq!(state.says(IP, 1, 5), "unknown?");
    state.list::<api::Pod>(10, vec![]);
    assert_eq!([5, 15].map(|seconds| state.ask(IP, seconds, 100).peer.identity.name.clone()), [None, None]);
}

#[test]
fn across_an_outage_only_what_was_on_both_sides_is_named() {
    let mut state = ClusterState::small();
    state.put::<api::Pod>(1, pod("stays", &[IP]));
    state.put::<api::Pod>(1, pod("goes", &["10.244.1.6"]));
    state.pods.coverage.broke(at(20));
    assert_eq!(state.says(IP, 10, 90), "pod stays on n1");
    assert_eq!(state.says(IP, 30, 90), "unknown on n1?");
    state.list::<api::Pod>(100, vec![pod("stays", &[IP]), pod("comes", &["10.244.1.6"])]);
    assert_eq!(state.says(IP, 30, 110), "pod stays on n1");
    let answers = [10, 30, 99, 105].map(|seconds| state.says("10.244.1.6", seconds, 200));
    assert_eq!(answers, ["pod goes on n1", "unknown on n1", "unknown on n1", "pod comes on n1"]);
}

#[test]
fn nodes_that_left_are_remembered() {
    let mut state = ClusterState::small();
    state.put::<api::Node>(10, node(2, "moved"));
    state.delete::<api::Node>(50, node(2, "moved"));
    state.put::<api::Node>(70, node(3, "c"));
    state.tidy(at(86_400));
    let during = |since, until| state.nodes_during(Window { since: at(since), until: at(until) });
    let life = |name: &str, from, until: Option<i64>| NodeLife {
        name: name.into(),
        from: at(from),
        until: until.map(at),
        without_agent: None,
    };
    assert_eq!(
        during(20, 70),
        Nodes {
            known_since: Some(at(0)),
            unwatched: vec![],
            nodes: vec![life("n1", 0, None), life("n2", 0, Some(50))]
        }
    );
    assert_eq!(during(50, 71).nodes, [life("n1", 0, None), life("n3", 70, None)]);
}

/// A watch that first listed the nodes at `time`.
fn restarted(time: i64, numbers: &[u8]) -> ClusterState {
    let (mut state, mut list) = (ClusterState::new(true, Ranges::default()), Relist::default());
    for number in numbers {
        let mut node = node(*number, "a");
        node["metadata"]["creationTimestamp"] = at(0).to_string().into();
        state.stage(&mut list, serde_json::from_value::<api::Node>(node).unwrap(), at(time));
    }
    state.nodes.swap_in(list, at(time));
    state.nodes.coverage.resumed(at(time));
    state
}

#[test]
fn a_later_watch_knows_what_an_earlier_one_stored() {
    let stored = |state: &mut ClusterState, before, time| {
        let json = serde_json::to_string(&state.remember(before, at(time))).unwrap();
        serde_json::from_str(&json).unwrap()
    };
    let ever =
        |state: &ClusterState| state.nodes_during(Window { since: Timestamp::MIN, until: Timestamp::MAX });
    let ends = |nodes: &Nodes| Vec::from_iter(nodes.nodes.iter().map(|life| (life.name.clone(), life.until)));
    let first = stored(&mut restarted(10, &[1, 2]), None, 100);

    let mut soon = restarted(130, &[1]);
    assert_eq!(ever(&soon).known_since, Some(at(130)));
    let second = stored(&mut soon, first, 200);
    assert_eq!((ever(&soon).known_since, ever(&soon).unwatched), (Some(at(10)), vec![]));
    assert_eq!(ends(&ever(&soon)), [("n1".into(), None), ("n2".into(), Some(at(130)))]);

    let mut late = restarted(5000, &[1]);
    let third = stored(&mut late, second, 5010);
    stored(&mut late, third, 5020);
    assert_eq!(ever(&late).unwatched, [Window { since: at(200), until: at(5000) }]);
    assert_eq!(ends(&ever(&late)), ends(&ever(&soon)));
}

#[test]
fn a_roster_that_outgrows_its_config_map_forgets_the_nodes_that_left_first() {
    let life = |n| NodeLife {
        name: format!("ip-10-0-0-1.eu-central-1.compute.internal-{n}"),
        from: at(0),
        until: Some(at(n)),
        without_agent: None,
    };
    let nodes =
        Nodes { known_since: Some(at(0)), unwatched: vec![], nodes: (1..=30_000).map(life).collect() };
    let kept =
        restarted(30_010, &[1]).remember(Some(Remembered { seen: at(30_000), nodes }), at(30_020)).unwrap();
    assert!(serde_json::to_string(&kept).unwrap().len() < 1 << 20);
    let first_kept = kept.nodes.nodes.iter().filter_map(|life| life.until).min();
    assert_eq!(kept.nodes.known_since.map(|since| since + std::time::Duration::from_secs(1)), first_kept);
    assert!(kept.nodes.nodes.len() > 10_000);
}

#[test]
fn memory_levels_off_when_100_000_pods_come_and_go() {
    let mut state = ClusterState::small();
    let mut sizes = Vec::new();
    for number in 0..100_000 {
        let seconds = number / 200;
        let pod = format!(
            r#"{{"metadata": {{"namespace": "ci", "name": "p{number}", "uid": "{number}", "labels": {{"run": "{number}"}}}},
            "spec": {{"nodeName": "n1"}}, "status": {{"podIPs": [{{"ip": "fd00:244:1::{:x}:{:x}"}}]}}}}"#,
            1 + (number >> 16),
            number & 0xffff
        );
        for is_deleted in [false, true] {
            state.apply(serde_json::from_str::<api::Pod>(&pod).unwrap(), is_deleted, at(seconds));
        }
        if number % 20_000 == 19_999 {
            state.tidy(at(seconds));
            sizes.push(state.pods.entries() + state.names.len());
        }
    }
    assert!(sizes[0] < sizes[2] && sizes[2] == sizes[4], "{sizes:?}");
    assert_eq!(state.says("fd00:244:1::1:0", 0, 600), "unknown on n1");
    state.tidy(at(2000));
    assert_eq!(state.pods.all().count(), 0);
    assert_eq!(state.names.len(), ClusterState::small().names.len());
}

#[test]
fn a_node_that_left_is_forgotten_after_14_days() {
    let mut state = ClusterState::small();
    state.delete::<api::Node>(50, node(2, "b"));
    for (seconds, known) in [(49, 2), (51, 1)] {
        state.tidy(at(14 * 86_400 + seconds));
        assert_eq!(state.nodes.all().count(), known);
    }
}

#[test]
fn before_the_watch_a_pod_is_named_for_as_long_as_a_container_of_it_has_run() {
    let running = |name: &str, ip: &str| {
        let statuses = json!([{"state": {"running": {"startedAt": at(-60)}}}, {"state": {"waiting": {}}}]);
        with(pod(name, &[ip]), "status", "containerStatuses", statuses)
    };
    let mut state = ClusterState::new(true, Ranges::default());
    state.list::<api::Node>(0, vec![node(1, "a")]);
    state.list::<api::Pod>(0, vec![running("web", IP), terminating(running("leaving", "10.244.1.6"))]);
    let name = |ip, seconds| state.ask(ip, seconds, 100).peer.identity.name.clone();
    assert_eq!([name(IP, -59), name(IP, -50), name("10.244.1.6", -50)], [None, Some("web".into()), None]);
    let found = state.ask(IP, -50, 100);
    assert_eq!((found.since, found.predates_watch), (at(-57), true));
    assert!(!state.ask(IP, 5, 100).predates_watch);
}

#[test]
fn a_reply_says_what_was_relabelled_or_that_it_cannot_tell() {
    let mut state = ClusterState::small();
    let tracked =
        |track: i64| with(pod("web", &[IP]), "metadata", "labels", json!({"track": track.to_string()}));
    let within =
        |state: &ClusterState, seconds, now| state.relabelled_within(Duration::from_secs(seconds), at(now));
    state.put::<api::Pod>(10, tracked(0));
    state.put::<api::Pod>(11, terminating(tracked(0)));
    assert_eq!((within(&state, 5, 12), within(&state, 13, 12)), (vec![], vec![Relabelled::ANY]));

    state.put::<api::Pod>(20, tracked(1));
    state.put::<api::Namespace>(22, json!({"metadata": {"name": "shop", "labels": {"team": "blue"}}}));
    assert_eq!(within(&state, 5, 23), ["shop", "web"].map(Relabelled::of));
    assert_eq!(within(&state, 2, 23), [Relabelled::of("shop")]);

    (2..2000).for_each(|track| state.put::<api::Pod>(30, tracked(track)));
    let storm = within(&state, 2, 31);
    assert_eq!((storm.len(), storm.last()), (513, Some(&Relabelled::ANY)));
    assert_eq!(within(&state, 2, 33), []);
}
