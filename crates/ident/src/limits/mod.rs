//! What keeps one client from taking the server, or the server from taking the node.

mod rate;
mod slots;

use std::net::{IpAddr, Ipv6Addr};

pub(crate) use rate::{Budget, Pacer};
pub(crate) use slots::{Admission, SlotId, Slots};

/// An IPv4 address, or an IPv6 /64, since one host may use every address of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Source(IpAddr);

impl From<IpAddr> for Source {
    fn from(ip: IpAddr) -> Self {
        Self(match ip.to_canonical() {
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
            ip => ip,
        })
    }
}

#[cfg(test)]
fn source(ip: &str) -> Source {
    ip.parse::<IpAddr>().unwrap().into()
}

#[test]
fn a_source_is_an_ipv4_address_or_an_ipv6_network() {
    assert_eq!(source("2001:db8::1"), source("2001:db8::ffff:0:0:2"));
    assert_ne!(source("2001:db8::1"), source("2001:db8:0:1::1"));
    assert_eq!(source("::ffff:192.0.2.1"), source("192.0.2.1"));
    assert_ne!(source("::ffff:192.0.2.1"), source("::ffff:192.0.2.2"));
}
