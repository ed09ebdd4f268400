//! One reading of a window of the history. Its source adds up the first screen, and only an opened row takes records.

use std::collections::HashMap;
use std::time::Duration;

use podwire_api::{Client, Event, Search};
use podwire_insight::Covered;
use podwire_model::{Attribute, Condition, Field, Filter, Gap, Kind, Query, Side, Total, Window};

use super::meter::{Meter, OTHERS, Traffic};
use super::rows::{Row, fields_of, group_named};
use super::view::Subject;
use crate::args::TopBy;
use crate::time;

pub(super) async fn read(
    client: &Client,
    window: Window,
    subject: &Subject,
) -> anyhow::Result<(Meter, Covered)> {
    let coverage = client.coverage(window).await?;
    let (mut search, since) = (Search::new(client.clone(), coverage.window), coverage.window.since);
    let averaged = from_its_beginning(Covered::new(coverage.window, coverage.gaps, time::now())).window;
    let mut meter = Meter::of_the_past(averaged.until.since(averaged.since));
    if let Some((_, narrowing)) = &subject.opened {
        let each = |event| {
            if let Event::Record(record) = event {
                meter.add_record(record, averaged);
            }
        };
        search
            .ask(Query { filter: narrowed(&subject.filter, narrowing.clone()), ..Query::default() }, each)
            .await?;
    } else {
        // A DNS name counts both directions, as it does under a filter by name.
        let named =
            Condition::new(Attribute::Fqdn, Side::Either, "*").ok().filter(|_| subject.by == TopBy::Dns);
        let filter = narrowed(&subject.filter, named);
        let by = Vec::from_iter(fields_of(subject.by).iter().map(|field| field.name())).join(",");
        let totals = search.totals(filter.clone(), by.parse()?).await?;
        // A total has all the connections of its window. Those that are not new were there in its first minute.
        let mut first = Search::new(client.clone(), Window { since, until: since + Duration::from_secs(60) });
        let mut older = first.totals(filter, format!("{by},time:1m").parse()?).await?;
        older.retain(|total| {
            text(total, "time").and_then(|time| time.parse().ok()).is_some_and(|time| since > time)
        });
        meter.set_groups(groups(subject.by, &totals, &older));
    }
    meter.namespaces = search.namespaces;
    Ok((meter, from_its_beginning(Covered::new(search.window, search.gaps, averaged.until))))
}

/// A young history would otherwise be averaged with the time before it.
fn from_its_beginning(Covered { window, gaps }: Covered) -> Covered {
    let before = gaps.iter().find(|gap| gap.reason == Gap::BEFORE_HISTORY && gap.to < window.until);
    Covered::new(Window { since: before.map_or(window.since, |gap| gap.to), ..window }, gaps, window.until)
}

/// Leaves `filter` as it is where `condition` would not just be one more that must hold.
fn narrowed(filter: &Filter, condition: Option<Condition>) -> Filter {
    let mut narrower = filter.clone();
    condition.into_iter().for_each(|condition| narrower.add(condition));
    let naming = |filter: &Filter| filter.clauses().iter().filter(|clause| clause.names_workload()).count();
    let is_own_flag = narrower.clauses().len() > filter.clauses().len();
    if is_own_flag && (naming(filter) == 0 || naming(filter) == naming(&narrower)) {
        narrower
    } else {
        filter.clone()
    }
}

fn groups(by: TopBy, totals: &[Total], older: &[Total]) -> Vec<Row> {
    let name = |total: &Total| match total.overflow {
        true => Some(OTHERS.to_owned()),
        false => group_named(by, |field| value(total, field)),
    };
    let mut rows = HashMap::new();
    for (name, total) in totals.iter().filter_map(|total| Some((name(total)?, total))) {
        let row = rows.entry(name).or_insert_with_key(|name| Row {
            narrowing: narrowing(by, total),
            ..Row::new(name.clone(), Traffic::default())
        });
        let [sent, received, opened] =
            [total.sum.tx_bytes, total.sum.rx_bytes, total.sum.connections].map(|it| it as f64);
        row.rate += Traffic { sent, received, opened };
    }
    for total in older {
        if let Some(row) = name(total).and_then(|name| rows.get_mut(&name)) {
            row.rate.opened = (row.rate.opened - total.sum.connections as f64).max(0.0);
        }
    }
    rows.into_values().filter(|row| row.rate != Traffic::default()).collect()
}

/// A condition that holds for all of a group's records, and for few others.
fn narrowing(by: TopBy, total: &Total) -> Option<Condition> {
    let is_pod = |kind| value(total, kind).as_deref() == Some(Kind::Pod.name());
    let (attribute, name) = match by {
        TopBy::Workload if let Some(workload) = value(total, Field::Workload) => {
            (Attribute::Workload, workload)
        }
        TopBy::Dns => (Attribute::Fqdn, value(total, Field::Dns)?),
        TopBy::Peer if is_pod(Field::PeerKind) => {
            (Attribute::Pod, value(total, Field::Peer).filter(|name| !name.ends_with('*'))?)
        }
        TopBy::Peer if value(total, Field::PeerKind)? == Kind::External.name() => {
            (Attribute::Ip, value(total, Field::Peer)?)
        }
        _ => (Attribute::Pod, value(total, Field::Owner).filter(|_| is_pod(Field::Kind))?),
    };
    Condition::new(attribute, Side::Either, &name).ok()
}

fn value(total: &Total, field: Field) -> Option<String> {
    text(total, &field.name().replace('-', "_"))
}

fn text(total: &Total, key: &str) -> Option<String> {
    total.fields.get(key).map(ToString::to_string)
}
