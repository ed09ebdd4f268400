//! How much ClickHouse has of a history, and what follows from that for a delivery.

use std::borrow::Cow;
use std::collections::HashMap;

use podwire_export::{Delivery, Failure};
use podwire_model::{Gap, Timestamp};
use podwire_store::{Compacted, Sealed};

use super::loss::{Place, Resend, Watermarks};
use super::{Inserter, hour};
use crate::archive::connections::{COUNTS, counts};
use crate::server::{ACCESS_DENIED, Row, code};
use crate::sql::Query;

const NEVER_SENT: &str = "records left the node's history before ClickHouse had them";
/// They travel in the URL.
const IDS_AT_ONCE: usize = 2000;
const RETRANSMITS: &str = "sum(retransmits)";

/// From the `coverage` table. All is zero if it has nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Known {
    /// The latest row, and when ClickHouse was told of it.
    pub(super) seq: u64,
    at: Timestamp,
    /// How far its rows are complete.
    pub(super) until: Timestamp,
    pub(super) watermarks: Watermarks,
    pub(super) resend: Option<Resend>,
    /// Watermarks have been noted since that began.
    pub(super) has_resent: bool,
    /// Of the latest note.
    pub(super) written: Timestamp,
}

impl Known {
    pub(super) fn had_a_run(&self) -> bool {
        self.at != Timestamp::MIN
    }

    /// A cursor is new when the server's URL is. By the time, a number that an older copy of the history uses
    /// again is told apart.
    pub(super) fn may_lack(&self, row: &Sealed) -> bool {
        self.resend.is_some() || row.interval.seq > self.seq || row.last_seen > self.at
    }

    /// The time between what ClickHouse has and what a new cursor begins with.
    pub(super) fn hole_before(&self, delivery: &Delivery) -> Option<Gap> {
        let Delivery { portion, after, .. } = delivery;
        let begins_later = *after == 0 && portion.through > self.seq && portion.began > self.until;
        (self.had_a_run() && begins_later).then(|| Gap {
            from: self.until,
            to: portion.began,
            reason: NEVER_SENT.into(),
        })
    }
}

impl Inserter {
    pub(super) async fn ask_known(&self) -> Result<Known, Failure> {
        let mut query = Query::default();
        let times = [
            "max(written)",
            "max(greatest(since, until))",
            "argMax(since, written)",
            "argMax(until, written)",
        ];
        query.text = format!(
            "SELECT kind, argMax(seq, written), {} FROM coverage
             WHERE kind IN ('covered', 'last_row', 'last_hour', 'resending', 'stored') AND {} GROUP BY kind",
            times.map(|time| format!("toUnixTimestamp64Milli({time})")).join(", "),
            self.ours(&mut query)
        );
        let read = |row: &mut Row| {
            Some((row.text()?, row.number()?, [row.time()?, row.time()?, row.time()?, row.time()?]))
        };
        let mut known = Known::default();
        let (mut stored, mut marked_at, mut lost_at) = (0, Timestamp::MIN, Timestamp::MIN);
        for (kind, seq, [written, furthest, since, until]) in self.server.select_all(&query, read).await? {
            known.written = known.written.max(written);
            match kind.as_str() {
                "covered" => (known.seq, known.at, known.until) = (seq, written, furthest),
                "last_row" => (known.watermarks.row, marked_at) = (Place { seq, time: until }, written),
                "last_hour" => known.watermarks.hour = Place { seq, time: until },
                "stored" => stored = seq,
                _ if until == Timestamp::MIN => {}
                _ => {
                    (known.resend, lost_at) = (Some(Resend { since, until, summed: seq, stored: 0 }), written)
                }
            }
        }
        known.resend = known.resend.map(|resend| Resend { stored, ..resend });
        known.has_resent = marked_at > lost_at;
        Ok(known)
    }

    /// For a slice that was compacted when a table had its rows up to `end`: a merged row holds their counts too.
    pub(super) async fn take_off_known_counts(
        &self,
        rows: &mut [Cow<'_, Sealed>],
        slice: Compacted,
        end: Place,
    ) -> Result<(), Failure> {
        let may_have_a_part = |row: &Sealed| slice.after < end.seq && row.earliest <= end.time;
        let mut older: Vec<_> = rows.iter_mut().filter(|row| may_have_a_part(row)).collect();
        for rows in older.chunks_mut(IDS_AT_ONCE) {
            let mut query = Query::default();
            query.text = format!(
                "SELECT id, toUInt64(toStartOfHour(last_seen)) * 1000 AS hour, {}, {RETRANSMITS} FROM flows
                 WHERE {} AND id IN {} AND latest >= {} AND earliest <= {} AND seq > {} AND seq <= {} AND NOT heartbeat
                 GROUP BY id, hour",
                COUNTS.map(|name| format!("sum({name})")).join(", "),
                self.ours(&mut query),
                query.numbers(rows.iter().map(|row| row.interval.record.id.0)),
                query.time(slice.from),
                query.time(slice.to),
                query.number(slice.after),
                query.number(rows.iter().map(|row| row.interval.seq).max().unwrap_or(0).min(end.seq)),
            );
            let read = |row: &mut Row| Some(((row.number()?, row.time()?), counts(row)?));
            let mut sums = self.server.select_all(&query, read).await;
            // The table, or a user that was made for an earlier release, may lack the column.
            if sums
                .as_ref()
                .is_err_and(|it| self.layout.lacks("retransmits") || code(&it.problem) == Some(ACCESS_DENIED))
            {
                query.text = query.text.replace(RETRANSMITS, "0");
                sums = self.server.select_all(&query, read).await;
            }
            let sums = HashMap::<_, _>::from_iter(sums?);
            for row in rows {
                if let Some(known) = sums.get(&(row.interval.record.id.0, hour(row))) {
                    let row = row.to_mut();
                    let all = &mut row.interval.record.counts;
                    (*all, row.is_first) = (all.map(|all| all.since(*known)), false);
                }
            }
        }
        Ok(())
    }
}
