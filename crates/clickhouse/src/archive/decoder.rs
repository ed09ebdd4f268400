//! Reads connections back as records.

use std::borrow::Cow;
use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use podwire_model::export::{Export, Field};
use podwire_model::{Column, Identity, Merge, Record, Timestamp, Type, Value};

use crate::server::Row;

const MAX_IDENTITIES: usize = 10_000;

pub(super) struct Decoder {
    fields: Vec<(Field, Known)>,
    identities: HashMap<String, Arc<Identity>>,
}

/// When a field has a value. Its column holds one either way.
#[derive(Clone, Copy)]
enum Known {
    Always,
    UnlessEmpty,
    IfFinal,
    IfCounted,
    IfProtoHasPorts,
}

impl Default for Decoder {
    fn default() -> Self {
        let known = |field: Field| match field {
            Field::Column(Column::End) => Known::IfFinal,
            Field::Column(column) if column.merge() == Merge::Sum => Known::IfCounted,
            Field::Column(column) if column.address().is_some() => Known::IfProtoHasPorts,
            _ if field.is_optional() => Known::UnlessEmpty,
            _ => Known::Always,
        };
        let fields = selected().map(|(_, field)| (*field, known(*field))).collect();
        Self { fields, identities: HashMap::new() }
    }
}

impl Decoder {
    /// What [`record`](Self::record) reads.
    pub(super) fn columns() -> String {
        let column = |(name, field): &(String, Field)| match field.value_type() {
            Type::Time => format!("toUnixTimestamp64Milli(`{name}`)"),
            _ => format!("`{name}`"),
        };
        format!("final, counted, {}", Vec::from_iter(selected().map(column)).join(", "))
    }

    pub(super) fn record(&mut self, row: &mut Row) -> Option<Record> {
        let (is_final, is_counted) = (row.flag()?, row.flag()?);
        let mut record = Record::blank();
        for (field, known) in &self.fields {
            if let Field::Party(role) = field {
                role.of_mut(&mut record).identity = identity(&mut self.identities, row.text()?)?;
                continue;
            }
            let value = read(row, field.value_type())?;
            let is_known = match known {
                Known::Always => true,
                Known::UnlessEmpty => !is_empty(&value),
                Known::IfFinal => is_final,
                Known::IfCounted => is_counted,
                Known::IfProtoHasPorts => record.proto.has_ports(),
            };
            if is_known {
                field.set(&mut record, &value)?;
            }
        }
        Some(record)
    }
}

/// An identity is read whole, from its JSON.
fn selected() -> impl Iterator<Item = &'static (String, Field)> {
    let is_in_json = |field: &Field| matches!(field, Field::OfParty(_, field) if field.is_of_identity());
    Export::ClickHouse.fields().iter().filter(move |(_, field)| !is_in_json(field))
}

fn read(row: &mut Row, value_type: Type) -> Option<Value<'static>> {
    Some(match value_type {
        Type::Flag => Value::Flag(row.flag()?),
        Type::Number | Type::Id => Value::Number(row.number()?),
        Type::Time => Value::Time(row.time()?),
        Type::Address => Value::Address(row.parsed::<IpAddr>()?.to_canonical()),
        Type::Word => Value::Word(row.text()?.into()),
        Type::Text | Type::Party => Value::Text(Cow::Owned(row.text()?.into())),
    })
}

fn is_empty(value: &Value<'_>) -> bool {
    match value {
        Value::Number(number) => *number == 0,
        Value::Time(time) => *time == Timestamp::MIN,
        Value::Address(ip) => *ip == Ipv6Addr::UNSPECIFIED,
        Value::Word(word) => word.is_empty(),
        Value::Text(text) => text.is_empty(),
        _ => false,
    }
}

fn identity(known: &mut HashMap<String, Arc<Identity>>, json: String) -> Option<Arc<Identity>> {
    if let Some(identity) = known.get(&json) {
        return Some(identity.clone());
    }
    if known.len() >= MAX_IDENTITIES {
        known.clear();
    }
    let identity = serde_json::from_str(&json).ok()?;
    Some(known.entry(json).or_insert(identity).clone())
}
