use std::sync::Arc;

use serde_json::json;

use super::*;
use crate::record::tests::example;
use crate::{Identity, Kind};

/// shop/cart-1 dials a Service on port 80, and reaches bank/web-1 on 8080.
fn client() -> Record {
    let party = |json| serde_json::from_value(json).unwrap();
    Record {
        owner: party(json!({"kind": "pod", "namespace": "shop", "name": "cart-1", "container": "main",
            "labels": {"app": "cart"}, "pid": 7, "process": "kube-controller"})),
        peer: party(json!({"kind": "pod", "namespace": "bank", "name": "web-1", "labels": {"app": "web"}})),
        remote: "10.96.0.80:80".parse().unwrap(),
        backend: "10.244.2.2:8080".parse().ok(),
        ..example()
    }
}

fn filter(conditions: &str) -> Filter {
    conditions.split_whitespace().map(|each| each.parse().unwrap()).collect::<Vec<_>>().into()
}

#[track_caller]
fn check(record: &Record, matching: &[&str], others: &[&str]) {
    for conditions in matching.iter().chain(others) {
        assert_eq!(filter(conditions).matches(record), matching.contains(conditions), "{conditions}");
    }
}

#[test]
fn plain_forms_match_either_end() {
    check(
        &client(),
        &["", "namespace=shop", "namespace=bank", "pod=web", "pod=shop/car", "pod=bank/", "label=app=web"],
        &["namespace=sho", "pod=art", "pod=bank/cart", "label=app=db", "label=app=web,app=cart"],
    );
}

#[test]
fn from_is_the_end_that_began_in_both_records() {
    let Record { owner, peer, .. } = client();
    let server = Record {
        direction: Direction::In,
        owner: peer,
        peer: owner,
        local: client().true_remote(),
        remote: client().seen_as(),
        outside: None,
        backend: None,
        origin: Some(client().local),
        ..client()
    };
    for record in [client(), server] {
        check(
            &record,
            &["from-pod=cart to-pod=web", "to-port=8080", "from-ip=10.244.1.2", "from-ip=192.0.2.11"],
            &["from-pod=web", "to-namespace=shop", "from-port=8080", "to-ip=192.0.2.11", "to-label=app=cart"],
        );
    }
    let unknown = Record { direction: Direction::Unknown, ..client() };
    check(&unknown, &["pod=cart"], &["from-pod=cart", "to-pod=cart"]);
}

#[test]
fn addresses_match_before_and_after_nat() {
    check(
        &client(),
        &[
            "ip=10.96.0.80",
            "ip=10.244.2.9/24",
            "ip=::ffff:192.0.2.11",
            "ip=::ffff:10.0.0.0/104",
            "port=37250",
        ],
        &["ip=10.244.3.0/24", "ip=::/0", "port=81"],
    );
}

#[test]
fn repeats_are_alternatives_and_flags_all_hold() {
    check(
        &client(),
        &["port=1 proto=tcp port=80", "namespace=shop port=8080", "namespace=shop pod=cart container=main"],
        &["port=80 proto=udp", "namespace=shop pod=web", "pod=cart label=app=web"],
    );
}

#[test]
fn each_negation_excludes_on_its_own() {
    check(
        &client(),
        &["not-port=53", "not-from-namespace=bank", "pod=cart not-outcome=refused"],
        &["not-namespace=bank", "not-port=53 not-port=80", "not-port=53 not-proto=tcp"],
    );
}

#[test]
fn owners_match_by_the_names_that_people_use() {
    check(
        &client(),
        &["process=kube-controller-manager", "pid=7", "kind=pod", "node=n1", "direction=out"],
        &["process=kube", "pid=8", "kind=unit", "node=n2", "unit=cart-1", "container=cart-1"],
    );
    let owned = |identity| Record { owner: Party::new(Arc::new(identity)), ..example() };
    let unit = owned(Identity::named(Kind::Unit, "ssh.service"));
    check(&unit, &["unit=ssh", "unit=ssh.service"], &["unit=ss", "pod=ssh", "label=app!=web"]);
    let docker = Identity { uid: Some("0123456789abcdef".into()), ..Identity::named(Kind::Container, "db") };
    check(&owned(docker), &["container=db", "container=0123456789ab"], &["container=0"]);
}

#[test]
fn a_filter_survives_json() {
    let filter = filter("not-to-port=53 label=app=web pod=a pod=b");
    let json = serde_json::to_value(&filter).unwrap();
    assert_eq!(json, json!(["label=app=web", "pod=a", "pod=b", "not-to-port=53"]));
    assert_eq!(serde_json::from_value::<Filter>(json).unwrap(), filter);
}

#[test]
fn malformed_conditions_are_refused() {
    for text in
        ["pod=", "pod=/", "pod=web*", "ip=10.0.0.1:80", "ip=10.0.0.0/33", "port=-1", "to-pid=1", "x=1"]
    {
        assert!(text.parse::<Condition>().is_err(), "{text}");
    }
}

#[test]
fn workloads_services_and_names_match_as_people_write_them() {
    let mut record = crate::record::tests::example();
    let (workload, workload_kind) = (Some("cart".into()), Some("Deployment".into()));
    record.owner.identity = Identity { workload, workload_kind, ..(*record.owner.identity).clone() }.into();
    let (service, service_namespace) = (Some("web".into()), Some("shop".into()));
    record.peer.identity = Identity { service, service_namespace, ..Identity::of_kind(Kind::Pod) }.into();
    record.dns = Some("web.shop.svc.cluster.local".into());
    let matches = |text: &str| Filter::from(vec![text.parse::<Condition>().unwrap()]).matches(&record);

    let fitting = [
        "workload=cart",
        "from-workload=shop/cart",
        "workload=deployment/cart",
        "service=web",
        "to-service=shop/web",
    ];
    assert!(
        fitting
            .into_iter()
            .chain(["fqdn=WEB.shop.svc.cluster.local.", "to-fqdn=*.local", "fqdn=web.*.svc.*"])
            .all(matches)
    );
    let others = [
        "workload=car",
        "to-workload=cart",
        "workload=ops/cart",
        "service=ops/web",
        "fqdn=web",
        "fqdn=*.svc",
        "fqdn=*ops*",
    ];
    assert!(!others.into_iter().any(matches));
}

#[test]
fn a_range_of_ports_has_both_its_ends() {
    check(
        &client(),
        &["port=80-81", "to-port=8000-8080", "port=70:80"],
        &["port=81-8079", "from-port=0-1023"],
    );
    for text in ["port=90-80", "port=80-", "port=1-65536", "port=1-2-3"] {
        assert!(text.parse::<Condition>().is_err(), "{text}");
    }
}

#[test]
fn a_long_list_matches_what_its_values_match_alone() {
    let mut record = Record { dns: Some("web.bank.svc".into()), ..client() };
    let more = json!({"kind": "container", "name": "db", "uid": "0123456789abcdef", "workload": "web", "service": "api"});
    let others = [more, json!({"kind": "unit", "name": "ssh.service", "node": "n2"})];
    let values = "namespace=bank pod=shop/ca pod=bank/ pod=shop/web workload=web workload=a/web service=api \
                  fqdn=web.bank.svc fqdn=*.svc fqdn=web.* fqdn=x*.svc fqdn=bank.svc process=kube-controller-manager \
                  process=kube container=main container=db container=0123456789ab container=0123 unit=ssh \
                  unit=ssh.service node=n1 node=n2 pid=7 pid=8 label=app=web";
    for peer in [json!(record.peer)].into_iter().chain(others) {
        record.peer = serde_json::from_value(peer).unwrap();
        for value in values.split_whitespace() {
            let key = value.split_once('=').unwrap().0;
            let list = (100..150).fold(value.to_owned(), |list, other| format!("{list} {key}={other}"));
            assert_eq!(filter(&list).matches(&record), filter(value).matches(&record), "{value}");
        }
    }
    check(
        &record,
        &["ip=10.0.0.0/8 ip=10.1.0.0/16 ip=10.2.0.1", "port=1-9000 port=2 port=3-4"],
        &["ip=::/0 ip=9.0.0.0/8"],
    );
}

#[test]
fn a_list_past_the_limits_is_refused() {
    let list =
        |count, value: fn(usize) -> String| filter(&Vec::from_iter((0..count).map(value)).join(" ")).check();
    assert_eq!(list(50_000, |it| format!("pid={it}")), Ok(()));
    assert_eq!(list(50_001, |it| format!("pid={it}")), Err(QueryError::TooManyValues));
    assert_eq!(list(1001, |it| format!("fqdn=*.{it}")), Ok(()));
    assert!(list(1001, |it| format!("fqdn={it}.*")).is_err());
}
