//! Records and totals as rows of a table or of CSV.

use std::net::IpAddr;

use podwire_model::export::Export;
use podwire_model::{
    Counts, Direction, Distinct, EndedBy, FieldValue, Interval, Micros, Outcome, Party, Record, Total,
    TotalColumns,
};

use super::Need::{Always, Extra, Wanted};
use super::{Cell, Column, Style, or_empty};
use crate::units;

/// A CSV column. Programs may count on their order, so a new one goes last.
type CsvColumn<T> = (&'static str, fn(&T) -> String);

/// These come before a record's.
pub(crate) const INTERVAL_CSV: &[CsvColumn<Interval>] = &[
    ("seq", |interval| interval.seq.to_string()),
    ("from", |interval| interval.from.to_string()),
    ("to", |interval| interval.to.to_string()),
    ("final", |interval| interval.is_final.to_string()),
];

pub(crate) fn record_titles() -> impl Iterator<Item = String> {
    Export::Csv.fields().iter().map(|(title, _)| title.clone())
}

pub(crate) fn titles<T>(columns: &'static [CsvColumn<T>]) -> impl Iterator<Item = String> {
    columns.iter().map(|(title, _)| (*title).to_owned())
}

pub(crate) fn values<T>(columns: &'static [CsvColumn<T>], row: &T) -> impl Iterator<Item = String> {
    columns.iter().map(move |(_, value)| value(row))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rows {
    /// The table reserves room, since it cannot see its rows before it begins.
    Followed,
    Recent,
    /// When they began is worth more than most of the other columns.
    Past,
}

pub(crate) fn record_columns(rows: Rows) -> Vec<Column> {
    let following = rows == Rows::Followed;
    let column = |title, need, usual| Column::new(title, need).reserve(if following { usual } else { 0 });
    vec![
        column(if following { "TIME" } else { "START" }, Wanted(if rows == Rows::Past { 0 } else { 4 }), 0),
        column("OWNER", Always, 24),
        column("PROCESS", Extra(1), 10),
        column("PROTO", Wanted(5), 0),
        column("DIR", Wanted(2), 0),
        column("LOCAL", Extra(3), 18),
        column("OUTSIDE", Extra(2), 18),
        column("REMOTE", Always, 18),
        column("PEER", Wanted(6), 16),
        column("SENT", Wanted(1), 6).numbers(),
        column("RECV", Wanted(1), 6).numbers(),
        column("STATE", Wanted(3), 8),
    ]
}

pub(crate) fn record_cells(record: &Record, time: String) -> Vec<Cell> {
    let size = |bytes: fn(Counts) -> u64| Cell::whole(or_empty(record.counts.map(bytes).map(units::size)));
    let direction = match record.direction {
        Direction::Forward => "fwd",
        Direction::Unknown => "?",
        other => other.name(),
    };
    let state = match record.outcome {
        Outcome::Established if record.has_failed() => Cell::whole(failure(record)).styled(Style::Bad),
        Outcome::Established => Cell::whole(if record.end.is_some() { "closed" } else { "open" }),
        Outcome::Refused => Cell::whole(record.outcome).styled(Style::Bad),
        Outcome::NoReply => Cell::whole(record.outcome).styled(Style::Doubtful),
    };
    vec![
        Cell::whole(time),
        Cell::name(owner_name(record)),
        Cell::name(or_empty(record.owner.process.as_ref())),
        Cell::whole(record.proto),
        Cell::whole(direction),
        Cell::whole(record.local),
        Cell::whole(or_empty(record.outside)),
        Cell::whole(record.remote),
        Cell::name(or_empty(record.peer.full_name().or_else(|| record.dns.as_deref().map(str::to_owned)))),
        size(|counts| counts.tx_bytes),
        size(|counts| counts.rx_bytes),
        state,
    ]
}

/// Of a connection that was established.
pub(crate) fn failure(record: &Record) -> &'static str {
    match (record.dns_error, record.signs.ended_by) {
        (Some(error), _) => error.name(),
        (None, Some(EndedBy::Timeout)) => "timeout",
        (None, _) => "reset",
    }
}

pub(crate) fn owner_name(record: &Record) -> String {
    short_name(&record.owner) + if record.unresolved { "?" } else { "" }
}

pub(crate) fn short_name(party: &Party) -> String {
    marked_name(party.full_name(), party.identity.kind)
}

/// A process names itself, so its name goes in brackets, where it cannot pass for a pod's.
pub(crate) fn marked_name(name: Option<String>, kind: podwire_model::Kind) -> String {
    match name {
        Some(name) if kind == podwire_model::Kind::Process => format!("[{name}]"),
        Some(name) => name,
        None => format!("({kind})"),
    }
}

pub(crate) fn total_columns(TotalColumns { keys, distinct, has_health }: &TotalColumns) -> Vec<Column> {
    let fields = keys.iter().map(|key| Column::new(&key.to_uppercase().replace('_', "-"), Always));
    let sums = [
        ("BYTES", Always),
        ("SENT", Wanted(2)),
        ("RECV", Wanted(2)),
        ("PACKETS", Extra(1)),
        ("CONNS", Wanted(1)),
    ];
    let distinct = distinct.iter().map(|which| Column::new(&which.name().to_uppercase(), Always).numbers());
    let health = [
        ("FAILED", Always),
        ("RETRANS", Always),
        ("CONNECT", Extra(0)),
        ("RTT", Always),
        ("RESPONSE", Wanted(0)),
    ];
    let numbers = |(title, need)| Column::new(title, need).numbers();
    fields
        .chain(sums.map(numbers))
        .chain(distinct)
        .chain(health.into_iter().filter(|_| *has_health).map(numbers))
        .collect()
}

pub(crate) fn total_cells(total: &Total, TotalColumns { keys, distinct, .. }: &TotalColumns) -> Vec<Cell> {
    let fields = keys.iter().map(|key| match total.fields.get(key) {
        Some(FieldValue::Text(name)) if name.parse::<IpAddr>().is_err() => Cell::name(name),
        None if total.overflow => Cell::whole("(others)"),
        value => Cell::whole(or_empty(value)),
    });
    let sum = total.sum;
    let sizes = [sum.bytes, sum.tx_bytes, sum.rx_bytes].map(units::size).map(Cell::whole);
    let about = if total.estimated { "~" } else { "" };
    let count = |which: &Distinct| or_empty(total.distinct(*which).map(|count| format!("{about}{count}")));
    let counts = [sum.packets, sum.connections].map(Cell::whole).into_iter();
    fields
        .chain(sizes)
        .chain(counts)
        .chain(distinct.iter().map(count).chain(total.health.iter().flat_map(health_cells)).map(Cell::whole))
        .collect()
}

/// Each time is its median and its p99.
fn health_cells(health: &podwire_model::GroupHealth) -> Vec<String> {
    let share = or_empty(health.retransmit_share.map(|share| format!("{:.1}%", f64::from(share) * 100.0)));
    let both =
        |pair: &[Option<u32>]| Vec::from_iter(pair.iter().flatten().map(|it| Micros::text(*it))).join("/");
    [health.failures.to_string(), share].into_iter().chain(health.times().chunks(2).map(both)).collect()
}
