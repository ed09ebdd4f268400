//! The names that become parts of paths, rules and links.

use sha2::{Digest, Sha512};

use crate::{Error, Result};

/// With a suffix, an ID is still a file's name.
const MAX_ID: usize = 200;
const MAX_NETWORK: usize = 255;

pub(crate) fn check_id(id: &str) -> Result<()> {
    check("the ID", id, MAX_ID)
}

pub(crate) fn check_network(name: &str) -> Result<()> {
    check("the network name", name, MAX_NETWORK)
}

fn check(what: &str, name: &str, longest: usize) -> Result<()> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '-');
    if name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(is_allowed)
        && name.len() <= longest
    {
        return Ok(());
    }
    let shown: String = name.chars().take(80).collect();
    Err(Error::invalid(format!(
        "{what} {shown:?} is not allowed; use a letter or digit, then letters, digits, _, . or -, at most {longest} in all"
    )))
}

/// The kernel would replace `%d` with a number.
pub(crate) fn check_interface(name: &str) -> Result<()> {
    let is_bad = |c: char| c.is_whitespace() || c.is_control() || matches!(c, '/' | ':' | '%' | '"');
    if (1..=15).contains(&name.len()) && !matches!(name, "." | "..") && !name.contains(is_bad) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{name:?} cannot name an interface; use 1 to 15 bytes, without /, :, %, \" or spaces"
    )))
}

/// The start of the SHA-512 of `text`, in hex, from which the reference plugins make their names too.
pub(crate) fn digest(text: &str, digits: usize) -> String {
    let bytes = Sha512::digest(text.as_bytes());
    let nibbles = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]).take(digits);
    nibbles.filter_map(|nibble| char::from_digit(nibble.into(), 16)).collect()
}
