//! Bytes under a checksum.
//!
//! A frame is its payload's length and CRC-32, the CRC-32 of those eight bytes, and the payload. The second
//! checksum tells a damaged length from a frame that has not been written to its end.

use crate::error::Malformed;

pub(crate) const HEAD: usize = 12;

pub(crate) fn put(bytes: &mut Vec<u8>, payload: &[u8]) {
    let head = [payload.len() as u32, crc32fast::hash(payload)].map(u32::to_le_bytes);
    bytes.extend_from_slice(head.as_flattened());
    bytes.extend(crc32fast::hash(head.as_flattened()).to_le_bytes());
    bytes.extend_from_slice(payload);
}

/// The size of the frame that `bytes` begin with. `None` if they end within its head.
pub(crate) fn size(bytes: &[u8]) -> Result<Option<usize>, Malformed> {
    let Some(head) = bytes.first_chunk::<HEAD>() else { return Ok(None) };
    verify(&head[..8], word(head, 2))?;
    Ok(Some(HEAD + word(head, 0) as usize))
}

/// The payload of the frame that `bytes` begin with. `None` if they end within the frame.
pub(crate) fn payload(bytes: &[u8]) -> Result<Option<&[u8]>, Malformed> {
    let frame = size(bytes)?.and_then(|size| bytes.get(..size)?.split_first_chunk());
    frame.map(|(head, payload)| verify(payload, word(head, 1)).map(|()| payload)).transpose()
}

pub(crate) fn verify(bytes: &[u8], checksum: u32) -> Result<(), Malformed> {
    if crc32fast::hash(bytes) == checksum { Ok(()) } else { Err(Malformed("checksum")) }
}

fn word(head: &[u8; HEAD], place: usize) -> u32 {
    u32::from_le_bytes(head.as_chunks().0[place])
}
