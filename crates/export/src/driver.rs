//! One step of an exporter of rows: read, send, and only then move the cursor.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use podwire_model::{ExportStatus, Health, Timestamp};
use podwire_store::Tail;

use crate::cursor::{Cursor, Place};
use crate::pace::{Exporter, FIRST_BACKOFF, Step};
use crate::{Delivery, Failure, Refusal, Sink, now};

/// A receiver that fails more often in a row is taken to be down.
const PASSING_FAILURES: u32 = 3;
/// A stopping agent does not wait out a longer `Retry-After`.
const LONGEST_LAST_PAUSE: Duration = Duration::from_secs(5);
/// A loss stays in the health for this long, and is logged no more often.
const LOSS_MEMORY: Duration = Duration::from_secs(300);

/// What the loop shares with `status`.
#[derive(Default)]
pub(crate) struct Progress {
    pub(crate) name: String,
    pub(crate) current_at: Timestamp,
    records: u64,
    refused: u64,
    overruns: u64,
    failures: u64,
    failures_in_a_row: u32,
    pub(crate) failure: Option<Failure>,
    loss: Option<(Instant, Failure)>,
    warning: Option<Failure>,
}

pub(crate) struct Driver<S> {
    pub(crate) sink: S,
    pub(crate) tail: Tail,
    pub(crate) cursor: Option<Cursor>,
    pub(crate) place: Place,
    pub(crate) progress: Arc<Mutex<Progress>>,
    /// What the receiver has yet to take.
    pub(crate) in_hand: Option<Delivery>,
}

impl<S: Sink> Exporter for Driver<S> {
    async fn step(&mut self, is_last: bool) -> Result<Step, Failure> {
        let mut in_hand = self.in_hand.take();
        let step = self.deliver(&mut in_hand, is_last).await;
        self.in_hand = in_hand;
        step
    }
}

impl<S: Sink> Driver<S> {
    /// Delivers what is `in_hand`, or else the next portion.
    async fn deliver(&mut self, in_hand: &mut Option<Delivery>, is_last: bool) -> Result<Step, Failure> {
        let was_in_hand = in_hand.is_some();
        let delivery = match in_hand {
            Some(waiting) => waiting,
            None => in_hand.insert(self.read()?),
        };
        let (read_at, Delivery { portion, idle, .. }) = (delivery.read_at, &mut *delivery);
        if let (Some(silence), None, Some(_)) = (self.sink.wants_idle(), &idle, portion.complete_until) {
            *idle = Some(self.tail.idle(read_at - silence, read_at)?);
        }
        if let Some(cursor) = self.cursor.as_mut().filter(|_| !portion.rows.is_empty()) {
            self.tail.sync(portion)?;
            cursor.save(Place { attempted: portion.through, ..self.place })?;
            cursor.sync()?;
        }
        delivery.is_last = is_last;
        let sent = self.sink.send(delivery).await;
        delivery.is_repeat = true;
        let refusal = sent?;
        self.progress.lock().warn(self.sink.warning());
        if let Some((seq, time)) = self.sink.take_rewind() {
            *in_hand = None;
            return self.rewind(seq, time).map(|()| Step::Rewound);
        }

        let (portion, before) = (&delivery.portion, self.place);
        let latest = portion.rows.iter().map(|row| row.last_seen.min(read_at)).max();
        let current_at =
            portion.complete_until.map_or(before.current_at.max(latest.unwrap_or_default()), |_| read_at);
        self.place = Place { delivered: portion.through, attempted: portion.through, current_at };
        self.progress.lock().delivered(delivery, refusal, current_at);
        let has_moved = (before.delivered, before.attempted) != (portion.through, portion.through);
        let has_more = was_in_hand || (portion.complete_until.is_none() && has_moved);
        *in_hand = None;
        self.cursor.iter_mut().try_for_each(|cursor| cursor.save(self.place))?;
        Ok(if has_more { Step::HasMore } else { Step::CaughtUp })
    }

    fn rewind(&mut self, seq: u64, current_at: Timestamp) -> Result<(), Failure> {
        self.tail.rewind(seq, current_at);
        self.place = Place { delivered: self.tail.place(), attempted: self.tail.place(), current_at };
        self.cursor.iter_mut().try_for_each(|cursor| cursor.save(self.place).and_then(|()| cursor.sync()))
    }

    fn read(&mut self) -> Result<Delivery, Failure> {
        // A receiver knows a repeat by its bounds, so it must have the same ones.
        let unsure = Some(self.place.attempted).filter(|attempted| *attempted > self.place.delivered);
        let (read_at, portion) = (now(), self.tail.read(S::MAX_ROWS, unsure)?);
        let (after, is_repeat) = (self.place.delivered, unsure.is_some());
        Ok(Delivery { portion, read_at, after, is_repeat, ..Delivery::default() })
    }
}

impl Progress {
    pub(crate) fn new(name: &str, current_at: Timestamp) -> Self {
        Self { name: name.to_owned(), current_at, ..Self::default() }
    }

    pub(crate) fn status(&self) -> ExportStatus {
        let (health, trouble) = match (&self.failure, self.recent_loss().or(self.warning.as_ref())) {
            (Some(failure), _) => (Health::Unavailable, Some(failure)),
            (None, Some(loss)) => (Health::Degraded, Some(loss)),
            (None, None) => (Health::Ok, None),
        };
        ExportStatus {
            name: self.name.clone(),
            health,
            lag_seconds: now().since(self.current_at).as_secs(),
            records: self.records,
            refused: self.refused,
            overruns: self.overruns,
            failures: self.failures,
            problem: trouble.map(|failure| failure.problem.clone()),
            fix: trouble.map(|failure| failure.fix.clone()),
        }
    }

    pub(crate) fn is_down(&self) -> bool {
        self.failure.as_ref().is_some_and(|it| it.is_unanswered || self.failures_in_a_row > PASSING_FAILURES)
    }

    /// Before a stopping agent's next attempt. `None` if that would only hold up the next run.
    pub(crate) fn last_pause(&self) -> Option<Duration> {
        let asked = self.failure.as_ref().filter(|_| !self.is_down())?.retry_after.unwrap_or_default();
        Some(asked.max(FIRST_BACKOFF * self.failures_in_a_row)).filter(|pause| *pause <= LONGEST_LAST_PAUSE)
    }

    fn recent_loss(&self) -> Option<&Failure> {
        self.loss.as_ref().filter(|(at, _)| at.elapsed() < LOSS_MEMORY).map(|(_, loss)| loss)
    }

    fn warn(&mut self, warning: Option<Failure>) {
        if let Some(new) = warning.as_ref().filter(|_| warning != self.warning) {
            tracing::warn!("{}: {new}", self.name);
        }
        self.warning = warning;
    }

    pub(crate) fn failed(&mut self, failure: Failure) {
        if self.failure.as_ref().is_none_or(|known| known.fix != failure.fix) {
            tracing::warn!("{}: {failure}", self.name);
        }
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        (self.failures, self.failure) = (self.failures + 1, Some(failure));
    }

    pub(crate) fn succeeded(&mut self, records: u64, current_at: Timestamp) {
        (self.records, self.current_at) = (self.records + records, current_at);
        self.failures_in_a_row = 0;
        if self.failure.take().is_some() {
            tracing::info!("{}: delivering again", self.name);
        }
    }

    fn delivered(&mut self, delivery: &Delivery, refusal: Option<Refusal>, current_at: Timestamp) {
        let refused = refusal.as_ref().map_or(0, |refusal| refusal.records);
        self.succeeded((delivery.portion.rows.len() as u64).saturating_sub(refused), current_at);
        self.refused += refused;
        if let Some(Refusal { records, reason }) = refusal {
            let problem = format!("the receiver refused {records} records: {reason}");
            self.lost(Failure::new(problem, "see its log; `podwire flows` still has them"));
        }
        for gap in &delivery.portion.lost {
            self.overruns += 1;
            let problem = format!("from {} to {}, {}", gap.from, gap.to, gap.reason);
            self.lost(Failure::new(problem, "raise --retention or --max-disk"));
        }
    }

    fn lost(&mut self, loss: Failure) {
        if self.recent_loss().is_none_or(|known| known.fix != loss.fix) {
            tracing::warn!("{}: {loss}", self.name);
            self.loss = Some((Instant::now(), loss));
        }
    }
}

#[cfg(test)]
mod tests {
    use podwire_store::{Limits, Start, Writer};
    use tokio::time::Instant;

    use tokio::sync::watch;
    use tokio::time::timeout;

    use super::*;
    use crate::pace::Pace;

    const DAY: Duration = Duration::from_secs(86_400);

    /// Notes when it is tried. It fails if it has a failure.
    struct Watched(Arc<Mutex<Vec<Instant>>>, Option<Failure>);

    impl Sink for Watched {
        const MAX_ROWS: usize = 1;

        async fn send(&mut self, _: &Delivery) -> Result<Option<Refusal>, Failure> {
            self.0.lock().push(Instant::now());
            self.1.clone().map_or(Ok(None), Err)
        }
    }

    fn history(folder: &tempfile::TempDir) -> Writer {
        Writer::open(folder.path(), Limits { retention: DAY, max_disk: 1 << 30 }, now()).unwrap()
    }

    fn driver<S: Sink>(
        sink: S,
        writer: &Writer,
        batch_time: u64,
        stopping: watch::Receiver<()>,
    ) -> impl Future<Output = ()> + use<S> {
        let (tail, place, progress) = (writer.tail(Start::Now).unwrap(), Place::default(), Arc::default());
        let pace =
            Pace { batch_time: Duration::from_secs(batch_time), progress: Arc::clone(&progress), stopping };
        pace.run(Driver { sink, tail, cursor: None, place, progress, in_hand: None })
    }

    /// The seconds at which each of `nodes`, which start together, makes an attempt.
    async fn attempts(
        nodes: usize,
        batch_time: u64,
        failure: Option<Failure>,
        seconds: u64,
    ) -> Vec<Vec<u64>> {
        let folder = tempfile::tempdir().unwrap();
        let writer = history(&folder);
        let ((_running, stopping), mut all) = (watch::channel(()), Vec::new());
        for _ in 0..nodes {
            let (attempts, began) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
            let driver =
                driver(Watched(attempts.clone(), failure.clone()), &writer, batch_time, stopping.clone());
            timeout(Duration::from_secs(seconds), driver).await.unwrap_err();
            all.push(attempts.lock().iter().map(|at| at.duration_since(began).as_secs()).collect());
        }
        all
    }

    #[tokio::test(start_paused = true)]
    async fn a_stopping_agent_tries_again_unless_its_receiver_is_down() {
        let busy = Failure::new("it is busy", "wait");
        let weary = Failure { retry_after: Some(DAY), ..busy.clone() };
        for (failure, expected) in
            [(None, 1), (Some(busy.clone()), 4), (Some(busy.unanswered()), 1), (Some(weary), 1)]
        {
            let (folder, attempts) = (tempfile::tempdir().unwrap(), Arc::<Mutex<Vec<_>>>::default());
            let (_, stopped) = watch::channel(());
            driver(Watched(attempts.clone(), failure), &history(&folder), 30, stopped).await;
            assert_eq!(attempts.lock().len(), expected);
        }
    }

    /// Asks for a rewind after each failure.
    struct Forgetful(Watched);

    impl Sink for Forgetful {
        const MAX_ROWS: usize = 1;

        async fn send(&mut self, delivery: &Delivery) -> Result<Option<Refusal>, Failure> {
            if delivery.is_repeat { Ok(None) } else { self.0.send(delivery).await }
        }

        fn take_rewind(&mut self) -> Option<(u64, Timestamp)> {
            Some((0, now()))
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_rewind_does_not_shorten_the_pauses() {
        let (folder, attempts) = (tempfile::tempdir().unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let sink = Forgetful(Watched(attempts.clone(), Some(Failure::new("it is busy", "wait"))));
        let (writer, (_running, stopping)) = (history(&folder), watch::channel(()));
        timeout(Duration::from_secs(600), driver(sink, &writer, 30, stopping)).await.unwrap_err();
        assert!(attempts.lock().len() <= 23);
    }

    #[tokio::test(start_paused = true)]
    async fn a_receiver_that_asks_for_a_day_is_tried_again_after_ten_minutes() {
        let weary = Failure { retry_after: Some(DAY), ..Failure::new("it is busy", "wait") };
        assert_eq!(attempts(1, 1, Some(weary), 1000).await, [[0, 600]]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_fleet_spreads_over_the_batch_time_and_asks_no_more_of_a_receiver_that_fails() {
        fastrand::seed(1);
        let mut in_each_second = [0; 30];
        for node in attempts(150, 30, None, 61).await {
            assert_eq!(node[2] - node[1], 30);
            in_each_second[node[1] as usize % 30] += 1;
        }
        assert!(in_each_second.iter().all(|nodes| *nodes < 15), "{in_each_second:?}");
        let failing = attempts(1, 30, Some(Failure::new("it has too many parts", "wait")), 600).await;
        assert!((10..=20).contains(&failing[0].len()), "{failing:?}");
    }
}
