//! Prometheus metrics: traffic by pair of workloads, and the agent's own health.

mod amounts;
mod page;
mod saved;
mod series;
mod server;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use podwire_model::Status;
use podwire_store::Start;
use tokio::time::Instant;

pub use self::amounts::NamedFilter;
use self::amounts::{Family, Sorter};
use self::page::Page;
use self::saved::Saved;
use self::series::Series;
pub use self::series::SeriesLimits;
pub use self::server::MetricsServer;
use crate::{Delivery, Failure, Refusal, Sink};

/// Each change is written to disk, so the counters move no more often than this.
const LONGEST_BATCH_TIME: Duration = Duration::from_secs(5);

/// Clones share the counters.
#[derive(Clone)]
pub struct Metrics {
    series: Arc<Mutex<Series>>,
    sorter: Arc<Mutex<Sorter>>,
    saved: Option<Saved>,
}

impl Metrics {
    pub fn new(limits: SeriesLimits) -> Self {
        Self {
            series: Arc::new(Mutex::new(Series::new(limits, Instant::now()))),
            sorter: Arc::new(Mutex::new(Sorter::new())),
            saved: None,
        }
    }

    /// The longest of any scraper.
    #[must_use]
    pub fn with_scrape_interval(self, interval: Duration) -> Self {
        self.series.lock().scrape_interval = interval;
        self
    }

    #[must_use]
    pub fn with_filters(self, filters: Vec<NamedFilter>) -> Self {
        self.series
            .lock()
            .add_overflows(filters.iter().map(|it| Family::Filter(it.name.clone())), Instant::now());
        self.sorter.lock().filters = filters;
        self
    }

    /// Goes on from the counters in `folder`, and keeps them there. Returns their place in its history.
    pub fn resume(&mut self, folder: &Path) -> Start {
        let (saved, start) = Saved::open(folder, &mut self.series.lock());
        self.saved = Some(saved);
        start
    }

    pub(crate) fn batch_time(&self) -> Duration {
        LONGEST_BATCH_TIME.min(self.series.lock().scrape_interval / 2)
    }

    /// In the text format, version 0.0.4.
    pub fn render(&self, status: &Status) -> String {
        let mut page = Page::new();
        page.traffic(&mut self.series.lock());
        page.health(status);
        page.access(true);
        page.finish()
    }

    /// The agent's health alone, for a scraper that showed no credential.
    fn render_without_names(mut status: Status) -> String {
        for (number, export) in (1..).zip(&mut status.exports) {
            export.name = format!("{}-{number}", export.name.split([':', '+']).next().unwrap_or_default());
        }
        let mut page = Page::new();
        page.health(&status);
        page.access(false);
        page.finish()
    }
}

impl Sink for Metrics {
    const MAX_ROWS: usize = 4096;

    async fn send(&mut self, delivery: &Delivery) -> Result<Option<Refusal>, Failure> {
        // On a copy, so that a disk that hangs holds up no scrape.
        let mut next = self.series.lock().clone();
        let has_changed = next.add(self.sorter.lock().sort(&delivery.portion.rows), Instant::now());
        if let Some(saved) = self.saved.as_mut().filter(|saved| has_changed || saved.is_due()) {
            saved.save(&next, delivery);
        }
        if has_changed {
            *self.series.lock() = next;
        }
        Ok(None)
    }
}
