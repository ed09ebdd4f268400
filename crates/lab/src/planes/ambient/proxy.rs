//! The proxy's process. A thread enters a pod's network namespace only for as long as it takes to open a socket.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockRef, Socket, Type};

use crate::{Must, patience};

pub(crate) const FUNCTION: &str = "podwire_lab::ambient";

/// Keeps the proxy's own connections from being redirected to it.
pub(crate) const MARK: u32 = 0x539;
pub(super) const OUTBOUND_PORT: u16 = 15001;
const TUNNEL_PORT: u16 = 15008;

/// One JSON line from the test, answered by a line once it is in force.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Enrol { netns: PathBuf, addresses: [IpAddr; 2] },
    AddService { address: SocketAddr, backends: Vec<SocketAddr> },
}

#[derive(Default)]
struct Mesh {
    members: HashSet<IpAddr>,
    services: HashMap<SocketAddr, VecDeque<SocketAddr>>,
}

struct Pod {
    netns: File,
    mesh: Arc<Mutex<Mesh>>,
}

pub(crate) fn main(_: &[String]) {
    let mesh = Arc::<Mutex<Mesh>>::default();
    for line in io::stdin().lines() {
        match serde_json::from_str(&line.must("read an order")).must("understand an order") {
            Order::Enrol { netns, addresses } => {
                let netns = File::open(netns).must("open a pod's network");
                let pod = Arc::new(Pod { netns, mesh: Arc::clone(&mesh) });
                pod.listen(OUTBOUND_PORT, Pod::outbound).must("listen for a pod's own connections");
                pod.listen(TUNNEL_PORT, Pod::inbound).must("listen for tunnels");
                mesh.lock().members.extend(addresses);
            }
            Order::AddService { address, backends } => {
                _ = mesh.lock().services.insert(address, backends.into())
            }
        }
        println!("done");
    }
}

impl Pod {
    /// `onward` makes the next leg of a connection that has been accepted.
    fn listen(
        self: &Arc<Self>,
        port: u16,
        onward: fn(&Self, &TcpStream) -> io::Result<TcpStream>,
    ) -> io::Result<()> {
        let socket = self.socket(Domain::IPV6)?;
        socket.set_only_v6(false)?;
        socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
        socket.listen(128)?;
        let (listener, pod) = (TcpListener::from(socket), Arc::clone(self));
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let pod = Arc::clone(&pod);
                thread::spawn(move || match onward(&pod, &near) {
                    Ok(far) => relay(&near, &far),
                    Err(error) => eprintln!("no next leg from port {port}: {error}"),
                });
            }
        });
        Ok(())
    }

    fn outbound(&self, from_application: &TcpStream) -> io::Result<TcpStream> {
        let socket = SockRef::from(from_application);
        let is_ipv4 = from_application.local_addr()?.ip().to_canonical().is_ipv4();
        let dialled = if is_ipv4 { socket.original_dst_v4() } else { socket.original_dst_v6() }?;
        let dialled = dialled.as_socket().expect("a TCP socket has an IP address");

        let Some(target) = self.mesh.lock().member_behind(dialled) else {
            return self.connect(None, dialled);
        };
        let mut tunnel = self.connect(None, SocketAddr::new(target.ip(), TUNNEL_PORT))?;
        // This stands for HBONE's CONNECT.
        tunnel.write_all(&target.port().to_be_bytes())?;
        Ok(tunnel)
    }

    fn inbound(&self, mut tunnel: &TcpStream) -> io::Result<TcpStream> {
        let mut port = [0; 2];
        tunnel.read_exact(&mut port)?;
        let application = SocketAddr::new(tunnel.local_addr()?.ip().to_canonical(), u16::from_be_bytes(port));
        self.connect(Some(tunnel.peer_addr()?.ip().to_canonical()), application)
    }

    fn connect(&self, posing_as: Option<IpAddr>, to: SocketAddr) -> io::Result<TcpStream> {
        let socket = self.socket(Domain::for_address(to))?;
        socket.set_mark(MARK)?;
        if let Some(client) = posing_as {
            if client.is_ipv4() {
                socket.set_ip_transparent_v4(true)
            } else {
                socket.set_ip_transparent_v6(true)
            }?;
            socket.bind(&SocketAddr::new(client, 0).into())?;
        }
        socket.connect_timeout(&to.into(), patience())?;
        Ok(socket.into())
    }

    fn socket(&self, domain: Domain) -> io::Result<Socket> {
        let enter = |netns: &File| move_into_link_name_space(netns.as_fd(), Some(LinkNameSpaceType::Network));
        let home = File::open("/proc/thread-self/ns/net")?;
        enter(&self.netns)?;
        let socket = Socket::new(domain, Type::STREAM, None);
        enter(&home)?;
        // Accepted sockets inherit this.
        socket.and_then(|socket| socket.set_tcp_nodelay(true).map(|()| socket))
    }
}

impl Mesh {
    fn member_behind(&mut self, dialled: SocketAddr) -> Option<SocketAddr> {
        let Some(backends) = self.services.get_mut(&dialled) else {
            return self.members.contains(&dialled.ip()).then_some(dialled);
        };
        let backend = backends.pop_front()?;
        backends.push_back(backend);
        Some(backend)
    }
}

fn relay(near: &TcpStream, far: &TcpStream) {
    // Either side may reset its connection, which ends the other's too.
    let pour = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = io::copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Write);
    };
    thread::scope(|scope| {
        scope.spawn(|| pour(near, far));
        pour(far, near);
    });
}
