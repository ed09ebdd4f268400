//! A file that a flag names.

use std::path::Path;

use anyhow::anyhow;

/// A text of at most `mebibytes`, or standard input for `-`.
pub fn read(path: &Path, mebibytes: u64) -> anyhow::Result<String> {
    let text = if path == "-" {
        podwire_text::read_bytes(std::io::stdin(), mebibytes << 20)
            .and_then(|bytes| podwire_text::decode(&bytes))
    } else {
        podwire_text::read(path, mebibytes << 20)
    };
    text.map_err(|cause| anyhow!("cannot read {}: {cause}", path.display()))
}
