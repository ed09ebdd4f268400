//! Recent traffic, within bounds. No I/O, and no clock.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::IpAddr;
use std::ops::AddAssign;
use std::sync::Arc;
use std::time::Duration;

use podwire_model::{
    Direction, Endpoint, FlowId, Identity, Interval, Kind, Party, Proto, Record, Share, Window,
};

use super::rows::Row;

/// Stands for the peers, or the groups, that found no room.
pub(super) const OTHERS: &str = "(others)";
const TICK: Duration = Duration::from_millis(500);
/// Rates are averages over this many ticks.
const WINDOW: u32 = 20;
/// A busy connection is told of every 2 s or so. A longer interval was mostly silence.
const LONGEST_SPREAD: u32 = 6;
/// Past this, new ones keep only their owner, so that a flood is still named and pushes nobody out.
pub(super) const MAX_CONVERSATIONS: usize = 20_000;
/// Past this, a conversation still lists its largest.
pub(super) const MAX_CONNECTIONS: usize = 50_000;
const MAX_OF_A_CONVERSATION: usize = 100;

/// Bytes, and new connections.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Traffic {
    pub(super) sent: f64,
    pub(super) received: f64,
    pub(super) opened: f64,
}

#[derive(Clone, Default)]
pub(super) struct Meter {
    conversations: HashMap<Key, Conversation>,
    connections: usize,
    now: u32,
    /// The length of a past window, all of which is in the first tick.
    fixed_span: Option<Duration>,
    /// The first screen of a past window, as its source added it up.
    pub(super) groups: Option<Vec<Row>>,
    /// The latest tick in which something lost its peer, or found no room at all.
    crowded_at: Option<u32>,
    /// The only namespaces whose records come, for a user who may not see all.
    pub(super) namespaces: Option<BTreeSet<String>>,
}

/// The connections between one process and one port of a peer.
#[derive(Clone)]
pub(super) struct Conversation {
    pub(super) all: Series,
    /// Some of them.
    pub(super) connections: HashMap<FlowId, Series>,
}

#[derive(Clone)]
pub(super) struct Series {
    pub(super) record: Record,
    ticks: VecDeque<(u32, Traffic)>,
}

/// All that names a row, or decides where a byte counts.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    node: Arc<str>,
    ends: [Party; 2],
    dns: Option<Arc<str>>,
    address: Option<IpAddr>,
    service: (Proto, Direction, Option<u16>),
    marks: [bool; 4],
}

impl Meter {
    pub(super) fn of_the_past(span: Duration) -> Self {
        Self { now: 1, fixed_span: Some(span), ..Self::default() }
    }

    /// Takes the traffic of the whole window.
    pub(super) fn set_groups(&mut self, mut groups: Vec<Row>) {
        groups.iter_mut().for_each(|row| row.rate = row.rate.over(self.span().max(TICK).as_secs_f64()));
        self.crowded_at = groups.iter().any(|row| row.name == OTHERS).then_some(self.now);
        self.groups = Some(groups);
    }

    pub(super) fn is_of_the_past(&self) -> bool {
        self.fixed_span.is_some()
    }

    pub(super) fn add_record(&mut self, record: Record, window: Window) {
        let is_new = record.start >= window.since;
        self.add(record, is_new, 0..1);
    }

    /// Its counts are played out over as long as they took, so a steady connection has a steady rate.
    pub(super) fn add_interval(&mut self, interval: Interval) {
        let ticks = interval.to.since(interval.from).div_duration_f64(TICK).round() as u32;
        let is_new = interval.from <= interval.record.start;
        self.add(interval.record, is_new, self.now..self.now + ticks.clamp(1, LONGEST_SPREAD));
    }

    /// Forgets what has left the window.
    pub(super) fn advance(&mut self, since_start: Duration) {
        let now = since_start.div_duration_f64(TICK) as u32;
        if std::mem::replace(&mut self.now, now) == now {
            return;
        }
        let oldest = now.saturating_sub(WINDOW);
        self.conversations.retain(|_, conversation| {
            conversation.connections.retain(|_, series| series.forget_before(oldest));
            conversation.all.forget_before(oldest)
        });
        self.connections = self.conversations.values().map(|it| it.connections.len()).sum();
        self.crowded_at.take_if(|tick| *tick < oldest);
    }

    pub(super) fn conversations(&self) -> impl Iterator<Item = &Conversation> {
        self.conversations.values()
    }

    /// What the rates are averages over.
    pub(super) fn span(&self) -> Duration {
        self.fixed_span.unwrap_or(TICK * self.now.min(WINDOW))
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.crowded_at.is_some()
    }

    /// For each second. `None` if nothing of it is in the window yet.
    pub(super) fn rate(&self, series: &Series) -> Option<Traffic> {
        let passed = series.ticks.iter().filter(|(tick, _)| *tick < self.now).map(|(_, traffic)| *traffic);
        let sum = passed.reduce(|mut sum, more| {
            sum += more;
            sum
        })?;
        Some(sum.over(self.span().max(TICK).as_secs_f64()))
    }

    fn add(&mut self, record: Record, is_new: bool, ticks: std::ops::Range<u32>) {
        let counts = record.counts.unwrap_or_default();
        let (sent, received) = (counts.tx_bytes as f64, counts.rx_bytes as f64);
        let each = Traffic { sent, received, opened: is_new.into() }.over(ticks.len() as f64);
        let (mut key, mut vague, held) = (Key::of(&record), None, self.conversations.len());
        if held >= MAX_CONVERSATIONS && !self.conversations.contains_key(&key) {
            self.crowded_at = Some(self.now);
            key = Key::of(vague.insert(without_its_peer(&record)));
        }
        let conversation = match self.conversations.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(_) if held >= 2 * MAX_CONVERSATIONS => return,
            Entry::Vacant(place) => {
                let all = Series::new(vague.unwrap_or_else(|| record.clone()));
                place.insert(Conversation { all, connections: HashMap::new() })
            }
        };
        conversation.all.add(each, ticks.clone());

        let listed = &mut conversation.connections;
        if !listed.contains_key(&record.id) {
            let has_room = listed.len() < MAX_OF_A_CONVERSATION && self.connections < MAX_CONNECTIONS;
            if has_room || listed.is_empty() {
                self.connections += 1;
            } else if !make_room(listed, sent + received) {
                return;
            }
        }
        let series = listed.entry(record.id).or_insert_with(|| Series::new(record.clone()));
        series.record = record;
        series.add(each, ticks);
    }
}

/// Drops the smallest connection, if it is smaller than `bytes`.
fn make_room(listed: &mut HashMap<FlowId, Series>, bytes: f64) -> bool {
    let size = |series: &Series| series.ticks.iter().map(|(_, traffic)| traffic.bytes()).sum::<f64>();
    let smallest = listed.iter().map(|(id, series)| (*id, size(series))).min_by(|a, b| a.1.total_cmp(&b.1));
    smallest.is_some_and(|(id, size)| size < bytes && listed.remove(&id).is_some())
}

/// Keeps of the peer only what decides where a byte counts.
fn without_its_peer(record: &Record) -> Record {
    let nowhere = Endpoint::new(std::net::Ipv4Addr::UNSPECIFIED.into(), None);
    let identity = Identity {
        namespace: record.peer.identity.namespace.clone(),
        ..Identity::named(Kind::Unknown, OTHERS)
    };
    let peer = Party { identity: identity.into(), pid: None, process: None, ..record.peer.clone() };
    let (local, backend) = (Endpoint { port: None, ..record.local }, record.backend.map(|_| nowhere));
    Record { peer, local, remote: nowhere, backend, origin: None, dns: None, ..record.clone() }
}

impl Key {
    fn of(record: &Record) -> Self {
        let has_name = record.peer.identity.name.is_some();
        Self {
            node: record.node.clone(),
            ends: [&record.owner, &record.peer].map(|party| Party { pid: None, ..party.clone() }),
            dns: record.dns.clone(),
            address: (!has_name).then(|| record.true_remote().ip),
            service: (record.proto, record.direction, record.server_port()),
            marks: [
                record.outside.is_some(),
                record.backend.is_some(),
                record.counts_as_connection(),
                record.unresolved,
            ],
        }
    }
}

impl Series {
    fn new(record: Record) -> Self {
        Self { record, ticks: VecDeque::new() }
    }

    fn add(&mut self, each: Traffic, ticks: std::ops::Range<u32>) {
        for tick in ticks {
            match self.ticks.binary_search_by_key(&tick, |(tick, _)| *tick) {
                Ok(place) => self.ticks[place].1 += each,
                Err(place) => self.ticks.insert(place, (tick, each)),
            }
        }
    }

    /// Whether anything is left.
    fn forget_before(&mut self, oldest: u32) -> bool {
        self.ticks.retain(|(tick, _)| *tick >= oldest);
        !self.ticks.is_empty()
    }
}

impl Traffic {
    pub(super) fn bytes(self) -> f64 {
        self.sent + self.received
    }

    pub(super) fn part(self, share: Share) -> Self {
        let keep = |wanted, rate| if wanted { rate } else { 0.0 };
        let (sent, received) = (keep(share.sent, self.sent), keep(share.received, self.received));
        let (sent, received) = if share.is_turned { (received, sent) } else { (sent, received) };
        Self { sent, received, opened: keep(share.connection, self.opened) }
    }

    fn over(self, parts: f64) -> Self {
        Self { sent: self.sent / parts, received: self.received / parts, opened: self.opened / parts }
    }
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, more: Self) {
        self.sent += more.sent;
        self.received += more.received;
        self.opened += more.opened;
    }
}
