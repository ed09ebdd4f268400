//! Keeps a meter filled: from the live intervals, or again and again from a window of the history.

use std::collections::BTreeMap;
use std::time::Duration;

use podwire_api::{Client, Event, Events};
use podwire_insight::Covered;
use podwire_model::{Filter, Gap, Query, Window};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::meter::Meter;
use super::past;
use super::view::Subject;
use crate::time::{self, Clock};

const RETRY: Duration = Duration::from_secs(2);
/// Between the end of one reading of the history and the next.
const REFRESH: Duration = Duration::from_secs(10);
const QUEUED_NEWS: usize = 256;
/// How long a live gap stays on the screen: a little longer than it bears on the rates.
const NOTICE_TIME: Duration = Duration::from_secs(15);

/// `--since` and `--until`, which move on if they are relative.
#[derive(Clone)]
pub(super) struct Period {
    pub(super) clock: Clock,
    pub(super) since: Option<String>,
    pub(super) until: Option<String>,
}

#[derive(Clone, Default)]
pub(super) struct Reading {
    pub(super) meter: Meter,
    pub(super) state: State,
    /// What the rates lack.
    pub(super) gap: Option<String>,
    /// The nodes that a hub cannot follow, each with the reason. It tells that once, and again when it can.
    pub(super) absent: BTreeMap<String, String>,
}

impl Reading {
    pub(super) fn absences(&self) -> Option<String> {
        let (node, reason) = self.absent.first_key_value()?;
        Some(with_more(format!("{node} is left out: {reason}"), self.absent.len()))
    }
}

#[derive(Clone, Default)]
pub(super) enum State {
    #[default]
    Asking,
    Live,
    Past(Window),
    Failed(String),
}

pub(super) struct Feed {
    client: Client,
    period: Option<Period>,
    subject: Subject,
    reading: Reading,
    began: Instant,
    gap_told: Instant,
    news: mpsc::Receiver<News>,
    /// Dropping it ends the task.
    task: JoinSet<()>,
}

enum News {
    Event(Box<Event>),
    /// Takes the place of all before it.
    Reading(Box<Reading>),
}

impl Feed {
    /// Fails if the source cannot be asked now. Later failures are shown, and tried again.
    pub(super) async fn open(
        client: Client,
        period: Option<Period>,
        subject: Subject,
    ) -> anyhow::Result<Self> {
        match &period {
            Some(period) => drop(client.coverage(period.window()?).await?),
            None => drop(client.follow(&subject.filter).await?),
        }
        let (now, news, task) = (Instant::now(), mpsc::channel(1).1, JoinSet::new());
        let mut feed = Self {
            client,
            period,
            subject,
            reading: Reading::default(),
            began: now,
            gap_told: now,
            news,
            task,
        };
        feed.restart();
        Ok(feed)
    }

    /// Says whether it has begun anew. Live traffic serves every screen of one filter.
    pub(super) fn turn_to(&mut self, subject: Subject) -> bool {
        let is_new =
            subject.filter != self.subject.filter || self.period.is_some() && subject != self.subject;
        self.subject = subject;
        if is_new {
            self.restart();
        }
        is_new
    }

    pub(super) fn restart(&mut self) {
        let (sender, news) = mpsc::channel(QUEUED_NEWS);
        (self.reading, self.news, self.task) = (Reading::default(), news, JoinSet::new());
        let (client, period, subject) = (self.client.clone(), self.period.clone(), self.subject.clone());
        self.task.spawn(async move {
            loop {
                let pause = match &period {
                    Some(period) => average(&client, period, &subject, &sender).await,
                    None => follow(&client, &subject.filter, &sender).await,
                };
                if let Err(error) = &pause {
                    let failed =
                        Reading { state: State::Failed(crate::one_line(error)), ..Reading::default() };
                    let _ = sender.send(News::Reading(failed.into())).await;
                }
                sleep(pause.unwrap_or(RETRY)).await;
            }
        });
    }

    /// Takes one piece of news, and says whether it is worth showing at once. Safe to cancel.
    pub(super) async fn next(&mut self) -> bool {
        let event = match self.news.recv().await {
            Some(News::Event(event)) => *event,
            Some(News::Reading(reading)) => {
                (self.reading, self.began) = (*reading, Instant::now());
                return true;
            }
            None => std::future::pending().await,
        };
        self.keep_up();
        let gap = match event {
            Event::Interval(interval) => {
                if !self.reading.absent.is_empty() {
                    self.reading.absent.remove(&format!("node {}", interval.record.node));
                }
                self.reading.meter.add_interval(interval);
                return false;
            }
            Event::Namespaces(names) => {
                self.reading.meter.namespaces = Some(names);
                return false;
            }
            Event::Gap(gap) => {
                match gap.reason.split_once(": ").filter(|(node, _)| node.starts_with("node ")) {
                    Some((node, reason)) if reason.starts_with("its agent") => {
                        self.reading.absent.insert(node.to_owned(), reason.to_owned());
                        return false;
                    }
                    Some((node, _)) => drop(self.reading.absent.remove(node)),
                    None if gap.reason == Events::RECONNECTED => self.reading.absent.clear(),
                    None => {}
                }
                describe(&gap)
            }
            Event::Missed(_) => {
                "too much traffic to keep up with, so rates are too low; add a filter".to_owned()
            }
            _ => return false,
        };
        (self.reading.gap, self.gap_told) = (Some(gap), Instant::now());
        false
    }

    pub(super) fn reading(&mut self) -> &Reading {
        self.keep_up();
        &self.reading
    }

    fn keep_up(&mut self) {
        if let State::Live = self.reading.state {
            self.reading.meter.advance(self.began.elapsed());
            self.reading.gap.take_if(|_| self.gap_told.elapsed() > NOTICE_TIME);
        }
    }
}

impl Period {
    fn window(&self) -> anyhow::Result<Window> {
        let clock = Clock { now: time::now(), ..self.clock.clone() };
        time::window(&clock, [&self.since, &self.until], |until| until - Query::DEFAULT_SPAN)
    }
}

async fn follow(client: &Client, filter: &Filter, news: &mpsc::Sender<News>) -> anyhow::Result<Duration> {
    let mut events = client.follow(filter).await?;
    let _ = news.send(News::Reading(Reading { state: State::Live, ..Reading::default() }.into())).await;
    while let Some(event) = events.next().await? {
        let _ = news.send(News::Event(event.into())).await;
    }
    anyhow::bail!("the agent has stopped")
}

async fn average(
    client: &Client,
    period: &Period,
    subject: &Subject,
    news: &mpsc::Sender<News>,
) -> anyhow::Result<Duration> {
    let began = Instant::now();
    let (meter, Covered { window, gaps }) = past::read(client, period.window()?, subject).await?;
    let longest = gaps.iter().max_by_key(|gap| gap.to.since(gap.from));
    let gap = longest.map(|gap| with_more(describe(gap), gaps.len()));
    let reading = Reading { meter, state: State::Past(window), gap, ..Reading::default() };
    let _ = news.send(News::Reading(reading.into())).await;
    // A long search must not keep its source busy for good.
    Ok(REFRESH.max(began.elapsed() * 4))
}

fn with_more(first: String, count: usize) -> String {
    if count > 1 { format!("{first} (and {} more)", count - 1) } else { first }
}

fn describe(gap: &Gap) -> String {
    format!("gap {} to {}: {}", time::in_brief(gap.from), time::in_brief(gap.to), gap.reason)
}
