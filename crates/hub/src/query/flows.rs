//! Records and totals over a window.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use podwire_api::serving::Writer;
use podwire_api::{Coverage, Event, Events};
use podwire_model::{Filter, Gap, Query, QueryError, Ranking, Record, Scope, Timestamp, Window};

use super::panel::{Panel, Whose};
use super::{deadline, failure, gap, named_gaps};
use crate::access;
use crate::agents::Agent;
use crate::{Cluster, Hub};

/// Each may fill its stream's window while the client is slow.
pub(super) const SEARCHED_AT_ONCE: usize = 64;
/// Two of an agent's heartbeats, and a little.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);
const LINES_OF_A_CHUNK: usize = 64;

/// What a query will cover, and the agents that will serve it.
struct Survey {
    coverage: Coverage,
    agents: Vec<Agent>,
}

impl<C: Cluster> Hub<C> {
    /// Agents round a window to their own buckets. All get the widest, so that two ends of a connection
    /// count the same time.
    async fn survey(&self, asked: Window, scope: &Scope) -> Survey {
        let Panel { agents: panel, mut gaps } = self.panel(asked, Whose::All, true).await;
        let panel = Vec::from_iter(panel.into_iter().map(|agent| agent.within(scope)));
        let ask = |agent: Agent| async move { agent.client.coverage(asked).await };
        let answers: Vec<_> = self.ask_each(panel, deadline(), ask).collect().await;
        let window = answers.iter().filter_map(|(_, answer)| answer.as_ref().ok()).fold(asked, |all, one| {
            Window { since: all.since.min(one.window.since), until: all.until.max(one.window.until) }
        });
        // All of time begins with the oldest history, however long the nodes have been known.
        let leading = answers
            .iter()
            .flat_map(|(_, answer)| answer)
            .flat_map(|it| &it.gaps)
            .filter(|gap| gap.from == Timestamp::MIN);
        let first = leading.map(|gap| gap.to).min();
        for gap in &mut gaps {
            if gap.from == asked.since {
                gap.from = window.since;
            }
            if gap.to == asked.until {
                gap.to = window.until;
            }
            gap.from = gap.from.max(first.unwrap_or(gap.from));
        }
        gaps.retain(|gap| gap.from < gap.to || first.is_none());
        gaps.extend(first.map(|to| Gap { from: Timestamp::MIN, to, reason: Gap::BEFORE_HISTORY.to_owned() }));
        let mut agents = Vec::new();
        for (mut agent, answer) in answers {
            first.into_iter().for_each(|since| agent.keep_to(Window { since, ..Window::EVER }));
            match answer {
                Ok(coverage) => {
                    gaps.extend(named_gaps(&agent.node, agent.own_gaps(coverage.gaps, window)));
                    let client = agent.client.with_patience(self.timing.node_timeout.max(LEAST_PATIENCE));
                    agents.push(Agent { client, ..agent });
                }
                Err(cause) => gaps.push(gap(&agent.node, window, cause)),
            }
        }
        gaps.sort_unstable_by(|a, b| (a.from, &a.reason).cmp(&(b.from, &b.reason)));
        Survey { coverage: Coverage::new(window, gaps), agents }
    }

    pub(crate) async fn coverage(&self, window: Window, scope: &Scope) -> Coverage {
        let mut coverage = match self.archive_for(window, scope).await {
            Some((_, coverage)) => coverage,
            None => self.survey(window, scope).await.coverage,
        };
        coverage.gaps.extend(self.unseen(coverage.window, scope, &Filter::default()));
        Coverage { namespaces: scope.clone(), ..coverage }
    }

    /// Breaks if the client has left.
    pub(crate) async fn flows(&self, query: Query, writer: &mut Writer) -> ControlFlow<()> {
        access::notice(&query.scope).iter().for_each(|notice| writer.push(notice));
        let unseen = self.unseen(query.window, &query.scope, &query.filter);
        if let Some((archive, mut coverage)) = self.archive_for(query.window, &query.scope).await {
            coverage.gaps.extend(unseen);
            return super::archived::flows(archive, coverage, query, writer).await;
        }
        let began = crate::now();
        let Survey { mut coverage, agents } = self.survey(query.window, &query.scope).await;
        coverage.gaps.extend(unseen);
        let query = Query { window: coverage.window, ..query };
        let mut told: HashSet<_> = coverage.gaps.iter().map(|gap| gap.key(began)).collect();
        writer.push(&Event::Coverage(coverage));
        writer.flush().await?;
        let events = match &query.group_by {
            Some(_) => match self.add_up(agents, &query).await {
                Ok(totals) => totals.boxed(),
                Err(error) => return refuse(&error, writer).await,
            },
            None => {
                // Each sorts its own, and too many for that are too many here.
                let limit = query.limit.or(query.order.as_ref().map(|_| Ranking::MAX));
                let query = &query;
                let of_agent = move |agent| search(agent, Query { limit, ..query.clone() }).boxed();
                let all = stream::iter(agents).map(of_agent).flatten_unordered(SEARCHED_AT_ONCE);
                all.map(|event| event.unwrap_or_else(Event::Gap)).boxed()
            }
        };
        let mut chunks = events.ready_chunks(LINES_OF_A_CHUNK);
        let mut ranking = Ranking::new(&query);
        while !ranking.is_done()
            && let Some(chunk) = chunks.next().await
        {
            for event in chunk {
                let shown = match event {
                    Event::Record(record) => {
                        query.scope.view(record).filter(|it| ranking.offer(it)).map(Event::Record)
                    }
                    Event::Gap(gap) => told.insert(gap.key(began)).then_some(Event::Gap(gap)),
                    Event::Total(_) if query.group_by.is_some() => Some(event),
                    _ => None,
                };
                shown.iter().for_each(|event| writer.push(event));
            }
            writer.flush().await?;
        }
        finish(ranking, writer).await
    }
}

/// Writes the records that were held back for their order, and the end.
pub(super) async fn finish(ranking: Ranking, writer: &mut Writer) -> ControlFlow<()> {
    match ranking.finish() {
        Ok(records) => {
            for record in records {
                writer.push(&Event::Record(record));
                if writer.is_full() {
                    writer.flush().await?;
                }
            }
            writer.push(&Event::End {});
            writer.flush().await
        }
        Err(error) => refuse(&error, writer).await,
    }
}

pub(super) async fn refuse(error: &QueryError, writer: &mut Writer) -> ControlFlow<()> {
    writer.push(&Event::Error(error.to_string()));
    writer.flush().await
}

/// One agent's records, totals and gaps. If it fails, the last item is the gap that this leaves.
pub(super) fn search(agent: Agent, query: Query) -> impl Stream<Item = Result<Event, Gap>> {
    let search = Search { agent, query, events: None, gaps: Vec::new(), has_ended: false };
    stream::unfold(search, |mut search| async move { search.next().await.map(|item| (item, search)) })
}

struct Search {
    agent: Agent,
    query: Query,
    events: Option<Events>,
    gaps: Vec<Gap>,
    has_ended: bool,
}

impl Search {
    async fn next(&mut self) -> Option<Result<Event, Gap>> {
        while !self.has_ended {
            if let Some(gap) = self.gaps.pop() {
                return Some(Ok(Event::Gap(gap)));
            }
            let node = self.agent.node.clone();
            match self.read().await.transpose()? {
                Ok(Event::Record(record)) => return Some(Ok(Event::Record(Record { node, ..record }))),
                Ok(part @ (Event::Total(_) | Event::Unplaced(_))) => return Some(Ok(part)),
                Ok(Event::Coverage(coverage)) => self.tell(coverage.gaps),
                Ok(Event::Gap(gap)) => self.tell(vec![gap]),
                Ok(_) => {}
                Err(cause) => {
                    self.has_ended = true;
                    return Some(Err(gap(&node, self.query.window, cause)));
                }
            }
        }
        None
    }

    fn tell(&mut self, gaps: Vec<Gap>) {
        self.gaps.extend(named_gaps(&self.agent.node, self.agent.own_gaps(gaps, self.query.window)));
    }

    async fn read(&mut self) -> Result<Option<Event>, String> {
        let failure = |error| failure(self.agent.title(), &error);
        let events = match &mut self.events {
            Some(events) => events,
            unopened => unopened.insert(self.agent.client.flows(&self.query).await.map_err(failure)?),
        };
        events.next().await.map_err(failure)
    }
}
