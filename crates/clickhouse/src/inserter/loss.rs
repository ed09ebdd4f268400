//! Finds out that ClickHouse has lost rows, and from where to send them again.
//!
//! A restore, a crash or a `TRUNCATE` takes a table's latest rows. Nothing is inserted before those have been seen to
//! be there, so each table has a history's rows up to some place, and none after it.

use std::time::Duration;

use podwire_export::{Failure, now};
use podwire_model::{Timestamp, Window};
use podwire_store::Compacted;

use super::Inserter;
use crate::server::Row;
use crate::sql::Query;
use crate::tables::{FLOWS, HOURLY, Note};

const HOUR: Duration = Duration::from_secs(3600);
/// How many hours back each step of the search for a table's end looks. The last has no bound.
const STEPS: [u32; 5] = [4, 32, 256, 2048, u32::MAX];
/// A later row may have an earlier time, so an end that is this near a step's bound is not trusted.
const DISORDER: Duration = Duration::from_secs(2 * 3600);

/// A row's number, and its time. Zero is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub(super) seq: u64,
    pub(super) time: Timestamp,
}

/// The last row of `flows` with its `earliest`, and of `hourly` with its hour. The times lead to them by the tables' order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Watermarks {
    pub(super) row: Place,
    pub(super) hour: Place,
}

/// While it lasts, no note is trusted and each table is asked what it has. Readers take its time for a gap.
#[derive(Clone, Copy)]
pub(super) struct Resend {
    pub(super) since: Timestamp,
    /// When the loss was found.
    pub(super) until: Timestamp,
    /// How far `hourly` reached then.
    pub(super) summed: u64,
    /// The same for `flows`.
    pub(super) stored: u64,
}

impl Watermarks {
    pub(super) fn notes(self) -> [(Note, u64); 2] {
        [("last_row", self.row), ("last_hour", self.hour)]
            .map(|(kind, place)| (Note::of(kind, Timestamp::MIN, place.time), place.seq))
    }
}

impl Resend {
    fn note(self) -> (Note, u64) {
        (Note::of("resending", self.since, self.until), self.summed)
    }

    pub(super) fn last_note(self) -> (Note, u64) {
        Self { until: Timestamp::MIN, ..self }.note()
    }

    /// Whether `hourly` has parts of the merged rows of `slice` that `flows` has lost. Nothing then tells how much.
    pub(super) fn hides_parts_of(self, slice: Compacted, seq: u64) -> bool {
        self.stored.max(slice.after) < self.summed && self.summed < seq
    }
}

impl Inserter {
    /// An older row of `table` is no watermark, since its TTL may soon take it. One that cannot be read is taken for
    /// a short one: a watermark that expires at once would stop the export.
    pub(super) fn unexpired_from(&self, table: &str) -> Timestamp {
        let days = self.layout.days.get(table).copied().unwrap_or(2);
        // A day's rows expire together, so its last are kept a day less.
        now() - HOUR * days.saturating_mul(24).saturating_sub(36).max(2)
    }

    /// For rows that were sent again. If they are only hidden from this user, they would be sent without end, so
    /// nothing more is sent until they show.
    pub(super) async fn expect_shown(&mut self, covered: u64, watermarks: Watermarks) -> Result<(), Failure> {
        if !self.has_kept(covered, watermarks).await? {
            self.sync_replica().await?;
            if !self.has_kept(covered, watermarks).await? {
                self.unseen = Some((covered, watermarks));
                return Err(Failure::new(
                    "ClickHouse does not show the rows that it has just taken",
                    "check its tables' engines and row policies; if it has not kept the rows, then restart the agent",
                ));
            }
        }
        self.unseen = None;
        Ok(())
    }

    /// Whether `coverage` reaches to the row `covered`, and the other tables to their `watermarks`.
    pub(super) async fn has_kept(&self, covered: u64, watermarks: Watermarks) -> Result<bool, Failure> {
        let (mut query, Watermarks { row, hour }) = (Query::default(), watermarks);
        let ours = self.ours(&mut query);
        let earliest = query.time(row.time);
        query.text = format!(
            "SELECT (SELECT max(seq) FROM coverage WHERE kind = 'covered' AND {ours}),
                    (SELECT max(seq) FROM flows
                     WHERE {ours} AND earliest = {earliest} AND latest >= {earliest} AND NOT heartbeat),
                    (SELECT max(seq) FROM hourly WHERE {ours} AND hour = {})",
            query.time(hour.time),
        );
        let read = |it: &mut Row| {
            Some(it.number()? >= covered && it.number()? >= row.seq && it.number()? >= hour.seq)
        };
        Ok(self.server.select_all(&query, read).await? == [true])
    }

    /// How far `table` reaches among the rows of `window`.
    pub(super) async fn ask_end(&self, table: &str, window: Window) -> Result<Place, Failure> {
        let mut query = Query::default();
        let (ours, until) = (self.ours(&mut query), query.time(window.until));
        query.text = if table == FLOWS.name {
            format!(
                "SELECT max(seq), toUnixTimestamp64Milli(max(last_seen)) FROM flows
                 WHERE {ours} AND latest >= {0} AND last_seen >= {0} AND earliest <= {until} AND NOT heartbeat",
                query.time(window.since)
            )
        } else {
            format!(
                "SELECT max(seq), toUInt64(max(hour)) * 1000 FROM hourly WHERE {ours} AND hour BETWEEN {} AND {until}",
                query.time(window.since - HOUR)
            )
        };
        let read = |row: &mut Row| Some(Place { seq: row.number()?, time: row.time()? });
        Ok(self.server.select_all(&query, read).await?.pop().unwrap_or_default())
    }

    /// After a crash the whole fleet asks this, and most find their end in the last hours.
    async fn search_end(&self, table: &str) -> Result<Place, Failure> {
        let mut end = Place::default();
        for hours in STEPS {
            let since = now() - HOUR * hours;
            end = self.ask_end(table, Window { since, until: Timestamp::MAX }).await?;
            if end.time >= since + DISORDER {
                break;
            }
        }
        Ok(end)
    }

    /// Says where the cursor must go back to. The watermarks stay in `coverage` until it has, so that the loss is
    /// found again if the agent is stopped first.
    pub(super) async fn begin_resend(&mut self) -> Result<Place, Failure> {
        let (flows, hourly) = (self.search_end(FLOWS.name).await?, self.search_end(HOURLY.name).await?);
        let stored = Place { seq: self.known.seq.min(flows.seq), time: self.known.until.min(flows.time) };
        let from = if hourly.seq < stored.seq {
            Place { time: hourly.time.min(stored.time), ..hourly }
        } else {
            stored
        };
        let mut resend = Resend { since: from.time, until: now(), summed: hourly.seq, stored: flows.seq };
        if let Some(open) = self.known.resend {
            resend = Resend {
                since: open.since.min(resend.since),
                // It salts the tokens, which must change only if rows that were sent again have been lost too.
                until: if self.known.has_resent { resend.until } else { open.until },
                summed: open.summed.min(resend.summed),
                stored: open.stored.min(resend.stored),
            };
        }
        let stored = (Note::of("stored", Timestamp::MIN, Timestamp::MIN), resend.stored);
        self.insert_notes(vec![resend.note(), stored]).await?;
        (self.known.resend, self.known.watermarks) = (Some(resend), Watermarks::default());
        tracing::warn!("ClickHouse at {} has lost rows, so they are sent again", self.server.url().host);
        Ok(from)
    }
}
