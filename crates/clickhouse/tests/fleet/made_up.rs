//! Connections of every sort, from few enough values that questions about them collide.

use std::net::IpAddr;
use std::time::Duration;

use fastrand::Rng;
use podwire_model::{
    Change, Counts, Direction, DnsError, EndedBy, Endpoint, FlowId, Micros, Outcome, Party, Proto, Record,
    Signs, Timestamp,
};
use serde_json::json;

pub(crate) const NODES: [&str; 3] = ["n1", "n2", "n3"];
/// What would act in SQL, in a URL or in a `LIKE`.
pub(crate) const ODD: &str = "it's\\ a\t\"%_&{p0:String}é\0'); DROP TABLE flows; --";

pub(crate) fn address_of(node: &str) -> IpAddr {
    format!("192.0.2.1{}", &node[1..]).parse().unwrap()
}

fn pick<T: Clone>(random: &mut Rng, values: &[T]) -> T {
    values[random.usize(..values.len())].clone()
}

fn party(random: &mut Rng) -> Party {
    let pod = |namespace, name: &str, container: Option<&str>, rank| {
        json!({
            "kind": "pod", "namespace": namespace, "name": format!("{name}-7d9f"), "uid": name, "container": container,
            "workload": name, "workload_kind": "Deployment", "service": name, "service_namespace": namespace,
            "image": container.map(|it| format!("images/{it}:1")), "zone": name.len().to_string(), "region": "eu", "labels": {"app": name, "rank": rank},
            "namespace_labels": {"team": "a"}, "ports": [{"name": "http", "port": 80, "proto": "tcp"}],
        })
    };
    let identities = [
        pod("shop", "cart", Some("main"), "7"),
        pod("shop", "cart", None, "7"),
        pod("shop", "web", Some("nginx"), ""),
        pod("bank", "cart", None, "x"),
        pod(ODD, "odd", None, "-3"),
        json!({"kind": "container", "name": "redis", "uid": "0123456789abcdef", "runtime": "docker"}),
        json!({"kind": "unit", "name": "sshd.service"}),
        json!({"kind": "process"}),
        json!({"kind": "service", "namespace": "shop", "name": "web", "service": "web", "service_namespace": "shop"}),
        json!({"kind": "node", "name": "n2"}),
        json!({"kind": "external"}),
        json!({"kind": "unknown"}),
    ];
    Party {
        pid: pick(random, &[None, Some(1), Some(4121)]),
        process: pick(random, &[None, Some("curl"), Some("a-long-name-cut"), Some(ODD)]).map(Into::into),
        node: pick(random, &[None, None, Some("n1"), Some("n2"), Some("n3"), Some("unwatched")])
            .map(Into::into),
        program: podwire_model::Program::new(
            pick(random, &[None, Some(0), Some(1000)]),
            pick(random, &[None, Some("/bin/curl"), Some(ODD)]).map(Into::into),
        ),
        ..Party::new(serde_json::from_value(pick(random, &identities)).unwrap())
    }
}

fn time(random: &mut Rng) -> Option<Micros> {
    random.bool().then(|| Micros::of(Duration::from_micros(random.u64(50..100) << random.u32(..12))))
}

pub(crate) fn record(random: &mut Rng, node: &str, id: u64, start: Timestamp) -> Record {
    let proto = pick(random, &[Proto::TCP, Proto::TCP, Proto::UDP, Proto::ICMP]);
    let ips = match random.u8(..4) {
        0 => ["fd00:244::2", "fd00:244::3", "2001:db8::1"],
        _ => ["10.244.1.2", "10.96.0.80", "198.51.100.7"],
    };
    let [local, remote, outside, backend, origin] = [(); 5].map(|()| {
        let port = pick(random, &[80, 443, 8080, 40_000, 40_001, 40_002, 40_003]);
        Endpoint::new(pick(random, &ips).parse().unwrap(), proto.has_ports().then_some(port))
    });
    let record = Record {
        id: FlowId(id),
        start,
        cluster: random.bool().then(|| "prod".into()),
        node: node.into(),
        proto,
        direction: pick(random, Direction::ALL),
        outcome: pick(random, Outcome::ALL),
        owner: party(random),
        local,
        remote,
        outside: random.bool().then_some(Endpoint { ip: address_of(node), ..outside }),
        backend: (random.u8(..3) == 0).then_some(backend),
        origin: (random.u8(..6) == 0).then_some(origin),
        peer: Party { watched: random.u8(..4) == 0, ..party(random) },
        dns: pick(random, &[None, Some("web.shop.svc"), Some("a_b.example.com"), Some("axb.example.com")])
            .map(Into::into),
        counts: (random.u8(..20) > 0).then(Counts::default),
        unresolved: random.u8(..30) == 0,
        peer_unresolved: random.u8(..30) == 0,
        outside_unknown: id.is_multiple_of(11),
        backend_unknown: id.is_multiple_of(13),
        tunnel: random.u8(..20) == 0,
        summary: false,
        sni: pick(random, &[None, Some("tls.example.com")]).map(Into::into),
        dns_query: id.is_multiple_of(5).then(|| ODD.into()),
        dns_error: id.is_multiple_of(5).then(|| pick(random, DnsError::ALL)),
        signs: Signs { connect_us: time(random), response_us: time(random), ..Signs::default() },
        ..Record::blank()
    };
    if id.is_multiple_of(7) { at_a_service(record) } else { record }
}

/// Mostly a client's that a pod answered, through a translation that nobody saw.
pub(crate) fn at_a_service(mut record: Record) -> Record {
    let service = json!({
        "kind": "service", "namespace": "shop", "name": "web", "service": "web", "service_namespace": "shop",
        "served_by_pods": true,
    });
    record.peer = serde_json::from_value(service).unwrap();
    if !record.id.0.is_multiple_of(3) {
        (record.direction, record.outcome) = (Direction::Out, Outcome::Established);
    }
    record
}

/// A connection's changes. Most are brief; some go silent for hours, get their names late, or are open at `until`.
pub(crate) fn life(random: &mut Rng, mut record: Record, until: Timestamp) -> Vec<Change> {
    let (mut changes, mut last_seen, steps) = (Vec::new(), record.start, pick(random, &[1, 1, 1, 2, 5]));
    for step in 1..=steps {
        let pause = pick(random, &[0, 300, 300, 20_000, 70_000, 70_000, 5_000_000]);
        last_seen = last_seen + Duration::from_millis(if step == 1 { pause % 1000 } else { pause });
        if last_seen >= until {
            break;
        }
        if step == 2 && random.u8(..4) == 0 {
            record.peer = party(random);
        }
        let [tx_bytes, rx_bytes, tx_packets, rx_packets] = [(); 4].map(|()| random.u64(..100_000));
        let counts = record.counts.map(|_| Counts {
            tx_bytes,
            rx_bytes,
            tx_packets,
            rx_packets,
            retransmits: random.u64(..3),
        });
        let end = (step == steps && random.u8(..30) > 0).then_some(last_seen);
        let ended_by = end.filter(|_| random.bool()).map(|_| pick(random, EndedBy::ALL));
        record.signs = Signs {
            rtt_us: time(random).or(record.signs.rtt_us),
            ended_by,
            failed: ended_by.is_some() && random.bool(),
            ..record.signs
        };
        changes.push(Change { record: Record { counts, end, ..record.clone() }, last_seen, anchor: None });
    }
    changes
}
