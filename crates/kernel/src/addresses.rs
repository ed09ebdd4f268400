//! The node's own addresses.

use std::collections::HashSet;
use std::net::IpAddr;

use crate::netlink::Netlink;
use crate::{Context, Error, Links};

const GROUP_IPV4_IFADDR: u32 = 0x10;
const GROUP_IPV6_IFADDR: u32 = 0x100;

/// The socket's buffer holds fewer than this.
const MAX_NOTIFICATIONS: usize = 4096;

/// Where kube-proxy and kube-router put every Service's address, on every node, for IPVS to see its packets.
const SERVICE_LINKS: [&str; 2] = ["kube-ipvs0", "kube-dummy-if"];

/// Follows the addresses of the interfaces in the caller's network namespace, except those of Services.
pub struct Addresses {
    notifications: Netlink,
    is_stale: bool,
}

impl Addresses {
    pub fn watch() -> Result<Self, Error> {
        let notifications = Netlink::open(None, GROUP_IPV4_IFADDR | GROUP_IPV6_IFADDR);
        Ok(Self {
            notifications: notifications.while_trying_to("watch the node's addresses")?,
            is_stale: true,
        })
    }

    /// All of them, on the first call and whenever they have changed since the last.
    pub fn changed(&mut self) -> Result<Option<HashSet<IpAddr>>, Error> {
        for _ in 0..MAX_NOTIFICATIONS {
            // An overflow says no less than a notification does.
            if matches!(self.notifications.notifications(), Ok(None)) {
                break;
            }
            self.is_stale = true;
        }
        let addresses = self.is_stale.then(list).transpose()?;
        self.is_stale = false;
        Ok(addresses)
    }
}

fn list() -> Result<HashSet<IpAddr>, Error> {
    let mut links = Links::open()?;
    let mut addresses = links.addresses()?;
    for name in SERVICE_LINKS {
        if let Some(link) = links.get(name)? {
            addresses.retain(|address| address.link != link.index);
        }
    }
    Ok(addresses.iter().map(|address| address.net.addr()).collect())
}
