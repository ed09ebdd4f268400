//! The core's rules, on a made-up clock.
#![cfg(test)]

mod addresses;
mod cgroups;
mod model;
mod paths;
mod workloads;

use std::net::IpAddr;
use std::sync::Arc;

use podwire_directory::{Container, Directory, Listing, Naming, Network, Pod};
use podwire_model::{Identity, Kind, Timestamp};

const A: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 244, 1, 2));
const B: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 244, 1, 3));

fn at(seconds: i64) -> Timestamp {
    Timestamp::from_millis(1_800_000_000_000 + seconds * 1000)
}

/// A container ID that stands for `name`.
fn id(name: &str) -> String {
    format!("{:0<64}", name.bytes().map(|byte| format!("{byte:02x}")).collect::<String>())
}

/// A pod whose one container is `main`, with the ID of "`name`/main".
fn pod(name: &str, created: i64, network: Network) -> Pod {
    let identity = Identity { uid: Some(format!("uid-{name}")), ..Identity::named(Kind::Pod, name) };
    let main =
        Container { id: id(&format!("{name}/main")), name: Some("main".into()), image: None, running: true };
    Pod { id: id(name), identity: identity.into(), created: at(created), network, containers: vec![main] }
}

fn pod_at(ip: IpAddr, name: &str, created: i64) -> Pod {
    pod(name, created, Network::Addresses(vec![ip]))
}

fn main_cgroup(pod: &str) -> String {
    format!("kubepods/poduid-{pod}/{}", id(&format!("{pod}/main")))
}

fn list(directory: &mut Directory, seconds: i64, pods: &[&Pod]) {
    directory.tick(at(seconds));
    let pods = pods.iter().copied().cloned().collect();
    directory.listed(&Listing { began: at(seconds), ended: at(seconds), pods });
}

/// An answer in short: "web/main", "none", "unknown", or a bare UID; with "?" if it is pending.
fn short(naming: Naming<Option<Arc<Identity>>>) -> String {
    let mark = if naming.is_settled() { "" } else { "?" };
    let Some(identity) = naming.into_inner() else { return format!("none{mark}") };
    let name = identity.name.as_deref().or(identity.uid.as_deref()).unwrap_or(identity.kind.name());
    let container = identity.container.as_ref().map(|name| format!("/{name}")).unwrap_or_default();
    format!("{name}{container}{mark}")
}

fn holder(directory: &Directory, ip: IpAddr, seconds: i64) -> String {
    short(directory.holder(ip, at(seconds)))
}

fn owner(directory: &Directory, cgroup: u64, seconds: i64) -> String {
    short(directory.cgroup(cgroup, at(seconds)))
}
