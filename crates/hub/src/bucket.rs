//! Which histories the bucket has. A hub lists them now and then, so that a question that needs none never waits for it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use podwire_api::Client;
use podwire_bucket::{Bucket, Failure, History, Listed};
use podwire_model::{SourceStatus, Window};
use tokio::time::{Instant, sleep, timeout};

use crate::stand_in::StandIn;

const SOURCE: &str = "bucket";
const LIST_EVERY: Duration = Duration::from_secs(30);
/// The queries of one command share a listing.
const FRESH: Duration = Duration::from_secs(2);
/// For a question that waits. The agents still have their time after it.
const LISTING_TIME: Duration = Duration::from_secs(6);
const LISTED_AT_ONCE: usize = 16;

pub(crate) type Listing = Result<Arc<[Listed]>, Failure>;

#[derive(Debug)]
pub(crate) struct Histories {
    bucket: Arc<Bucket>,
    latest: Mutex<Option<(Instant, Listing)>>,
}

impl Histories {
    pub(crate) fn new(bucket: Bucket) -> Self {
        Self { bucket: bucket.into(), latest: Mutex::default() }
    }

    /// Never returns.
    pub(crate) async fn keep_listed(&self) {
        loop {
            drop(self.list_within(LIST_EVERY).await);
            sleep(LIST_EVERY).await;
        }
    }

    pub(crate) async fn check(&self) -> Result<(), Failure> {
        self.in_time(LISTING_TIME, self.bucket.check()).await
    }

    pub(crate) fn last_listed(&self) -> Arc<[Listed]> {
        self.latest.lock().as_ref().and_then(|(_, listing)| listing.clone().ok()).unwrap_or_default()
    }

    pub(crate) async fn all(&self) -> Listing {
        let recent = self.latest.lock().clone().filter(|(at, _)| at.elapsed() < FRESH);
        match recent {
            Some((_, listing)) => listing,
            None => self.list_within(LISTING_TIME).await,
        }
    }

    pub(crate) async fn of_nodes(&self, nodes: Vec<String>) -> Listing {
        let each = stream::iter(nodes).map(|node| async move { self.bucket.histories(Some(&node)).await });
        Ok(self.in_time(LISTING_TIME, each.buffered(LISTED_AT_ONCE).try_concat()).await?.into())
    }

    pub(crate) async fn holders(&self, address: IpAddr, window: Window) -> Result<Vec<String>, Failure> {
        Ok(Vec::from_iter(self.in_time(LISTING_TIME, self.bucket.holders(address, window)).await?))
    }

    pub(crate) fn stand_in(&self, listed: &Listed) -> Client {
        Client::in_process(
            self.bucket.url().to_string(),
            Arc::new(StandIn(History::new(self.bucket.clone(), listed.clone()))),
        )
    }

    pub(crate) fn status(&self) -> SourceStatus {
        let url = self.bucket.url();
        match self.latest.lock().as_ref().map(|(_, listing)| listing) {
            Some(Ok(listed)) => SourceStatus::ok(SOURCE, format!("{url} has {} histories", listed.len())),
            Some(Err(failure)) => SourceStatus::unavailable(SOURCE, &failure.problem, &failure.fix),
            None => SourceStatus::degraded(SOURCE, format!("still listing {url}"), "wait"),
        }
    }

    async fn list_within(&self, time: Duration) -> Listing {
        let listing = self.in_time(time, self.bucket.histories(None)).await.map(Arc::from);
        self.latest.lock().insert((Instant::now(), listing)).1.clone()
    }

    async fn in_time<T>(
        &self,
        time: Duration,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let too_slow = |_| {
            Failure::new(
                format!("{} gave no answer in {time:?}", self.bucket.url()),
                "check AWS_ENDPOINT_URL and the credentials, and that the server is up",
            )
        };
        timeout(time, work).await.map_err(too_slow)?
    }
}
