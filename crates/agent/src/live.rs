//! Answers "whose connection is this?" about the present.
//!
//! The tracker is up to a round behind. A match that conntrack confirms at this moment is answered
//! at once. Anything else waits for a fresh round, and for the runtime if a name is missing.

use std::time::Duration;

use podwire_flows::{Candidate, Tracker};
use podwire_kernel::read_clock;
use podwire_model::{Answer, Gap, Holder, Question, Record, Scope, Verdict};
use tokio::time::{Instant, timeout, timeout_at};

use crate::backend::Agent;
use crate::engine::Core;
use crate::rounds::RoundKind;

/// Well under the 5 s after which the callers of such services give up.
const DEADLINE: Duration = Duration::from_secs(3);
/// The owner is known without the cluster, so its additions are worth only a short wait.
const CLUSTER_PATIENCE: Duration = Duration::from_millis(300);
/// Beyond this many matches, one round is cheaper than a look-up for each.
const MAX_CONFIRMED: usize = 8;

/// What the tracker knew after the last round that there was time for.
pub(crate) struct Settled {
    matches: Vec<Record>,
    pub doubt: Option<&'static str>,
    runtime_error: Option<podwire_directory::Error>,
}

impl Agent {
    /// `None` if the engine could not be heard from in time.
    pub(crate) async fn answer(&self, question: &Question, scope: &Scope) -> Option<Answer> {
        match self.confirmed_answer(question, scope) {
            Some(answer) => Some(answer),
            None => self.considered_answer(question, scope).await,
        }
    }

    /// An exact answer, if every match's entry is still open in the kernel and no other entry fits.
    pub(crate) fn confirmed_answer(&self, question: &Question, scope: &Scope) -> Option<Answer> {
        let Core { tracker, translator, recent_gaps, .. } = &mut *self.core();
        if !translator.is_exact() {
            return None;
        }
        translator.catch_up(tracker);
        let mut candidates = tracker.candidates(question);
        if candidates.iter().any(|candidate| scope.might_own(&candidate.record)) {
            return None;
        }
        candidates.retain(|candidate| scope.concerns(&candidate.record));
        if candidates.len() > MAX_CONFIRMED || tracker.has_more_to_come(question) || !translator.is_exact() {
            return None;
        }
        let mut records = Vec::with_capacity(candidates.len());
        for Candidate { record, entry, entry_vouches, awaits_cluster } in candidates {
            let entry = entry.filter(|_| entry_vouches && !awaits_cluster)?;
            translator
                .get(tracker, &entry.key)?
                .filter(|now| entry.continues_in(now) && !now.progress.closed)?;
            records.push(record);
        }
        // One tuple has one owner, whatever else was missed.
        let gaps = if Tracker::exact_tuples(question).is_empty() { recent_gaps.clone() } else { Vec::new() };
        let is_the_nodes = question.address.is_some_and(|address| tracker.is_node_address(address.ip));
        let holder = if is_the_nodes { Holder::Node } else { Holder::Workload };
        Some(Answer::judge(question, records, gaps, holder)).filter(|answer| answer.answer == Verdict::Exact)
    }

    pub(crate) async fn considered_answer(&self, question: &Question, scope: &Scope) -> Option<Answer> {
        {
            let Core { tracker, translator, .. } = &mut *self.core();
            translator.find(tracker, &Tracker::exact_tuples(question));
        }
        let settled = self.settle(question, scope, RoundKind::Round).await?;
        Some(self.confirmed_answer(question, scope).unwrap_or_else(|| self.judge(question, scope, settled)))
    }

    /// Runs rounds until whatever fits the question has its record and its name, or time is up.
    pub(crate) async fn settle(
        &self,
        question: &Question,
        scope: &Scope,
        kind: RoundKind,
    ) -> Option<Settled> {
        let deadline = Instant::now() + DEADLINE;
        let (mut latest, mut runtime_error, mut cluster_batch) =
            (None, None, Some(self.cluster.next_batch()));
        while timeout_at(deadline, self.rounds.next(kind)).await == Ok(true) {
            let (matches, more_to_come) = {
                let mut core = self.core();
                let matches = open_matches(&mut core, question, scope);
                if matches.iter().all(|it| it.record.summary) && question.when.is_none() {
                    core.tracker.look_harder(question);
                }
                (matches, core.tracker.has_more_to_come(question))
            };
            let awaits_cluster = matches.iter().any(|candidate| candidate.awaits_cluster);
            let matches: Vec<_> = matches.into_iter().map(|candidate| candidate.record).collect();
            let is_whole = !more_to_come && matches.iter().all(|record| !record.unresolved);
            let doubt = match () {
                // It is not known to be about the caller's connection, and would tell of another's.
                () if !scope.is_everything() => None,
                () if more_to_come => Some("conntrack has a matching entry whose owner is not known yet"),

                () => None,
            };
            latest = Some((matches, doubt));
            if is_whole || runtime_error.is_some() {
                let Some(mut batch) = cluster_batch.take().filter(|_| awaits_cluster) else { break };
                if timeout(CLUSTER_PATIENCE, batch.changed()).await.is_err() {
                    break;
                }
                continue;
            }
            // What is left of the time goes to the round that uses the refresh.
            runtime_error = self.directory.refreshed(deadline.duration_since(Instant::now()) / 2).await.err();
        }
        let (mut matches, doubt) = latest?;
        let doubt = doubt.or(matches.iter().any(|record| scope.might_own(record)).then_some(Gap::UNNAMED));
        matches.retain(|record| scope.concerns(record));
        Some(Settled { matches, doubt, runtime_error: runtime_error.filter(|_| scope.is_everything()) })
    }

    fn judge(
        &self,
        question: &Question,
        scope: &Scope,
        Settled { matches, doubt, runtime_error }: Settled,
    ) -> Answer {
        let (core, now) = (self.core(), read_clock());
        let doubts = doubt.into_iter().chain(core.translator.blind_spot().filter(|_| matches.is_empty()));
        let mut gaps = core.recent_gaps.clone();
        gaps.extend(doubts.map(|reason| Gap {
            from: now.timestamp(),
            to: now.timestamp(),
            reason: reason.to_owned(),
        }));
        let holder = match question.address {
            Some(address) if core.tracker.is_node_address(address.ip) => Holder::Node,
            Some(address) if !core.tracker.is_ours(address, scope, &self.directory.read(), now) => {
                Holder::Unknown
            }
            _ => Holder::Workload,
        };
        let mut answer = Answer::judge(question, matches, gaps, holder);
        if let (Some(reason), Some(error)) = (&mut answer.reason, runtime_error) {
            *reason = format!("{reason}: {error}");
        }
        answer
    }
}

/// The candidates, less those that the kernel knows to be over: conntrack announces no close, nor the
/// end of an entry that is older than the agent.
fn open_matches(core: &mut Core, question: &Question, scope: &Scope) -> Vec<Candidate> {
    let Core { tracker, translator, .. } = core;
    let mut candidates = tracker.candidates(question);
    // One that awaits its name may yet turn out to be the caller's.
    candidates.retain(|Candidate { record, .. }| scope.might_own(record) || scope.concerns(record));
    if candidates.len() <= Answer::MAX_MATCHES && question.when.is_none() {
        candidates.retain(|candidate| {
            let Some(entry) = &candidate.entry else { return true };
            match translator.get(tracker, &entry.key) {
                Some(Some(now)) if entry.continues_in(&now) => !now.progress.closed,
                // A socket does without its entry, but its translation may be another's by now.
                Some(_) => !entry.is_translated(),
                None => true,
            }
        });
    }
    candidates
}
