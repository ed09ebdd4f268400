//! Files as text: UTF-8, or UTF-16 that begins with a BOM. The text has no BOM, and its lines end in `\n`.
//!
//! Internal to podwire: its items may change in any release.
#![forbid(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// A file of at most `max_bytes`, all of which must be text. The caller's error names the file.
pub fn read(path: &Path, max_bytes: u64) -> io::Result<String> {
    decode(&read_bytes(File::open(path)?, max_bytes)?)
}

pub fn read_bytes(input: impl Read, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if input.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 <= max_bytes {
        return Ok(bytes);
    }
    let limit = match max_bytes >> 20 {
        0 => format!("{}KiB", max_bytes >> 10),
        mebibytes => format!("{mebibytes}MiB"),
    };
    Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("it is larger than {limit}")))
}

/// The error names the first line that is not text.
pub fn decode(bytes: &[u8]) -> io::Result<String> {
    let (text, is_malformed) = decode_lossy(bytes);
    let is_bad = |c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER);
    let Some(index) = text.lines().position(|line| line.contains(is_bad)) else { return Ok(text) };
    let problem = format!("line {} is not UTF-8 text; save it as UTF-8", index + 1);
    Err(io::Error::new(io::ErrorKind::InvalidData, problem))
}

/// With U+FFFD for what is malformed, and whether anything was.
pub fn decode_lossy(bytes: &[u8]) -> (String, bool) {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (text.replace("\r\n", "\n").replace('\r', "\n"), is_malformed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_marked_encoding_gives_the_same_text() {
        let files: [&[u8]; 4] = [
            "é€\r".as_bytes(),
            "\u{feff}é€\r\n".as_bytes(),
            b"\xff\xfe\xe9\x00\xac\x20\n\x00",
            b"\xfe\xff\x00\xe9\x20\xac\x00\n",
        ];
        assert_eq!(files.map(|bytes| decode(bytes).unwrap()), ["é€\n"; 4]);
    }

    #[test]
    fn anything_else_is_refused_with_its_line() {
        for (bytes, line) in [(&b"a\r\n\xe9"[..], 2), (b"a\0\n\0", 1), (b"\xff\xfea\0\n\0b", 2)] {
            assert!(decode(bytes).unwrap_err().to_string().starts_with(&format!("line {line} is not UTF-8")));
        }
    }

    #[test]
    fn endless_input_is_refused() {
        assert_eq!(
            read_bytes(io::repeat(b'a'), 32 << 10).unwrap_err().to_string(),
            "it is larger than 32KiB"
        );
        assert_eq!(read_bytes(&[0; 1024][..], 1024).unwrap().len(), 1024);
    }
}
