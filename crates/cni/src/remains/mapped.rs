//! The host ports that Docker, Podman and kube-proxy have mapped, on which no program need listen.
//!
//! Their chains and maps are looked up by name, since a node's whole ruleset can be very large.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};

use podwire_kernel::Links;

use super::iptables::{Backend, Tool};
use crate::driver::port_key;
use crate::error::Kernel;
use crate::nftables::{Ip, Nftables, Selector, Table};
use crate::xtables;
use crate::{Error, ErrorKind, Port, Protocol, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
struct Holder {
    name: &'static str,
    /// The command that lists its ports.
    listing: &'static str,
}

const DOCKER: Holder = Holder { name: "Docker", listing: "docker ps" };
const PODMAN: Holder = Holder { name: "Podman", listing: "podman ps" };
const KUBE_PROXY: Holder = Holder { name: "kube-proxy for a Service", listing: "kubectl get services -A" };

/// A table, a chain that has a rule for each port, and whose it is. For iptables they are the same in both backends.
const CHAINS: [(&str, &str, Holder); 7] = [
    ("nat", "DOCKER", DOCKER),
    ("nat", "DOCKER-INGRESS", DOCKER),
    ("docker-bridges", "nat-prerouting-and-output", DOCKER),
    ("nat", "NETAVARK-HOSTPORT-DNAT", PODMAN),
    ("netavark", "NETAVARK-HOSTPORT-DNAT", PODMAN),
    ("nat", "KUBE-NODEPORTS", KUBE_PROXY),
    // Those of a Service that has no endpoints just now.
    ("filter", "KUBE-EXTERNAL-SERVICES", KUBE_PROXY),
];
const SERVICES_CHAIN: (&str, &str, Holder) = ("nat", "KUBE-SERVICES", KUBE_PROXY);
const NODE_PORT_MAPS: [&str; 2] = ["service-nodeports", "no-endpoint-nodeports"];
const SERVICE_MAPS: [&str; 2] = ["service-ips", "no-endpoint-services"];
/// In IPVS mode, it has the address of every Service.
const SERVICES_LINK: &str = "kube-ipvs0";

/// Whether the port of a Service counts, where the Service has one of the node's addresses. A node port always does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ServiceAddresses {
    Count,
    /// Kubernetes gives a pod such a port on purpose, as for a load balancer that runs on the nodes.
    Ignore,
}

/// Refuses the first of `ports` that one of them has.
pub(crate) fn check(nftables: &mut Nftables, ports: &[Port], services: ServiceAddresses) -> Result<()> {
    let tables = nftables.tables().kernel()?;
    for ip in Ip::BOTH {
        let ports: Vec<_> = ports.iter().filter(|port| port.ip.is_none_or(|own| Ip::of(own) == ip)).collect();
        if ports.is_empty() {
            continue;
        }
        let in_chains = in_chains(nftables, &tables, ip, &ports, services)?;
        let in_maps = in_kube_proxys_maps(nftables, &tables, ip, &ports, services)?;
        if let Some((port, holder)) = in_chains.or(in_maps).or(in_ipvs(ip, &ports, services)?) {
            let message = format!("the host port {} is mapped by {holder}; use another", port.host_side());
            return Err(Error::new(ErrorKind::Conflict, message));
        }
    }
    Ok(())
}

type Found = Option<(Port, String)>;

fn in_chains(
    nftables: &mut Nftables,
    tables: &[Table],
    ip: Ip,
    ports: &[&Port],
    services: ServiceAddresses,
) -> Result<Found> {
    let legacy =
        [("nat", xtables::read(ip, "nat").kernel()?), ("filter", xtables::read(ip, "filter").kernel()?)];
    let counts = services == ServiceAddresses::Count;
    for (name, chain, holder) in CHAINS.into_iter().chain(counts.then_some(SERVICES_CHAIN)) {
        let taken = |mut rules: Vec<Selector>| {
            rules.retain(|rule| counts || holder != KUBE_PROXY || rule.destination.is_none());
            for port in ports {
                for rule in &rules {
                    if takes(rule, ip, port)? {
                        return Ok(Some(**port));
                    }
                }
            }
            Result::<_>::Ok(None)
        };
        let found = |port, table: &str| Ok(Some((port, holder.at(&format!("the chain {chain}"), table))));
        // A program that has been removed leaves its chains, which then hold nothing.
        for table in legacy.iter().filter(|(table, _)| *table == name).flat_map(|(_, table)| table) {
            if let Some(port) = taken(table.chain(chain).unwrap_or_default())?
                && table.is_entered(chain)
            {
                return found(port, &format!("{}'s table {name}", Tool { ip, backend: Backend::Legacy }));
            }
        }
        for table in tables.iter().filter(|table| table.name == name && table.ip.is_none_or(|own| own == ip))
        {
            let rules = nftables.rules(table, Some(chain)).kernel()?;
            if let Some(port) = taken(rules.iter().map(|rule| rule.selector()).collect())?
                && nftables.is_entered(table, chain).kernel()?
            {
                return found(port, &named(table));
            }
        }
    }
    Ok(None)
}

impl Holder {
    fn at(self, place: &str, table: &str) -> String {
        format!("{}, in {place} of {table} (see `{}`)", self.name, self.listing)
    }
}

fn named(table: &Table) -> String {
    format!("the nftables table `{} {}`", table.family(), table.name)
}

fn takes(rule: &Selector, ip: Ip, port: &Port) -> Result<bool> {
    if rule.protocol != Some(port.proto.number()) || !rule.ports.iter().any(|it| it.contains(&port.host)) {
        return Ok(false);
    }
    Ok(match (rule.destination, port.bound()) {
        (None, _) => true,
        (Some(net), Some(bound)) => net.contains(&bound),
        (Some(net), None) => Ip::of(net.addr()) == ip && Links::open().kernel()?.is_local(net.addr()),
    })
}

fn in_kube_proxys_maps(
    nftables: &mut Nftables,
    tables: &[Table],
    ip: Ip,
    ports: &[&Port],
    services: ServiceAddresses,
) -> Result<Found> {
    let table = Table::new(Some(ip), "kube-proxy");
    if !tables.contains(&table) {
        return Ok(None);
    }
    let own = match services {
        ServiceAddresses::Count => Links::open().and_then(|mut node| node.addresses()).kernel()?,
        ServiceAddresses::Ignore => Vec::new(),
    };
    for port in ports {
        let is_taken_by_it = |own: &IpAddr| Ip::of(*own) == ip && port.bound().is_none_or(|it| it == *own);
        let addresses = own.iter().map(|each| each.net.addr()).filter(is_taken_by_it);
        let of_services = addresses.flat_map(|address| SERVICE_MAPS.map(|map| (map, Some(address))));
        for (map, address) in NODE_PORT_MAPS.map(|map| (map, None)).into_iter().chain(of_services) {
            if nftables.element(&table, map, &port_key(address, port)).kernel()?.is_some() {
                return Ok(Some((**port, KUBE_PROXY.at(&format!("the map {map}"), &named(&table)))));
            }
        }
    }
    Ok(None)
}

fn in_ipvs(ip: Ip, ports: &[&Port], services: ServiceAddresses) -> Result<Found> {
    let listing = fs::read_to_string("/proc/thread-self/net/ip_vs").unwrap_or_default();
    for theirs in listing.lines().filter_map(virtual_server) {
        let Some(address) = theirs.ip.filter(|address| Ip::of(*address) == ip) else { continue };
        let Some(port) = ports.iter().find(|port| port.overlaps(&theirs)) else { continue };
        let mut node = Links::open().kernel()?;
        let ignored = node.get(SERVICES_LINK).kernel()?.filter(|_| services == ServiceAddresses::Ignore);
        let is_ignored = match ignored {
            Some(link) => {
                node.addresses().kernel()?.iter().any(|it| (it.link, it.net.addr()) == (link.index, address))
            }
            None => false,
        };
        if node.is_local(address) && !is_ignored {
            return Ok(Some((**port, "IPVS, as `ipvsadm -Ln` shows".to_owned())));
        }
    }
    Ok(None)
}

/// A line such as `TCP  C000020B:7580 rr`.
fn virtual_server(line: &str) -> Option<Port> {
    let mut words = line.split_whitespace();
    let proto = Protocol::named(words.next()?)?;
    let (address, port) = words.next()?.rsplit_once(':')?;
    let ip = match u32::from_str_radix(address, 16) {
        Ok(bits) => Ipv4Addr::from_bits(bits).into(),
        Err(_) => address.trim_matches(['[', ']']).parse().ok()?,
    };
    let host = u16::from_str_radix(port, 16).ok()?;
    Some(Port { ip: Some(ip), ..Port::new(host, host, proto) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_virtual_servers_of_ipvs_are_read_and_its_real_ones_are_not() {
        let listing = "Prot LocalAddress:Port Scheduler Flags\n\
                       TCP  C000020B:7580 rr \n  -> 0AF40102:1F40      Masq    1      0          0\n\
                       UDP  [2001:0db8:0000:0000:0000:0000:0000:0011]:0035 rr \nFWM  00000001 rr";
        let read: Vec<_> = listing.lines().filter_map(virtual_server).map(|port| port.host_side()).collect();
        assert_eq!(read, ["192.0.2.11:30080/tcp", "[2001:db8::11]:53/udp"]);
    }
}
