//! Keeps a summary open while a connection in it lives. An idle one sends nothing that would.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::time::Duration;

use podwire_model::sockets::{Row, RowKind, SocketState};
use podwire_model::{Clock, Proto, nat};

use super::{HEARTBEAT, Summaries};
use crate::Tracker;
use crate::table::FlowKey;

/// How long a summary waits for the survey or listing that tells what it holds, should none ever come.
const UNSURE_PATIENCE: Duration = Duration::from_secs(600);

/// Of sockets by their cookies, or of entries by the hashes of their keys.
pub(crate) struct Holds {
    /// With the second at which each was last known to live.
    by_connection: HashMap<u64, (FlowKey, u32)>,
    counts: HashMap<FlowKey, usize>,
    /// Summaries that may have connections which are not listed here, and since when.
    unsure: HashMap<FlowKey, Duration>,
    limit: usize,
}

impl Holds {
    pub(super) fn new(limit: usize) -> Self {
        Self { by_connection: HashMap::new(), counts: HashMap::new(), unsure: HashMap::new(), limit }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.counts.is_empty() && self.unsure.is_empty()
    }

    /// A connection stays with the summary that first held it.
    pub(super) fn hold(&mut self, connection: Option<u64>, summary: FlowKey, now: Duration) {
        if connection.is_some_and(|connection| self.renew(connection, now)) {
            return;
        }
        if let Some(connection) = connection.filter(|_| self.by_connection.len() < self.limit) {
            self.by_connection.insert(connection, (summary, second(now)));
            *self.counts.entry(summary).or_default() += 1;
        } else {
            self.unsure.insert(summary, now);
        }
    }

    /// Whether it is held.
    pub(super) fn renew(&mut self, connection: u64, now: Duration) -> bool {
        self.by_connection.get_mut(&connection).map(|(_, seen)| *seen = second(now)).is_some()
    }

    /// Returns the summary that held it.
    pub(crate) fn release(&mut self, connection: u64) -> Option<FlowKey> {
        let (summary, _) = self.by_connection.remove(&connection)?;
        let count = self.counts.get_mut(&summary)?;
        *count -= 1;
        if *count == 0 {
            self.counts.remove(&summary);
        }
        Some(summary)
    }

    /// Drops what a survey or listing that `began` then has not renewed.
    pub(crate) fn sweep(&mut self, began: Duration) {
        self.by_connection.retain(|_, (_, seen)| *seen >= second(began));
        self.by_connection.shrink_to_fit();
        self.unsure.retain(|_, since| *since >= began);
        self.counts.clear();
        self.by_connection.values().for_each(|(summary, _)| *self.counts.entry(*summary).or_default() += 1);
    }

    pub(super) fn summaries(&mut self, now: Duration) -> impl Iterator<Item = FlowKey> {
        self.unsure.retain(|_, since| now < *since + UNSURE_PATIENCE);
        self.counts.keys().chain(self.unsure.keys()).copied()
    }
}

impl Tracker {
    pub(super) fn hold_socket(&mut self, summary: FlowKey, row: &Row, now: Clock) {
        let is_closing = row.released || row.sent.rst || row.received.rst;
        let cookie = match row.kind {
            RowKind::Stream { .. } if is_closing => return self.release_socket(row.cookie, row.last),
            RowKind::Stream { state, .. } if state == SocketState::Synchronized || row.received.syn => {
                Some(row.cookie)
            }
            // Only a survey can tell which sockets these were.
            RowKind::Handshake { .. } if row.received.plain => None,
            RowKind::Summary if row.tuple.proto == Proto::TCP => None,
            _ => return,
        };
        self.summaries.sockets.hold(cookie, summary, now.monotonic);
    }

    /// It has closed, or has a flow from now on.
    pub(crate) fn release_socket(&mut self, cookie: u64, at: Duration) {
        let summary = self.summaries.sockets.release(cookie);
        self.prolong(summary, at);
    }

    pub(crate) fn release_entry(&mut self, key: &nat::Key, now: Clock) {
        if !self.summaries.entries.is_empty() {
            let summary = self.summaries.entries.release(self.summaries.hasher.hash_one(key));
            self.prolong(summary, now.monotonic);
        }
    }

    /// For each entry of a listing.
    pub(crate) fn renew_entry(&mut self, key: &nat::Key, now: Clock) -> bool {
        !self.summaries.entries.is_empty()
            && self.summaries.entries.renew(self.summaries.hasher.hash_one(key), now.monotonic)
    }

    pub(crate) fn prolong_summaries(&mut self, now: Clock) {
        let (Summaries { sockets, entries, .. }, every) =
            (&mut self.summaries, HEARTBEAT.min(self.settings.idle_timeout / 2));
        for key in Vec::from_iter(sockets.summaries(now.monotonic).chain(entries.summaries(now.monotonic))) {
            let is_due = self.flows.get(key).is_some_and(|flow| self.read_at >= flow.last + every);
            self.prolong(is_due.then_some(key), self.read_at);
        }
    }

    pub(super) fn prolong(&mut self, summary: Option<FlowKey>, until: Duration) {
        if let Some(flow) = summary.and_then(|key| self.flows.touch(key)) {
            (flow.last, flow.reported.stale) = (flow.last.max(until), true);
        }
    }

    /// Whether a survey could end a summary.
    pub fn holds_sockets(&self) -> bool {
        !self.summaries.sockets.is_empty()
    }

    /// The same for a listing of conntrack.
    pub fn holds_entries(&self) -> bool {
        !self.summaries.entries.is_empty()
    }
}

fn second(time: Duration) -> u32 {
    time.as_secs() as u32
}
