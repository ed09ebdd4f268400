//! A meter's traffic as the rows of a table, with each byte counted once.

use std::collections::HashMap;

use podwire_model::{Direction, Filter, Party, Query, Record, Scope};

use super::meter::{Conversation, Meter, Traffic};
use crate::args::{TopBy, TopSort};
use crate::output::records::{owner_name, short_name};

pub(super) struct Row {
    /// Keeps a row selected while it moves.
    pub(super) name: String,
    pub(super) rate: Traffic,
    /// Of a row that is one connection.
    pub(super) record: Option<Record>,
}

pub(super) struct Tally<'a> {
    pub(super) meter: &'a Meter,
    pub(super) filter: &'a Filter,
    pub(super) by: TopBy,
}

impl Tally<'_> {
    pub(super) fn groups(&self) -> Vec<Row> {
        self.add_up(|record| group_of(self.by, record))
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
            Some(Row { name: format!("{} {}", record.node, record.id), rate, record: Some(record.clone()) })
        })
        .collect()
    }

    fn is_in(&self, group: &str, record: &Record) -> bool {
        group_of(self.by, record).as_deref() == Some(group)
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
        groups.into_iter().map(|(name, rate)| Row { name, rate, record: None }).collect()
    }
}

impl Row {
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

fn group_of(by: TopBy, record: &Record) -> Option<String> {
    Some(match by {
        TopBy::Workload => workload(&record.owner).unwrap_or_else(|| owner_name(record)),
        TopBy::Pod => owner_name(record),
        TopBy::Process => match (&record.owner.process, &record.owner.identity.name) {
            (Some(process), Some(_)) => format!("{} [{process}]", owner_name(record)),
            _ => owner_name(record),
        },
        TopBy::Peer => peer(record),
        TopBy::Dns => record.dns.as_deref()?.to_owned(),
    })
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
    let name = party.identity.workload.as_ref()?;
    Some(party.identity.namespace.as_ref().map_or_else(|| name.clone(), |space| format!("{space}/{name}")))
}

fn peer(record: &Record) -> String {
    match record.peer.identity.name {
        Some(_) => short_name(&record.peer),
        None => record.true_remote().ip.to_string(),
    }
}
