//! The conntrack settings that the agent needs. Each belongs to one network namespace.

use std::fs;
use std::path::{Path, PathBuf};

use podwire_model::nat::Timeouts;

use crate::{Context, Error};

const FOLDER: &str = "/proc/sys/net/netfilter";

fn path_of(folder: Option<&Path>, setting: &str) -> PathBuf {
    folder.unwrap_or(FOLDER.as_ref()).join(format!("nf_conntrack_{setting}"))
}

/// Has the caller's namespace count, time and announce the entries that it makes from now on.
///
/// The settings are left on at exit, so that connections which span a restart keep their counters.
/// `folder` is a writable mount of the settings, for a container, whose own is read-only.
pub fn switch_on_accounting(folder: Option<&Path>) -> Result<(), Error> {
    let switch_on = |name: &str| {
        let path = path_of(folder, name);
        let value = fs::read_to_string(&path).while_trying_to(format!("read {}", path.display()))?;
        match value.trim() {
            "1" => {}
            // Events only for entries made while someone listens. The others are polled, so this will do too.
            "2" => drop(fs::write(&path, "1")),
            _ => fs::write(&path, "1").while_trying_to(format!("switch on {}", path.display()))?,
        }
        Ok(())
    };
    // All three are tried, whichever fails.
    ["acct", "timestamp", "events"].map(switch_on).into_iter().collect()
}

/// How long entries last in the caller's namespace.
pub fn timeouts() -> Timeouts {
    let number = |path: PathBuf| fs::read_to_string(path).ok()?.trim().parse::<u64>().ok();
    let read = |name, default| number(path_of(None, name)).unwrap_or(default);
    let in_flowtables = |proto| number(Path::new(FOLDER).join(format!("nf_flowtable_{proto}_timeout")));
    let defaults = Timeouts::default();
    Timeouts {
        tcp_established: read("tcp_timeout_established", defaults.tcp_established),
        tcp_syn_sent: read("tcp_timeout_syn_sent", defaults.tcp_syn_sent),
        tcp_unacknowledged: read("tcp_timeout_unacknowledged", defaults.tcp_unacknowledged),
        udp_stream: read("udp_timeout_stream", defaults.udp_stream),
        udp: read("udp_timeout", defaults.udp),
        icmp: read("icmp_timeout", defaults.icmp),
        generic: read("generic_timeout", defaults.generic),
        offloaded: in_flowtables("tcp").max(in_flowtables("udp")).unwrap_or(defaults.offloaded),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_switched_on_for_entries_that_are_made_while_nobody_listens() {
        let folder = tempfile::tempdir().unwrap();
        let settings = [("acct", "0\n"), ("timestamp", "1\n"), ("events", "2\n")];
        let path = |name| path_of(Some(folder.path()), name);
        for (name, value) in settings {
            fs::write(path(name), value).unwrap();
        }
        switch_on_accounting(Some(folder.path())).unwrap();
        assert_eq!(settings.map(|(name, _)| fs::read_to_string(path(name)).unwrap()), ["1", "1\n", "1"]);
    }
}
