//! The intervals of every node as they happen, while nodes come and go.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use podwire_api::serving::Writer;
use podwire_api::{Event, Events, Feed};
use podwire_model::{Filter, Interval, Scope, Timestamp, Window};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval};

use super::{NO_LINK, deadline, failure, gap, in_time, named_gap, present};
use crate::access;
use crate::agents::Agent;
use crate::{Cluster, Hub, now};

/// How soon a node that has linked is followed.
const JOIN_INTERVAL: Duration = Duration::from_secs(1);
/// How long agents may take to find a hub that has restarted.
const LINK_TIME: Duration = Duration::from_secs(60);
/// Past this the agents' own queues fill, and they say what was missed.
const QUEUED_EVENTS: usize = 256;

pub(crate) struct Follower<C> {
    hub: Arc<Hub<C>>,
    filter: Filter,
    scope: Scope,
    nodes: HashMap<Arc<str>, Node>,
    tasks: JoinSet<()>,
    sender: mpsc::Sender<News>,
    news: mpsc::Receiver<News>,
    /// Gaps that are still to be written.
    untold: Vec<Event>,
    /// The time to replay from, while agents are still finding this hub.
    replay_from: Option<Timestamp>,
    /// When the nodes were last looked over.
    checked: Timestamp,
    created: Instant,
}

#[derive(Default)]
struct Node {
    has_task: bool,
    /// If not, it can replay its intervals with none repeated.
    was_followed: bool,
    /// Since when nothing has been heard from it.
    missing: Option<Timestamp>,
}

enum News {
    /// With whether it has replayed what was missed.
    Joined(Arc<str>, bool),
    Event(Box<Event>),
    /// With the time of its last word, and the cause.
    Lost(Arc<str>, Timestamp, String),
}

impl<C: Cluster> Hub<C> {
    /// Returns once every linked agent is being followed, or is a gap. It begins at `since`, if that is given.
    pub(crate) async fn follow(
        self: Arc<Self>,
        filter: Filter,
        scope: Scope,
        since: Option<Timestamp>,
    ) -> Follower<C> {
        let ((sender, news), checked) = (mpsc::channel(QUEUED_EVENTS), since.unwrap_or_else(now));
        let ask = |agent: Agent| {
            let (filter, agent) = (&filter, agent.within(&scope));
            async move { agent.client.replaying(since.map(|since| now().since(since))).follow(filter).await }
        };
        let unseen = self.unseen(present(), &scope, &filter).map(Event::Gap);
        let opened: Vec<_> = self.ask_each(self.agents.linked(), deadline(), ask).collect().await;
        let (nodes, tasks, untold) = (
            HashMap::new(),
            JoinSet::new(),
            Vec::from_iter(access::notice(&scope).into_iter().chain(unseen)),
        );
        let mut follower = Follower {
            hub: self,
            filter,
            scope,
            nodes,
            tasks,
            sender,
            news,
            untold,
            replay_from: since,
            checked,
            created: Instant::now(),
        };
        for (agent, events) in opened {
            let missing = since.filter(|_| events.as_ref().is_ok_and(|events| !events.is_replayed()));
            follower.nodes.insert(agent.node.clone(), Node { has_task: true, was_followed: false, missing });
            follower.tasks.spawn(relay(agent.node, checked, events, follower.sender.clone()));
        }
        follower
    }
}

impl<C: Cluster> Follower<C> {
    /// Runs until the client leaves. Safe to cancel, and to run again.
    pub(crate) async fn run(&mut self, writer: &mut Writer) -> ControlFlow<()> {
        let mut looks = interval(JOIN_INTERVAL);
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.untold.drain(..).for_each(|event| writer.push(&event));
            if writer.is_full() || self.news.is_empty() {
                writer.flush().await?;
            }
            tokio::select! {
                Some(news) = self.news.recv() => self.take(news, writer),
                _ = looks.tick() => self.look_over_nodes(),
            }
        }
    }

    fn take(&mut self, news: News, writer: &mut Writer) {
        match news {
            News::Event(event) => match *event {
                Event::Interval(interval) => {
                    let shown =
                        self.scope.view(interval.record).map(|record| Interval { record, ..interval });
                    shown.into_iter().for_each(|interval| writer.push(&Event::Interval(interval)));
                }
                event => writer.push(&event),
            },
            News::Joined(name, is_replayed) => {
                let node = self.nodes.entry(name.clone()).or_default();
                node.was_followed = true;
                if let Some(since) = node.missing.take().filter(|_| !is_replayed) {
                    self.tell(&name, since, Feed::NOT_FOLLOWED);
                }
            }
            News::Lost(name, since, cause) => {
                self.nodes.entry(name.clone()).or_default().has_task = false;
                self.miss(name, since, &cause);
            }
        }
    }

    fn look_over_nodes(&mut self) {
        while self.tasks.try_join_next().is_some() {}
        let (linked, checked) = (self.hub.agents.linked(), std::mem::replace(&mut self.checked, now()));
        let checked = self.replay_from.filter(|_| self.created.elapsed() < LINK_TIME).unwrap_or(checked);
        for agent in linked {
            let node = self.nodes.entry(agent.node.clone()).or_default();
            if std::mem::replace(&mut node.has_task, true) {
                continue;
            }
            let since = *node.missing.get_or_insert(checked);
            let (filter, limit, sender) =
                (self.filter.clone(), self.hub.timing.node_timeout, self.sender.clone());
            let (agent, is_first) = (agent.within(&self.scope), !node.was_followed);
            self.tasks.spawn(async move {
                let client = agent.client.clone().replaying(is_first.then(|| now().since(since)));
                let events = in_time(agent.title(), limit, deadline(), client.follow(&filter)).await;
                relay(agent.node, since, events, sender).await;
            });
        }
        let members: HashMap<Arc<str>, _> = self
            .hub
            .roster(present())
            .members
            .into_iter()
            .filter(|member| member.without_agent.is_none())
            .map(|member| (member.name.into(), member.from))
            .collect();
        let has_left = |name: &Arc<str>, node: &mut Node| !node.has_task && !members.contains_key(name);
        for (name, node) in self.nodes.extract_if(has_left).collect::<Vec<_>>() {
            node.missing.into_iter().for_each(|since| self.tell(&name, since, "it has left the cluster"));
        }
        for (name, from) in members {
            if !self.nodes.contains_key(&name) {
                self.miss(name, checked.max(from), NO_LINK);
            }
        }
    }

    /// Says so once, however long it lasts.
    fn miss(&mut self, name: Arc<str>, since: Timestamp, cause: &str) {
        let node = self.nodes.entry(name.clone()).or_default();
        if node.missing.is_none() {
            node.missing = Some(since);
            self.tell(&name, since, cause);
        }
    }

    fn tell(&mut self, node: &str, since: Timestamp, reason: &str) {
        self.untold.push(Event::Gap(gap(node, Window { since, until: now() }, reason)));
    }
}

async fn relay(
    node: Arc<str>,
    mut heard: Timestamp,
    events: Result<Events, String>,
    news: mpsc::Sender<News>,
) {
    let pass_on = async {
        let mut events = events?;
        let _ = news.send(News::Joined(node.clone(), events.is_replayed())).await;
        while let Some(event) = events.next().await.map_err(|error| failure("its agent", &error))? {
            heard = now();
            let event = match event {
                Event::Interval(mut interval) => {
                    interval.record.node = node.clone();
                    Event::Interval(interval)
                }
                Event::Gap(gap) => Event::Gap(named_gap(&node, gap)),
                Event::Missed(_) => event,
                _ => continue,
            };
            let _ = news.send(News::Event(Box::new(event))).await;
        }
        Ok(())
    };
    let cause = pass_on.await.err().unwrap_or_else(|| "its agent has stopped".to_owned());
    let _ = news.send(News::Lost(node, heard, cause)).await;
}
