//! A small application in a cluster, with a hub and an agent on each node.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use podwire_lab::{Bound, Cluster, ClusterPod, Host, Lab, Listen, Serve, Traffic, wait_for, wait_longer_for};
use serde_json::{Value, json};

use crate::hub::Hub;
use crate::support::Agent;

/// A dual-stack Service in front of the pod `web`. Each step has its own, and so its own port there.
#[derive(Clone, Copy)]
pub(crate) struct Service {
    pub name: &'static str,
    number: u8,
}

pub(crate) const WEB: Service = Service { name: "web", number: 80 };
pub(crate) const BULK: Service = Service { name: "bulk", number: 81 };
pub(crate) const DOOR: Service = Service { name: "door", number: 82 };
pub(crate) const PUBLIC: Service = Service { name: "public", number: 83 };
pub(crate) const PAY: Service = Service { name: "pay", number: 84 };
pub(crate) const DIRECT: Service = Service { name: "direct", number: 85 };
pub(crate) const STREAM: Service = Service { name: "stream", number: 86 };
pub(crate) const SEARCH: Service = Service { name: "search", number: 87 };
pub(crate) const CACHED: Service = Service { name: "cached", number: 88 };
pub(crate) const LATE: Service = Service { name: "late", number: 89 };
pub(crate) const UNSEEN: Service = Service { name: "unseen", number: 90 };
const SERVICES: [Service; 11] = [WEB, BULK, DOOR, PUBLIC, PAY, DIRECT, STREAM, SEARCH, CACHED, LATE, UNSEEN];

/// `door` is a NodePort, and `public` a LoadBalancer that has an external IP too.
pub(crate) const NODE_PORT: u16 = 30080;
pub(crate) const BALANCER_IP: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 80);
pub(crate) const EXTERNAL_IP: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 81);

pub(crate) struct Shop<'lab> {
    pub cluster: &'lab Cluster,
    pub outside: &'lab Host,
    pub files: &'lab str,
    pub hub: Hub<'lab>,
    pub n1: Agent<'lab>,
    pub n2: Agent<'lab>,
    /// Of a Deployment on n1.
    pub cart: ClusterPod,
    /// Of a Deployment on n2.
    pub web: ClusterPod,
    /// Greets, in `web`, at the port of every [`Service`].
    pub server: Traffic,
}

impl<'lab> Shop<'lab> {
    pub(crate) fn open(lab: &'lab Lab, cluster: &'lab Cluster) -> Self {
        cluster.create_namespace("shop", &[("team", "retail")]);
        let services = json!({"apiVersion": "v1", "kind": "List", "items": SERVICES.map(Service::object)});
        let rbac = include_str!("../../../../deploy/rbac.yaml");
        cluster.apply(&format!("{}\n---\n{services}\n---\n{rbac}", include_str!("shop.yaml")));
        let ingress = json!({"status": {"loadBalancer": {"ingress": [{"ip": BALANCER_IP}]}}}).to_string();
        cluster.kubectl(&["-n", "shop", "patch", "service/public", "--subresource=status", "-p", &ingress]);

        let hub = Hub::start(cluster);
        let [n1, n2] = [1, 2].map(|number| start_agent(cluster, number, &hub, &[]));
        let (cart, web) = (cluster.pod("shop", "app=cart"), cluster.pod("shop", "app=web"));
        let server = web.traffic("server");
        for service in SERVICES {
            server.serve_tcp(Listen::Dual(service.target()), Serve::greet(service.name));
        }
        for service in SERVICES {
            cluster.wait_for_proxies(service.v4().ip(), web.v4(service.target()));
            cluster.wait_for_proxies(service.v6().ip(), web.v6(service.target()));
        }
        cluster.wait_for_proxies(BALANCER_IP, web.v4(PUBLIC.target()));
        hub.wait_for_agents();
        Self { cluster, outside: lab.outside(), files: lab.files(), hub, n1, n2, cart, web, server }
    }

    /// The pod `web` as the peer of one who reached it through `service`.
    pub(crate) fn web_behind(&self, service: Service) -> Value {
        json!({
            "kind": "pod", "namespace": "shop", "name": self.web.pod_name(), "uid": self.web.uid(),
            "workload": "web", "workload_kind": "Deployment", "node": "n2", "zone": "b", "region": "lab",
            "service": service.name, "service_namespace": "shop",
        })
    }

    /// Where a connection to `dialled`, an address of `service`, really goes.
    pub(crate) fn backend(&self, service: Service, dialled: SocketAddr) -> SocketAddr {
        if dialled.is_ipv4() { self.web.v4(service.target()) } else { self.web.v6(service.target()) }
    }

    /// Starts a pod that has no controller.
    pub(crate) fn start_pod(&self, name: &str, node: &str) -> ClusterPod {
        let ports = json!([
            {"name": "admin", "containerPort": 9000},
            {"name": "stats", "containerPort": 9001, "protocol": "UDP"},
        ]);
        let pod = json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"namespace": "shop", "name": name, "labels": {"app": name, "track": "canary"}},
            "spec": {"nodeName": node, "containers": [{"name": "main", "image": Cluster::IMAGE, "ports": ports}]},
        });
        self.cluster.apply(&pod.to_string());
        self.cluster.pod("shop", name)
    }
}

impl Service {
    pub(crate) fn v4(self) -> SocketAddr {
        (Ipv4Addr::new(10, 96, 0, self.number), 80).into()
    }

    pub(crate) fn v6(self) -> SocketAddr {
        (Ipv6Addr::new(0xfd00, 0x96, 0, 0, 0, 0, 0, self.number.into()), 80).into()
    }

    /// The port in the pod. Masquerade never picks one so low, so a filter on it finds nothing else.
    pub(crate) fn target(self) -> u16 {
        700 + u16::from(self.number)
    }

    pub(crate) fn dns_name(self) -> String {
        format!("{}.shop.svc.cluster.local", self.name)
    }

    fn object(self) -> Value {
        let mut spec = json!({
            "selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": self.target()}],
            "ipFamilyPolicy": "RequireDualStack", "clusterIP": self.v4().ip(),
            "clusterIPs": [self.v4().ip(), self.v6().ip()],
        });
        if self.name == DOOR.name {
            (spec["type"], spec["ports"][0]["nodePort"]) = (json!("NodePort"), json!(NODE_PORT));
        } else if self.name == PUBLIC.name {
            (spec["type"], spec["externalIPs"]) = (json!("LoadBalancer"), json!([EXTERNAL_IP]));
        }
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "shop", "name": self.name}, "spec": spec})
    }
}

pub(crate) fn start_agent<'lab>(
    cluster: &'lab Cluster,
    number: u8,
    hub: &Hub,
    flags: &[&str],
) -> Agent<'lab> {
    let node = cluster.node(number);
    let (kubeconfig, url) = (agent_kubeconfig(cluster, node), hub.url());
    let names = ["--cluster-name", "lab", "--range", "192.0.2.1/32=orders-db@c"];
    Agent::start(node, &[&["--kubeconfig", &kubeconfig, "--hub", &url], &names[..], flags].concat())
}

pub(crate) fn agent_kubeconfig(cluster: &Cluster, node: &Host) -> String {
    cluster.kubeconfig_with_token(&cluster.token("podwire", "podwire-agent", Bound::Node(node.name())))
}

/// Has a program of `asker` look `name` up at `server`, until the answer holds `address`.
pub(crate) fn look_up(asker: &Host, server: Ipv4Addr, name: &str, address: IpAddr) {
    let kind = if address.is_ipv4() { "-type=a" } else { "-type=aaaa" };
    wait_for(&format!("{name} to have the address {address}"), || {
        let answer = asker.output("busybox", &["nslookup", kind, &format!("{name}."), &server.to_string()]);
        answer.stdout.lines().any(|line| line == format!("Address: {address}")).then_some(())
    });
}

/// Waits until `ask` gives something with every field of `expected`, since names may come after counts.
/// A null must be absent, and an array must have as many items.
#[track_caller]
pub(crate) fn eventually(expected: Value, ask: impl Fn() -> Value) -> Value {
    let mut latest = Mismatch { expected, actual: Value::Null };
    wait_longer_for(2, "the answer below", || {
        latest.actual = ask();
        let is_there = has(&latest.actual, &latest.expected);
        if !is_there {
            // Every question starts a process, and many steps are asking.
            std::thread::sleep(Duration::from_millis(300));
        }
        is_there.then(|| latest.actual.clone())
    })
}

/// Waits until the agent has one record of the connection between these ends, with the fields of `expected`.
#[track_caller]
pub(crate) fn record(agent: &Agent, local: SocketAddr, remote: impl Display, expected: Value) -> Value {
    let is_it = |flow: &Value| flow["local"] == local.to_string() && flow["remote"] == remote.to_string();
    let ask = || agent.flows(&["--port", &local.port().to_string()]).into_iter().filter(is_it).collect();
    eventually(json!([expected]), ask)[0].clone()
}

fn has(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (_, Value::Object(fields)) => fields.iter().all(|(name, value)| has(&actual[name], value)),
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len() && actual.iter().zip(expected).all(|(a, e)| has(a, e))
        }
        _ => actual == expected,
    }
}

struct Mismatch {
    expected: Value,
    actual: Value,
}

impl Drop for Mismatch {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("expected: {}\nlast seen: {}", self.expected, self.actual);
        }
    }
}
