//! Decides what the store and the followers are told after a round, and which flows have ended.

use std::collections::HashSet;
use std::time::Duration;

use podwire_directory::Directory;
use podwire_kernel::Clock;
use podwire_model::{Change, FlowId, Gap, Interval, Record};

use crate::Tracker;
use crate::flow::{Flow, Witness};
use crate::table::FlowKey;

/// How long an interval is held back for its names. The store does not wait, and is corrected.
const NAME_WAIT: Duration = Duration::from_secs(2);
/// How often all flows are checked for having gone idle.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// What a round has to tell.
#[derive(Debug, Default)]
pub struct Report {
    pub changes: Vec<Change>,
    pub intervals: Vec<Interval>,
    pub gaps: Vec<Gap>,
    /// A name is waiting for the directory to be refreshed.
    pub wants_refresh: bool,
}

impl Tracker {
    /// Ends a round.
    pub fn report(&mut self, directory: &Directory, now: Clock) -> Report {
        self.make_report(directory, now, false)
    }

    /// Ends the last round, holding nothing back. Connections that are still open stay so.
    pub fn final_report(&mut self, directory: &Directory, now: Clock) -> Report {
        self.make_report(directory, now, true)
    }

    /// Some changes never reached the store. The next report tells it of every open flow again, and
    /// whatever else it has as open is over.
    pub fn retell(&mut self) -> HashSet<FlowId> {
        let (keys, mut ids): (Vec<_>, HashSet<_>) =
            self.flows.all().map(|(key, flow)| (key, flow.record.id)).unzip();
        for key in keys {
            if let Some(flow) = self.flows.touch(key) {
                flow.told.stale = true;
            }
        }
        ids.extend(self.elders.unfinished_ids());
        ids
    }

    fn make_report(&mut self, directory: &Directory, now: Clock, is_last: bool) -> Report {
        let mut report = Report {
            wants_refresh: self.stand_in(directory, now, is_last),
            changes: self.elders.take_ended(now),
            gaps: std::mem::take(&mut self.gaps),
            intervals: Vec::new(),
        };
        if self.read_at >= self.swept_at + SWEEP_INTERVAL {
            self.swept_at = self.read_at;
            let (idle_timeout, read_at) = (self.settings.idle_timeout, self.read_at);
            self.flows.wake(|flow| has_ended(flow, idle_timeout, read_at));
        }

        let mut busy = self.flows.take_busy();
        busy.iter().for_each(|key| self.name_owner(*key, directory, now));
        busy.iter().for_each(|key| self.name_peer(*key, directory, now));
        busy.append(&mut self.flows.take_busy());
        for key in busy {
            self.report_flow(key, &mut report, now, is_last);
        }
        self.nat.expire(now);
        report
    }

    fn report_flow(&mut self, key: FlowKey, report: &mut Report, now: Clock, is_last: bool) {
        let anchor = self.flows.get(key).and_then(|flow| self.anchor_of(flow));
        let Some(flow) = self.flows.get_mut(key) else { return };
        let last_seen = now.timestamp_of(flow.last).max(flow.record.start);
        if flow.record.end.is_none()
            && (has_ended(flow, self.settings.idle_timeout, self.read_at) || is_last && flow.is_closed())
        {
            (flow.record.end, flow.told.stale) = (Some(last_seen), true);
        }
        let total = flow.record.counts.unwrap_or_default();
        let since = |told| Record {
            counts: flow.record.counts.map(|total| total.since(told)),
            ..flow.record.clone()
        };
        let has_ended = flow.record.end.is_some();

        let change = flow.told.stale.then(|| Change {
            record: since(flow.told.stored),
            last_seen,
            anchor: anchor.filter(|_| !has_ended),
        });

        let quiet = self.read_at.saturating_sub(flow.last);
        let has_unsent = total != flow.told.emitted;
        let is_due = match flow.told.emitted_until {
            _ if flow.told.final_emitted => false,
            None => true,
            Some(_) if has_ended => true,
            Some((_, at)) => {
                has_unsent
                    && (is_last
                        || self.read_at >= at + self.settings.report_interval
                        || quiet >= self.settings.idle_timeout)
            }
        };
        let is_incomplete =
            flow.names.awaits_runtime() || flow.witness == Witness::Conntrack { polled: false };
        let is_held =
            is_incomplete && !is_last && !flow.closing.cut && self.read_at < flow.opened_at + NAME_WAIT;
        let record = (is_due && !is_held).then(|| since(flow.told.emitted));

        if change.is_some() {
            (flow.told.stored, flow.told.stale) = (total, false);
            report.changes.extend(change);
        }
        if let Some(record) = record {
            let beginning =
                if flow.told.emitted_before { now.timestamp_of(flow.first) } else { record.start };
            let from = flow.told.emitted_until.map_or(beginning, |(until, _)| until);
            // The interval is half open, and holds the latest packet.
            let to = if has_ended { last_seen } else { now.timestamp_of(self.read_at).max(last_seen) }
                + Duration::from_millis(1);
            let to = to.max(from);
            report.intervals.push(Interval { seq: self.next_seq, from, to, is_final: has_ended, record });
            self.next_seq += 1;
            (flow.told.emitted, flow.told.emitted_until, flow.told.final_emitted) =
                (total, Some((to, self.read_at)), has_ended);
        }
        report.wants_refresh |= flow.names.awaits_runtime();

        // A flow that was cut short is over the limit, and cannot wait for its name.
        if flow.told.final_emitted && (!flow.names.awaits_runtime() || flow.closing.cut) {
            let claim = self.flows.remove(key).and_then(|flow| flow.claim);
            self.unclaim(claim, now);
        } else if total != flow.told.emitted
            || is_due && is_held
            || flow.is_closed()
            || !flow.names.is_settled()
        {
            self.flows.touch(key);
        }
    }

    fn anchor_of(&self, flow: &Flow) -> Option<u64> {
        match flow.witness {
            Witness::Conntrack { .. } => self.anchor_of_birth(self.nat.get(flow.claim?.id)?.entry.started),
            socket => socket.cookie().map(|cookie| self.anchor(cookie)),
        }
    }
}

fn has_ended(flow: &Flow, idle_timeout: Duration, read_at: Duration) -> bool {
    flow.closing.cut || flow.patience(idle_timeout).is_some_and(|patience| read_at >= flow.last + patience)
}
