//! Names the peers of connections that ended before this run, and before the cluster had answered.

use std::time::Duration;

use podwire_model::{Change, Clock, Finding, Kind, Party, Record};

use super::Namer;
use super::facts::{PATIENCE, far_end_of};

/// Stored records that wait for the cluster. Each is a change that adds no counts.
#[derive(Default)]
pub(super) struct Unconfirmed {
    records: Vec<Change>,
    wait_until: Duration,
}

impl Namer {
    pub(crate) fn ask_again<'a>(&mut self, ended: impl IntoIterator<Item = &'a Change>, now: Clock) {
        let is_wanted = |Change { record, .. }: &&Change| {
            let is_nameless = record.peer.identity.kind == Kind::Unknown;
            self.settings.has_cluster
                && (record.peer_unresolved || is_nameless && !record.true_remote().ip.is_loopback())
        };
        let Unconfirmed { records, wait_until } = &mut self.unconfirmed;
        let room = (self.settings.max_connections / 2).saturating_sub(records.len());
        for change in ended.into_iter().filter(is_wanted).take(room) {
            records.push(change.clone().into_ended());
            *wait_until = now.monotonic + PATIENCE;
        }
    }

    /// Adds the corrections that are due to the ends of the records that the last run left open.
    pub(crate) fn with_corrections(&mut self, mut changes: Vec<Change>, now: Clock) -> Vec<Change> {
        self.ask_again(&changes, now);
        let waiting = std::mem::take(&mut self.unconfirmed.records);
        if now.monotonic > self.unconfirmed.wait_until {
            return changes;
        }
        for mut change in waiting {
            let record = &mut change.record;
            let found = self.cluster.far_end(far_end_of(record), record.start, now);
            let Some(found) = found.filter(|found| found.is_final).cloned() else {
                self.unconfirmed.records.push(change);
                continue;
            };
            let Some(peer) = confirmed_peer(record, found) else { continue };
            let peer = self.names.in_its_range(peer, &self.settings.ranges, record.true_remote().ip);
            if record.peer_unresolved || peer != record.peer {
                (record.peer, record.peer_unresolved) = (peer, false);
                changes.push(change);
            }
        }
        changes
    }
}

/// `None` if the cluster cannot speak of that time.
fn confirmed_peer(record: &Record, found: Finding) -> Option<Party> {
    let (stored, is_nameless) = (&record.peer, found.peer.identity.kind == Kind::Unknown);
    let is_local = stored.identity.kind != Kind::Unknown && stored.node.as_ref() == Some(&record.node);
    // The last run's own watch also knew the Service, and the labels of that time.
    let knew_more = found.predates_watch && stored.identity.same_workload(&found.peer.identity);
    if knew_more || is_local && (stored.watched || is_nameless || stored.identity.kind != Kind::Pod) {
        return Some(stored.clone());
    }
    (!is_nameless || !found.predates_watch).then_some(Party { watched: stored.watched, ..found.peer })
}
