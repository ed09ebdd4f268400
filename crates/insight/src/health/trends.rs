//! Loss and slowness: a pair's steps, held against its own past.

use std::collections::BTreeMap;

use podwire_model::{Histogram, Micros, Outcome, Timestamp, Vitals, Window};

use super::group::{Group, Pair};
use super::questions::Questions;
use super::{Problem, Symptom};

/// A handshake that took this long needed a second SYN.
pub(super) const STALL_MICROS: u32 = 900_000;
/// What is so many times the usual is a problem.
const FACTOR: u32 = 3;
/// No share of retransmits below the first is loss, and none above the second is usual.
const LOSS_SHARES: (f64, f64) = (0.02, 0.05);
/// The same for the share of outside clients that a server resets.
const STRANGERS_SHARES: (f64, f64) = (0.01, 0.5);
/// Retransmits beyond that share. A few come with every burst.
const MIN_EXCESS: f64 = 8.0;
/// The least by which a round trip, and a wait for the server, must have grown.
const MIN_SLOWER_MICROS: [u32; 2] = [10_000, 50_000];
/// A delayed acknowledgement adds up to this to a round trip.
const ACK_DELAY_MICROS: u32 = 60_000;
/// Of the past, and of slow ones.
const MIN_SAMPLES: u64 = 5;
/// Fewer slow ones are a tail, which `flows --health` shows.
const MIN_SLOW_SHARE: f64 = 0.25;
/// The log-likelihood ratio at which chance is ruled out, among thousands of pairs.
const MIN_EVIDENCE: f64 = 12.0;

/// A pair's steps, by their starts. The first may be its past.
#[derive(Default)]
pub(super) struct Course(BTreeMap<Timestamp, Period>);

/// As the server saw it, and as the client did.
#[derive(Default)]
struct Period {
    connections: [u64; 2],
    vitals: [Vitals; 2],
    has_connected: bool,
}

/// A run of steps with many slow ones.
struct Slowdown {
    steps: (Timestamp, Timestamp),
    slow: Histogram,
    usual: u32,
    evidence: f64,
}

impl Period {
    /// The retransmits of both ends, and their segments.
    fn resent(&self) -> [f64; 2] {
        let [server, client] = &self.vitals;
        [server.retransmits + client.retransmits, server.segments + client.segments].map(|count| count as f64)
    }
}

impl Course {
    pub(super) fn add(&mut self, group: &Group) {
        let (period, side) = (self.0.entry(group.time).or_default(), usize::from(group.is_by_client));
        period.connections[side] += group.sum.connections;
        // The SYNs of an attempt that failed are no loss.
        if group.outcome == Some(Outcome::Established) {
            period.vitals[side].merge(&group.vitals);
            period.has_connected |= group.sum.connections > 0;
        }
    }

    pub(super) fn has_connected_since(&self, time: Timestamp) -> bool {
        self.last_connected() >= Some(time)
    }

    /// The start of that step.
    pub(super) fn last_connected(&self) -> Option<Timestamp> {
        self.0.iter().rfind(|(_, period)| period.has_connected).map(|(time, _)| *time)
    }

    pub(super) fn is_seen_by_its_client(&self) -> bool {
        self.0.values().any(|period| period.connections[1] > 0)
    }

    pub(super) fn connections(&self, window: Window) -> u64 {
        let side = usize::from(self.is_seen_by_its_client());
        self.0.range(window.since..).map(|(_, period)| period.connections[side]).sum()
    }

    pub(super) fn has_connected_after(&self, micros: u32, window: Window) -> bool {
        self.0
            .range(window.since..)
            .flat_map(|(_, period)| &period.vitals)
            .any(|it| it.connect.count_from(micros) > 0)
    }

    /// Adds to `symptoms`, and takes out what is only an effect.
    pub(super) fn judge(
        &self,
        pair: &Pair,
        questions: &Questions,
        resent: &[&Group],
        symptoms: &mut Vec<Symptom>,
    ) {
        let (window, side) = (questions.window, usize::from(self.is_seen_by_its_client()));
        let connections = self.connections(window).max(1);
        let is_backlogged =
            symptoms.iter().any(|it| it.problem == Problem::Backlog && it.affected * 10 >= connections);
        if pair.client.is_outside() {
            symptoms
                .retain(|it| it.problem != Problem::Reset || self.are_unusually_many(it.affected, window));
        }
        if let Some((loss, share)) = self.loss(pair, questions).filter(|_| !is_backlogged) {
            let by = |is_by_client| {
                resent
                    .iter()
                    .filter(|it| it.is_by_client == is_by_client)
                    .map(|it| it.sum.connections)
                    .sum::<u64>()
            };
            let step = questions.step_length();
            let is_silence = |it: &Symptom| {
                matches!(it.problem, Problem::Dropped | Problem::Backlog | Problem::NoReply)
                    && it.span.0 < loss.span.1 + step
                    && it.span.1 + step >= loss.span.0
            };
            symptoms.retain(|it| !is_silence(it) || !self.may_come_of_loss(it, share, questions));
            // What is in flight when an outage begins is sent again and again.
            if symptoms.iter().any(|it| is_silence(it) && it.span.0 < loss.span.0 + step) {
                return;
            }
            return symptoms.push(Symptom { affected: by(true).max(by(false)).max(1), ..loss });
        }
        if pair.server.is_a_crowd() {
            return;
        }
        let symptom = |problem, what: &str, slowdown: Slowdown| {
            let [now, usual] = [slowdown.slow.percentile(50).unwrap_or(0), slowdown.usual].map(Micros::text);
            Symptom {
                problem,
                affected: slowdown.slow.count().min(connections),
                span: (slowdown.steps.0, slowdown.steps.1 + questions.step_length()),
                evidence: format!("{what} {now} or more, where {usual} is usual"),
                is_unanswered: false,
            }
        };
        let network = self.slowdown(window, MIN_SLOWER_MICROS[0], |period| &period.vitals[side].rtt);
        let network = network.filter(|it| !pair.has_a_crowd_of_clients() && self.handshakes_agree(it, side));
        symptoms.extend(network.map(|it| symptom(Problem::SlowNetwork, "a round trip takes", it)));
        let server = self.slowdown(window, MIN_SLOWER_MICROS[1], |period| &period.vitals[side].response);
        symptoms.extend(
            server
                .filter(|_| !is_backlogged)
                .map(|it| symptom(Problem::SlowServer, "beyond the round trip, the first byte takes", it)),
        );
    }

    /// Strangers provoke a few resets, as by a request that is too large.
    fn are_unusually_many(&self, failures: u64, window: Window) -> bool {
        let past = self
            .0
            .range(..window.since)
            .map(|(_, past)| past.vitals[0].failures as f64 / past.connections[0].max(1) as f64);
        let share = (past.sum::<f64>() * f64::from(FACTOR)).clamp(STRANGERS_SHARES.0, STRANGERS_SHARES.1);
        failures >= MIN_SAMPLES && failures as f64 >= share * self.connections(window) as f64
    }

    /// Whether this `share` of retransmits accounts for so many attempts that went unanswered.
    fn may_come_of_loss(
        &self,
        Symptom { affected, span, .. }: &Symptom,
        share: f64,
        questions: &Questions,
    ) -> bool {
        let side = usize::from(self.is_seen_by_its_client());
        let steps = self
            .0
            .range(questions.window.since..)
            .filter(|(time, _)| span.0 < **time + questions.step_length() && **time <= span.1);
        let attempts = steps.map(|(_, period)| period.connections[side]).sum::<u64>() as f64;
        self.last_connected().is_some_and(|step| span.0 < step + questions.step_length())
            && *affected as f64 <= attempts * (share * f64::from(FACTOR)).min(0.5) + MIN_SAMPLES as f64
    }

    /// Finds the run of steps with the greatest excess, as Kadane's algorithm does, and gives its share of retransmits.
    pub(super) fn loss(&self, pair: &Pair, questions: &Questions) -> Option<(Symptom, f64)> {
        let since = questions.window.since;
        let usual = self
            .0
            .range(..since)
            .map(|(_, past)| past.resent())
            .find(|[_, sent]| *sent > 0.0)
            .map(|[resent, sent]| resent / sent);
        let limit = usual.map_or(0.0, |share| share * f64::from(FACTOR)).max(LOSS_SHARES.0);
        // Some of a crowd always have a bad line.
        let is_a_crowd = pair.has_a_crowd_of_clients() || pair.server.is_a_crowd();
        let limit =
            if is_a_crowd { usual.map(|_| limit.max(LOSS_SHARES.1))? } else { limit.min(LOSS_SHARES.1) };
        let excess = |[resent, sent]: [f64; 2]| resent - limit * sent;
        let (mut run, mut worst) = ((since, [0.0; 2]), None::<(_, [f64; 2])>);
        for (time, period) in self.0.range(since..) {
            if excess(run.1) <= 0.0 {
                run = (*time, [0.0; 2]);
            }
            run.1 = [0, 1].map(|part| run.1[part] + period.resent()[part]);
            if excess(run.1) >= worst.map_or(MIN_EXCESS, |(_, counts)| excess(counts)) {
                worst = Some(((run.0, *time + questions.step_length()), run.1));
            }
        }
        let (span, [resent, sent]) = worst?;
        let usual = usual.map_or(String::new(), |share| format!(", where {:.1}% is usual", share * 100.0));
        let share = resent / sent.max(resent);
        let evidence = format!("{resent} of {sent} segments ({:.1}%) were sent again{usual}", share * 100.0);
        Some((Symptom { problem: Problem::Loss, affected: 0, span, evidence, is_unanswered: false }, share))
    }

    /// The likeliest change: each step is tried as its first, with all before it as the past.
    fn slowdown(
        &self,
        window: Window,
        least: u32,
        times: impl Fn(&Period) -> &Histogram,
    ) -> Option<Slowdown> {
        if self.0.range(window.since..).map(|(_, period)| times(period).count_from(least)).sum::<u64>()
            < MIN_SAMPLES
        {
            return None;
        }
        let (mut past, mut likeliest) = (Histogram::default(), None::<Slowdown>);
        for (first, period) in &self.0 {
            if let Some(usual) =
                past.percentile(50).filter(|_| *first >= window.since && past.count() >= MIN_SAMPLES)
            {
                let limit = usual.saturating_mul(FACTOR).max(usual.saturating_add(least));
                let before = (past.count_from(limit) as f64 + 0.5) / (past.count() as f64 + 1.0);
                let mut run = Histogram::default();
                for (last, period) in self.0.range(first..) {
                    run.merge(times(period));
                    let (slow, all) = (run.count_from(limit) as f64, run.count() as f64);
                    let share = slow / all;
                    let evidence = slow * (share / before).ln()
                        + (all - slow) * ((1.0 - share).max(f64::MIN_POSITIVE) / (1.0 - before)).ln();
                    let is_marked = slow >= MIN_SAMPLES as f64 && share >= MIN_SLOW_SHARE.max(before);
                    if is_marked && evidence > likeliest.as_ref().map_or(MIN_EVIDENCE, |it| it.evidence) {
                        likeliest = Some(Slowdown {
                            steps: (*first, *last),
                            slow: run.tail_from(limit),
                            usual,
                            evidence,
                        });
                    }
                }
            }
            past.merge(times(period));
        }
        likeliest
    }

    /// A server that takes its time delays its acknowledgements too, but not its handshakes.
    fn handshakes_agree(&self, slowdown: &Slowdown, side: usize) -> bool {
        let mut handshakes = Histogram::default();
        self.0
            .range(slowdown.steps.0..=slowdown.steps.1)
            .for_each(|(_, period)| handshakes.merge(&period.vitals[side].connect));
        let round_trip = slowdown.slow.percentile(50).unwrap_or(0);
        match handshakes.count() {
            ..MIN_SAMPLES => round_trip > ACK_DELAY_MICROS,
            all => handshakes.count_from(round_trip / FACTOR) as f64 >= all as f64 * MIN_SLOW_SHARE / 2.0,
        }
    }
}
