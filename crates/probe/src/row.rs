//! What the programs report, in plain types.

use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU64;
use std::time::Duration;

use podwire_model::{Counts, Proto, Tuple};

use crate::layout::{self, RawRow, Traffic};

/// One socket's traffic with one peer, between two reads. Times are on the monotonic clock.
#[derive(Clone, Debug)]
pub struct Row {
    pub kind: RowKind,
    /// Names the socket until the machine reboots.
    pub cookie: u64,
    pub cgroup: u64,
    /// Names the socket's network namespace. Absent for a socket that is older than the probe.
    pub netns: Option<NonZeroU64>,
    /// From the local end to the remote one. Except for a stream these are a packet's addresses, and an
    /// outbound packet has already passed the NAT of the socket's own namespace.
    pub tuple: Tuple,
    /// Absent for a socket that is older than the probe.
    pub process: Option<ProcessName>,
    pub first: Duration,
    pub last: Duration,
    pub counts: Counts,
    pub sent: Flags,
    pub received: Flags,
    pub sent_first: bool,
    /// It sent a FIN, and has received nothing since.
    pub fin_unanswered: bool,
    /// The socket's last descriptor had been closed.
    pub released: bool,
}

/// What sort of socket a row comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowKind {
    /// A TCP socket, in the state that it had at the row's first packet.
    Stream { role: Role, state: SocketState },
    /// A TCP listener. The client's first sequence number tells reuses of one tuple apart.
    Handshake { sequence: u32 },
    /// A UDP socket, with its own port, or a ping socket.
    Datagram { port: Option<u16> },
    /// A raw socket, which also gets copies of packets that are meant for others.
    Raw,
}

/// How a TCP socket came by its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// This row begins with its `connect()` call.
    Connecting,
    Connected,
    Accepted,
    /// It did so before the probe was attached.
    Unknown,
}

/// As much of a TCP socket's state as matters here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketState {
    Connecting,
    /// The handshake has completed; the connection may be closing.
    Synchronized,
    Closed,
}

/// The TCP flags seen in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    pub syn: bool,
    pub fin: bool,
    pub rst: bool,
    /// A packet with neither SYN nor RST.
    pub plain: bool,
}

/// The process that last used a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessName {
    pub pid: u32,
    /// Padded with zeros, and not always UTF-8.
    pub comm: [u8; 16],
    /// `comm` is the name of one of the process's threads.
    pub of_thread: bool,
}

/// The last descriptor of a socket was closed. A TCP socket may go on sending.
#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub cookie: u64,
    pub at: Duration,
    pub state: SocketState,
}

impl SocketState {
    fn from_kernel(state: u8) -> Self {
        const SYN_SENT: u8 = 2;
        const SYN_RECV: u8 = 3;
        const CLOSE: u8 = 7;
        match state {
            SYN_SENT | SYN_RECV => Self::Connecting,
            CLOSE => Self::Closed,
            _ => Self::Synchronized,
        }
    }
}

impl From<Traffic> for Flags {
    fn from(traffic: Traffic) -> Self {
        Self {
            syn: traffic.syn != 0,
            fin: traffic.fin != 0,
            rst: traffic.rst != 0,
            plain: traffic.plain != 0,
        }
    }
}

impl RawRow {
    pub(crate) fn as_release(&self) -> Option<Release> {
        (self.kind == layout::KIND_RELEASE).then(|| Release {
            cookie: self.cookie,
            at: Duration::from_nanos(self.first_ns),
            state: SocketState::from_kernel(self.tcp_state),
        })
    }

    pub(crate) fn as_row(&self) -> Option<Row> {
        let ends = &self.ends;
        let kind = match self.kind {
            layout::KIND_STREAM => {
                RowKind::Stream { role: self.role(), state: SocketState::from_kernel(self.tcp_state) }
            }
            layout::KIND_HANDSHAKE => RowKind::Handshake { sequence: ends.tag },
            layout::KIND_DATAGRAM => {
                RowKind::Datagram { port: u16::try_from(ends.tag).ok().filter(|port| *port != 0) }
            }
            layout::KIND_RAW => RowKind::Raw,
            _ => return None,
        };
        let end = |address, port| (IpAddr::V6(Ipv6Addr::from(address)), port);
        let of_thread = self.has(layout::MARK_THREAD);
        Some(Row {
            kind,
            cookie: self.cookie,
            cgroup: self.cgroup,
            netns: NonZeroU64::new(self.netns),
            tuple: Tuple::new(
                Proto::from_number(self.proto),
                end(ends.local, ends.local_port),
                end(ends.remote, ends.remote_port),
            ),
            process: (self.pid != 0).then_some(ProcessName { pid: self.pid, comm: self.comm, of_thread }),
            first: Duration::from_nanos(self.first_ns),
            // Two CPUs may store their times out of order.
            last: Duration::from_nanos(self.last_ns.max(self.first_ns)),
            counts: Counts {
                tx_bytes: self.tx.bytes,
                rx_bytes: self.rx.bytes,
                tx_packets: self.tx.packets.into(),
                rx_packets: self.rx.packets.into(),
            },
            sent: self.tx.into(),
            received: self.rx.into(),
            sent_first: self.has(layout::MARK_SENT_FIRST),
            fin_unanswered: self.tx.fin == layout::FIN_UNANSWERED,
            released: self.has(layout::MARK_RELEASED),
        })
    }

    fn role(&self) -> Role {
        [
            (layout::MARK_OPENING, Role::Connecting),
            (layout::MARK_CONNECTED, Role::Connected),
            (layout::MARK_ACCEPTED, Role::Accepted),
        ]
        .into_iter()
        .find_map(|(mark, role)| self.has(mark).then_some(role))
        .unwrap_or(Role::Unknown)
    }

    fn has(&self, mark: u8) -> bool {
        self.marks & mark != 0
    }
}
