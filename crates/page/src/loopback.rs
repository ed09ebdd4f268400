//! The server of `podwire ui`. Any local user can connect to it, and any site can make a browser do so.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use http::header::{AUTHORIZATION, HOST};
use http::request::Parts;
use http::uri::Authority;
use podwire_api::Client;
use podwire_api::serving::{Refused, Response, Site};
use podwire_http::{Connections, Http1};
use tokio::net::TcpListener;

/// Further clients wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 128;
const MAX_REQUEST_BYTES: usize = 64 << 10;
/// Also ends a connection that idles between requests.
const HEADER_TIME: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Loopback {
    listener: TcpListener,
    token: Arc<str>,
}

impl Loopback {
    pub async fn bind(address: SocketAddr) -> io::Result<Self> {
        let mut secret = [0; 16];
        aws_lc_rs::rand::fill(&mut secret).map_err(|_| io::Error::other("there are no random numbers"))?;
        let token = format!("{:032x}", u128::from_ne_bytes(secret)).into();
        Ok(Self { listener: TcpListener::bind(address).await?, token })
    }

    pub fn url(&self) -> io::Result<String> {
        Ok(format!("http://{}/?token={}", self.listener.local_addr()?, self.token))
    }

    pub async fn serve(self, site: Arc<dyn Site>, client: Client) -> Infallible {
        let serve = |(stream, _)| {
            let shared = (site.clone(), client.clone(), self.token.clone());
            Http1::new(HEADER_TIME, MAX_REQUEST_BYTES).serve(stream, move |request| {
                let ((site, client, token), (head, _)) = (shared.clone(), request.into_parts());
                async move { respond(&head, &token, &*site, client).await }
            })
        };
        Connections::new(MAX_CONNECTIONS).accept(|| self.listener.accept(), serve).await
    }
}

async fn respond(request: &Parts, token: &str, site: &dyn Site, client: Client) -> Response {
    let refuse = |status, reason| crate::private(Refused::new(status, reason).into_response());
    match request.uri.path() {
        _ if !names_loopback(request) => {
            refuse(StatusCode::FORBIDDEN, "the Host must be localhost or a loopback address")
        }
        _ if !has_token(request, token) => refuse(
            StatusCode::UNAUTHORIZED,
            "the token is missing or old: open the whole URL that `podwire ui` printed",
        ),
        "/" => site.page(),
        _ => site.answer(request, client).await,
    }
}

/// A site whose own name resolves to loopback would otherwise be of one origin with the page. Any port will
/// do, as `ssh -L` may change it.
fn names_loopback(request: &Parts) -> bool {
    let host = request.headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    host.is_some_and(|host| {
        let name = host.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    })
}

/// No cookie, since a browser would show that to every other port of this machine.
fn has_token(request: &Parts, token: &str) -> bool {
    let in_header =
        request.headers.get(AUTHORIZATION).and_then(|it| it.to_str().ok()?.strip_prefix("Bearer "));
    let mut parameters = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
    let shown = in_header.map(Into::into).or_else(|| Some(parameters.find(|(key, _)| key == "token")?.1));
    shown.is_some_and(|it| {
        aws_lc_rs::constant_time::verify_slices_are_equal(it.as_bytes(), token.as_bytes()).is_ok()
    })
}
