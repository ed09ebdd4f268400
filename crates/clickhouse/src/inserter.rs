//! The exporter. Each row lands once, through any outage and any restart.
//!
//! ClickHouse refuses an insert while an earlier attempt is under way, and then drops it while it remembers
//! its token. But a fleet makes it forget within seconds. So before a repeat, this also asks what has landed.

mod known;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::hash::Hasher;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use podwire_export::{Delivery, Failure, Refusal, Sink, Traffic, charged_traffic, now};
use podwire_model::{Identity, Timestamp};
use podwire_store::Sealed;
use siphasher::sip::SipHasher13;

use self::known::Known;
use crate::native::Column;
use crate::notes::{Notes, REFRESH};
use crate::server::Server;
use crate::sql::Query;
use crate::tables::{
    COVERAGE, CoverageRow, FLOWS, FlowRow, HOUR_MILLIS, HOURLY, HourRow, Note, Origin, needs_marks,
};
use crate::{Settings, native, schema};

const PATIENCE: Duration = Duration::from_secs(60);
const HISTORY_FILE: &str = "history.id";

/// A row's `seq` and `id`.
type Key = (u64, u64);

pub struct Inserter {
    server: Server,
    ttl: Duration,
    origin: Origin,
    /// The tables are checked at first, and after any failure.
    is_prepared: bool,
    /// What ClickHouse had of this history at that check.
    known: Known,
    /// It may have later rows too, from deliveries with other bounds. They are looked for until this many in a
    /// row were missing, or there are no more.
    unsure_rows: usize,
    notes: Notes,
    /// When the idle connections that were last sent were read.
    refreshed: Option<Timestamp>,
    /// No heartbeat of this history is later. `None` until the first check.
    last_heartbeat: Option<Timestamp>,
}

impl Inserter {
    /// Touches no network. `folder` is the history's.
    pub fn new(settings: Settings, ttl: Duration, node: &str, folder: &Path) -> Result<Self, Failure> {
        Ok(Self {
            server: Server::new(settings, PATIENCE)?,
            ttl,
            origin: Origin { node: node.into(), history: history_id(folder)? },
            is_prepared: false,
            known: Known::default(),
            unsure_rows: 0,
            notes: Notes::default(),
            refreshed: None,
            last_heartbeat: None,
        })
    }

    async fn deliver(&mut self, delivery: &Delivery) -> Result<(), Failure> {
        let new = delivery.portion.rows.iter().filter(|row| self.known.lacks(row));
        let mut rows: Vec<_> = new.map(Cow::Borrowed).collect();
        if let Some(slice) = delivery.portion.compacted.filter(|slice| slice.after < self.known.seq) {
            self.take_off_known_counts(&mut rows, slice).await?;
        }
        rows.iter_mut().for_each(|row| self.put_past_its_heartbeats(row));
        let rows: Vec<&Sealed> = rows.iter().map(AsRef::as_ref).collect();
        let landed = match delivery.is_repeat || self.unsure_rows > 0 {
            true => self.ask_landed(&rows).await?,
            false => HashSet::new(),
        };
        let missing = rows.iter().copied().filter(|row| !landed.contains(&key(row)));
        let token = fingerprint(missing.clone().flat_map(|row| <[u64; 2]>::from(key(row))));
        self.insert_flows(&self.flow_rows(missing, false), token).await?;
        self.insert_hours(&rows, &landed, delivery.portion.through).await?;
        self.unsure_rows = match delivery.portion.complete_until {
            Some(_) => 0,
            None if landed.is_empty() => self.unsure_rows.saturating_sub(rows.len()),
            None => Self::MAX_ROWS,
        };
        for idle in delivery.idle.iter().flat_map(|idle| idle.chunks(Self::MAX_ROWS)) {
            self.last_heartbeat = self.last_heartbeat.max(idle.iter().map(|row| row.latest).max());
            self.insert_flows(&self.flow_rows(idle.iter(), true), fastrand::u64(..)).await?;
        }
        // Last, since it vouches for the rest.
        let written = now();
        let (mut news, notes) = self.notes.after(delivery, &rows, written);
        if delivery.portion.complete_until.is_some() {
            // A history that was put back from a copy ends sooner.
            self.known.seq = self.known.seq.min(delivery.portion.through);
        }
        // A new cursor reads again what ClickHouse has, and must not make it seem to have less.
        news.retain(|note| note.kind != "covered" || delivery.portion.through >= self.known.seq);
        let row = |note: Note| {
            // With no origin, merges make one row of all that the fleet says of a node and an hour.
            let origin = if note.kind == "named" { Origin::default() } else { self.origin.clone() };
            CoverageRow { origin, note, written, seq: delivery.portion.through }
        };
        self.insert(
            COVERAGE.name,
            &COVERAGE.columns,
            &news.into_iter().map(row).collect::<Vec<_>>(),
            fastrand::u64(..),
        )
        .await?;
        self.notes = notes;
        self.refreshed = delivery.idle.as_ref().map(|_| delivery.read_at).or(self.refreshed);
        Ok(())
    }

    /// A silent connection ends at its last packet, long before its heartbeats. A query that finds one of those must
    /// find the end too.
    fn put_past_its_heartbeats(&self, row: &mut Cow<'_, Sealed>) {
        let may_have_had_one = row.interval.is_final && !row.is_first;
        if let Some(latest) = self.last_heartbeat.filter(|latest| may_have_had_one && row.latest < *latest) {
            row.to_mut().latest = latest;
        }
    }

    /// Those of `rows` that are in `flows`.
    async fn ask_landed(&self, rows: &[&Sealed]) -> Result<HashSet<Key>, Failure> {
        let Some((first, last)) = rows.first().zip(rows.last()) else { return Ok(HashSet::new()) };
        let mut query = Query::default();
        query.text = format!(
            "SELECT seq, id FROM flows
             WHERE {} AND latest >= {} AND earliest <= {} AND seq BETWEEN {} AND {} AND NOT heartbeat",
            self.ours(&mut query),
            query.time(rows.iter().map(|row| row.last_seen).min().unwrap_or_default()),
            query.time(rows.iter().map(|row| row.latest).max().unwrap_or_default()),
            query.number(first.interval.seq),
            query.number(last.interval.seq),
        );
        Ok(self
            .server
            .select_all(&query, |row| Some((row.number()?, row.number()?)))
            .await?
            .into_iter()
            .collect())
    }

    /// Each row bears the end of its delivery, and merges keep the greatest. So an hour says which rows it has,
    /// whatever the bounds of the deliveries were. It can have only those that had `landed` in `flows`.
    async fn insert_hours(&self, rows: &[&Sealed], landed: &HashSet<Key>, seq: u64) -> Result<(), Failure> {
        let mut reached = HashMap::new();
        if let Some(first) = rows.iter().filter(|row| landed.contains(&key(row))).map(|row| hour(row)).min() {
            let mut query = Query::default();
            query.text = format!(
                "SELECT toUInt64(hour) * 1000, max(seq) FROM hourly WHERE {} AND hour >= {} GROUP BY hour",
                self.ours(&mut query),
                query.time(first),
            );
            reached.extend(self.server.select_all(&query, |row| Some((row.time()?, row.number()?))).await?);
        }
        let is_summed = |row: &Sealed| {
            landed.contains(&key(row))
                && reached.get(&hour(row)).is_some_and(|last| row.interval.seq <= *last)
        };
        let missing = rows.iter().filter(|row| !is_summed(row));
        let mut sums = HashMap::<_, Traffic>::new();
        for row in missing.clone() {
            for (pair, charge, traffic) in charged_traffic(row) {
                *sums.entry((hour(row), pair, charge)).or_default() += traffic;
            }
        }
        let token = fingerprint([seq].into_iter().chain(missing.map(|row| row.interval.record.id.0)));
        let row = |((hour, pair, charge), traffic)| HourRow {
            origin: self.origin.clone(),
            hour,
            pair,
            charge,
            traffic,
            seq,
        };
        let mut rows: Vec<_> = sums.into_iter().map(row).collect();
        // ClickHouse numbers the parts of an insert, and a repeat must have them in the same order.
        rows.sort_unstable_by_key(|row| row.hour);
        self.insert(HOURLY.name, &HOURLY.columns, &rows, token).await
    }

    async fn insert_flows(&self, rows: &[FlowRow], token: u64) -> Result<(), Failure> {
        let has_marks = rows.iter().any(|row| needs_marks(&row.sealed));
        self.insert(FLOWS.name, if has_marks { &FLOWS.columns } else { FLOWS.without_marks() }, rows, token)
            .await
    }

    async fn insert<Row>(
        &self,
        table: &str,
        columns: &[Column<Row>],
        rows: &[Row],
        token: u64,
    ) -> Result<(), Failure> {
        if rows.is_empty() {
            return Ok(());
        }
        let names: Vec<_> = columns.iter().map(|column| format!("`{}`", column.name)).collect();
        let token = format!("{:016x}-{token:016x}", self.origin.history);
        self.server.insert(table, &names.join(","), &native::block(columns, rows), &token).await
    }

    fn ours(&self, query: &mut Query) -> String {
        format!(
            "node = {} AND history = {}",
            query.text_parameter(&self.origin.node),
            query.number(self.origin.history)
        )
    }

    fn flow_rows<'a>(&self, rows: impl Iterator<Item = &'a Sealed>, is_heartbeat: bool) -> Vec<FlowRow> {
        let mut known = HashMap::<*const Identity, Arc<str>>::new();
        let mut json = |identity: &Arc<Identity>| {
            let make = || serde_json::to_string(identity).unwrap_or_default().into();
            known.entry(Arc::as_ptr(identity)).or_insert_with(make).clone()
        };
        let row = |sealed: &Sealed| {
            let record = &sealed.interval.record;
            let identities = [json(&record.owner.identity), json(&record.peer.identity)];
            FlowRow { origin: self.origin.clone(), sealed: sealed.clone(), is_heartbeat, identities }
        };
        rows.map(row).collect()
    }
}

impl Sink for Inserter {
    const MAX_ROWS: usize = 32_768;
    const BACKFILLS: bool = true;

    async fn send(&mut self, delivery: &Delivery) -> Result<Option<Refusal>, Failure> {
        if !std::mem::take(&mut self.is_prepared) {
            let has_marks =
                delivery.portion.rows.iter().chain(delivery.idle.iter().flatten()).any(needs_marks);
            schema::prepare(&self.server, self.ttl, has_marks).await?;
            (self.known, self.unsure_rows) = (self.ask_known().await?, Self::MAX_ROWS);
            let had_a_run = self.known.at != Timestamp::MIN;
            self.last_heartbeat.get_or_insert(if had_a_run { now() } else { Timestamp::MIN });
            if let Some(hole) = self.known.hole_before(delivery) {
                tracing::warn!("{}, so it will have a gap from {} to {}", hole.reason, hole.from, hole.to);
                (self.notes, self.refreshed) = (Notes::after_a_hole(hole), None);
            }
        }
        self.deliver(delivery).await?;
        self.is_prepared = true;
        Ok(None)
    }

    /// With these, an open connection always has a row in the last hour, and a query need look no further back.
    fn wants_idle(&self) -> Option<Duration> {
        self.refreshed.is_none_or(|at| now().since(at).max(at.since(now())) >= REFRESH).then_some(REFRESH)
    }
}

pub(crate) fn hour(row: &Sealed) -> Timestamp {
    Timestamp::from_millis(row.last_seen.millis() / HOUR_MILLIS * HOUR_MILLIS)
}

fn key(row: &Sealed) -> Key {
    (row.interval.seq, row.interval.record.id.0)
}

fn fingerprint(numbers: impl Iterator<Item = u64>) -> u64 {
    let mut hasher = SipHasher13::new();
    numbers.for_each(|number| hasher.write(&number.to_le_bytes()));
    hasher.finish()
}

/// Tells this folder's sequence numbers from those of an earlier node of the same name.
fn history_id(folder: &Path) -> Result<u64, Failure> {
    let path = folder.join(HISTORY_FILE);
    let kept = || {
        let text = fs::read(&path)
            .or_else(|cause| if cause.kind() == ErrorKind::NotFound { Ok(Vec::new()) } else { Err(cause) })?;
        if let Ok(id) = u64::from_str_radix(String::from_utf8_lossy(&text).trim(), 16) {
            return Ok(id);
        }
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path)?;
        let id = fastrand::u64(..);
        writeln!(file, "{id:016x}").and_then(|()| file.sync_all()).map(|()| id)
    };
    kept().map_err(|cause| {
        Failure::new(format!("cannot keep {}: {cause}", path.display()), "check the disk under --data-dir")
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_stored_history_id_stays_readable() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("history.id"), "0123456789abcdef\n").unwrap();
        assert_eq!(super::history_id(folder.path()), Ok(0x0123_4567_89ab_cdef));
    }
}
