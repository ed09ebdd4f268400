//! `podwire agent`: names and counts every connection on a node.
//!
//! Three things run side by side. The *engine* thread reads the kernel in rounds and feeds the
//! tracker. The *recorder* thread writes what the rounds report to disk. An async runtime serves the
//! API and keeps the directory fresh. The compactor and each exporter have a thread too. None of them
//! waits for another.
//!
//! Internal to podwire: its items may change in any release.

#![forbid(unsafe_code)]

mod archive;
mod attachments;
mod backend;
mod budget;
mod cluster;
mod compaction;
mod counter;
mod engine;
mod exports;
mod flowtables;
mod history;
mod ident;
mod live;
mod other_nat;
mod recorder;
mod rounds;
mod start;
mod translator;

use std::io;
use std::path::PathBuf;
use std::time::Duration;

pub use archive::open_history;
pub use budget::connections_within;
pub use exports::ExportConfig;
use podwire_api::{Credentials, HubUrl};
use podwire_model::{NamedRange, PublicAddress};

/// The agent's settings. `docs/commands.md` explains each.
#[derive(Clone, Debug)]
pub struct Config {
    pub socket: PathBuf,
    pub data_dir: PathBuf,
    pub cri: Cri,
    pub cgroup: Option<PathBuf>,
    pub net_state_dir: PathBuf,
    /// A host and a port.
    pub nomad: Option<String>,
    pub nomad_token_file: Option<PathBuf>,
    pub node_name: Option<String>,
    pub conntrack_file: Option<PathBuf>,
    pub conntrack_settings: Option<PathBuf>,
    pub ebpf: bool,
    pub retention: Duration,
    pub max_disk: u64,
    pub idle_timeout: Duration,
    pub report_interval: Duration,
    pub table_rows: u32,
    pub max_connections: usize,
    pub cluster_name: Option<String>,
    pub hubs: Vec<HubUrl>,
    /// Its kubeconfig also leads to the API server.
    pub credentials: Credentials,
    pub ranges: Vec<NamedRange>,
    pub public_addresses: Vec<PublicAddress>,
    /// With no address to listen on, there is no ident server.
    pub ident: podwire_ident::Settings,
    pub exports: ExportConfig,
}

/// Where the container runtime is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cri {
    /// At whichever of the usual sockets answers.
    Find,
    At(PathBuf),
    Off,
}

/// Why the agent could not start or go on. The text is one line, with the cure.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(
        "the agent can see no connections: {ebpf}; and {conntrack}; run it as root in the node's network namespace"
    )]
    Blind { ebpf: String, conntrack: String },
    #[error("{0}; give --conntrack-file a table such as /proc/net/nf_conntrack")]
    ConntrackFile(podwire_kernel::Error),
    #[error("{0}; allow the agent to use netlink sockets")]
    Addresses(podwire_kernel::Error),
    #[error(transparent)]
    Cgroup(podwire_directory::Error),
    #[error(transparent)]
    Store(#[from] podwire_store::Error),
    #[error(transparent)]
    Api(#[from] podwire_api::Error),
    #[error(transparent)]
    Kubernetes(#[from] podwire_kube::Error),
    #[error(transparent)]
    Ident(#[from] podwire_ident::Error),
    #[error(transparent)]
    Export(#[from] podwire_export::Failure),
    #[error("cannot start the agent's threads: {0}; raise its limits on processes and open files")]
    Threads(#[from] io::Error),
    #[error("the last records did not reach {} in time, and will show as a gap; check its disk", .0.display())]
    DiskStalled(PathBuf),
    #[error("the agent's {0} thread failed, which is a bug; please report it with the lines above")]
    Crashed(&'static str),
}

/// Runs the agent until it gets SIGTERM, SIGINT or SIGHUP, and then writes what it holds.
pub fn run(config: Config) -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_name("podwire-api")
        .enable_all()
        .build()?;
    let result = runtime.block_on(start::serve(config));
    // A query that is stuck on the disk must not hold up the exit.
    runtime.shutdown_timeout(Duration::from_secs(1));
    result
}
