//! The three tables: their columns, and how a row fills each. What is unknown is empty, zero or `::`.
//!
//! Agents of every release write to the same tables, so a column is never changed or removed, only added.

use std::sync::{Arc, LazyLock};

use podwire_export::{Charge, Pair, Traffic};
use podwire_model::export::{self, Export, Field, PartyField, Role};
use podwire_model::{self as model, Record, Timestamp, Value};
use podwire_store::Sealed;

use crate::native::{Cell, Column, Type};

/// Every address of a row. A query finds its index only by this very expression.
pub(crate) const ADDRESSES: &str = "[local_ip, remote_ip, outside_ip, backend_ip, origin_ip]";

/// A row that is stored without these would pass for sure.
pub(crate) const MARKS: [&str; 3] = ["outside_unknown", "backend_unknown", "summary"];

/// What a row of `hourly` spans.
pub(crate) const HOUR_MILLIS: i64 = 3_600_000;

pub(crate) struct Table<Row> {
    pub(crate) name: &'static str,
    pub(crate) columns: Vec<Column<Row>>,
}

/// The node that wrote a row, and which of the histories that a node of that name has had.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    pub(crate) node: Arc<str>,
    pub(crate) history: u64,
}

pub(crate) struct FlowRow {
    pub(crate) origin: Origin,
    pub(crate) sealed: Sealed,
    /// It only says that a silent connection is still open.
    pub(crate) is_heartbeat: bool,
    /// The owner's and the peer's, as JSON.
    pub(crate) identities: [Arc<str>; 2],
}

pub(crate) struct HourRow {
    pub(crate) origin: Origin,
    pub(crate) hour: Timestamp,
    pub(crate) pair: Pair,
    pub(crate) charge: Charge,
    pub(crate) traffic: Traffic,
    pub(crate) seq: u64,
}

pub(crate) struct CoverageRow {
    pub(crate) origin: Origin,
    pub(crate) note: Note,
    pub(crate) written: Timestamp,
    pub(crate) seq: u64,
}

/// What a node says of a span of time.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Note {
    /// One of those in `docs/clickhouse.md`.
    pub(crate) kind: &'static str,
    pub(crate) since: Timestamp,
    pub(crate) until: Timestamp,
    /// A gap's reason, the address, or the node that is named, which is empty for any other.
    pub(crate) detail: String,
    /// The node's own address behind a public one.
    pub(crate) inside: String,
}

impl Note {
    pub(crate) fn of(kind: &'static str, since: Timestamp, until: Timestamp) -> Self {
        Self { kind, since, until, detail: String::new(), inside: String::new() }
    }
}

/// The record's fields, with the columns that only a row has in their released places among them.
pub(crate) static FLOWS: LazyLock<Table<FlowRow>> = LazyLock::new(|| {
    let rising = |name, value: fn(&FlowRow) -> u64| {
        Column::new(name, Type::UInt64, move |row| Cell::Number(value(row))).rising()
    };
    let flag = |name, value: fn(&FlowRow) -> bool| {
        Column::new(name, Type::Bool, move |row| Cell::Number(value(row).into()))
    };
    let time = |name, value: fn(&FlowRow) -> Timestamp| {
        Column::new(name, Type::Time, move |row| Cell::Time(value(row)))
    };
    let mut columns = Vec::new();
    for (name, field) in Export::ClickHouse.fields() {
        columns.push(record_column(name, *field));
        columns.extend(match name.as_str() {
            "node" => {
                vec![
                    rising("history", |row| row.origin.history),
                    rising("seq", |row| row.sealed.interval.seq),
                ]
            }
            "id" => vec![
                flag("first", |row| row.sealed.is_first),
                flag("final", |row| row.sealed.interval.is_final),
                flag("heartbeat", |row| row.is_heartbeat),
            ],
            "end" => vec![
                time("last_seen", |row| row.sealed.last_seen),
                time("earliest", |row| row.sealed.earliest),
                time("latest", |row| row.sealed.latest),
            ],
            "tunnel" => vec![flag("counted", |row| row.record().counts.is_some())],
            _ => Vec::new(),
        });
    }
    Table { name: "flows", columns }
});

fn record_column(name: &str, field: Field) -> Column<FlowRow> {
    let kind = column_type(field);
    let column = match field {
        Field::Column(model::Column::Node) => text(name, |row: &FlowRow| &row.origin.node),
        Field::Party(role) => text(name, move |row: &FlowRow| &row.identities[role as usize]),
        _ => Column::new(name, kind, move |row: &FlowRow| match (field.get(row.record()), kind) {
            (export::Cell::Flag(flag), _) => Cell::Number(flag.into()),
            (export::Cell::Number(number) | export::Cell::Id(model::FlowId(number)), _) => {
                Cell::Number(number)
            }
            (export::Cell::Time(time), _) => Cell::Time(time),
            (export::Cell::Address(ip), _) => Cell::Address(Some(ip)),
            (export::Cell::Text(text), _) => Cell::Text(text),
            (_, Type::Text) => Cell::Text("".into()),
            (_, Type::Address) => Cell::Address(None),
            _ => Cell::Number(0),
        }),
    };
    if field.value_type() == model::Type::Id { column.rising() } else { column }
}

fn column_type(field: Field) -> Type {
    let holds = |number: u64| field.set(&mut Record::blank(), &Value::Number(number)).is_some();
    match field.value_type() {
        model::Type::Flag => Type::Bool,
        model::Type::Number | model::Type::Id if holds(1 << 32) => Type::UInt64,
        model::Type::Number | model::Type::Id if holds(1 << 16) => Type::UInt32,
        model::Type::Number | model::Type::Id => Type::UInt16,
        model::Type::Time => Type::Time,
        model::Type::Address => Type::Address,
        model::Type::Word | model::Type::Text | model::Type::Party => Type::Text,
    }
}

pub(crate) static HOURLY: LazyLock<Table<HourRow>> = LazyLock::new(|| {
    let number =
        |name, kind, value: fn(&HourRow) -> u64| Column::new(name, kind, move |row| Cell::Number(value(row)));
    let mut columns = vec![
        Column::new("hour", Type::Hour, |row: &HourRow| Cell::Time(row.hour)),
        text("node", |row: &HourRow| &row.origin.node),
        number("history", Type::UInt64, |row| row.origin.history).rising(),
    ];
    for (side, prefix) in ["src", "dst"].into_iter().enumerate() {
        columns.extend([
            text(format!("{prefix}_kind"), move |row: &HourRow| row.pair[side].kind.name()),
            text(format!("{prefix}_namespace"), move |row: &HourRow| &row.pair[side].namespace),
            text(format!("{prefix}_workload"), move |row: &HourRow| &row.pair[side].name),
            text(format!("{prefix}_zone"), move |row: &HourRow| &row.pair[side].zone),
            text(format!("{prefix}_region"), move |row: &HourRow| &row.pair[side].region),
        ]);
    }
    columns.extend([
        text("locality", |row: &HourRow| row.charge.locality.map_or("", |locality| locality.name())),
        text("direction", |row: &HourRow| row.charge.direction.name()),
        number("received", Type::Bool, |row| row.charge.is_received.into()),
        number("has_workload", Type::Bool, |row| row.charge.has_workload.into()),
        number("bytes", Type::Merged("sum"), |row| row.traffic.bytes),
        number("packets", Type::Merged("sum"), |row| row.traffic.packets),
        number("connections", Type::Merged("sum"), |row| row.traffic.connections),
        number("seq", Type::Merged("max"), |row| row.seq),
    ]);
    Table { name: "hourly", columns }
});

pub(crate) static COVERAGE: LazyLock<Table<CoverageRow>> = LazyLock::new(|| {
    let time = |name, value: fn(&CoverageRow) -> Timestamp| {
        Column::new(name, Type::Time, move |row| Cell::Time(value(row)))
    };
    let columns = vec![
        text("kind", |row: &CoverageRow| row.note.kind),
        text("node", |row: &CoverageRow| &row.origin.node),
        Column::new("history", Type::UInt64, |row: &CoverageRow| Cell::Number(row.origin.history)),
        time("since", |row| row.note.since),
        time("until", |row| row.note.until),
        text("detail", |row: &CoverageRow| &row.note.detail),
        text("inside", |row: &CoverageRow| &row.note.inside),
        time("written", |row| row.written),
        Column::new("seq", Type::UInt64, |row: &CoverageRow| Cell::Number(row.seq)),
    ];
    Table { name: "coverage", columns }
});

pub(crate) const ENDS: [&str; 5] = ["local", "remote", "outside", "backend", "origin"];

fn text<Row>(name: impl Into<String>, value: impl Fn(&Row) -> &str + Send + Sync + 'static) -> Column<Row> {
    Column::new(name, Type::Text, move |row| Cell::Text(value(row).into()))
}

impl FlowRow {
    fn record(&self) -> &Record {
        &self.sealed.interval.record
    }
}

/// The last columns of `flows`, from the [`MARKS`] on. A table may lack them, since an agent's user may not be allowed
/// to add them, and a hub may be upgraded first. Readers and inserts then do without.
pub(crate) fn added_fields() -> impl Iterator<Item = &'static (String, Field)> {
    Export::ClickHouse.fields().iter().skip_while(|(name, _)| name != MARKS[0])
}

pub(crate) fn is_added(column: &str) -> bool {
    added_fields().any(|(name, _)| name == column)
}

/// Reads each of the [`added_fields`] as `added_NAME`. In a table that lacks one, `COLUMNS` gives nothing.
pub(crate) fn read_added() -> String {
    let read = |(name, field): &(String, Field)| {
        format!("tupleElement(tuple(COLUMNS('^{name}$'), {}), 1) AS added_{name}", empty(*field))
    };
    Vec::from_iter(added_fields().map(read)).join(", ")
}

/// What a column holds where its value is unknown, in SQL.
pub(crate) fn empty(field: Field) -> &'static str {
    match column_type(field) {
        Type::Text => "''",
        Type::Bool => "false",
        Type::Time => "toDateTime64(0, 3, 'UTC')",
        Type::Address => "toIPv6('::')",
        _ => "0",
    }
}

/// The fields of a party that have columns, such as `peer_name`.
pub(crate) fn party_fields() -> impl Iterator<Item = PartyField> {
    Export::ClickHouse.fields().iter().filter_map(|(_, field)| match field {
        Field::OfParty(Role::Peer, field) => Some(*field),
        _ => None,
    })
}

/// Whether a row has a value in an added column for which `is_lacking`.
pub(crate) fn needs(sealed: &Sealed, is_lacking: impl Fn(&str) -> bool) -> bool {
    added_fields().any(|(name, field)| is_lacking(name) && field.get(&sealed.interval.record).applies())
}

impl<Row> Table<Row> {
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|column| column.name.as_str())
    }
}
