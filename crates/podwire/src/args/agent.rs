//! The agent's settings. Each is defined here alone: `config` gives it a variable and a key.

use std::net::{Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args};
use podwire_api::HubUrl;
use podwire_ident::Template;
use podwire_model::{NamedRange, ParseError, PublicAddress};
use tracing::level_filters::LevelFilter;

use super::exports::ExportArgs;
use crate::units;

pub(crate) const DEFAULT_DATA_DIR: &str = "/var/lib/podwire";

#[derive(Debug, Args)]
pub(crate) struct AgentArgs {
    /// A TOML file with these flags as its keys
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the history is kept
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    pub(crate) data_dir: PathBuf,
    /// The container runtime's socket, or none [default: containerd's, CRI-O's or k3s's]
    #[arg(long, value_name = "SOCKET", value_parser = cri)]
    pub(crate) cri: Option<String>,
    /// The cgroup whose sockets are counted [default: the cgroup2 mount]
    #[arg(long, value_name = "DIR")]
    pub(crate) cgroup: Option<PathBuf>,
    /// The journals of `podwire net`, which name its workloads
    #[arg(long, value_name = "DIR", default_value = "/var/lib/podwire/net")]
    pub(crate) state_dir: PathBuf,
    /// The node's Nomad agent, which is asked only about allocations that are seen here; or none
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:4646", value_parser = super::net::nomad)]
    pub(crate) nomad: String,
    /// A file with a Nomad token that may read jobs
    #[arg(long, value_name = "FILE")]
    pub(crate) nomad_token_file: Option<PathBuf>,
    /// This node's name in records [default: the host name]
    #[arg(long, value_name = "NAME", value_parser = node_name)]
    pub(crate) node_name: Option<String>,
    /// Read conntrack from a table such as /proc/net/nf_conntrack, where netlink is refused
    #[arg(long, value_name = "FILE")]
    pub(crate) conntrack_file: Option<PathBuf>,
    /// A writable mount of /proc/sys/net/netfilter, for a container that is not privileged
    #[arg(long, value_name = "DIR")]
    pub(crate) conntrack_settings: Option<PathBuf>,
    /// Load no eBPF, and work from conntrack alone
    #[arg(long, value_name = "BOOL", value_parser = switch, action = ArgAction::Set, num_args = 0..=1)]
    #[arg(require_equals = true, default_missing_value = "true", default_value = "false")]
    #[arg(hide_default_value = true)]
    pub(crate) no_ebpf: bool,
    /// How long the history is kept
    #[arg(long, value_name = "DURATION", default_value = "14d", value_parser = at_least("1s"))]
    #[arg(allow_hyphen_values = true)]
    pub(crate) retention: Duration,
    /// The most that the history may take on disk
    #[arg(long, value_name = "SIZE", default_value = "8GiB", value_parser = disk_size)]
    #[arg(allow_hyphen_values = true)]
    pub(crate) max_disk: u64,
    /// The silence after which a flow that has no close, such as UDP's, has ended
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = at_least("1s"))]
    #[arg(allow_hyphen_values = true)]
    pub(crate) idle_timeout: Duration,
    /// How often `flows -f` gets a busy connection
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = at_least("100ms"))]
    #[arg(allow_hyphen_values = true)]
    pub(crate) report_interval: Duration,
    /// The size of each kernel table, from 64 to 4194304
    #[arg(long, value_name = "N", default_value = "65536", value_parser = between(64, 4_194_304))]
    #[arg(allow_hyphen_values = true)]
    pub(crate) table_rows: u32,
    /// The memory that the agent keeps within, which sets how many connections it tells apart
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = memory_size)]
    #[arg(allow_hyphen_values = true)]
    pub(crate) max_memory: u64,

    /// The most open connections that the agent tells apart [default: what --max-memory holds]
    #[arg(long, value_name = "N", value_parser = between(1, u32::MAX))]
    #[arg(allow_hyphen_values = true)]
    pub(crate) max_connections: Option<u32>,

    /// Watch Kubernetes with this file: the whole cluster, or with --hub this node's pods alone
    #[arg(long, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// A hub to ask about other nodes, and to answer; repeatable
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    pub(crate) hub: Vec<HubUrl>,
    /// The CA of the hub's certificate [default: the cluster's]
    #[arg(long, value_name = "FILE")]
    pub(crate) hub_ca: Option<PathBuf>,
    /// A token for the hub [default: the kubeconfig's credentials, or the pod's]
    #[arg(long, value_name = "FILE")]
    pub(crate) hub_token_file: Option<PathBuf>,
    /// A client certificate for the hub
    #[arg(long, value_name = "FILE")]
    pub(crate) hub_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE")]
    pub(crate) hub_key: Option<PathBuf>,
    /// The cluster's name in records
    #[arg(long, value_name = "NAME", value_parser = node_name)]
    pub(crate) cluster_name: Option<String>,
    /// A name for addresses outside the cluster, such as 10.20.0.0/16=orders-db; repeatable
    #[arg(long, value_name = "CIDR=NAME[@ZONE]", value_delimiter = ',')]
    pub(crate) range: Vec<NamedRange>,
    /// A cloud's public address and the node's own behind it; repeatable
    #[arg(long, value_name = "OUTSIDE=INSIDE", value_delimiter = ',')]
    pub(crate) public_address: Vec<PublicAddress>,
    /// Answer ident (RFC 1413) here, such as [::]:113; repeatable
    #[arg(long, value_name = "ADDR:PORT", value_delimiter = ',', value_parser = listen_address)]
    pub(crate) ident_listen: Vec<SocketAddr>,
    /// What ident says of an owner: text with {token}, {namespace}, {name}, {workload},
    /// {container}, {process} or {uid}. A config file can add [[ident-rule]] tables
    #[arg(long, value_name = "TEMPLATE", default_value = "{token}")]
    pub(crate) ident_reply: Template,
    /// How long an ident client may take over a query
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = at_least("100ms"))]
    #[arg(allow_hyphen_values = true)]
    pub(crate) ident_timeout: Duration,
    /// The most ident clients at once
    #[arg(long, value_name = "N", default_value = "256", value_parser = between(1, 65536))]
    #[arg(allow_hyphen_values = true)]
    pub(crate) ident_max_connections: u32,
    /// The most from one address, or one IPv6 /64
    #[arg(long, value_name = "N", default_value = "128", value_parser = between(1, 65536))]
    #[arg(allow_hyphen_values = true)]
    pub(crate) ident_max_per_source: u32,
    /// off, error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info", value_parser = log_level)]
    pub(crate) log_level: LevelFilter,
    #[command(flatten)]
    pub(crate) exports: Box<ExportArgs>,
}

fn cri(text: &str) -> Result<String, ParseError> {
    let path = text.strip_prefix("unix://").or_else(|| text.strip_prefix("unix:")).unwrap_or(text);
    if path.is_empty() || path.contains("://") {
        return Err(ParseError::new(text, "a socket such as /run/containerd/containerd.sock, or none"));
    }
    Ok(path.to_owned())
}

/// A port alone is that port of every address.
pub(super) fn listen_address(text: &str) -> Result<SocketAddr, ParseError> {
    let text = text.trim();
    let everywhere =
        text.strip_prefix(':').unwrap_or(text).parse().map(|port: u16| (Ipv6Addr::UNSPECIFIED, port).into());
    everywhere
        .or_else(|_| text.parse())
        .map_err(|_| ParseError::new(text, "an address and a port, such as 0.0.0.0:7443 or [::]:113"))
}

fn node_name(text: &str) -> Result<String, ParseError> {
    let name = text.trim();
    let fits = (1..=253).contains(&name.len()) && !name.contains(char::is_control);
    fits.then(|| name.to_owned()).ok_or_else(|| ParseError::new(text, "a name of 1 to 253 printable bytes"))
}

fn switch(text: &str) -> Result<bool, ParseError> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(ParseError::new(text, "true or false")),
    }
}

pub(super) fn at_least(least: &'static str) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text| match units::parse_duration(text) {
        Some(duration) if Some(duration) >= units::parse_duration(least) => Ok(duration),
        Some(_) => Err(format!("{text:?} is too short: the least is {least}")),
        None => Err(ParseError::new(text, "a duration such as 30s, 2m, 1h30m or 14d").to_string()),
    }
}

pub(super) fn between(least: u32, most: u32) -> impl Fn(&str) -> Result<u32, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| format!("{text:?} is not a whole number from {least} to {most}"))
    }
}

/// The floor catches a number whose unit was forgotten, which would erase the history.
pub(super) fn disk_size(text: &str) -> Result<u64, ParseError> {
    let size = units::parse_size(text).filter(|size| *size >= 1 << 20);
    size.ok_or_else(|| ParseError::new(text, "a size of 1MiB or more, such as 500MB or 8GiB"))
}

fn memory_size(text: &str) -> Result<u64, ParseError> {
    let size = units::parse_size(text).filter(|size| *size >= 128 << 20);
    size.ok_or_else(|| ParseError::new(text, "a size of 128MiB or more, such as 512MiB or 1GiB"))
}

pub(super) fn log_level(text: &str) -> Result<LevelFilter, ParseError> {
    let name = text.trim().to_ascii_lowercase().replace("warning", "warn");
    let level = name.parse().ok().filter(|_| name.starts_with(char::is_alphabetic));
    level.ok_or_else(|| ParseError::new(text, "one of off, error, warn, info, debug or trace"))
}
