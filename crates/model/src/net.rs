//! Protocols, addresses and tuples.

use std::borrow::Cow;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use crate::{ParseError, serde_as_text};

/// An IP protocol. ICMP is one protocol here, in both families.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Proto(u8);

const ICMP_V6: u8 = 58;

/// IANA's keywords for the protocols that a node is likely to see. Others are written as numbers.
const PROTO_NAMES: [(u8, &str); 16] = [
    (1, "icmp"),
    (2, "igmp"),
    (4, "ipip"),
    (6, "tcp"),
    (17, "udp"),
    (33, "dccp"),
    (41, "ipv6"),
    (47, "gre"),
    (50, "esp"),
    (51, "ah"),
    (89, "ospf"),
    (103, "pim"),
    (112, "vrrp"),
    (115, "l2tp"),
    (132, "sctp"),
    (136, "udplite"),
];

impl Proto {
    pub const ICMP: Self = Self(1);
    pub const TCP: Self = Self(6);
    pub const UDP: Self = Self(17);

    pub const fn from_number(number: u8) -> Self {
        if number == ICMP_V6 { Self::ICMP } else { Self(number) }
    }

    pub const fn number(self) -> u8 {
        self.0
    }

    /// IANA's keyword, or else its number.
    pub fn name(self) -> Cow<'static, str> {
        let known = PROTO_NAMES.iter().find(|(number, _)| *number == self.0);
        known.map_or_else(|| self.0.to_string().into(), |(_, name)| (*name).into())
    }

    /// Whether records of this protocol carry ports.
    pub fn has_ports(self) -> bool {
        self == Self::TCP || self == Self::UDP
    }
}

/// An address, with a port where the protocol has them and the speaker knows it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub port: Option<u16>,
}

impl Endpoint {
    /// A mapped IPv4 address becomes IPv4, so that one end has one spelling.
    pub fn new(ip: IpAddr, port: Option<u16>) -> Self {
        Self { ip: ip.to_canonical(), port }
    }

    /// Whether `other` is this endpoint. Without a port, this stands for every port of its address.
    pub fn covers(self, other: Self) -> bool {
        self.ip == other.ip && self.port.is_none_or(|port| other.port == Some(port))
    }

    /// Whether, as a question's peer, it stands for any address with its port.
    pub fn is_a_port_alone(self) -> bool {
        self.ip == Ipv4Addr::UNSPECIFIED && self.port.is_some()
    }

    /// The same as [`Self::covers`], for a question's peer.
    pub fn covers_peer(self, other: Self) -> bool {
        self.covers(other) || self.is_a_port_alone() && self.port == other.port
    }

    /// As a question's peer: `:22` for a port alone.
    pub fn peer_text(self) -> String {
        self.port
            .filter(|_| self.is_a_port_alone())
            .map_or_else(|| self.to_string(), |port| format!(":{port}"))
    }
}

/// One direction of a connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tuple {
    pub src: Endpoint,
    pub dst: Endpoint,
    pub proto: Proto,
}

impl Tuple {
    /// Drops the ports of a protocol whose records have none.
    pub fn new(proto: Proto, src: (IpAddr, u16), dst: (IpAddr, u16)) -> Self {
        let end = |(ip, port)| Endpoint::new(ip, proto.has_ports().then_some(port));
        Self { src: end(src), dst: end(dst), proto }
    }

    #[must_use]
    pub fn reversed(self) -> Self {
        Self { src: self.dst, dst: self.src, proto: self.proto }
    }
}

impl fmt::Display for Proto {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name())
    }
}

impl FromStr for Proto {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let name = text.trim().to_ascii_lowercase();
        if matches!(name.as_str(), "icmpv4" | "icmpv6" | "icmp6" | "ipv6-icmp") {
            return Ok(Self::ICMP);
        }
        let named = PROTO_NAMES.iter().find(|(_, known)| *known == name).map(|(number, _)| *number);
        named
            .or_else(|| name.parse().ok())
            .map(Self::from_number)
            .ok_or_else(|| ParseError::new(text, "a protocol such as tcp, udp, icmp or a number up to 255"))
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self::new(address.ip(), Some(address.port()))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => SocketAddr::new(self.ip, port).fmt(f),
            None => self.ip.fmt(f),
        }
    }
}

impl FromStr for Endpoint {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let trimmed = text.trim();
        if let Ok(address) = trimmed.parse::<SocketAddr>() {
            return Ok(address.into());
        }
        let bare = trimmed.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(trimmed);
        bare.parse().map(|ip| Self::new(ip, None)).map_err(|_| {
            ParseError::new(text, "an address such as 192.0.2.11, 192.0.2.11:443 or [2001:db8::11]:443")
        })
    }
}

impl fmt::Display for Tuple {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} > {}", self.proto, self.src, self.dst)
    }
}

macro_rules! debug_as_display {
    ($($type:ty),+) => {$(
        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    )+};
}

debug_as_display!(Proto, Endpoint, Tuple);
serde_as_text!(Proto);
serde_as_text!(Endpoint);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_have_one_spelling() {
        for (typed, written) in [
            (" 192.0.2.11:443\r", "192.0.2.11:443"),
            ("192.0.2.11", "192.0.2.11"),
            ("[::ffff:10.244.1.2]:47442", "10.244.1.2:47442"),
            ("[2001:0DB8:0000:0000:0000:0000:0000:0011]:80", "[2001:db8::11]:80"),
            ("[2001:db8::11]", "2001:db8::11"),
            ("2001:db8::11", "2001:db8::11"),
        ] {
            assert_eq!(typed.parse::<Endpoint>().unwrap().to_string(), written);
        }
    }

    #[test]
    fn a_bad_endpoint_is_named_with_the_right_form() {
        for typed in ["", "web:80", "192.0.2.11:70000", "192.0.2.256", "192.0.2.11:", "010.0.0.1"] {
            let message = typed.parse::<Endpoint>().unwrap_err().to_string();
            assert!(message.starts_with(&format!("{typed:?} is not an address such as")), "{message}");
        }
    }

    #[test]
    fn every_protocol_reads_back() {
        for number in 0..=u8::MAX {
            let proto = Proto::from_number(number);
            assert_eq!(proto.to_string().parse(), Ok(proto));
        }
        assert_eq!(Proto::from_number(58).to_string(), "icmp");
    }
}
