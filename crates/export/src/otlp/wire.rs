//! The few of OTLP's messages that are needed, by their field numbers.
//!
//! A request is written straight into its buffer: as structs, each record would take some 60 allocations.

use std::fmt::Display;
use std::io::Write;

use podwire_model::export::Cell;
use prost::encoding::{WireType, encode_key, encode_varint};

/// `ExportLogsServiceResponse`.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Response {
    #[prost(message, optional, tag = "1")]
    pub(super) partial_success: Option<PartialSuccess>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct PartialSuccess {
    #[prost(int64, tag = "1")]
    pub(super) rejected_log_records: i64,
    #[prost(string, tag = "2")]
    pub(super) error_message: String,
}

/// `google.rpc.Status`.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Status {
    #[prost(string, tag = "2")]
    pub(super) message: String,
}

/// A message in the making.
#[derive(Default)]
pub(super) struct Fields(pub(super) Vec<u8>);

impl Fields {
    pub(super) fn nested(&mut self, number: u32, fill: impl FnOnce(&mut Self)) {
        encode_key(number, WireType::LengthDelimited, &mut self.0);
        // Most lengths take one byte.
        self.0.push(0);
        let start = self.0.len();
        fill(self);
        match self.0.len() - start {
            length @ ..0x80 => self.0[start - 1] = length as u8,
            length => {
                let mut prefix = Vec::new();
                encode_varint(length as u64, &mut prefix);
                self.0.splice(start - 1..start, prefix);
            }
        }
    }

    pub(super) fn text(&mut self, number: u32, text: impl Display) {
        // Writing to memory cannot fail.
        self.nested(number, |field| drop(write!(field.0, "{text}")));
    }

    pub(super) fn varint(&mut self, number: u32, value: u64) {
        encode_key(number, WireType::Varint, &mut self.0);
        encode_varint(value, &mut self.0);
    }

    pub(super) fn fixed64(&mut self, number: u32, value: u64) {
        encode_key(number, WireType::SixtyFourBit, &mut self.0);
        self.0.extend(value.to_le_bytes());
    }

    pub(super) fn attributes(&mut self, number: u32) -> Attributes<'_> {
        Attributes { fields: self, number }
    }
}

/// A repeated `KeyValue`. What is `None` is left out.
pub(super) struct Attributes<'a> {
    fields: &'a mut Fields,
    number: u32,
}

impl Attributes<'_> {
    pub(super) fn cell(&mut self, key: &str, cell: &Cell<'_>) {
        match cell {
            _ if !cell.applies() => {}
            Cell::Flag(flag) => self.flag(key, *flag),
            Cell::Number(number) => self.int(key, Some(*number)),
            text => self.text(key, Some(text)),
        }
    }

    pub(super) fn text(&mut self, key: &str, value: Option<impl Display>) {
        value.into_iter().for_each(|value| self.add(key, |any| any.text(1, value)));
    }

    pub(super) fn flag(&mut self, key: &str, value: bool) {
        self.add(key, |any| any.varint(2, value.into()));
    }

    pub(super) fn int(&mut self, key: &str, value: Option<impl Into<u64>>) {
        value
            .into_iter()
            .for_each(|value| self.add(key, |any| any.varint(3, value.into().min(i64::MAX as u64))));
    }

    fn add(&mut self, key: &str, value: impl FnOnce(&mut Fields)) {
        self.fields.nested(self.number, |pair| {
            pair.nested(1, |field| field.0.extend(key.as_bytes()));
            pair.nested(2, value);
        });
    }
}
