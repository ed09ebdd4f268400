//! What `bridge`, `ptp`, `portmap` and `firewall` write with iptables.

use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::{Item, Trace, Words, mentions};
use crate::error::Kernel;
use crate::nftables::{Ip, ListedRule, Nftables, Table};
use crate::xtables;
use crate::{Error, ErrorKind, Port, Protocol, Result, process};

/// A node can have rules in both at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Backend {
    Nft,
    Legacy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tool {
    pub(crate) ip: Ip,
    pub(crate) backend: Backend,
}

impl Tool {
    /// Applies a script in the form of `iptables-save`, each table of it whole or not at all.
    pub(crate) fn restore(self, script: &str) -> Result<()> {
        self.run("restore", &["--noflush", "--wait"], script).map(drop)
    }

    pub(crate) fn save(self, table: &str) -> Result<String> {
        self.run("save", &["-t", table], "")
    }

    /// Whether plain `iptables` is installed, and writes to this backend.
    pub(crate) fn is_the_default(self) -> bool {
        let Some(program) = process::find_tool(self.stem()).and_then(|path| path.canonicalize().ok()) else {
            return false;
        };
        // Before release 1.8, `xtables-multi` was the only one.
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        (name.contains("legacy") || name == "xtables-multi") == (self.backend == Backend::Legacy)
    }

    fn run(self, verb: &str, args: &[&str], input: &str) -> Result<String> {
        let backend = if self.backend == Backend::Nft { "nft" } else { "legacy" };
        process::tool(
            &[&format!("{}-{backend}-{verb}", self.stem()), &format!("{}-{verb}", self.stem())],
            args,
            input,
        )
    }

    fn stem(self) -> &'static str {
        if self.ip == Ip::V4 { "iptables" } else { "ip6tables" }
    }
}

impl fmt::Display for Tool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", self.stem(), if self.backend == Backend::Nft { "" } else { "-legacy" })
    }
}

pub(super) fn survey(tables: &[Table]) -> Result<Vec<Trace>> {
    let mut kernel = Nftables::open().kernel()?;
    let mut traces = Vec::new();
    for (ip, table) in Ip::BOTH.into_iter().flat_map(|ip| [(ip, "nat"), (ip, "filter")]) {
        let in_nft = Table::new(Some(ip), table);
        // A table of that name may be native, and the node may then have no iptables at all.
        let shared = if table == "nat" { "POSTROUTING" } else { "CNI-FORWARD" };
        let has_nft = tables.contains(&in_nft) && kernel.has_chain(&in_nft, shared).kernel()?;
        for (backend, exists) in [(Backend::Nft, has_nft), (Backend::Legacy, xtables::exists(ip, table))] {
            if exists {
                let tool = Tool { ip, backend };
                let saved = tool.save(table)?;
                // One native rule makes it print a comment in place of the table, and succeed.
                let is_hidden = backend == Backend::Nft && !saved.lines().any(|line| line.starts_with('*'));
                let is_a_plugins = |rule: &ListedRule| mentions(&rule.bytes, b"CNI-").next().is_some();
                if is_hidden && kernel.rules(&in_nft, Some(shared)).kernel()?.iter().any(is_a_plugins) {
                    let message = format!(
                        "{tool} cannot show the table {table}, which has rules of CNI plugins; \
                         move the rules that `nft` added there to a table of their own"
                    );
                    return Err(Error::new(ErrorKind::Conflict, message));
                }
                traces.extend(parse(tool, table, &saved));
            }
        }
    }
    Ok(traces)
}

fn parse(tool: Tool, table: &'static str, saved: &str) -> Vec<Trace> {
    let mut traces = Vec::new();
    let mut owners = HashMap::new();
    for line in saved.lines().filter(|line| line.contains("CNI-")) {
        if let Some(name) = line
            .strip_prefix(':')
            .and_then(|line| line.split(' ').next())
            .filter(|name| is_a_containers(name))
        {
            traces.push(Trace {
                tag: Some(name.to_owned()),
                ..Trace::of(Item::IptablesChain { tool, name: name.to_owned() })
            });
        }
        let Some(rule) = line.strip_prefix("-A ") else { continue };
        let words = Words::of(line);
        let (chain, target) = (words.after("-A").unwrap_or_default(), words.after("-j").unwrap_or_default());
        let mut trace = Trace::of(Item::IptablesRule { tool, table, rule: rule.to_owned() });
        trace.tag = [chain, target].into_iter().find(|name| is_a_containers(name)).map(str::to_owned);
        match (chain, &trace.tag) {
            ("CNI-FORWARD", _) if target == "ACCEPT" => {
                trace.address = words.address_after("-s").or(words.address_after("-d"))
            }
            ("POSTROUTING", Some(_)) => {
                (trace.address, trace.masquerades) = (words.address_after("-s"), true)
            }
            (_, Some(_)) => (trace.port, trace.address) = port_map(&words).unzip(),
            (_, None) => {}
        }
        let comment = Words::of(words.after("--comment").unwrap_or_default());
        if let (Some(tag), Some(network), Some(id)) =
            (&trace.tag, comment.after("name:"), comment.after("id:"))
        {
            owners.insert(tag.clone(), (network.to_owned(), id.to_owned()));
        }
        if trace.tag.is_some() || trace.address.is_some() {
            traces.push(trace);
        }
    }
    for trace in &mut traces {
        (trace.network, trace.id) = trace.tag.as_ref().and_then(|tag| owners.get(tag)).cloned().unzip();
    }
    traces
}

/// `CNI-` or `CNI-DN-`, and a hash that brings the name to iptables' limit.
fn is_a_containers(chain: &str) -> bool {
    let hash = chain.strip_prefix("CNI-DN-").or(chain.strip_prefix("CNI-"));
    chain.len() == 28 && hash.is_some_and(|hash| hash.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn port_map(words: &Words) -> Option<(Port, IpAddr)> {
    let to: SocketAddr = words.after("--to-destination")?.parse().ok()?;
    let anywhere = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let port = Port {
        ip: Some(words.address_after("-d").unwrap_or(anywhere)),
        host: words.after("--dport")?.parse().ok()?,
        to: to.port(),
        proto: Protocol::named(words.after("-p")?)?,
    };
    Some((port, to.ip()))
}

/// `portmap` enters each container's chain by a `multiport` match, whose ports follow its name.
pub(super) fn may_map(kernel: &mut Nftables, tables: &[Table], ports: &[Port]) -> Result<bool> {
    /// The rest of the name's field, a revision, and a count before fifteen ports.
    const REACH: usize = 64;
    let has_port = |bytes: &[u8]| {
        let mut pairs =
            mentions(bytes, b"multiport\0").flat_map(|rest| rest[..rest.len().min(REACH)].as_chunks().0);
        pairs.any(|pair| ports.iter().any(|port| port.host == u16::from_ne_bytes(*pair)))
    };
    for ip in Ip::BOTH {
        let table = Table::new(Some(ip), "nat");
        let rules = if tables.contains(&table) {
            kernel.rules(&table, Some("CNI-HOSTPORT-DNAT")).kernel()?
        } else {
            Vec::new()
        };
        // A later iptables may write that match in nftables' own terms.
        let is_opaque = |bytes: &[u8]| mentions(bytes, b"multiport\0").next().is_none();
        if rules.iter().any(|rule| is_opaque(&rule.bytes) || has_port(&rule.bytes))
            || xtables::read(ip, "nat").kernel()?.is_some_and(|table| has_port(&table.rules))
        {
            return Ok(true);
        }
    }
    Ok(false)
}

pub(super) fn is_entered(kernel: &mut Nftables, ip: Ip) -> Result<bool> {
    let enters = |rule: &ListedRule| mentions(&rule.bytes, b"CNI-HOSTPORT-DNAT").next().is_some();
    if kernel.rules(&Table::new(Some(ip), "nat"), Some("PREROUTING")).kernel()?.iter().any(enters) {
        return Ok(true);
    }
    let legacy = xtables::exists(ip, "nat").then(|| Tool { ip, backend: Backend::Legacy }.save("nat"));
    let saved = legacy.transpose()?.unwrap_or_default();
    Ok(saved.lines().any(|line| line.starts_with("-A PREROUTING") && line.ends_with("-j CNI-HOSTPORT-DNAT")))
}

/// Whether the policy of FORWARD is drop, in either backend.
pub(crate) fn drops_forwarded(ip: Ip) -> Result<bool> {
    let in_nft =
        Nftables::open().and_then(|mut it| it.drops_forwarded(&Table::new(Some(ip), "filter"), "FORWARD"));
    Ok(in_nft.kernel()? || xtables::read(ip, "filter").kernel()?.is_some_and(|table| table.drops_forwarded))
}

pub(super) fn remove(items: &[&Item]) -> Vec<Error> {
    let mut scripts: BTreeMap<(Tool, &str), [String; 2]> = BTreeMap::new();
    for item in items {
        // A chain can go only after the rules in it and those that lead to it.
        let _ = match item {
            Item::IptablesRule { tool, table, rule } => {
                writeln!(scripts.entry((*tool, table)).or_default()[0], "-D {rule}")
            }
            Item::IptablesChain { tool, name } => {
                writeln!(scripts.entry((*tool, "nat")).or_default()[1], "-X {name}")
            }
            _ => Ok(()),
        };
    }
    let apply = |((tool, table), [rules, chains]): ((Tool, &str), [String; 2])| {
        tool.restore(&format!("*{table}\n{rules}{chains}COMMIT\n")).err()
    };
    scripts.into_iter().filter_map(apply).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_is_owned_by_whoever_its_entry_names_and_shared_rules_by_nobody() {
        let saved = r#"*nat
:CNI-DN-0123456789abcdef01234 - [0:0]
:CNI-HOSTPORT-DNAT - [0:0]
-A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
-A CNI-DN-0123456789abcdef01234 -d fd00::1/128 -p udp -m udp --dport 53 -j DNAT --to-destination [fd00:1::2]:5353
-A CNI-HOSTPORT-DNAT -p udp -m comment --comment "dnat name: \"apps\" id: \"web\"" -m multiport --dports 53 -j CNI-DN-0123456789abcdef01234
"#;
        let traces = parse(Tool { ip: Ip::V6, backend: Backend::Nft }, "nat", saved);
        let owners: Vec<_> =
            traces.iter().map(|trace| (trace.network.as_deref(), trace.id.as_deref())).collect();
        assert_eq!(owners, [(Some("apps"), Some("web")); 3]);
        assert_eq!(traces[1].port.unwrap().to_string(), "[fd00::1]:53:5353/udp");
        assert_eq!(traces[1].address, "fd00:1::2".parse().ok());
    }
}
