//! `podwire hub`.

use anyhow::Context;
use podwire_hub::{Config, Timing};

use crate::args::HubArgs;
use crate::output::log;

pub(crate) fn run(args: HubArgs) -> anyhow::Result<u8> {
    let (tls_cert, tls_key) =
        args.tls_cert.zip(args.tls_key).context("a hub always uses TLS: give --tls-cert and --tls-key")?;
    log::start(args.log_level);
    podwire_hub::run(Config {
        listen: args.listen,
        tls_cert,
        tls_key,
        kubeconfig: args.kubeconfig,
        client_ca: args.client_ca,
        ranges: args.range,
        clickhouse: args.fleet.settings(),
        timing: Timing { node_timeout: args.node_timeout, recheck_interval: args.recheck_interval },
    })?;
    Ok(0)
}
