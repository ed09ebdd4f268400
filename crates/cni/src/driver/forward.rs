//! Lets a bridge's traffic through a forward chain whose policy is drop, as on a Docker host.
//!
//! An accept in our own table would not override that, so the rules go at the end of the chain itself, where they
//! replace the policy and none of the admin's rules. They are added once for a bridge.

use podwire_kernel::nftables::{Batch, Field, Ip, Nftables, Rule, Table, Verdict};
use podwire_kernel::xtables;

use super::ipam::Lease;
use crate::Result;
use crate::error::Kernel;
use crate::remains::iptables::{Backend, Tool};
use crate::remains::mentions;

/// A chain that drops, and lacks our rules.
enum Obstacle {
    /// iptables would refuse a table with rules that it did not write.
    Iptables(Tool),
    Nftables(Table, &'static str),
}

pub(super) fn allow(nftables: &mut Nftables, bridge: &str, leases: &[Lease]) -> Result<()> {
    let comment = comment(bridge);
    for obstacle in obstacles(nftables, bridge, leases)? {
        match obstacle {
            Obstacle::Iptables(tool) => tool.restore(&format!(
                "*filter\n\
                 -A FORWARD -i {bridge} -m comment --comment \"{comment}\" -j ACCEPT\n\
                 -A FORWARD -o {bridge} -m conntrack --ctstate RELATED,ESTABLISHED,DNAT -m comment --comment \"{comment}\" -j ACCEPT\n\
                 COMMIT\n"
            ))?,
            Obstacle::Nftables(table, chain) => {
                let on = |side| Rule::new(&comment).is(side, &Field::name(bridge));
                let mut batch = Batch::default();
                for rule in [
                    on(Field::InputName),
                    on(Field::OutputName).has_any_bit(Field::ConnectionState, Field::ESTABLISHED_OR_RELATED),
                    on(Field::OutputName).has_any_bit(Field::ConnectionStatus, Field::DNAT),
                ] {
                    batch.append_rule(&table, chain, &rule.then(Verdict::Accept));
                }
                nftables.commit(batch).kernel()?;
            }
        }
    }
    Ok(())
}

pub(super) fn problems(nftables: &mut Nftables, bridge: &str, leases: &[Lease]) -> Result<Vec<String>> {
    let describe = |obstacle| match obstacle {
        Obstacle::Iptables(tool) => format!("FORWARD of {tool} drops the traffic of {bridge}"),
        Obstacle::Nftables(table, chain) => {
            format!("the chain `{} {} {chain}` drops the traffic of {bridge}", table.family(), table.name)
        }
    };
    Ok(obstacles(nftables, bridge, leases)?.into_iter().map(describe).collect())
}

/// Chains are looked up by their usual names: a list of all would be long beside kube-proxy.
fn obstacles(nftables: &mut Nftables, bridge: &str, leases: &[Lease]) -> Result<Vec<Obstacle>> {
    let is_used = |ip: Ip| leases.is_empty() || leases.iter().any(|lease| Ip::of(lease.address.addr()) == ip);
    let is_ours = |rules: &[u8]| mentions(rules, comment(bridge).as_bytes()).next().is_some();
    let mut found = Vec::new();
    for table in nftables.tables().kernel()?.into_iter().filter(|table| table.ip.is_none_or(is_used)) {
        for chain in ["FORWARD", "forward"] {
            if nftables.drops_forwarded(&table, chain).kernel()?
                && !nftables.rules(&table, Some(chain)).kernel()?.iter().any(|rule| is_ours(&rule.bytes))
            {
                found.push(match table.ip.filter(|_| (&*table.name, chain) == ("filter", "FORWARD")) {
                    Some(ip) => Obstacle::Iptables(Tool { ip, backend: Backend::Nft }),
                    None => Obstacle::Nftables(table.clone(), chain),
                });
            }
        }
    }
    for ip in Ip::BOTH.into_iter().filter(|ip| is_used(*ip)) {
        if xtables::read(ip, "filter")
            .kernel()?
            .is_some_and(|table| table.drops_forwarded && !is_ours(&table.rules))
        {
            found.push(Obstacle::Iptables(Tool { ip, backend: Backend::Legacy }));
        }
    }
    Ok(found)
}

fn comment(bridge: &str) -> String {
    format!("podwire: the bridge {bridge} is ours")
}
