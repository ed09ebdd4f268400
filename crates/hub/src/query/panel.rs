//! Who is asked about a window: the linked agents, and the bucket's histories in the place of the others.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use podwire_bucket::{Failure, Listed};
use podwire_model::{Gap, Timestamp, Window};

use super::gap;
use crate::agents::Agent;
use crate::bucket::Histories;
use crate::{Cluster, Hub, now};

const NOT_IN_THE_BUCKET: &str = "the bucket has no history of this time";
/// Within this of its last write, a node's history may not be whole.
const WRITE_INTERVAL: Duration = Duration::from_secs(60);
/// Where nothing lists the nodes, one that has been silent for longer is taken to have left.
const SILENCE: Duration = Duration::from_secs(600);
/// For a longer question, a listing of all histories is cheaper than the index.
const LONGEST_INDEXED: Duration = Duration::from_secs(4 * 86_400);

/// Whose records a question needs.
#[derive(Clone, Copy)]
pub(super) enum Whose<'a> {
    All,
    Node(&'a str),
    Holders(IpAddr),
}

pub(super) struct Panel {
    pub(super) agents: Vec<Agent>,
    /// For those that cannot be asked.
    pub(super) gaps: Vec<Gap>,
}

/// What the bucket has for a question.
#[derive(Default)]
struct Found {
    listed: Arc<[Listed]>,
    /// The only nodes that can have had its address, as far as their histories reach.
    holders: Option<HashSet<String>>,
    /// It has every node's histories.
    is_whole: bool,
}

impl<C: Cluster> Hub<C> {
    /// The bucket is left out unless the question `is_past`.
    pub(super) async fn panel(&self, window: Window, whose: Whose<'_>, is_past: bool) -> Panel {
        let mut agents = match whose {
            Whose::Node(node) => Vec::from_iter(self.agents.get(node)),
            _ => self.agents.linked(),
        };
        let absences = |asked: &[Agent]| match whose {
            Whose::Node(node) => {
                Vec::from_iter(asked.is_empty().then(|| gap(node, window, self.excuse(node, window))))
            }
            _ => self.absences(window, asked),
        };
        let (mut gaps, bucket) = (absences(&agents), self.bucket.as_deref().filter(|_| is_past));
        let found = match bucket {
            None => Ok(Found::default()),
            Some(bucket) if gaps.is_empty() => Ok(Found { listed: bucket.last_listed(), ..Found::default() }),
            Some(bucket) => self.find(bucket, window, whose).await,
        };
        let found = found.unwrap_or_else(|failure| {
            gaps.push(Gap { from: window.since, to: window.until, reason: failure.to_string() });
            Found::default()
        });
        // The usual question, about a pod whose node is there, needs no more.
        if matches!(whose, Whose::Node(node) if found.listed.iter().filter(|it| it.node() == node).count() <= agents.len())
        {
            return Panel { agents, gaps };
        }

        let lives = self.lives();
        let life_of = |node: &str| lives.get(node).cloned();
        let linked: HashMap<_, _> =
            agents.iter().enumerate().map(|(place, agent)| (agent.node.clone(), place)).collect();
        for agent in &mut agents {
            if let Some(mut lives) = life_of(&agent.node) {
                // It is there now, whatever its Node says.
                lives.last_mut().into_iter().for_each(|last| last.until = Timestamp::MAX);
                agent.lives = lives.into();
            }
        }
        let (mut excused, has_roster) = (Vec::new(), self.cluster.roster(window).is_some());
        for (place, listed) in found
            .listed
            .iter()
            .enumerate()
            .filter(|(_, it)| !matches!(whose, Whose::Node(node) if it.node() != node))
        {
            let is_first = place == 0 || found.listed[place - 1].node() != listed.node();
            let turn =
                Window { since: if is_first { Timestamp::MIN } else { listed.began() }, until: listed.until };
            if let Some(place) = linked.get(listed.node()).filter(|_| listed.until == Timestamp::MAX) {
                agents[*place].keep_to(turn);
                continue;
            }
            let Some(bucket) = bucket else { break };
            let lives = life_of(listed.node()).unwrap_or_else(|| vec![guessed_life(listed)]);
            let mut agent = Agent {
                node: listed.node().into(),
                client: bucket.stand_in(listed),
                source: None,
                lives: lives.into(),
            };
            agent.keep_to(turn);
            if !has_roster {
                // A link does not tell since when its node was there.
                agent.keep_to(Window { since: listed.began(), ..turn });
            }
            let written =
                Window { since: listed.began(), until: listed.until.min(listed.written + WRITE_INTERVAL) };
            let is_whole = written.since <= window.since
                && window.until + WRITE_INTERVAL <= listed.written.min(listed.until);
            if is_whole && found.holders.as_ref().is_some_and(|holders| !holders.contains(listed.node())) {
                excused.push(agent);
            } else if written.overlaps(window) || agent.lives.iter().any(|life| life.overlaps(window)) {
                agents.push(agent);
            } else if !has_roster && is_first && window.until <= listed.began() {
                excused.push(agent);
            }
        }

        if found.is_whole || found.holders.is_some() || !found.listed.is_empty() && !gaps.is_empty() {
            gaps = absences(&[&agents[..], &excused].concat());
            let blind = Vec::from_iter(gaps.extract_if(.., |gap| Self::is_blind(gap)));
            if found.is_whole {
                gaps.extend(blind.into_iter().flat_map(|gap| unwritten(&gap, &found.listed)));
            }
        }
        Panel { agents, gaps }
    }

    async fn find(&self, bucket: &Histories, window: Window, whose: Whose<'_>) -> Result<Found, Failure> {
        let holders = match whose {
            Whose::Node(node) => {
                return Ok(Found {
                    listed: bucket.of_nodes(vec![node.to_owned()]).await?,
                    ..Found::default()
                });
            }
            Whose::Holders(address) if window.until.since(window.since) <= LONGEST_INDEXED => {
                Some(bucket.holders(address, window).await?)
            }
            _ => None,
        };
        // Where the nodes are known, each that is missing must be accounted for.
        let (listed, is_whole) = match &holders {
            Some(holders) if self.cluster.roster(window).is_none() => {
                let absent =
                    self.agents.ever_linked().into_iter().filter(|node| self.agents.get(node).is_none());
                let nodes =
                    BTreeSet::from_iter(absent.map(|node| node.to_string()).chain(holders.iter().cloned()));
                (bucket.of_nodes(Vec::from_iter(nodes)).await?, false)
            }
            _ => (bucket.all().await?, true),
        };
        Ok(Found { listed, holders: holders.map(HashSet::from_iter), is_whole })
    }

    /// When the cluster had each node, in order.
    fn lives(&self) -> HashMap<String, Vec<Window>> {
        let mut lives = HashMap::<_, Vec<_>>::new();
        for member in self.roster(Window::EVER).members {
            lives
                .entry(member.name)
                .or_default()
                .push(Window { since: member.from, until: member.until.unwrap_or(Timestamp::MAX) });
        }
        lives
    }
}

fn guessed_life(listed: &Listed) -> Window {
    let has_left = now().since(listed.written) > SILENCE;
    Window {
        since: listed.began(),
        until: if has_left { listed.written + WRITE_INTERVAL } else { Timestamp::MAX },
    }
}

/// The parts of a time with no hub for which the bucket cannot tell the nodes either.
fn unwritten(blind: &Gap, listed: &[Listed]) -> Vec<Gap> {
    let mut lives = Vec::from_iter(listed.iter().map(guessed_life));
    lives.sort_unstable_by_key(|life| life.since);
    let (mut gaps, mut from) = (Vec::new(), blind.from);
    for Window { since, until } in lives.into_iter().chain([Window { since: blind.to, until: blind.to }]) {
        let to = since.min(blind.to);
        gaps.extend((from < to).then(|| Gap { from, to, reason: NOT_IN_THE_BUCKET.to_owned() }));
        from = from.max(until);
    }
    gaps
}
