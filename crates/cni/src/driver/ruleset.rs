//! The table `inet podwire`. Its rules are the same for any number of workloads, which are elements of its maps.

use ipnet::IpNet;
use podwire_kernel::nftables::{Batch, Field, Hook, Ip, Nftables, Rule, SetData, Table, Verdict};

use crate::Result;
use crate::error::{Kernel, listed};
use crate::spec::names;

pub(super) const BRIDGES: &str = "bridges";
/// The bit that `portmap` uses for the same purpose, and that other tools therefore leave alone.
const MASQUERADE_MARK: u32 = 0x2000;

/// A map that has elements for each workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Map {
    /// From a workload's address to the chain that masquerades it.
    Masquerade(Ip),
    /// From a protocol and a port to a workload's address and port.
    Ports(Ip),
    /// The same, for one address of the node.
    BoundPorts(Ip),
}

pub(super) struct Chain {
    pub(super) name: String,
    hook: Option<Hook>,
    rules: Vec<Rule>,
}

pub(crate) fn table() -> Table {
    Table::new(None, "podwire")
}

impl Map {
    pub(super) fn all() -> impl Iterator<Item = Self> {
        [Self::BoundPorts, Self::Ports, Self::Masquerade].into_iter().flat_map(|map| Ip::BOTH.map(map))
    }

    pub(crate) fn name(self) -> String {
        let (name, ip) = match self {
            Self::Masquerade(ip) => ("masquerade", ip),
            Self::Ports(ip) => ("ports", ip),
            Self::BoundPorts(ip) => ("bound_ports", ip),
        };
        format!("{name}{}", if ip == Ip::V4 { 4 } else { 6 })
    }

    fn key(self) -> Vec<Field> {
        match self {
            Self::Masquerade(ip) => vec![Field::Source(ip)],
            Self::Ports(_) => vec![Field::Protocol, Field::DestinationPort],
            Self::BoundPorts(ip) => vec![Field::Destination(ip), Field::Protocol, Field::DestinationPort],
        }
    }
}

/// A rule is known by its comment, so one that changes needs another.
fn shared_chains() -> Vec<Chain> {
    let (loopback4, loopback6) =
        (net([127, 0, 0, 0].into(), 8), net(std::net::Ipv6Addr::LOCALHOST.into(), 128));
    let from_bridge = |comment| Rule::new(comment).in_set(&[Field::InputName], BRIDGES);
    let to_ports = || Rule::new("port maps").to_this_host().then(Verdict::Jump("ports"));
    let marks = |comment, on| {
        let from_loopback = Rule::new(comment).within(Field::Source, loopback4);
        [from_bridge(comment), from_loopback].map(|rule| rule.set_mark_bits(MASQUERADE_MARK, on))
    };
    let mut ports = Vec::from(marks("replies must return through the node", true));
    let mut postrouting = vec![
        Rule::new("hairpin and loopback")
            .has_any_bit(Field::Mark, MASQUERADE_MARK)
            .has_any_bit(Field::ConnectionStatus, Field::DNAT)
            .masquerade(),
    ];
    for map in Map::all() {
        let (rule, key, name) = (Rule::new(map.name()), map.key(), map.name());
        match map {
            Map::Masquerade(ip) => postrouting.push(rule.family(ip).jump_by(&key, &name)),
            Map::Ports(ip) | Map::BoundPorts(ip) => ports.push(rule.dnat_by(ip, &key, &name)),
        }
    }
    ports.extend(marks("not a mapped port", false));

    let guard = [Field::Source, Field::Destination].map(|end| {
        from_bridge("route_localnet is for replies only").within(end, loopback4).then(Verdict::Drop)
    });
    let skip = |comment, net| Rule::new(comment).within(Field::Destination, net).then(Verdict::Return);
    let chain = |name: &str, hook, rules| Chain { name: name.to_owned(), hook, rules };
    // Our port maps come before the reference plugins' stale ones, and our masquerade after an admin's SNAT.
    vec![
        chain("ports", None, ports),
        chain("guard", Some(Hook::FilterPrerouting(-300)), guard.into()),
        chain(
            "prerouting",
            Some(Hook::NatPrerouting(-101)),
            vec![skip("loopback is the node's own", loopback4), to_ports()],
        ),
        chain(
            "output",
            Some(Hook::NatOutput(-101)),
            vec![skip("nothing is routed from ::1", loopback6), to_ports()],
        ),
        chain("postrouting", Some(Hook::NatPostrouting(101)), postrouting),
    ]
}

/// It is named for its contents, so it never has to change under the workloads that use it.
pub(super) fn masquerade_chain(spared: impl Iterator<Item = IpNet>) -> Chain {
    let for_everyone = [
        net([224, 0, 0, 0].into(), 4),
        net([255; 4].into(), 32),
        net([0xff00_u16, 0, 0, 0, 0, 0, 0, 0].into(), 8),
    ];
    let spared: Vec<_> = spared.chain(for_everyone).collect();
    let spare = |net: &IpNet| Rule::new("spared").within(Field::Destination, *net).then(Verdict::Return);
    Chain {
        name: format!("masquerade_{}", names::digest(&listed(&spared), 12)),
        hook: None,
        rules: spared.iter().map(spare).chain([Rule::new("all else").masquerade()]).collect(),
    }
}

/// The chains, among the shared ones and `own`, whose rules are not as they should be.
pub(super) fn faulty_chains(nftables: &mut Nftables, own: Option<Chain>) -> Result<Vec<Chain>> {
    let present = nftables.rules(&table(), None).kernel()?;
    let is_faulty = |chain: &Chain| {
        let comments = present.iter().filter(|rule| rule.chain == chain.name).map(|rule| &*rule.comment);
        !comments.eq(chain.rules.iter().map(Rule::comment))
    };
    Ok(shared_chains().into_iter().chain(own).filter(is_faulty).collect())
}

/// Adds what is needed to put `faulty` right. Elements stay.
pub(super) fn mend(nftables: &mut Nftables, batch: &mut Batch, faulty: &[Chain]) -> Result<()> {
    if faulty.is_empty() {
        return Ok(());
    }
    let table = table();
    batch.add_table(&table);
    let mut add_set = |name: &str, key: &[Field], data: SetData<'_>| {
        if !nftables.has_set(&table, name).kernel()? {
            batch.add_set(&table, name, key, data);
        }
        Result::<()>::Ok(())
    };
    add_set(BRIDGES, &[Field::InputName], SetData::Nothing)?;
    for map in Map::all() {
        match map {
            Map::Masquerade(_) => add_set(&map.name(), &map.key(), SetData::Chains)?,
            Map::Ports(ip) | Map::BoundPorts(ip) => {
                add_set(
                    &map.name(),
                    &map.key(),
                    SetData::Fields(&[Field::Destination(ip), Field::DestinationPort]),
                )?;
            }
        }
    }
    faulty.iter().for_each(|chain| batch.set_chain(&table, &chain.name, chain.hook, &chain.rules));
    Ok(())
}

fn net(ip: std::net::IpAddr, prefix: u8) -> IpNet {
    IpNet::new(ip, prefix).unwrap_or_else(|_| ip.into())
}
