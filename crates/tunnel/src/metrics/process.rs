//! The `process_*` families that every Prometheus client has.

use std::fs;

use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use rustix::process::{Resource, getrlimit};

/// The unit of times in `/proc`, on every architecture that we run on.
const TICKS_A_SECOND: f64 = 100.0;

/// Leaves out what `/proc` does not give.
pub(super) fn register(registry: &mut Registry) {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let number_after = |text: &str, name: &str| {
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    let (stat, status) = (read("/proc/self/stat"), read("/proc/self/status"));
    // Fields are numbered as in proc(5). The second is the name, which may hold anything.
    let seconds = |field: usize| {
        let ticks = stat.rsplit_once(')')?.1.split_whitespace().nth(field - 3)?;
        Some(ticks.parse::<f64>().ok()? / TICKS_A_SECOND)
    };
    if let Some((user, system)) = seconds(14).zip(seconds(15)) {
        registry.register("cpu_seconds", "User and system CPU time", ConstCounter::new(user + system));
    }
    if let Some((boot, after)) = number_after(&read("/proc/stat"), "btime").zip(seconds(22)) {
        let started = ConstGauge::new(boot as f64 + after);
        registry.register("start_time_seconds", "When the process started, in Unix time", started);
    }
    let bytes = |name| number_after(&status, name).map(|kib| kib * 1024);
    let open = fs::read_dir("/proc/self/fd").ok().map(|entries| entries.count() as u64);
    for (name, help, value) in [
        ("resident_memory_bytes", "Resident memory", bytes("VmRSS:")),
        ("virtual_memory_bytes", "Virtual memory", bytes("VmSize:")),
        ("open_fds", "Open file descriptors", open),
        ("max_fds", "The limit on them", getrlimit(Resource::Nofile).current),
    ] {
        if let Some(value) = value {
            registry.register(name, help, ConstGauge::new(value));
        }
    }
}
