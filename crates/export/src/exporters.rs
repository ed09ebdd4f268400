//! The exporters of an agent, each on a thread of its own.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use podwire_model::ExportStatus;
use podwire_store::{Reader, Start, Writer};
use tokio::sync::watch;

use crate::cursor::{Cursor, Place};
use crate::driver::{Driver, Progress};
use crate::pace::{Exporter, Mirroring, Pace};
use crate::{Failure, Metrics, Mirror, Sink, now};

/// How long receivers get to take the last records. A node that is scaled away has no next run, and its pod has 30 s.
const FINISH_TIME: Duration = Duration::from_secs(20);
/// The same for one that is down. Nothing is recorded meanwhile.
const FINISH_TIME_IF_DOWN: Duration = Duration::from_secs(5);

pub struct Exporters {
    folder: PathBuf,
    batch_time: Option<Duration>,
    statuses: Statuses,
    stop: watch::Sender<()>,
    /// Each thread holds a sender, and sends nothing.
    running: Vec<(Receiver<Infallible>, Arc<Mutex<Progress>>)>,
}

/// How the exporters are doing.
#[derive(Clone, Default)]
pub struct Statuses(Vec<Arc<Mutex<Progress>>>);

impl Exporters {
    /// Cursors are kept in `folder`, the history's. An exporter that has caught up gathers records for `batch_time`,
    /// or else for its own [`Sink::BATCH_TIME`].
    pub fn new(folder: &Path, batch_time: Option<Duration>) -> Self {
        let (stop, running) = (watch::Sender::new(()), Vec::new());
        Self { folder: folder.to_owned(), batch_time, statuses: Statuses::default(), stop, running }
    }

    /// `name` finds its cursor again in the next run.
    pub fn spawn<S: Sink>(&mut self, name: &str, sink: S, writer: &Writer) -> Result<(), Failure> {
        let (mut cursor, saved) = Cursor::open(&self.folder, name)?;
        let tail = writer.tail(match saved {
            Some(place) => Start::After { seq: place.delivered, time: place.current_at },
            None if S::BACKFILLS => Start::Oldest,
            None => Start::Now,
        })?;
        let place = match saved {
            Some(place) => place,
            None => {
                let from =
                    if S::BACKFILLS { Reader::new(&self.folder).summary()?.history_from } else { now() };
                Place { delivered: tail.place(), attempted: tail.place(), current_at: from.min(now()) }
            }
        };
        // A history that was put back from a copy lacks rows that were delivered, and uses their numbers again.
        let place = if tail.place() < place.delivered {
            Place { delivered: tail.place(), attempted: tail.place(), ..place }
        } else {
            place
        };
        // A full disk must not keep the agent from starting. The first delivery reports it.
        let _ = cursor.save(place);
        let progress = Arc::new(Mutex::new(Progress::new(name, place.current_at)));
        self.statuses.0.push(progress.clone());
        let driver =
            Driver { sink, tail, cursor: Some(cursor), place, progress: progress.clone(), in_hand: None };
        self.run(driver, self.batch_time.unwrap_or(S::BATCH_TIME), progress)
    }

    pub fn spawn_mirror<M: Mirror>(&mut self, name: &str, mirror: M) -> Result<(), Failure> {
        let progress = Arc::new(Mutex::new(Progress::new(name, now())));
        self.statuses.0.push(progress.clone());
        self.run(Mirroring(mirror, progress.clone()), self.batch_time.unwrap_or(M::BATCH_TIME), progress)
    }

    /// The counters are saved together with their place, so this one needs no cursor.
    pub fn spawn_metrics(&mut self, mut sink: Metrics, writer: &Writer) -> Result<(), Failure> {
        let (tail, batch_time) = (writer.tail(sink.resume(&self.folder))?, sink.batch_time());
        let (place, progress) = (Place::default(), Arc::new(Mutex::new(Progress::new("metrics", now()))));
        self.run(
            Driver { sink, tail, cursor: None, place, progress: progress.clone(), in_hand: None },
            batch_time,
            progress,
        )
    }

    pub fn statuses(&self) -> Statuses {
        self.statuses.clone()
    }

    /// To be called once the writer is closed. Blocks.
    pub fn finish(self) {
        let began = Instant::now();
        drop(self.stop);
        for (thread, progress) in self.running {
            let outlasts = |time: Duration| {
                thread.recv_timeout(time.saturating_sub(began.elapsed())) == Err(RecvTimeoutError::Timeout)
            };
            let is_down = || progress.lock().is_down();
            if outlasts(FINISH_TIME_IF_DOWN) && (is_down() || outlasts(FINISH_TIME)) {
                tracing::warn!("{} has not caught up; the next run sends the rest", progress.lock().name);
            }
        }
    }

    fn run(
        &mut self,
        exporter: impl Exporter,
        batch_time: Duration,
        progress: Arc<Mutex<Progress>>,
    ) -> Result<(), Failure> {
        let (running, thread) = mpsc::sync_channel(0);
        self.running.push((thread, progress.clone()));
        let pace = Pace { batch_time, progress: progress.clone(), stopping: self.stop.subscribe() };
        let unstarted = |cause| {
            Failure::new(
                format!("cannot start an exporter: {cause}"),
                "raise the limits on processes and open files",
            )
        };
        let work = move || {
            let _guard = PanicGuard(progress.clone());
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime.block_on(pace.run(exporter)),
                Err(cause) => progress.lock().failure = Some(unstarted(cause)),
            }
            drop(running);
        };
        thread::Builder::new().name("podwire-export".into()).spawn(work).map(drop).map_err(unstarted)
    }
}

impl Statuses {
    pub fn get(&self) -> Vec<ExportStatus> {
        self.0.iter().map(|progress| progress.lock().status()).collect()
    }
}

/// Shows in the status if the thread ends by a panic.
struct PanicGuard(Arc<Mutex<Progress>>);

impl Drop for PanicGuard {
    fn drop(&mut self) {
        if thread::panicking() {
            let fix = "restart the agent, and please report this with its log";
            self.0.lock().failure = Some(Failure::new("its thread failed, which is a bug", fix));
        }
    }
}
