//! What kind of run this is, and whether the machine can take a test.

use std::io::Write;

use rustix::fs::Access;
use rustix::thread::CapabilitySet;

use crate::cgroup::Cgroup;
use crate::tools;

/// Whether this is `make test-full`, where tests use their full counts.
pub fn full() -> bool {
    is_set("PODWIRE_FULL")
}

/// Whether the machine exists for this run alone. Only then may a test attach to its true root cgroup.
pub fn in_throwaway_vm() -> bool {
    is_set("PODWIRE_LAB_VM")
}

/// Reports that the calling test is about to return early. In CI, fails it instead.
#[track_caller]
pub fn skip(reason: &str) {
    assert!(!is_set("CI"), "this test cannot be skipped in CI, but {reason}");
    report_skip(reason);
}

pub(crate) fn report_skip(reason: &str) {
    let thread = std::thread::current();
    let line = format!("SKIPPED {}: {reason}\n", thread.name().unwrap_or("a test"));
    // libtest hides `eprintln!` in a test that passes, but not a direct write.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Whether the lab's hosts can run all of `programs`. If not, reports a [`skip`].
#[must_use]
#[track_caller]
pub fn has_programs(programs: &[&str]) -> bool {
    let missing: Vec<_> = programs.iter().copied().filter(|name| tools::find(name).is_none()).collect();
    require(missing.is_empty(), &format!("it needs {}: run scripts/setup.sh lab", missing.join(", ")))
}

#[track_caller]
pub(crate) fn can_make_hosts() -> bool {
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN;
    let privileged = rustix::process::geteuid().is_root()
        && rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(needed));
    let writable = Cgroup::own().is_some_and(|own| rustix::fs::access(own.dir(), Access::WRITE_OK).is_ok());
    require(privileged, "it needs root, with CAP_SYS_ADMIN and CAP_NET_ADMIN: use `make test`")
        && require(writable, "it needs a writable cgroup2 mount")
        && has_programs(&["ip", "nft", "nsenter", "unshare", "flock", "setsid", "mount"])
}

#[track_caller]
pub(crate) fn can_run_containerd() -> bool {
    has_programs(&["containerd", "containerd-shim-runc-v2", "ctr", "runc", "busybox", "iptables", "tar"])
        && require(tools::cni_plugins().is_some(), "it needs the CNI plugins: run scripts/setup.sh lab")
}

#[track_caller]
pub(crate) fn require(met: bool, reason: &str) -> bool {
    if !met {
        skip(reason);
    }
    met
}

pub(crate) fn is_set(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| value == "1" || value == "true")
}
