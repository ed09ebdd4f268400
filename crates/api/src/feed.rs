//! What an agent emits, for its followers. The latest is kept for those whose hub has gone.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use podwire_model::{Gap, Interval, Timestamp};
use tokio::sync::broadcast;

use crate::Batch;

/// Batches that a follower may fall behind by. With the next, it bounds what a stalled one holds.
const BACKLOG: usize = 32;
const INTERVALS_IN_A_BATCH: usize = 2048;
const KEPT_TIME: Duration = Duration::from_secs(60);
const KEPT_INTERVALS: usize = 16_384;

/// Dropping it closes its followers' channels.
#[derive(Debug)]
pub struct Feed {
    followers: broadcast::Sender<Arc<Batch>>,
    recent: Mutex<Recent>,
}

#[derive(Debug)]
struct Recent {
    batches: VecDeque<(Instant, Arc<Batch>)>,
    intervals: usize,
    /// All that was emitted after this is here.
    whole_since: Instant,
}

/// What a follower has missed, and what comes next.
#[derive(Debug)]
pub struct Replay {
    pub missed: Vec<Arc<Batch>>,
    pub next: broadcast::Receiver<Arc<Batch>>,
}

impl Default for Feed {
    fn default() -> Self {
        let recent = Recent { batches: VecDeque::new(), intervals: 0, whole_since: Instant::now() };
        Self { followers: broadcast::Sender::new(BACKLOG), recent: recent.into() }
    }
}

impl Feed {
    /// The reason of the gap for what is no longer kept.
    pub const NOT_FOLLOWED: &str = "it was not followed until now";

    pub fn emit(&self, intervals: Vec<Interval>, mut gaps: Vec<Gap>) {
        let (mut intervals, mut recent) = (intervals.into_iter(), self.recent.lock());
        while intervals.len() + gaps.len() > 0 {
            let batch = Arc::new(Batch {
                intervals: intervals.by_ref().take(INTERVALS_IN_A_BATCH).collect(),
                gaps: std::mem::take(&mut gaps),
            });
            recent.keep(batch.clone());
            // It fails only when nobody follows.
            let _ = self.followers.send(batch);
        }
    }

    pub fn followers(&self) -> usize {
        self.followers.receiver_count()
    }

    /// From `ago` on.
    pub fn follow(&self, ago: Duration) -> Replay {
        let recent = self.recent.lock();
        let (now, kept) = (Timestamp::from(SystemTime::now()), recent.whole_since.elapsed());
        let lost = (ago > kept).then(|| Gap {
            from: now - ago,
            to: now - kept,
            reason: Self::NOT_FOLLOWED.to_owned(),
        });
        let lost = lost.map(|gap| Arc::new(Batch { intervals: Vec::new(), gaps: vec![gap] }));
        let missed =
            recent.batches.iter().filter(|(at, _)| at.elapsed() < ago).map(|(_, batch)| batch.clone());
        Replay { missed: lost.into_iter().chain(missed).collect(), next: self.followers.subscribe() }
    }
}

impl Recent {
    fn keep(&mut self, batch: Arc<Batch>) {
        self.intervals += batch.intervals.len();
        self.batches.push_back((Instant::now(), batch));
        while let Some((at, oldest)) =
            self.batches.pop_front_if(|(at, _)| self.intervals > KEPT_INTERVALS || at.elapsed() > KEPT_TIME)
        {
            (self.intervals, self.whole_since) = (self.intervals - oldest.intervals.len(), at);
        }
    }
}
