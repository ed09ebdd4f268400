//! Konnectivity's flags, and the configuration that they give.

mod agent;
mod server;
mod values;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{bail, ensure};
use clap::{Arg, ArgAction, Args, Subcommand};
use podwire_tls::KeyPair;
use tracing::level_filters::LevelFilter;

pub use self::agent::TunnelAgentArgs;
pub use self::server::TunnelServerArgs;
use crate::shell::{Common, Listen};

const GO_ONLY: &str = "Accepted for Konnectivity's manifests, and without effect";

const HELP: &str = "\
An error is exit status 1, as with Konnectivity.

Example, beside kube-apiserver and then on each node:
  podwire tunnel server --uds-name=/run/konnectivity.sock --server-port=0 \\
    --cluster-cert=server.crt --cluster-key=server.key --cluster-ca-cert=ca.crt
  podwire tunnel agent --proxy-server-host=control.example --ca-cert=ca.crt \\
    --agent-cert=agent.crt --agent-key=agent.key

And in kube-apiserver's --egress-selector-config-file:
  apiVersion: apiserver.k8s.io/v1beta1
  kind: EgressSelectorConfiguration
  egressSelections:
    - name: cluster
      connection: {proxyProtocol: GRPC, transport: {uds: {udsName: /run/konnectivity.sock}}}";

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Tunnel {
    /// Take the API server's connections, and pass them to agents [alias: proxy-server]
    #[command(args_override_self = true, after_help = HELP)]
    Server(Box<TunnelServerArgs>),
    /// Dial the servers, and make connections for them [alias: proxy-agent]
    #[command(args_override_self = true, after_help = HELP)]
    Agent(Box<TunnelAgentArgs>),
}

/// A boolean may stand alone or take `=VALUE`, and a value may begin with a dash.
fn as_in_go(flag: Arg) -> Arg {
    if !matches!(flag.get_action(), ArgAction::SetTrue) {
        return flag.allow_negative_numbers(true);
    }
    let default = flag.get_default_values().first().cloned().unwrap_or("false".into());
    let flag = flag.action(ArgAction::Set).num_args(0..=1).require_equals(true).value_name("BOOL");
    flag.default_value(default).default_missing_value("true").value_parser(values::boolean)
}

#[derive(Debug, Args)]
pub struct Shared {
    /// A TOML file with any of these flags as keys. A flag, or else its PODWIRE_ variable, wins over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The address of the admin port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1")]
    admin_bind_address: String,
    /// How to reach the API server [default: the pod's service account]
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    kubeconfig: OsString,
    /// Where the servers' Leases are
    #[arg(long, value_name = "NAME", default_value = "kube-system")]
    lease_namespace: String,
    /// The silence after which open tunnels are cut. An agent applies it only to a podwire server
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = values::positive_duration)]
    link_timeout: std::time::Duration,
    /// Append a line of JSON for each tunnel; - is standard output
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    access_log: OsString,
    /// How much to log: 5 and above add debugging
    #[arg(short, long, value_name = "LEVEL", default_value = "4")]
    v: i32,
    /// Answer under /debug/pprof/ that there are no profiles
    #[arg(long)]
    enable_profiling: bool,
    #[command(flatten)]
    go_only: GoOnly,
}

#[derive(Debug, Args)]
#[command(next_help_heading = GO_ONLY)]
struct GoOnly {
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(1..))]
    xfr_channel_size: Option<i64>,
    #[arg(long)]
    warn_on_channel_limit: bool,
    #[arg(long, value_name = "TYPE")]
    kube_api_content_type: Option<String>,
    #[arg(long)]
    enable_contention_profiling: bool,
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = ArgAction::Set)]
    vmodule: Vec<String>,
    #[arg(long, default_value = "true")]
    logtostderr: bool,
    #[arg(long)]
    alsologtostderr: bool,
    #[arg(long, value_name = "SEVERITY")]
    stderrthreshold: Option<String>,
    #[arg(long, value_name = "SEVERITY")]
    alsologtostderrthreshold: Option<String>,
    #[arg(long, default_value = "true", alias = "legacy_stderr_threshold_behavior")]
    legacy_stderr_threshold_behavior: bool,
    #[arg(long, value_name = "DIR", alias = "log_dir")]
    log_dir: Option<OsString>,
    #[arg(long, value_name = "FILE", alias = "log_file")]
    log_file: Option<OsString>,
    #[arg(long, value_name = "MB", alias = "log_file_max_size")]
    log_file_max_size: Option<u64>,
    #[arg(long, alias = "one_output")]
    one_output: bool,
    #[arg(long, alias = "add_dir_header")]
    add_dir_header: bool,
    #[arg(long, alias = "skip_headers")]
    skip_headers: bool,
    #[arg(long, alias = "skip_log_headers")]
    skip_log_headers: bool,
    #[arg(long, value_name = "FILE:LINE", alias = "log_backtrace_at")]
    log_backtrace_at: Option<String>,
}

impl Shared {
    pub fn log_level(&self) -> LevelFilter {
        if self.v >= 5 { LevelFilter::DEBUG } else { LevelFilter::INFO }
    }

    fn common(&self, health: Listen, (port, flag): (u16, &'static str)) -> anyhow::Result<Common> {
        ensure!(
            self.enable_profiling || !self.go_only.enable_contention_profiling,
            "--enable-contention-profiling needs --enable-profiling"
        );
        if !self.go_only.logtostderr {
            tracing::warn!(
                "--logtostderr=false has no effect: the log goes to standard error, and to no file"
            );
        }
        Ok(Common {
            health,
            admin: Listen { host: self.admin_bind_address.clone(), port, flag },
            has_profiling: self.enable_profiling,
            kubeconfig: path(&self.kubeconfig),
            access_log: path(&self.access_log),
        })
    }
}

/// Tools pass every flag, with an empty value for none.
fn path(value: &OsString) -> Option<PathBuf> {
    (!value.is_empty()).then(|| value.into())
}

/// The files of `--NAME-cert` and `--NAME-key`.
fn key_pair(name: &str, certificate: &OsString, key: &OsString) -> anyhow::Result<Option<KeyPair>> {
    match (path(certificate), path(key)) {
        (Some(certificate), Some(key)) => Ok(Some(KeyPair { certificate, key })),
        (None, None) => Ok(None),
        _ => bail!("give --{name}-cert and --{name}-key together"),
    }
}
