//! Rules for the peers that no selector can match.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use podwire_model::{Kind, PRIVATE_RANGES, PeerNetwork, Proto};

use super::{Peers, Ports, Rule, full_name, ports_of, purpose};
use crate::policy::edges::{Edge, MAX_ADDRESSES, Seen};
use crate::policy::spec::PolicyType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Block {
    pub range: IpNet,
    /// It leaves out the private ranges.
    is_internet: bool,
}

/// Peers that can share a rule and its note.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Sort {
    Hosts,
    Range(String),
    Outside,
}

impl Block {
    fn of(range: impl Into<IpNet>) -> Self {
        Self { range: range.into(), is_internet: false }
    }

    fn internet(is_ipv4: bool) -> Self {
        Self {
            range: if is_ipv4 { IpNet::V4(Default::default()) } else { IpNet::V6(Default::default()) },
            is_internet: true,
        }
    }

    pub(super) fn except(self) -> impl Iterator<Item = IpNet> {
        PRIVATE_RANGES.into_iter().filter(move |private| self.is_internet && self.range.contains(private))
    }

    fn holds(self, other: Self) -> bool {
        self != other
            && self.range.contains(&other.range)
            && !self.except().any(|it| it.contains(&other.range))
    }
}

pub(super) fn rules(edges: &[&Edge], seen: &Seen) -> Vec<Rule> {
    let mut networks = BTreeMap::<(Sort, (Proto, u16)), BTreeSet<PeerNetwork>>::new();
    for edge in edges {
        ports_of(edge)
            .for_each(|port| networks.entry((sort_of(edge), port)).or_default().extend(edge.network));
    }
    let mut by_port = BTreeMap::<_, BTreeMap<Block, Sort>>::new();
    for ((sort, port), networks) in networks {
        for block in blocks(&sort, &networks) {
            by_port.entry(port).or_default().entry(block).or_insert_with(|| sort.clone());
        }
    }
    let mut by_block = BTreeMap::<(Sort, Block), Ports>::new();
    for (port, blocks) in &by_port {
        for (block, sort) in
            blocks.iter().filter(|(block, _)| !blocks.keys().any(|wider| wider.holds(**block)))
        {
            by_block.entry((sort.clone(), *block)).or_default().insert(*port);
        }
    }
    let mut rules = BTreeMap::<(Sort, Ports), Vec<Block>>::new();
    by_block
        .into_iter()
        .for_each(|((sort, block), ports)| rules.entry((sort, ports)).or_default().push(block));
    rules.into_iter().map(|((sort, ports), blocks)| rule(edges, &sort, ports, blocks, seen)).collect()
}

fn rule(edges: &[&Edge], sort: &Sort, ports: Ports, blocks: Vec<Block>, seen: &Seen) -> Rule {
    let is_in_blocks = |edge: &Edge| match edge.network {
        Some(PeerNetwork::Address(ip)) => blocks.iter().any(|block| block.range.contains(&ip)),
        _ => true,
    };
    let is_for_it = |edge: &&Edge| {
        sort_of(edge) == *sort && ports_of(edge).any(|it| ports.contains(&it)) && is_in_blocks(edge)
    };
    let edges: Vec<_> = edges.iter().copied().filter(is_for_it).collect();
    let name = |edge: &&Edge| match edge.peer.kind {
        Kind::External if blocks.iter().any(|block| block.is_internet) => "the internet".to_owned(),
        Kind::External if !edge.dns.is_empty() => edge.dns.clone(),
        Kind::External => "outside the cluster".to_owned(),
        Kind::Pod if edge.peer.is_on_host => format!("the hostNetwork pods of {}", full_name(&edge.peer)),
        kind => format!("the {kind} {}", full_name(&edge.peer)),
    };
    let calls_single_addresses = edges.iter().any(|edge| edge.way == PolicyType::Egress)
        && blocks.iter().any(|it| it.range.prefix_len() == it.range.max_prefix_len());
    let notes: &[&str] = match sort {
        Sort::Hosts => &[
            "No selector matches a node's network, so this goes by address: check it when nodes change.",
            "Cilium matches no node by ipBlock, unless its policy-cidr-match-mode is nodes.",
        ],
        Sort::Outside
            if edges.iter().any(|edge| !edge.dns.is_empty()) && !blocks.iter().any(|it| it.is_internet) =>
        {
            &["WARNING: these are the addresses that DNS gave. Widen the rule if they rotate, as a CDN's do."]
        }
        Sort::Range(_) | Sort::Outside if calls_single_addresses => &[
            "WARNING: a managed database or a load balancer changes its addresses. For one, allow its subnets.",
        ],
        Sort::Range(_) | Sort::Outside => &[],
    };
    let comments = [purpose(&edges, edges.iter().map(name).collect(), seen)]
        .into_iter()
        .chain(notes.iter().copied().map(str::to_owned))
        .collect();
    Rule { comments, peers: Peers::Blocks(blocks), ports }
}

fn sort_of(edge: &Edge) -> Sort {
    match edge.peer.kind {
        Kind::External => Sort::Outside,
        Kind::Range => Sort::Range(edge.peer.name.clone()),
        _ => Sort::Hosts,
    }
}

fn blocks(sort: &Sort, networks: &BTreeSet<PeerNetwork>) -> Vec<Block> {
    let mut blocks = Vec::new();
    // By family, and by the private range that they are in.
    let mut addresses = BTreeMap::<(bool, Option<IpNet>), Vec<IpAddr>>::new();
    for network in networks {
        match *network {
            PeerNetwork::Address(ip) => {
                let private = PRIVATE_RANGES.into_iter().find(|range| range.contains(&ip));
                addresses.entry((ip.is_ipv4(), private)).or_default().push(ip);
            }
            PeerNetwork::Any(class) if !class.is_private() => blocks.push(Block::internet(class.is_ipv4())),
            PeerNetwork::Any(class) => {
                let is_ipv4 = class.is_ipv4();
                blocks.extend(
                    PRIVATE_RANGES.into_iter().filter(|it| it.addr().is_ipv4() == is_ipv4).map(Block::of),
                );
            }
        }
    }
    for ((is_ipv4, private), addresses) in addresses {
        if addresses.len() <= MAX_ADDRESSES {
            blocks.extend(addresses.into_iter().map(Block::of));
        } else if private.is_none() && *sort == Sort::Outside {
            blocks.push(Block::internet(is_ipv4));
        } else {
            let mut widening =
                std::iter::successors(addresses.first().map(|ip| IpNet::from(*ip)), IpNet::supernet);
            blocks
                .extend(widening.find(|range| addresses.iter().all(|ip| range.contains(ip))).map(Block::of));
        }
    }
    blocks
}
