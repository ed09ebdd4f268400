//! What the cluster has said of this node's pods and of their peers, and what is still to be asked.
//!
//! Nothing waits for an answer. A flow notes its question, and looks again in the next round.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use podwire_directory::Naming;
use podwire_model::{Clock, FarEnd, Finding, Findings, Identity, Lookups, Timestamp};

use super::labels::Relabellings;
use crate::fair::{Priority, Shares, Tenant};

/// Questions in one batch. Further ones are asked by their flows again.
const MAX_BATCH: usize = 2048;
/// Answers that are kept. An agent's memory follows its own traffic, and not the cluster's size.
const MAX_KNOWN: usize = 16_384;
/// Answers about one far end: those of two batches.
const MAX_PER_END: usize = 8;
/// No answer is final before the watch can have caught up with its time.
const WATCH_LAG: Duration = Duration::from_secs(2);
/// By now a working watch has also heard from a late kubelet, and every answer is final.
const ALL_FINAL: Duration = Duration::from_secs(32);
/// How soon an answer that was not final is asked for again.
const RETRY: Duration = Duration::from_millis(900);
/// Nothing announces that a pod's zone or its controller's owner has changed.
const POD_REFRESH: Duration = Duration::from_secs(30);
/// A pod that has been quiet for this long may be gone, and is forgotten.
const POD_MEMORY: Duration = Duration::from_secs(600);

pub(crate) struct ClusterCache {
    /// Whose share of the batch the next questions take.
    pub(super) asker: Tenant,
    shares: Shares,
    pub node: Option<Arc<Identity>>,
    pub(super) relabellings: Relabellings,
    /// The oldest first.
    far_ends: HashMap<FarEnd, Vec<KnownEnd>>,
    known_ends: usize,
    pods: HashMap<String, KnownPod>,
    /// One question for each age, so that steady traffic cannot keep older flows from their final answers. Overdue
    /// times that a later answer did not reach back to have their own, by where that answer begins.
    wanted_ends: HashMap<(FarEnd, Age, Option<Timestamp>), Timestamp>,
    wanted_pods: HashSet<String>,
}

/// How likely the answer about a time is to be final.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd)]
enum Age {
    Fresh,
    Ripe,
    Overdue,
}

impl Age {
    fn of(at: Timestamp, now: Clock) -> Self {
        match now.timestamp().since(at) {
            age if age > ALL_FINAL => Self::Overdue,
            age if age > WATCH_LAG => Self::Ripe,
            _ => Self::Fresh,
        }
    }
}

struct KnownEnd {
    finding: Finding,
    /// The time that was asked about, up to which the finding holds.
    until: Timestamp,
    /// That of `until`, when the answer came.
    age: Age,
    answered_at: Duration,
}

impl KnownEnd {
    fn since(&self) -> Timestamp {
        self.finding.since.min(self.until)
    }

    fn covers(&self, at: Timestamp) -> bool {
        (self.since()..=self.until).contains(&at)
    }

    fn replaces(&self, older: &Self) -> bool {
        self.covers(older.since())
            && self.covers(older.until)
            && (self.finding.is_final || !older.finding.is_final)
    }
}

/// One of this node's pods. Its times are on the monotonic clock.
#[derive(Default)]
struct KnownPod {
    identity: Option<Arc<Identity>>,
    /// What it was until `since`.
    before: Option<Arc<Identity>>,
    since: Duration,
    /// When word came that its labels have changed, until the new ones come.
    outdated_at: Option<Duration>,
    answered_at: Duration,
    used_at: Duration,
}

impl Default for ClusterCache {
    fn default() -> Self {
        let (node, relabellings, far_ends, known_ends, pods, wanted_ends, wanted_pods) = Default::default();
        Self {
            asker: Tenant::PASSING,
            shares: Shares::new(MAX_BATCH),
            node,
            relabellings,
            far_ends,
            known_ends,
            pods,
            wanted_ends,
            wanted_pods,
        }
    }
}

impl ClusterCache {
    /// The best that is known of who was there at that time. It is asked for until it is final.
    pub(super) fn far_end(&mut self, end: FarEnd, at: Timestamp, now: Clock) -> Option<&Finding> {
        let answers = || self.far_ends.get(&end).into_iter().flatten();
        let covering = answers().filter(|known| known.covers(at));
        // Of equals, this picks the latest.
        let best = covering.max_by_key(|known| known.finding.is_final);
        let age = Age::of(at, now);
        let is_due = best.is_none_or(|known| {
            let may_differ = known.age < age || now.monotonic >= known.answered_at + RETRY;
            !known.finding.is_final && age != Age::Fresh && may_differ
        });
        if is_due && self.shares.has_room(self.asker, Priority::High) {
            // The latest time is asked about, since its answer most likely holds for the earlier ones too.
            let later = answers().filter(|known| known.age == Age::Overdue && known.since() > at);
            let wanted =
                self.wanted_ends.entry((end, age, later.map(KnownEnd::since).min())).or_insert_with(|| {
                    self.shares.take(self.asker);
                    at
                });
            *wanted = at.max(*wanted);
        }
        best.map(|known| &known.finding)
    }

    pub(crate) fn has_questions(&self) -> bool {
        !(self.wanted_ends.is_empty() && self.wanted_pods.is_empty())
    }

    /// A pod of this node as it was at `last`, the latest packet of a flow that has it as `had` so far.
    pub(super) fn pod(
        &mut self,
        uid: &str,
        had: Option<&Arc<Identity>>,
        last: Duration,
        now: Duration,
    ) -> Naming<Option<Arc<Identity>>> {
        let Some(known) = self.pods.get_mut(uid) else {
            want(&mut self.wanted_pods, uid);
            return Naming::Pending(had.cloned());
        };
        known.used_at = now;
        let refresh = if known.identity.is_some() { POD_REFRESH } else { RETRY };
        if known.outdated_at.is_some() || now >= known.answered_at + refresh {
            want(&mut self.wanted_pods, uid);
        }
        match &known.identity {
            None => Naming::Pending(had.cloned()),
            Some(pod) if last < known.since => {
                Naming::Settled(Some(had.or(known.before.as_ref()).unwrap_or(pod).clone()))
            }
            Some(pod) if known.outdated_at.is_some_and(|at| at <= last) => Naming::Pending(Some(pod.clone())),
            Some(pod) => Naming::Settled(Some(pod.clone())),
        }
    }

    pub(crate) fn take_lookups(&mut self) -> Lookups {
        self.shares = Shares::new(MAX_BATCH);
        Lookups {
            far_ends: self.wanted_ends.drain().map(|((end, ..), at)| (end, at)).collect(),
            pods: self.wanted_pods.drain().collect(),
            ..Lookups::default()
        }
    }

    pub(crate) fn learn(&mut self, lookups: Lookups, findings: Findings, now: Clock) {
        self.node = findings.node.or(self.node.take());
        // Every flow of the last round has had its turn with what is dropped here.
        if self.known_ends > MAX_KNOWN {
            (self.far_ends, self.known_ends) = Default::default();
        }
        for ((end, until), finding) in lookups.far_ends.into_iter().zip(findings.far_ends) {
            let age = Age::of(until, now);
            self.learn_end(end, KnownEnd { finding, until, age, answered_at: now.monotonic });
        }

        let memory = if self.pods.len() > MAX_KNOWN { RETRY } else { POD_MEMORY };
        self.pods.retain(|_, known| now.monotonic < known.used_at + memory);
        if self.relabellings.hear(&findings.relabelled, now) {
            for (uid, known) in &mut self.pods {
                if known.identity.as_ref().is_some_and(|pod| self.relabellings.of(pod) == now.timestamp()) {
                    known.outdated_at.get_or_insert(now.monotonic);
                    want(&mut self.wanted_pods, uid);
                }
            }
        }
        for (uid, pod) in lookups.pods.into_iter().zip(findings.pods) {
            self.wanted_pods.remove(&uid);
            self.pods.entry(uid).or_default().learn(pod, now.monotonic);
        }
    }

    fn learn_end(&mut self, end: FarEnd, new: KnownEnd) {
        let known = self.far_ends.entry(end).or_default();
        self.known_ends -= known.len();
        known.retain(|older| !new.replaces(older));
        if known.len() == MAX_PER_END {
            known.remove(0);
        }
        known.reserve_exact(1);
        known.push(new);
        self.known_ends += known.len();
    }
}

impl KnownPod {
    fn learn(&mut self, pod: Option<Arc<Identity>>, now: Duration) {
        let changed_at = self.outdated_at.take().unwrap_or(now);
        if self.answered_at.is_zero() {
            self.used_at = now;
        }
        self.answered_at = now;
        // A pod that has been deleted is still what it was.
        if pod.is_some() && pod != self.identity {
            self.before = std::mem::replace(&mut self.identity, pod);
            self.since = changed_at;
        }
    }
}

fn want(wanted: &mut HashSet<String>, uid: &str) {
    if wanted.len() < MAX_BATCH / 4 && !wanted.contains(uid) {
        wanted.insert(uid.to_owned());
    }
}

#[cfg(test)]
mod tests {
    use podwire_model::{Kind, Party, Proto};

    use super::*;

    #[test]
    fn a_time_before_the_peer_changed_is_answered_while_ever_newer_ones_fall_overdue() {
        let at = |second: u64| Timestamp::MIN + Duration::from_secs(second);
        let end = FarEnd { proto: Proto::TCP, address: "10.244.1.5:9000".parse().unwrap(), backend: None };
        let (mut cache, changed) = (ClusterCache::default(), at(2));
        let mut is_answered = false;
        // A slow agent's first round comes when both sides of the change are overdue.
        for second in 40..44 {
            let now = Clock { monotonic: Duration::from_secs(second), wall: Duration::from_secs(second) };
            is_answered = cache.far_end(end, at(1), now).is_some();
            cache.far_end(end, at(second - 35), now);
            let lookups = cache.take_lookups();
            let find = |(_, asked): &(FarEnd, Timestamp)| Finding {
                peer: Party::new(Identity::of_kind(Kind::Pod).into()),
                is_final: true,
                since: if *asked < changed { Timestamp::MIN } else { changed },
                predates_watch: false,
            };
            let findings =
                Findings { far_ends: lookups.far_ends.iter().map(find).collect(), ..Findings::default() };
            cache.learn(lookups, findings, now);
        }
        assert!(is_answered);
    }
}
