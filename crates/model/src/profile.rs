//! What a network policy can tell of an end, which a workload's pods share through its rollouts.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::{AddressClass, Identity, Kind, ParseError};

/// Controllers and deployment tools give these a new value for each pod, run or release.
pub const PASSING_LABELS: [&str; 22] = [
    "app.kubernetes.io/version",
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-completion-index",
    "batch.kubernetes.io/job-name",
    "chart",
    "controller-revision-hash",
    "controller-uid",
    "helm.sh/chart",
    "io.kubernetes.pod.name",
    "io.kubernetes.pod.namespace",
    "io.kubernetes.pod.uid",
    "job-name",
    "pod-template-generation",
    "pod-template-hash",
    "rollouts-pod-template-hash",
    "service.istio.io/canonical-revision",
    "statefulset.kubernetes.io/pod-name",
    "tags.datadoghq.com/version",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
    "version",
];

/// Its text is a JSON array of its fields. What is unknown is empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Profile {
    pub kind: Kind,
    pub namespace: String,
    /// The workload's, or else its own.
    pub name: String,
    pub workload_kind: String,
    /// Without the [`PASSING_LABELS`].
    pub labels: BTreeMap<String, String>,
    /// As `namespace/name`.
    pub service: String,
    pub is_on_host: bool,
}

impl Profile {
    /// The text alone, which is all that a total needs of each of its many records.
    pub(crate) fn text_of(who: &Identity) -> String {
        let labels: BTreeMap<_, _> =
            who.labels.iter().filter(|(key, _)| PASSING_LABELS.binary_search(key).is_err()).collect();
        let service = who
            .service_namespace
            .as_ref()
            .zip(who.service.as_ref())
            .map(|(space, name)| format!("{space}/{name}"));
        let name = if who.workload.is_some() { &who.workload } else { &who.name };
        let [namespace, name, workload_kind, service] = [&who.namespace, name, &who.workload_kind, &service]
            .map(|text| text.as_deref().unwrap_or_default());
        serde_json::to_string(&(who.kind, namespace, name, workload_kind, labels, service, who.host_network))
            .unwrap_or_default()
    }

    /// As [`Identity::networked_pod`].
    pub fn is_networked_pod(&self) -> bool {
        self.kind == Kind::Pod && !self.is_on_host && !self.namespace.is_empty()
    }
}

impl FromStr for Profile {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (kind, namespace, name, workload_kind, labels, service, is_on_host) =
            serde_json::from_str(text).map_err(|_| ParseError::new(text, "a profile"))?;
        Ok(Self { kind, namespace, name, workload_kind, labels, service, is_on_host })
    }
}

/// How a policy must refer to a peer that no selector can match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerNetwork {
    Address(std::net::IpAddr),
    /// Clients and the internet have too many addresses to tell apart.
    Any(AddressClass),
}

impl fmt::Display for PeerNetwork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(ip) => ip.fmt(f),
            Self::Any(class) => class.fmt(f),
        }
    }
}

impl FromStr for PeerNetwork {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        text.parse().map(Self::Address).or_else(|_| text.parse().map(Self::Any))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_passing_labels_can_be_searched() {
        assert!(super::PASSING_LABELS.is_sorted());
    }
}
