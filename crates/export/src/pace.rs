//! When an exporter takes its next step: at once, after its batch time, or after a back-off.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use podwire_http::Backoff;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::driver::Progress;
use crate::{Failure, Mirror, now};

pub(crate) const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(15);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(600);

pub(crate) trait Exporter: Send + 'static {
    async fn step(&mut self, is_last: bool) -> Result<Step, Failure>;
}

/// How a step that did not fail has ended.
#[derive(PartialEq, Eq)]
pub(crate) enum Step {
    HasMore,
    CaughtUp,
    /// Nothing was delivered.
    Rewound,
}

pub(crate) struct Pace {
    pub(crate) batch_time: Duration,
    pub(crate) progress: Arc<Mutex<Progress>>,
    /// Closes once the history has its last row.
    pub(crate) stopping: watch::Receiver<()>,
}

impl Pace {
    /// Once the agent stops, goes on until it has caught up or its receiver is down.
    pub(crate) async fn run(mut self, mut exporter: impl Exporter) {
        // A receiver that needs long batches must not get more requests for failing.
        let mut backoff =
            Backoff::new(FIRST_BACKOFF.max(self.batch_time / 2), LONGEST_BACKOFF.max(self.batch_time * 2));
        let mut has_its_turn = false;
        loop {
            let is_last = self.stopping.has_changed().is_err();
            let pause = match exporter.step(is_last).await {
                Ok(Step::Rewound) => continue,
                Ok(step) => {
                    backoff.reset();
                    if step == Step::HasMore {
                        continue;
                    }
                    // Nodes that started together, or were held up together, spread over the batch time.
                    let is_spread = std::mem::replace(&mut has_its_turn, true);
                    self.batch_time.mul_f64(if is_spread { 1.0 } else { fastrand::f64() })
                }
                Err(failure) if is_last => {
                    self.progress.lock().failed(failure);
                    let Some(pause) = self.progress.lock().last_pause() else { return };
                    sleep(pause).await;
                    continue;
                }
                Err(failure) => {
                    let pause = backoff.pause();
                    has_its_turn = false;
                    let pause = failure.retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER).max(pause);
                    self.progress.lock().failed(failure);
                    pause
                }
            };
            if is_last {
                return;
            }
            let _ = timeout(pause, self.stopping.changed()).await;
        }
    }
}

pub(crate) struct Mirroring<M>(pub(crate) M, pub(crate) Arc<Mutex<Progress>>);

impl<M: Mirror> Exporter for Mirroring<M> {
    async fn step(&mut self, is_last: bool) -> Result<Step, Failure> {
        let mirrored = self.0.update(now(), is_last).await?;
        self.1.lock().succeeded(mirrored.records, mirrored.current_at);
        Ok(if mirrored.has_more { Step::HasMore } else { Step::CaughtUp })
    }
}
