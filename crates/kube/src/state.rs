//! What is known of a cluster, and since when. Nothing here does I/O or reads a clock.

mod coverage;
pub(crate) mod facts;
mod far_end;
mod holder;
mod identity;
mod names;
mod relabelled;
mod roster;
mod slots;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use podwire_model::{Findings, Lookups, Ranges, Selector, Timestamp};

pub(crate) use facts::{ControllerKind, Indexed, Key};
pub(crate) use identity::Wanted;
pub(crate) use names::{Names, Uid};
pub(crate) use roster::Remembered;
pub use roster::{NodeLife, Nodes};
pub(crate) use table::{Relist, Table};

use crate::objects::Object;
use facts::{Backend, Controller, Frontend, Namespace, Node, Pod, ServiceRange};

/// Enough to tell whether the CNI takes addresses from the nodes' `podCIDRs`.
const SAMPLED_PODS: usize = 1000;

#[derive(Default)]
pub(crate) struct ClusterState {
    pub names: Names,
    pub pods: Table<Pod>,
    pub replica_sets: Table<Controller>,
    pub jobs: Table<Controller>,
    pub namespaces: Table<Namespace>,
    pub nodes: Table<Node>,
    pub services: Table<Frontend>,
    pub backends: Table<Backend>,
    pub service_ranges: Table<ServiceRange>,
    /// A node can have an agent if it matches one of these, or if there are none.
    pub agent_nodes: Vec<Selector>,
    remembered: Remembered,
    relabelled: relabelled::Recent,
    /// False for the state of one node.
    is_whole: bool,
    ranges: Ranges,
    /// The lengths that the cluster's ranges have, so that finding one takes a probe for each.
    prefix_lengths: BTreeSet<u8>,
    /// Whether pods have addresses outside those ranges, as with Calico or a cloud's own CNI.
    has_own_ipam: bool,
}

impl ClusterState {
    pub(crate) fn new(is_whole: bool, ranges: Ranges) -> Self {
        Self { is_whole, ranges, ..Self::default() }
    }

    /// Takes an event. The last one of a short-lived pod may be the first to show its address.
    pub(crate) fn apply<O: Object>(&mut self, mut object: O, is_deleted: bool, now: Timestamp) {
        object.hold_against(&self.agent_nodes);
        let (uid, has_ended) = (object.uid(), is_deleted || object.is_finished());
        let (table, names) = O::table(self);
        if has_ended && !table.is_live(uid) {
            return;
        }
        let facts = object.facts(names);
        let lengths = prefix_lengths(uid, &facts);
        table.set(uid, facts, now);
        if has_ended {
            table.set(uid, Vec::new(), now);
        }
        self.prefix_lengths.extend(lengths);
        self.note_relabelled(now);
    }

    /// Takes an item of the list made at `taken`, which counts once that is swapped in.
    pub(crate) fn stage<O: Object>(&mut self, relist: &mut Relist<O::Fact>, mut object: O, taken: Timestamp) {
        object.hold_against(&self.agent_nodes);
        if !object.is_finished() {
            let (table, names) = O::table(self);
            let (uid, held_since) = (object.uid(), object.held_since());
            let facts = object.facts(names);
            let lengths = prefix_lengths(uid, &facts);
            table.stage(relist, uid, facts, taken);
            if let Some(since) = held_since {
                table.vouch(uid, since, taken);
            }
            self.prefix_lengths.extend(lengths);
        }
    }

    pub(crate) fn tidy(&mut self, now: Timestamp) {
        self.note_relabelled(now);
        self.pods.forget(now);
        self.replica_sets.forget(now);
        self.jobs.forget(now);
        self.namespaces.forget(now);
        self.nodes.forget(now);
        self.services.forget(now);
        self.backends.forget(now);
        self.service_ranges.forget(now);
        self.names.sweep();
        let sample = self.pods.all().take(SAMPLED_PODS).filter(|pod| pod.until == Timestamp::MAX);
        let strays = sample.flat_map(|pod| pod.value.addresses).flatten().any(|ip| !self.is_in_ranges(ip));
        self.has_own_ipam = strays;
    }

    pub(crate) fn look_up(&self, asker: &str, lookups: &Lookups, now: Timestamp) -> Findings {
        let node = self.nodes.find(Key::Name(asker)).last().map(|fact| &fact.value);
        Findings {
            far_ends: lookups.far_ends.iter().map(|(end, at)| self.far_end(end, *at, now)).collect(),
            pods: lookups.pods.iter().map(|uid| self.own_pod(asker, uid, now)).collect(),
            node: node.map(|node| Arc::new(node.identity())),
            public_addresses: node.map(Node::public_addresses).unwrap_or_default(),
            relabelled: lookups.relabelled_within.map_or_else(Vec::new, |it| self.relabelled_within(it, now)),
        }
    }

    pub(crate) fn counts(&self) -> String {
        let pods = self.pods.objects();
        if !self.is_whole {
            return format!("{pods} pods");
        }
        format!(
            "{} nodes, {pods} pods, {} Services with an address",
            self.nodes.objects(),
            self.services.objects()
        )
    }

    /// The resources whose first list has not come.
    pub(crate) fn awaited(&self) -> Vec<&'static str> {
        let tables = [
            ("pods", &self.pods.coverage),
            ("nodes", &self.nodes.coverage),
            ("namespaces", &self.namespaces.coverage),
            ("replicasets", &self.replica_sets.coverage),
            ("jobs", &self.jobs.coverage),
            ("services", &self.services.coverage),
            ("endpointslices", &self.backends.coverage),
            ("servicecidrs", &self.service_ranges.coverage),
        ];
        let watched = tables.into_iter().take(if self.is_whole { usize::MAX } else { 2 });
        watched.filter(|(_, coverage)| coverage.known_since().is_none()).map(|(name, _)| name).collect()
    }

    /// The one node that has `ip` as its own, or in its range for pods.
    fn node_around(&self, ip: IpAddr) -> Option<Arc<str>> {
        let networks = self
            .prefix_lengths
            .iter()
            .filter(|_| !self.has_own_ipam)
            .filter_map(|length| IpNet::new(ip, *length).ok());
        let keys = networks.map(|network| Key::Network(network.trunc())).chain([Key::Address(ip)]);
        let mut names = keys.flat_map(|key| self.nodes.find(key)).map(|fact| &fact.value.name);
        let first = names.next()?;
        names.all(|other| other == first).then(|| first.clone())
    }

    /// Whether it is in a range of the cluster's, present or remembered.
    fn is_in_ranges(&self, ip: IpAddr) -> bool {
        let networks = self.prefix_lengths.iter().filter_map(|length| IpNet::new(ip, *length).ok());
        networks
            .map(|network| Key::Network(network.trunc()))
            .any(|key| !self.nodes.find(key).is_empty() || !self.service_ranges.find(key).is_empty())
    }
}

fn prefix_lengths(object: Uid, facts: &[impl Indexed]) -> Vec<u8> {
    let mut lengths = Vec::new();
    for fact in facts {
        fact.keys(object, |key| {
            if let Key::Network(network) = key {
                lengths.push(network.prefix_len());
            }
        });
    }
    lengths
}
