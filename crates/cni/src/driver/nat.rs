//! A workload's masquerade and port maps, as elements of the maps. Each names its owner in its comment.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use podwire_kernel::Links;
use podwire_kernel::nftables::{Batch, Element, Field, Ip, Nftables};

use super::ipam::Lease;
use super::ruleset::{self, BRIDGES, Chain};
pub(crate) use super::ruleset::{Map, table};
use super::settings::Settings;
use super::{Owner, forward, links};
use crate::error::Kernel;
use crate::files::{Access, Lock, SHORT_LOCK};
use crate::remains::udp;
use crate::{Error, ErrorKind, Port, Protocol, Result};

/// Elements are looked at and then changed, so writers take turns.
const LOCK: &str = "/run/podwire-driver.lock";
/// A listing can skip elements while the kernel resizes a map, so removal looks again.
const MAX_PASSES: usize = 4;

/// An element, read back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) map: Map,
    element: Element,
}

impl Entry {
    /// Its owner's veth, ID and network. Long names are cut short.
    pub(crate) fn owner(&self) -> [&str; 3] {
        let mut words = self.element.comment.split(' ');
        [(); 3].map(|()| words.next().unwrap_or_default())
    }

    /// The workload's address.
    pub(crate) fn address(&self) -> Option<IpAddr> {
        match self.map {
            Map::Masquerade(ip) => address(ip, &self.element.key),
            Map::Ports(ip) | Map::BoundPorts(ip) => address(ip, &self.element.value),
        }
    }

    pub(crate) fn port(&self) -> Option<Port> {
        let Element { key, value, .. } = &self.element;
        let ip = match self.map {
            Map::Masquerade(_) => return None,
            Map::Ports(Ip::V4) => Ipv4Addr::UNSPECIFIED.into(),
            Map::Ports(Ip::V6) => Ipv6Addr::UNSPECIFIED.into(),
            Map::BoundPorts(ip) => address(ip, key)?,
        };
        let ([proto, _, _, _, a, b, _, _], [c, d, _, _]) = (*key.last_chunk()?, *value.last_chunk()?);
        let proto = Protocol::ALL.into_iter().find(|known| known.number() == proto)?;
        Some(Port { ip: Some(ip), host: u16::from_be_bytes([a, b]), to: u16::from_be_bytes([c, d]), proto })
    }
}

pub(super) fn apply(owner: &Owner<'_>, settings: &Settings, leases: &[Lease]) -> Result<()> {
    let wanted = wanted(owner, settings, leases);
    let (_lock, mut nftables) = (lock()?, Nftables::open().kernel()?);
    forward::allow(&mut nftables, &settings.bridge, leases)?;
    if wanted.is_empty() {
        return Ok(());
    }
    let (table, mut batch) = (table(), Batch::default());
    let mut stale = Vec::new();
    let ports: Vec<_> = wanted.iter().filter_map(Entry::port).collect();
    for (port, rival) in rivals(&mut nftables, &ports)? {
        let [veth, id, _] = rival.owner();
        if veth != owner.veth && is_alive(veth)? {
            let message = format!("the host port {} leads to {id} already; use another", port.host_side());
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        stale.push(rival);
    }
    // The address is ours now, whoever left an element for it.
    for entry in wanted.iter().filter(|entry| entry.port().is_none()) {
        stale.extend(look_up(&mut nftables, entry.map, &entry.element.key)?);
    }
    drop_all(&mut batch, &stale);

    let chain = own_chain(settings, leases);
    let chain_name = chain.as_ref().map(|chain| chain.name.clone());
    let faulty = ruleset::faulty_chains(&mut nftables, chain)?;
    ruleset::mend(&mut nftables, &mut batch, &faulty)?;
    let bridge = Element { key: Field::name(&settings.bridge), value: Vec::new(), comment: String::new() };
    batch.add_element(&table, BRIDGES, &bridge, None);
    for entry in &wanted {
        batch.add_element(
            &table,
            &entry.map.name(),
            &entry.element,
            chain_name.as_deref().filter(|_| entry.port().is_none()),
        );
    }
    nftables.commit(batch).kernel()?;
    drop(_lock);

    // Only now, when the guard against its misuse is in place.
    if ports
        .iter()
        .any(|port| port.ip.is_some_and(|ip| ip.is_ipv4() && (ip.is_unspecified() || ip.is_loopback())))
    {
        links::sysctl(&format!("ipv4/conf/{}/route_localnet", settings.bridge), "1")?;
    }
    udp::redirect(&ports, &leases.iter().map(|lease| lease.address.addr()).collect::<Vec<_>>())
}

pub(super) fn problems(owner: &Owner<'_>, settings: &Settings, leases: &[Lease]) -> Result<Vec<String>> {
    let mut nftables = Nftables::open().kernel()?;
    let mut problems = forward::problems(&mut nftables, &settings.bridge, leases)?;
    let wanted = wanted(owner, settings, leases);
    if wanted.is_empty() {
        return Ok(problems);
    }
    if !ruleset::faulty_chains(&mut nftables, own_chain(settings, leases))?.is_empty()
        || nftables.element(&table(), BRIDGES, &Field::name(&settings.bridge)).kernel()?.is_none()
    {
        problems.push("rules of the nftables table `inet podwire` are gone".to_owned());
        return Ok(problems);
    }
    for entry in wanted {
        let found = look_up(&mut nftables, entry.map, &entry.element.key)?;
        if found
            .is_none_or(|found| found.owner()[0] != owner.veth || found.element.value != entry.element.value)
        {
            let what = entry
                .port()
                .map_or_else(|| "the masquerade".to_owned(), |port| format!("the port map {port}"));
            problems.push(format!("{what} is gone from {}", entry.map.name()));
        }
    }
    Ok(problems)
}

/// Removes the elements of the attachment with this veth.
pub(crate) fn remove(veth: &str) -> Result<()> {
    let mut removed = Vec::new();
    let (_lock, mut nftables) = (lock()?, Nftables::open().kernel()?);
    for _ in 0..MAX_PASSES {
        let mut own = list(&mut nftables)?;
        own.retain(|entry| entry.owner()[0] == veth);
        if own.is_empty() {
            break;
        }
        let mut batch = Batch::default();
        drop_all(&mut batch, &own);
        nftables.commit(batch).kernel()?;
        removed.extend(own);
    }
    drop(_lock);
    let (ports, addresses): (Vec<_>, Vec<_>) =
        removed.iter().filter_map(|entry| entry.port().zip(entry.address())).unzip();
    udp::release(&ports, &addresses)
}

pub(crate) fn list(nftables: &mut Nftables) -> Result<Vec<Entry>> {
    if !nftables.tables().kernel()?.contains(&table()) {
        return Ok(Vec::new());
    }
    let mut entries = Vec::new();
    for map in Map::all() {
        entries.extend(
            nftables
                .elements(&table(), &map.name())
                .kernel()?
                .into_iter()
                .map(|element| Entry { map, element }),
        );
    }
    Ok(entries)
}

/// Each element that takes packets meant for one of `ports`, with that port.
pub(crate) fn rivals(nftables: &mut Nftables, ports: &[Port]) -> Result<Vec<(Port, Entry)>> {
    let mut found = Vec::new();
    for ip in Ip::BOTH.into_iter().filter(|_| !ports.is_empty()) {
        let map = Map::BoundPorts(ip);
        let bound = nftables.elements(&table(), &map.name()).kernel()?;
        let bound: Vec<_> = bound.into_iter().map(|element| Entry { map, element }).collect();
        for port in ports.iter().filter(|port| port.ip.is_none_or(|own| Ip::of(own) == ip)) {
            let everywhere = look_up(nftables, Map::Ports(ip), &port_key(port))?;
            let overlapping =
                bound.iter().filter(|entry| entry.port().is_some_and(|theirs| theirs.overlaps(port)));
            found.extend(overlapping.cloned().chain(everywhere).map(|entry| (*port, entry)));
        }
    }
    Ok(found)
}

/// A veth outlasts its namespace by some milliseconds.
pub(crate) fn is_alive(veth: &str) -> Result<bool> {
    let link = if veth.is_empty() { None } else { Links::open().kernel()?.get(veth).kernel()? };
    let is_dying = |peer| {
        Links::addresses_of_peer(peer).is_err_and(|error| error.kind() == std::io::ErrorKind::InvalidInput)
    };
    Ok(link.is_some_and(|link| !link.peer_namespace.is_some_and(is_dying)))
}

fn wanted(owner: &Owner<'_>, settings: &Settings, leases: &[Lease]) -> Vec<Entry> {
    let comment = format!("{} {} {}", owner.veth, owner.id, owner.network);
    let entry = |map, key, value| Entry { map, element: Element { key, value, comment: comment.clone() } };
    let addresses = || leases.iter().map(|lease| lease.address.addr());
    let masqueraded = addresses().filter(|_| settings.masquerade);
    let mut entries: Vec<_> =
        masqueraded.map(|ip| entry(Map::Masquerade(Ip::of(ip)), octets(ip), Vec::new())).collect();
    for target in Ip::BOTH.into_iter().filter_map(|ip| addresses().find(|address| Ip::of(*address) == ip)) {
        for port in settings.ports.iter().filter(|port| port.serves_family_of(target)) {
            let value = [&octets(target)[..], &port.to.to_be_bytes(), &[0, 0]].concat();
            entries.push(match port.bound() {
                Some(ip) => entry(Map::BoundPorts(Ip::of(ip)), [octets(ip), port_key(port)].concat(), value),
                None => entry(Map::Ports(Ip::of(target)), port_key(port), value),
            });
        }
    }
    entries
}

fn own_chain(settings: &Settings, leases: &[Lease]) -> Option<Chain> {
    let subnets = settings.ranges.iter().flatten().map(|range| range.subnet);
    let spared = subnets.chain(settings.not_masqueraded.iter().map(ipnet::IpNet::trunc));
    (settings.masquerade && !leases.is_empty()).then(|| ruleset::masquerade_chain(spared))
}

/// Removing an element twice would fail the whole batch.
fn drop_all(batch: &mut Batch, entries: &[Entry]) {
    let keys: BTreeSet<_> = entries.iter().map(|entry| (entry.map, &entry.element.key)).collect();
    keys.into_iter().for_each(|(map, key)| batch.remove_element(&table(), &map.name(), key));
}

fn look_up(nftables: &mut Nftables, map: Map, key: &[u8]) -> Result<Option<Entry>> {
    Ok(nftables.element(&table(), &map.name(), key).kernel()?.map(|element| Entry { map, element }))
}

fn lock() -> Result<Lock> {
    Lock::take(Path::new(LOCK), Access::Exclusive, SHORT_LOCK)
}

/// Each part of a key fills whole registers.
fn port_key(port: &Port) -> Vec<u8> {
    let [high, low] = port.host.to_be_bytes();
    vec![port.proto.number(), 0, 0, 0, high, low, 0, 0]
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

fn address(ip: Ip, bytes: &[u8]) -> Option<IpAddr> {
    match ip {
        Ip::V4 => bytes.first_chunk::<4>().map(|octets| (*octets).into()),
        Ip::V6 => bytes.first_chunk::<16>().map(|octets| (*octets).into()),
    }
}
