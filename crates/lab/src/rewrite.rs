//! A Service with no NAT: its address is rewritten at `connect()`, as Cilium and Calico's eBPF mode do.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use aya::Ebpf;
use aya::programs::{CgroupAttachMode, CgroupSockAddr};
use rustix::fs::MemfdFlags;

use crate::{Host, Must};

/// An eBPF program on one host's cgroup.
#[must_use = "dropping this detaches the program"]
pub struct Rewrite {
    _loaded: Ebpf,
}

impl Host {
    /// Makes this host's programs reach `to` when they connect to `from`. Both are IPv4. It needs clang.
    #[track_caller]
    pub fn rewrite_connects(&self, from: SocketAddr, to: SocketAddr) -> Rewrite {
        let defines = |name, address| {
            let SocketAddr::V4(address) = address else { panic!("{address} is not IPv4") };
            let (ip, port) = (u32::from_ne_bytes(address.ip().octets()), address.port().to_be());
            format!("-D{name}_IP={ip}u -D{name}_PORT={port}")
        };
        let object = rustix::fs::memfd_create("rewrite", MemfdFlags::CLOEXEC).must("make a file in memory");
        let path = format!("/proc/{}/fd/{}", std::process::id(), object.as_raw_fd());
        // Debian keeps asm/types.h under the architecture's own folder.
        let compile = format!(
            r#"printf %s "$0" | clang -target bpf -O2 -idirafter /usr/include/{}-linux-gnu {} {} -xc -c - -o - >{path}"#,
            std::env::consts::ARCH,
            defines("FROM", from),
            defines("TO", to),
        );
        self.run("sh", &["-c", &compile, include_str!("rewrite.c")]);

        let mut loaded = Ebpf::load(&fs::read(path).must("read the rewrite")).must("parse the rewrite");
        let program = loaded.program_mut("rewrite").expect("the object has this program");
        let program: &mut CgroupSockAddr = program.try_into().must("take the rewrite as a connect hook");
        program.load().must("load the rewrite");
        let cgroup = File::open(self.cgroup_dir()).must("open a cgroup");
        program.attach(cgroup, CgroupAttachMode::Single).must("attach the rewrite");
        Rewrite { _loaded: loaded }
    }
}
