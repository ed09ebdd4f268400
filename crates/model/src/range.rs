//! Names that an operator gives to addresses outside the cluster.

use std::cmp::Reverse;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::{Identity, Kind, ParseError};

/// A network with a name, written `10.20.0.0/16=orders-db` or `10.20.0.0/16=orders-db@zone-a`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedRange {
    network: IpNet,
    identity: Arc<Identity>,
}

impl NamedRange {
    pub fn new(network: IpNet, name: &str, zone: Option<&str>) -> Self {
        let identity = Identity { zone: zone.map(str::to_owned), ..Identity::named(Kind::Range, name) };
        Self { network: network.trunc(), identity: Arc::new(identity) }
    }
}

/// A table of named ranges.
#[derive(Clone, Debug, Default)]
pub struct Ranges(Vec<NamedRange>);

impl Ranges {
    pub fn new(mut ranges: Vec<NamedRange>) -> Self {
        ranges.sort_by_key(|range| Reverse(range.network.prefix_len()));
        Self(ranges)
    }

    /// The narrowest range that holds `ip`; of two alike, the one given first.
    pub fn find(&self, ip: IpAddr) -> Option<&Arc<Identity>> {
        let ip = ip.to_canonical();
        self.0.iter().find(|range| range.network.contains(&ip)).map(|range| &range.identity)
    }
}

impl FromStr for NamedRange {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        parse(text).ok_or_else(|| {
            ParseError::new(
                text,
                "a named range such as 10.20.0.0/16=orders-db or 10.20.0.0/16=orders-db@zone-a",
            )
        })
    }
}

fn parse(text: &str) -> Option<NamedRange> {
    let (network, names) = text.split_once('=')?;
    let network = word(network)?;
    let network = network.parse().ok().or_else(|| network.parse::<IpAddr>().ok().map(IpNet::from))?;
    let names = word(names)?;
    Some(match names.split_once('@') {
        Some((name, zone)) => NamedRange::new(network, word(name)?, Some(word(zone)?)),
        None => NamedRange::new(network, names, None),
    })
}

/// Without the spaces and quotes that a config file would have around it.
fn word(text: &str) -> Option<&str> {
    let word = text.trim().trim_matches(['"', '\'']).trim();
    (!word.is_empty() && !word.contains(|c: char| c.is_control() || c == '=')).then_some(word)
}

impl fmt::Display for NamedRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.network, self.identity.name.as_deref().unwrap_or_default())?;
        self.identity.zone.iter().try_for_each(|zone| write!(f, "@{zone}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_read_as_people_type_it() {
        for (typed, written) in [
            ("10.20.0.0/16=orders-db", "10.20.0.0/16=orders-db"),
            (" 10.20.3.4/16 = \"orders-db\"\r", "10.20.0.0/16=orders-db"),
            ("2001:DB8::/32=lab @ zone-a", "2001:db8::/32=lab@zone-a"),
            ("10.20.0.9=primary", "10.20.0.9/32=primary"),
        ] {
            assert_eq!(typed.parse::<NamedRange>().unwrap().to_string(), written);
        }
        for typed in
            ["", "10.0.0.0/8", "10.0.0.0/33=a", "a=10.0.0.0/8", "10.0.0.0/8=", "10.0.0.0/8=a@", "::/0=a=b"]
        {
            assert!(typed.parse::<NamedRange>().is_err(), "{typed}");
        }
    }

    #[test]
    fn the_longest_prefix_wins() {
        let ranges = ["10.0.0.0/8=office", "10.20.0.0/16=db@a"].map(|text| text.parse().unwrap());
        let ranges = Ranges::new(ranges.into());
        let name = |ip: &str| ranges.find(ip.parse().unwrap()).and_then(|found| found.name.as_deref());
        assert_eq!(name("10.20.1.1"), Some("db"));
        assert_eq!(name("::ffff:10.21.1.1"), Some("office"));
        assert_eq!(name("11.0.0.1"), None);
    }
}
