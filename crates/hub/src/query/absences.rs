//! The nodes that cannot be asked, and the gaps that they leave.

use std::collections::HashSet;
use std::sync::Arc;

use podwire_model::{Attribute, Clause, Filter, Gap, Scope, Side, Timestamp, Window};

use super::gap;
use crate::agents::Agent;
use crate::{Cluster, Hub, Member, Roster};

pub(super) const NO_LINK: &str = "its agent has no link to this hub";
const HAS_LEFT: &str = "it has left the cluster, with its history";
const BEFORE_THE_HUB: &str = "no hub was watching yet, so a node that left then is missing";
const UNWATCHED: &str = "no hub was watching, so a node that came and went then is missing";
/// Each Fargate pod is a node.
const MAX_NAMED: usize = 3;

impl<C: Cluster> Hub<C> {
    pub(super) fn roster(&self, window: Window) -> Roster {
        self.cluster.roster(window).unwrap_or_else(|| {
            let member = |name: Arc<str>| Member {
                name: name.to_string(),
                from: Timestamp::MIN,
                until: None,
                without_agent: None,
            };
            Roster {
                known_since: self.started,
                unwatched: Vec::new(),
                members: self.agents.ever_linked().into_iter().map(member).collect(),
            }
        })
    }

    /// The gaps that the nodes other than `asked` leave in `window`, if they can have agents.
    pub(super) fn absences(&self, window: Window, asked: &[Agent]) -> Vec<Gap> {
        let Roster { known_since, unwatched, members } = self.roster(window);
        let asked: HashSet<_> = asked.iter().map(|agent| &*agent.node).collect();
        let before = Some((Window { until: known_since, ..Window::EVER }, BEFORE_THE_HUB));
        let blind = before.into_iter().chain(unwatched.into_iter().map(|time| (time, UNWATCHED)));
        let blind = blind.filter(|(time, _)| time.overlaps(window)).map(|(time, reason)| Gap {
            from: time.since.max(window.since),
            to: time.until.min(window.until),
            reason: reason.to_owned(),
        });
        let absent =
            members.iter().filter(|it| it.without_agent.is_none() && !asked.contains(it.name.as_str()));
        blind
            .chain(absent.map(|it| {
                gap(&it.name, life(it, window), if it.until.is_some() { HAS_LEFT } else { NO_LINK })
            }))
            .collect()
    }

    /// Whether it is one of those for a time in which the nodes are not known.
    pub(super) fn is_blind(gap: &Gap) -> bool {
        [BEFORE_THE_HUB, UNWATCHED].contains(&gap.reason.as_str())
    }

    /// The nodes that can have no agent, and have none.
    pub(super) fn without_agents(&self, window: Window) -> Vec<Member> {
        let mut members = self.roster(window).members;
        members.retain(|it| it.without_agent.is_some() && self.agents.get(&it.name).is_none());
        members
    }

    /// A gap for those of them that `filter` names, or that ran pods which it could pick.
    pub(super) fn unseen(&self, window: Window, scope: &Scope, filter: &Filter) -> Option<Gap> {
        let values = |attribute| {
            let is_it = |it: &&Clause| it.subject() == (attribute, Side::Either) && !it.is_negated();
            filter
                .clauses()
                .iter()
                .find(is_it)
                .map(|it| HashSet::<&str>::from_iter(it.conditions().iter().map(|it| it.value())))
        };
        let (nodes, namespaces) = (values(Attribute::Node), values(Attribute::Namespace));
        let is_asked = |name: &String| {
            scope.beginnings().is_none_or(|own| own.contains_key(name))
                && namespaces.as_ref().is_none_or(|asked| asked.contains(name.as_str()))
        };
        let mut members = self.without_agents(window);
        members.retain(|member| {
            let has_pods = member.without_agent.iter().flatten().any(is_asked);
            nodes.as_ref().map_or(has_pods, |asked| {
                asked.contains(member.name.as_str()) && (has_pods || scope.is_everything())
            })
        });
        let lives = || members.iter().map(|member| life(member, window));
        let (from, to) = (lives().map(|it| it.since).min()?, lives().map(|it| it.until).max()?);
        let named = Vec::from_iter(members.iter().take(MAX_NAMED).map(|it| it.name.as_str())).join(", ");
        let reason = match members.len() {
            1 => format!("node {named}: it {}", Gap::NO_AGENT),
            ..=MAX_NAMED => format!("the nodes {named} {}", Gap::NO_AGENT),
            count => format!("the nodes {named} and {} more {}", count - MAX_NAMED, Gap::NO_AGENT),
        };
        Some(Gap { from, to, reason })
    }

    /// Why a node has no agent to ask.
    pub(super) fn excuse(&self, node: &str, window: Window) -> String {
        match self.roster(window).members.into_iter().rfind(|member| member.name == node) {
            Some(Member { without_agent: Some(_), .. }) => format!("it {}", Gap::NO_AGENT),
            Some(Member { until: Some(_), .. }) => HAS_LEFT.to_owned(),
            _ => NO_LINK.to_owned(),
        }
    }
}

fn life(member: &Member, window: Window) -> Window {
    Window {
        since: window.since.max(member.from).min(window.until),
        until: member.until.map_or(window.until, |left| left.min(window.until)),
    }
}
