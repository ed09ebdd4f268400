//! Lines such as `Source IP: 192.0.2.11`: a notice's own, or the report part of ARF and X-ARF.

use std::sync::LazyLock;

use regex::Regex;

use super::event::{Event, Form};
use super::fields::{self, Field, Value};
use super::label::{self, Role, Side, has};
use super::scan::{addresses, times};
use crate::pattern::scanner;
use crate::time::Clock;

static LABEL: LazyLock<Regex> = scanner!(
    r"^[-*| ]*[a-z][\w'./()+-]*(?: [\w'./()+-]+){0,4}?\**(?:[ \t.]*:\**(?:[ \t]+|$)| = | *\| *|\t+| {2,}|:)"
);
/// One record has no more, however often its labels are repeated.
const MAX_FIELDS: usize = 64;

pub(super) enum Labelled {
    Field(Field),
    /// Its value is of no use, or is the client's text.
    Ignored,
}

pub(super) fn split(line: &str) -> Option<(&str, &str)> {
    let found = LABEL.find(line)?;
    let label = found.as_str().trim_matches([' ', '\t', '-', '*', '|', ':', '=', '.']);
    let value = line[found.end()..].trim_matches([' ', '\t', '|']);
    // `Dec 12 11:06:49` is no label and its value.
    let is_cut = found.as_str().ends_with(':') && label.ends_with(|c: char| c.is_ascii_digit());
    (!is_cut && times::find(label).is_empty() && addresses::find(label).next().is_none())
        .then_some((label, value))
}

pub(super) fn read(number: usize, line: &str) -> Option<Labelled> {
    let known = split(line).and_then(|(label, value)| Some((label, label::role(label)?, value)));
    let Some((label, role, value)) = known else { return unlabelled(number, line).map(Labelled::Field) };
    match (role, Field::new(number, label, role, value)) {
        (Role::Address(Side::Bystander), Some(_)) => Some(Labelled::Ignored),
        (Role::Address(Side::Chosen), _) if label.split(' ').count() <= 2 => Some(Labelled::Ignored),
        (_, Some(field)) => Some(Labelled::Field(field)),
        (Role::OtherTime, None) if addresses::find(value).next().is_none() => Some(Labelled::Ignored),
        _ => unlabelled(number, line).map(Labelled::Field),
    }
}

/// An address or a time on a line of its own, as in a list of addresses with the times of each below it.
fn unlabelled(number: usize, line: &str) -> Option<Field> {
    let value = line.trim_start_matches(['-', '*', ' ']);
    let is_whole_line = |field: &Field| {
        field.stamp().is_some_and(|it| it.is_whole() && !it.is_unix && it.at.len() + 1 >= value.len())
    };
    Field::new(number, "", Role::Address(Side::Unsaid), value)
        .filter(|_| value.len() < 80 && (!value.contains(" (") || value.ends_with(')')))
        .or_else(|| Field::new(number, "", Role::Time, value).filter(is_whole_line))
}

/// Whose `Port` is, if this line is X-ARF's `Category`: that of the site in a fraud, and else the victim's.
pub(super) fn x_arf_port(line: &str) -> Option<Side> {
    let (_, category) = split(line).filter(|(label, _)| has("category", label))?;
    let sides = [("abuse auth info", Side::Target), ("fraud", Side::Source)];
    sides.iter().find(|(categories, _)| has(categories, category)).map(|(_, side)| *side)
}

/// A label that comes again begins the next event. `bare_port` says whose `Port` is.
pub(super) fn events(mut fields: Vec<Field>, bare_port: Side, clock: &Clock) -> Vec<Event> {
    for field in fields.iter_mut().filter(|field| field.role == Role::Port(Side::Unsaid)) {
        field.role = Role::Port(bare_port);
    }
    // A `Date` that stands once at the top is the notice's own.
    let has_dates = fields.iter().filter(|field| field.role == Role::Date).count() > 1;
    let is_time = |field: &Field| {
        matches!(field.role, Role::Time | Role::First) || field.role == Role::Date && has_dates
    };
    let leader = fields.iter().find(|field| field.is_caller() || is_time(field));
    let address_leads = leader.is_some_and(Field::is_caller);
    let mut records: Vec<Vec<Field>> = Vec::new();
    let mut caller: Option<Field> = None;
    for field in fields {
        let is_leader = address_leads
            && caller.as_ref().is_some_and(|last| last.label == field.label && field.is_caller());
        let is_repeated = |old: &Field| old.role == field.role && old.label == field.label;
        if field.is_caller() && caller.is_none() || is_leader {
            caller = Some(field.clone());
        }
        match records.last_mut() {
            Some(record) if !is_leader && record.len() < MAX_FIELDS && !record.iter().any(is_repeated) => {
                record.push(field);
            }
            // Further times under one address.
            _ => {
                let carried = caller.clone().filter(|_| address_leads && !field.is_caller());
                records.push(
                    carried.map(|it| Field { line: field.line, ..it }).into_iter().chain([field]).collect(),
                );
            }
        }
    }
    let address = |field: &Field| if let Value::Address(end) = field.value { Some(end.ip) } else { None };
    let mut callers = records.iter().flatten().filter(|field| field.is_caller()).map(address);
    let has_one_caller = callers.next().is_none_or(|first| callers.all(|other| other == first));
    let lacks_caller = |record: &Vec<Field>| !record.iter().any(Field::is_caller);
    let is_out_of_step = !has_one_caller && records.iter().any(lacks_caller);
    for record in records.iter_mut().filter(|record| has_one_caller && lacks_caller(record)) {
        let line = record.first().map_or(0, |field| field.line);
        record.extend(caller.clone().map(|caller| Field { line, ..caller }));
    }
    let mut events = Vec::from_iter(records.iter().filter_map(|it| fields::event(it, Form::Labels, clock)));
    // X-ARF says what its `Date` is.
    events.iter_mut().for_each(|event| event.is_time_weak &= bare_port == Side::Unsaid);
    for event in events.iter_mut().filter(|_| is_out_of_step) {
        event.moment =
            Err("the notice has more times than addresses, so it is not clear which go together; ask about \
                            each by itself, with --at"
                .to_owned());
    }
    events
}
