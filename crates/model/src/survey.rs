//! The sockets that exist at one moment, as the kernel lists them.

use std::net::IpAddr;
use std::num::NonZeroU64;

use crate::{Party, Program, Tuple};

/// The sockets of a set of processes.
#[derive(Debug, Default)]
pub struct Survey {
    pub sockets: Vec<Socket>,
    /// The cgroup and the process of each raw or ping socket. sock_diag does not list those.
    pub portless: Vec<(u64, Process)>,
    /// Why some namespace could not be read, in which case sockets may be missing.
    pub trouble: Option<String>,
}

/// A TCP or UDP socket.
#[derive(Clone, Debug)]
pub struct Socket {
    pub cookie: u64,
    pub cgroup: u64,
    /// Its network namespace's cookie. Absent before Linux 5.14.
    pub netns: Option<NonZeroU64>,
    /// From the local end to the remote one.
    pub tuple: Tuple,
    pub usage: SocketUse,
    /// Absent for a socket that is closing or has not been accepted, and if owners were not asked for.
    pub process: Option<Process>,
}

/// What a socket is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketUse {
    /// Listening, or UDP with no fixed peer.
    Waiting,
    Connecting,
    Connected(Opener),
}

/// Which end began a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opener {
    Local,
    Remote,
    Unknown,
}

/// A running process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    pub program: Program,
}

impl Process {
    pub fn sign(&self, owner: &mut Party) {
        (owner.pid, owner.process, owner.program) =
            (Some(self.pid), Some(self.name.as_str().into()), self.program.clone());
    }
}

/// A network namespace, and who lives in it.
#[derive(Clone, Debug)]
pub struct Residence {
    pub netns: NonZeroU64,
    pub addresses: Vec<IpAddr>,
    /// Those of its processes.
    pub cgroups: Vec<u64>,
}
