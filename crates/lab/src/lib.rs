//! Test hosts for podwire: namespaces, containerd and Kubernetes, with no link to the machine's network.
//!
//! ```no_run
//! use podwire_lab::{Lab, Listen, Serve};
//!
//! let Some(lab) = Lab::start_with_containerd() else { return };
//! let node = lab.node().with_containerd().start();
//! let pod = node.pod("shop", "cart").start();
//!
//! let server = lab.outside().traffic("server");
//! server.serve_tcp(Listen::Dual(80), Serve::greet("outside"));
//! let seen = pod.traffic("client").connect(lab.outside().v4(80)).greeting().peer;
//! assert_eq!(seen.ip(), node.ipv4());
//! ```
//!
//! | Host | IPv4 | IPv6 |
//! |---|---|---|
//! | outside, which is also the switch | `192.0.2.1` | `2001:db8::1` |
//! | the control plane | `192.0.2.2` | `2001:db8::2` |
//! | node N | `192.0.2.1N` | `2001:db8::1N` |
//! | its pods | `10.244.N.0/24` | `fd00:244:N::/64` |
//! | its guest G | `10.10N.G.2` | `fd00:10N:G::2` |
//! | Services, or a test's own DNAT rules | `10.96.0.0/24` | `fd00:96::/112` |
//!
//! This crate is internal, and is never shipped.
#![forbid(unsafe_code)]
#![allow(clippy::panic, clippy::expect_used, reason = "a lab that breaks must fail the test that uses it")]

mod cgroup;
mod cri;
mod engines;
mod guest;
mod helper;
mod host;
mod kubernetes;
mod lab;
mod long_path;
mod node;
mod pinned;
mod planes;
mod platforms;
mod pod;
mod process;
mod receivers;
mod record;
mod requirements;
mod runtime;
mod s3;
mod servers;
mod sshd;
mod tools;
mod traffic;
mod visitor;
mod wait;
mod ztunnel;

pub use engines::{cni_plugins, engine};
pub use guest::{Guest, GuestBuilder};
pub use helper::{Helper, HelperFn, helper_main};
pub use host::{Host, Proto};
pub use kubernetes::{
    Authority, Bound, Certificate, Cluster, ClusterBuilder, ClusterPod, ControlPlane, ControlPlaneBuilder,
    Flannel, ProxyMode, route_pods,
};
pub use lab::Lab;
pub use long_path::LongPath;
pub use node::{CgroupView, Node, NodeBuilder};
pub use pinned::Pinned;
pub use planes::{AmbientMesh, Attach, Cilium, CiliumBuilder, Eni, SnatMaps, SocketBalancer, Vpc};
pub use platforms::platform_programs;
pub use pod::{Pod, PodBuilder};
pub use process::{Output, Process};
pub use receivers::Receivers;
pub use requirements::{full, has_programs, in_throwaway_vm, skip};
pub use runtime::{Runtime, RuntimeKind};
pub use rustix::process::Signal;
pub use s3::S3;
pub use servers::Servers;
pub use sshd::Sshd;
pub use traffic::{
    Attempt, Connection, Flood, FloodKind, Greeting, Listen, Outcome, Serve, Served, Traffic, Udp, Visit,
};
pub use visitor::Visitor;
pub use wait::{patience, wait_for, wait_longer_for, wait_until};
pub use ztunnel::{Mesh, Ztunnel};

/// Panics with what the lab was trying to do, and why it could not.
trait Must<T> {
    fn must(self, action: impl std::fmt::Display) -> T;
}

impl<T, E: std::fmt::Display> Must<T> for Result<T, E> {
    #[track_caller]
    fn must(self, action: impl std::fmt::Display) -> T {
        match self {
            Ok(value) => value,
            Err(error) => panic!("the lab could not {action}: {error}"),
        }
    }
}
