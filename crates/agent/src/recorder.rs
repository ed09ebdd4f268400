//! The thread that writes the history. A slow or full disk delays nothing else; what cannot be kept
//! until it recovers becomes a gap.

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use podwire_kernel::read_clock;
use podwire_model::{Change, Clock, FlowId, Gap, SourceStatus, Timestamp};
use podwire_store::Writer;
use tokio::sync::watch;

use crate::Error;
use crate::cluster::PublicAddresses;

const SOURCE: &str = "store";

/// How far behind the history can be while all is well.
pub(crate) const UNWRITTEN: Duration = Duration::from_secs(3);
pub(crate) const TOO_SLOW: &str = "not written to disk yet";
/// A round may keep what it saw for one of the next few.
const HELD_BACK: Duration = Duration::from_secs(2);

/// Rounds that may wait for the disk: two minutes' worth, unless questions hasten them.
const MAX_QUEUED_ROUNDS: usize = 256;
/// About 25 MB. An empty queue takes a round of any size.
const MAX_QUEUED_CHANGES: usize = 80_000;
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// Kubernetes and systemd kill after 30 s or more.
const FINISH_TIMEOUT: Duration = Duration::from_secs(20);

/// What one round of the engine has for the history.
pub(crate) struct Round {
    pub changes: Vec<Change>,
    pub gaps: Vec<Gap>,
    /// After a loss: the flows that are really open. The ends of others were among what was lost.
    pub still_open: Option<HashSet<FlowId>>,
    /// The node's addresses, if they have changed.
    pub addresses: Option<HashSet<IpAddr>>,
    pub at: Clock,
    /// A question waits for it to be on disk.
    pub is_awaited: bool,
    /// It leaves out the tenants that have many connections, for a later one.
    pub holds_back: bool,
}

/// How the recording is going.
#[derive(Default)]
pub(crate) struct RecorderState {
    folder: PathBuf,
    failure: Mutex<Option<String>>,
    /// When the latest round that is on disk read the probe, on the monotonic clock.
    written_until: Mutex<Duration>,
    queued_changes: AtomicUsize,
    changes_not_stored: AtomicU64,
    is_finishing: AtomicBool,
}

pub(crate) struct Recorder {
    queue: SyncSender<Round>,
    state: Arc<RecorderState>,
    done: Receiver<Result<(), podwire_store::Error>>,
    stored: watch::Receiver<Duration>,
    previous_round: Option<Timestamp>,
    /// Those of a round that was dropped.
    unsent_addresses: Option<HashSet<IpAddr>>,
    /// When the first round began that has been dropped since the queue last took one.
    dropping_since: Option<Timestamp>,
    /// When the first of the latest rounds began that all held some back.
    holding_since: Option<Timestamp>,
}

impl Recorder {
    pub(crate) fn spawn(writer: Writer, folder: PathBuf, public: PublicAddresses) -> std::io::Result<Self> {
        let state = Arc::new(RecorderState {
            folder,
            written_until: read_clock().monotonic.into(),
            ..RecorderState::default()
        });
        let (queue, rounds) = mpsc::sync_channel(MAX_QUEUED_ROUNDS);
        let (result, done) = mpsc::sync_channel(1);
        let (progress, stored) = watch::channel(Duration::ZERO);
        thread::Builder::new().name("podwire-store".into()).spawn({
            let state = state.clone();
            move || result.send(write_all(writer, &rounds, &public, &state, &progress))
        })?;
        Ok(Self {
            queue,
            state,
            done,
            stored,
            previous_round: None,
            unsent_addresses: None,
            dropping_since: None,
            holding_since: None,
        })
    }

    pub(crate) fn state(&self) -> Arc<RecorderState> {
        self.state.clone()
    }

    /// Whether the disk is behind, and rounds are not dropped yet.
    pub(crate) fn is_crowded(&self) -> bool {
        self.dropping_since.is_none()
            && self.state.queued_changes.load(Ordering::Acquire) > MAX_QUEUED_CHANGES / 4
    }

    /// Whether rounds were dropped, and the queue has since emptied.
    pub(crate) fn has_room_again(&self) -> bool {
        self.dropping_since.is_some()
            && self.state.queued_changes.load(Ordering::Acquire) == 0
            && self.state.is_recording()
    }

    /// When the latest round that was awaited, and is on disk, read the probe.
    pub(crate) fn stored(&self) -> watch::Receiver<Duration> {
        self.stored.clone()
    }

    /// Never waits. Once a round has been dropped, all are until one comes with `still_open`.
    pub(crate) fn record(&mut self, mut round: Round) {
        let (count, queued, at) =
            (round.changes.len(), self.state.queued_changes.load(Ordering::Acquire), round.at.timestamp());
        let began = self.previous_round.replace(at).unwrap_or(at);
        let (began, holds_back) = (self.holding_since.unwrap_or(began), round.holds_back);
        let fits = (queued == 0 || queued + count <= MAX_QUEUED_CHANGES)
            && self.dropping_since.is_some() == round.still_open.is_some();
        round.gaps.extend(self.dropping_since.map(|from| Gap {
            from,
            to: at,
            reason: "the history could not be written".into(),
        }));
        self.unsent_addresses = round.addresses.take().or(self.unsent_addresses.take());
        round.addresses.clone_from(&self.unsent_addresses);

        self.state.queued_changes.fetch_add(count, Ordering::AcqRel);
        if fits && self.queue.try_send(round).is_ok() {
            (self.dropping_since, self.unsent_addresses) = (None, None);
            self.holding_since = holds_back.then_some(began);
            return;
        }
        self.state.queued_changes.fetch_sub(count, Ordering::AcqRel);
        self.state.changes_not_stored.fetch_add(count as u64, Ordering::Relaxed);
        if self.dropping_since.is_none() {
            tracing::warn!("the disk has fallen too far behind; the history will have a gap");
            self.dropping_since = Some(began);
        }
    }

    /// Waits until all that was queued is on disk. The history ends with the last round that it took.
    pub(crate) fn finish(self) -> Result<(), Error> {
        self.state.is_finishing.store(true, Ordering::Release);
        drop(self.queue);
        match self.done.recv_timeout(FINISH_TIMEOUT) {
            Ok(result) => Ok(result?),
            Err(mpsc::RecvTimeoutError::Timeout) => Err(Error::DiskStalled(self.state.folder.clone())),
            Err(mpsc::RecvTimeoutError::Disconnected) => Err(Error::Crashed("recorder")),
        }
    }
}

impl RecorderState {
    pub(crate) fn is_recording(&self) -> bool {
        self.failure.lock().is_none()
    }

    pub(crate) fn changes_not_stored(&self) -> u64 {
        self.changes_not_stored.load(Ordering::Relaxed)
    }

    /// What is still waiting for a disk that is slow or hangs. The history itself cannot know of that.
    pub(crate) fn backlog(&self) -> Option<Gap> {
        let (now, written_until) = (read_clock(), *self.written_until.lock());
        (now.monotonic > written_until + UNWRITTEN && self.is_recording()).then(|| Gap {
            from: now.timestamp_of(written_until.saturating_sub(HELD_BACK)),
            to: now.timestamp(),
            reason: TOO_SLOW.to_owned(),
        })
    }

    pub(crate) fn status(&self) -> SourceStatus {
        if let Some(backlog) = self.backlog() {
            let detail = format!("nothing since {} is in {} yet", backlog.from, self.folder.display());
            return SourceStatus::degraded(SOURCE, detail, "check its disk, or choose a faster --data-dir");
        }
        match self.failure.lock().as_deref() {
            None => SourceStatus::ok(SOURCE, format!("writing to {}", self.folder.display())),
            // The store's errors end in their cure.
            Some(failure) => {
                let (problem, fix) = failure.rsplit_once("; ").unwrap_or((failure, "restart the agent"));
                SourceStatus::unavailable(SOURCE, problem, fix)
            }
        }
    }

    fn set_failure(&self, failure: Option<String>) {
        let before = std::mem::replace(&mut *self.failure.lock(), failure.clone());
        match (before, failure) {
            (None, Some(failure)) => tracing::error!("{failure}"),
            (Some(_), None) => tracing::info!("the history is being written again"),
            _ => {}
        }
    }
}

/// Shows in the status if the thread ends by a panic.
struct PanicGuard<'a>(&'a RecorderState);

impl Drop for PanicGuard<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.set_failure(Some(Error::Crashed("recorder").to_string()));
        }
    }
}

fn write_all(
    mut writer: Writer,
    rounds: &Receiver<Round>,
    public: &PublicAddresses,
    state: &RecorderState,
    progress: &watch::Sender<Duration>,
) -> Result<(), podwire_store::Error> {
    let _guard = PanicGuard(state);
    let (mut latest, mut addresses) = (None, (Vec::new(), Vec::new()));
    for round in rounds {
        let at = round.at.timestamp();
        if round.addresses.is_some() || public.get() != addresses.1 {
            addresses = (round.addresses.map_or(addresses.0, Vec::from_iter), public.get());
            writer.set_addresses(&addresses.0, &addresses.1);
        }
        persist(state, || writer.write(&round.changes, &round.gaps, at))?;
        if let Some(still_open) = &round.still_open {
            persist(state, || {
                let over =
                    writer.unfinished()?.into_iter().filter(|stored| !still_open.contains(&stored.record.id));
                writer.write(&over.map(Change::into_ended).collect::<Vec<_>>(), &[], at)
            })?;
        }
        state.queued_changes.fetch_sub(round.changes.len(), Ordering::AcqRel);
        progress
            .send_if_modified(|read_at| round.is_awaited.then(|| *read_at = round.at.monotonic).is_some());
        *state.written_until.lock() = round.at.monotonic;
        latest = Some(at);
    }
    latest.map_or(Ok(()), |at| writer.close(at))
}

/// Tries until the write succeeds or the agent stops. The queue's bound limits what waits behind it.
fn persist(
    state: &RecorderState,
    mut write: impl FnMut() -> Result<(), podwire_store::Error>,
) -> Result<(), podwire_store::Error> {
    loop {
        let result = write();
        state.set_failure(result.as_ref().err().map(ToString::to_string));
        if result.is_ok() || state.is_finishing.load(Ordering::Acquire) {
            return result;
        }
        thread::sleep(RETRY_INTERVAL);
    }
}

#[cfg(test)]
mod tests {
    use podwire_model::Record;

    use super::*;

    fn round(changes: usize) -> Round {
        let at = read_clock();
        let record = Record { start: at.timestamp(), ..Record::blank() };
        let changes = vec![Change { record, last_seen: at.timestamp(), anchor: None }; changes];
        Round {
            changes,
            gaps: Vec::new(),
            still_open: None,
            addresses: None,
            at,
            is_awaited: false,
            holds_back: false,
        }
    }

    #[test]
    fn a_change_or_a_round_too_many_for_a_stalled_disk_is_counted_under_a_gap() {
        for (rounds, changes) in [(2, 40_000), (256, 1)] {
            let (queue, queued) = mpsc::sync_channel(MAX_QUEUED_ROUNDS);
            let mut recorder = Recorder {
                queue,
                state: Arc::default(),
                done: mpsc::sync_channel(1).1,
                stored: watch::channel(Duration::ZERO).1,
                previous_round: None,
                unsent_addresses: None,
                dropping_since: None,
                holding_since: None,
            };
            recorder.previous_round = Some(Timestamp::from_millis(1));
            for _ in 0..rounds {
                recorder.record(Round { holds_back: true, ..round(changes) });
            }
            assert_eq!(recorder.state.changes_not_stored(), 0);
            recorder.record(round(1));
            assert_eq!(recorder.state.changes_not_stored(), 1);

            for written in queued.try_iter() {
                recorder.state.queued_changes.fetch_sub(written.changes.len(), Ordering::AcqRel);
            }
            assert!(recorder.has_room_again());
            recorder.record(Round { still_open: Some(HashSet::new()), ..round(1) });
            // What the rounds before the drop held back is lost with it.
            let gap = queued.try_recv().unwrap().gaps.remove(0);
            assert_eq!((gap.from.millis(), gap.reason.as_str()), (1, "the history could not be written"));
        }
    }
}
