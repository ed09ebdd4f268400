//! Which destinations another program's rule is for, whether nftables or iptables wrote it.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use podwire_kernel::netlink::{attribute, attributes, field, ip_address, text};

use super::rule::{EXPRESSION_DATA, EXPRESSION_NAME};
use super::{DATA_VALUE, ListedRule, RULE_EXPRESSIONS};

/// A rule's conditions on the destination. All others, and negated ones, are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Selector {
    pub protocol: Option<u8>,
    pub destination: Option<IpNet>,
    pub ports: Vec<RangeInclusive<u16>>,
}

/// What the last expression left in its register.
#[derive(Clone, Copy)]
enum Loaded {
    Protocol,
    Port,
    /// With the length of a whole address. A prefix of whole bytes is loaded alone.
    Destination(usize),
    Other,
}

impl ListedRule {
    /// Attributes are numbered as in `nf_tables.h`.
    pub(crate) fn selector(&self) -> Selector {
        let (mut selector, mut loaded) = (Selector::default(), Loaded::Other);
        let (mut prefix, mut lowest) = (None, 0);
        let port = |bytes: &[u8]| field(bytes, 0).map_or(0, u16::from_be_bytes);
        for (_, expression) in attributes(attribute(&self.bytes, RULE_EXPRESSIONS).unwrap_or_default(), 0) {
            let name = attribute(expression, EXPRESSION_NAME).map(text).unwrap_or_default();
            let data = attribute(expression, EXPRESSION_DATA).unwrap_or_default();
            let word = |kind| attribute(data, kind).and_then(|word| field(word, 0)).map(u32::from_be_bytes);
            let value =
                |kind| attribute(data, kind).and_then(|nest| attribute(nest, DATA_VALUE)).unwrap_or_default();
            match (&*name, loaded, word(2)) {
                ("meta", _, Some(16)) => loaded = Loaded::Protocol,
                ("payload", _, header) => {
                    prefix = None;
                    loaded = match (header, word(3), word(4)) {
                        (Some(1), Some(6 | 9), Some(1)) => Loaded::Protocol,
                        (Some(1), Some(16), _) => Loaded::Destination(4),
                        (Some(1), Some(24), _) => Loaded::Destination(16),
                        (Some(2), Some(2), Some(2)) => Loaded::Port,
                        _ => Loaded::Other,
                    }
                }
                ("bitwise", ..) => prefix = Some(prefix_of(value(4))),
                ("cmp", Loaded::Protocol, Some(0)) => selector.protocol = value(3).first().copied(),
                ("cmp", Loaded::Destination(length), Some(0)) => {
                    let mut octets = value(3).to_vec();
                    let prefix = prefix.unwrap_or(octets.len().min(16) as u8 * 8);
                    octets.resize(length, 0);
                    selector.destination = ip_address(&octets).and_then(|ip| IpNet::new(ip, prefix).ok());
                }
                ("cmp", Loaded::Port, Some(0)) => selector.ports.push(port(value(3))..=port(value(3))),
                // A range is "at least" and then "at most", or an expression of its own.
                ("cmp", Loaded::Port, Some(5)) => lowest = port(value(3)),
                ("cmp", Loaded::Port, Some(3)) => selector.ports.push(lowest..=port(value(3))),
                ("range", Loaded::Port, Some(0)) => selector.ports.push(port(value(3))..=port(value(4))),
                ("match", ..) => selector.add_match(
                    &attribute(data, 1).map(text).unwrap_or_default(),
                    attribute(data, 3).unwrap_or_default(),
                ),
                _ => loaded = Loaded::Other,
            }
        }
        selector
    }
}

impl Selector {
    /// One of iptables' matches, laid out as in `xt_tcpudp.h`, `xt_sctp.h` and `xt_multiport.h`.
    pub(crate) fn add_match(&mut self, name: &str, info: &[u8]) {
        const MULTIPORT_RANGES: usize = 32;
        const MULTIPORT_NEGATED: usize = 47;
        let port = |offset| field(info, offset).map_or(0, u16::from_ne_bytes);
        let byte = |offset: usize| info.get(offset).copied().unwrap_or(0);
        match name {
            "tcp" if byte(11) & 2 == 0 => self.ports.push(port(4)..=port(6)),
            "udp" if byte(8) & 2 == 0 => self.ports.push(port(4)..=port(6)),
            "sctp" => self.ports.push(port(0)..=port(2)),
            // Its first byte is 0 for source ports.
            "multiport" if byte(0) != 0 && byte(MULTIPORT_NEGATED) == 0 => {
                let range = |nth: usize| {
                    let last = nth + usize::from(byte(MULTIPORT_RANGES + nth) != 0);
                    port(2 + 2 * nth)..=port(2 + 2 * last)
                };
                self.ports.extend((0..byte(1).into()).map(range));
            }
            _ => {}
        }
        // That is how a match says that it has no such condition.
        self.ports.retain(|range| *range != (0..=u16::MAX));
    }
}

pub(crate) fn prefix_of(mask: &[u8]) -> u8 {
    mask.iter().take(16).map(|byte| byte.count_ones() as u8).sum()
}
