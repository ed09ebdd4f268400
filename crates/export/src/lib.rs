//! The exporters: one module for each outside format, and the loop that feeds each from the history.
//! `docs/exports.md` has the reference.
//!
//! Internal to podwire: its items may change in any release.

#![forbid(unsafe_code)]

mod cursor;
mod driver;
mod exporters;
mod file;
pub mod http;
mod ipfix;
mod metrics;
mod otlp;
mod pace;
mod pairs;
mod secret;
mod target;

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use podwire_model::Timestamp;
use podwire_store::{Portion, Sealed};

pub use crate::exporters::{Exporters, Statuses};
pub use crate::file::{JsonLines, Rotation};
pub use crate::ipfix::Ipfix;
pub use crate::metrics::{Metrics, MetricsServer, NamedFilter, SeriesLimits};
pub use crate::otlp::Otlp;
pub use crate::pairs::{Charge, Pair, Traffic, Workload, charged_traffic};
pub use crate::secret::Secret;
pub use crate::target::{BucketUrl, HttpUrl, Target};
pub use podwire_http::Host;

/// A receiver of records. It has a thread to itself, so it may block.
pub trait Sink: Send + 'static {
    /// The most rows in one delivery.
    const MAX_ROWS: usize;
    /// Whether it gets the history that was there before it was first set up.
    const BACKFILLS: bool = false;
    /// How long records are gathered for it, unless the user says otherwise.
    const BATCH_TIME: Duration = Duration::from_secs(1);

    /// Is called once in each batch time even with no rows. After a failure it gets the same rows again.
    fn send(&mut self, delivery: &Delivery) -> impl Future<Output = Result<Option<Refusal>, Failure>>;

    /// How long an open connection may be silent before the next delivery lists it as idle.
    fn wants_idle(&self) -> Option<Duration> {
        None
    }

    /// Is asked after each success. With a place and its time, the sink has taken nothing of that delivery, since
    /// the receiver has lost earlier rows. It gets them again from there.
    fn take_rewind(&mut self) -> Option<(u64, Timestamp)> {
        None
    }

    /// What its user should put right, although the records get through.
    fn warning(&self) -> Option<Failure> {
        None
    }
}

/// A receiver of the history's files. It too has a thread to itself.
pub trait Mirror: Send + 'static {
    const BATCH_TIME: Duration;

    fn update(&mut self, now: Timestamp, is_last: bool) -> impl Future<Output = Result<Mirrored, Failure>>;
}

/// What one update of a mirror did.
#[derive(Clone, Copy, Debug)]
pub struct Mirrored {
    pub records: u64,
    /// When the history was read for it.
    pub current_at: Timestamp,
    pub has_more: bool,
}

/// What a sink is given at one time.
#[derive(Clone, Debug, Default)]
pub struct Delivery {
    pub portion: Portion,
    /// Long ago, if the receiver has been down since.
    pub read_at: Timestamp,
    /// The rows up to this have been taken, in this run or another. Zero for a new cursor.
    pub after: u64,
    /// An earlier attempt, in this run or the last, may have delivered some of it.
    pub is_repeat: bool,
    /// The agent is stopping.
    pub is_last: bool,
    /// Only if the sink asked for them, and has caught up.
    pub idle: Option<Vec<Sealed>>,
}

/// Records that a receiver turned down, and that must not be sent again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub records: u64,
    pub reason: String,
}

/// Why something could not be done. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}; {fix}")]
pub struct Failure {
    pub problem: String,
    pub fix: String,
    /// How long the receiver asked to be left alone.
    pub retry_after: Option<Duration>,
    /// The receiver could not be reached, or said nothing.
    pub is_unanswered: bool,
}

impl Failure {
    pub fn new(problem: impl Display, fix: impl Display) -> Self {
        Self { problem: problem.to_string(), fix: fix.to_string(), retry_after: None, is_unanswered: false }
    }

    #[must_use]
    pub fn unanswered(self) -> Self {
        Self { is_unanswered: true, ..self }
    }
}

impl From<podwire_store::Error> for Failure {
    fn from(error: podwire_store::Error) -> Self {
        // The store's errors end in their cure.
        let text = error.to_string();
        let (problem, fix) = text.rsplit_once("; ").unwrap_or((&text, "restart the agent"));
        Self::new(problem, fix)
    }
}

pub fn now() -> Timestamp {
    SystemTime::now().into()
}
