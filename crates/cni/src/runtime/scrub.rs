//! Removes what plugins have left of one of our attachments, without their help.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use podwire_kernel::{Links, Namespace};
use serde_json::{Map, json};

use super::detach::Mode;
use super::{NETNS_DIR, Runtime};
use crate::error::Kernel;
use crate::journal::{Member, Plan};
use crate::remains::reservations::Reservations;
use crate::remains::{self, Names, Trace, udp};
use crate::spec::network::Plugin;
use crate::spec::outcome::Outcome;
use crate::state::Workload;
use crate::{Error, ErrorKind, Result};

/// `undone` are the plugins that did their ADD and not their DEL.
pub(super) fn scrub(
    id: &str,
    member: &Member,
    namespace: Option<&mut Namespace>,
    undone: &[&Plugin],
) -> Result<()> {
    let plan = &member.plan;
    let names = Names::new(&plan.network.name, id, &plan.ifname, !plan.ports.is_empty());
    remove_links(&names, member, namespace)?;

    let traces = remains::survey(&Reservations::folders_of(&plan.network).collect())?;
    let named = traces
        .iter()
        .filter(|trace| trace.belongs_to(&names))
        .filter_map(|trace| trace.reservation())
        .map(|each| each.ip);
    let reserved: Vec<_> = named.collect();
    let own: Vec<_> =
        member.addresses().iter().map(ipnet::IpNet::addr).chain(reserved.iter().copied()).collect();
    let is_anothers = |ip| {
        traces
            .iter()
            .filter_map(Trace::reservation)
            .any(|each| each.ip == ip && !["", id].contains(&&*each.id))
    };
    let was_cut_short = member.added < plan.network.plugins.len();
    // An address can have passed to another only once the first plugin has let go of it.
    let may_hold_rules = |ip| reserved.contains(&ip) || !undone.is_empty();
    let is_nameless_and_ours = |trace: &Trace| match (trace.address, trace.reservation()) {
        _ if trace.id.is_some() || trace.tag.is_some() => false,
        (Some(ip), Some(_)) => was_cut_short || own.contains(&ip),
        (Some(ip), None) => own.contains(&ip) && !is_anothers(ip) && may_hold_rules(ip),
        (None, _) => false,
    };
    remains::remove(
        &traces
            .iter()
            .filter(|trace| trace.belongs_to(&names) || is_nameless_and_ours(trace))
            .collect::<Vec<_>>(),
    )?;
    udp::release(&plan.ports, &own)?;

    let mut allocators = undone.iter().filter_map(|plugin| plugin.get("ipam")["type"].as_str());
    // A plugin with no `ipam`, such as Cilium's, is its own allocator.
    let has_ipam = |plugin: &Plugin| plugin.is_built_in() || !plugin.get("ipam").is_null();
    let first = plan.network.plugins.iter().map(Plugin::kind).find(|kind| *kind != "loopback");
    let unnamed = first.filter(|kind| {
        own.iter().any(|ip| !ip.is_loopback())
            && !plan.network.plugins.iter().any(has_ipam)
            && undone.iter().any(|plugin| plugin.kind() == *kind)
    });
    match allocators.find(|kind| !["", "host-local", "static"].contains(kind)).or(unnamed) {
        Some(kind) => {
            Err(Error::new(ErrorKind::Plugin, format!("only {kind} can release the addresses that it gave")))
        }
        None => Ok(()),
    }
}

impl Runtime {
    /// For a journal that has lost lines: finds the workload's traces by its ID, and its networks in today's files.
    pub(super) fn scrub_lost(&self, workload: &mut Workload) -> Result<()> {
        let id = workload.id.clone();
        self.warn(format_args!("the journal of {id} is damaged, so what it had is looked for on the node"));
        let (folder, folders) = (self.folder()?, self.reservation_folders()?);
        let traces = remains::survey(&folders)?;
        let reserved: Vec<_> = traces
            .iter()
            .filter(|trace| trace.id.as_ref() == Some(&id) && trace.reservation().is_some())
            .collect();
        let of_network = |name: &str| -> Vec<_> {
            reserved
                .iter()
                .filter(|trace| trace.network.as_deref() == Some(name))
                .filter_map(|trace| trace.reservation())
                .collect()
        };
        let mut tags = Vec::new();
        let has_members = workload.record.had_members;
        for network in folder.networks() {
            let reservations = of_network(&network.name);
            // Other allocators keep no files that we can read, and a DEL of nothing does no harm.
            let is_opaque = network.plugins.iter().all(|plugin| plugin.get("ipam")["type"] != "host-local");
            if reservations.is_empty() && !(is_opaque && reserved.is_empty() && !has_members) {
                continue;
            }
            let ifname =
                reservations.iter().map(|each| &*each.ifname).find(|name| !name.is_empty()).unwrap_or("eth0");
            let Ok(version) = self.plugins.negotiate(network) else { continue };
            let plan = Plan {
                ifname: ifname.to_owned(),
                network: network.clone(),
                version,
                path: self.config.plugin_dirs.clone(),
                args: Vec::new(),
                capabilities: Map::new(),
                ports: Vec::new(),
            };
            if let Err(error) = self.delete(workload, &Member::new(plan), Mode::Forced) {
                self.warn(error);
            }
        }

        let mut node = Links::open().kernel()?;
        let mut namespace = Namespace::open(
            &workload
                .record
                .header
                .as_ref()
                .map_or_else(|| Path::new(NETNS_DIR).join(&id), |header| header.netns.clone()),
        )
        .kernel()?;
        let addresses: BTreeSet<_> = reserved.iter().filter_map(|trace| trace.address).collect();
        for (network, reservation) in
            reserved.iter().filter_map(|trace| trace.network.as_ref().zip(trace.reservation()))
        {
            let names = Names::new(network, &id, &reservation.ifname, true);
            names.links().iter().try_for_each(|name| node.remove(name)).kernel()?;
            // The address shows that the interface is this attachment's.
            if let Some(inside) = namespace.as_mut().map(Namespace::links)
                && let Some(link) = inside.get(&reservation.ifname).kernel()?
                && inside
                    .addresses()
                    .kernel()?
                    .iter()
                    .any(|each| (each.link, each.net.addr()) == (link.index, reservation.ip))
            {
                inside.remove(&link.name).kernel()?;
            }
            tags.push(names);
        }
        remove_links_by_address(&mut node, &addresses)?;
        let traces = remains::survey(&folders)?;
        let is_ours = |trace: &&Trace| match &trace.id {
            Some(owner) if *owner == id => true,
            None if trace.tag.is_none() => trace.address.is_some_and(|ip| addresses.contains(&ip)),
            _ => tags.iter().any(|names| trace.belongs_to(names)),
        };
        remains::remove(&traces.iter().filter(is_ours).collect::<Vec<_>>())?;
        self.state.release(&id, None)
    }
}

/// For an attachment whose results were never written, or are lost. The rules of `firewall` can be found only by
/// address, and the reservations that still tell it are about to go.
pub(super) fn with_reserved_addresses(id: &str, member: &Member) -> Option<Member> {
    if !member.addresses().is_empty() || member.plan.network.is_built_in() {
        return None;
    }
    let folders: BTreeSet<_> = Reservations::folders_of(&member.plan.network).collect();
    let reserved =
        folders.iter().filter_map(|folder| Reservations::lock_existing(folder).ok()??.list().ok()).flatten();
    let own = reserved.filter(|each| each.id == id && ["", &member.plan.ifname].contains(&&*each.ifname));
    let ips: Vec<_> = own.map(|each| json!({"address": ipnet::IpNet::from(each.ip)})).collect();
    let mut recovered = Some(member.clone()).filter(|_| !ips.is_empty())?;
    recovered.result = Some(Outcome::read(json!({"ips": ips})).ok()?);
    Some(recovered)
}

/// An address must not be given up while an interface has it.
fn remove_links(names: &Names, member: &Member, namespace: Option<&mut Namespace>) -> Result<()> {
    let mut node = Links::open().kernel()?;
    names.links().iter().try_for_each(|name| node.remove(name)).kernel()?;
    for listed in member
        .result
        .iter()
        .flat_map(Outcome::interfaces)
        .filter(|each| !each.in_sandbox && !each.name.is_empty())
    {
        // A later link may have the name, but not the hardware address too.
        let link = node.get(listed.name).ok().flatten();
        if link.is_some_and(|link| {
            link.kind == "veth" && link.mac.is_some() && link.mac == listed.mac.parse().ok()
        }) {
            node.remove(listed.name).kernel()?;
        }
    }
    let Some(inside) = namespace.map(Namespace::links) else { return Ok(()) };
    // A device that was lent to the workload must not be destroyed.
    match inside.get(member.interface()).kernel()? {
        Some(link) if matches!(&*link.kind, "veth" | "macvlan" | "ipvlan") => {
            inside.remove(&link.name).kernel()
        }
        _ => Ok(()),
    }
}

/// For a namespace whose path is lost: the veths that lead to these addresses, where each is on the node's bridge
/// for them.
fn remove_links_by_address(node: &mut Links, addresses: &BTreeSet<IpAddr>) -> Result<()> {
    let own = node.addresses().kernel()?;
    for link in node.list().kernel()?.into_iter().filter(|link| link.kind == "veth" && !addresses.is_empty())
    {
        let is_its_bridge =
            |ip: &IpAddr| own.iter().any(|each| Some(each.link) == link.master && each.net.contains(ip));
        let behind =
            link.peer_namespace.and_then(|peer| Links::addresses_of_peer(peer).ok()).unwrap_or_default();
        if behind.iter().map(|each| each.net.addr()).any(|ip| addresses.contains(&ip) && is_its_bridge(&ip)) {
            node.remove(&link.name).kernel()?;
        }
    }
    Ok(())
}
