//! An ident client on the outside.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};

use podwire_lab::{Host, Lab, patience};

pub(crate) struct Asker(TcpStream);

/// What the node says of the greeter's connection with `seen`.
pub(crate) fn ident(lab: &Lab, seen: SocketAddr) -> String {
    Asker::connect(lab.outside(), seen.ip()).ask(seen.port(), 80)
}

impl Asker {
    pub(crate) fn connect(from: &Host, node: impl Into<IpAddr>) -> Self {
        let server = SocketAddr::new(node.into(), 113);
        let stream = from.in_netns(|| TcpStream::connect_timeout(&server, patience())).unwrap();
        stream.set_read_timeout(Some(patience())).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream)
    }

    /// What follows the ports, which real clients do not check.
    #[track_caller]
    pub(crate) fn ask(&mut self, ours: u16, theirs: u16) -> String {
        let line = self.send(&format!("{ours},{theirs}\r\n")).read();
        let reply =
            line.strip_prefix(&format!("{ours},{theirs}:")).and_then(|rest| rest.strip_suffix("\r\n"));
        assert!(reply.is_some(), "{ours},{theirs} got {line:?}");
        reply.unwrap().to_owned()
    }

    pub(crate) fn send(&mut self, text: &str) -> &mut Self {
        self.0.write_all(text.as_bytes()).unwrap();
        self
    }

    /// One read of 128 bytes, as the strictest clients make. Empty if the server has closed.
    pub(crate) fn read(&mut self) -> String {
        let mut buffer = [0; 128];
        let length = match self.0.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::ConnectionReset => 0,
            read => read.unwrap(),
        };
        String::from_utf8(buffer[..length].to_vec()).unwrap()
    }
}
