//! The hub's end of a link.

use http::StatusCode;
use http::header::{CONNECTION, HeaderValue, UPGRADE};
use http::request::Parts;
use http_body_util::{Either, Full};
use hyper::upgrade::OnUpgrade;
use podwire_model::Lookups;
use serde::{Deserialize, Serialize};
use tokio::task::AbortHandle;
use tokio::time::timeout;
use yamux::Mode;

use super::streams::{Connection, Stream};
use super::{HEARTBEAT, PROTOCOL, Reply};
use crate::Client;
use crate::client::Transport;
use crate::reader::{Fault, Reader};
use crate::server::body;
use crate::server::exchange::{Refused, Response};

pub const LINK_PATH: &str = "/v1/link";

/// Twice a full batch of the longest addresses.
const MAX_ASK_BYTES: usize = 2 << 20;

/// What an agent sends of its own accord.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    LookUp(Lookups),
    /// Takes the place of the token that opened the link, and has no reply.
    Token(String),
}

/// The node for which a request to [`LINK_PATH`] wants a link.
pub fn claimed_node(request: &Parts) -> Result<String, Refused> {
    let mut parameters = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
    let node = parameters.find(|(key, _)| key == "node").map(|(_, node)| node.into_owned());
    node.filter(|_| request.headers.get(UPGRADE).is_some_and(|protocol| protocol == PROTOCOL)).ok_or_else(
        || {
            Refused::new(
                StatusCode::BAD_REQUEST,
                format!("a link needs a node, and an upgrade to {PROTOCOL}"),
            )
        },
    )
}

/// The response that grants a link.
pub fn switch_to_link() -> Response {
    let mut response = Response::new(Either::Left(Full::default()));
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("upgrade"));
    response.headers_mut().insert(UPGRADE, HeaderValue::from_static(PROTOCOL));
    response
}

/// Gives the client of the agent's API, and the agent's asks.
pub async fn accept_link(upgrade: OnUpgrade) -> Result<(Client, Asks), String> {
    let steps = async {
        let mut connection = Connection::new(upgrade.await?, Mode::Server);
        let lines = Reader::new(connection.accept().await?, MAX_ASK_BYTES);
        let (opener, work) = connection.into_opener();
        Ok((Client::over(Transport::Link(opener)), Asks { lines, link: tokio::spawn(work).abort_handle() }))
    };
    timeout(HEARTBEAT, steps).await.unwrap_or(Err(Fault::Silent)).map_err(|fault| fault.to_string())
}

/// Dropping it closes the link, whatever requests are open.
#[derive(Debug)]
pub struct Asks {
    lines: Reader<Stream>,
    link: AbortHandle,
}

impl Asks {
    /// An error is the end of the link. Safe to cancel.
    pub async fn next(&mut self) -> Result<Ask, String> {
        self.lines.next(2 * HEARTBEAT).await.map_err(|fault| fault.to_string())
    }

    pub async fn reply(&mut self, reply: Reply) -> Result<(), String> {
        let line = body::line(&reply);
        drop(reply);
        self.lines.send(line.into(), 2 * HEARTBEAT).await.map_err(|_| "it reads no replies".to_owned())
    }
}

impl Drop for Asks {
    fn drop(&mut self) {
        self.link.abort();
    }
}
