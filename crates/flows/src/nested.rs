//! NAT inside a pod, as with Docker in Docker or a sidecar. The node's conntrack then sees a tuple that no socket has,
//! and would count the connection a second time.

use std::collections::HashMap;
use std::time::Duration;

use podwire_directory::Directory;
use podwire_model::{Clock, Direction, Proto};
use smallvec::SmallVec;

use crate::Tracker;
use crate::claims::span_of;
use crate::flow::Flow;
use crate::nat::{Claim, Side};
use crate::table::FlowKey;

/// Longer than an entry waits to be placed.
const MEMORY: Duration = Duration::from_secs(3);
const FLOWS_PER_PORT: usize = 8;

type ByPort = HashMap<(Proto, Option<u16>), SmallVec<[FlowKey; 2]>>;

/// Flows that lately found no entry, by their client's port: NAT keeps that where it can.
#[derive(Default)]
pub(crate) struct Unjoined {
    generations: [ByPort; 2],
    turned_at: Duration,
}

impl Unjoined {
    pub(crate) fn note(&mut self, key: FlowKey, flow: &Flow) {
        let record = &flow.record;
        let client = if record.direction == Direction::In { record.remote } else { record.local };
        if !record.remote.ip.is_loopback() {
            let keys = self.generations[0].entry((record.proto, client.port)).or_default();
            if keys.len() < FLOWS_PER_PORT && !keys.contains(&key) {
                keys.push(key);
            }
        }
    }

    pub(crate) fn expire(&mut self, now: Clock) {
        if now.monotonic >= self.turned_at + MEMORY {
            self.generations = [ByPort::new(), std::mem::take(&mut self.generations[0])];
            self.turned_at = now.monotonic;
        }
    }
}

impl Tracker {
    /// Gives an end of an entry to the socket whose traffic it is, if a translation in between hid that.
    pub(crate) fn join_through_nested_nat(
        &mut self,
        claim: Claim,
        directory: &Directory,
        now: Clock,
    ) -> bool {
        let Some(tracked) = self.nat.get(claim.id) else { return false };
        let outer = tracked.tuples_of(claim.side).own;
        let client = if claim.side == Side::Initiator { outer.src } else { outer.dst };
        let is_same_pod = |flow: &Flow| {
            let by_cgroup =
                flow.source.cgroup().and_then(|cgroup| directory.cgroup(cgroup, flow.names.at).into_inner());
            let by_address = directory.holder(outer.src.ip, flow.names.at).into_inner();
            by_cgroup.zip(by_address).is_some_and(|(owner, holder)| owner.same_workload(&holder))
        };
        let is_its_socket = |flow: &Flow| {
            let (record, span) = (&flow.record, span_of(flow));
            let was_redirected =
                claim.side == Side::Initiator && outer.proto == Proto::TCP && record.local == outer.src;
            let is_alike = was_redirected || record.remote == outer.dst && is_same_pod(flow);
            flow.claim.is_none()
                && !flow.names.has_other_end()
                && span.side == claim.side
                && span.overlaps(tracked)
                && is_alike
        };
        let mut keys = self
            .unjoined
            .generations
            .iter()
            .filter_map(|by_port| by_port.get(&(outer.proto, client.port)))
            .flatten();
        let found = keys.find(|key| self.flows.get(**key).is_some_and(is_its_socket)).copied();
        found.inspect(|key| self.claim(*key, claim, now)).is_some()
    }
}
