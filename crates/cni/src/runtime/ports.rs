//! Refuses a host port that is taken, before any plugin runs, and frees one that only the dead hold.

use std::io::ErrorKind::AddrInUse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::collect::Liveness;
use super::detach::Mode;
use super::leaks::Removal;
use super::{Runtime, suspects};
use crate::driver::{self, Entry};
use crate::error::Kernel;
use crate::journal::Plan;
use crate::nftables::Nftables;
use crate::remains::mapped::{self, ServiceAddresses};
use crate::state::Workload;
use crate::{Error, ErrorKind, Port, Protocol, Result, remains};

/// For a holder that is being attached or detached right now.
const BUSY_HOLDER: Duration = Duration::from_secs(2);

impl Runtime {
    /// `record` writes the plans to the journal, where the next claimant will find them.
    pub(super) fn claim_ports(
        &self,
        workload: &mut Workload,
        plans: &[Plan],
        record: impl FnOnce(&mut Workload) -> Result<()>,
    ) -> Result<()> {
        let ports: Vec<_> = plans.iter().flat_map(|plan| plan.ports.iter().copied()).collect();
        if ports.is_empty() {
            return record(workload);
        }
        let mut evicted = Vec::new();
        let _lock = loop {
            let lock = self.state.lock_ports()?;
            let Some((port, holder)) = self.holder_of(&ports)? else { break lock };
            drop(lock);
            if holder == workload.id || evicted.contains(&holder) || !self.evict_if_dead(&holder)? {
                return Err(taken(&port, &format!("is mapped to {holder}; detach that, or use another")));
            }
            evicted.push(holder);
        };
        // After a flush, the ports of the driver's workloads would look free. Its own ADD sees to that.
        if plans.iter().any(|plan| !plan.ports.is_empty() && !plan.network.is_built_in()) {
            driver::restore_all(None).err().into_iter().for_each(|error| self.warn(error));
        }
        self.check_other_runtimes(&workload.id, &ports)?;
        if let Some(port) = ports.iter().find(|port| has_listener(port)) {
            return Err(taken(
                port,
                "has a program of the node listening on it, which `ss -lptun` names; use another",
            ));
        }
        record(workload)?;
        ports.iter().try_for_each(|port| self.state.claim(&workload.id, port))
    }

    fn holder_of(&self, ports: &[Port]) -> Result<Option<(Port, String)>> {
        for port in ports {
            for id in self.state.claimants(port)? {
                let Some(record) = self.state.read(&id)? else { continue };
                let mut theirs = record.members.iter().flat_map(|member| &member.plan.ports);
                // A damaged journal may have lost the port, while its rules still hold it.
                if record.members.is_empty() && record.is_damaged
                    || theirs.any(|theirs| theirs.overlaps(port))
                {
                    return Ok(Some((*port, id)));
                }
            }
        }
        Ok(None)
    }

    /// Returns whether anything of it was undone.
    fn evict_if_dead(&self, id: &str) -> Result<bool> {
        let Some(mut holder) = self.state.open(id, BUSY_HOLDER, self.config.timeout)? else {
            return Ok(false);
        };
        match self.liveness(&holder)? {
            Liveness::Alive => return Ok(!holder.exists),
            Liveness::Unfinished => self.finish_interrupted(&mut holder)?,
            Liveness::Dead(reason) => {
                self.warn(format_args!("detaching {id}, which holds a port, as {reason}"));
                self.remove_all(&mut holder, Mode::Strict)?;
            }
        }
        Ok(true)
    }

    /// With the reference `portmap` the older of two rules gets the traffic, and nobody is told.
    fn check_other_runtimes(&self, own_id: &str, ports: &[Port]) -> Result<()> {
        let mut kernel = Nftables::open().kernel()?;
        mapped::check(&mut kernel, ports, ServiceAddresses::Count)?;
        for (port, rival) in Entry::rivals(&mut kernel, ports)? {
            let [veth, id, _] = rival.owner();
            if !driver::remove_if_dead(veth)? {
                return Err(taken(
                    &port,
                    &format!("is mapped to {id}, a container of another runtime; use another"),
                ));
            }
        }
        if !remains::may_map(&mut kernel, ports)? {
            return Ok(());
        }
        let wanted = |trace: &remains::Trace| {
            ports.iter().find(|port| trace.port.is_some_and(|theirs| theirs.overlaps(port)))
        };
        let mut suspects = suspects::find(&self.reservation_folders()?, |trace| wanted(trace).is_some())?;
        self.remove_dead(&mut suspects, Some(own_id), Removal::Rules)?;
        for suspect in suspects {
            let Some(port) = suspect.traces.iter().find_map(wanted) else { continue };
            let id = suspect.id.as_deref().unwrap_or("a container");
            if !suspect.is_removed {
                return Err(taken(
                    port,
                    &format!(
                        "is mapped to {id} by another runtime ({}); use another",
                        suspect.evidence.join("; ")
                    ),
                ));
            }
            self.warn(format_args!(
                "removed the rules of {id}, which held the port {}: {}",
                port.host_side(),
                suspect.evidence.join("; ")
            ));
        }
        Ok(())
    }
}

fn taken(port: &Port, how: &str) -> Error {
    Error::new(ErrorKind::Conflict, format!("the host port {} {how}", port.host_side()))
}

/// A map would take that program's new connections: the node's own sshd's, say.
fn has_listener(port: &Port) -> bool {
    let kind = match port.proto {
        Protocol::Tcp => SocketType::STREAM,
        Protocol::Udp => SocketType::DGRAM,
        Protocol::Sctp => return false,
    };
    let bind = |ip: IpAddr| {
        let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        // For TCP this passes over closed connections, and not over listeners.
        sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
        if ip.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, true)?;
        }
        net::bind(&socket, &SocketAddr::new(ip, port.host))
    };
    let addresses = port
        .ip
        .map_or_else(|| vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()], |ip| vec![ip]);
    addresses.into_iter().any(|ip| bind(ip).is_err_and(|errno| errno.kind() == AddrInUse))
}
