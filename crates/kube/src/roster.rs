//! Keeps the list of a cluster's nodes in a ConfigMap, so that it outlasts the hubs.

use std::time::Duration;

use podwire_model::SourceStatus;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::api::Api;
use crate::cluster::{Shared, now};
use crate::state::Remembered;
use crate::{Cluster, ObjectName};

const SOURCE: &str = "roster";
const KEY: &str = "roster.json";
/// A node that joins is written down this soon.
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// Even with no change, to show that a hub was watching.
const WRITE_EVERY: Duration = Duration::from_secs(60);
const FIRST_LOOKS: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(10);

impl Cluster {
    /// Never returns. `status` has nothing until the first attempt.
    pub async fn keep_roster(self, api: Api, map: ObjectName, status: watch::Sender<Option<SourceStatus>>) {
        let mut written: Option<Remembered> = None;
        loop {
            let wanted = self.0.state.write().remember(None, now());
            let Some(wanted) = wanted else {
                sleep(FIRST_LOOKS).await;
                continue;
            };
            if written
                .as_ref()
                .is_some_and(|it| it.nodes == wanted.nodes && wanted.seen < it.seen + WRITE_EVERY)
            {
                sleep(LOOK_EVERY).await;
                continue;
            }
            let mut merged = None;
            match api.update("configmaps", &map, |found| merged = merge(&self.0, found)).await {
                Ok(_) => {
                    let count = merged.as_ref().map_or(0, |it| it.nodes.nodes.len());
                    status.send_replace(Some(SourceStatus::ok(
                        SOURCE,
                        format!("remembers {count} nodes in {map}"),
                    )));
                    written = merged;
                    sleep(LOOK_EVERY).await;
                }
                // Another replica was quicker.
                Err(error) if error.code() == Some(409) => sleep(FIRST_LOOKS).await,
                Err(error) => {
                    let fix = if matches!(error.code(), Some(403 | 404)) {
                        "apply this release's deploy/rbac.yaml, or check --roster".to_owned()
                    } else {
                        error.fix()
                    };
                    let problem = format!("the time before a restart may be a gap: {error}");
                    status.send_replace(Some(SourceStatus::degraded(SOURCE, problem, fix)));
                    sleep(RETRY).await;
                }
            }
        }
    }
}

fn merge(shared: &Shared, found: &mut Value) -> Option<Remembered> {
    let stored: Option<Remembered> =
        found["data"][KEY].as_str().and_then(|json| serde_json::from_str(json).ok());
    let merged = shared.state.write().remember(stored, now())?;
    found["data"] = json!({KEY: serde_json::to_string(&merged).ok()?});
    Some(merged)
}
