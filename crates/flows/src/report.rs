//! Decides what the store and the followers are told after a round, and which flows have ended.

use std::collections::HashSet;
use std::time::Duration;

use podwire_directory::Directory;
use podwire_model::{Change, Clock, Counts, FlowId, Gap, Interval, Record, Timestamp};

use crate::flow::{CountSource, Flow};
use crate::naming::{Round, TENTATIVE};
use crate::nat::Tracked;
use crate::table::FlowKey;
use crate::{Settings, Tracker, summaries};

/// How long an interval is held back for its names. The store does not wait, and is corrected.
const NAME_WAIT: Duration = Duration::from_secs(2);
/// How long a closed connection's first record waits to be its last as well. The store begins the gap after
/// a crash early enough to cover this.
const BRIEF: Duration = Duration::from_millis(1200);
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

/// How much a report may hold back for a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    None,
    /// The store is behind, so tenants with many connections wait and leave its queue to the others.
    LightTenants,
    /// The store must hear of every flow now, because it is about to be asked.
    Store,
    /// Nothing can wait. Connections that are still open stay so.
    LastRound,
}

impl Tracker {
    /// Some changes never reached the store. The next report tells it of every open flow again, and
    /// whatever else it has as open is over.
    pub fn retell(&mut self) -> HashSet<FlowId> {
        let (keys, mut ids): (Vec<_>, HashSet<_>) =
            self.flows.all().map(|(key, flow)| (key, flow.record.id)).unzip();
        for key in keys {
            if let Some(flow) = self.flows.touch(key) {
                flow.reported.stale = true;
            }
        }
        ids.extend(self.preexisting.unfinished_ids());
        ids
    }

    /// Ends a round.
    pub fn report(&mut self, directory: &Directory, now: Clock, flush: Flush) -> Report {
        self.active.clear();
        self.check_the_wire(now);
        self.unseen_sends.count(&mut self.flows, &self.nat);
        self.prolong_summaries(now);
        self.record_failed_look_ups(now);
        let mut report = Report {
            wants_refresh: self.stand_in(directory, now, flush == Flush::LastRound),
            changes: self.namer.with_corrections(self.preexisting.take_ended(now), now),
            gaps: std::mem::take(&mut self.gaps),
            intervals: Vec::new(),
        };
        if self.read_at >= self.swept_at + SWEEP_INTERVAL {
            self.swept_at = self.read_at;
            let (idle_timeout, read_at) = (self.settings.idle_timeout, self.read_at);
            // A quiet flow's outside port is handed out again as soon as its entry has gone.
            let has_lapsed = |flow: &Flow| {
                flow.claim.and_then(|claim| self.nat.get(claim.id)).is_some_and(Tracked::has_lapsed)
            };
            self.flows.wake(|flow| {
                flow.closing.gone |= matches!(flow.source, CountSource::Datagram { .. }) && has_lapsed(flow);
                has_ended(flow, idle_timeout, read_at)
                    || !flow.is_established() && flow.judged(read_at) != flow.record.signs
                    || flow.names.is_a_nameless_pods() && directory.pods() > 0
            });
        }

        self.trust.reweigh_doubts(&mut self.flows, &self.addresses);

        let mut busy = self.flows.take_busy();

        let round = Round {
            directory,
            dns: &self.dns,
            addresses: &self.addresses,
            summaries: &self.summaries,
            is_crowded: false,
            now,
        };
        self.namer.name(&mut self.flows, &busy, &round);
        busy.append(&mut self.flows.take_busy());
        for key in busy {
            self.weigh_doubts(key);
            self.report_flow(key, &mut report, now, flush);
        }
        self.reported_at = now.monotonic;
        self.nat.expire(now);
        self.unjoined.expire(now);
        self.summaries.end_round(now);
        report
    }

    fn report_flow(&mut self, key: FlowKey, report: &mut Report, now: Clock, flush: Flush) {
        let is_last = flush == Flush::LastRound;
        let anchor = self.flows.get(key).and_then(|flow| self.anchor_of(flow));
        let is_heavy = |flow: &Flow| !flow.record.summary && self.flows.shares.is_heavy(flow.tenant);
        if flush == Flush::LightTenants && self.flows.get(key).is_some_and(is_heavy) {
            self.flows.touch(key);
            return;
        }
        let Some(flow) = self.flows.get_mut(key) else { return };
        let socket = flow.source.cgroup().zip(flow.source.cookie());
        let may_have_failed = flow.record.dns_error.is_none()
            && socket.is_some_and(|(cgroup, cookie)| self.dns.failures.awaits(cgroup, cookie));
        let is_over = has_ended(flow, self.settings.idle_timeout, self.read_at) && !may_have_failed
            || is_last && flow.is_closed();
        if is_over && flow.record.end.is_none() {
            (flow.record.end, flow.reported.stale) = (Some(last_seen(flow, now)), true);
        }
        let signs = flow.judged(self.read_at);
        flow.reported.stale |= std::mem::replace(&mut flow.record.signs, signs) != signs;
        report.wants_refresh |= flow.names.awaits_runtime();
        let age = self.read_at.saturating_sub(flow.opened_at);
        // Most connections are over when they are first seen, and so can be told of once.
        if flush == Flush::None
            && !is_over
            && flow.is_closed()
            && age < BRIEF
            && flow.reported.emitted_until.is_none()
        {
            self.flows.touch(key);
            return;
        }
        let has_grown =
            flow.record.counts.unwrap_or_default() != flow.reported.stored || flow.last >= self.reported_at;
        if flow.record.summary && has_grown {
            let gap = summaries::gap_of(flow, self.reported_at, now);
            match report.gaps.iter_mut().find(|known| known.reason == gap.reason) {
                Some(known) => (known.from, known.to) = (known.from.min(gap.from), known.to.max(gap.to)),
                None => report.gaps.push(gap),
            }
        }
        report.changes.extend(take_change(flow, anchor, now));

        let awaits_labels =
            flow.names.awaits_labels_since.is_some_and(|since| now.monotonic < since + NAME_WAIT);
        let awaits_names = flow.names.awaits_runtime() || flow.names.awaits_cluster || awaits_labels;
        let is_incomplete =
            flow.names.awaits_runtime() || flow.source == CountSource::Conntrack { polled: false };
        let is_worth_waiting =
            is_incomplete && age < NAME_WAIT || flow.names.awaits_cluster && age < TENTATIVE || awaits_labels;
        let is_held = is_worth_waiting && !is_last;
        let is_due = is_interval_due(flow, &self.settings, self.read_at, is_last);
        if is_due && !is_held {
            report.intervals.push(take_interval(flow, self.next_seq, self.read_at, now));
            self.next_seq += 1;
        }

        if flow.reported.final_emitted && !awaits_names {
            let Some(flow) = self.flows.remove(key) else { return };
            if flow.record.summary {
                self.summaries.forget(key, &flow);
            }
            self.trust.note_reliance(&flow, &self.addresses);
            self.unclaim(flow.claim, now);
        } else if has_unsent(flow) || is_due && is_held || flow.is_closed() || !flow.names.is_settled() {
            self.flows.touch(key);
        }
    }

    fn anchor_of(&self, flow: &Flow) -> Option<u64> {
        match flow.source {
            CountSource::Conntrack { .. } => {
                self.anchor_of_birth(self.nat.get(flow.claim?.id)?.entry.started)
            }
            socket => socket.cookie().map(|cookie| self.anchor(cookie)),
        }
    }
}

fn has_ended(flow: &Flow, idle_timeout: Duration, read_at: Duration) -> bool {
    flow.patience(idle_timeout).is_some_and(|patience| read_at >= flow.last + patience)
}

/// Never before the start, whatever the wall clock has done since.
fn last_seen(flow: &Flow, now: Clock) -> Timestamp {
    now.timestamp_of(flow.last).max(flow.record.start)
}

fn has_unsent(flow: &Flow) -> bool {
    flow.record.counts.unwrap_or_default() != flow.reported.emitted
}

/// The record with the counts that were added to `reported`, which then includes them.
fn news(record: &Record, reported: &mut Counts) -> Record {
    let before = std::mem::replace(reported, record.counts.unwrap_or_default());
    Record { counts: record.counts.map(|total| total.since(before)), ..record.clone() }
}

fn take_change(flow: &mut Flow, anchor: Option<u64>, now: Clock) -> Option<Change> {
    std::mem::take(&mut flow.reported.stale).then(|| Change {
        last_seen: last_seen(flow, now),
        anchor: anchor.filter(|_| flow.record.end.is_none()),
        record: news(&flow.record, &mut flow.reported.stored),
    })
}

fn is_interval_due(flow: &Flow, settings: &Settings, read_at: Duration, is_last: bool) -> bool {
    match flow.reported.emitted_until {
        _ if flow.reported.final_emitted => false,
        Some((_, previous)) if flow.record.end.is_none() => {
            let is_idle = read_at >= flow.last + settings.idle_timeout;
            has_unsent(flow) && (is_last || is_idle || read_at >= previous + settings.report_interval)
        }
        _ => true,
    }
}

fn take_interval(flow: &mut Flow, seq: u64, read_at: Duration, now: Clock) -> Interval {
    let beginning =
        if flow.reported.emitted_before { now.timestamp_of(flow.first) } else { flow.record.start };
    let from = flow.reported.emitted_until.map_or(beginning, |(until, _)| until);
    let latest = flow.record.end.unwrap_or(now.timestamp_of(read_at).max(last_seen(flow, now)));
    // The interval is half open, and holds its latest packet.
    let to = (latest + Duration::from_millis(1)).max(from);
    (flow.reported.emitted_until, flow.reported.final_emitted) =
        (Some((to, read_at)), flow.record.end.is_some());
    Interval {
        seq,
        from,
        to,
        is_final: flow.reported.final_emitted,
        record: news(&flow.record, &mut flow.reported.emitted),
    }
}
