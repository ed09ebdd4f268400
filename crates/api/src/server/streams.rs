//! Produces the lines of the routes that stream.

use std::collections::HashSet;
use std::ops::ControlFlow;

use std::time::{Duration, Instant, SystemTime};

use podwire_model::{Filter, Gap, Interval, Query, Question, Ranking, Record, Scope, TotalColumns, Window};
use tokio::runtime::Handle;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::body::Writer;
use crate::{Backend, Coverage, Event, Failure, Missed, Replay};

/// How long the few matches of a long search may wait for their chunk to fill.
const LINGER: Duration = Duration::from_millis(200);

/// Where [`newest`] looks.
const LAST_SPANS: [Duration; 2] = [Duration::from_mins(15), Duration::from_hours(4)];

/// Groups and sorted records are what takes memory.
const MAX_GATHERING: usize = 2;

/// What the queries of one server share.
pub(super) struct Capacity {
    /// All but one, and the spare one. A query gives its own up at each flush, so that a long one or a slow client holds up no other.
    cores: Semaphore,
    gathering: Semaphore,
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Whether queries leave a second core free, for the history to use for a large total.
pub fn has_a_spare_core() -> bool {
    cores() >= 4
}

impl Capacity {
    pub(super) fn of_this_machine() -> Self {
        let cores = cores() - 1 - usize::from(has_a_spare_core());
        Self { cores: Semaphore::new(cores.max(1)), gathering: Semaphore::new(MAX_GATHERING) }
    }
}

/// Runs a query to its end, or until its client leaves. Blocks.
pub(super) fn run(
    capacity: &Capacity,
    writer: Writer,
    runtime: &Handle,
    query: impl FnOnce(&mut Blocking) -> Result<(), Failure>,
) {
    let (flushed, state) = (Instant::now(), ControlFlow::Continue(()));
    let mut output = Blocking { writer, runtime, capacity, core: None, flushed, state };
    let last = match query(&mut output) {
        Ok(()) => Event::End {},
        Err(failure) => Event::Error(failure.to_string()),
    };
    // After a chunk was given up, an `end` would pass a short list off as a whole one.
    if output.state.is_continue() {
        output.writer.push(&last);
        output.flush();
    }
}

pub(super) fn whois_many(
    backend: &impl Backend,
    questions: &[Question],
    scope: &Scope,
    output: &mut Blocking,
) -> Result<(), Failure> {
    backend.whois_many(questions, scope, &mut |answered| {
        answered.iter().for_each(|(place, answer)| output.writer.push_answer(*place, answer));
        output.keep_up()
    })
}

pub(super) fn flows(backend: &impl Backend, query: Query, output: &mut Blocking) -> Result<(), Failure> {
    let began = SystemTime::now().into();
    let (window, gaps) = coverage(backend, query.window, &query.scope)?;
    output.writer.push(&Event::Coverage(Coverage::new(window, gaps.clone())));
    output.flush();
    let query = Query { window, ..query };
    let gathers = query.group_by.is_some() || query.order.is_some();
    // It is given up before the rows are sent, so that a pager holds up no other query.
    let room =
        gathers.then(|| output.wait_for(&output.capacity.gathering).ok_or(Failure::Busy)).transpose()?;
    if query.group_by.is_some() {
        let mut totals = backend.totals(&query, &mut || output.keep_up())?;
        let unplaced = Some(totals.take_unplaced()).filter(|it| !it.is_empty());
        totals.check()?;
        let (mut totals, columns) = (totals.finish(), TotalColumns::of(&query));
        drop(room);
        output.push_all(unplaced.map(Event::Unplaced).into_iter());
        let _ = totals.try_for_each(|total| {
            output.writer.push_total(total, &columns);
            output.keep_up()
        });
    } else if let Some(newest) = newest(backend, &query, output)? {
        drop(room);
        output.push_all(newest.into_iter().map(Event::Record));
    } else {
        let mut ranking = Ranking::new(&query);
        backend.flows(&query, &mut |record| {
            if let Some(record) = record.filter(|record| ranking.offer(record)) {
                output.writer.push_record(record);
            }
            if ranking.is_done() { ControlFlow::Break(()) } else { output.keep_up() }
        })?;
        drop(room);
        output.push_all(ranking.finish()?.map(Event::Record));
    }
    // The search itself may have come upon damage.
    let told: HashSet<_> = gaps.iter().map(|gap| gap.key(began)).collect();
    let is_new = |gap: &Gap| !told.contains(&gap.key(began));
    for gap in coverage(backend, window, &query.scope)?.1.into_iter().filter(is_new) {
        output.writer.push(&Event::Gap(gap));
    }
    Ok(())
}

/// The answer to a query for the connections that began last, if the end of its window has enough of them.
fn newest(
    backend: &impl Backend,
    query: &Query,
    output: &mut Blocking,
) -> Result<Option<Vec<Record>>, Failure> {
    let is_newest_first =
        query.order.as_ref().is_some_and(|order| order.key() == "start" && order.is_descending);
    let Some(limit) = query.limit.filter(|_| is_newest_first) else { return Ok(None) };
    let Window { since, until } = query.window;
    for span in LAST_SPANS.into_iter().filter(|span| *span * 4 <= until.since(since)) {
        let (window, _) = backend.coverage(Window { since: until - span, until })?;
        let mut ranking = Ranking::new(query);
        backend.flows(&Query { window, ..query.clone() }, &mut |record| {
            // One that began sooner has counts from before this span.
            if let Some(record) = record.filter(|record| record.start >= window.since) {
                ranking.offer(record);
            }
            output.keep_up()
        })?;
        let records = Vec::from_iter(ranking.finish()?);
        if records.len() == limit {
            return Ok(Some(records));
        }
    }
    Ok(None)
}

/// Blocks.
pub(super) fn coverage(
    backend: &impl Backend,
    window: Window,
    scope: &Scope,
) -> Result<(Window, Vec<Gap>), Failure> {
    let (window, mut gaps) = backend.coverage(window)?;
    gaps.retain(|gap| scope.minds(gap));
    Ok((window, gaps))
}

/// A writer for a blocking thread. Once broken, it stays broken.
pub(super) struct Blocking<'a> {
    writer: Writer,
    runtime: &'a Handle,
    capacity: &'a Capacity,
    core: Option<SemaphorePermit<'a>>,
    flushed: Instant,
    state: ControlFlow<()>,
}

impl<'a> Blocking<'a> {
    fn push_all(&mut self, mut events: impl Iterator<Item = Event>) {
        let _ = events.try_for_each(|event| {
            self.writer.push(&event);
            self.keep_up()
        });
    }

    fn keep_up(&mut self) -> ControlFlow<()> {
        if self.writer.is_abandoned() || self.writer.is_full() || self.flushed.elapsed() >= LINGER {
            self.flush();
        }
        if self.core.is_none() && self.state.is_continue() {
            self.core = self.wait_for(&self.capacity.cores);
            self.flushed = Instant::now();
        }
        self.state
    }

    /// `None` if the client has left meanwhile. It gets heartbeats.
    fn wait_for(&self, room: &'a Semaphore) -> Option<SemaphorePermit<'a>> {
        self.runtime.block_on(async {
            tokio::select! {
                permit = room.acquire() => permit.ok(),
                () = self.writer.abandonment() => None,
            }
        })
    }

    fn flush(&mut self) {
        self.core = None;
        if self.writer.is_abandoned() {
            self.state = ControlFlow::Break(());
        } else if self.state.is_continue() {
            self.state = self.runtime.block_on(self.writer.flush());
            self.flushed = Instant::now();
        }
    }
}

/// Passes batches on until their channel closes, or the client leaves.
pub(super) async fn follow(
    Replay { missed, next: mut batches }: Replay,
    filter: Filter,
    scope: Scope,
    mut writer: Writer,
) -> ControlFlow<()> {
    let query = Query { filter, scope, ..Query::default() };
    let (mut last_seq, mut lagged, mut missed) = (None::<u64>, 0, missed.into_iter());
    loop {
        let next = async {
            match missed.next() {
                Some(batch) => Ok(batch),
                None => batches.recv().await,
            }
        };
        let received = tokio::select! { received = next => received,
            () = writer.abandonment() => return ControlFlow::Break(()),
        };
        let batch = match received {
            Ok(batch) => Some(batch),
            Err(RecvError::Closed) => None,
            Err(RecvError::Lagged(more)) => {
                lagged += more;
                continue;
            }
        };
        if lagged > 0 {
            let next = batch.as_ref().and_then(|batch| batch.intervals.first());
            let intervals = next.zip(last_seq).and_then(|(next, last)| next.seq.checked_sub(last + 1));
            writer.push(&Event::Missed(Missed { batches: lagged, intervals }));
            (last_seq, lagged) = (None, 0);
        }
        let Some(batch) = batch else {
            writer.push(&Event::End {});
            return writer.flush().await;
        };
        last_seq = batch.intervals.last().map(|interval| interval.seq).or(last_seq);
        let losses = batch.gaps.iter().filter(|gap| !gap.is_passing_unseen() && query.scope.minds(gap));
        losses.for_each(|gap| writer.push(&Event::Gap(gap.clone())));
        let shown = |interval: &Interval| {
            Some(Interval { record: query.select(&interval.record)?.into_owned(), ..*interval })
        };
        for interval in batch.intervals.iter().filter_map(shown) {
            writer.push(&Event::Interval(interval));
            if writer.is_full() {
                writer.flush().await?;
            }
        }
        writer.flush().await?;
    }
}
