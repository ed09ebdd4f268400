//! `podwire whois --nat-log`: questions about a cloud gateway's address, answered through its log.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use podwire_api::{Client, ClientError, SourceKind};
use podwire_gateway::{Link, Logs, Traced};
use podwire_model::{Answer, Endpoint, Proto, Question, Timestamp};

use crate::args::WhoisArgs;
use crate::commands::Source;
use crate::output::progress;
use crate::units;

/// How many questions for the history are gathered before they are asked. Their answers are held together.
const AT_ONCE: usize = 512;

/// The most links that the table describes.
const MAX_DESCRIBED: usize = 5;

pub(super) struct Gateway {
    /// None without `--nat-log`.
    logs: Option<Logs>,
    client: Client,
    kind: SourceKind,
    questions: Vec<Question>,
    /// The place in `questions` of the latest that was followed.
    place: usize,
    ready: HashMap<Key, Option<Traced>>,
}

type Key = (Option<Endpoint>, Option<Endpoint>, Option<Proto>, Option<(Timestamp, Duration, Duration)>);

impl Gateway {
    /// Reads the logs, once for all the `questions`.
    pub(super) fn read(
        source: &Source,
        args: &WhoisArgs,
        questions: impl Iterator<Item = Question>,
    ) -> anyhow::Result<Self> {
        let paths = &args.nat_log;
        let questions: Vec<_> = if paths.is_empty() { Vec::new() } else { questions.collect() };
        let read = || Logs::read(paths, &questions, &args.public_address, &mut show_progress(paths));
        let logs = (!paths.is_empty()).then(read).transpose();
        progress::clear();

        Ok(Self {
            logs: logs?,
            client: source.client()?,
            kind: source.kind(),
            questions,
            place: 0,
            ready: HashMap::new(),
        })
    }

    /// The answer through the gateway, with the lines that led to it, unless the address was a node's.
    /// `direct` is the history's own answer. It is quickest in the order in which the questions were given.
    pub(super) async fn follow(
        &mut self,
        question: Question,
        direct: Answer,
    ) -> Result<(Answer, Vec<Link>), ClientError> {
        if self.logs.is_none() || Traced::yields_to(&direct) {
            return Ok((direct, Vec::new()));
        }
        if !self.ready.contains_key(&key(question)) {
            self.look_ahead(question).await?;
        }
        Ok(match self.ready.get(&key(question)).cloned().flatten() {
            Some(Traced { answer, links }) => (Answer { namespaces: direct.namespaces, ..answer }, links),
            None => (direct, Vec::new()),
        })
    }

    /// Answers `question` and some of those after it.
    async fn look_ahead(&mut self, question: Question) -> Result<(), ClientError> {
        let Some(logs) = &self.logs else { return Ok(()) };
        self.place += self.questions[self.place..].iter().position(|it| *it == question).unwrap_or(0);
        let (mut traces, mut places, mut inner) = (HashMap::new(), HashMap::new(), Vec::new());
        for &next in [&question].into_iter().chain(&self.questions[self.place..]) {
            if inner.len().max(traces.len()) >= AT_ONCE {
                break;
            }
            let trace = traces.entry(key(next)).or_insert_with(|| logs.trace(next));
            for asked in trace.iter().flat_map(|trace| trace.questions()) {
                places.entry(key(asked)).or_insert_with(|| {
                    inner.push(asked);
                    inner.len() - 1
                });
            }
        }
        let answers = super::batches::ask_all(&self.client, self.kind, &inner).await?;
        let judged = traces.into_iter().map(|(question, trace)| {
            let answer = |asked| &answers[places[&key(asked)]];
            (question, trace.map(|trace| trace.judge(&trace.questions().map(answer).collect::<Vec<_>>())))
        });
        self.ready = judged.collect();
        Ok(())
    }
}

fn key(question: Question) -> Key {
    let when = question.when.map(|when| (when.at, when.length, when.within));
    (question.address, question.peer, question.proto, when)
}

pub(super) fn public_addresses(paths: &[PathBuf]) -> anyhow::Result<BTreeSet<IpAddr>> {
    // A pipe can be read only once.
    let files = Vec::from_iter(paths.iter().filter(|path| path.is_file()).cloned());
    let found = podwire_gateway::public_addresses(&files, &mut show_progress(&files));
    progress::clear();
    Ok(found?)
}

fn show_progress(paths: &[PathBuf]) -> impl FnMut(usize, u64) {
    let mut next = Instant::now() + progress::TICK;
    move |file, bytes| {
        if Instant::now() >= next {
            progress::show(&format!("reading log {} of {}: {}", file + 1, paths.len(), units::size(bytes)));
            next = Instant::now() + progress::TICK;
        }
    }
}

/// Labelled lines for one answer.
pub(super) fn describe(links: &[Link]) -> impl Iterator<Item = (&'static str, String)> {
    let describe = |link: &Link| {
        let Link { file, line, proto, outside, inside, peer, .. } = link;
        let inner = match link.inner_file.as_ref().zip(link.inner_line) {
            Some((other, line)) if other == file => format!(" and {line}"),
            Some((other, line)) => format!(" and {other} line {line}"),
            None => String::new(),
        };
        let lack = if link.id.is_none() { ", which has no record here" } else { "" };
        format!("{file} line {line}{inner}: {proto} {outside} to {peer} came from {inside}{lack}")
    };
    let more = (links.len() > MAX_DESCRIBED).then(|| "more lines fit; -o json has up to 100".to_owned());
    links.iter().take(MAX_DESCRIBED).map(describe).chain(more).map(|text| ("gateway", text))
}

/// Two cells of a row: the likeliest inner address, and the line that led to it.
pub(super) fn cells(links: &[Link]) -> [String; 2] {
    links.first().map_or_else(Default::default, |link| {
        [link.inside.to_string(), format!("{}:{}", link.file, link.line)]
    })
}
