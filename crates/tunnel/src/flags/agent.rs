//! The flags of Konnectivity's `proxy-agent`.

use std::ffi::OsString;
use std::net::Ipv6Addr;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{ArgAction, Args};

use super::{GO_ONLY, Shared, key_pair, path, values};
use crate::agent::{AgentRules, Allowed, CountSource, Search};
use crate::shell::{AgentConfig, Listen};
use crate::wire::split_address;

const MAX_SERVERS: usize = 64;

#[derive(Debug, Args)]
#[command(mut_args = super::as_in_go)]
pub struct TunnelAgentArgs {
    /// Where the servers are: one HOST[:PORT], or a comma list of them
    #[arg(long, value_name = "LIST", default_value = "127.0.0.1", value_delimiter = ',', action = ArgAction::Set)]
    proxy_server_host: Vec<String>,
    /// The port of each host that names none
    #[arg(long, value_name = "PORT", default_value = "8091", value_parser = clap::value_parser!(u16).range(1..))]
    proxy_server_port: u16,
    /// The CA of the servers' certificates
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    ca_cert: OsString,
    /// The certificate that servers are shown
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    agent_cert: OsString,
    /// Its key
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    agent_key: OsString,
    /// The token that servers are shown
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    service_account_token_path: OsString,
    /// ALPN names to offer before h2
    #[arg(long, value_name = "LIST")]
    alpn_proto: Vec<String>,
    /// What servers know this agent by [default: a random UUID]
    #[arg(long, value_name = "ID", env = "PROXY_AGENT_ID")]
    agent_id: Option<String>,
    /// What it is chosen for, such as host=n1&ipv4=192.0.2.7&cidr=10.244.1.0/24&default-route=true
    #[arg(long, value_name = "QUERY", default_value = "", hide_default_value = true)]
    agent_identifiers: String,
    /// Dial only these addresses and ranges [default: any but loopback, link-local and clouds' metadata]
    #[arg(long, value_name = "LIST")]
    allowed_ranges: Vec<String>,
    /// Dial only these ports, such as 10250,8000-8999 [default: any]
    #[arg(long, value_name = "LIST")]
    allowed_ports: Vec<String>,
    /// The port for /healthz, /readyz and /metrics
    #[arg(long, value_name = "PORT", default_value = "8093", value_parser = clap::value_parser!(u16).range(1..))]
    health_server_port: u16,
    /// Its address [default: all]
    #[arg(long, value_name = "ADDR", default_value = "", hide_default_value = true)]
    health_server_host: String,
    /// A port whose /metrics leads to the health port
    #[arg(long, value_name = "PORT", default_value = "8094", value_parser = clap::value_parser!(u16).range(1..))]
    admin_server_port: u16,
    /// The pause between attempts to reach a server
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = values::positive_duration)]
    sync_interval: Duration,
    /// The longest pause after failures
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = values::positive_duration)]
    sync_interval_cap: Duration,
    /// Look for more servers at every interval. Without it, only podwire's are looked for, at every 30th
    #[arg(long)]
    sync_forever: bool,
    /// The silence before Konnectivity's own server is pinged; at least 35s
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = values::keepalive)]
    keepalive_time: Duration,
    /// Count the servers by their Leases
    #[arg(long)]
    count_server_leases: bool,
    /// Which Leases
    #[arg(
        long,
        value_name = "SELECTOR",
        default_value = "k8s-app=konnectivity-server",
        alias = "lease-label"
    )]
    lease_label_selector: String,
    /// With max, the servers' own count wins where it is larger than that of the Leases
    #[arg(long, value_name = "SOURCE", default_value = "default", value_parser = ["default", "max", ""])]
    #[arg(hide_possible_values = true)]
    server_count_source: String,
    #[arg(long, value_name = "DURATION", value_parser = values::duration, help_heading = GO_ONLY)]
    probe_interval: Option<Duration>,
    #[command(flatten)]
    pub shared: Shared,
}

impl TunnelAgentArgs {
    pub fn config(&self) -> anyhow::Result<AgentConfig> {
        ensure!(
            self.sync_interval <= self.sync_interval_cap,
            "--sync-interval is longer than --sync-interval-cap"
        );
        ensure!(
            values::is_metadata(&self.agent_identifiers),
            "--agent-identifiers: give only printable ASCII"
        );
        let protocols: Vec<_> = values::items(&self.alpn_proto).map(str::to_owned).collect();
        ensure!(protocols.iter().all(|name| name.len() < 256), "--alpn-proto: a name has at most 255 bytes");
        let count = match (self.count_server_leases, self.server_count_source.as_str()) {
            (false, _) => CountSource::Servers,
            (true, "max") => CountSource::Max,
            (true, _) => CountSource::Leases,
        };
        let (host, port) = (self.health_server_host.clone(), self.health_server_port);
        let health = Listen { host, port, flag: "--health-server-port" };
        let ranges = values::items(&self.allowed_ranges).map(values::range).collect::<Result<_, _>>();
        let ports = values::items(&self.allowed_ports).map(values::ports).collect::<Result<_, _>>();
        let allowed =
            Allowed { ranges: ranges.context("--allowed-ranges")?, ports: ports.context("--allowed-ports")? };
        // An empty list is most likely a variable that was not set, and must not lift the limit unseen.
        ensure!(
            allowed.ranges.is_empty() == self.allowed_ranges.is_empty(),
            "--allowed-ranges is empty; give some, or omit it"
        );
        ensure!(
            allowed.ports.is_empty() == self.allowed_ports.is_empty(),
            "--allowed-ports is empty; omit it to allow any"
        );
        Ok(AgentConfig {
            rules: AgentRules {
                servers: self.servers()?,
                id: values::id("--agent-id", self.agent_id.as_deref())?,
                identifiers: self.agent_identifiers.clone(),
                search: Search {
                    interval: self.sync_interval,
                    cap: self.sync_interval_cap,
                    forever: self.sync_forever,
                    count,
                },
                keepalive: self.keepalive_time,
                link_timeout: self.shared.link_timeout,
                allowed,
            },
            common: self.shared.common(health, (self.admin_server_port, "--admin-server-port"))?,
            ca: path(&self.ca_cert).context("servers always use TLS: give --ca-cert")?,
            own: key_pair("agent", &self.agent_cert, &self.agent_key)?,
            token: path(&self.service_account_token_path),
            protocols,
            leases: (self.count_server_leases)
                .then(|| (self.shared.lease_namespace.clone(), self.lease_label_selector.clone())),
        })
    }

    fn servers(&self) -> anyhow::Result<Vec<String>> {
        let with_port = |host: &str| {
            let address = match host.parse::<Ipv6Addr>() {
                Ok(address) => format!("[{address}]:{}", self.proxy_server_port),
                Err(_) if split_address(host).is_some() => host.to_owned(),
                Err(_) => format!("{host}:{}", self.proxy_server_port),
            };
            let is_plain = |(name, _): (&str, u16)| {
                name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c))
            };
            ensure!(
                split_address(&address).is_some_and(is_plain),
                "--proxy-server-host: {host:?} is not HOST or HOST:PORT"
            );
            Ok(address)
        };
        let hosts = values::items(&self.proxy_server_host);
        let servers = hosts.map(with_port).collect::<anyhow::Result<Vec<_>>>()?;
        ensure!(
            (1..=MAX_SERVERS).contains(&servers.len()),
            "--proxy-server-host: give 1 to {MAX_SERVERS} hosts"
        );
        Ok(servers)
    }
}
