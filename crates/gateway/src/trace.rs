//! Where a log says that a connection may have come from, and what to ask the history about that.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use podwire_model::{Endpoint, Gap, Proto, Question, Record, Timestamp, When, Window};

use crate::wanted::address_of;
use crate::{Logs, Place};

pub(crate) const MAX_LEADS: usize = 20_000;
/// The most addresses that the history is asked about.
pub(crate) const MAX_ASKED: usize = 256;
/// The most leads, and the most peers, that get a question of their own.
const MAX_SINGLE: usize = 8;
/// How much further than the question says the history is searched for the flows in a flow log.
const MAX_WIDENING: Duration = Duration::from_secs(300);
pub(crate) const TOO_MANY: &str =
    "too many connections fit to check them all; a port, --peer or a shorter time narrows them down";

/// Packets and bytes.
pub(crate) type Sent = (u64, u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cloud {
    Google,
    Aws,
}

/// A connection in the log that may be the one in question.
pub(crate) struct Lead {
    pub(crate) outer: Place,
    pub(crate) inner: Option<Place>,
    pub(crate) at: Timestamp,
    pub(crate) outside: Endpoint,
    pub(crate) inside: Endpoint,
    /// Its address may be unspecified.
    pub(crate) peer: Endpoint,
    pub(crate) proto: Proto,
    /// It was open at some moment of this.
    pub(crate) span: Window,
    /// It fits the question, so the history has to have it.
    pub(crate) is_certain: bool,
    /// Google's VM, or the outer flow of AWS that it may have become.
    pub(crate) group: u64,
    /// The outer flow's counts, if a record that has them rules out those that do not.
    pub(crate) sent: Option<Sent>,
    /// Its inner leg has the outer flow's counts, whatever its record has.
    pub(crate) is_twin: bool,
}

/// Why the history is asked something.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// For the lead at this place.
    Lead(usize),
    /// For all of an address's leads, and for its connections that the log has left out.
    Address(IpAddr),
    /// For connections that the log has left out.
    Peer,
}

/// One question's way through the logs.
pub struct Trace<'a> {
    pub(crate) logs: &'a Logs,
    pub(crate) question: Question,
    pub(crate) address: Endpoint,
    pub(crate) when: When,
    /// None if no log can be about the address.
    pub(crate) cloud: Option<Cloud>,
    /// The latest first.
    pub(crate) leads: Vec<Lead>,
    /// Further addresses that share the leads' public ports.
    pub(crate) neighbours: BTreeSet<IpAddr>,
    pub(crate) peers: Vec<Endpoint>,
    /// The sources of outer flows that the leads do not explain, and what to say unless they are nodes.
    pub(crate) strays: Vec<(IpAddr, &'static str)>,
    /// The counts of the outer flows that fit.
    pub(crate) sent: Vec<Sent>,
    /// Nothing shows that the address is this gateway's.
    pub(crate) is_unconfirmed: bool,
    /// The first reason why the answer cannot be exact.
    pub(crate) doubt: Option<String>,
    pub(crate) gaps: Vec<Gap>,
    pub(crate) asks: Vec<(Purpose, Question)>,
}

impl<'a> Trace<'a> {
    /// What to ask the history, for [`Self::judge`].
    pub fn questions(&self) -> impl Iterator<Item = Question> {
        self.asks.iter().map(|(_, question)| *question)
    }

    pub(crate) fn new(logs: &'a Logs, question: Question, address: Endpoint, when: When) -> Self {
        Self {
            logs,
            question,
            address,
            when,
            cloud: None,
            leads: Vec::new(),
            neighbours: BTreeSet::new(),
            peers: Vec::new(),
            strays: Vec::new(),
            sent: Vec::new(),
            is_unconfirmed: false,
            doubt: None,
            gaps: Vec::new(),
            asks: Vec::new(),
        }
    }

    pub(crate) fn doubt(&mut self, reason: impl Into<String>) {
        self.doubt.get_or_insert_with(|| reason.into());
    }

    /// Whether a group's leads are guesses at one connection.
    pub(crate) fn has_alternatives(&self) -> bool {
        self.cloud == Some(Cloud::Aws) && self.address.port.is_some()
    }

    pub(crate) fn plan(&mut self) {
        let (window, asked) = (self.when.window(), Question { when: Some(self.searched()), ..self.question });
        // An address's answer may be cut short, and more kinds of gap count against it.
        let is_near = |(place, lead): &(usize, &Lead)| *place == 0 || lead.span.overlaps(window);
        let near: Vec<_> = self.leads.iter().enumerate().filter(is_near).take(MAX_SINGLE + 1).collect();
        if self.address.port.is_some() && near.len() <= MAX_SINGLE {
            self.asks.extend(near.into_iter().map(|(place, lead)| {
                let (address, peer, proto) = (Some(lead.inside), Some(lead.peer), Some(lead.proto));
                (Purpose::Lead(place), Question { address, peer, proto, ..asked })
            }));
        }

        let mut addresses = std::mem::take(&mut self.neighbours);
        addresses.extend(self.leads.iter().map(|lead| lead.inside.ip));
        if addresses.len() > MAX_ASKED {
            self.doubt(TOO_MANY);
        }
        self.asks.extend(addresses.into_iter().take(MAX_ASKED).map(|ip| {
            (Purpose::Address(ip), Question { address: Some(Endpoint { ip, port: None }), ..asked })
        }));

        let peers = match address_of(self.question.peer) {
            Some(_) => &self.peers[..self.peers.len().min(1)],
            None => &self.peers[..self.peers.len().min(MAX_SINGLE)],
        };
        let by_peer = |peer: &Endpoint| Question { address: None, peer: Some(*peer), ..self.question };
        self.asks.extend(peers.iter().map(|peer| (Purpose::Peer, by_peer(peer))));
    }

    /// Every guess at a connection has to be looked up, though it may lie outside the question's time.
    fn searched(&self) -> When {
        let named = self.when.named();
        let reach = |lead: &Lead| named.since.since(lead.span.since).max(lead.span.until.since(named.until));
        let needed =
            self.leads.iter().filter(|_| self.has_alternatives()).map(reach).max().unwrap_or_default();
        let within = self.when.within;
        When { within: needed.clamp(within, within.saturating_add(MAX_WIDENING)), ..self.when }
    }
}

pub(crate) fn life(record: &Record) -> Window {
    Window::through(record.start, record.end.unwrap_or(Timestamp::MAX).max(record.start))
}
