//! Answers "whose connection is this?" about the present.
//!
//! The tracker is up to a round behind. A match that conntrack confirms at this moment is answered
//! at once. Anything else waits for a fresh round, and for the runtime if a name is missing.

use std::time::Duration;

use podwire_flows::{Candidates, Tracker};
use podwire_kernel::Clock;
use podwire_model::{Answer, Gap, Question, Verdict};
use tokio::time::{Instant, timeout_at};

use crate::backend::Agent;
use crate::engine::Core;

/// Well under the 5 s after which the callers of such services give up.
const DEADLINE: Duration = Duration::from_secs(3);
/// Beyond this many matches, one round is cheaper than a look-up for each.
const MAX_CONFIRMED: usize = 8;

impl Agent {
    /// `None` if the engine could not be heard from in time.
    pub(crate) async fn answer(&self, question: &Question) -> Option<Answer> {
        if let Some(answer) = confirmed_answer(&mut self.core(), question) {
            return Some(answer);
        }
        let deadline = Instant::now() + DEADLINE;
        {
            let Core { tracker, translator, .. } = &mut *self.core();
            translator.missed(tracker);
            translator.find(tracker, &Tracker::exact_tuples(question));
        }
        let mut latest = None;
        let mut runtime_error = None;
        while timeout_at(deadline, self.rounds.next()).await == Ok(true) {
            let candidates = open_candidates(&mut self.core(), question);
            let is_whole =
                !candidates.more_to_come && candidates.matches.iter().all(|(record, _)| !record.unresolved);
            latest = Some(candidates);
            if is_whole || runtime_error.is_some() {
                break;
            }
            // What is left of the time goes to the round that uses the refresh.
            runtime_error = self.directory.refreshed(deadline.duration_since(Instant::now()) / 2).await.err();
        }
        Some(self.judge(question, latest?, runtime_error))
    }

    fn judge(
        &self,
        question: &Question,
        candidates: Candidates,
        runtime_error: Option<podwire_directory::Error>,
    ) -> Answer {
        let (core, now) = (self.core(), Clock::now());
        let mut gaps = core.recent_gaps.clone();
        let mut doubt = |reason: &str| {
            gaps.push(Gap { from: now.timestamp(), to: now.timestamp(), reason: reason.to_owned() })
        };
        if candidates.more_to_come {
            doubt("conntrack has a matching entry whose owner is not known yet");
        }
        if candidates.matches.is_empty() && !core.translator.is_available() {
            doubt("conntrack is unavailable, so NAT cannot be followed");
        }
        let is_ours =
            question.address.is_none_or(|address| core.tracker.is_ours(address, &self.directory.read(), now));
        let mut answer = Answer::judge(
            question,
            candidates.matches.into_iter().map(|(record, _)| record).collect(),
            gaps,
            is_ours,
        );
        if let (Some(reason), Some(error)) = (&mut answer.reason, runtime_error) {
            *reason = format!("{reason}: {error}");
        }
        answer
    }
}

/// An exact answer, if every match's entry is still open in the kernel and no other entry fits.
fn confirmed_answer(core: &mut Core, question: &Question) -> Option<Answer> {
    let Core { tracker, translator, recent_gaps, .. } = core;
    translator.catch_up(tracker);
    let Candidates { matches, more_to_come } = tracker.candidates(question);
    if more_to_come || matches.len() > MAX_CONFIRMED || !translator.is_exact() {
        return None;
    }
    let mut records = Vec::with_capacity(matches.len());
    for (record, entry) in matches {
        let entry = entry?;
        translator.get(tracker, &entry.key)?.filter(|now| entry.continues_in(now) && !now.progress.closed)?;
        records.push(record);
    }
    // One tuple has one owner, whatever else was missed.
    let gaps = if Tracker::exact_tuples(question).is_empty() { recent_gaps.clone() } else { Vec::new() };
    Some(Answer::judge(question, records, gaps, true)).filter(|answer| answer.answer == Verdict::Exact)
}

/// Conntrack announces no close, and a connection without a socket is looked up only once a second.
fn open_candidates(core: &mut Core, question: &Question) -> Candidates {
    let Core { tracker, translator, .. } = core;
    let mut candidates = tracker.candidates(question);
    if candidates.matches.len() <= Answer::MAX_MATCHES {
        candidates.matches.retain(|(_, entry)| {
            let now = entry.as_ref().and_then(|entry| translator.get(tracker, &entry.key).flatten());
            now.is_none_or(|now| !now.progress.closed)
        });
    }
    candidates
}
