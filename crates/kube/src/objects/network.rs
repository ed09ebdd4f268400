//! Nodes, Services, their endpoints and their ranges.

use ipnet::IpNet;
use podwire_model::{NamedPort, Selector, Timestamp};
use serde::Deserialize;

use super::{List, Meta, Object, address, protocol};
use crate::state::{ClusterState, Names, Table, Uid, facts};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Node {
    metadata: Meta,
    spec: NodeSpec,
    status: NodeStatus,
    #[serde(skip)]
    is_agentless: bool,
}

#[derive(Default, Deserialize)]
struct NodeSpec {
    #[serde(rename = "podCIDRs")]
    pod_cidrs: List<String>,
}

#[derive(Default, Deserialize)]
struct NodeStatus {
    addresses: List<NodeAddress>,
    conditions: List<NodeCondition>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeCondition {
    r#type: String,
    status: String,
    last_transition_time: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeAddress {
    r#type: String,
    address: String,
}

impl Object for Node {
    type Fact = facts::Node;
    const RESOURCE: &'static str = "nodes";

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn table(state: &mut ClusterState) -> (&mut Table<Self::Fact>, &mut Names) {
        (&mut state.nodes, &mut state.names)
    }

    fn hold_against(&mut self, agent_nodes: &[Selector]) {
        let labels = self.metadata.labels.iter().flatten().collect();
        self.is_agentless =
            !agent_nodes.is_empty() && !agent_nodes.iter().any(|selector| selector.matches(&labels));
    }

    fn held_since(&self) -> Option<Timestamp> {
        let mut conditions = self.status.conditions.iter().flatten();
        let ready = conditions.find(|it| it.r#type == "Ready" && it.status == "True")?;
        ready.last_transition_time.as_ref()?.parse().ok()
    }

    fn facts(self, names: &mut Names) -> Vec<Self::Fact> {
        let meta = &self.metadata;
        let addresses = |kind: &str| {
            let of_kind = self.status.addresses.iter().flatten().filter(|it| it.r#type == kind);
            of_kind.filter_map(|it| address(&it.address)).collect()
        };
        vec![facts::Node {
            name: names.text(&meta.name),
            created: meta.creation_timestamp.as_ref().and_then(|time| time.parse().ok()),
            zone: meta.label("topology.kubernetes.io/zone").map(|zone| names.text(zone)),
            region: meta.label("topology.kubernetes.io/region").map(|region| names.text(region)),
            internal: addresses("InternalIP"),
            external: addresses("ExternalIP"),
            pod_ranges: networks(&self.spec.pod_cidrs).collect(),
            is_agentless: self.is_agentless,
        }]
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Service {
    metadata: Meta,
    spec: ServiceSpec,
    status: ServiceStatus,
}

#[derive(Default, Deserialize)]
struct ServiceSpec {
    #[serde(rename = "clusterIPs")]
    cluster_ips: List<String>,
    #[serde(rename = "externalIPs")]
    external_ips: List<String>,
    ports: List<Port>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Port {
    port: Option<i64>,
    node_port: Option<i64>,
    protocol: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ServiceStatus {
    load_balancer: LoadBalancer,
}

#[derive(Default, Deserialize)]
struct LoadBalancer {
    ingress: List<Ingress>,
}

#[derive(Deserialize)]
struct Ingress {
    ip: Option<String>,
}

impl Object for Service {
    type Fact = facts::Frontend;
    const RESOURCE: &'static str = "services";

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn table(state: &mut ClusterState) -> (&mut Table<Self::Fact>, &mut Names) {
        (&mut state.services, &mut state.names)
    }

    fn held_since(&self) -> Option<Timestamp> {
        self.metadata.creation_timestamp.as_ref()?.parse().ok()
    }

    fn facts(self, names: &mut Names) -> Vec<Self::Fact> {
        use facts::ServiceAddress;
        let cluster_ips = self.spec.cluster_ips.iter().flatten().filter_map(|ip| address(ip));
        let mut service_addresses: Vec<ServiceAddress> = cluster_ips.map(ServiceAddress::ClusterIp).collect();
        let balanced = self.status.load_balancer.ingress.iter().flatten().flat_map(|it| &it.ip);
        let outside = self.spec.external_ips.iter().flatten().chain(balanced);
        let outside: Vec<_> = outside.filter_map(|ip| address(ip)).collect();
        for port in self.spec.ports.iter().flatten() {
            if service_addresses.len() >= MAX_SERVICE_ADDRESSES {
                break;
            }
            let Some(proto) = protocol(port.protocol.as_deref()) else { continue };
            service_addresses
                .extend(number(port.node_port).map(|port| ServiceAddress::NodePort(proto, port)));
            if let Some(port) = number(port.port) {
                service_addresses.extend(outside.iter().map(|ip| ServiceAddress::Outside(*ip, proto, port)));
            }
        }
        let service = service(names, &self.metadata.namespace, &self.metadata.name);
        let service_addresses = service_addresses.into_iter().take(MAX_SERVICE_ADDRESSES);
        service_addresses
            .map(|service_address| facts::Frontend { service: service.clone(), service_address })
            .collect()
    }
}

/// Addresses multiply by ports, so a small object could state millions.
const MAX_SERVICE_ADDRESSES: usize = 4096;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct EndpointSlice {
    metadata: Meta,
    endpoints: List<Endpoint>,
    ports: List<Port>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Endpoint {
    addresses: List<String>,
    target_ref: Option<TargetRef>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TargetRef {
    kind: String,
    uid: String,
}

impl Object for EndpointSlice {
    type Fact = facts::Backend;
    const RESOURCE: &'static str = "endpointslices.discovery.k8s.io";
    const GROUP_PATH: &'static str = "/apis/discovery.k8s.io/v1";

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn table(state: &mut ClusterState) -> (&mut Table<Self::Fact>, &mut Names) {
        (&mut state.backends, &mut state.names)
    }

    fn facts(self, names: &mut Names) -> Vec<Self::Fact> {
        let Some(name) = self.metadata.label("kubernetes.io/service-name") else { return Vec::new() };
        let service = service(names, &self.metadata.namespace, name);
        let ports = self.ports.iter().flatten().filter_map(|it| {
            let (port, proto) = (number(it.port)?, protocol(it.protocol.as_deref())?);
            Some(NamedPort { name: String::new(), port, proto })
        });
        let ports = names.ports(ports.collect());
        let backends = self.endpoints.iter().flatten().filter_map(|endpoint| {
            Some(facts::Backend {
                // The API gives no meaning to addresses after the first.
                ip: address(endpoint.addresses.as_ref()?.first()?)?,
                pod: endpoint.target_ref.as_ref().filter(|it| it.kind == "Pod").map(|it| Uid::of(&it.uid)),
                service: service.clone(),
                ports: ports.clone(),
            })
        });
        backends.collect()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct ServiceCidr {
    metadata: Meta,
    spec: ServiceCidrSpec,
}

#[derive(Default, Deserialize)]
struct ServiceCidrSpec {
    cidrs: List<String>,
}

impl Object for ServiceCidr {
    type Fact = facts::ServiceRange;
    const RESOURCE: &'static str = "servicecidrs.networking.k8s.io";
    const GROUP_PATH: &'static str = "/apis/networking.k8s.io/v1";
    const OPTIONAL: bool = true;

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn table(state: &mut ClusterState) -> (&mut Table<Self::Fact>, &mut Names) {
        (&mut state.service_ranges, &mut state.names)
    }

    fn facts(self, _: &mut Names) -> Vec<Self::Fact> {
        networks(&self.spec.cidrs).map(facts::ServiceRange).collect()
    }
}

fn service(names: &mut Names, namespace: &str, name: &str) -> std::sync::Arc<facts::Service> {
    let service = facts::Service { namespace: names.text(namespace), name: names.text(name) };
    names.service(service)
}

/// An EndpointSlice's port is not validated, and one odd number must not spoil a whole list.
fn number(port: Option<i64>) -> Option<u16> {
    port.and_then(|port| u16::try_from(port).ok()).filter(|port| *port != 0)
}

fn networks(cidrs: &List<String>) -> impl Iterator<Item = IpNet> {
    cidrs.iter().flatten().filter_map(|cidr| cidr.parse().ok()).map(|network: IpNet| network.trunc())
}
