//! The plugin type `podwire`: a bridge, addresses, masquerade and port maps, through netlink alone.
//!
//! An attachment's veth is made first and is named for it, so that whether an attachment lives can be asked of the
//! kernel. Its addresses are in `host-local`'s files, and what it needs of the firewall is [`Saved`].

mod adopt;
mod entry;
mod firewall;
mod forwarding;
mod ipam;
mod iptables;
mod keys;
mod links;
mod plugin;
mod restore;
mod rules;
mod ruleset;
mod saved;
mod settings;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use podwire_kernel::{Links, Namespace};
use serde_json::{Value, json};

use self::adopt::Network;
pub(crate) use self::entry::{Entry, port_key};
pub(crate) use self::forwarding::keep_router_advertisements;
use self::ipam::Lease;
pub use self::plugin::plugin_main;
pub(crate) use self::rules::{is_alive, remove_if_dead};
pub(crate) use self::saved::Saved;
use self::settings::Settings;
use crate::error::{Kernel, listed};
use crate::nftables::Nftables;
use crate::remains::census::Census;
use crate::remains::mapped::{self, ServiceAddresses};
use crate::remains::reservations::{Reservation, Reservations};
use crate::remains::{self, Item};
use crate::spec::call::Variables;
use crate::spec::network::Plugin;
use crate::spec::outcome::Outcome;
use crate::spec::version::Version;
use crate::spec::{code, json, names};
use crate::{Error, ErrorKind, Result};

pub(crate) const TYPE: &str = "podwire";
/// Not one of the specification's: puts back the rules of an attachment whose links are in order.
pub(crate) const REPAIR: &str = "podwire.REPAIR";
/// Nor this: CHECK, in any version, without restoring anything first.
pub(crate) const INSPECT: &str = "podwire.INSPECT";

/// What identifies an attachment.
pub(crate) struct Owner<'a> {
    network: &'a str,
    id: &'a str,
    ifname: &'a str,
    /// The node's end of its link.
    veth: String,
}

pub(crate) const VETH_PREFIX: &str = "pw";

pub(crate) fn veth_name(network: &str, id: &str, ifname: &str) -> String {
    format!("{VETH_PREFIX}{}", names::digest(&format!("{network}/{id}/{ifname}"), 13))
}

impl<'a> Owner<'a> {
    fn new(network: &'a str, id: &'a str, ifname: &'a str) -> Self {
        Self { network, id, ifname, veth: veth_name(network, id, ifname) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    /// It has made sure that no other program has the ports.
    OurRuntime,
    Another,
}

/// Returns what a plugin would print.
pub(crate) fn execute(caller: Caller, variables: &Variables, request: &str) -> Result<Option<Value>> {
    if variables.command == "VERSION" {
        return Ok(Some(json!({"cniVersion": Version::V1_1, "supportedVersions": Version::SUPPORTED})));
    }
    let request =
        json::parse(request).map_err(|problem| Error::invalid(problem).with_code(code::UNDECODABLE))?;
    let version = version_for(&variables.command, &request)?;
    let name = request["name"].as_str().unwrap_or_default();
    names::check_network(name).map_err(|error| error.with_code(code::BAD_CONFIG))?;
    // DEL and GC need nothing else, and so work with a file that ADD has refused.
    let network = Network::new(name, request.clone());
    let owner = || {
        let named = |variable, checked: Result<()>| {
            checked.map_err(|error| error.about(variable).with_code(code::BAD_VARIABLE))
        };
        named("CNI_CONTAINERID", names::check_id(&variables.id))?;
        named("CNI_IFNAME", names::check_interface(&variables.ifname))?;
        Ok(Owner::new(name, &variables.id, &variables.ifname))
    };
    let settings = || Settings::read(&network.keys, &variables.args);
    // Trouble with the rules of others must not keep a runtime from its own work. CHECK and GC report it.
    let restore = || restore::now(Some(&network)).map(drop);
    let previous = || {
        let unreadable =
            |problem| Error::invalid(format!("prevResult: {problem}")).with_code(code::UNDECODABLE);
        Outcome::read(request["prevResult"].clone()).map_err(unreadable)
    };
    match &*variables.command {
        "ADD" => {
            // What `loopback` reports would pass for the workload's interface with some runtimes.
            let is_loopbacks = |result: &Outcome| {
                result.interfaces().next().is_some() && result.interfaces().all(|each| each.name == "lo")
            };
            let earlier =
                Some(previous()?).filter(|result| request["prevResult"].is_object() && !is_loopbacks(result));
            let made = keys::check(&network.keys)
                .and_then(|()| add(caller, &owner()?, &settings()?, &variables.netns, &network))
                .inspect_err(|_| drop(restore::if_need_be(&network)))?;
            return Ok(Some(
                earlier.map_or_else(|| made.clone(), |earlier| earlier.extended(&made)).in_version(version),
            ));
        }
        "DEL" => {
            let deleted = delete(&owner()?, &network.reservations);
            let _ = restore::if_need_be(&network);
            deleted?;
        }
        "CHECK" | INSPECT | REPAIR => {
            let restored = if variables.command == "CHECK" { restore() } else { Ok(()) };
            let repair = variables.command == REPAIR;
            check(&owner()?, &settings()?, &variables.netns, &network, &previous()?, repair)
                .map_err(|error| restored.err().into_iter().fold(error, Error::and))?;
        }
        "GC" => Error::all([restore(), collect(&network, &request)].into_iter().filter_map(Result::err))?,
        // A full range is no failure: the kubelet would take the node out of service, with all that runs there.
        "STATUS" => {
            let _ = restore();
            keys::check(&network.keys).and_then(|()| settings()?.dns())?;
        }
        other => {
            let message = format!("CNI_COMMAND is {other:?}; use ADD, DEL, CHECK, GC, STATUS or VERSION");
            return Err(Error::invalid(message).with_code(code::BAD_VARIABLE));
        }
    }
    Ok(None)
}

/// Gives every attachment on the node its rules back, and returns the IDs of those that lacked some. With a
/// network's name and plugin, that includes those of its attachments for which nothing is saved.
pub(crate) fn restore_all(network: Option<(&str, &Plugin)>) -> Result<BTreeSet<String>> {
    let network =
        network.map(|(name, plugin)| Network::new(name, json::parse(&plugin.text).unwrap_or_default()));
    restore::now(network.as_ref())
}

fn version_for(command: &str, request: &Value) -> Result<Version> {
    let text = request["cniVersion"].as_str().filter(|text| !text.is_empty()).unwrap_or("0.1.0");
    let oldest = match command {
        "CHECK" => Version::V0_4,
        "GC" | "STATUS" => Version::V1_1,
        _ => Version::OLDEST,
    };
    Version::supported(text).filter(|version| *version >= oldest).ok_or_else(|| {
        let known = listed(Version::SUPPORTED.into_iter().filter(|version| *version >= oldest));
        Error::invalid(format!("cniVersion is {text:?}, and {command} needs one of {known}"))
            .with_code(code::BAD_VERSION)
    })
}

fn open(netns: &Path) -> Result<Namespace> {
    if netns.as_os_str().is_empty() {
        return Err(Error::invalid("CNI_NETNS is not set").with_code(code::BAD_VARIABLE));
    }
    Namespace::open(netns).kernel()?.filter(|namespace| !namespace.is_own()).ok_or_else(|| {
        let message = format!("{} is not a network namespace other than the node's", netns.display());
        Error::new(ErrorKind::NotFound, message).with_code(code::BAD_NAMESPACE)
    })
}

fn add(
    caller: Caller,
    owner: &Owner<'_>,
    settings: &Settings,
    netns: &Path,
    network: &Network<'_>,
) -> Result<Outcome> {
    if settings.lacks_ranges {
        return Err(Error::invalid("\"ipam\" needs a \"subnet\" or \"ranges\"").with_code(code::BAD_CONFIG));
    }
    let folder = &network.reservations;
    let (mut namespace, mut node) = (open(netns)?, Links::open().kernel()?);
    if namespace.links().get(owner.ifname).kernel()?.is_some() {
        let message = format!(
            "{} has an interface {} already; delete it, or use another name",
            netns.display(),
            owner.ifname
        );
        return Err(Error::new(ErrorKind::Conflict, message));
    }
    if caller == Caller::Another && !settings.ports.is_empty() {
        check_ports_of_others(settings, folder)?;
    }
    // The runtime has skipped a DEL, and wants the attachment in another namespace.
    if node.get(&owner.veth).kernel()?.is_some() {
        delete(owner, folder)?;
    }
    let mut wire = || {
        let mut wiring = links::Wiring::connect(&mut node, &mut namespace, owner, settings)?;
        let leases = ipam::reserve(owner, settings, folder)?;
        let result = wiring.configure(&leases, netns)?;
        rules::apply(&to_save(owner, settings, &leases, netns), network)?;
        wiring.wait_until_usable()?;
        Outcome::read(result).map_err(Error::invalid)
    };
    wire().map_err(|error| delete(owner, folder).err().into_iter().fold(error, Error::and))
}

/// Our port maps come before those of other programs, and would take their traffic. A listener is no sign here,
/// since CRI-O and Podman hold a container's ports open themselves.
fn check_ports_of_others(settings: &Settings, folder: &Path) -> Result<()> {
    let mut nftables = Nftables::open().kernel()?;
    mapped::check(&mut nftables, &settings.ports, ServiceAddresses::Ignore)?;
    if !remains::may_map(&mut nftables, &settings.ports)? {
        return Ok(());
    }
    let mut folders = Reservations::usual_folders()?;
    folders.insert(folder.to_owned());
    let (traces, census) = (remains::survey(&folders)?, Census::look()?);
    for trace in traces.iter().filter(|trace| !matches!(trace.item, Item::Element(_))) {
        let (Some(theirs), Some(ip), Some(id)) = (trace.port, trace.address, &trace.id) else { continue };
        // `portmap` leaves stale rules, whose addresses may be another's by now.
        let mut reserved = traces.iter().filter_map(|trace| trace.reservation());
        if let Some(port) = settings.ports.iter().find(|port| port.overlaps(&theirs))
            && reserved.any(|each| each.ip == ip && each.id == *id)
            && census.holder(ip).is_some()
        {
            let message = format!("the host port {} leads to {id} already; use another", port.host_side());
            return Err(Error::new(ErrorKind::Conflict, message));
        }
    }
    Ok(())
}

/// The link goes first, so that no other call restores the rules. The address goes last, when nothing leads to it.
fn delete(owner: &Owner<'_>, folder: &Path) -> Result<()> {
    Links::open().and_then(|mut node| node.remove(&owner.veth)).kernel()?;
    remove_if_dead(&owner.veth)?;
    Reservations::lock_existing(folder)?
        .map_or(Ok(()), |reservations| reservations.release(owner.id, owner.ifname))
}

fn check(
    owner: &Owner<'_>,
    settings: &Settings,
    netns: &Path,
    network: &Network<'_>,
    made: &Outcome,
    repair: bool,
) -> Result<()> {
    let leases = leases(owner, settings, made)?;
    let mut saved = to_save(owner, settings, &leases, netns);
    // A later plugin may have left an address out of the result.
    if let Some(earlier) = Saved::read(&owner.veth)
        && saved.addresses.iter().all(|ip| earlier.addresses.contains(ip))
    {
        saved.addresses = earlier.addresses;
    }
    let mut problems = links::problems(&mut open(netns)?, owner, settings, &leases, made)?;
    problems.extend(ipam::problems(owner, &leases, &network.reservations));
    if repair && problems.is_empty() {
        rules::apply(&saved, network)?;
    } else if repair {
        // The caller would take its interface away, for an ADD that is bound to fail.
        keys::check(&network.keys).and_then(|()| settings.dns())?;
    }
    problems.extend(rules::problems(&saved)?);
    Error::all(problems.into_iter().map(|problem| Error::new(ErrorKind::Plugin, problem)))
}

/// Those that the result of an ADD has from us.
fn leases(owner: &Owner<'_>, settings: &Settings, made: &Outcome) -> Result<Vec<Lease>> {
    let ours = |ip: &crate::spec::outcome::Ip| {
        ip.interface
            .and_then(|index| made.interfaces().nth(index))
            .is_none_or(|interface| interface.name == owner.ifname)
            // Another plugin may have given the same interface an address.
            && settings.ranges.iter().flatten().any(|range| range.lease(ip.address.addr()).is_some())
    };
    let leases: Vec<_> =
        made.ips().filter(ours).map(|ip| Lease { address: ip.address, gateway: ip.gateway }).collect();
    if settings.lacks_ranges || leases.is_empty() && !settings.ranges.is_empty() {
        let message = "CHECK needs the ranges that ADD had, and its result as prevResult";
        return Err(Error::invalid(message).with_code(code::BAD_CONFIG));
    }
    Ok(leases)
}

fn to_save(owner: &Owner<'_>, settings: &Settings, leases: &[Lease], netns: &Path) -> Saved {
    Saved::new(owner, settings, leases.iter().map(|lease| lease.address.addr()).collect(), netns)
}

fn collect(network: &Network<'_>, request: &Value) -> Result<()> {
    let Network { name: network, reservations: folder, .. } = network;
    let unreadable = || {
        Error::invalid("GC needs cni.dev/valid-attachments, a list of containerID and ifname")
            .with_code(code::BAD_CONFIG)
    };
    let list = request
        .get("cni.dev/valid-attachments")
        .or(request.get("cni.dev/attachments"))
        .ok_or_else(unreadable)?;
    let list = if list.is_null() { json!([]) } else { json::lower_keys(list.clone()) };
    let veth =
        |entry: &Value| Some(veth_name(network, entry["containerid"].as_str()?, entry["ifname"].as_str()?));
    let valid: Option<Vec<_>> = list.as_array().and_then(|entries| entries.iter().map(veth).collect());
    let valid = valid.ok_or_else(unreadable)?;

    // While this is held, no ADD gets as far as its rules.
    let Some(reservations) = Reservations::lock_existing(folder)? else { return Ok(()) };
    let mut invalid: BTreeMap<_, Vec<_>> = BTreeMap::new();
    // The oldest reservations name no interface, so nothing shows that they are not valid.
    for each in reservations.list()?.into_iter().filter(|each| !each.ifname.is_empty()) {
        invalid.entry(veth_name(network, &each.id, &each.ifname)).or_default().push(each);
    }
    invalid.retain(|veth, _| !valid.contains(veth));
    if invalid.is_empty() {
        return Ok(());
    }
    // One that lives may be another runtime's, since several can share a network, and may be on a link of `bridge`.
    let census = Census::look()?;
    let collect = |(veth, own): (String, Vec<Reservation>)| {
        if own.iter().all(|each| census.is_unused(each.ip)) && remove_if_dead(&veth)? {
            own.iter().try_for_each(Reservation::remove)?;
        }
        Ok(())
    };
    Error::all(invalid.into_iter().map(collect).filter_map(Result::err))
}
