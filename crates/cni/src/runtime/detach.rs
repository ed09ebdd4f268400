//! DEL, from what the journal has saved.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use podwire_kernel::{LinkChange, Links, Namespace, Veth};

use super::plugins::Step;
use super::{NETNS_DIR, Runtime, is_of_this_boot, makers_mark, namespace_of, run, scrub};
use crate::error::Kernel;
use crate::files::{Access, Lock};
use crate::journal::{Entry, Member, Phase};
use crate::remains::udp;
use crate::spec::names;
use crate::state::Workload;
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// A chain stops at its first error, and what cannot be removed stays in the journal.
    Strict,
    /// Every plugin runs, and what cannot be removed is forgotten.
    Forced,
}

impl Runtime {
    /// Takes a workload off all of its networks, with the settings that attached it, and removes its namespace if
    /// [`Runtime::attach`] made that. An unknown ID is no error.
    ///
    /// If a plugin fails, the attachment's rules, chains, links and addresses are removed without it. If that
    /// fails too, the attachment stays in the journal for another try.
    pub fn detach(&self, id: &str) -> Result<(), Error> {
        self.detach_in(id, Mode::Strict, None)
    }

    /// Like [`Runtime::detach`], but it runs the plugins after one that fails, and forgets what cannot be removed.
    pub fn force_detach(&self, id: &str) -> Result<(), Error> {
        self.detach_in(id, Mode::Forced, None)
    }

    /// With a lock on a journal, only if that is still the ID's. It may have passed to another workload.
    pub(super) fn detach_in(&self, id: &str, mode: Mode, journal: Option<&Lock>) -> Result<()> {
        names::check_id(id)?;
        {
            let (_turn, mut workload) = (self.turn(Access::Shared)?, self.open(id)?);
            if journal.is_some_and(|lock| lock.file().metadata().is_ok_and(|file| file.nlink() == 0)) {
                return Ok(());
            }
            self.remove_all(&mut workload, mode).map_err(|error| {
                error
                    .about(format_args!("cannot detach {id}"))
                    .and("try again, or have it forgotten with --force")
            })?;
        }
        self.recover(false)
    }

    /// Undoes what a killed or failed operation has left half done.
    pub(super) fn finish_interrupted(&self, workload: &mut Workload) -> Result<()> {
        if !workload.exists || workload.record.is_finished() || self.lives_despite_its_journal(workload)? {
            return Ok(());
        }
        self.undo_unfinished(workload)?;
        self.release_if_empty(workload, Mode::Strict)
    }

    pub(super) fn undo_unfinished(&self, workload: &mut Workload) -> Result<()> {
        let unfinished = workload.record.members.iter().filter(|member| member.phase != Phase::Attached);
        self.remove_each(workload, unfinished.cloned().collect(), Mode::Strict)
    }

    pub(super) fn remove_all(&self, workload: &mut Workload, mode: Mode) -> Result<()> {
        if !workload.exists {
            return Ok(());
        }
        let members = workload.record.members.clone();
        workload.note_if_possible(Entry::Delete { ifname: None });
        let stopped = run::end_command(&workload.record);
        self.tolerate(mode, stopped)?;
        self.remove_each(workload, members, mode)?;
        self.release_if_empty(workload, mode)
    }

    /// Removes an interface that is to be added again. Whatever comes of that, the workload stays.
    pub(super) fn unwire(&self, workload: &mut Workload, ifname: &str) -> Result<()> {
        let Some(member) = workload.record.member(ifname).cloned() else { return Ok(()) };
        workload.note(vec![Entry::Rewire(member.as_owed().into())])?;
        self.remove_each(workload, vec![member], Mode::Strict)
    }

    /// `members` are as they were before this operation. One that fails does not hold up the others.
    fn remove_each(&self, workload: &mut Workload, members: Vec<Member>, mode: Mode) -> Result<()> {
        let mut errors = Vec::new();
        for member in members.iter().rev() {
            let ifname = member.plan.ifname.clone();
            if workload.record.member(&ifname).is_some_and(|now| now.phase != Phase::Deleting) {
                workload.note_if_possible(Entry::Delete { ifname: Some(ifname.clone()) });
            }
            let deleted = self.delete(workload, member, mode);
            match self
                .tolerate(mode, deleted)
                .and_then(|()| self.state.release(&workload.id, Some(&member.plan.ports)))
            {
                Ok(()) => workload.note_if_possible(Entry::Removed { ifname }),
                Err(error) => errors.push(error),
            }
        }
        Error::all(errors)
    }

    pub(super) fn delete(&self, workload: &mut Workload, member: &Member, mode: Mode) -> Result<()> {
        let recovered = scrub::with_reserved_addresses(&workload.id, member);
        let member = recovered.as_ref().unwrap_or(member);
        let Member { plan, result, .. } = member;
        // Held open, it keeps its interface until the plugins are done.
        let mut namespace = namespace_of(&workload.record)?;
        let has_interface = namespace
            .as_mut()
            .is_some_and(|inside| matches!(inside.links().get(member.interface()), Ok(Some(_))));
        // The plugins remove the rules of only those addresses that they find.
        let held = namespace.as_mut().and_then(|inside| inside.links().addresses().ok()).unwrap_or_default();
        let has_addresses =
            member.addresses().iter().all(|net| held.iter().any(|it| it.net.addr() == net.addr()));
        let stand_in = (!has_interface && !plan.network.is_built_in() && !member.addresses().is_empty())
            .then(|| stand_in(member));
        // Without one the plugins leave rules, which are then removed as after any failure.
        let stand_in = stand_in.and_then(|made| made.ok());
        let real = workload
            .record
            .header
            .as_ref()
            .filter(|_| namespace.is_some())
            .map(|header| header.netns.clone());
        let netns = stand_in.as_ref().map(Namespace::descriptor_path).or(real).unwrap_or_default();

        let (mut failures, mut undone) = (Vec::new(), Vec::new());
        let mut is_stopped = false;
        for (index, plugin) in plan.network.plugins.iter().enumerate().take(member.undeleted).rev() {
            let step = Step {
                command: "DEL",
                plan,
                plugin,
                // It would take `lo` down, also under a workload that lives on.
                netns: if plugin.kind() == "loopback" { Path::new("") } else { &netns },
                previous: result.as_ref(),
                addresses: &[],
            };
            match (!is_stopped).then(|| self.plugins.call(workload, &step)) {
                // A repeated DEL could remove the rules of the address's next holder.
                Some(Ok(_)) if failures.is_empty() => {
                    workload.note_if_possible(Entry::Deleted { ifname: plan.ifname.clone(), plugin: index })
                }
                Some(Ok(_)) => {}
                failed => {
                    // One whose ADD never succeeded must not keep the others from undoing theirs.
                    is_stopped |= mode == Mode::Strict && index < member.added;
                    undone.extend((index < member.added).then_some(plugin));
                    failures.extend(failed.and_then(Result::err));
                }
            }
        }
        let failure = Error::all(failures).err();
        if plan.network.is_built_in() && failure.is_none() && is_of_this_boot(&workload.record)? {
            return Ok(());
        }
        let was_orderly = member.phase == Phase::Attached
            && has_addresses
            && stand_in.is_none()
            && namespace_of(&workload.record)?.is_some();
        if was_orderly && failure.is_none() {
            return udp::release(
                &plan.ports,
                &member.addresses().iter().map(ipnet::IpNet::addr).collect::<Vec<_>>(),
            );
        }
        let scrubbed = scrub::scrub(&workload.id, member, namespace.as_mut(), &undone);
        match (failure, scrubbed) {
            (None, scrubbed) => scrubbed,
            (Some(failure), Err(error)) => {
                Err(failure.and(format_args!("cleaning up without it failed too: {error}")))
            }
            (Some(failure), Ok(())) => {
                self.warn(format_args!(
                    "{failure}; the rules, links and addresses of {} were removed without it",
                    workload.id
                ));
                Ok(())
            }
        }
    }

    /// Once it has no interface, and is owed none: its cgroup, its namespace if we made that, and last its journal.
    pub(super) fn release_if_empty(&self, workload: &mut Workload, mode: Mode) -> Result<()> {
        if !workload.exists || !workload.record.is_empty() {
            return Ok(());
        }
        if workload.record.is_damaged {
            let searched = self.scrub_lost(workload);
            self.tolerate(mode, searched)?;
        }
        self.tolerate(mode, run::end_command(&workload.record).and_then(|()| remove_namespace(workload)))?;
        workload.forget()
    }

    fn tolerate(&self, mode: Mode, result: Result<()>) -> Result<()> {
        match result {
            Err(error) if mode == Mode::Forced => {
                self.warn(format_args!("{error}; that is now forgotten"));
                Ok(())
            }
            other => other,
        }
    }
}

/// The reference plugins find the rules to remove by the addresses of the interface, and report success if there
/// is none. This gives them one to read.
fn stand_in(member: &Member) -> Result<Namespace, podwire_kernel::Error> {
    let mut namespace = Namespace::create()?;
    let (links, name) = (namespace.links(), &member.plan.ifname);
    links.add_veth(&Veth {
        name,
        master: None,
        mtu: None,
        peer_name: "podwire-peer",
        peer_namespace: None,
    })?;
    if let Some(link) = links.get(name)? {
        links.set_up(link.index, LinkChange::default())?;
        member
            .addresses()
            .into_iter()
            .try_for_each(|net| links.add_address(link.index, net, false).map(drop))?;
    }
    Ok(namespace)
}

/// Spares a namespace that another has put at the path since.
pub(super) fn remove_namespace(workload: &Workload) -> Result<()> {
    let path = match &workload.record.header {
        Some(header) if !header.owned => return Ok(()),
        Some(header) => header.netns.clone(),
        None => PathBuf::from(NETNS_DIR).join(&workload.id),
    };
    let is_ours = match Namespace::open(&path).kernel()? {
        None => workload.record.header.is_some() && is_empty_file(&path),
        Some(mut found) => {
            bears_our_mark(found.links(), &workload.id) || namespace_of(&workload.record)?.is_some()
        }
    };
    if is_ours { Namespace::unmount(&path).kernel() } else { Ok(()) }
}

fn bears_our_mark(links: &mut Links, id: &str) -> bool {
    links.get("lo").is_ok_and(|link| link.is_some_and(|link| link.alias == makers_mark(id)))
}

fn is_empty_file(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() == 0)
}
