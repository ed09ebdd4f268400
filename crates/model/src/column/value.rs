//! What a column can hold, and how each type of field is read and set.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use crate::{
    Counts, Direction, DnsError, EndedBy, Endpoint, FlowId, Micros, Outcome, Party, Proto, Timestamp,
};

/// The type of a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Flag,
    Number,
    /// A number that is written in hex.
    Id,
    Time,
    Address,
    /// One of a fixed set of names.
    Word,
    Text,
    /// All of an owner or a peer but its pid, which has a column of its own.
    Party,
}

/// What a record has in one column.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Null,
    Flag(bool),
    Number(u64),
    Time(Timestamp),
    Address(IpAddr),
    Word(Cow<'static, str>),
    Text(Cow<'a, Arc<str>>),
    Party(Cow<'a, Party>),
}

/// A field that is one column.
pub(super) trait Slot: Sized {
    fn get(&self) -> Value<'_>;

    fn read(value: &Value<'_>) -> Option<Self>;

    #[inline]
    fn set(&mut self, value: &Value<'_>) -> Option<()> {
        Self::read(value).map(|read| *self = read)
    }
}

macro_rules! slots {
    ($($type:ty: $variant:ident, |$field:ident| $get:expr, |$held:ident| $read:expr;)+) => {$(
        impl Slot for $type {
            #[inline]
            fn get(&self) -> Value<'_> {
                let $field = self;
                Value::$variant($get)
            }

            #[inline]
            fn read(value: &Value<'_>) -> Option<Self> {
                if let Value::$variant($held) = value { $read } else { None }
            }
        }
    )+};
}

slots! {
    bool: Flag, |flag| *flag, |flag| Some(*flag);
    u16: Number, |number| (*number).into(), |number| (*number).try_into().ok();
    u32: Number, |number| (*number).into(), |number| (*number).try_into().ok();
    FlowId: Number, |id| id.0, |number| Some(FlowId(*number));
    Timestamp: Time, |time| *time, |time| Some(*time);
    Proto: Word, |proto| proto.name(), |word| word.parse().ok();
    Direction: Word, |direction| direction.name().into(), |word| word.parse().ok();
    Outcome: Word, |outcome| outcome.name().into(), |word| word.parse().ok();
    EndedBy: Word, |end| end.name().into(), |word| word.parse().ok();
    DnsError: Word, |error| error.name().into(), |word| word.parse().ok();
    Micros: Number, |time| time.0.get().into(), |number| u32::try_from(*number).ok()?.try_into().ok().map(Micros);
    Arc<str>: Text, |text| Cow::Borrowed(text), |text| Some(Arc::clone(text));
}

impl Slot for Party {
    #[inline]
    fn get(&self) -> Value<'_> {
        Value::Party(Cow::Borrowed(self))
    }

    fn read(value: &Value<'_>) -> Option<Self> {
        if let Value::Party(party) = value { Some(Self::clone(party)) } else { None }
    }

    fn set(&mut self, value: &Value<'_>) -> Option<()> {
        Self::read(value).map(|party| *self = Self { pid: self.pid, ..party })
    }
}

impl<T: Slot> Slot for Option<T> {
    #[inline]
    fn get(&self) -> Value<'_> {
        self.as_ref().map_or(Value::Null, T::get)
    }

    #[inline]
    fn read(value: &Value<'_>) -> Option<Self> {
        if matches!(value, Value::Null) { Some(None) } else { T::read(value).map(Some) }
    }
}

/// The counts are known together, or not at all.
#[inline]
pub(super) fn count(
    counts: &mut Option<Counts>,
    field: impl FnOnce(&mut Counts) -> &mut u64,
    value: &Value<'_>,
) -> Option<()> {
    match value {
        Value::Number(number) => *field(counts.get_or_insert_default()) = *number,
        Value::Null => *counts = None,
        _ => return None,
    }
    Some(())
}

/// Retransmits can be unknown beside the other counts.
#[inline]
pub(super) fn resent(counts: &mut Option<Counts>, value: &Value<'_>) -> Option<()> {
    let retransmits = match value {
        Value::Number(number) => *number,
        Value::Null => 0,
        _ => return None,
    };
    counts.iter_mut().for_each(|counts| counts.retransmits = retransmits);
    Some(())
}

/// An end of a connection, which is two columns.
pub(super) trait End: Copy + Into<Option<Endpoint>> {
    fn of(end: Option<Endpoint>) -> Option<Self>;
}

impl End for Endpoint {
    #[inline]
    fn of(end: Option<Endpoint>) -> Option<Self> {
        end
    }
}

impl End for Option<Endpoint> {
    #[inline]
    fn of(end: Option<Endpoint>) -> Option<Self> {
        Some(end)
    }
}

pub(super) mod ip {
    use super::{End, Endpoint, Value};

    #[inline]
    pub(in crate::column) fn get(end: impl End) -> Value<'static> {
        end.into().map_or(Value::Null, |end| Value::Address(end.ip))
    }

    #[inline]
    pub(in crate::column) fn set<E: End>(end: &mut E, value: &Value<'_>) -> Option<()> {
        let port = (*end).into().and_then(|end| end.port);
        *end = match value {
            Value::Address(ip) => E::of(Some(Endpoint { ip: *ip, port }))?,
            Value::Null => E::of(None)?,
            _ => return None,
        };
        Some(())
    }
}

pub(super) mod port {
    use super::{End, Endpoint, Slot, Value};

    #[inline]
    pub(in crate::column) fn get(end: impl End) -> Value<'static> {
        end.into().and_then(|end| end.port).map_or(Value::Null, |port| Value::Number(port.into()))
    }

    #[inline]
    pub(in crate::column) fn set<E: End>(end: &mut E, value: &Value<'_>) -> Option<()> {
        let port = Slot::read(value)?;
        E::of((*end).into().map(|end| Endpoint { port, ..end })).map(|changed| *end = changed)
    }
}
