//! JSON under zstd and its checksum, with a format's number: a history's manifest, and its agent's own note.

use std::io::{self, Read};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::layout::FORMAT;

/// Years of slices.
const MAX_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    content: T,
}

pub(crate) fn encode(content: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 0)?;
    encoder.include_checksum(true)?;
    io::Write::write_all(&mut encoder, &serde_json::to_vec(&Versioned { format: FORMAT, content })?)?;
    encoder.finish()
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let mut json = Vec::new();
    zstd::Decoder::new(bytes)?.take(MAX_BYTES).read_to_end(&mut json)?;
    match serde_json::from_slice::<Versioned<T>>(&json) {
        Ok(Versioned { format: FORMAT, content }) => Ok(content),
        _ => {
            let format = serde_json::from_slice::<Versioned<IgnoredAny>>(&json)?.format;
            Err(io::Error::other(if format > FORMAT {
                format!("it has the newer format {format}")
            } else {
                "it is damaged".to_owned()
            }))
        }
    }
}
