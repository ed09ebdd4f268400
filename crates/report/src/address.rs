//! Addresses and ports, as reports write them.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use podwire_model::{Endpoint, ParseError};
use regex_lite::Regex;

use crate::pattern::pattern;

/// OpenSSH's `port 22`, BIND's `#22`, tcpdump's `.22`, PostgreSQL's `(22)`, and a colon after bare IPv6.
static WITH_PORT: LazyLock<Regex> =
    pattern!(r"^(.+?)(?:,?\s*\(?port[\s:=]*|\s*[#:(]\s*|\.|\s+)(\d{1,5})\)?$");

pub fn parse(typed: &str) -> Result<Endpoint, ParseError> {
    typed.parse().or_else(|error| as_reported(typed).ok_or(error))
}

/// As `parse`, and `:22` is their port at any address.
pub fn parse_peer(typed: &str) -> Result<Endpoint, ParseError> {
    match typed.trim().strip_prefix(':').filter(|port| !port.contains(':')) {
        Some(port) => {
            parse_port(port)?.map(any_host).ok_or_else(|| ParseError::new(typed, "a port from 1 to 65535"))
        }
        None => parse(typed),
    }
}

/// Their port, where their address is not known.
pub fn any_host(port: u16) -> Endpoint {
    Endpoint::new(Ipv4Addr::UNSPECIFIED.into(), Some(port))
}

/// A spreadsheet may have made a decimal of it, or grouped its thousands. Reports write 0 for no port.
pub fn parse_port(typed: &str) -> Result<Option<u16>, ParseError> {
    static NUMBER: LazyLock<Regex> =
        pattern!(r"^(?:(\d+)(?:[.,]00?)?|([1-9]\d?)[.,' ’](\d{3})(?:[.,]00?)?)$");
    let digits = |found: regex_lite::Captures| -> String {
        found.iter().skip(1).flatten().map(|part| part.as_str()).collect()
    };
    let port = NUMBER.captures(typed.trim()).and_then(|found| digits(found).parse::<u16>().ok());
    port.map(|port| (port != 0).then_some(port))
        .ok_or_else(|| ParseError::new(typed, "a port from 1 to 65535"))
}

fn as_reported(typed: &str) -> Option<Endpoint> {
    if typed.len() > 200 || !typed.contains(['.', ':', '[']) {
        return None;
    }
    let mut text = typed.trim().to_ascii_lowercase();
    for (defanged, plain) in [("[.]", "."), ("(.)", "."), ("{.}", "."), ("[dot]", "."), ("[:]", ":")] {
        text = text.replace(defanged, plain);
    }
    if let Some(endpoint) = text.parse().ok().or_else(|| Some(Endpoint::new(host(&text)?, None))) {
        return Some(endpoint);
    }
    let found = WITH_PORT.captures(&text)?;
    Some(Endpoint::new(host(&found[1])?, Some(found[2].parse().ok()?)))
}

/// One address, which may be written as the range that holds it alone.
fn host(text: &str) -> Option<IpAddr> {
    let text = text.strip_suffix(if text.contains(':') { "/128" } else { "/32" }).unwrap_or(text);
    text.parse::<Endpoint>().ok().filter(|end| end.port.is_none()).map(|end| end.ip)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_spell_one_end_in_many_ways() {
        for typed in [
            "192.0.2.11 port 4431",
            "192.0.2.11, Port: 4431",
            "192.0.2.11#4431",
            "192.0.2.11.4431",
            "192.0.2.11(4431)",
            "192[.]0[.]2[.]11[:]4431",
            "::ffff:192.0.2.11:4431",
            "[::FFFF:c000:20b]:4431",
            "192.0.2.11/32 4431",
        ] {
            assert_eq!(parse(typed).unwrap().to_string(), "192.0.2.11:4431", "{typed}");
        }
        for (typed, written) in [
            ("192.0.2[.]11/32", "192.0.2.11"),
            ("2001:db8::11/128", "2001:db8::11"),
            ("2001:db8::11.443", "[2001:db8::11]:443"),
            ("2001:db8::11:47244", "[2001:db8::11]:47244"),
            ("2001:db8::11:443", "2001:db8::11:443"),
        ] {
            assert_eq!(parse(typed).unwrap().to_string(), written);
        }
        for typed in ["192.0.2.0/24", "2001:db8::/32", "192.0.2.11#70000", "192.0.2.4431", "192.0.2.11:1:2"] {
            assert!(parse(typed).is_err(), "{typed}");
        }
    }

    #[test]
    fn a_peer_may_be_a_port_alone() {
        assert_eq!(parse_peer(":22").unwrap().to_string(), "0.0.0.0:22");
        assert_eq!(parse_peer("::1").unwrap().to_string(), "::1");
        assert!([":0", ":", ":70000", ":ssh"].iter().all(|typed| parse_peer(typed).is_err()));
        assert!(parse(":22").is_err());
    }

    #[test]
    fn ports_survive_a_spreadsheet() {
        assert_eq!(
            ["4431", "4431.0", "4431,00", "4,431", "4.431"].map(|text| parse_port(text).unwrap()),
            [Some(4431); 5]
        );
        assert!(["4431.5", "65536", "-1", "ssh", ""].iter().all(|text| parse_port(text).is_err()));
    }
}
