//! A tenant with more connections than its share, beside a quiet one.

use podwire_model::survey::{Opener, Socket, SocketUse, Survey};
use podwire_model::{Answer, Direction, Holder, Question, Verdict};

use super::*;

const QUIET: u64 = CGROUP + 1;
const NODE: &str = "192.0.2.11";

fn node() -> Node {
    let mut node = Node::new();
    node.directory.cgroup_created(QUIET, "/system.slice/quiet.service", Timestamp::MIN);
    node
}

fn datagram(node: &Node, from: &str, to: &str) -> Row {
    row(RowKind::Datagram { port: None }, 1, tuple(Proto::UDP, from, to), node.soon(1), node.soon(2))
}

fn ask(node: &Node, address: &str, peer: &str) -> (Verdict, Vec<String>) {
    let question = Question { address: address.parse().ok(), peer: peer.parse().ok(), ..Question::default() };
    let records = node.tracker.candidates(&question).into_iter().map(|it| it.record).collect();
    let answer = Answer::judge(&question, records, Vec::new(), Holder::Node);
    (answer.answer, answer.by_owner().iter().map(|records| records[0].owner.full_name().unwrap()).collect())
}

fn sent(node: &Node) -> u64 {
    node.records().iter().map(|record| record.counts.unwrap_or_default().tx_bytes).sum()
}

#[test]
fn a_scanner_keeps_its_bytes_and_its_name_and_takes_nothing_from_others() {
    let mut node = node();
    let from = format!("{NODE}:5000");
    let scan =
        (0..30_000_u32).map(|nth| datagram(&node, &from, &format!("198.51.{}.{}:53", nth / 250, nth % 250)));
    node.rows(Vec::from_iter(scan));
    let to_web = tuple(Proto::TCP, &format!("{NODE}:40000"), "198.51.119.249:53");
    node.rows([Row { cgroup: QUIET, ..connecting(2, to_web, node.soon(1), node.soon(2)) }]);
    assert_eq!(sent(&node), 30_001 * 100);
    assert!(node.tracker.open_connections() < 5500, "{}", node.tracker.open_connections());

    assert_eq!(
        ask(&node, "192.0.2.11:40000", "198.51.119.249:53"),
        (Verdict::Exact, vec!["quiet.service".into()])
    );
    assert_eq!(ask(&node, &from, "198.51.119.249:53"), (Verdict::Ambiguous, vec!["app.service".into()]));
    assert_eq!(ask(&node, &from, "198.51.119.249:54").0, Verdict::None);
    node.wait(IDLE_TIMEOUT + ms(2000));
    assert_eq!((node.tracker.open_connections(), node.tracker.summaries.keys().count()), (1, 0));
}

#[test]
fn a_busy_servers_clients_go_first_and_keep_their_addresses() {
    let mut node = node();
    let query = |nth: u32| Row {
        sent_first: false,
        ..datagram(&node, &format!("{NODE}:53"), &format!("10.0.0.{}:{}", nth % 10, 1024 + nth))
    };
    node.rows(Vec::from_iter((0..20_000).map(query)));
    let (summaries, single): (Vec<&Record>, Vec<_>) = node.records().into_iter().partition(|it| it.summary);
    assert_eq!((summaries.len(), single.len(), sent(&node)), (10, 1750, 20_000 * 100));
    assert!(summaries.iter().all(|it| it.direction == Direction::In && it.remote.port == Some(0)));
    assert_eq!(ask(&node, "192.0.2.11:54", "").0, Verdict::None);

    node.rows([datagram(&node, &format!("{NODE}:4000"), "203.0.113.1:53")]);
    assert_eq!(ask(&node, "192.0.2.11:4000", "").0, Verdict::Exact);
}

#[test]
fn a_flood_with_no_sockets_is_a_candidate_and_a_gap_in_totals_alone() {
    let mut node = node();
    let passing = |nth: u32| {
        let original = tuple(Proto::UDP, &format!("10.0.{}.{}:9", nth / 250, nth % 250), "203.0.113.1:9");
        Event::New(entry(original, original.reversed()))
    };
    (0..30_000).map(passing).for_each(|event| node.tracker.on_event(event, node.now));
    let gaps = node.report();
    assert!(gaps.len() == 1 && gaps[0].leaves_time_out() && !gaps[0].can_hide_an_owner(), "{gaps:?}");
    node.wait(IDLE_TIMEOUT * 3);
    let open = |node: &Node| {
        node.records().iter().filter(|it| it.summary && it.counts.is_none() && it.end.is_none()).count()
    };
    assert_eq!((open(&node), node.tracker.open_connections()), (1, 1));
    list(&mut node.tracker, Vec::new(), node.now);
    node.wait(IDLE_TIMEOUT + ms(2000));
    assert_eq!(open(&node), 0);
}

/// Uses up the share of [`CGROUP`] with connections that stay open.
fn crowd(node: &mut Node) {
    let to_db = |nth: u64| {
        connecting(
            100 + nth,
            tuple(Proto::TCP, &format!("{NODE}:{}", 1024 + nth), "10.0.0.1:5432"),
            node.soon(1),
            node.soon(2),
        )
    };
    node.rows(Vec::from_iter((0..7000).map(to_db)));
}

#[test]
fn an_idle_connection_stays_a_candidate_until_it_closes() {
    let hidden = tuple(Proto::TCP, &format!("{NODE}:50000"), "203.0.113.7:22");
    let verdict = |node: &Node| ask(node, "192.0.2.11:50000", "203.0.113.7:22").0;
    for is_seen_to_close in [true, false] {
        let mut node = node();
        crowd(&mut node);
        node.rows([connecting(2, hidden, node.soon(1), node.soon(2))]);
        node.wait(IDLE_TIMEOUT * 5);
        assert_eq!(verdict(&node), Verdict::Ambiguous);
        if is_seen_to_close {
            node.round(
                vec![],
                vec![],
                vec![Release { cookie: 2, state: SocketState::Synchronized, at: node.soon(1) }],
            );
        } else {
            node.tracker.reconcile(&Survey::default(), node.now);
        }
        node.wait(IDLE_TIMEOUT + ms(2000));
        assert_eq!((verdict(&node), node.tracker.holds_sockets()), (Verdict::None, false));
    }
}

#[test]
fn a_survey_finds_the_connections_that_the_kernel_summarised() {
    let (mut node, hidden) = (node(), tuple(Proto::TCP, &format!("{NODE}:50000"), "203.0.113.7:22"));
    let blurred = tuple(Proto::TCP, &format!("{NODE}:0"), "0.0.0.0:0");
    node.rows([row(RowKind::Summary, 2, blurred, node.soon(1), node.soon(2))]);
    node.wait(IDLE_TIMEOUT * 2);
    assert_eq!(ask(&node, "192.0.2.11:1", "198.51.100.1:1").0, Verdict::Ambiguous);
    let usage = SocketUse::Connected(Opener::Local);
    let sockets =
        vec![Socket { cookie: 2, cgroup: CGROUP, netns: None, tuple: hidden, usage, process: None }];
    node.tracker.reconcile(&Survey { sockets, ..Survey::default() }, node.now);
    node.wait(IDLE_TIMEOUT * 2);
    assert_eq!(ask(&node, "192.0.2.11:1", "198.51.100.1:1").0, Verdict::None);
    assert_eq!(
        ask(&node, "192.0.2.11:50000", "203.0.113.7:22"),
        (Verdict::Ambiguous, vec!["app.service".into()])
    );
}

#[test]
fn a_summary_is_found_by_the_ends_that_nat_gave_its_connections() {
    let mut node = node();
    crowd(&mut node);
    let own = tuple(Proto::TCP, &format!("{NODE}:50000"), "10.96.0.9:80");
    let translated = Event::New(entry(own, tuple(Proto::TCP, "203.0.113.7:8080", "198.51.100.200:61000")));
    node.round(vec![translated], vec![connecting(2, own, node.soon(1), node.soon(2))], vec![]);
    assert_eq!(
        ask(&node, "198.51.100.200:61000", "203.0.113.7:8080"),
        (Verdict::Ambiguous, vec!["app.service".into()])
    );
}

#[test]
fn a_scan_stays_a_candidate_beside_a_match_that_only_may_be_the_one() {
    let mut node = node();
    node.rows([row(
        RowKind::Summary,
        1,
        tuple(Proto::TCP, &format!("{NODE}:0"), "0.0.0.0:0"),
        node.soon(1),
        node.soon(2),
    )]);
    let to_web = tuple(Proto::TCP, &format!("{NODE}:40000"), "203.0.113.7:443");
    node.rows([Row { cgroup: QUIET, ..connecting(2, to_web, node.soon(1), node.soon(2)) }]);
    assert_eq!(ask(&node, "192.0.2.11:40000", "203.0.113.7:443").0, Verdict::Exact);
    assert_eq!(ask(&node, "192.0.2.11:40000", "203.0.113.7").0, Verdict::Ambiguous);
}

#[test]
fn a_store_that_is_behind_hears_first_of_the_light_tenants() {
    let mut node = node();
    crowd(&mut node);
    let to_db = |port: u64| {
        connected(
            port - 924,
            tuple(Proto::TCP, &format!("{NODE}:{port}"), "10.0.0.1:5432"),
            node.soon(1),
            node.soon(2),
        )
    };
    let rows = Vec::from_iter((1024..2024).map(to_db).chain([Row { cgroup: QUIET, ..to_db(60_000) }]));
    node.tracker.on_readout(Readout { rows, ..Readout::default() }, &node.directory, node.now);
    let told = [Flush::LightTenants, Flush::None]
        .map(|flush| node.tracker.report(&node.directory, node.now, flush).changes.len());
    assert_eq!(told, [1, 1000]);
}

#[test]
fn a_long_pause_between_rounds_is_marked() {
    for (seconds, reasons) in [(9, vec![]), (75, vec![Gap::STOOD_STILL])] {
        let (mut node, pause) = (node(), Duration::from_secs(seconds));
        node.now = Clock { monotonic: node.now.monotonic + pause, wall: node.now.wall + pause };
        node.tracker.on_readout(Readout::default(), &node.directory, node.now);
        assert_eq!(Vec::from_iter(node.report().iter().map(|gap| &gap.reason)), reasons);
    }
}
