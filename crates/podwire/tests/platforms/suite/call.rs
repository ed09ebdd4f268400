//! A conversation with a greeting server, over any kind of socket.

use std::net::SocketAddr;

use podwire_lab::{Connection, Greeting, Host, Listen, Proto, Traffic, Udp};
use serde_json::{Value, json};

use super::in_family;

/// A data plane hooks `connect()` and `sendmsg()` apart, so UDP is tried both ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Socket {
    Tcp,
    Udp,
    ConnectedUdp,
}

pub(super) struct Call {
    pub socket: Socket,
    pub local: SocketAddr,
    pub dialled: SocketAddr,
    pub greeting: Greeting,
    open: Open,
}

enum Open {
    Tcp(Connection),
    Udp(Udp),
}

impl Socket {
    pub(super) const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::ConnectedUdp];

    pub(super) fn proto(self) -> Proto {
        if self == Self::Tcp { Proto::Tcp } else { Proto::Udp }
    }

    pub(super) fn proto_name(self) -> &'static str {
        if self == Self::Tcp { "tcp" } else { "udp" }
    }
}

impl Call {
    /// Has `process`, which runs on `host`, call from `port`, or from any if that is 0.
    #[track_caller]
    pub(super) fn open(host: &Host, process: &Traffic, port: u16, way: (Socket, SocketAddr)) -> Self {
        let (socket, dialled) = way;
        if socket == Socket::Tcp {
            let connection = process.connect_from(port, dialled);
            let (local, greeting) = (connection.local(), connection.greeting());
            return Self { socket, local, dialled, greeting, open: Open::Tcp(connection) };
        }
        let udp = process.udp(if dialled.is_ipv4() { Listen::V4(port) } else { Listen::V6(port) });
        if socket == Socket::ConnectedUdp {
            udp.connect(dialled);
        }
        let local = in_family(host, udp.port(), dialled.ip());
        Self { socket, local, dialled, greeting: udp.ask(dialled), open: Open::Udp(udp) }
    }

    /// What finds the caller's record.
    pub(super) fn near_end(&self) -> Value {
        json!({"proto": self.socket.proto_name(), "direction": "out", "local": self.local})
    }

    /// What finds the record of the server, which listens at `address`.
    pub(super) fn far_end(&self, address: SocketAddr) -> Value {
        let remote = self.greeting.peer;
        json!({"proto": self.socket.proto_name(), "direction": "in", "local": address, "remote": remote})
    }

    /// Sends and receives some more. No packet is large enough to be segmented, so nftables counts as the wire does.
    pub(super) fn talk(&self) {
        match &self.open {
            Open::Tcp(connection) => _ = connection.round_trips(10, 1000),
            Open::Udp(udp) => {
                udp.send(self.dialled, 700);
                assert_eq!(udp.receive().1, self.dialled, "the reply must come from the address dialled");
            }
        }
    }

    pub(super) fn close(self) {
        match self.open {
            Open::Tcp(connection) => _ = connection.finish(),
            Open::Udp(udp) => udp.close(),
        }
    }
}
