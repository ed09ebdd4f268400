//! A replica that has just started lacks its agents, and is not ready until they have linked.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use podwire_model::Health;
use tokio::time::{Instant, sleep};

use crate::query::present;
use crate::{Cluster, Hub};

/// A node that is down must not keep it out for good. This many warm-ups allow for a stale name and a long back-off.
const MOST_WARM_UPS: u32 = 4;
const LOOK_EVERY: Duration = Duration::from_millis(100);

pub(crate) struct Readiness {
    began: Instant,
    /// Agents that it loses later are gaps.
    has_had_its_agents: AtomicBool,
}

impl Default for Readiness {
    fn default() -> Self {
        Self { began: Instant::now(), has_had_its_agents: AtomicBool::new(false) }
    }
}

impl<C: Cluster> Hub<C> {
    /// Why it is not ready.
    pub(crate) fn hindrance(&self) -> Option<String> {
        if self.cluster.sources().iter().any(|it| it.health == Health::Unavailable) {
            return Some("it has not listed the cluster's pods yet".to_owned());
        }
        self.awaited()
    }

    /// Holds a question for the warm-up at most. After that, its answer names the nodes that are missing.
    pub(crate) async fn warm_up(&self) {
        let is_early = || self.readiness.began.elapsed() < self.timing.warm_up;
        while is_early() && self.awaited().is_some() && self.cluster.roster(present()).is_some() {
            sleep(LOOK_EVERY).await;
        }
    }

    fn awaited(&self) -> Option<String> {
        let Readiness { began, has_had_its_agents } = &self.readiness;
        if has_had_its_agents.load(Relaxed) || began.elapsed() >= self.timing.warm_up * MOST_WARM_UPS {
            return None;
        }
        let Some(roster) = self.cluster.roster(present()) else {
            // Nothing lists the nodes, but a running agent dials again within this time.
            return (began.elapsed() < self.timing.warm_up)
                .then(|| "its agents may not have linked yet".to_owned());
        };
        if !self.cluster.has_caught_up() {
            return Some("it has not read the cluster's nodes yet".to_owned());
        }
        let expected = roster.members.iter().filter(|member| member.without_agent.is_none());
        let missing = expected.filter(|member| self.agents.get(&member.name).is_none()).count();
        has_had_its_agents.store(missing == 0, Relaxed);
        (missing > 0).then(|| format!("the agents of {missing} nodes have not linked yet"))
    }
}
