//! What is kept of each object, and the keys by which it is found.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use podwire_model::{Labels, NamedPort, Proto, Relabelled, Timestamp};

use super::names::Uid;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Key<'a> {
    Object(Uid),
    Name(&'a str),
    Address(IpAddr),
    ServiceAddress(ServiceAddress),
    /// The endpoints of this Service.
    Behind(&'a Service),
    Network(IpNet),
    /// The start of a node's pod range, which its bridge or tunnel usually has.
    Gateway(IpAddr),
    /// Pods of this node whose address has not been shown yet.
    Starting(&'a str),
}

/// A fact that a table can hold.
pub(crate) trait Indexed: PartialEq {
    /// How long one is kept after it has ended: ample for an agent's questions, which end within a minute.
    const KEEP: Duration = Duration::from_secs(600);
    const MAX_ENDED: usize = 50_000;

    fn keys<'a>(&'a self, object: Uid, each: impl FnMut(Key<'a>));

    /// Whether it may already have let go of its address.
    fn is_leaving(&self) -> bool {
        false
    }

    /// Whether it may already have an address that it does not show.
    fn is_starting(&self) -> bool {
        false
    }

    /// Whether an object that shows it has had it since [`Object::held_since`](crate::objects::Object).
    fn is_lasting(&self) -> bool {
        true
    }

    /// What agents are told, if records that have `before` should now have this.
    fn relabelled(&self, _before: &Self) -> Option<Relabelled> {
        None
    }
}

#[derive(PartialEq)]
pub(crate) struct Pod {
    pub namespace: Arc<str>,
    pub name: Box<str>,
    /// As its node knows it, which for a static pod is not its mirror's.
    pub uid: Box<str>,
    pub known_as: Uid,
    pub node: Arc<str>,
    pub addresses: [Option<IpAddr>; 2],
    pub host_network: bool,
    pub terminating: bool,
    pub labels: Labels,
    pub ports: Arc<Vec<NamedPort>>,
    pub owner: Option<Arc<Owner>>,
}

impl Indexed for Pod {
    fn keys<'a>(&'a self, object: Uid, mut each: impl FnMut(Key<'a>)) {
        each(Key::Object(object));
        if self.known_as != object {
            each(Key::Object(self.known_as));
        }
        if self.is_starting() {
            each(Key::Starting(&self.node));
        }
        self.addresses.into_iter().flatten().map(Key::Address).for_each(each);
    }

    fn is_leaving(&self) -> bool {
        self.terminating
    }

    fn is_starting(&self) -> bool {
        !self.host_network && self.addresses[0].is_none()
    }

    fn relabelled(&self, before: &Self) -> Option<Relabelled> {
        (self.labels != before.labels || self.owner != before.owner).then(|| Relabelled::of(&self.uid))
    }
}

/// A pod's own controller.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Owner {
    pub workload: Workload,
    /// Set if it is of a kind that usually has a controller of its own.
    pub between: Option<(ControllerKind, Uid)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ControllerKind {
    ReplicaSet,
    Job,
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Workload {
    pub kind: Arc<str>,
    pub name: Arc<str>,
}

/// A ReplicaSet or a Job.
#[derive(PartialEq)]
pub(crate) struct Controller {
    /// Its own controller, or else itself. `None` if it was gone when we asked.
    pub top: Option<Workload>,
}

impl Indexed for Controller {
    fn keys<'a>(&'a self, object: Uid, mut each: impl FnMut(Key<'a>)) {
        each(Key::Object(object));
    }
}

#[derive(PartialEq)]
pub(crate) struct Namespace {
    pub name: Arc<str>,
    pub labels: Labels,
    pub created: Option<Timestamp>,
}

impl Indexed for Namespace {
    fn keys<'a>(&'a self, _: Uid, mut each: impl FnMut(Key<'a>)) {
        each(Key::Name(&self.name));
    }

    fn relabelled(&self, _: &Self) -> Option<Relabelled> {
        Some(Relabelled::of(&self.name))
    }
}

#[derive(PartialEq)]
pub(crate) struct Node {
    pub name: Arc<str>,
    pub created: Option<Timestamp>,
    pub zone: Option<Arc<str>>,
    pub region: Option<Arc<str>>,
    pub internal: Box<[IpAddr]>,
    pub external: Box<[IpAddr]>,
    pub pod_ranges: Box<[IpNet]>,
    pub is_agentless: bool,
}

impl Indexed for Node {
    /// As long as agents keep their history by default, since a node that has left is a gap in it.
    const KEEP: Duration = Duration::from_secs(14 * 24 * 3600);
    const MAX_ENDED: usize = 20_000;

    fn keys<'a>(&'a self, _: Uid, mut each: impl FnMut(Key<'a>)) {
        each(Key::Name(&self.name));
        self.internal.iter().chain(&self.external).for_each(|ip| each(Key::Address(*ip)));
        for range in &self.pod_ranges {
            each(Key::Network(*range));
            // A bridge takes the first host address, and flannel's tunnel the one before it.
            each(Key::Gateway(range.network()));
            each(Key::Gateway(match range.network() {
                IpAddr::V4(ip) => IpAddr::V4((ip.to_bits() | 1).into()),
                IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() | 1).into()),
            }));
        }
    }
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Service {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

/// Where a Service can be dialled.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ServiceAddress {
    ClusterIp(IpAddr),
    NodePort(Proto, u16),
    /// A load balancer's or an external address, which Services and nodes can share.
    Outside(IpAddr, Proto, u16),
}

#[derive(PartialEq)]
pub(crate) struct Frontend {
    pub service_address: ServiceAddress,
    pub service: Arc<Service>,
}

impl Indexed for Frontend {
    fn keys<'a>(&'a self, _: Uid, mut each: impl FnMut(Key<'a>)) {
        each(Key::ServiceAddress(self.service_address));
    }

    fn is_lasting(&self) -> bool {
        matches!(self.service_address, ServiceAddress::ClusterIp(_))
    }
}

/// One endpoint of a Service, ready or not.
#[derive(PartialEq)]
pub(crate) struct Backend {
    pub ip: IpAddr,
    pub pod: Option<Uid>,
    pub service: Arc<Service>,
    /// Empty for a headless Service that names none, and so leads to all.
    pub ports: Arc<Vec<NamedPort>>,
}

impl Backend {
    pub(crate) fn serves(&self, proto: Proto, port: u16) -> bool {
        self.ports.is_empty() || self.ports.iter().any(|it| (it.proto, it.port) == (proto, port))
    }
}

impl Indexed for Backend {
    fn keys<'a>(&'a self, _: Uid, mut each: impl FnMut(Key<'a>)) {
        each(Key::Address(self.ip));
        each(Key::Behind(&self.service));
    }
}

#[derive(PartialEq)]
pub(crate) struct ServiceRange(pub IpNet);

impl Indexed for ServiceRange {
    fn keys<'a>(&'a self, _: Uid, mut each: impl FnMut(Key<'a>)) {
        each(Key::Network(self.0));
    }
}
