//! The traffic program, as a test drives it. Every call returns when its work is done, or panics.

mod client;
mod dns;
mod flood;
mod program;
mod protocol;
mod server;

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;

pub(crate) use self::program::main;
pub use self::protocol::{Attempt, Flood, FloodKind, Greeting, Listen, Outcome, Serve, Served, Visit};
use self::protocol::{Request, TcpRequest, UdpRequest};
use crate::{Helper, Host, Must};

pub(crate) const FUNCTION: &str = "podwire_lab::traffic";

/// One process that holds servers and clients. It is killed once this and its sockets' handles are dropped.
#[derive(Clone)]
#[must_use = "dropping this kills the process"]
pub struct Traffic(Arc<Mutex<Helper>>);

/// A TCP connection, which stays open until it is closed or its process ends.
pub struct Connection(Handle);

/// A UDP socket, which stays open until it is closed or its process ends.
pub struct Udp(Handle);

struct Handle {
    traffic: Traffic,
    id: usize,
    local: SocketAddr,
}

impl Traffic {
    pub fn pid(&self) -> u32 {
        self.0.lock().pid()
    }

    /// Starts a TCP server, and returns its port.
    #[track_caller]
    pub fn serve_tcp(&self, listen: Listen, serve: Serve) -> u16 {
        self.call(Request::ServeTcp(listen, serve))
    }

    /// Starts a UDP server, and returns its port.
    #[track_caller]
    pub fn serve_udp(&self, listen: Listen, serve: Serve) -> u16 {
        self.call(Request::ServeUdp(listen, serve))
    }

    #[track_caller]
    pub fn served(&self) -> Served {
        self.call(Request::Served)
    }

    /// Lets every [`Serve::HeldSink`] read.
    #[track_caller]
    pub fn release(&self) {
        self.call(Request::Release)
    }

    #[track_caller]
    pub fn connect(&self, to: SocketAddr) -> Connection {
        self.connect_from(0, to)
    }

    /// Connects from a chosen port, with `SO_REUSEADDR`.
    #[track_caller]
    pub fn connect_from(&self, source_port: u16, to: SocketAddr) -> Connection {
        Connection(self.open(Request::Connect { source_port, to }))
    }

    #[track_caller]
    pub fn udp(&self, bind: Listen) -> Udp {
        Udp(self.open(Request::Bind(bind)))
    }

    /// Makes `count` short connections to a greeting server, one after another, taking `source_ports` in
    /// turn. With an empty range the kernel chooses them.
    #[track_caller]
    pub fn visit(&self, to: SocketAddr, count: usize, source_ports: Range<u16>) -> Vec<Visit> {
        self.call(Request::Visit { to, count, source_ports })
    }

    /// Starts a connection to every port at once, gives them `wait` to be answered, and closes them.
    #[track_caller]
    pub fn scan(&self, to: impl Into<IpAddr>, ports: &[u16], wait: Duration) -> Vec<Attempt> {
        self.call(Request::Scan { to: to.into(), ports: ports.to_vec(), wait })
    }

    /// Returns the local port and the peer of its last packet.
    #[track_caller]
    pub fn flood(&self, flood: Flood) -> (u16, SocketAddr) {
        self.call(Request::Flood(flood))
    }

    /// Sends `count` echo requests with `size` bytes of payload from a raw socket, each after the last reply.
    #[track_caller]
    pub fn ping(&self, to: impl Into<IpAddr>, count: u16, size: usize) {
        self.call(Request::Ping { to: to.into(), count, size })
    }

    /// Asks a [`Serve::Resolve`] server for `name`, in the family of the server's own address.
    #[track_caller]
    pub fn look_up(&self, resolver: SocketAddr, name: &str) {
        self.call(Request::LookUp { resolver, name: name.to_owned() })
    }

    /// Makes the process exit with its sockets open, and waits for that.
    #[track_caller]
    pub fn exit(&self) {
        self.0.lock().close();
    }

    #[track_caller]
    pub(crate) fn start(host: &Host, process_name: &str) -> Self {
        Self(Arc::new(Mutex::new(host.helper(process_name, FUNCTION, &[]))))
    }

    #[track_caller]
    fn open(&self, request: Request) -> Handle {
        let (id, local) = self.call(request);
        Handle { traffic: self.clone(), id, local }
    }

    #[track_caller]
    fn call<T: DeserializeOwned>(&self, request: Request) -> T {
        let answer = self.0.lock().ask(&serde_json::to_string(&request).must("write a request"));
        let result: Result<T, String> = serde_json::from_str(&answer).must(format_args!("read {answer:?}"));
        result.must(format_args!("carry out {request:?}"))
    }
}

impl Connection {
    pub fn local(&self) -> SocketAddr {
        self.0.local
    }

    /// The far end, as `getpeername()` gives it.
    #[track_caller]
    pub fn peer(&self) -> SocketAddr {
        self.call(TcpRequest::Peer)
    }

    /// Reads the line that a [`Serve::Greet`] server sends first.
    #[track_caller]
    pub fn greeting(&self) -> Greeting {
        self.call(TcpRequest::Greeting)
    }

    /// Writes `bytes` and reads nothing, so a large amount needs a server that does not echo.
    #[track_caller]
    pub fn send(&self, bytes: u64) {
        self.call(TcpRequest::Send(bytes))
    }

    #[track_caller]
    pub fn receive(&self, bytes: u64) {
        self.call(TcpRequest::Receive(bytes))
    }

    /// Reads until the server closes, and returns how many bytes came.
    #[track_caller]
    pub fn drain(&self) -> u64 {
        self.call(TcpRequest::Drain)
    }

    /// Sends `size` bytes and reads their echo, `count` times. Returns how long that took.
    #[track_caller]
    pub fn round_trips(&self, count: u64, size: usize) -> Duration {
        self.call(TcpRequest::RoundTrips { count, size })
    }

    /// Writes until the kernel takes no more, and returns how much it took. Against a [`Serve::HeldSink`],
    /// [`Traffic::exit`] then leaves data queued.
    #[track_caller]
    pub fn fill(&self) -> u64 {
        self.call(TcpRequest::Fill)
    }

    /// Sends FIN, and keeps the reading half.
    #[track_caller]
    pub fn half_close(&self) {
        self.call(TcpRequest::HalfClose)
    }

    /// Sends FIN, reads until the server's, and closes. Returns how many bytes were still to come.
    #[track_caller]
    pub fn finish(self) -> u64 {
        self.half_close();
        let bytes = self.drain();
        self.close();
        bytes
    }

    /// Closes at once: by FIN, unless there is unread data.
    #[track_caller]
    pub fn close(self) {
        self.0.traffic.call(Request::Close(self.0.id))
    }

    /// Closes by RST.
    #[track_caller]
    pub fn reset(self) {
        self.call::<()>(TcpRequest::ResetOnClose);
        self.close();
    }

    #[track_caller]
    fn call<T: DeserializeOwned>(&self, request: TcpRequest) -> T {
        self.0.traffic.call(Request::Tcp(self.0.id, request))
    }
}

impl Udp {
    pub fn port(&self) -> u16 {
        self.0.local.port()
    }

    /// Connects the socket. Datagrams for `to` are then sent without an address.
    #[track_caller]
    pub fn connect(&self, to: SocketAddr) {
        self.call(UdpRequest::Connect(to))
    }

    #[track_caller]
    pub fn send(&self, to: SocketAddr, size: usize) {
        self.send_segmented(to, size, 0);
    }

    /// Sends `size` bytes in one call, which `UDP_SEGMENT` cuts into datagrams of `segment` bytes.
    #[track_caller]
    pub fn send_segmented(&self, to: SocketAddr, size: usize, segment: u16) {
        self.call(UdpRequest::Send { to, size, segment })
    }

    /// Waits for a datagram, and returns its size and sender.
    #[track_caller]
    pub fn receive(&self) -> (usize, SocketAddr) {
        self.call(UdpRequest::Receive)
    }

    /// Sends one byte to a [`Serve::Greet`] server, and returns its answer.
    #[track_caller]
    pub fn ask(&self, to: SocketAddr) -> Greeting {
        self.send(to, 1);
        self.call(UdpRequest::Greeting)
    }

    #[track_caller]
    pub fn close(self) {
        self.0.traffic.call(Request::Close(self.0.id))
    }

    #[track_caller]
    fn call<T: DeserializeOwned>(&self, request: UdpRequest) -> T {
        self.0.traffic.call(Request::Udp(self.0.id, request))
    }
}
