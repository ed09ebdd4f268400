//! Cloud NAT's log. An entry has both sides of a connection, but only its start, and some entries are left out.

mod read;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use podwire_model::{Endpoint, Proto, Record, Timestamp, Window};

pub(crate) use self::read::{Kept, find_addresses};
use crate::Place;
use crate::coverage::Coverage;
use crate::index::Index;
use crate::trace::{Cloud, Lead, MAX_LEADS, TOO_MANY, Trace, life};
use crate::wanted::{address_of, fits};

/// How far an entry's time may be from its connection's on the node's clock.
const SKEW: Duration = Duration::from_secs(10);
/// The same, for an entry that rules a record out. It could be that of another connection from the same port.
const CLOSE: Duration = Duration::from_secs(2);
/// How many entries from before the time are looked at. An older connection is only a candidate.
const MAX_EARLIER: usize = 2000;

#[derive(Clone, Copy)]
struct Entry {
    at: Timestamp,
    inside: Endpoint,
    outside: Endpoint,
    peer: Endpoint,
    proto: Proto,
    /// A hash of its name. A public port belongs to one VM at a time.
    vm: u64,
    place: Place,
    /// The lowest are the last to make room.
    rank: u32,
}

type Named = HashMap<IpAddr, BTreeSet<IpAddr>>;

pub(crate) struct CloudNat {
    /// In order of time.
    entries: Vec<Entry>,
    by_outside: Index<Endpoint>,
    by_inside: Index<(Endpoint, Endpoint, Proto)>,
    by_peer: Index<IpAddr>,
    by_vm: Index<u64>,
    /// Those of the questions' addresses that any entry has, each with some of the addresses behind it.
    named: Named,
    coverage: Coverage,
}

impl Entry {
    /// The connection was open at some moment of this.
    fn span(&self) -> Window {
        Window::through(self.at - SKEW, self.at + SKEW)
    }

    fn inner(&self) -> (Endpoint, Endpoint, Proto) {
        (self.inside, self.peer, self.proto)
    }
}

impl CloudNat {
    fn new(mut entries: Vec<Entry>, named: Named, coverage: Coverage) -> Self {
        entries.sort_unstable_by_key(|entry| (entry.at, entry.inner(), entry.outside, entry.place));
        // Exports overlap.
        entries.dedup_by_key(|entry| (entry.at, entry.inner(), entry.outside));
        Self {
            by_outside: Index::new(&entries, |entry| entry.outside),
            by_inside: Index::new(&entries, Entry::inner),
            by_peer: Index::new(&entries, |entry| entry.peer.ip),
            by_vm: Index::new(&entries, |entry| entry.vm),
            entries,
            named,
            coverage,
        }
    }

    pub(crate) fn names(&self, ip: IpAddr) -> bool {
        self.named.contains_key(&ip)
    }

    pub(crate) fn follow(&self, trace: &mut Trace) {
        let (question, address, window) = (trace.question, trace.address, trace.when.window());
        trace.doubt = self.coverage.lack(trace.when);
        if !self.names(address.ip) {
            trace.doubt(format!("the address is neither a node's nor in the gateway's log: {}", address.ip));
            return;
        }
        trace.cloud = Some(Cloud::Google);
        trace.peers.extend(question.peer.filter(|_| address_of(question.peer).is_some()));
        let has_begun = |entry: &Entry| entry.span().since < window.until;
        let is_earlier = |entry: &Entry| entry.span().until <= window.since;
        let entries: Box<dyn Iterator<Item = &Entry>> = match (address.port, address_of(question.peer)) {
            (Some(_), _) => Box::new(self.by_outside.back(&self.entries, address, has_begun)),
            (None, Some(peer)) => Box::new(self.by_peer.back(&self.entries, peer, has_begun)),
            (None, None) => Box::new(self.entries[..self.entries.partition_point(has_begun)].iter().rev()),
        };
        let (mut holders, mut tuples, mut earlier) = (HashMap::default(), HashSet::default(), 0);
        for entry in entries {
            earlier += usize::from(is_earlier(entry));
            if earlier > MAX_EARLIER {
                break;
            }
            // Before the time began, its port had gone to another VM or connection, or it had got another port.
            let is_replaced = is_earlier(entry)
                && (*holders.entry((entry.outside, entry.proto)).or_insert(entry.vm) != entry.vm
                    || !tuples.insert((entry.outside, entry.peer, entry.proto))
                    || self.current(entry.inner(), window).all(|it| it.place != entry.place));
            let is_asked = address.covers(entry.outside) && fits(question.peer, entry.peer);
            if is_replaced || !is_asked || question.proto.is_some_and(|proto| proto != entry.proto) {
                continue;
            }
            if trace.leads.len() == MAX_LEADS {
                trace.doubt(TOO_MANY);
                break;
            }
            trace.leads.push(Lead {
                outer: entry.place,
                inner: None,
                at: entry.at,
                outside: entry.outside,
                inside: entry.inside,
                peer: entry.peer,
                proto: entry.proto,
                span: entry.span(),
                is_certain: (window.since..window.until).contains(&entry.at),
                group: entry.vm,
                sent: None,
                is_twin: false,
            });
        }
        // With no peer to ask by, the other addresses that can have had it show what the log has left out.
        match (address.port, trace.leads.first()) {
            (Some(_), Some(latest)) if trace.peers.is_empty() => {
                let entries = self.by_vm.back(&self.entries, latest.group, has_begun).take(MAX_EARLIER);
                trace.neighbours.extend(entries.map(|entry| entry.inside.ip));
            }
            (None, Some(_)) if trace.peers.is_empty() => trace.neighbours.extend(&self.named[&address.ip]),
            _ => {}
        }
    }

    /// Whether the log shows that the connection had another public address or port.
    pub(crate) fn rules_out(&self, record: &Record, address: Endpoint, window: Window) -> bool {
        let entries = self.current((record.seen_as(), record.true_remote(), record.proto), window);
        let is_own =
            |entry: &&Entry| Window::through(entry.at - CLOSE, entry.at + CLOSE).overlaps(life(record));
        let mut own = entries.filter(is_own).peekable();
        own.peek().is_some() && own.all(|entry| !address.covers(entry.outside))
    }

    /// An inner tuple's entries in `window`, and the last one before it.
    fn current(&self, inner: (Endpoint, Endpoint, Proto), window: Window) -> impl Iterator<Item = &Entry> {
        let entries = self.by_inside.back(&self.entries, inner, move |it| it.span().since < window.until);
        let mut is_past = false;
        entries.take_while(move |entry| !std::mem::replace(&mut is_past, entry.span().until <= window.since))
    }
}
