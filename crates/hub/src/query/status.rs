//! The status of every node.

use futures_util::StreamExt;
use podwire_model::{ClusterStatus, Status};

use super::{deadline, gap, present};
use crate::agents::Agent;
use crate::{Cluster, Hub};

impl<C: Cluster> Hub<C> {
    pub(crate) async fn status(&self) -> ClusterStatus {
        let (agents, window) = (self.agents.linked(), present());
        let (mut nodes, mut gaps) = (Vec::new(), self.absences(window, &agents));
        let ask = |agent: Agent| async move { agent.client.status().await };
        let mut answers = self.ask_each(agents, deadline(), ask);
        while let Some((agent, answer)) = answers.next().await {
            match answer {
                Ok(status) => nodes.push(Status { node: agent.node.to_string(), ..status }),
                Err(cause) => gaps.push(gap(&agent.node, window, cause)),
            }
        }
        nodes.sort_unstable_by(|a, b| a.node.cmp(&b.node));
        gaps.sort_unstable_by(|a, b| a.reason.cmp(&b.reason));
        ClusterStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            started: self.started,
            recording: gaps.is_empty() && !nodes.is_empty() && nodes.iter().all(|node| node.recording),
            sources: self
                .cluster
                .sources()
                .into_iter()
                .chain(self.archive_status().await)
                .chain(self.bucket.as_ref().map(|bucket| bucket.status()))
                .collect(),
            nodes,
            gaps,
            without_agents: self.without_agents(window).into_iter().map(|member| member.name).collect(),
        }
    }
}
