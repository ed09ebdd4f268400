//! A network namespace's TCP and UDP sockets, through sock_diag.

use std::io;
use std::net::IpAddr;

use podwire_model::{Proto, Tuple};
use rustix::net::netlink::SOCK_DIAG;

use crate::netlink::{AF_INET, AF_INET6, Netlink, attributes, family, field, ip_address};
use crate::{Context, Error};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST: usize = 56;
const REPLY: usize = 72;
const INET_DIAG_INFO: u16 = 2;
const INET_DIAG_CGROUP_ID: u16 = 21;

pub(crate) const ESTABLISHED: u8 = 1;
pub(crate) const SYN_SENT: u8 = 2;
const SYN_RECV: u8 = 3;
const TIME_WAIT: u8 = 6;
const CLOSE_WAIT: u8 = 8;
pub(crate) const LISTEN: u8 = 10;

pub(crate) struct DiagSocket {
    pub cookie: u64,
    /// Absent before Linux 5.8, and for the stubs that stand in for closed sockets.
    pub cgroup: Option<u64>,
    /// From the local end to the remote one.
    pub tuple: Tuple,
    pub state: u8,
    /// Zero where no descriptor refers to the socket.
    pub inode: u32,
    /// Whether it sent the first SYN, where its counters tell.
    pub connected_itself: Option<bool>,
}

/// The sockets of the calling thread's network namespace.
pub(crate) fn list() -> io::Result<Vec<DiagSocket>> {
    let mut netlink = Netlink::open(Some(SOCK_DIAG), 0)?;
    let mut sockets = Vec::new();
    let states: u32 = !(1 << SYN_RECV | 1 << TIME_WAIT);
    for (family, proto) in [AF_INET, AF_INET6].into_iter().flat_map(|f| [(f, Proto::TCP), (f, Proto::UDP)]) {
        let mut request = [0; REQUEST];
        request[..3].copy_from_slice(&[family, proto.number(), 1 << (INET_DIAG_INFO - 1)]);
        request[4..8].copy_from_slice(&states.to_ne_bytes());
        match netlink.dump(SOCK_DIAG_BY_FAMILY, &request, |reply| decode(proto, reply)) {
            // Some kernels are built without the UDP half.
            Err(error) if proto == Proto::UDP && error.kind() == io::ErrorKind::NotFound => {}
            other => sockets.extend(other?),
        }
    }
    Ok(sockets)
}

/// Whether a TCP socket of the caller's network namespace is connected from `tuple.src` to `tuple.dst`.
pub fn has_socket(tuple: Tuple) -> Result<bool, Error> {
    Ok(Sockets::open()?.find(Tuple { proto: Proto::TCP, ..tuple })?.is_some())
}

/// Looks up single sockets of the caller's network namespace.
pub struct Sockets(Netlink);

impl Sockets {
    pub fn open() -> Result<Self, Error> {
        Netlink::open(Some(SOCK_DIAG), 0).map(Self).while_trying_to("look up a socket")
    }

    /// The cookie of the TCP or UDP socket that has `tuple`, if a process holds it or has yet to accept it.
    pub fn held(&mut self, tuple: Tuple) -> Result<Option<u64>, Error> {
        let is_held =
            |socket: &DiagSocket| socket.inode != 0 || matches!(socket.state, ESTABLISHED | CLOSE_WAIT);
        Ok(self.find(tuple)?.filter(is_held).map(|socket| socket.cookie))
    }

    fn find(&mut self, tuple: Tuple) -> Result<Option<DiagSocket>, Error> {
        // For UDP the kernel takes the ends as an arriving packet has them.
        let asked = if tuple.proto == Proto::UDP { tuple.reversed() } else { tuple };
        let mut request = [0; REQUEST];
        request[..2].copy_from_slice(&[family(tuple.src.ip), tuple.proto.number()]);
        for (end, port, address) in [(asked.src, 8, 12), (asked.dst, 10, 28)] {
            request[port..port + 2].copy_from_slice(&end.port.unwrap_or(0).to_be_bytes());
            match end.ip {
                IpAddr::V4(ip) => request[address..address + 4].copy_from_slice(&ip.octets()),
                IpAddr::V6(ip) => request[address..address + 16].copy_from_slice(&ip.octets()),
            }
        }
        // All ones is "whichever cookie".
        request[48..].fill(0xff);
        let mut found = None;
        match self.0.get(SOCK_DIAG_BY_FAMILY, &request, |reply| found = decode(tuple.proto, reply)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            // Where there is no such connection, the kernel offers the port's listener.
            other => other
                .map(|()| found.filter(|socket| !matches!(socket.state, LISTEN | TIME_WAIT)))
                .while_trying_to("look up a socket"),
        }
    }
}

fn decode(proto: Proto, reply: &[u8]) -> Option<DiagSocket> {
    let [family, state] = field(reply, 0)?;
    let width = if family == AF_INET { 4 } else { 16 };
    let end = |address: usize, port| {
        Some((ip_address(reply.get(address..address + width)?)?, u16::from_be_bytes(field(reply, port)?)))
    };
    let word = |offset| field(reply, offset).map(u32::from_ne_bytes);
    let mut socket = DiagSocket {
        cookie: u64::from(word(44)?) | u64::from(word(48)?) << 32,
        cgroup: None,
        tuple: Tuple::new(proto, end(8, 4)?, end(24, 6)?),
        state,
        inode: word(68)?,
        connected_itself: None,
    };
    for (kind, value) in attributes(reply, REPLY) {
        match kind {
            INET_DIAG_CGROUP_ID => socket.cgroup = field(value, 0).map(u64::from_ne_bytes),
            INET_DIAG_INFO if matches!(state, ESTABLISHED | CLOSE_WAIT) => {
                socket.connected_itself = syn_was_acked(value)
            }
            _ => {}
        }
    }
    Some(socket)
}

/// In `tcp_info`, the side that connected counts its SYN as one acknowledged byte and the side that
/// accepted does not. That shows only while nothing is in flight.
fn syn_was_acked(info: &[u8]) -> Option<bool> {
    let counter = |offset| field(info, offset).map(u64::from_ne_bytes);
    let in_flight = u32::from_ne_bytes(field(info, 24)?);
    let (acked, sent, resent) = (counter(120)?, counter(200)?, counter(208)?);
    let extra = acked.checked_sub(sent.checked_sub(resent)?)?;
    (in_flight == 0 && extra <= 1).then_some(extra == 1)
}
