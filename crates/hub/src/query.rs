//! Answers for a cluster, by asking its agents. What a node could not give is a gap that names it.

mod archived;
mod flows;
mod follow;
mod hops;
mod status;
#[cfg(test)]
mod tests;
mod totals;
mod verdict;
mod whois;

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use podwire_api::ClientError;
use podwire_model::{Gap, Scope, Timestamp, Window};
use tokio::time::{Instant, timeout_at};

use crate::agents::Agent;
use crate::{Cluster, Hub, Member, Roster, now};

/// Of the short questions. A whole zone can be silent without holding up the rest for long.
const ASKED_AT_ONCE: usize = 1024;
/// For all the rounds of a short question. Less than the client's patience, so that it gets an answer.
const ANSWER_TIME: Duration = Duration::from_secs(24);
/// The rest are folded into one.
const MAX_GAPS_OF_A_NODE: usize = 16;

const NO_LINK: &str = "its agent has no link to this hub";
const BEFORE_THE_HUB: &str = "the hub was not watching yet, so a node that left then is missing";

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
        let limit = self.timing.node_timeout;
        let one = move |agent: Agent| {
            let asked = ask(agent.clone());
            async move { (agent, in_time(limit, deadline, asked).await) }
        };
        stream::iter(agents).map(one).buffer_unordered(ASKED_AT_ONCE)
    }

    fn roster(&self, window: Window) -> Roster {
        self.cluster.roster(window).unwrap_or_else(|| {
            let member =
                |name: Arc<str>| Member { name: name.to_string(), from: Timestamp::MIN, until: None };
            Roster {
                known_since: self.started,
                members: self.agents.ever_linked().into_iter().map(member).collect(),
            }
        })
    }

    /// The gaps that the nodes other than `asked` leave in `window`.
    fn absences(&self, window: Window, asked: &[Agent]) -> Vec<Gap> {
        let Roster { known_since, members } = self.roster(window);
        let asked: HashSet<_> = asked.iter().map(|agent| &*agent.node).collect();
        let unwatched = (window.since < known_since).then(|| Gap {
            from: window.since,
            to: known_since.min(window.until),
            reason: BEFORE_THE_HUB.to_owned(),
        });
        let absent = members.iter().filter(|member| !asked.contains(member.name.as_str())).map(|member| {
            let life = Window {
                since: window.since.max(member.from).min(window.until),
                until: member.until.map_or(window.until, |left| left.min(window.until)),
            };
            let reason =
                if member.until.is_some() { "it has left the cluster, with its history" } else { NO_LINK };
            gap(&member.name, life, reason)
        });
        unwatched.into_iter().chain(absent).collect()
    }
}

async fn in_time<T>(
    limit: Duration,
    deadline: Instant,
    asked: impl Future<Output = Result<T, ClientError>>,
) -> Result<T, String> {
    match timeout_at(deadline.min(Instant::now() + limit), asked).await {
        Ok(answer) => answer.map_err(failure),
        Err(_) => Err("its agent did not answer in time".to_owned()),
    }
}

fn failure(error: ClientError) -> String {
    format!("its agent gave no answer: {error}")
}

fn deadline() -> Instant {
    Instant::now() + ANSWER_TIME
}

/// The window of a question about what is so now.
fn present() -> Window {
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
