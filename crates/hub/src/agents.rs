//! The agents that are linked.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use podwire_api::Client;
use podwire_model::{Gap, Scope, Window};
use tokio::sync::oneshot;

/// Four times Kubernetes' own limit.
const MAX_NODES: usize = 20_000;
/// An agent has one for each of the hub's addresses, and its predecessor's may linger.
const MAX_LINKS_OF_A_NODE: usize = 4;

/// The way to a node's agent.
#[derive(Clone)]
pub(crate) struct Agent {
    /// From its credential. Whatever it sends is put down to this node.
    pub(crate) node: Arc<str>,
    pub(crate) client: Client,
    /// `None` for a history in the bucket.
    pub(crate) source: Option<IpAddr>,
    /// The times that it answers for. A node has no gap before it joined, or after it left.
    pub(crate) lives: Arc<[Window]>,
}

impl Agent {
    pub(crate) fn linked(node: &str, client: Client, source: IpAddr) -> Self {
        Self { node: node.into(), client, source: Some(source), lives: [Window::EVER].into() }
    }

    pub(crate) fn keep_to(&mut self, time: Window) {
        let lives = self.lives.iter().filter(|life| life.overlaps(time));
        self.lives = lives
            .map(|life| Window { since: life.since.max(time.since), until: life.until.min(time.until) })
            .collect();
    }

    /// The parts of `told` in its lives that touch `window`. Those about an address hold at any time.
    pub(crate) fn own_gaps(&self, told: Vec<Gap>, window: Window) -> Vec<Gap> {
        if *self.lives == [Window::EVER] {
            return told;
        }
        let parts = |gap: Gap| {
            if gap.reason == Gap::NOT_HELD {
                return vec![gap];
            }
            let lives = self
                .lives
                .iter()
                .filter(|life| life.overlaps(window) && gap.from < life.until && gap.to > life.since);
            lives
                .map(|life| Gap { from: gap.from.max(life.since), to: gap.to.min(life.until), ..gap.clone() })
                .filter(|part| part.touches(window))
                .collect()
        };
        told.into_iter().flat_map(parts).collect()
    }

    /// What a gap calls it.
    pub(crate) fn title(&self) -> &'static str {
        if self.source.is_some() { "its agent" } else { "the bucket" }
    }

    pub(crate) fn within(self, scope: &Scope) -> Self {
        Self { client: self.client.within(scope), ..self }
    }
}

struct Link {
    agent: Agent,
    /// Closed once the link has ended. Dropping it ends the link.
    hold: oneshot::Sender<()>,
}

/// Every node that has linked, with its links, oldest first.
#[derive(Default)]
pub(crate) struct Agents(Mutex<BTreeMap<Arc<str>, Vec<Link>>>);

impl Agents {
    /// The agent is listed until the receiver is dropped, and that resolves if newer links push it out.
    /// `None` if there is no room.
    pub(crate) fn add(&self, agent: Agent) -> Option<oneshot::Receiver<()>> {
        let mut nodes = self.0.lock();
        if nodes.len() >= MAX_NODES {
            nodes.retain(|_, links| newest(links).is_some());
        }
        if nodes.len() >= MAX_NODES && !nodes.contains_key(&agent.node) {
            return None;
        }
        let (links, (hold, held)) = (nodes.entry(agent.node.clone()).or_default(), oneshot::channel());
        links.retain(|link| !link.hold.is_closed());
        links.push(Link { agent, hold });
        links.drain(..links.len().saturating_sub(MAX_LINKS_OF_A_NODE));
        Some(held)
    }

    /// Frees what an ended link held.
    pub(crate) fn tidy(&self, node: &str) {
        if let Some(links) = self.0.lock().get_mut(node) {
            links.retain(|link| !link.hold.is_closed());
        }
    }

    pub(crate) fn get(&self, node: &str) -> Option<Agent> {
        newest(self.0.lock().get(node)?)
    }

    pub(crate) fn linked(&self) -> Vec<Agent> {
        self.0.lock().values().filter_map(|links| newest(links)).collect()
    }

    pub(crate) fn ever_linked(&self) -> Vec<Arc<str>> {
        self.0.lock().keys().cloned().collect()
    }
}

fn newest(links: &[Link]) -> Option<Agent> {
    links.iter().rfind(|link| !link.hold.is_closed()).map(|link| link.agent.clone())
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    fn agent(node: &str) -> Agent {
        Agent::linked(node, Client::new("never-asked"), [192, 0, 2, 1].into())
    }

    #[test]
    fn a_fifth_link_of_a_node_closes_its_oldest() {
        let agents = Agents::default();
        let mut links = [(); 5].map(|()| agents.add(agent("n1")).unwrap());
        let closed = links.each_mut().map(|link| link.try_recv() == Err(TryRecvError::Closed));
        assert_eq!(closed, [true, false, false, false, false]);
    }

    #[test]
    fn a_node_too_many_is_refused_until_another_has_left() {
        let agents = Agents::default();
        let mut links: Vec<_> =
            (0..20_000).map(|number| agents.add(agent(&format!("n{number}"))).unwrap()).collect();
        assert!(agents.add(agent("late")).is_none());
        assert!(agents.add(agent("n0")).is_some());
        links.pop();
        assert!(agents.add(agent("late")).is_some());
    }
}
