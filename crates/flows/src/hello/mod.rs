//! The names in TLS hellos, from when their bytes come until their sockets' rows do.

mod parse;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use podwire_model::sockets::Piece;

pub use self::parse::{NoName, server_name};
use crate::fair::{Priority, Shares, Tenant};

/// A lost segment is sent again well within this.
const MEMORY: Duration = Duration::from_secs(5);
const MAX_NAMED: usize = 16_384;
/// Each has at most [`MAX_BYTES`].
const MAX_PARTIAL: usize = 256;
const MAX_BYTES: usize = 16 << 10;
const MAX_SEGMENTS: usize = 64;

/// Both are by the socket's cookie.
pub(crate) struct Hellos {
    named: Held<Arc<str>>,
    /// The segments so far, with their offsets.
    partial: Held<Vec<(usize, Vec<u8>)>>,
}

impl Default for Hellos {
    fn default() -> Self {
        Self { named: Held::new(MAX_NAMED), partial: Held::new(MAX_PARTIAL) }
    }
}

impl Hellos {
    pub(crate) fn on_piece(&mut self, piece: Piece<'_>) {
        let offset = piece.sequence.unwrap_or(0) as usize;
        let mut segments = match self.partial.take(piece.cookie) {
            Some(segments) => segments,
            None if offset == 0 => Vec::new(),
            None => return,
        };
        segments.insert(
            segments.partition_point(|(other, _)| *other <= offset),
            (offset, piece.payload.to_vec()),
        );
        let mut stream = Vec::new();
        for (offset, bytes) in &segments {
            stream.extend_from_slice(
                stream.len().checked_sub(*offset).and_then(|known| bytes.get(known..)).unwrap_or_default(),
            );
        }
        let is_small = segments.len() < MAX_SEGMENTS
            && segments.iter().map(|(_, it)| it.len()).sum::<usize>() < MAX_BYTES;
        match server_name(&stream) {
            Ok(name) => self.named.put(&piece, name.into()),
            Err(NoName::Yet) if is_small => self.partial.put(&piece, segments),
            Err(_) => {}
        }
    }

    pub(crate) fn take(&mut self, cookie: u64) -> Option<Arc<str>> {
        self.named.take(cookie)
    }

    pub(crate) fn expire(&mut self, now: Duration) {
        self.named.expire(now);
        self.partial.expire(now);
    }
}

struct Held<T> {
    by_cookie: HashMap<u64, (T, Tenant, Duration)>,
    shares: Shares,
}

impl<T> Held<T> {
    fn new(limit: usize) -> Self {
        Self { by_cookie: HashMap::new(), shares: Shares::new(limit) }
    }

    fn put(&mut self, piece: &Piece<'_>, value: T) {
        let tenant = Tenant::Cgroup(piece.cgroup);
        self.take(piece.cookie);
        if self.shares.has_room(tenant, Priority::High) {
            self.shares.take(tenant);
            self.by_cookie.insert(piece.cookie, (value, tenant, piece.at));
        }
    }

    fn take(&mut self, cookie: u64) -> Option<T> {
        if self.by_cookie.is_empty() {
            return None;
        }
        let (value, tenant, _) = self.by_cookie.remove(&cookie)?;
        self.shares.give_back(tenant);
        Some(value)
    }

    fn expire(&mut self, now: Duration) {
        let old = self.by_cookie.extract_if(|_, (.., at)| now >= *at + MEMORY);
        old.for_each(|(_, (_, tenant, _))| self.shares.give_back(tenant));
    }
}
