//! The cases that a real kernel gives rarely, or only after a long wait.

use podwire_model::{Direction, Outcome};

use super::*;

fn to_web() -> Tuple {
    tuple(Proto::TCP, "192.0.2.11:40000", "192.0.2.1:80")
}

fn handshake(node: &Node, at: u64, sequence: u32, is_completed: bool) -> Row {
    let (syn, time) = (Flags { syn: true, ..Flags::default() }, node.soon(at));
    let listener = row(RowKind::Handshake { sequence }, 1, to_web(), time, time);
    Row { sent: syn, received: Flags { plain: is_completed, ..syn }, sent_first: false, ..listener }
}

#[test]
fn a_half_closed_connection_stays_open_until_its_socket_is_released() {
    let mut node = Node::new();
    let opening = connecting(1, to_web(), node.soon(1), node.soon(2));
    node.rows([Row { sent: Flags { fin: true, ..opening.sent }, ..opening }]);
    node.wait(IDLE_TIMEOUT * 3);
    assert_eq!(node.records()[0].end, None);

    node.round(
        vec![],
        vec![],
        vec![Release { cookie: 1, at: node.soon(1), state: SocketState::Synchronized }],
    );
    assert!(node.records()[0].end.is_some());
}

#[test]
fn a_forged_reset_does_not_end_a_connection_that_goes_on() {
    let mut node = Node::new();
    let opening = connecting(1, to_web(), node.soon(1), node.soon(2));
    node.rows([Row { received: Flags { rst: true, ..opening.received }, ..opening }]);
    node.rows([connected(1, to_web(), node.soon(1), node.soon(2))]);
    node.wait(ms(5000));
    assert_eq!(node.records().iter().map(|record| record.end).collect::<Vec<_>>(), [None]);
}

#[test]
fn a_handshake_that_is_never_completed_is_one_unanswered_attempt() {
    let mut node = Node::new();
    node.rows([handshake(&node, 1, 5, false)]);
    node.wait(ms(2000));
    node.rows([handshake(&node, 1, 5, false)]);
    node.wait(IDLE_TIMEOUT + ms(1500));

    let [record] = node.records()[..] else { panic!("{:?}", node.stored) };
    assert_eq!(
        (record.direction, record.outcome, record.end.is_some()),
        (Direction::In, Outcome::NoReply, true)
    );
}

#[test]
fn a_new_syn_ends_the_tuples_previous_connection() {
    let mut node = Node::new();
    node.rows([handshake(&node, 1, 5, true), handshake(&node, 2, 6, true)]);
    node.wait(ms(2000));
    assert_eq!(node.records().iter().map(|record| record.end.is_some()).collect::<Vec<_>>(), [true, false]);
}

#[test]
fn what_a_raw_socket_overhears_is_not_its_traffic() {
    let mut node = Node::new();
    let ping =
        |peer| row(RowKind::Raw, 1, tuple(Proto::ICMP, "192.0.2.11", peer), node.soon(1), node.soon(2));
    let overheard =
        Row { counts: Counts { rx_bytes: 84, rx_packets: 1, ..Counts::default() }, ..ping("192.0.2.2") };
    node.rows([ping("192.0.2.1"), overheard]);
    assert_eq!(
        node.records().iter().map(|record| record.remote.to_string()).collect::<Vec<_>>(),
        ["192.0.2.1"]
    );
}

#[test]
fn of_one_connections_entries_in_two_zones_the_translated_one_speaks() {
    let original = tuple(Proto::TCP, "10.0.0.2:40000", "192.0.2.1:80");
    let mut masqueraded = entry(original, tuple(Proto::TCP, "192.0.2.1:80", "192.0.2.11:50000"));
    masqueraded.key.zone = 9;
    for has_socket in [true, false] {
        let mut node = Node::new();
        let events = vec![Event::New(entry(original, original.reversed())), Event::New(masqueraded.clone())];
        node.round(
            events,
            has_socket.then(|| connecting(1, original, node.soon(1), node.soon(2))).into_iter().collect(),
            vec![],
        );
        node.wait(ms(3000));
        let [record] = node.records()[..] else { panic!("{:?}", node.stored) };
        assert_eq!(record.outside, Some(masqueraded.reply.dst));
    }
}

#[test]
fn an_entry_found_late_is_not_given_to_an_earlier_connection_of_its_tuple() {
    let mut node = Node::new();
    let dialled = tuple(Proto::TCP, "10.0.0.2:40000", "10.96.0.80:80");
    let only_the_latest =
        Event::Appeared(entry(dialled, tuple(Proto::TCP, "10.0.1.2:8080", "10.0.0.2:40000")));
    let rows = [1, 2].map(|cookie| {
        with_fins(connecting(cookie, dialled, node.soon(cookie * 10), node.soon(cookie * 10 + 1)))
    });
    node.round(vec![only_the_latest], rows.into(), vec![]);
    node.wait(ms(2000));
    assert_eq!(
        node.records().iter().map(|record| record.backend.is_some()).collect::<Vec<_>>(),
        [false, true]
    );
}

#[test]
fn after_changes_were_lost_the_store_hears_of_every_open_flow_again() {
    let mut node = Node::new();
    node.rows([connecting(1, to_web(), node.soon(1), node.soon(2))]);
    let lost = std::mem::take(&mut node.stored);
    node.wait(ms(3000));
    assert!(node.stored.is_empty());

    assert_eq!(node.tracker.retell(), lost.keys().copied().collect());
    node.rows([]);
    assert!(node.stored.keys().eq(lost.keys()));
}

#[test]
fn a_udp_flow_ends_with_an_old_entry_that_goes_without_an_event() {
    let mut node = Node::new();
    let sent = tuple(Proto::UDP, "10.0.0.2:5000", "192.0.2.1:53");
    let old = entry(sent, tuple(Proto::UDP, "192.0.2.1:53", "192.0.2.11:6000"));
    list(&mut node.tracker, vec![old.clone()], node.now);
    node.rows([row(RowKind::Datagram { port: Some(5000) }, 1, sent, node.soon(1), node.soon(2))]);
    for found in [Some(old.clone()), None] {
        node.wait(ms(3000));
        let [record] = node.records()[..] else { panic!("{:?}", node.stored) };
        assert_eq!((record.outside.and_then(|outside| outside.port), record.end), (Some(6000), None));
        assert_eq!(node.tracker.due_for_polling(node.now, false), [old.key]);
        node.tracker.on_polled(&old.key, found, node.now);
    }
    node.wait(ms(3000));
    assert_eq!(node.records().iter().map(|record| record.end.is_some()).collect::<Vec<_>>(), [true]);
}

#[test]
fn a_refusal_stands_when_the_last_event_has_no_tcp_state() {
    let mut node = Node::new();
    let passing = tuple(Proto::TCP, "10.0.0.2:40000", "192.0.2.1:80");
    let stateless = entry(passing, passing.reversed());
    node.round(vec![Event::New(stateless.clone())], vec![], vec![]);
    node.wait(ms(1000));
    let reset =
        Translation { progress: Progress { closed: true, ..Progress::default() }, ..stateless.clone() };
    node.tracker.on_polled(&stateless.key, Some(reset), node.now);
    node.round(vec![Event::Destroyed(stateless)], vec![], vec![]);
    node.wait(ms(3000));
    assert_eq!(node.records().iter().map(|record| record.outcome).collect::<Vec<_>>(), [Outcome::Refused]);
}
