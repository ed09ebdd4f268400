//! A client for one HTTP server.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{HOST, USER_AGENT};
use http::{HeaderMap, Request};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use parking_lot::Mutex;
use podwire_http::ConnectError;
use podwire_tls::{ClientConfig, Pem};
use tokio::time::timeout;

use crate::target::resolve;
use crate::{Failure, HttpUrl};

/// For a request and the head of its response, and for each part of the body.
const PATIENCE: Duration = Duration::from_secs(60);
/// Of a reply that is only a receipt or an error.
const MAX_REPLY_BYTES: usize = 64 << 10;
const MAX_QUOTED_CHARS: usize = 400;
/// Debian's and Alpine's, Red Hat's, and SUSE's.
const SYSTEM_ROOTS: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

type Sender = SendRequest<Full<Bytes>>;

/// Keeps one connection open between requests. Follows no redirect, which could take a secret elsewhere.
pub struct Client {
    url: HttpUrl,
    ca: Option<PathBuf>,
    /// The flag that gave `ca`.
    ca_flag: &'static str,
    patience: Duration,
    spare: Mutex<Option<Sender>>,
}

/// A response, whose body is still to be read.
pub struct Reply<'a> {
    pub head: http::response::Parts,
    body: Incoming,
    client: &'a Client,
    sender: Option<Sender>,
}

impl Client {
    /// Touches no network. With no `ca` it trusts the system's CAs.
    pub fn new(url: HttpUrl, ca: Option<PathBuf>, ca_flag: &'static str) -> Result<Self, Failure> {
        let client = Self { url, ca, ca_flag, patience: PATIENCE, spare: Mutex::default() };
        client.tls().map(|_| client)
    }

    #[must_use]
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    pub fn url(&self) -> &HttpUrl {
        &self.url
    }

    /// Closes the connection that is kept open.
    pub async fn hang_up(&self) {
        self.spare.lock().take();
        tokio::task::yield_now().await;
    }

    /// Sends it at most once, so that the caller knows of every attempt.
    pub async fn post(&self, target: &str, headers: HeaderMap, body: Bytes) -> Result<Reply<'_>, Failure> {
        let mut request = Request::post(target)
            .header(HOST, self.url.host.to_string())
            .header(USER_AGENT, concat!("podwire/", env!("CARGO_PKG_VERSION")))
            .body(Full::new(body))
            .map_err(|cause| {
                Failure::new(format!("cannot make a request: {cause}"), "check the URL, or ask for less")
            })?;
        request.headers_mut().extend(headers);
        let spare = self.spare.lock().take();
        // A sink's runtime stands still while it works, and has yet to hear whether the server has closed.
        tokio::task::yield_now().await;
        let exchange = async {
            if let Some(mut sender) = spare
                && sender.ready().await.is_ok()
            {
                match sender.try_send_request(request).await {
                    Ok(response) => return Ok::<_, Failure>((response, sender)),
                    Err(mut error) => {
                        request = error.take_message().ok_or_else(|| self.broken(&error.into_error()))?
                    }
                }
            }
            let mut sender = self.connect().await.map_err(Failure::unanswered)?;
            Ok((sender.send_request(request).await.map_err(|cause| self.broken(&cause))?, sender))
        };
        let (response, sender) = timeout(self.patience, exchange).await.map_err(|_| self.silent())??;
        let (head, body) = response.into_parts();
        Ok(Reply { head, body, client: self, sender: Some(sender) })
    }

    async fn connect(&self) -> Result<Sender, Failure> {
        let host = &self.url.host;
        let tls = self.tls()?;
        let stream = host.connect(&resolve(host).await?, tls).await.map_err(|error| match error {
            ConnectError::Tls(cause) => Failure::new(
                format!("TLS with {host} failed: {cause}"),
                format!("its certificate must name this host, and come from {}", self.ca_flag),
            ),
            _ => {
                Failure::new(format!("cannot reach {host}: {error}"), "check that it runs, and the way to it")
            }
        })?;
        podwire_http::handshake(stream, ()).await.map_err(|cause| self.broken(&cause))
    }

    /// Read for each connection, so that the CA can rotate.
    fn tls(&self) -> Result<Option<Arc<ClientConfig>>, Failure> {
        if !self.url.is_tls {
            return Ok(None);
        }
        let fix = format!("give the CA of {} with {}", self.url.host, self.ca_flag);
        let system =
            || SYSTEM_ROOTS.into_iter().map(Path::new).find(|path| path.exists()).map(Path::to_owned);
        let path =
            self.ca.clone().or_else(|| std::env::var_os("SSL_CERT_FILE").map(PathBuf::from)).or_else(system);
        let path =
            path.ok_or_else(|| Failure::new("this system has no bundle of certificate authorities", &fix))?;
        let config = Pem::read(&path).and_then(|ca| podwire_tls::client_config(&ca, None));
        config.map(Some).map_err(|cause| Failure::new(cause, fix))
    }

    fn broken(&self, cause: &hyper::Error) -> Failure {
        let problem = format!("no whole answer from {}: {cause}", self.url.host);
        Failure::new(problem, "check its log, and that this is its port for HTTP")
    }

    fn silent(&self) -> Failure {
        Failure::new(format!("{} was silent for {:?}", self.url.host, self.patience), "check its load")
            .unanswered()
    }
}

impl Reply<'_> {
    /// The next part of the body.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        let client = self.client;
        while let Some(frame) =
            timeout(client.patience, self.body.frame()).await.map_err(|_| client.silent())?
        {
            if let Ok(data) = frame.map_err(|cause| client.broken(&cause))?.into_data() {
                return Ok(Some(data));
            }
        }
        if let Some(sender) = self.sender.take() {
            *client.spare.lock() = Some(sender);
        }
        Ok(None)
    }

    /// The beginning of the body.
    pub async fn short_body(&mut self) -> Result<Vec<u8>, Failure> {
        let mut body = Vec::new();
        while body.len() < MAX_REPLY_BYTES
            && let Some(chunk) = self.chunk().await?
        {
            body.extend(chunk);
        }
        Ok(body)
    }
}

/// A server's words as one short line, without the `secrets` that it may have repeated.
pub fn quoted<'a>(words: &str, secrets: impl IntoIterator<Item = &'a str>) -> String {
    let secrets = secrets.into_iter().filter(|secret| !secret.is_empty());
    let words = secrets.fold(words.to_owned(), |words, secret| words.replace(secret, "[hidden]"));
    let words: Vec<_> =
        words.split(|c: char| c.is_whitespace() || c.is_control()).filter(|it| !it.is_empty()).collect();
    words.join(" ").chars().take(MAX_QUOTED_CHARS).collect()
}

/// At the quickest level, which is enough for records that repeat their names.
pub fn gzip(plain: &[u8]) -> Result<Bytes, Failure> {
    use std::io::Write;

    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    let packed = encoder.write_all(plain).and_then(|()| encoder.finish());
    packed
        .map(Bytes::from)
        .map_err(|cause| Failure::new(format!("cannot compress: {cause}"), "please report this"))
}
