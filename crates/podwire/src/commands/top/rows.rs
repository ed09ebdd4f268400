//! A meter's traffic as the rows of a table, with each byte counted once.

use std::collections::HashMap;

use podwire_model::{Condition, Direction, Field, Filter, Kind, Party, Query, Record, Scope};

use super::meter::{Conversation, Meter, Traffic};
use crate::args::{TopBy, TopSort};
use crate::output::records::{marked_name, owner_name, short_name};

#[derive(Clone)]
pub(super) struct Row {
    /// Keeps a row selected while it moves.
    pub(super) name: String,
    pub(super) rate: Traffic,
    /// Of a row that is one connection.
    pub(super) record: Option<Record>,
    /// Of a group in the past. Opening it takes only the records for which this holds.
    pub(super) narrowing: Option<Condition>,
}

pub(super) struct Tally<'a> {
    pub(super) meter: &'a Meter,
    pub(super) filter: &'a Filter,
    pub(super) by: TopBy,
}

impl Tally<'_> {
    pub(super) fn groups(&self) -> Vec<Row> {
        self.meter.groups.clone().unwrap_or_else(|| self.add_up(|record| self.group_of(record)))
    }

    /// Whom a group talks with. Their own records are left out, so both directions count here.
    pub(super) fn partners(&self, group: &str) -> Vec<Row> {
        self.add_up(|record| self.is_in(group, record).then(|| partner_of(self.by, record)))
    }

    pub(super) fn connections(&self, group: &str, partner: &str) -> Vec<Row> {
        let is_theirs = |it: &&Conversation| {
            self.is_in(group, &it.all.record) && partner_of(self.by, &it.all.record) == partner
        };
        let all = self.meter.conversations().filter(is_theirs).flat_map(|it| it.connections.values());
        all.filter_map(|series| {
            let (record, rate) = (&series.record, self.meter.rate(series)?);
            Some(Row {
                record: Some(record.clone()),
                ..Row::new(format!("{} {}", record.node, record.id), rate)
            })
        })
        .collect()
    }

    fn is_in(&self, group: &str, record: &Record) -> bool {
        self.group_of(record).as_deref() == Some(group)
    }

    /// Totals do not tell which names the runtime has confirmed, so the past has no such mark.
    fn group_of(&self, record: &Record) -> Option<String> {
        let name = group_of(self.by, record)?;
        let is_unsure = match self.by {
            TopBy::Workload => record.unresolved && record.owner.identity.workload.is_none(),
            TopBy::Pod | TopBy::Process => record.unresolved,
            TopBy::Peer | TopBy::Dns => false,
        };
        Some(if is_unsure && !self.meter.is_of_the_past() { name + "?" } else { name })
    }

    fn add_up(&self, name_of: impl Fn(&Record) -> Option<String>) -> Vec<Row> {
        // The other end counts its own bytes only if its node is heard from, and the user may see its namespace.
        let reach = self.meter.conversations().map(|it| &it.all.record.node).collect();
        let (query, scope) =
            (Query { reach, ..Query::default() }, Scope::from(self.meter.namespaces.clone()));
        let mut groups = HashMap::<String, Traffic>::new();
        for series in self.meter.conversations().map(|it| &it.all) {
            // The series was selected at its source, and its record may no longer have all that the filter looks at.
            let is_selected = |end: &Record| {
                std::ptr::eq(end, &series.record) || scope.owns(end) && self.filter.matches(end)
            };
            let wanted = |end: &Record| name_of(end).is_some() && is_selected(end);
            let Some((counted, rate)) =
                query.count_among(&series.record, wanted).zip(self.meter.rate(series))
            else {
                continue;
            };
            let part = rate.part(counted.share);
            if let Some(name) = name_of(&counted.like).filter(|_| part != Traffic::default()) {
                *groups.entry(name).or_default() += part;
            }
        }
        groups.into_iter().map(|(name, rate)| Row::new(name, rate)).collect()
    }
}

impl Row {
    pub(super) fn new(name: String, rate: Traffic) -> Self {
        Self { name, rate, record: None, narrowing: None }
    }

    pub(super) fn weight(&self, sort: TopSort) -> f64 {
        match sort {
            TopSort::Connections if self.record.is_none() => self.rate.opened,
            _ => self.rate.bytes(),
        }
    }

    /// `word` is in lower case.
    pub(super) fn mentions(&self, word: &str) -> bool {
        let text = self.record.as_ref().map(|it| format!("{} {} {}", it.local, it.remote, owner_name(it)));
        text.as_ref().unwrap_or(&self.name).to_lowercase().contains(word)
    }
}

pub(super) fn sort(rows: &mut [Row], sort: TopSort) {
    rows.sort_by(|a, b| {
        let by_weight = b.weight(sort).total_cmp(&a.weight(sort));
        by_weight.then(b.rate.bytes().total_cmp(&a.rate.bytes())).then_with(|| a.name.cmp(&b.name))
    });
}

/// All that [`group_named`] looks at.
pub(super) fn fields_of(by: TopBy) -> &'static [Field] {
    match by {
        TopBy::Workload => &[Field::Namespace, Field::Workload, Field::Kind, Field::Owner],
        TopBy::Pod => &[Field::Kind, Field::Owner],
        TopBy::Process => &[Field::Kind, Field::Owner, Field::Process],
        TopBy::Peer => &[Field::PeerKind, Field::Peer],
        // With a direction, what was sent is the owner's, whichever end a filter names.
        TopBy::Dns => &[Field::Dns, Field::Direction],
    }
}

/// The row of a record or a total whose fields have these values.
pub(super) fn group_named(by: TopBy, value: impl Fn(Field) -> Option<String>) -> Option<String> {
    let kind = |field| value(field)?.parse().ok();
    let owner = || Some(marked_name(value(Field::Owner), kind(Field::Kind)?));
    match by {
        TopBy::Workload if let Some(name) = value(Field::Workload) => {
            Some(qualified(value(Field::Namespace), name))
        }
        TopBy::Process
            if let Some(process) =
                value(Field::Process).filter(|_| kind(Field::Kind) != Some(Kind::Process)) =>
        {
            Some(format!("{} [{process}]", owner()?))
        }
        TopBy::Workload | TopBy::Pod | TopBy::Process => owner(),
        TopBy::Peer => Some(marked_name(value(Field::Peer), kind(Field::PeerKind)?)),
        TopBy::Dns => value(Field::Dns),
    }
}

fn group_of(by: TopBy, record: &Record) -> Option<String> {
    group_named(by, |field| field.value_of(record).map(|value| value.to_string()))
}

/// Such as `to shop/db, tcp 5432`.
fn partner_of(by: TopBy, record: &Record) -> String {
    let (name, [if_out, if_in]) = match by {
        TopBy::Peer | TopBy::Dns => (group_of(TopBy::Workload, record).unwrap_or_default(), ["from", "to"]),
        _ => {
            let asked_for =
                || record.dns.as_deref().filter(|_| record.peer.identity.name.is_none()).map(str::to_owned);
            (workload(&record.peer).or_else(asked_for).unwrap_or_else(|| peer(record)), ["to", "from"])
        }
    };
    let way = match record.direction {
        Direction::Out | Direction::Forward => if_out,
        Direction::In => if_in,
        Direction::Unknown => "with",
    };
    let port = record.server_port().map(|port| format!(" {port}")).unwrap_or_default();
    format!("{way:4} {name}, {}{port}", record.proto)
}

fn workload(party: &Party) -> Option<String> {
    Some(qualified(party.identity.namespace.clone(), party.identity.workload.clone()?))
}

fn qualified(namespace: Option<String>, name: String) -> String {
    namespace.map(|namespace| format!("{namespace}/{name}")).unwrap_or(name)
}

fn peer(record: &Record) -> String {
    match record.peer.identity.name {
        Some(_) => short_name(&record.peer),
        None => record.true_remote().ip.to_string(),
    }
}
