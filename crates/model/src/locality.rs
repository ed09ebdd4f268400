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

named_enum! {
    /// All that a locality, a policy and a scope ask of an address. The history stores it with each row.
    AddressClass, "one of public-ipv4, private-ipv4, public-ipv6 or private-ipv6" {
        PublicV6 = "public-ipv6",
        PrivateV6 = "private-ipv6",
        PublicV4 = "public-ipv4",
        PrivateV4 = "private-ipv4",
    }
}

impl AddressClass {
    pub fn of(ip: IpAddr) -> Self {
        match (ip, PRIVATE_RANGES.iter().any(|range| range.contains(&ip))) {
            (IpAddr::V4(_), false) => Self::PublicV4,
            (IpAddr::V4(_), true) => Self::PrivateV4,
            (IpAddr::V6(_), false) => Self::PublicV6,
            (IpAddr::V6(_), true) => Self::PrivateV6,
        }
    }

    pub fn is_ipv4(self) -> bool {
        matches!(self, Self::PublicV4 | Self::PrivateV4)
    }

    pub fn is_private(self) -> bool {
        matches!(self, Self::PrivateV4 | Self::PrivateV6)
    }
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
    /// That of the peer's own address, behind any NAT.
    pub fn peer_class(&self) -> AddressClass {
        AddressClass::of(self.true_remote().ip)
    }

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
            (self.has_outside_peer() && !self.peer_class().is_private()).then_some(Locality::Internet)
        }
    }

    /// `None` for a pod that a selector can match.
    pub fn peer_network(&self) -> Option<PeerNetwork> {
        let class = self.peer_class();
        let is_one_of_many = self.peer.identity.kind == Kind::External
            && (self.direction != Direction::Out || !class.is_private());
        match self.peer.identity.networked_pod() {
            Some(_) => None,
            None if is_one_of_many => Some(PeerNetwork::Any(class)),
            None => Some(PeerNetwork::Address(self.true_remote().ip)),
        }
    }

    /// An address that many peers can share, and that leaves [`Self::locality`] as it is.
    pub fn typical_peer_address(&self) -> IpAddr {
        match Some(self.peer_class()).filter(|_| self.has_outside_peer()) {
            Some(AddressClass::PrivateV4) => Ipv4Addr::new(10, 0, 0, 0).into(),
            Some(AddressClass::PrivateV6) => Ipv6Addr::new(0xfc00, 0, 0, 0, 0, 0, 0, 0).into(),
            Some(AddressClass::PublicV6) => Ipv6Addr::UNSPECIFIED.into(),
            Some(AddressClass::PublicV4) | None => Ipv4Addr::UNSPECIFIED.into(),
        }
    }

    fn has_outside_peer(&self) -> bool {
        matches!(self.peer.identity.kind, Kind::External | Kind::Range)
    }
}
