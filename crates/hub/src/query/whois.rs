//! Whose connection is this, on whichever node?

use std::net::IpAddr;

use futures_util::StreamExt;
use http::StatusCode;
use podwire_api::serving::Refused;
use podwire_clickhouse::Failure;
use podwire_model::{
    Answer, Endpoint, FarEnd, Finding, Gap, Holder, Identity, Kind, Lookups, Party, Proto, Question, Record,
    Timestamp, When, Window,
};
use tokio::time::Instant;

use super::verdict::Evidence;
use super::{NO_LINK, deadline, gap, in_time, named_gaps, present};
use crate::access::Scope;
use crate::agents::Agent;
use crate::{Cluster, Hub, now};

impl<C: Cluster> Hub<C> {
    pub(crate) async fn whois(&self, question: Question, scope: &Scope) -> Result<Answer, Refused> {
        let deadline = deadline();
        let agents = async {
            match self.ask_holder(question, deadline).await {
                Some(evidence) => evidence,
                None => self.ask_every_agent(question, deadline).await,
            }
        };
        let mut evidence = self.archived_or(question, None, deadline, agents).await;
        self.join_hops(&question, &mut evidence, deadline).await;
        check_visible(scope, evidence.ends.iter().map(|found| &found.record), evidence.has_omitted())?;
        let held = question.address.map(|end| self.holder(end.ip, window_of(&question).until.min(now())));
        evidence.service = held.and_then(|found| found.peer.service_name());
        Ok(evidence.judge())
    }

    /// From ClickHouse alone, whose failure is then an error.
    pub(crate) async fn archived_whois(&self, question: Question) -> Option<Result<Answer, Failure>> {
        let deadline = deadline();
        let mut evidence = match self.ask_archive(question, None, deadline).await? {
            Ok(evidence) => evidence,
            Err(failure) => return Some(Err(failure)),
        };
        self.join_hops(&question, &mut evidence, deadline).await;
        Some(Ok(evidence.judge()))
    }

    /// Nodes that share a key give one owner the same token, so the first that knows it is enough.
    pub(crate) async fn token(&self, token: &str, scope: &Scope) -> Result<Answer, Refused> {
        let (agents, ever) = (self.agents.linked(), Window { since: Timestamp::MIN, until: now() });
        let (mut unknown, mut gaps) = (None, self.absences(ever, &agents));
        let ask = |agent: Agent| async move { agent.client.token(token).await };
        let mut answers = self.ask_each(agents, deadline(), ask);
        while let Some((Agent { node, .. }, answer)) = answers.next().await {
            match answer {
                Ok(mut answer) if !answer.matches.is_empty() => {
                    check_visible(scope, &answer.matches, false)?;
                    answer.matches.iter_mut().for_each(|record| record.node = node.clone());
                    return Ok(Answer { gaps: named_gaps(&node, answer.gaps).collect(), ..answer });
                }
                Ok(mut answer) => {
                    gaps.extend(named_gaps(&node, answer.gaps.split_off(0)));
                    unknown = Some(answer);
                }
                Err(cause) => gaps.push(gap(&node, ever, cause)),
            }
        }
        let mut answer =
            unknown.unwrap_or_else(|| Answer::judge(&Question::default(), vec![], vec![], Holder::Workload));
        gaps.into_iter().for_each(|gap| answer.add_gap(gap));
        Ok(answer)
    }

    /// `None` unless the address is one node's alone, so that no other node's gap matters.
    async fn ask_holder(&self, question: Question, deadline: Instant) -> Option<Evidence> {
        let (ip, window) = (question.address?.ip, window_of(&question));
        let then = self.holder(ip, window.until.min(now()));
        let is_vouched = then.is_final && then.since <= window.since && then.peer.node.is_some();
        // Where the hub has not seen the whole of that time, the present holder is worth asking first.
        let Party { identity, node, .. } = if is_vouched { then.peer } else { self.holder(ip, now()).peer };
        let is_of_a_pod = node.is_some() && identity.kind != Kind::Node;
        if is_of_a_pod && !is_vouched && question.when.is_some() {
            return None;
        }
        let node = node.or_else(|| self.only_agent_at(ip).map(|agent| agent.node))?;
        let evidence = self.ask_agent(&node, question, deadline).await;
        // A node's address can move before its Node says so, and only the agent knows when it had it.
        let is_enough = match evidence.holder {
            _ if is_of_a_pod && is_vouched => true,
            Holder::Node => evidence.is_held_throughout(),
            Holder::Workload => evidence.is_held_throughout() && (is_vouched || question.when.is_none()),
            // The answer will be unsure whoever else is asked.
            Holder::Unknown => evidence.gaps.iter().any(|gap| !gap.is_passing_unseen()),
        };
        is_enough.then_some(evidence)
    }

    pub(super) fn holder(&self, ip: IpAddr, at: Timestamp) -> Finding {
        let end = FarEnd { proto: Proto::TCP, address: Endpoint::new(ip, None), backend: None };
        let mut found =
            self.cluster.look_up("", &Lookups { far_ends: vec![(end, at)], ..Lookups::default() });
        let nobody = || Party::new(Identity::of_kind(Kind::Unknown).into());
        found.far_ends.pop().unwrap_or_else(|| Finding {
            peer: nobody(),
            is_final: false,
            since: at,
            predates_watch: false,
        })
    }

    fn only_agent_at(&self, ip: IpAddr) -> Option<Agent> {
        let mut agents = self.agents.linked().into_iter().filter(|agent| agent.source == ip);
        agents.next().filter(|_| agents.next().is_none() && !ip.is_loopback())
    }

    pub(super) async fn ask_node(&self, node: &str, question: Question, deadline: Instant) -> Evidence {
        self.archived_or(question, Some(node), deadline, self.ask_agent(node, question, deadline)).await
    }

    pub(super) async fn ask_all(&self, question: Question, deadline: Instant) -> Evidence {
        self.archived_or(question, None, deadline, self.ask_every_agent(question, deadline)).await
    }

    /// If ClickHouse fails, that matters only where the `agents` leave a gap.
    async fn archived_or(
        &self,
        question: Question,
        only: Option<&str>,
        deadline: Instant,
        agents: impl Future<Output = Evidence>,
    ) -> Evidence {
        let failure = match self.ask_archive(question, only, deadline).await {
            Some(Ok(evidence)) => return evidence,
            Some(Err(failure)) => Some(failure),
            None => None,
        };
        let (mut evidence, Window { since: from, until: to }) = (agents.await, window_of(&question));
        if let Some(failure) =
            failure.filter(|_| !evidence.gaps.is_empty() || evidence.holder == Holder::Unknown)
        {
            evidence.gaps.push(Gap { from, to, reason: failure.to_string() });
        }
        evidence
    }

    async fn ask_agent(&self, node: &str, question: Question, deadline: Instant) -> Evidence {
        let mut evidence = Evidence::new(&question, Vec::new());
        let answer = match self.agents.get(node) {
            Some(agent) => in_time(self.timing.node_timeout, deadline, agent.client.whois(question)).await,
            None => Err(NO_LINK.to_owned()),
        };
        match answer {
            Ok(answer) => evidence.add(&node.into(), answer),
            Err(cause) => evidence.gaps.push(gap(node, window_of(&question), cause)),
        }
        evidence
    }

    async fn ask_every_agent(&self, question: Question, deadline: Instant) -> Evidence {
        let (agents, window) = (self.agents.linked(), window_of(&question));
        let mut evidence = Evidence::new(&question, self.absences(window, &agents));
        let ask = |agent: Agent| async move { agent.client.whois(question).await };
        let mut answers = self.ask_each(agents, deadline, ask);
        while let Some((agent, answer)) = answers.next().await {
            match answer {
                Ok(answer) => evidence.add(&agent.node, answer),
                Err(cause) => evidence.gaps.push(gap(&agent.node, window, cause)),
            }
        }
        evidence
    }
}

fn window_of(question: &Question) -> Window {
    question.when.map_or_else(present, When::window)
}

fn check_visible<'a>(
    scope: &Scope,
    matches: impl IntoIterator<Item = &'a Record>,
    has_more: bool,
) -> Result<(), Refused> {
    if *scope == Scope::Everything || (!has_more && matches.into_iter().all(|record| scope.shows(record))) {
        return Ok(());
    }
    Err(Refused::new(StatusCode::FORBIDDEN, "forbidden: a connection outside your namespaces may match"))
}
