//! The few fields that we read of each resource. The rest is skipped as it is parsed.

mod network;
mod workloads;

use std::collections::BTreeMap;
use std::net::IpAddr;

use podwire_model::{Selector, Timestamp};
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub(crate) use network::{EndpointSlice, Node, Service, ServiceCidr};
pub(crate) use workloads::{Job, Namespace, Pod, ReplicaSet};

use crate::ObjectName;
use crate::api::JSON;
use crate::state::{ClusterState, Indexed, Names, Table, Uid};

const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

/// A resource that can be watched, and the facts that one of its objects states.
pub(crate) trait Object: DeserializeOwned + Send + 'static {
    type Fact: Indexed + Send;
    /// As `kubectl auth can-i` writes it.
    const RESOURCE: &'static str;
    const GROUP_PATH: &'static str = "/api/v1";
    const METADATA_ONLY: bool = false;
    /// Whether older clusters lack it.
    const OPTIONAL: bool = false;
    const ACCEPT: &'static str = if Self::METADATA_ONLY { METADATA } else { JSON };
    const ACCEPT_LIST: &'static str = if Self::METADATA_ONLY { METADATA_LIST } else { JSON };

    fn meta(&self) -> &Meta;
    fn table(state: &mut ClusterState) -> (&mut Table<Self::Fact>, &mut Names);
    fn facts(self, names: &mut Names) -> Vec<Self::Fact>;

    /// Comes before [`Self::facts`]. A node's labels change too often to be among those.
    fn hold_against(&mut self, _agent_nodes: &[Selector]) {}

    /// Whether its facts have ended, though the object is still there.
    fn is_finished(&self) -> bool {
        false
    }

    /// Since when it has had the addresses that it shows, by its own word.
    fn held_since(&self) -> Option<Timestamp> {
        None
    }

    fn uid(&self) -> Uid {
        Uid::of(&self.meta().uid)
    }

    fn plural() -> &'static str {
        Self::RESOURCE.split_once('.').map_or(Self::RESOURCE, |(plural, _)| plural)
    }
}

/// Go writes an empty list as `null` in places.
pub(crate) type List<T> = Option<Vec<T>>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Meta {
    name: String,
    namespace: String,
    uid: String,
    pub resource_version: Option<String>,
    creation_timestamp: Option<String>,
    deletion_timestamp: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    annotations: Option<Annotations>,
    owner_references: List<OwnerReference>,
}

#[derive(Deserialize)]
struct Annotations {
    /// The UID by which the kubelet and the runtime know a static pod.
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OwnerReference {
    api_version: String,
    kind: String,
    name: String,
    uid: String,
    controller: Option<bool>,
}

impl Meta {
    pub(crate) fn object_name(&self) -> ObjectName {
        ObjectName { namespace: self.namespace.clone(), name: self.name.clone() }
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.labels.as_ref()?.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))
    }
}

/// `None` also for a headless Service's "None".
fn address(text: &str) -> Option<IpAddr> {
    text.parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

/// The API's default is TCP.
fn protocol(name: Option<&str>) -> Option<podwire_model::Proto> {
    name.unwrap_or("TCP").parse().ok()
}
