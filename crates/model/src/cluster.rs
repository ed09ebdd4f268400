//! What an agent asks about its cluster, of the hub or of its own watch, and what it is told.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Endpoint, Identity, Party, Proto, Timestamp, is_false};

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
    /// How far back [`Findings::relabelled`] is to reach. It is no time of day, since clocks differ.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub relabelled_within: Option<Duration>,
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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub relabelled: Vec<Relabelled>,
}

/// Stands for a pod or a namespace whose labels have changed. Every node is told, so it is only a short
/// hash. A collision costs one look-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Relabelled(u32);

impl Relabelled {
    /// Others may have changed too: there were too many, or the watch had not begun.
    pub const ANY: Self = Self(0);

    /// Takes a pod's UID, or a namespace's name.
    pub fn of(name: &str) -> Self {
        Self(crc32fast::hash(name.as_bytes()).max(1))
    }
}

/// Who was at a far end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub peer: Party,
    /// False if a watch that is catching up could still change it.
    pub is_final: bool,
    /// The same was true of every moment from this one to the one asked about.
    pub since: Timestamp,
    /// The watch began later, so the answer for a later time may say more.
    #[serde(default, skip_serializing_if = "is_false")]
    pub predates_watch: bool,
}
