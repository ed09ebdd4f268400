//! What attachments leave on the node, read from the node itself: rules, chains, elements and reservations.

pub(crate) mod census;
pub(crate) mod iptables;
pub(crate) mod libcni;
pub(crate) mod mapped;
mod nftables;
pub(crate) mod reservations;
pub(crate) mod udp;

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use self::iptables::Tool;
use self::reservations::{Reservation, Reservations};
use crate::driver::Entry;
use crate::error::Kernel;
use crate::nftables::{Batch, Ip, Nftables, Table};
use crate::spec::names;
use crate::{Error, ErrorKind, Port, Result, driver};

/// One thing on the node, and what it says of its owner.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Trace {
    pub(crate) item: Item,
    pub(crate) network: Option<String>,
    pub(crate) id: Option<String>,
    /// A name that is made from the owner's, and that is whole where a comment has been cut short.
    pub(crate) tag: Option<String>,
    pub(crate) address: Option<IpAddr>,
    pub(crate) port: Option<Port>,
    pub(crate) masquerades: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Item {
    /// As `iptables-save` prints it, less the `-A`.
    IptablesRule {
        tool: Tool,
        table: &'static str,
        rule: String,
    },
    IptablesChain {
        tool: Tool,
        name: String,
    },
    NftablesRule {
        table: Table,
        chain: String,
        handle: u64,
        rule: String,
    },
    Element(Entry),
    Reservation(Reservation),
}

impl Trace {
    fn of(item: Item) -> Self {
        Self { item, network: None, id: None, tag: None, address: None, port: None, masquerades: false }
    }

    pub(crate) fn reservation(&self) -> Option<&Reservation> {
        if let Item::Reservation(reservation) = &self.item { Some(reservation) } else { None }
    }

    /// The link that its owner has, if the built-in driver attached that.
    pub(crate) fn veth(&self) -> Option<String> {
        match &self.item {
            Item::Element(entry) => Some(entry.owner()[0].to_owned()),
            Item::Reservation(each) => {
                Some(driver::veth_name(self.network.as_ref()?, &each.id, &each.ifname))
            }
            _ => None,
        }
    }

    /// Whether it is known to be this attachment's.
    pub(crate) fn belongs_to(&self, owner: &Names) -> bool {
        match (&self.tag, self.reservation()) {
            (Some(tag), _) => owner.tags.contains(tag),
            (None, Some(reservation)) if !["", &owner.ifname].contains(&&*reservation.ifname) => false,
            _ => {
                let is_elsewhere = self.network.is_none() && !owner.has_ports;
                self.id.as_ref() == Some(&owner.id)
                    && self.network.as_ref().is_none_or(|name| *name == owner.network)
                    && !is_elsewhere
            }
        }
    }
}

/// The names by which the plugins know one attachment.
pub(crate) struct Names {
    network: String,
    id: String,
    ifname: String,
    /// The rules of `portmap` for nftables name the container alone.
    has_ports: bool,
    tags: [String; 4],
}

impl Names {
    pub(crate) fn new(network: &str, id: &str, ifname: &str, has_ports: bool) -> Self {
        let hash = names::digest(&format!("{network}{id}"), 24);
        let tags = [
            format!("CNI-{hash}"),
            format!("CNI-DN-{hash:.21}"),
            format!("{}-{}", names::digest(network, 16), names::digest(&format!("{ifname}:{id}"), 16)),
            driver::veth_name(network, id, ifname),
        ];
        Self { network: network.to_owned(), id: id.to_owned(), ifname: ifname.to_owned(), has_ports, tags }
    }

    pub(crate) fn tags(&self) -> &[String] {
        &self.tags
    }

    /// The links that are named for it: the built-in driver's, and that of `bandwidth`.
    pub(crate) fn links(&self) -> [String; 2] {
        [self.tags[3].clone(), format!("bwp{}", names::digest(&format!("{}{}", self.network, self.id), 12))]
    }
}

/// Every trace in the firewall, and in these folders of `host-local`.
pub(crate) fn survey(folders: &BTreeSet<PathBuf>) -> Result<Vec<Trace>> {
    Ok([survey_rules()?, survey_reservations(&Reservations::lock_all(folders)?)?].concat())
}

/// A program is started only for a table that exists.
pub(crate) fn survey_rules() -> Result<Vec<Trace>> {
    let mut kernel = Nftables::open().kernel()?;
    let tables = kernel.tables().kernel()?;
    let mut traces = iptables::survey(&tables)?;
    traces.extend(nftables::survey(&tables)?);
    for entry in Entry::list(&mut kernel)? {
        let [tag, id, network] =
            entry.owner().map(|name| Some(name.to_owned()).filter(|name| !name.is_empty()));
        let (address, port, masquerades) = (entry.address(), entry.port(), entry.masquerades());
        traces.push(Trace { item: Item::Element(entry), network, id, tag, address, port, masquerades });
    }
    Ok(traces)
}

pub(crate) fn survey_reservations(folders: &[Reservations]) -> Result<Vec<Trace>> {
    let mut traces = Vec::new();
    for folder in folders {
        for reservation in folder.list()? {
            let (id, address) =
                (Some(reservation.id.clone()).filter(|id| !id.is_empty()), Some(reservation.ip));
            traces.push(Trace {
                network: folder.network(),
                id,
                address,
                ..Trace::of(Item::Reservation(reservation))
            });
        }
    }
    Ok(traces)
}

/// Whether the reference `portmap` may have a rule for one of `ports`. This starts no program, and can be wrong
/// only by saying yes.
pub(crate) fn may_map(kernel: &mut Nftables, ports: &[Port]) -> Result<bool> {
    let tables = kernel.tables().kernel()?;
    Ok(iptables::may_map(kernel, &tables, ports)? || nftables::may_map(kernel, &tables, ports)?)
}

/// Whether packets that arrive for the node pass the rules of `portmap`.
pub(crate) fn portmap_is_entered(ip: Ip) -> Result<bool> {
    let mut kernel = Nftables::open().kernel()?;
    Ok(nftables::is_entered(&mut kernel, ip)? || iptables::is_entered(&mut kernel, ip)?)
}

/// Carries on past errors, but keeps the reservations if a rule that leads to their addresses stays.
pub(crate) fn remove(traces: &[&Trace]) -> Result<()> {
    remove_rules(traces)?;
    Error::all(traces.iter().filter_map(|trace| trace.reservation()?.remove_if_unchanged().err()))
}

/// All but the reservations.
pub(crate) fn remove_rules(traces: &[&Trace]) -> Result<()> {
    let items = || traces.iter().map(|trace| &trace.item);
    let mut errors = iptables::remove(&items().collect::<Vec<_>>());
    let mut batch = Batch::default();
    for item in items() {
        if let Item::NftablesRule { table, chain, handle, .. } = item {
            batch.remove_rule(table, chain, *handle);
        }
    }
    errors.extend(Nftables::open().and_then(|mut kernel| kernel.commit(batch)).kernel().err());
    for veth in traces.iter().filter_map(|trace| trace.veth()).collect::<BTreeSet<_>>() {
        errors.extend(match driver::remove_if_dead(&veth) {
            Ok(false) => Some(Error::new(ErrorKind::Conflict, format!("its link {veth} exists"))),
            other => other.err(),
        });
    }
    let (ports, addresses): (Vec<_>, Vec<_>) =
        traces.iter().filter_map(|trace| trace.port.zip(trace.address)).unzip();
    errors.extend(udp::release(&ports, &addresses).err());
    Error::all(errors)
}

/// What follows each occurrence of `text` in `bytes`.
pub(crate) fn mentions<'a>(bytes: &'a [u8], text: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    let starts = bytes.windows(text.len()).enumerate().filter(move |(_, window)| *window == text);
    starts.filter_map(move |(at, _)| bytes.get(at + text.len()..))
}

/// The words of a rule, in which a quoted text is one.
struct Words(Vec<String>);

impl Words {
    fn of(rule: &str) -> Self {
        let (mut words, mut word, mut is_quoted) = (Vec::new(), String::new(), false);
        let mut letters = rule.chars().chain([' ']);
        while let Some(letter) = letters.next() {
            match letter {
                '"' => is_quoted = !is_quoted,
                '\\' if is_quoted => word.extend(letters.next()),
                ' ' | '\t' if !is_quoted => {
                    words.extend(Some(std::mem::take(&mut word)).filter(|word| !word.is_empty()))
                }
                other => word.push(other),
            }
        }
        Self(words)
    }

    fn after(&self, key: &str) -> Option<&str> {
        self.0.iter().skip_while(|word| *word != key).nth(1).map(String::as_str)
    }

    /// One address, with or without its full prefix length.
    fn address_after(&self, key: &str) -> Option<IpAddr> {
        let word = self.after(key)?;
        word.strip_suffix("/128")
            .or(word.strip_suffix("/32").filter(|ip| ip.contains('.')))
            .unwrap_or(word)
            .parse()
            .ok()
    }
}

impl fmt::Display for Item {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::IptablesRule { tool, table, rule } => write!(formatter, "{tool} -t {table} -A {rule}"),
            Self::IptablesChain { tool, name } => write!(formatter, "{tool} -t nat -N {name}"),
            Self::NftablesRule { table, chain, rule, .. } => {
                write!(formatter, "nft rule {} {} {chain} {rule}", table.family(), table.name)
            }
            Self::Element(entry) => {
                let key =
                    entry.port().map(|port| port.host_side()).or(entry.address().map(|ip| ip.to_string()));
                write!(formatter, "nft element inet podwire {} {}", entry.map.name(), key.unwrap_or_default())
            }
            Self::Reservation(reservation) => write!(formatter, "reservation {}", reservation.path.display()),
        }
    }
}
