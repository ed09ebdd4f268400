//! Answers for a cluster, by asking its agents. What a node could not give is a gap that names it.

mod absences;
mod archived;
mod flows;
mod follow;
mod hops;
mod panel;
mod status;
#[cfg(test)]
mod tests;
mod totals;
mod verdict;
mod whois;

use std::fmt::Display;

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use podwire_api::ClientError;
use podwire_model::{Gap, Scope, Window};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use self::absences::NO_LINK;
use crate::agents::Agent;
use crate::{Cluster, Hub, now};

/// Of the short questions. A whole zone can be silent without holding up the rest for long.
const ASKED_AT_ONCE: usize = 1024;
/// Of the histories in a bucket. Each takes a thread.
const READ_AT_ONCE: usize = 32;
/// For all the rounds of a short question. Less than the client's patience, so that it gets an answer.
const ANSWER_TIME: Duration = Duration::from_secs(24);
/// The rest are folded into one.
const MAX_GAPS_OF_A_NODE: usize = 16;

/// An agent's answer, or why there is none.
type AgentAnswer<T> = (Agent, Result<T, String>);

/// One `whois`, which may take several rounds of questions.
struct Inquiry<'a, C> {
    hub: &'a Hub<C>,
    scope: &'a Scope,
    deadline: Instant,
}

impl<C: Cluster> Hub<C> {
    /// Asks each of `agents`, and gives the answers as they come.
    fn ask_each<T, F: Future<Output = Result<T, ClientError>>>(
        &self,
        agents: Vec<Agent>,
        deadline: Instant,
        ask: impl Fn(Agent) -> F,
    ) -> impl Stream<Item = AgentAnswer<T>> {
        let (limit, turns) = (self.timing.node_timeout, Arc::new(Semaphore::new(READ_AT_ONCE)));
        let one = move |agent: Agent| {
            let (asked, turns) = (ask(agent.clone()), turns.clone());
            async move {
                let (_turn, limit) = match agent.source {
                    Some(_) => (None, limit),
                    None => (turns.acquire().await.ok(), ANSWER_TIME),
                };
                let answer = in_time(agent.title(), limit, deadline, asked).await;
                (agent, answer)
            }
        };
        stream::iter(agents).map(one).buffer_unordered(ASKED_AT_ONCE)
    }
}

async fn in_time<T>(
    who: &str,
    limit: Duration,
    deadline: Instant,
    asked: impl Future<Output = Result<T, ClientError>>,
) -> Result<T, String> {
    match timeout_at(deadline.min(Instant::now() + limit), asked).await {
        Ok(answer) => answer.map_err(|error| failure(who, &error)),
        Err(_) => Err(format!("{who} did not answer in time")),
    }
}

fn failure(who: &str, error: &ClientError) -> String {
    format!("{who} gave no answer: {error}")
}

fn deadline() -> Instant {
    Instant::now() + ANSWER_TIME
}

/// The window of a question about what is so now.
pub(crate) fn present() -> Window {
    let since = now();
    Window { since, until: since + Duration::from_millis(1) }
}

fn gap(node: &str, window: Window, reason: impl Display) -> Gap {
    Gap { from: window.since, to: window.until, reason: format!("node {node}: {reason}") }
}

/// A gap as an agent told it, with the name of its node.
fn named_gap(node: &str, told: Gap) -> Gap {
    gap(node, Window { since: told.from, until: told.to }, told.reason)
}

fn named_gaps(node: &str, mut told: Vec<Gap>) -> impl Iterator<Item = Gap> {
    let rest = told.split_off(told.len().min(MAX_GAPS_OF_A_NODE));
    let span = rest.iter().map(|gap| gap.from).min().zip(rest.iter().map(|gap| gap.to).max());
    told.extend(span.map(|(from, to)| Gap { from, to, reason: format!("{} more gaps", rest.len()) }));
    told.into_iter().map(move |gap| named_gap(node, gap))
}
