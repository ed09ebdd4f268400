//! The link between an agent and a hub.
//!
//! The agent dials, and asks over HTTP/1.1 for an upgrade. Then the two change places: the hub is the
//! HTTP/2 client of the agent's own API. The hub's first request stays open both ways for the life of
//! the link. The agent's asks are the lines of its response, and the hub's replies those of its body.

pub(crate) mod accept;
mod dial;
mod hubs;
mod keep;

use std::time::Duration;

use bytes::Bytes;
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{Request, Uri};
use http_body_util::{Either, Empty};
use podwire_model::Findings;

pub use self::hubs::Hubs;
pub use self::keep::Links;
use crate::server::body::Lines;

const PROTOCOL: &str = "podwire-link/1";
const ASKS_PATH: &str = "/link/asks";

/// A side that misses a ping for this long again is taken for dead.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const MAX_STREAMS: u32 = 128;
/// What a hub holds of a stream whose own client is slow.
const STREAM_WINDOW: u32 = 128 << 10;
/// Stalled streams must not stall the others, and h2 ends a connection whose unread small frames pass a
/// share of this.
const CONNECTION_WINDOW: u32 = 2 * MAX_STREAMS * STREAM_WINDOW;

pub(crate) type LinkBody = Either<Empty<Bytes>, Lines>;
/// The hub's line for each [`accept::Ask::LookUp`], in their order.
type Reply = Result<Findings, String>;

pub(crate) fn request(target: PathAndQuery, body: LinkBody) -> Request<LinkBody> {
    let uri = Uri::builder().scheme(Scheme::HTTP).authority(Authority::from_static("agent"));
    let mut request = Request::new(body);
    *request.uri_mut() = uri.path_and_query(target).build().unwrap_or_default();
    request
}
