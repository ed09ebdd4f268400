//! ADD, with its retries and its undoing.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;
use podwire_kernel::{LinkChange, Links, Namespace};
use serde_json::Value;

use super::check::Rules;
use super::collect::check_is_deserted;
use super::detach::Mode;
use super::plugins::{Step, blame};
use super::restore::put_rules_back;
use super::{NETNS_DIR, Runtime, makers_mark, namespace_of};
use crate::error::{Kernel, listed};
use crate::files::{Access, Lock, wait_for};
use crate::journal::{self, Entry, FORMAT, Header, Plan, Record, Run};
use crate::process::excerpt;
use crate::spec::outcome::Outcome;
use crate::spec::{PORT_MAPPINGS, names};
use crate::state::{self, Workload};
use crate::{Attachment, Context, Error, ErrorKind, Request, Result, State, driver};

const ATTEMPTS: u32 = 3;
/// The first pause is from one to two times this, and the next twice as long.
const PAUSE: Duration = Duration::from_millis(250);
/// For duplicate address detection, which takes up to two seconds.
const SETTLING: Duration = Duration::from_secs(4);

/// Interfaces to add together: all of them, or none.
pub(super) struct Job<'a> {
    pub(super) request: &'a Request,
    pub(super) plans: Vec<Plan>,
    /// Addresses to ask for again.
    pub(super) addresses: Vec<IpNet>,
    pub(super) run: Option<Run>,
}

impl Runtime {
    /// Joins a workload to its networks, and returns an attachment for each. On failure nothing of it is left.
    ///
    /// An attachment that exists as asked for is returned untouched, but for lost rules of the built-in driver. One whose namespace has been replaced, or that
    /// predates this boot, is made anew, unless a process lives on in the old namespace.
    pub fn attach(&self, request: &Request) -> Result<Vec<Attachment>, Error> {
        self.attach_for(request, None).map(|(attachments, _)| attachments)
    }

    /// With the workload, still locked.
    pub(super) fn attach_for(
        &self,
        request: &Request,
        run: Option<Run>,
    ) -> Result<(Vec<Attachment>, Workload)> {
        request.validate()?;
        let plans = self.plan(request)?;
        self.recover(true)?;
        let _turn = self.turn(Access::Shared)?;
        let mut workload = self.open(&request.id)?;
        let mut had_interfaces = false;
        let attach = || {
            self.clear_the_way(&mut workload, request, run.is_none())?;
            if run.is_some() && workload.exists {
                return Err(Error::new(ErrorKind::Conflict, "it is attached already; choose another ID"));
            }
            let plans = assign_interfaces(plans, &workload.record, request)?;
            had_interfaces = !workload.record.members.is_empty();
            for member in &workload.record.members {
                put_rules_back(&workload, member).unwrap_or_else(|error| self.warn(error));
            }
            self.carry_out(&mut workload, &Job { request, plans, addresses: Vec::new(), run })
        };
        attach().map_err(|error| error.about(format_args!("cannot attach {}", request.id)))?;
        let mut all = workload.record.attachments(&request.id, State::Attached);
        if had_interfaces {
            self.mark_cut_off(&request.id, &workload.record, &mut all, &Rules::default());
        }
        let find = |name: &String| all.iter().find(|each| each.network == *name).cloned();
        Ok((request.networks.iter().filter_map(find).collect(), workload))
    }

    /// The plans have no interfaces yet.
    fn plan(&self, request: &Request) -> Result<Vec<Plan>> {
        let (folder, mut ports) = (self.folder()?, request.all_ports()?);
        let networks = request.networks.iter().map(|name| folder.find(name)).collect::<Result<Vec<_>>>()?;
        folder.problems().for_each(|problem| self.warn(problem));
        let mut plans = Vec::new();
        for network in networks {
            let taken =
                request.capabilities.iter().filter(|(name, _)| *name != PORT_MAPPINGS && network.takes(name));
            plans.push(Plan {
                ifname: String::new(),
                version: self.plugins.negotiate(network)?,
                network: network.clone(),
                path: self.config.plugin_dirs.clone(),
                args: request.args.clone(),
                capabilities: taken.map(|(name, value)| (name.clone(), value.clone())).collect(),
                ports: if network.takes(PORT_MAPPINGS) { std::mem::take(&mut ports) } else { Vec::new() },
            });
        }
        let networks = listed(&request.networks);
        if !ports.is_empty() {
            return Err(Error::invalid(format!(
                "no plugin of {networks} maps ports; give `portmap` or `podwire` \"capabilities\": {{\"{PORT_MAPPINGS}\": true}}"
            )));
        }
        let is_unused = |name: &&String| {
            *name != PORT_MAPPINGS && !plans.iter().any(|plan| plan.capabilities.contains_key(*name))
        };
        for name in request.capabilities.keys().filter(is_unused) {
            self.warn(format_args!(
                "no plugin of {networks} takes the capability {name:?}, so it has no effect"
            ));
        }
        Ok(plans)
    }

    /// Undoes what is left of an earlier life of this ID. With `may_join`, also the interfaces that it has lost.
    fn clear_the_way(&self, workload: &mut Workload, request: &Request, may_join: bool) -> Result<()> {
        if self.lives_despite_its_journal(workload)? {
            let message = "its journal is damaged, and it may still be in use; detach it first";
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        self.finish_interrupted(workload)?;
        let Some(header) = workload.record.header.clone() else { return Ok(()) };
        let Some(mut namespace) = namespace_of(&workload.record)? else {
            check_is_deserted(&workload.record)?;
            self.warn(format_args!(
                "the namespace of {} is not the one that was attached, so it is attached anew",
                workload.id
            ));
            return self.remove_all(workload, Mode::Strict);
        };
        if let Some(path) = &request.netns
            && Namespace::open(path).kernel()?.is_none_or(|asked| asked.id() != namespace.id())
        {
            let message = format!("it is attached in {}; detach it first", header.netns.display());
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        for member in workload
            .record
            .members
            .clone()
            .iter()
            .filter(|member| may_join && request.networks.contains(&member.plan.network.name))
        {
            let was_made =
                member.result.as_ref().is_some_and(|result| result.interfaces().any(|each| each.in_sandbox));
            if was_made && namespace.links().get(member.interface()).kernel()?.is_none() {
                self.warn(format_args!(
                    "{} of {} is gone, so it is attached anew",
                    member.interface(),
                    workload.id
                ));
                self.unwire(workload, &member.plan.ifname)?;
            }
        }
        Ok(())
    }

    pub(super) fn carry_out(&self, workload: &mut Workload, job: &Job<'_>) -> Result<()> {
        if job.plans.is_empty() {
            return Ok(());
        }
        let mut attempts = || {
            let (header, mut namespace) = find_or_make_namespace(workload, job)?;
            for plan in job.plans.iter().filter(|plan| plan.ifname != "lo") {
                // A plugin would fail, and its DEL would then remove an interface that is another's.
                if namespace.links().get(&plan.ifname).kernel()?.is_some() {
                    let message = format!(
                        "{} has an interface {} already; choose another name",
                        header.netns.display(),
                        plan.ifname
                    );
                    return Err(Error::new(ErrorKind::Conflict, message));
                }
            }
            let mut first_error = None;
            for attempt in 1..=ATTEMPTS {
                let error = match self.attempt(workload, job, &header, &mut namespace) {
                    Ok(()) => return Ok(()),
                    Err(error) => error,
                };
                let is_worth_another = error.kind() == ErrorKind::Plugin;
                let first: &Error = first_error.get_or_insert_with(|| error.clone());
                self.undo_unfinished(workload).map_err(|undoing| {
                    first
                        .clone()
                        .and(format_args!("undoing it failed too, so run `podwire net gc`: {undoing}"))
                })?;
                if !is_worth_another || attempt == ATTEMPTS {
                    return Err(match attempt {
                        1 => error,
                        _ if error.kind() == ErrorKind::Cancelled => error.and(first),
                        _ => first.clone().and(format_args!("tried {attempt} times")),
                    });
                }
                let pause = (PAUSE * attempt).mul_f64(1.0 + fastrand::f64());
                self.warn(format_args!("{error}; trying again in {} ms", pause.as_millis()));
                wait_for(pause, || job.request.go_on().err())
                    .map_or(Ok(()), |cancelled| Err(cancelled.and(first)))?;
            }
            Ok(())
        };
        attempts().map_err(|error| {
            self.release_if_empty(workload, Mode::Strict).err().into_iter().fold(error, Error::and)
        })
    }

    fn attempt(
        &self,
        workload: &mut Workload,
        job: &Job<'_>,
        header: &Header,
        namespace: &mut Namespace,
    ) -> Result<()> {
        job.request.go_on()?;
        let is_new = !workload.exists;
        self.claim_ports(workload, &job.plans, |workload| {
            let entries = job.plans.iter().map(|plan| Entry::Add(plan.clone().into())).collect();
            if is_new { workload.begin(header.clone(), entries) } else { workload.note(entries) }
        })?;
        if is_new && header.owned {
            namespace.mount(&header.netns).kernel()?;
        }
        for plan in &job.plans {
            let result = self.add(workload, job, plan, &header.netns)?;
            check_addresses(job.request, plan, &result)?;
            if !plan.network.is_built_in() {
                wait_until_usable(namespace, plan, &result);
            }
        }
        job.request.go_on()?;
        workload.note(vec![Entry::Attached])
    }

    fn add(&self, workload: &mut Workload, job: &Job<'_>, plan: &Plan, netns: &Path) -> Result<Outcome> {
        // Plugins that set up what a network shares can do so twice if they run together.
        let (mark, boot) = (format!("networks/{}", plan.network.name), state::boot()?);
        let is_first = !plan.network.is_built_in() && self.state.mark(&mark) != boot;
        let first =
            is_first.then(|| self.state.lock(&mark, Access::Exclusive, self.patience())).transpose()?;
        let first = first.filter(|_| self.state.mark(&mark) != boot);

        // `bridge` and `ptp` switch IPv6 forwarding on as well.
        let mut texts = plan.network.plugins.iter().filter(|it| !it.is_built_in()).map(|it| &it.text);
        let ranges = plan.capabilities.get("ipRanges").map(Value::to_string).unwrap_or_default();
        if texts.any(|text| text.contains("::") || ranges.contains("::")) {
            driver::keep_router_advertisements()?;
        }

        let mut previous = None;
        for plugin in &plan.network.plugins {
            job.request.go_on()?;
            // These two share chains between networks, and make them again after a flush.
            let shares_chains = matches!(plugin.kind(), "portmap" | "firewall");
            let _alone: Option<Lock> = shares_chains
                .then(|| self.state.lock("chains.lock", Access::Exclusive, self.patience()))
                .transpose()?;
            let step = Step {
                command: "ADD",
                plan,
                plugin,
                netns,
                previous: previous.as_ref(),
                addresses: &job.addresses,
            };
            let result = read_result(&self.plugins.call(workload, &step)?)
                .map_err(|error| blame(error, plugin, "ADD"))?;
            workload.note(vec![Entry::Result {
                ifname: plan.ifname.clone(),
                result: result.clone(),
                at: journal::now(),
            }])?;
            previous = Some(result);
        }
        if first.is_some() {
            self.state.set_mark(&mark, &boot)?;
        }
        previous.ok_or_else(|| Error::invalid(format!("the network {} has no plugin", plan.network.name)))
    }
}

/// Leaves out the plans that have been carried out already.
fn assign_interfaces(plans: Vec<Plan>, record: &Record, request: &Request) -> Result<Vec<Plan>> {
    let mut taken: Vec<_> = record.members.iter().map(|member| member.plan.ifname.clone()).collect();
    taken.extend(record.unwired().map(|owed| owed.plan.ifname.clone()));
    let mut new = Vec::new();
    for (index, plan) in plans.into_iter().enumerate() {
        let named = request.interface.clone().filter(|_| index == 0);
        if let Some(Plan { ifname, ports, args, capabilities, .. }) = record
            .members
            .iter()
            .map(|member| &member.plan)
            .find(|earlier| earlier.network.name == plan.network.name)
        {
            let has_same_ports =
                ports.len() == plan.ports.len() && ports.iter().all(|port| plan.ports.contains(port));
            if has_same_ports
                && (args, capabilities) == (&plan.args, &plan.capabilities)
                && named.is_none_or(|name| name == *ifname)
            {
                continue;
            }
            let message = format!(
                "it is on {} already, as {ifname}, with other settings; detach it first",
                plan.network.name
            );
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        if let Some(owed) = record.unwired().find(|owed| owed.plan.network.name == plan.network.name) {
            taken.retain(|name| *name != owed.plan.ifname);
        }
        // The first network has the number 0 even if its interface is called something else.
        let mut numbered = (index..).map(|number| format!("{}{number}", request.interface_prefix));
        let ifname = named.or_else(|| numbered.find(|name| !taken.contains(name))).unwrap_or_default();
        names::check_interface(&ifname)?;
        if taken.contains(&ifname) {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("it has an interface {ifname} already; choose another name"),
            ));
        }
        taken.push(ifname.clone());
        new.push(Plan { ifname, ..plan });
    }
    Ok(new)
}

fn find_or_make_namespace(workload: &Workload, job: &Job<'_>) -> Result<(Header, Namespace)> {
    match &workload.record.header {
        Some(header) => {
            Ok((header.clone(), namespace_of(&workload.record)?.ok_or_else(|| missing(&header.netns))?))
        }
        None => new_header(job.request, job.run.as_ref()),
    }
}

fn missing(path: &Path) -> Error {
    let what = if path.exists() { "is not a network namespace" } else { "does not exist" };
    Error::new(
        ErrorKind::NotFound,
        format!("{} {what}; name one that is, or none to have one made", path.display()),
    )
}

/// A new namespace gets its name only once the journal knows of it.
pub(super) fn new_header(request: &Request, run: Option<&Run>) -> Result<(Header, Namespace)> {
    let netns = match &request.netns {
        Some(path) => std::path::absolute(path).cannot("find", path)?,
        None => PathBuf::from(NETNS_DIR).join(&request.id),
    };
    let (namespace, owned) = match Namespace::open(&netns).kernel()? {
        Some(namespace) if namespace.is_own() => {
            return Err(Error::invalid(format!(
                "{} is the node's own namespace; name the workload's",
                netns.display()
            )));
        }
        Some(_) if run.is_some() => {
            return Err(io::Error::from(io::ErrorKind::AlreadyExists)).cannot("make", &netns);
        }
        Some(namespace) => (namespace, false),
        None if request.netns.is_some() => return Err(missing(&netns)),
        None => {
            let (mut namespace, mark) = (Namespace::create().kernel()?, makers_mark(&request.id));
            namespace
                .links()
                .set_up(Links::LOOPBACK, LinkChange { alias: Some(&mark), ..LinkChange::default() })
                .kernel()?;
            (namespace, true)
        }
    };
    let id = namespace.id();
    let header = Header {
        format: FORMAT,
        boot: state::boot()?,
        netns,
        inode: id.inode,
        cookie: id.cookie,
        owned,
        run: run.cloned(),
    };
    Ok((header, namespace))
}

fn read_result(output: &[u8]) -> Result<Outcome> {
    let value = serde_json::from_slice::<Value>(output).map_err(|_| match excerpt(output) {
        nothing if nothing.is_empty() => "printed no result".to_owned(),
        rubbish => format!("printed something that is not JSON: {rubbish}"),
    });
    let result = value
        .and_then(|value| Outcome::read(value).map_err(|problem| format!("printed a bad result: {problem}")));
    result.map_err(|problem| Error::new(ErrorKind::Plugin, problem))
}

fn check_addresses(request: &Request, plan: &Plan, result: &Outcome) -> Result<()> {
    let (network, addresses) = (&plan.network.name, result.addresses(&plan.ifname));
    if addresses.is_empty() && !request.allow_no_address {
        return Err(Error::invalid(format!(
            "the network {network} gave no address; give it an \"ipam\", or pass --allow-no-address"
        )));
    }
    match plan.ports.iter().find(|port| !addresses.iter().any(|net| port.serves_family_of(net.addr()))) {
        Some(port) => {
            Err(Error::invalid(format!("the network {network} gave no address that {port} could lead to")))
        }
        None => Ok(()),
    }
}

/// The reference plugins return while a new bridge's IPv6 addresses are still tentative.
fn wait_until_usable(namespace: &mut Namespace, plan: &Plan, result: &Outcome) {
    let addresses = result.addresses(&plan.ifname);
    let Some(mut node) =
        addresses.iter().any(|net| net.addr().is_ipv6()).then(Links::open).and_then(|links| links.ok())
    else {
        return;
    };
    let gateways: Vec<_> = result.ips().filter_map(|ip| ip.gateway).collect();
    wait_for(SETTLING, || {
        let (inside, outside) =
            (namespace.links().addresses().unwrap_or_default(), node.addresses().unwrap_or_default());
        let routers: Vec<_> =
            outside.iter().filter(|each| gateways.contains(&each.net.addr())).map(|each| each.link).collect();
        let is_waiting = inside.iter().any(|each| each.is_tentative && addresses.contains(&each.net))
            || outside.iter().any(|each| each.is_tentative && routers.contains(&each.link));
        (!is_waiting).then_some(())
    });
}
