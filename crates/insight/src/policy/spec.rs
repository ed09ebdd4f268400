//! What a NetworkPolicy means.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use podwire_model::{Identity, Proto};

/// Every namespace has it, with its own name.
pub(super) const NAMESPACE_LABEL: &str = "kubernetes.io/metadata.name";

/// Those of one file, by their namespaces and names.
#[derive(Clone, Debug, Default)]
pub struct Policies {
    pub(super) by_namespace: BTreeMap<String, BTreeMap<String, Policy>>,
    /// The other kinds of object in it.
    pub skipped: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PolicyType {
    Ingress,
    Egress,
}

#[derive(Clone, Debug)]
pub(super) struct Policy {
    pub pods: Selector,
    /// By [`PolicyType`]. `None` where it does not isolate.
    pub rules: [Option<Vec<Rule>>; 2],
}

/// An empty list allows all.
#[derive(Clone, Debug)]
pub(super) struct Rule {
    pub peers: Vec<Peer>,
    pub ports: Vec<(Proto, Ports)>,
}

#[derive(Clone, Debug)]
pub(super) enum Peer {
    /// Without a selector for namespaces, those of the policy's own.
    Pods {
        namespaces: Option<Selector>,
        pods: Selector,
    },
    Block {
        range: IpNet,
        except: Vec<IpNet>,
    },
}

#[derive(Clone, Debug)]
pub(super) enum Ports {
    Numbers(RangeInclusive<u16>),
    Named(String),
}

/// Requirements that must all hold.
#[derive(Clone, Debug, Default)]
pub(super) struct Selector(pub Vec<Requirement>);

#[derive(Clone, Debug)]
pub(super) struct Requirement {
    pub key: String,
    /// Empty for any value.
    pub values: Vec<String>,
    pub is_negated: bool,
}

#[derive(Clone, Copy)]
pub(super) struct End<'a> {
    /// Only a pod that has a network of its own, since policies take any other for its node.
    pub pod: Option<&'a Identity>,
    pub ip: IpAddr,
    /// It has no name yet, so a selector may or may not match it.
    pub may_be_a_pod: bool,
    /// Whether an `ipBlock` can match it.
    pub fits_blocks: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Connection<'a> {
    pub client: End<'a>,
    pub server: End<'a>,
    pub proto: Proto,
    pub port: u16,
    /// Whether what a redacted pod does not show is taken to be whatever lets the connection through.
    pub fits_where_unknown: bool,
}

impl PolicyType {
    pub fn name(self) -> &'static str {
        ["ingress", "egress"][self as usize]
    }

    /// The key of a rule's peers.
    pub(super) fn peers_key(self) -> &'static str {
        ["from", "to"][self as usize]
    }
}

impl Policies {
    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.by_namespace.keys().map(String::as_str)
    }

    /// Whether an egress rule of the client's may allow a pod of which nothing is known, at `port` or at any.
    pub(super) fn may_let_out_to_a_pod(&self, client: &Identity, port: Option<u16>) -> bool {
        let has_port = |(_, ports): &(Proto, Ports)| match (ports, port) {
            (Ports::Numbers(numbers), Some(port)) => numbers.contains(&port),
            // Nearly every policy lets DNS out.
            (Ports::Numbers(numbers), None) => *numbers != (53..=53),
            (Ports::Named(_), _) => true,
        };
        let policies =
            client.namespace.as_ref().and_then(|name| self.by_namespace.get(name)).into_iter().flatten();
        let own = policies.filter(|(_, policy)| policy.pods.selects(client, true));
        own.flat_map(|(_, policy)| policy.rules[PolicyType::Egress as usize].iter().flatten())
            .any(|rule| rule.ports.is_empty() || rule.ports.iter().any(has_port))
    }

    /// The policies that isolate one end, if none of them allows the connection. Otherwise none.
    pub(super) fn blocking(&self, way: PolicyType, connection: Connection<'_>) -> Vec<String> {
        let Connection { client, server, .. } = connection;
        let (own, other) = if way == PolicyType::Egress { (client, server) } else { (server, client) };
        let Some((pod, namespace)) = own.pod.and_then(|pod| Some((pod, pod.namespace.as_ref()?))) else {
            return Vec::new();
        };
        let mut isolating = Vec::new();
        for (name, policy) in self.by_namespace.get(namespace).into_iter().flatten() {
            let Some(rules) = &policy.rules[way as usize] else { continue };
            let if_unknown = connection.fits_where_unknown;
            let allows =
                |rule: &Rule| rule.has_port_of(connection) && rule.has_peer(other, namespace, if_unknown);
            if policy.pods.selects(pod, if_unknown) && rules.iter().any(allows) {
                return Vec::new();
            }
            if policy.pods.selects(pod, !if_unknown) {
                isolating.push(name);
            }
        }
        isolating.into_iter().map(|name| format!("{namespace}/{name}")).collect()
    }
}

impl Rule {
    fn has_port_of(
        &self,
        Connection { server, proto, port, fits_where_unknown, .. }: Connection<'_>,
    ) -> bool {
        let has = |ports: &Ports| match ports {
            Ports::Numbers(numbers) => numbers.contains(&port),
            Ports::Named(_) if server.pod.is_some_and(Identity::is_redacted) => fits_where_unknown,
            Ports::Named(name) => server
                .pod
                .iter()
                .flat_map(|pod| &pod.ports)
                .any(|it| (&it.name, it.proto, it.port) == (name, proto, port)),
        };
        self.ports.is_empty() || self.ports.iter().any(|(own, ports)| *own == proto && has(ports))
    }

    fn has_peer(&self, end: End<'_>, own_namespace: &str, if_unknown: bool) -> bool {
        let has = |peer: &Peer| match peer {
            Peer::Block { range, except } => {
                end.fits_blocks && range.contains(&end.ip) && !except.iter().any(|it| it.contains(&end.ip))
            }
            Peer::Pods { .. } if end.may_be_a_pod => if_unknown,
            Peer::Pods { namespaces, pods } => {
                end.pod.filter(|pod| pods.selects(pod, if_unknown)).is_some_and(|pod| match namespaces {
                    Some(namespaces) => namespaces.selects_namespace_of(pod, if_unknown),
                    None => pod.namespace.as_deref() == Some(own_namespace),
                })
            }
        };
        self.peers.is_empty() || self.peers.iter().any(has)
    }
}

impl Selector {
    fn selects(&self, pod: &Identity, if_unknown: bool) -> bool {
        self.0.iter().all(|it| if pod.is_redacted() { if_unknown } else { it.holds(pod.labels.get(&it.key)) })
    }

    fn selects_namespace_of(&self, pod: &Identity, if_unknown: bool) -> bool {
        self.0.iter().all(|it| match it.key.as_str() {
            NAMESPACE_LABEL => it.holds(pod.namespace.as_deref()),
            _ if pod.is_redacted() => if_unknown,
            key => it.holds(pod.namespace_labels.get(key)),
        })
    }
}

impl Requirement {
    fn holds(&self, label: Option<&str>) -> bool {
        let is_listed = |value| self.values.is_empty() || self.values.iter().any(|it| it == value);
        label.is_some_and(is_listed) != self.is_negated
    }
}
