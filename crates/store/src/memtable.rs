//! Decides what a write must store. No I/O.
//!
//! [`Memtable::plan`] changes nothing, and [`Memtable::apply`] follows the commit. That is why a failed
//! write can be tried again.

use std::collections::hash_map::Entry;
use std::mem;

use foldhash::{HashMap, HashMapExt, HashSet};
use podwire_model::{Change, Counts, FlowId, Gap, Timestamp};

use crate::connection::{Connection, Sealing, Span, Tally};
use crate::metadata::{Corrections, Notes};
use crate::row::Row;

/// Past this, a new connection is stored as ended, under a gap.
const MAX_OPEN: usize = 1_000_000;
/// How many finished connections can still be corrected, at least. Two generations are kept, and
/// this many fill a hash table just short of doubling it.
const MAX_RECENT: usize = 28_000;

#[derive(Default)]
pub(crate) struct Memtable {
    pub(crate) sealing: Sealing,
    followed: HashMap<FlowId, Box<Connection>>,
    /// Those with unsealed rows, so that idle connections cost a sweep nothing.
    waiting: HashSet<FlowId>,
    swept_second: i64,
    recent: HashMap<FlowId, Finished>,
    less_recent: HashMap<FlowId, Finished>,
}

/// Enough of a finished connection to take it up again.
#[derive(Clone, Copy)]
struct Finished {
    final_seq: i64,
    span: Span,
    total: Option<Counts>,
}

/// All that one commit stores.
#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) steps: Vec<Step>,
    pub(crate) notes: Notes,
    second: i64,
}

/// What happens to one connection.
pub(crate) struct Step {
    pub(crate) connection: Box<Connection>,
    pub(crate) was_followed: bool,
    pub(crate) to_seal: Vec<Tally>,
}

impl Batch {
    pub(crate) fn is_empty(&self) -> bool {
        self.steps.is_empty() && self.notes.is_empty()
    }
}

impl Memtable {
    pub(crate) fn of(connections: Vec<Connection>) -> Self {
        let mut memtable = Self::default();
        connections.into_iter().for_each(|connection| memtable.follow(Box::new(connection)));
        memtable
    }

    /// In the order of their ids.
    pub(crate) fn connections(&self) -> Vec<&Connection> {
        let mut all: Vec<&Connection> = self.followed.values().map(Box::as_ref).collect();
        all.sort_unstable_by_key(|connection| connection.record.id);
        all
    }

    /// Gives them the slots of a new log, which has them in that order.
    pub(crate) fn renumber(&mut self) {
        let mut all: Vec<_> = self.followed.values_mut().collect();
        all.sort_unstable_by_key(|connection| connection.record.id);
        (0..).zip(all).for_each(|(slot, connection)| connection.slot = Some(slot));
    }

    /// When the oldest row that is not sealed was first written.
    pub(crate) fn unsealed_since(&self) -> Option<Timestamp> {
        let waiting = self.waiting.iter().filter_map(|id| self.followed.get(id));
        waiting.flat_map(|connection| &connection.unsealed).map(|tally| tally.first_written).min()
    }

    pub(crate) fn plan(&self, changes: &[Change], now: Timestamp) -> Batch {
        let mut batch = Batch { second: now.millis() / 1000, ..Batch::default() };
        let mut places = HashMap::with_capacity(changes.len());
        for change in changes {
            let place = *places.entry(change.record.id).or_insert_with(|| {
                let step = self.first_step(change, &mut batch.notes.corrections);
                batch.steps.push(step);
                batch.steps.len() - 1
            });
            if batch.steps[place].connection.absorb(change, now) {
                batch.notes.corrections.renamed.insert(change.record.id);
            }
        }
        if batch.second != self.swept_second || matches!(self.sealing, Sealing::Now) {
            let untouched = self.waiting.iter().filter(|id| !places.contains_key(id));
            let due = untouched
                .filter_map(|id| self.followed.get(id))
                .filter(|each| each.has_rows_due(now, self.sealing));
            batch.steps.extend(due.map(|connection| Step::new(connection.clone(), true)));
            // So that the same changes always make the same rows.
            batch.steps[places.len()..].sort_unstable_by_key(|step| step.connection.record.id);
        }
        for step in &mut batch.steps {
            step.to_seal = step.connection.take_rows_due(now, self.sealing);
        }
        batch.cut_short(MAX_OPEN.saturating_sub(self.followed.len()), now);
        batch
    }

    /// Takes in a committed batch, whose rows were numbered in order from `first_seq`.
    pub(crate) fn apply(&mut self, batch: Batch, first_seq: i64) {
        self.swept_second = batch.second;
        let mut last_seq = first_seq - 1;
        for Step { connection, was_followed, to_seal } in batch.steps {
            last_seq += to_seal.len() as i64;
            if !connection.is_finished() {
                self.follow(connection);
                continue;
            }
            let id = connection.record.id;
            if was_followed {
                self.followed.remove(&id);
                self.waiting.remove(&id);
            }
            if self.recent.len() >= MAX_RECENT {
                mem::swap(&mut self.recent, &mut self.less_recent);
                self.recent.clear();
            }
            let total = connection.record.counts;
            self.recent.insert(id, Finished { final_seq: last_seq, span: connection.span, total });
        }
    }

    /// Lets a final row of the last run be corrected. Returns whether there was room for it.
    pub(crate) fn recall(&mut self, row: &Row) -> bool {
        let finished =
            Finished { final_seq: row.seq, span: row.span, total: row.whole.or(row.record.counts) };
        self.recent.len() < MAX_RECENT && self.recent.insert(row.record.id, finished).is_none()
    }

    /// Gives up correcting the connections that finished before `seq`.
    pub(crate) fn forget_before(&mut self, seq: i64) {
        self.recent.retain(|_, finished| finished.final_seq >= seq);
        self.less_recent.retain(|_, finished| finished.final_seq >= seq);
    }

    /// Keeps only the fact that connections are open. A slice that has been lost may have sealed
    /// their other rows, and given them to exporters.
    pub(crate) fn drop_unsealed(&mut self) {
        self.forget_before(i64::MAX);
        for id in self.waiting.drain() {
            if let Entry::Occupied(mut entry) = self.followed.entry(id) {
                entry.get_mut().unsealed.clear();
                if entry.get().is_finished() {
                    entry.remove();
                }
            }
        }
    }

    fn first_step(&self, change: &Change, corrections: &mut Corrections) -> Step {
        let id = change.record.id;
        if let Some(connection) = self.followed.get(&id) {
            return Step::new(connection.clone(), true);
        }
        let mut connection = Box::new(Connection::before(change));
        if let Some(finished) = self.recent.get(&id).or_else(|| self.less_recent.get(&id)) {
            corrections.superseded.insert(finished.final_seq);
            corrections.renamed.insert(id);
            connection.has_rows = true;
            (connection.span, connection.record.counts) = (finished.span, finished.total);
        }
        Step::new(connection, false)
    }

    fn follow(&mut self, connection: Box<Connection>) {
        let id = connection.record.id;
        if connection.unsealed.is_empty() {
            self.waiting.remove(&id);
        } else {
            self.waiting.insert(id);
        }
        self.followed.insert(id, connection);
    }
}

impl Step {
    fn new(connection: Box<Connection>, was_followed: bool) -> Self {
        Self { connection, was_followed, to_seal: Vec::new() }
    }
}

impl Batch {
    /// Finishes the new connections for which there is no room, with their counts kept.
    fn cut_short(&mut self, room: usize, now: Timestamp) {
        let new = self.steps.iter_mut().filter(|step| !step.was_followed && !step.connection.is_finished());
        let mut from = None;
        for Step { connection, to_seal, .. } in new.skip(room) {
            connection.record.end.get_or_insert(connection.span.latest);
            to_seal.append(&mut connection.unsealed);
            from = Some(connection.last_seen.min(from.unwrap_or(now)));
        }
        self.notes.gaps.extend(from.map(|from| Gap {
            from,
            to: now,
            reason: "too many open connections".into(),
        }));
    }
}

#[cfg(test)]
mod tests {
    use podwire_model::Record;
    use serde_json::json;

    use super::*;

    const NOW: Timestamp = Timestamp::MIN;

    fn changes(ids: std::ops::Range<u64>, end: Option<Timestamp>) -> Vec<Change> {
        let record: Record = serde_json::from_value(json!({
            "id": FlowId(0), "start": NOW, "node": "n1", "proto": "tcp", "direction": "out",
            "outcome": "established", "owner": {"kind": "pod", "namespace": "shop", "name": "cart"},
            "local": "10.244.1.2:47244", "remote": "192.0.2.1:80", "peer": {"kind": "external"},
            "tx_bytes": 100, "rx_bytes": 5000, "tx_packets": 2, "rx_packets": 4
        }))
        .unwrap();
        let record = |id| Record { id: FlowId(id), end, ..record.clone() };
        ids.map(|id| Change { record: record(id), last_seen: NOW, anchor: None }).collect()
    }

    #[test]
    fn an_open_connection_with_no_room_is_stored_as_ended_under_a_gap() {
        let mut batch = Memtable::default().plan(&changes(0..3, None), NOW);
        batch.cut_short(2, NOW);
        let finished: Vec<_> = batch.steps.iter().map(|step| step.connection.is_finished()).collect();
        assert_eq!(finished, [false, false, true]);
        assert_eq!(batch.steps[2].to_seal[0].counts.tx_bytes, 100);
        assert_eq!(batch.notes.gaps[0].reason, "too many open connections");
    }

    #[test]
    fn only_the_latest_finished_connections_can_be_corrected() {
        let mut memtable = Memtable::default();
        let batch = memtable.plan(&changes(0..56_001, Some(NOW)), NOW);
        memtable.apply(batch, 1);
        let superseded =
            |id: u64| memtable.plan(&changes(id..id + 1, Some(NOW)), NOW).notes.corrections.superseded;
        assert_eq!(superseded(28_000), [28_001].into());
        assert!(superseded(27_999).is_empty());
    }
}
