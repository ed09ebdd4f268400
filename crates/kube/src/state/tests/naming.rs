//! What each kind of address is called in a cluster at rest.

use super::*;

fn owned(object: Value, api_version: &str, kind: &str, name: &str) -> Value {
    let owner =
        json!({"apiVersion": api_version, "kind": kind, "name": name, "uid": name, "controller": true});
    with(object, "metadata", "ownerReferences", json!([{"kind": "ConfigMap", "name": "other"}, owner]))
}

fn named(name: &str) -> Value {
    json!({"metadata": {"namespace": "shop", "name": name, "uid": name}})
}

fn slice(service: &str, port: u16, backends: &[(&str, Option<&str>)]) -> Value {
    let endpoint = |(ip, pod): &(&str, Option<&str>)| json!({"addresses": [ip], "targetRef": pod.map(|uid| json!({"kind": "Pod", "uid": uid}))});
    json!({"metadata": {"namespace": "shop", "uid": service, "labels": {"kubernetes.io/service-name": service}},
        "ports": [{"port": port}], "endpoints": backends.iter().map(endpoint).collect::<Vec<_>>()})
}

fn own(state: &ClusterState, asker: &str, uid: &str, now: i64) -> Option<Arc<podwire_model::Identity>> {
    state.look_up(asker, &Lookups { pods: vec![uid.into()], ..Lookups::default() }, at(now)).pods.remove(0)
}

#[test]
fn every_way_into_a_service_is_named() {
    let mut state = ClusterState::small();
    state.put::<api::Pod>(1, pod("web-1", &["10.244.1.5", "fd00:244:1::5"]));
    state.put::<api::Pod>(1, with(pod("edge-1", &["192.0.2.11"]), "spec", "hostNetwork", json!(true)));
    let mut web = named("web");
    web["spec"] = json!({"clusterIPs": ["10.96.0.80", "fd00:96::80"], "externalIPs": ["198.51.100.1"],
        "ports": [{"port": 80, "nodePort": 30080, "protocol": "TCP"}, {"port": 53, "protocol": "UDP"}]});
    web["status"] = json!({"loadBalancer": {"ingress": [{"hostname": "lb"}, {"ip": "198.51.100.2"}]}});
    state.put::<api::Service>(1, web);
    let backends = [("10.244.1.5", Some("web-1")), ("192.0.2.11", Some("edge-1")), ("10.20.0.9", None)];
    state.put::<api::EndpointSlice>(1, slice("web", 8080, &backends));
    state.put::<api::EndpointSlice>(1, slice("one", 9000, &backends));
    state.put::<api::EndpointSlice>(1, slice("two", 9000, &backends));
    state.put::<api::EndpointSlice>(1, slice("stale", 7000, &[("10.244.1.5", Some("web-0"))]));
    for (end, expected) in [
        ("10.96.0.80:80>10.244.1.5:8080", "pod web-1 via web on n1"),
        ("[fd00:96::80]:80>[fd00:244:1::5]:8080", "pod web-1 via web on n1"),
        ("192.0.2.12:30080>10.244.1.5:8080", "pod web-1 via web on n1"),
        ("198.51.100.1:80>10.244.1.5:8080", "pod web-1 via web on n1"),
        ("198.51.100.2:80>192.0.2.11:8080", "pod edge-1 via web on n1"),
        ("10.96.0.80:80>192.0.2.12:8080", "node n2 via web on n2"),
        ("10.96.0.80:80>10.20.0.9:8080", "range orders-db via web"),
        ("10.96.0.80:80>198.51.100.9:8080", "external via web"),
        ("10.96.0.80:80>10.244.2.99:8080", "unknown via web on n2"),
        ("10.96.0.80:80", "service web via web"),
        ("10.96.0.80:80>127.0.0.1:15001", "service web via web"),
        ("203.0.113.12:30080", "service web via web on n2"),
        ("198.51.100.2:53", "external"),
        ("198.51.100.9:30080", "external"),
        ("10.244.1.5:8080", "pod web-1 via web on n1"),
        ("10.244.1.5:9000", "pod web-1 on n1"),
        ("10.244.1.5:7000", "pod web-1 on n1"),
        ("10.244.1.5:30080", "pod web-1 on n1"),
        ("10.244.1.5", "pod web-1 on n1"),
        ("192.0.2.11:81>10.244.1.5:8080", "pod web-1 on n1"),
        ("192.0.2.11:8080", "pod edge-1 via web on n1"),
        ("192.0.2.11:22", "node n1 on n1"),
        ("192.0.2.11", "node n1 on n1"),
        ("10.244.2.1", "node n2 on n2"),
        ("fd00:244:2::1", "node n2 on n2"),
        ("10.20.3.4:5432", "range orders-db"),
        ("10.96.0.99:80", "unknown"),
        ("127.0.0.1:80", "unknown"),
        ("10.9.9.9:80", "external"),
    ] {
        assert_eq!(state.says(end, 10, 100), expected, "{end}");
    }
}

#[test]
fn a_pod_has_its_topmost_controller() {
    let mut state = ClusterState::small();
    state.put::<api::ReplicaSet>(1, owned(named("web-58c4"), "apps/v1", "Deployment", "web"));
    state.put::<api::ReplicaSet>(1, owned(named("canary-1"), "argoproj.io/v1alpha1", "Rollout", "canary"));
    state.put::<api::ReplicaSet>(1, named("alone"));
    state.put::<api::Job>(1, owned(named("report-29"), "batch/v1", "CronJob", "report"));
    for (api_version, kind, name, expected) in [
        ("apps/v1", "ReplicaSet", "web-58c4", ("Deployment", "web")),
        ("apps/v1", "ReplicaSet", "canary-1", ("Rollout", "canary")),
        ("apps/v1", "ReplicaSet", "alone", ("ReplicaSet", "alone")),
        ("batch/v1", "Job", "report-29", ("CronJob", "report")),
        ("batch.volcano.sh/v1alpha1", "Job", "train", ("Job", "train")),
        ("apps/v1", "StatefulSet", "db", ("StatefulSet", "db")),
    ] {
        state.put::<api::Pod>(2, owned(pod(name, &[]), api_version, kind, name));
        let found = own(&state, "n1", name, 3).unwrap();
        assert_eq!((found.workload_kind.as_deref().unwrap(), found.workload.as_deref().unwrap()), expected);
    }
}

#[test]
fn a_pod_waits_for_its_controller_but_not_for_ever() {
    let mut state = ClusterState::small();
    state.put::<api::Pod>(1, owned(pod("web-1", &["10.244.1.5"]), "apps/v1", "ReplicaSet", "web-58c4"));
    assert_eq!(own(&state, "n1", "web-1", 10), None);
    assert_eq!(state.says("10.244.1.5", 2, 10), "pod web-1 on n1?");
    assert_eq!(own(&state, "n1", "web-1", 40).unwrap().workload, None);
    assert_eq!(state.says("10.244.1.5", 2, 40), "pod web-1 on n1");
}

#[test]
fn a_static_pod_is_known_by_its_nodes_uid_and_has_no_workload() {
    let mut state = ClusterState::small();
    let mirror = owned(pod("etcd-n1", &["10.244.1.5"]), "v1", "Node", "n1");
    state.put::<api::Pod>(
        1,
        with(mirror, "metadata", "annotations", json!({"kubernetes.io/config.mirror": "f00"})),
    );
    let found = own(&state, "n1", "f00", 5).unwrap();
    assert_eq!((found.uid.as_deref(), &found.workload), (Some("f00"), &None));
    assert_eq!(state.ask("10.244.1.5", 5, 9).peer.identity, found);
}

#[test]
fn a_node_is_told_all_of_its_own_pods_and_nothing_of_others() {
    let mut state = ClusterState::small();
    let ports = json!([{"ports": [{"name": "http", "containerPort": 8080}, {"containerPort": 1}]}]);
    let web = with(pod("web-1", &[]), "spec", "containers", ports);
    state.put::<api::Pod>(1, with(web, "metadata", "labels", json!({"app": "web", "canary": ""})));
    assert_eq!(own(&state, "n2", "web-1", 5), None);
    assert_eq!(
        json!(own(&state, "n1", "web-1", 5)),
        json!({"kind": "pod", "namespace": "shop", "name": "web-1", "uid": "web-1", "zone": "a",
            "region": "north", "labels": {"app": "web", "canary": ""}, "namespace_labels": {"team": "red"},
            "ports": [{"name": "http", "port": 8080, "proto": "tcp"}]})
    );
    let found = state.look_up("n2", &Lookups::default(), at(5));
    assert_eq!(found.node.unwrap().zone.as_deref(), Some("b"));
    assert_eq!(found.public_addresses, ["203.0.113.12=192.0.2.12".parse().unwrap()]);
}

#[test]
fn where_the_cni_ignores_pod_cidrs_a_private_miss_waits() {
    let mut state = ClusterState::small();
    assert_eq!(state.says("172.16.0.9", 5, 10), "external");
    state.put::<api::Pod>(1, pod("web-1", &["172.16.0.5"]));
    state.tidy(at(2));
    assert_eq!(state.says("172.16.0.9", 5, 10), "external?");
    assert_eq!(state.says("172.16.0.9", 5, 40), "external");
    assert_eq!(state.says("198.51.100.9", 5, 10), "external");
    assert_eq!(state.says("10.244.1.1", 5, 40), "unknown");
}

#[test]
fn the_view_of_one_node_is_final_only_about_its_own_pods() {
    let mut state = ClusterState { is_whole: false, ..ClusterState::small() };
    state.put::<api::Pod>(1, pod("web-1", &["10.244.1.5"]));
    for (end, expected) in [
        ("10.244.1.5:80", "pod web-1 on n1"),
        ("10.96.0.80:80>10.244.1.5:80", "pod web-1 on n1?"),
        ("10.244.7.5:80", "unknown?"),
        ("198.51.100.9:80", "unknown?"),
    ] {
        assert_eq!(state.says(end, 10, 100), expected, "{end}");
    }
}

#[test]
fn a_service_is_served_by_pods_at_its_cluster_ip_if_it_has_no_other_endpoint() {
    let (pod, outside) = (("10.244.1.5", Some("web-1")), ("10.20.0.9", None));
    for (endpoints, expected) in
        [(&[pod][..], true), (&[], false), (&[outside], false), (&[pod, outside], false)]
    {
        let (mut state, mut web) = (ClusterState::small(), named("web"));
        web["spec"] =
            json!({"clusterIPs": ["10.96.0.80"], "externalIPs": ["198.51.100.1"], "ports": [{"port": 80}]});
        state.put::<api::Service>(1, web);
        state.put::<api::EndpointSlice>(1, slice("web", 8080, endpoints));
        state.put::<api::EndpointSlice>(1, slice("other", 8080, &[pod]));
        let marks = ["10.96.0.80:80", "198.51.100.1:80"]
            .map(|end| state.ask(end, 10, 100).peer.identity.served_by_pods);
        assert_eq!(marks, [expected, false], "{endpoints:?}");
    }
}

#[test]
fn addresses_and_ports_past_the_limit_do_not_name_their_service() {
    let (mut state, mut wide) = (ClusterState::small(), named("wide"));
    let addresses: Vec<_> = (1..=128).map(|host| format!("198.51.100.{host}")).collect();
    let ports: Vec<_> = (1..=1000).map(|port| json!({"port": port, "protocol": "TCP"})).collect();
    wide["spec"] = json!({"externalIPs": addresses, "ports": ports});
    state.put::<api::Service>(1, wide);
    let service = |end: &str| state.ask(end, 10, 100).peer.identity.service.clone();
    assert_eq!(service("198.51.100.128:32").as_deref(), Some("wide"));
    assert_eq!(service("198.51.100.1:33"), None);
}
