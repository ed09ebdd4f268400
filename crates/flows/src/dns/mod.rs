//! Gives a connection the name that its own workload asked for.

mod cache;
mod stream;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use hickory_proto::op::{Message, MessageType, ResponseCode};
use podwire_directory::Directory;
use podwire_model::sockets::DnsPiece;
use podwire_model::{Direction, Kind};

use self::cache::Cache;
use self::stream::Streams;
use crate::flow::Flow;

#[derive(Default)]
pub(crate) struct Dns {
    cache: Cache,
    streams: Streams,
    pub skipped: u64,
}

impl Dns {
    pub(crate) fn on_piece(&mut self, piece: DnsPiece<'_>) {
        let Self { cache, streams, skipped } = self;
        let mut on_message = |message: &[u8]| *skipped += u64::from(!learn(cache, message, &piece));
        let Some(sequence) = piece.sequence else { return on_message(piece.payload) };
        let abandoned = streams.feed(piece.cookie, piece.cgroup, sequence, piece.payload, on_message);
        self.skipped += abandoned;
    }

    /// A sidecar dials what another container of its pod looked up.
    pub(crate) fn name_of(&self, flow: &Flow, directory: &Directory) -> Option<Arc<str>> {
        let own = flow.source.cgroup().filter(|_| flow.record.direction == Direction::Out)?;
        let is_sibling = |cgroup| {
            directory
                .cgroup(cgroup, flow.names.at)
                .into_inner()
                .is_some_and(|other| other.same_workload(&flow.record.owner.identity))
        };
        // What a node-wide proxy looked up may have been for another pod.
        let own = Some(own).filter(|own| {
            flow.record.owner.identity.kind != Kind::Pod || is_sibling(*own) || flow.record.unresolved
        });
        self.cache.name(flow.record.remote.ip, flow.first, own.unwrap_or(0), is_sibling)
    }

    pub(crate) fn forget_socket(&mut self, cookie: u64) {
        self.skipped += u64::from(self.streams.end(cookie));
    }
}

/// Returns false for a message that is malformed, or that its server cut short.
fn learn(cache: &mut Cache, message: &[u8], piece: &DnsPiece<'_>) -> bool {
    let Ok(Message { metadata, queries, answers, .. }) = Message::from_vec(message) else { return false };
    if let ([query], MessageType::Response, ResponseCode::NoError, false) =
        (&queries[..], metadata.message_type, metadata.response_code, metadata.truncation)
    {
        // The question, and not the end of its chain of CNAMEs.
        let name: Arc<str> = query.name.to_lowercase().to_ascii().trim_end_matches('.').into();
        for (address, ttl) in answers.iter().filter_map(|record| Some((record.data.ip_addr()?, record.ttl))) {
            cache.insert(address.to_canonical(), piece.cgroup, &name, piece.at, ttl);
        }
    }
    !metadata.truncation
}
