//! Reads the tables of legacy iptables, which netlink does not show. The layouts are those of `ip_tables.h`.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;

use ipnet::IpNet;
use podwire_kernel::netlink::{field, ip_address, text};
use podwire_kernel::{Context, Error, get_option};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, ipproto};

use crate::nftables::selector::prefix_of;
use crate::nftables::{Ip, Selector};

const SO_GET_INFO: i32 = 64;
const SO_GET_ENTRIES: i32 = 65;
const NAME: usize = 32;
/// `ipt_getinfo`: its size, and where it has the offset of FORWARD's policy and the table's size.
const INFO: usize = 84;
const FORWARD_UNDERFLOW: usize = 64;
const TABLE_SIZE: usize = 80;
/// Where the rules begin in `ipt_get_entries`, and the data in a match or a target.
const ENTRIES: usize = (NAME + 4).next_multiple_of(align_of::<u64>());
const DATA: usize = 32;
const DROP: i32 = -1;
const NEGATED_DESTINATION: u8 = 0x10;

/// Offsets in `ipt_entry` and `ip6t_entry`. Each begins with the source and the destination, and then their masks.
struct Layout {
    address_length: usize,
    protocol: usize,
    negations: usize,
    /// Has the offset of the target, and then that of the next rule.
    target: usize,
    matches: usize,
}

pub(crate) struct Table {
    /// Its rules as the kernel keeps them, in which comments and the names of matches are plain text.
    pub rules: Vec<u8>,
    pub drops_forwarded: bool,
    ip: Ip,
}

/// A rule, with its offset in the table.
struct Entry<'a> {
    offset: usize,
    conditions: &'a [u8],
    target: &'a [u8],
}

impl Table {
    /// The rules of a chain that a program has added, if there is such a chain.
    pub(crate) fn chain(&self, name: &str) -> Option<Vec<Selector>> {
        let (layout, mut rules) = (Layout::of(self.ip), self.entries());
        rules.find(|rule| rule.heads().is_some_and(|chain| chain == name))?;
        let own = rules.take_while(|rule| rule.heads().is_none());
        Some(own.filter_map(|rule| layout.selector(rule.conditions)).collect())
    }

    /// Whether jumps lead from a built-in chain to this one.
    pub(crate) fn is_entered(&self, name: &str) -> bool {
        // A chain is known by the offset of its first rule. The built-in ones come first, and count as one.
        let (mut jumps, mut chain, mut wanted) = (BTreeMap::<_, Vec<_>>::new(), 0, None);
        for rule in self.entries() {
            if let Some(head) = rule.heads() {
                chain = rule.offset + rule.conditions.len() + rule.target.len();
                wanted = wanted.or((head == name).then_some(chain));
            }
            jumps.entry(chain).or_default().extend(rule.jump());
        }
        let mut ahead = vec![0];
        while let Some(chain) = ahead.pop() {
            if Some(chain) == wanted {
                return true;
            }
            ahead.extend(jumps.remove(&chain).unwrap_or_default());
        }
        false
    }

    fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let (layout, mut next) = (Layout::of(self.ip), 0);
        std::iter::from_fn(move || {
            let (offset, rest) = (next, self.rules.get(ENTRIES + next..)?);
            let rule = rest.get(..short(rest, layout.target + 2).filter(|size| *size > 0)?)?;
            next += rule.len();
            let (conditions, target) = rule.split_at_checked(short(rule, layout.target)?)?;
            Some(Entry { offset, conditions, target })
        })
    }
}

impl Entry<'_> {
    /// A chain begins with a rule whose target is `ERROR`, with the chain's name.
    fn heads(&self) -> Option<String> {
        self.target.get(2..).filter(|name| name.starts_with(b"ERROR\0"))?;
        self.target.get(DATA..).map(text)
    }

    /// The standard target has no name. It holds an offset, or a verdict that is negative.
    fn jump(&self) -> Option<usize> {
        self.target.get(2).filter(|first| **first == 0)?;
        i32::from_ne_bytes(field(self.target, DATA)?).try_into().ok()
    }
}

impl Layout {
    fn of(ip: Ip) -> Self {
        match ip {
            Ip::V4 => Self { address_length: 4, protocol: 80, negations: 83, target: 88, matches: 112 },
            Ip::V6 => Self { address_length: 16, protocol: 128, negations: 132, target: 140, matches: 168 },
        }
    }

    fn selector(&self, conditions: &[u8]) -> Option<Selector> {
        let address = |nth| conditions.chunks(self.address_length).nth(nth);
        let destination = IpNet::new(ip_address(address(1)?)?, prefix_of(address(3)?)).ok()?;
        let is_negated = conditions.get(self.negations)? & NEGATED_DESTINATION != 0;
        let mut selector = Selector {
            protocol: u8::try_from(short(conditions, self.protocol)?).ok().filter(|number| *number != 0),
            destination: Some(destination).filter(|net| net.prefix_len() > 0 && !is_negated),
            ports: Vec::new(),
        };
        let mut matches = conditions.get(self.matches..)?;
        while let Some(size) = short(matches, 0) {
            selector.add_match(&text(matches.get(2..)?), matches.get(DATA..size)?);
            matches = matches.get(size..)?;
        }
        Some(selector)
    }
}

fn short(bytes: &[u8], offset: usize) -> Option<usize> {
    field(bytes, offset).map(|bytes| u16::from_ne_bytes(bytes).into())
}

/// Whether the table is in use. Asking the kernel for one that is not would create it.
pub(crate) fn exists(ip: Ip, name: &str) -> bool {
    let file = if ip == Ip::V4 { "ip_tables_names" } else { "ip6_tables_names" };
    let names = std::fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap_or_default();
    names.lines().any(|line| line == name)
}

pub(crate) fn read(ip: Ip, name: &str) -> Result<Option<Table>, Error> {
    // The size that the first call gives can be out of date by the second.
    let again = |error: io::Error| {
        if error.kind() == io::ErrorKind::WouldBlock { fetch(ip, name) } else { Err(error) }
    };
    let table = exists(ip, name).then(|| fetch(ip, name).or_else(again).or_else(again));
    table.transpose().while_trying_to(format!("read the legacy iptables table {name}"))
}

fn fetch(ip: Ip, name: &str) -> io::Result<Table> {
    let (family, level) = match ip {
        Ip::V4 => (AddressFamily::INET, libc::SOL_IP),
        Ip::V6 => (AddressFamily::INET6, libc::SOL_IPV6),
    };
    let socket = net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::RAW))?;
    let named = |size: usize| name.bytes().chain(std::iter::repeat(0)).take(size).collect::<Vec<_>>();
    let mut info = named(INFO);
    get_option(socket.as_fd(), level, SO_GET_INFO, &mut info)?;
    let word = |offset| field(&info, offset).map_or(0, u32::from_ne_bytes);

    let mut rules = named(NAME);
    rules.extend(word(TABLE_SIZE).to_ne_bytes());
    rules.resize(ENTRIES + word(TABLE_SIZE) as usize, 0);
    get_option(socket.as_fd(), level, SO_GET_ENTRIES, &mut rules)?;
    let policy = ENTRIES + word(FORWARD_UNDERFLOW) as usize;
    let target = short(&rules, policy + Layout::of(ip).target).map(|offset| policy + offset);
    let verdict = target.and_then(|target| field(&rules, target + DATA)).map(i32::from_ne_bytes);
    Ok(Table { drops_forwarded: verdict == Some(DROP), rules, ip })
}
