//! Finds the live connections that fit a question.

use std::collections::BTreeMap;
use std::time::Duration;

use podwire_directory::Directory;
use podwire_model::nat::Translation;
use podwire_model::{Clock, Endpoint, Fit, Proto, Question, Record, Scope, Tuple};

use crate::Tracker;
use crate::flow::{CountSource, Flow};
use crate::naming::TENTATIVE;
use crate::nat::{EntryId, Side, Tracked};
use crate::path::Basis;
use crate::table::FlowKey;

/// An open connection, as of the latest round.
#[derive(Debug)]
pub struct Candidate {
    pub record: Record,
    /// Its conntrack entry, which the kernel can be asked about now.
    pub entry: Option<Translation>,
    /// While that entry is open, the record is true. Not so for UDP sockets, of which any number can
    /// follow one another through one entry, nor for a translation from elsewhere.
    pub entry_vouches: bool,
    /// It is new, and the cluster has only just been asked about it.
    pub awaits_cluster: bool,
}

impl Tracker {
    /// The connections that are open and may match. For a question with a time, also those that have just closed.
    pub fn candidates(&self, question: &Question) -> Vec<Candidate> {
        let is_the_nodes = question.address.is_some_and(|address| self.is_node_address(address.ip));
        let may_match = |(_, flow): &(FlowKey, &Flow)| {
            question.may_match(&flow.record, is_the_nodes) && (question.when.is_some() || !self.is_over(flow))
        };
        let mut flows: BTreeMap<_, _> = self.indexed(question).filter(may_match).collect();
        let is_sure = |flow: &Flow| question.fit(&flow.record, is_the_nodes).is_some_and(Fit::is_sure);
        // Conntrack gives a tuple to one connection at a time, and tells when it takes it back.
        let is_settled = !Self::exact_tuples(question).is_empty()
            && flows.values().any(|flow| flow.path.basis == Basis::Conntrack && is_sure(flow));
        if !is_settled {
            flows.extend(self.flows.doubted().filter(may_match));
            let summaries = self.summaries.keys().filter_map(|key| Some((key, self.flows.get(key)?)));
            flows.extend(summaries.filter(may_match));
        }
        // A proxy inside the pod may have gone on from another port.
        if let Some(ours) = question.address.filter(|_| flows.is_empty() && !is_the_nodes) {
            flows.extend(self.flows.around(Endpoint { port: None, ..ours }, None).filter(may_match));
        }
        let rival = flows
            .values()
            .filter(|flow| flow.record.outside_unknown && !flow.record.summary)
            .map(|flow| flow.last)
            .max();
        flows.into_values().map(|flow| self.candidate(flow, rival)).collect()
    }

    /// Whether an entry fits that has no record yet, and may get one in the next rounds.
    pub fn has_more_to_come(&self, question: &Question) -> bool {
        let awaits_record = |tracked: &Tracked| {
            let is_relevant = question.when.is_some() || !tracked.is_over();
            let is_waiting = tracked.is_undecided
                && (!tracked.is_watched || tracked.is_asked_for && !tracked.was_recorded);
            is_waiting && is_relevant && fits_an_end(tracked, question, |side| !has_record(tracked, side))
        };
        let ids = self.entries_of_exact(question).unwrap_or_else(|| self.nat.undecided.clone());
        ids.into_iter().filter_map(|id| self.nat.get(id)).any(awaits_record)
    }

    /// For a question that nothing matches: has the entries that fit, and that were too quiet to be worth a
    /// record, get one.
    pub fn look_harder(&mut self, question: &Question) {
        let ids = self.entries_of_exact(question).unwrap_or_else(|| {
            let unexplained = self.nat.live_entries().filter(|(_, each)| each.is_preexisting);
            unexplained.map(|(id, _)| id).collect()
        });

        for id in ids {
            let Some(tracked) = self.nat.get(id).filter(|tracked| !tracked.is_over()) else { continue };

            let is_unexplained =
                self.nat.predates_us(tracked) && !tracked.was_recorded && !tracked.is_asked_for;
            if is_unexplained
                && fits_an_end(tracked, question, |side| !has_record(tracked, side))
                && let Some(tracked) = self.nat.get_mut(id)
            {
                tracked.is_asked_for = true;
                self.nat.reconsider(id);
            }
        }
    }

    /// The tuples, as the peer sends them, of a question that gives both ends in full.
    pub fn exact_tuples(question: &Question) -> Vec<Tuple> {
        let ends = question
            .address
            .zip(question.addressed_peer())
            .filter(|(ours, theirs)| ours.port.and(theirs.port).is_some());
        let protos = [Proto::TCP, Proto::UDP]
            .into_iter()
            .filter(|proto| question.proto.is_none_or(|asked| asked == *proto));
        protos
            .filter_map(|proto| ends.map(|(ours, theirs)| Tuple { src: theirs, dst: ours, proto }))
            .collect()
    }

    /// Whether an entry with `tuple` was open when it was last seen, in any zone.
    pub fn has_open_entry(&self, tuple: Tuple) -> bool {
        let latest = self.nat.ids_with(tuple).last().and_then(|id| self.nat.get(*id));
        latest.is_some_and(|tracked| !tracked.is_over())
    }

    /// Whether an address is the node's, or one that a workload in `scope` holds or has from NAT.
    pub fn is_ours(&self, address: Endpoint, scope: &Scope, directory: &Directory, now: Clock) -> bool {
        let any_port = Endpoint { port: None, ..address };
        let is_our_end = |flow: &Flow| {
            flow.source.is_socket()
                && scope.concerns(&flow.record)
                && !flow.record.borrows_its_address()
                && (any_port.covers(flow.record.local) || any_port.covers(flow.record.seen_as()))
        };
        self.is_node_address(address.ip)
            || directory
                .holder(address.ip, now.timestamp())
                .into_inner()
                .is_some_and(|holder| scope.shows(&holder, now.timestamp()))
            || self.flows.around(any_port, None).any(|(_, flow)| is_our_end(flow))
    }

    /// The latest entries of a question that gives both ends in full.
    fn entries_of_exact(&self, question: &Question) -> Option<Vec<EntryId>> {
        let tuples = Some(Self::exact_tuples(question)).filter(|tuples| !tuples.is_empty())?;
        let both_ways = tuples.into_iter().flat_map(|tuple| [tuple, tuple.reversed()]);
        Some(both_ways.filter_map(|tuple| self.nat.ids_with(tuple).last().copied()).collect())
    }

    /// At least the flows whose known ends fit.
    fn indexed(&self, question: &Question) -> Box<dyn Iterator<Item = (FlowKey, &Flow)> + '_> {
        let peer = question.addressed_peer();
        match question.address {
            // The index pairs each end with the other as the same side of NAT has it; a question may mix them.
            Some(ours) if peer.is_some() && self.flows.around(ours, peer).next().is_some() => {
                Box::new(self.flows.around(ours, peer))
            }
            Some(ours) => Box::new(self.flows.around(ours, None)),
            None => Box::new(self.flows.all()),
        }
    }

    fn is_over(&self, flow: &Flow) -> bool {
        let tracked = flow.claim.and_then(|claim| self.nat.get(claim.id));
        flow.is_closed()
            || tracked.is_some_and(|each| each.has_lapsed() || each.is_over() && !flow.source.is_socket())
    }

    /// `rival` is the latest packet of a connection that may have the same outside end.
    fn candidate(&self, flow: &Flow, rival: Option<Duration>) -> Candidate {
        let tracked = flow.claim.and_then(|claim| self.nat.get(claim.id));
        let outside_unknown =
            flow.record.outside_unknown || rival.is_some_and(|at| flow.may_have_lapsed_by(at));
        Candidate {
            record: Record { outside_unknown, ..flow.record.clone() },
            entry: tracked.filter(|each| !each.is_over()).map(|each| each.entry.clone()),
            awaits_cluster: flow.names.awaits_first_answer() && self.read_at < flow.opened_at + TENTATIVE,
            entry_vouches: !matches!(flow.source, CountSource::Datagram { .. })
                && flow.path.basis == Basis::Conntrack,
        }
    }
}

fn has_record(tracked: &Tracked, side: Side) -> bool {
    tracked.end(side).has_socket || tracked.end(side).stand_in.is_some()
}

/// Whether the question describes one of the entry's `wanted` ends, before or after NAT.
fn fits_an_end(tracked: &Tracked, question: &Question, wanted: impl Fn(Side) -> bool) -> bool {
    let fits = |tuple: Tuple| {
        question.proto.is_none_or(|asked| asked == tuple.proto)
            && question.address.is_none_or(|asked| asked.covers(tuple.src))
            && question.peer.is_none_or(|asked| asked.covers_peer(tuple.dst))
    };
    Side::BOTH
        .into_iter()
        .filter(|side| wanted(*side))
        .map(|side| tracked.tuples_of(side))
        .any(|tuples_of| fits(tuples_of.translated) || fits(tuples_of.own))
}
