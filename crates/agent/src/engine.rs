//! The thread that reads the kernel in rounds, and hands on what the tracker makes of it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use podwire_api::Feed;
use podwire_directory::SharedDirectory;
use podwire_flows::{Flush, Tracker};
use podwire_kernel::{Addresses, limit_heap_slack, read_clock, trim_heap};
use podwire_model::{Gap, SourceStatus, Unfinished};
use tokio::sync::watch;

use crate::Error;
use crate::counter::Counter;
use crate::other_nat::OtherNat;
use crate::recorder::{Recorder, Round};
use crate::rounds::{Requests, RoundKind, Rounds, Running};
use crate::translator::Translator;

/// Traffic must be on disk within 3 s, and a forwarded connection takes up to four rounds.
const ROUND: Duration = Duration::from_millis(500);
/// Conntrack's events and DNS answers are fetched this often. It is also how well an event's time is known.
const EVENT_INTERVAL: Duration = Duration::from_millis(100);
/// Questions bring rounds forward, but no closer together than this.
const MIN_PAUSE: Duration = Duration::from_millis(20);
/// How long a gap bears on answers about live connections. By then conntrack has stood in.
const GAP_MEMORY: Duration = Duration::from_secs(3);
/// Trimming takes a millisecond or two, and the pages that are needed again must be faulted in.
const TRIM_INTERVAL: Duration = Duration::from_secs(10);

/// What the engine shares with those who answer questions.
pub(crate) struct Core {
    pub tracker: Tracker,
    pub translator: Translator,
    pub other_nat: OtherNat,
    pub counter_status: SourceStatus,
    pub recent_gaps: Vec<Gap>,
}

impl Core {
    pub(crate) fn new(tracker: Tracker, translator: Translator, counter_status: SourceStatus) -> Self {
        Self { tracker, translator, other_nat: OtherNat::default(), counter_status, recent_gaps: Vec::new() }
    }
}

pub(crate) struct Engine {
    core: Arc<Mutex<Core>>,
    counter: Counter,
    addresses: Addresses,
    directory: SharedDirectory,
    recorder: Recorder,
    followers: Arc<Feed>,
    /// When the latest round that was asked for read the probe.
    progress: watch::Sender<Duration>,
    /// Changes after each round that has questions for the cluster.
    questions: watch::Sender<()>,
}

impl Engine {
    pub(crate) fn new(
        core: Arc<Mutex<Core>>,
        counter: Counter,
        addresses: Addresses,
        directory: SharedDirectory,
        recorder: Recorder,
    ) -> Self {
        let (followers, progress) = (Arc::default(), watch::Sender::new(Duration::ZERO));
        Self {
            core,
            counter,
            addresses,
            directory,
            recorder,
            followers,
            progress,
            questions: watch::Sender::new(()),
        }
    }

    pub(crate) fn questions(&self) -> watch::Receiver<()> {
        self.questions.subscribe()
    }

    /// Takes on the connections that are already there, runs the first round, and goes on by itself.
    pub(crate) fn start(mut self, unfinished: Vec<Unfinished>) -> Result<Running, Error> {
        let survey = self.counter.first_survey();
        {
            let Core { tracker, translator, .. } = &mut *self.core.lock();
            translator.catch_up(tracker);
            translator.list(tracker);
            tracker.adopt(survey, unfinished, read_clock());
        }
        self.round(None, false);

        let requests = Arc::new(Requests::default());
        let (finished, stored, followers) =
            (self.progress.subscribe(), self.recorder.stored(), Arc::downgrade(&self.followers));
        let thread = thread::Builder::new().name("podwire-engine".into()).spawn({
            let requests = requests.clone();
            move || self.run(&requests)
        })?;
        Ok(Running {
            rounds: Rounds { requests, thread: thread.thread().clone(), finished, stored, followers },
            thread,
        })
    }

    fn run(mut self, requests: &Requests) -> Result<(), Error> {
        limit_heap_slack();
        let (mut took, mut trimmed) = (Duration::ZERO, Instant::now());
        while !requests.stop.load(Ordering::Acquire) {
            self.pause(requests, took);
            let (kind, began) = (requests.next.lock().take(), Instant::now());
            self.round(kind, false);
            if trimmed.elapsed() >= TRIM_INTERVAL {
                trim_heap();
                trimmed = Instant::now();
            }
            took = began.elapsed();
        }
        self.round(None, true);
        self.recorder.finish()
    }

    fn pause(&mut self, requests: &Requests, last_round_took: Duration) {
        let began = Instant::now();
        while !requests.stop.load(Ordering::Acquire) {
            let usual = ROUND.saturating_sub(last_round_took).max(MIN_PAUSE);
            let wanted =
                if requests.next.lock().is_some() { last_round_took.clamp(MIN_PAUSE, usual) } else { usual };
            let Some(left) = wanted.checked_sub(began.elapsed()) else { return };
            thread::park_timeout(left.min(EVENT_INTERVAL));
            let Core { tracker, translator, .. } = &mut *self.core.lock();
            translator.catch_up(tracker);
            self.counter.read_pieces(tracker);
        }
    }

    /// `podwire_flows` explains the order of the steps.
    fn round(&mut self, kind: Option<RoundKind>, is_last: bool) {
        let polled_at = read_clock();
        let keys = self.core.lock().tracker.due_for_polling(polled_at, is_last);
        // Questions get their turn between look-ups.
        let poll = |key| {
            let Core { tracker, translator, .. } = &mut *self.core.lock();
            Some((key, translator.get(tracker, &key)?))
        };
        let polled: Vec<_> = keys.into_iter().filter_map(poll).collect();

        let now = read_clock();
        let readout = self.counter.read(now);
        let survey = self.counter.later_survey(now);
        let addresses =
            self.addresses.changed().inspect_err(|error| tracing::debug!("{error}")).ok().flatten();

        let wanted = self.core.lock().tracker.wanted_residences().to_vec();
        let residences = self.counter.residences(&wanted);

        let mut core = self.core.lock();
        let Core { tracker, translator, other_nat, counter_status, recent_gaps } = &mut *core;
        (*counter_status, other_nat.wire_problem) = (self.counter.status(), self.counter.wire_problem());
        if let Some(addresses) = &addresses {
            tracker.set_addresses(addresses.clone());
        }
        let readout = readout.unwrap_or_else(|error| {
            tracing::error!("{error}");
            tracker.add_gap("the eBPF tables could not be read", now);
            Default::default()
        });
        translator.catch_up(tracker);
        self.counter.read_pieces(tracker);
        translator.resync_if_behind(tracker, now);
        let unmatched = tracker.unmatched(&readout);
        if !unmatched.is_empty() || kind.is_some() {
            translator.missed(tracker);
            translator.find(tracker, &unmatched);
        }
        let saw_every_packet = readout.saw_every_packet;
        tracker.on_readout(readout, &self.directory.read(), now);
        polled.into_iter().for_each(|(key, found)| tracker.on_polled(&key, found, polled_at));
        other_nat.consult(tracker, saw_every_packet, now);
        self.counter.poll_unhooked(tracker, now);
        if let Some(residences) = residences {
            tracker.on_residences(&residences, &self.directory.read(), now);
        }
        if let Some((survey, began)) = survey {
            tracker.reconcile(&survey, began);
        }

        self.counter.hasten_survey(tracker);

        let still_open = self.recorder.has_room_again().then(|| tracker.retell());
        let flush = match kind {
            _ if is_last => Flush::LastRound,
            Some(RoundKind::StoredRound) => Flush::Store,
            _ if self.recorder.is_crowded() => Flush::LightTenants,
            _ => Flush::None,
        };
        let report = tracker.report(&self.directory.read(), now, flush);
        recent_gaps.retain(|gap| {
            now.timestamp().since(gap.to) < GAP_MEMORY
                && report.gaps.iter().all(|new| new.reason != gap.reason)
        });
        recent_gaps.extend(report.gaps.iter().cloned());
        self.questions.send_if_modified(|()| tracker.has_lookups());
        drop(core);

        if report.wants_refresh {
            self.directory.request_refresh();
        }
        let (changes, gaps, is_awaited) = (report.changes, report.gaps.clone(), flush == Flush::Store);
        self.recorder.record(Round {
            changes,
            gaps,
            still_open,
            addresses,
            at: now,
            is_awaited,
            holds_back: flush == Flush::LightTenants,
        });
        self.followers.emit(report.intervals, report.gaps);
        // Only a round that was asked for has read a conntrack file anew.
        self.progress.send_if_modified(|read_at| kind.map(|_| *read_at = now.monotonic).is_some());
    }
}
