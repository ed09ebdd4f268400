//! Against a real API server, with the roles that `docs/kubernetes.md` gives.
#![allow(clippy::unwrap_used, reason = "a broken fixture must fail its test")]

use std::path::Path;
use std::time::SystemTime;

use podwire_kube::{Api, Cluster, Reviewer, Scope, User};
use podwire_lab::{Bound, ControlPlane, Lab, wait_for, wait_longer_for, wait_until};
use podwire_model::{FarEnd, Finding, Health, Kind, Lookups, Proto, Timestamp, Window};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

const OBJECTS: &str = r#"
{apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {team: red}}}
---
{apiVersion: v1, kind: Node, metadata: {name: n1, labels: {topology.kubernetes.io/zone: a}},
 spec: {podCIDRs: [10.244.1.0/24]}, status: {addresses: [{type: InternalIP, address: 192.0.2.11}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: web, namespace: shop},
 spec: {type: NodePort, clusterIP: 10.96.0.80, ports: [{port: 80, nodePort: 30080}]}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, endpoints: null,
 metadata: {name: empty, namespace: shop, labels: {kubernetes.io/service-name: web}}}
---
{apiVersion: apps/v1, kind: ReplicaSet,
 metadata: {name: web-1, namespace: shop,
   ownerReferences: [{apiVersion: apps/v1, kind: Deployment, name: web, uid: d, controller: true}]},
 spec: {selector: {matchLabels: {app: web}},
   template: {metadata: {labels: {app: web}}, spec: {containers: [{name: main, image: none}]}}}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: flows, namespace: shop},
 rules: [{apiGroups: [podwire.io], resources: [flows], verbs: [list]}]}
"#;

#[test]
fn the_documented_roles_are_enough_and_watches_outlive_a_restart() {
    let Some(lab) = Lab::start_with_control_plane() else { return };
    let plane = lab.control_plane().start();
    plane.apply(OBJECTS);
    let page = include_str!("../../../docs/kubernetes.md");
    let roles: Vec<&str> =
        page.split("```yaml").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    plane.apply(&roles.join("---"));
    for command in [
        "create clusterrolebinding hub --clusterrole=podwire-watch-cluster --user=hub",
        "create clusterrolebinding review --clusterrole=podwire-review --user=hub",
        "create clusterrolebinding agent --clusterrole=podwire-watch-node --user=agent",
        "create rolebinding ca -n kube-system --role=extension-apiserver-authentication-reader --user=hub",
        "create rolebinding dev -n shop --role=flows --group=devs",
        "create serviceaccount default -n shop",
    ] {
        plane.kubectl(&command.split(' ').collect::<Vec<_>>());
    }
    plane.in_netns(|| {
        let runtime = Runtime::new().unwrap();
        let _entered = runtime.enter();
        let connect = |user| {
            let kubeconfig = plane.kubeconfig_with_certificate(&plane.authority().client(user, &[]));
            runtime.block_on(Api::connect(Some(Path::new(&kubeconfig)))).unwrap()
        };
        watches(&plane, connect("hub"), connect("agent"));
        runtime.block_on(reviews(&plane, Reviewer::new(connect("hub"))));

        let (refused, _watchers) = Cluster::watch(connect("agent"), Scope::Cluster, vec![]);
        wait_until("a refusal", || refused.status().fix.is_some_and(|fix| fix.contains("to list services")));
    });
}

fn watches(plane: &ControlPlane, hub: Api, agent: Api) {
    let (hub, _hub_watchers) = Cluster::watch(hub, Scope::Cluster, vec![]);
    let (agent, _agent_watchers) = Cluster::watch(agent, Scope::Node("n1".into()), vec![]);
    let healthy = || [&hub, &agent].iter().all(|it| it.status().health == Health::Ok).then_some(());
    wait_for("both to list", healthy);

    let uid = run_pod(plane, "first");
    let before = wait_for("the pod's address", || named(&hub, "first"));
    let found = settled(&hub, "10.96.0.80:80", Some("10.244.1.5:8080"), before);
    let mut pod = json!({"kind": "pod", "namespace": "shop", "name": "first", "uid": uid, "zone": "a",
        "workload": "web", "workload_kind": "Deployment", "labels": {"app": "web"},
        "namespace_labels": {"team": "red", "kubernetes.io/metadata.name": "shop"},
        "ports": [{"name": "http", "port": 8080, "proto": "tcp"}]});
    let own = Lookups { pods: vec![uid.as_str().unwrap().into()], ..Lookups::default() };
    assert_eq!(json!(wait_for("the agent's pod", || agent.look_up("n1", &own).pods.remove(0))), pod);
    (pod["service"], pod["service_namespace"], pod["node"]) = (json!("web"), json!("shop"), json!("n1"));
    assert_eq!(json!(found.peer), pod);
    assert_eq!(settled(&hub, "192.0.2.11:30080", None, before).peer.identity.kind, Kind::Service);
    assert_eq!(ask(&hub, "10.96.0.99:80", None, before).peer.identity.kind, Kind::Unknown);
    assert_eq!(hub.nodes(Window { since: before, until: Timestamp::MAX }).nodes[0].name, "n1");

    plane.stop_api_server();
    wait_until("the outage to show", || hub.status().health == Health::Degraded);
    plane.restart_api_server();
    plane.kubectl(&["delete", "pod", "-n", "shop", "first", "--force"]);
    run_pod(plane, "second");
    wait_longer_for(2, "the address's next pod", || named(&hub, "second").and(named(&agent, "second")));
    wait_longer_for(2, "both to recover", healthy);
    assert_eq!(ask(&hub, "10.244.1.5", None, before).peer.identity.name.as_deref(), Some("first"));
}

async fn reviews(plane: &ControlPlane, reviewer: Reviewer) {
    let token = plane.token("shop", "default", Bound::Pod("second"));
    let user = reviewer.authenticate(&token).await.unwrap().unwrap();
    assert_eq!((user.name.as_str(), user.node()), ("system:serviceaccount:shop:default", Some("n1")));
    assert_eq!(reviewer.authenticate("not a token").await.unwrap(), None);

    let dev = User::from_certificate("dev", ["devs"]);
    for (user, namespace, expected) in [
        (&dev, Some("shop"), true),
        (&dev, Some("bank"), false),
        (&dev, None, false),
        (&user, Some("shop"), false),
    ] {
        assert_eq!(reviewer.allows(user, "list", "flows", namespace).await.unwrap(), expected);
    }
    let authority = std::fs::read_to_string(plane.authority().files().cert).unwrap();
    assert_eq!(reviewer.client_ca().await.unwrap(), Some(authority));
}

/// Does what a controller and a kubelet would, and returns the pod's UID.
fn run_pod(plane: &ControlPlane, name: &str) -> Value {
    let set = &plane.get(&["replicaset", "-n", "shop", "web-1"])["metadata"]["uid"];
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-1", "uid": set, "controller": true});
    let container =
        json!({"name": "main", "image": "none", "ports": [{"name": "http", "containerPort": 8080}]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": "shop", "name": name, "labels": {"app": "web"}, "ownerReferences": [owner]},
        "spec": {"nodeName": "n1", "serviceAccountName": "default", "containers": [container]}});
    plane.apply(&pod.to_string());
    let status =
        r#"{"status": {"phase": "Running", "podIP": "10.244.1.5", "podIPs": [{"ip": "10.244.1.5"}]}}"#;
    plane.kubectl(&["patch", "pod", "-n", "shop", name, "--subresource=status", "-p", status]);
    plane.get(&["pod", "-n", "shop", name])["metadata"]["uid"].take()
}

fn ask(cluster: &Cluster, address: &str, backend: Option<&str>, at: Timestamp) -> Finding {
    let backend = backend.map(|backend| backend.parse().unwrap());
    let end = FarEnd { proto: Proto::TCP, address: address.parse().unwrap(), backend };
    cluster.look_up("n1", &Lookups { far_ends: vec![(end, at)], ..Lookups::default() }).far_ends.remove(0)
}

fn settled(cluster: &Cluster, address: &str, backend: Option<&str>, at: Timestamp) -> Finding {
    wait_for("a final answer", || Some(ask(cluster, address, backend, at)).filter(|found| found.is_final))
}

/// The present time, if the pods' one address is this pod's now.
fn named(cluster: &Cluster, name: &str) -> Option<Timestamp> {
    let now = SystemTime::now().into();
    (ask(cluster, "10.244.1.5", None, now).peer.identity.name.as_deref() == Some(name)).then_some(now)
}
