//! Finds the sockets that exist now, in every network namespace that some given processes are in.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use podwire_model::survey::{Opener, Process, Socket, SocketUse, Survey};
use podwire_model::{Proto, Tuple};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::diag::{self, DiagSocket};
use crate::namespace::netns_cookie;
use crate::process::{find_process, sockets_of};

/// Linux picks a client's port from here up, unless it is configured otherwise.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// Lists every socket in the namespaces of `processes`, each of which is a pid and a cgroup id.
pub fn survey_sockets(processes: &[(u32, u64)]) -> Survey {
    take(processes, &HashMap::new())
}

/// Lists the sockets that they hold or that are in their cgroups, with each one's process. That takes
/// a walk over all their descriptors.
pub fn survey_with_owners(processes: &[(u32, u64)]) -> Survey {
    let mut holders = HashMap::new();
    let mut portless = Vec::new();
    for &(pid, cgroup) in processes {
        let Some(process) = find_process(pid) else { continue };
        for (inode, descriptor) in sockets_of(pid) {
            if is_portless(&descriptor) {
                portless.push((cgroup, process.clone()));
            }
            holders.entry(inode).or_insert_with(|| process.clone());
        }
    }
    let mut survey = Survey { portless, ..take(processes, &holders) };
    // A socket stays in the cgroup where it was made, which its process may have left.
    let cgroups: HashSet<u64> = processes.iter().map(|(_, cgroup)| *cgroup).collect();
    survey.sockets.retain(|socket| socket.process.is_some() || cgroups.contains(&socket.cgroup));
    survey
}

fn take(processes: &[(u32, u64)], holders: &HashMap<u32, Process>) -> Survey {
    let mut survey = Survey::default();
    let mut visited = HashSet::new();
    for (pid, _) in processes {
        let path = format!("/proc/{pid}/ns/net");
        match list_once(&path, &mut visited) {
            Ok((netns, sockets)) => add_namespace(&mut survey, netns, sockets, holders),
            Err(error) => survey.trouble = Some(format!("cannot list the sockets in {path}: {error}")),
        }
    }
    survey
}

fn add_namespace(
    survey: &mut Survey,
    netns: Option<NonZeroU64>,
    sockets: Vec<DiagSocket>,
    holders: &HashMap<u32, Process>,
) {
    let listeners: HashSet<_> =
        sockets.iter().filter(|s| s.state == diag::LISTEN).map(|s| s.tuple.src.port).collect();
    survey.sockets.extend(sockets.into_iter().filter_map(|socket| {
        Some(Socket {
            cookie: socket.cookie,
            cgroup: socket.cgroup?,
            netns,
            tuple: socket.tuple,
            usage: usage(&socket, listeners.contains(&socket.tuple.src.port)),
            process: holders.get(&socket.inode).cloned(),
        })
    }));
}

fn usage(socket: &DiagSocket, port_has_listener: bool) -> SocketUse {
    let Tuple { src, dst, proto } = socket.tuple;
    if dst.port == Some(0) {
        return SocketUse::Waiting;
    }
    if socket.state == diag::SYN_SENT {
        return SocketUse::Connecting;
    }
    let ephemeral = |port| port >= Some(FIRST_EPHEMERAL_PORT);
    SocketUse::Connected(match socket.connected_itself {
        Some(true) => Opener::Local,
        Some(false) => Opener::Remote,
        None if proto == Proto::TCP && port_has_listener => Opener::Remote,
        None if ephemeral(src.port) && !ephemeral(dst.port) => Opener::Local,
        None => Opener::Unknown,
    })
}

/// Nothing for a namespace that has been visited, or whose process has ended.
fn list_once(path: &str, visited: &mut HashSet<u64>) -> io::Result<(Option<NonZeroU64>, Vec<DiagSocket>)> {
    let namespace = match File::open(path) {
        // The kernel also says "permission denied" of a process that is just exiting.
        Err(_) if !Path::new(path).is_symlink() => return Ok(Default::default()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Default::default()),
        other => other?,
    };
    if !visited.insert(namespace.metadata()?.ino()) {
        return Ok(Default::default());
    }
    // A thread of its own, so that no other work ever runs in a workload's namespace.
    let visit = std::thread::Builder::new().name("survey".into()).spawn(move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        Ok((netns_cookie(), diag::list()?))
    })?;
    visit.join().unwrap_or_else(|_| Err(io::Error::other("the survey's thread failed")))
}

fn is_portless(descriptor: &Path) -> bool {
    let mut name = [0; 32];
    rustix::fs::getxattr(descriptor, "system.sockprotoname", &mut name[..]).is_ok()
        && (name.starts_with(b"RAW") || name.starts_with(b"PING"))
}
