//! The rule that counts each byte and each connection once across nodes.
//!
//! An agent has counted once within its node, and takes every other node for unwatched. This takes away
//! what another node within reach counts too.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;

use crate::{Counts, Direction, Endpoint, Identity, Kind, Outcome, Party, Record, Sum};

/// The nodes whose records go into one total.
#[derive(Clone, Debug, Default)]
pub struct Reach {
    nodes: HashSet<Arc<str>>,
    has_all: bool,
}

impl Reach {
    /// For a node's part of a sum that others will make over the whole cluster.
    pub fn every_node() -> Self {
        Self { has_all: true, ..Self::default() }
    }

    /// What `record` adds to a total of the records that are `included`, and the record in whose group
    /// that belongs.
    pub fn share<'a>(
        &self,
        record: &'a Record,
        included: impl Fn(&Record) -> bool,
    ) -> (Cow<'a, Record>, Sum) {
        if record.direction == Direction::Forward {
            self.share_of_hop(record, included)
        } else {
            (Cow::Borrowed(record), self.share_of_end(record, included))
        }
    }

    /// A filter or a caller's rights can include one end and not the other, which knows neither the name
    /// that was asked for nor the addresses before NAT. Then this end counts both directions.
    fn share_of_end(&self, record: &Record, included: impl Fn(&Record) -> bool) -> Sum {
        let (far_end, peer_node) = (as_the_far_end_has_it(record), record.peer.node.as_deref());
        if !included(&far_end) {
            return own_share(&Record {
                peer: Party { watched: false, ..record.peer.clone() },
                ..record.clone()
            });
        }
        if record.reached_an_unknown_pod() {
            return self.share_at_service(&record.node, record.outcome, own_share(record));
        }
        // A server that sees only a masquerading node takes itself for the one end that is included.
        let is_masqueraded = record.direction == Direction::Out && record.outside.is_some();
        if is_masqueraded
            && self.watches(peer_node, &record.node)
            && record.peer.identity.kind != Kind::Service
            && !included(&as_the_far_end_has_it(&far_end))
        {
            return Sum::default();
        }
        self.share_of_ends(&record.node, record.direction, peer_node, own_share(record))
    }

    fn share_of_hop<'a>(
        &self,
        hop: &'a Record,
        included: impl Fn(&Record) -> bool,
    ) -> (Cow<'a, Record>, Sum) {
        let target = as_the_far_end_has_it(hop);
        let from_watched = self.watches(hop.owner.node.as_deref(), &hop.node);
        let to_watched = included(&target) && self.watches(hop.peer.node.as_deref(), &hop.node);
        // An end that sees the hop in the place of the other end leaves what it receives to the hop.
        let target_takes_over = to_watched && hop.outside.is_none();
        let initiator_takes_over = from_watched && hop.backend.is_none();
        let onward = !from_watched && !target_takes_over;
        let share = part(own_share(hop), onward, !to_watched && !initiator_takes_over, onward);
        if !to_watched {
            return (Cow::Borrowed(hop), share);
        }
        // The hop only stands in for the target, which could not see who sent this.
        let Sum { tx_bytes: rx_bytes, tx_packets: rx_packets, connections, .. } = share;
        let received = Sum::new(Counts { rx_bytes, rx_packets, ..Counts::default() }, connections);
        let owner = Party { node: None, ..target.owner.clone() };
        let peer = match hop.owner.node {
            Some(_) => hop.owner.clone(),
            None => Party::new(Identity::of_kind(Kind::External).into()),
        };
        (Cow::Owned(Record { owner, peer, remote: hop.local, ..target }), received)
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

    /// The same for what the clients on `node` had with Services that are served by pods, and no known backend.
    ///
    /// A pod that answered counts what it sent. It may be on any other node, so any other within reach will do.
    pub fn share_at_service(&self, node: &str, outcome: Outcome, own: Sum) -> Sum {
        part(own, true, outcome != Outcome::Established || !self.watches_any_but(node), true)
    }

    pub fn watches_any_but(&self, node: &str) -> bool {
        self.has_all || self.nodes.iter().any(|other| **other != *node)
    }

    /// Whether `other` is a node within reach, and not `node` itself.
    pub fn watches(&self, other: Option<&str>, node: &str) -> bool {
        other.is_some_and(|other| other != node && (self.has_all || self.nodes.contains(other)))
    }
}

impl FromIterator<Arc<str>> for Reach {
    fn from_iter<I: IntoIterator<Item = Arc<str>>>(nodes: I) -> Self {
        Self { nodes: nodes.into_iter().collect(), has_all: false }
    }
}

impl Record {
    /// Whether a pod behind a Service answered this client, and the translation was not seen.
    pub fn reached_an_unknown_pod(&self) -> bool {
        let Party { identity, node, watched, .. } = &self.peer;
        (self.direction, self.outcome) == (Direction::Out, Outcome::Established)
            && identity.kind == Kind::Service
            && identity.served_by_pods
            && node.is_none()
            && !watched
    }
}

fn own_share(record: &Record) -> Sum {
    Sum::new(record.counted_once(), record.counts_as_connection().into())
}

/// The record of the other end, as far as this one can tell.
fn as_the_far_end_has_it(record: &Record) -> Record {
    let is_server = record.direction == Direction::In;
    // On one node both ends have the same conntrack entry. A client is taken to know what its server does.
    let knows_nat = is_server || record.peer.watched;
    let ours = if record.outside.is_some() && !knows_nat {
        Party::new(Identity::named(Kind::Node, &record.node).into())
    } else {
        record.owner.clone()
    };
    // Another node knows a pod, but not what runs in it.
    let from_afar = |party: Party| {
        if record.peer.watched {
            return party;
        }
        let identity = match party.identity.container {
            Some(_) => Arc::new(Identity { container: None, ..(*party.identity).clone() }),
            None => party.identity,
        };
        Party { identity, pid: None, process: None, ..party }
    };
    let (owner, local) = if record.reached_an_unknown_pod() {
        pod_behind_the_service(record)
    } else {
        (record.peer.clone(), record.true_remote())
    };
    Record {
        node: record.peer.node.clone().unwrap_or_else(|| record.node.clone()),
        direction: match record.direction {
            Direction::Out | Direction::Forward => Direction::In,
            Direction::In => Direction::Out,
            Direction::Unknown => Direction::Unknown,
        },
        owner,
        peer: from_afar(Party { node: Some(record.node.clone()), ..ours }),
        local,
        remote: record.seen_as(),
        outside: Some(record.remote).filter(|_| knows_nat),
        backend: Some(record.local).filter(|_| knows_nat),
        origin: None,
        dns: None,
        ..record.clone()
    }
}

/// It is in the Service's namespace, and most likely named after it. It never saw the address that was
/// dialled, and its own is of the same network as its client's.
fn pod_behind_the_service(client: &Record) -> (Party, Endpoint) {
    let service = &*client.peer.identity;
    let pod = Identity { kind: Kind::Pod, workload: service.name.clone(), ..service.clone() };
    (Party { identity: pod.into(), ..client.peer.clone() }, Endpoint::new(client.seen_as().ip, None))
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
        records
            .iter()
            .filter(|it| reach.contains(&&*it.node))
            .for_each(|record| sum += nodes.share(record, |_| true).1);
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

    /// The two records of a call from `shop/cart` on a to `shop/web` on b, through a Service.
    fn call(is_masqueraded: bool) -> [Record; 2] {
        let (dialled, backend) = ("10.96.0.80:80".parse().unwrap(), "10.244.2.2:8080".parse().unwrap());
        let pod = |name, container: Option<&str>| {
            let (namespace, container) = (Some("shop".into()), container.map(String::from));
            Arc::new(Identity { namespace, container, ..Identity::named(Kind::Pod, name) })
        };
        let mut client = seen_at("a", Direction::Out, Some("b"));
        (client.remote, client.backend, client.dns) = (dialled, Some(backend), Some("web.shop.svc".into()));
        (client.owner.identity, client.peer.identity) = (pod("cart", Some("worker")), pod("web", None));
        client.outside = example().outside.filter(|_| is_masqueraded);
        let mut server = seen_at("b", Direction::In, Some("a"));
        (server.local, server.remote) = (backend, client.seen_as());
        server.owner = Party::new(pod("web", Some("nginx")));
        server.peer.identity =
            if is_masqueraded { Identity::named(Kind::Node, "a").into() } else { pod("cart", None) };
        [client, server]
    }

    #[test]
    fn whichever_ends_a_filter_and_a_users_rights_include_count_both_directions_once() {
        let reach: Reach = ["a", "b"].into_iter().map(Arc::from).collect();
        let conditions = "fqdn=web.* ip=10.96.0.80 ip=10.244.1.2 ip=10.244.2.2 port=80 port=8080 pod=cart pod=web \
                          namespace=shop from-namespace=shop to-namespace=shop process=node container=worker \
                          container=nginx direction=in direction=out node=a node=b kind=pod proto=tcp";
        for (condition, case) in
            conditions.split_whitespace().flat_map(|it| (0..4).map(move |case| (it, case)))
        {
            let [is_masqueraded, owns_shop_alone] = [1, 2].map(|bit| case & bit != 0);
            let (filter, mut sum) = (crate::Filter::from(vec![condition.parse().unwrap()]), Sum::default());
            let included = |record: &Record| {
                filter.matches(record) && (!owns_shop_alone || record.owner.identity.namespace.is_some())
            };
            for record in call(is_masqueraded).iter().filter(|record| included(record)) {
                sum += reach.share(record, included).1;
            }
            assert_eq!((sum.bytes, sum.connections), (5100, 1), "{condition}, case {case}");
        }
    }

    /// The same call, translated unseen, to a Service in `namespace`.
    fn call_through_tc(namespace: &str) -> [Record; 2] {
        let [mut client, mut server] = call(false);
        let behind = |who: Identity| Identity {
            namespace: Some(namespace.into()),
            service: Some("web".into()),
            service_namespace: Some(namespace.into()),
            ..who
        };
        let service = Identity { served_by_pods: true, ..Identity::named(Kind::Service, "web") };
        (client.backend, client.peer) = (None, Party::new(behind(service).into()));
        server.owner.identity = behind((*server.owner.identity).clone()).into();
        [client, server]
    }

    #[test]
    fn replies_through_a_service_with_no_known_backend_count_once() {
        let ends = call_through_tc("shop");
        for reach in [&["a"][..], &["b"], &["a", "b"], &["a", "b", "c"]] {
            assert_eq!(total(&ends, reach), (5100, 1), "{reach:?}");
        }
        let parts = ends.each_ref().map(|end| Reach::every_node().share(end, |_| true).1.bytes);
        assert_eq!(parts, [100, 5000]);
    }

    #[test]
    fn a_client_counts_the_replies_of_a_service_that_no_pod_is_known_to_have_sent() {
        let [client, _] = call_through_tc("shop");
        let outside = Party::new(Identity::named(Kind::Service, "web").into());
        for record in [
            Record { peer: outside, ..client.clone() },
            Record { outcome: Outcome::Refused, ..client.clone() },
            Record { outcome: Outcome::NoReply, ..client },
        ] {
            assert_eq!(total(std::slice::from_ref(&record), &["a", "b"]), (5100, 1), "{record:?}");
        }
    }

    #[test]
    fn a_client_counts_the_replies_of_a_service_whose_pods_are_not_included() {
        let reach: Reach = ["a", "b"].into_iter().map(Arc::from).collect();
        let conditions = "fqdn=web.* ip=10.96.0.80 ip=10.244.1.2 port=80 pod=cart service=web namespace=shop \
                          process=node container=worker direction=out node=a kind=pod kind=service proto=tcp \
                          not-pod=web not-port=53 not-ip=::/0";
        for (condition, case) in
            conditions.split_whitespace().flat_map(|it| (0..4).map(move |case| (it, case)))
        {
            let [is_in_bank, owns_shop_alone] = [1, 2].map(|bit| case & bit != 0);
            let (filter, mut sum) = (crate::Filter::from(vec![condition.parse().unwrap()]), Sum::default());
            let included = |record: &Record| {
                let is_owned = record.owner.identity.namespace.as_deref() == Some("shop");
                filter.matches(record) && (is_owned || !owns_shop_alone)
            };
            let ends = call_through_tc(if is_in_bank { "bank" } else { "shop" });
            ends.iter().filter(|end| included(end)).for_each(|end| sum += reach.share(end, included).1);
            assert_eq!((sum.bytes, sum.connections), (5100, 1), "{condition}, case {case}");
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
