//! Something fetched when it is needed, and kept for a moment.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

/// So that those who waited behind a failed fetch do not each wait for their own.
const FAILURE_LIFETIME: Duration = Duration::from_secs(1);

pub(super) struct Recent<T> {
    lifetime: Duration,
    /// With its expiry.
    latest: Mutex<Option<(Result<T, String>, Instant)>>,
}

impl<T: Clone> Recent<T> {
    pub(super) fn new(lifetime: Duration) -> Self {
        Self { lifetime, latest: Mutex::default() }
    }

    pub(super) async fn get(&self, fetch: impl Future<Output = Result<T, String>>) -> Result<T, String> {
        let mut latest = self.latest.lock().await;
        if let Some((result, _)) = latest.as_ref().filter(|(_, expiry)| Instant::now() < *expiry) {
            return result.clone();
        }
        let result = fetch.await;
        let expiry = Instant::now() + if result.is_ok() { self.lifetime } else { FAILURE_LIFETIME };
        latest.insert((result, expiry)).0.clone()
    }
}
