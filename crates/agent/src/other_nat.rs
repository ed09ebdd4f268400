//! NAT that is not conntrack's: Cilium's maps, and what the wire check makes of it all.

use podwire_flows::{Disagreement, Tracker};
use podwire_model::{Clock, SourceStatus};
use podwire_probe::{CILIUM_PINS, CiliumNat};

const WIRE: &str = "wire";
const CILIUM: &str = "cilium";
const ONLY_CANDIDATES: &str = "connections that were not sampled are only candidates";
const NO_CURE: &str =
    "nothing is needed for right answers; for more exact ones, let netfilter do the node's NAT";

#[derive(Default)]
pub(crate) struct OtherNat {
    cilium: CiliumNat,
    /// Why the wire is not being checked.
    pub wire_problem: Option<String>,
}

impl OtherNat {
    pub(crate) fn consult(&mut self, tracker: &mut Tracker, saw_every_packet: bool, now: Clock) {
        self.cilium.refresh();
        if self.cilium.is_open() {
            tracker.consult(&mut self.cilium, now);
        }
        // A data plane with NAT of its own can forward past conntrack too.
        let has_own_nat =
            self.cilium.is_open() || self.cilium.problem().is_some() || tracker.disagreement(now).is_some();
        if has_own_nat && !saw_every_packet {
            tracker.on_unchecked_forwarding(now);
        }
    }

    pub(crate) fn statuses(&self, tracker: &Tracker, now: Clock) -> impl Iterator<Item = SourceStatus> {
        let disagreement = tracker.disagreement(now);
        let wire = match (&self.wire_problem, disagreement) {
            (Some(problem), _) => SourceStatus::unavailable(
                WIRE,
                format!(
                    "{problem}: a workload's connection that shows no NAT is only a candidate for the node's addresses"
                ),
                "let the agent use eBPF and packet sockets, with CAP_NET_RAW",
            ),
            (_, Some(Disagreement { believed, seen, .. })) => SourceStatus::degraded(
                WIRE,
                format!(
                    "NAT that no table shows sent {believed} as {} > {}; {ONLY_CANDIDATES}",
                    seen.src, seen.dst
                ),
                NO_CURE,
            ),
            _ if tracker.lets_some_pass_unseen(now) => SourceStatus::degraded(
                WIRE,
                "connections pass this node with no socket or conntrack entry, so whois cannot say `none`",
                NO_CURE,
            ),
            _ => SourceStatus::ok(WIRE, "packets leave the node as its NAT tables say"),
        };
        let untrusted = |problem: &str| {
            let fix = "please report this, with the version of Cilium";
            Some(SourceStatus::degraded(CILIUM, format!("{problem}; {ONLY_CANDIDATES}"), fix))
        };
        let cilium = match self.cilium.problem() {
            Some(problem) => untrusted(problem),
            None if tracker.distrusts_the_map(now) => untrusted("its SNAT maps disagree with the wire"),
            None => {
                self.cilium.is_open().then(|| SourceStatus::ok(CILIUM, format!("SNAT maps in {CILIUM_PINS}")))
            }
        };
        std::iter::once(wire).chain(cilium)
    }
}
