//! Text files, as editors and spreadsheets save them. The text has no BOM, and its lines end in `\n`.

use std::io::Read;
use std::path::Path;

use anyhow::{anyhow, ensure};
use encoding_rs::WINDOWS_1252;

/// A file of at most `mebibytes`, or standard input for `-`.
pub fn read(path: &Path, mebibytes: u64) -> anyhow::Result<String> {
    let (name, most, mut bytes) = (path.display(), mebibytes << 20, Vec::new());
    let read = if path == "-" {
        std::io::stdin().take(most + 1).read_to_end(&mut bytes)
    } else {
        std::fs::File::open(path).and_then(|file| file.take(most + 1).read_to_end(&mut bytes))
    };
    let length = read.map_err(|cause| anyhow!("cannot read {name}: {cause}"))?;
    ensure!(length as u64 <= most, "{name} is larger than {mebibytes}MiB; check that it is the right file");
    decode_any(&bytes).ok_or_else(|| anyhow!("{name} is not text; save it as UTF-8"))
}

/// UTF-8 or UTF-16, with any line ending. The error is the number of the first line that is neither.
pub fn decode(bytes: &[u8]) -> Result<String, usize> {
    let text = match utf16_order(bytes) {
        Some(unit) => {
            let (pairs, rest) = bytes.as_chunks();
            let units: Vec<_> = pairs.iter().copied().map(unit).collect();
            String::from_utf16(&units).ok().filter(|_| rest.is_empty()).ok_or(1_usize)?
        }
        None => str::from_utf8(bytes).map_err(|error| line_after(&bytes[..error.valid_up_to()]))?.to_owned(),
    };
    Ok(unify(&text))
}

/// Also takes Windows-1252, which nothing marks. None for a file that is not text.
pub fn decode_any(bytes: &[u8]) -> Option<String> {
    let legacy =
        || utf16_order(bytes).is_none().then(|| unify(&WINDOWS_1252.decode_without_bom_handling(bytes).0));
    // A log may have a stray NUL. Archives and workbooks have many.
    let is_text = |text: &String| {
        text.matches('\0').count() < 3
            && !text.starts_with(['\0', '\x1f'])
            && !text.starts_with("%PDF-")
            && !text.starts_with("PK\x03")
    };
    decode(bytes).ok().or_else(legacy).filter(is_text)
}

/// The number of the line that follows these bytes.
pub fn line_after(bytes: &[u8]) -> usize {
    1 + bytes.iter().filter(|byte| **byte == b'\n').count()
}

fn utf16_order(bytes: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    match bytes {
        [0xFF, 0xFE, ..] | [1..=0x7F, 0, ..] => Some(u16::from_le_bytes),
        [0xFE, 0xFF, ..] | [0, 1..=0x7F, ..] => Some(u16::from_be_bytes),
        _ => None,
    }
}

fn unify(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        let files: [&[u8]; 4] = [
            "\u{feff}é€\r\n".as_bytes(),
            b"\xe9\x80\r",
            b"\xff\xfe\xe9\x00\xac\x20\n\x00",
            b"\xfe\xff\x00\xe9\x20\xac\x00\n",
        ];
        assert_eq!(files.map(|bytes| decode_any(bytes).unwrap()), ["é€\n"; 4]);
        assert_eq!(decode(b"a\n\xe9"), Err(2));
        assert_eq!(decode_any(b"PK\x03\x04\x14\x00\x06\x00"), None);
    }
}
