//! The traffic program's servers: a thread for each socket.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, OnceLock};
use std::thread;

use parking_lot::Mutex;
use socket2::Socket;

use super::program::BUFFER;
use super::protocol::{Greeting, Serve, Served};
use super::{client, dns};
use crate::Must;

const BACKLOG: i32 = 4096;

#[derive(Default)]
pub(super) struct Servers {
    served: Mutex<Served>,
    released: OnceLock<()>,
}

impl Servers {
    pub(super) fn served(&self) -> Served {
        *self.served.lock()
    }

    pub(super) fn release(&self) {
        self.released.get_or_init(|| ());
    }

    pub(super) fn tcp(self: &Arc<Self>, socket: Socket, serve: Serve) -> io::Result<u16> {
        socket.listen(BACKLOG)?;
        let listener = TcpListener::from(socket);
        let port = listener.local_addr()?.port();
        let servers = Arc::clone(self);
        thread::spawn(move || {
            loop {
                let (stream, peer) = listener.accept().must("accept a connection");
                servers.served.lock().accepted += 1;
                let is_in_turn = matches!(serve, Serve::GreetInTurn(_));
                let (servers, serve) = (Arc::clone(&servers), serve.clone());
                let attend = move || {
                    // Clients reset their connections on purpose.
                    let _ = servers.converse(stream, peer, &serve);
                    servers.served.lock().closed += 1;
                };
                if is_in_turn { attend() } else { drop(thread::spawn(attend)) }
            }
        });
        Ok(port)
    }

    pub(super) fn udp(self: &Arc<Self>, socket: Socket, serve: Serve) -> io::Result<u16> {
        let socket = UdpSocket::from(socket);
        let port = socket.local_addr()?.port();
        let servers = Arc::clone(self);
        thread::spawn(move || servers.answer_datagrams(&socket, &serve).must("serve UDP"));
        Ok(port)
    }

    fn converse(&self, mut stream: TcpStream, peer: SocketAddr, serve: &Serve) -> io::Result<()> {
        stream.set_nodelay(true)?;
        match serve {
            Serve::Greet(tag) => stream.write_all(Greeting::line(peer, tag).as_bytes())?,
            Serve::GreetInTurn(tag) => {
                stream.write_all(Greeting::line(peer, tag).as_bytes())?;
                return io::copy(&mut stream, &mut io::sink()).map(drop);
            }
            Serve::Send(bytes) => {
                client::send(&stream, *bytes)?;
                stream.shutdown(Shutdown::Write)?;
            }
            Serve::HeldSink => *self.released.wait(),
            Serve::Echo | Serve::Sink | Serve::Resolve(_) => {}
        }
        let mut buffer = vec![0; BUFFER];
        loop {
            let size = stream.read(&mut buffer)?;
            if size == 0 {
                return Ok(());
            }
            self.served.lock().bytes += size as u64;
            if matches!(serve, Serve::Greet(_) | Serve::Echo) {
                stream.write_all(&buffer[..size])?;
            }
        }
    }

    fn answer_datagrams(&self, socket: &UdpSocket, serve: &Serve) -> io::Result<()> {
        if matches!(serve, Serve::HeldSink) {
            self.released.wait();
        }
        let mut buffer = vec![0; BUFFER];
        loop {
            let (size, peer) = socket.recv_from(&mut buffer)?;
            {
                let mut served = self.served.lock();
                served.datagrams += 1;
                served.bytes += size as u64;
            }
            match serve {
                Serve::Greet(tag) | Serve::GreetInTurn(tag) => {
                    socket.send_to(Greeting::line(peer, tag).as_bytes(), peer)?
                }
                Serve::Echo => socket.send_to(&buffer[..size], peer)?,
                Serve::Send(bytes) => socket.send_to(&buffer[..BUFFER.min(*bytes as usize)], peer)?,
                Serve::Resolve(addresses) => {
                    socket.send_to(&dns::answer(&buffer[..size], addresses), peer)?
                }
                Serve::Sink | Serve::HeldSink => 0,
            };
        }
    }
}
