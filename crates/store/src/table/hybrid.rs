//! Parquet's mix of runs and packed bits, in which a page has its dictionary's codes.

use std::iter::repeat_n;
use std::ops::Range;

use bytes::Bytes;

use crate::buffers;
use crate::chunk::{Run, extend_runs};
use crate::error::Malformed;
use crate::varint::Input;

/// Any of its values can be read without those before it.
pub(super) struct Hybrid {
    bytes: Bytes,
    width: usize,
    pieces: Vec<Piece>,
}

/// A run, or some packed values.
struct Piece {
    values: Range<usize>,
    offset: usize,
    is_packed: bool,
}

impl Hybrid {
    pub(super) fn new(bytes: Bytes, width: u8, count: usize) -> Result<Self, Malformed> {
        let (mut input, width, mut pieces, mut start) =
            (Input(&bytes), usize::from(width), Vec::new(), 0usize);
        while start < count && width <= 32 {
            let header = input.number()? as usize;
            let (offset, is_packed, length) = (bytes.len() - input.0.len(), header & 1 == 1, header >> 1);
            input.take(if is_packed { length.saturating_mul(width) } else { width.div_ceil(8) })?;
            let end =
                start.saturating_add(if is_packed { length.saturating_mul(8) } else { length }).min(count);
            pieces.push(Piece { values: start..end, offset, is_packed });
            start = end;
        }
        if start < count { Err(Malformed("page")) } else { Ok(Self { bytes, width, pieces }) }
    }

    /// `base` is added to each value, here and below.
    pub(super) fn runs(&self, base: u32) -> Vec<Run> {
        let mut runs = Vec::new();
        for piece in &self.pieces {
            let bits = self.bits(piece);
            match piece.is_packed {
                true => (0..piece.values.len())
                    .for_each(|nth| extend_runs(&mut runs, bits.get(nth).wrapping_add(base), 1)),
                false => extend_runs(&mut runs, bits.get(0).wrapping_add(base), piece.values.len()),
            }
        }
        runs
    }

    pub(super) fn codes(&self, base: u32, room: usize) -> Vec<u32> {
        let mut codes = buffers::take(room);
        for piece in &self.pieces {
            let bits = self.bits(piece);
            match piece.is_packed {
                true => {
                    codes.resize(piece.values.end, 0);
                    bits.unpack(0, &mut codes[piece.values.start..], |code| code.wrapping_add(base));
                }
                false => codes.extend(repeat_n(bits.get(0).wrapping_add(base), piece.values.len())),
            }
        }
        codes
    }

    #[inline]
    fn bits(&self, piece: &Piece) -> Bits<'_> {
        Bits { bytes: &self.bytes[piece.offset..], width: self.width }
    }
}

/// Numbers that are still their dictionary's codes. None is null.
pub(crate) struct Coded {
    /// Its length is a power of two.
    pub(super) dictionary: Vec<u64>,
    pub(super) codes: Hybrid,
}

impl Coded {
    /// Fills `numbers` from the row `first` on. `piece` is where the call before ended, at or before that row.
    #[inline]
    pub(crate) fn read(&self, mut first: usize, mut numbers: &mut [u64], piece: &mut usize) {
        let (dictionary, Some(last)) = (&self.dictionary[..], self.dictionary.len().checked_sub(1)) else {
            return;
        };
        // The mask spares a test of each code.
        let number = move |code: u32| dictionary[code as usize & last];
        while let Some(at) = self.codes.pieces.get(*piece).filter(|_| !numbers.is_empty()) {
            let Some(left) = at.values.end.checked_sub(first).filter(|left| *left > 0) else {
                *piece += 1;
                continue;
            };
            let (bits, skipped) = (self.codes.bits(at), first.saturating_sub(at.values.start));
            let now;
            (now, numbers) = numbers.split_at_mut(left.min(numbers.len()));
            if at.is_packed {
                bits.unpack(skipped, now, number);
            } else {
                now.fill(number(bits.get(0)));
            }
            first += now.len();
        }
    }
}

#[derive(Clone, Copy)]
struct Bits<'a> {
    bytes: &'a [u8],
    width: usize,
}

impl Bits<'_> {
    /// Fills `values` from its `first` value on.
    #[inline]
    fn unpack<T>(self, first: usize, values: &mut [T], value: impl Fn(u32) -> T) {
        let mut done = 0;
        if values.len() >= 16 {
            done = first.next_multiple_of(8) - first;
            (first..).zip(&mut values[..done]).for_each(|(nth, place)| *place = value(self.get(nth)));
            let bytes = self.bytes.get((first + done) / 8 * self.width..).unwrap_or_default();
            macro_rules! by_width {
                ($($width:literal)+) => {
                    match self.width {
                        $($width => by_eights::<$width, T>(bytes, &mut values[done..], &value),)+
                        _ => 0,
                    }
                };
            }
            done += by_width!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
        }
        (first + done..).zip(&mut values[done..]).for_each(|(nth, place)| *place = value(self.get(nth)));
    }

    #[inline]
    fn get(self, nth: usize) -> u32 {
        let bit = nth * self.width;
        let word = match self.bytes.get(bit / 8..bit / 8 + 8).and_then(<[u8]>::first_chunk) {
            Some(word) => u64::from_le_bytes(*word),
            None => last_word(self.bytes, bit / 8),
        };
        ((word >> (bit % 8)) & ((1 << self.width) - 1)) as u32
    }
}

/// Eight values take whole bytes, so with a constant width every shift is one too. Returns how many it has filled.
fn by_eights<const WIDTH: usize, T>(bytes: &[u8], values: &mut [T], value: &impl Fn(u32) -> T) -> usize {
    let mut done = 0;
    for (nth, eight) in values.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let Some(window) = bytes.get(nth * WIDTH..).and_then(<[u8]>::first_chunk::<20>) else { break };
        for (place, bit) in eight.iter_mut().zip((0..8).map(|nth| nth * WIDTH)) {
            let word = window[bit / 8..].first_chunk().map_or(0, |word| u32::from_le_bytes(*word));
            *place = value((word >> (bit % 8)) & ((1 << WIDTH) - 1));
        }
        done += 8;
    }
    done
}

#[cold]
fn last_word(bytes: &[u8], at: usize) -> u64 {
    bytes.iter().skip(at).rev().fold(0, |word, byte| (word << 8) | u64::from(*byte))
}
