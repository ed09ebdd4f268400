//! How far a connection goes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use crate::{Direction, Kind, PeerNetwork, Record, named_enum};

/// The addresses that the internet does not carry.
pub const PRIVATE_RANGES: [IpNet; 7] = [
    v4(10, 0, 8),
    v4(100, 64, 10),
    v4(169, 254, 16),
    v4(172, 16, 12),
    v4(192, 168, 16),
    v6(0xfc00, 7),
    v6(0xfe80, 10),
];

const fn v4(first: u8, second: u8, length: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(first, second, 0, 0), length))
}

const fn v6(first: u16, length: u8) -> IpNet {
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::new(first, 0, 0, 0, 0, 0, 0, 0), length))
}

pub(crate) fn is_private(ip: IpAddr) -> bool {
    PRIVATE_RANGES.iter().any(|range| range.contains(&ip))
}

named_enum! {
    /// Where a peer is, as seen from an owner.
    Locality, "one of same-node, same-zone, cross-zone, cross-region or internet" {
        SameNode = "same-node",
        SameZone = "same-zone",
        CrossZone = "cross-zone",
        CrossRegion = "cross-region",
        Internet = "internet",
    }
}

impl Record {
    /// `None` where a zone is unknown, as for a private address that no range names.
    pub fn locality(&self) -> Option<Locality> {
        let (ours, theirs) = (&self.owner.identity, &self.peer.identity);
        let differ = |one: &Option<String>, other: &Option<String>| Some(one.as_ref()? != other.as_ref()?);
        if self.peer.watched || self.peer.node.as_ref() == Some(&self.node) {
            Some(Locality::SameNode)
        } else if differ(&ours.region, &theirs.region) == Some(true) {
            Some(Locality::CrossRegion)
        } else if theirs.zone.is_some() {
            Some(if differ(&ours.zone, &theirs.zone)? { Locality::CrossZone } else { Locality::SameZone })
        } else {
            (self.has_outside_peer() && !is_private(self.true_remote().ip)).then_some(Locality::Internet)
        }
    }

    /// `None` for a pod that a selector can match.
    pub fn peer_network(&self) -> Option<PeerNetwork> {
        let ip = self.true_remote().ip;
        let is_one_of_many = self.peer.identity.kind == Kind::External
            && (self.direction != Direction::Out || !is_private(ip));
        match self.peer.identity.networked_pod() {
            Some(_) => None,
            None if is_one_of_many => {
                Some(PeerNetwork::Any { is_ipv4: ip.is_ipv4(), is_private: is_private(ip) })
            }
            None => Some(PeerNetwork::Address(ip)),
        }
    }

    /// An address that many peers can share, and that leaves [`Self::locality`] as it is.
    pub fn typical_peer_address(&self) -> IpAddr {
        let ip = self.true_remote().ip;
        match (ip, is_private(ip)) {
            (IpAddr::V4(_), true) if self.has_outside_peer() => Ipv4Addr::new(10, 0, 0, 0).into(),
            (IpAddr::V6(_), true) if self.has_outside_peer() => {
                Ipv6Addr::new(0xfc00, 0, 0, 0, 0, 0, 0, 0).into()
            }
            (IpAddr::V6(_), false) if self.has_outside_peer() => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        }
    }

    fn has_outside_peer(&self) -> bool {
        matches!(self.peer.identity.kind, Kind::External | Kind::Range)
    }
}
