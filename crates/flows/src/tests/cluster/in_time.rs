//! Labels change, peers leave and the agent restarts, while a model of the cluster answers.

use podwire_model::{Counts, Relabelled};

use super::*;

/// Pods that take turns at one address, each with the time at which it came.
struct Cluster {
    holders: Vec<(Timestamp, Party)>,
    /// Answers about later times stay tentative for 30 s, as when a pod is leaving.
    doubtful_from: Timestamp,
    relabelled: Vec<Relabelled>,
    asked: usize,
}

impl Cluster {
    fn with(holder: Party) -> Self {
        let holders = vec![(Timestamp::MIN, holder)];
        Self { holders, doubtful_from: Timestamp::MAX, relabelled: Vec::new(), asked: 0 }
    }

    fn answer(&mut self, node: &mut Node) {
        let lookups = node.tracker.take_lookups();
        let find = |(_, at): &(_, Timestamp)| {
            let (since, peer) = self.holders.iter().rfind(|(since, _)| since <= at).unwrap().clone();
            let wait = if *at >= self.doubtful_from { ms(30_000) } else { ms(2000) };
            Finding { peer, since, is_final: node.now.timestamp().since(*at) >= wait, predates_watch: false }
        };
        let findings = Findings {
            far_ends: lookups.far_ends.iter().map(find).collect(),
            node: Some(Identity::named(Kind::Node, "n1").into()),
            relabelled: std::mem::take(&mut self.relabelled),
            ..Findings::default()
        };
        self.asked += lookups.far_ends.len();
        node.tracker.on_findings(lookups, findings, node.now);
    }

    /// Runs rounds, each with the rows that `rows` makes.
    fn run(&mut self, node: &mut Node, seconds: u64, mut rows: impl FnMut(&Node) -> Option<Row>) {
        for _ in 0..seconds * 2 {
            node.rows(rows(node));
            self.answer(node);
        }
    }
}

fn tracked(name: &str, track: &str) -> Party {
    let labels = [("track", track)].into_iter().collect();
    Party::new(Identity { labels, ..(*pod(name).identity).clone() }.into())
}

fn track(party: &Party) -> &str {
    party.identity.labels.get("track").unwrap_or_default()
}

fn to_web() -> Tuple {
    tuple(Proto::TCP, "192.0.2.11:4000", "10.244.2.2:80")
}

fn talk(node: &Node) -> Row {
    connected(4000, to_web(), node.soon(1), node.soon(2))
}

fn nobody() -> Party {
    Party::new(Identity::of_kind(Kind::Unknown).into())
}

/// A new run takes over what `before` has stored. The socket of [`to_web`] is still open, if `is_open`.
fn restart(before: &Node, is_open: bool) -> Node {
    let mut after = Node::with(true);
    (after.now, after.stored) = (before.now, before.stored.clone());
    after.wait(ms(5000));
    let change = |record: &Record| Change {
        record: record.clone(),
        last_seen: record.start,
        anchor: Some(before.tracker.anchor(4000)).filter(|_| record.end.is_none()),
    };
    let (open, ended): (Vec<_>, _) = before.stored.values().map(change).partition(|it| it.anchor.is_some());
    let usage = SocketUse::Connected(Opener::Local);
    let socket = Socket { netns: None, cookie: 4000, cgroup: CGROUP, tuple: to_web(), usage, process: None };
    let survey = Survey { sockets: Vec::from_iter(is_open.then_some(socket)), ..Survey::default() };
    after.tracker.ask_again(&ended, after.now);
    after.tracker.adopt(survey, open, after.now);
    after
}

#[test]
fn an_open_connection_takes_its_peers_new_labels_with_its_next_packet_and_a_closed_one_never() {
    let (mut node, mut cluster) = (Node::with(true), Cluster::with(tracked("web", "old")));
    node.rows([brief(&node, 1), connecting(4000, to_web(), node.soon(3), node.soon(4))]);
    cluster.run(&mut node, 5, |node| Some(talk(node)));
    cluster.asked = 0;
    cluster.relabelled.push(Relabelled::of("another"));
    cluster.run(&mut node, 60, |node| Some(talk(node)));
    assert_eq!(cluster.asked, 0, "a busy connection costs the hub nothing");

    cluster.run(&mut node, 20, |_| None);
    cluster.holders.push((node.now.timestamp(), tracked("web", "new")));
    cluster.relabelled.push(Relabelled::of("web"));
    cluster.run(&mut node, 20, |_| None);
    assert_eq!((track(&node.records()[1].peer), cluster.asked), ("old", 0));

    node.intervals.clear();
    node.rows([talk(&node)]);
    cluster.run(&mut node, 5, |_| None);
    assert_eq!(node.records().iter().map(|record| track(&record.peer)).collect::<Vec<_>>(), ["old", "new"]);
    assert_eq!(node.intervals.iter().map(|it| track(&it.record.peer)).collect::<Vec<_>>(), ["new"]);
    assert_eq!(cluster.asked, 1);
}

#[test]
fn the_next_holder_of_an_address_lends_no_labels_and_a_storm_costs_few_questions() {
    let (mut node, mut cluster) = (Node::with(true), Cluster::with(tracked("web", "old")));
    node.rows([connecting(4000, to_web(), node.soon(1), node.soon(2))]);
    cluster.run(&mut node, 5, |_| None);
    cluster.holders.push((node.now.timestamp(), tracked("next", "new")));
    cluster.asked = 0;
    for _ in 0..60 {
        cluster.relabelled.push(Relabelled::ANY);
        cluster.run(&mut node, 1, |node| Some(talk(node)));
    }
    assert_eq!(node.records()[0].peer, tracked("web", "old"));
    assert!((1..=8).contains(&cluster.asked), "{}", cluster.asked);
}

#[test]
fn an_owner_has_the_labels_of_each_connections_latest_packet() {
    let mut node = Node::with(true);
    let uid = "0c5e1f0a-6f4b-4c59-9d0b-3a8f2f1e7d11";
    node.directory.cgroup_created(8, &format!("/kubepods/pod{uid}"), Timestamp::MIN);
    // The peer stays in doubt, so that the closed connection is still waiting when the labels change.
    let run = |node: &mut Node, rows: Vec<Row>, track: &str, relabelled: &[&str]| {
        node.rows(rows.into_iter().map(|row| Row { cgroup: 8, ..row }));
        for round in 0..4 {
            let lookups = node.tracker.take_lookups();
            let findings = Findings {
                pods: vec![Some(tracked(uid, track).identity); lookups.pods.len()],
                relabelled: relabelled.iter().filter(|_| round == 0).map(|it| Relabelled::of(it)).collect(),
                ..Findings::default()
            };
            node.tracker.on_findings(lookups, findings, node.now);
            node.rows([]);
        }
        node.records()
            .iter()
            .map(|record| super::in_time::track(&record.owner).to_owned())
            .collect::<Vec<_>>()
    };
    let rows = vec![brief(&node, 1), connecting(4000, to_web(), node.soon(3), node.soon(4))];
    assert_eq!(run(&mut node, rows, "old", &[]), ["old", "old"]);
    assert_eq!(run(&mut node, vec![], "new", &[uid]), ["old", "old"]);
    let rows = vec![talk(&node), brief(&node, 5)];
    assert_eq!(run(&mut node, rows, "new", &[]), ["old", "new", "new"]);
}

#[test]
fn a_peer_that_left_is_named_although_its_address_is_dialled_on_and_on() {
    let (mut node, mut cluster) = (Node::with(true), Cluster::with(pod("leaving")));
    cluster.doubtful_from = node.now.timestamp();
    cluster.holders.push((node.now.timestamp() + ms(2000), nobody()));
    cluster.holders.push((node.now.timestamp() + ms(20_000), pod("next")));
    let mut ports = 1..;
    cluster.run(&mut node, 70, |node| ports.next().map(|port| brief(node, port)));
    assert_eq!(
        node.peers()[..60],
        [vec![Some("leaving"); 4], vec![None; 36], vec![Some("next"); 20]].concat()
    );
    assert!(cluster.asked <= 3 * 140, "{}", cluster.asked);
}

#[test]
fn a_connection_that_outlasts_an_outage_is_named_when_it_closes() {
    let (mut node, mut cluster) = (Node::with(true), Cluster::with(pod("web")));
    node.rows([connecting(4000, to_web(), node.soon(1), node.soon(2))]);
    node.wait(ms(70_000));
    node.tracker.take_lookups();
    node.rows([with_fins(talk(&node))]);
    node.wait(ms(5000));
    cluster.run(&mut node, 2, |_| None);
    assert_eq!((node.peers(), node.tracker.open_connections()), (vec![Some("web")], 0));
}

#[test]
fn a_connection_older_than_the_watch_is_named_by_an_answer_and_not_by_a_reset_or_its_own_packets() {
    let unanswered = |row: Row| Row { counts: Counts { rx_bytes: 0, rx_packets: 0, ..row.counts }, ..row };
    let reset = |row: Row| Row { received: Flags { rst: true, ..Flags::default() }, ..row };
    type Ending = fn(Row) -> Row;
    let endings: [(Ending, _); 3] = [(with_fins, Some("web")), (unanswered, None), (reset, None)];
    for (ending, expected) in endings {
        let (mut node, mut cluster) = (Node::with(true), Cluster::with(nobody()));
        node.rows([connecting(4000, to_web(), node.soon(1), node.soon(2))]);
        cluster.run(&mut node, 70, |_| None);
        cluster.holders.push((node.now.timestamp(), pod("web")));
        node.rows([ending(talk(&node))]);
        cluster.run(&mut node, 5, |_| None);
        assert_eq!(node.peers(), [expected]);
    }
}

#[test]
fn after_a_restart_each_peer_is_the_one_of_its_connections_start() {
    for is_open in [true, false] {
        let (mut before, mut cluster) = (Node::with(true), Cluster::with(pod("first")));
        before.rows([brief(&before, 1), connecting(4000, to_web(), before.soon(3), before.soon(4))]);
        before.wait(ms(2000));
        cluster.holders.push((before.now.timestamp(), pod("second")));

        let mut after = restart(&before, is_open);
        cluster.run(&mut after, 3, |_| None);
        assert_eq!(after.peers(), [Some("first"); 2]);
        let reported = |record: &&Record| (record.counts.unwrap().tx_bytes, record.peer_unresolved);
        assert_eq!(after.records().iter().map(reported).collect::<Vec<_>>(), [(100, false); 2]);
    }
}

#[test]
fn a_restart_does_not_keep_an_unknown_peer_nor_name_it_with_no_sign_of_it() {
    let (mut before, mut cluster) = (Node::with(true), Cluster::with(nobody()));
    before.rows([connecting(4000, to_web(), before.soon(1), before.soon(2))]);
    cluster.run(&mut before, 5, |_| None);
    cluster.holders.push((before.now.timestamp(), pod("web")));

    let mut after = restart(&before, true);
    cluster.run(&mut after, 10, |_| None);
    assert_eq!(after.peers(), [None]);
    after.rows([talk(&after)]);
    cluster.run(&mut after, 5, |_| None);
    assert_eq!(after.peers(), [Some("web")]);
}
