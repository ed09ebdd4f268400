//! A line of text that ends in its checksum, for the small files beside the slices.

const MARK: &str = " #";

pub fn write(line: &str) -> String {
    format!("{line}{MARK}{:08x}", crc32fast::hash(line.as_bytes()))
}

/// `None` if its checksum is wrong or missing.
pub fn read(text: &str) -> Option<&str> {
    let text = text.trim_end();
    text.rsplit_once(MARK).map(|(line, _)| line).filter(|line| write(line) == text)
}
