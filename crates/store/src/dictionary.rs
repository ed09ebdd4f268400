//! Values that are stored as text, once, and named by a code. Code 0 is null, or false.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use podwire_model::{Party, Type, Value};

use crate::error::Malformed;
use crate::varint::Input;

/// Past this, [`Names`] starts afresh.
const MAX_NAMES: usize = 14_000;

/// Texts as a Parquet dictionary page has them: each follows its length in four bytes.
#[derive(Clone, Default)]
pub(crate) struct Dictionary {
    bytes: Vec<u8>,
    ends: Vec<u32>,
}

impl Dictionary {
    pub(crate) fn of_page(bytes: Vec<u8>) -> Result<Self, Malformed> {
        let (mut input, mut ends) = (Input(&bytes), Vec::new());
        while !input.is_empty() {
            let length = u32::from_le_bytes(input.array()?);
            input.take(length as usize)?;
            ends.push((bytes.len() - input.0.len()) as u32);
        }
        Ok(Self { bytes, ends })
    }

    /// The highest code.
    pub(crate) fn len(&self) -> u32 {
        self.ends.len() as u32
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// `None` for null, and for a code that it does not have.
    #[inline]
    pub(crate) fn get(&self, code: u32) -> Option<&[u8]> {
        let place = (code as usize).checked_sub(1)?;
        let before = place.checked_sub(1).map_or(Some(&0), |before| self.ends.get(before))?;
        self.bytes.get(*before as usize + 4..*self.ends.get(place)? as usize)
    }

    pub(crate) fn push(&mut self, text: &[u8]) -> u32 {
        self.bytes.extend((text.len() as u32).to_le_bytes());
        self.bytes.extend_from_slice(text);
        self.ends.push(self.bytes.len() as u32);
        self.len()
    }
}

/// Gives values their codes.
#[derive(Default)]
pub(crate) struct Interner {
    pub(crate) dictionary: Dictionary,
    by_text: HashMap<Box<[u8]>, u32>,
    /// These two spare writing a value out again.
    addresses: HashMap<IpAddr, u32>,
    parties: HashMap<u64, (Party, u32)>,
}

impl Interner {
    #[inline]
    pub(crate) fn code(&mut self, value: &Value<'_>) -> u32 {
        match value {
            Value::Null | Value::Number(_) | Value::Time(_) => 0,
            Value::Flag(flag) => u32::from(*flag),
            Value::Word(word) => self.text(word.as_bytes()),
            Value::Text(text) => self.text(text.as_bytes()),
            Value::Address(ip) => self.addresses.get(ip).copied().unwrap_or_else(|| {
                let code = self.text(ip.to_string().as_bytes());
                self.addresses.insert(*ip, code);
                code
            }),
            Value::Party(party) => self.party(party),
        }
    }

    #[inline]
    pub(crate) fn text(&mut self, text: &[u8]) -> u32 {
        self.by_text.get(text).copied().unwrap_or_else(|| {
            let code = self.dictionary.push(text);
            self.by_text.insert(text.into(), code);
            code
        })
    }

    /// Forgets the codes above `last`.
    pub(crate) fn truncate(&mut self, last: u32) {
        self.dictionary.ends.truncate(last as usize);
        self.dictionary.bytes.truncate(self.dictionary.ends.last().map_or(0, |end| *end as usize));
        self.by_text.retain(|_, code| *code <= last);
        self.addresses.retain(|_, code| *code <= last);
        self.parties.retain(|_, (_, code)| *code <= last);
    }

    fn party(&mut self, party: &Party) -> u32 {
        // By the identity's place in memory, which spares hashing every label.
        let likeness =
            (Arc::as_ptr(&party.identity).addr(), &party.process, &party.node, party.watched, &party.program);
        let key = self.parties.hasher().hash_one(likeness);
        if let Some((known, code)) = self.parties.get_mut(&key) {
            known.pid = party.pid;
            if known == party {
                return *code;
            }
        }
        let party = Party { pid: None, ..party.clone() };
        let code = self.text(&serde_json::to_vec(&party).unwrap_or_default());
        self.parties.insert(key, (party, code));
        code
    }
}

pub(crate) fn address(text: &[u8]) -> Result<IpAddr, Malformed> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or(Malformed("address"))
}

/// What one query has read of the names that row groups share. Each is parsed once, and has one number.
#[derive(Default)]
pub(crate) struct Names {
    known: HashMap<Box<[u8]>, (u32, Option<Party>)>,
    /// A number is not given twice, so what a query has noted under it stays true.
    last: u32,
}

impl Names {
    pub(crate) fn number(&mut self, text: &[u8]) -> u32 {
        self.known.get(text).map(|(number, _)| *number).unwrap_or_else(|| self.entry(text).0)
    }

    pub(crate) fn parse(&mut self, value_type: Type, text: &[u8]) -> Result<Value<'static>, Malformed> {
        let utf8 = || str::from_utf8(text).map_err(|_| Malformed("text"));
        Ok(match value_type {
            Type::Address => Value::Address(address(text)?),
            Type::Word => Value::Word(Cow::Owned(utf8()?.to_owned())),
            Type::Party => Value::Party(Cow::Owned(self.party(text)?)),
            _ => Value::Text(Cow::Owned(utf8()?.into())),
        })
    }

    fn party(&mut self, text: &[u8]) -> Result<Party, Malformed> {
        if let Some((_, Some(party))) = self.known.get(text) {
            return Ok(party.clone());
        }
        let party = serde_json::from_slice(text).map_err(|_| Malformed("owner or peer"))?;
        Ok(self.entry(text).1.insert(party).clone())
    }

    fn entry(&mut self, text: &[u8]) -> &mut (u32, Option<Party>) {
        if self.known.len() >= MAX_NAMES {
            self.known.clear();
        }
        self.known.entry(text.into()).or_insert_with(|| {
            self.last += 1;
            (self.last, None)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_too_many_starts_afresh_and_no_number_is_given_twice() {
        let mut names = Names::default();
        let first = names.number(b"cart");
        (1..14_000).for_each(|nth| _ = names.number(format!("pod{nth}").as_bytes()));
        assert_eq!(names.number(b"cart"), first);
        assert_eq!([b"more", b"cart"].map(|text| names.number(text)), [14_001, 14_002]);
    }
}
