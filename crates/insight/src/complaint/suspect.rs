//! A workload that fits some lines of a complaint. Its pods count as one, since they come and go meanwhile.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use podwire_model::{Identity, Kind, Party, Proto, Question, Record, Window};
use serde::Serialize;

use super::{Activity, joined};

/// A server logs an attempt up to this long after its connection began.
const LEAD: Duration = Duration::from_secs(5);
/// Good clocks differ by less.
const LAG: Duration = Duration::from_secs(1);
/// Of each list.
const MAX_NAMES: usize = 10;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Key(Kind, [Option<String>; 3]);

#[derive(Clone, Debug, Serialize)]
pub struct Suspect {
    /// Such as `Deployment shop/cart`.
    pub name: String,
    /// As its first match has it.
    pub owner: Party,
    /// The lines that may be its own.
    pub fits: u64,
    /// Those that are no other owner's.
    pub exact: u64,
    /// Those at whose time, or just before, it began a connection. A lasting one fits every line, and proves little.
    pub began: u64,
    /// Among owners that are otherwise alike, the quietest is the least likely to fit by chance.
    #[serde(skip)]
    pub(super) matches: u64,
    pub pods: BTreeSet<String>,
    pub processes: BTreeSet<Arc<str>>,
    pub nodes: BTreeSet<Arc<str>>,
    /// The names by which it knew its peers.
    pub dns: BTreeSet<Arc<str>>,
    /// Once [it has been asked for](Self::activity_query).
    pub activity: Vec<Activity>,
    /// The times of its lines.
    #[serde(skip)]
    pub(super) window: Option<Window>,
    #[serde(skip)]
    pub(super) peers: BTreeSet<(Proto, Option<u16>, String)>,
    /// The latest line in each of the three counts.
    #[serde(skip)]
    counted: [u64; 3],
}

impl Key {
    /// `None` for an owner with no name.
    pub(super) fn of(record: &Record) -> Option<Self> {
        let Identity { kind, namespace, name, uid, workload, workload_kind, .. } = &*record.owner.identity;
        let names = match kind {
            _ if !record.has_known_owner() => return None,
            // A script starts a process for each attempt.
            Kind::Process => {
                [Some(&*record.node), record.owner.process.as_deref(), record.owner.program.user()]
                    .map(|name| name.map(str::to_owned))
            }
            _ if workload.is_some() => [namespace, workload_kind, workload].map(Clone::clone),
            _ => [namespace, name, uid].map(Clone::clone),
        };
        Some(Self(*kind, names))
    }
}

impl Suspect {
    pub(super) fn new(record: &Record) -> Self {
        let owner = record.owner.clone();
        let name = owner
            .workload_name()
            .unwrap_or_else(|| format!("{} {}", owner.identity.kind, owner.full_name().unwrap_or_default()));
        let (pods, processes, nodes, dns, peers) = Default::default();
        Self {
            name,
            owner,
            fits: 0,
            exact: 0,
            began: 0,
            matches: 0,
            pods,
            processes,
            nodes,
            dns,
            activity: Vec::new(),
            window: None,
            peers,
            counted: [0; 3],
        }
    }

    /// Takes one of its matches for the line numbered `line`.
    pub(super) fn note(&mut self, line: u64, question: &Question, record: &Record, is_exact: bool) {
        let is_new = question
            .when
            .is_some_and(|when| (when.at - LEAD..when.named().until + LAG).contains(&record.start));
        self.matches += 1;
        let counts = [(&mut self.fits, true), (&mut self.exact, is_exact), (&mut self.began, is_new)];
        for ((count, holds), counted) in counts.into_iter().zip(&mut self.counted) {
            *count += u64::from(holds && std::mem::replace(counted, line) != line);
        }
        self.window = question.when.map(|when| joined(self.window, when.named())).or(self.window);
        let identity = &record.owner.identity;
        add(&mut self.pods, identity.name.as_ref().filter(|_| identity.kind == Kind::Pod));
        add(&mut self.processes, record.owner.process.as_ref());
        add(&mut self.nodes, Some(&record.node));
        add(&mut self.dns, record.dns.as_ref());
        if let Some(peer) = podwire_model::Field::Peer
            .value_of(record)
            .filter(|_| self.peers.len() < super::activity::MAX_OWN_PEERS)
        {
            self.peers.insert((record.proto, record.server_port(), peer.to_string()));
        }
    }
}

fn add<T: Clone + Ord>(names: &mut BTreeSet<T>, name: Option<&T>) {
    if let Some(name) = name.filter(|name| names.len() < MAX_NAMES && !names.contains(name)) {
        names.insert(name.clone());
    }
}
