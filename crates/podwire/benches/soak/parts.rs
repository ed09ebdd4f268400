//! The daemons, and the killing of each.

use podwire_lab::{Bound, Cluster, Output, Process, Signal, wait_longer_for};
use serde_json::json;

use crate::client::Mode;
use crate::rig::{Daemon, Maker, Rig, Server};
use crate::support::{Agent, PODWIRE};

const HUB_PORT: u16 = 8443;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Part {
    Containerd(u8),
    ApiServer,
    Hub,
    Agent(u8),
    TunnelServer,
    TunnelAgent(u8),
}

impl Part {
    pub(crate) const ALL: [Self; 8] = [
        Self::Agent(1),
        Self::Containerd(2),
        Self::Hub,
        Self::ApiServer,
        Self::Agent(2),
        Self::TunnelServer,
        Self::Containerd(1),
        Self::TunnelAgent(1),
    ];

    pub(crate) fn is_ours(self) -> bool {
        !matches!(self, Self::Containerd(_) | Self::ApiServer)
    }
}

pub(crate) struct Parts<'lab> {
    rig: &'lab Rig<'lab>,
    cluster: &'lab Cluster,
    hub: Process,
    agents: [Agent<'lab>; 2],
    tunnel_server: Server,
    tunnel_agents: [Daemon; 2],
}

/// Has the API server reach nodes through the tunnel.
pub(crate) fn egress_flag(rig: &Rig) -> String {
    let connection =
        json!({"proxyProtocol": "GRPC", "transport": {"uds": {"udsName": rig.file("egress.sock")}}});
    let config = json!({
        "apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": connection}],
    });
    std::fs::write(rig.file("egress.json"), config.to_string()).unwrap();
    format!("--egress-selector-config-file={}", rig.file("egress.json"))
}

impl<'lab> Parts<'lab> {
    pub(crate) fn start(rig: &'lab Rig, cluster: &'lab Cluster) -> Self {
        cluster.apply(include_str!("../../../../deploy/rbac.yaml"));
        let parts = Self {
            rig,
            cluster,
            hub: hub(cluster),
            agents: [1, 2].map(|number| agent(cluster, number)),
            tunnel_server: tunnel_server(rig, cluster),
            tunnel_agents: [1, 2].map(|number| tunnel_agent(rig, cluster, number)),
        };
        parts.wait_until_whole();
        parts
    }

    pub(crate) fn kill(&mut self, part: Part) {
        let process: &mut Process = match part {
            Part::Containerd(number) => return self.cluster.node(number).runtime().stop(),
            Part::ApiServer => return self.cluster.stop_api_server(),
            Part::Hub => &mut self.hub,
            Part::Agent(number) => &mut self.agents[usize::from(number) - 1].process,
            Part::TunnelServer => &mut self.tunnel_server,
            Part::TunnelAgent(number) => &mut self.tunnel_agents[usize::from(number) - 1],
        };
        process.signal(Signal::KILL);
        process.wait();
    }

    pub(crate) fn revive(&mut self, part: Part) {
        let Self { rig, cluster, .. } = *self;
        match part {
            Part::Containerd(number) => cluster.node(number).runtime().restart(),
            Part::ApiServer => cluster.restart_api_server(),
            Part::Hub => self.hub = hub(cluster),
            Part::Agent(number) => self.agents[usize::from(number) - 1] = agent(cluster, number),
            Part::TunnelServer => self.tunnel_server = tunnel_server(rig, cluster),
            Part::TunnelAgent(number) => {
                self.tunnel_agents[usize::from(number) - 1] = tunnel_agent(rig, cluster, number)
            }
        }
        self.wait_until_whole();
    }

    pub(crate) fn ask_hub(&self, args: &[&str]) -> Output {
        let access =
            ["-o", "json", "--hub", &hub_url(self.cluster), "--kubeconfig", self.cluster.admin_kubeconfig()];
        self.cluster.control_plane().output(PODWIRE, &[args, &access].concat())
    }

    pub(crate) fn agent(&self, number: u8) -> &Agent<'lab> {
        &self.agents[usize::from(number) - 1]
    }

    /// Ours, with their names.
    pub(crate) fn pids(&self) -> [(&'static str, u32); 6] {
        [
            ("hub", self.hub.pid()),
            ("agent on n1", self.agents[0].process.pid()),
            ("agent on n2", self.agents[1].process.pid()),
            ("tunnel server", self.tunnel_server.pid()),
            ("tunnel agent on n1", self.tunnel_agents[0].pid()),
            ("tunnel agent on n2", self.tunnel_agents[1].pid()),
        ]
    }

    fn wait_until_whole(&self) {
        let is_whole = || {
            self.tunnel_server.metric("ready_backend_connections") == 2.0
                && self.ask_hub(&["status"]).status.success()
        };
        wait_longer_for(4, "every part to work", || is_whole().then_some(()));
    }
}

fn hub_url(cluster: &Cluster) -> String {
    format!("https://{}", cluster.v4(HUB_PORT))
}

fn hub(cluster: &Cluster) -> Process {
    let own = cluster.authority().server(&[&cluster.ipv4().to_string()]);
    let kubeconfig = cluster.kubeconfig_with_token(&cluster.token("podwire", "podwire-hub", Bound::Nothing));
    let (listen, cert, key) = (cluster.v4(HUB_PORT), own.cert, own.key);
    let args = format!("hub --listen {listen} --kubeconfig {kubeconfig} --tls-cert {cert} --tls-key {key}");
    cluster.control_plane().spawn(PODWIRE, &args.split(' ').collect::<Vec<_>>())
}

fn agent(cluster: &Cluster, number: u8) -> Agent<'_> {
    let node = cluster.node(number);
    let token = cluster.token("podwire", "podwire-agent", Bound::Node(node.name()));
    let (kubeconfig, url) = (cluster.kubeconfig_with_token(&token), hub_url(cluster));
    let ident = ["--ident-listen", "0.0.0.0:113", "--ident-reply", "{name}"];
    Agent::start(node, &[&["--kubeconfig", &kubeconfig, "--hub", &url], &ident[..]].concat())
}

fn tunnel_server(rig: &Rig, cluster: &Cluster) -> Server {
    let flags = format!("--uds-name={} --agent-port=8091", rig.file("egress.sock"));
    rig.server_on(cluster, Maker::Podwire, Mode::Grpc, &flags)
}

fn tunnel_agent(rig: &Rig, cluster: &Cluster, number: u8) -> Daemon {
    rig.lone_agent_on(
        cluster.node(number),
        Maker::Podwire,
        &format!("--proxy-server-host={}", cluster.ipv4()),
    )
}
