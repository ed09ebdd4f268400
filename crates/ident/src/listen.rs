//! Opens the listening sockets.

use std::io;
use std::net::{SocketAddr, TcpListener};

use socket2::{Domain, Socket, Type};

use crate::Error;

const BACKLOG: i32 = 1024;
/// Connections inherit this, so a client that never reads holds little of the kernel's memory.
const SOCKET_BUFFER: usize = 8 << 10;

/// `[::]` takes IPv4 too, unless an IPv4 address with its port is listed.
pub(crate) fn bind_all(addresses: &[SocketAddr]) -> Result<Vec<TcpListener>, Error> {
    let mut addresses = addresses.to_vec();
    addresses.sort_unstable();
    addresses.dedup();
    let has_ipv4 = |port| addresses.iter().any(|other| other.is_ipv4() && other.port() == port);
    let listen = |address: &SocketAddr| {
        bind(*address, has_ipv4(address.port())).map_err(|cause| {
            let cure = match cause.kind() {
                io::ErrorKind::AddrInUse => "stop the other ident server, or choose another address",
                io::ErrorKind::PermissionDenied => "run as root, or with CAP_NET_BIND_SERVICE",
                _ => "--ident-listen takes one of this node's addresses, 0.0.0.0:113 or [::]:113",
            };
            Error(format!("cannot listen for ident on {address}: {cause}; {cure}"))
        })
    };
    addresses.iter().map(listen).collect()
}

fn bind(address: SocketAddr, leaves_ipv4: bool) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(leaves_ipv4)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_send_buffer_size(SOCKET_BUFFER)?;
    socket.set_recv_buffer_size(SOCKET_BUFFER)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}
