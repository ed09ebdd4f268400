//! Names what is wrong between clients and servers, from a few totals over the history.
//! `docs/health.md` has the rules.

mod failures;
mod group;
mod questions;
mod trends;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use podwire_model::{Filter, Gap, Outcome, Proto, Query, Record, Timestamp, Total, Window};
use serde::Serialize;

use self::failures::Witnesses;
use self::group::{End, Group, Pair, Reader};
use self::questions::{Detail, Questions, Stage};
use self::trends::{Course, STALL_MICROS};
use crate::policy::Policies;

/// What is usual for a pair comes from this long before the window.
const PAST: Duration = Duration::from_secs(6 * 3600);
/// Fewer may have lost a race between two addresses.
const MIN_GIVEN_UP: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "&str")]
pub enum Problem {
    Refused,
    NoEndpoints,
    Dropped,
    Backlog,
    NoReply,
    Reset,
    Dns,
    Loss,
    SlowNetwork,
    SlowServer,
}

impl From<Problem> for &str {
    fn from(problem: Problem) -> Self {
        [
            "refused",
            "no-endpoints",
            "dropped",
            "backlog",
            "no-reply",
            "reset",
            "dns",
            "loss",
            "slow-network",
            "slow-server",
        ][problem as usize]
    }
}

/// One problem of one client with one server.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub problem: Problem,
    pub client: String,
    pub server: String,
    pub proto: Proto,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    pub affected: u64,
    pub connections: u64,
    pub since: Timestamp,
    pub last: Timestamp,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<String>,
    pub evidence: String,
    /// If a policy could be its cause.
    #[serde(skip)]
    suspect: Option<Pair>,
}

/// Whose records the answers had, but for their gaps.
#[derive(Clone, Copy, Debug)]
pub struct Sight {
    pub has_every_node: bool,
    pub has_every_namespace: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("too many pairs of workloads have connections to judge them all; add a filter, such as -n NAME")]
pub struct TooManyPairs;

/// What the rules find for a pair.
struct Symptom {
    problem: Problem,
    affected: u64,
    span: (Timestamp, Timestamp),
    evidence: String,
    is_unanswered: bool,
}

/// Asks its questions one by one, and then judges.
pub struct Examination {
    questions: Questions,
    stage: Option<Stage>,
    reader: Reader,
    courses: BTreeMap<Pair, Course>,
    answers: BTreeMap<Stage, Vec<Group>>,
    is_incomplete: bool,
}

impl Examination {
    pub fn new(window: Window, filter: Filter) -> Self {
        Self {
            questions: Questions { window, filter, detail: Detail::Hosts },
            stage: Some(Stage::Trends),
            reader: Reader::default(),
            courses: BTreeMap::new(),
            answers: BTreeMap::new(),
            is_incomplete: false,
        }
    }

    /// It has a window of its own, and is for each node by itself.
    pub fn next_question(&self) -> Option<Query> {
        self.stage.map(|stage| self.questions.of(stage))
    }

    pub fn take_answer(&mut self, totals: Vec<Total>) -> Result<(), TooManyPairs> {
        let Some(stage) = self.stage else { return Ok(()) };
        if totals.iter().any(|total| total.overflow && total.estimated) {
            (self.questions.detail, self.stage) =
                (self.questions.detail.coarser().ok_or(TooManyPairs)?, Some(Stage::Trends));
            return Ok(());
        }
        self.is_incomplete |= totals.iter().any(|total| total.overflow);
        let Window { since, until } = self.questions.window;
        let groups =
            totals.into_iter().filter_map(|total| self.reader.read(total)).filter(|it| it.time < until);
        let mut groups = Vec::from_iter(groups.filter(|it| stage == Stage::Trends || it.time >= since));
        if stage == Stage::Trends {
            self.courses.clear();
            groups.retain(|it| it.outcome == Some(Outcome::Established));
        } else {
            groups.retain(|it| {
                stage != Stage::Abandoned
                    || it.is_by_client && it.is_an_unanswered_handshake() && it.vitals.failures == 0
            });
        }
        if matches!(stage, Stage::Failures | Stage::Abandoned) {
            failures::merge_scans(&mut groups);
        }
        // Each connection is in one of these three.
        let is_new = |it: &&Group| {
            stage == Stage::Trends || stage <= Stage::Abandoned && it.outcome != Some(Outcome::Established)
        };
        groups.iter().filter(is_new).for_each(|it| self.courses.entry(it.pair.clone()).or_default().add(it));
        if stage == Stage::Abandoned {
            groups = self.given_up(groups);
        }
        if stage != Stage::Trends {
            self.answers.insert(stage, groups);
        }
        self.stage = Stage::ALL.into_iter().find(|next| *next > stage && self.needs(*next));
        Ok(())
    }

    /// A client with a short time-out fails too, if it keeps trying and no longer gets through.
    fn given_up(&self, mut attempts: Vec<Group>) -> Vec<Group> {
        attempts.retain(|it| {
            self.courses.get(&it.pair).is_some_and(|course| !course.has_connected_since(it.time))
        });
        let mut counts = BTreeMap::<_, u64>::new();
        attempts.iter().for_each(|it| *counts.entry(it.pair.clone()).or_default() += it.sum.connections);
        attempts.retain(|it| counts[&it.pair] >= MIN_GIVEN_UP);
        for Group { vitals, sum, time, .. } in &mut attempts {
            (vitals.failures, vitals.failing) =
                (sum.connections, Some((*time, *time + self.questions.step_length())));
        }
        attempts
    }

    fn needs(&self, stage: Stage) -> bool {
        let (window, mut courses) = (self.questions.window, self.courses.iter());
        match stage {
            Stage::Trends | Stage::Failures | Stage::Abandoned => true,
            Stage::Unanswered => self
                .groups(Stage::Failures)
                .iter()
                .chain(self.groups(Stage::Abandoned))
                .any(Group::is_an_unanswered_handshake),
            Stage::Stalled => courses.any(|(_, course)| course.has_connected_after(STALL_MICROS, window)),
            Stage::Resent => courses.any(|(pair, course)| course.loss(pair, &self.questions).is_some()),
        }
    }

    fn groups(&self, stage: Stage) -> &[Group] {
        self.answers.get(&stage).map_or(&[], Vec::as_slice)
    }

    /// What the findings may lack, in words.
    pub fn caveat(&self) -> Option<&'static str> {
        match self.questions.detail {
            _ if self.is_incomplete => {
                Some("some connections were evicted from the history, and are not judged")
            }
            Detail::Hosts => None,
            Detail::NoPorts => {
                Some("ports are too many to judge one by one, as in a scan; a filter tells them apart")
            }
            Detail::Workloads | Detail::OneStep => {
                Some("outside servers are too many to judge one by one; a filter tells them apart")
            }
        }
    }

    /// The worst first.
    pub fn finish(self, sight: Sight, gaps: &[Gap]) -> Vec<Finding> {
        let window = self.questions.window;
        let witnesses = Witnesses::new(self.groups(Stage::Unanswered), sight, gaps);
        let by_pair = |stage| {
            let mut all = BTreeMap::<_, Vec<_>>::new();
            self.groups(stage).iter().for_each(|group| all.entry(&group.pair).or_default().push(group));
            all
        };
        let answers = [Stage::Failures, Stage::Abandoned, Stage::Stalled, Stage::Resent].map(by_pair);
        let calls = self.courses.iter().filter(|(_, course)| course.is_seen_by_its_client());
        let callers =
            BTreeSet::from_iter(calls.clone().map(|(pair, _)| (&pair.client, pair.proto, pair.port)));
        // A refusal on a host's loopback names the node, and a success the program that listens.
        let mut served_on_host = BTreeMap::new();
        for (pair, course) in calls.filter(|(pair, _)| pair.server.is_on_host) {
            let latest = served_on_host.entry((&pair.client, pair.proto, pair.port)).or_default();
            *latest = course.last_connected().max(*latest);
        }
        let mut findings = Vec::new();
        for (pair, course) in &self.courses {
            // A server's records speak only for clients whose own we lack.
            let is_by_client = course.is_seen_by_its_client();
            if !is_by_client && callers.contains(&(&pair.client, pair.proto, pair.port)) {
                continue;
            }
            let [failed, abandoned, stalled, resent] =
                answers.each_ref().map(|all| all.get(pair).map_or(&[][..], Vec::as_slice));
            let served = match pair.server.is_on_host {
                true => served_on_host.get(&(&pair.client, pair.proto, pair.port)).copied().flatten(),
                false => course.last_connected(),
            };
            let has_got_through = |group: &Group| {
                served
                    .zip(group.vitals.failing)
                    .is_some_and(|(step, (_, last))| last < step + self.questions.step_length())
            };
            let counts = |group: &&Group| {
                group.is_by_client == is_by_client
                    && !(failures::may_be_a_probe(group) && has_got_through(group))
            };
            let failed = failed.iter().chain(abandoned).copied().filter(counts);
            let stalled = if course.has_connected_after(STALL_MICROS, window) { stalled } else { &[] };
            let mut symptoms = failures::judge(pair, failed, stalled, &witnesses);
            let connections = course.connections(window);
            course.judge(pair, &self.questions, resent, &mut symptoms);
            findings.extend(symptoms.into_iter().map(|it| Finding {
                problem: it.problem,
                client: pair.client.to_string(),
                server: pair.server.to_string(),
                proto: pair.proto,
                port: pair.port,
                affected: it.affected,
                connections: connections.max(it.affected),
                since: it.span.0,
                last: it.span.1.min(window.until),
                policies: Vec::new(),
                evidence: it.evidence,
                suspect: it.is_unanswered.then(|| pair.clone()),
            }));
        }
        findings.sort_by_key(|it| (it.problem >= Problem::Loss, Reverse(it.affected), it.problem));
        findings
    }
}

impl Finding {
    /// Those whose policies could be its cause.
    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.suspect.iter().flat_map(|pair| [&pair.client, &pair.server]).filter_map(|end| end.namespace())
    }

    /// For some of its records, which [`Self::blame`] takes.
    pub fn samples(&self) -> Option<Query> {
        self.suspect.as_ref().filter(|_| self.namespaces().next().is_some()).map(questions::samples)
    }

    /// Names the policies that forbid `record`, if it is one of its own.
    pub fn blame(&mut self, record: &Record, policies: &Policies, sight: Sight) {
        let Some(pair) = self.suspect.as_ref().filter(|_| self.policies.is_empty()) else { return };
        if !End::are_those_of(pair, record) {
            return;
        }
        let Some((way, names)) = policies.forbidding(record, sight.has_every_namespace) else { return };
        // Egress policies are enforced on the client's node, whatever the server is.
        if self.problem == Problem::NoReply {
            self.problem = Problem::Dropped;
        }
        self.evidence += &format!("; NetworkPolicy {} allows no such {}", names.join(", "), way.name());
        self.policies = names;
    }
}
