//! The `process_*` families that every Prometheus client has.

use std::fs;

use rustix::process::{Resource, getrlimit};

use super::text::Page;

/// The unit of times in `/proc`, on every architecture that we run on.
const TICKS_A_SECOND: f64 = 100.0;

/// Leaves out what `/proc` does not give.
pub(super) fn describe(page: &mut Page) {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let number_after = |text: &str, name: &str| {
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<f64>().ok())
    };
    let (stat, status) = (read("/proc/self/stat"), read("/proc/self/status"));
    // Fields are numbered as in proc(5). The second is the name, which may hold anything.
    let seconds = |field: usize| {
        let ticks = stat.rsplit_once(')')?.1.split_whitespace().nth(field - 3)?;
        Some(ticks.parse::<f64>().ok()? / TICKS_A_SECOND)
    };
    if let Some((user, system)) = seconds(14).zip(seconds(15)) {
        page.family("counter", ("cpu_seconds_total", "User and system CPU time."), [("", user + system)]);
    }
    let started =
        number_after(&read("/proc/stat"), "btime").zip(seconds(22)).map(|(boot, after)| boot + after);
    let open = fs::read_dir("/proc/self/fd").ok().map(|entries| entries.count() as f64);
    for (family, value) in [
        (("start_time_seconds", "When the process started, in Unix time."), started),
        (
            ("resident_memory_bytes", "Resident memory."),
            number_after(&status, "VmRSS:").map(|kib| kib * 1024.0),
        ),
        (
            ("virtual_memory_bytes", "Virtual memory."),
            number_after(&status, "VmSize:").map(|kib| kib * 1024.0),
        ),
        (("open_fds", "Open file descriptors."), open),
        (("max_fds", "The limit on them."), getrlimit(Resource::Nofile).current.map(|limit| limit as f64)),
    ] {
        if let Some(value) = value {
            page.gauge(family, value);
        }
    }
}
