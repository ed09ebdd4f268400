//! Names the far end of a connection.

use std::net::IpAddr;
use std::sync::Arc;

use podwire_model::{Endpoint, FarEnd, Finding, Identity, Kind, Party, Proto, Timestamp};

use super::ClusterState;
use super::coverage::{LATE, Lookup, Visibility};
use super::facts::{Backend, Key, Node, Pod, Service, ServiceAddress};
use super::holder::Held;
use super::table::Fact;

/// Who had an address.
enum Host<'a> {
    Pod(&'a Fact<Pod>),
    Node(&'a Node),
    Range(&'a Identity),
    Other(Kind),
}

/// The Service that an address and port belong to.
enum Dialled<'a> {
    /// With the node, if it was at a node's port.
    Service(&'a Service, Option<&'a Node>),
    Nothing,
    Unsure,
}

impl ClusterState {
    pub(super) fn far_end(&self, end: &FarEnd, at: Timestamp, now: Timestamp) -> Finding {
        let asked = &mut Lookup::new(at, now);
        let address = Endpoint::new(end.address.ip, end.address.port);
        // A redirect to a proxy on loopback says nothing of where the connection went next.
        let backend = end.backend.map(|it| Endpoint::new(it.ip, it.port));
        let backend = backend.filter(|backend| *backend != address && !backend.ip.is_loopback());
        let (identity, node) = if self.is_whole {
            self.in_cluster(end.proto, address, backend, asked)
        } else {
            let host = self.host(backend.unwrap_or(address).ip, asked);
            // Through NAT there may be a Service, which only the whole cluster's state can name.
            asked.is_final &= matches!(host, Host::Pod(_)) && backend.is_none();
            self.describe(&host, asked)
        };
        // Whoever it was, totals need to know which node counts what it sent.
        let node = node.or_else(|| {
            self.node_around(backend.unwrap_or(address).ip).filter(|_| identity.kind == Kind::Unknown)
        });
        let peer = Party { node, ..Party::new(Arc::new(identity)) };
        let first_lists = [&self.pods.coverage, &self.services.coverage, &self.backends.coverage];
        let predates_watch = first_lists.iter().filter_map(|it| it.known_since()).any(|first| at < first);
        Finding { peer, is_final: asked.is_final, since: asked.since, predates_watch }
    }

    fn in_cluster(
        &self,
        proto: Proto,
        address: Endpoint,
        backend: Option<Endpoint>,
        asked: &mut Lookup,
    ) -> (Identity, Option<Arc<str>>) {
        let (host, service) = match (self.dialled(proto, address, asked), backend) {
            (Dialled::Service(service, node), None) => {
                let identity = Identity {
                    namespace: Some(service.namespace.to_string()),
                    served_by_pods: self.is_served_by_pods(service, address.ip),
                    ..Identity::named(Kind::Service, &service.name)
                };
                return (through(identity, Some(service)), node.map(|node| node.name.clone()));
            }
            (Dialled::Service(service, _), Some(backend)) => {
                (self.behind(proto, backend, Some(service), asked).0, Some(service))
            }
            (Dialled::Unsure, None) => (Host::Other(Kind::Unknown), None),
            (Dialled::Nothing, None) => self.behind(proto, address, None, asked),
            (_, Some(backend)) => (self.host(backend.ip, asked), None),
        };
        let (identity, node) = self.describe(&host, asked);
        (through(identity, service), node)
    }

    fn dialled(&self, proto: Proto, address: Endpoint, asked: &mut Lookup) -> Dialled<'_> {
        let at = |service_address, node, asked: &mut Lookup| match self
            .services
            .holder(Key::ServiceAddress(service_address), asked)
        {
            Held::By(fact) => Some(Dialled::Service(&fact.value.service, node)),
            Held::Unsure => Some(Dialled::Unsure),
            Held::Nobody => None,
        };
        let found = at(ServiceAddress::ClusterIp(address.ip), None, asked).or_else(|| {
            let port = address.port?;
            at(ServiceAddress::Outside(address.ip, proto, port), None, asked).or_else(|| {
                let service_address = ServiceAddress::NodePort(proto, port);
                if self.services.find(Key::ServiceAddress(service_address)).is_empty() {
                    return None;
                }
                let Host::Node(node) = self.host(address.ip, asked) else { return None };
                at(service_address, Some(node), asked)
            })
        });
        found.unwrap_or(Dialled::Nothing)
    }

    /// Endpoints that have ended count too, so that the answer holds for all the time that is remembered.
    /// Only a cluster IP leads straight to them: a load balancer may be a proxy, with connections of its own.
    fn is_served_by_pods(&self, service: &Service, dialled: IpAddr) -> bool {
        let endpoints = self.backends.find(Key::Behind(service));
        !self.services.find(Key::ServiceAddress(ServiceAddress::ClusterIp(dialled))).is_empty()
            && !endpoints.is_empty()
            && endpoints.iter().all(|endpoint| endpoint.value.pod.is_some())
    }

    /// Who listens at an address and port, and the only Service that has it as an endpoint.
    fn behind(
        &self,
        proto: Proto,
        address: Endpoint,
        dialled: Option<&Service>,
        asked: &mut Lookup,
    ) -> (Host<'_>, Option<&Service>) {
        let host = self.host(address.ip, asked);
        let Some(port) = address.port else { return (host, None) };
        let pod = match host {
            Host::Pod(_) if dialled.is_some() => return (host, None),
            Host::Other(Kind::Unknown) => return (host, None),
            Host::Pod(pod) => Some(pod.object),
            _ => None,
        };
        let facts = self.backends.find(Key::Address(address.ip));
        let possible = self.backends.possible(&facts, asked).unwrap_or_default();
        let backends = possible.iter().map(|fact| &fact.value).filter(|backend| {
            backend.serves(proto, port)
                && dialled.is_none_or(|service| *backend.service == *service)
                // An endpoint can outlast its pod, and must not lend its Service to the next holder.
                && pod.zip(backend.pod).is_none_or(|(holder, target)| holder == target)
        });
        let service = only(backends.clone().map(|backend| &*backend.service));
        let on_host = |backend: &Backend| {
            let pod = self.pods.nearest(Key::Object(backend.pod?), asked)?;
            (pod.value.host_network && !asked.is_past(pod.until)).then_some(pod)
        };
        // An endpoint without ports cannot tell its pod from the rest of the node.
        let mut with_ports = backends.filter(|backend| !backend.ports.is_empty());
        let target = only(with_ports.clone().map(|backend| backend.pod)).and_then(|_| with_ports.next());
        match (host, target) {
            (Host::Node(node), None) => (Host::Node(node), None),
            (Host::Node(node), Some(target)) => {
                (Some(target).and_then(on_host).map_or(Host::Node(node), Host::Pod), service)
            }
            (host, _) => (host, service),
        }
    }

    fn host(&self, ip: IpAddr, asked: &mut Lookup) -> Host<'_> {
        if ip.is_loopback() || ip.is_unspecified() {
            return Host::Other(Kind::Unknown);
        }
        match self.pods.holder(Key::Address(ip), asked) {
            Held::By(pod) => return Host::Pod(pod),
            Held::Unsure => return Host::Other(Kind::Unknown),
            Held::Nobody => {}
        }
        match self.nodes.holder(Key::Address(ip), asked) {
            Held::By(node) => return Host::Node(&node.value),
            Held::Unsure => return Host::Other(Kind::Unknown),
            Held::Nobody => {}
        }
        if !self.has_own_ipam
            && let Held::By(node) = self.nodes.holder(Key::Gateway(ip), asked)
        {
            let starting = self.pods.find(Key::Starting(&node.value.name));
            if starting.iter().any(|pod| pod.until == Timestamp::MAX && pod.earliest <= asked.at) {
                self.pods.coverage.wait(asked, LATE);
            }
            return Host::Node(&node.value);
        }
        self.nobody(ip, asked)
    }

    /// What to call an address that nothing is known to have held.
    fn nobody(&self, ip: IpAddr, asked: &mut Lookup) -> Host<'_> {
        let is_inside = self.is_in_ranges(ip) || !self.pods.find(Key::Address(ip)).is_empty();
        let is_listed = self.nodes.coverage.known_since().and(self.pods.coverage.known_since()).is_some();
        let knows_ranges = self.is_whole && is_listed && !self.has_own_ipam;
        let may_be_inside = is_inside || (!knows_ranges && is_private(ip));
        let mut is_clear = true;
        if may_be_inside {
            self.pods.coverage.wait(asked, LATE);
            is_clear =
                self.pods.coverage.visibility(asked) == Visibility::Clear && asked.is_past(self.pods.horizon);
        }
        match self.ranges.find(ip) {
            _ if is_inside && !is_clear => Host::Other(Kind::Unknown),
            Some(range) => Host::Range(range),
            // One node's state cannot tell another node's address from the internet's.
            None if is_inside || !self.is_whole || (may_be_inside && !is_clear) => Host::Other(Kind::Unknown),
            None => Host::Other(Kind::External),
        }
    }

    fn describe(&self, host: &Host<'_>, asked: &mut Lookup) -> (Identity, Option<Arc<str>>) {
        match host {
            Host::Pod(pod) => {
                let (identity, is_complete) = self.pod_identity(pod, asked);
                asked.is_final &= is_complete;
                (identity, Some(pod.value.node.clone()))
            }
            Host::Node(node) => (node.identity(), Some(node.name.clone())),
            Host::Range(range) => ((*range).clone(), None),
            Host::Other(kind) => (Identity::of_kind(*kind), None),
        }
    }
}

fn through(identity: Identity, service: Option<&Service>) -> Identity {
    Identity {
        service: service.map(|service| service.name.to_string()),
        service_namespace: service.map(|service| service.namespace.to_string()),
        ..identity
    }
}

/// The value, if there is one and all are the same.
fn only<T: PartialEq>(mut values: impl Iterator<Item = T>) -> Option<T> {
    let first = values.next()?;
    values.all(|other| other == first).then_some(first)
}

/// Whether it is in the ranges from which clusters take their addresses.
fn is_private(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_private() || matches!(ip.octets(), [100, 64..128, ..]),
        IpAddr::V6(ip) => ip.is_unique_local(),
    }
}
