//! Joins rows into connections in SQL.

use std::time::Duration;

use podwire_model::{Column, Counts, Merge, Window};

use crate::server::Row;
use crate::sql::view::RecordSql;
use crate::sql::{Query, filter, included, scope, share};
use crate::tables::{FLOWS, is_added, read_added};

/// An open connection has a row in every span this long: twice `notes::REFRESH`, and some slack.
pub(super) const LOOK_BACK: Duration = Duration::from_secs(3600);
pub(crate) const COUNTS: [&str; 4] = ["tx_bytes", "rx_bytes", "tx_packets", "rx_packets"];
/// A connection's counts by their times, and then the connection itself at its start.
const PIECES: &str = "arrayPushBack(
    groupArrayIf((r.last_seen, r.tx_bytes, r.rx_bytes, r.tx_packets, r.rx_packets, false, r.added_retransmits, r.added_rtt_us), r.is_counted),
    (min(r.start), 0, 0, 0, 0, true, 0, 0)) AS pieces";
const ONE_ROWS_PIECES: &str = "[(r.last_seen, tx_bytes, rx_bytes, tx_packets, rx_packets, false, retransmits, rtt_us), (r.start, 0, 0, 0, 0, true, 0, 0)] AS pieces";

pub(super) struct Connections;

impl Connections {
    /// A subquery: the connections that lived in `window` and are included, with their counts inside it.
    /// A total that [needs their rows](share::needs_rows) has their [`PIECES`] too.
    pub(super) fn filtered(window: Window, asked: &podwire_model::Query, query: &mut Query) -> String {
        let (filter, visible) = (&asked.filter, &asked.scope);
        let in_pieces = share::needs_rows(asked);
        let (since, until) = (query.time(window.since), query.time(window.until));
        // Most connections are one row, and those need no joining.
        let rows = format!(
            "{} AND NOT (first AND final AND latest < {since} AND latest < earliest + INTERVAL 1 MINUTE)",
            Self::range(window, query)
        );
        let wanted = included(asked, &RecordSql::stored(), query);
        // The latest names decide, but only a connection of which some row passes can pass. A filter is about what
        // the caller may see, which the rows are not yet.
        let may_pass = match visible.is_everything() {
            true => Some(filter.without(filter::reads_an_added_column))
                .filter(|it| !it.is_empty())
                .map(|it| filter::matches(&it, &RecordSql::stored(), query)),
            false => Some(scope::shows(visible, "owner_namespace", query)),
        };
        let rows = match may_pass {
            Some(may_pass) => {
                format!(
                    "{rows} AND (node, id) GLOBAL IN (SELECT node, id FROM flows WHERE {rows} AND {may_pass})"
                )
            }
            None => rows,
        };
        let counted = format!("last_seen >= {since} AND last_seen < {until}");
        let several = format!("(SELECT node, id FROM flows WHERE {rows} AND NOT (first AND final))");
        let joined = format!(
            "({} UNION ALL {})",
            Self::joined_with(
                &format!("{rows} AND (node, id) GLOBAL IN {several}"),
                &counted,
                in_pieces.then_some(PIECES)
            ),
            Self::single(
                &format!("{rows} AND (node, id) GLOBAL NOT IN {several}"),
                &counted,
                in_pieces.then_some(ONE_ROWS_PIECES)
            )
        );
        let joined = scope::redacted(joined, visible, query);
        format!(
            "(SELECT * FROM {joined} WHERE {wanted} AND (latest >= {since} OR (NOT final AND (node, history) GLOBAL IN ({}))))",
            Self::exporting("node, history", window, query)
        )
    }

    /// The rows of the connections that may have lived in `window`, from an hour before it on.
    pub(super) fn range(window: Window, query: &mut Query) -> String {
        format!(
            "latest >= {} AND earliest < {}",
            query.time(window.since - LOOK_BACK),
            query.time(window.until)
        )
    }

    /// A subquery: these columns of the histories that were exporting in `window`, or have since.
    pub(super) fn exporting(columns: &str, window: Window, query: &mut Query) -> String {
        let (since, until) = (query.time(window.since), query.time(window.until));
        format!(
            "SELECT {columns} FROM coverage WHERE kind = 'covered' AND since < {until} AND greatest(written, until) >= {since}"
        )
    }

    /// A subquery with the columns of `flows`, and one row for each connection: its latest, with the sum of the
    /// counts that are `counted`. `first_seen` is its first row's `last_seen`, or zero if that is not among `rows`.
    /// The server works out only the columns that are used.
    pub(super) fn joined(rows: &str, counted: &str) -> String {
        Self::joined_with(rows, counted, None)
    }

    fn joined_with(rows: &str, counted: &str, more: Option<&str>) -> String {
        let column = |name: &str| match name {
            "node" | "id" => name.to_owned(),
            "earliest" => "min(r.earliest) AS earliest".to_owned(),
            // Heartbeats, and a final row that follows them, may be later than the end.
            "latest" => {
                "if(argMax(r.final, r.seq * 2 + r.heartbeat), max(greatest(r.start, r.end, r.last_seen)),
                            max(r.latest)) AS latest"
                    .to_owned()
            }
            "counted" => "max(r.counted) AS counted".to_owned(),
            _ if is_summed(name) => format!("sumIf({}, r.is_counted) AS {name}", stored(name)),
            // With a tuple in the place of this number, the server takes six times as long.
            _ => format!("argMax({}, r.seq * 2 + r.heartbeat) AS `{name}`", stored(name)),
        };
        let columns: Vec<_> = FLOWS.names().map(column).chain(more.map(str::to_owned)).collect();
        format!(
            "(SELECT {}, maxIf(r.last_seen, r.first) AS first_seen
              FROM (SELECT *, {}, {counted} AS is_counted FROM flows WHERE {rows}) AS r GROUP BY node, id)",
            columns.join(", "),
            read_added()
        )
    }

    /// The same for connections of one row each.
    fn single(rows: &str, counted: &str, more: Option<&str>) -> String {
        let column = |name: &str| match is_summed(name) {
            true => format!("if({counted}, {}, 0) AS {name}", stored(name)),
            false if is_added(name) => format!("{} AS `{name}`", stored(name)),
            false => format!("`{name}`"),
        };
        let columns: Vec<_> = FLOWS.names().map(column).chain(more.map(str::to_owned)).collect();
        format!(
            "(SELECT {}, last_seen AS first_seen FROM (SELECT *, {} FROM flows WHERE {rows}) AS r)",
            columns.join(", "),
            read_added()
        )
    }
}

/// A column of the rows `r`, which have been given [`read_added`].
fn stored(name: &str) -> String {
    if is_added(name) { format!("r.added_{name}") } else { format!("r.`{name}`") }
}

fn is_summed(name: &str) -> bool {
    Column::ALL.iter().any(|column| column.merge() == Merge::Sum && column.name() == name)
}

/// In the order of [`COUNTS`], and then the retransmits.
pub(crate) fn counts(row: &mut Row) -> Option<Counts> {
    Some(Counts {
        tx_bytes: row.number()?,
        rx_bytes: row.number()?,
        tx_packets: row.number()?,
        rx_packets: row.number()?,
        retransmits: row.number()?,
    })
}
