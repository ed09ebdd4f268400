//! What is looked at before the first delivery, and after any failure.

use std::time::{Duration, Instant};

use podwire_export::{Delivery, Failure, Sink, now};
use podwire_model::Timestamp;

use super::Inserter;
use crate::notes::Notes;
use crate::schema;
use crate::server::{ACCESS_DENIED, TIMEOUT_EXCEEDED, code};
use crate::sql::Query;
use crate::storage::{Setting, Storage};
use crate::tables::{FLOWS, HOURLY};

/// The server would wait for 300 s, also after its client has left.
const SYNC_TIME: Setting = ("receive_timeout", "10");
const STUCK: &str = "see in system.replication_queue what it waits for; start the replica that has those parts, or if \
                     that is gone for good, run SYSTEM DROP REPLICA; records wait until then";
/// How soon a cure of the user's rights is seen.
const RIGHTS_INTERVAL: Duration = Duration::from_secs(300);
/// What says who talked to whom. An agent has no use for reading them.
const PRIVATE: [&str; 3] = ["remote_ip FROM flows", "owner_name FROM flows", "src_workload FROM hourly"];

impl Inserter {
    /// Sets `rewind` if rows have been lost.
    pub(super) async fn prepare(&mut self, delivery: &Delivery) -> Result<(), Failure> {
        self.layout = schema::prepare(&self.server, self.ttl).await?;
        for table in [FLOWS.name, HOURLY.name] {
            self.server.expect_ended(&self.query_id(table)).await?;
        }
        if let Some((covered, watermarks)) = self.unseen {
            self.expect_shown(covered, watermarks).await?;
        }
        // A replica that waits for a part of a dead one cannot sync, so only the agents that need it ask for that.
        let mut known = self.ask_known().await?;
        let is_in_doubt =
            self.is_in_doubt == Some(true) || known.resend.is_some() || known.seq > delivery.after;
        let mut has_kept = !is_in_doubt && self.has_kept(delivery.after, known.watermarks).await?;
        if !has_kept {
            self.sync_replica().await?;
            known = self.ask_known().await?;
            has_kept = self.has_kept(delivery.after, known.watermarks).await?;
        }
        (self.known, self.ends, self.unsure_rows) = (known, None, Self::MAX_ROWS);
        self.last_heartbeat.get_or_insert(if known.had_a_run() { now() } else { Timestamp::MIN });
        if !has_kept {
            let from = self.begin_resend().await?;
            (self.rewind, self.notes, self.refreshed) = (Some(from), Notes::default(), None);
        }
        Ok(())
    }

    /// After this, the replica at the other end of the connection has all that any other had taken.
    pub(super) async fn sync_replica(&self) -> Result<(), Failure> {
        for (table, _) in self.layout.tables.iter().filter(|(_, storage)| *storage == Storage::Replicated) {
            let statement = format!("SYSTEM SYNC REPLICA `{}`.{table} LIGHTWEIGHT", self.server.database());
            self.server.execute(&statement, &[SYNC_TIME]).await.map_err(|failure| {
                match code(&failure.problem) {
                    Some(TIMEOUT_EXCEEDED) => Failure { fix: STUCK.into(), ..failure },
                    _ => failure,
                }
            })?;
        }
        Ok(())
    }

    /// Every node has the agents' password, so one that is broken into must not get the fleet's records with it.
    pub(super) async fn check_rights(&mut self) -> Result<(), Failure> {
        if self.rights_checked.is_some_and(|at| !self.reads_too_much || at.elapsed() < RIGHTS_INTERVAL) {
            return Ok(());
        }
        let mut can_read = false;
        for column in PRIVATE {
            let mut query = Query::default();
            query.text = format!("SELECT {column} LIMIT 0");
            match self.server.select_all(&query, |_| Some(())).await {
                Ok(_) => can_read = true,
                Err(failure) if code(&failure.problem) == Some(ACCESS_DENIED) => {}
                Err(failure) => return Err(failure),
            }
        }
        (self.reads_too_much, self.rights_checked) = (can_read, Some(Instant::now()));
        Ok(())
    }

    pub(super) fn rights_warning(&self) -> Option<Failure> {
        let user = self.server.url().user.as_deref().unwrap_or("default");
        self.reads_too_much.then(|| {
            Failure::new(
                format!("its user {user} can read every node's records"),
                "give agents a user with only the grants under Set-up in podwire's docs/clickhouse.md",
            )
        })
    }
}
