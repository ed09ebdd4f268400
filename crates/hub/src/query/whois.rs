//! Whose connection is this, on whichever node?

use std::net::IpAddr;

use futures_util::StreamExt;
use podwire_clickhouse::Failure;
use podwire_model::{
    Answer, Attribute, Condition, Endpoint, FarEnd, Finding, Gap, Holder, Identity, Kind, Lookups, Party,
    Proto, Question, Scope, Side, Timestamp, When, Window,
};

use super::panel::{Panel, Whose};
use super::verdict::Evidence;
use super::{Inquiry, deadline, gap, named_gaps, present};
use crate::agents::Agent;
use crate::{Cluster, Hub, now};

impl<C: Cluster> Hub<C> {
    pub(crate) async fn whois(&self, question: Question, scope: &Scope) -> Answer {
        let inquiry = Inquiry { hub: self, scope, deadline: deadline() };
        let agents = async {
            match inquiry.ask_holder(question).await {
                Some(evidence) => evidence,
                None => inquiry.ask_every_agent(question).await,
            }
        };
        let mut evidence = inquiry.archived_or(question, None, agents).await;
        inquiry.join_hops(&question, &mut evidence).await;
        let held =
            question.address.map(|end| inquiry.shown_holder(end.ip, window_of(&question).until.min(now())));
        evidence.service = held.as_ref().and_then(|found| found.peer.service_name());
        // An address that an agent knows as its own is no concern of a node that has none.
        let is_open =
            question.address.is_none() || evidence.holder == Holder::Unknown && evidence.service.is_none();
        if is_open && evidence.gaps.iter().all(|gap| !gap.reason.ends_with(Gap::NO_AGENT)) {
            let node =
                held.and_then(|found| Condition::new(Attribute::Node, Side::Either, &found.peer.node?).ok());
            evidence.gaps.extend(self.unseen(window_of(&question), scope, &Vec::from_iter(node).into()));
        }
        evidence.judge()
    }

    /// From ClickHouse alone, whose failure is then an error.
    pub(crate) async fn archived_whois(&self, question: Question) -> Option<Result<Answer, Failure>> {
        let inquiry = Inquiry { hub: self, scope: &Scope::EVERYTHING, deadline: deadline() };
        let mut evidence = match inquiry.ask_archive(question, None).await? {
            Ok(evidence) => evidence,
            Err(failure) => return Some(Err(failure)),
        };
        inquiry.join_hops(&question, &mut evidence).await;
        Some(Ok(evidence.judge()))
    }

    /// Nodes that share a key give one owner the same token, so the first that knows it is enough.
    pub(crate) async fn token(&self, token: &str, scope: &Scope) -> Answer {
        let (agents, ever) = (self.agents.linked(), Window { since: Timestamp::MIN, until: now() });
        let (mut unknown, mut gaps) = (None, self.absences(ever, &agents));
        let ask = |agent: Agent| async move { agent.within(scope).client.token(token).await };
        let mut answers = self.ask_each(agents, deadline(), ask);
        while let Some((Agent { node, .. }, answer)) = answers.next().await {
            match answer {
                Ok(mut answer) if answer.matches.iter().any(|record| scope.concerns(record)) => {
                    for record in &mut answer.matches {
                        record.node = node.clone();
                        scope.redact(record);
                    }
                    let gaps = named_gaps(&node, answer.gaps).collect();
                    return Answer { gaps, namespaces: scope.clone(), ..answer };
                }
                Ok(mut answer) => {
                    gaps.extend(named_gaps(&node, answer.gaps.split_off(0)));
                    unknown = Some(answer).filter(|answer| answer.matches.is_empty()).or(unknown);
                }
                Err(cause) => gaps.push(gap(&node, ever, cause)),
            }
        }
        let mut answer =
            unknown.unwrap_or_else(|| Answer::judge(&Question::default(), vec![], vec![], Holder::Workload));
        gaps.into_iter().for_each(|gap| answer.add_gap(gap));
        Answer { namespaces: scope.clone(), ..answer }
    }

    pub(super) fn holder(&self, ip: IpAddr, at: Timestamp) -> Finding {
        let end = FarEnd { proto: Proto::TCP, address: Endpoint::new(ip, None), backend: None };
        let mut found =
            self.cluster.look_up("", &Lookups { far_ends: vec![(end, at)], ..Lookups::default() });
        found.far_ends.pop().unwrap_or_else(|| nobody(at))
    }
}

impl<C: Cluster> Inquiry<'_, C> {
    /// `None` unless the address is one node's alone, so that no other node's gap matters.
    async fn ask_holder(&self, question: Question) -> Option<Evidence> {
        let (ip, window) = (question.address?.ip, window_of(&question));
        let then = self.shown_holder(ip, window.until.min(now()));
        let is_vouched = then.is_final && then.since <= window.since && then.peer.node.is_some();
        // Where the hub has not seen the whole of that time, the present holder is worth asking first.
        let Party { identity, node, .. } =
            if is_vouched { then.peer } else { self.shown_holder(ip, now()).peer };
        let is_of_a_pod = node.is_some() && identity.kind != Kind::Node;
        if is_of_a_pod && !is_vouched && question.when.is_some() {
            return None;
        }
        let node = node.or_else(|| self.only_agent_at(ip).map(|agent| agent.node))?;
        let evidence = self.ask_agent(&node, question).await;
        // A node's address can move before its Node says so, and only the agent knows when it had it.
        let is_enough = match evidence.holder {
            _ if is_of_a_pod && is_vouched => true,
            Holder::Node => evidence.is_held_throughout(),
            Holder::Workload => evidence.is_held_throughout() && (is_vouched || question.when.is_none()),
            // A node that has left may have had the address before this one.
            Holder::Unknown if self.hub.bucket.is_some() && question.when.is_some() => false,
            // The answer will be unsure whoever else is asked.
            Holder::Unknown => evidence
                .gaps
                .iter()
                .any(|gap| !gap.is_passing_unseen() && !gap.reason.ends_with(Gap::BEFORE_HISTORY)),
        };
        is_enough.then_some(evidence)
    }

    /// To ask only the node of another's pod would show, by its gaps, which node that is.
    fn shown_holder(&self, ip: IpAddr, at: Timestamp) -> Finding {
        let is_shown = |Finding { peer, .. }: &Finding| {
            peer.identity.kind == Kind::Node || self.scope.shows(&peer.identity, at)
        };
        Some(self.hub.holder(ip, at)).filter(is_shown).unwrap_or_else(|| nobody(at))
    }

    fn only_agent_at(&self, ip: IpAddr) -> Option<Agent> {
        let mut agents = self.hub.agents.linked().into_iter().filter(|agent| agent.source == Some(ip));
        agents.next().filter(|_| agents.next().is_none() && !ip.is_loopback())
    }

    pub(super) async fn ask_node(&self, node: &str, question: Question) -> Evidence {
        self.archived_or(question, Some(node), self.ask_agent(node, question)).await
    }

    pub(super) async fn ask_all(&self, question: Question) -> Evidence {
        self.archived_or(question, None, self.ask_every_agent(question)).await
    }

    /// If ClickHouse fails, that matters only where the `agents` leave a gap.
    async fn archived_or(
        &self,
        question: Question,
        only: Option<&str>,
        agents: impl Future<Output = Evidence>,
    ) -> Evidence {
        let failure = match self.ask_archive(question, only).await {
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

    async fn ask_agent(&self, node: &str, question: Question) -> Evidence {
        self.ask_panel(Whose::Node(node), question).await
    }

    async fn ask_every_agent(&self, question: Question) -> Evidence {
        // As with one node, the gaps of the index's few would show where another's pod was.
        let at = window_of(&question).until.min(now());
        let is_shown =
            |end: &Endpoint| self.scope.is_everything() || self.shown_holder(end.ip, at).peer.node.is_some();
        self.ask_panel(
            question.address.filter(is_shown).map_or(Whose::All, |end| Whose::Holders(end.ip)),
            question,
        )
        .await
    }

    async fn ask_panel(&self, whose: Whose<'_>, question: Question) -> Evidence {
        let window = window_of(&question);
        let Panel { agents, gaps } = self.hub.panel(window, whose, question.when.is_some()).await;
        let mut evidence = Evidence::new(&question, self.scope, gaps);
        let ask = |agent: Agent| async move { agent.within(self.scope).client.whois(question).await };
        let mut answers = self.hub.ask_each(agents, self.deadline, ask);
        while let Some((agent, answer)) = answers.next().await {
            match answer {
                Ok(answer) => {
                    let gaps = agent.own_gaps(answer.gaps.clone(), window);
                    evidence.add(&agent.node, Answer { gaps, ..answer });
                }
                Err(cause) => evidence.gaps.push(gap(&agent.node, window, cause)),
            }
        }
        evidence
    }
}

fn window_of(question: &Question) -> Window {
    question.when.map_or_else(present, When::window)
}

fn nobody(at: Timestamp) -> Finding {
    let peer = Party::new(Identity::of_kind(Kind::Unknown).into());
    Finding { peer, is_final: false, since: at, predates_watch: false }
}
