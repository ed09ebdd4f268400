//! Calls the plugins of a plan, and chooses the version in which to speak to them.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::Config;
use crate::driver::Caller;
use crate::error::listed;
use crate::journal::{Member, Plan, Record};
use crate::spec::PORT_MAPPINGS;
use crate::spec::call::{self, Variables};
use crate::spec::network::{Definition, Plugin};
use crate::spec::outcome::Outcome;
use crate::spec::version::Version;
use crate::state::{StateDir, Workload};
use crate::{Error, ErrorKind, Result, driver, process};

/// Saves each attach a process for each plugin.
const VERSIONS: &str = "versions.json";

/// What each plugin supports, and the file that said so.
type Known = BTreeMap<PathBuf, (String, Option<Vec<Version>>)>;

/// One plugin's part in one command for an attachment.
pub(super) struct Step<'a> {
    pub(super) command: &'a str,
    pub(super) plan: &'a Plan,
    pub(super) plugin: &'a Plugin,
    pub(super) netns: &'a Path,
    pub(super) previous: Option<&'a Outcome>,
    /// Addresses to ask for again.
    pub(super) addresses: &'a [ipnet::IpNet],
}

impl<'a> Step<'a> {
    /// For a command about an interface that has been added.
    pub(super) fn about(
        record: &'a Record,
        member: &'a Member,
        plugin: &'a Plugin,
        command: &'a str,
    ) -> Self {
        let netns = record.header.as_ref().map_or(Path::new(""), |header| &header.netns);
        Self { command, plan: &member.plan, plugin, netns, previous: member.result.as_ref(), addresses: &[] }
    }
}

/// The plugins' programs, and what is remembered of them.
#[derive(Clone)]
pub(super) struct Plugins {
    folders: Vec<PathBuf>,
    timeout: Duration,
    state: StateDir,
}

impl Plugins {
    pub(super) fn new(config: &Config, state: StateDir) -> Self {
        Self { folders: config.plugin_dirs.clone(), timeout: config.timeout, state }
    }

    /// The highest version that the file and all of its plugins allow. Also finds out that they are there.
    pub(super) fn negotiate(&self, network: &Definition) -> Result<Version> {
        let mut versions = network.versions.clone();
        let outside: Vec<_> = network.plugins.iter().filter(|plugin| !plugin.is_built_in()).collect();
        let programs = outside.iter().map(|plugin| call::find(plugin.kind(), &self.folders));
        let programs = programs.collect::<Result<Vec<_>>>()?;
        let mut known: Option<Known> = None;
        for (plugin, program) in outside.into_iter().zip(programs) {
            if let Some(ipam) = allocator_of(plugin) {
                call::find(ipam, &self.folders)?;
            }
            let known = known
                .get_or_insert_with(|| serde_json::from_str(&self.state.mark(VERSIONS)).unwrap_or_default());
            let Some(supported) = self.supported(plugin, program, known)? else { continue };
            versions.retain(|version| supported.contains(version));
            if versions.is_empty() {
                return Err(Error::invalid(format!(
                    "the network {} has version {}, and its plugin {} supports {}; change \"cniVersion\" to one that all of its plugins support",
                    network.name,
                    listed(&network.versions),
                    plugin.kind(),
                    listed(supported),
                )));
            }
        }
        Ok(versions.first().copied().unwrap_or(Version::OLDEST))
    }

    /// `None` for a plugin that does not say. Its ADD will.
    fn supported(
        &self,
        plugin: &Plugin,
        program: PathBuf,
        known: &mut Known,
    ) -> Result<Option<Vec<Version>>> {
        let stamp = program
            .metadata()
            .map(|file| format!("{} {} {}.{}", file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
        let stamp = stamp.unwrap_or_default();
        if let Some((_, supported)) = known.get(&program).filter(|(earlier, _)| *earlier == stamp) {
            return Ok(supported.clone());
        }
        let request = process::input(&json!({"cniVersion": Version::V1_1}).to_string())?;
        let answer =
            match call::execute(&program, &self.folders, &Variables::of("VERSION"), request, self.timeout) {
                Err(error) if error.kind() == ErrorKind::Plugin => return Ok(None),
                other => other.map_err(|error| blame(error, plugin, "VERSION"))?,
            };
        let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
        let supported = answer["supportedVersions"].as_array();
        let supported =
            supported.map(|all| all.iter().filter_map(|text| Version::supported(text.as_str()?)).collect());
        known.retain(|program, _| program.exists());
        known.insert(program, (stamp, supported.clone()));
        // It is only a cache, and `status` may be run by one who cannot write it.
        let _ = self.state.set_mark(VERSIONS, &serde_json::to_string(known).unwrap_or_default());
        Ok(supported)
    }

    pub(super) fn find(&self, plan: &Plan) -> Result<()> {
        let outside = plan.network.plugins.iter().filter(|plugin| !plugin.is_built_in());
        let mut kinds = outside.flat_map(|plugin| [Some(plugin.kind()), allocator_of(plugin)]).flatten();
        kinds.try_for_each(|kind| call::find(kind, &self.folders_for(plan)).map(drop))
    }

    /// The plugins may have moved since the plan was made.
    fn folders_for(&self, plan: &Plan) -> Vec<PathBuf> {
        let added = self.folders.iter().filter(|folder| !plan.path.contains(folder));
        plan.path.iter().chain(added).cloned().collect()
    }

    /// Returns what the plugin printed.
    pub(super) fn call(&self, workload: &Workload, step: &Step<'_>) -> Result<Vec<u8>> {
        let Step { command, plan, plugin, .. } = *step;
        if plugin.is_built_in() {
            return call_built_in(&workload.id, step);
        }
        let (variables, request) = input(&workload.id, step);
        let run = || {
            let folders = self.folders_for(plan);
            let program = call::find(plugin.kind(), &folders)?;
            workload.lend(&request, |request| {
                call::execute(&program, &folders, &variables, request, self.timeout)
            })
        };
        run().map_err(|error| blame(error, plugin, command))
    }

    /// GC or STATUS.
    pub(super) fn call_for_network(
        &self,
        command: &str,
        network: &Definition,
        plugin: &Plugin,
        version: Version,
        more: Map<String, Value>,
    ) -> Result<()> {
        let (variables, request) =
            (Variables::of(command), call::request(plugin, &network.name, version, more));
        let folders = &self.folders;
        let run = || {
            if plugin.is_built_in() {
                return driver::execute(Caller::OurRuntime, &variables, &request).map(drop);
            }
            call::execute(
                &call::find(plugin.kind(), folders)?,
                folders,
                &variables,
                process::input(&request)?,
                self.timeout,
            )
            .map(drop)
        };
        run().map_err(|error| blame(error, plugin, command))
    }
}

/// It starts no plugin, and so needs no locked workload to be found by.
pub(super) fn call_built_in(id: &str, step: &Step<'_>) -> Result<Vec<u8>> {
    let (variables, request) = input(id, step);
    let name = if [driver::INSPECT, driver::REPAIR].contains(&step.command) { "CHECK" } else { step.command };
    let result = driver::execute(Caller::OurRuntime, &variables, &request)
        .map_err(|error| blame(error, step.plugin, name))?;
    Ok(result.map(|result| result.to_string().into()).unwrap_or_default())
}

fn input(id: &str, step: &Step<'_>) -> (Variables, String) {
    let Step { command, plan, plugin, .. } = *step;
    let variables = Variables {
        id: id.to_owned(),
        ifname: plan.ifname.clone(),
        netns: step.netns.to_owned(),
        args: Variables::join_args(&plan.args),
        ..Variables::of(command)
    };
    (variables, call::request(plugin, &plan.network.name, plan.version, additions(step)))
}

/// Only of the plugins that are known to run it as a program.
fn allocator_of(plugin: &Plugin) -> Option<&str> {
    let runs_it = matches!(plugin.kind(), "bridge" | "ptp" | "macvlan" | "ipvlan");
    plugin.get("ipam")["type"].as_str().filter(|kind| runs_it && !kind.is_empty())
}

pub(super) fn blame(error: Error, plugin: &Plugin, command: &str) -> Error {
    error.about(format_args!("{command} of the plugin {}", plugin.kind()))
}

fn additions(&Step { command, plan, plugin, previous, addresses, .. }: &Step<'_>) -> Map<String, Value> {
    let mut more = Map::new();
    let ports =
        (!plan.ports.is_empty()).then(|| plan.ports.iter().map(|port| port.to_capability()).collect());
    let offered =
        plan.capabilities.clone().into_iter().chain(ports.map(|ports| (PORT_MAPPINGS.to_owned(), ports)));
    let taken: Map<_, _> = offered.filter(|(capability, _)| plugin.takes(capability)).collect();
    let has_ports = taken.contains_key(PORT_MAPPINGS);
    if !taken.is_empty() {
        more.insert("runtimeConfig".into(), taken.into());
    }
    if let Some(previous) = previous.filter(|_| command != "DEL" || plan.version >= Version::V0_4) {
        more.insert("prevResult".into(), previous.in_version(plan.version));
    }
    let is_host_local = plugin.get("ipam")["type"] == "host-local" || plugin.is_built_in();
    let is_fixed = plan.capabilities.contains_key("ips") || plan.args.iter().any(|(key, _)| key == "IP");
    if is_host_local && !addresses.is_empty() && !is_fixed && plugin.get("args").is_null() {
        let ips: Vec<_> = addresses.iter().map(ipnet::IpNet::addr).collect();
        more.insert("args".into(), json!({"cni": {"ips": ips}}));
    }
    // `portmap` would send a connection to ::1 on its way, and the kernel would drop it without a word.
    let has_ipv6 =
        previous.is_some_and(|result| result.addresses(&plan.ifname).iter().any(|net| net.addr().is_ipv6()));
    if plugin.kind() == "portmap"
        && has_ports
        && has_ipv6
        && ["conditionsV4", "conditionsV6"].iter().all(|key| plugin.get(key).is_null())
    {
        if plugin.get("backend") == "nftables" {
            more.insert("conditionsV6".into(), json!(["ip6", "daddr", "!=", "::1"]));
        } else if process::find_tool("ip6tables").is_some() {
            more.insert("conditionsV6".into(), json!(["!", "-d", "::1/128"]));
        }
    }
    more
}
