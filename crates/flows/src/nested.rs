//! NAT inside a pod, as with Docker in Docker. The node's conntrack then sees a tuple that no socket has,
//! and would count the connection a second time.

use std::collections::HashMap;
use std::time::Duration;

use podwire_directory::Directory;
use podwire_kernel::Clock;
use podwire_model::{Direction, Proto};
use smallvec::SmallVec;

use crate::Tracker;
use crate::claims::span_of;
use crate::flow::Flow;
use crate::nat::{Claim, EntryId, Side};
use crate::table::FlowKey;

/// Longer than an entry waits to be placed.
const MEMORY: Duration = Duration::from_secs(3);
const FLOWS_PER_PORT: usize = 8;

type ByPort = HashMap<(Proto, Option<u16>), SmallVec<[FlowKey; 2]>>;

/// Outbound flows that lately found no entry, by their local port: NAT keeps that where it can.
#[derive(Default)]
pub(crate) struct Unjoined {
    generations: [ByPort; 2],
    turned_at: Duration,
}

impl Unjoined {
    pub(crate) fn note(&mut self, key: FlowKey, flow: &Flow) {
        let record = &flow.record;
        if record.direction == Direction::Out && !record.remote.ip.is_loopback() {
            let keys = self.generations[0].entry((record.proto, record.local.port)).or_default();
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
    /// Gives an entry to the socket whose traffic it is, if a translation in between hid that.
    pub(crate) fn join_through_nested_nat(&mut self, id: EntryId, directory: &Directory, now: Clock) -> bool {
        let Some(tracked) = self.nat.get(id) else { return false };
        let outer = tracked.entry.key.original;
        let is_same_pod = |flow: &Flow| {
            let by_cgroup =
                flow.witness.cgroup().and_then(|cgroup| directory.cgroup(cgroup, flow.names.at).into_inner());
            let by_address = directory.holder(outer.src.ip, flow.names.at).into_inner();
            by_cgroup.zip(by_address).is_some_and(|(owner, holder)| owner.same_workload(&holder))
        };
        let is_its_socket = |flow: &Flow| {
            let was_redirected = flow.record.local == outer.src && outer.proto == Proto::TCP;
            let is_alike = was_redirected || flow.record.remote == outer.dst && is_same_pod(flow);
            flow.claim.is_none() && span_of(flow).overlaps(tracked) && is_alike
        };
        let mut keys = self
            .unjoined
            .generations
            .iter()
            .filter_map(|by_port| by_port.get(&(outer.proto, outer.src.port)))
            .flatten();
        let found = keys.find(|key| self.flows.get(**key).is_some_and(is_its_socket)).copied();
        found.inspect(|key| self.claim(*key, Claim { id, side: Side::Initiator }, now)).is_some()
    }
}
