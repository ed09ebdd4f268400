//! The cluster's answers come late, or not at all.

mod in_time;

use podwire_model::survey::{Opener, Socket, SocketUse, Survey};
use podwire_model::{Change, Finding, Findings, Identity, Kind, Party};

use super::*;

fn pod(name: &str) -> Party {
    Party::new(Identity { uid: Some(name.into()), ..Identity::named(Kind::Pod, name) }.into())
}

impl Node {
    /// Answers every question so far. Returns how many there were.
    fn answer(&mut self, peer: &Party, is_final: bool) -> usize {
        let lookups = self.tracker.take_lookups();
        let finding = Finding { peer: peer.clone(), is_final, since: Timestamp::MIN, predates_watch: false };
        let node = Identity { zone: Some("a".into()), ..Identity::named(Kind::Node, "n1") };
        let findings = Findings {
            far_ends: vec![finding; lookups.far_ends.len()],
            node: Some(node.into()),
            ..Findings::default()
        };
        let count = lookups.far_ends.len();
        self.tracker.on_findings(lookups, findings, self.now);
        count
    }

    fn peers(&self) -> Vec<Option<&str>> {
        self.stored.values().map(|record| record.peer.identity.name.as_deref()).collect()
    }
}

fn brief(node: &Node, port: u64) -> Row {
    with_fins(connecting(
        port,
        tuple(Proto::TCP, &format!("192.0.2.11:{port}"), "10.244.2.2:80"),
        node.soon(port),
        node.soon(port + 1),
    ))
}

#[test]
fn counts_are_stored_while_the_cluster_is_silent_and_names_are_filled_in_later() {
    let mut node = Node::with(true);
    node.rows([1, 2, 3].map(|port| brief(&node, port)));
    node.wait(ms(20_000));
    assert_eq!((node.peers(), node.intervals.len()), (vec![None; 3], 3));
    assert!(node.records().iter().all(|record| record.peer_unresolved));

    node.tracker.take_lookups();
    node.rows([]);
    assert_eq!(node.answer(&pod("web"), true), 1, "one question serves all three");
    node.rows([]);
    assert_eq!(node.peers(), [Some("web"); 3]);
    assert!(node.records().iter().all(|record| !record.peer_unresolved));
    assert_eq!(node.records()[0].owner.identity.zone.as_deref(), Some("a"));
    assert_eq!((node.records()[0].counts.unwrap().tx_bytes, node.tracker.open_connections()), (100, 0));
}

#[test]
fn a_flow_stops_waiting_for_a_cluster_that_never_answers() {
    let mut node = Node::with(true);
    node.rows([brief(&node, 1)]);
    node.wait(ms(62_000));
    assert_eq!((node.records()[0].peer.identity.kind, node.tracker.open_connections()), (Kind::Unknown, 0));
    assert!(node.records()[0].peer_unresolved);
}

#[test]
fn a_tentative_name_is_marked_until_it_is_confirmed_or_has_stood_for_a_while() {
    let outside = Party::new(Identity::of_kind(Kind::External).into());
    for (peer, is_confirmed) in [(pod("web"), true), (outside, false)] {
        let mut node = Node::with(true);
        node.rows([brief(&node, 1)]);
        node.answer(&peer, false);
        node.wait(ms(2500));
        assert_eq!((&node.records()[0].peer, node.records()[0].peer_unresolved), (&peer, true));
        node.answer(&peer, is_confirmed);
        node.wait(ms(1500));
        assert_eq!((&node.records()[0].peer, node.records()[0].peer_unresolved), (&peer, false));
    }
}

#[test]
fn neither_a_doubtful_answer_nor_an_old_one_names_a_peer() {
    let mut node = Node::with(true);
    node.rows([brief(&node, 1)]);
    node.answer(&pod("leaving"), false);
    node.wait(ms(4000));
    assert_eq!((node.peers(), node.intervals[0].record.peer.identity.kind), (vec![None], Kind::Unknown));
    node.answer(&pod("old"), true);

    node.rows([brief(&node, 2)]);
    node.wait(ms(2000));
    assert_eq!(node.peers(), [Some("old"), None]);
    node.answer(&pod("new"), true);
    node.rows([]);
    assert_eq!(node.peers(), [Some("old"), Some("new")]);
}

#[test]
fn a_udp_flow_gets_a_new_record_when_its_far_peers_address_changes_hands() {
    let mut node = Node::with(true);
    let to_statsd = tuple(Proto::UDP, "192.0.2.11:4000", "10.244.2.2:8125");
    for holder in [["old"; 8], ["new"; 8]].concat() {
        node.rows([row(RowKind::Datagram { port: Some(4000) }, 1, to_statsd, node.soon(1), node.soon(2))]);
        node.answer(&pod(holder), true);
    }
    assert_eq!(node.peers(), [Some("old"), Some("new")]);
}

#[test]
fn under_steady_traffic_the_older_connections_get_their_final_answers() {
    let mut node = Node::with(true);
    for port in 1..=40 {
        node.rows([brief(&node, port)]);
        let lookups = node.tracker.take_lookups();
        let finding = |(_, at): &(_, Timestamp)| Finding {
            peer: pod("web"),
            is_final: node.now.timestamp().since(*at) >= ms(2000),
            since: Timestamp::MIN,
            predates_watch: false,
        };
        let home = Some(Identity::named(Kind::Node, "n1").into());
        let findings = Findings {
            far_ends: lookups.far_ends.iter().map(finding).collect(),
            node: home,
            ..Findings::default()
        };
        node.tracker.on_findings(lookups, findings, node.now);
    }
    assert!(node.intervals.len() > 30 && node.tracker.open_connections() < 10);
    assert!(node.intervals.iter().all(|interval| interval.record.peer == pod("web")));
}

#[test]
fn a_connection_that_is_older_than_the_watch_gets_its_peer_from_later_traffic() {
    let mut node = Node::with(true);
    let to_web = tuple(Proto::TCP, "192.0.2.11:4000", "10.244.2.2:80");
    node.rows([connecting(1, to_web, node.soon(1), node.soon(2))]);
    node.answer(&Party::new(Identity::of_kind(Kind::Unknown).into()), true);
    node.wait(ms(5000));
    assert_eq!(node.answer(&pod("web"), true), 0);
    assert_eq!(node.peers(), [None]);

    node.rows([connected(1, to_web, node.soon(1), node.soon(2))]);
    node.answer(&pod("web"), true);
    node.wait(ms(1000));
    assert_eq!(node.peers(), [Some("web")]);
}

#[test]
fn a_restart_keeps_a_confirmed_peer_and_asks_again_about_any_other() {
    for (was_confirmed, expected) in [(true, "first"), (false, "second")] {
        let (mut before, tuple) = (Node::with(true), tuple(Proto::TCP, "192.0.2.11:4000", "10.244.2.2:80"));
        before.rows([connecting(1, tuple, before.soon(1), before.soon(2))]);
        before.answer(&pod("first"), was_confirmed);
        before.rows([]);
        let record = before.records()[0].clone();
        let unfinished = Change { last_seen: record.start, anchor: Some(before.tracker.anchor(1)), record };

        let mut after = Node::with(true);
        let socket = Socket {
            cookie: 1,
            cgroup: CGROUP,
            netns: None,
            tuple,
            usage: SocketUse::Connected(Opener::Local),
            process: None,
        };
        after.tracker.adopt(
            Survey { sockets: vec![socket], ..Survey::default() },
            vec![unfinished],
            after.now,
        );
        after.rows([connected(1, tuple, after.soon(1), after.soon(2))]);
        after.answer(&pod("second"), true);
        after.rows([]);
        assert_eq!((after.peers(), after.records()[0].peer_unresolved), (vec![Some(expected)], false));
        assert_eq!(after.records()[0].id, before.records()[0].id);
    }
}
