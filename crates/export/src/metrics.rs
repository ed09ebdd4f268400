//! Prometheus metrics: traffic by pair of workloads, and the agent's own health.

mod series;
mod server;
mod text;

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use podwire_model::Status;

use self::series::Series;
pub use self::series::SeriesLimits;
pub use self::server::MetricsServer;
use crate::{Delivery, Failure, Refusal, Sink};

/// Clones share the counters.
#[derive(Clone)]
pub struct Metrics(Arc<Mutex<Series>>);

impl Metrics {
    pub fn new(limits: SeriesLimits) -> Self {
        Self(Arc::new(Mutex::new(Series::new(limits))))
    }

    /// In the text format, version 0.0.4.
    pub fn render(&self, status: &Status) -> String {
        let mut page = text::Page::default();
        page.traffic(&self.0.lock());
        page.health(status);
        page.finish()
    }
}

impl Sink for Metrics {
    const MAX_ROWS: usize = 4096;

    async fn send(&mut self, delivery: &Delivery) -> Result<Option<Refusal>, Failure> {
        self.0.lock().add(&delivery.portion.rows, Instant::now());
        Ok(None)
    }
}
