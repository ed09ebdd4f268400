//! The node's own addresses.

use std::collections::HashSet;
use std::net::IpAddr;

use crate::netlink::Netlink;
use crate::{Context, Error, Links};

const GROUP_IPV4_IFADDR: u32 = 0x10;
const GROUP_IPV6_IFADDR: u32 = 0x100;

/// The socket's buffer holds fewer than this.
const MAX_NOTIFICATIONS: usize = 4096;

/// Follows the addresses of all interfaces in the caller's network namespace.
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
    Ok(Links::open()?.addresses()?.iter().map(|address| address.net.addr()).collect())
}
