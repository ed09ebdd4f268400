//! The repairs of `check --restore`. One that fails leaves the workload its namespace, processes and journal.

use podwire_kernel::Namespace;

use super::Runtime;
use super::attach::{Job, new_header};
use super::collect::check_is_deserted;
use super::detach::remove_namespace;
use super::plugins::{Step, call_built_in};
use crate::error::Kernel;
use crate::journal::{Entry, Header, LostInterface, Member};
use crate::state::Workload;
use crate::{Error, ErrorKind, Request, Result, driver};

impl Runtime {
    /// Of a workload that has its namespace.
    pub(super) fn repair(&self, workload: &mut Workload, network: &str) -> Result<()> {
        let member = workload.record.members.iter().find(|member| member.plan.network.name == network);
        if let Some(member) = member.cloned() {
            if only_the_driver_has_rules(&member) {
                match put_rules_back(workload, &member) {
                    // Its link or its reservation is wrong. Any other failure would fail an ADD as well.
                    Err(error) if error.kind() == ErrorKind::Plugin => {}
                    Ok(()) if !self.is_in_order(workload, &member)? => {}
                    outcome => return outcome,
                }
            }
            self.plugins.find(&member.plan)?;
            self.unwire(workload, &member.plan.ifname)?;
        }
        let owed = workload.record.unwired().find(|owed| owed.plan.network.name == network);
        let Some(LostInterface { plan, addresses }) = owed.cloned() else { return Ok(()) };
        let mut request = Request::new(&workload.id, "");
        request.allow_no_address = true;
        self.carry_out(workload, &Job { request: &request, plans: vec![plan], addresses, run: None })
    }

    /// Leaves it with a new journal, in which every interface is owed.
    pub(super) fn move_to_a_new_namespace(&self, workload: &mut Workload) -> Result<()> {
        let Some(Header { netns, owned, run, .. }) = workload.record.header.clone() else { return Ok(()) };
        check_is_deserted(&workload.record)?;
        // A process's path can pass to another process.
        let is_lost = !owned && (netns.starts_with("/proc") || Namespace::open(&netns).kernel()?.is_none());
        if run.is_some() || is_lost {
            return Err(Error::new(
                ErrorKind::NotFound,
                "it has no namespace to go back to; run `podwire net gc`",
            ));
        }
        let members = workload.record.members.clone();
        // They come back in this order, and the first to bring a default route keeps it.
        workload.note(members.iter().map(|member| Entry::Rewire(member.as_owed().into())).collect())?;
        for member in members.iter().rev() {
            self.unwire(workload, &member.plan.ifname)?;
        }
        remove_namespace(workload)?;
        let mut request = Request::new(&workload.id, "");
        request.netns = Some(netns).filter(|_| !owned);
        let (header, namespace) = new_header(&request, None)?;
        let owed = workload.record.owed.iter().map(|owed| Entry::Rewire(owed.clone().into())).collect();
        workload.begin(header.clone(), owed)?;
        if header.owned { namespace.mount(&header.netns).kernel() } else { Ok(()) }
    }
}

/// Those of the built-in driver, if it is in the chain. The workload notices nothing but that they work again.
pub(super) fn put_rules_back(workload: &Workload, member: &Member) -> Result<()> {
    member.plan.network.plugins.iter().filter(|plugin| plugin.is_built_in()).try_for_each(|plugin| {
        call_built_in(&workload.id, &Step::about(&workload.record, member, plugin, driver::REPAIR)).map(drop)
    })
}

/// Another plugin may have lost rules too, which its CHECK does not look for.
fn only_the_driver_has_rules(member: &Member) -> bool {
    let mut kinds = member.plan.network.plugins.iter().map(|plugin| plugin.kind());
    kinds.clone().any(|kind| kind == driver::TYPE)
        && kinds.all(|kind| matches!(kind, driver::TYPE | "loopback" | "tuning" | "bandwidth"))
}
