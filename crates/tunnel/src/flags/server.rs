//! The flags of Konnectivity's `proxy-server`.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::{ArgAction, Args};
use podwire_tls::Policy;

use super::{Shared, key_pair, path, values};
use crate::server::{IdentityCheck, Mode, ServerRules, Strategy};
use crate::shell::{Account, Front, LeaseRules, Listen, Rate, ServerConfig};

/// What Go counts as secure. Those with CBC are accepted, and never agreed on.
const CIPHER_SUITES: &str = "TLS_AES_128_GCM_SHA256 TLS_AES_256_GCM_SHA384 TLS_CHACHA20_POLY1305_SHA256 \
    TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256 TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256 \
    TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384 TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384 \
    TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256 TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256 \
    TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA \
    TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA";

#[derive(Debug, Args)]
#[command(mut_args = super::as_in_go)]
pub struct TunnelServerArgs {
    /// What clients speak
    #[arg(long, default_value = "grpc", value_parser = ["grpc", "http-connect"])]
    mode: String,
    /// A Unix socket for clients; needs --server-port=0
    #[arg(long, value_name = "PATH", default_value = "", hide_default_value = true)]
    uds_name: OsString,
    /// Remove a leftover socket first
    #[arg(long, default_value = "true")]
    delete_existing_uds_file: bool,
    /// The port for clients, with mutual TLS
    #[arg(long, value_name = "PORT", default_value = "8090")]
    server_port: u16,
    /// Its address [default: all]
    #[arg(long, value_name = "ADDR", default_value = "", hide_default_value = true)]
    server_bind_address: String,
    /// The certificate that clients are shown
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    server_cert: OsString,
    /// Its key
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    server_key: OsString,
    /// The CA of clients' certificates
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    server_ca_cert: OsString,
    /// The port for agents
    #[arg(long, value_name = "PORT", default_value = "8091")]
    agent_port: u16,
    /// Its address [default: all]
    #[arg(long, value_name = "ADDR", default_value = "", hide_default_value = true)]
    agent_bind_address: String,
    /// The certificate that agents are shown
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    cluster_cert: OsString,
    /// Its key
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    cluster_key: OsString,
    /// The CA of agents' certificates
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    cluster_ca_cert: OsString,
    /// Refuse an agent whose credential does not name its ID and all of its identifiers; false checks nothing
    /// [default: check the kinds of identifier that a node's credential names]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = values::boolean)]
    verify_agent_identity: Option<bool>,
    /// Start with neither --cluster-ca-cert nor tokens, so that anyone who reaches --agent-port can take the traffic
    #[arg(long)]
    allow_unauthenticated_agents: bool,
    /// For tokens in place of certificates: the namespace of the agents' service account
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    agent_namespace: String,
    /// That account
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    agent_service_account: String,
    /// The audience of its tokens
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    authentication_audience: String,
    /// The most token reviews a second. 0 is 5, and counts only those that fail; -1 sets no limit
    #[arg(long, value_name = "N", default_value = "0")]
    kubeconfig_qps: f64,
    /// How many may go at once under that limit; 0 is 10
    #[arg(long, value_name = "N", default_value = "0")]
    kubeconfig_burst: u32,
    /// The port for /healthz, /readyz and /metrics
    #[arg(long, value_name = "PORT", default_value = "8092")]
    health_port: u16,
    /// Its address [default: all]
    #[arg(long, value_name = "ADDR", default_value = "", hide_default_value = true)]
    health_bind_address: String,
    /// Another port for /metrics
    #[arg(long, value_name = "PORT", default_value = "8095")]
    admin_port: u16,
    /// The silence before an agent is pinged, if that is under 3s
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = values::keepalive)]
    keepalive_time: Duration,
    /// The silence before a gRPC client is pinged
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = values::keepalive)]
    frontend_keepalive_time: Duration,
    /// What agents know this server by [default: a random UUID]
    #[arg(long, value_name = "ID", env = "PROXY_SERVER_ID")]
    server_id: Option<String>,
    /// How many servers there are
    #[arg(long, value_name = "N", default_value = "1")]
    server_count: usize,
    /// How to choose an agent: default, destHost and defaultRoute, in order
    #[arg(long, value_name = "LIST", default_value = "default", value_delimiter = ',', action = ArgAction::Set)]
    proxy_strategies: Vec<String>,
    /// The cipher suites of TLS 1.2, by IANA's names
    #[arg(long, value_name = "LIST")]
    cipher_suites: Vec<String>,
    /// VersionTLS12 or VersionTLS13
    #[arg(long, value_name = "VERSION", default_value = "", hide_default_value = true)]
    tls_min_version: String,
    /// Keep a Lease, by which agents can count the servers
    #[arg(long)]
    enable_lease_controller: bool,
    /// Its labels
    #[arg(long, value_name = "KEY=VALUE,...", default_value = "k8s-app=konnectivity-server")]
    lease_label: String,
    /// How long tunnels may go on after SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = values::duration)]
    graceful_shutdown_timeout: Duration,
    /// How long a dial may take; 0 is 30s
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = values::duration)]
    backend_dial_timeout: Duration,
    #[command(flatten)]
    pub shared: Shared,
}

impl TunnelServerArgs {
    pub fn config(&self) -> anyhow::Result<ServerConfig> {
        let agent_ca = path(&self.cluster_ca_cert);
        let account = self.account()?;
        ensure!(
            agent_ca.is_none() || account.is_none(),
            "give --cluster-ca-cert or the flags for tokens, not both"
        );
        if agent_ca.is_none() && account.is_none() {
            self.check_open_door()?;
        }
        let health = listen(&self.health_bind_address, self.health_port, "--health-port")?;
        let admin = listen("", self.admin_port, "--admin-port")?;
        Ok(ServerConfig {
            rules: ServerRules {
                mode: if self.mode == "grpc" { Mode::Grpc } else { Mode::HttpConnect },
                id: values::id("--server-id", self.server_id.as_deref())?,
                count: self.server_count,
                strategies: self.strategies()?,
                keepalive: self.keepalive_time,
                link_timeout: self.shared.link_timeout,
                client_keepalive: self.frontend_keepalive_time,
                dial_timeout: Some(self.backend_dial_timeout).filter(|timeout| !timeout.is_zero()),
                identity_check: match self.verify_agent_identity {
                    Some(true) => IdentityCheck::Strict,
                    Some(false) => IdentityCheck::Off,
                    None => IdentityCheck::WhereNamed,
                },
            },
            common: self.shared.common(health, (admin.port, admin.flag))?,
            front: self.front()?,
            agents: listen(&self.agent_bind_address, self.agent_port, "--agent-port")?,
            own: key_pair("cluster", &self.cluster_cert, &self.cluster_key)?
                .context("agents always use TLS: give --cluster-cert and --cluster-key")?,
            agent_ca,
            account,
            policy: self.policy()?,
            lease: self.enable_lease_controller.then(|| self.lease()).transpose()?,
            grace: self.graceful_shutdown_timeout,
        })
    }

    /// For a server that has no way to authenticate agents.
    fn check_open_door(&self) -> anyhow::Result<()> {
        let danger = format!("anyone who reaches port {} can take the cluster's traffic", self.agent_port);
        let cure =
            "--cluster-ca-cert, or --agent-namespace, --agent-service-account and --authentication-audience";
        ensure!(self.verify_agent_identity != Some(true), "--verify-agent-identity needs {cure}");
        ensure!(
            self.allow_unauthenticated_agents,
            "agents cannot be authenticated, so {danger}: give {cure}. If something else guards that port, give \
             --allow-unauthenticated-agents"
        );
        tracing::warn!("AGENTS ARE NOT AUTHENTICATED: {danger}");
        Ok(())
    }

    fn front(&self) -> anyhow::Result<Front> {
        let own = key_pair("server", &self.server_cert, &self.server_key)?;
        Ok(match (path(&self.uds_name), own, path(&self.server_ca_cert)) {
            (Some(path), None, None) => {
                ensure!(self.server_port == 0, "--uds-name needs --server-port=0");
                Front::Unix { path, replaces_file: self.delete_existing_uds_file }
            }
            (Some(_), ..) => {
                bail!("a Unix socket has no TLS: drop --server-cert, --server-key and --server-ca-cert")
            }
            (None, Some(own), Some(client_ca)) => Front::Tls {
                listen: listen(&self.server_bind_address, self.server_port, "--server-port")?,
                own,
                client_ca,
            },
            (None, ..) => {
                bail!("for clients, give --uds-name, or --server-cert, --server-key and --server-ca-cert")
            }
        })
    }

    fn account(&self) -> anyhow::Result<Option<Account>> {
        let parts = [&self.agent_namespace, &self.agent_service_account, &self.authentication_audience];
        if parts.iter().all(|part| part.is_empty()) {
            return Ok(None);
        }
        ensure!(
            parts.iter().all(|part| !part.is_empty()),
            "give --agent-namespace, --agent-service-account and --authentication-audience together"
        );
        let rate = Rate::new(self.kubeconfig_qps, self.kubeconfig_burst);
        let [namespace, name, audience] = parts.map(String::clone);
        Ok(Some(Account { namespace, name, audience, rate }))
    }

    fn strategies(&self) -> anyhow::Result<Vec<Strategy>> {
        let names: Vec<_> = values::items(&self.proxy_strategies).collect();
        let find = |name: &str| Strategy::ALL.into_iter().find(|strategy| strategy.name() == name);
        let strategies =
            names.into_iter().map(find).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty());
        strategies.with_context(|| {
            format!(
                "--proxy-strategies: {:?} is not a list of default, destHost and defaultRoute",
                self.proxy_strategies.join(",")
            )
        })
    }

    fn policy(&self) -> anyhow::Result<Policy> {
        let suites: Vec<_> = values::items(&self.cipher_suites).map(str::to_owned).collect();
        if let Some(name) = suites.iter().find(|name| !CIPHER_SUITES.split_whitespace().any(|it| it == *name))
        {
            bail!(
                "--cipher-suites: {name:?} is unknown or insecure; use one such as TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"
            );
        }
        match self.tls_min_version.as_str() {
            "" | "VersionTLS12" | "VersionTLS13" => {}
            "VersionTLS10" | "VersionTLS11" => {
                tracing::warn!("--tls-min-version: nothing below TLS 1.2 is spoken")
            }
            other => bail!("--tls-min-version: {other:?} is not VersionTLS12 or VersionTLS13"),
        }
        let policy = Policy { only_tls13: self.tls_min_version == "VersionTLS13", suites };
        if !policy.only_tls13 && !policy.allows_tls12() {
            tracing::warn!(
                "--cipher-suites names none with GCM or ChaCha20 for TLS 1.2, so peers need TLS 1.3"
            );
        }
        Ok(policy)
    }

    fn lease(&self) -> anyhow::Result<LeaseRules> {
        let label = |item: &str| {
            let (key, value) =
                item.split_once('=').filter(|(key, value)| !key.is_empty() && !value.contains('='))?;
            Some((key.trim().to_owned(), value.trim().to_owned()))
        };
        // With no labels, every expired Lease in the namespace would be deleted.
        let labels = self.lease_label.split(',').map(label).collect::<Option<_>>();
        let labels =
            labels.with_context(|| format!("--lease-label: {:?} is not KEY=VALUE,...", self.lease_label))?;
        Ok(LeaseRules { namespace: self.shared.lease_namespace.clone(), labels })
    }
}

fn listen(host: &str, port: u16, flag: &'static str) -> anyhow::Result<Listen> {
    ensure!((1024..=49151).contains(&port), "{flag}: {port} is not a port from 1024 to 49151");
    Ok(Listen { host: host.to_owned(), port, flag })
}
