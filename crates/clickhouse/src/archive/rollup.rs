//! The whole hours of a bill, from `hourly`.

use std::time::Duration;

use podwire_export::Failure;
use podwire_model::{Field, GroupBy, Grouping, Timestamp, Window};

use super::Archive;
use super::connections::Connections;
use crate::server::Row;
use crate::sql::Query;
use crate::tables::HOUR_MILLIS;

pub(super) struct Rollup {
    /// In order, and not empty.
    pub(super) hours: Vec<Window>,
    groups: Vec<String>,
}

impl Archive {
    /// For a total of everything. `None` if it is no bill, or `hourly` would give other sums than `flows`.
    ///
    /// Other totals stay with `flows`, where a name that came late holds for all of its connection.
    pub(super) async fn rollup(&self, window: Window, by: &GroupBy) -> Result<Option<Rollup>, Failure> {
        let is_a_bill = by.groupings().any(|it| matches!(it, Grouping::Field(Field::Locality)));
        let Some(groups) = by.groupings().map(column).collect::<Option<Vec<_>>>().filter(|_| is_a_bill)
        else {
            return Ok(None);
        };
        let down = |millis: i64| Timestamp::from_millis(millis / HOUR_MILLIS * HOUR_MILLIS);
        let whole = Window {
            since: down(window.since.millis() + HOUR_MILLIS - 1),
            until: down(window.until.millis()),
        };
        if whole.since >= whole.until {
            return Ok(None);
        }
        let mut query = Query::default();
        let reach = Connections::exporting("node", window, &mut query);
        let last_loss = last_loss(whole, &mut query);
        let unsummed = format!(
            "FROM coverage WHERE kind = 'unsummed' AND since >= {} AND since < {}
             AND since >= (SELECT toStartOfHour(min(latest)) FROM flows)",
            query.time(whole.since),
            query.time(whole.until),
        );
        // An agent leaves to each node that it names what that node sent.
        query.text = format!(
            "SELECT (SELECT toUInt64(min(hour)) * 1000 FROM hourly), ({last_loss}),
                    (SELECT count() FROM coverage WHERE kind = 'named' AND since >= {} AND since < {}
                     AND if(detail = '', (SELECT uniqExact(node) FROM ({reach})) < 2, detail GLOBAL NOT IN ({reach}))),
                    (SELECT toUnixTimestamp64Milli(min(since)) {unsummed}),
                    (SELECT toUnixTimestamp64Milli(max(since)) {unsummed})",
            query.time(whole.since),
            query.time(whole.until),
        );
        let read = |row: &mut Row| Some((row.time()?, row.time()?, row.flag()?, [row.time()?, row.time()?]));
        let facts = self.server.select_all(&query, read).await?.pop();
        let usable =
            facts.filter(|(oldest, _, names_a_stranger, _)| oldest.millis() > 0 && !names_a_stranger);
        let Some((oldest, last_loss, _, [first_unsummed, last_unsummed])) = usable else { return Ok(None) };
        let after = |time: Timestamp| down(time.millis() + HOUR_MILLIS);
        // The table may have been emptied during either hour.
        let since = whole.since.max(after(oldest.max(last_loss)));
        let mut hours = vec![
            Window { since, until: first_unsummed },
            Window { since: since.max(after(last_unsummed)), ..whole },
        ];
        hours.retain(|hours| hours.since < hours.until);
        Ok((!hours.is_empty()).then_some(Rollup { hours, groups }))
    }
}

/// A query for the time up to which rows of `whole` may be gone, or zero. A node has lost some if its first hour is
/// not there, and then it has lost all before its oldest. One that is behind makes the table as a whole look older.
fn last_loss(whole: Window, query: &mut Query) -> String {
    let firsts = format!(
        "SELECT toDateTime(min(since), 'UTC') AS hour, node FROM coverage WHERE kind = 'hour' AND since < {} GROUP BY node",
        query.time(whole.until)
    );
    let losers = format!(
        "SELECT node FROM ({firsts})
         WHERE (hour, node) GLOBAL NOT IN (SELECT hour, node FROM hourly WHERE (hour, node) GLOBAL IN ({firsts}))"
    );
    format!(
        "SELECT max(oldest) * 1000 FROM (
             SELECT min(time) AS oldest FROM (
                 SELECT node, toUInt64(min(hour)) AS time FROM hourly
                 WHERE node GLOBAL IN ({losers}) AND hour >= {} GROUP BY node
                 UNION ALL SELECT node, toUInt64(toDateTime(max(written))) AS time FROM coverage
                 WHERE kind = 'covered' AND node GLOBAL IN ({losers}) GROUP BY node)
             GROUP BY node)",
        query.time(whole.since - Duration::from_millis(HOUR_MILLIS.unsigned_abs()))
    )
}

impl Rollup {
    /// A subquery like that of `share::shares`.
    pub(super) fn shares(&self, hours: Window) -> (String, Query) {
        let mut query = Query::default();
        let groups =
            self.groups.iter().enumerate().map(|(place, text)| format!("nullIf({text}, '') AS g{place}"));
        let shares = format!(
            "(SELECT bytes AS tx_bytes, bytes AS rx_bytes, packets AS tx_packets, packets AS rx_packets,
                     NOT received AS sends, received AS receives, false AS is_turned, connections AS connects, true AS is_whole,
                     received AND src_kind = 'unknown' AS is_unplaced, {}
              FROM hourly WHERE hour >= {} AND hour < {})",
            groups.collect::<Vec<_>>().join(", "),
            query.time(hours.since),
            query.time(hours.until),
        );
        (shares, query)
    }
}

fn column(grouping: &Grouping) -> Option<String> {
    let payers = |name| format!("if(received, dst_{name}, src_{name})");
    let peers = |name| format!("if(received, src_{name}, dst_{name})");
    let Grouping::Field(field) = grouping else { return None };
    Some(match field {
        Field::Locality | Field::Direction => field.name().to_owned(),
        Field::Kind | Field::Namespace | Field::Zone | Field::Region => payers(field.name()),
        Field::Workload => format!("if(has_workload, {}, '')", payers("workload")),
        Field::PeerKind => peers("kind"),
        Field::PeerNamespace => peers("namespace"),
        Field::PeerZone => peers("zone"),
        Field::PeerRegion => peers("region"),
        _ => return None,
    })
}
