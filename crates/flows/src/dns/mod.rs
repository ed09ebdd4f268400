//! Gives a connection the name that its own workload asked for, and a look-up that failed its name and its code.

mod cache;
mod failures;
mod stream;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use hickory_proto::op::{Message, MessageType, ResponseCode};
use hickory_proto::rr::RecordType;
use podwire_directory::Directory;
use podwire_model::sockets::Piece;
use podwire_model::{Clock, Direction, DnsError, Kind, Proto};

use self::cache::Cache;
use self::failures::{Failure, Failures};
use self::stream::Streams;
use crate::Tracker;
use crate::fair::Priority;
use crate::flow::Flow;
use crate::signs::DNS_PORT;
use crate::sockets::LATEST_PEERS;

#[derive(Default)]
pub(crate) struct Dns {
    cache: Cache,
    streams: Streams,
    pub failures: Failures,
    pub skipped: u64,
}

impl Dns {
    pub(crate) fn on_piece(&mut self, piece: Piece<'_>) {
        let Self { cache, streams, failures, skipped } = self;
        let mut on_message = |message: &[u8]| *skipped += u64::from(!learn(cache, failures, message, &piece));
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

impl Tracker {
    /// A record has one failure, so a socket that goes on asking gets another record after each.
    pub(crate) fn record_failed_look_ups(&mut self, now: Clock) {
        for Failure { name, error, cookie, at, .. } in self.dns.failures.take_due(self.read_at) {
            let has_asked =
                |flow: &Flow| flow.record.remote.port == Some(DNS_PORT) && flow.record.end.is_none();
            let Some((mut key, flow)) =
                self.flows.with_cookie(cookie).take(LATEST_PEERS).find(|(_, flow)| has_asked(flow))
            else {
                continue;
            };
            if flow.record.dns_error.is_some() {
                if flow.record.proto != Proto::UDP || !self.flows.shares.has_room(flow.tenant, Priority::Low)
                {
                    continue;
                }
                key = self.succeed(key, at, now);
            }
            let Some(flow) = self.flows.touch(key) else { continue };
            (flow.record.dns_query, flow.record.dns_error, flow.reported.stale) =
                (Some(name), Some(error), true);
            flow.closing.gone |= flow.record.proto == Proto::UDP;
        }
    }
}

/// Returns false for a message that is malformed, or that its server cut short.
fn learn(cache: &mut Cache, failures: &mut Failures, message: &[u8], piece: &Piece<'_>) -> bool {
    let Ok(Message { metadata, queries, answers, .. }) = Message::from_vec(message) else { return false };
    let ([query], MessageType::Response) = (&queries[..], metadata.message_type) else {
        return !metadata.truncation;
    };
    // The question, and not the end of its chain of CNAMEs.
    let name: Arc<str> = query.name.to_lowercase().to_ascii().trim_end_matches('.').into();
    let error = match metadata.response_code {
        ResponseCode::NoError => {
            failures.on_success(piece.cgroup, &name, piece.at);
            let whole = answers.iter().filter(|_| !metadata.truncation);
            for (address, ttl) in whole.filter_map(|record| Some((record.data.ip_addr()?, record.ttl))) {
                cache.insert(address.to_canonical(), piece.cgroup, &name, piece.at, ttl);
            }
            return !metadata.truncation;
        }
        // Programs ask for other types on the off chance.
        ResponseCode::NXDomain if !matches!(query.query_type, RecordType::A | RecordType::AAAA) => {
            return true;
        }
        ResponseCode::NXDomain => DnsError::NxDomain,
        ResponseCode::ServFail => DnsError::ServFail,
        ResponseCode::Refused => DnsError::Refused,
        ResponseCode::FormErr => DnsError::FormErr,
        ResponseCode::NotImp => DnsError::NotImp,
        _ => DnsError::Other,
    };
    let is_essential = query.query_type == RecordType::A;
    failures
        .on_failure(piece.cgroup, Failure { name, error, is_essential, cookie: piece.cookie, at: piece.at });
    true
}
