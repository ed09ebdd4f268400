//! Reads the server's name from the beginning of a TLS connection: RFC 8446, 4.1.2 and 5.1, and RFC 6066, 3.

const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: usize = 1;
const SERVER_NAME: usize = 0;
const MAX_NAME_BYTES: usize = 253;

#[derive(Debug, PartialEq, Eq)]
pub enum NoName {
    /// More bytes may give one.
    Yet,
    Ever,
}

/// It needs the hello only as far as the name, which is returned in lower case.
pub fn server_name(stream: &[u8]) -> Result<String, NoName> {
    let handshake = handshake(stream)?;
    let mut hello = Bytes(&handshake);
    if hello.number(1)? != CLIENT_HELLO {
        return Err(NoName::Ever);
    }
    let end = 4 + hello.number(3)?;
    // The version and the random bytes; the session, the cipher suites and the compression methods.
    hello.take(2 + 32)?;
    [1, 2, 1].into_iter().try_for_each(|width| hello.vector(width).map(drop))?;
    let has_more = |hello: &Bytes| handshake.len() - hello.0.len() < end;
    if has_more(&hello) {
        hello.take(2)?;
    }
    while has_more(&hello) {
        let (kind, body) = (hello.number(2)?, hello.vector(2)?);
        if kind == SERVER_NAME {
            return host_name(body).ok_or(NoName::Ever);
        }
    }
    Err(NoName::Ever)
}

/// A hello can be cut into any number of records.
fn handshake(mut stream: &[u8]) -> Result<Vec<u8>, NoName> {
    let mut joined = Vec::with_capacity(stream.len());
    while let Some(([kind, major, _, length @ ..], rest)) = stream.split_first_chunk::<5>() {
        if (*kind, *major) != (HANDSHAKE, 3) {
            return if joined.is_empty() { Err(NoName::Ever) } else { Ok(joined) };
        }
        let fragment;
        (fragment, stream) = rest.split_at(usize::from(u16::from_be_bytes(*length)).min(rest.len()));
        joined.extend_from_slice(fragment);
    }
    Ok(joined)
}

/// Only what a host can be called, so that no other payload is kept.
fn host_name(mut extension: Bytes<'_>) -> Option<String> {
    let mut list = extension.vector(2).ok()?;
    list.number(1).ok().filter(|kind| *kind == 0)?;
    let name = str::from_utf8(list.vector(2).ok()?.0).ok()?.trim_end_matches('.');
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    (is_plain && (1..=MAX_NAME_BYTES).contains(&name.len())).then(|| name.to_ascii_lowercase())
}

struct Bytes<'a>(&'a [u8]);

impl<'a> Bytes<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8], NoName> {
        self.0.split_off(..length).ok_or(NoName::Yet)
    }

    fn number(&mut self, width: usize) -> Result<usize, NoName> {
        Ok(self.take(width)?.iter().fold(0, |number, byte| number << 8 | usize::from(*byte)))
    }

    /// It follows its length.
    fn vector(&mut self, width: usize) -> Result<Self, NoName> {
        let length = self.number(width)?;
        self.take(length).map(Self)
    }
}
