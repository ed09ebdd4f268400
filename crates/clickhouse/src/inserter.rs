//! The exporter. Each row lands once, through any outage and any restart.
//!
//! Before a repeat, this waits until no earlier attempt is under way, asks what has landed, and sends the rest. Where
//! the server can be trusted with tokens, they also stop a repeat of what is under way on another replica.

mod known;
mod loss;
mod prepare;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::hash::Hasher;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use podwire_export::{Delivery, Failure, Refusal, Sink, Traffic, charged_traffic, now};
use podwire_model::{Identity, Timestamp, Window};
use podwire_store::{Compacted, Sealed, checked_line};
use siphasher::sip::SipHasher13;

use self::known::Known;
use self::loss::{Place, Watermarks};
use crate::native::Column;
use crate::notes::{Notes, REFRESH, unmarked};
use crate::schema::Layout;
use crate::server::Server;
use crate::sql::Query;
use crate::storage::{Setting, read_settings};
use crate::tables::{
    COVERAGE, CoverageRow, FLOWS, FlowRow, HOUR_MILLIS, HOURLY, HourRow, MARKS, Note, Origin, needs,
};
use crate::{Settings, native};

const PATIENCE: Duration = Duration::from_secs(60);
/// The server gives up on a query before the agent does.
const QUERY_TIME: Setting = ("max_execution_time", "50");
pub const HISTORY_FILE: &str = "history.id";

/// A row's `seq` and `id`.
type Key = (u64, u64);

pub struct Inserter {
    server: Server,
    ttl: Duration,
    origin: Origin,
    /// The tables are checked at first, and after any failure.
    is_prepared: bool,
    layout: Layout,
    /// What ClickHouse had of this history at that check.
    known: Known,
    /// Whether rows may have landed that no note tells of. `None` until a delivery shows what an earlier run left.
    is_in_doubt: Option<bool>,
    /// What it was sent again, and did not show.
    unseen: Option<(u64, Watermarks)>,
    /// The place before a compacted slice, and how far `flows` and `hourly` reached in it.
    ends: Option<(u64, [Place; 2])>,
    /// Where the cursor must go back to.
    rewind: Option<Place>,
    rights_checked: Option<Instant>,
    reads_too_much: bool,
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
        let server =
            Server::new(settings, PATIENCE)?.reading_with([read_settings(), vec![QUERY_TIME]].concat());
        let is_new = !folder.join(HISTORY_FILE).exists();
        Ok(Self {
            server,
            ttl,
            origin: Origin { node: node.into(), history: history_id(folder)? },
            is_in_doubt: is_new.then_some(false),
            unseen: None,
            is_prepared: false,
            layout: Layout::default(),
            known: Known::default(),
            ends: None,
            rewind: None,
            rights_checked: None,
            reads_too_much: false,
            unsure_rows: 0,
            notes: Notes::default(),
            refreshed: None,
            last_heartbeat: None,
        })
    }

    async fn attempt(&mut self, delivery: &Delivery) -> Result<(), Failure> {
        self.is_in_doubt.get_or_insert(delivery.is_repeat || delivery.after == 0);
        // The columns may have been added since.
        let wants_columns = self.layout.lacking.is_some()
            && all_rows(delivery).any(|row| needs(row, |column| self.layout.lacks(column)));
        let was_prepared = std::mem::take(&mut self.is_prepared) && !wants_columns;
        let is_quiet = || {
            let has_rows = delivery.idle.is_some() || !delivery.portion.rows.is_empty();
            !has_rows && self.known.resend.is_none() && self.notes.after(delivery, &[], now()).0.is_empty()
        };
        if !(was_prepared && is_quiet()) {
            // A replica that is behind fails this check too, and is then asked with more care.
            if !(was_prepared && self.has_kept(delivery.after, self.known.watermarks).await?) {
                self.prepare(delivery).await?;
            }
            if self.rewind.is_none() {
                self.check_rights().await?;
                self.deliver(delivery).await?;
            }
        }
        self.is_prepared = true;
        Ok(())
    }

    async fn deliver(&mut self, delivery: &Delivery) -> Result<(), Failure> {
        if let Some(hole) = self.known.hole_before(delivery) {
            tracing::warn!("{}, so it will have a gap from {} to {}", hole.reason, hole.from, hole.to);
            (self.notes, self.refreshed) = (Notes::after_a_hole(hole), None);
        }
        let (portion, resend) = (&delivery.portion, self.known.resend);
        let new = portion.rows.iter().filter(|row| self.known.may_lack(row));
        let rows: Vec<_> = new.map(|row| self.past_its_heartbeats(row)).collect();
        let rows: Vec<&Sealed> = rows.iter().map(AsRef::as_ref).collect();
        let landed = match delivery.is_repeat || self.unsure_rows > 0 || resend.is_some() {
            true => self.ask_landed(&rows).await?,
            false => HashSet::new(),
        };
        // Only a loss leaves rows in `hourly` that are not in `flows`.
        let may_be_summed = |row: &Sealed| resend.is_some() || landed.contains(&key(row));
        let reached = self.ask_summed(rows.iter().copied().filter(|row| may_be_summed(row))).await?;
        let is_summed = |row: &Sealed| {
            may_be_summed(row) && reached.get(&hour(row)).is_some_and(|last| row.interval.seq <= *last)
        };
        let all = rows.iter().copied().map(Cow::Borrowed);
        let mut unstored: Vec<_> = all.clone().filter(|row| !landed.contains(&key(row))).collect();
        let mut unsummed: Vec<_> = all.filter(|row| !is_summed(row)).collect();
        let mut left_out = HashSet::new();
        if let Some(slice) = portion.compacted.filter(|_| !rows.is_empty()) {
            let is_unknown =
                |row: &Sealed| resend.is_some_and(|it| it.hides_parts_of(slice, row.interval.seq));
            left_out.extend(unsummed.extract_if(.., |row| is_unknown(row)).map(|row| hour(&row)));
            let [flows, hourly] = self.ends_in(slice).await?;
            let summed = Place { seq: resend.map_or(hourly.seq, |resend| resend.summed), ..flows };
            self.take_off_known_counts(&mut unstored, slice, flows).await?;
            self.take_off_known_counts(&mut unsummed, slice, summed).await?;
        }

        if !rows.is_empty() {
            self.is_in_doubt = Some(true);
        }
        let token = fingerprint(unstored.iter().flat_map(|row| <[u64; 2]>::from(key(row))));
        self.insert_flows(&self.flow_rows(unstored.iter().map(AsRef::as_ref), false), Some(token)).await?;
        let last_hour = self.insert_hours(&unsummed, portion.through).await?;
        self.unsure_rows = match portion.complete_until {
            Some(_) => 0,
            None if landed.is_empty() => self.unsure_rows.saturating_sub(rows.len()),
            None => Self::MAX_ROWS,
        };
        for idle in delivery.idle.iter().flat_map(|idle| idle.chunks(Self::MAX_ROWS)) {
            self.last_heartbeat = self.last_heartbeat.max(idle.iter().map(|row| row.latest).max());
            self.insert_flows(&self.flow_rows(idle.iter(), true), None).await?;
        }

        let [row_from, hour_from] = [FLOWS.name, HOURLY.name].map(|table| self.unexpired_from(table));
        let last_row = rows.iter().rfind(|row| row.latest > row_from);
        let last_hour = last_hour.or(reached.iter().map(|(&time, &seq)| Place { seq, time }).max());
        let Watermarks { row, hour } = self.known.watermarks;
        let watermarks = Watermarks {
            row: last_row.map_or(row, |row| Place { seq: row.interval.seq, time: row.earliest }),
            hour: last_hour.filter(|hour| hour.time > hour_from).unwrap_or(hour),
        };
        let is_resent = resend.is_some() && !rows.is_empty();
        if is_resent {
            self.expect_shown(0, watermarks).await?;
        }
        self.known.watermarks = watermarks;
        self.vouch(delivery, &rows, left_out).await?;
        if is_resent {
            self.expect_shown(portion.through, watermarks).await?;
        }
        self.is_in_doubt = Some(false);
        Ok(())
    }

    /// As they were before this run sent any of `slice`.
    async fn ends_in(&mut self, slice: Compacted) -> Result<[Place; 2], Failure> {
        if let Some((_, ends)) = self.ends.filter(|(after, _)| *after == slice.after) {
            return Ok(ends);
        }
        let window = Window { since: slice.from, until: slice.to };
        let ends = [self.ask_end(FLOWS.name, window).await?, self.ask_end(HOURLY.name, window).await?];
        Ok(self.ends.insert((slice.after, ends)).1)
    }

    /// Tells `coverage`, once the other tables have `rows`. `hourly` lacks some of those of the hours `left_out`.
    async fn vouch(
        &mut self,
        delivery: &Delivery,
        rows: &[&Sealed],
        left_out: HashSet<Timestamp>,
    ) -> Result<(), Failure> {
        let (through, has_caught_up) = (delivery.portion.through, delivery.portion.complete_until.is_some());
        let (mut news, notes) = self.notes.after(delivery, rows, now());
        news.extend(left_out.into_iter().map(|hour| Note::of("unsummed", hour, hour)));
        if has_caught_up {
            // A history that was put back from a copy ends sooner.
            self.known.seq = self.known.seq.min(through);
        }
        // A new cursor reads again what ClickHouse has, and must not make it seem to have less.
        news.retain(|note| note.kind != "covered" || through >= self.known.seq);
        if self.layout.lacking.is_some() {
            let is_lacking = |column: &str| MARKS.contains(&column) && self.layout.lacks(column);
            news.extend(unmarked(all_rows(delivery).filter(|row| needs(row, is_lacking))));
        }
        let mut news: Vec<_> = news.into_iter().map(|note| (note, through)).collect();
        if !rows.is_empty() || self.known.resend.is_some() {
            news.extend(self.known.watermarks.notes());
        }
        news.extend(self.known.resend.take_if(|_| has_caught_up).map(|resend| resend.last_note()));
        self.insert_notes(news).await?;
        self.notes = notes;
        self.refreshed = delivery.idle.as_ref().map(|_| delivery.read_at).or(self.refreshed);
        Ok(())
    }

    /// Each with its `seq`.
    async fn insert_notes(&mut self, notes: Vec<(Note, u64)>) -> Result<(), Failure> {
        // Merges keep the latest of a note, whatever the clock did.
        let written = now().max(self.known.written + Duration::from_millis(1));
        self.known.written = written;
        let row = |(note, seq): (Note, u64)| {
            // With no origin, merges make one row of all that the fleet says of a node and an hour.
            let origin = if note.kind == "named" { Origin::default() } else { self.origin.clone() };
            CoverageRow { origin, note, written, seq }
        };
        self.insert(COVERAGE.name, &COVERAGE.columns, &Vec::from_iter(notes.into_iter().map(row)), None).await
    }

    /// A silent connection ends at its last packet, long before its heartbeats. A query that finds one of those must
    /// find the end too.
    fn past_its_heartbeats<'a>(&self, row: &'a Sealed) -> Cow<'a, Sealed> {
        let may_have_had_one = row.interval.is_final && !row.is_first;
        match self.last_heartbeat.filter(|latest| may_have_had_one && row.latest < *latest) {
            Some(latest) => Cow::Owned(Sealed { latest, ..row.clone() }),
            None => Cow::Borrowed(row),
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

    /// For each hour of `rows`, the last row that `hourly` has summed. Each of its own rows bears the end of its
    /// delivery, and merges keep the greatest. So this holds whatever the bounds of the deliveries were.
    async fn ask_summed(
        &self,
        rows: impl Iterator<Item = &Sealed> + Clone,
    ) -> Result<HashMap<Timestamp, u64>, Failure> {
        let hours = rows.map(hour);
        let Some((first, last)) = hours.clone().min().zip(hours.max()) else { return Ok(HashMap::new()) };
        let mut query = Query::default();
        query.text = format!(
            "SELECT toUInt64(hour) * 1000, max(seq) FROM hourly WHERE {} AND hour BETWEEN {} AND {} GROUP BY hour",
            self.ours(&mut query),
            query.time(first),
            query.time(last),
        );
        Ok(HashMap::from_iter(
            self.server.select_all(&query, |row| Some((row.time()?, row.number()?))).await?,
        ))
    }

    /// Returns the last row that it made.
    async fn insert_hours(&self, rows: &[Cow<'_, Sealed>], seq: u64) -> Result<Option<Place>, Failure> {
        let mut sums = HashMap::<_, Traffic>::new();
        for row in rows {
            for (pair, charge, traffic) in charged_traffic(row) {
                *sums.entry((hour(row), pair, charge)).or_default() += traffic;
            }
        }
        let token = fingerprint([seq].into_iter().chain(rows.iter().map(|row| row.interval.record.id.0)));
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
        self.insert(HOURLY.name, &HOURLY.columns, &rows, Some(token)).await?;
        Ok(rows.last().map(|row| Place { seq, time: row.hour }))
    }

    async fn insert_flows(&self, rows: &[FlowRow], token: Option<u64>) -> Result<(), Failure> {
        self.insert(FLOWS.name, &FLOWS.columns, rows, token).await
    }

    /// Rows with no `token` do no harm if they land twice.
    async fn insert<Row>(
        &self,
        table: &str,
        columns: &[Column<Row>],
        rows: &[Row],
        token: Option<u64>,
    ) -> Result<(), Failure> {
        if rows.is_empty() {
            return Ok(());
        }
        let (storage, version) = (self.layout.storage(table), self.layout.version);
        let id = token.map(|_| self.query_id(table));
        // The server may remember the token of rows that it has lost.
        let salt = self.known.resend.map_or(0, |resend| resend.until.millis().cast_unsigned());
        let token = token.map_or_else(|| fastrand::u64(..), |token| token ^ salt);
        let token = format!("{:016x}-{token:016x}", self.origin.history);
        let mut settings: Vec<(&str, &str)> = storage.insert_settings(version);
        settings.extend(id.as_deref().map(|id| ("query_id", id)));
        settings.extend(storage.takes_tokens(version).then_some(("insert_deduplication_token", &*token)));
        let columns =
            Vec::from_iter(columns.iter().filter(|it| table != FLOWS.name || !self.layout.lacks(&it.name)));
        let names: Vec<_> = columns.iter().map(|column| format!("`{}`", column.name)).collect();
        self.server.insert(table, &names.join(","), &native::block(&columns, rows), &settings).await
    }

    /// An insert runs on after its connection is lost, and the server refuses any query of its id until it ends.
    fn query_id(&self, table: &str) -> String {
        format!("podwire-{}-{table}-{:016x}", self.server.database(), self.origin.history)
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
    /// 5,000 nodes then make 500 inserts a second.
    const BATCH_TIME: Duration = Duration::from_secs(30);

    async fn send(&mut self, delivery: &Delivery) -> Result<Option<Refusal>, Failure> {
        let attempt = self.attempt(delivery).await;
        // An idle connection holds a thread of the server, which has fewer than a fleet has nodes.
        if attempt.is_err() || (delivery.portion.complete_until.is_some() && self.rewind.is_none()) {
            self.server.hang_up().await;
        }
        attempt.map(|()| None)
    }

    fn take_rewind(&mut self) -> Option<(u64, Timestamp)> {
        self.rewind.take().map(|place| (place.seq, place.time))
    }

    fn warning(&self) -> Option<Failure> {
        self.layout.lacking.clone().map(|(_, failure)| failure).or_else(|| self.rights_warning())
    }

    /// With these, an open connection always has a row in the last hour, and a query need look no further back.
    fn wants_idle(&self) -> Option<Duration> {
        self.refreshed.is_none_or(|at| now().since(at).max(at.since(now())) >= REFRESH).then_some(REFRESH)
    }
}

pub(crate) fn hour(row: &Sealed) -> Timestamp {
    Timestamp::from_millis(row.last_seen.millis() / HOUR_MILLIS * HOUR_MILLIS)
}

fn all_rows(delivery: &Delivery) -> impl Iterator<Item = &Sealed> {
    delivery.portion.rows.iter().chain(delivery.idle.iter().flatten())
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
        let text = String::from_utf8_lossy(&text);
        if let Some(id) = checked_line::read(&text).and_then(|line| u64::from_str_radix(line, 16).ok()) {
            return Ok(id);
        }
        // The first release wrote no checksum.
        let unchecked = u64::from_str_radix(text.trim(), 16).ok();
        if unchecked.is_none() && !text.is_empty() {
            tracing::warn!("{} is damaged, so ClickHouse takes this for a new history", path.display());
        }
        let id = unchecked.unwrap_or_else(|| fastrand::u64(..));
        let line = checked_line::write(&format!("{id:016x}")) + "\n";
        // Over the old line and in one write, so that a kill leaves the one or the other.
        let mut file =
            File::options().write(true).create(true).truncate(unchecked.is_none()).mode(0o600).open(&path)?;
        file.write_all(line.as_bytes()).and_then(|()| file.sync_all()).map(|()| id)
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
        let line = std::fs::read_to_string(folder.path().join("history.id")).unwrap();
        assert_eq!(super::checked_line::read(&line), Some("0123456789abcdef"));
    }
}
