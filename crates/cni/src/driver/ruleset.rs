//! The table `inet podwire`. Its rules are the same for any number of workloads, which are elements of its maps.

use std::collections::BTreeSet;

use ipnet::IpNet;

use super::saved::Saved;
use super::settings::IngressPolicy;
use crate::Result;
use crate::error::{Kernel, listed};
use crate::nftables::{Batch, Field, Hook, Ip, Nftables, Rule, SetData, Table, Verdict};
use crate::spec::names;

pub(super) const BRIDGES: &str = "bridges";
/// The bridges that have an ingress policy. Nothing is forwarded from one of them to one of them,
pub(super) const ISOLATED: &str = "isolated";
/// except between these pairs.
pub(super) const SAME_BRIDGE: &str = "same_bridge";
pub(super) const SNAT_ALWAYS: &str = "snat_always";
pub(super) const SNAT_NEVER: &str = "snat_never";
/// The bit that `portmap` uses for the same purpose, and that other tools therefore leave alone.
const MASQUERADE_MARK: u32 = 0x2000;

/// A map that has elements for each workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Map {
    /// From a workload's address to the chain that masquerades it.
    Masquerade(Ip),
    /// From the same address to the chain that drops what cannot be masqueraded.
    Invalid(Ip),
    /// From a protocol and a port to a workload's address and port.
    Ports(Ip),
    /// The same, for one address of the node.
    BoundPorts(Ip),
    /// From the key of a port map to the chain that masquerades all of its clients, or none.
    Snat(Ip),
    BoundSnat(Ip),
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
        let maps =
            [Self::BoundSnat, Self::Snat, Self::BoundPorts, Self::Ports, Self::Masquerade, Self::Invalid];
        maps.into_iter().flat_map(|map| Ip::BOTH.map(map))
    }

    pub(crate) fn name(self) -> String {
        let (name, ip) = match self {
            Self::Masquerade(ip) => ("masquerade", ip),
            Self::Invalid(ip) => ("invalid", ip),
            Self::Snat(ip) => ("snat", ip),
            Self::BoundSnat(ip) => ("bound_snat", ip),
            Self::Ports(ip) => ("ports", ip),
            Self::BoundPorts(ip) => ("bound_ports", ip),
        };
        format!("{name}{}", if ip == Ip::V4 { 4 } else { 6 })
    }

    fn key(self) -> Vec<Field> {
        match self {
            Self::Masquerade(ip) | Self::Invalid(ip) => vec![Field::Source(ip)],
            Self::Ports(_) | Self::Snat(_) => vec![Field::Protocol, Field::DestinationPort],
            Self::BoundPorts(ip) | Self::BoundSnat(ip) => {
                vec![Field::Destination(ip), Field::Protocol, Field::DestinationPort]
            }
        }
    }
}

/// A rule is known by its comment, so one that changes needs another.
fn shared_chains() -> Vec<Chain> {
    let (loopback4, loopback6) =
        (net([127, 0, 0, 0].into(), 8), net(std::net::Ipv6Addr::LOCALHOST.into(), 128));
    let from_bridge = |comment| Rule::new(comment).in_set(&[Field::InputName], BRIDGES);
    let to_ports = || Rule::new("port maps").for_this_host().then(Verdict::Jump("ports"));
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
    let from_isolated = Rule::new("ingress policy").in_set(&[Field::InputName], ISOLATED);
    let mut forward =
        vec![from_isolated.in_set(&[Field::OutputName], ISOLATED).then(Verdict::Jump("isolation"))];
    let isolation = vec![
        Rule::new("same bridge")
            .in_set(&[Field::InputName, Field::OutputName], SAME_BRIDGE)
            .then(Verdict::Return),
        Rule::new("all else").then(Verdict::Drop),
    ];
    for map in Map::all() {
        let (rule, key, name) = (Rule::new(map.name()), map.key(), map.name());
        match map {
            Map::Masquerade(ip) => postrouting.push(rule.family(ip).jump_by(&key, &name)),
            Map::Invalid(ip) => forward.push(
                rule.has_any_bit(Field::ConnectionState, Field::INVALID).family(ip).jump_by(&key, &name),
            ),
            Map::Snat(ip) | Map::BoundSnat(ip) => ports.push(rule.family(ip).jump_by(&key, &name)),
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
        chain(SNAT_ALWAYS, None, vec![Rule::new("masqAll").set_mark_bits(MASQUERADE_MARK, true)]),
        chain(SNAT_NEVER, None, vec![Rule::new("no snat").set_mark_bits(MASQUERADE_MARK, false)]),
        chain("ports", None, ports),
        chain("isolation", None, isolation),
        chain("forward", Some(Hook::FilterForward(0)), forward),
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

pub(super) fn is_needed_by(saved: &Saved) -> bool {
    saved.masquerade_except.is_some()
        || !saved.ports.is_empty()
        || saved.ingress_policy != IngressPolicy::Open
}

/// One that masquerades, and one that drops the invalid packets, which NAT would let out with the workload's own
/// address. They are named for their contents, so they never have to change under the workloads that use them.
pub(super) fn masquerade_chains(spared: &[IpNet]) -> [Chain; 2] {
    let for_everyone = [
        net([224, 0, 0, 0].into(), 4),
        net([255; 4].into(), 32),
        net([0xff00_u16, 0, 0, 0, 0, 0, 0, 0].into(), 8),
    ];
    let spared: Vec<_> = spared.iter().copied().chain(for_everyone).collect();
    let spare = |net: &IpNet| Rule::new("spared").within(Field::Destination, *net).then(Verdict::Return);
    let (digest, rest) = (names::digest(&listed(&spared), 12), Rule::new("all else"));
    [("masquerade", rest.clone().masquerade()), ("invalid", rest.then(Verdict::Drop))].map(|(name, last)| {
        Chain {
            name: format!("{name}_{digest}"),
            hook: None,
            rules: spared.iter().map(spare).chain([last]).collect(),
        }
    })
}

/// The chains, among those that `attachments` need, whose rules are not as they should be.
pub(super) fn faulty_chains(nftables: &mut Nftables, attachments: &[&Saved]) -> Result<Vec<Chain>> {
    if !attachments.iter().any(|saved| is_needed_by(saved)) {
        return Ok(Vec::new());
    }
    let spared: BTreeSet<_> = attachments.iter().filter_map(|it| it.masquerade_except.as_ref()).collect();
    let present = nftables.rules(&table(), None).kernel()?;
    let is_faulty = |chain: &Chain| {
        let comments = present.iter().filter(|rule| rule.chain == chain.name).map(|rule| &*rule.comment);
        !comments.eq(chain.rules.iter().map(Rule::comment))
    };
    Ok(shared_chains()
        .into_iter()
        .chain(spared.into_iter().flat_map(|it| masquerade_chains(it)))
        .filter(is_faulty)
        .collect())
}

/// Whether the chains that carry the traffic of `saved` are there, as they are in a table that release 0.1 made.
pub(super) fn carries_traffic(nftables: &mut Nftables, saved: &Saved) -> Result<bool> {
    let present = nftables.rules(&table(), None).kernel()?;
    let has = |chain: &str| present.iter().any(|rule| rule.chain == chain);
    let own = saved.masquerade_except.as_deref().map(masquerade_chains);
    Ok(!is_needed_by(saved)
        || ["ports", "guard", "prerouting", "output", "postrouting"].into_iter().all(has)
            && own.is_none_or(|[masquerade, _]| has(&masquerade.name)))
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
    add_set(ISOLATED, &[Field::InputName], SetData::Nothing)?;
    add_set(SAME_BRIDGE, &[Field::InputName, Field::OutputName], SetData::Nothing)?;
    for map in Map::all() {
        match map {
            Map::Ports(ip) | Map::BoundPorts(ip) => {
                add_set(
                    &map.name(),
                    &map.key(),
                    SetData::Fields(&[Field::Destination(ip), Field::DestinationPort]),
                )?;
            }
            _ => add_set(&map.name(), &map.key(), SetData::Chains)?,
        }
    }
    faulty.iter().for_each(|chain| batch.set_chain(&table, &chain.name, chain.hook, &chain.rules));
    Ok(())
}

fn net(ip: std::net::IpAddr, prefix: u8) -> IpNet {
    IpNet::new(ip, prefix).unwrap_or_else(|_| ip.into())
}
