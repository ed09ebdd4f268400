//! A tenant with more connections than its share, beside a quiet one.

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
    assert_eq!((summaries.len(), single.len(), sent(&node)), (10, 2000, 20_000 * 100));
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
    node.wait(ms(3000));
    assert!(node.tracker.open_connections() <= 5001);
    assert_eq!(node.records().iter().filter(|it| it.summary && it.counts.is_none()).count(), 1);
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
