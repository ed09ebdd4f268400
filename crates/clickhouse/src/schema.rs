//! Makes the tables that are missing, and adds the columns that an earlier release did not have.

use std::collections::HashMap;
use std::time::Duration;

use podwire_export::Failure;

use crate::native::Type;
use crate::server::{ACCESS_DENIED, Row, Server, code};
use crate::sql::Query;
use crate::storage::Storage;
use crate::tables::{ADDRESSES, COVERAGE, FLOWS, HOURLY, Table, is_added};

/// Earlier ones lack deduplication tokens, or the SQL of the queries.
const OLDEST_VERSION: (u32, u32) = (24, 3);
/// Thirteen months, so that a month can be compared with the same of last year.
const HOURLY_DAYS: u64 = 400;
/// In each table's comment. It rises only when an earlier release must stop writing; a new column needs no rise.
const FORMAT: u32 = 1;
const FORMAT_IS: &str = "podwire format ";
const DEDUPLICATION: &str = "non_replicated_deduplication_window = 10000";

struct Definition {
    name: &'static str,
    /// Each name, with the rest of its line.
    columns: Vec<(&'static str, String)>,
    create: String,
}

/// The statements that make the database, for an operator to adapt.
pub fn schema(database: &str, ttl: Duration) -> String {
    let tables = definitions(database, ttl).map(|table| table.create);
    [create_database(database)].into_iter().chain(tables).collect::<Vec<_>>().join(";\n\n") + ";\n"
}

/// The tables as they were found.
#[derive(Default)]
pub(crate) struct Layout {
    pub(crate) version: (u32, u32),
    pub(crate) tables: Vec<(String, Storage)>,
    /// The TTL of each table that has one in days, or none at all.
    pub(crate) days: HashMap<String, u32>,
    /// The columns that `flows` is without, and why.
    pub(crate) lacking: Option<(Vec<&'static str>, Failure)>,
}

struct Found {
    name: String,
    engine: String,
    columns: Vec<String>,
    format: Option<u32>,
    days: Option<u32>,
}

impl Layout {
    pub(crate) fn lacks(&self, column: &str) -> bool {
        self.lacking.as_ref().is_some_and(|(names, _)| names.contains(&column))
    }

    pub(crate) fn storage(&self, table: &str) -> Storage {
        self.tables.iter().find(|(name, _)| name == table).map_or(Storage::Front, |(_, storage)| *storage)
    }
}

/// Changes nothing, and needs no right to, where the tables have every column. It does without the later
/// columns of `flows` if they cannot be added.
pub(crate) async fn prepare(server: &Server, ttl: Duration) -> Result<Layout, Failure> {
    let version = check_version(server).await?;
    let (tables, mut found) = (definitions(server.database(), ttl), find(server).await?);
    if found.len() < tables.len() {
        create(server, &tables, &found).await.map_err(|failure| match code(&failure.problem) {
            Some(ACCESS_DENIED) => Failure {
                fix: format!("run the SQL of `podwire clickhouse-schema --database {}`", server.database()),
                ..failure
            },
            _ => failure,
        })?;
        // ClickHouse Cloud gives them engines of its own.
        found = find(server).await?;
    }
    let mut layout = Layout { version, ..Layout::default() };
    for found in found {
        let columns = tables.iter().filter(|table| table.name == found.name).flat_map(|table| &table.columns);
        let missing: Vec<_> =
            columns.filter(|(name, _)| !found.columns.iter().any(|it| it == name)).collect();
        match add_columns(server, &found, &missing).await {
            Err(failure) if found.name == FLOWS.name && missing.iter().all(|(name, _)| is_added(name)) => {
                layout.lacking = Some((missing.iter().map(|(name, _)| *name).collect(), failure));
            }
            added => added?,
        }
        layout.days.extend(found.days.map(|days| (found.name.clone(), days)));
        layout.tables.push((found.name, Storage::of(&found.engine)));
    }
    Ok(layout)
}

async fn find(server: &Server) -> Result<Vec<Found>, Failure> {
    let (database, mut query) = (server.database(), Query::without_database());
    query.text = format!(
        "SELECT table, engine, groupArray(c.name), about, any(engine_full) FROM system.columns AS c
         JOIN (SELECT name AS table, engine, engine_full, comment AS about FROM system.tables WHERE database = {0}) AS t USING table
         WHERE database = {0} AND table IN ('flows', 'hourly', 'coverage') GROUP BY table, engine, about",
        query.text_parameter(database)
    );
    let read = |row: &mut Row| {
        Some(Found {
            name: row.text()?,
            engine: row.text()?,
            columns: serde_json::from_value(row.value()?).ok()?,
            format: row.text()?.strip_prefix(FORMAT_IS).and_then(|format| format.parse().ok()),
            days: least_days(&row.text()?),
        })
    };
    let found = server.select_all(&query, read).await?;
    if let Some(later) = found.iter().filter_map(|table| table.format).max().filter(|format| *format > FORMAT)
    {
        let problem =
            format!("the tables of {database} have format {later}, and this podwire writes {FORMAT}");
        return Err(Failure::new(problem, "upgrade podwire; records wait until then"));
    }
    Ok(found)
}

/// From a table's `engine_full`. `None` if it cannot be told.
fn least_days(engine: &str) -> Option<u32> {
    let days = |interval: &str| interval.strip_prefix("Day(")?.split_once(')')?.0.parse().ok();
    match engine.split_once(" TTL ") {
        Some((_, ttl)) => ttl.split("toInterval").skip(1).map(days).min()?,
        None => engine.contains("MergeTree").then_some(u32::MAX),
    }
}

async fn create(server: &Server, tables: &[Definition], found: &[Found]) -> Result<(), Failure> {
    let (database, mut query) = (server.database(), Query::without_database());
    query.text = format!("SELECT name FROM system.databases WHERE name = {}", query.text_parameter(database));
    if found.is_empty() && server.select_all(&query, |row| row.text()).await?.is_empty() {
        server.execute(&create_database(database), &[]).await?;
    }
    for table in tables.iter().filter(|table| found.iter().all(|found| found.name != table.name)) {
        server.execute(&table.create, &[]).await?;
        tracing::info!("made the table {database}.{} in ClickHouse", table.name);
    }
    Ok(())
}

async fn add_columns(server: &Server, table: &Found, missing: &[&(&str, String)]) -> Result<(), Failure> {
    if missing.is_empty() {
        return Ok(());
    }
    let (database, Found { name, engine, .. }) = (server.database(), table);
    let additions: Vec<_> =
        missing.iter().map(|(name, rest)| format!("ADD COLUMN IF NOT EXISTS `{name}` {rest}")).collect();
    let alter = format!("ALTER TABLE `{database}`.{name} {}", additions.join(", "));
    if Storage::of(engine) == Storage::Front {
        let problem = format!("{database}.{name} lacks columns, and is a {engine} in front of other tables");
        return Err(Failure::new(problem, format!("run this on those and then on it: {alter}")));
    }
    server.execute(&alter, &[]).await.map_err(|failure| {
        let problem = format!("{database}.{name} lacks columns, and {}", failure.problem);
        Failure::new(problem, format!("run this: {alter}"))
    })?;
    tracing::info!("added columns to {database}.{name} in ClickHouse");
    Ok(())
}

async fn check_version(server: &Server) -> Result<(u32, u32), Failure> {
    let text = server.version().await?;
    let mut numbers = text.split('.').map(|number| number.parse().unwrap_or(0));
    let version = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    if version >= OLDEST_VERSION {
        return Ok(version);
    }
    let (year, month) = OLDEST_VERSION;
    Err(Failure::new(
        format!("ClickHouse at {} is version {text}", server.url().host),
        format!("upgrade it to {year}.{month} or later"),
    ))
}

fn create_database(database: &str) -> String {
    format!("CREATE DATABASE IF NOT EXISTS `{database}`")
}

fn definitions(database: &str, ttl: Duration) -> [Definition; 3] {
    let days = ttl.as_secs().div_ceil(86_400).min(3650) + 1;
    // A new column of this key also needs `MODIFY ORDER BY`, or rows that differ in it would merge.
    let hourly_key = HOURLY.columns.iter().filter(|column| !matches!(column.kind, Type::Merged(_)));
    let hourly_key: Vec<_> = hourly_key.map(|column| column.name.as_str()).collect();
    // A query wants the rows from some time on, of the connections that began before another. The
    // partitions give the first half of that, and the order gives the second.
    let flows = format!(
        "PARTITION BY toDate(latest)
ORDER BY (toStartOfHour(earliest), node, id)
TTL toDateTime(toDate(latest), 'UTC') + INTERVAL {days} DAY
SETTINGS {DEDUPLICATION}, ttl_only_drop_parts = 1"
    );
    let indexes = [
        format!("INDEX addresses {ADDRESSES} TYPE bloom_filter(0.01) GRANULARITY 1"),
        "INDEX times latest TYPE minmax GRANULARITY 1".into(),
    ];
    let hourly = format!(
        "PARTITION BY toYYYYMM(hour)
PRIMARY KEY (hour, node)
ORDER BY ({})
TTL hour + INTERVAL {} DAY
SETTINGS {DEDUPLICATION}",
        hourly_key.join(", "),
        HOURLY_DAYS.max(days)
    );
    // It outlives the rows, so that no row is ever without the gaps beside it.
    let coverage = format!(
        "ORDER BY (kind, node, history, since, detail, inside)
TTL toDateTime(written) + INTERVAL {} DAY",
        HOURLY_DAYS.max(days + 1)
    );
    [
        define(database, &FLOWS, &indexes, "MergeTree", &flows),
        define(database, &HOURLY, &[], "AggregatingMergeTree", &hourly),
        define(database, &COVERAGE, &[], "ReplacingMergeTree(written)", &coverage),
    ]
}

fn define<Row>(
    database: &str,
    table: &'static Table<Row>,
    indexes: &[String],
    engine: &'static str,
    rest: &str,
) -> Definition {
    let columns =
        table.columns.iter().map(|it| (it.name.as_str(), format!("{} CODEC({})", it.kind.name(), it.codec)));
    let columns: Vec<_> = columns.collect();
    let lines: Vec<_> = columns
        .iter()
        .map(|(name, rest)| format!("`{name}` {rest}"))
        .chain(indexes.iter().cloned())
        .collect();
    let create = format!(
        "CREATE TABLE IF NOT EXISTS `{database}`.{}\n(\n    {}\n)\nENGINE = {engine}\n{rest}\nCOMMENT '{FORMAT_IS}{FORMAT}'",
        table.name,
        lines.join(",\n    ")
    );
    Definition { name: table.name, columns, create }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_released_tables_only_gain_columns() {
        let now = schema("podwire", Duration::from_secs(30 * 86_400));
        let is_added = |line: &&str| line.split('`').nth(1).is_some_and(is_added);
        let released = include_str!("../tests/fleet/format-1.sql");
        assert_eq!(
            Vec::from_iter(now.lines().filter(|line| !is_added(line))),
            Vec::from_iter(released.lines())
        );
    }
}
