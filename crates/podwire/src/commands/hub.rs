//! `podwire hub`.

use std::sync::Arc;

use anyhow::{bail, ensure};
use podwire_api::SourceKind;
use podwire_hub::{Certificate, Config, Timing, TlsSecret};
use podwire_page::Answers;

use super::cost::prices;
use crate::args::HubArgs;
use crate::output::log;
use crate::time::Clock;

pub(crate) fn run(args: HubArgs) -> anyhow::Result<u8> {
    ensure!(args.tls_secret.is_some() || args.publish_ca.is_empty(), "--publish-ca needs --tls-secret");
    let certificate = match (args.tls_cert, args.tls_key, args.tls_secret) {
        (Some(cert), Some(key), None) => Certificate::Files { cert, key },
        (None, None, Some(secret)) => {
            Certificate::Secret(TlsSecret { secret, ca_config_maps: args.publish_ca })
        }
        _ => bail!("a hub always uses TLS: give --tls-cert and --tls-key, or else --tls-secret"),
    };
    let answers = Answers::new(SourceKind::Hub, Clock::new(None, None), prices(args.prices.as_deref())?);
    log::start(args.log_level);
    podwire_hub::run(Config {
        listen: args.listen,
        certificate,
        metrics_secret: args.metrics_secret,
        viewers_bindings: args.viewers_binding,
        roster: args.roster,
        agent_nodes: args.agent_nodes,
        kubeconfig: args.kubeconfig,
        client_ca: args.client_ca,
        ranges: args.range,
        clickhouse: args.fleet.settings(),
        bucket: args.fleet.bucket,
        site: Some(Arc::new(answers)),
        timing: Timing {
            node_timeout: args.node_timeout,
            recheck_interval: args.recheck_interval,
            ..Timing::default()
        },
    })?;
    Ok(0)
}
