//! What the server says about itself.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use podwire_model::SourceStatus;

use crate::protocol::Reply;

const NAME: &str = "ident";

/// A running server's counters.
#[derive(Clone, Debug)]
pub struct StatusHandle(Arc<Mutex<Counters>>);

#[derive(Debug, Default)]
pub(crate) struct Counters {
    listening: String,
    queries: u64,
    named: u64,
    failed: u64,
    pub(crate) slowed: u64,
    pub(crate) evicted: u64,
    pub(crate) refused: u64,
    /// Why the latest attempt to accept a connection failed.
    pub(crate) cannot_accept: Option<String>,
}

impl StatusHandle {
    /// The source `ident` of `podwire status`.
    pub fn get(&self) -> SourceStatus {
        let Counters { listening, queries, named, failed, slowed, evicted, refused, cannot_accept } =
            &*self.0.lock();
        let detail = format!(
            "on {listening}; {queries} queries, {named} named, {failed} failed; \
             at limits: {slowed} slowed, {evicted} idle closed, {refused} refused"
        );
        match cannot_accept {
            None => SourceStatus::ok(NAME, detail),
            Some(cause) => SourceStatus::degraded(
                NAME,
                format!("cannot accept connections: {cause}; {detail}"),
                "raise the agent's limit on open files, or lower --ident-max-connections",
            ),
        }
    }

    pub(crate) fn new(addresses: &[SocketAddr]) -> Self {
        let listening = addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        Self(Arc::new(Mutex::new(Counters { listening, ..Counters::default() })))
    }

    pub(crate) fn update(&self, change: impl FnOnce(&mut Counters)) {
        change(&mut self.0.lock());
    }

    pub(crate) fn count(&self, reply: &Reply) {
        self.update(|counters| {
            counters.queries += 1;
            counters.named += u64::from(matches!(reply, Reply::User(..)));
            counters.failed += u64::from(*reply == Reply::UnknownError);
        });
    }
}
