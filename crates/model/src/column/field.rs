//! The columns as exports show them: with each party taken apart, and each end whole or in two.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;

use super::{Column, PartyField, Role, Type, Value};
use crate::{Endpoint, FlowId, Record, Timestamp};

/// Something of a record that an export can show under one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Column(Column),
    /// The columns of an address and of its port, as one text.
    Endpoint(Column, Column),
    /// A party as a whole. It has no cell.
    Party(Role),
    OfParty(Role, PartyField),
}

/// What a record has in one [`Field`]. Its text is empty for `Null`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cell<'a> {
    Null,
    Flag(bool),
    Number(u64),
    Id(FlowId),
    Time(Timestamp),
    Address(IpAddr),
    Endpoint(Endpoint),
    Text(Cow<'a, str>),
}

impl Field {
    /// In the order of the tables, each whole before its parts.
    pub(super) fn all() -> Vec<Self> {
        let mut all: Vec<Self> = Vec::new();
        for &column in Column::ALL {
            if let Ok(role) = column.name().parse() {
                all.push(Self::Party(role));
                all.extend(PartyField::ALL.iter().map(|field| Self::OfParty(role, *field)));
            } else if all.iter().all(|field| field.name() != column.name()) {
                all.extend(column.port().map(|port| Self::Endpoint(column, port)));
                all.push(Self::Column(column));
            }
        }
        all
    }

    /// Unless an export says otherwise.
    pub fn name(self) -> Cow<'static, str> {
        match self {
            Self::Column(column) => column.name().into(),
            Self::Endpoint(ip, _) => ip.name().trim_end_matches("_ip").into(),
            Self::Party(role) => role.name().into(),
            Self::OfParty(role, field) => format!("{role}_{}", field.name()).into(),
        }
    }

    pub fn value_type(self) -> Type {
        match self {
            Self::Column(column) => column.value_type(),
            Self::Endpoint(..) => Type::Text,
            Self::Party(_) => Type::Party,
            Self::OfParty(_, field) => field.value_type(),
        }
    }

    /// Whether a record can be without it.
    pub fn is_optional(self) -> bool {
        self.value_type() != Type::Party && self.get(&Record::blank()) == Cell::Null
    }

    #[inline(always)]
    pub fn get(self, record: &Record) -> Cell<'_> {
        match self {
            Self::Column(Column::Id) => Cell::Id(record.id),
            Self::Column(column) => column.cell(record),
            Self::Endpoint(ip, port) => {
                let Cell::Address(ip) = ip.cell(record) else { return Cell::Null };
                let port = if let Cell::Number(port) = port.cell(record) { Some(port as u16) } else { None };
                Cell::Endpoint(Endpoint { ip, port })
            }
            Self::Party(_) => Cell::Null,
            Self::OfParty(role, field) => field.get(role.of(record)),
        }
    }

    /// `None` if it cannot hold `value`, or cannot be set by itself.
    pub fn set(self, record: &mut Record, value: &Value<'_>) -> Option<()> {
        match self {
            Self::Column(column) => column.set(record, value),
            Self::OfParty(role, field) => field.set(role.of_mut(record), value),
            Self::Endpoint(..) | Self::Party(_) => None,
        }
    }
}

impl Column {
    /// The column of the port that goes with this address.
    pub fn port(self) -> Option<Self> {
        let end = self.name().strip_suffix("_ip")?;
        Self::ALL.iter().copied().find(|other| other.name().strip_suffix("_port") == Some(end))
    }

    /// The column of the address that goes with this port.
    pub fn address(self) -> Option<Self> {
        Self::ALL.iter().copied().find(|other| other.port() == Some(self))
    }
}

impl Cell<'_> {
    /// Whether an export that leaves out what does not apply has it.
    #[inline]
    pub fn applies(&self) -> bool {
        !matches!(self, Self::Null | Self::Flag(false))
    }
}

impl<'a> From<Value<'a>> for Cell<'a> {
    #[inline(always)]
    fn from(value: Value<'a>) -> Self {
        match value {
            Value::Null | Value::Party(_) => Self::Null,
            Value::Flag(flag) => Self::Flag(flag),
            Value::Number(number) => Self::Number(number),
            Value::Time(time) => Self::Time(time),
            Value::Address(ip) => Self::Address(ip),
            Value::Word(word) => Self::Text(word),
            Value::Text(Cow::Borrowed(text)) => Self::Text(Cow::Borrowed(text)),
            Value::Text(Cow::Owned(text)) => Self::Text(text.to_string().into()),
        }
    }
}

impl fmt::Display for Cell<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => Ok(()),
            Self::Flag(flag) => flag.fmt(f),
            Self::Number(number) => number.fmt(f),
            Self::Id(id) => id.fmt(f),
            Self::Time(time) => time.fmt(f),
            Self::Address(ip) => ip.fmt(f),
            Self::Endpoint(end) => end.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}
