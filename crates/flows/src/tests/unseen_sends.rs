//! The node's own sockets, whose packets IPVS sends on past the probe.

use podwire_model::{Direction, Outcome};

use super::*;

const SENT: Counts = Counts { tx_bytes: 300, tx_packets: 3, rx_bytes: 1000, rx_packets: 1, retransmits: 0 };

#[test]
fn what_the_probe_does_not_see_a_socket_send_comes_from_conntrack_and_nothing_counts_twice() {
    let dialled = tuple(Proto::UDP, "10.96.0.10:4000", "10.96.0.10:53");
    let entry = entry(dialled, tuple(Proto::UDP, "10.244.2.2:53", "192.0.2.11:4000"));
    let progress = Progress { answered: true, ..Progress::default() };
    for (seen_later, expected) in [(0, 300), (1, 100)] {
        let mut node = Node::new();
        let answer = |node: &Node, tx_packets| Row {
            counts: Counts {
                tx_bytes: 100 * tx_packets,
                tx_packets,
                rx_bytes: 1000,
                rx_packets: 1,
                retransmits: 0,
            },
            sent_first: false,
            ..row(RowKind::Datagram { port: Some(4000) }, 1, dialled, node.soon(1), node.soon(2))
        };
        node.round(vec![Event::New(entry.clone())], vec![answer(&node, 0)], Vec::new());
        for _ in 0..2 {
            for key in node.tracker.due_for_polling(node.now, false) {
                node.tracker.on_polled(
                    &key,
                    Some(Translation { counts: Some(SENT), progress, ..entry.clone() }),
                    node.now,
                );
            }
            node.rows(Some(answer(&node, seen_later)).filter(|_| node.intervals.len() == 1));
            node.wait(ms(3000));
        }
        let reported = |record: &&Record| (record.direction, record.outcome, record.counts.unwrap().tx_bytes);
        let reported: Vec<_> = node.records().iter().map(reported).collect();
        assert_eq!(reported, [(Direction::Out, Outcome::Established, expected)]);
        assert_eq!(node.records()[0].backend, Some(entry.reply.src));
    }
}
