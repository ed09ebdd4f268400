//! Which nodes a cluster had, and when: what this watch has seen, joined to what earlier ones wrote down.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use podwire_model::{Timestamp, Window};
use serde::{Deserialize, Serialize};

use super::ClusterState;

/// No node joins, runs a pod and leaves in less.
const BRIEFEST_LIFE: Duration = Duration::from_secs(180);
/// How far two hubs may differ on when they saw one thing.
const SKEW: Duration = Duration::from_secs(5);
/// A ConfigMap holds 1 MiB.
const MAX_BYTES: usize = 1000 << 10;
/// Past this, the two oldest become one.
const MAX_UNWATCHED: usize = 64;

/// The nodes of a cluster during some window.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nodes {
    /// Nodes that left before this are not known. `None` until the first list.
    pub known_since: Option<Timestamp>,
    /// Nor are those that came and went within one of these.
    pub unwatched: Vec<Window>,
    /// By name, then by time.
    pub nodes: Vec<NodeLife>,
}

/// The time for which a Node existed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Line", into = "Line")]
pub struct NodeLife {
    pub name: String,
    pub from: Timestamp,
    pub until: Option<Timestamp>,
    /// For a node that can have no agent, the namespaces whose pods were seen on it.
    pub without_agent: Option<BTreeSet<String>>,
}

/// A [`NodeLife`] with no keys, which would take most of the room.
#[derive(Serialize, Deserialize)]
struct Line(String, i64, Option<i64>, Option<BTreeSet<String>>);

/// What hubs keep for each other.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Remembered {
    /// A hub was watching until then.
    pub seen: Timestamp,
    #[serde(flatten)]
    pub nodes: Nodes,
}

impl ClusterState {
    pub(crate) fn nodes_during(&self, window: Window) -> Nodes {
        let mut nodes = self.joined(&self.remembered, None);
        let is_then = |since, until| since < window.until && until > window.since;
        nodes.nodes.retain(|life| is_then(life.from, life.until.unwrap_or(Timestamp::MAX)));
        nodes.unwatched.retain(|time| is_then(time.since, time.until));
        nodes
    }

    /// Takes in what is `stored`, and gives what should be. `None` until the nodes have been listed.
    pub(crate) fn remember(&mut self, stored: Option<Remembered>, now: Timestamp) -> Option<Remembered> {
        self.nodes.coverage.known_since()?;
        // If someone has emptied the ConfigMap, this hub still knows what it held.
        let before = stored.unwrap_or_else(|| self.remembered.clone());
        let heard = self.nodes.coverage.heard(now);
        let mut nodes = self.joined(&before, Some(heard));
        nodes.fit();
        self.remembered = Remembered { seen: heard.max(before.seen), nodes };
        Some(self.remembered.clone())
    }

    /// A node that only `before` has is taken to have left, if this watch has `heard` enough to have met it.
    fn joined(&self, before: &Remembered, heard: Option<Timestamp>) -> Nodes {
        let Some(listed) = self.nodes.coverage.known_since() else { return Nodes::default() };
        let mut seen = self.lives();
        let mut earlier = Vec::new();
        for life in &before.nodes.nodes {
            let first = seen.partition_point(|it| it.name < life.name);
            let mut namesakes = seen[first..].iter_mut().take_while(|it| it.name == life.name);
            match namesakes
                .find(|it| it.from <= life.from + SKEW && life.from < it.until.unwrap_or(Timestamp::MAX))
            {
                Some(same) => same
                    .without_agent
                    .iter_mut()
                    .for_each(|known| known.extend(life.without_agent.iter().flatten().cloned())),
                None => {
                    let left = if life.from < listed {
                        Some(listed)
                    } else {
                        heard.filter(|heard| life.from + BRIEFEST_LIFE < *heard)
                    };
                    earlier.push(NodeLife { until: life.until.or(left), ..life.clone() });
                }
            }
        }
        seen.append(&mut earlier);
        seen.sort();

        let mut unwatched = before.nodes.unwatched.clone();
        if before.nodes.known_since.is_some() && before.seen + BRIEFEST_LIFE < listed {
            unwatched.push(Window { since: before.seen, until: listed });
        }
        Nodes {
            known_since: before.nodes.known_since.or(Some(listed.max(self.nodes.horizon))),
            unwatched,
            nodes: seen,
        }
    }

    /// In order.
    fn lives(&self) -> Vec<NodeLife> {
        let mut lives = HashMap::new();
        for fact in self.nodes.all() {
            let began = fact.value.created.map_or(fact.from, |created| created.min(fact.from));
            let (from, latest) = lives.entry(fact.object).or_insert((began, fact));
            (*from, *latest) = (began.min(*from), if fact.until > latest.until { fact } else { *latest });
        }
        let agentless = lives.values().filter(|(_, fact)| fact.value.is_agentless);
        let mut tenants: HashMap<&Arc<str>, BTreeSet<&str>> =
            agentless.map(|(_, fact)| (&fact.value.name, BTreeSet::new())).collect();
        if !tenants.is_empty() {
            for pod in self.pods.all().map(|fact| &fact.value) {
                tenants
                    .get_mut(&pod.node)
                    .into_iter()
                    .for_each(|namespaces| _ = namespaces.insert(&pod.namespace));
            }
        }
        let mut lives = Vec::from_iter(lives.into_values().map(|(from, fact)| {
            NodeLife {
                name: fact.value.name.to_string(),
                from,
                until: Some(fact.until).filter(|until| *until != Timestamp::MAX),
                without_agent: tenants
                    .get(&fact.value.name)
                    .filter(|_| fact.value.is_agentless)
                    .map(|names| names.iter().map(ToString::to_string).collect()),
            }
        }));
        lives.sort();
        lives
    }
}

impl Nodes {
    /// Forgets the nodes that left first, until the rest can be stored.
    fn fit(&mut self) {
        if self.unwatched.len() > MAX_UNWATCHED {
            self.unwatched[1].since = self.unwatched[0].since;
            self.unwatched.remove(0);
        }
        let bytes = |life: &NodeLife| serde_json::to_vec(life).map_or(0, |json| json.len() + 1);
        let mut lives =
            Vec::from_iter(self.nodes.iter().map(|life| (life.until.unwrap_or(Timestamp::MAX), bytes(life))));
        lives.sort_unstable_by(|one, other| other.cmp(one));
        let mut room = Some(MAX_BYTES);
        let first_too_many = lives.into_iter().find(|(_, bytes)| {
            room = room.and_then(|room| room.checked_sub(*bytes));
            room.is_none()
        });
        if let Some((left, _)) = first_too_many.filter(|(left, _)| *left != Timestamp::MAX) {
            self.nodes.retain(|life| life.until.is_none_or(|until| until > left));
            self.known_since = self.known_since.max(Some(left));
        }
    }
}

impl From<Line> for NodeLife {
    fn from(Line(name, from, until, without_agent): Line) -> Self {
        Self {
            name,
            from: Timestamp::from_millis(from),
            until: until.map(Timestamp::from_millis),
            without_agent,
        }
    }
}

impl From<NodeLife> for Line {
    fn from(life: NodeLife) -> Self {
        Self(life.name, life.from.millis(), life.until.map(Timestamp::millis), life.without_agent)
    }
}
