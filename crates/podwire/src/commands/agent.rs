//! `podwire agent`.

use podwire_agent::{Config, Cri, connections_within};
use podwire_api::Credentials;

use crate::config::Settings;
use crate::output::log;

pub(crate) fn run(Settings { socket, agent, ident_rules }: Settings) -> anyhow::Result<u8> {
    log::start(agent.log_level);
    podwire_agent::run(Config {
        socket,
        data_dir: agent.data_dir,
        cri: match agent.cri.as_deref() {
            None => Cri::Find,
            Some("none") => Cri::Off,
            Some(path) => Cri::At(path.into()),
        },
        cgroup: agent.cgroup,
        net_state_dir: agent.state_dir,
        nomad: Some(agent.nomad).filter(|address| address != "none"),
        nomad_token_file: agent.nomad_token_file,
        node_name: agent.node_name,
        conntrack_file: agent.conntrack_file,
        conntrack_settings: agent.conntrack_settings,
        ebpf: !agent.no_ebpf,
        retention: agent.retention,
        max_disk: agent.max_disk,
        idle_timeout: agent.idle_timeout,
        report_interval: agent.report_interval,
        table_rows: agent.table_rows,
        max_connections: agent
            .max_connections
            .map_or(Ok(connections_within(agent.max_memory)), usize::try_from)?,
        cluster_name: agent.cluster_name,
        hubs: agent.hub,
        credentials: Credentials {
            ca: agent.hub_ca,
            token_file: agent.hub_token_file,
            cert: agent.hub_cert,
            key: agent.hub_key,
            kubeconfig: agent.kubeconfig,
        },
        ranges: agent.range,
        public_addresses: agent.public_address,
        exports: (*agent.exports).into(),
        ident: podwire_ident::Settings {
            listen: agent.ident_listen,
            reply: agent.ident_reply,
            rules: ident_rules,
            timeout: agent.ident_timeout,
            max_connections: agent.ident_max_connections.try_into()?,
            max_per_source: agent.ident_max_per_source.try_into()?,
        },
    })?;
    Ok(0)
}
