//! A flowtable forwards packets past conntrack, which counts them only if the flowtable has `counter`.
//!
//! An entry shows that it is offloaded only while it is, and a short one is never seen so. Every forwarded
//! entry that has lived beside such a flowtable therefore loses its counts.

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use podwire_kernel::{Addresses, uncounted_flowtables};
use podwire_model::nat::Translation;
use podwire_model::{Clock, Proto, SourceStatus};

const SOURCE: &str = "flowtables";
const MODULE: &str = "/sys/module/nf_flow_table";
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const GRE: u8 = 47;

#[derive(Default)]
pub(crate) struct Flowtables {
    next_look: Duration,
    has_seen_offload: bool,
    /// Why packets may be going uncounted now.
    trouble: Option<SourceStatus>,
    /// When that was last so, since the Unix epoch.
    uncounted_until: Option<Duration>,
    /// Followed only once there has been trouble.
    addresses: Option<Addresses>,
    own: HashSet<IpAddr>,
}

impl Flowtables {
    pub(crate) fn status(&self) -> Option<SourceStatus> {
        self.trouble.clone()
    }

    /// Reads the flowtables' flags, if it is time to.
    pub(crate) fn look(&mut self, now: Clock) {
        if now.monotonic < self.next_look {
            return;
        }
        self.next_look = now.monotonic + LOOK_INTERVAL;
        // A request would load nftables on a node that does without it.
        if !self.has_seen_offload && !Path::new(MODULE).exists() {
            return;
        }
        let had_trouble = self.trouble.is_some();
        self.trouble = self.find_trouble();
        if had_trouble || self.trouble.is_some() {
            self.uncounted_until = Some(now.wall);
            self.addresses = self.addresses.take().or_else(|| Addresses::watch().ok());
        }
        if let Some(Ok(Some(own))) = self.addresses.as_mut().map(Addresses::changed) {
            self.own = own;
        }
    }

    /// Takes away counts that may be too low.
    pub(crate) fn vet(&mut self, entry: &mut Translation) {
        self.has_seen_offload |= entry.progress.offloaded;
        let Some(until) = self.uncounted_until else { return };
        let was_exposed = self.trouble.is_some() || entry.started.is_none_or(|started| started <= until);
        let original = entry.key.original;
        let can_be_offloaded = match original.proto {
            Proto::TCP => entry.progress.assured || entry.stopped.is_none(),
            proto => proto == Proto::UDP || proto.number() == GRE,
        };
        let is_own = |ip: IpAddr| ip.is_loopback() || self.own.contains(&ip);
        if was_exposed && can_be_offloaded && !is_own(original.src.ip) && !is_own(entry.reply.src.ip) {
            entry.counts = None;
        }
    }

    fn find_trouble(&self) -> Option<SourceStatus> {
        const EFFECT: &str = "forwarded connections without a socket on this node have no counts";
        match uncounted_flowtables() {
            Ok(flowtables) => {
                let name = flowtables.first()?;
                Some(SourceStatus::degraded(
                    SOURCE,
                    format!("conntrack does not count what the flowtable {name} carries: {EFFECT}"),
                    "add `counter` to the flowtable",
                ))
            }
            Err(error) => self.has_seen_offload.then(|| {
                SourceStatus::degraded(
                    SOURCE,
                    format!("conntrack has offloaded entries, and the agent {error}: {EFFECT}"),
                    "give the agent CAP_NET_ADMIN",
                )
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use podwire_model::nat::Progress;
    use podwire_model::{Counts, Tuple};

    use super::*;

    #[test]
    fn only_entries_that_a_flowtable_may_have_carried_lose_their_counts() {
        let own = ["192.0.2.11".parse().unwrap()].into();
        let uncounted_until = Some(Duration::from_secs(100));
        let mut flowtables = Flowtables { uncounted_until, own, ..Flowtables::default() };
        let mut keeps_counts = |proto, from: &str, started| {
            let original = Tuple::new(proto, (from.parse().unwrap(), 4000), ([192, 0, 2, 1].into(), 80));
            let mut entry = Translation {
                key: original.into(),
                reply: original.reversed(),
                progress: Progress::default(),
                expires_in: Duration::ZERO,
                counts: Some(Counts::default()),
                started: Some(Duration::from_secs(started)),
                stopped: None,
            };
            flowtables.vet(&mut entry);
            entry.counts.is_some()
        };
        assert!(!keeps_counts(Proto::TCP, "10.0.0.2", 99) && !keeps_counts(Proto::UDP, "10.0.0.2", 99));
        assert!(keeps_counts(Proto::TCP, "10.0.0.2", 101), "it began after the cure");
        assert!(keeps_counts(Proto::UDP, "192.0.2.11", 99), "it is not forwarded");
        assert!(keeps_counts(Proto::ICMP, "10.0.0.2", 99));
    }
}
