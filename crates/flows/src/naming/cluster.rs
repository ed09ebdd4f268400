//! What the cluster has said of this node's pods and of their peers, and what is still to be asked.
//!
//! Nothing waits for an answer. A flow notes its question, and looks again in the next round.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use podwire_directory::Naming;
use podwire_model::{Clock, FarEnd, Finding, Findings, Identity, Lookups, Party, Timestamp};

/// Questions in one batch. Further ones are asked by their flows again.
const MAX_BATCH: usize = 2048;
/// Answers that are kept. An agent's memory follows its own traffic, and not the cluster's size.
const MAX_KNOWN: usize = 16_384;
/// No answer is final before the watch can have caught up with its time.
const WATCH_LAG: Duration = Duration::from_secs(2);
/// How soon an answer that was not final is asked for again.
const RETRY: Duration = Duration::from_millis(900);
/// A pod's labels can change while it runs.
const POD_REFRESH: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct ClusterView {
    pub node: Option<Arc<Identity>>,
    /// A final finding and a tentative one for each, by `is_final`. Under steady traffic there are always both.
    far_ends: HashMap<(FarEnd, bool), KnownEnd>,
    pods: HashMap<String, (Option<Arc<Identity>>, Duration)>,
    /// Likewise, by whether the time is old enough for a final answer.
    wanted_ends: HashMap<(FarEnd, bool), Timestamp>,
    wanted_pods: HashSet<String>,
}

struct KnownEnd {
    finding: Finding,
    /// The time that was asked about, up to which the finding holds.
    until: Timestamp,
    was_ripe: bool,
    answered_at: Duration,
}

impl ClusterView {
    pub(super) fn far_end(&mut self, end: FarEnd, at: Timestamp, now: Clock) -> Naming<Option<Party>> {
        let covers = |known: &&KnownEnd| (known.finding.since.min(known.until)..=known.until).contains(&at);
        let known = |is_final| self.far_ends.get(&(end, is_final)).filter(covers);
        if let Some(known) = known(true) {
            return Naming::Settled(Some(known.finding.peer.clone()));
        }
        let (tentative, is_ripe) = (known(false), now.timestamp().since(at) > WATCH_LAG);
        let is_due = tentative
            .is_none_or(|known| is_ripe && (!known.was_ripe || now.monotonic >= known.answered_at + RETRY));
        if is_due && self.wanted_ends.len() < MAX_BATCH {
            // The latest time is asked about, since its answer most likely holds for the earlier ones too.
            let wanted = self.wanted_ends.entry((end, is_ripe)).or_insert(at);
            *wanted = at.max(*wanted);
        }
        Naming::Pending(tentative.map(|known| known.finding.peer.clone()))
    }

    pub(crate) fn has_questions(&self) -> bool {
        !(self.wanted_ends.is_empty() && self.wanted_pods.is_empty())
    }

    pub(super) fn pod(&mut self, uid: &str, now: Duration) -> Option<Arc<Identity>> {
        let known = self.pods.get(uid);
        let is_due =
            known.is_none_or(|(pod, at)| now >= *at + if pod.is_some() { POD_REFRESH } else { RETRY });
        if is_due && self.wanted_pods.len() < MAX_BATCH / 4 && !self.wanted_pods.contains(uid) {
            self.wanted_pods.insert(uid.to_owned());
        }
        known?.0.clone()
    }

    pub(crate) fn take_lookups(&mut self) -> Lookups {
        Lookups {
            far_ends: self.wanted_ends.drain().map(|((end, _), at)| (end, at)).collect(),
            pods: self.wanted_pods.drain().collect(),
        }
    }

    pub(crate) fn learn(&mut self, lookups: Lookups, findings: Findings, now: Clock) {
        // Every flow of the last round has had its turn with what is dropped here.
        if self.far_ends.len() + self.pods.len() > MAX_KNOWN {
            (self.far_ends, self.pods) = Default::default();
        }
        self.node = findings.node.or(self.node.take());
        for ((end, until), finding) in lookups.far_ends.into_iter().zip(findings.far_ends) {
            let was_ripe = now.timestamp().since(until) > WATCH_LAG;
            self.far_ends.insert(
                (end, finding.is_final),
                KnownEnd { finding, until, was_ripe, answered_at: now.monotonic },
            );
        }
        for (uid, pod) in lookups.pods.into_iter().zip(findings.pods) {
            self.wanted_pods.remove(&uid);
            // A pod that has been deleted is still what it was.
            let pod = pod.or_else(|| self.pods.remove(&uid)?.0);
            self.pods.insert(uid, (pod, now.monotonic));
        }
    }
}
