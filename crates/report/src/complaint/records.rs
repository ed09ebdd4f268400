//! Finds events in JSON and XML: by a table of paths for the formats that we know, and else by their keys.

use std::cell::LazyCell;
use std::collections::HashMap;

use super::event::{Ends, Event, Form};
use super::fields::{self, Field, Value};
use super::label::{self, Role, Side, has};
use super::scan::Scan;
use super::tree::Node;
use crate::time::Clock;

const OURS: Role = Role::Address(Side::Source);
const OUR_PORT: Role = Role::Port(Side::Source);
const THEIRS: Role = Role::Address(Side::Target);
const THEIR_PORT: Role = Role::Port(Side::Target);

/// The ends of paths, in any case. The first of each format is a key that tells the format. Of two paths for one
/// thing, the first is taken.
#[rustfmt::skip]
const FORMATS: [(&str, &[(&str, Role)]); 4] = [
    // XARF 4
    ("source_identifier", &[
        ("source_identifier", OURS), ("source_port", OUR_PORT), ("destination_ip", THEIRS),
        ("destination_port", THEIR_PORT), ("protocol", Role::Proto), ("timestamp", Role::Time),
    ]),
    // XARF 1 to 3
    ("report.date", &[
        ("report.sourceip", OURS), ("report.source.ip", OURS), ("report.attackerip", OURS),
        ("report.sourceport", OUR_PORT), ("report.source.port", OUR_PORT), ("report.attackerport", OUR_PORT),
        ("destinationip", THEIRS), ("destinationport", THEIR_PORT), ("transportprotocol", Role::Proto),
        ("protocol", Role::Proto), ("report.date", Role::Time),
    ]),
    // GuardDuty, where the instance is ours whichever way the connection went
    ("service.eventfirstseen", &[
        ("localipdetails.ipaddressv4", OURS), ("localipdetails.ipaddressv6", OURS),
        ("localportdetails.port", OUR_PORT), ("remoteipdetails.ipaddressv4", THEIRS),
        ("remoteipdetails.ipaddressv6", THEIRS), ("remoteportdetails.port", THEIR_PORT),
        ("networkconnectionaction.protocol", Role::Proto), ("service.eventfirstseen", Role::First),
        ("service.eventlastseen", Role::Last),
    ]),
    // ACNS
    ("source.ip_address", &[
        ("source.ip_address", OURS), ("source.port", OUR_PORT), ("source.protocol", Role::Proto),
        ("source.timestamp", Role::Time),
    ]),
];

/// Keys under which a shipper of logs keeps the line itself.
const MESSAGES: &str = "message msg log textpayload line _raw";
/// Longer paths are no format's, and would be copied for every value below them.
const MAX_PATH_BYTES: usize = 256;
const MAX_FIELDS: usize = 256;

/// The values of one object, with those of the objects in it. Items of a list are records of their own.
#[derive(Default)]
struct Record<'a> {
    leaves: Vec<(String, &'a Node)>,
    items: Vec<(String, &'a Node)>,
}

pub(super) struct Records<'a> {
    pub(super) clock: &'a Clock,

    pub(super) events: &'a mut Vec<Event>,
    /// The line on which the document begins.
    pub(super) line: usize,
    /// Lines of JSON repeat their keys, and a key's role takes longer to find than its value to read.
    pub(super) roles: &'a mut HashMap<String, Option<Role>>,
}

impl Records<'_> {
    pub(super) fn read(&mut self, document: &Node) {
        self.record(document, "", None, &[]);
    }

    fn record(&mut self, node: &Node, path: &str, format: Option<&[(&str, Role)]>, outer_times: &[Field]) {
        let mut record = Record::default();
        record.gather(node, path);
        let has_key = |key: &str| record.leaves.iter().any(|(path, _)| ends_with(path, key));
        let format = format.or_else(|| FORMATS.iter().find(|(key, _)| has_key(key)).map(|(_, paths)| *paths));
        let mut fields = format.map_or_else(Vec::new, |paths| self.by_paths(&record, paths));
        if format.is_none() {
            fields = self.by_keys(&record);
        }
        let mut times = Vec::from_iter(fields.iter().filter(|field| field.stamp().is_some()).cloned());
        if times.is_empty() {
            times = outer_times.to_vec();
            fields.extend_from_slice(outer_times);
        }
        let is_end = |field: &Field| matches!(field.role, Role::Address(side) if side <= Side::Target);
        if fields.iter().any(is_end) {
            self.events.extend(fields::event(&fields, Form::Record, self.clock));
        } else if format.is_none() {
            self.messages(&record, &fields);
        }
        // A list's own date is that of the report.
        times.retain(|field| field.role != Role::Date);
        for (path, item) in &record.items {
            if self.events.len() <= super::MAX_LINES {
                self.record(item, path, format, &times);
            }
        }
    }

    fn by_paths(&self, record: &Record, paths: &[(&str, Role)]) -> Vec<Field> {
        let mut fields: Vec<Field> = Vec::new();
        for (wanted, role) in paths {
            let mut leaves = record.leaves.iter().filter(|(path, _)| ends_with(path, wanted));
            if fields.iter().all(|field| field.role != *role) {
                fields.extend(leaves.find_map(|(path, leaf)| self.field(path, *role, leaf)));
            }
        }
        fields
    }

    fn by_keys(&mut self, record: &Record) -> Vec<Field> {
        let mut fields = Vec::new();
        for (path, leaf) in &record.leaves {
            if self.roles.len() > 4096 {
                self.roles.clear();
            }
            // `source.ip` needs its parent, and `event.timestamp` does not mind it.
            let label = path.rmatch_indices('.').nth(1).map_or(path.as_str(), |(at, _)| &path[at + 1..]);
            let role = match self.roles.get(label) {
                Some(role) => *role,
                None => *self.roles.entry(label.to_owned()).or_insert(key_role(label)),
            };
            let is_header = || path.as_bytes().windows(6).any(|word| word.eq_ignore_ascii_case(b"header"));
            fields.extend(role.filter(|_| !is_header()).and_then(|role| self.field(path, role, leaf)));
        }
        fields.retain(
            |field| !matches!(&field.value, Value::Zone(zone) if zone.parse::<crate::time::Zone>().is_err()),
        );
        fields.truncate(MAX_FIELDS);
        fields
    }

    fn field(&self, path: &str, role: Role, leaf: &Node) -> Option<Field> {
        Field::new(self.line + leaf.line, path, role, leaf.text.trim())
    }

    /// A log's line in a field. The record's time, which has a year and a zone, comes before the line's own.
    fn messages(&mut self, record: &Record, fields: &[Field]) {
        let is_message = |leaf: &Node| has(MESSAGES, &leaf.name) && leaf.text.len() <= super::MAX_LINE_BYTES;
        let outer = LazyCell::new(|| fields::event(fields, Form::Record, self.clock).filter(Event::is_timed));
        for (path, leaf) in record.leaves.iter().filter(|(_, leaf)| is_message(leaf)) {
            let scan = Scan::of(leaf.text.trim());
            if !scan.has_address() {
                continue;
            }

            self.events.push(Event {
                place: Some(path.clone()),
                proto: scan.proto,
                moment: outer.as_ref().map_or_else(|| scan.moment(self.clock), |outer| outer.moment.clone()),
                ..Event::new(self.line + leaf.line, Form::Record, Ends::Found(scan.found))
            });
        }
    }
}

fn key_role(label: &str) -> Option<Role> {
    let (parent, key) = label.rsplit_once('.').unwrap_or(("", label));
    let says_side = label::side(parent) != Side::Unsaid;
    match label::role(key) {
        Some(Role::Address(Side::Unsaid) | Role::Port(Side::Unsaid)) if says_side => label::role(label),
        // MongoDB's `t.$date`.
        Some(Role::Date) if has("t ts", parent) => Some(Role::Time),
        role => role,
    }
}

impl<'a> Record<'a> {
    fn gather(&mut self, node: &'a Node, path: &str) {
        let mut counts = HashMap::<&str, usize>::new();
        for child in node.children.iter().filter(|child| !child.children.is_empty()) {
            *counts.entry(&child.name).or_default() += 1;
        }
        for (index, child) in node.children.iter().enumerate() {
            let path = match (path, child.name.as_str()) {
                _ if path.len() + child.name.len() > MAX_PATH_BYTES => continue,
                (_, "") => format!("{path}[{index}]"),
                ("", name) => name.to_owned(),
                (_, name) => format!("{path}.{name}"),
            };
            if child.children.is_empty() {
                self.leaves.push((path, child));
            } else if child.name.is_empty() || counts.get(child.name.as_str()) > Some(&1) {
                self.items.push((path, child));
            } else {
                self.gather(child, &path);
                // An element with attributes has its own text too.
                self.leaves.extend((!child.text.trim().is_empty()).then_some((path, child)));
            }
        }
    }
}

fn ends_with(path: &str, end: &str) -> bool {
    let split = path.len().checked_sub(end.len()).and_then(|at| path.split_at_checked(at));
    split.is_some_and(|(head, tail)| {
        tail.eq_ignore_ascii_case(end) && (head.is_empty() || head.ends_with('.'))
    })
}
