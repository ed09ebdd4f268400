//! A group's values as one string of bytes. A total makes one for each of millions of records, and so
//! borrows what it can, and writes out only the values of a group that is new.

use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;

use super::FieldValue;
use crate::{Identity, PeerNetwork, Profile, Proto, Timestamp};

const MAX_PROFILES: usize = 16_384;
/// No UTF-8 has it.
const END_OF_TEXT: u8 = 0xff;

/// What a record has in one field.
#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Number(u32),
    Text(&'a str),
    /// `namespace/name`.
    Qualified(&'a str, &'a str),
    Address(IpAddr),
    Network(PeerNetwork),
    Proto(Proto),
    Time(Timestamp),
    Profile(&'a Arc<Identity>),
}

impl Value<'_> {
    pub(super) fn written_out(self) -> FieldValue {
        if let Self::Number(number) = self {
            FieldValue::Number(number)
        } else {
            FieldValue::Text(self.into_text())
        }
    }

    pub(super) fn into_text(self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text.to_owned(),
            Self::Qualified(namespace, name) => format!("{namespace}/{name}"),
            Self::Address(ip) => ip.to_string(),
            Self::Network(network) => network.to_string(),
            Self::Proto(proto) => proto.to_string(),
            Self::Time(time) => time.to_string(),
            Self::Profile(who) => Profile::text_of(who),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct KeyWriter {
    bytes: Vec<u8>,
    profiles: Profiles,
}

/// Numbers for profiles, whose texts are long and slow to make.
#[derive(Debug, Default)]
struct Profiles {
    by_text: HashMap<String, u32>,
    /// Holding an identity keeps its address from being used again. Each slice of the history has its own.
    by_address: HashMap<usize, (Arc<Identity>, Option<u32>)>,
}

impl KeyWriter {
    pub(super) fn write<'a>(&mut self, values: impl Iterator<Item = Option<Value<'a>>>) -> &[u8] {
        self.bytes.clear();
        values.for_each(|value| self.push(value));
        &self.bytes
    }

    /// Each begins with a tag, and shows where it ends.
    fn push(&mut self, value: Option<Value<'_>>) {
        let bytes = &mut self.bytes;
        let mut tagged = |tag: u8, parts: &[&[u8]]| {
            bytes.push(tag);
            parts.iter().for_each(|part| bytes.extend_from_slice(part));
        };
        let Some(value) = value else { return tagged(0, &[]) };
        match value {
            Value::Number(number) => tagged(1, &[&number.to_ne_bytes()]),
            Value::Text(text) => tagged(2, &[text.as_bytes(), &[END_OF_TEXT]]),
            Value::Qualified(namespace, name) => {
                tagged(2, &[namespace.as_bytes(), b"/", name.as_bytes(), &[END_OF_TEXT]]);
            }
            Value::Address(ip) | Value::Network(PeerNetwork::Address(ip)) => match ip {
                IpAddr::V4(ip) => tagged(3, &[&ip.octets()]),
                IpAddr::V6(ip) => tagged(4, &[&ip.octets()]),
            },
            Value::Network(PeerNetwork::Any(class)) => tagged(5, &[&[class as u8]]),
            Value::Proto(proto) => tagged(6, &[&[proto.number()]]),
            Value::Time(time) => tagged(7, &[&time.millis().to_ne_bytes()]),
            Value::Profile(who) => match self.profiles.number_of(who) {
                Some(number) => tagged(8, &[&number.to_ne_bytes()]),
                None => tagged(2, &[Profile::text_of(who).as_bytes(), &[END_OF_TEXT]]),
            },
        }
    }
}

impl Profiles {
    /// `None` for those that came too late to get one.
    fn number_of(&mut self, who: &Arc<Identity>) -> Option<u32> {
        let address = Arc::as_ptr(who).addr();
        if let Some((_, number)) = self.by_address.get(&address) {
            return *number;
        }
        let (text, next) = (Profile::text_of(who), self.by_text.len());
        let number = match self.by_text.entry(text) {
            Entry::Occupied(known) => Some(*known.get()),
            Entry::Vacant(new) => (next < MAX_PROFILES).then(|| *new.insert(next as u32)),
        };
        if self.by_address.len() >= MAX_PROFILES {
            self.by_address.clear();
        }
        self.by_address.insert(address, (who.clone(), number));
        number
    }
}
