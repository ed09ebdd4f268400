//! Groups what is on the node by container, and weighs the evidence that each is gone.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use podwire_kernel::Namespace;

use super::NETNS_DIR;
use crate::driver::Saved;
use crate::remains::census::Census;
use crate::remains::libcni::{self, Cached};
use crate::remains::reservations::Reservation;
use crate::remains::{self, Item, Trace};
use crate::spec::names;
use crate::{Result, Verdict, driver};

/// Some plugins reserve an address before they make the link that will have it.
const YOUNG: Duration = Duration::from_secs(2);
/// A comment cuts an ID short. Shorter ones are taken as whole.
const SHORTEST_PREFIX: usize = 12;

/// The traces of one container, or of one address that names none.
pub(super) struct Suspect {
    pub(super) id: Option<String>,
    pub(super) traces: Vec<Trace>,
    /// `None` for one that is alive.
    pub(super) verdict: Option<Verdict>,
    pub(super) evidence: Vec<String>,
    pub(super) is_removed: bool,
    key: Key,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Id(String),
    Tag(String),
    Address(IpAddr),
}

impl Suspect {
    pub(super) fn doubt(&mut self, reason: &str) {
        (self.verdict, self.evidence) = (Some(Verdict::Unsure), vec![format!("{reason}; try again")]);
    }

    pub(super) fn is_dead(&self) -> bool {
        self.verdict == Some(Verdict::Dead)
    }
}

/// Judges again those that have a verdict. One stays dead only if it is dead now, with its traces just as they were.
/// A container that has come back can have the very same rules, but never a reservation of the same age.
pub(super) fn confirm(suspects: &mut [&mut Suspect], traces: &[Trace]) -> Result<()> {
    let (groups, census, cached) = (group(traces), Census::look()?, libcni::cached()?);
    for suspect in suspects.iter_mut().filter(|suspect| suspect.verdict.is_some()) {
        let Some(now) = groups.get(&suspect.key) else {
            // Its runtime has deleted it meanwhile.
            (suspect.verdict, suspect.traces) = (None, Vec::new());
            continue;
        };
        (suspect.verdict, suspect.evidence) = judge(suspect.id.as_deref(), now, traces, &census, &cached)?;
        let is_the_same =
            now.len() == suspect.traces.len() && now.iter().all(|it| suspect.traces.contains(it));
        if suspect.is_dead() && !is_the_same {
            suspect.doubt("what it left has changed since it was examined");
        }
    }
    Ok(())
}

/// Judges the containers that have a trace of interest. Traces are read before namespaces, so that a container
/// that starts meanwhile is either not suspected or found alive.
pub(super) fn find(
    folders: &BTreeSet<PathBuf>,
    is_of_interest: impl Fn(&Trace) -> bool,
) -> Result<Vec<Suspect>> {
    let traces = remains::survey(folders)?;
    let mut groups = group(&traces);
    groups.retain(|_, traces| traces.iter().any(&is_of_interest));
    if groups.is_empty() {
        return Ok(Vec::new());
    }
    let mut census = Census::take()?;
    let reservations = groups.values().flatten().filter_map(Trace::reservation);
    let unplaced =
        reservations.filter(|each| !census.is_on_a_bridge(each.ip) && census.holder(each.ip).is_none());
    if let Some(wait) = unplaced.filter_map(|each| YOUNG.checked_sub(each.written.elapsed().ok()?)).max() {
        std::thread::sleep(wait);
        census = Census::take()?;
    }
    let cached = libcni::cached()?;
    let judged = groups.into_iter().map(|(key, own)| {
        let id = if let Key::Id(id) = &key { Some(id.clone()) } else { None };
        let (verdict, evidence) = judge(id.as_deref(), &own, &traces, &census, &cached)?;
        Ok(Suspect { id, traces: own, verdict, evidence, is_removed: false, key })
    });
    judged.collect()
}

fn group(traces: &[Trace]) -> BTreeMap<Key, Vec<Trace>> {
    let ids: BTreeSet<_> = traces.iter().filter_map(|trace| trace.id.as_ref()).collect();
    let whole = |trace: &Trace| {
        let id = trace.id.as_ref()?;
        // The rest of a cut ID is known from another trace of the same address.
        let is_longer = |other: &&Trace| {
            other.address == trace.address
                && other.id.as_ref().is_some_and(|other| other.len() > id.len() && other.starts_with(id))
        };
        let may_be_cut = trace.tag.is_some()
            && id.len() >= SHORTEST_PREFIX
            && ids.range::<&String, _>(id..).nth(1).is_some_and(|next| next.starts_with(id));
        let is_in_a_comment = matches!(trace.item, Item::NftablesRule { .. } | Item::Element(_));
        (may_be_cut && is_in_a_comment)
            .then(|| traces.iter().find(is_longer)?.id.clone())
            .flatten()
            .or(Some(id.clone()))
    };
    // The rules of `firewall` name only an address. They go with its reservation, or else with another rule for it.
    let mut owners = BTreeMap::new();
    for wants_reservations in [false, true] {
        let named = traces.iter().filter(|trace| trace.reservation().is_some() == wants_reservations);
        owners.extend(named.filter_map(|trace| trace.address.zip(whole(trace))));
    }
    // A chain whose entry is gone can still be told by its name.
    let mut tags = BTreeMap::new();
    for trace in traces {
        if let (Some(network), Some(reservation)) =
            (&trace.network, trace.reservation().filter(|each| !each.id.is_empty()))
        {
            let names = remains::Names::new(network, &reservation.id, &reservation.ifname, true);
            tags.extend(names.tags().iter().map(|tag| (tag.clone(), reservation.id.clone())));
        }
    }
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for trace in traces {
        let by_tag = trace.tag.as_ref().and_then(|tag| tags.get(tag)).cloned();
        let key = match (by_tag.or_else(|| whole(trace)), &trace.tag, trace.address) {
            (Some(id), ..) => Key::Id(id),
            (None, Some(tag), _) => Key::Tag(tag.clone()),
            (None, None, Some(ip)) => owners
                .get(&ip)
                .filter(|_| trace.reservation().is_none())
                .map_or(Key::Address(ip), |id| Key::Id(id.clone())),
            (None, None, None) => continue,
        };
        groups.entry(key).or_default().push(trace.clone());
    }
    groups
}

fn judge(
    id: Option<&str>,
    own: &[Trace],
    all: &[Trace],
    census: &Census,
    cached: &[Cached],
) -> Result<(Option<Verdict>, Vec<String>)> {
    let (mut proofs, mut doubts) = (Vec::new(), Vec::new());
    for each in cached.iter().filter(|each| Some(&*each.container_id) == id) {
        let (Some(path), if_name) = (each.namespace(), &each.if_name) else { continue };
        match Namespace::open(path).ok().flatten().map(|mut namespace| namespace.links().get(if_name)) {
            // A process's path can pass to another process.
            Some(Ok(Some(_))) if !path.starts_with("/proc") => {
                return Ok((None, vec![format!("{} still has {if_name}", path.display())]));
            }
            None => proofs.push(format!("its namespace {} is gone", path.display())),
            Some(_) => {}
        }
    }
    let any_veths: BTreeSet<_> = own.iter().filter_map(Trace::veth).collect();
    for veth in &any_veths {
        if driver::is_alive(veth)? {
            return Ok((None, vec![format!("its link {veth} exists")]));
        }
    }
    let veths = own.iter().filter(|trace| matches!(trace.item, Item::Element(_))).filter_map(Trace::veth);
    let veths: BTreeSet<_> = veths.collect();
    proofs.extend(veths.iter().map(|veth| format!("its link {veth} is gone")));
    // Its runtime has yet to delete it, and may give it its interface back.
    if own.iter().any(|trace| trace.reservation().is_some()) {
        let saved = any_veths.iter().filter_map(|veth| Some(Saved::read(veth)?.namespace()?.to_owned()));
        let exists =
            |path: &PathBuf| Namespace::open(path).map_or(true, |it| it.is_some_and(|it| !it.is_own()));
        let path = id.into_iter().flat_map(|id| namespaces_of(id, cached)).chain(saved).find(exists);
        doubts.extend(path.map(|path| format!("its namespace {} still exists", path.display())));
    }
    let addresses: BTreeSet<_> = own.iter().filter_map(|trace| trace.address).collect();
    for ip in &addresses {
        // Another network may have the same subnet, and reservations may have been deleted under a live container.
        let is_its_network =
            |other: &Trace| other.network.is_some() && own.iter().any(|trace| trace.network == other.network);
        let reservation = all.iter().find(|other| {
            other.address == Some(*ip) && other.reservation().is_some() && is_its_network(other)
        });
        let is_another = |other: &&str| {
            id.is_some_and(|id| *other != id && (!other.starts_with(id) || id.len() < SHORTEST_PREFIX))
        };
        let successor = reservation.and_then(|other| Some((other.id.as_deref().filter(is_another)?, other)));
        let reserved = |successor| format!("{ip} is now reserved for {successor}");
        match (successor, census.holder(*ip)) {
            (Some((successor, _)), _) if !veths.is_empty() => proofs.push(reserved(successor)),
            (Some((successor, reservation)), Some(place)) if !census.is_contested(*ip) => {
                if is_in_use(reservation, cached)? {
                    proofs.push(reserved(successor));
                } else {
                    doubts.push(format!("{}, but {place}, which has it, may be either", reserved(successor)));
                }
            }
            (_, Some(place)) => return Ok((None, vec![format!("{place} has {ip}")])),
            (_, None) => match census.proof(*ip) {
                Ok(proof) => proofs.push(proof),
                Err(doubt) => doubts.push(doubt),
            },
        }
    }
    if addresses.is_empty() {
        doubts.push("it names no address to look for".to_owned());
    }
    let verdict = if doubts.is_empty() { Verdict::Dead } else { Verdict::Unsure };
    Ok((Some(verdict), [doubts, proofs].concat()))
}

/// Whether the container that a reservation names is seen to have its address.
fn is_in_use(trace: &Trace, cached: &[Cached]) -> Result<bool> {
    let Some((Reservation { id, ifname, ip, .. }, network)) = trace.reservation().zip(trace.network.as_ref())
    else {
        return Ok(false);
    };
    let has_it = |path: PathBuf| {
        let held =
            Namespace::open(&path).ok().flatten().and_then(|mut inside| inside.links().addresses().ok());
        held.is_some_and(|held| held.iter().any(|each| each.net.addr() == *ip))
    };
    // A process's path can pass to another process.
    let mut paths = namespaces_of(id, cached).filter(|path| !path.starts_with("/proc"));
    Ok(paths.any(has_it) || driver::is_alive(&driver::veth_name(network, id, ifname))?)
}

/// The paths that may lead to a container's namespace.
fn namespaces_of(id: &str, cached: &[Cached]) -> impl Iterator<Item = PathBuf> {
    // Nomad and podwire name a namespace for its container.
    let by_name = names::check_id(id).ok().map(|()| Path::new(NETNS_DIR).join(id));
    let noted = cached.iter().filter(move |each| each.container_id == id).filter_map(Cached::namespace);
    noted.map(Path::to_owned).chain(by_name)
}
