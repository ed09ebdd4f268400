//! The verdict on what the history says about a trace.

use std::net::IpAddr;

use foldhash::{HashMap, HashSet};
use podwire_model::{
    Answer, Direction, Endpoint, Fit, FlowId, Gap, Holder, Match, Matches, Proto, Record, Timestamp, Verdict,
};
use serde::Serialize;

use crate::trace::{Cloud, Lead, Purpose, TOO_MANY, Trace, life};
use crate::wanted::fits;

/// The most links that an answer lists.
const MAX_LINKS: usize = 100;
const GAP: &str = "the record has a gap, so others may match too";
const UNLOGGED: &str = "a connection of another owner may match too, as the gateway's log does not place it; \
                        --peer narrows them down, and so does a log that is whole";
const ONLY_CANDIDATES: &str = "only candidates match: the gateway's log does not place these connections";
const NOTHING: &str = "no connection in the gateway's log fits, but such a log may leave some out";

/// The answer about a gateway's address.
#[derive(Clone, Debug)]
pub struct Traced {
    pub answer: Answer,
    /// Those that led to a match come first.
    pub links: Vec<Link>,
}

/// What a line of a log says was behind the public address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Link {
    pub file: String,
    pub line: u64,
    /// In a flow log, the leg from the node is another line.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inner_file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inner_line: Option<u64>,
    pub at: Timestamp,
    pub proto: Proto,
    /// In a flow log, this has the gateway's private address.
    pub outside: Endpoint,
    pub inside: Endpoint,
    pub peer: Endpoint,
    /// The record that it led to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<FlowId>,
}

impl Traced {
    /// Whether the history's own answer about the address holds, as the address was on a node.
    pub fn yields_to(direct: &Answer) -> bool {
        direct.node_address || direct.answer == Verdict::None || direct.sure_owners() > 0
    }
}

/// The history's records, sorted by what the log says of them.
#[derive(Default)]
struct Found<'a> {
    /// With the place of the lead that each one is.
    linked: Vec<(usize, &'a Record)>,
    /// The leads that have a record, even one that was then ruled out.
    settled: HashSet<usize>,
    others: Vec<&'a Record>,
}

impl Trace<'_> {
    /// `answers` are those to [`Self::questions`], in their order.
    pub fn judge(&self, answers: &[&Answer]) -> Traced {
        let found = self.find(answers);
        let mut matches = Matches::new(&self.question);
        let mut listed = HashSet::default();
        for (_, record) in found.linked.iter().filter(|(_, record)| listed.insert(key(record))) {
            matches.add(Match { fit: Fit::Sure, record: (*record).clone() });
        }
        let mut answer = matches.judge_for_every_node(Vec::new(), Holder::Workload);
        let (candidates, unexplained) = (self.candidates(&found), self.unexplained(&found, answers));
        let has_gap = self.add_gaps(&mut answer, &found, answers);

        let is_node = |ip: IpAddr| found.linked.iter().any(|(_, record)| record.seen_as().ip == ip);
        let is_cut_short = |it: &&Answer| {
            let is_another = |record: &Record| !found.has_owner_of(record) && self.may_have_left(record);
            it.matches_omitted.is_some() && it.matches.iter().any(is_another)
        };
        let doubt = (self.doubt.clone())
            .or_else(|| answer.reason.clone().filter(|_| answer.answer == Verdict::Ambiguous))
            .or_else(|| self.strays.iter().find(|(ip, _)| !is_node(*ip)).map(|(_, why)| (*why).to_owned()))
            .or_else(|| unexplained.first().map(|lead| not_in_history(lead)))
            .or_else(|| {
                candidates
                    .first()
                    .map(|_| if found.linked.is_empty() { ONLY_CANDIDATES } else { UNLOGGED }.into())
            })
            .or_else(|| answers.iter().any(is_cut_short).then(|| TOO_MANY.to_owned()))
            .or_else(|| found.linked.is_empty().then(|| NOTHING.to_owned()))
            .or_else(|| has_gap.then(|| GAP.to_owned()));

        let sure = if self.is_unconfirmed { 0 } else { answer.matches.len() };
        append(&mut answer, &candidates);
        answer.candidates_from = Some(sure).filter(|sure| *sure < answer.matches.len());
        answer.answer = match doubt {
            None => Verdict::Exact,
            Some(_) if answer.matches.is_empty() => Verdict::NotRecorded,
            Some(_) => Verdict::Ambiguous,
        };
        answer.reason = doubt;
        if let Some(first) = answers.first() {
            answer.namespaces = first.namespaces.clone();
        }
        Traced { links: self.links(&answer, &found, &unexplained), answer }
    }

    fn find<'a>(&self, answers: &[&'a Answer]) -> Found<'a> {
        let mut leads = HashMap::<_, Vec<usize>>::default();
        for (place, lead) in self.leads.iter().enumerate() {
            leads.entry((lead.inside, lead.proto)).or_default().push(place);
        }
        let (mut found, mut seen) = (Found::default(), HashSet::default());
        for ((purpose, question), answer) in self.asks.iter().zip(answers) {
            // A hub follows a connection that one node forwarded for another.
            let hop = answer
                .matches
                .iter()
                .find(|record| answer.is_hop(record) && fits(question.address, record.seen_as()));
            for (place, record) in answer.matches.iter().enumerate() {
                let left = hop.filter(|_| matches!(purpose, Purpose::Lead(_))).unwrap_or(record);
                let is_sure = !answer.is_candidate(place)
                    && question.address.is_some_and(|it| it.covers(left.seen_as()));
                let own = leads.get(&(left.seen_as(), left.proto)).filter(|_| is_sure).into_iter().flatten();
                let mut own = own.filter(|lead| self.leads[**lead].is(left)).peekable();
                if own.peek().is_none() {
                    found.others.push(record);
                } else if seen.insert(key(record)) && !answer.is_hop(record) {
                    found.linked.extend(own.map(|lead| (*lead, record)));
                }
            }
        }
        found.others.retain(|record| seen.insert(key(record)));
        found.settled.extend(found.linked.iter().map(|(lead, _)| *lead));

        let groups = |linked: &[(usize, &Record)], is_it: &dyn Fn(&Lead, &Record) -> bool| -> HashSet<u64> {
            let chosen = linked.iter().filter(|(lead, record)| is_it(&self.leads[*lead], record));
            chosen.map(|(lead, _)| self.leads[*lead].group).collect()
        };
        // Our own counts may tell what those of the inner legs did not.
        let has_counts = |lead: &Lead, record: &Record| lead.sent.is_some() && lead.sent == sent(record);
        let counted = groups(&found.linked, &has_counts);
        found.linked.retain(|(lead, record)| {
            let lead = &self.leads[*lead];
            !counted.contains(&lead.group)
                || lead.is_twin
                || record.counts.is_none()
                || has_counts(lead, record)
        });
        // If one guess at a connection fits the time, it may still have been any of the others.
        if self.has_alternatives() {
            let timely = groups(&found.linked, &|_, record| self.is_timely(record));
            found.linked.retain(|(lead, _)| timely.contains(&self.leads[*lead].group));
        }
        found
    }

    /// The connections of other owners that may have had the address, for all that the log says.
    fn candidates<'a>(&self, found: &Found<'a>) -> Vec<&'a Record> {
        let window = self.when.window();
        let owners: HashSet<_> = found.linked.iter().map(|(_, record)| record.owner_key()).collect();
        let insides: HashSet<_> = self.leads.iter().map(|lead| lead.inside).collect();
        let is_placed = |record: &Record| match self.cloud {
            _ if record.outside_unknown || record.backend_unknown || record.summary => false,
            Some(Cloud::Google) => self.logs.cloud_nat.rules_out(record, self.address, window),
            // A flow log has nothing of an idle connection, and neither has the peer.
            Some(Cloud::Aws) => {
                let is_lead =
                    insides.contains(&record.seen_as()) && self.leads.iter().any(|lead| lead.is(record));
                let has_lines = self.logs.flow_log.has(record);
                !is_lead && (has_lines || record.start < window.since && !found.linked.is_empty())
            }
            None => true,
        };
        // Google's ports belong to one VM, and two open connections to one peer cannot share a port.
        let could_share_with = |record: &Record, other: &Record| {
            let is_rival = record.proto == Proto::TCP
                && (record.proto, record.true_remote()) == (other.proto, other.true_remote())
                && life(record).overlaps(life(other));
            record.node == other.node && !is_rival
        };
        let could_share = |record: &Record| {
            self.address.port.is_none()
                || found.linked.is_empty()
                || record.summary
                || found.linked.iter().any(|(_, other)| could_share_with(record, other))
        };
        let mut candidates = found.others.clone();
        candidates.retain(|record| {
            self.is_timely(record)
                && self.may_have_left(record)
                && !owners.contains(&record.owner_key())
                && could_share(record)
                && !is_placed(record)
        });
        let has_counts = |record: &Record| sent(record).is_some_and(|it| self.sent.contains(&it));
        candidates.sort_by_cached_key(|record| (!has_counts(record), self.when.distance(record)));
        candidates
    }

    /// The leads that may be the connection in question, and of which the history knows nothing.
    fn unexplained(&self, found: &Found, answers: &[&Answer]) -> Vec<&Lead> {
        let by_address = self.asks.iter().zip(answers).filter_map(|((purpose, _), answer)| match purpose {
            Purpose::Address(ip) => Some((*ip, *answer)),
            _ => None,
        });
        let by_address: HashMap<_, _> = by_address.collect();
        let linked = || found.linked.iter().map(|(lead, _)| &self.leads[*lead]);
        let vms: HashSet<_> = linked().map(|lead| lead.group).collect();
        let ports: HashSet<_> = linked().map(|lead| lead.outside).collect();
        // We have its VM's records, or its port has since gone to a VM whose records we have.
        let has_ended = |lead: &Lead| {
            let is_earlier = self.cloud == Some(Cloud::Google) && lead.span.until <= self.when.window().since;
            is_earlier && (vms.contains(&lead.group) || ports.contains(&lead.outside))
        };
        let is_open = |(place, lead): &(usize, &Lead)| match by_address.get(&lead.inside.ip) {
            _ if found.settled.contains(place) => false,
            Some(answer) if answer.matches_omitted.is_some() => {
                !answer.matches.iter().any(|record| found.has_owner_of(record))
            }
            Some(answer) if answer.answer != Verdict::NotRecorded => lead.is_certain,
            _ => !has_ended(lead),
        };
        self.leads.iter().enumerate().filter(is_open).map(|(_, lead)| lead).collect()
    }

    /// Lists the gaps that bear on the answer, and says whether any can hide an owner.
    fn add_gaps(&self, answer: &mut Answer, found: &Found, answers: &[&Answer]) -> bool {
        let is_asked_singly =
            |lead: usize| self.asks.iter().any(|(purpose, _)| *purpose == Purpose::Lead(lead));
        let has_tuples = found.linked.iter().all(|(lead, _)| is_asked_singly(*lead));
        let guesses = self.leads.iter().enumerate().filter(|_| self.has_alternatives());
        let open: Vec<_> = guesses.filter(|(place, _)| !found.settled.contains(place)).collect();
        let matters =
            |gap: &&Gap| gap.touches(self.when.window()) || open.iter().any(|it| gap.touches(it.1.span));
        // By the peer, all nodes answer, and the log has said which of them matter.
        let asked =
            self.asks.iter().zip(answers).filter(|(ask, _)| ask.0 != Purpose::Peer || self.leads.is_empty());
        let gaps = asked.flat_map(|(_, answer)| &answer.gaps).filter(matters).chain(&self.gaps);
        answer.gaps = gaps.cloned().collect();
        answer.gaps.sort_by(|a, b| (a.from, a.to, &a.reason).cmp(&(b.from, b.to, &b.reason)));
        answer.gaps.dedup();
        answer.gaps.iter().any(|gap| !(has_tuples && gap.spares_sockets()))
    }

    fn links(&self, answer: &Answer, found: &Found, unexplained: &[&Lead]) -> Vec<Link> {
        let ranks: HashMap<_, _> = answer.matches.iter().map(key).zip(0..).collect();
        let mut linked: Vec<_> =
            found.linked.iter().filter(|(_, record)| ranks.contains_key(&key(record))).collect();
        linked.sort_by_key(|(_, record)| ranks.get(&key(record)).copied().unwrap_or(usize::MAX));
        let linked = linked.into_iter().map(|(lead, record)| (&self.leads[*lead], Some(*record)));
        let name = |file: u32| self.logs.names[file as usize].clone();
        let link = |(lead, record): (&Lead, Option<&Record>)| Link {
            file: name(lead.outer.file),
            line: lead.outer.line,
            inner_file: lead.inner.map(|place| name(place.file)),
            inner_line: lead.inner.map(|place| place.line),
            at: lead.at,
            proto: lead.proto,
            outside: lead.outside,
            inside: lead.inside,
            peer: record.filter(|_| lead.peer.ip.is_unspecified()).map_or(lead.peer, Record::true_remote),
            id: record.map(|record| record.id),
        };
        linked.chain(unexplained.iter().map(|lead| (*lead, None))).take(MAX_LINKS).map(link).collect()
    }

    fn is_timely(&self, record: &Record) -> bool {
        self.when.distance(record) <= self.when.within
    }

    /// Whether it is of a kind that leaves by a gateway.
    fn may_have_left(&self, record: &Record) -> bool {
        let peer = record.true_remote().ip;
        record.direction != Direction::In
            && !(record.peer_class().is_private() || peer.is_loopback() || record.peer.watched)
            && peer.is_ipv4() == self.address.ip.is_ipv4()
            && (self.address.port.is_none() || record.proto.has_ports())
    }
}

impl Lead {
    fn is(&self, record: &Record) -> bool {
        (self.inside, self.proto) == (record.seen_as(), record.proto)
            && fits(Some(self.peer), record.true_remote())
            && self.span.overlaps(life(record))
    }
}

impl Found<'_> {
    /// Whether it has the owner of the first match. With several owners the answer is not exact anyway.
    fn has_owner_of(&self, record: &Record) -> bool {
        self.linked.first().is_some_and(|(_, first)| first.owner_key() == record.owner_key())
    }
}

/// Adds what there is room for, and one of each owner in any case.
fn append(answer: &mut Answer, candidates: &[&Record]) {
    let mut owners = HashSet::default();
    for record in candidates {
        let is_new = owners.len() < Answer::MAX_OWNERS && owners.insert(record.owner_key());
        if is_new || answer.matches.len() < Answer::MAX_MATCHES {
            answer.matches.push((*record).clone());
        } else {
            *answer.matches_omitted.get_or_insert(0) += 1;
        }
    }
}

fn not_in_history(lead: &Lead) -> String {
    format!(
        "the gateway's log leads to {}, where the history has no sure record of that connection; \
         ask its node, or a hub",
        lead.inside.ip
    )
}

fn key(record: &Record) -> (&str, FlowId) {
    (&record.node, record.id)
}

fn sent(record: &Record) -> Option<(u64, u64)> {
    record.counts.map(|counts| (counts.tx_packets, counts.tx_bytes))
}
