//! Answers from ClickHouse, which also has the nodes that have left.

use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;
use std::time::Duration;

use futures_util::StreamExt;
use podwire_api::serving::Writer;
use podwire_api::{Coverage, Event};
use podwire_clickhouse::{Answers, Archive, Failure, Survey};
use podwire_model::{
    Answer, Gap, Holder, Query, Question, Ranking, Scope, SourceStatus, Timestamp, When, Window,
};
use tokio::time::{Instant, timeout, timeout_at};

use super::verdict::Evidence;
use super::{Inquiry, gap, named_gaps};
use crate::agents::Agent;
use crate::{Cluster, Hub, now};

/// ClickHouse lacks the last minute of open connections, so a window this recent goes to the agents if
/// all of them are there.
const RECENT: Duration = Duration::from_secs(15 * 60);
/// What is left of a question's time goes to the agents.
const ARCHIVE_TIME: Duration = Duration::from_secs(12);
/// More nodes with the same kind of gap are told as one.
const MAX_ALIKE: usize = 16;
const UNKNOWN_TO_IT: &str = "ClickHouse has nothing of it";

impl<C: Cluster> Inquiry<'_, C> {
    /// Asks about `only` one node, or about whichever had the address. Where ClickHouse has a gap, the
    /// node's agent is asked too. `None` if ClickHouse cannot have the answer.
    pub(super) async fn ask_archive(
        &self,
        question: Question,
        only: Option<&str>,
    ) -> Option<Result<Evidence, Failure>> {
        let (archive, when) = self.hub.archive.as_ref().zip(question.when)?;
        let asked = timeout_at(
            self.deadline.min(Instant::now() + ARCHIVE_TIME),
            archive.whois(&question, when, only, self.scope),
        );
        Some(match asked.await.unwrap_or_else(|_| Err(too_slow())) {
            Ok(answers) => Ok(self.complete(answers, question, when, only).await),
            Err(failure) => Err(failure),
        })
    }

    async fn complete(
        &self,
        answers: Answers,
        question: Question,
        when: When,
        only: Option<&str>,
    ) -> Evidence {
        let (Answers { mut nodes, is_for_everyone, gaps }, window) = (answers, when.window());
        let departures = self.hub.departures(window);
        let members = if is_for_everyone { self.hub.members(window) } else { Vec::new() };
        for (node, life) in members.into_iter().chain(only.map(|node| (node.to_owned(), window))) {
            let missing = || vec![Gap { from: life.since, to: life.until, reason: UNKNOWN_TO_IT.to_owned() }];
            nodes
                .entry(node)
                .or_insert_with(|| Answer::judge(&question, Vec::new(), missing(), Holder::Unknown));
        }
        for (node, answer) in &mut nodes {
            let left = departures.get(node);
            cut_at_departure(&mut answer.gaps, left, window);
            // ClickHouse lets a silent node keep its addresses, which one that has left does not.
            let since = left.filter(|left| answer.node_address && **left < window.until);
            answer
                .gaps
                .extend(since.map(|left| Gap::not_held(Window { since: window.since.max(*left), ..window })));
        }
        let is_whole = |answer: &Answer| {
            answer.gaps.iter().all(|gap| gap.is_passing_unseen() || gap.reason == Gap::NOT_HELD)
        };
        let unsure = nodes.iter().filter(|(_, answer)| !is_whole(answer));
        let agents = unsure.filter_map(|(node, _)| self.hub.agents.get(node)).collect();
        let ask = |agent: Agent| async move { agent.within(self.scope).client.whois(question).await };
        let mut heard = self.hub.ask_each(agents, self.deadline, ask);
        while let Some((agent, answer)) = heard.next().await {
            // An agent with a new disk, or a short retention, may know less.
            if let (Ok(answer), Some(archived)) = (answer, nodes.get_mut(&*agent.node))
                && (is_whole(&answer) || answer.matches.len() > archived.matches.len())
            {
                *archived = answer;
            }
        }
        let mut evidence = Evidence::new(&question, self.scope, gaps);
        nodes.into_iter().for_each(|(node, answer)| evidence.add(&node.into(), answer));
        evidence
    }
}

impl<C: Cluster> Hub<C> {
    /// ClickHouse and its coverage, unless the agents are the ones to ask.
    pub(crate) async fn archive_for(&self, asked: Window, scope: &Scope) -> Option<(&Archive, Coverage)> {
        let archive = self.archive.as_deref()?;
        if asked.since + RECENT >= now() && self.absences(asked, &self.agents.linked()).is_empty() {
            return None;
        }
        let coverage = timeout(ARCHIVE_TIME, self.archived_coverage(archive, asked, scope)).await;
        // The agents' answer has its own gaps for what only ClickHouse knows.
        let coverage = coverage.unwrap_or_else(|_| Err(too_slow()));
        coverage
            .inspect_err(|failure| tracing::warn!("asking the agents instead: {failure}"))
            .ok()
            .map(|it| (archive, it))
    }

    pub(crate) async fn archived_coverage(
        &self,
        archive: &Archive,
        asked: Window,
        scope: &Scope,
    ) -> Result<Coverage, Failure> {
        let Survey { window, nodes, mut gaps } = archive.survey(asked).await?;
        let (departures, so_far) =
            (self.departures(window), Window { until: window.until.min(now()), ..window });
        let unknown = self.members(so_far).into_iter().filter(|(node, _)| !nodes.contains_key(node));
        let mut all: Vec<_> = unknown.map(|(node, life)| gap(&node, life, UNKNOWN_TO_IT)).collect();
        for (node, mut coverage) in nodes {
            coverage.gaps.retain(|gap| scope.minds(gap));
            cut_at_departure(&mut coverage.gaps, departures.get(&node), window);
            all.extend(named_gaps(&node, coverage.gaps));
        }
        gaps.extend(folded(all));
        gaps.sort_unstable_by(|a, b| (a.from, &a.reason).cmp(&(b.from, &b.reason)));
        Ok(Coverage::new(window, gaps))
    }

    pub(super) async fn archive_status(&self) -> Option<SourceStatus> {
        let status = timeout(self.timing.node_timeout, self.archive.as_ref()?.status()).await;
        Some(status.unwrap_or_else(|_| {
            SourceStatus::unavailable("clickhouse", "it does not answer", "check its load")
        }))
    }

    /// The nodes of `window`, each with its part of it.
    fn members(&self, window: Window) -> Vec<(String, Window)> {
        let life = |member: crate::Member| {
            let (since, until) =
                (window.since.max(member.from), window.until.min(member.until.unwrap_or(Timestamp::MAX)));
            (since < until && member.without_agent.is_none())
                .then_some((member.name, Window { since, until }))
        };
        self.roster(window).members.into_iter().filter_map(life).collect()
    }

    /// When each node left that has not come back under its name.
    fn departures(&self, window: Window) -> HashMap<String, Timestamp> {
        let mut last = HashMap::new();
        for member in self.roster(Window { since: Timestamp::MIN, ..window }).members {
            let until = last.entry(member.name).or_insert(Timestamp::MIN);
            *until = member.until.unwrap_or(Timestamp::MAX).max(*until);
        }
        last
    }
}

/// Breaks if the client has left.
pub(super) async fn flows(
    archive: &Archive,
    coverage: Coverage,
    query: Query,
    writer: &mut Writer,
) -> ControlFlow<()> {
    let query = Query { window: coverage.window, ..query };
    writer.push(&Event::Coverage(coverage));
    writer.flush().await?;
    let mut ranking = Ranking::new(&query);
    let written = async {
        if query.group_by.is_some() {
            let (totals, doubt) = archive.totals(&query).await?;
            if let Err(error) = totals.check() {
                let _ = super::flows::refuse(&error, writer).await;
                return Ok(ControlFlow::Break(()));
            }
            totals
                .finish()
                .map(Event::Total)
                .chain(doubt.map(Event::Gap))
                .for_each(|event| writer.push(&event));
            return Ok(ControlFlow::Continue(()));
        }
        let mut listing = archive.flows(&query).await?;
        while let Some(record) = listing.next().await? {
            if let Some(record) = query.scope.view(record).filter(|record| ranking.offer(record)) {
                writer.push(&Event::Record(record));
            }
            if writer.is_full() && writer.flush().await.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok::<_, Failure>(ControlFlow::Continue(()))
    };
    match written.await {
        Ok(flow) => flow?,
        Err(failure) => {
            writer.push(&Event::Error(failure.to_string()));
            return writer.flush().await;
        }
    }
    super::flows::finish(ranking, writer).await
}

/// ClickHouse cannot tell a node that has left from one that is behind.
fn cut_at_departure(gaps: &mut Vec<Gap>, left: Option<&Timestamp>, window: Window) {
    gaps.iter_mut().for_each(|gap| gap.to = left.map_or(gap.to, |left| gap.to.min(*left)));
    gaps.retain(|gap| gap.from <= gap.to && gap.touches(window));
}

/// Takes gaps that begin `node NAME: `.
fn folded(gaps: Vec<Gap>) -> impl Iterator<Item = Gap> {
    let mut by_reason = BTreeMap::<String, Vec<Gap>>::new();
    for gap in gaps {
        let reason = gap.reason.split_once(": ").map_or("", |(_, reason)| reason).to_owned();
        by_reason.entry(reason).or_default().push(gap);
    }
    by_reason.into_iter().flat_map(|(reason, mut alike)| {
        let rest = alike.split_off(alike.len().min(MAX_ALIKE));
        let span = rest.iter().map(|gap| gap.from).min().zip(rest.iter().map(|gap| gap.to).max());
        alike.into_iter().chain(span.map(|(from, to)| Gap {
            from,
            to,
            reason: format!("{} more: {reason}", rest.len()),
        }))
    })
}

fn too_slow() -> Failure {
    Failure::new(format!("ClickHouse gave no answer in {ARCHIVE_TIME:?}"), "check its load")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_with_the_same_gap_past_those_that_are_listed_are_one_gap() {
        let window = Window { since: Timestamp::MIN, until: Timestamp::MAX };
        let gaps = (0..20).map(|number| gap(&format!("n{number}"), window, "stopped")).collect();
        let reasons: Vec<_> = folded(gaps).map(|gap| gap.reason).collect();
        assert_eq!(reasons[15..], ["node n15: stopped", "4 more: stopped"]);
    }
}
