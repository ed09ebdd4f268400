//! The watchers against real cgroups and a real containerd.
#![cfg(test)]

mod cgroups;
mod containerd;

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use podwire_directory::{CgroupTree, Naming, SharedDirectory, Watchers, watch};
use podwire_lab::{Lab, Node, patience, wait_for, wait_until};
use podwire_model::{Health, Identity, Kind, Timestamp};
use tokio::runtime::Runtime;

/// A directory of one node of a lab.
struct Watched {
    directory: SharedDirectory,
    watchers: Option<Watchers>,
    runtime: Runtime,
}

impl Watched {
    fn start(node: &Node) -> Self {
        Self::with_cgroups(node, node.cgroup_dir())
    }

    fn with_cgroups(node: &Node, cgroups: &Path) -> Self {
        let runtime = Runtime::new().unwrap();
        let socket = node.path("/run/containerd/containerd.sock");
        let (directory, watchers) = runtime.block_on(watch(CgroupTree::find(Some(cgroups)), Some(socket)));
        Self { directory, watchers: Some(watchers), runtime }
    }

    fn settled(&self, ask: impl Fn() -> Naming<Option<Arc<Identity>>>) -> Option<Identity> {
        let naming = wait_for("a settled answer", || {
            Some(ask()).filter(Naming::is_settled).or_else(|| {
                self.directory.request_refresh();
                None
            })
        });
        naming.into_inner().as_deref().cloned()
    }

    fn owner(&self, cgroup: u64) -> Option<Identity> {
        let seen = now();
        self.settled(|| self.directory.read().cgroup(cgroup, seen))
    }

    fn holder(&self, ip: impl Into<IpAddr>, at: Timestamp) -> Option<String> {
        let ip = ip.into();
        self.settled(|| self.directory.read().holder(ip, at)).map(|pod| pod.name.unwrap_or("unknown".into()))
    }
}

/// Rounded up, so that it is after all that the test has done.
fn now() -> Timestamp {
    Timestamp::from(SystemTime::now()) + Duration::from_millis(1)
}

fn inode(folder: impl AsRef<Path>) -> u64 {
    folder.as_ref().metadata().unwrap().ino()
}
