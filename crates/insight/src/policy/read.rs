//! Reads manifests, and refuses what the API server would.

use ipnet::IpNet;
use podwire_model::{Proto, is_label_key, is_label_value};

use super::spec::{Peer, Policies, Policy, PolicyType, Ports, Requirement, Rule, Selector};
use super::tree::{self, Node, Value};
use crate::Mistake;

pub(super) const API_VERSION: &str = "networking.k8s.io/v1";
const KIND: &str = "NetworkPolicy";
const METADATA: [&str; 16] = [
    "name",
    "namespace",
    "labels",
    "annotations",
    "clusterName",
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
];
const SCTP: Proto = Proto::from_number(132);

impl Policies {
    /// Takes YAML or JSON. `namespace` is that of the policies that name none.
    pub fn read(text: &str, namespace: &str) -> Result<Self, Mistake> {
        Self::read_documents(text, namespace).map_err(|mistake| tree::blame_odd_space(text, mistake))
    }

    fn read_documents(text: &str, namespace: &str) -> Result<Self, Mistake> {
        let mut policies = Self::default();
        for document in tree::documents(text)?.iter().filter(|it| !matches!(it.value, Value::Null)) {
            policies.add(document, namespace)?;
        }
        policies.skipped.sort_unstable();
        policies.skipped.dedup();
        if policies.by_namespace.is_empty() {
            let others =
                if policies.skipped.is_empty() { "nothing".to_owned() } else { policies.skipped.join(", ") };
            return Err(Mistake::new(1, format!("it holds no {KIND} of {API_VERSION}, but {others}")));
        }
        Ok(policies)
    }

    fn add(&mut self, object: &Node, namespace: &str) -> Result<(), Mistake> {
        object.entries()?;
        let version = object.get("apiVersion").map(Node::text).transpose()?;
        match (version, object.require("kind")?.text()?) {
            (_, "List") => object.each("items", |item| self.add(item, namespace)).map(drop),
            (Some(API_VERSION), "NetworkPolicyList") => {
                object.each("items", |item| self.add_policy(item, namespace)).map(drop)
            }
            (Some(API_VERSION), KIND) => self.add_policy(object, namespace),
            // Skipping one that was meant would pass what it blocks.
            (version, kind)
                if kind.eq_ignore_ascii_case(KIND)
                    && !version.is_some_and(|it| it.contains(".org/") || it.contains("antrea")) =>
            {
                Err(object.mistake(format!("write apiVersion: {API_VERSION} and kind: {KIND}")))
            }
            (version, kind) => {
                self.skipped.push(format!("{} {kind}", version.unwrap_or_default()).trim().to_owned());
                Ok(())
            }
        }
    }

    fn add_policy(&mut self, object: &Node, namespace: &str) -> Result<(), Mistake> {
        let metadata = object
            .with_only(&["apiVersion", "kind", "metadata", "spec", "status"])?
            .require("metadata")?
            .with_only(&METADATA)?;
        let name = metadata.require("name")?.text()?.to_owned();
        let namespace = metadata
            .get("namespace")
            .map(Node::text)
            .transpose()?
            .filter(|it| !it.is_empty())
            .unwrap_or(namespace);
        let spec = object.require("spec")?.with_only(&["podSelector", "policyTypes", "ingress", "egress"])?;
        let mut ways = spec.each("policyTypes", |way| match way.text()? {
            "Ingress" => Ok(PolicyType::Ingress),
            "Egress" => Ok(PolicyType::Egress),
            _ => Err(way.mistake("a policy's type is Ingress or Egress")),
        })?;
        let rules = |way: PolicyType| spec.each(way.name(), |item| rule(item, way));
        let (ingress, egress) = (rules(PolicyType::Ingress)?, rules(PolicyType::Egress)?);
        if ways.is_empty() {
            ways.extend([PolicyType::Ingress].into_iter().chain(egress.first().map(|_| PolicyType::Egress)));
        }
        let rules = [(PolicyType::Ingress, ingress), (PolicyType::Egress, egress)]
            .map(|(way, rules)| ways.contains(&way).then_some(rules));
        let pods = spec.get("podSelector").map(selector).transpose()?.unwrap_or_default();

        let others = self.by_namespace.entry(namespace.to_owned()).or_default();
        if others.contains_key(&name) {
            return Err(object
                .mistake(format!("{namespace}/{name} is here twice, and a cluster would keep only one")));
        }
        others.insert(name, Policy { pods, rules });
        Ok(())
    }
}

fn rule(node: &Node, way: PolicyType) -> Result<Rule, Mistake> {
    if !matches!(node.value, Value::Null) {
        node.with_only(&[way.peers_key(), "ports"])?;
    }
    Ok(Rule { peers: node.each(way.peers_key(), peer)?, ports: node.each("ports", ports)? })
}

fn peer(node: &Node) -> Result<Peer, Mistake> {
    node.with_only(&["podSelector", "namespaceSelector", "ipBlock"])?;
    let part = |key| node.get(key).map(selector).transpose();
    match (node.get("ipBlock"), part("namespaceSelector")?, part("podSelector")?) {
        (Some(block), None, None) => {
            let range = network(block.with_only(&["cidr", "except"])?.require("cidr")?)?;
            let except = block.each("except", |item| {
                let inner = Some(network(item)?).filter(|inner| range.contains(inner) && *inner != range);
                inner.ok_or_else(|| {
                    item.mistake(format!("an exception must lie inside {range}, and be smaller"))
                })
            })?;
            Ok(Peer::Block { range, except })
        }
        (Some(_), ..) => Err(node.mistake("an ipBlock cannot go with a selector; make it its own item")),
        (None, None, None) => {
            Err(node.mistake("this needs an ipBlock or a selector; `podSelector: {}` is every pod"))
        }
        (None, namespaces, pods) => Ok(Peer::Pods { namespaces, pods: pods.unwrap_or_default() }),
    }
}

fn network(node: &Node) -> Result<IpNet, Mistake> {
    let range = node.text().ok().and_then(|text| text.parse::<IpNet>().ok());
    range
        .map(|range| range.trunc())
        .ok_or_else(|| node.mistake("this must be a range such as 10.0.0.0/8 or 192.0.2.1/32"))
}

fn ports(node: &Node) -> Result<(Proto, Ports), Mistake> {
    let proto = match node
        .with_only(&["protocol", "port", "endPort"])?
        .get("protocol")
        .map(Node::text)
        .transpose()?
    {
        None | Some("TCP") => Proto::TCP,
        Some("UDP") => Proto::UDP,
        Some("SCTP") => SCTP,
        Some(_) => return Err(node.require("protocol")?.mistake("a protocol is TCP, UDP or SCTP")),
    };
    let number = |node: &Node| match node.value {
        Value::Whole(number @ 1..=65535) => Ok(number as u16),
        _ => Err(node.mistake("a port is a name, or a number from 1 to 65535 without quotes")),
    };
    let name = node.get("port").and_then(|port| port.text().ok()).filter(|it| is_port_name(it));
    let first = node.get("port").filter(|_| name.is_none()).map(number).transpose()?;
    let ports = match (first, node.get("endPort")) {
        (None, None) => name.map_or(Ports::Numbers(0..=u16::MAX), |name| Ports::Named(name.to_owned())),
        (Some(first), None) => Ports::Numbers(first..=first),
        (Some(first), Some(end)) if first <= number(end)? => Ports::Numbers(first..=number(end)?),
        (_, Some(end)) => return Err(end.mistake("endPort needs a port that is a number, and no higher")),
    };
    Ok((proto, ports))
}

fn is_port_name(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    text.len() <= 15 && text.chars().all(is_allowed) && text.contains(char::is_alphabetic)
}

fn requirement(
    node: &Node,
    key: &str,
    values: Vec<String>,
    is_negated: bool,
) -> Result<Requirement, Mistake> {
    if !is_label_key(key) || !values.iter().all(|value| is_label_value(value)) {
        return Err(node.mistake("a label has only letters, digits and - _ . with no wildcards"));
    }
    Ok(Requirement { key: key.to_owned(), values, is_negated })
}

fn selector(node: &Node) -> Result<Selector, Mistake> {
    let mut requirements =
        node.with_only(&["matchLabels", "matchExpressions"])?.each("matchExpressions", expression)?;
    for (key, label) in node.get("matchLabels").map(Node::entries).transpose()?.unwrap_or_default() {
        let value = if matches!(label.value, Value::Null) { "" } else { label.text()? };
        requirements.push(requirement(label, key, vec![value.to_owned()], false)?);
    }
    Ok(Selector(requirements))
}

fn expression(node: &Node) -> Result<Requirement, Mistake> {
    let operator = node.with_only(&["key", "operator", "values"])?.require("operator")?;
    let (takes_values, is_negated) = match operator.text()? {
        "In" => (true, false),
        "NotIn" => (true, true),
        "Exists" => (false, false),
        "DoesNotExist" => (false, true),
        _ => return Err(operator.mistake("an operator is In, NotIn, Exists or DoesNotExist")),
    };
    let values = node.each("values", |value| value.text().map(str::to_owned))?;
    if values.is_empty() == takes_values {
        return Err(operator.mistake("In and NotIn need values, and the other operators take none"));
    }
    requirement(node, node.require("key")?.text()?, values, is_negated)
}
