//! The flowtables of nftables. The constants are those of `linux/netfilter/nf_tables.h`.

use std::io;

use rustix::net::netlink::NETFILTER;

use crate::netlink::{AF_INET, AF_INET6, Netlink, attribute, field, text};
use crate::{Context, Error};

const GETFLOWTABLE: u16 = 10 << 8 | 23;
const NFGENMSG: usize = 4;
const NFPROTO_INET: u8 = 1;
const TABLE: u16 = 1;
const NAME: u16 = 2;
const FLAGS: u16 = 7;
const COUNTER: u32 = 2;

/// Those that do not add their packets to conntrack's counts, each as `nft` names it: `FAMILY TABLE NAME`.
pub fn uncounted_flowtables() -> Result<Vec<String>, Error> {
    let mut netlink = Netlink::open(Some(NETFILTER), 0).while_trying_to("reach nftables over netlink")?;
    match netlink.dump(GETFLOWTABLE, &[0; NFGENMSG], name_if_uncounted) {
        // The kernel has no nftables.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(Vec::new()),
        listed => listed.while_trying_to("list the flowtables"),
    }
}

fn name_if_uncounted(reply: &[u8]) -> Option<String> {
    let families = [(NFPROTO_INET, "inet"), (AF_INET, "ip"), (AF_INET6, "ip6")];
    let (_, family) = families.into_iter().find(|(number, _)| reply.first() == Some(number))?;
    let flowtable = reply.get(NFGENMSG..)?;
    let flags = attribute(flowtable, FLAGS).and_then(|flags| field(flags, 0)).map_or(0, u32::from_be_bytes);
    let [table, name] = [TABLE, NAME].map(|kind| attribute(flowtable, kind).map(text));
    Some(format!("{family} {} {}", table?, name?)).filter(|_| flags & COUNTER == 0)
}
