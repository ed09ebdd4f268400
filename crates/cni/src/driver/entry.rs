//! A workload's masquerade and port maps, as elements of the maps. Each names its owner in its comment.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::ruleset::{self, Map, table};
use super::saved::Saved;
use super::settings::Snat;
use crate::error::Kernel;
use crate::nftables::{Element, Ip, MAX_COMMENT, Nftables};
use crate::{Port, Protocol, Result};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Entry {
    pub(crate) map: Map,
    pub(super) element: Element,
}

impl Entry {
    /// Those that an attachment should have.
    pub(super) fn all_of(saved: &Saved) -> Vec<Self> {
        let mut comment = format!("{} {} {}", saved.veth, saved.id, saved.network);
        comment.truncate(comment.floor_char_boundary(MAX_COMMENT));
        let mut entries = Vec::new();
        let mut add = |map, key, value, chain| {
            entries.push(Self { map, element: Element { key, value, chain, comment: comment.clone() } });
        };
        if let Some(spared) = &saved.masquerade_except {
            let [masquerade, invalid] = ruleset::masquerade_chains(spared).map(|chain| chain.name);
            for ip in saved.addresses.iter().copied() {
                add(Map::Masquerade(Ip::of(ip)), octets(ip), Vec::new(), Some(masquerade.clone()));
                add(Map::Invalid(Ip::of(ip)), octets(ip), Vec::new(), Some(invalid.clone()));
            }
        }
        let snat = match saved.snat {
            Snat::Local => None,
            Snat::Never => Some(ruleset::SNAT_NEVER),
            Snat::Always => Some(ruleset::SNAT_ALWAYS),
        };
        for ip in Ip::BOTH {
            let Some(target) = saved.addresses.iter().copied().find(|it| Ip::of(*it) == ip) else { continue };
            for port in saved.ports.iter().filter(|port| port.serves_family_of(target)) {
                let key = port_key(port.bound(), port);
                let (ports, snats) = match port.bound() {
                    Some(_) => (Map::BoundPorts(ip), Map::BoundSnat(ip)),
                    None => (Map::Ports(ip), Map::Snat(ip)),
                };
                add(
                    ports,
                    key.clone(),
                    [&octets(target)[..], &port.to.to_be_bytes(), &[0, 0]].concat(),
                    None,
                );
                if let Some(chain) = snat {
                    add(snats, key, Vec::new(), Some(chain.to_owned()));
                }
            }
        }
        entries
    }

    /// All that the kernel has.
    pub(crate) fn list(nftables: &mut Nftables) -> Result<Vec<Self>> {
        let mut entries = Vec::new();
        if nftables.tables().kernel()?.contains(&table()) {
            for map in Map::all() {
                entries.extend(Self::list_in(nftables, map)?);
            }
        }
        Ok(entries)
    }

    /// Each element that takes packets meant for one of `ports`, with that port.
    pub(crate) fn rivals(nftables: &mut Nftables, ports: &[Port]) -> Result<Vec<(Port, Self)>> {
        let mut found = Vec::new();
        for ip in Ip::BOTH.into_iter().filter(|_| !ports.is_empty()) {
            let bound = Self::list_in(nftables, Map::BoundPorts(ip))?;
            for port in ports.iter().filter(|port| port.ip.is_none_or(|own| Ip::of(own) == ip)) {
                let everywhere = Self::look_up(nftables, Map::Ports(ip), &port_key(None, port))?;
                let overlapping =
                    bound.iter().filter(|entry| entry.port().is_some_and(|theirs| theirs.overlaps(port)));
                found.extend(overlapping.cloned().chain(everywhere).map(|entry| (*port, entry)));
            }
        }
        Ok(found)
    }

    /// The element that the kernel has in this one's place.
    pub(super) fn present(&self, nftables: &mut Nftables) -> Result<Option<Self>> {
        Self::look_up(nftables, self.map, &self.element.key)
    }

    /// A sum, so that elements can be added to it and taken from it in any order.
    pub(super) fn checksum<'a>(entries: impl IntoIterator<Item = &'a Self>) -> u64 {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        entries.into_iter().fold(0, |sum, entry| sum.wrapping_add(hasher.hash_one(entry)))
    }

    pub(super) fn place(&self) -> (Map, &[u8]) {
        (self.map, &self.element.key)
    }

    /// Its owner's veth, ID and network. Long names are cut short.
    pub(crate) fn owner(&self) -> [&str; 3] {
        let mut words = self.element.comment.split(' ');
        [(); 3].map(|()| words.next().unwrap_or_default())
    }

    /// The workload's address.
    pub(crate) fn address(&self) -> Option<IpAddr> {
        match self.map {
            Map::Masquerade(ip) | Map::Invalid(ip) => address(ip, &self.element.key),
            Map::Ports(ip) | Map::BoundPorts(ip) => address(ip, &self.element.value),
            Map::Snat(_) | Map::BoundSnat(_) => None,
        }
    }

    pub(crate) fn masquerades(&self) -> bool {
        matches!(self.map, Map::Masquerade(_))
    }

    pub(crate) fn port(&self) -> Option<Port> {
        let Element { key, value, .. } = &self.element;
        let ip = match self.map {
            Map::Ports(Ip::V4) => Ipv4Addr::UNSPECIFIED.into(),
            Map::Ports(Ip::V6) => Ipv6Addr::UNSPECIFIED.into(),
            Map::BoundPorts(ip) => address(ip, key)?,
            _ => return None,
        };
        let ([proto, _, _, _, a, b, _, _], [c, d, _, _]) = (*key.last_chunk()?, *value.last_chunk()?);
        let proto = Protocol::ALL.into_iter().find(|known| known.number() == proto)?;
        Some(Port { ip: Some(ip), host: u16::from_be_bytes([a, b]), to: u16::from_be_bytes([c, d]), proto })
    }

    fn list_in(nftables: &mut Nftables, map: Map) -> Result<Vec<Self>> {
        let elements = nftables.elements(&table(), &map.name()).kernel()?;
        Ok(elements.into_iter().map(|element| Self { map, element }).collect())
    }

    fn look_up(nftables: &mut Nftables, map: Map, key: &[u8]) -> Result<Option<Self>> {
        Ok(nftables.element(&table(), &map.name(), key).kernel()?.map(|element| Self { map, element }))
    }
}

/// The key of a map from a protocol and a port, or from an address and those. Each part fills whole registers.
pub(crate) fn port_key(ip: Option<IpAddr>, port: &Port) -> Vec<u8> {
    let [high, low] = port.host.to_be_bytes();
    [ip.map(octets).unwrap_or_default(), vec![port.proto.number(), 0, 0, 0, high, low, 0, 0]].concat()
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
