//! Columns, and a block of them in ClickHouse's Native format. No I/O.
//!
//! Each text is sent once for a block, however many rows repeat it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::net::IpAddr;

use podwire_model::Timestamp;

/// The year 2100. A `DateTime` ends a little later.
pub(crate) const LAST_MILLIS: i64 = 4_102_444_800_000;
const DICTIONARY_VERSION: u64 = 1;
/// Places of 32 bits, in a dictionary that comes with the block.
const DICTIONARY_FLAGS: u64 = 2 | (1 << 9) | (1 << 10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Type {
    Text,
    Bool,
    UInt16,
    UInt32,
    UInt64,
    Time,
    Hour,
    /// IPv4 is mapped.
    Address,
    /// A number that merges add up, or of which they keep the greatest.
    Merged(&'static str),
}

pub(crate) enum Cell<'a> {
    Text(Cow<'a, str>),
    Number(u64),
    Time(Timestamp),
    Address(Option<IpAddr>),
}

pub(crate) struct Column<Row> {
    pub(crate) name: String,
    pub(crate) kind: Type,
    pub(crate) codec: &'static str,
    cell: Box<dyn Fn(&Row) -> Cell<'_> + Send + Sync>,
}

impl<Row> Column<Row> {
    pub(crate) fn new(
        name: impl Into<String>,
        kind: Type,
        cell: impl Fn(&Row) -> Cell<'_> + Send + Sync + 'static,
    ) -> Self {
        let codec = match kind {
            Type::Time => "Delta, ZSTD",
            Type::UInt32 | Type::UInt64 => "T64, ZSTD",
            _ => "ZSTD",
        };
        Self { name: name.into(), kind, codec, cell: Box::new(cell) }
    }

    /// For a number that is close to the one in the row before.
    pub(crate) fn rising(self) -> Self {
        Self { codec: "Delta, ZSTD", ..self }
    }
}

impl Type {
    pub(crate) fn name(self) -> Cow<'static, str> {
        Cow::Borrowed(match self {
            Self::Text => "LowCardinality(String)",
            Self::Bool => "Bool",
            Self::UInt16 => "UInt16",
            Self::UInt32 => "UInt32",
            Self::UInt64 => "UInt64",
            Self::Time => "DateTime64(3, 'UTC')",
            Self::Hour => "DateTime('UTC')",
            Self::Address => "IPv6",
            Self::Merged(function) => return format!("SimpleAggregateFunction({function}, UInt64)").into(),
        })
    }

    fn width(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::UInt16 => 2,
            Self::UInt32 | Self::Hour => 4,
            _ => 8,
        }
    }
}

/// `rows` is not empty.
pub(crate) fn block<Row>(columns: &[&Column<Row>], rows: &[Row]) -> Vec<u8> {
    let mut out = Vec::new();
    put_length(&mut out, columns.len());
    put_length(&mut out, rows.len());
    for Column { name, kind, cell, .. } in columns {
        put_text(&mut out, name);
        put_text(&mut out, &kind.name());
        let mut dictionary = Dictionary::default();
        for row in rows {
            match cell(row) {
                Cell::Text(text) => dictionary.add(text),
                Cell::Number(number) => out.extend(&number.to_le_bytes()[..kind.width()]),
                Cell::Time(time) => {
                    let ticks = time.millis().min(LAST_MILLIS) / if *kind == Type::Hour { 1000 } else { 1 };
                    out.extend(&ticks.to_le_bytes()[..kind.width()]);
                }
                Cell::Address(ip) => out.extend(ip.map_or([0; 16], |ip| mapped(ip).octets())),
            }
        }
        if *kind == Type::Text {
            out.extend(
                [DICTIONARY_VERSION, DICTIONARY_FLAGS, dictionary.known.len() as u64]
                    .map(u64::to_le_bytes)
                    .as_flattened(),
            );
            out.extend(dictionary.texts);
            out.extend((rows.len() as u64).to_le_bytes());
            out.extend(dictionary.places);
        }
    }
    out
}

pub(crate) fn mapped(ip: IpAddr) -> std::net::Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

#[derive(Default)]
struct Dictionary<'a> {
    known: HashMap<Cow<'a, str>, u32>,
    /// Most columns repeat the row before, which spares the hash.
    latest: Option<(Cow<'a, str>, u32)>,
    texts: Vec<u8>,
    places: Vec<u8>,
}

impl<'a> Dictionary<'a> {
    fn add(&mut self, text: Cow<'a, str>) {
        let place = match &self.latest {
            Some((latest, place)) if *latest == text => *place,
            _ => {
                let unused = self.known.len() as u32;
                let place = *self.known.entry(text.clone()).or_insert(unused);
                if place == unused {
                    put_text(&mut self.texts, &text);
                }
                self.latest.insert((text, place)).1
            }
        };
        self.places.extend(place.to_le_bytes());
    }
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    put_length(out, text.len());
    out.extend(text.as_bytes());
}

/// LEB128.
fn put_length(out: &mut Vec<u8>, mut length: usize) {
    while length >= 0x80 {
        out.push(length as u8 | 0x80);
        length >>= 7;
    }
    out.push(length as u8);
}
