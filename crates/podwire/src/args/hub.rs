//! The hub's settings, and the flags with which a command asks one.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use podwire_api::HubUrl;
use podwire_hub::ObjectName;
use podwire_model::{NamedRange, Selector};
use tracing::level_filters::LevelFilter;

use super::agent::listen_address;
use crate::units;

/// An agent gives up on a question after this long.
const LONGEST_NODE_TIMEOUT: Duration = Duration::from_secs(8);

const AGENT_NODES: &str =
    "kubernetes.io/os!=windows,eks.amazonaws.com/compute-type!=fargate,type!=virtual-kubelet";

// None is required here, since `config` may find it elsewhere.
#[derive(Debug, Args)]
pub(crate) struct HubArgs {
    /// A TOML file with these flags as its keys
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where agents and users reach it
    #[arg(long, value_name = "ADDR:PORT", default_value = "[::]:7443", value_parser = listen_address)]
    pub(crate) listen: SocketAddr,
    /// Its certificate, as PEM; read again when it changes
    #[arg(long, value_name = "FILE")]
    pub(crate) tls_cert: Option<PathBuf>,
    /// The certificate's key
    #[arg(long, value_name = "FILE")]
    pub(crate) tls_key: Option<PathBuf>,
    /// A Secret with its certificate, in the place of those files; it fills an empty one, for NAME.NAMESPACE.svc
    #[arg(long, value_name = "NAMESPACE/NAME")]
    pub(crate) tls_secret: Option<ObjectName>,
    /// A ConfigMap in which it keeps that Secret's ca.crt; repeatable
    #[arg(long, value_name = "NAMESPACE/NAME", value_delimiter = ',')]
    pub(crate) publish_ca: Vec<ObjectName>,
    /// An empty Secret in which it makes a `token`, for agents' --metrics-token-file
    #[arg(long, value_name = "NAMESPACE/NAME")]
    pub(crate) metrics_secret: Option<ObjectName>,
    /// A RoleBinding whose subjects it keeps equal to those who may view flows; repeatable
    #[arg(long, value_name = "NAMESPACE/NAME", value_delimiter = ',')]
    pub(crate) viewers_binding: Vec<ObjectName>,
    /// The ConfigMap in which it remembers the cluster's nodes
    #[arg(long, value_name = "NAMESPACE/NAME", default_value = "podwire/podwire-roster")]
    pub(crate) roster: ObjectName,
    /// The nodes that can have an agent, as a label selector; repeat it for alternatives
    #[arg(long, value_name = "SELECTOR", default_value = AGENT_NODES)]
    pub(crate) agent_nodes: Vec<Selector>,
    /// The cluster to watch [default: in a pod, its own]
    #[arg(long, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The CA of clients' certificates; in a cluster, trusted beside the cluster's own
    #[arg(long, value_name = "FILE")]
    pub(crate) client_ca: Option<PathBuf>,
    /// A name for addresses outside the cluster, such as 10.20.0.0/16=orders-db; repeatable
    #[arg(long, value_name = "CIDR=NAME[@ZONE]", value_delimiter = ',')]
    pub(crate) range: Vec<NamedRange>,
    /// The prices of the bill on its page, as `cost` takes them
    #[arg(long, value_name = "FILE")]
    pub(crate) prices: Option<PathBuf>,
    /// How long an agent has to answer before its node is a gap, up to 8s
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = up_to(LONGEST_NODE_TIMEOUT))]
    #[arg(allow_hyphen_values = true)]
    pub(crate) node_timeout: Duration,
    /// How often the credential of a link or a follower is checked again, up to 1h
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = up_to(Duration::from_secs(3600)))]
    #[arg(allow_hyphen_values = true)]
    pub(crate) recheck_interval: Duration,
    /// off, error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info", value_parser = super::agent::log_level)]
    pub(crate) log_level: LevelFilter,
    #[command(flatten)]
    pub(crate) fleet: Box<super::Fleet>,
}

// What the commands that can ask a hub share. A doc comment here would replace their help.
#[derive(Debug, Args)]
pub(crate) struct HubAccess {
    /// Ask this hub, which answers for the whole cluster [env: PODWIRE_HUB]
    #[arg(long, value_name = "URL", help_heading = HEADING)]
    pub(crate) hub: Option<HubUrl>,
    /// Ask the hub of this context of kubectl's, by a port-forward
    #[arg(long, value_name = "NAME", help_heading = HEADING)]
    pub(crate) context: Option<String>,
    /// A kubeconfig with the CA and the credentials to use [env: PODWIRE_KUBECONFIG] [default: KUBECONFIG, ~/.kube/config, or the pod's account]
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The CA of the hub's certificate [env: PODWIRE_HUB_CA]
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    pub(crate) hub_ca: Option<PathBuf>,
    /// A token to show [env: PODWIRE_HUB_TOKEN_FILE]
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    pub(crate) hub_token_file: Option<PathBuf>,
    /// A client certificate to show [env: PODWIRE_HUB_CERT]
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    pub(crate) hub_cert: Option<PathBuf>,
    /// Its key [env: PODWIRE_HUB_KEY]
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    pub(crate) hub_key: Option<PathBuf>,
}

const HEADING: &str = "For a cluster";

pub(super) fn up_to(most: Duration) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text| {
        let fits = units::parse_duration(text).filter(|it| (Duration::from_millis(100)..=most).contains(it));
        fits.ok_or_else(|| format!("{text:?} is not a duration from 100ms to {}", units::duration(most)))
    }
}
