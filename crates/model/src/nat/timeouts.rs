//! How long conntrack keeps an entry.

use std::time::Duration;

use super::Translation;
use crate::Proto;

/// How long entries outlive their last packet, in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub tcp_established: u64,
    pub tcp_syn_sent: u64,
    pub tcp_unacknowledged: u64,
    pub udp_stream: u64,
    pub udp: u64,
    pub icmp: u64,
    pub generic: u64,
    /// After this a flowtable hands a quiet connection back.
    pub offloaded: u64,
}

impl Default for Timeouts {
    /// The kernel's own defaults.
    fn default() -> Self {
        Self {
            tcp_established: 432_000,
            tcp_syn_sent: 120,
            tcp_unacknowledged: 300,
            udp_stream: 120,
            udp: 30,
            icmp: 30,
            generic: 600,
            offloaded: 30,
        }
    }
}

impl Timeouts {
    /// The longest that `entry` can have gone without a packet, in whole seconds rounded down, judging by the
    /// time that it has left.
    pub fn quiet_for(&self, entry: &Translation) -> Duration {
        if entry.progress.offloaded {
            // The flowtable is swept once a second.
            return Duration::from_secs(self.offloaded.saturating_add(1));
        }
        let full = match (entry.key.original.proto, entry.progress.assured) {
            (Proto::TCP, true) => self.tcp_established,
            // The second is for one that was picked up in mid-stream.
            (Proto::TCP, false) => self.tcp_syn_sent.max(self.tcp_unacknowledged),
            (Proto::UDP, true) => self.udp_stream,
            (Proto::UDP, false) => self.udp,
            (Proto::ICMP, _) => self.icmp,
            _ => self.generic,
        };
        // The time left is rounded down.
        Duration::from_secs(full.saturating_sub(1)).saturating_sub(entry.expires_in)
    }
}
