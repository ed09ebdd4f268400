//! Switches forwarding on without taking the node off its own network.

use std::fs;

use podwire_kernel::{Link, Links};

use super::links::sysctl;
use crate::Result;
use crate::error::Kernel;
use crate::nftables::Ip;

const IPV6: &str = "ipv6/conf/all/forwarding";

pub(super) fn switch_on(ip: Ip) -> Result<()> {
    match ip {
        Ip::V4 => sysctl("ipv4/ip_forward", "1"),
        Ip::V6 => keep_router_advertisements().and_then(|()| sysctl(IPV6, "1")),
    }
}

/// As IPv6 forwarding is switched on, Linux deletes the routes that routers have advertised, and listens to them no
/// more, except on links whose `accept_ra` is 2. The node's uplinks get that, if they listen now.
pub(crate) fn keep_router_advertisements() -> Result<()> {
    let is = |key: &str, value| {
        fs::read_to_string(format!("/proc/sys/net/{key}")).is_ok_and(|text| text.trim() == value)
    };
    if !is(IPV6, "0") {
        return Ok(());
    }
    let mut node = Links::open().kernel()?;
    let (links, addresses) = (node.list().kernel()?, node.addresses().kernel()?);
    let advertised = node.with_advertised_routes().kernel()?;
    // The first advertisement may be yet to come. A workload must not be the one to send it.
    let is_virtual = |link: &Link| matches!(&*link.kind, "veth" | "tun" | "bridge");
    let is_on_a_subnet = |link: &Link| {
        addresses
            .iter()
            .any(|it| it.link == link.index && it.net.addr().is_ipv4() && it.net.prefix_len() < 32)
    };
    let is_an_uplink = |link: &&Link| match &*link.kind {
        _ if advertised.contains(&link.index) => true,
        "bridge" => links.iter().any(|port| port.master == Some(link.index) && !is_virtual(port)),
        // As on a node that is itself a container.
        "veth" => is_on_a_subnet(link),
        _ => !is_virtual(link) && link.index != Links::LOOPBACK,
    };
    for link in links.iter().filter(is_an_uplink) {
        let key = |name| format!("ipv6/conf/{}/{name}", link.name);
        if is(&key("accept_ra"), "1") && is(&key("forwarding"), "0") {
            sysctl(&key("accept_ra"), "2")?;
        }
    }
    Ok(())
}
