//! What Cilium does on a node's root cgroup: Services at `connect()`, or the clearing of those hooks.

use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use aya::programs::{CgroupAttachMode, CgroupSockAddr};
use aya::{Ebpf, include_bytes_aligned};
use serde::Deserialize;

use crate::{Must, Node, Process, tools};

/// Each is the name of a program too.
const BALANCER_HOOKS: [&str; 8] =
    ["connect4", "connect6", "sendmsg4", "sendmsg6", "recvmsg4", "recvmsg6", "getpeername4", "getpeername6"];

/// As bpftool lists them.
const CLEARED_HOOKS: [&str; 13] = [
    "cgroup_inet4_connect",
    "cgroup_inet6_connect",
    "cgroup_udp4_sendmsg",
    "cgroup_udp6_sendmsg",
    "cgroup_udp4_recvmsg",
    "cgroup_udp6_recvmsg",
    "cgroup_inet4_getpeername",
    "cgroup_inet6_getpeername",
    "cgroup_inet4_bind",
    "cgroup_inet6_bind",
    "cgroup_inet4_post_bind",
    "cgroup_inet6_post_bind",
    "cgroup_inet_sock_release",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attach {
    /// As Cilium has since 1.14.
    Links,
    /// By `BPF_PROG_ATTACH` with no flags, as it did before. This needs bpftool.
    Exclusively,
}

/// Programs that put a backend in the place of a Service at `connect()` and `sendmsg()`, and the Service back
/// at `recvmsg()` and `getpeername()`.
#[must_use = "dropping this detaches the programs"]
pub struct SocketBalancer {
    loaded: Ebpf,
    cgroup: PathBuf,
    /// The hooks that no link holds, each with its program's id.
    exclusive: Vec<(&'static str, String)>,
}

impl Node {
    /// Starts Cilium's socket load balancing on the node's root cgroup. Fails where the kernel refuses a hook.
    pub fn balance_sockets(&self, attach: Attach) -> Result<SocketBalancer, String> {
        let object = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/sockets.o"));
        let loaded = Ebpf::load(object).must("load the socket balancer");
        let mut balancer =
            SocketBalancer { loaded, cgroup: self.cgroup_dir().to_owned(), exclusive: Vec::new() };
        BALANCER_HOOKS.into_iter().try_for_each(|hook| balancer.attach(hook, attach))?;
        Ok(balancer)
    }

    /// Starts as Cilium does with socket load balancing off: detaches every program from the root cgroup's hooks
    /// that it would have used, and fails on one that is held by a link. This needs bpftool.
    pub fn clear_socket_hooks(&self) -> Result<(), String> {
        #[derive(Deserialize)]
        struct Attached {
            id: u32,
            attach_type: String,
        }
        let listing = bpftool_cgroup("show", self.cgroup_dir(), &["--json"])?;
        // With nothing attached, some versions print nothing.
        let attached: Vec<Attached> = match listing.trim() {
            "" => Vec::new(),
            listing => serde_json::from_str(listing).must(format_args!("read {listing:?}")),
        };
        for Attached { id, attach_type: hook } in attached {
            if CLEARED_HOOKS.contains(&hook.as_str()) {
                bpftool_cgroup("detach", self.cgroup_dir(), &[&hook, "id", &id.to_string()])?;
            }
        }
        Ok(())
    }
}

impl SocketBalancer {
    /// Sends TCP and UDP for `address` to one of `backends`, which are of its family.
    pub fn add_service(&mut self, address: SocketAddr, backends: &[SocketAddr]) {
        super::add_service(&mut self.loaded, address, backends);
    }

    fn attach(&mut self, hook: &'static str, attach: Attach) -> Result<(), String> {
        let program = self.loaded.program_mut(hook).expect("the object has this program");
        let program: &mut CgroupSockAddr =
            program.try_into().must(format_args!("take {hook} as a socket hook"));
        program.load().must(format_args!("load {hook}"));
        if attach == Attach::Links {
            let cgroup = File::open(&self.cgroup).must("open a cgroup");
            // A link takes no flags, and always shares its hook.
            let link = program.attach(cgroup, CgroupAttachMode::Single);
            return link.map(drop).map_err(|error| format!("attach {hook}: {error:?}"));
        }
        let id = program.info().must("ask for a program's id").id().to_string();
        bpftool_cgroup("attach", &self.cgroup, &[hook, "id", &id])?;
        self.exclusive.push((hook, id));
        Ok(())
    }
}

impl Drop for SocketBalancer {
    fn drop(&mut self) {
        for (hook, id) in &self.exclusive {
            // They may have been cleared already, or have gone with the lab.
            let _ = bpftool_cgroup("detach", &self.cgroup, &[hook, "id", id]);
        }
    }
}

fn bpftool_cgroup(verb: &str, cgroup: &Path, args: &[&str]) -> Result<String, String> {
    let mut command = tools::script(r#"exec bpftool cgroup "$@""#);
    let output = Process::spawn("bpftool", command.arg(verb).arg(cgroup).args(args)).finish();
    if output.status.success() {
        Ok(output.stdout)
    } else {
        Err(format!("{verb} {}: {}{}", args.join(" "), output.stderr, output.stdout))
    }
}
