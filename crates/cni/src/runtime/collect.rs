//! `gc`, `reload`, and the recovery with which other commands begin.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use podwire_kernel::{Links, Namespace};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::check::Rules;
use super::detach::Mode;
use super::restore::put_rules_back;
use super::{NETNS_DIR, Runtime, is_of_this_boot, namespace_of};
use crate::error::{Kernel, listed};
use crate::files::{Access, wait_for};
use crate::journal::{Member, Phase, Record};
use crate::remains::census::Census;
use crate::remains::reservations::Reservations;
use crate::remains::{self, census, libcni};
use crate::spec::network::{Definition, Folder};
use crate::spec::outcome::Outcome;
use crate::spec::version::Version;
use crate::state::{self, Workload};
use crate::{Error, ErrorKind, Result, driver};

/// The kernel removes the links of a namespace a little after the namespace.
const TEARDOWN: Duration = Duration::from_secs(1);

/// What [`Runtime::gc`] did about one workload, or one network.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Collected {
    /// The workload's ID, unless this is about a network's plugins.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// Why it was undone.
    pub reason: String,
    /// Why that failed. The next `gc` tries again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

pub(super) enum Liveness {
    Alive,
    Unfinished,
    /// With the reason.
    Dead(&'static str),
}

impl Runtime {
    /// Undoes half-made attachments, and those whose namespace is gone or that predate this boot. Then it puts back
    /// the rules of the built-in driver, for the workloads of all runtimes, and has the plugins of version 1.1.0
    /// collect, on networks that no other runtime uses. It runs alone.
    pub fn gc(&self) -> Result<Vec<Collected>, Error> {
        let _turn = self.turn(Access::Exclusive)?;
        let mut ids = [self.state.ids()?, self.state.busy()?].concat();
        ids.sort();
        ids.dedup();
        let mut collected: Vec<_> = ids.iter().filter_map(|id| self.collect(id)).collect();
        let folder = self.folder()?;
        folder.problems().for_each(|problem| self.warn(problem));
        if let Err(error) = self.restore_rules(&folder) {
            let reason = "the built-in driver's rules are to be restored".to_owned();
            collected.push(Collected { id: None, reason, error: Some(error.to_string()) });
        }
        // The built-in driver leaves nothing that the journal does not know.
        for network in folder.networks().filter(|network| !network.disable_gc && !network.is_built_in()) {
            if let Err(error) = self.have_plugins_collect(network) {
                let reason = format!("the network {} has GC", network.name);
                collected.push(Collected { id: None, reason, error: Some(error.to_string()) });
            }
        }
        Ok(collected)
    }

    /// Puts back the rules of the built-in driver, for the workloads of all runtimes, as after a firewall's reload.
    /// It undoes nothing and opens no journal, so it may run at any point of a boot.
    pub fn reload(&self) -> Result<(), Error> {
        restore_saved_rules(&self.folder()?).map(|restored| self.tell_of(restored))
    }

    /// Undoes the work of killed commands, and if `after_a_boot` what is from before this one. Neither fails the
    /// command that came across them.
    pub(super) fn recover(&self, after_a_boot: bool) -> Result<()> {
        let boot = state::boot()?;
        if after_a_boot && self.state.mark("boot") != boot {
            // No address is handed out until the old rules that name it have gone.
            let _alone = self.state.lock("boot", Access::Exclusive, self.patience())?;
            if self.state.mark("boot") != boot {
                let _turn = self.turn(Access::Shared)?;
                let is_old = |id: &String| matches!(self.state.read(id), Ok(Some(Record { header: Some(header), .. })) if header.boot != boot);
                for Collected { id, reason, error } in
                    self.state.ids()?.into_iter().filter(is_old).filter_map(|id| self.collect(&id))
                {
                    let id = id.unwrap_or_default();
                    self.warn(error.map_or_else(
                        || format!("detached {id}, as {reason}"),
                        |error| format!("cannot detach {id}: {error}"),
                    ));
                }
                self.state.set_mark("boot", &boot)?;
            }
        }
        for id in self.state.busy()? {
            let _turn = self.turn(Access::Shared)?;
            let finish = || match self.state.open(&id, Duration::ZERO, self.config.timeout)? {
                Some(mut workload) => self.finish_interrupted(&mut workload),
                None => Ok(()),
            };
            if let Err(error) = finish() {
                self.warn(format_args!(
                    "cannot undo an interrupted command for {id}, so run `podwire net gc`: {error}"
                ));
            }
        }
        Ok(())
    }

    /// Where the path is gone but a process lives on in the namespace, so does the workload.
    pub(super) fn liveness(&self, workload: &Workload) -> Result<Liveness> {
        let record = &workload.record;
        Ok(match &record.header {
            _ if !workload.exists => Liveness::Alive,
            _ if self.lives_despite_its_journal(workload)? => {
                let id = &workload.id;
                self.warn(format_args!("the journal of {id} is damaged, but it may still be in use; detach it if it is not wanted"));
                Liveness::Alive
            }
            None => Liveness::Dead("its journal is empty or damaged"),
            Some(_) if !is_of_this_boot(record)? => Liveness::Dead("it predates this boot"),
            Some(_) if !record.is_finished() => Liveness::Unfinished,
            Some(header) if header.run.is_some() => {
                workload.watch()?.map_or(Liveness::Alive, |_| Liveness::Dead("its `net run` has ended"))
            }
            Some(_) if namespace_of(record)?.is_some() => Liveness::Alive,
            Some(header) => match census::inhabitant(header.namespace()) {
                None if !is_hidden(record) => Liveness::Dead("its namespace is gone"),
                pid => {
                    let sign = pid.map_or_else(
                        || "that may still be in use".to_owned(),
                        |pid| format!("process {pid} is still in it"),
                    );
                    let (id, path) = (&workload.id, header.netns.display());
                    self.warn(format_args!("{path} no longer leads to the namespace of {id}, but {sign}; detach it if it is not wanted"));
                    Liveness::Alive
                }
            },
        })
    }

    /// A kill leaves whole lines. So a journal that is damaged says nothing of its workload, and the node is asked.
    pub(super) fn lives_despite_its_journal(&self, workload: &Workload) -> Result<bool> {
        let record = &workload.record;
        let is_of_no_use = record.is_damaged && (record.header.is_none() || !record.is_finished());
        let is_over = record.members.iter().any(|member| member.phase == Phase::Deleting)
            || record.header.is_some() && !is_of_this_boot(record)?;
        if !is_of_no_use || is_over {
            return Ok(false);
        }
        let results = || record.members.iter().flat_map(|member| &member.result);
        let mut paths = vec![Path::new(NETNS_DIR).join(&workload.id)];
        paths.extend(record.header.iter().map(|header| header.netns.clone()));
        for path in paths {
            if let Some(mut namespace) = Namespace::open(&path).kernel()?
                && namespace.links().addresses().kernel()?.iter().any(|each| each.link != Links::LOOPBACK)
            {
                return Ok(true);
            }
        }
        let reserved = remains::survey_reservations(&Reservations::lock_all(&self.reservation_folders()?)?)?;
        let reserved = reserved.iter().filter(|trace| trace.id.as_ref() == Some(&workload.id));
        let given =
            results().flat_map(Outcome::ips).map(|ip| ip.address.addr()).filter(|ip| !ip.is_loopback());
        let census = Census::take()?;
        let mut addresses = reserved.filter_map(|trace| trace.address).chain(given);
        Ok(addresses.any(|ip| census.holder(ip).is_some() || census.proof(ip).is_err()))
    }

    fn restore_rules(&self, folder: &Folder) -> Result<()> {
        let mut restored = restore_saved_rules(folder)?;
        // A journal knows the ports of a workload for which the driver has saved nothing.
        let rules = Rules::default();
        for id in self.state.ids()? {
            let Ok(workload) = self.open(&id) else { continue };
            let Some(mut namespace) = namespace_of(&workload.record)? else { continue };
            let has_the_driver = |it: &&Member| it.plan.network.plugins.iter().any(|it| it.is_built_in());
            for member in workload.record.members.iter().filter(has_the_driver) {
                if super::check::losses(&id, &workload.record, member, &mut namespace, &rules)
                    .is_ok_and(|it| !it.is_empty())
                {
                    match put_rules_back(&workload, member) {
                        Ok(()) => drop(restored.insert(id.clone())),
                        Err(error) => self.warn(format_args!(
                            "{id} is cut off, so run `podwire net check --restore`: {error}"
                        )),
                    }
                }
            }
        }
        self.tell_of(restored);
        Ok(())
    }

    fn tell_of(&self, restored: BTreeSet<String>) {
        match restored.len() {
            0 => {}
            1..=5 => self.warn(format_args!("restored the firewall rules of {}", listed(restored))),
            many => self.warn(format_args!("restored the firewall rules of {many} workloads")),
        }
    }

    fn collect(&self, id: &str) -> Option<Collected> {
        let mut reason = "it could not be examined";
        let mut undo = || {
            let mut workload = self.open(id)?;
            match self.liveness(&workload)? {
                Liveness::Alive => return Ok(false),
                Liveness::Unfinished => {
                    reason = "a command for it was cut short";
                    self.finish_interrupted(&mut workload)?;
                }
                Liveness::Dead(why) => {
                    reason = why;
                    self.remove_all(&mut workload, Mode::Strict)?;
                }
            }
            Result::<_>::Ok(true)
        };
        let outcome = undo();
        let error = outcome.as_ref().err().map(Error::to_string);
        outcome.unwrap_or(true).then(|| Collected {
            id: Some(id.to_owned()),
            reason: reason.to_owned(),
            error,
        })
    }

    fn have_plugins_collect(&self, network: &Definition) -> Result<()> {
        let was_used = !self.state.mark(&format!("networks/{}", network.name)).is_empty();
        if !was_used
            || network.versions.first() < Some(&Version::V1_1)
            || self.plugins.negotiate(network)? < Version::V1_1
        {
            return Ok(());
        }
        let (ids, mut valid) = (self.state.ids()?, Vec::new());
        for id in &ids {
            let record = self.state.read(id)?.unwrap_or_default();
            if record.is_damaged || record.later_format.is_some() {
                self.warn(format_args!(
                    "the plugins of {} do not collect while the journal of {id} cannot be read",
                    network.name
                ));
                return Ok(());
            }
            let members = record.members.iter().filter(|member| member.plan.network.name == network.name);
            valid.extend(members.map(|member| json!({"containerID": id, "ifname": member.plan.ifname})));
        }
        if is_shared(network, &ids)? {
            self.warn(format_args!(
                "the plugins of {} do not collect, as another runtime uses it; see `podwire net leaks`",
                network.name
            ));
            return Ok(());
        }
        // An early text of the specification had the second name.
        let lists: Map<_, _> = ["cni.dev/valid-attachments", "cni.dev/attachments"]
            .map(|key| (key.to_owned(), Value::from(valid.clone())))
            .into_iter()
            .collect();
        Error::all(network.plugins.iter().filter_map(|plugin| {
            self.plugins.call_for_network("GC", network, plugin, Version::V1_1, lists.clone()).err()
        }))
    }
}

/// Returns the IDs of the workloads that lacked some.
fn restore_saved_rules(folder: &Folder) -> Result<BTreeSet<String>> {
    let mut restored = driver::restore_all(None)?;
    for network in folder.networks() {
        for plugin in network.plugins.iter().filter(|plugin| plugin.is_built_in()) {
            restored.extend(driver::restore_all(Some((&network.name, plugin)))?);
        }
    }
    Ok(restored)
}

/// For a workload whose path no longer leads to its namespace, before its interfaces are taken from there.
pub(super) fn check_is_deserted(record: &Record) -> Result<()> {
    let Some(header) = &record.header else { return Ok(()) };
    if !is_of_this_boot(record)? {
        return Ok(());
    }
    let who = match census::inhabitant(header.namespace()) {
        Some(pid) => format!("process {pid} is"),
        None if !podwire_kernel::shares_the_nodes_pids() && is_hidden(record) => {
            "processes that this pid namespace hides may be".to_owned()
        }
        None => return Ok(()),
    };
    let message =
        format!("{who} still in its old namespace, and would be cut off; detach it if it is not wanted");
    Err(Error::new(ErrorKind::Conflict, message))
}

/// Our list of valid attachments would condemn those of the other runtime.
fn is_shared(network: &Definition, ours: &[String]) -> Result<bool> {
    let prefix = format!("{}-", network.name);
    let is_cached = |each: &libcni::Cached| {
        each.network_name == network.name || each.network_name.is_empty() && each.name.starts_with(&prefix)
    };
    let mut is_shared = libcni::cached()?.iter().any(is_cached);
    for folder in Reservations::folders_of(network) {
        let reserved =
            Reservations::lock_existing(&folder)?.map_or(Ok(Vec::new()), |locked| locked.list())?;
        is_shared |= reserved.iter().any(|each| !each.id.is_empty() && !ours.contains(&each.id));
    }
    Ok(is_shared)
}

/// Whether a link of the workload's outlasts a namespace that we cannot find, as when we run in a container that
/// shows neither its path nor its processes.
fn is_hidden(record: &Record) -> bool {
    let Ok(mut node) = Links::open() else { return true };
    // Without a veth, as on a macvlan, nothing on the node shows whether the namespace has gone.
    let results = record.members.iter().flat_map(|member| &member.result);
    let has_veth = results.flat_map(Outcome::interfaces).any(|each| !each.in_sandbox);
    if !has_veth && !podwire_kernel::shares_the_nodes_pids() {
        return true;
    }
    let mut is_wired = || {
        let mut listed = record
            .members
            .iter()
            .flat_map(|member| &member.result)
            .flat_map(Outcome::interfaces)
            .filter(|each| !each.in_sandbox);
        listed.any(|each| {
            let link = node
                .get(each.name)
                .ok()
                .flatten()
                .filter(|link| link.kind == "veth" && link.mac == each.mac.parse().ok());
            link.and_then(|link| link.peer_namespace)
                .is_some_and(|peer| Links::addresses_of_peer(peer).is_ok())
        })
    };
    wait_for(TEARDOWN, || (!is_wired()).then_some(())).is_none()
}
