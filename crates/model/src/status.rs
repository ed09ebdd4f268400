//! What an agent or a hub says about itself.

use serde::{Deserialize, Serialize};

use crate::{Gap, Timestamp, named_enum};

/// The answer to `podwire status`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub node: String,
    pub version: String,
    /// Whether connections are being written to the history now.
    pub recording: bool,
    pub started: Timestamp,
    /// The start of the history on disk.
    pub history_from: Timestamp,
    pub disk_bytes: u64,
    pub open_connections: u64,
    pub pods: u64,
    pub sources: Vec<SourceStatus>,
    pub losses: Losses,
    /// The latest gaps, oldest first.
    pub gaps: Vec<Gap>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exports: Vec<ExportStatus>,
}

/// How one exporter is doing. Its counts are since the agent started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExportStatus {
    /// Its URL.
    pub name: String,
    pub health: Health,
    /// All that was sealed longer ago than this has been delivered.
    pub lag_seconds: u64,
    pub records: u64,
    /// Records that the receiver turned down for good.
    pub refused: u64,
    /// Times that records had left the history before they could be delivered.
    pub overruns: u64,
    /// Attempts that failed, and were made again.
    pub failures: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

/// The answer to `podwire status --hub`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterStatus {
    /// The hub's.
    pub version: String,
    pub started: Timestamp,
    /// Whether there are nodes, and every one answered that it is recording.
    pub recording: bool,
    /// The hub's own.
    pub sources: Vec<SourceStatus>,
    /// Those that answered, by name.
    pub nodes: Vec<Status>,
    /// One for each node that did not.
    pub gaps: Vec<Gap>,
    /// The names of the nodes that can have no agent.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub without_agents: Vec<String>,
}

/// One of the things that the agent reads from or writes to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceStatus {
    /// `ebpf`, `conntrack`, `cgroups`, `cri` or `store`.
    pub name: String,
    pub health: Health,
    /// What is in use; or what is wrong, and what is missing because of it.
    pub detail: String,
    /// What an operator can do about it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

impl SourceStatus {
    pub fn ok(name: &str, detail: impl Into<String>) -> Self {
        Self { name: name.to_owned(), health: Health::Ok, detail: detail.into(), fix: None }
    }

    pub fn degraded(name: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { health: Health::Degraded, fix: Some(fix.into()), ..Self::ok(name, detail) }
    }

    pub fn unavailable(name: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { health: Health::Unavailable, ..Self::degraded(name, detail, fix) }
    }
}

named_enum! {
    /// How well a source works.
    Health, "one of ok, degraded or unavailable" {
        Ok = "ok",
        Degraded = "degraded",
        Unavailable = "unavailable",
    }
}

/// What passed a bound since the agent started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Losses {
    /// Bytes that found the kernel's tables full, and so are in no socket's record.
    pub overflow_bytes: u64,
    pub overflow_packets: u64,
    /// Times that conntrack events were dropped, and its table read again.
    pub conntrack_resyncs: u64,
    /// Conntrack entries of an address that had used up its share of the agent's table.
    pub conntrack_entries_dropped: u64,
    /// Times that a connection went into a summary, because its owner had used up its share.
    pub records_cut_short: u64,
    /// Changes to records that could not be written to disk.
    pub changes_not_stored: u64,
    /// DNS answers that were cut short, malformed or found no room, and so named nothing.
    pub dns_answers_skipped: u64,
    /// Questions about the cluster that no hub answered. Each is asked again.
    pub cluster_lookups_failed: u64,
}
