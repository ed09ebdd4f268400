//! A lab: the outside world, and the nodes that are plugged into it.

use std::fs::DirBuilder;
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::cgroup::Cgroup;
use crate::host::Namespaces;
use crate::kubernetes::programs::{self, Turn};
use crate::record::Record;
use crate::{ClusterBuilder, ControlPlaneBuilder, Host, Must, NodeBuilder, Process, requirements};

const OUTSIDE: (Ipv4Addr, Ipv6Addr) =
    (Ipv4Addr::new(192, 0, 2, 1), Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1));

/// One test's hosts. Dropping it ends every process on them and removes them.
pub struct Lab {
    outside: Host,
    _anchor: Process,
    pub(crate) cgroup: Cgroup,
    nodes: AtomicU8,
    files: String,
    record: Record,
    /// After the record, so that it is given up only once the lab has been removed.
    _turn: Option<Turn>,
}

impl Lab {
    /// A lab for bare nodes. Returns `None`, having reported a [`skip`](crate::skip), if it cannot run here.
    #[track_caller]
    pub fn start() -> Option<Self> {
        if !requirements::can_make_hosts() {
            return None;
        }
        let name = format!("{}-{:08x}", std::process::id(), random() as u32);
        let cgroup = Cgroup::own()?.child(&format!("podwire-lab-{name}"));
        let record = Record::create(&name, &cgroup);
        let files = format!("{}/files", record.dir().display());
        DirBuilder::new().mode(0o700).create(&files).must(format_args!("make {files}"));

        let home = cgroup.without_v1().child("outside").created();
        let (outside, anchor) = Host::create("outside".into(), home, Namespaces::Network, OUTSIDE, ("", &[]));
        outside.filter_bridges(false);
        // A bridge with no address of its own takes one from its ports, and changes it as they come.
        outside.ip(&format!(
            "link set lo up
             link add br0 address 02:00:00:00:00:01 type bridge mcast_snooping 0
             address add {}/24 dev br0
             address add {}/64 dev br0 nodad
             link set br0 up",
            OUTSIDE.0, OUTSIDE.1
        ));
        Some(Self { outside, _anchor: anchor, cgroup, nodes: AtomicU8::new(0), files, record, _turn: None })
    }

    /// Like [`Lab::start`], but also skips where containerd cannot run.
    #[track_caller]
    pub fn start_with_containerd() -> Option<Self> {
        if requirements::can_run_containerd() { Self::start() } else { None }
    }

    /// A lab for [`Lab::control_plane`]. Skips where etcd or the API server is missing.
    #[track_caller]
    pub fn start_with_control_plane() -> Option<Self> {
        if programs::available(&programs::CONTROL_PLANE) { Self::start() } else { None }
    }

    /// A lab for [`Lab::cluster`]. Skips where a part of Kubernetes is missing, and waits until no other test of
    /// this process has such a lab.
    #[track_caller]
    pub fn start_with_kubernetes() -> Option<Self> {
        if !programs::available(&[&programs::CONTROL_PLANE[..], &programs::CLUSTER].concat()) {
            return None;
        }
        let turn = Turn::take();
        Some(Self { _turn: Some(turn), ..Self::start_with_containerd()? })
    }

    /// Describes an API server with its etcd, and nothing else. A lab has one, or one cluster.
    pub fn control_plane(&self) -> ControlPlaneBuilder<'_> {
        ControlPlaneBuilder::new(self)
    }

    /// Describes a whole Kubernetes, with two nodes.
    pub fn cluster(&self) -> ClusterBuilder<'_> {
        ClusterBuilder::new(self)
    }

    /// A folder that goes with the lab, and has this path on every host and in the test itself.
    pub fn files(&self) -> &str {
        &self.files
    }

    /// The switch (`br0`, with a port named after each node) and the world beyond the nodes. It has no route
    /// to pods or guests, and its cgroup is under no node's.
    pub fn outside(&self) -> &Host {
        &self.outside
    }

    /// Describes the next node: `n1`, then `n2`, up to `n9`.
    pub fn node(&self) -> NodeBuilder<'_> {
        let number = self.nodes.fetch_add(1, Ordering::Relaxed) + 1;
        assert!(number <= 9, "a lab has addresses for nine nodes");
        NodeBuilder::new(self, number)
    }

    /// The cgroup2 directory that holds all of the lab's processes.
    pub fn cgroup_dir(&self) -> &Path {
        self.cgroup.dir()
    }

    /// The process that removes the lab if its owner is killed.
    pub fn watchdog_pid(&self) -> u32 {
        self.record.watchdog_pid()
    }
}

pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(())
}
