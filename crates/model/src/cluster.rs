//! What an agent asks about its cluster, of the hub or of its own watch, and what it is told.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Endpoint, Identity, Party, Proto, Timestamp};

/// The far end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FarEnd {
    pub proto: Proto,
    /// What was dialled, before NAT. A client's address has no port here: its port tells nothing.
    pub address: Endpoint,
    /// What NAT made of that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend: Option<Endpoint>,
}

/// A batch of questions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lookups {
    /// Who each was at that time.
    pub far_ends: Vec<(FarEnd, Timestamp)>,
    /// The UIDs of the asker's own pods.
    pub pods: Vec<String>,
}

/// The answers to [`Lookups`], in the same order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Findings {
    pub far_ends: Vec<Finding>,
    /// Without a container. `None` for a pod that is not known, or whose controller is not known yet.
    pub pods: Vec<Option<Arc<Identity>>>,
    /// The asker's own node, with its zone and region.
    pub node: Option<Arc<Identity>>,
    /// Its ExternalIPs, each with the internal address of the same family.
    pub public_addresses: Vec<crate::PublicAddress>,
}

/// Who was at a far end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub peer: Party,
    /// False if a watch that is catching up could still change it.
    pub is_final: bool,
    /// The same was true of every moment from this one to the one asked about.
    pub since: Timestamp,
}
