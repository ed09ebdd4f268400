//! Totals across nodes. Each agent adds up its own share, and the hub merges them.
//!
//! What a node adds depends on which others answer, so when one fails, the sum starts again without it. It also starts
//! again if the filter turns out to pick both ends of some connections.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use podwire_api::Event;
use podwire_model::{
    Attribute, FieldValue, Gap, Holders, Identity, Kind, Listener, Party, Query, QueryError, Reach, Total,
    Totals, Unplaced, Window,
};
use tokio::time::timeout;

use super::flows::search;
use super::{gap, named_gap};
use crate::agents::Agent;
use crate::{Cluster, Hub};

const ADDED_AT_ONCE: usize = 16;
const MAX_PASSES: usize = 4;
/// For one node, however busy it says that it is.
const ADDING_TIME: Duration = Duration::from_secs(10 * 60);
/// More agents are told which nodes are left out, where the hub knows them all.
const MAX_LISTED: usize = 256;
/// Of one address in one window.
const MAX_HOLDERS: usize = 8;

impl<C: Cluster> Hub<C> {
    /// Gives the totals, and then the gaps.
    pub(super) async fn add_up(
        &self,
        mut agents: Vec<Agent>,
        query: &Query,
    ) -> Result<impl Stream<Item = Event> + use<C>, QueryError> {
        let (mut failures, mut passes, mut picked) = (Vec::new(), 0, Calls::new());
        loop {
            let reach = if query.per_node { Reach::default() } else { self.reach(&agents, query.window) };
            let part = Query { reach, is_partial: true, order: None, limit: None, ..query.clone() };
            let totals = Mutex::new(Totals::new(query));
            let pass = Pass {
                hub: self,
                part,
                picked,
                totals,
                gaps: Mutex::default(),
                called: Mutex::default(),
                served: Mutex::default(),
            };
            let results = stream::iter(agents.split_off(0)).map(|agent| pass.add(agent));
            let before = failures.len();
            for result in results.buffer_unordered(ADDED_AT_ONCE).collect::<Vec<_>>().await {
                match result {
                    Ok(agent) => agents.push(agent),
                    Err(gap) => failures.push(gap),
                }
            }
            passes += 1;
            picked = pass.picked_at_both_ends();
            // After the last pass, the gaps account for what was left to a node that then failed.
            if failures.len() == before && picked == pass.picked || passes == MAX_PASSES {
                let gaps = failures.into_iter().chain(pass.gaps.into_inner()).map(Event::Gap);
                let totals = pass.totals.into_inner();
                return totals.check().map(|()| stream::iter(totals.finish().map(Event::Total).chain(gaps)));
            }
        }
    }

    pub(super) fn reach(&self, agents: &[Agent], window: Window) -> Reach {
        let asked: HashSet<&str> = agents.iter().map(|agent| &*agent.node).collect();
        let roster = self.roster(Window::EVER);
        if asked.len() <= MAX_LISTED
            || window.since < roster.known_since
            || roster.unwatched.iter().any(|time| time.overlaps(window))
        {
            return asked.into_iter().collect();
        }
        Reach::all_but(roster.members.iter().map(|member| &*member.name).filter(|name| !asked.contains(name)))
    }
}

/// The servers that each node's clients have called.
type Calls = HashMap<Arc<str>, BTreeSet<Listener>>;

struct Pass<'a, C> {
    hub: &'a Hub<C>,
    /// What each agent is asked.
    part: Query,
    /// Those whose own records count in their clients' place.
    picked: Calls,
    totals: Mutex<Totals>,
    gaps: Mutex<Vec<Gap>>,
    called: Mutex<Calls>,
    served: Mutex<BTreeSet<Listener>>,
}

impl<C: Cluster> Pass<'_, C> {
    fn picked_at_both_ends(&self) -> Calls {
        let served = self.served.lock();
        let mut picked = self.called.lock().clone();
        // A client that was told of a server no longer lists it.
        for (node, told) in &self.picked {
            picked.entry(node.clone()).or_default().extend(told.iter().cloned());
        }
        picked.values_mut().for_each(|called| called.retain(|server| served.contains(server)));
        picked.retain(|_, called| !called.is_empty());
        picked
    }

    async fn add(&self, agent: Agent) -> Result<Agent, Gap> {
        let too_slow = |_| gap(&agent.node, self.part.window, "its agent did not finish adding up");
        timeout(ADDING_TIME, self.merge(&agent)).await.map_err(too_slow)??;
        Ok(agent)
    }

    /// An agent that could not name some peers lists them first. If they are on nodes, it is told, and adds up again.
    async fn merge(&self, agent: &Agent) -> Result<(), Gap> {
        let picked = self.picked.get(&agent.node).cloned().unwrap_or_default();
        let ask = |addresses| {
            let holders = Holders { addresses, picked: picked.clone() };
            search(agent.clone(), Query { holders, ..self.part.clone() })
        };
        let (mut events, mut is_told) = (pin!(ask(Default::default())), false);
        while let Some(event) = events.next().await {
            match event? {
                Event::Total(total) => self.totals.lock().merge(self.put_down_to(agent, total)),
                Event::Gap(gap) => self.gaps.lock().push(gap),
                Event::Unplaced(mut unplaced) => {
                    self.served.lock().append(&mut unplaced.served);
                    self.called.lock().entry(agent.node.clone()).or_default().append(&mut unplaced.called);
                    if std::mem::replace(&mut is_told, true) {
                        continue;
                    }
                    let (Holders { addresses, .. }, doubtful) = self.place(unplaced);
                    let doubt = (doubtful > 0).then(|| Gap::unplaced(doubtful, self.part.window));
                    self.gaps.lock().extend(doubt.map(|gap| named_gap(&agent.node, gap)));
                    if !addresses.is_empty() {
                        events.set(ask(addresses));
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The holders that are on nodes, and the bytes that may still count twice or not at all.
    fn place(&self, unplaced: Unplaced) -> (Holders, u64) {
        let Query { scope, filter, .. } = &self.part;
        // If not, only a peer's own record can tell whether it is included.
        let includes_ends_alike = scope.is_everything()
            && filter
                .clauses()
                .iter()
                .all(|it| matches!(it.subject().0, Attribute::Proto | Attribute::Outcome));
        let is_doubtful = |holder: &Party| match holder.node {
            Some(_) => !includes_ends_alike,
            None => !scope.is_everything() || holder.identity.kind == Kind::Unknown,
        };
        let nobody = Party::new(Identity::of_kind(Kind::Unknown).into());
        let (mut holders, mut doubtful, mut room) =
            (Holders::default(), unplaced.unlisted_bytes, Unplaced::MAX);
        for (ip, (first, last, bytes)) in unplaced.addresses.into_iter().take(Unplaced::MAX) {
            let (mut spans, mut next) = (Vec::new(), Some(last));
            while let Some(at) = next.filter(|_| spans.len() < MAX_HOLDERS.min(room)) {
                let found = self.hub.holder(ip, at);
                let since = found.since.min(at);
                spans.push((
                    since,
                    if scope.shows(&found.peer.identity, at) { found.peer } else { nobody.clone() },
                ));
                next = (since > first).then(|| since - Duration::from_millis(1));
            }
            if next.is_some() || spans.iter().any(|(_, holder)| is_doubtful(holder)) {
                doubtful = doubtful.saturating_add(bytes);
            }
            if spans.iter().any(|(_, holder)| holder.node.is_some()) {
                room -= spans.len();
                holders.addresses.insert(ip, spans);
            }
        }
        (holders, doubtful)
    }

    /// An agent speaks only for the node in its credential, or as a hop for another that is asked.
    fn put_down_to(&self, agent: &Agent, mut total: Total) -> Total {
        let node = total.fields.get_mut("node").filter(|node| !self.part.reach.has(&node.to_string()));
        node.into_iter().for_each(|node| *node = FieldValue::Text(agent.node.to_string()));
        total
    }
}
