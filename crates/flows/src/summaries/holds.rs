//! Keeps a summary open while a connection in it lives. An idle one sends nothing that would.

use std::collections::HashMap;
use std::time::Duration;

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

fn second(time: Duration) -> u32 {
    time.as_secs() as u32
}
