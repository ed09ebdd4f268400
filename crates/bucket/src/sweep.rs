//! Deletes what has outlived its retention. A node that has left cannot, so every agent does it for all.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use object_store::ObjectStore;
use object_store::path::Path;
use podwire_export::Failure;
use podwire_model::Timestamp;

use crate::layout::{self, ADDRESSES, DAY, FLOWS};
use crate::{Bucket, Listed};

/// A slice is filed under the day on which it began.
const LONGEST_SLICE: Duration = Duration::from_secs(3600);

impl Bucket {
    /// Goes by the longest retention of any history, so that no agent's setting costs another's records.
    pub async fn sweep(&self, now: Timestamp) -> Result<(), Failure> {
        let histories = Listed::all(&self.list(&layout::manifests(None)).await?);
        let Some(longest) = histories.iter().map(|history| history.name.retention).max() else {
            return Ok(());
        };
        for top in [FLOWS, ADDRESSES].map(Path::from) {
            let days = self
                .store
                .list_with_delimiter(Some(&top))
                .await
                .map_err(|error| self.failure("list", &top, &error))?;
            let has_expired = |folder: &&Path| {
                layout::day_of(folder).is_some_and(|day| now.since(day + DAY + LONGEST_SLICE) > longest)
            };
            for folder in days.common_prefixes.iter().filter(has_expired) {
                self.delete_below(folder).await?;
            }
        }
        // Last, since a manifest is what makes anyone sweep. By then its last day has gone too.
        let is_spent = |history: &&Listed| history.has_expired(now - DAY - LONGEST_SLICE);
        self.delete(histories.iter().filter(is_spent).map(|history| history.name.manifest()).collect()).await
    }

    async fn delete_below(&self, folder: &Path) -> Result<(), Failure> {
        let mut pages = self.store.list(Some(folder)).map_ok(|object| object.location).chunks(1000);
        while let Some(page) = pages.next().await {
            self.delete(
                page.into_iter()
                    .collect::<Result<_, _>>()
                    .map_err(|error| self.failure("list", folder, &error))?,
            )
            .await?;
        }
        Ok(())
    }
}
