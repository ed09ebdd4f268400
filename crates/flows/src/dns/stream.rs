//! Cuts DNS over TCP into messages. Each has a length of two bytes in front, and segments fall anywhere.

use std::collections::HashMap;

/// Each holds less than two messages of 64 KiB.
const MAX_STREAMS: usize = 128;

/// The connections that are in the middle of a message, by socket cookie.
#[derive(Default)]
pub(super) struct Streams(HashMap<u64, Partial>);

struct Partial {
    cgroup: u64,
    next_sequence: u32,
    bytes: Vec<u8>,
}

impl Streams {
    /// Returns how many messages had to be given up.
    pub(super) fn feed(
        &mut self,
        cookie: u64,
        cgroup: u64,
        sequence: u32,
        segment: &[u8],
        mut each: impl FnMut(&[u8]),
    ) -> u64 {
        let mut partial =
            self.0.remove(&cookie).unwrap_or(Partial { cgroup, next_sequence: sequence, bytes: Vec::new() });
        // A segment is missing, or has been overtaken.
        let Some(repeated) = usize::try_from(partial.next_sequence.wrapping_sub(sequence).cast_signed())
            .ok()
            .filter(|_| !segment.is_empty())
        else {
            return 1;
        };
        let fresh = segment.get(repeated..).unwrap_or_default();
        partial.bytes.extend_from_slice(fresh);
        partial.next_sequence = partial.next_sequence.wrapping_add(u32::try_from(fresh.len()).unwrap_or(0));

        let mut rest = &partial.bytes[..];
        while let Some((length, body)) = rest.split_first_chunk()
            && let Some((message, after)) = body.split_at_checked(u16::from_be_bytes(*length).into())
        {
            each(message);
            rest = after;
        }
        if rest.is_empty() {
            return 0;
        }
        let abandoned = if self.0.len() >= MAX_STREAMS { self.abandon_the_busiest() } else { 0 };
        self.0.insert(cookie, Partial { bytes: rest.to_vec(), ..partial });
        abandoned as u64
    }

    /// Gives up those of the cgroup that has most, and returns how many that was.
    fn abandon_the_busiest(&mut self) -> usize {
        let mut counts = HashMap::<u64, usize>::new();
        self.0.values().for_each(|partial| *counts.entry(partial.cgroup).or_default() += 1);
        let Some((busiest, count)) = counts.into_iter().max_by_key(|(_, count)| *count) else { return 0 };
        self.0.retain(|_, partial| partial.cgroup != busiest);
        count
    }

    /// Returns whether the socket was in the middle of a message.
    pub(super) fn end(&mut self, cookie: u64) -> bool {
        !self.0.is_empty() && self.0.remove(&cookie).is_some()
    }
}
