//! Numbers in as few bytes as they need: LEB128, and zigzag for differences.

use podwire_model::Timestamp;

use crate::error::Malformed;

/// The bytes of the largest number.
const MAX_NUMBER: usize = 10;

pub(crate) trait Put {
    fn number(&mut self, number: u64);

    /// Follows its length.
    fn part(&mut self, bytes: &[u8]);

    fn difference(&mut self, difference: i64) {
        self.number(((difference << 1) ^ (difference >> 63)).cast_unsigned());
    }

    fn time(&mut self, time: Timestamp, base: Timestamp) {
        self.difference(time.millis() - base.millis());
    }
}

impl Put for Vec<u8> {
    fn number(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.push(number as u8);
    }

    fn part(&mut self, bytes: &[u8]) {
        self.number(bytes.len() as u64);
        self.extend_from_slice(bytes);
    }
}

/// Reads what [`Put`] wrote.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a>(pub(crate) &'a [u8]);

impl<'a> Input<'a> {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn take(&mut self, length: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..length).ok_or(Malformed("length"))
    }

    #[inline]
    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        self.take(N)?.try_into().map_err(|_| Malformed("length"))
    }

    #[inline]
    pub(crate) fn part(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.number()?;
        self.take(length as usize)
    }

    #[inline]
    pub(crate) fn number(&mut self) -> Result<u64, Malformed> {
        if let [small @ ..0x80, rest @ ..] = self.0 {
            self.0 = rest;
            return Ok((*small).into());
        }
        let mut number = 0;
        for (place, byte) in self.0.iter().take(MAX_NUMBER).enumerate() {
            number |= u64::from(byte & 0x7f) << (7 * place);
            if *byte < 0x80 {
                self.0 = &self.0[place + 1..];
                return Ok(number);
            }
        }
        Err(Malformed("number"))
    }

    #[inline]
    pub(crate) fn difference(&mut self) -> Result<i64, Malformed> {
        self.number().map(|number| (number >> 1).cast_signed() ^ -(number & 1).cast_signed())
    }

    #[inline]
    pub(crate) fn time(&mut self, base: Timestamp) -> Result<Timestamp, Malformed> {
        self.difference().map(|millis| Timestamp::from_millis(base.millis().saturating_add(millis)))
    }
}
