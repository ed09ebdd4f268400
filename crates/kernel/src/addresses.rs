//! The node's own addresses.

use std::collections::HashSet;
use std::net::IpAddr;

use crate::netlink::{Netlink, attribute, ip_address};
use crate::{Context, Error};

const RTM_GETADDR: u16 = 22;
const IFADDRMSG: usize = 8;
const IFA_ADDRESS: u16 = 1;
const IFA_LOCAL: u16 = 2;

/// Every address of every interface in the caller's network namespace.
pub fn local_addresses() -> Result<HashSet<IpAddr>, Error> {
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
