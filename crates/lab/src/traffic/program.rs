//! The traffic program's main loop, which runs in the helper process.

use std::collections::HashMap;
use std::io::{self, Read};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use socket2::{Domain, SockRef, Socket, Type};

use super::protocol::{Greeting, Listen, Request, TcpRequest, UdpRequest};
use super::server::Servers;
use super::{client, dns, flood};
use crate::{Must, patience};

/// Holds any datagram.
pub(super) const BUFFER: usize = 1 << 16;

/// Answers requests until standard input ends.
pub(crate) fn main(_: &[String]) {
    let mut program = Program::default();
    for line in io::stdin().lines() {
        let request = serde_json::from_str(&line.must("read a request")).must("understand a request");
        let answer = program.carry_out(request).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => format!("nothing happened for {:?}", patience()),
            _ => error.to_string(),
        });
        println!("{}", json!(answer));
    }
    // Leaves the open sockets to the kernel, as a real program's exit does.
    std::process::exit(0);
}

#[derive(Default)]
struct Program {
    servers: Arc<Servers>,
    connections: HashMap<usize, TcpStream>,
    udp_sockets: HashMap<usize, UdpSocket>,
    last_id: usize,
}

impl Program {
    fn carry_out(&mut self, request: Request) -> io::Result<Value> {
        let closed = || io::Error::other("the socket is closed");
        Ok(match request {
            Request::ServeTcp(listen, serve) => json!(self.servers.tcp(bind(listen, Type::STREAM)?, serve)?),
            Request::ServeUdp(listen, serve) => json!(self.servers.udp(bind(listen, Type::DGRAM)?, serve)?),
            Request::Served => json!(self.servers.served()),
            Request::Release => json!(self.servers.release()),
            Request::Connect { source_port, to } => {
                let stream = client::connect(source_port, to)?;
                let (id, local) = (self.next_id(), stream.local_addr()?);
                self.connections.insert(id, stream);
                json!((id, local))
            }
            Request::Bind(listen) => {
                let socket = UdpSocket::from(bind(listen, Type::DGRAM)?);
                socket.set_read_timeout(Some(patience()))?;
                let (id, local) = (self.next_id(), socket.local_addr()?);
                self.udp_sockets.insert(id, socket);
                json!((id, local))
            }
            Request::Tcp(id, request) => tcp(self.connections.get(&id).ok_or_else(closed)?, request)?,
            Request::Udp(id, request) => udp(self.udp_sockets.get(&id).ok_or_else(closed)?, request)?,
            Request::Close(id) => {
                self.connections.remove(&id);
                self.udp_sockets.remove(&id);
                Value::Null
            }
            Request::Visit { to, count, source_ports } => json!(client::visit(to, count, source_ports)?),
            Request::Scan { to, ports, wait } => json!(client::scan(to, &ports, wait)?),
            Request::Flood(asked) => json!(flood::run(asked)?),
            Request::Ping { to, count, size } => json!(client::ping(to, count, size)?),
            Request::LookUp { resolver, name } => json!(dns::look_up(resolver, &name)?),
        })
    }

    fn next_id(&mut self) -> usize {
        self.last_id += 1;
        self.last_id
    }
}

fn tcp(stream: &TcpStream, request: TcpRequest) -> io::Result<Value> {
    Ok(match request {
        TcpRequest::Peer => json!(stream.peer_addr()?),
        TcpRequest::Greeting => json!(client::greeting(stream)?),
        TcpRequest::Send(bytes) => json!(client::send(stream, bytes)?),
        TcpRequest::Receive(bytes) => match client::drain(stream.take(bytes))? {
            received if received == bytes => Value::Null,
            received => return Err(io::Error::other(format!("the stream ended after {received} bytes"))),
        },
        TcpRequest::Drain => json!(client::drain(stream)?),
        TcpRequest::RoundTrips { count, size } => json!(client::round_trips(stream, count, size)?),
        TcpRequest::Fill => json!(client::fill(stream)?),
        TcpRequest::HalfClose => json!(stream.shutdown(Shutdown::Write)?),
        TcpRequest::ResetOnClose => json!(SockRef::from(stream).set_linger(Some(Duration::ZERO))?),
    })
}

fn udp(socket: &UdpSocket, request: UdpRequest) -> io::Result<Value> {
    let mut buffer = vec![0; BUFFER];
    Ok(match request {
        UdpRequest::Connect(to) => json!(socket.connect(to)?),
        UdpRequest::Send { to, size, segment } => json!(client::send_datagram(socket, to, size, segment)?),
        UdpRequest::Receive => {
            let (size, from) = socket.recv_from(&mut buffer)?;
            json!((size, SocketAddr::new(from.ip().to_canonical(), from.port())))
        }
        UdpRequest::Greeting => {
            let size = socket.recv(&mut buffer)?;
            json!(Greeting::parse(&buffer[..size])?)
        }
    })
}

pub(super) fn bind(listen: Listen, kind: Type) -> io::Result<Socket> {
    let address: SocketAddr = match listen {
        Listen::V4(port) => (Ipv4Addr::UNSPECIFIED, port).into(),
        Listen::V6(port) | Listen::Dual(port) => (Ipv6Addr::UNSPECIFIED, port).into(),
        Listen::At(address) => address,
    };
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(matches!(listen, Listen::V6(_)))?;
    }
    // With port 0, the option would let the kernel give two UDP sockets the same one.
    socket.set_reuse_address(address.port() != 0)?;
    socket.bind(&address.into())?;
    Ok(socket)
}
