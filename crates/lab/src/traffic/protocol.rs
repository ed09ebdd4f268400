//! What a test and its traffic program say to each other: one JSON request a line, and one answer.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Where a socket is bound. Port 0 lets the kernel choose.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Listen {
    V4(u16),
    /// IPv6 alone.
    V6(u16),
    /// An IPv6 socket that takes IPv4 too.
    Dual(u16),
    At(SocketAddr),
}

/// What a server does with each connection or datagram.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Serve {
    /// Sends a [`Greeting`] with this tag. Over TCP it then echoes.
    Greet(String),
    /// The same with no echo, and one connection at a time, which spares a thread for each.
    GreetInTurn(String),
    Echo,
    /// Reads to the end, and sends nothing.
    Sink,
    /// A sink that reads nothing before [`Traffic::release`](super::Traffic::release).
    HeldSink,
    /// Sends this many bytes. Over TCP it then closes its half, and reads to the end.
    Send(u64),
    /// Answers DNS over UDP: every name has these addresses.
    Resolve(Vec<IpAddr>),
}

/// A bounded stream of packets to many ends, which waits for no answer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Flood {
    pub kind: FloodKind,
    /// A scan begins here, and goes through the ports and then through the next addresses.
    pub to: SocketAddrV4,
    pub count: u32,
    pub per_second: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum FloodKind {
    /// From one socket.
    UdpScan,
    TcpScan,
    /// Datagrams to the one server, each from another port, of this address and then of the next ones.
    UdpClients(Ipv4Addr),
}

/// A server's account of a client, sent as the line `PEER TAG`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Greeting {
    /// The client as the server saw it, with mapped IPv4 as IPv4.
    pub peer: SocketAddr,
    pub tag: String,
}

/// Totals over all the servers of one traffic program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Served {
    pub accepted: u64,
    pub closed: u64,
    pub datagrams: u64,
    /// Payload received.
    pub bytes: u64,
}

/// One short connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Visit {
    pub local: SocketAddr,
    pub greeting: Greeting,
}

/// One port of a scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Established,
    Refused,
    NoReply,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    ServeTcp(Listen, Serve),
    ServeUdp(Listen, Serve),
    Served,
    Release,
    Connect { source_port: u16, to: SocketAddr },
    Tcp(usize, TcpRequest),
    Bind(Listen),
    Udp(usize, UdpRequest),
    Close(usize),
    Visit { to: SocketAddr, count: usize, source_ports: Range<u16> },
    Scan { to: IpAddr, ports: Vec<u16>, wait: Duration },
    Ping { to: IpAddr, count: u16, size: usize },
    Flood(Flood),
    LookUp { resolver: SocketAddr, name: String },
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum TcpRequest {
    Peer,
    Greeting,
    Send(u64),
    Receive(u64),
    Drain,
    RoundTrips { count: u64, size: usize },
    Fill,
    HalfClose,
    ResetOnClose,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum UdpRequest {
    Connect(SocketAddr),
    Send { to: SocketAddr, size: usize, segment: u16 },
    Receive,
    Greeting,
}

impl Serve {
    pub fn greet(tag: &str) -> Self {
        Self::Greet(tag.into())
    }
}

impl Greeting {
    pub(super) fn line(peer: SocketAddr, tag: &str) -> String {
        format!("{} {tag}\n", SocketAddr::new(peer.ip().to_canonical(), peer.port()))
    }

    pub(super) fn parse(line: &[u8]) -> std::io::Result<Self> {
        let line = String::from_utf8_lossy(line);
        let fields = line.strip_suffix('\n').and_then(|line| line.split_once(' '));
        fields
            .and_then(|(peer, tag)| Some(Self { peer: peer.parse().ok()?, tag: tag.into() }))
            .ok_or_else(|| std::io::Error::other(format!("{line:?} is not a greeting")))
    }
}
