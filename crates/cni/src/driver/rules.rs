//! Puts an attachment's rules in place, examines them and removes them.

use std::collections::BTreeSet;

use podwire_kernel::Links;

use super::adopt::Network;
use super::entry::Entry;
use super::firewall::{Bridge, Gaps};
use super::ruleset::{self, table};
use super::saved::Saved;
use super::settings::Snat;
use super::writer::Writer;
use super::{links, restore};
use crate::error::Kernel;
use crate::nftables::{Batch, Nftables};
use crate::remains::udp;
use crate::{Error, ErrorKind, Result};

/// A listing can skip elements while the kernel resizes a map, so removal looks again.
const MAX_PASSES: usize = 4;

/// What is to change in the maps.
#[derive(Default)]
pub(super) struct Change {
    pub(super) stale: Vec<Entry>,
    pub(super) missing: Vec<Entry>,
}

impl Change {
    /// The checksum of the maps after it.
    pub(super) fn applied_to(&self, checksum: u64) -> u64 {
        checksum.wrapping_add(Entry::checksum(&self.missing)).wrapping_sub(Entry::checksum(&self.stale))
    }
}

/// First restores the rules of all others, if anything may have touched them, so that their ports stay theirs.
pub(super) fn apply(own: &Saved, network: &Network<'_>) -> Result<()> {
    let mut writer = Writer::lock()?;
    let is_usual = restore::is_needless(&mut writer, network, Some(own))?;
    if !is_usual {
        // Trouble with another's rules is no reason to refuse this one.
        let _ = restore::all(&mut writer, Some(network), Some(own));
    }

    let change = change_for(&mut writer.nftables, own)?;
    writer.retract()?;
    own.write()?;
    let gaps = if is_usual { Gaps::default() } else { gaps_with_neighbours(&mut writer.nftables, own)? };
    gaps.close_outside(&mut writer)?;
    install(&mut writer, &[own], &[gaps], &change)?;
    // Whoever had those elements may want them back.
    writer.summary.take_if(|_| !change.stale.is_empty());
    writer.finish()?;

    // Only now, when the guard against its misuse is in place.
    let mut ports = Entry::all_of(own).into_iter().filter_map(|entry| entry.port()?.ip);
    if own.snat != Snat::Never && ports.any(|ip| ip.is_ipv4() && (ip.is_unspecified() || ip.is_loopback())) {
        links::sysctl(&format!("ipv4/conf/{}/route_localnet", own.bridge), "1")?;
    }
    redirect(&change.missing)
}

/// In one transaction, with the table and the chains that `attachments` need.
pub(super) fn install(
    writer: &mut Writer,
    attachments: &[&Saved],
    gaps: &[Gaps],
    change: &Change,
) -> Result<()> {
    let (table, mut batch) = (table(), Batch::default());
    // Removing an element twice would fail the whole batch.
    let places: BTreeSet<_> = change.stale.iter().map(Entry::place).collect();
    places.into_iter().for_each(|(map, key)| batch.remove_element(&table, &map.name(), key));
    let faulty = ruleset::faulty_chains(&mut writer.nftables, attachments)?;
    ruleset::mend(&mut writer.nftables, &mut batch, &faulty)?;
    gaps.iter().for_each(|gaps| gaps.close_inside(&mut batch));
    change.missing.iter().for_each(|entry| batch.add_element(&table, &entry.map.name(), &entry.element));
    writer.summary.iter_mut().for_each(|summary| summary.checksum = change.applied_to(summary.checksum));
    writer.commit(batch)
}

pub(super) fn problems(own: &Saved) -> Result<Vec<String>> {
    let mut nftables = Nftables::open().kernel()?;
    // One that release 0.1 attached has lost nothing by lacking the rules that the next call will add.
    let is_saved = Saved::read(&own.veth).is_some();
    let has_chains = if is_saved {
        ruleset::faulty_chains(&mut nftables, &[own])?.is_empty()
    } else {
        ruleset::carries_traffic(&mut nftables, own)?
    };
    if !has_chains {
        return Ok(vec!["rules of the nftables table `inet podwire` are gone".to_owned()]);
    }
    let mut problems = Bridge::of(own, []).gaps(&mut nftables)?.problems;
    if !problems.is_empty() {
        problems = gaps_with_neighbours(&mut nftables, own)?.problems;
    }
    for entry in
        Entry::all_of(own).into_iter().filter(|it| is_saved || it.masquerades() || it.port().is_some())
    {
        if entry.present(&mut nftables)?.as_ref() != Some(&entry) {
            let what =
                entry.port().map_or_else(|| "its element".into(), |port| format!("the port map {port}"));
            problems.push(format!("{what} is gone from {}", entry.map.name()));
        }
    }
    Ok(problems)
}

/// Removes the rules of the attachment with this veth, unless that is alive. Returns whether it was dead.
pub(crate) fn remove_if_dead(veth: &str) -> Result<bool> {
    let mut writer = Writer::lock()?;
    if is_alive(veth)? {
        return Ok(false);
    }
    writer.retract()?;
    Saved::remove(veth)?;
    let mut removed = Vec::new();
    for _ in 0..MAX_PASSES {
        let mut stale = Entry::list(&mut writer.nftables)?;
        stale.retain(|entry| entry.owner()[0] == veth);
        if stale.is_empty() {
            break;
        }
        let change = Change { stale, ..Change::default() };
        install(&mut writer, &[], &[], &change)?;
        removed.extend(change.stale);
    }
    writer.finish()?;
    release(&removed).map(|()| true)
}

/// A veth outlasts its namespace by some milliseconds.
pub(crate) fn is_alive(veth: &str) -> Result<bool> {
    let link = if veth.is_empty() { None } else { Links::open().kernel()?.get(veth).kernel()? };
    let is_dying = |peer| {
        Links::addresses_of_peer(peer).is_err_and(|error| error.kind() == std::io::ErrorKind::InvalidInput)
    };
    Ok(link.is_some_and(|link| !link.peer_namespace.is_some_and(is_dying)))
}

/// Sends the UDP flows for new port maps through the rules again.
pub(super) fn redirect(added: &[Entry]) -> Result<()> {
    let (ports, targets): (Vec<_>, Vec<_>) =
        added.iter().filter_map(|it| it.port().zip(it.address())).unzip();
    udp::redirect(&ports, &targets)
}

/// The same for port maps that have gone.
pub(super) fn release(removed: &[Entry]) -> Result<()> {
    let (ports, targets): (Vec<_>, Vec<_>) =
        removed.iter().filter_map(|it| it.port().zip(it.address())).unzip();
    udp::release(&ports, &targets)
}

fn change_for(nftables: &mut Nftables, own: &Saved) -> Result<Change> {
    let (wanted, mut change) = (Entry::all_of(own), Change::default());
    let ports: Vec<_> = wanted.iter().filter_map(Entry::port).collect();
    // Its earlier self, and the dead that hold its ports.
    let mut ousted = BTreeSet::from_iter(Saved::read(&own.veth).map(|earlier| earlier.veth));
    for (port, rival) in Entry::rivals(nftables, &ports)? {
        let [veth, id, _] = rival.owner();
        if veth != own.veth && is_alive(veth)? {
            let message = format!("the host port {} leads to {id} already; use another", port.host_side());
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        ousted.insert(veth.to_owned());
    }
    if !ousted.is_empty() {
        change.stale = Entry::list(nftables)?;
        change.stale.retain(|entry| ousted.contains(entry.owner()[0]) && !wanted.contains(entry));
    }
    for entry in wanted {
        // The address is ours now, whoever left an element for it.
        let present = entry.present(nftables)?;
        if present.as_ref() != Some(&entry) {
            change.stale.extend(present);
            change.missing.push(entry);
        }
    }
    Ok(change)
}

/// A bridge has the strictest settings of those on it.
fn gaps_with_neighbours(nftables: &mut Nftables, own: &Saved) -> Result<Gaps> {
    let node = Links::open().kernel()?;
    let living = Saved::veths()?.into_iter().filter(|veth| node.has(veth));
    let neighbours: Vec<_> = living.filter_map(|veth| Saved::read(&veth)).collect();
    Bridge::of(own, &neighbours).gaps(nftables)
}
