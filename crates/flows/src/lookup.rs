//! Finds the live connections that fit a question.

use podwire_directory::Directory;
use podwire_kernel::Clock;
use podwire_kernel::conntrack::Entry;
use podwire_model::{Endpoint, Proto, Question, Record, Tuple};

use crate::Tracker;
use crate::flow::{Flow, Witness};
use crate::nat::{Side, Tracked};

/// What the tracker knew at the end of its latest round.
#[derive(Debug, Default)]
pub struct Candidates {
    /// Each with the entry that it holds, if it is one that lives exactly as long as the connection.
    /// While the kernel still has that entry open, the record is true now.
    pub matches: Vec<(Record, Option<Entry>)>,
    /// An entry fits that has no record yet, and may get one in the next rounds.
    pub more_to_come: bool,
}

impl Tracker {
    pub fn candidates(&self, question: &Question) -> Candidates {
        let mut matches = self.live(question, Question::matches);
        // A pod's own address is as good as the one outside. The node's is not: NAT hands out its ports too.
        if matches.is_empty() && question.address.is_some_and(|address| !self.is_node_address(address.ip)) {
            matches = self.live(question, Question::matches_socket);
        }
        let more_to_come = match question.address.zip(question.peer) {
            Some((ours, theirs)) if ours.port.is_some() && theirs.port.is_some() => {
                tuples(question, ours, theirs)
                    .flat_map(|tuple| self.nat.ids_with(tuple).last())
                    .any(|id| self.nat.get(*id).is_some_and(|tracked| awaits_record(tracked, question)))
            }
            _ => self
                .nat
                .undecided
                .iter()
                .filter_map(|id| self.nat.get(*id))
                .any(|tracked| awaits_record(tracked, question)),
        };
        Candidates { matches, more_to_come }
    }

    /// The tuples to look up in conntrack for a question that gives both ends in full.
    pub fn exact_tuples(question: &Question) -> Vec<Tuple> {
        let ends =
            question.address.zip(question.peer).filter(|(ours, theirs)| ours.port.and(theirs.port).is_some());
        ends.map(|(ours, theirs)| tuples(question, ours, theirs).step_by(2).collect()).unwrap_or_default()
    }

    /// Whether an address is the node's, one of its pods', or one that its NAT uses.
    pub fn is_ours(&self, address: Endpoint, directory: &Directory, now: Clock) -> bool {
        let any_port = Endpoint { port: None, ..address };
        let is_our_end = |flow: &Flow| {
            flow.witness.is_socket()
                && (any_port.covers(flow.record.local) || any_port.covers(flow.record.seen_as()))
        };
        self.is_node_address(address.ip)
            || directory.holder(address.ip, now.timestamp()).into_inner().is_some()
            || self.flows.around(any_port, None).any(|(_, flow)| is_our_end(flow))
    }

    fn live(
        &self,
        question: &Question,
        fits: fn(&Question, &Record) -> bool,
    ) -> Vec<(Record, Option<Entry>)> {
        let flows: Box<dyn Iterator<Item = _>> = match question.address {
            // The index pairs each end with the other as the same side of NAT has it; a question may mix them.
            Some(ours)
                if question.peer.is_some() && self.flows.around(ours, question.peer).next().is_some() =>
            {
                Box::new(self.flows.around(ours, question.peer))
            }
            Some(ours) => Box::new(self.flows.around(ours, None)),
            None => Box::new(self.flows.all()),
        };
        flows
            .filter(|(_, flow)| !flow.is_closed() && fits(question, &flow.record))
            .filter_map(|(_, flow)| {
                let tracked = flow.claim.and_then(|claim| self.nat.get(claim.id));
                let is_stand_in = !flow.witness.is_socket();
                // Any number of UDP sockets can follow one another through one entry.
                let vouches = !matches!(flow.witness, Witness::Datagram { .. });
                let entry = tracked
                    .filter(|tracked| vouches && !tracked.is_over())
                    .map(|tracked| tracked.entry.clone());
                (entry.is_some() || !is_stand_in).then(|| (flow.record.clone(), entry))
            })
            .collect()
    }
}

/// Each tuple as the peer sends it, followed by its reverse.
fn tuples(question: &Question, ours: Endpoint, theirs: Endpoint) -> impl Iterator<Item = Tuple> {
    let protos = [Proto::TCP, Proto::UDP]
        .into_iter()
        .filter(|proto| question.proto.is_none_or(|asked| asked == *proto));
    protos
        .map(move |proto| Tuple { src: theirs, dst: ours, proto })
        .flat_map(|tuple| [tuple, tuple.reversed()])
}

fn awaits_record(tracked: &Tracked, question: &Question) -> bool {
    let has_record = |side| tracked.end(side).has_socket || tracked.end(side).stand_in.is_some();
    let fits = |tuple: Tuple| {
        question.proto.is_none_or(|asked| asked == tuple.proto)
            && question.address.is_none_or(|asked| asked.covers(tuple.src))
            && question.peer.is_none_or(|asked| asked.covers(tuple.dst))
    };
    let side_fits = |side| fits(tracked.view(side).translated) || fits(tracked.view(side).own);
    tracked.is_undecided
        && !tracked.is_over()
        && !tracked.is_watched
        && Side::BOTH.into_iter().any(|side| !has_record(side) && side_fits(side))
}
