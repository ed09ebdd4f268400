//! What the reference plugins write with their nftables backend, from their release 1.6.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::{Item, Trace, Words, mentions};
use crate::error::Kernel;
use crate::nftables::{Ip, Nftables, Table};
use crate::{Port, Protocol, Result, process};

const MASQUERADE: &str = "cni_plugins_masquerade";
const PORTS: &str = "cni_hostport";

/// Those plugins run `nft`, so it is there to print their rules.
pub(super) fn survey(tables: &[Table]) -> Result<Vec<Trace>> {
    let mut traces = Vec::new();
    for table in tables.iter().filter(|table| [MASQUERADE, PORTS].contains(&&*table.name)) {
        traces.extend(parse(
            table,
            &process::tool(&["nft"], &["-a", "list", "table", table.family(), &table.name], "")?,
        ));
    }
    Ok(traces)
}

fn parse(table: &Table, listing: &str) -> Vec<Trace> {
    let mut chain = "";
    let mut traces = Vec::new();
    for line in listing.lines().map(str::trim) {
        if let Some(rest) = line.strip_prefix("chain ") {
            chain = rest.split(' ').next().unwrap_or_default();
            continue;
        }
        let Some((rule, handle)) = line.rsplit_once(" # handle ") else { continue };
        let words = Words::of(rule);
        let (Some(comment), Ok(handle)) = (words.after("comment"), handle.parse()) else { continue };
        let item = Item::NftablesRule {
            table: table.clone(),
            chain: chain.to_owned(),
            handle,
            rule: rule.to_owned(),
        };
        traces.push(if table.name == MASQUERADE {
            let part = |key| {
                comment.split(", ").find_map(|part| part.strip_prefix(key)).filter(|name| !name.is_empty())
            };
            Trace {
                network: part("net: ").map(str::to_owned),
                id: part("id: ").map(str::to_owned),
                tag: comment.split(',').next().map(str::to_owned),
                address: words.address_after("saddr"),
                masquerades: true,
                ..Trace::of(item)
            }
        } else {
            let (port, target) = port_map(&words).unzip();
            Trace {
                id: Some(comment.to_owned()),
                port,
                address: target.or(words.address_after("daddr")),
                ..Trace::of(item)
            }
        });
    }
    traces
}

fn port_map(words: &Words) -> Option<(Port, IpAddr)> {
    let to: SocketAddr = words.after("to")?.parse().ok()?;
    let anywhere = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let port = Port {
        ip: Some(words.address_after("daddr").unwrap_or(anywhere)),
        host: words.after("dport")?.parse().ok()?,
        to: to.port(),
        proto: words.0.iter().find_map(|word| Protocol::named(word))?,
    };
    Some((port, to.ip()))
}

pub(super) fn is_entered(kernel: &mut Nftables, ip: Ip) -> Result<bool> {
    Ok(!kernel.rules(&Table::new(Some(ip), PORTS), Some("prerouting")).kernel()?.is_empty())
}

pub(super) fn may_map(kernel: &mut Nftables, tables: &[Table], ports: &[Port]) -> Result<bool> {
    // The header of an attribute that holds a value of two bytes.
    let short_value = [6_u16, 1].map(u16::to_ne_bytes).concat();
    for table in tables.iter().filter(|table| table.name == PORTS) {
        let rules = kernel.rules(table, None).kernel()?;
        let mut values = rules.iter().flat_map(|rule| mentions(&rule.bytes, &short_value));
        if values.any(|value| ports.iter().any(|port| value.starts_with(&port.host.to_be_bytes()))) {
            return Ok(true);
        }
    }
    Ok(false)
}
