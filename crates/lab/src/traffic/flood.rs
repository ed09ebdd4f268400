//! The traffic of a noisy tenant.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use super::protocol::{Flood, FloodKind};

const FIRST_PORT: u32 = 1024;
const PORTS: u32 = 60_000;

/// Returns the local port and the peer of its last packet. What the kernel refuses to send is part of the noise.
pub(super) fn run(Flood { kind, to, count, per_second }: Flood) -> io::Result<(u16, SocketAddr)> {
    let (shared, began) = (UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?, Instant::now());
    let mut last = (shared.local_addr()?.port(), to.into());
    for nth in 0..count {
        let end = |first: Ipv4Addr| {
            SocketAddr::from((
                Ipv4Addr::from(first.to_bits() + nth / PORTS),
                (FIRST_PORT + nth % PORTS) as u16,
            ))
        };
        match kind {
            FloodKind::UdpScan => {
                last.1 = end(*to.ip());
                let _ = shared.send_to(b"x", last.1);
            }
            FloodKind::TcpScan => {
                let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
                socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into())?;
                last = (socket.local_addr()?.as_socket().map_or(0, |it| it.port()), end(*to.ip()));
                let _ = socket.connect(&last.1.into());
            }
            FloodKind::UdpClients(from) => {
                last.0 = end(from).port();
                let _ = UdpSocket::bind(end(from)).and_then(|socket| socket.send_to(b"x", to));
            }
        }
        if nth % 64 == 0 {
            std::thread::sleep(
                (Duration::from_secs(nth.into()) / per_second).saturating_sub(began.elapsed()),
            );
        }
    }
    Ok(last)
}
