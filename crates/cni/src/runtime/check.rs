//! CHECK, and a look of our own at what the plugins should have made.

use std::cell::OnceCell;
use std::path::Path;

use podwire_kernel::{Links, Namespace};

use super::plugins::{Step, call_built_in};
use super::{Runtime, is_of_this_boot, namespace_of};
use crate::error::Kernel;
use crate::files::Access;
use crate::journal::{Member, Record};
use crate::nftables::Ip;
use crate::remains::{self, Names, Trace};
use crate::spec::network::Plugin;
use crate::spec::version::Version;
use crate::state::Workload;
use crate::{Error, ErrorKind, Health, Result, State, driver};

#[derive(Default)]
struct Findings {
    problems: Vec<String>,
    notes: Vec<String>,
    /// The only problem is that a plugin could not look, which is no reason to touch the workload.
    is_inconclusive: bool,
    is_cut_off: bool,
}

/// The rules of the reference plugins, read once and only if they are needed.
#[derive(Default)]
pub(super) struct Rules {
    traces: OnceCell<Result<Vec<Trace>>>,
    /// For each family, whether packets that arrive for the node pass the rules of `portmap`.
    portmap_is_entered: [OnceCell<Result<bool>>; 2],
    /// For each, whether the policy of iptables is to drop what `firewall` does not accept.
    drops_forwarded: [OnceCell<Result<bool>>; 2],
}

impl Runtime {
    /// Examines one workload, or all. An attachment that is not in order is reported, and left as it is.
    pub fn check(&self, id: Option<&str>) -> Result<Vec<Health>, Error> {
        self.examine_all(id, false)
    }

    /// Like [`Runtime::check`], but it repairs what it finds. The built-in driver's rules are put back in place.
    /// Anything else is detached and attached again with its saved settings and, under `host-local`, its addresses.
    /// If that fails it is [`State::Unwired`], and keeps its namespace and its processes for another try.
    pub fn restore(&self, id: Option<&str>) -> Result<Vec<Health>, Error> {
        self.examine_all(id, true)
    }

    fn examine_all(&self, only: Option<&str>, restore: bool) -> Result<Vec<Health>> {
        self.recover(false)?;
        let mut all = Vec::new();
        for id in only.map_or_else(|| self.state.ids(), |id| Ok(vec![id.to_owned()]))? {
            crate::spec::names::check_id(&id)?;
            let (_turn, mut workload) = (self.turn(Access::Shared)?, self.open(&id)?);
            if !workload.exists && only.is_some() {
                return Err(Error::new(
                    ErrorKind::NotFound,
                    format!("{id} is not attached; `podwire net list` shows what is"),
                ));
            }
            if workload.exists {
                all.extend(self.examine_workload(&mut workload, restore)?);
            }
        }
        Ok(all)
    }

    fn examine_workload(&self, workload: &mut Workload, restore: bool) -> Result<Vec<Health>> {
        if restore && !workload.record.owed.is_empty() {
            self.undo_unfinished(workload).unwrap_or_else(|error| self.warn(error));
        }
        let mut namespace = namespace_of(&workload.record)?;
        let whole = match namespace {
            Some(_) => State::Attached,
            None if workload.record.header.is_none() => State::Unreadable,
            None if is_of_this_boot(&workload.record)? => State::NamespaceGone,
            None => State::Rebooted,
        };
        let before = workload.record.clone();
        let (mut healths, mut inconclusive) = (Vec::new(), Vec::new());
        for (index, mut attachment) in before.attachments(&workload.id, whole).into_iter().enumerate() {
            let trouble =
                |problem: &str| Findings { problems: vec![problem.to_owned()], ..Findings::default() };
            let Findings { problems, notes, is_inconclusive, is_cut_off } =
                match (attachment.state, before.members.get(index).zip(namespace.as_mut())) {
                    (State::Attached, Some((member, namespace))) => self.examine(workload, member, namespace),
                    (State::NamespaceGone, _) => trouble("its path no longer leads to its namespace"),
                    (State::Unwired, _) => trouble("its interface is gone, and could not be made again"),
                    (State::Rebooted, _) => trouble("it predates this boot"),
                    (State::Unreadable, _) => trouble("its journal is damaged; detach it"),
                    _ => trouble("a command for it failed halfway; run `podwire net gc`"),
                };
            inconclusive.extend(is_inconclusive.then(|| attachment.network.clone()));
            if attachment.state == State::Attached && is_cut_off {
                attachment.state = State::CutOff;
            }
            healths.push(Health { attachment, ok: problems.is_empty(), restored: false, problems, notes });
        }
        let is_known = before.header.is_some() && before.is_finished();
        if !restore || !is_known || healths.iter().all(|health| health.ok) {
            return Ok(healths);
        }
        let moved = if namespace.is_some() { Ok(()) } else { self.move_to_a_new_namespace(workload) };
        for health in healths.iter_mut().filter(|it| !it.ok && !inconclusive.contains(&it.attachment.network))
        {
            let network = &health.attachment.network;
            let repaired = moved.clone().and_then(|()| self.repair(workload, network));
            if moved.is_ok() {
                let mut now = workload.record.attachments(&workload.id, State::Attached);
                now.retain(|each| each.network == *network);
                health.attachment = now.pop().unwrap_or_else(|| health.attachment.clone());
            }
            (health.ok, health.restored) = (repaired.is_ok(), repaired.is_ok());
            health.problems.extend(repaired.err().map(|error| format!("restoring it failed: {error}")));
        }
        Ok(healths)
    }

    pub(super) fn is_in_order(&self, workload: &Workload, member: &Member) -> Result<bool> {
        let namespace = namespace_of(&workload.record)?;
        Ok(namespace
            .is_some_and(|mut inside| self.examine(workload, member, &mut inside).problems.is_empty()))
    }

    fn examine(&self, workload: &Workload, member: &Member, namespace: &mut Namespace) -> Findings {
        let (plan, mut findings) = (&member.plan, Findings::default());
        if plan.network.disable_check {
            findings.notes.push("its network has disableCheck".to_owned());
            return findings;
        }
        match losses(&workload.id, &workload.record, member, namespace, &Rules::default()) {
            Ok(losses) => (findings.is_cut_off, findings.problems) = (!losses.is_empty(), losses),
            Err(error) => (findings.is_inconclusive, findings.problems) = (true, vec![error.to_string()]),
        }
        if plan.version < Version::V0_4 && !plan.network.is_built_in() {
            findings.notes.push(format!("plugins have no CHECK in version {}", plan.version));
        }
        let is_whole = findings.problems.is_empty();
        for plugin in
            plan.network.plugins.iter().filter(|it| plan.version >= Version::V0_4 && !it.is_built_in())
        {
            match self.plugins.call(workload, &Step::about(&workload.record, member, plugin, "CHECK")) {
                Ok(_) => {}
                // Up to release 1.1 it looks for each family's rules in the other's tables too.
                Err(error) if plugin.kind() == "portmap" && is_whole => {
                    findings.notes.push(format!("its port rules are all there, despite {error}"));
                }
                Err(error) => {
                    findings.is_inconclusive |= is_whole && error.kind() != ErrorKind::Plugin;
                    findings.problems.push(error.to_string());
                    break;
                }
            }
        }
        findings
    }
}

/// What the attachment had, and the node no longer shows. No plugin is started, and nothing changes.
pub(super) fn losses(
    id: &str,
    record: &Record,
    member: &Member,
    namespace: &mut Namespace,
    rules: &Rules,
) -> Result<Vec<String>> {
    let (plan, mut losses) = (&member.plan, Vec::new());
    for plugin in plan.network.plugins.iter().filter(|plugin| plugin.is_built_in()) {
        match call_built_in(id, &Step::about(record, member, plugin, driver::INSPECT)) {
            Err(error) if error.kind() == ErrorKind::Plugin => losses.push(error.to_string()),
            other => drop(other?),
        }
    }
    if !plan.network.is_built_in() {
        losses.extend(interface_problems(member, namespace)?);
        let traces = rules.traces.get_or_init(remains::survey_rules).as_ref().map_err(Error::clone)?;
        let names = Names::new(&plan.network.name, id, &plan.ifname, true);
        let own: Vec<_> = traces.iter().filter(|trace| trace.belongs_to(&names)).collect();
        losses.extend(lost_masquerade(member, &own).into_iter().chain(lost_ports(member, &own)));
        losses.extend(rules.lost_ways_in(member, traces, &own)?);
    }
    Ok(losses)
}

impl Rules {
    /// The rules that lead to its port maps, and those that lead past a policy of drop.
    fn lost_ways_in(&self, member: &Member, all: &[Trace], own: &[&Trace]) -> Result<Vec<String>> {
        // With firewalld, which it prefers, `firewall` writes no rule of its own.
        let writes_rules = |plugin: &Plugin| {
            let has_firewalld = plugin.get("backend") == "firewalld" || Path::new("/run/firewalld").exists();
            plugin.kind() == "firewall" && (plugin.get("backend") == "iptables" || !has_firewalld)
        };
        let mut lost = Vec::new();
        for address in member.addresses().iter().map(ipnet::IpNet::addr) {
            let ask = |cells: &[OnceCell<Result<bool>>; 2], read: fn(Ip) -> Result<bool>| {
                cells[usize::from(address.is_ipv6())].get_or_init(|| read(Ip::of(address))).clone()
            };
            let is_portmaps =
                |it: &&Trace| it.port.is_some() && it.address == Some(address) && it.veth().is_none();
            if own.iter().any(is_portmaps) && !ask(&self.portmap_is_entered, remains::portmap_is_entered)? {
                lost.push(format!("no rule leads to the port maps for {address}"));
            }
            let is_accepted =
                all.iter().any(|it| it.address == Some(address) && it.tag.is_none() && it.id.is_none());
            if member.plan.network.plugins.iter().any(writes_rules)
                && !is_accepted
                && ask(&self.drops_forwarded, remains::iptables::drops_forwarded)?
            {
                lost.push(format!("the firewall's rules for {address} are gone, and its policy is drop"));
            }
        }
        Ok(lost)
    }
}

/// Only what the plugins said that they had put in the namespace.
fn interface_problems(member: &Member, namespace: &mut Namespace) -> Result<Vec<String>> {
    let name = member.interface();
    if !member
        .result
        .iter()
        .flat_map(|result| result.interfaces())
        .any(|each| each.in_sandbox && each.name == name)
    {
        return Ok(Vec::new());
    }
    match namespace.links().get(name).kernel()? {
        None => return Ok(vec![format!("the link {name} is gone")]),
        Some(link) if !link.is_up => return Ok(vec![format!("the link {name} is down")]),
        Some(_) => {}
    }
    let mut node = Links::open().kernel()?;
    let outer: Vec<_> =
        member.result.iter().flat_map(|it| it.interfaces()).filter(|it| !it.in_sandbox).collect();
    if member.plan.network.plugins.iter().any(|plugin| plugin.kind() == "bridge")
        && let [bridge, veth, ..] = outer[..]
    {
        let index = node.get(bridge.name).kernel()?.filter(|link| link.is_up).map(|link| link.index);
        if index.is_none()
            || node.get(veth.name).kernel()?.filter(|link| link.is_up).and_then(|link| link.master) != index
        {
            return Ok(vec![format!("{} is down, or is no longer a port of {}", veth.name, bridge.name)]);
        }
    }
    let held = namespace.links().addresses().kernel()?;
    let first = member.addresses().into_iter().take(1);
    Ok(first
        .filter(|net| !held.iter().any(|each| each.net.addr() == net.addr()))
        .map(|net| format!("{name} has lost the address {net}"))
        .collect())
}

/// The reference plugins' CHECK does not look at this.
fn lost_masquerade(member: &Member, own: &[&Trace]) -> Vec<String> {
    let masquerades =
        |plugin: &Plugin| matches!(plugin.kind(), "bridge" | "ptp") && plugin.get("ipMasq") == true;
    let addresses = member
        .addresses()
        .into_iter()
        .filter(|_| member.plan.network.plugins.iter().any(masquerades))
        .map(|net| net.addr());
    let is_lost =
        |ip: &std::net::IpAddr| !own.iter().any(|trace| trace.masquerades && trace.address == Some(*ip));
    addresses.filter(is_lost).map(|ip| format!("the masquerade rule for {ip} is gone")).collect()
}

fn lost_ports(member: &Member, own: &[&Trace]) -> Vec<String> {
    let (plan, addresses) = (&member.plan, member.addresses());
    let ports = plan.ports.iter().filter(|_| {
        plan.network
            .plugins
            .iter()
            .any(|plugin| plugin.kind() == "portmap" && plugin.takes(crate::spec::PORT_MAPPINGS))
    });
    let is_lost = |port: &&crate::Port| {
        addresses.iter().filter(|net| port.serves_family_of(net.addr())).any(|net| {
            let is_its_rule = |rule: crate::Port| rule.overlaps(port) && rule.serves_family_of(net.addr());
            !own.iter().filter_map(|trace| trace.port).any(is_its_rule)
        })
    };
    ports.filter(is_lost).map(|port| format!("the rule for the port map {port} is gone")).collect()
}
