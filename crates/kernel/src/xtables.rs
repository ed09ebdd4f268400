//! Reads the tables of legacy iptables, which netlink does not show. The layouts are those of `ip_tables.h`.

use std::io;
use std::os::fd::AsFd;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, ipproto};

use crate::netlink::field;
use crate::nftables::Ip;
use crate::{Context, Error, raw};

const SO_GET_INFO: i32 = 64;
const SO_GET_ENTRIES: i32 = 65;
const NAME: usize = 32;
/// `ipt_getinfo`: its size, and where it has the offset of FORWARD's policy and the table's size.
const INFO: usize = 84;
const FORWARD_UNDERFLOW: usize = 64;
const TABLE_SIZE: usize = 80;
/// Where the rules begin in `ipt_get_entries`, and the verdict in a standard target.
const ENTRIES: usize = (NAME + 4).next_multiple_of(align_of::<u64>());
const VERDICT: usize = 32;
const DROP: i32 = -1;

pub struct Table {
    /// Its rules as the kernel keeps them, in which comments and the names of matches are plain text.
    pub rules: Vec<u8>,
    pub drops_forwarded: bool,
}

/// Whether the table is in use. Asking the kernel for one that is not would create it.
pub fn exists(ip: Ip, name: &str) -> bool {
    let file = if ip == Ip::V4 { "ip_tables_names" } else { "ip6_tables_names" };
    let names = std::fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap_or_default();
    names.lines().any(|line| line == name)
}

pub fn read(ip: Ip, name: &str) -> Result<Option<Table>, Error> {
    // The size that the first call gives can be out of date by the second.
    let again = |error: io::Error| {
        if error.kind() == io::ErrorKind::WouldBlock { fetch(ip, name) } else { Err(error) }
    };
    let table = exists(ip, name).then(|| fetch(ip, name).or_else(again).or_else(again));
    table.transpose().while_trying_to(format!("read the legacy iptables table {name}"))
}

fn fetch(ip: Ip, name: &str) -> io::Result<Table> {
    let (family, level, target_offset) = match ip {
        Ip::V4 => (AddressFamily::INET, libc::SOL_IP, 88),
        Ip::V6 => (AddressFamily::INET6, libc::SOL_IPV6, 140),
    };
    let socket = net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::RAW))?;
    let named = |size: usize| name.bytes().chain(std::iter::repeat(0)).take(size).collect::<Vec<_>>();
    let mut info = named(INFO);
    raw::get_option(socket.as_fd(), level, SO_GET_INFO, &mut info)?;
    let word = |offset| field(&info, offset).map_or(0, u32::from_ne_bytes);

    let mut rules = named(NAME);
    rules.extend(word(TABLE_SIZE).to_ne_bytes());
    rules.resize(ENTRIES + word(TABLE_SIZE) as usize, 0);
    raw::get_option(socket.as_fd(), level, SO_GET_ENTRIES, &mut rules)?;
    let policy = ENTRIES + word(FORWARD_UNDERFLOW) as usize;
    let target =
        field(&rules, policy + target_offset).map(|offset| policy + usize::from(u16::from_ne_bytes(offset)));
    let verdict = target.and_then(|target| field(&rules, target + VERDICT)).map(i32::from_ne_bytes);
    Ok(Table { drops_forwarded: verdict == Some(DROP), rules })
}
