//! What /proc says about a process.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use podwire_model::Program;
use podwire_model::survey::Process;

/// The inode of the first pid namespace, which the kernel fixes.
const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// Whether the pids that eBPF reports can be looked up in our /proc.
pub fn shares_the_nodes_pids() -> bool {
    fs::metadata("/proc/self/ns/pid").is_ok_and(|namespace| namespace.ino() == INITIAL_PID_NAMESPACE)
}

pub fn process_name(pid: u32) -> Option<String> {
    let comm = fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(String::from_utf8_lossy(comm.strip_suffix(b"\n").unwrap_or(&comm)).into_owned())
}

pub(crate) fn find_process(pid: u32) -> Option<Process> {
    let name = process_name(pid)?;
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let user = String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| line.strip_prefix("Uid:")?.split_whitespace().next()?.parse().ok());
    let exe = fs::read_link(format!("/proc/{pid}/exe")).ok().map(|path| Program::exe_of(&path));
    Some(Process { pid, name, program: Program::new(user, exe) })
}

/// The inode of each socket that a process holds, and the path of its descriptor.
pub(crate) fn sockets_of(pid: u32) -> impl Iterator<Item = (u32, PathBuf)> {
    fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().filter_map(|descriptor| {
        let path = descriptor.ok()?.path();
        let target = fs::read_link(&path).ok()?;
        Some((target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()?, path))
    })
}
