//! Where the programs of Kubernetes are, and whose turn it is to run a whole cluster.

use std::env;
use std::path::PathBuf;

use parking_lot::{Condvar, Mutex};

use crate::requirements::require;
use crate::{Host, Must, Process, has_programs, tools};

pub(crate) const CONTROL_PLANE: [&str; 3] = ["etcd", "kube-apiserver", "kubectl"];
pub(crate) const CLUSTER: [&str; 6] =
    ["kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy", "coredns", "helm"];

#[track_caller]
pub(crate) fn available(programs: &[&str]) -> bool {
    let missing: Vec<_> = programs.iter().copied().filter(|name| find(name).is_none()).collect();
    let reason = format!(
        "it needs {}: put them on the PATH, or install micromamba and run scripts/setup.sh kubernetes",
        missing.join(", ")
    );
    require(missing.is_empty(), &reason) && has_programs(&["openssl"])
}

/// Set-up installs the whole set when the PATH lacks any of it, so that set comes first: its versions agree.
fn find(program: &str) -> Option<PathBuf> {
    let installed = tools::unpacked().map(|tools| tools.join("kubernetes/bin"));
    // sudo replaces the PATH, so scripts/as-root.sh passes the user's on under another name.
    let path = env::var_os("PODWIRE_LAB_PATH").or_else(|| env::var_os("PATH")).unwrap_or_default();
    let dirs = installed.into_iter().chain(env::split_paths(&path));
    dirs.map(|dir| dir.join(program)).find(|path| path.is_file())
}

#[track_caller]
pub(super) fn path(program: &str) -> PathBuf {
    find(program).ok_or("run scripts/setup.sh kubernetes").must(format_args!("find {program}"))
}

/// Starts one of them. `flags` are split at white space.
#[track_caller]
pub(super) fn spawn(host: &Host, program: &str, flags: &str) -> Process {
    let name = format!("{program} on {}", host.name);
    Process::spawn(&name, host.command(path(program)).args(flags.split_whitespace()))
}

static TAKEN: Mutex<bool> = Mutex::new(false);
static FREED: Condvar = Condvar::new();

/// The right to run a whole cluster. Two at once would starve each other on a small machine.
pub(crate) struct Turn(());

impl Turn {
    /// Waits for the tests before this one, all of whose own waits are bounded.
    pub(crate) fn take() -> Self {
        let mut taken = TAKEN.lock();
        FREED.wait_while(&mut taken, |taken| *taken);
        *taken = true;
        Self(())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *TAKEN.lock() = false;
        FREED.notify_one();
    }
}
