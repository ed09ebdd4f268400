//! What the suite needs to know of a platform.
#![allow(dead_code, reason = "each platform uses its own part")]

use std::net::{IpAddr, SocketAddr};

use podwire_lab::{Guest, GuestBuilder, Host, Lab, Node, Pod, Proto};
use serde_json::{Value, json};

use crate::support::{Agent, service_v4, service_v6};

/// Where the backends listen.
pub(crate) const BACKEND_PORT: u16 = 8080;
/// The node's port that leads to [`Platform::mapped`], and that workload's own.
pub(crate) const NODE_PORT: u16 = 30080;
pub(crate) const MAPPED_PORT: u16 = 8081;

/// Hosts that are wired up and watched, with nothing listening yet. The suite starts its own servers.
pub(crate) struct Platform<'a> {
    /// Two tenants of one node.
    pub clients: [Workload<'a>; 2],
    /// Workloads that the clients can reach at their own addresses, on any node.
    pub backends: Vec<Workload<'a>>,
    /// A Service's address in each family, which leads to [`BACKEND_PORT`] of the backends. Empty if there is none.
    pub service: Vec<SocketAddr>,
    /// The workload that [`NODE_PORT`] of its node leads to.
    pub mapped: Option<Workload<'a>>,
    pub outside: &'a Host,
    /// Addresses of `outside` to which the clients are masqueraded: one for each family that the platform has.
    pub internet: Vec<IpAddr>,
    pub protos: &'a [Proto],
    /// The UDP port of an overlay's outer packets.
    pub overlay_port: Option<u16>,
    pub proxy: Option<Proxy>,
    /// The sources that `status` must show as degraded. No other may be.
    pub degraded: &'a [&'a str],
}

/// A place to run programs, and what its node's agent should call it.
#[derive(Clone)]
pub(crate) struct Workload<'a> {
    pub agent: &'a Agent<'a>,
    pub host: Host,
    /// Fields of a record's `owner` or `peer`, with `name` among them.
    pub identity: Value,
}

/// An ambient mesh's proxy, which carries the workloads' TCP from inside their network namespaces.
pub(crate) struct Proxy {
    pub process: &'static str,
    pub pid: u32,
    /// Whether all calls from one address to another share a tunnel.
    pub pools: bool,
}

impl Proxy {
    /// Where a workload's own connections are redirected to.
    pub(crate) const OUTBOUND_PORT: u16 = 15001;
    /// Where the leg between two workloads ends.
    pub(crate) const TUNNEL_PORT: u16 = 15008;
}

impl<'a> Platform<'a> {
    /// TCP and UDP in both families, with the Service of [`add_service`](crate::support::add_service).
    pub(crate) fn new(lab: &'a Lab, clients: [Workload<'a>; 2], backends: &[Workload<'a>]) -> Self {
        let outside = lab.outside();
        Self {
            clients,
            backends: backends.to_vec(),
            service: vec![service_v4(), service_v6()],
            mapped: None,
            outside,
            internet: vec![outside.ipv4().into(), outside.ipv6().into()],
            protos: &[Proto::Tcp, Proto::Udp],
            overlay_port: None,
            proxy: None,
            degraded: &[],
        }
    }

    pub(crate) fn ipv4_only(mut self) -> Self {
        self.service.retain(SocketAddr::is_ipv4);
        self.internet.retain(IpAddr::is_ipv4);
        self
    }
}

impl<'a> Workload<'a> {
    pub(crate) fn pod(agent: &'a Agent<'a>, pod: &Pod) -> Self {
        let (namespace, name) = pod.name().split_once('/').unwrap();
        let identity = json!({"kind": "pod", "namespace": namespace, "name": name, "uid": pod.uid()});
        Self { agent, host: Host::clone(pod), identity }
    }

    /// A guest that was described by [`unit`].
    pub(crate) fn unit(agent: &'a Agent<'a>, guest: &Guest) -> Self {
        let identity = json!({"kind": "unit", "name": format!("{}.service", guest.name())});
        Self { agent, host: Host::clone(guest), identity }
    }

    pub(crate) fn name(&self) -> &str {
        self.identity["name"].as_str().unwrap()
    }
}

/// Describes a guest that is named without a runtime, as a systemd unit.
pub(crate) fn unit<'node>(node: &'node Node, name: &str) -> GuestBuilder<'node> {
    node.guest(name).cgroup(&format!("system.slice/{name}.service"))
}
