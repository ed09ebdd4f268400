//! Makes the tables that are missing, and adds the columns that an earlier release did not have.

use std::time::Duration;

use podwire_export::Failure;

use crate::native::Type;
use crate::server::Server;
use crate::sql::Query;
use crate::tables::{ADDRESSES, COVERAGE, FLOWS, HOURLY, MARKS, Table};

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
    engine: &'static str,
    /// Each name, with the rest of its line.
    columns: Vec<(&'static str, String)>,
    create: String,
}

/// The statements that make the database, for an operator to adapt.
pub fn schema(database: &str, ttl: Duration) -> String {
    let tables = definitions(database, ttl).map(|table| table.create);
    [create_database(database)].into_iter().chain(tables).collect::<Vec<_>>().join(";\n\n") + ";\n"
}

/// Changes nothing, and needs no right to, where the tables have every column. Unless it `needs_marks`, it
/// does without those if they cannot be added.
pub(crate) async fn prepare(server: &Server, ttl: Duration, needs_marks: bool) -> Result<(), Failure> {
    check_version(server).await?;
    let (database, mut query) = (server.database(), Query::without_database());
    query.text = format!(
        "SELECT table, engine, groupArray(c.name), about FROM system.columns AS c
         JOIN (SELECT name AS table, engine, comment AS about FROM system.tables WHERE database = {0}) AS t USING table
         WHERE database = {0} AND table IN ('flows', 'hourly', 'coverage') GROUP BY table, engine, about",
        query.text_parameter(database)
    );
    let found =
        server.select_all(&query, |row| Some((row.text()?, row.text()?, row.value()?, row.text()?))).await?;
    let format = found.iter().filter_map(|(.., about)| about.strip_prefix(FORMAT_IS)?.parse().ok()).max();
    if let Some(later) = format.filter(|format: &u32| *format > FORMAT) {
        let problem =
            format!("the tables of {database} have format {later}, and this podwire writes {FORMAT}");
        return Err(Failure::new(problem, "upgrade podwire; records wait until then"));
    }
    let mut query = Query::without_database();
    query.text = format!("SELECT name FROM system.databases WHERE name = {}", query.text_parameter(database));
    if found.is_empty() && server.select_all(&query, |row| row.text()).await?.is_empty() {
        server.execute(&create_database(database)).await?;
    }
    for table in definitions(database, ttl) {
        let Some((_, engine, columns, _)) = found.iter().find(|(name, ..)| name == table.name) else {
            server.execute(&table.create).await?;
            tracing::info!("made the table {database}.{} in ClickHouse", table.name);
            continue;
        };
        let has = |name: &str| columns.as_array().is_some_and(|columns| columns.iter().any(|it| it == name));
        let missing = table.columns.iter().filter(|(name, _)| !has(name));
        let can_wait = !needs_marks && missing.clone().all(|(name, _)| MARKS.contains(name));
        let additions: Vec<_> =
            missing.map(|(name, rest)| format!("ADD COLUMN IF NOT EXISTS `{name}` {rest}")).collect();
        if additions.is_empty() {
            continue;
        }
        let alter = format!("ALTER TABLE `{database}`.{} {}", table.name, additions.join(", "));
        let altered = if engine == table.engine {
            server.execute(&alter).await
        } else {
            let problem = format!(
                "{database}.{} lacks columns, and is a {engine} that podwire did not make",
                table.name
            );
            Err(Failure::new(problem, format!("run this on it and on any table behind it: {alter}")))
        };
        match altered {
            Ok(()) => tracing::info!("added columns to {database}.{} in ClickHouse", table.name),
            Err(failure) if can_wait => {
                tracing::warn!("going on until a record needs the new columns of ClickHouse: {failure}");
            }
            Err(failure) => return Err(failure),
        }
    }
    Ok(())
}

async fn check_version(server: &Server) -> Result<(), Failure> {
    let version = server.version().await?;
    let mut numbers = version.split('.').map(|number| number.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= OLDEST_VERSION {
        return Ok(());
    }
    let (year, month) = OLDEST_VERSION;
    Err(Failure::new(
        format!("ClickHouse at {} is version {version}", server.url().host),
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
    Definition { name: table.name, engine: engine.split('(').next().unwrap_or(engine), columns, create }
}
