//! The node's own addresses.

use std::collections::HashSet;
use std::net::IpAddr;

use crate::netlink::{Netlink, attribute, ip_address};
use crate::{Context, Error};

const RTM_GETADDR: u16 = 22;
const GROUP_IPV4_IFADDR: u32 = 0x10;
const GROUP_IPV6_IFADDR: u32 = 0x100;
const IFADDRMSG: usize = 8;
const IFA_ADDRESS: u16 = 1;
const IFA_LOCAL: u16 = 2;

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
    let mut addresses = HashSet::new();
    let keep = |message: &[u8]| {
        let attributes = message.get(IFADDRMSG..).unwrap_or_default();
        // On a point-to-point link IFA_ADDRESS is the far end's.
        let ours = attribute(attributes, IFA_LOCAL).or_else(|| attribute(attributes, IFA_ADDRESS));
        addresses.extend(ours.and_then(ip_address));
    };
    Netlink::open(None, 0)
        .and_then(|mut route| route.dump(RTM_GETADDR, &[0; IFADDRMSG], keep))
        .while_trying_to("list the node's addresses")?;
    Ok(addresses)
}
