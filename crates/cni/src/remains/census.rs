//! Which addresses are in use in the node's namespaces, and how sure we can be that one is not.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use podwire_kernel::{Links, Namespace, NamespaceId};

use crate::error::Kernel;
use crate::{Result, files, process};

/// For a namespace that is being torn down, or a plugin that is between making a veth and giving it an address.
const SETTLING: Duration = Duration::from_secs(2);

pub(crate) struct Census {
    /// With the place of each. The kernel shows what lies behind a link, whether or not a path leads there.
    behind_links: HashMap<IpAddr, String>,
    /// Those that several namespaces have.
    contested: HashSet<IpAddr>,
    bridges: Vec<Bridge>,
    /// Those of namespaces that have a process or a mount. Only for addresses that are on no bridge.
    elsewhere: OnceCell<(HashMap<IpAddr, String>, usize)>,
}

struct Bridge {
    name: String,
    subnets: Vec<IpNet>,
    ports: usize,
    /// A port behind which no address can be seen: a virtual machine's, say.
    blind_port: Option<String>,
}

impl Census {
    pub(crate) fn take() -> Result<Self> {
        let settled = || {
            Self::look()
                .map(|census| {
                    census.bridges.iter().all(|bridge| bridge.blind_port.is_none()).then_some(census)
                })
                .transpose()
        };
        files::wait_for(SETTLING, settled).unwrap_or_else(Self::look)
    }

    /// Where the address is in use.
    pub(crate) fn holder(&self, ip: IpAddr) -> Option<&str> {
        let elsewhere = || self.bridge_of(ip).is_none().then(|| self.elsewhere().0.get(&ip)).flatten();
        self.behind_links.get(&ip).or_else(elsewhere).map(String::as_str)
    }

    /// For an address with no holder: the proof that it is unused, or else why there is none.
    pub(crate) fn proof(&self, ip: IpAddr) -> Result<String, String> {
        match self.bridge_of(ip) {
            Some(Bridge { name, blind_port: Some(port), .. }) => {
                Err(format!("{ip} may be behind {port}, a port of {name} that shows no address"))
            }
            Some(Bridge { name, ports, .. }) => {
                Ok(format!("no namespace on the bridge {name} has {ip} ({ports} looked at)"))
            }
            None if podwire_kernel::shares_the_nodes_pids() => {
                Ok(format!("no network namespace has {ip} ({} looked at)", self.elsewhere().1))
            }
            None => {
                Err(format!("{ip} is on no bridge, and this pid namespace hides the node's other namespaces"))
            }
        }
    }

    pub(crate) fn is_contested(&self, ip: IpAddr) -> bool {
        self.contested.contains(&ip)
    }

    pub(crate) fn is_on_a_bridge(&self, ip: IpAddr) -> bool {
        self.bridge_of(ip).is_some()
    }

    fn bridge_of(&self, ip: IpAddr) -> Option<&Bridge> {
        self.bridges.iter().find(|bridge| bridge.subnets.iter().any(|subnet| subnet.contains(&ip)))
    }

    fn look() -> Result<Self> {
        let mut node = Links::open().kernel()?;
        let (links, own) = (node.list().kernel()?, node.addresses().kernel()?);
        let mut behind_links: HashMap<_, _> =
            own.iter().map(|each| (each.net.addr(), "the node".to_owned())).collect();
        let (mut bridges, mut peers, mut contested) = (HashMap::new(), HashMap::new(), HashSet::new());
        for link in links.iter().filter(|link| link.kind == "bridge") {
            let subnets = own
                .iter()
                .filter(|each| each.link == link.index && is_global(each.net.addr()))
                .map(|each| each.net)
                .collect();
            bridges
                .insert(link.index, Bridge { name: link.name.clone(), subnets, ports: 0, blind_port: None });
        }
        for (link, peer) in links.iter().filter_map(|link| Some((link, link.peer_namespace?))) {
            let addresses = Links::addresses_of_peer(peer).unwrap_or_default();
            let addresses: Vec<_> =
                addresses.iter().map(|each| each.net.addr()).filter(|ip| is_global(*ip)).collect();
            behind_links
                .extend(addresses.iter().map(|ip| (*ip, format!("the namespace behind {}", link.name))));
            contested.extend(addresses.iter().filter(|ip| *peers.entry(**ip).or_insert(peer) != peer));
            if let Some(bridge) = link.master.and_then(|master| bridges.get_mut(&master)) {
                bridge.ports += 1;
                let is_seen =
                    addresses.iter().any(|ip| bridge.subnets.iter().any(|subnet| subnet.contains(ip)));
                if !is_seen && !bridge.subnets.is_empty() {
                    bridge.blind_port = Some(link.name.clone());
                }
            }
        }
        for tap in links.iter().filter(|link| link.kind == "tun") {
            if let Some(bridge) = tap.master.and_then(|master| bridges.get_mut(&master)) {
                bridge.blind_port = Some(tap.name.clone());
            }
        }
        // The other ends of a bridge that has an uplink may be macvlans or another node's.
        let has_uplink =
            |index: &u32| links.iter().any(|link| link.master == Some(*index) && link.kind != "veth");
        let bridges =
            bridges.into_iter().filter(|(index, bridge)| !has_uplink(index) || bridge.blind_port.is_some());
        Ok(Self {
            behind_links,
            contested,
            bridges: bridges.map(|(_, bridge)| bridge).collect(),
            elsewhere: OnceCell::new(),
        })
    }

    fn elsewhere(&self) -> &(HashMap<IpAddr, String>, usize) {
        self.elsewhere.get_or_init(|| {
            let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
            let mounted = mounts
                .lines()
                .filter(|line| line.contains(" - nsfs "))
                .filter_map(|line| line.split(' ').nth(4));
            let (mut held, mut seen) = (HashMap::new(), HashSet::new());
            for path in mounted.map(PathBuf::from).chain(process::all().map(namespace_of)) {
                if path.metadata().is_ok_and(|file| seen.insert(file.ino()))
                    && let Ok(Some(mut namespace)) = Namespace::open(&path)
                {
                    let addresses = namespace.links().addresses().unwrap_or_default();
                    held.extend(addresses.iter().map(|each| (each.net.addr(), path.display().to_string())));
                }
            }
            (held, seen.len())
        })
    }
}

/// A process that is in this namespace.
pub(crate) fn inhabitant(id: NamespaceId) -> Option<u32> {
    process::all().find(|pid| {
        let path = namespace_of(*pid);
        path.metadata().is_ok_and(|file| file.ino() == id.inode)
            && Namespace::open(&path).is_ok_and(|found| found.is_some_and(|namespace| namespace.id() == id))
    })
}

fn namespace_of(pid: u32) -> PathBuf {
    format!("/proc/{pid}/ns/net").into()
}

fn is_global(ip: IpAddr) -> bool {
    !ip.is_loopback() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
