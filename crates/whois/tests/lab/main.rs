//! The library against real NAT and containerd. The truth is what the far side saw.
#![allow(clippy::unwrap_used, reason = "a test that breaks should stop")]

mod connections;
mod example;
mod faults;
mod reuse;

use std::net::SocketAddr;
use std::time::Duration;

use example::example;
use podwire_lab::{Lab, Listen, Node, Serve, Traffic, patience};
use podwire_whois::{Config, Error, ErrorKind, Pod, Protocol, Resolver};
use tokio::runtime::Runtime;

podwire_lab::helpers!(example);

/// The table of the thread that reads it. `/proc/net` is that of the test's main thread.
const PROCFS: &str = "/proc/thread-self/net/nf_conntrack";

/// A resolver in a node's network.
struct Asker<'node> {
    node: &'node Node,
    resolver: Resolver,
    runtime: Runtime,
}

impl<'node> Asker<'node> {
    fn open(node: &'node Node, config: Config) -> Result<Self, Error> {
        node.in_netns(|| {
            let runtime = Runtime::new().unwrap();
            Ok(Self { node, resolver: runtime.block_on(Resolver::open(config, patience()))?, runtime })
        })
    }

    fn over_netlink(node: &'node Node) -> Self {
        Self::open(node, config(node)).unwrap()
    }

    /// Over netlink, and from the kernel's file.
    fn both(node: &'node Node) -> [Self; 2] {
        [Self::over_netlink(node), Self::open(node, config(node).conntrack_file(PROCFS)).unwrap()]
    }

    fn ask(&self, protocol: Protocol, ends: Ends, deadline: Duration) -> Result<Pod, ErrorKind> {
        let resolved = self.resolver.resolve(protocol, ends.0, ends.1, deadline);
        self.node.in_netns(|| self.runtime.block_on(resolved)).map_err(|error| error.kind())
    }

    fn tcp(&self, ends: Ends) -> Result<Pod, ErrorKind> {
        self.ask(Protocol::Tcp, ends, patience())
    }

    fn name(&self, ends: Ends) -> Result<String, ErrorKind> {
        self.tcp(ends).map(|pod| pod.name)
    }
}

/// Ours and theirs.
type Ends = (SocketAddr, SocketAddr);

fn config(node: &Node) -> Config {
    Config::new(node.runtime().socket())
}

/// Greets on port 80, over TCP and UDP.
fn greeter(lab: &Lab) -> Traffic {
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::Dual(80), Serve::greet("outside"));
    server.serve_udp(Listen::Dual(80), Serve::greet("outside"));
    server
}

/// Opens a connection that lasts as long as `client`.
fn connect(client: &Traffic, to: SocketAddr) -> Ends {
    (client.connect(to).greeting().peer, to)
}
