//! What the probe reports of sockets.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use crate::{Counts, Endpoint, Tuple};

/// What the probe saw between two reads.
#[derive(Debug, Default)]
pub struct Readout {
    /// In the order of their first packets. One connection may have several.
    pub rows: Vec<Row>,
    pub releases: Vec<Release>,
    pub rewrites: Vec<Rewrite>,
    /// The files that the rows' processes run, by their pids.
    pub executables: HashMap<u32, Arc<str>>,
    /// In the order in which they were seen. Some are later than the rows.
    pub sightings: Vec<Sighting>,
    /// The wire check was on all the time.
    pub saw_every_packet: bool,
    /// What found no room in any table.
    pub overflow_bytes: u64,
    pub overflow_packets: u64,
    /// A cgroup used up its share of the tables, so releases may be missing even if no packet is.
    pub was_full: bool,
    /// DNS answers that found their ring buffer full.
    pub dns_dropped: u64,
}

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
    pub timing: Timing,
}

/// What a TCP socket has measured. Each time is in the one row in which it became known.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    pub connect: Option<Duration>,
    pub response: Option<Duration>,
    pub rtt: Option<Duration>,
    /// Since the socket was made.
    pub retransmits: u32,
    /// The client has sent its first bytes, and the server none.
    pub is_unanswered: bool,
    /// The row has payload that was sent, and that was received.
    pub has_payload: [bool; 2],
    /// The latest of it was sent.
    pub spoke_last: bool,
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
    /// All that a cgroup had no share of the tables for. Its ports are 0, and its peer is unspecified or on loopback.
    Summary,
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
    pub uid: u32,
}

/// The last descriptor of a socket was closed. A TCP socket may go on sending.
#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub cookie: u64,
    pub at: Duration,
    pub state: SocketState,
}

/// A socket dialled one address, and a load balancer gave it another before it sent anything.
#[derive(Clone, Copy, Debug)]
pub struct Rewrite {
    pub cookie: u64,
    pub dialled: Endpoint,
    pub reached: Endpoint,
}

/// A packet as one of the node's devices sent it.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    pub at: Duration,
    pub tuple: Tuple,
    pub kind: SightingKind,
}

/// What else is known of a packet that was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SightingKind {
    /// It left this socket with the tuple `sent`. Each device that it passes gives a sighting with the same time.
    Sent { cookie: u64, sent: Tuple },
    /// No socket was seen to send it. Every SYN of a socket is.
    Other { is_syn: bool },
    /// An ICMP error quotes it: nothing listens there, or a firewall says no.
    Refused,
    /// An ICMP error quotes it: there is no way there.
    Unreachable,
}

/// A DNS answer, or a stretch of a TCP connection's answers, or of a TLS hello.
#[derive(Clone, Copy, Debug)]
pub struct Piece<'a> {
    pub cookie: u64,
    pub cgroup: u64,
    /// On the monotonic clock.
    pub at: Duration,
    /// For TCP, the sequence number of the first byte. Those of a hello begin at zero.
    pub sequence: Option<u32>,
    pub is_hello: bool,
    /// Empty if it could not be copied.
    pub payload: &'a [u8],
}
