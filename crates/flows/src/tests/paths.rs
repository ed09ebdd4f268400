//! NAT in several steps, and what the wire's samples do to the trust in a route.

use podwire_model::Direction;
use podwire_model::sockets::{Sighting, SightingKind};

use super::*;

fn in_zone(zone: u16, original: Tuple, translated: Tuple) -> Event {
    let mut entry = entry(original, translated.reversed());
    entry.key.zone = zone;
    Event::New(entry)
}

fn accepted(cookie: u64, tuple: Tuple, at: Duration) -> Row {
    let kind = RowKind::Stream { role: Role::Accepted, state: SocketState::Synchronized };
    row(kind, cookie, tuple, at, at)
}

/// A short connection in the next round, which is seen to leave as `wire` if that is given.
fn visit(node: &mut Node, cookie: u64, own: Tuple, wire: Option<Tuple>) -> Vec<Gap> {
    let at = node.soon(1);
    let sighting = wire.map(|tuple| Sighting { at, tuple, kind: SightingKind::Sent { cookie, sent: own } });
    let rows = vec![with_fins(connecting(cookie, own, at, node.soon(2)))];
    node.now = Clock { monotonic: node.now.monotonic + ROUND, wall: node.now.wall + ROUND };
    let readout = Readout { rows, sightings: Vec::from_iter(sighting), ..Readout::default() };
    node.tracker.on_readout(readout, &node.directory, node.now);
    let gaps = node.report();
    node.wait(ms(2000));
    gaps
}

#[test]
fn a_connection_that_passes_several_zones_has_one_record_with_its_last_translation() {
    let ends = [
        ("10.0.0.2:40000", "10.96.0.80:80"),
        ("10.0.0.2:40000", "192.0.2.1:80"),
        ("192.0.2.11:50000", "192.0.2.1:80"),
    ];
    let [dialled, balanced, masqueraded] = ends.map(|(src, dst)| tuple(Proto::TCP, src, dst));
    for has_socket in [true, false] {
        let mut node = Node::new();
        let events = vec![
            in_zone(5, dialled, balanced),
            in_zone(0, balanced, masqueraded),
            in_zone(64000, masqueraded, masqueraded),
        ];
        node.round(
            events,
            Vec::from_iter(has_socket.then(|| connecting(1, dialled, node.soon(1), node.soon(2)))),
            vec![],
        );
        node.wait(ms(3000));
        let [record] = node.records()[..] else { panic!("{:?}", node.stored) };
        assert_eq!((record.outside, record.backend), (Some(masqueraded.src), Some(masqueraded.dst)));
    }
}

#[test]
fn a_node_port_that_is_translated_in_two_zones_leads_to_its_server() {
    let ends = [
        ("192.0.2.1:40000", "192.0.2.11:30080"),
        ("192.0.2.1:40000", "10.96.0.80:80"),
        ("100.64.0.2:40000", "10.0.0.2:8080"),
    ];
    let [dialled, service, delivered] = ends.map(|(src, dst)| tuple(Proto::TCP, src, dst));
    let mut node = Node::new();
    let server = accepted(1, delivered.reversed(), node.soon(1));
    node.round(vec![in_zone(64001, dialled, service), in_zone(0, service, delivered)], vec![server], vec![]);
    node.wait(ms(3000));
    let [record] = node.records()[..] else { panic!("{:?}", node.stored) };
    assert_eq!((record.outside, record.origin), (Some(dialled.dst), Some(dialled.src)));
}

#[test]
fn a_service_that_nothing_shows_counts_once_where_its_backend_is_on_the_node() {
    let mut node = Node::new();
    let (dialled, served) = (
        tuple(Proto::TCP, "10.0.0.2:40000", "10.96.0.80:80"),
        tuple(Proto::TCP, "10.0.0.3:8080", "10.0.0.2:40000"),
    );
    let client = connecting(1, dialled, node.soon(1), node.soon(3));
    let server = Row { counts: client.counts.reversed(), ..accepted(2, served, node.soon(2)) };
    node.rows([client.clone(), server]);
    node.wait(ms(2000));
    let records = node.records();
    assert_eq!((records[0].direction, records[0].backend), (Direction::Out, Some(served.src)));
    assert_eq!(
        podwire_model::Totals::of(&Default::default(), records.iter().copied())
            .finish()
            .map(|total| total.sum.bytes)
            .sum::<u64>(),
        client.counts.bytes()
    );
}

#[test]
fn a_route_is_doubted_until_it_is_seen_and_a_disagreement_takes_back_what_relied_on_it() {
    let mut node = Node::new();
    let to = |port: u16, server| tuple(Proto::TCP, &format!("10.0.0.2:{port}"), server);
    let masqueraded = tuple(Proto::TCP, "192.0.2.11:50000", "198.51.100.1:443");
    visit(&mut node, 1, to(1, "198.51.100.1:443"), None);
    visit(&mut node, 2, to(2, "198.51.100.1:443"), Some(to(2, "198.51.100.1:443")));
    visit(&mut node, 3, to(3, "10.7.0.1:443"), None);
    visit(&mut node, 4, to(4, "203.0.113.1:443"), None);
    let gaps = visit(&mut node, 5, to(5, "198.51.100.1:443"), Some(masqueraded));
    visit(&mut node, 6, to(6, "203.0.113.1:443"), None);

    let records = node.records();
    let doubted: Vec<_> = records.iter().map(|record| record.outside_unknown).collect();
    assert_eq!(doubted, [true, false, false, false, false, true]);
    assert_eq!(records[4].outside, Some(masqueraded.src));
    assert_eq!(Vec::from_iter(gaps.iter().map(|gap| gap.from)), [records[2].start]);
}
