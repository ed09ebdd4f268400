//! The rule that counts each byte and each connection once across nodes.
//!
//! An agent has counted once within its node, and takes every other node for unwatched. This takes away
//! what another node within reach counts too.

use std::collections::HashSet;
use std::sync::Arc;

use crate::{Counts, Direction, Record, Sum};

/// The nodes whose records go into one total.
#[derive(Clone, Debug, Default)]
pub struct Reach(HashSet<Arc<str>>);

impl Reach {
    /// What `record` adds to the total.
    pub fn share(&self, record: &Record) -> Sum {
        let own = Sum::new(record.counted_once(), record.counts_as_connection().into());
        if record.direction != Direction::Forward {
            return self.share_of_ends(&record.node, record.direction, record.peer.node.as_deref(), own);
        }
        let from_watched = self.watches(record.owner.node.as_deref(), &record.node);
        let to_watched = self.watches(record.peer.node.as_deref(), &record.node);
        // An end that sees the hop in the place of the other end leaves what it receives to the hop.
        let target_takes_over = to_watched && record.outside.is_none();
        let initiator_takes_over = from_watched && record.backend.is_none();
        let onward = !from_watched && !target_takes_over;
        part(own, onward, !to_watched && !initiator_takes_over, onward)
    }

    /// The same for what `node` has added up of records that are not forwarded, and agree in these fields.
    pub fn share_of_ends(&self, node: &str, direction: Direction, peer_node: Option<&str>, own: Sum) -> Sum {
        if !self.watches(peer_node, node) {
            return own;
        }
        let speaks_for_both = match direction {
            Direction::Out | Direction::Forward => true,
            Direction::In => false,
            Direction::Unknown => Some(node) > peer_node,
        };
        part(own, true, false, speaks_for_both)
    }

    /// Whether `other` is a node within reach, and not `node` itself.
    pub fn watches(&self, other: Option<&str>, node: &str) -> bool {
        other.is_some_and(|other| other != node && self.0.contains(other))
    }
}

impl FromIterator<Arc<str>> for Reach {
    fn from_iter<I: IntoIterator<Item = Arc<str>>>(nodes: I) -> Self {
        Self(nodes.into_iter().collect())
    }
}

fn part(whole: Sum, sent: bool, received: bool, connections: bool) -> Sum {
    let keep = |wanted, count| if wanted { count } else { 0 };
    let counts = Counts {
        tx_bytes: keep(sent, whole.tx_bytes),
        tx_packets: keep(sent, whole.tx_packets),
        rx_bytes: keep(received, whole.rx_bytes),
        rx_packets: keep(received, whole.rx_packets),
    };
    Sum::new(counts, keep(connections, whole.connections))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::tests::example;

    fn seen_at(node: &str, direction: Direction, peer_node: Option<&str>) -> Record {
        let mut record = Record { node: node.into(), direction, outside: None, ..example() };
        record.peer.node = peer_node.map(Arc::from);
        record.counts = record.counts.map(|it| if direction == Direction::In { it.reversed() } else { it });
        record
    }

    fn total(records: &[Record], reach: &[&str]) -> (u64, u64) {
        let (nodes, mut sum) = (reach.iter().copied().map(Arc::from).collect::<Reach>(), Sum::default());
        records.iter().filter(|it| reach.contains(&&*it.node)).for_each(|record| sum += nodes.share(record));
        (sum.bytes, sum.connections)
    }

    #[test]
    fn a_connection_between_nodes_counts_once_whichever_answer() {
        for (ours, theirs) in [(Direction::Out, Direction::In), (Direction::Unknown, Direction::Unknown)] {
            let mut ends = [seen_at("a", ours, Some("b")), seen_at("b", theirs, Some("a"))];
            ends[1].counts = ends[0].counts.map(Counts::reversed);
            for reach in [&["a"][..], &["b"], &["a", "b"]] {
                assert_eq!(total(&ends, reach), (5100, 1), "{ours} {reach:?}");
            }
        }
    }

    #[test]
    fn a_connection_through_a_hop_counts_once_under_every_kind_of_nat() {
        for case in 0..8 {
            let [hides_client, hides_server, client_is_outside] = [1, 2, 4].map(|bit| case & bit != 0);
            let client_node = (!client_is_outside).then_some("a");
            let mut hop = seen_at("hop", Direction::Forward, Some("b"));
            hop.owner.node = client_node.map(Arc::from);
            (hop.outside, hop.backend) =
                (hides_client.then_some(hop.local), hides_server.then_some(hop.remote));
            let server = seen_at("b", Direction::In, if hides_client { Some("hop") } else { client_node });
            let client = seen_at("a", Direction::Out, Some(if hides_server { "hop" } else { "b" }));
            let records: Vec<_> = [hop, server].into_iter().chain(client_node.map(|_| client)).collect();
            for reach in [&["hop"][..], &["hop", "a"], &["hop", "b"], &["hop", "a", "b"], &["b"]] {
                assert_eq!(total(&records, reach), (5100, 1), "case {case}, {reach:?}");
            }
        }
    }
}
