//! The arguments of `cost`, `health` and `policy`.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::{Filters, HubAccess, Reading};

// Which history, and how much of it. A doc comment here would replace the commands' help.
#[derive(Debug, Args)]
pub(crate) struct Past {
    /// The start of the window [default: that of the history]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub(crate) since: Option<String>,
    /// The end of the window [default: now]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub(crate) until: Option<String>,
    #[command(flatten)]
    pub(crate) reading: Reading,
    #[command(flatten)]
    pub(crate) hub: HubAccess,
}

#[derive(Debug, Args)]
pub(crate) struct CostArgs {
    /// TOML, with lines such as cross-zone = 0.02 [default: bytes alone]
    #[arg(long, value_name = "FILE")]
    pub(crate) prices: Option<PathBuf>,
    /// A calendar month in the zone of --tz, such as 2026-12 or 'last month'
    #[arg(long, conflicts_with_all = ["since", "until"])]
    pub(crate) month: Option<String>,
    /// namespace, workload, label:KEY, dns, or any other field of `flows`
    #[arg(long, value_name = "FIELD,...", default_value = "namespace")]
    pub(crate) group_by: Vec<String>,
    #[command(flatten)]
    pub(crate) filters: Filters,
    #[command(flatten)]
    pub(crate) past: Past,
}

#[derive(Debug, Args)]
#[command(mut_arg("since", |arg| arg.help("The start of the window [default: 15m before its end]")))]
pub(crate) struct HealthArgs {
    /// NetworkPolicies to hold dropped connections against, or - for standard input [default: those that a hub lists]
    #[arg(long, value_name = "FILE")]
    pub(crate) policies: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) past: Past,
    #[command(flatten)]
    pub(crate) filters: Filters,
}

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub(crate) enum Policy {
    /// Print policies that allow what a namespace's pods have done, and nothing else
    Generate(GenerateArgs),
    /// List the connections that policies would have blocked, and exit with 1 if there are any, or 3 if unsure
    Check(CheckArgs),
}

#[derive(Debug, Args)]
#[command(mut_arg("namespace", |arg| arg.required(true).help("The namespace to write them for")))]
pub(crate) struct GenerateArgs {
    /// Allow all UDP that got no answer, even what looks like a scan
    #[arg(long)]
    pub(crate) unanswered_udp: bool,
    /// Search for the outside addresses of a rule however many they are
    #[arg(long)]
    pub(crate) thorough: bool,
    #[command(flatten)]
    pub(crate) filters: Filters,
    #[command(flatten)]
    pub(crate) past: Past,
}

#[derive(Debug, Args)]
pub(crate) struct CheckArgs {
    /// YAML or JSON manifests, or - for standard input
    pub(crate) file: PathBuf,
    /// The namespace of policies that name none
    #[arg(short, long, default_value = "default")]
    pub(crate) namespace: String,
    /// Also replay UDP that got no answer
    #[arg(long)]
    pub(crate) unanswered_udp: bool,
    #[command(flatten)]
    pub(crate) past: Past,
}

pub(super) const COST_HELP: &str = "\
Examples:
  podwire cost
  podwire cost --prices prices.toml --since 7d --group-by workload
  podwire cost --group-by label:team,dns -o csv";

pub(super) const HEALTH_HELP: &str = "\
Examples:
  podwire health
  podwire health -n shop --since 1h
  kubectl get networkpolicies -A -o yaml | podwire health --policies -";

pub(super) const POLICY_HELP: &str = "\
Examples:
  podwire policy generate -n shop >shop.yaml
  podwire policy check shop.yaml --since 1d
  kubectl get networkpolicies -A -o yaml | podwire policy check -";
