use super::*;
use crate::record::tests::example;
use crate::{Filter, Query, Totals};

fn sum_of(record: &Record, reach: &Reach, included: impl Fn(&Record) -> bool) -> Sum {
    share(record, reach, included).0.of(record.counts.unwrap(), 1)
}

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
        .for_each(|record| sum += sum_of(record, &nodes, |_| true));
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
    for (condition, case) in conditions.split_whitespace().flat_map(|it| (0..4).map(move |case| (it, case))) {
        let [is_masqueraded, owns_shop_alone] = [1, 2].map(|bit| case & bit != 0);
        let (filter, mut sum) = (Filter::from(vec![condition.parse().unwrap()]), Sum::default());
        let included = |record: &Record| {
            filter.matches(record) && (!owns_shop_alone || record.owner.identity.namespace.is_some())
        };
        for record in call(is_masqueraded).iter().filter(|record| included(record)) {
            sum += sum_of(record, &reach, included);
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
    let parts = ends.each_ref().map(|end| sum_of(end, &Reach::every_node(), |_| true).bytes);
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
    for (condition, case) in conditions.split_whitespace().flat_map(|it| (0..4).map(move |case| (it, case))) {
        let [is_in_bank, owns_shop_alone] = [1, 2].map(|bit| case & bit != 0);
        let (filter, mut sum) = (Filter::from(vec![condition.parse().unwrap()]), Sum::default());
        let included = |record: &Record| {
            let is_owned = record.owner.identity.namespace.as_deref() == Some("shop");
            filter.matches(record) && (is_owned || !owns_shop_alone)
        };
        let ends = call_through_tc(if is_in_bank { "bank" } else { "shop" });
        ends.iter().filter(|end| included(end)).for_each(|end| sum += sum_of(end, &reach, included));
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
        (hop.outside, hop.backend) = (hides_client.then_some(hop.local), hides_server.then_some(hop.remote));
        let server = seen_at("b", Direction::In, if hides_client { Some("hop") } else { client_node });
        let client = seen_at("a", Direction::Out, Some(if hides_server { "hop" } else { "b" }));
        let records: Vec<_> = [hop, server].into_iter().chain(client_node.map(|_| client)).collect();
        for reach in [&["hop"][..], &["hop", "a"], &["hop", "b"], &["hop", "a", "b"], &["b"]] {
            assert_eq!(total(&records, reach), (5100, 1), "case {case}, {reach:?}");
        }
    }
}

#[test]
fn a_group_that_has_both_ends_shows_a_download_as_received_by_whoever_was_asked_about() {
    let mut on_one_node = call(false);
    for end in &mut on_one_node {
        (end.node, end.peer.node, end.peer.watched) = ("a".into(), None, true);
    }
    for (conditions, by, expected) in [
        ("", "proto", (100, 5000)),
        ("from-pod=cart to-pod=web", "port,time:1h", (100, 5000)),
        ("namespace=shop", "proto", (100, 5000)),
        ("pod=cart", "proto", (100, 5000)),
        ("pod=web", "proto", (5000, 100)),
        // The namespace did send it all.
        ("", "namespace", (5100, 0)),
    ] {
        for ends in [call(false), on_one_node.clone()] {
            let conditions = Vec::from_iter(conditions.split_whitespace().map(|it| it.parse().unwrap()));
            let (filter, group_by) = (conditions.into(), by.parse().ok());
            let query = Query { filter, group_by, reach: Reach::every_node(), ..Query::default() };
            let sums = Vec::from_iter(
                Totals::of(&query, &ends).finish().map(|it| (it.sum.tx_bytes, it.sum.rx_bytes)),
            );
            assert_eq!(sums, [expected], "{:?} by {by}", query.filter);
        }
    }
}

#[test]
fn a_servers_node_alone_shows_a_download_through_a_service_as_received() {
    let [_, server] = call(false);
    for (conditions, by, expected) in [
        ("from-pod=cart to-pod=web", "port", (100, 5000)),
        ("", "service", (100, 5000)),
        ("to-port=8080", "time:1h", (5000, 100)),
    ] {
        let conditions = Vec::from_iter(conditions.split_whitespace().map(|it| it.parse().unwrap()));
        let query = Query { filter: conditions.into(), group_by: by.parse().ok(), ..Query::default() };
        let sum = Totals::of(&query, [&server]).finish().next().unwrap().sum;
        assert_eq!((sum.tx_bytes, sum.rx_bytes), expected, "by {by}");
    }
}

#[test]
fn two_ends_on_one_node_count_once_and_tunnels_and_legs_inside_a_pod_nowhere() {
    let mut client = example();
    client.peer.watched = true;
    let server =
        Record { direction: Direction::In, counts: client.counts.map(Counts::reversed), ..client.clone() };
    let (inside, tunnel) =
        (Record { peer: example().owner, ..example() }, Record { tunnel: true, ..example() });
    let totals =
        [example(), client, server, inside, tunnel].map(|record| total(&[record], &[&example().node]));
    assert_eq!(totals, [(5100, 1), (100, 1), (5000, 0), (0, 0), (0, 0)]);
}
